"""`cbench compare`: what changed between runs, and whether it is a regression."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

from cbench.harness.analysis.comparison import (
    CONFIDENCE,
    Runs,
    are_paired,
    compare_metrics,
    contract_differences,
    failure_shares,
    identical_responses,
    same_slo_and_load,
)
from cbench.harness.analysis.request_metrics import request_metrics
from cbench.harness.analysis.summary import summarize
from cbench.harness.errors import BadInput
from cbench.harness.formatting import UNIT_FORMATS, percent, suggestion
from cbench.harness.metrics import METRICS
from cbench.harness.report.figures import describe_limit, nearest
from cbench.harness.results.folder import INFO, REPORT, RunWarning, check_unused, new_folder
from cbench.harness.results.run import read_run
from cbench.harness.results.studies import (
    ComparedSide,
    CompareResult,
    Comparison,
    MetricChange,
    Regression,
    study_kind,
)
from cbench.harness.results.vllm_results import read_vllm_results
from cbench.harness.running.output import write_study
from cbench.harness.search.points import mean_limits, point_metrics
from cbench.harness.studies.compare.overlay import are_sweeps, overlay

GATED = (
    "ttft_p50_ms",
    "ttft_p95_ms",
    "first_answer_p50_ms",
    "first_answer_p95_ms",
    "tpot_p50_ms",
    "tpot_p95_ms",
    "output_tokens_per_s",
    "goodput_per_s",
    "attainment",
)
_GATED_FOR_EMBEDDINGS = (
    "e2e_p50_ms",
    "e2e_p95_ms",
    "requests_per_s",
    "prompt_tokens_per_s",
    "goodput_per_s",
    "attainment",
)
_AS_IN_AN_SLO = re.compile(r"^(p\d+)_(\w+?)(?:_ms)?$")  # p99_ttft names ttft_p99_ms


def compare(
    names: Sequence[str],
    out: Path | None = None,
    metrics: Sequence[str] = (),
    min_effect: float = 0.05,
    prices: Sequence[float] = (),
    per_user: float | None = None,
) -> tuple[Path, CompareResult]:
    """Compares each later side with the first. `metrics` are those that may regress."""
    if len(names) < 2:
        raise BadInput("compare needs at least two runs, like: cbench compare results/before results/after")
    metrics = [_AS_IN_AN_SLO.sub(r"\2_\1_ms", name) for name in metrics]
    if unknown := sorted(set(metrics) - set(METRICS)):
        raise BadInput(f"--metric {unknown[0]} is not known; {suggestion(unknown[0], METRICS)}")
    if are_sweeps(names):
        return overlay(names, out, prices, per_user)
    if prices or per_user is not None:
        raise BadInput(
            f"{'--price' if prices else '--per-user'} is for comparing sweeps over --concurrency; leave it out"
        )
    check_unused(out)
    sides = [_Side(name) for name in names]
    result = CompareResult(
        comparisons=[_compare_pair(sides[0], other, metrics, min_effect) for other in sides[1:]],
        confidence=CONFIDENCE,
        min_effect=min_effect,
        simulated=any(side.config.target.simulated for side in sides),
        warnings=list(_warnings(sides)),
    )
    folder = new_folder(out, "compare")
    result.reports = {
        side.name: os.path.relpath(side.paths[0] / REPORT, folder) for side in sides if side.paths[0].is_dir()
    }
    write_study(folder, result)
    return folder, result


class _Side:
    """A run, a vLLM result, a folder of repeats, or several of these joined by commas."""

    def __init__(self, name: str) -> None:
        self.name, self.paths = name, list(_run_paths(name))
        runs = [run for path in self.paths for run in (read_vllm_results(path) if path.is_file() else [read_run(path)])]
        if any(not run.requests for run in runs):
            raise BadInput(f"{name} has a run with no requests, so there is nothing to compare")
        if any(run.info.classes.keys() != runs[0].info.classes.keys() for run in runs):
            raise BadInput(f"the runs of {name} have different classes, so they are not repeats of one workload")
        self.runs: Runs = [request_metrics(run) for run in runs]
        self.config = runs[0].info.config
        summaries = [summarize(run) for run in self.runs]
        self.point = point_metrics(summaries)
        warnings = {warning.code: warning for summary in summaries for warning in summary.warnings}
        folders = [str(path.absolute()) for path in self.paths]
        fleets = [summary.fleet.gpu_hours for summary in summaries if summary.fleet and runs[0].info.has_curve]
        self.description = ComparedSide(
            folders=folders,
            config=self.config,
            warnings=list(warnings.values()),
            met=self.point.met,
            limits=mean_limits(summaries),
            requests=summaries[0].requests.scheduled,
            gpu_hours=self.point.gpu_hours or (fmean(fleets) if fleets else None),
        )


def _run_paths(name: str) -> Iterator[Path]:
    for path in [Path(name)] if Path(name).exists() else map(Path, name.split(",")):
        if path.is_dir() and (kind := study_kind(path)):
            raise BadInput(f"{path} holds a {kind}, not a run; name the folders of the runs inside it")
        yield from sorted(info.parent for info in path.glob(f"*/{INFO}") if ".partial-" not in info.parent.name) or [
            path
        ]


def _compare_pair(a: _Side, b: _Side, metrics: Sequence[str], min_effect: float) -> Comparison:
    first_a, first_b = a.runs[0], b.runs[0]
    overall, is_paired = compare_metrics(a.runs, b.runs, None, min_effect), are_paired(a.runs, b.runs)
    if missing := sorted(set(metrics) - set(overall)):
        raise BadInput(f"--metric {missing[0]} is not known for both {a.name} and {b.name}; choose another")
    shared = [name for name in first_a.run.info.classes if name in first_b.run.info.classes]
    has_classes = max(len(first_a.run.info.classes), len(first_b.run.info.classes)) > 1
    by_class = {name: compare_metrics(a.runs, b.runs, name, min_effect) for name in shared if has_classes}
    gates_slo = not metrics or bool({"attainment", "goodput_per_s"} & set(metrics))
    lost = [name for name in shared if gates_slo and _lost_its_slo(a, b, name)]
    regressions = [_slo_regression(a, b, name, has_classes=has_classes) for name in lost]
    gained = (a.point.met, b.point.met) == (False, True) and same_slo_and_load(first_a, first_b)
    if gates_slo and (shares := failure_shares(a.runs, b.runs)):
        message = f"Failed requests went from {percent(shares[0])} to {percent(shares[1])}"
        regressions.append(
            Regression("failures", None, "failures", shares[1] / shares[0] - 1 if shares[0] else None, message)
        )
    too_little_data, generates = [], a.config.target.generates and b.config.target.generates
    for traffic_class, changes in ({None: overall} | by_class).items():
        for metric in metrics or (() if gained else GATED if generates else _GATED_FOR_EMBEDDINGS):
            change = changes.get(metric)
            if change and change.verdict == "worse" and abs(change.change or 1) > min_effect:
                regressions.append(_metric_regression(traffic_class, metric, change))
            elif change and change.evidence == "too_little_data":
                too_little_data.append(_qualified(traffic_class, metric))
    regressions.sort(key=lambda regression: (regression.metric != "slo", -_size(regression)))
    return Comparison(
        a=a.name,
        b=b.name,
        sides=[a.description, b.description],
        paired=is_paired,
        repeats=[len(a.runs), len(b.runs)],
        metrics=overall,
        classes=by_class,
        contract_differences=dict(contract_differences(first_a.run.info.contract, first_b.run.info.contract)),
        responses=identical_responses(first_a, first_b) if is_paired else None,
        regressions=[regression.name for regression in regressions],
        regression_details=regressions,
        too_little_data=too_little_data,
        gained_slo=gained,
    )


def _qualified(traffic_class: str | None, metric: str) -> str:
    return f"{traffic_class}.{metric}" if traffic_class else metric


def _lost_its_slo(a: _Side, b: _Side, name: str) -> bool:
    went_from_met_to_missed = a.point.classes[name].met and b.point.classes[name].met is False
    return bool(went_from_met_to_missed) and same_slo_and_load(a.runs[0], b.runs[0], name)


def _slo_regression(a: _Side, b: _Side, name: str, *, has_classes: bool) -> Regression:
    before, after = a.point.classes[name].attainment, b.point.classes[name].attainment or 0
    traffic_class = name if has_classes else None
    figure = f"attainment falling from {percent(before)} to {percent(after)}"
    declared = {limit.name for limit in b.runs[0].run.info.classes[name].percentile_limits}
    missed = [v for v in b.description.limits if v.traffic_class == name and v.name in declared and v.is_over]
    figure = describe_limit(nearest(missed)[0]) if missed else figure
    message = f"The SLO{f' of {name}' if has_classes else ''} went from met to missed, with {figure}"
    return Regression(_qualified(traffic_class, "slo"), traffic_class, "slo", after / (before or 1) - 1, message)


def _metric_regression(traffic_class: str | None, name: str, change: MetricChange) -> Regression:
    metric = METRICS[name]
    show, whose = UNIT_FORMATS[metric.unit], f" of {traffic_class}" if traffic_class else ""
    message = f"{metric.label}{whose} went from {show(change.a)} to {show(change.b)}"
    return Regression(_qualified(traffic_class, name), traffic_class, name, change.change, message)


def _size(regression: Regression) -> float:
    """As a ratio, so that halving a rate equals doubling a latency."""
    if regression.change is None or regression.change <= -1:
        return math.inf
    return abs(math.log1p(regression.change))


def _warnings(sides: list[_Side]) -> Iterator[RunWarning]:
    for side in sides:
        if any(run.run.info.status != "complete" for run in side.runs):
            yield RunWarning("partial", f"{side.name} is a partial run.")
        if failed := sum(int(run.outcomes.failed.sum()) for run in side.runs):
            message = f"{side.name} has {failed:,} requests that did not succeed, which its latencies leave out."
            yield RunWarning("failures", message)
        if side.config.target.kind == "vllm bench serve":
            message = f"{side.name} is timed from the send, so its TTFT and E2E leave out any wait in its client."
            yield RunWarning("timed_from_send", message)
    if any(len(side.runs) == 1 and not side.config.target.simulated for side in sides):
        message = "With one run a side, the intervals cannot see the machine drift between runs; use run --repeats 3."
        yield RunWarning("no_repeats", message)
