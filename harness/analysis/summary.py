"""Computes a run's summary from its requests."""

import math
import re
from collections import Counter

import numpy as np
from msgspec.structs import asdict

from cbench.harness.analysis.advice import evidence, run_advice
from cbench.harness.analysis.cache_curve import cache_curve
from cbench.harness.analysis.causes import rank_causes
from cbench.harness.analysis.engine_stats import engine_stats, peak, prefix_hit_rate, scraped_queue_time
from cbench.harness.analysis.fairness import fairness
from cbench.harness.analysis.fleet import fleet_stats
from cbench.harness.analysis.intervals import RunEstimates, convergence_warnings
from cbench.harness.analysis.objectives import Objective, limit_values, objectives, worst
from cbench.harness.analysis.pools import pool_logs
from cbench.harness.analysis.prediction_error import add_prediction_error
from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.analysis.statistics import Series
from cbench.harness.analysis.steady_state import (
    Window,
    latency_growth,
    queue_growth,
    steady_state,
    steady_window,
    tokens_per_s_per_user,
)
from cbench.harness.analysis.utilization import TRANSFER, utilization
from cbench.harness.analysis.warnings import run_warnings
from cbench.harness.arrays import Floats, Ints, Mask, encode_texts, fill_unknown, is_given, known
from cbench.harness.metrics import HEADLINE_LATENCIES, LATENCIES, PERCENTILES
from cbench.harness.results.columns import Columns
from cbench.harness.results.folder import ClassInfo
from cbench.harness.results.records import OUTCOMES
from cbench.harness.results.summary import (
    ClassSlo,
    ClassSummary,
    ClientStats,
    Disaggregation,
    ErrorGroup,
    GroupSummary,
    Hour,
    LatencyStats,
    ModelSummary,
    PercentileResult,
    PoolSummary,
    PromptLengthBucket,
    ReplicaSummary,
    RequestCounts,
    RunSlo,
    SessionStats,
    SloResult,
    Summary,
    Throughput,
)

_MAX_ERROR_GROUPS = 20
_NUMBER = re.compile(r"(?<![0-9a-f-])[a-f-]*[0-9][0-9a-f-]*")  # or a hexadecimal id
_MAX_CLASSES_WITH_INTERVALS = 50
_MAX_MODELS = 100
_MAX_HOURS = 31 * 24


def summarize(metrics: RequestMetrics) -> Summary:
    info, window = metrics.run.info, steady_window(metrics)
    growths = latency_growth(metrics, window) if window and not info.has_curve else []  # it needs a steady load
    growth = queue_growth(growths)
    overall = group_summary(metrics, metrics.all_rows)
    if not overall.latency_ms["queue"].count:
        overall.latency_ms["queue"] = scraped_queue_time(metrics.run.samples)
    all_objectives = objectives(metrics, metrics.all_rows)
    estimates = RunEstimates(metrics, metrics.all_rows, is_overloaded=bool(growth))
    classes, class_estimates = {}, {}
    for name, traffic in info.classes.items():
        rows, is_alone = metrics.where("class", name), len(info.classes) == 1
        slo = _class_slo(metrics, rows, traffic, [o for o in all_objectives if o.traffic_class == name])
        classes[name] = ClassSummary(**asdict(overall if is_alone else group_summary(metrics, rows)), slo=slo)
        classes[name].sessions = _sessions(metrics, rows, [traffic])
        if len(info.classes) <= _MAX_CLASSES_WITH_INTERVALS and not info.has_curve:
            class_estimates[name] = estimates if is_alone else RunEstimates(metrics, rows, is_overloaded=False)
            classes[name].intervals = class_estimates[name].intervals()
    replicas = _replicas(metrics)
    summary = Summary(
        **asdict(overall),
        name=info.name,
        started=info.started,
        status=info.status,
        tags=info.tags,
        config=info.config,
        contract=info.contract,
        slo=_run_slo(metrics, all_objectives, classes),
        limits=limit_values(metrics, metrics.all_rows),
        scaled_by="rate" if info.offered_s is not None else "concurrency" if info.concurrency else None,
        follows_curve=info.has_curve,
        steady_state=steady_state(metrics, window) if window else None,
        sessions=_sessions(metrics, metrics.all_rows, list(info.classes.values())),
        engine=engine_stats(metrics),
        client=_client_stats(metrics),
        classes=classes,
        models=_models(metrics),
        replicas=replicas,
        imbalance=_imbalance(metrics, len(replicas)),
        disaggregation=_disaggregation(metrics, window),
        fleet=fleet_stats(metrics),
        hours=_hours(metrics),
        fairness=fairness(metrics),
        by_prompt_length=_by_prompt_length(metrics),
        intervals={} if info.has_curve else estimates.intervals(),
        prediction=info.prediction,
        errors=_errors(metrics),
        causes=rank_causes(metrics),
    )
    summary.cache_curve = cache_curve(metrics, summary.engine.prefix_hit_rate)
    if window and summary.sessions and info.offered_s and not info.starts_steady and window.ramp_up_s > window.end_s:
        summary.slo.builds_up_s = window.ramp_up_s
    if growth:
        summary.slo.queue_growth, summary.slo.growing_class = growth.slope, growth.traffic_class
    elif growths:
        summary.slo.queue_growth = 0.0
    if summary.causes is None:
        summary.evidence = evidence(metrics, summary)
    if summary.slo.met is False:
        found = run_advice(info.advice, summary.causes or [])
        summary.advice, summary.advice_note, summary.overload = found.advice, found.note or None, found.overload
        summary.out_of_reach = found.out_of_reach
    with_slo = [found for name, found in class_estimates.items() if info.classes[name].has_slo]
    summary.warnings = run_warnings(metrics, summary) + convergence_warnings([estimates, *with_slo], window)
    add_prediction_error(metrics, summary)
    return summary


