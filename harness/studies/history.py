"""`cbench history`: how the runs in a folder have moved, with like configurations grouped together."""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct

from cbench.harness.analysis.change_points import change_points, levels, shifts_among
from cbench.harness.arrays import Floats
from cbench.harness.errors import BadInput
from cbench.harness.metrics import COMPARED_LATENCIES, METRICS, percentile_name
from cbench.harness.report.configuration import leaves, without_restatements
from cbench.harness.results import folder as files
from cbench.harness.results.config import token_rate
from cbench.harness.results.folder import RunWarning
from cbench.harness.results.studies import HistoryChange, HistoryGroup, HistoryResult, HistoryRun, study_kind
from cbench.harness.results.summary import LatencyStats, SloResult
from cbench.harness.running.output import write_study

MAX_RUNS = 1000  # of one configuration; change point detection is quadratic
_SIGNIFICANCE, _MIN_EFFECT = 0.01, 0.05
# What makes runs unlike. Versions, seeds and a simulation's costs are left out, since a history is kept to follow them.
_IDENTITY = ["target", "model", "hardware", "gpus", "urls", "engine_options", "warmup", "cache_state"]
_IDENTITY += ["arrival_process", "concurrency", "length_distributions", "slo"]
_APPROXIMATE = ("requests", "engine_options.kv_tokens", "hardware.memory_gib")  # alike when within 20%


class _StoredClass(Struct):
    slo: SloResult


class _StoredSummary(Struct):
    """The part of summary.json that every release has written."""

    latency_ms: dict[str, LatencyStats]
    throughput: dict[str, float | None]
    slo: SloResult
    classes: dict[str, _StoredClass]


@dataclass(frozen=True)
class _Run:
    path: Path
    info: files.RunInfo
    summary: _StoredSummary
    started: datetime  # one with no time zone is in this machine's


def history(folder: Path, out: Path | None = None) -> tuple[Path, HistoryResult]:
    files.check_unused(out)
    runs, warnings = _read_runs(folder)
    if not runs:
        why = f". {warnings[0].message}" if warnings else "; name the folder above them"
        raise BadInput(f"{folder} holds no complete run{why}")
    out = files.new_folder(out, "history")
    grouped: list[tuple[dict[str, object], list[_Run]]] = []
    for run in runs:
        identity = _identity(run.info)
        members = next((members for other, members in grouped if not _differences(identity, other)), None)
        if members is None:
            grouped.append((identity, [run]))
        else:
            members.append(run)
    grouped.sort(key=lambda group: -runs.index(group[1][-1]))  # the one that ran last comes first
    groups = []
    for identity, members in grouped:
        namesakes = [other for other, _ in grouped if other["workload"] == identity["workload"]]
        keys = dict.fromkeys(key for other in namesakes for key in _differences(identity, other))
        entries = [_entry(run, folder, out) for run in members[-MAX_RUNS:]]
        if len(members) > MAX_RUNS:
            message = f"Only the last {MAX_RUNS:,} of {len(members):,} runs of {identity['workload']} are shown."
            warnings.append(RunWarning("left_out", message))
        settings = {key: identity.get(key) for key in without_restatements(keys)}
        groups.append(HistoryGroup(members[0].info.name, members[-1].info.config, settings, entries, _changes(entries)))
    if any(run.info.contract.get("relative") for run in runs):
        message = "Relative rates and limits follow the target's speed, which can hide a change; use absolute ones."
        warnings.append(RunWarning("relative", message))
    simulated = any(run.info.config.target.simulated for run in runs)
    result = HistoryResult(simulated=simulated, warnings=warnings, source=str(folder), groups=groups)
    write_study(out, result)
    return out, result


def _run_folders(folder: Path) -> Iterator[Path]:
    """The runs of a study are left out: they are not a series over time. Links are followed to each folder once."""
    seen = set[Path]()
    for parent, children, names in os.walk(folder, followlinks=True):
        path, is_new = Path(parent), Path(parent).resolve() not in seen
        seen.add(path.resolve())
        children.sort(key=lambda name: ((path / name).is_symlink(), name))
        if files.INFO in names or not is_new or _is_study(path):
            children.clear()
        if files.INFO in names and is_new:
            yield path


def _is_study(folder: Path) -> bool:
    """Other tools write a plan.json too."""
    try:
        return bool(kind := study_kind(folder)) and b'"format_version"' in (folder / f"{kind}.json").read_bytes()
    except OSError:
        return False


