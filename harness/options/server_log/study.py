"""Gives a study what `--server-log` says. The reader is imported only when there is a log."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Literal

from cbench.harness.errors import BadInput
from cbench.harness.options.study import StudyOptions
from cbench.harness.targets.base import Log
from cbench.harness.targets.choice import engine_errors
from cbench.harness.values import Assignment, split_assignment

Use = Literal["simulate", "tune", "plan", "calibrate"]
_TUNED = ("token_budget", "max_seqs")


def with_server_log(
    options: StudyOptions,
    log: Log,
    use: Use = "simulate",
    *,
    vary: Sequence[Assignment] = (),
    gpus: Callable[[], Iterable[str]] = tuple,
) -> StudyOptions:
    """`log` gets the list of what was taken. `vary` has a sweep's further lists, and `gpus` gives those of a plan."""
    target = options.target
    if not target.server_log:
        return options
    from cbench.harness.options.server_log.adoption import Adoption

    if use == "calibrate" and not target.url:
        raise BadInput("--server-log describes a running server; give calibrate that server's --url")
    if use in ("simulate", "tune") and (target.url or options.serve_cmd):
        raise BadInput("--server-log is for --simulate, plan and calibrate; a real server has its own settings")
    if use in ("simulate", "tune") and not target.simulate:
        raise BadInput("--server-log needs the GPU to simulate that server on, like --simulate h100")
    varied = (split_assignment(entry, "--vary: write NAME=A,B, like --vary max_seqs=8,64") for entry in vary)
    given = options.settings | {name.strip("- ").replace("-", "_"): values for name, values in varied}
    with engine_errors():
        adoption = Adoption(target.server_log.expanduser(), given)
        if use == "calibrate":
            adoption.calibrate()
        elif use == "plan":
            adoption.simulate(names := list(gpus()))
            adoption.pin(names)
        else:
            adoption.simulate([str(target.simulate)])
    for line in adoption.lines():
        log(line)
    logged = adoption.settings
    if use in ("plan", "calibrate"):
        return replace(options, settings=logged | options.settings)
    starting = {name: logged.pop(name) for name in _TUNED if use == "tune" and name in logged}
    return replace(options, logged=logged, starting=starting)