def latency_stats(series: Series) -> LatencyStats:
    if not len(series.values):
        return LatencyStats()
    percentiles = [series.quantile(percentile / 100) for percentile in (*PERCENTILES.values(), 100)]
    return LatencyStats(len(series.values), *(np.array([series.values.mean(), *percentiles]) * 1e3).round(6).tolist())


def group_summary(metrics: RequestMetrics, rows: Mask) -> GroupSummary:
    ok, outcomes = rows & metrics.outcomes.ok, Counter(metrics["outcome"][rows].tolist())

    def rate(total: float) -> float | None:
        return float(total / metrics.busy_s) if metrics.busy_s and not math.isnan(total) else None

    return GroupSummary(
        requests=RequestCounts(int(rows.sum()), **{name: outcomes[name] for name in OUTCOMES}),
        throughput=Throughput(
            requests_per_s=rate(ok.sum()),
            output_tokens_per_s=rate(metrics["output_tokens"][ok].sum()) if metrics.timings.generates else None,
            prompt_tokens_per_s=rate(metrics["prompt_tokens"][ok].sum()),
            output_tokens_per_s_per_user=tokens_per_s_per_user(metrics, rows),
        ),
        latency_ms={name: latency_stats(metrics.series(name, rows)) for name in LATENCIES},
    )


def _group_slo(metrics: RequestMetrics, rows: Mask) -> SloResult:
    broken = {name: int((rows & exceeded).sum()) for name, exceeded in metrics.verdicts.exceeded.items()}
    return SloResult(attainment=metrics.attainment(rows), goodput_per_s=metrics.goodput(rows), broken=broken)


def _class_slo(metrics: RequestMetrics, rows: Mask, traffic: ClassInfo, its_objectives: list[Objective]) -> ClassSlo:
    if not traffic.has_slo:
        return ClassSlo()
    slo = ClassSlo(**asdict(_group_slo(metrics, rows)), target=traffic.attainment)
    slo.limits_ms = {name: round(seconds * 1e3, 6) for name, seconds in traffic.limits_s.items()}
    slo.met = None if slo.attainment is None else all(objective.met for objective in its_objectives)
    by_limit = {objective.percentile_limit: objective for objective in its_objectives}
    for limit in traffic.percentile_limits:
        objective = by_limit.get(limit)
        value_ms = objective.slo_scale * limit.limit_s * 1e3 if objective else math.inf
        slo.percentiles[limit.name] = PercentileResult(
            latency=limit.latency,
            percentile=limit.percentile,
            limit_ms=round(limit.limit_s * 1e3, 6),
            value_ms=round(value_ms, 6) if math.isfinite(value_ms) else None,
            met=objective.met if objective else True,
        )
    return slo


