"""The headline of a sweep: whether any point meets the SLO, which is best, and why."""

import math
from pathlib import Path

from cbench.harness.formatting import as_flags, capitalize, dollars, listed, number, per_second, percent, pluralize
from cbench.harness.metrics import METRICS
from cbench.harness.report.commands import cbench, example_slo, repeat
from cbench.harness.report.content import Action, Headline, Tone, sentences
from cbench.harness.report.figures import describe_limit, nearest
from cbench.harness.report.labels import limit_label
from cbench.harness.report.studies.throughput_chart import cost_per_million, per_gpu
from cbench.harness.results.config import token_rate
from cbench.harness.results.studies import TIE, SweepPoint, SweepResult

_MAX_NAMED_TIES = 2


def sweep_headline(sweep: SweepResult, folder: Path) -> Headline:
    leader = sweep.leader
    if leader is None:
        headline = _nothing_measured(sweep, folder)
    elif sweep.best is None:
        headline = _no_best(sweep, leader, folder)
    else:
        result, tone = _best_result(sweep, leader)
        reason = sentences(describe_best(sweep), _describe_cheapest(sweep))
        headline = Headline(result, tone, reason, _next_step(sweep, leader, folder))
    if sweep.status == "complete":
        return headline
    progress = f"The sweep stopped after {len(sweep.done)} of {pluralize(len(sweep.points), 'point')}."
    action = Action(f"To go on, repeat the command with --out {folder} --resume")
    return Headline(sentences(headline.result, progress if leader else None), "plain", headline.reason, action)


def point_name(sweep: SweepResult, point: SweepPoint) -> str:
    return as_flags({name: point.settings[name] for name in swept_options(sweep.points)})


def swept_options(points: list[SweepPoint]) -> list[str]:
    """Those that vary, if any does."""
    names = list(points[0].settings) if points else []
    return [name for name in names if len({str(point.settings[name]) for point in points}) > 1] or names


def _nothing_measured(sweep: SweepResult, folder: Path) -> Headline:
    failed = next((point for point in sweep.points if point.error), None)
    reason = "The sweep stopped before its first point ended."
    if failed and failed.error:
        reason = f"{point_name(sweep, failed)} failed: {failed.error.rstrip('.')}."
    action = _see("See that run", failed, folder) if failed and failed.runs else Action("Mend that, and sweep again")
    return Headline("No point was measured.", "bad", reason, action)


def _no_best(sweep: SweepResult, closest: SweepPoint, folder: Path) -> Headline:
    name, action = point_name(sweep, closest), _next_step(sweep, closest, folder)
    if closest.is_eligible:  # under --by capacity, before any was found
        reason = f"{name} meets it at the load that was offered."
        return Headline("The SLO is met, but no point's capacity was found.", "plain", reason, action)
    if closest.met:
        reason = f"{name} meets its limits, but starves {pluralize(math.ceil(closest.starved or 0), 'request')}."
        return Headline("No point meets the SLO without starving a request.", "bad", reason, action)
    return Headline("No point meets the SLO.", "bad", f"The closest is {name}, with {_miss(closest)}.", action)


def _miss(point: SweepPoint) -> str:
    worst = point.classes.get(point.worst_class or "")
    whose = f" in the class {point.worst_class}" if len(point.classes) > 1 else ""
    named = [limit for limit in nearest(point.limits) if limit.name == point.limiting]
    if named:
        return describe_limit(named[0]) + whose
    limit = f", mostly missing on {limit_label(point.limiting)}" if point.limiting else ""
    return f"{percent(worst.attainment if worst else point.attainment)} attainment{whose}{limit}"


def _best_result(sweep: SweepResult, best: SweepPoint) -> tuple[str, Tone]:
    name, passing = point_name(sweep, best), sum(bool(point.met) for point in sweep.done)
    ties = [point for point in sweep.points if point.tie]
    if len(sweep.done) == 1:
        choice = f"{name} is the only one measured"
    elif ties and len(ties) + 1 == len(sweep.done):
        choice = "none is clearly the best"
    else:
        choice = f"{name} {'ties for best' if ties else 'is best'}"
    if best.met is None:
        return f"No SLO was declared, and of {pluralize(len(sweep.done), 'point')} {choice}.", "plain"
    if not passing:
        return f"No point meets the SLO at this load, and by capacity {choice}.", "bad"
    count = "every point" if passing == len(sweep.done) else f"{passing} of {len(sweep.done)} points"
    if len(sweep.done) == 1:
        count, choice = f"{name}, the only point measured", ""
    result = f"The SLO is met at {count}" + f", and {choice}" * bool(choice)
    if not best.met:
        return f"{result} by capacity, though it misses the SLO at this load.", "plain"
    if best.is_short_lived:
        return f"{result}, but a longer run at this load would fail.", "plain"
    return f"{result}.", "good"


