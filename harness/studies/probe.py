"""A short, bounded probe that turns relative rates and limits into numbers."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cbench.harness.analysis.live import record_latencies
from cbench.harness.client.worker_pool import WORKER_REQUESTS_PER_S, WORKER_TOKENS_PER_S
from cbench.harness.errors import BadInput, CbenchError
from cbench.harness.formatting import number, seconds
from cbench.harness.results.folder import RunWarning
from cbench.harness.targets.base import Log, Target
from cbench.harness.targets.bursts import burst, run_burst
from cbench.harness.targets.choice import TargetChoice
from cbench.harness.workload.schedule.build import sample_schedule
from cbench.harness.workload.schedule.schedule import RequestStream, Schedule
from cbench.harness.workload.schedule.stats import schedule_stats
from cbench.harness.workload.spec.units import Relative
from cbench.harness.workload.spec.workload import TrafficClass, Workload

# Below these, a limit would judge the client's and the system's jitter.
FLOORS_S = {"ttft": 0.02, "tpot": 0.002, "max_itl": 0.02, "e2e": 0.05}
_IDLE_REQUESTS, _IDLE_OUTPUT_TOKENS = 5, 16
_WAVES = (4, 16, 64, 256, 1024)
_MAX_PROBE_S, _MAX_WAVE_S, _MAX_WAVE_TOKENS = 45.0, 90.0, 5_000_000
_MIN_GAIN = 1.1


@dataclass
class Probe:
    saturated_rate_per_s: float | None = None  # of arrivals, each of which may be a session
    idle_s: dict[str, dict[str, float]] = field(default_factory=dict)  # by class
    rates: list[str] = field(default_factory=list)  # what was relative, and what it became
    limits: list[str] = field(default_factory=list)
    bounds: list[str] = field(default_factory=list)

    def notices(self) -> list[RunWarning]:
        relative = (
            f"Relative to this target, so a slower one would get easier terms: {'; '.join(self.rates + self.limits)}."
        )
        found = [RunWarning("relative", relative)] if self.rates or self.limits else []
        return found + [RunWarning("probe_bounded", bound) for bound in self.bounds]


def check_consent(workload: Workload, choice: TargetChoice, *, probe: bool) -> None:
    if workload.has_relative_rate and choice.urls and not choice.serve_cmd and not probe:
        raise BadInput(
            f"the rate of {workload.name} is a share of saturation, and finding that means saturating the server; "
            "give a rate like --rate 2, or allow it with --probe"
        )


def run_probe(target: Target, workload: Workload, log: Log, *, saturate: bool = False) -> Probe:
    probe, sample = Probe(), sample_schedule(workload)
    target.prepare(sample)
    streams = {stream.name: stream for stream in sample.measured if len(stream.prompt_tokens)}
    if workload.has_relative_limits:
        log("Probing latency on the idle target…")
        for traffic in workload.all_classes():
            if traffic.has_relative_limits:
                probe.idle_s[traffic.name] = _idle_latencies(
                    target, streams.get(traffic.name) or next(iter(streams.values()))
                )
    if workload.has_relative_rate or saturate:
        log(
            "Probing the saturated rate with a few bursts"
            + ("…" if target.simulated else ", for up to about a minute…")
        )
        probe.saturated_rate_per_s = _saturated_rate(target, sample, probe)
    return probe


def resolve(workload: Workload, probe: Probe, *, simulated: bool) -> tuple[Workload, Probe]:
    """The workload with numbers alone, and the probe with a record of what became of each relative one."""
    used = Probe(probe.saturated_rate_per_s, probe.idle_s, bounds=list(probe.bounds))

    def change(traffic: TrafficClass) -> dict[str, Any]:
        whose, keys = f"{traffic.name} " if workload.classes else "", {}
        if traffic.has_relative_rate and (saturated := probe.saturated_rate_per_s):
            keys = traffic.absolute_rates(saturated)
            rate = keys["arrival"].mean_rate if "arrival" in keys else keys["trace"].rate
            used.rates.append(f"{whose}rate {rate / saturated:.0%} of saturation = {number(rate)}/s")
        if traffic.slo and traffic.has_relative_limits:
            limits = {}
            for name, limit in traffic.slo.limits.items():
                if isinstance(limit, Relative):
                    limits[name] = float(f"{limit.factor * probe.idle_s[traffic.name][name]:.3g}")
                    if not simulated and limits[name] < FLOORS_S[name]:
                        limits[name] = FLOORS_S[name]
                        used.bounds.append(
                            f"The {whose}{name} limit was raised to its floor of {seconds(limits[name])}."
                        )
                    used.limits.append(f"{whose}{name} {limit.text} idle = {seconds(limits[name])}")
            keys["slo"] = traffic.slo.model_copy(update=limits)
        return keys

    return workload.with_classes(change), used


def _idle_latencies(target: Target, stream: RequestStream) -> dict[str, float]:
    prompt, output = int(np.median(stream.total_prompt_tokens())), int(np.median(stream.output_tokens))
    schedule = burst([prompt] * _IDLE_REQUESTS, [_IDLE_OUTPUT_TOKENS] * _IDLE_REQUESTS, users=1)
    records = run_burst(target, schedule, math.inf if target.simulated else _MAX_WAVE_S).succeeded("the idle probe")
    ttft = float(np.median([record_latencies(record)["ttft"] for record in records]))
    tpots = [tpot for record in records if (tpot := record_latencies(record)["tpot"]) > 0]
    gaps = np.concatenate([np.diff(np.frombuffer(record.event_times)) for record in records])
    tpot, gap = (float(np.median(values)) if len(values) else ttft for values in (tpots, gaps))
    return {"ttft": ttft, "tpot": tpot, "max_itl": gap or tpot, "e2e": ttft + tpot * (output - 1)}


def _saturated_rate(target: Target, sample: Schedule, probe: Probe) -> float:
    """Waves of equal requests start and end together, so none of a wave's time goes on a thinning tail."""
    facts = schedule_stats(sample)
    prompt = max(round(facts.prompt_tokens.mean * (1 - facts.prefix_reuse)), 1)
    output = round(facts.output_tokens.mean)
    turns = sum(len(s.prompt_tokens) for s in sample.measured) / sum(s.sessions for s in sample.measured)
    best, spent_s = 0.0, 0.0
    for size in _WAVES:
        if best and not target.simulated and spent_s + 0.8 * size / best > _MAX_PROBE_S:
            if size == _WAVES[1]:
                probe.bounds.append(f"The probe had time for a burst of only {_WAVES[0]}, so saturation may be higher.")
            break
        if best and size * (prompt + output) > _MAX_WAVE_TOKENS:
            break
        played = run_burst(
            target, burst([prompt] * size, [output] * size), math.inf if target.simulated else _MAX_WAVE_S
        )
        try:
            ok = played.succeeded("the probe for the saturated rate")
        except CbenchError as error:
            if best:
                break
            raise CbenchError(f"{error}; give a rate like --rate 1") from error
        took_s = max(record.ended_s or 0 for record in ok)
        earlier, best, spent_s = best, max(best, len(ok) / took_s), spent_s + took_s
        if best < earlier * _MIN_GAIN:
            break
    most = target.max_workers * min(WORKER_REQUESTS_PER_S, WORKER_TOKENS_PER_S / output)
    if not target.simulated and best > most:
        probe.bounds.append(
            f"The probed rate of {number(best)}/s was capped at {number(most)}/s, which this client can measure."
        )
        best = most
    return best / turns
