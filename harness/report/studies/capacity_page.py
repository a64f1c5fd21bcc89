"""The reports of a capacity search, and of tuning, which ranks settings by their capacity."""

import shlex
from copy import deepcopy
from pathlib import Path

from cbench.harness.formatting import UNKNOWN, bounded_range, number, per_second, percent, pluralize
from cbench.harness.report.caveats import study_caveats
from cbench.harness.report.charts import GREEN, RED, Axis, Chart, Line, Region, Series, rounded
from cbench.harness.report.content import Cell, Overview, Row, Table, sentences, verdict_cell
from cbench.harness.report.figures import limit_tiles
from cbench.harness.report.headlines.capacity import capacity_headline, capacity_unit, option_text, tune_headline
from cbench.harness.report.labels import limit_label, workload_title
from cbench.harness.report.page import Page, Section
from cbench.harness.report.studies import study_tables as shared
from cbench.harness.results.config import token_rate
from cbench.harness.results.studies import CapacityProbe, CapacityResult, TunedSettings, TuneResult

_MAX_PROBES = 12  # above the fold
_AXIS_MARGIN = 1.5  # a mark further than this from the curves would squeeze them


def _stopped_early(probe: CapacityProbe) -> bool:
    return probe.stopped_early or "partial" in probe.warnings


def capacity_page(study: CapacityResult, folder: Path) -> Page:
    probes = sorted(study.probes, key=lambda probe: probe.load)
    labelled = [(f"{number(probe.load)} {capacity_unit(study)}", probe) for probe in probes]
    judged = list(map(_as_judged, probes))
    lead, limited, others = shared.by_relevance(_charts(study, judged), study.limiting)
    note = "A probe that stopped early covers only its start, so it is not on the curves. A line marks a near one."
    sections = [
        Section("The other limits", limited),
        Section("Every probe", tables=[_probe_table(study, judged, judged)] * (len(probes) > _MAX_PROBES), folded=True),
        Section("Against load", others, note=note if any(map(_stopped_early, probes)) else "", folded=True),
        shared.point_details("The whole of the last run at each load", labelled),
        shared.configuration_section(study, "the last probe"),
    ]
    return Page(_overview(study, judged, folder), sections, lead)


def _as_judged(probe: CapacityProbe) -> CapacityProbe:
    """With the figures that decided its verdict in place of its last run's."""
    probe = deepcopy(probe)
    for name, attainment in probe.judged_attainment.items():
        probe.classes[name].attainment = attainment
    for limit in probe.limits:
        percentile, _, latency = limit.name.partition("_")
        if limit.value_ms is not None:
            (probe.classes[limit.traffic_class].latency_ms or probe.latency_ms)[latency][percentile] = limit.value_ms
    return probe


def _charts(study: CapacityResult, probes: list[CapacityProbe]) -> list[Chart]:
    whole = [probe for probe in probes if not _stopped_early(probe) and probe.passed is not None]
    if not whole:
        return []
    axis = Axis(f"offered {capacity_unit(study)}" if study.search == "rate" else capacity_unit(study), scale="fit")
    charts = list(shared.curve_charts(study, [shared.Curve("", [probe.load for probe in whole], whole)], axis))
    low, high = whole[0].load / _AXIS_MARGIN, whole[-1].load * _AXIS_MARGIN
    stopped = [probe for probe in probes if _stopped_early(probe) and low <= probe.load <= high]
    for chart in (chart for chart in charts if chart.x == axis):
        chart.lines += [Line("x", probe.load, "PASS" if probe.passed else "FAIL") for probe in stopped]
        if study.interval.low and study.interval.high:
            chart.regions.append(Region(study.interval.low, study.interval.high, "95% interval"))
        if passed := study.highest_pass:
            chart.lines.append(Line("x", passed.load, "capacity"))
        line = chart.series[0]
        if failed := [place for place, probe in enumerate(whole) if not probe.passed]:
            x, y = [line.x[place] for place in failed], [line.y[place] for place in failed]
            line.name = "probes"
            chart.series.append(Series("failed", x, y, RED, "markers", "circle-open", 17))
    return charts


def _overview(study: CapacityResult, probes: list[CapacityProbe], folder: Path) -> Overview:
    # A search seeks out the limit and overload, and stops probes early.
    expected = ["partial", "queue_growing", "not_converged", "too_close_to_call"]
    passed = study.highest_pass
    return Overview(
        title=f"{workload_title(study.name, study.config)}: capacity",
        subtitle=shared.subtitle(study),
        simulated=study.simulated,
        headline=capacity_headline(study, folder),
        tiles=_tiles(study, _as_judged(passed)) if passed else [],
        caveats=study_caveats(study, probes, "probe", deciding=[passed] if passed else probes, expected=expected),
        tables=[_probe_table(study, probes, _nearest(study, probes))],
    )