def describe_best(sweep: SweepResult) -> str:
    """Why it is the best, against those that tie with it, or else against the next."""
    best, basis = sweep.best, sweep.basis
    if best is None:
        return ""
    ties = [point for point in sweep.points if point.tie]
    others = [point for point in sweep.done if point != best and (point.is_eligible or basis == "capacity")]
    if basis == "gpu_hours":
        others = sorted((point for point in others if point.gpu_hours), key=lambda point: point.gpu_hours or 0)
        claim, figures = "takes the fewest GPU-hours", [number(point.gpu_hours) for point in (best, *others[:1])]
    elif basis == "capacity" and best.capacity:
        others = sorted((point for point in others if point.capacity_per_s), key=lambda point: -point.capacity_per_s)
        claim = f"has the highest {'simulated' if best.capacity.simulated else 'measured'} capacity"
        figures = [_capacity(point) for point in (best, *others[:1])]
    else:
        others = sorted((p for p in others if p.is_short_lived == best.is_short_lived), key=lambda point: -point.score)
        unit = f" {METRICS[token_rate(sweep.config)].label}" if best.met is None else "/s"
        claim = "has the highest " + ("throughput" if best.met is None else "goodput")
        figures = [
            f"{number(best.score)}{unit}",
            *(number(point.score) + "/s" * bool(best.met) for point in others[:1]),
        ]
    if ties:
        names = [point_name(sweep, point) for point in ties[:_MAX_NAMED_TIES]]
        names += [f"{len(ties) - _MAX_NAMED_TIES} more"] * (len(ties) > _MAX_NAMED_TIES)
        tied = f"{listed(names)} {'is' if len(ties) == 1 else 'are'} within noise of it"
        return f"{point_name(sweep, best)} {claim}, {figures[0]}, but {tied}."
    if others:
        return f"It {claim}, {figures[0]} against {figures[1]} for {point_name(sweep, others[0])}."
    if len(sweep.done) > 1 and basis == "goodput":
        steady = " and would in a longer run" * any(point.is_short_lived for point in sweep.done if point != best)
        return f"It is the only one that passes{steady}, and its goodput is {figures[0]}."
    alone = {"gpu_hours": "It takes {} GPU-hours.", "capacity": "Its capacity is {}."}.get(basis, "It serves {}.")
    return alone.format(figures[0])


def _capacity(point: SweepPoint) -> str:
    is_bounded = point.capacity and point.capacity.failed_at_per_s
    return ("" if is_bounded else "at least ") + per_second(point.capacity_per_s)


def token_cost(sweep: SweepResult, point: SweepPoint, price: float | None) -> float | None:
    """Dollars for a million output tokens, or for a million prompt tokens of embeddings."""
    if sweep.config and not sweep.config.target.generates:
        return cost_per_million(price, (point.prompt_tokens_per_s or 0) / (sweep.config.target.gpus or 1))
    return cost_per_million(price, per_gpu(point))


def cheapest_point(sweep: SweepResult) -> SweepPoint | None:
    """Of those that pass. The best counts as the cheapest where it ties with that."""
    passing = [point for point in sweep.done if point.is_eligible and "would_not_start" not in point.warnings]
    passing = [point for point in passing if not point.is_short_lived] or passing
    costs = [(cost, point) for point in passing if (cost := token_cost(sweep, point, sweep.price_per_gpu_hour))]
    cheapest = min(costs, key=lambda entry: entry[0] / (1 + TIE * (entry[1] == sweep.best)), default=None)
    return cheapest[1] if cheapest else None


def _describe_cheapest(sweep: SweepResult) -> str | None:
    if not (sweep.best and (cheapest := cheapest_point(sweep))):
        return None
    cost, own = (dollars(token_cost(sweep, point, sweep.price_per_gpu_hour)) for point in (cheapest, sweep.best))
    which = "the cheapest" + " that passes" * bool(cheapest.met)
    if cheapest == sweep.best:
        return f"It is also {which}, at {cost} for a million tokens."
    return f"{capitalize(which)} is {point_name(sweep, cheapest)}, at {cost} for a million tokens against {own}."


def _see(label: str, point: SweepPoint, folder: Path) -> Action:
    return Action(label, cbench("report", folder / (point.runs or [point.folder])[0]))


def _next_step(sweep: SweepResult, point: SweepPoint, folder: Path) -> Action:
    run, config, name = folder / (point.runs or [point.folder])[0], sweep.leader_config, point_name(sweep, point)
    if point.server_settings and point.is_eligible:
        values = listed([f"{{{key}}} set to {value}" for key, value in point.server_settings.items()])
        return Action(f"Start your server with {values}")
    if config is None or config.target_options is None:
        return _see(f"See the run of {name}", point, folder)
    if point.met is None:
        return repeat(f"Test {name} against your SLO, such as this one", "run", run, config, example_slo(config))
    if point.scaled_by is None or point.gpu_hours:  # a batch or a scaled fleet has no one capacity
        return _see(f"See the run of {name}", point, folder)
    options = ["--search", "concurrency"] * (point.scaled_by == "concurrency")
    label = f"Find the capacity of the {'best' if sweep.best else 'closest'} point's settings"
    return repeat(label, "capacity", run, config, options)
