"""How much cache is worth having: the hit rate against its size."""

import math

from cbench.harness.formatting import number, percent
from cbench.harness.report.charts import BLUE, GREEN, RED, Axis, Chart, Line, Region, Series, rounded
from cbench.harness.report.content import Cell, sentences
from cbench.harness.results.summary import Summary

HIT_RATE = "Hit rate against cache size"
_MIN_GAIN = 0.01  # of the hit rate, to be worth a sentence
_FROM_THE_RUN = (
    "The curve is computed from this run's reuse distances, with its routing and its timing.",
    "Where it is shaded, the change in misses would also change that timing, and so the hit rate still further.",
)
_FROM_REPLAYS = (
    "The curve is computed from the reuse distances of this run, and of replays at other sizes.",
    "Where it is shaded, misses slow the sessions and so cause more misses, and a small change can tip the cache.",
)


def hit_rate_tile(summary: Summary) -> list[tuple[str, Cell]]:
    """For a workload whose requests share prefixes."""
    engine, curve = summary.engine, summary.cache_curve
    if engine.prefix_hit_rate is None or not (curve or (engine.prefix_hit_rate and summary.config.shared_prefixes)):
        return []
    parts = []
    if host := engine.offload_hit_rate:
        parts.append(f"{percent(engine.prefix_hit_rate - host)} on the device, {percent(host)} from host memory")
    if curve:
        parts.append(f"{percent(curve.reusable)} with no limit")
    return [("Prefix cache hits", Cell(percent(engine.prefix_hit_rate), detail="; ".join(parts)))]


def cache_charts(summary: Summary) -> list[Chart]:
    curve, pool = summary.cache_curve, summary.config.target.prefill or summary.config.target
    if curve is None:
        return []
    engine, measured = pool.engine, summary.engine.prefix_hit_rate
    owner = "rank" if engine and engine.dp > 1 else "replica"
    token_bytes = pool.kv_bytes / engine.dp / engine.kv_tokens if engine and pool.kv_bytes else 0

    def size(tokens: int) -> str:
        return f"{tokens:,} tokens" + (f" ({number(tokens * token_bytes / 1e9)} GB)" if token_bytes else "")

    first = next((place for place, rate in enumerate(curve.hit_rates) if rate > curve.hit_rates[0] + _MIN_GAIN), 1) - 1
    first = min(first, curve.tokens.index(engine.kv_tokens)) if engine else first
    tokens, rates = curve.tokens[first:], [100 * rate for rate in curve.hit_rates[first:]]
    series = [Series("at each size", rounded(tokens), rounded(rates), notes=list(map(size, tokens)))]
    lines = [Line("y", 100 * curve.reusable, f"no limit {percent(curve.reusable)}")]
    if engine and measured is not None:
        on_device = measured - (summary.engine.offload_hit_rate or 0)
        points = [("this run's device", engine.kv_tokens, on_device, RED)]
        points += [("with host memory", engine.cache_tokens, measured, GREEN)] * bool(engine.offload_tokens)
        series += [Series(name, [x], rounded([100 * y]), colour, "markers", size=10) for name, x, y, colour in points]
    own = engine.cache_tokens if engine else 0
    regions = [
        Region(
            max(low, tokens[0]), high, "can tip" if curve.replayed else "expect more" if high > own else "expect less"
        )
        for low, high in curve.unsure
        if high > tokens[0]
    ]
    if others := [size for size in curve.replayed if size != own and size >= tokens[0]]:
        at_others = rounded([rates[tokens.index(size)] for size in others])
        series.append(Series("replays", rounded(others), at_others, BLUE, "markers", size=6))
    elsewhere = curve.reusable - curve.hit_rates[-1]
    host = max(curve.enough_tokens - engine.kv_tokens, 0) * engine.dp if engine else 0
    option = f"gb {math.ceil(host * token_bytes / 1e9)}" if token_bytes else f"tokens {host}"
    note = sentences(
        f"{size(curve.enough_tokens)} for each {owner} gets within a point of the best hit rate"
        f"{', and less may do' if any(high > own for _, high in curve.unsure) and not curve.replayed else ''}.",
        f"Beside this run's cache on the device, that is --offload-{option}." if host else None,
        f"At any size, {percent(elsewhere)} of the prompt tokens miss because their prefix is on another {owner}."
        if elsewhere > _MIN_GAIN
        else None,
        *(_FROM_REPLAYS if curve.replayed else _FROM_THE_RUN)[: 1 + bool(regions)],
    )
    x = Axis(f"tokens of cache for each {owner}, device and host", scale="log")
    return [Chart(HIT_RATE, x, Axis("hit rate", "percent"), series, lines, regions, note=note, wide=True)]
