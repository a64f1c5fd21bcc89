"""A run's headline."""

import math
from pathlib import Path

from cbench.harness.formatting import elapsed, milliseconds, number, percent, pluralize, seconds
from cbench.harness.metrics import LATENCIES, METRICS
from cbench.harness.report.commands import example_slo, reachable_slo, repeat
from cbench.harness.report.content import Action, Headline, sentences
from cbench.harness.report.figures import describe_limit, describe_margin, nearest
from cbench.harness.report.headlines.prediction import judge_prediction
from cbench.harness.report.labels import limit_label
from cbench.harness.results.config import token_rate
from cbench.harness.results.summary import Summary

_NEAR = 1.5  # a figure that is further from its limit than this factor is no close call
_MAX_NAMED_LIMITS = 2
_TAIL_SAMPLES = 5  # beyond the percentile, in the longer run that is offered
_SET_BY_A_PLAN = [
    "--simulate",
    "--router",
    *(f"--{pool}{name}" for pool in ("", "prefill-") for name in ("replicas", "timetable", "autoscale")),
    *(f"--{pool}{name}" for pool in ("", "prefill-") for name in ("token-budget", "max-seqs")),
]


def run_headline(summary: Summary, folder: Path) -> Headline:
    judge = _without_verdict if summary.slo.met is None else _met if summary.slo.met else _missed
    headline = (judge if summary.requests.ok or summary.requests.cancelled else _all_failed)(summary, folder)
    result, tone, reason, action = headline.result, headline.tone, headline.reason, headline.action
    checked = judge_prediction(summary, folder)
    if checked and checked.tone == "good" and summary.prediction and summary.prediction.met is summary.slo.met is False:
        result, tone = result.replace("SLO missed", "SLO missed, as predicted", 1), "plain"
    elif summary.slo.too_close_to_call:
        other, is_near = "miss" if summary.slo.met else "meet", 1 / _NEAR <= (summary.slo.slo_scale or 0) <= _NEAR
        doubt = "Too close to call: a real server" if is_near else "Within the simulator's wide error, a real server"
        result, tone = f"{result} {doubt} could {other} it.", "plain" if is_near or summary.slo.met else tone
    if checked:
        result, reason = f"{result} {checked.result}", checked.reason
        action = checked.action if checked.action.label else action
        tone = "plain" if tone == "good" and checked.tone != "good" else tone
    if summary.status != "complete":
        tone, action = "plain" if tone == "good" else tone, _again("Run it to its end", summary, folder)
    return Headline(result, tone, reason, action)


def _again(label: str, summary: Summary, folder: Path, *options: str) -> Action:
    return repeat(label, "run", folder, summary.config, options)


def _partial(summary: Summary) -> str:
    return "" if summary.status == "complete" else " in this partial run"


def _all_failed(summary: Summary, folder: Path) -> Headline:
    first = summary.errors[0] if summary.errors else None
    reason = f"{first.count:,} ended like this: {first.message.rstrip('.')}." if first else "None was sent."
    if summary.requests.unfinished and not summary.requests.failed:
        reason = f"It ended with {pluralize(summary.requests.unfinished, 'request')} still unfinished."
    action = _again("Mend that, and run again", summary, folder)
    return Headline("No request succeeded.", "bad", reason, _advice(summary, folder) or action)


def _without_verdict(summary: Summary, folder: Path) -> Headline:
    requests, generates, rate = summary.requests, summary.config.target.generates, token_rate(summary.config)
    succeeded = f"{requests.ok:,} of {pluralize(requests.scheduled, 'request')} succeeded{_partial(summary)}."
    if any(group.slo.limits_ms or group.slo.percentiles for group in summary.classes.values()):
        action = _again("Run for longer", summary, folder, "--requests", str(10 * requests.scheduled))
        return Headline(f"{succeeded} The SLO has no verdict.", "plain", "No request with an SLO finished.", action)
    tails = {name: summary.latency_ms[name].p95 for name in (("ttft", "tpot") if generates else ("e2e",))}
    figures = " and ".join(f"{LATENCIES[name].label} p95 is {milliseconds(ms)}" for name, ms in tails.items() if ms)
    tokens = f"{number(getattr(summary.throughput, rate))} {METRICS[rate].label}"
    action = _again("Give it your SLO, such as this one", summary, folder, *example_slo(summary.config))
    reason = f"{figures}, at {tokens}." if figures else f"It served {tokens}."
    return Headline(f"{succeeded} No SLO was declared.", "plain", reason, action)


