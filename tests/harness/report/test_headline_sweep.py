import shlex
from pathlib import Path

import pytest

from cbench.harness.report.headlines.sweep import sweep_headline
from cbench.harness.report.studies.sweep_page import sweep_page
from cbench.harness.results.config import RunConfig
from cbench.harness.results.studies import PointCapacity, SweepPoint, SweepResult
from cbench.harness.results.summary import LimitValue, SteadyState
from cbench.harness.studies.sweep.ranking import choose_best

MISSED = {"met": False, "limiting": "p99_ttft"}
NO_SLO = {"met": None}
PENDING, FAILED = {"status": "pending", "runs": []}, {"status": "failed", "error": "it ran out of memory", "runs": []}
TOO_FEW = {"batches": []}


def sweep(*points, by="goodput", **fields):
    """Each point is a score and what else sets it apart. Its --tp is its place, from 1."""

    def point(tp, score, own):
        usual = {"status": "complete", "met": True, "runs": [f"p{tp}"], "batches": [1.0] * 10, "scaled_by": "rate"}
        usual |= {"goodput_per_s": score, "output_tokens_per_s": score, "attainment": 1.0, "offered_per_s": 9}
        usual |= {"slo_scale": 100 / score, "limits": [LimitValue("default", "p99_ttft", 500, 50_000 / score)]}
        usual["steady_state"] = SteadyState(0, 1, score, score, 10 * score / tp, 50, score)
        return SweepPoint(settings={"tp": tp}, folder=f"p{tp}", **usual | own)

    made = [point(tp, *entry) for tp, entry in enumerate(points, 1)]
    best, decided_by = choose_best(made, by)
    fields = {"status": "complete", "leader_config": RunConfig(target_options=["--simulate", "h100"])} | fields
    return SweepResult(name="w", simulated=True, ranked_by=by, best=best, decided_by=decided_by, points=made, **fields)


def capacity(rate):
    return {"capacity": PointCapacity(rate, 1.02 * rate, simulated=True)}


CASES = {
    "a best point": (
        sweep((81, {}), (112, {})),
        ("The SLO is met at every point, and --tp 2 is best.", "112/s against 81/s for --tp 1", "good"),
        "cbench capacity --like s/p2 --simulate h100",
    ),
    "a faster point that misses": (
        sweep((81, {}), (112, MISSED)),
        ("met at 1 of 2 points, and --tp 1 is best.", "the only one that passes", "good"),
        "cbench capacity --like s/p1",
    ),
    "one point": (
        sweep((81, {"scaled_by": "concurrency"})),
        ("The SLO is met at --tp 1, the only point measured.", "It serves 81/s.", "good"),
        "--search concurrency",
    ),
    "a tie": (
        sweep((100, {}), (101, {}), (50, {})),
        ("--tp 2 ties for best.", "--tp 1 is within noise of it", "good"),
        "cbench capacity --like s/p2",
    ),
    "too few requests": (
        sweep((81, TOO_FEW), (112, TOO_FEW)),
        ("met at every point, and none is clearly the best.", "within noise", "good"),
        "cbench capacity --like s/p2",
    ),
    "repeats that disagree": (
        sweep((81, {"noise": 30}), (112, {"noise": 30})),
        ("none is clearly the best.", "within noise", "good"),
        "cbench capacity --like s/p2",
    ),
    "a price": (
        sweep((81, {}), (112, {}), price_per_gpu_hour=2.5),
        ("--tp 2 is best.", "The cheapest that passes is --tp 1, at $0.857 for a million tokens against $1.24", "good"),
        "cbench capacity --like s/p2",
    ),
    "a cheaper point that misses": (
        sweep((81, MISSED), (112, {}), price_per_gpu_hour=2.5),
        ("--tp 2 is best.", "It is also the cheapest that passes", "good"),
        "cbench capacity --like s/p2",
    ),
    "no SLO": (
        sweep((81, NO_SLO), (112, NO_SLO), by="throughput"),
        ("No SLO was declared, and of 2 points --tp 2 is best.", "highest throughput", "plain"),
        "cbench run --like s/p2 --simulate h100 --slo",
    ),
    "no SLO and a tie": (
        sweep((111, NO_SLO), (112, NO_SLO), by="throughput"),
        ("No SLO was declared, and of 2 points none is clearly the best.", "within noise", "plain"),
        "cbench run --like s/p2",
    ),
    "no point passes": (
        sweep((25, MISSED), (50, MISSED)),
        ("No point meets the SLO.", "The closest is --tp 2, with TTFT p99 1 s (limit 500 ms).", "bad"),
        "cbench capacity --like s/p2",
    ),
    "starvation": (
        sweep((81, {"starved": 2, "scaled_by": None}), (50, MISSED)),
        ("without starving a request.", "starves 2 requests", "bad"),
        "cbench report s/p1",
    ),
    "a growing queue": (
        sweep((81, MISSED), (112, {"warnings": ["queue_growing"]})),
        ("but a longer run at this load would fail.", "the only one", "plain"),
        "cbench capacity --like s/p2",
    ),
    "a tie that capacity settles": (
        sweep((9, capacity(12)), (9, capacity(20))),
        ("--tp 2 is best.", "highest simulated capacity, 20/s against 12/s for --tp 1", "good"),
        "cbench capacity --like s/p2",
    ),
    "a lower load that lasts": (
        sweep((9, capacity(7)), (9, capacity(8.5)), (4, {"offered_per_s": 4})),
        ("--tp 3 is best.", "the only one that passes and would in a longer run", "good"),
        "cbench capacity --like s/p3",
    ),
    "a capacity below the load that passed": (
        sweep((9, capacity(7)), (9, capacity(8.5))),
        ("--tp 2 is best, but a longer run at this load would fail.", "8.5/s against 7/s", "plain"),
        "cbench capacity --like s/p2",
    ),
    "by capacity, where all miss": (
        sweep((5, MISSED | capacity(4)), (6, MISSED | capacity(7)), by="capacity"),
        ("No point meets the SLO at this load, and by capacity --tp 2 is best.", "7/s against 4/s", "bad"),
        "cbench capacity --like s/p2",
    ),
    "by capacity, where the best misses": (
        sweep((9, capacity(10)), (6, MISSED | capacity(20)), by="capacity"),
        ("is best by capacity, though it misses the SLO at this load.", "20/s against 10/s", "plain"),
        "cbench capacity --like s/p2",
    ),
    "by capacity, where none was found": (
        sweep((9, {}), (6, MISSED), by="capacity"),
        ("The SLO is met, but no point's capacity was found.", "--tp 1 meets it", "plain"),
        "cbench capacity --like s/p1",
    ),
    "GPU-hours": (
        sweep((8.5, {"gpu_hours": 3}), (9, {"gpu_hours": 5})),
        ("--tp 1 is best.", "the fewest GPU-hours, 3 against 5 for --tp 2", "good"),
        "cbench report s/p1",
    ),
    "--serve-cmd": (
        sweep((81, {}), (112, {"server_settings": {"tp": 2}}), leader_config=RunConfig()),
        ("--tp 2 is best.", "highest goodput", "good"),
        "Start your server with {tp} set to 2.",
    ),
    "an earlier release": (
        sweep((81, {}), (112, {}), leader_config=None),
        ("--tp 2 is best.", "highest goodput", "good"),
        "cbench report s/p2",
    ),
    "nothing measured": (
        sweep((1, FAILED), (1, FAILED)),
        ("No point was measured.", "--tp 1 failed: it ran out of memory.", "bad"),
        "Mend that",
    ),
    "interrupted": (
        sweep((81, {}), (1, PENDING), status="interrupted"),
        ("the only point measured. The sweep stopped after 1 of 2 points.", "81/s", "plain"),
        "--out s --resume",
    ),
    "interrupted after a miss": (
        sweep((50, MISSED), (1, PENDING), status="interrupted"),
        ("No point meets the SLO. The sweep stopped after 1 of 2 points.", "The closest", "plain"),
        "--out s --resume",
    ),
    "interrupted at once": (
        sweep((1, PENDING), (1, PENDING), status="interrupted"),
        ("No point was measured.", "stopped before its first point", "plain"),
        "--out s --resume",
    ),
}


