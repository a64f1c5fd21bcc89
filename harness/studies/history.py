"""`cbench history`: how the runs in a folder have moved, with like configurations grouped together."""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import msgspec
from msgspec import Struct

from cbench.harness.analysis.run_changes import significant_changes
from cbench.harness.errors import BadInput
from cbench.harness.metrics import COMPARED_LATENCIES, percentile_name
from cbench.harness.report.configuration import leaves, without_restatements
from cbench.harness.report.labels import workload_title
from cbench.harness.results import folder as files
from cbench.harness.results.config import token_rate
from cbench.harness.results.folder import RunWarning
from cbench.harness.results.studies import (
    DATA_DIGEST,
    Difference,
    HistoryGroup,
    HistoryResult,
    HistoryRun,
    HistorySwitch,
    study_kind,
)
from cbench.harness.results.summary import ClassSlo, LatencyStats, LimitValue, SloResult
from cbench.harness.running.output import write_study

MAX_RUNS = 1000  # of one configuration; change point detection is quadratic
_DIGEST_CHARS = 8
# What makes runs unlike. Versions, seeds and a simulation's costs are left out, since a history is kept to follow them.
_IDENTITY = ["target", "model", "hardware", "gpus", "urls", "engine_options", "warmup", "cache_state"]
_IDENTITY += ["arrival_process", "concurrency", "length_distributions", "slo"]
_APPROXIMATE = ("requests", "engine_options.kv_tokens", "hardware.memory_gib")  # alike when within 20%
_CONSEQUENCES = ("requests", "gpus", "engine_options.kv_tokens")  # of a rate or a file, a layout, and nearly anything


class _StoredClass(Struct):
    slo: ClassSlo


class _StoredSummary(Struct):
    """The part of summary.json that every release has written."""

    latency_ms: dict[str, LatencyStats]
    throughput: dict[str, float | None]
    slo: SloResult
    classes: dict[str, _StoredClass]
    limits: list[LimitValue] = []  # without it, only those on percentiles are known


@dataclass(frozen=True)
class _Run:
    path: Path
    info: files.RunInfo
    summary: _StoredSummary
    started: datetime  # one with no time zone is in this machine's


@dataclass
class _Series:
    identity: dict[str, object]
    runs: list[_Run]
    first: int  # the places of its oldest and its newest run among all
    last: int

    @property
    def workload(self) -> str:
        return self.runs[0].info.name

    def may_follow(self, other: "_Series") -> bool:
        """A simulation does not take the place of a real server, nor the reverse."""
        is_same_kind = self.identity.get("target") == other.identity.get("target")
        return is_same_kind and self.workload == other.workload and other.last < self.first


def history(folder: Path, out: Path | None = None) -> tuple[Path, HistoryResult]:
    files.check_unused(out)
    runs, warnings = _read_runs(folder)
    if not runs:
        why = f". {warnings[0].message}" if warnings else "; name the folder above them"
        raise BadInput(f"{folder} holds no complete run{why}")
    out = files.new_folder(out, "history")
    series, groups = _series(runs), []
    for one, follows in zip(series, _switches(series), strict=True):
        namesakes = [other for other in series if other.workload == one.workload]
        keys = dict.fromkeys(key for other in namesakes for key in _settings_apart(one.identity, other.identity))
        entries, newest = [_entry(run, folder, out) for run in one.runs[-MAX_RUNS:]], one.runs[-1]
        if len(one.runs) > MAX_RUNS:
            title = workload_title(one.workload, newest.info.config)
            message = f"Only the last {MAX_RUNS:,} of {len(one.runs):,} runs of {title} are shown."
            warnings.append(RunWarning("left_out", message))
        groups.append(
            HistoryGroup(
                name=one.workload,
                config=newest.info.config,
                settings={key: one.identity.get(key) for key in without_restatements(keys)},
                runs=entries,
                changes=significant_changes([entry.metrics for entry in entries]),
                follows=follows,
                limits_ms={name: _limits_ms(traffic) for name, traffic in newest.info.classes.items()},
                target=max(filter(None, (c.attainment for c in newest.info.classes.values())), default=None),
            )
        )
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


def _series(runs: list[_Run]) -> list[_Series]:
    """The one that ran last comes first. A run that lacks what later releases record joins the newest that fits."""
    series: list[_Series] = []
    for place, run in enumerate(runs):
        identity = _identity(run.info)
        alike = (index for index, one in enumerate(series) if not _differences(identity, one.identity))
        index = next(alike, None)
        one = _Series(identity, [], place, place) if index is None else series.pop(index)
        one.runs.append(run)
        one.identity, one.last = identity | one.identity, place
        series.insert(0, one)
    return series


def _switches(series: list[_Series]) -> list[HistorySwitch | None]:
    """Each follows the most similar that had ended. Those that take turns, as in a nightly matrix, follow none."""
    switches: list[HistorySwitch | None] = [None] * len(series)
    free = list(range(len(series)))
    for index, one in sorted(enumerate(series), key=lambda entry: entry[1].first):
        ended = [other for other in free if one.may_follow(series[other])]
        apart = {other: _settings_apart(series[other].identity, one.identity) for other in ended}
        if (nearest := min(apart, key=lambda other: len(apart[other]), default=None)) is not None:
            free.remove(nearest)
            before = series[nearest].identity
            settings = {key: Difference(before.get(key), one.identity.get(key)) for key in apart[nearest]}
            switches[index] = HistorySwitch(nearest, settings)
    return switches


def _settings_apart(a: dict[str, object], b: dict[str, object]) -> list[str]:
    """Without those that follow from another."""
    keys = without_restatements(_differences(a, b))
    for consequence in _CONSEQUENCES:
        if len(keys) > 1 and consequence in keys:
            keys.remove(consequence)
    return keys


def _identity(info: files.RunInfo) -> dict[str, object]:
    contract = {key: info.contract.get(key) for key in _IDENTITY}
    contract["urls"] = [re.sub(r"(localhost|127\.0\.0\.1):\d+", r"\1", url) for url in info.config.target.urls or ()]
    contract |= {"workload": info.name, "requests": info.planned_requests}
    if info.data_digest:
        contract[DATA_DIGEST] = info.data_digest[:_DIGEST_CHARS]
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
        was_added_later = (key not in a or key not in b) and re.fullmatch(
            rf"gpus|{DATA_DIGEST}|engine_options\.\w+", key
        )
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
    limits = summary.limits or [
        LimitValue(traffic_class, key, result.limit_ms, result.value_ms)
        for traffic_class, group in summary.classes.items()
        for key, result in group.slo.percentiles.items()
        if result.value_ms is not None or not result.met
    ]
    folder = os.path.relpath(run.path, out)
    return HistoryRun(name, folder, run.info.started, run.info.tags, summary.slo.met, known, limits)


def _limits_ms(traffic: files.ClassInfo) -> dict[str, float]:
    limits_s = traffic.limits_s | {limit.name: limit.limit_s for limit in traffic.percentile_limits}
    return {name: 1e3 * limit_s for name, limit_s in limits_s.items()}
