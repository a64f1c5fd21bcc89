"""The headline of a comparison of concurrency sweeps."""

from pathlib import Path

from cbench.harness.formatting import dollars, number
from cbench.harness.report.commands import cbench
from cbench.harness.report.content import Action, Headline, sentences
from cbench.harness.report.frontier import common_speed, frontiers, knows_gpus
from cbench.harness.report.headlines.compare import side_name
from cbench.harness.report.studies.throughput_chart import cost_per_million
from cbench.harness.results.studies import CompareResult


def rate_unit(study: CompareResult) -> str:
    return "output tokens/s per GPU" if knows_gpus(study.sweeps) else "output tokens/s"


def chosen_speed(study: CompareResult) -> float | None:
    return study.per_user or common_speed(frontiers(study.sweeps))


def rates_at(study: CompareResult, speed: float) -> dict[str, float | None]:
    names = [side_name(side.name, study) for side in study.sweeps]
    return {name: frontier.rate_at(speed) for name, frontier in zip(names, frontiers(study.sweeps), strict=True)}


def ranking_at(study: CompareResult, speed: float) -> str:
    rates = rates_at(study, speed)
    ranked = sorted(rates, key=lambda name: -(rates[name] or 0))
    within = " within the SLO" * any(limits for side in study.sweeps for limits in side.result.limits_ms.values())
    if not rates[ranked[0]]:
        return f"No sweep reaches {number(speed)} tokens/s per user{within}."
    first, *others = ranked
    rest = "".join(f", {name} {number(rates[name]) if rates[name] else 'does not reach it'}" for name in others)
    return (
        f"At {number(speed)} tokens/s per user{within}, {first} serves {number(rates[first])} {rate_unit(study)}{rest}."
    )


def overlay_headline(study: CompareResult, folder: Path) -> Headline:
    if (speed := chosen_speed(study)) is None:
        action = Action("See why the first misses it", cbench("report", study.sweeps[0].name))
        return Headline("No point of any sweep meets its SLO.", "bad", "There is nothing to compare.", action)
    rates, prices = rates_at(study, speed), [side.price_per_gpu_hour for side in study.sweeps]
    reached = sorted(filter(None, rates.values()), reverse=True)
    reason = f"The first serves {number(reached[0] / reached[1])}× as much as the second." if len(reached) > 1 else None
    if reached and all(prices) and knows_gpus(study.sweeps):
        priced = zip(rates.items(), prices, strict=True)
        costs = sorted((cost, name) for (name, rate), price in priced if (cost := cost_per_million(price, rate)))
        reason = f"A million output tokens cost {', '.join(f'{dollars(cost)} on {name}' for cost, name in costs)}."
    fastest = min((max(found.points)[0] for found in frontiers(study.sweeps) if found.points), default=speed)
    words = [side.name for side in study.sweeps] + ["--price", ",".join(f"{p or 0:g}" for p in prices)] * all(prices)
    other = int((speed + fastest) / 2 if speed < fastest else fastest) or 1
    action = Action("Compare them at another speed", cbench("compare", *words, "--per-user", str(other)))
    how = "Rates between two concurrencies are interpolated." if reached else "Each needs a lower concurrency for it."
    return Headline(ranking_at(study, speed), "plain" if reached else "bad", sentences(reason, how), action)
