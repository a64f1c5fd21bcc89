"""A sweep's report."""

from pathlib import Path

from cbench.harness.formatting import capitalize, dollars, listed, number, per_second, percent, pluralize, value_range
from cbench.harness.report.caveats import study_caveats
from cbench.harness.report.configuration import describe_target, format_value
from cbench.harness.report.content import Cell, Overview, Row, Table, sentences
from cbench.harness.report.figures import limit_tiles
from cbench.harness.report.headlines.sweep import (
    cheapest_point,
    point_name,
    sweep_headline,
    swept_options,
    token_cost,
)
from cbench.harness.report.labels import limit_label, workload_title
from cbench.harness.report.page import Page, Section
from cbench.harness.report.studies import study_tables as shared
from cbench.harness.report.studies import throughput_chart
from cbench.harness.report.studies.sweep_charts import axis_name, heat_map, sweep_charts
from cbench.harness.report.studies.throughput_chart import (
    is_concurrency_sweep,
)
from cbench.harness.results.studies import SweepPoint, SweepResult

_LENGTHS = ("input_len", "output_len", "prompt_tokens", "output_tokens")
_MAX_ROWS = 16  # above the fold
_MAX_UNWRAPPED_CHARS = 18  # the terminal wraps only its first column
_CAPACITY_NOTE = (
    "PASS and FAIL are of each point's own run. Capacity comes from other runs, in which the queue must not grow."
)


def sweep_page(sweep: SweepResult, folder: Path) -> Page:
    lead, limited, others = sweep_charts(sweep)
    is_long, price = len(sweep.points) > _MAX_ROWS, sweep.price_per_gpu_hour
    sections = [
        Section("Against the limits", limited),
        Section("More charts", others, folded=True),
    ]
    if is_long:
        table = point_table(sweep, sweep.points, "All points", link_prefix="", price=price)
        sections.append(Section(table.title, tables=[table], folded=True))
    if simulated := [point for point in sweep.simulated_points if point.status == "complete"]:
        table = point_table(sweep, sweep.simulated_points, "Simulated points", link_prefix=None)
        sections.append(Section("The whole grid, simulated", list(heat_map(sweep, simulated)), [table], folded=True))
    sections += [
        shared.point_details("Each point", [(point_name(sweep, point), point) for point in sweep.points]),
        shared.configuration_section(sweep, "the first point"),
    ]
    return Page(_overview(sweep, folder), sections, lead)


def _overview(sweep: SweepResult, folder: Path) -> Overview:
    shown, leader = _leading_points(sweep), sweep.leader
    title = "Points" if len(shown) == len(sweep.points) else f"The best {len(shown)} of {len(sweep.points):,} points"
    predictions: list[Row] = []
    for point in sweep.done:
        if point.predicted:
            predictions.append([point_name(sweep, point), "measured", *shared.metric_cells(sweep, point)])
            predictions.append(["", "simulated", *shared.metric_cells(sweep, point.predicted)])
    predicted = Table("Predicted beside measured", ["", "", *shared.metric_header(sweep)], predictions, folded=True)
    table = point_table(sweep, shown, title, link_prefix="", price=sweep.price_per_gpu_hour)
    return Overview(
        title=_title(sweep),
        subtitle=describe_target(sweep.leader_config.target) if sweep.leader_config else shared.subtitle(sweep),
        simulated=sweep.simulated,
        headline=sweep_headline(sweep, folder),
        tiles=_tiles(sweep, leader) if leader else [],
        facts=_facts(sweep, leader) if leader else "",
        tables=[table, predicted] if predictions else [table],
        caveats=study_caveats(sweep, sweep.points, "point", deciding=[leader] if leader else []),
    )


def _title(sweep: SweepResult) -> str:
    """A workload with no name is called by its lengths, which only a run records."""
    options = swept_options(sweep.points)
    over = f"over {listed(list(map(axis_name, options)))}" if options else ""
    varies_lengths = any(name.partition(".")[0] in _LENGTHS for name in options)
    if sweep.config is None or (sweep.config.workload_title and varies_lengths):
        return f"Sweep {over}".strip()
    return f"{workload_title(sweep.name, sweep.config)}: sweep {over}"


def _leading_points(sweep: SweepResult) -> list[SweepPoint]:
    """In the grid's order."""
    named = [sweep.leader, cheapest_point(sweep)]

    def rank(point: SweepPoint) -> tuple[bool, bool, float, bool, float]:
        return point not in named, not point.tie, -point.capacity_per_s, not point.is_eligible, -point.score

    kept = {point.folder for point in sorted(sweep.points, key=rank)[:_MAX_ROWS]}
    return [point for point in sweep.points if point.folder in kept]


def _tiles(sweep: SweepResult, point: SweepPoint) -> list[tuple[str, Cell]]:
    tiles = limit_tiles(point.limits)
    if point.met is None:
        tiles.append((capitalize(shared.token_label(sweep)), Cell(number(point.tokens_per_s))))
    else:
        attainment = f"{percent(shared.attainment(point))} attainment"
        tiles.append(("Goodput", Cell(per_second(point.goodput_per_s), detail=attainment)))
    if point.gpu_hours:
        tiles.append(("GPU-hours", Cell(number(point.gpu_hours))))
    if cost := token_cost(sweep, point, sweep.price_per_gpu_hour):
        kind = "output" if shared.generates(sweep) else "prompt"
        tiles.append(("Cost", Cell(dollars(cost), detail=f"for a million {kind} tokens")))
    return tiles


