"""A plan's report, for the person who pays: the answer, what it can take, and why the other deployments lost."""

from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path

from msgspec.structs import replace

from cbench.harness.formatting import UNKNOWN, capitalize, dollars, number, percent, pluralize
from cbench.harness.report.caveats import band_caveats, caveats_of
from cbench.harness.report.charts import GREEN, Axis, Chart, Line, Series, limit_lines, rounded
from cbench.harness.report.commands import cbench, pieces
from cbench.harness.report.content import Cell, Overview, Row, Table, sentences, verdict_cell
from cbench.harness.report.figures import limit_name, limit_tiles
from cbench.harness.report.headlines.plan import fleet_text, plan_headline, plan_unit, serves_alone
from cbench.harness.report.labels import limit_label
from cbench.harness.report.page import Page, Section
from cbench.harness.report.studies import study_tables as shared
from cbench.harness.report.studies.plan_day import cost_table, day_charts, day_commands, day_summary, schedule_table
from cbench.harness.results.studies import (
    FleetDescription,
    MarginFleet,
    PlanCandidate,
    PlannedFleet,
    PlanResult,
    SlowEnd,
)

_MAX_LIMIT_CHARTS = 6
_MAX_TYPES, _MAX_PROCESSES = 10, 24  # on the first screen
_NO_EFFECT = ("--dp 1", "--ep 1", "--offload-tokens 0")  # a server's log pins these
_STYLES = (0, 1, 3, 4, 5, 6, 7, 8, 10, 11)  # green is for the plan


def plan_page(study: PlanResult, folder: Path) -> Page:
    tested = [candidate for candidate in study.candidates if candidate.replicas and candidate.met is not None]
    types = list(dict.fromkeys(c.type_name for c in sorted(tested, key=lambda c: not c.met)))[: len(_STYLES)]
    charts = list(_charts(study, [candidate for candidate in tested if candidate.type_name in types]))
    note = "The plan has the worst of its confirming runs. The others have the best settings that were tried for them."
    has_more = len(study.candidates) > len(_type_table(study).rows)
    tables = [_candidate_table(study, "Every candidate", study.candidates, note)] if has_more else []
    of_day = day_charts(best, best.day, plan_unit(study)) if (best := study.best) and best.day else []
    sections = [
        Section("Cost against each limit", charts if of_day else charts[1:], folded=True),
        Section("Every candidate", tables=tables, folded=True),
        Section("Every process", tables=_process_tables(study.best), folded=True),
        shared.configuration_section(study, "the plan"),
    ]
    return Page(_overview(study, folder), sections, of_day or charts[:1])


def _settings(fleet: FleetDescription) -> str:
    """The user's options beside those that the search chose. A fleet that was not simulated has none."""
    shown = (piece for piece in pieces(" ".join(fleet.options)) if piece not in _NO_EFFECT)
    return " ".join(shown) if fleet.settings else ""


def _overview(study: PlanResult, folder: Path) -> Overview:
    best, day = study.best, study.best.day if study.best else None
    of_day = [cost_table(study, best, day), schedule_table(best, day, plan_unit(study))] if best and day else []
    band = band_caveats(study.prediction_error, study.config.target) if study.config else []
    return Overview(
        title=f"{study.title or study.name}: plan",
        subtitle=shared.subtitle(study),
        simulated=True,
        headline=plan_headline(study, folder),
        tiles=_tiles(study, best) if best else [],
        facts=_facts(study, best) if best else "",
        caveats=caveats_of(study.warnings) + band,
        tables=[*of_day, *(_margin_tables(study, best) if best else []), _type_table(study)],
        commands=_commands(best, folder) + (day_commands(best, day, folder) if day else []) if best else [],
    )


def _tiles(study: PlanResult, best: PlannedFleet) -> list[tuple[str, Cell]]:
    decoding = (best.replicas or 0) * best.tp * best.dp
    split = f"{(best.gpus or 0) - decoding} for prefill, {decoding} for decode" if best.prefill else fleet_text(best)
    tiles = limit_tiles(best.limits, f"; the worst of {best.fresh_seeds + 1} runs" if best.fresh_seeds else "")
    tiles.append((capitalize(f"{study.device}s"), Cell(number(best.gpus), detail=split)))
    if best.cost_per_hour:
        tiles.append(("Cost an hour", Cell(dollars(best.cost_per_hour), detail="at your prices")))
        cost = Cell(dollars(best.cost_per_million_output_tokens), detail="at the peak" if best.day else "at this load")
        tiles.append(("Million output tokens", cost))
    if best.headroom:
        headroom = f"{'' if best.headroom.limiting else 'over '}{percent(round(best.headroom.fraction, 2))}"
        tiles.append(("Headroom", Cell(headroom, detail=f"up to {number(best.headroom.load)} {plan_unit(study)}")))
    return tiles


