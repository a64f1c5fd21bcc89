"""A short, bounded probe that turns relative rates and limits into numbers."""

import math

import numpy as np

from cbench.engine.core.config import SCALING_OPTIONS
from cbench.harness.analysis.live import record_timings
from cbench.harness.client.options import WORKER_REQUESTS_PER_S, WORKER_TOKENS_PER_S
from cbench.harness.errors import BadInput, CbenchError
from cbench.harness.formatting import flag, number, seconds
from cbench.harness.metrics import LATENCIES, PERCENTILE_LIMITS
from cbench.harness.results.folder import RunWarning
from cbench.harness.results.studies import ProbeResult
from cbench.harness.targets.base import Log, Target
from cbench.harness.targets.bursts import burst, run_burst
from cbench.harness.targets.choice import TargetChoice
from cbench.harness.workload.schedule.build import sample_schedule
from cbench.harness.workload.schedule.schedule import RequestStream, Schedule
from cbench.harness.workload.schedule.stats import schedule_stats
from cbench.harness.workload.spec.slo import Slo, limit_metric
from cbench.harness.workload.spec.units import Relative
from cbench.harness.workload.spec.workload import TrafficClass, Workload

_IDLE_REQUESTS, _IDLE_OUTPUT_TOKENS = 5, 16
_BURST_SIZES = (4, 16, 64, 256, 1024)
_MAX_PROBE_S, _MAX_BURST_S, _MAX_BURST_TOKENS = 45.0, 90.0, 5_000_000
_MIN_GAIN = 1.1


def probe_warnings(probe: ProbeResult) -> list[RunWarning]:
    warnings = [RunWarning("probe_bounded", bound) for bound in probe.bounds]
    if resolved := "; ".join(probe.rates + probe.limits):
        message = f"Relative to this target, so a slower one would get a lower rate and looser limits: {resolved}."
        warnings.insert(0, RunWarning("relative", message))
    return warnings


def require_slo(workload: Workload, purpose: str) -> None:
    if not workload.has_slo:
        raise BadInput(
            f"{purpose} needs an SLO, and {workload.title} declares none; add one like --slo ttft:500ms,tpot:50ms"
        )


def require_fixed_fleet(workload: Workload, choice: TargetChoice, command: str) -> None:
    if choice.simulate and (scaling := choice.engine(workload).changed(SCALING_OPTIONS)):
        raise BadInput(f"{command} is for a fleet of one size; give --replicas in place of {flag(scaling[0])}")


def check_consent(workload: Workload, choice: TargetChoice, *, may_saturate: bool) -> None:
    if workload.has_relative_rate and choice.urls and not choice.serve_cmd and not may_saturate:
        raise BadInput(
            f"the rate of the workload {workload.title} is a share of saturation, and finding that means "
            "saturating the server; give a rate like --rate 2, or allow it with --probe"
        )


def run_probe(target: Target, workload: Workload, log: Log, *, saturate: bool = False) -> ProbeResult:
    probe, sample = ProbeResult(), sample_schedule(workload)
    target.prepare(sample)
    streams = {stream.name: stream for stream in sample.measured if len(stream.prompt_tokens)}
    if workload.has_relative_limits:
        log("Probing latency on the idle target…")
    for traffic in workload.all_classes():
        if traffic.has_relative_limits:
            stream = streams.get(traffic.name) or next(iter(streams.values()))
            probe.idle_s[traffic.name] = _idle_latencies(target, stream)
    if workload.has_relative_rate or saturate:
        log(f"Probing the saturated rate with a few bursts{'' if target.simulated else ', for up to about a minute'}…")
        probe.saturated_rate_per_s = _saturated_rate(target, sample, probe)
    return probe