def _tiles(study: CapacityResult, passed: CapacityProbe) -> list[tuple[str, Cell]]:
    where = f"at {number(passed.load)} {capacity_unit(study)}"
    tiles = limit_tiles(passed.limits, f"; {where}")
    if passed.judged_attainment or not tiles:
        tiles.insert(0, ("Attainment", Cell(percent(shared.attainment(passed)), "good", where)))
    if study.requests_per_s and capacity_unit(study) != "requests/s":
        tiles.append(("Requests", Cell(per_second(study.requests_per_s), detail="at capacity")))
    tokens_per_s = getattr(passed.steady_state or passed, token_rate(study.config))
    tiles.append((shared.token_label(study).capitalize(), Cell(number(tokens_per_s), detail="in its steady state")))
    if study.high:
        tiles.append(("Lowest failure", Cell(number(study.high), detail=capacity_unit(study))))
    return tiles


def _nearest(study: CapacityResult, probes: list[CapacityProbe]) -> list[CapacityProbe]:
    """Those that decided the capacity. A probe that was repeated decided nothing."""
    capacity = study.highest_pass.load if study.highest_pass else 0
    return sorted(probes, key=lambda probe: (probe.passed is None, abs(probe.load - capacity)))[:_MAX_PROBES]


def _probe_table(study: CapacityResult, probes: list[CapacityProbe], shown: list[CapacityProbe]) -> Table:
    rows: list[Row] = []
    for index, probe in enumerate(probes):
        if all(probe is not other for other in shown):
            continue
        result = (
            Cell("repeated", detail=probe.reason or "")
            if probe.passed is None
            else verdict_cell(probe.passed, probe.reason or "")
        )
        load = number(probe.load) + ("*" if _stopped_early(probe) else "")
        rows.append([shared.link_cell(load, probe.folder, index), result, *shared.metric_cells(study, probe)])
    early = "* stopped early, so its metrics cover only its start." if any(map(_stopped_early, probes)) else None
    judged = "The figures with a limit are those of the steady state, over every run at that load." * any(
        probe.limits for probe in probes
    )
    header = [capacity_unit(study), "SLO", *shared.metric_header(study)]
    title = "Probes" if len(shown) == len(probes) else f"The {len(shown)} probes nearest to the capacity"
    return Table(title, header, rows, sentences(shared.describe_limits(study), judged, early))


def tune_page(study: TuneResult, folder: Path) -> Page:
    best = study.best
    candidates = Table(
        "Candidates",
        ["options", "capacity/s", "tested at", "latency / limit there"],
        [
            [option_text(c.options), number(c.rate_per_s), per_second(c.tested_at_per_s), number(c.slo_scale)]
            for c in study.candidates
        ],
        "In the order tried. Below 1 meets the SLO. Only a candidate that led the search has its capacity measured.",
    )
    sections = [
        Section("Candidates", tables=[candidates] if candidates.rows else [], folded=True),
        shared.configuration_section(study, "the best settings"),
    ]
    spellings = {"cbench": best.options, "vLLM": best.vllm_options, "SGLang": best.sglang_options} if best else {}
    overview = Overview(
        title=f"{workload_title(study.name, study.config)}: tuning",
        subtitle=shared.subtitle(study),
        simulated=study.simulated,
        headline=tune_headline(study, folder),
        tiles=limit_tiles(best.limits, f"; at {per_second(best.rate_per_s)}") if best else [],
        facts=f"The search tried {pluralize(len(study.candidates), 'candidate')} in {pluralize(study.runs, 'run')}.",
        caveats=study_caveats(study, [], "run"),
        tables=[_tuned_table(study, best)] if best else [],
        commands=[(f"Options for {name}", shlex.join(options)) for name, options in spellings.items() if options],
    )
    return Page(overview, sections, _search_chart(study))


def _tuned_table(study: TuneResult, best: TunedSettings) -> Table:
    rows: list[Row] = [
        [
            Cell(name, link=f"{settings.folder}/report.html" if settings.folder else ""),
            number(settings.rate_per_s),
            bounded_range(settings.interval.low, settings.interval.high, number),
            limit_label(settings.limiting or UNKNOWN),
        ]
        for name, settings in (("best", best), ("defaults", study.baseline))
        if settings
    ]
    return Table("Capacity", ["", "capacity/s", "95% interval", "breaks first"], rows, shared.describe_limits(study))


def _search_chart(study: TuneResult) -> list[Chart]:
    numbered = list(enumerate(study.candidates, 1))
    leaders = [(place, c, c.rate_per_s) for place, c in numbered if c.rate_per_s]
    beaten = [(place, c, c.tested_at_per_s) for place, c in numbered if not c.rate_per_s and c.tested_at_per_s]
    series = [
        Series(
            name,
            [place for place, _, _ in points],
            rounded(rate for _, _, rate in points),
            style,
            "lines+markers" if style == GREEN else "markers",
            None if style == GREEN else "x",
            notes=[option_text(candidate.options) for _, candidate, _ in points],
        )
        for name, style, points in (("capacity of the leader", GREEN, leaders), ("no better at this rate", RED, beaten))
        if points
    ]
    return [Chart("Progress of the search", Axis("candidate"), Axis("arrivals/s"), series, wide=True)] if series else []
