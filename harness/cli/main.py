"""The `cbench` command."""

import atexit
import gc
import io
import os
import signal
import sys
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from cbench._processes import GC_THRESHOLD
from cbench.harness.cli.groups import flatten_groups
from cbench.harness.cli.help import PLAIN, SectionedCommand
from cbench.harness.errors import CbenchError
from cbench.harness.formatting import plain

# Each is a function of that name in that module, which is imported only when it is the one that was typed.
_COMMANDS = {
    "run": ("measuring", "Measure one target on one workload."),
    "sweep": ("measuring", "Find the settings that serve the most within the SLO."),
    "capacity": ("measuring", "Find the highest load that meets the SLO."),
    "tune": ("measuring", "Search the engine's options for the highest capacity."),
    "plan": ("measuring", "Find the cheapest deployment that meets the SLO."),
    "compare": ("results", "Say which run is better, and whether it is noise."),
    "history": ("results", "Show how a folder of runs has moved, and where a change began."),
    "report": ("results", "Rebuild a folder's summary and report."),
    "export": ("results", "Write CSV, Markdown or a Perfetto trace."),
    "workload": ("workloads", "List, show and fit workloads and traces."),
    "calibrate": ("serving", "Fit a cost profile to a server, for --simulate."),
    "serve": ("serving", "Serve the bundled engine over HTTP."),
}
_ABOUT = "How much load a language-model server can take, which settings to ship, and why requests miss their SLO."


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.set_threshold(GC_THRESHOLD)
    try:
        if arguments is None:  # a caller's process may hold objects that must be freed, such as Triton's
            _import_for_good(words[0])
        if words[0] == "run":
            from cbench.harness.options.vllm_flags import normalize_words

            words[1:] = normalize_words(words[1:])
        _parser(words[0])(_with_ladder(words), prog_name="cbench")
    except (CbenchError, OSError) as error:
        print(f"Error: {plain(str(error))}", file=sys.stderr)
        sys.exit(getattr(error, "exit_code", 1))
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(0)


def _import_for_good(typed: str) -> None:
    """Modules live as long as the process, so the garbage collector need not walk them, now or at exit."""
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # to find them, it reads every installed package
    gc.disable()
    _parser(typed)
    gc.freeze()
    gc.enable()
    atexit.register(gc.freeze)


@cache
def _parser(typed: str) -> Callable[..., object]:
    settings = {"help_option_names": ["-h", "--help"], "max_content_width": 120}
    app = typer.Typer(help=_ABOUT, context_settings=settings, **PLAIN)
    app.callback()(_version)
    for name, (module, about) in _COMMANDS.items():
        command: Callable[..., None] = (
            getattr(import_module(f"cbench.harness.cli.{module}"), name) if name == typed else _unused
        )
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, help=about)
        else:
            app.command(name, cls=SectionedCommand, short_help=about)(flatten_groups(command))
    return typer.main.get_command(app)


def _unused() -> None:
    """Stands for a command in the list of commands."""


def _print_version(asked: bool) -> None:
    if asked:
        from cbench.harness.running.run_config import cbench_version

        print(f"cbench {cbench_version()}")
        raise typer.Exit


def _version(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


def _with_ladder(words: list[str]) -> list[str]:
    """In a sweep, `--token-budget` may stand alone, which the parser has no way to say."""
    bare = ("--token-budget", "--max-num-batched-tokens")
    pairs = zip(words, [*words[1:], "--"], strict=True)
    return [
        f"{word}=ladder" if words[0] == "sweep" and word in bare and after.startswith("--") else word
        for word, after in pairs
    ]