def _read_runs(folder: Path) -> tuple[list[_Run], list[RunWarning]]:
    if not folder.is_dir():
        raise BadInput(f"{folder} is not a folder")
    runs, warnings = [], []
    for path in sorted(_run_folders(folder)):
        try:
            info = files.read_info(path)
            if info.status != "complete":
                raise BadInput("it is a partial run")
            summary = msgspec.convert(files.read_json(path / files.SUMMARY), _StoredSummary)
            runs.append(_Run(path, info, summary, datetime.fromisoformat(info.started).astimezone()))
        except (BadInput, ValueError, msgspec.ValidationError) as error:
            warnings.append(RunWarning("left_out", f"{path} is left out: {error}."))
    # `started` is in whole seconds, and simulations can be quicker than that.
    runs.sort(key=lambda run: (run.started, (run.path / files.SUMMARY).stat().st_mtime))
    return runs, warnings


def _identity(info: files.RunInfo) -> dict[str, object]:
    contract = {key: info.contract.get(key) for key in _IDENTITY}
    contract["urls"] = [re.sub(r"(localhost|127\.0\.0\.1):\d+", r"\1", url) for url in info.config.target.urls or ()]
    contract |= {"workload": info.name, "requests": info.planned_requests}
    relative = info.contract.get("relative")
    for kind, resolved in (("rates", ("arrival_process", "requests")), ("limits", ("slo",))):
        if isinstance(relative, dict) and relative.get(kind):  # as declared: each run resolves them anew
            contract |= dict.fromkeys(resolved) | {kind: [text.partition(" = ")[0] for text in relative[kind]]}
    return {".".join(key): value for key, value in leaves(contract) if key != ("gpus",) or value}


def _differences(a: dict[str, object], b: dict[str, object]) -> list[str]:
    def are_alike(key: str) -> bool:
        x, y = a.get(key), b.get(key)
        if key in _APPROXIMATE and isinstance(x, int) and isinstance(y, int):
            return math.isclose(x, y, rel_tol=0.2)
        was_added_later = (key not in a or key not in b) and re.fullmatch(r"gpus|engine_options\.\w+", key)
        return x == y or bool(was_added_later)

    return [key for key in a | b if not are_alike(key)]


def _entry(run: _Run, source: Path, out: Path) -> HistoryRun:
    summary = run.summary
    has_reasoning = summary.latency_ms.get("first_answer") != summary.latency_ms.get("ttft")
    metrics = {
        percentile_name(name, percentile): summary.latency_ms[name].at(percentile)
        for name in COMPARED_LATENCIES
        if name in summary.latency_ms and (name != "first_answer" or has_reasoning)
        for percentile in ("p50", "p95")
    }
    attainments = [group.slo.attainment for group in summary.classes.values() if group.slo.met is not None]
    rate = token_rate(run.info.config)
    metrics[rate] = summary.throughput.get(rate)
    metrics["goodput_per_s"] = summary.slo.goodput_per_s
    metrics["attainment"] = min((value for value in attainments if value is not None), default=None)
    known = {name: value for name, value in metrics.items() if value is not None}
    name = run.path.resolve().name if run.path == source else str(run.path.relative_to(source))
    return HistoryRun(name, os.path.relpath(run.path, out), run.info.started, run.info.tags, summary.slo.met, known)


def _changes(runs: list[HistoryRun]) -> list[HistoryChange]:
    """By run, and the largest first. Once one metric has placed a change, the others are tested there too."""
    series = {
        name: np.array([run.metrics[name] for run in runs])
        for name in METRICS
        if all(name in run.metrics for run in runs)
    }
    scaled = {name: _scaled(name, values) for name, values in series.items()}

    def above_min_effect(name: str, starts: list[int]) -> Iterator[HistoryChange]:
        for start, (before, after) in zip(starts, pairwise(levels(series[name], starts)), strict=True):
            if abs(after - before) > _MIN_EFFECT * before:
                is_better = (after > before) == METRICS[name].higher_is_better
                yield HistoryChange(start, name, before, after, "better" if is_better else "worse")

    found = {
        name: list(above_min_effect(name, change_points(scaled[name], _SIGNIFICANCE / len(series)))) for name in series
    }
    starts = sorted({change.run for changes in found.values() for change in changes})
    changes = [
        change
        for name in series
        for change in found[name] or above_min_effect(name, shifts_among(scaled[name], starts, _SIGNIFICANCE))
    ]
    return sorted(changes, key=lambda c: (c.run, -abs(math.log((c.after + 1e-9) / (c.before + 1e-9)))))


def _scaled(name: str, values: Floats) -> Floats:
    """To a scale on which noise does not depend on the level."""
    if METRICS[name].unit == "fraction":
        return np.arcsin(np.sqrt(values))
    # The offset keeps a queue time of microseconds, or a goodput of zero, from dominating.
    return np.log(values + (1.0 if METRICS[name].unit == "ms" else 0.01 * values.max() + 1e-9))
