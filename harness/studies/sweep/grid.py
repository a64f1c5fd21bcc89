"""The points of a sweep: which options were given as lists, and every combination of their values."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import product
from math import prod

import numpy as np

from cbench.engine.core.config import EngineOptions
from cbench.harness.errors import BadInput
from cbench.harness.formatting import flag
from cbench.harness.options.study import StudyOptions
from cbench.harness.options.workload import WorkloadOverrides
from cbench.harness.results.folder import slug
from cbench.harness.workload.schedule.build import sample_schedule
from cbench.harness.workload.spec.workload import Workload

MAX_POINTS = 2000
LADDER = "ladder"
_LADDER_STEPS = 4
_LOAD_AXES = ("concurrency", "rate")
_LISTED_OVERRIDES = ("input_len", "output_len", "seed", *_LOAD_AXES)
_OVERRIDES = {field.name for field in fields(WorkloadOverrides)} - {"settings", "slo"}
_NEVER_ALONE = ("model", "random_weights", "device", "tenant_weights")  # a single value of these is no sweep

Axes = dict[str, list[str]]


@dataclass(frozen=True)
class GridPoint:
    name: str  # of its folder
    settings: dict[str, str]  # of the engine or the server
    workload_keys: tuple[tuple[str, str], ...]  # the rate, the concurrency, and any other key of the workload

    @property
    def label(self) -> str:
        return " ".join(
            f"{flag(name)} {value}" if name in self.settings or name in _OVERRIDES else f"{name}={value}"
            for name, value in (*self.settings.items(), *self.workload_keys)
        )


def split_axes(options: StudyOptions, vary: Sequence[str]) -> tuple[StudyOptions, Axes]:
    """The options that stay fixed, and the lists to sweep."""
    given = options.settings | {name: getattr(options.overrides, name) for name in _LISTED_OVERRIDES}
    lists = {name: text for name, text in given.items() if isinstance(text, str) and ("," in text or text == LADDER)}
    for entry in vary:
        name, equals, text = entry.partition("=")
        if not (equals and name.strip("- ")):
            raise BadInput("--vary: write NAME=A,B, like --vary prefix_cache=true,false or --vary arrival.cv=1,3")
        name = name.strip("- ")
        lists[name if "." in name else name.replace("-", "_")] = text
    if not lists:  # a list of one is still a sweep
        lists = {name: str(value) for name, value in options.settings.items() if name not in _NEVER_ALONE}
        lists = lists or {name: str(given[name]) for name in _LOAD_AXES if given[name] is not None}
    if not lists:
        raise BadInput("there is nothing to sweep; give a list like --token-budget 128,512 or --rate 1,2,4")
    axes = {name: split_list(name, text) for name, text in lists.items()}
    settings = {name: value for name, value in options.settings.items() if name not in axes}
    overrides = replace(options.overrides, **dict.fromkeys(_OVERRIDES & axes.keys()))
    return replace(options, settings=settings, overrides=overrides), axes


def split_list(option: str, text: str) -> list[str]:
    values = list(dict.fromkeys(value.strip() for value in text.split(",")))
    if "" in values:
        raise BadInput(f"{flag(option)} has an empty entry in its list; remove the spare comma")
    return values


def budget_ladder(workload: Workload) -> list[str]:
    """From a budget that splits a typical prompt in a few chunks, to one that takes many prompts at once."""
    median_prompt = int(np.median(sample_schedule(workload).lengths()[0]))
    lowest = int(np.clip(2 ** np.floor(np.log2(max(median_prompt // 3, 1))), 32, 4096))
    return [str(lowest * 4**step) for step in range(_LADDER_STEPS)]


def grid_points(axes: Axes, serve_cmd: str | None) -> list[GridPoint]:
    """The workload's keys vary fastest, so that one start of a server serves them all."""
    if (count := prod(map(len, axes.values()))) > MAX_POINTS:
        raise BadInput(f"the sweep has {count:,} points, and the limit is {MAX_POINTS:,}; shorten its lists")
    of_workload = {name for name in axes if _is_workload_key(name, serve_cmd)}
    names, points = sorted(axes, key=lambda name: (name in of_workload, name in _LOAD_AXES)), []
    for number, values in enumerate(product(*(axes[name] for name in names)), 1):
        chosen = dict(zip(names, values, strict=True))
        label = slug("_".join(f"{name.replace('_', '-')}={value}" for name, value in chosen.items()))
        settings = {name: value for name, value in chosen.items() if name not in of_workload}
        workload_keys = tuple((name, value) for name, value in chosen.items() if name in of_workload)
        points.append(GridPoint(f"{number:0{len(str(count))}}-{label}", settings, workload_keys))
    return points


def workload_at(options: StudyOptions, workload_keys: Sequence[tuple[str, str]]) -> Workload:
    flags = {name: value for name, value in workload_keys if name in _OVERRIDES}
    assignments = [f"{name}={value}" for name, value in workload_keys if name not in _OVERRIDES]
    settings = [*(options.overrides.settings or ()), *assignments]
    overrides = replace(options.overrides, settings=settings, **flags)
    return replace(options, overrides=overrides).workload()


def _is_workload_key(name: str, serve_cmd: str | None) -> bool:
    if name != "rate" and serve_cmd and f"{{{name}}}" in serve_cmd.replace("-", "_"):
        return False
    return name not in EngineOptions.model_fields and (
        name in _OVERRIDES or name.partition(".")[0] in Workload.model_fields
    )