def _facts(study: PlanResult, best: PlannedFleet) -> str:
    router = best.settings.get("router")
    return sentences(
        day_summary(study, best.day) if best.day else None,
        None if best.cost_per_hour else f"No prices were given, so fleets are ranked by {study.device}s; see --price.",
        _lead(best),
        f"The fleet needs a {router} router in front." if router else None,
        "Its clients must send priorities." if best.settings.get("policy") == "priority" else None,
    )


def _lead(best: PlannedFleet) -> str | None:
    if (other := best.other_kind) is None:
        return None
    kind = "without a prefill pool" if best.prefill else "with a prefill pool"
    if other.fleet is None:
        return f"Of the fleets {kind}, {other.reason}."
    if other.extra_cost and other.extra_cost < 0:
        saving = f"A prefill pool would save {percent(round(-other.extra_cost, 2))}, too little to count on"
        return f"{saving}: {other.fleet.name}."
    more = f"{percent(round(other.extra_cost, 2))} more" if other.extra_cost else "the same"
    return f"The cheapest fleet {kind} costs {more}: {other.fleet.name}."


def _margin_tables(study: PlanResult, best: PlannedFleet) -> list[Table]:
    """Each margin has its cheapest fleet. Where that is of another type, the plan's own type follows it."""
    headroom, slow, lost = best.headroom, best.slow_end, best.replica_lost
    if not headroom or not lost:
        return []

    def row(case: Cell | str, fleet: FleetDescription, why: str) -> Row:
        name = Cell(fleet_text(fleet) if fleet.replicas else UNKNOWN, detail=_settings(fleet) if fleet.replicas else "")
        return [case, name, number(fleet.gpus), *_price(study, fleet.cost_per_hour), why]

    def resized(replicas: int | None, cost: float | None) -> FleetDescription:
        return replace(best, replicas=replicas, gpus=replicas and replicas * best.tp, cost_per_hour=cost)

    whose = f" of the class {headroom.limiting_class}" if len({v.traffic_class for v in best.limits}) > 1 else ""
    binds = f"; beyond it, {limit_label(headroom.limiting)}{whose} breaks first" if headroom.limiting else ", or more"
    as_planned = Cell(
        "as simulated", detail="one of its runs" * bool(best.fresh_seeds), link=f"{best.folder}/report.html"
    )
    rows, same_type = (
        [row(as_planned, best, f"enough for {number(headroom.load)} {plan_unit(study)}{binds}")],
        "… on the plan's type",
    )
    if slow:
        case, own = "slow end of the error band", slow.fleet or resized(slow.replicas, slow.cost_per_hour)
        if slow.cheapest and slow.cheapest != own:
            rows.append(row(case, slow.cheapest, _factors(slow.cheapest)))
            case = same_type
        rows.append(row(case, own, f"{_factors(slow)}; {slow.reason}" if slow.reason else _factors(slow)))
    case, why = "one replica lost", "the others still meet the SLO"
    if lost.cheapest and lost.cheapest.type_name != best.type_name:
        rows.append(row(case, lost.cheapest, why))
        case = same_type
    why = why if lost.met else f"without a spare, {lost.reason}"
    rows.append(row(case, lost.fleet or resized(lost.replicas, lost.cost_per_hour), why))
    return [
        Table("How many to buy", ["", "fleet", f"{study.device}s", *_price_header(study), "why"], rows, numeric=False)
    ]


def _factors(slowed: SlowEnd | MarginFleet) -> str:
    return f"TPOT {slowed.tpot_factor:.2f}× and TTFT {slowed.ttft_factor:.2f}× the simulated"


def _commands(best: PlannedFleet, folder: Path) -> list[tuple[str, str]]:
    processes = [f"{command}  # on {host}" for command, host in zip(best.commands, best.hosts, strict=True)]
    processes = best.commands if len(set(best.hosts)) == 1 else processes
    if len(processes) > _MAX_PROCESSES:
        processes = [f"# The report and best.commands in plan.json have all {len(processes)} processes."]
    whole = "Start the fleet, with each line as a process of its own", "\n".join(processes)
    if serves_alone(best):
        commands = [("Check the prediction on that replica", best.verify_command), *[whole] * (len(best.commands) > 1)]
    else:
        part = "one replica of each pool, behind a router that lists only those two" if best.prefill else "one replica"
        commands = [whole, (f"Check the prediction on {part}", best.verify_command)]
    commands.append(("Simulate the fleet again", cbench("run", "--like", folder / best.folder, *best.target_options)))
    for case, margin in (("at the slow end", best.slow_end), ("with a spare", best.replica_lost)):
        if margin and (fleet := margin.cheapest) and fleet.command != best.command and not fleet.prefill:
            commands.append((f"One replica of the cheapest fleet {case}, on {fleet.label}", fleet.command))
    return commands