def _measured(summary: Summary) -> str:
    """The figure that decides the verdict."""
    slo = summary.slo
    worst = summary.classes[slo.worst_class or ""].slo
    on_percentile = (v for v in summary.limits[::-1] if (v.traffic_class, v.name) == (slo.worst_class, slo.limiting))
    if limit := next(on_percentile, None):
        measured = describe_limit(limit)
    else:
        measured = f"{percent(worst.attainment)} attainment" + (
            f" (target {percent(worst.target)})" * bool(worst.target)
        )
    if len(summary.classes) == 1:
        return measured
    with_slo = sum(group.slo.met is not None for group in summary.classes.values())
    return f"{measured} in {'the worst class,' if with_slo > 1 else 'the class'} {slo.worst_class}"


def _met(summary: Summary, folder: Path) -> Headline:
    slo, measured = summary.slo, _measured(summary)
    if slo.builds_up_s:
        reason = f"Sessions last up to about {seconds(slo.builds_up_s)}, which is longer than this run."
        action = _again("Begin with sessions under way", summary, folder, "--set", "start=steady")
        return Headline(f"SLO met so far, but the load had not built up: {measured}.", "plain", reason, action)
    if slo.queue_growth:
        reason = f"Latency grew by {milliseconds(slo.queue_growth * 1e3)} each second, so a longer run would do worse."
        result = f"SLO met so far, but the queue kept growing: {measured}."
        return Headline(result, "plain", reason, _capacity("Find the load that it sustains", summary, folder))
    if missed := [hour for hour in summary.hours if hour.met is False]:
        when = f"{len(missed)} of its {len(summary.hours)} hours"
        result = f"SLO met over the whole run, but missed in {when}: {measured} overall."
        reason = f"The first of them begins {elapsed(missed[0].start_s)} into the run."
        return Headline(result, "plain", reason, _resize(summary, folder))
    if shortage := _too_few(summary):
        has, needs, whose = shortage
        reason = f"The limit{whose} takes at least {needs:,} requests to test, and this run has {has:,}."
        requests = math.ceil(_TAIL_SAMPLES * needs * summary.requests.scheduled / has)
        action = _again("Run for longer", summary, folder, "--requests", str(requests))
        return Headline(
            f"SLO met{_partial(summary)}, on too few requests to tell: {measured}.", "plain", reason, action
        )
    result = f"SLO met{_partial(summary)}: {measured}."
    return Headline(result, "good", describe_margin(summary.limits), _capacity("Find its capacity", summary, folder))


def _too_few(summary: Summary) -> tuple[int, int, str] | None:
    """With fewer requests than this, not one lies beyond a limit's percentile."""
    shortages = []
    for limit in summary.limits:
        percentile, _, latency = limit.name.partition("_")
        tail, has = 1 - float(percentile[1:]) / 100, summary.classes[limit.traffic_class].requests.scheduled
        if tail and not LATENCIES[latency].per_event and has < (needs := math.ceil(1 / tail - 1e-6)):
            whose = f" of {limit.traffic_class}" * (len(summary.classes) > 1)
            shortages.append((has, needs, f" on {limit_label(limit.name)}{whose}"))
    return max(shortages, key=lambda shortage: shortage[1] / shortage[0], default=None)


