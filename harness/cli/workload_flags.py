"""The options that choose and change a workload."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from cbench.harness.errors import BadInput
from cbench.harness.results.folder import WORKLOAD
from cbench.harness.workload.spec.files import load_workload
from cbench.harness.workload.spec.overrides import Overrides
from cbench.harness.workload.spec.workload import Workload

Value = TypeVar("Value")
_option: Any = partial(typer.Option, rich_help_panel="Workload", show_default=False)


@dataclass(frozen=True)
class Changes:
    rate: Annotated[
        str | None,
        _option("--rate", "--request-rate", metavar="RATE", help="Requests a second, a share like 60%, or inf."),
    ] = None
    requests: Annotated[str | None, _option("--requests", "--num-prompts", metavar="N", help="End after so many.")] = (
        None
    )
    duration: Annotated[str | None, _option(metavar="TIME", help="End the arrivals after so long, like 60s.")] = None
    seed: Annotated[str | None, _option(metavar="N", help="Draws another schedule.")] = None
    slo: Annotated[str | None, _option(metavar="LIMITS", help="Like ttft:500ms,tpot:50ms, or none.")] = None
    settings: Annotated[
        list[str] | None, _option("--set", metavar="KEY=VALUE", help="Any key of the file, like arrival.cv=3.")
    ] = None

    def load(self, name: str) -> Workload:
        return load_workload(
            name, Overrides(self.rate, self.requests, self.duration, self.seed, self.slo, self.settings or ())
        )


@dataclass(frozen=True)
class WorkloadFlags:
    workload: Annotated[
        str | None, _option(metavar="FILE", help="A workload file, a trace or a shipped workload. Default: chat.")
    ] = None
    like: Annotated[Path | None, _option(metavar="RUN", help="Repeat an earlier run's resolved workload.")] = None
    same_prompts: Annotated[bool, _option("--same-prompts", help="Make prompts depend on the seed alone.")] = False
    probe: Annotated[bool, _option("--probe", help="Allow saturating a --url, to resolve a relative rate.")] = False
    starved_after: Annotated[
        str | None, _option(metavar="TIME", help="The wait that counts as starving. Default: 5 TTFT limits, or 10s.")
    ] = None

    def source(self) -> str:
        if not self.like:
            return self.workload or "chat"
        if self.workload:
            raise BadInput("--like and --workload both choose the workload; keep one")
        found = [self.like / WORKLOAD, *sorted(self.like.glob(f"repeat-1/{WORKLOAD}"))]
        if not found[-1].is_file():
            raise BadInput(f"--like {self.like} is not a run folder: it has no {WORKLOAD}")
        return str(found[-1])


def parsed(option: str, text: str, parse: Callable[[str], Value]) -> Value:
    try:
        return parse(text)
    except ValueError as error:
        raise BadInput(f"{option}: {error}") from error
