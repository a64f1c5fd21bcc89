"""What the benchmarks share."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cbench.harness.targets.host import hardware

CBENCH = [sys.executable, "-m", "cbench"]


class Usage(NamedTuple):
    wall_s: float
    peak_bytes: int  # of the largest process


def timed(command: Sequence[object], allowed: Sequence[int] = (0,)) -> Usage:
    began = time.monotonic()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert process.stdout
    output = process.stdout.read()
    _, status, used = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in allowed:
        raise RuntimeError(f"{' '.join(map(str, command))} ended with {process.returncode}:\n{output[-3000:]}")
    return Usage(time.monotonic() - began, used.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def cbench(*arguments: object, out: Path, result: str = "summary.json") -> dict[str, Any]:
    timed([*CBENCH, *arguments, "--out", out])
    return dict(json.loads((out / result).read_text()))


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """As Markdown."""
    cells = [list(map(str, row)) for row in (header, ["---"] * len(header), *rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(header))]
    for row in cells:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")
    print(flush=True)


def print_machine(gpu: str | None = None) -> None:
    facts = hardware(gpu)
    print(f"{gpu + ', ' if gpu else ''}{facts.cores} cores of {facts.cpu}\n", flush=True)
