import shlex
from pathlib import Path

import pytest

from cbench.harness.analysis.run_changes import significant_changes
from cbench.harness.report.headlines.history import history_headline
from cbench.harness.report.studies.history_page import history_page
from cbench.harness.results.config import RunConfig
from cbench.harness.results.studies import Difference, HistoryGroup, HistoryResult, HistoryRun, HistorySwitch
from cbench.harness.results.summary import LimitValue

LIMIT_MS = 30
FAST, FASTER, SLOW, MISSING, FAR = 10, 9, 20, 40, 80  # a step, in ms
SWITCH = HistorySwitch(1, {"engine_options.max_seqs": Difference(256, 1)})


def group(steps, name="a", *, has_slo=True, follows=None):
    def run(number, step_ms):
        met = step_ms <= LIMIT_MS if has_slo else None
        metrics = {"tpot_p95_ms": step_ms} | ({"attainment": float(met)} if has_slo else {})
        return HistoryRun(
            f"{name}{number}", f"../{name}{number}", f"2027-01-{number % 28 + 1:02}T00:00:00", {}, met, metrics
        )

    runs, config = [run(*entry) for entry in enumerate(steps)], RunConfig(target_options=["--simulate", "h100"])
    limits = {"default": {"tpot": LIMIT_MS}} if has_slo else {}
    return HistoryGroup(name, config, {}, runs, significant_changes([run.metrics for run in runs]), follows, limits)


def history(*groups):
    return HistoryResult(simulated=True, source=".", groups=list(groups))


def steps(before, after, count=4):
    return [before] * count + [after] * count


@pytest.mark.parametrize(
    ("values", "has_slo", "result", "tone", "command"),
    [
        (steps(FAST, FAST), True, "The SLO is still met, and nothing changed significantly.", "good", "run --like a7"),
        (steps(FAST, FASTER), True, "still met, and the performance got better at run a4.", "good", "compare a3 a4"),
        (steps(FAST, SLOW), True, "still met, but the performance got worse at run a4.", "bad", "compare a3 a4"),
        (steps(FAST, MISSING), True, "The SLO went from met to missed at run a4.", "bad", "compare a3 a4"),
        (steps(MISSING, FAST), True, "The SLO went from missed to met at run a4.", "good", "compare a3 a4"),
        (steps(FAR, FAR), True, "The SLO is still missed, and nothing changed significantly.", "bad", "report a7"),
        (steps(FAR, MISSING), True, "still missed, but the performance got better at run a4.", "bad", "compare a3 a4"),
        (steps(MISSING, FAR), True, "still missed, and the performance got worse at run a4.", "bad", "compare a3 a4"),
        (steps(FAST, FAST), False, "Nothing changed significantly.", "plain", "run --like a7"),
        (steps(FAST, FASTER), False, "The performance got better at run a4.", "good", "compare a3 a4"),
        (steps(FAST, SLOW), False, "The performance got worse at run a4.", "bad", "compare a3 a4"),
        ([FAST], True, "The SLO is met, and there are too few runs to look for a change.", "plain", "run --like a0"),
        ([FAR], True, "The SLO is missed, and there are too few runs to look for a change.", "bad", "report a0"),
        ([FAST], False, "There are too few runs to look for a change.", "plain", "run --like a0"),
        ([FAST, FAST], True, "still met, and nothing changed significantly.", "good", "run --like a1"),
        ([FAST, SLOW], True, "still met, but there are too few runs to tell whether", "plain", "compare a0 a1"),
        ([SLOW, FAST], True, "too few runs to tell whether the performance got better.", "plain", "compare a0 a1"),
        ([MISSING, FAR], True, "still missed, and there are too few runs to tell", "bad", "compare a0 a1"),
        ([FAR, MISSING], True, "too few runs to tell whether the performance got better.", "bad", "compare a0 a1"),
        ([FAST, MISSING], True, "The SLO went from met to missed at run a1.", "bad", "compare a0 a1"),
        ([MISSING, FAST], True, "The SLO went from missed to met at run a1.", "good", "compare a0 a1"),
        ([*steps(FAST, SLOW), *[FAST] * 4], True, "got better at run a8.", "good", "compare a7 a8"),
        ([*steps(FAST, SLOW), *[18] * 4], True, "got worse at run a4.", "bad", "compare a3 a4"),
        (
            [*steps(MISSING, FAST), *[SLOW] * 4],
            True,
            "still met, but the performance got worse",
            "bad",
            "compare a7 a8",
        ),
        ([*[FAST] * 6, MISSING, *[FAST] * 6], True, "still met, and nothing changed", "good", "run --like a12"),
    ],
)
def test_the_headline_of_one_configuration(values, has_slo, result, tone, command):
    headline = history_headline(history(group(values, has_slo=has_slo)), Path("out"))
    assert result in headline.result and headline.tone == tone
    assert headline.action.command.startswith(f"cbench {command}")


