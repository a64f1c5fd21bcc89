"""The reports of a capacity search, and of tuning, which ranks settings by their capacity."""

import shlex
from pathlib import Path

from cbench.harness.formatting import UNKNOWN, number, per_second, percent, pluralize, value_range
from cbench.harness.report.caveats import study_caveats
from cbench.harness.report.charts import GREEN, RED, Axis, Chart, Line, Region, Series, rounded
from cbench.harness.report.content import Action, Cell, Headline, Overview, Row, Table, sentences, verdict_cell
from cbench.harness.report.labels import limit_label
from cbench.harness.report.page import Page, Section
from cbench.harness.report.studies import study_tables as shared
from cbench.harness.results.config import token_rate
from cbench.harness.results.studies import Bounds, CapacityProbe, CapacityResult, TunedSettings, TuneResult

_AXIS_MARGIN = 1.5  # a mark further than this from the curves would squeeze them


def _load(probe: CapacityProbe) -> float:
    return probe.concurrency or probe.rate_per_s


def _stopped_early(probe: CapacityProbe) -> bool:
    return probe.stopped_early or "partial" in probe.warnings


def _unit(study: CapacityResult) -> str:
    if study.search == "concurrency":
        return "concurrent users"
    has_sessions = study.rate_per_s and study.requests_per_s and study.requests_per_s > 1.05 * study.rate_per_s
    return "sessions/s" if has_sessions else "requests/s"


def capacity_page(study: CapacityResult, folder: Path) -> Page:
    probes = sorted(study.probes, key=_load)
    labelled = [(f"{number(_load(probe))} {_unit(study)}", probe) for probe in probes]
    note = "A probe that stopped early covers only its start, so it is not on the curves. A line marks a near one."
    sections = [
        Section("Against load", _charts(study, probes), note=note if any(map(_stopped_early, probes)) else ""),
        shared.point_details("Each probe", labelled),
        shared.configuration_section(study, "the last probe"),
    ]
    return Page(_overview(study, probes), sections)


def _charts(study: CapacityResult, probes: list[CapacityProbe]) -> list[Chart]:
    whole = [probe for probe in probes if not _stopped_early(probe) and probe.passed is not None]
    if not whole:
        return []
    axis = Axis(f"offered {_unit(study)}" if study.search == "rate" else _unit(study), scale="fit")
    charts = list(shared.curve_charts(study, [shared.Curve("", [_load(probe) for probe in whole], whole)], axis))
    low, high = _load(whole[0]) / _AXIS_MARGIN, _load(whole[-1]) * _AXIS_MARGIN
    stopped = [probe for probe in probes if _stopped_early(probe) and low <= _load(probe) <= high]
    for chart in (chart for chart in charts if chart.x == axis):
        chart.lines += [Line("x", _load(probe), "PASS" if probe.passed else "FAIL") for probe in stopped]
        if study.interval.low and study.interval.high:
            chart.regions.append(Region(study.interval.low, study.interval.high, "capacity"))
    return charts


def _interval(bounds: Bounds) -> str:
    return value_range(bounds.low, bounds.high, number)


def _overview(study: CapacityResult, probes: list[CapacityProbe]) -> Overview:
    unit, capacity = _unit(study), study.concurrency or study.rate_per_s
    tiles = []
    if capacity:
        has_interval = study.interval != Bounds()
        verdict = f"Capacity is {'' if study.high else 'at least '}{number(capacity)} {unit}"
        verdict += f" (95% interval: {_interval(study.interval)})." if has_interval else "."
        tiles = _tiles(study, probes, capacity)
    else:
        verdict = (
            "No load meets the SLO." if study.status == "complete" else "No load had passed when the search ended."
        )
    failure = next((probe for probe in probes if probe.passed is False and _load(probe) >= (capacity or 0)), None)
    whose = f" of the class {study.limiting_class}" if study.limiting_class and len(study.limits_ms) > 1 else ""
    explanation = sentences(
        study.limiting and f"The limit that breaks first is {limit_label(study.limiting)}{whose}.",
        f"It fails at {number(_load(failure))} {unit}: {failure.reason}." if failure else None,
        f"Main cause of misses there: {failure.top_cause}." if failure and failure.top_cause else None,
    )
    # A search seeks out the limit and overload, and stops probes early.
    expected = ["partial", "queue_growing", "not_converged", "too_close_to_call"]
    return Overview(
        title=(f"{study.name}: capacity"),
        subtitle=(shared.subtitle(study)),
        simulated=(study.simulated),
        tiles=(tiles),
        tables=([_probe_table(study, probes)]),
        headline=Headline((verdict), ("good" if capacity else "bad"), (explanation), Action("")),
        caveats=(study_caveats(study, probes, "probe", expected=expected)),
    )


