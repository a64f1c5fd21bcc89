"""The options that choose and change a workload."""

import copy
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from cbench.harness.errors import BadInput
from cbench.harness.results.folder import WORKLOAD
from cbench.harness.workload.spec.files import load_workload, workload_from
from cbench.harness.workload.spec.overrides import Overrides
from cbench.harness.workload.spec.workload import Workload

Value = TypeVar("Value")
_option: Any = partial(typer.Option, rich_help_panel="Workload", show_default=False)


@dataclass(frozen=True)
class WorkloadOverrides:
    rate: Annotated[
        str | None,
        _option("--rate", "--request-rate", metavar="RATE", help="Requests a second, a share like 60%, or inf."),
    ] = None
    concurrency: Annotated[
        str | None,
        _option(metavar="N", help="A closed loop of so many users. With --rate, a cap on requests in flight."),
    ] = None
    input_len: Annotated[str | None, _option(metavar="N", help="Prompt tokens; needs no workload file.")] = None
    output_len: Annotated[str | None, _option(metavar="N", help="Output tokens; needs no workload file.")] = None
    requests: Annotated[str | None, _option("--requests", "--num-prompts", metavar="N", help="End after so many.")] = (
        None
    )
    duration: Annotated[str | None, _option(metavar="TIME", help="End the arrivals after so long, like 60s.")] = None
    seed: Annotated[str | None, _option(metavar="N", help="Draws another schedule.")] = None
    slo: Annotated[str | None, _option(metavar="LIMITS", help="Like ttft:500ms,tpot:50ms or p99_ttft:1s, or none.")] = (
        None
    )
    verbatim: Annotated[
        bool, _option("--verbatim", help="Send each row of a file of requests as it is written, but for streaming.")
    ] = False
    settings: Annotated[
        list[str] | None, _option("--set", metavar="KEY=VALUE", help="Any key of the file, like arrival.cv=3.")
    ] = None

    def load(self, source: str | dict[str, object] | None, tokenizer: str | None = None) -> Workload:
        """`source` is a file's name or its content. With none it is `chat`, or the given lengths."""
        overrides = Overrides(**asdict(replace(self, settings=self.settings or [])), tokenizer=tokenizer)
        if isinstance(source, dict):
            return workload_from(copy.deepcopy(source), "the workload", overrides)
        return load_workload(source, overrides)


@dataclass(frozen=True)
class WorkloadFlags:
    workload: Annotated[
        str | None, _option(metavar="FILE", help="A workload file, a trace or a shipped workload. Default: chat.")
    ] = None
    like: Annotated[Path | None, _option(metavar="RUN", help="Repeat an earlier run's resolved workload.")] = None
    verify: Annotated[
        Path | None,
        _option(metavar="RUN", help="Repeat a simulated run's workload, and show predicted beside measured."),
    ] = None
    same_prompts: Annotated[bool, _option("--same-prompts", help="Make prompts depend on the seed alone.")] = False
    probe: Annotated[bool, _option("--probe", help="Allow saturating a --url, to resolve a relative rate.")] = False
    starved_after: Annotated[
        str | None, _option(metavar="TIME", help="The wait that counts as starvation. Default: 5 TTFT limits, or 10s.")
    ] = None
    tag: Annotated[
        list[str] | None, _option(metavar="KEY=VALUE", help="Stored with the run, for cbench history. Repeat it.")
    ] = None

    def tags(self) -> dict[str, str]:
        tags = {}
        for text in self.tag or ():
            key, equals, value = text.partition("=")
            if not (key.strip() and equals):
                raise BadInput(f"--tag {text}: write KEY=VALUE, like --tag commit=3f2a1c")
            tags[key.strip()] = value
        return tags

    def source(self) -> str | None:
        given = [f"--{name}" for name in ("like", "verify", "workload") if getattr(self, name)]
        if len(given) > 1:
            raise BadInput(f"{given[0]} and {given[1]} both choose the workload; keep one")
        folder = self.like or self.verify
        if not folder:
            return self.workload
        found = [folder / WORKLOAD, *sorted(folder.glob(f"repeat-1/{WORKLOAD}"))]
        if not found[-1].is_file():
            raise BadInput(f"{given[0]} {folder} is not a run folder: it has no {WORKLOAD}")
        return str(found[-1])


def parsed(option: str, text: str, parse: Callable[[str], Value]) -> Value:
    try:
        return parse(text)
    except ValueError as error:
        raise BadInput(f"{option}: {error}") from error