def _run_slo(metrics: RequestMetrics, all_objectives: list[Objective], classes: dict[str, ClassSummary]) -> RunSlo:
    if not metrics.has_slo:
        return RunSlo()
    slo = RunSlo(**asdict(_group_slo(metrics, metrics.all_rows)))
    verdicts = {name: group.slo.met for name, group in classes.items() if group.slo.met is not None}
    slo.met, slo.worst_class = all(verdicts.values()) if verdicts else None, next(iter(verdicts), None)
    if objective := worst(all_objectives):
        slo_scale = max(objective.slo_scale for objective in all_objectives)
        slo.worst_class, slo.limiting = objective.traffic_class, objective.limiting
        slo.slo_scale = slo_scale if math.isfinite(slo_scale) else None
    return slo


def _sessions(metrics: RequestMetrics, rows: Mask, classes: list[ClassInfo]) -> SessionStats | None:
    if not (rows := rows & ~np.isnan(metrics["session"])).any():
        return None
    keys = metrics["session"][rows] * len(metrics.run.info.classes) + metrics.class_ids[rows]
    order = np.argsort(keys, kind="stable")
    turns, firsts = metrics.table.take(rows).take(order), np.flatnonzero(np.diff(keys[order], prepend=-1))
    time_s = np.fmax.reduceat(turns["last_token_s"], firsts) - np.fmin.reduceat(turns["scheduled_s"], firsts)
    waiting_s = np.add.reduceat(_without_overlaps(turns, firsts), firsts)
    num_ok = np.add.reduceat(turns["ok"], firsts, dtype=int)
    whole = (num_ok == np.fmax.reduceat(turns["session_turns"], firsts)) & ~np.isnan(time_s)
    stats = SessionStats(len(firsts), int(whole.sum()), *(latency_stats(Series(s[whole])) for s in (time_s, waiting_s)))
    if len(estimates := [traffic.session_times_s for traffic in classes if traffic.session_times_s]) == 1:
        stats.estimated_time_ms = LatencyStats(0, *(round(1e3 * seconds, 3) for seconds in estimates[0]))
    return stats


def _without_overlaps(turns: Columns, firsts: Ints) -> Floats:
    """Each turn's E2E, less the time that it shares with a sub-agent. A session's turns are in order of arrival."""
    e2e_s = np.nan_to_num(turns["e2e_s"])
    if not turns["agent"].any():
        return e2e_s
    start_s, sessions = turns["scheduled_s"], np.repeat(np.arange(len(firsts)), np.diff(firsts, append=len(turns)))
    start_s = start_s + sessions * (np.ptp(start_s) + e2e_s.max())  # so that no two sessions overlap
    busy_until_s = np.maximum.accumulate(start_s + e2e_s)
    return busy_until_s - np.maximum(start_s, np.append(-np.inf, busy_until_s[:-1]))