def _process_tables(best: PlannedFleet | None) -> list[Table]:
    if best is None or len(best.commands) <= _MAX_PROCESSES:
        return []
    rows: list[Row] = [[host, command] for host, command in zip(best.hosts, best.commands, strict=True)]
    return [Table("Every process", ["on", "start"], rows, numeric=False)]


def _price(study: PlanResult, cost: float | None) -> list[str]:
    return [dollars(cost)] if study.ranked_by == "cost" else []


def _price_header(study: PlanResult) -> list[str]:
    return ["an hour"] if study.ranked_by == "cost" else []


def _type_table(study: PlanResult) -> Table:
    """Of each type of replica, the cheapest fleet that passed, or else the one that came nearest."""
    shown: dict[str, PlanCandidate] = {}
    for candidate in sorted(study.candidates, key=lambda c: 0 if c.met else c.slo_scale or 1e9):
        shown.setdefault(candidate.type_name, candidate)
    note = "Settings were searched only where they could beat the plan, so a loser might do with fewer replicas."
    rows = [candidate for candidate in study.candidates if shown[candidate.type_name] is candidate]
    rows.sort(key=lambda candidate: not candidate.met)
    left_out = len(rows) - _MAX_TYPES
    rest = f"The report has {pluralize(left_out, 'more type')} under Every candidate." if left_out > 0 else None
    note = sentences(note if study.best else None, rest)
    return replace(_candidate_table(study, "The best of each type", rows[:_MAX_TYPES], note), folded=bool(study.best))


def _candidate_table(study: PlanResult, title: str, candidates: list[PlanCandidate], note: str = "") -> Table:
    rows: list[Row] = [
        [
            Cell(capitalize(fleet_text(candidate)), detail=_settings(candidate)),
            number(candidate.gpus),
            *_price(study, candidate.cost_per_hour),
            UNKNOWN if candidate.met is None else verdict_cell(candidate.met),
            "chosen" if candidate.outcome == "best" else candidate.reason,
        ]
        for candidate in candidates
    ]
    return Table(
        title, ["", f"{study.device}s", *_price_header(study), "SLO", "why it lost"], rows, note, numeric=False
    )


def _charts(study: PlanResult, tested: list[PlanCandidate]) -> Iterator[Chart]:
    if not tested:
        return
    x = Axis("cost an hour", "dollars", "fit") if study.ranked_by == "cost" else Axis(f"{study.device}s", scale="fit")
    series, y = _series(tested, lambda candidate: candidate.slo_scale), Axis("latency / limit", scale="log")
    note = "Each point is a fleet, at the limit that it is nearest to or furthest beyond. Below the line meets the SLO."
    yield Chart("Cost against latency", x, y, series, [Line("y", 1, "SLO")], note=note, wide=True, height=320)
    limits = max((candidate.limits for candidate in tested), key=len)
    for limit in limits[:_MAX_LIMIT_CHARTS] if len(limits) > 1 else []:

        def value_ms(candidate: PlanCandidate, key: object = (limit.traffic_class, limit.name)) -> float | None:
            return next((v.value_ms for v in candidate.limits if (v.traffic_class, v.name) == key), None)

        title = limit_name(limit, limits)
        yield Chart(title, x, Axis(title, "ms", "log"), _series(tested, value_ms), limit_lines("y", [limit.limit_ms]))


def _series(tested: list[PlanCandidate], y: Callable[[PlanCandidate], float | None]) -> list[Series]:
    def points(name: str, candidates: list[PlanCandidate], style: int) -> Series:
        costs, notes = [c.cost_per_hour or c.gpus for c in candidates], list(map(fleet_text, candidates))
        return Series(name, rounded(costs), rounded(map(y, candidates)), style, "markers", notes=notes)

    by_type = groupby(sorted(tested, key=lambda c: (c.gpu, c.tp, c.type_name, c.gpus)), lambda c: c.type_name)
    series = [points(label, list(group), _STYLES[n % len(_STYLES)]) for n, (label, group) in enumerate(by_type)]
    if tested[0].outcome == "best":
        series.append(points("the plan", tested[:1], GREEN))
        series[-1].symbol, series[-1].size = "star", 18
    return series
