"""The part of a plan's report that is about a curve: the day's cost three ways, and the replicas over time."""

from pathlib import Path

import numpy as np

from cbench.harness.formatting import dollars, elapsed, number, percent, pluralize, seconds
from cbench.harness.report.charts import GREEN, GREY, TIME, Axis, Chart, Series, stairs
from cbench.harness.report.commands import cbench
from cbench.harness.report.content import Row, Table, sentences
from cbench.harness.results.folder import AUTOSCALER, WORKLOAD
from cbench.harness.results.studies import DayFleet, DayPlan, PlannedFleet, PlanResult


def day_summary(study: PlanResult, day: DayPlan) -> str:
    """What follows the verdict."""

    def amount(fleet: DayFleet) -> str:
        return dollars(fleet.cost) if fleet.cost else f"{number(fleet.gpu_hours)} {study.device}-hours"

    ways = {"fixed at the peak": day.fixed, "on a timetable": day.timetable, "with an autoscaler": day.autoscaler}
    costs = ", ".join(f"{amount(fleet)} {how}" for how, fleet in ways.items() if fleet)
    return sentences(f"The whole {seconds(day.span_s)} takes {costs}.", day.no_timetable, day.no_autoscaler)


def cost_table(study: PlanResult, best: PlannedFleet, day: DayPlan) -> Table:
    def row(name: str, fleet: DayFleet, least: int, most: int) -> Row:
        saving = percent(round(1 - (fleet.cost or fleet.gpu_hours) / (day.fixed.cost or day.fixed.gpu_hours), 2))
        replicas = " to ".join(map(str, dict.fromkeys([least, most])))
        return [name, replicas, number(fleet.gpu_hours), *[dollars(fleet.cost)] * bool(fleet.cost), saving]

    counts = [entry.replicas + entry.prefill_replicas for entry in best.schedule]
    fixed = (best.replicas or 0) + ((best.prefill and best.prefill.replicas) or 0)
    rows = [row("Fixed at the peak", day.fixed, fixed, fixed)]
    if day.timetable:
        rows.append(row("On a timetable", day.timetable, min(counts), max(counts)))
    if scaler := day.autoscaler:
        rows.append(row(f"Autoscaled, with a target of {scaler.target:g}", scaler, scaler.min, scaler.max))
    note = f"A replica takes {seconds(day.startup_s)} to start, as --autoscale startup=TIME sets."
    header = ["", "replicas", f"{study.device}-hours", *["cost"] * bool(day.fixed.cost), "saving"]
    return Table(f"The cost of {seconds(day.span_s)}", header, rows, note if day.timetable else "")


def schedule_table(best: PlannedFleet, day: DayPlan, unit: str) -> Table:
    capacities = {(size.prefill_replicas, size.replicas): size.load for size in day.capacities}
    if best.headroom:
        capacities[max(capacities)] = best.headroom.load
    rows: list[Row] = []
    for entry in best.schedule:
        size = entry.prefill_replicas, entry.replicas
        rows.append([elapsed(day.start_s + entry.start_s), *map(str, filter(None, size)), number(capacities.get(size))])
    pools = ["prefill replicas", "decode replicas"] if best.prefill else ["replicas"]
    note = "Times count from the curve's first row. Replicas that are asked for then are ready in time."
    return Table("Timetable", ["from", *pools, f"enough for {unit}"], rows, note, folded=True)


def day_charts(best: PlannedFleet, day: DayPlan, unit: str) -> list[Chart]:
    def even(values: list[float]) -> Series:
        return Series("", *stairs(np.linspace(0, day.span_s, len(values) + 1), values))

    edges_s = [*(entry.start_s for entry in best.schedule), day.span_s]
    counts = [entry.replicas + entry.prefill_replicas for entry in best.schedule]
    replicas = [Series("timetable", *stairs(edges_s, counts), GREEN)]
    if day.autoscaler:
        replicas.append(expected := even(day.autoscaler.replicas))
        expected.name, expected.style = "autoscaler, expected", GREY
    load = Chart("Load", TIME, Axis(unit), [even(day.loads)])
    return [Chart("Replicas", TIME, Axis("replicas"), replicas), load]


def day_commands(best: PlannedFleet, day: DayPlan, folder: Path) -> list[tuple[str, str]]:
    """A plan of an earlier release has no workload in its folder."""
    workload = ["--like", str(folder)] if (folder / WORKLOAD).exists() else ["--workload", "YOUR_WORKLOAD"]
    fleet, commands = ["--simulate", best.gpu, "--tp", str(best.tp), *best.options], []
    for how, way in (("on the timetable", day.timetable), ("with the autoscaler", day.autoscaler)):
        if way:
            commands.append((f"Simulate the whole curve {how}", cbench("run", *workload, *fleet, *way.options)))
    if scaler := day.autoscaler:
        label = f"The autoscaler, for {pluralize(scaler.max, 'replica')} at most; also in {AUTOSCALER}"
        commands.append((label, scaler.manifest))
    return commands
