"""The commands that a report offers, and the places where one may be broken over lines."""

import math
import re
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path

from cbench.harness.formatting import listed
from cbench.harness.report.content import Action
from cbench.harness.results.config import RunConfig
from cbench.harness.results.summary import LimitValue

_ROOM = 1.5  # above a latency that was seen once
_REPEATABLE = ("--set", "--url", "--tenant-weight")
_WORD = r"""(?:[^\s'"]|'[^']*'|"[^"]*"|['"])+"""
_PIECE = re.compile(rf"#.*|--{_WORD} (?!--|#){_WORD}|{_WORD}")


def pieces(line: str) -> list[str]:
    """The parts of a command's line that stay whole: a flag with its value, any other word, or a comment."""
    return _PIECE.findall(line)


def wrapped(command: str, width: int) -> str:
    """A shell joins the lines again. A line that is indented belongs to a file, and stays as it is."""
    lines: list[str] = []
    for line in command.splitlines():
        if len(line) <= width or line.startswith(" "):
            lines.append(line)
            continue
        first, *rest = pieces(line)
        lines.append(first)
        for piece in rest:
            if len(lines[-1]) + len(piece) + 3 > width and not piece.startswith("#"):
                lines[-1:] = [f"{lines[-1]} \\", " "]
            lines[-1] += f" {piece}"
    return "\n".join(lines)


def cbench(*words: str | Path) -> str:
    return shlex.join(["cbench", *map(str, words)])


def repeat(
    label: str,
    command: str,
    run: Path,
    config: RunConfig | None,
    options: Sequence[str] = (),
    *,
    without: Collection[str] = (),
) -> Action:
    """A command with the workload of a run's folder, the target that `config` records, and these options changed."""
    if config is None or config.target_options is None:
        return Action(f"{label}. Add the options of your target", cbench(command, "--like", run, *options))
    words = changed_options(config.target_options, options, without)
    withheld = f". Add your {listed(config.withheld_options)}" if config.withheld_options else ""
    return Action(label + withheld, cbench(command, "--like", run, *words))


def changed_options(words: Sequence[str], options: Sequence[str], without: Collection[str] = ()) -> list[str]:
    dropped = {_name(word) for word in options if word.startswith("--") and word not in _REPEATABLE} | set(without)
    kept, is_kept = [], True
    for word in words:
        is_kept = _name(word) not in dropped if word.startswith("--") else is_kept
        kept += [word] * is_kept
    return [*kept, *options]


def example_slo(config: RunConfig) -> list[str]:
    return ["--slo", "p99_ttft:2s,p95_tpot:50ms" if config.target.generates else "p99_e2e:1s"]


def reachable_slo(limits: Sequence[LimitValue]) -> list[str]:
    """Of one class. Each limit stays, or is raised above its measured latency."""
    raised = {v.name: max(v.limit_ms, math.ceil(_ROOM * (v.value_ms or 0))) for v in limits}
    return ["--slo", ",".join(f"{name}:{limit_ms:g}ms" for name, limit_ms in raised.items())]


def nearby(folder: str) -> Path:
    """An absolute path, as it would be typed here."""
    return Path(folder).relative_to(Path.cwd()) if Path(folder).is_relative_to(Path.cwd()) else Path(folder)


def _name(flag: str) -> str:
    return flag.replace("--no-", "--", 1)