def resolve(workload: Workload, probe: ProbeResult, *, simulated: bool) -> tuple[Workload, ProbeResult]:
    """The workload with numbers alone, and the probe with a record of what became of each relative one."""
    used = ProbeResult(probe.saturated_rate_per_s, probe.idle_s, bounds=list(probe.bounds))

    def absolute_limits(slo: Slo, idle_s: dict[str, float], whose: str) -> dict[str, float]:
        limits = {}
        for key, limit in slo.all_limits.items():
            if not isinstance(limit, Relative):
                continue
            latency = LATENCIES[limit_metric(key)]
            limits[key] = float(f"{limit.factor * idle_s[latency.name]:.3g}")
            if not simulated and latency.min_limit_s and limits[key] < latency.min_limit_s:
                limits[key] = latency.min_limit_s
                used.bounds.append(f"The {whose}{key} limit was raised to its floor of {seconds(limits[key])}.")
            used.limits.append(f"{whose}{key} {limit.text} idle = {seconds(limits[key])}")
        return limits

    def absolute_keys(traffic: TrafficClass) -> dict[str, object]:
        whose, keys = f"{traffic.name} " if workload.classes else "", dict[str, object]()
        if traffic.has_relative_rate and (saturated := probe.saturated_rate_per_s):
            keys |= traffic.absolute_rates(saturated)
            rate = workload.model_copy(update={"classes": [traffic.model_copy(update=keys)]}).total_rate
            used.rates.append(f"{whose}rate {rate / saturated:.0%} of saturation = {number(rate)}/s")
        if traffic.slo and traffic.has_relative_limits:
            keys["slo"] = traffic.slo.with_limits(absolute_limits(traffic.slo, probe.idle_s[traffic.name], whose))
        return keys

    return workload.with_classes(absolute_keys), used


def _idle_latencies(target: Target, stream: RequestStream) -> dict[str, float]:
    prompt, output = int(np.median(stream.total_prompt_tokens())), int(np.median(stream.output_tokens))
    schedule = burst([prompt] * _IDLE_REQUESTS, [_IDLE_OUTPUT_TOKENS] * _IDLE_REQUESTS, users=1, like=stream)
    records = run_burst(target, schedule, math.inf if target.simulated else _MAX_BURST_S).succeeded("the idle probe")
    timings, medians = record_timings(records), {}
    for name in PERCENTILE_LIMITS:
        values = LATENCIES[name].formula(timings)
        if (values > 0).any():
            medians[name] = float(np.median(values[values > 0]))
    idle_s = dict.fromkeys(PERCENTILE_LIMITS, medians["ttft"]) | medians  # a response in one event has only a TTFT
    # The probe's responses are short, and the longest of their few gaps is mostly jitter.
    decode_s = idle_s["tpot"] * (output - 1) * any(record.output_tokens for record in records)
    first_answer_s = idle_s["ttft"] + stream.extras.reasoning * decode_s
    return idle_s | {"max_itl": idle_s["itl"], "e2e": idle_s["ttft"] + decode_s, "first_answer": first_answer_s}


def _saturated_rate(target: Target, sample: Schedule, probe: ProbeResult) -> float:
    """The requests of a burst are equal, so they start and end together, and no time goes on a thinning tail."""
    stats = schedule_stats(sample)
    prompt = max(round(stats.prompt_tokens.mean * (1 - stats.prefix_reuse)), 1)
    output = round(stats.output_tokens.mean)
    turns = sum(len(s.prompt_tokens) for s in sample.measured) / sum(s.sessions for s in sample.measured)
    best, spent_s, busiest = 0.0, 0.0, max(sample.measured, key=lambda stream: len(stream.prompt_tokens))
    for size in _BURST_SIZES:
        if best and not target.simulated and spent_s + 0.8 * size / best > _MAX_PROBE_S:
            if size == _BURST_SIZES[1]:
                only = _BURST_SIZES[0]
                probe.bounds.append(f"The probe had time for a burst of only {only}, so saturation may be higher.")
            break
        if best and size * (prompt + output) > _MAX_BURST_TOKENS:
            break
        schedule = burst([prompt] * size, [output] * size, like=busiest)
        result = run_burst(target, schedule, math.inf if target.simulated else _MAX_BURST_S)
        try:
            ok = result.succeeded("the probe for the saturated rate")
        except CbenchError as error:
            if best:
                break
            raise CbenchError(f"{error}; give a rate like --rate 1") from error
        took_s = max(record.ended_s or 0 for record in ok)
        previous, best, spent_s = best, max(best, len(ok) / took_s), spent_s + took_s
        if best < previous * _MIN_GAIN:
            break
    client_limit = target.max_workers * min(WORKER_REQUESTS_PER_S, WORKER_TOKENS_PER_S / output)
    if not target.simulated and best > client_limit:
        capped = f"The probed rate of {number(best)}/s was capped at {number(client_limit)}/s"
        probe.bounds.append(f"{capped}, which this client can measure.")
        best = client_limit
    return best / turns
