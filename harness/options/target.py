"""The options that choose a target and say how to talk to it."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from cbench.harness.client.http.address import api_of_url
from cbench.harness.client.options import ClientOptions
from cbench.harness.client.protocol.dialects import DIALECTS
from cbench.harness.errors import BadInput
from cbench.harness.formatting import flag
from cbench.harness.options.workload import parsed
from cbench.harness.results.config import Setting
from cbench.harness.targets.choice import TargetChoice
from cbench.harness.targets.support import NO_SIMULATED_EMBEDDINGS
from cbench.harness.workload.requests import APIS, Api
from cbench.harness.workload.spec.units import parse_duration

_target: Any = partial(
    typer.Option, rich_help_panel="Target (the bundled engine, unless one is given)", show_default=False
)
_ANTHROPIC_KEYS = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
_client: Any = partial(typer.Option, rich_help_panel="Client", show_default=False)
_SERVER_LOG = "A vLLM or SGLang start-up log, for the model, the settings and the KV capacity. Given options win."
_NOT_FOR_A_SERVER = ("url", "simulate", "server_log", "workers", "ray", "tokenizer")
_MAY_BE_SECRET = ("header", "extra_body", "proxy", "metrics_url", "ray")


@dataclass(frozen=True)
class TargetFlags:
    url: Annotated[
        list[str] | None,
        _target("--url", "--base-url", metavar="URL", help="An OpenAI-style server. Repeat it for replicas."),
    ] = None
    simulate: Annotated[
        str | None,
        _target(metavar="PROFILE", help="Virtual time, from a cost profile's file or a GPU's name like h100."),
    ] = None
    server_log: Annotated[Path | None, _target(metavar="FILE", help=_SERVER_LOG)] = None
    gpus: Annotated[
        int | None, _target(min=1, metavar="N", help="How many GPUs stand behind --url, for throughput per GPU.")
    ] = None
    api: Annotated[
        str | None, _client(metavar="NAME", help=f"One of {', '.join(APIS)}. Default: completions or chat.")
    ] = None
    tokenizer: Annotated[
        str | None, _client(metavar="NAME", help="A hub name or a tokenizer.json, for exact text.")
    ] = None
    dialect: Annotated[
        str | None, _client(metavar="NAME", help=f"One of {', '.join(DIALECTS)}. Default: detected.")
    ] = None
    timeout: Annotated[str | None, _client(metavar="TIME", help="For a whole request. Default: 10m.")] = None
    header: Annotated[
        list[str] | None,
        _client(metavar="NAME=VALUE", help="Repeat it for each. OPENAI_API_KEY or ANTHROPIC_API_KEY is sent too."),
    ] = None
    extra_body: Annotated[str | None, _client(metavar="JSON", help="Fields for every request; null removes one.")] = (
        None
    )
    proxy: Annotated[str | None, _client(metavar="URL", help="Default: HTTP_PROXY or HTTPS_PROXY.")] = None
    ignore_eos: Annotated[
        bool | None,
        _client("--ignore-eos/--no-ignore-eos", help="Ask for responses of full length. Default: where it works."),
    ] = None
    reset_cache: Annotated[bool, _client("--reset-cache", help="Empty the server's prefix cache before each run.")] = (
        False
    )
    metrics_url: Annotated[
        list[str] | None, _client(metavar="URL", help="A replica's Prometheus metrics. Repeat it behind a router.")
    ] = None
    workers: Annotated[
        int | None,
        _client(min=1, max=1024, metavar="N", help="Processes that send or simulate. Default: from cores and load."),
    ] = None
    ray: Annotated[str | None, _client(metavar="ADDRESS", help="Run those processes on a Ray cluster.")] = None

    @property
    def is_for_embeddings(self) -> bool:
        return "embeddings" in (self.api, *(api_of_url(url, None) for url in self.url or ()))

    def body_fields(self) -> dict[str, object]:
        body: object = self.extra_body or {}
        with suppress(ValueError, RecursionError):
            body = json.loads(body) if isinstance(body, str) else body
        if not isinstance(body, Mapping):
            raise BadInput("--extra-body: write a JSON object, like '{\"temperature\": 0.7}'")
        return dict(body)

    def choice(self, settings: dict[str, Setting], serve_cmd: str | None = None) -> TargetChoice:
        is_external = bool(self.url or serve_cmd)
        given = [f.name for f in fields(self) if getattr(self, f.name) not in (f.default, [], ())]
        for_a_server = [name for name in given if name not in _NOT_FOR_A_SERVER]
        if self.simulate and self.api == "embeddings":
            raise BadInput(NO_SIMULATED_EMBEDDINGS)
        if self.simulate and for_a_server:
            raise BadInput(f"{flag(for_a_server[0])} is for a server, and --simulate has none; leave it out")
        if self.ray and not (self.url or self.simulate):
            raise BadInput("--ray needs a --url that every node can reach, or a simulated sweep")
        settings = dict(settings)
        model = settings.pop("model", None) if is_external and "{model}" not in (serve_cmd or "") else None
        client = ClientOptions(
            api=cast(Api | None, self.api),
            model=None if model is None else str(model),
            tokenizer=self.tokenizer,
            dialect=self.dialect,
            timeout_s=parsed("--timeout", self.timeout or "10m", parse_duration),
            headers=self.header or (),
            api_key=os.environ.get("OPENAI_API_KEY") if is_external else None,
            anthropic_key=next(filter(None, map(os.environ.get, _ANTHROPIC_KEYS)), None) if is_external else None,
            proxy=self.proxy,
            extra_body=self.body_fields(),
            ignore_eos=self.ignore_eos,
            reset_cache=self.reset_cache,
            workers=self.workers,
            ray=self.ray,
            metrics_urls=self.metrics_url or (),
        )
        flags = {name: _recorded(name, getattr(self, name)) for name in given if name not in ("url", "simulate")}
        return TargetChoice(self.url or (), self.simulate, serve_cmd, settings, client, flags=flags)


def _recorded(name: str, value: object) -> Setting:
    return None if name in _MAY_BE_SECRET else value if isinstance(value, bool) else str(value)


@dataclass(frozen=True)
class SimulationWorkers:
    """What is left of the target's options for a study that only simulates."""

    server_log: Annotated[Path | None, typer.Option(metavar="FILE", help=_SERVER_LOG, show_default=False)] = None
    workers: Annotated[
        int | None, typer.Option(min=1, max=1024, metavar="N", help="Processes that simulate. Default: all cores.")
    ] = None
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run those processes on a Ray cluster.")] = None
    tokenizer: Annotated[
        str | None, typer.Option(metavar="NAME", help="A hub name or a tokenizer.json, to count real prompts' tokens.")
    ] = None