@pytest.mark.parametrize(("result", "expected", "action"), CASES.values(), ids=CASES)
def test_the_headline(result, expected, action):
    headline, (words, reason, tone) = sweep_headline(result, Path("s")), expected
    assert words in headline.result and reason in headline.reason and headline.tone == tone
    assert action in f"{headline.action.lead} {headline.action.command}"
    assert len(sweep_page(result, Path("s")).lead_charts) == bool(result.done)


def test_a_pass_above_the_capacity_says_which_run_each_figure_is_from():
    overview = sweep_page(CASES["a capacity below the load that passed"][0], Path("s")).overview
    assert "Its own run passed at 9/s, but a longer one failed at 8.67/s." in overview.facts
    assert [row[1].text for row in overview.tables[0].cells()] == ["PASS, not for long", "★ best, not for long"]


@pytest.mark.parametrize(
    "keys",
    [
        {"arrival": {"rate": 20}, "slo": {"ttft": "50ms"}},
        {"arrival": {"rate": 2000}, "slo": {"ttft": "30ms"}},
        {"arrival": {"concurrency": 4}, "slo": {"ttft": "50ms"}},
        {"slo": {"ttft": "5s"}},
        {},
    ],
    ids=["a best point", "no point passes", "a closed loop", "a batch", "no SLO"],
)
def test_the_offered_command_runs_with_the_leading_settings(cbench, keys):
    flags = ("--max-seqs", "1,4", "--workers", 1, "--capacity-time", "0s")
    out = cbench.simulate(*flags, command="sweep", requests=40, output_tokens=1, **keys).out
    command = next(line for line in out.splitlines() if line.startswith("cbench "))
    assert "max-seqs=4" in command and "--max-seqs 1" not in command
    assert "Report:" in cbench(*shlex.split(command)[1:]).out


def test_each_option_has_a_column_and_lengths_do_not_name_the_sweep(cbench):
    flags = ("--input-len", "8,16", "--max-seqs", "1,4", "--output-len", 2, "--rate", 5, "--requests", 10)
    done = cbench.into_folder("sweep", "--simulate", cbench.profile(), *flags, "--workers", 1)
    assert "Sweep over max seqs and input length" in done.out and "8 in" not in done.out
    assert any(line.split()[:4] == ["max", "seqs", "input", "length"] for line in done.out.splitlines())


def test_a_large_grid_shows_its_best_points_and_a_map_of_what_ranked_them():
    result = sweep(*((9, capacity(10 + place)) for place in range(100)))
    for place, point in enumerate(result.points):
        point.settings = {"max_seqs": place // 10, "token_budget": place % 10}
    page = sweep_page(result, Path("s"))
    [table], [chart] = page.overview.tables, page.lead_charts
    assert len(table.rows) < 20 and table.cells()[-1][2].text == "★ best"
    assert chart.heat_map and chart.title == "Capacity/s"