@pytest.mark.parametrize(
    ("newer", "older", "follows", "result", "tone", "command"),
    [
        (steps(FAST, FASTER), steps(FAST, SLOW), None, "the performance of b got worse", "bad", "compare b3 b4"),
        (steps(FAST, FASTER), [FAST, SLOW], None, "whether the performance of b got worse", "plain", "compare b0 b1"),
        (steps(5, SLOW), steps(29, 31), None, "The SLO of b went from met to missed", "bad", "compare b3 b4"),
        (steps(FAR, FAST), steps(FAST, FAR), None, "The SLO of b went from met to missed", "bad", "compare b3 b4"),
        (steps(FAR, FAST), steps(FAR, FAR), None, "The SLO of a went from missed to met", "plain", "compare a3 a4"),
        (steps(FAST, FASTER), steps(FAR, FAR), None, "still missed in 1 of 2 configurations", "bad", "compare a3 a4"),
        ([FAR], [FAST], SWITCH, "from met to missed when --max-seqs went from 256 to 1.", "bad", "compare b0 a0"),
        ([FAST], [FAR], SWITCH, "from missed to met when --max-seqs went from 256 to 1.", "good", "compare b0 a0"),
        (
            [SLOW],
            [FAST],
            SWITCH,
            "still met, but the figures of a got worse when --max-seqs",
            "plain",
            "compare b0 a0",
        ),
        ([FAR], [MISSING], SWITCH, "still missed, and the figures of a got worse when", "bad", "compare b0 a0"),
        ([FAST], steps(FAST, FAR), SWITCH, "met with newer settings, but that of b went from", "bad", "compare b3 b4"),
        ([FAST] * 9, steps(FAST, FAR), SWITCH, "from missed to met when --max-seqs", "good", "compare b7 a0"),
        ([FAR], steps(FAST, FAR), SWITCH, "The SLO of b went from met to missed at run b4", "bad", "compare b3 b4"),
    ],
)
def test_the_headline_of_two_configurations(newer, older, follows, result, tone, command):
    headline = history_headline(history(group(newer, follows=follows), group(older, "b")), Path("out"))
    assert result in headline.result and headline.tone == tone
    assert headline.action.command == f"cbench {command}"


def test_the_reason_and_the_chart_are_of_the_limit_that_failed():
    found = history(group([FAST, MISSING]))
    for run, value_ms in zip(found.groups[0].runs, (80, 900), strict=True):
        run.limits, run.tags = [LimitValue("default", "p99_ttft", 500, value_ms)], {"commit": f"c{value_ms}"}
    page = history_page(found, Path("out"))
    assert page.overview.headline.reason == "TTFT p99 went from 80 ms to 900 ms (limit 500 ms)."
    [chart] = page.lead_charts
    assert (chart.title, chart.x.title, chart.x.categories) == ("TTFT p99", "commit", ["c80", "c900"])


def test_without_tags_the_axis_has_dates():
    [chart] = history_page(history(group([FAST, SLOW])), Path("out")).lead_charts
    assert chart.x.categories == ["Jan 01", "Jan 02"]


@pytest.mark.parametrize("runs", [[(10, 8)], [(10, 1)], [(10, 8), (10, 1)], [(10, 8), (14, 8)]])
def test_the_offered_command_runs(cbench, runs):
    workload = cbench.workload(slo={"ttft": "15ms"})
    for number, (step_ms, max_seqs) in enumerate(runs):
        flags = ("--simulate", cbench.profile(step_ms=step_ms), "--max-seqs", max_seqs, "--no-advice")
        cbench("run", "--workload", workload, *flags, "--out", f"my runs/{number}")
    out = cbench("history", "my runs").out
    done = cbench(*shlex.split(next(line for line in out.splitlines() if line.startswith("cbench ")))[1:])
    assert "Report:" in done.out
    if runs == [(10, 8)]:
        assert "2 runs in 1 configuration" in cbench("history", "my runs").out


def test_noise_between_repeats_is_no_news_and_a_new_run_goes_beside_their_folder():
    repeats = group([FAST, FAST, 1.1 * FAST], "b/repeat-")
    headline = history_headline(history(repeats), Path("out"))
    assert "nothing changed significantly" in headline.result and headline.action.command.endswith("--out b-again")
