"""The points of a sweep: which options were given as lists, and every combination of their values."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import product
from math import prod
from typing import Any

import numpy as np

from cbench.engine.core.config import SCALING_OPTIONS, EngineOptions
from cbench.harness.errors import BadInput
from cbench.harness.formatting import flag
from cbench.harness.options.study import StudyOptions
from cbench.harness.options.workload import WorkloadOverrides
from cbench.harness.results.folder import slug
from cbench.harness.values import Assignment, Scalar, as_text, is_list, split_assignment, split_list
from cbench.harness.workload.schedule.build import sample_schedule
from cbench.harness.workload.spec.workload import Workload

MAX_POINTS = 2000
LADDER = "ladder"
_LADDER_STEPS = 4
_LOAD_AXES = ("concurrency", "rate")
_LISTED_OVERRIDES = ("input_len", "output_len", "seed", *_LOAD_AXES)
_OVERRIDES = {field.name for field in fields(WorkloadOverrides)} - {"settings", "slo"}
_NEVER_ALONE = ("model", "random_weights", "device", "tenant_weights", *SCALING_OPTIONS)  # one value is no sweep

Axes = dict[str, list[Scalar]]
WorkloadKeys = tuple[tuple[str, Scalar], ...]


@dataclass(frozen=True)
class GridPoint:
    name: str  # of its folder
    settings: dict[str, Scalar]  # of the engine or the server
    workload_keys: WorkloadKeys  # the rate, the concurrency, and any other key of the workload

    @property
    def label(self) -> str:
        return " ".join(
            f"{flag(name)} {as_text(value)}" if name in self.settings or name in _OVERRIDES else as_text((name, value))
            for name, value in (*self.settings.items(), *self.workload_keys)
        )


def split_axes(options: StudyOptions, vary: Sequence[Assignment]) -> tuple[StudyOptions, Axes]:
    """The options that stay fixed, and the lists to sweep."""
    given = options.settings | {name: getattr(options.overrides, name) for name in _LISTED_OVERRIDES}
    lists = {name: value for name, value in given.items() if is_list(value) or value == LADDER}
    for entry in vary:
        problem = "--vary: write NAME=A,B, like --vary prefix_cache=true,false or --vary arrival.cv=1,3"
        name, values = split_assignment(entry, problem)
        name = name.strip("- ")
        lists[name if "." in name else name.replace("-", "_")] = values
    if not lists:  # a list of one is still a sweep
        lists = {name: value for name, value in options.settings.items() if name not in _NEVER_ALONE}
        lists = lists or {name: given[name] for name in _LOAD_AXES if given[name] is not None}
    if not lists:
        raise BadInput("there is nothing to sweep; give a list like --token-budget 128,512 or --rate 1,2,4")
    axes = {name: split_list(name, values) for name, values in lists.items()}
    settings = {name: value for name, value in options.settings.items() if name not in axes}
    swept: dict[str, Any] = dict.fromkeys(_OVERRIDES & axes.keys())
    overrides = replace(options.overrides, **swept)
    return replace(options, settings=settings, overrides=overrides), axes


def budget_ladder(workload: Workload) -> list[Scalar]:
    """From a budget that splits a typical prompt in a few chunks, to one that takes many prompts at once."""
    median_prompt = int(np.median(sample_schedule(workload).lengths()[0]))
    lowest = int(np.clip(2 ** np.floor(np.log2(max(median_prompt // 3, 1))), 32, 4096))
    return [lowest * 4**step for step in range(_LADDER_STEPS)]


def grid_points(axes: Axes, serve_cmd: str | None) -> list[GridPoint]:
    """The workload's keys vary fastest, so that one start of a server serves them all."""
    if (count := prod(map(len, axes.values()))) > MAX_POINTS:
        raise BadInput(f"the sweep has {count:,} points, and the limit is {MAX_POINTS:,}; shorten its lists")
    of_workload = {name for name in axes if _is_workload_key(name, serve_cmd)}
    names, points = sorted(axes, key=lambda name: (name in of_workload, name in _LOAD_AXES)), []
    for number, values in enumerate(product(*(axes[name] for name in names)), 1):
        chosen = dict(zip(names, values, strict=True))
        label = slug("_".join(as_text((name.replace("_", "-"), value)) for name, value in chosen.items()))
        settings = {name: value for name, value in chosen.items() if name not in of_workload}
        workload_keys = tuple((name, value) for name, value in chosen.items() if name in of_workload)
        points.append(GridPoint(f"{number:0{len(str(count))}}-{label}", settings, workload_keys))
    return points


def workload_at(options: StudyOptions, workload_keys: WorkloadKeys) -> Workload:
    changes: dict[str, Any] = {name: value for name, value in workload_keys if name in _OVERRIDES}
    assignments = [(name, value) for name, value in workload_keys if name not in _OVERRIDES]
    changes["settings"] = [*(options.overrides.settings or ()), *assignments]
    overrides = replace(options.overrides, **changes)
    return replace(options, overrides=overrides).workload()


def _is_workload_key(name: str, serve_cmd: str | None) -> bool:
    if name != "rate" and serve_cmd and f"{{{name}}}" in serve_cmd.replace("-", "_"):
        return False
    return name not in EngineOptions.model_fields and (
        name in _OVERRIDES or name.partition(".")[0] in Workload.model_fields
    )
