"""The report of `cbench compare` of sweeps over concurrency."""

from pathlib import Path

from msgspec.structs import replace

from cbench.harness.formatting import UNKNOWN, as_flags, number
from cbench.harness.report.caveats import caveats_of, study_caveats
from cbench.harness.report.charts import Line
from cbench.harness.report.content import Cell, Overview, Row, Table
from cbench.harness.report.frontier import frontiers, knows_gpus
from cbench.harness.report.headlines.compare import side_name
from cbench.harness.report.headlines.overlay import chosen_speed, overlay_headline, rate_unit, rates_at
from cbench.harness.report.page import Page, Section
from cbench.harness.report.studies import study_tables as shared
from cbench.harness.report.studies.sweep_page import point_table
from cbench.harness.report.studies.throughput_chart import NamedSweep, per_gpu, per_user, throughput_charts, total
from cbench.harness.results.studies import CompareResult

_ROUND_SPEEDS = [digit * 10**decade for decade in range(5) for digit in (1, 1.5, 2, 3, 4, 5, 6, 8)]


def overlay_page(study: CompareResult, folder: Path) -> Page:
    sweeps = [NamedSweep(side_name(side.name, study), side.result, side.price_per_gpu_hour) for side in study.sweeps]
    caveats = [
        replace(caveat, message=f"{name}: {caveat.message}")
        for name, sweep, _ in sweeps
        for caveat in study_caveats(sweep, sweep.points, "point")
    ]
    overview = Overview(
        title="Comparison of sweeps",
        subtitle=" · ".join(named.name for named in sweeps),
        simulated=study.simulated,
        headline=overlay_headline(study, folder),
        caveats=caveats_of(study.warnings) + caveats,
        tables=[table for table in (_speed_table(study), _peak_table(study)) if table.rows],
    )
    charts, speed = list(throughput_charts(sweeps)), chosen_speed(study)
    for chart in charts if speed else ():
        chart.lines = [*chart.lines, Line("x", speed or 0, f"{number(speed)} per user")]
    tables = [point_table(sweep, sweep.points, name, link_prefix=None, price=price) for name, sweep, price in sweeps]
    return Page(overview, [Section("Cost", charts[1:]), Section("Points", tables=tables, folded=True)], charts[:1])


def _speed_table(study: CompareResult) -> Table:
    measured = [speed for frontier in frontiers(study.sweeps) for speed, _ in frontier.points]
    chosen = chosen_speed(study)
    speeds = [
        s for s in _ROUND_SPEEDS if measured and min(measured) <= s <= max(measured) and number(s) != number(chosen)
    ]
    rows: list[Row] = [
        [number(speed), *map(number, rates_at(study, speed).values())]
        for speed in sorted([*speeds, *filter(None, [chosen])])
    ]
    names = [side_name(side.name, study) for side in study.sweeps]
    note = (
        f"The most {rate_unit(study)} with users at least that fast. The differences are not tested for significance."
    )
    return Table("At each speed", ["tokens/s per user", *names], rows, note)


def _peak_table(study: CompareResult) -> Table:
    rate, rows = per_gpu if knows_gpus(study.sweeps) else total, list[Row]()
    for side in study.sweeps:
        name = Cell(
            side_name(side.name, study), detail=shared.subtitle(side.result), link=study.reports.get(side.name, "")
        )
        passing = [point for point in side.result.points if point.status == "complete" and point.met is not False]
        if best := max(passing, key=lambda point: rate(point) or 0, default=None):
            rows.append([name, as_flags(best.settings), number(rate(best)), number(per_user(best))])
        else:
            rows.append([name, "no point meets the SLO", UNKNOWN, UNKNOWN])
    within = " within the SLO" if any(shared.has_slo(side.result) for side in study.sweeps) else ""
    return Table(f"The peak of each sweep{within}", ["sweep", "settings", rate_unit(study), "tokens/s per user"], rows)