def _missed(summary: Summary, folder: Path) -> Headline:
    growing = ", and the queue kept growing" if summary.slo.queue_growth else ""
    result = f"SLO missed{_partial(summary)}: {_failed_percentiles(summary) or _measured(summary)}{growing}."
    top = summary.causes[0] if summary.causes else None
    cause = f"Main cause ({percent(round(top.share, 2))}): {top.label}." if top else next(iter(summary.evidence), None)
    return Headline(
        result, "bad", sentences(_counts(summary), cause), _advice(summary, folder) or _resize(summary, folder)
    )


def _failed_percentiles(summary: Summary) -> str:
    """Where the worst class fails several: the furthest beyond its limit first, since the causes are of them all."""
    name = summary.slo.worst_class or ""
    declared = summary.classes[name].slo.percentiles
    failed = {v.name: v for v in summary.limits if v.traffic_class == name and v.name in declared and v.is_over}
    named = " and ".join(map(describe_limit, nearest([*failed.values()])[:_MAX_NAMED_LIMITS]))
    return named + f" in the class {name}" * (len(summary.classes) > 1) if len(failed) > 1 else ""


def _counts(summary: Summary) -> str:
    """Beside a percentile that failed, the few requests beyond other limits are not the reason."""
    is_on_percentile = summary.slo.limiting in summary.classes[summary.slo.worst_class or ""].slo.percentiles
    exceeded = {} if is_on_percentile else summary.slo.broken or {}
    counts = [f"{count:,} exceeded the {limit_label(name)} limit" for name, count in exceeded.items() if count]
    groups = [group.requests for group in summary.classes.values() if group.slo.met is not None]
    if failed := sum(group.failed for group in groups):
        counts.append(f"{failed:,} failed or were rejected")
    with_slo = sum(group.scheduled for group in groups)
    whose = pluralize(with_slo, "request") + (" with an SLO" if with_slo < summary.requests.scheduled else "")
    return f"Of {whose}, {' and '.join(counts)}." if counts else ""


def _advice(summary: Summary, folder: Path) -> Action | None:
    """Settings that met the SLO in a replay, or a rule of thumb where there was no replay."""
    best = summary.advice[0] if summary.advice else None
    if best is None or (best.tested and not best.meets_slo):
        return None
    options = " ".join(best.options)
    why = "which meets the SLO in a simulated replay" if best.tested else "a rule of thumb that was not tested"
    if summary.config.target.kind == "endpoint":
        return _again(f"Start the server with {options}, {why}, and run again", summary, folder)
    return _again(f"Try {options}, {why}", summary, folder, *best.options)


def _resize(summary: Summary, folder: Path) -> Action:
    if summary.out_of_reach and len(summary.classes) == 1 and all(limit.value_ms for limit in summary.limits):
        label = "No load meets these limits here, so try faster hardware, or limits that this run would meet"
        return _again(label, summary, folder, *reachable_slo(summary.limits))
    plan = _plan("Plan a fleet that takes this load", summary, folder)
    return plan or _capacity("Find the load that meets the SLO", summary, folder)


def _plan(label: str, summary: Summary, folder: Path) -> Action | None:
    words = summary.config.target_options or []
    if "--simulate" not in words or summary.scaled_by is None:
        return None
    gpu = words[words.index("--simulate") + 1]
    return repeat(label, "plan", folder, summary.config, ["--gpu", gpu], without=_SET_BY_A_PLAN)


def _capacity(label: str, summary: Summary, folder: Path) -> Action:
    """A fleet that is scaled has no one capacity."""
    is_scaled = any(engine.is_scaled for engine in summary.config.target.engines.values())
    if is_scaled and (plan := _plan("Find the cheapest fleet for this load", summary, folder)):
        return plan
    rate = f"{(summary.throughput.requests_per_s or 1):.2g}"
    options = {"rate": [], "concurrency": ["--search", "concurrency"], None: ["--rate", f"{float(rate):g}"]}
    return repeat(label, "capacity", folder, summary.config, options[summary.scaled_by])