def _hours(metrics: RequestMetrics) -> list[Hour]:
    """The late turns of sessions count with the last hour."""
    info, hours = metrics.run.info, []
    count = math.ceil((info.offered_s or 0) / 3600 - 1e-9)
    if not (metrics.has_slo and (info.has_curve or info.fleet.lives) and 1 < count <= _MAX_HOURS):
        return []
    places = np.minimum(metrics["scheduled_s"] // 3600, count - 1)
    for hour in range(count):
        found = objectives(metrics, rows := places == hour)
        met = all(objective.met for objective in found) if found else None
        hours.append(Hour(3600.0 * hour, int(rows.sum()), metrics.attainment(rows), met))
    return hours


def _models(metrics: RequestMetrics) -> dict[str, ModelSummary]:
    if not metrics.has_models:
        return {}
    default = metrics.run.info.config.target.model or "the server's model"
    names, places = encode_texts(np.where(is_given(metrics["model"]), metrics["model"], default))
    models = {}
    for place in np.argsort(-np.bincount(places), kind="stable")[:_MAX_MODELS].tolist():
        rows = places == place
        slo = _group_slo(metrics, rows) if metrics.has_slo else SloResult()
        models[names[place]] = ModelSummary(**asdict(group_summary(metrics, rows)), slo=slo)
    return models


def _replicas(metrics: RequestMetrics) -> list[ReplicaSummary]:
    target, replicas = metrics.run.info.config.target, []
    numbers = [life.number + 1 for life in metrics.run.info.fleet.lives_in("")]
    count = max(numbers, default=target.engine.replicas if target.engine else 1)
    urls = target.urls or [f"replica {index}" for index in range(count)]
    for index, url in enumerate(urls if len(urls) > 1 else []):
        rows = metrics.where("replica", index)
        slo = _group_slo(metrics, rows) if metrics.has_slo else SloResult()
        replicas.append(
            ReplicaSummary(
                **asdict(group_summary(metrics, rows)),
                url=url,
                slo=slo,
                prefix_hit_rate=prefix_hit_rate(metrics.table.take(rows), None),
            )
        )
    return replicas


def _imbalance(metrics: RequestMetrics, num_replicas: int) -> float | None:
    if not num_replicas or metrics.run.info.fleet.lives:
        return None
    tokens = np.bincount(metrics["replica"], np.nan_to_num(metrics["prompt_tokens"]) + metrics["output_tokens"])
    return float(tokens.max() * num_replicas / tokens.sum()) if tokens.sum() else None


def _disaggregation(metrics: RequestMetrics, window: Window | None) -> Disaggregation | None:
    if len(logs := pool_logs(metrics)) < 2:
        return None
    used = utilization(metrics, window) if window else {}
    pools = [
        PoolSummary(
            name=pool.name,
            hardware=str(pool.target.hardware or "") or None,
            replicas=pool.engine.replicas,
            tp=pool.engine.tp,
            dp=pool.engine.dp,
            ep=pool.engine.ep,
            gpus=pool.target.gpus and pool.target.gpus - ((pool.target.prefill and pool.target.prefill.gpus) or 0),
            utilization=used.get(pool.name),
            peak_running=peak(pool, "running"),
            peak_waiting=peak(pool, "waiting"),
            peak_kv_usage=peak(pool, "kv_usage"),
        )
        for pool in logs
    ]
    return Disaggregation(pools, used.get(TRANSFER), max(used, key=used.__getitem__, default=None))


def _client_stats(metrics: RequestMetrics) -> ClientStats:
    was_sent = ~np.isnan(metrics.timings.sent_s)
    sent = np.sort(metrics.timings.sent_s[was_sent])
    ended = np.sort(np.nan_to_num(metrics.timings.ended_s[was_sent], nan=np.inf))
    # A request that ends at the instant when another is sent does not overlap it.
    in_flight = np.arange(1, len(sent) + 1) - np.searchsorted(ended, sent, side="right")
    return ClientStats(
        achieved_rate_per_s=float((len(sent) - 1) / np.ptp(sent)) if len(sent) and np.ptp(sent) else None,
        send_lag_ms=latency_stats(Series(known(metrics["send_lag_s"]))),
        loop_lag_ms=metrics.run.info.loop_lag_ms,
        peak_concurrency=int(in_flight.max(initial=0)),
        tokens_counted_by=dict(Counter(metrics["counted_by"][metrics.outcomes.ok].tolist()).most_common()),
    )


def _by_prompt_length(metrics: RequestMetrics) -> list[PromptLengthBucket]:
    """In buckets that double. A run whose prompts all lie in one bucket has none."""
    lengths = fill_unknown(metrics["prompt_tokens"], metrics["asked_prompt_tokens"])
    exponents = np.floor(np.log2(np.maximum(lengths, 1)))
    present = sorted(set(known(exponents).astype(int).tolist()))
    names = [name for name in HEADLINE_LATENCIES if not LATENCIES[name].per_event]
    buckets = []
    for exponent in present if len(present) > 1 else []:
        rows = exponents == exponent
        latency_ms = {name: latency_stats(metrics.series(name, rows)) for name in names}
        bounds = 2**exponent, 2 ** (exponent + 1) - 1
        buckets.append(PromptLengthBucket(*bounds, int(rows.sum()), metrics.attainment(rows), latency_ms))
    return buckets


def _errors(metrics: RequestMetrics) -> list[ErrorGroup]:
    """Messages that differ only in their numbers, past the HTTP status, form one group."""
    failed, groups = metrics.table.take(is_given(metrics["error"])), dict[tuple[str, str], ErrorGroup]()
    for (outcome, error), count in Counter(zip(failed["outcome"], failed["error"], strict=True)).items():
        kind = error[:9] + _NUMBER.sub("#", error[9:])
        groups.setdefault((outcome, kind), ErrorGroup(outcome, error, 0)).count += count
    return [groups[key] for key in sorted(groups, key=lambda key: (-groups[key].count, key))[:_MAX_ERROR_GROUPS]]
