"""A run's main figures: those that its SLO names, and then its rates."""

from cbench.harness.formatting import bounded_range, capitalize, milliseconds, number, per_second, percent, pluralize
from cbench.harness.metrics import METRICS
from cbench.harness.report.content import Cell
from cbench.harness.report.figures import limit_tiles
from cbench.harness.report.labels import tail_label, tail_percentile
from cbench.harness.report.run.cache import hit_rate_tile
from cbench.harness.report.run.fleet import fleet_tile
from cbench.harness.results.summary import Summary

Tiles = list[tuple[str, Cell]]
_MAX_ATTAINMENT_WIDTH = 0.25  # a wider interval cannot tell a good service from a poor one


def tiles(summary: Summary) -> Tiles:
    figures = _attainment(summary) + (limit_tiles(summary.limits) or _tails(summary))
    figures.sort(key=lambda tile: tile[1].tone != "bad")
    return figures + _rates(summary) + hit_rate_tile(summary) + fleet_tile(summary) + _counts(summary)


def shows_first_answer(summary: Summary) -> bool:
    """Without reasoning, it is the TTFT again."""
    first_answer = summary.latency_ms["first_answer"]
    return bool(first_answer.count) and first_answer != summary.latency_ms["ttft"]


def _attainment(summary: Summary) -> Tiles:
    """An SLO on percentiles alone does not name it."""
    name = summary.slo.worst_class
    worst = summary.classes.get(name or "")
    if worst is None or worst.slo.attainment is None or worst.slo.target is None:
        return []
    low, high = worst.intervals.get("attainment", (None, None))
    interval = bounded_range(low, high, percent) if (high or 1) - (low or 0) <= _MAX_ATTAINMENT_WIDTH else ""
    detail = "; ".join(filter(None, [f"target {percent(worst.slo.target)}", interval and f"95% interval {interval}"]))
    is_met = worst.slo.attainment >= worst.slo.target - 1e-12
    label = f"Attainment of {name}" if len(summary.classes) > 1 else "Attainment"
    return [(label, Cell(percent(worst.slo.attainment), "good" if is_met else "bad", detail))]


def _tails(summary: Summary) -> Tiles:
    names = ["ttft", *["first_answer"] * shows_first_answer(summary), "itl"]
    shown = {name: summary.latency_ms[name] for name in (names if summary.config.target.generates else ["e2e"])}
    return [
        (tail_label(name), Cell(milliseconds(stats.at(tail_percentile(name))), detail=f"p50 {milliseconds(stats.p50)}"))
        for name, stats in shown.items()
    ]


def _rates(summary: Summary) -> Tiles:
    steady, rates = None if summary.follows_curve else summary.steady_state, []
    if summary.slo.attainment is not None:
        goodput = Cell(per_second(summary.slo.goodput_per_s))
        if steady and steady.goodput_per_s is not None:
            goodput = Cell(per_second(steady.goodput_per_s), detail=f"steady state; whole run {goodput.text}")
        rates.append(("Goodput", goodput))
    generates = summary.config.target.generates
    for name in ("output_tokens_per_s",) if generates else ("requests_per_s", "prompt_tokens_per_s"):
        rate = Cell(number(getattr(summary.throughput, name)))
        if steady:
            rate = Cell(number(getattr(steady, name)), detail=f"steady state; whole run {rate.text}")
        rates.append((capitalize(METRICS[name].label), rate))
    return rates


def _counts(summary: Summary) -> Tiles:
    engine, requests, counts = summary.engine, summary.requests, []
    if engine.preemptions:
        detail = f"{pluralize(engine.recomputed_tokens, 'token')} recomputed" if engine.recomputed_tokens else ""
        counts.append(("Preemptions", Cell(number(engine.preemptions), detail=detail)))
    if engine.accepted_length:
        counts.append(("Accepted length", Cell(f"{engine.accepted_length:.2f}", detail="tokens a step")))
    others = [name for name in requests.__struct_fields__ if name not in ("ok", "scheduled")]
    detail = ", ".join(f"{getattr(requests, name):,} {name}" for name in others if getattr(requests, name))
    sent = summary.client.achieved_rate_per_s
    detail = f"of {requests.scheduled:,}; {detail or (f'sent at {per_second(sent)}' if sent else 'sent at once')}"
    return [*counts, ("Succeeded", Cell(f"{requests.ok:,}", detail=detail))]
