"""The points of a sweep."""

from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

import numpy as np

from cbench.harness.errors import BadInput
from cbench.harness.results.folder import slug
from cbench.harness.workload.schedule.build import sample_schedule
from cbench.harness.workload.spec.workload import Workload

MAX_POINTS = 2000
LADDER = "ladder"
_LADDER_STEPS = 4


@dataclass(frozen=True)
class Cell:
    name: str
    settings: dict[str, Any]  # of the engine or the server
    rate: str | None


def budget_ladder(workload: Workload) -> list[int]:
    """From a budget that splits a typical prompt in a few parts, to one that takes many at once."""
    lowest = max(1 << max(int(np.median(sample_schedule(workload).lengths()[0])) // 3, 1).bit_length() - 1, 32)
    return [min(lowest, 4096) * 4**step for step in range(_LADDER_STEPS)]


def cells(axes: dict[str, list[Any]]) -> list[Cell]:
    """Rates vary fastest, so that one start of a server serves them all."""
    if not axes:
        raise BadInput("there is nothing to sweep; give a list like --token-budget 128,512 or --rate 1,2,4")
    if (count := prod(map(len, axes.values()))) > MAX_POINTS:
        raise BadInput(f"the sweep has {count:,} points, and the most is {MAX_POINTS:,}; shorten its lists")
    names, found = sorted(axes, key=lambda name: name == "rate"), []
    for number, values in enumerate(product(*(axes[name] for name in names)), 1):
        settings = dict(zip(names, values, strict=True))
        name = slug("_".join(f"{key.replace('_', '-')}={value}" for key, value in settings.items()))
        rate = settings.pop("rate", None)
        found.append(Cell(f"{number:0{len(str(count))}}-{name}", settings, rate))
    return found