def _tiles(study: CapacityResult, probes: list[CapacityProbe], capacity: float) -> list[tuple[str, Cell]]:
    tiles = [("Probes", Cell(value_range(study.low, study.high, number), detail="highest pass to lowest failure"))]
    if study.requests_per_s and _unit(study) != "requests/s":
        tiles.append(("Requests", Cell(per_second(study.requests_per_s), detail="at capacity")))
    if passed := [probe for probe in probes if probe.passed]:
        nearest = min(passed, key=lambda probe: abs(_load(probe) - capacity))
        where = f"at {number(_load(nearest))} {_unit(study)}"
        tiles.append(("Attainment", Cell(percent(shared.attainment(nearest)), detail=where)))
        tokens_per_s = getattr(nearest.steady_state or nearest, token_rate(study.config))
        tiles.append((shared.token_label(study).capitalize(), Cell(number(tokens_per_s), detail=where)))
    return tiles


def _probe_table(study: CapacityResult, probes: list[CapacityProbe]) -> Table:
    rows: list[Row] = []
    for index, probe in enumerate(probes):
        result = (
            Cell("repeated", detail=probe.reason or "")
            if probe.passed is None
            else verdict_cell(probe.passed, probe.reason or "")
        )
        load = number(_load(probe)) + ("*" if _stopped_early(probe) else "")
        rows.append([shared.link_cell(load, probe.folder, index), result, *shared.metric_cells(study, probe)])
    early = "* stopped early, so its metrics cover only its start." if any(map(_stopped_early, probes)) else None
    header = [_unit(study), "SLO", *shared.metric_header(study)]
    return Table("Probes", header, rows, sentences(shared.describe_limits(study), early))


def tune_page(study: TuneResult, folder: Path) -> Page:
    best, baseline = study.best, study.baseline
    candidates = Table(
        "Candidates",
        ["options", "capacity/s", "tested at", "latency / limit there"],
        [
            [_words(c.options), number(c.rate_per_s), per_second(c.tested_at_per_s), number(c.slo_scale)]
            for c in study.candidates
        ],
        "In the order tried. Below 1 meets the SLO. Only a candidate that led the search has its capacity measured.",
    )
    sections = [
        Section("The search", _search_chart(study), [candidates] if candidates.rows else []),
        shared.configuration_section(study, "the best settings"),
    ]
    verdict, explanation, tables, commands = "No settings meet the SLO.", "", [], []
    if best:
        verdict = f"Best settings: {_words(best.options)}, with a capacity of {per_second(best.rate_per_s)}."
        gain = best.rate_per_s / baseline.rate_per_s if baseline and baseline.rate_per_s and best.rate_per_s else None
        is_default = bool(baseline and baseline.options == best.options)
        explanation = sentences(
            "These are the defaults: nothing that was tried beat them." if is_default else None,
            f"That is {number(gain)}× the capacity of the defaults." if gain and not is_default else None,
            f"The search tried {pluralize(len(study.candidates), 'candidate')} in {pluralize(study.runs, 'run')}.",
        )
        spellings = {"cbench": best.options, "vLLM": best.vllm_options, "SGLang": best.sglang_options}
        commands = [(f"Options for {name}", shlex.join(options)) for name, options in spellings.items() if options]
        tables = [_tuned_table(study, best)]
    overview = Overview(
        title=(f"{study.name}: tuning"),
        subtitle=(shared.subtitle(study)),
        simulated=(study.simulated),
        tables=(tables),
        commands=(commands),
        headline=Headline((verdict), ("good" if best else "bad"), (explanation), Action("")),
        caveats=(study_caveats(study, [], "run")),
    )
    return Page(overview, sections)


def _words(options: list[str]) -> str:
    return shlex.join(options) or "the defaults"


def _tuned_table(study: TuneResult, best: TunedSettings) -> Table:
    rows: list[Row] = [
        [
            Cell(name, link=f"{settings.folder}/report.html" if settings.folder else ""),
            number(settings.rate_per_s),
            _interval(settings.interval),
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
            notes=[_words(candidate.options) for _, candidate, _ in points],
        )
        for name, style, points in (("capacity of the leader", GREEN, leaders), ("no better at this rate", RED, beaten))
        if points
    ]
    return [Chart("Progress of the search", Axis("candidate"), Axis("arrivals/s"), series, wide=True)] if series else []
