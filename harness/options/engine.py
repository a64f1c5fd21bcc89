"""The engine's options as flags, made from their one definition."""

from dataclasses import asdict, make_dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

import typer

from cbench.engine.core.config import SCALING_OPTIONS, TIME_OPTIONS, Alias, EngineOptions
from cbench.harness.errors import BadInput
from cbench.harness.formatting import flag
from cbench.harness.results.config import Setting
from cbench.harness.workload.spec.units import format_duration


def _field(name: str) -> tuple[str, Any, None]:
    info = EngineOptions.model_fields[name]
    kind: Any
    names = [flag(name), *(mark.flag for mark in info.metadata if isinstance(mark, Alias))]
    metavar = "TIME" if name in TIME_OPTIONS else "N"
    about, default = (
        info.description or "",
        format_duration(info.default) if name in TIME_OPTIONS and info.default else info.default,
    )
    if info.annotation is bool:
        names, kind = [f"{flag(name)}/{flag('no_' + name)}" if info.default else flag(name)], bool | None
    elif name == "tenant_weights":
        names, kind, metavar = ["--tenant-weight"], list[str] | None, "NAME=N"
    elif name in SCALING_OPTIONS:
        kind, metavar = str | None, "KEY=VALUE,…"
    else:
        kind, metavar = str | None, "NAME" if isinstance(info.default, str) or name == "prefill_gpu" else metavar
        choices = get_args(info.annotation) if get_origin(info.annotation) is Literal else ()
        about += f" One of {', '.join(choices)}." if choices else ""
        about += f" Default: {default}." if default not in (None, "auto") else ""
    panel = "Engine (bundled or simulated)"
    option = typer.Option(
        *names,
        help=about,
        metavar=None if info.annotation is bool else metavar,
        rich_help_panel=panel,
        show_default=False,
    )
    return name, Annotated[kind, option], None


if TYPE_CHECKING:
    EngineFlags = Any
else:
    EngineFlags = make_dataclass("EngineFlags", map(_field, EngineOptions.model_fields), frozen=True)


def given_settings(flags: EngineFlags) -> dict[str, Setting]:
    """Values stay as they were typed, for the engine's own validation."""
    settings = {name: value for name, value in asdict(flags).items() if value not in (None, [], ())}
    if "tenant_weights" in settings:
        pairs = [part.rpartition("=") for text in settings["tenant_weights"] for part in text.split(",")]
        if not all(name for name, _, _ in pairs):
            raise BadInput("--tenant-weight: write NAME=WEIGHT, like paying=3")
        settings["tenant_weights"] = {name: weight for name, _, weight in pairs}
    return settings