def _facts(sweep: SweepResult, leader: SweepPoint) -> str:
    facts = [f"These figures are of {point_name(sweep, leader)}."]
    if sweep.basis == "capacity" and sweep.ranked_by != "capacity":
        count = sum(bool(point.capacity) for point in sweep.points)
        facts.append(f"{count} points have the same goodput within noise, so they were ranked by capacity.")
    if leader.is_short_lived and leader.capacity and leader.capacity.failed_at_per_s and not leader.passes_for_now:
        offered, failed_at = per_second(leader.offered_per_s), per_second(leader.capacity.failed_at_per_s)
        facts.append(f"Its own run passed at {offered}, but a longer one failed at {failed_at}.")
    if failed := sum(point.status == "failed" for point in sweep.points):
        facts.append(f"{pluralize(failed, 'point')} failed to run.")
    return sentences(*facts)


def _standing(point: SweepPoint, best: SweepPoint | None, cheapest: SweepPoint | None) -> Cell:
    if point.status != "complete":
        return Cell(point.status, "bad" if point.error else "plain", point.error or "")
    rank = "★ best" if point == best else "≈ tie" if point.tie else "cheapest" if point == cheapest else ""
    if point.met is False:
        why = limit_label(point.limiting) if point.limiting else point.top_cause or ""
        return Cell(sentences(rank and f"{rank},", "FAIL"), "bad", why)
    if point.met and point.starved:
        return Cell("starves", "bad")
    if point.is_short_lived:
        return Cell(f"{rank or 'PASS'}, not for long", detail="a longer run would fail")
    return Cell(rank, "good") if rank else Cell("PASS" if point.met else "")


def point_table(
    sweep: SweepResult, points: list[SweepPoint], title: str, *, link_prefix: str | None, price: float | None = None
) -> Table:
    """Rows link to their runs' reports, unless `link_prefix` is None."""
    grid = sweep.points if all(point in sweep.points for point in points[:1]) else points
    values = {name: [format_value(point.settings[name]) for point in points] for name in swept_options(grid)}
    names = sorted(values, key=lambda name: -max(_MAX_UNWRAPPED_CHARS, *map(len, values[name])))
    extra, cheapest = _extra_columns(sweep, points, price), cheapest_point(sweep)
    places, rows = {point.folder: place for place, point in enumerate(grid)}, list[Row]()
    for index, point in enumerate(points):
        first, *rest = (values[name][index] for name in names)
        folder = link_prefix + point.runs[0] if link_prefix is not None and point.runs else None
        label = first if link_prefix is None else shared.link_cell(first, folder, places[point.folder])
        cells = [*(column[index] for column in extra.values()), *shared.metric_cells(sweep, point)]
        rows.append([label, *rest, _standing(point, sweep.best, cheapest), *cells])
    note = sentences(shared.describe_limits(sweep), _CAPACITY_NOTE if any(point.capacity for point in points) else None)
    return Table(title, [*map(axis_name, names), "", *extra, *shared.metric_header(sweep)], rows, note)


def _extra_columns(sweep: SweepResult, points: list[SweepPoint], price: float | None) -> dict[str, Row]:
    extra: dict[str, Row] = {}
    if is_concurrency_sweep(sweep) and shared.generates(sweep):
        extra["tokens/s per user"] = [number(throughput_chart.per_user(point)) for point in points]
        if any(map(throughput_chart.per_gpu, points)):
            extra["steady tokens/s per GPU"] = [number(throughput_chart.per_gpu(point)) for point in points]
        else:
            extra["steady tokens/s"] = [number(throughput_chart.total(point)) for point in points]
    if price:
        kind = "output" if shared.generates(sweep) else "prompt"
        extra[f"$ per 1M {kind} tokens"] = [dollars(token_cost(sweep, point, price)) for point in points]
    if any(point.gpu_hours for point in points):
        extra["GPU-hours"] = [number(point.gpu_hours) for point in points]
    if any(point.prefix_hit_rate for point in points):
        extra["prefix hit rate"] = [percent(point.prefix_hit_rate) for point in points]
    if any(point.imbalance for point in points):
        extra["imbalance"] = [f"{point.imbalance:.2f}×" if point.imbalance else "" for point in points]
    if any(point.capacity for point in points):
        is_simulated = not sweep.simulated and any(point.capacity and point.capacity.simulated for point in points)
        extra["simulated capacity/s" if is_simulated else "capacity/s"] = list(map(_capacity, points))
    return extra


def _capacity(point: SweepPoint) -> Cell:
    if not point.capacity:
        return Cell("")
    rate, failed_at = point.capacity.rate_per_s, point.capacity.failed_at_per_s
    if rate is None or failed_at is None:
        return Cell(value_range(rate, failed_at, number))
    return Cell(number(rate), detail=f"its search failed at {number(failed_at)}")
