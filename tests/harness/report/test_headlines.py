"""What each report says first, and whether the command that it offers does what it says."""

import json
import re
import shlex
from itertools import product
from pathlib import Path

import msgspec
import pytest

from cbench.harness.report.headlines.capacity import capacity_headline, tune_headline
from cbench.harness.report.headlines.compare import compare_headline
from cbench.harness.report.headlines.run import run_headline
from cbench.harness.results.config import RunConfig
from cbench.harness.results.studies import (
    Bounds,
    CapacityProbe,
    CapacityResult,
    ComparedSide,
    CompareResult,
    Comparison,
    MetricChange,
    Regression,
    TunedSettings,
    TuneResult,
)
from cbench.harness.results.summary import Summary

CONFIG = RunConfig(target_options=["--simulate", "h100"])
# Each request takes five steps of 10 ms. One sequence at a time serves 20 a second.
EVEN = {"arrival": {"process": "constant", "rate": 10}, "output_tokens": 5}
BAND = {"tpot": [0.9, 1.1], "ttft": [0.9, 1.1], "basis": "a test", "max_running": 99}
BAND |= {"prompt_tokens": [1, 99], "output_tokens": [1, 99]}


def lead(done):
    """The result, the reason, and the command's words."""
    result, reason, command = done.out.strip().splitlines()[:3]
    return result, reason, shlex.split(command)


def follow(cbench, done, *more):
    program, *words = lead(done)[2]
    assert program == "cbench"
    return cbench(*words) if words[0] in ("report", "export") else cbench.into_folder(*words, *more)


def tone(done):
    return run_headline(msgspec.convert(done.summary, Summary), done.folder).tone


@pytest.mark.parametrize(("is_met", "limit", "requests"), [*product([True, False], ["ttft", "p90_ttft"], [60, 5])])
def test_a_run_says_whether_its_slo_is_met(cbench, is_met, limit, requests):
    done = cbench.simulate(**EVEN, requests=requests, slo={limit: "50ms" if is_met else "5ms"})
    result, reason, command = lead(done)
    begins, colour, why, offered = {
        (True, 60): ("SLO met: ", "good", "The nearest limit is TTFT p90, with", "capacity"),
        (True, 5): ("SLO met, on too few requests to tell: ", "plain", "at least 10 requests", "run"),
        (False, 60): ("SLO missed: ", "bad", "Main cause (100%): prefill", "plan"),
        (False, 5): ("SLO missed: ", "bad", "Main cause (100%): prefill", "plan"),
    }[is_met, requests]
    assert result.startswith(begins) and result.endswith("(simulated)") and why in reason
    assert ("attainment (target 90%)" if limit == "ttft" else "TTFT p90") in result
    assert (tone(done), command[:2]) == (colour, ["cbench", offered])
    assert re.search(r"TTFT p90 +[\d.]+ ms +limit 50? ms", done.out)


@pytest.mark.parametrize(
    ("flags", "keys", "begins", "then"),
    [
        ((), {"requests": 5, "slo": {"p90_ttft": "1s"}}, "SLO met, on too few", "SLO met: "),
        ((), {"requests": None, "duration": "0.5s", "slo": {"p90_ttft": "1s"}}, "SLO met, on too few", "SLO met: "),
        ((), {"requests": 200}, "200 of 200 requests succeeded. No SLO", "SLO met: "),
        (("--max-seqs", 1), {"requests": 50, "slo": {"ttft": "1s"}}, "SLO met: ", "Capacity is "),
        (
            ("--max-seqs", 1),
            {"arrival": {"concurrency": 2}, "requests": 50, "slo": {"ttft": "1s"}},
            "SLO met: ",
            "Capacity is ",
        ),
        (
            ("--max-seqs", 1),
            {"arrival": {"process": "offline"}, "requests": 15, "slo": {"ttft": "1s"}},
            "SLO met: ",
            "Capacity is ",
        ),
        (
            ("--max-seqs", 1),
            {"arrival": {"process": "constant", "rate": 25}, "requests": 200, "slo": {"ttft": "10s"}},
            "SLO met so far, but the queue kept growing",
            "Capacity is ",
        ),
    ],
)
def test_the_command_that_a_run_offers_runs(cbench, flags, keys, begins, then):
    done = cbench.simulate(*flags, **EVEN | keys)
    assert lead(done)[0].startswith(begins)
    assert lead(follow(cbench, done, *["--precision", "50%"] * ("Capacity" in then)))[0].startswith(then)


def test_following_the_advice_meets_the_slo_and_is_no_regression(cbench):
    cbench.advises = True
    missed = cbench.simulate("--max-seqs", 1, **EVEN | {"output_tokens": 20}, requests=60, slo={"p90_ttft": "100ms"})
    assert lead(missed)[2].count("--max-seqs") == 1 and "limit of running sequences" in lead(missed)[1]
    met = follow(cbench, missed)
    assert lead(met)[0].startswith("SLO met: ")
    compared = cbench.into_folder("compare", missed.folder, met.folder, "--check")
    assert lead(compared)[0].startswith(f"{met.folder.name} meets the SLO, which {missed.folder.name} missed.")

    back = cbench.into_folder("compare", met.folder, missed.folder, "--check", code=3)
    assert "from met to missed, with TTFT p90 " in lead(back)[0]

    follow(cbench, compared)
    for text in ((compared.folder / name).read_text() for name in ("summary.md", "report.html")):
        assert "meets the SLO, which" in text
    assert (compared.folder / "summary.md").read_text().startswith(f"**{lead(compared)[0]}**")


def test_an_overloaded_simulation_offers_a_plan_that_serves_it(cbench):
    cbench.advises = True
    load = {"arrival": {"process": "constant", "rate": 30}, "prompt_tokens": 50, "output_tokens": 1, "requests": 100}
    missed = cbench.simulate(
        "--replicas", 1, terms={"tokens_ms": [[1, 1], [100, 100]]}, **load, slo={"p90_ttft": "200ms"}
    )
    assert lead(follow(cbench, missed, "--workers", 1))[0].startswith(
        "Serve 30 requests/s within the SLO on 2 replicas"
    )


def test_a_command_for_a_server_holds_no_secret_and_names_what_it_leaves_out(cbench, mock):
    server = mock()
    done = cbench.run("--url", server.url, "--header", "X-Key=hunter2hunter2", "--timeout", "1m", requests=12)
    assert "Add your --header" in lead(done)[1] and "hunter2" not in done.out + (done.folder / "run.json").read_text()
    assert lead(follow(cbench, done))[0].startswith("SLO met") and "1m" in lead(done)[2]


def test_one_line_stands_for_the_caveats_and_an_ignored_option_stands_beside_the_verdict(cbench):
    load = ("--input-len", 1000, "--output-len", 150, "--rate", 4, "--requests", 20, "--slo", "ttft:2s")
    done = cbench.into_folder("run", "--simulate", "h100", "--model", "llama-3.1-8b", *load)
    assert len(done.warnings) >= 3 and "\n! " not in done.out and done.out.count("caveats:") == 1
    assert (
        "1,000 in, 150 out" in done.out and "fixed-lengths" not in done.out and done.summary["name"] == "fixed-lengths"
    )
    assert "or more" not in (done.folder / "report.html").read_text().partition("<script>")[0].partition("<details")[0]
    in_full = cbench("report", done.folder, "--caveats").out
    assert all(message in in_full for message in done.warnings.values())
    assert "\n! --policy priority" in cbench.simulate("--policy", "priority").out


@pytest.mark.parametrize(
    ("step_ms", "served", "says", "colour"),
    [
        (10, "llama-3.1-8b", "within its error band", "good"),
        (10, "meta-llama/Llama-3.1-8B-Instruct", "within its error band", "good"),
        (10, "production", "That holds only if the server's model, production, is llama-3.1-8b", "good"),
        (10, "meta-llama/Llama-3.1-70B-Instruct", "does not test the prediction", "plain"),
        (10, "qwen3-8b", "does not test the prediction", "plain"),
        (15, "llama-3.1-8b", "slower than its error band", "plain"),
        (5, "llama-3.1-8b", "faster than its error band", "good"),
    ],
)
def test_verify_says_whether_the_prediction_held_for_that_model(cbench, step_ms, served, says, colour):
    source = {"error_band": BAND, "model": "llama-3.1-8b"}
    predicted = cbench.simulate(terms={"source": source}, **EVEN, requests=30, slo={"ttft": "1s"})
    done = cbench.into_folder(
        "run", "--simulate", cbench.profile(step_ms=step_ms, source={"model": served}), "--verify", predicted.folder
    )
    assert lead(done)[0].startswith("SLO met") and says in " ".join(lead(done)[:2]) and tone(done) == colour


def comparison_of(before, after, direction, *, has_enough):
    """As `compare` would judge TTFT p95 at one load and SLO."""
    b = {"better": 50, "worse": 200, "unclear": 101}[direction]
    change = MetricChange(a=100, b=b, difference=b - 100, low=None, high=None, change=b / 100 - 1, verdict=direction)
    gained, lost = (before, after) == (False, True), (before, after) == (True, False)
    regressions = [Regression("slo", None, "slo", None, "The SLO went from met to missed")] * lost
    if direction == "worse" and not gained:
        regressions.append(Regression("ttft_p95_ms", None, "ttft_p95_ms", 1, "TTFT p95 went from 100 ms to 200 ms"))
    return Comparison(
        a="main",
        b="pr",
        sides=[ComparedSide([name], CONFIG, [], met, requests=100) for name, met in (("main", before), ("pr", after))],
        paired=True,
        repeats=[1, 1],
        metrics={"ttft_p95_ms": change},
        contract_differences={},
        responses=None,
        regressions=[regression.name for regression in regressions],
        regression_details=regressions,
        too_little_data=[] if has_enough or gained else ["tpot_p95_ms"],
        gained_slo=gained,
    )


# By the verdicts before and after, and the change: the result, and its tone and command with enough and little data.
COMPARISONS = {
    (True, True, "better"): ("Both meet the SLO, and pr is better on TTFT p95 (-50%).", "good export", "plain run"),
    (True, True, "worse"): ("Both meet the SLO, but pr regressed: TTFT p95 went", "bad export", "bad export"),
    (True, True, "unclear"): ("Both meet the SLO, ", "plain export", "plain run"),
    (False, False, "better"): ("Both miss the SLO, but pr is better on TTFT p95", "plain report", "plain report"),
    (False, False, "worse"): ("Both miss the SLO, and pr regressed: TTFT p95 went", "bad report", "bad report"),
    (False, False, "unclear"): ("Both miss the SLO, and ", "bad report", "bad report"),
    (None, None, "better"): ("pr is better on TTFT p95 (-50%).", "good export", "plain run"),
    (None, None, "worse"): ("pr regressed: TTFT p95 went", "bad export", "bad export"),
    (None, None, "unclear"): ("", "plain export", "plain run"),
}
for direction in ("better", "worse", "unclear"):
    COMPARISONS[False, True, direction] = ("pr meets the SLO, which main missed.", "good export", "good export")
    COMPARISONS[True, False, direction] = ("pr regressed: The SLO went from met to missed", "bad report", "bad report")


@pytest.mark.parametrize(("case", "has_enough"), [*product(COMPARISONS, [True, False])], ids=str)
def test_a_comparison_says_first_whether_the_slo_changed(case, has_enough):
    comparison, (begins, *outcomes) = comparison_of(*case, has_enough=has_enough), COMPARISONS[case]
    study = CompareResult(simulated=True, comparisons=[comparison], min_effect=0.05)
    headline = compare_headline(comparison, study, Path("out"))
    assert headline.result.startswith(begins) and headline.reason
    assert f"{headline.tone} {headline.action.command.split()[1]}" == outcomes[not has_enough]
    if case[2] == "unclear" and case[0] == case[1]:
        assert ("no significant change" if has_enough else "little data to say") in headline.result
    if case == (False, True, "worse"):
        assert headline.reason == "What it costs: TTFT p95 (+100%)."


@pytest.mark.parametrize(
    ("low", "high", "interval", "status", "result", "colour", "command"),
    [
        (10, 11, (9, 12), "complete", "Capacity is 10 requests/s (95% interval: 9 to 12).", "good", "run .* --rate 9$"),
        (10, 11, (None, 12), "complete", "Capacity is 10 requests/s.", "good", "run .* --rate 8$"),
        (10, None, (9, None), "complete", "Capacity is at least 10 requests/s.", "good", "capacity .* --max-rate 100$"),
        (10, 20, (None, None), "interrupted", "Capacity is at least 10 requests/s.", "plain", "run .* --rate 8$"),
        (None, 11, (None, None), "complete", "No load meets the SLO.", "bad", "report out/11$"),
        (None, 11, (None, None), "failed", "No load had passed when the search ended.", "plain", "report out/11$"),
    ],
)
def test_a_capacity_is_given_with_what_bounds_it(low, high, interval, status, result, colour, command):
    probes = [
        CapacityProbe(rate_per_s=rate, folder=str(rate), passed=rate == low, reason="TTFT p99 2 s (limit 1 s)")
        for rate in filter(None, [low, high])
    ]
    found = {"rate_per_s": low, "low": low, "high": high, "interval": Bounds(*interval), "probes": probes}
    study = CapacityResult(simulated=True, name="chat", status=status, config=CONFIG, **found)
    headline = capacity_headline(study, Path("out"))
    assert (headline.result, headline.tone) == (result, colour) and re.match(
        f"cbench {command}", headline.action.command
    )
    assert ("It fails at" if high else "No load that was tried failed") in headline.reason


@pytest.mark.parametrize(
    ("best", "default", "result", "reason"),
    [
        (20, 10, "Best settings: --max-seqs 20, with a capacity of 20/s.", "That is 2× the capacity of the defaults."),
        (10, 10, "Best settings: --max-seqs 10, with a capacity of 10/s.", "These are the defaults"),
        (20, None, "Best settings: --max-seqs 20, with a capacity of 20/s.", "The defaults meet the SLO at no load."),
        (None, None, "No settings meet the SLO.", "None of "),
    ],
)
def test_tuning_says_what_it_gained(best, default, result, reason):
    def tuned(rate):
        return TunedSettings(settings={}, options=["--max-seqs", str(rate)], rate_per_s=rate, folder="a", run="a/1")

    found = {"best": best and tuned(best), "baseline": tuned(default)}
    headline = tune_headline(TuneResult(simulated=True, name="chat", status="complete", config=CONFIG, **found), Path())
    assert headline.result == result and headline.reason.startswith(reason)
    assert headline.tone == ("good" if best else "bad")
    assert headline.action.command == (
        f"cbench run --like a/1 --simulate h100 --rate {0.8 * best:g}" if best else "cbench report a"
    )


def test_a_capacity_shows_the_figure_that_it_was_judged_on_and_its_command_meets_the_slo(cbench):
    load = {"arrival": {"rate": 10}, "output_tokens": 5, "slo": {"p95_ttft": "200ms"}}
    done = cbench.simulate("--max-seqs", 1, "--precision", "20%", command="capacity", **load)
    rate, value = re.search(r"fails at ([\d.]+) requests/s: .*?TTFT p95 ([\d.]+ m?s)", lead(done)[1]).groups()
    assert re.search(rf"\n{rate}\*? +FAIL .* {value} ", done.out)
    assert lead(follow(cbench, done))[0].startswith("SLO met: ")


@pytest.mark.parametrize(
    ("flags", "slo", "reason", "changed"),
    [
        (("--max-gpus", 2), "500ms", "The search allowed 2", "--max-gpus"),
        ((), "50ms", "TTFT p90 of 50 ms is out of reach: the best is 100 ms", "--slo"),
    ],
)
def test_where_there_is_no_plan_the_offered_search_finds_one(cbench, flags, slo, reason, changed):
    load = {"arrival": {"process": "constant", "rate": 35}, "prompt_tokens": 4, "output_tokens": 1}
    space = ("--gpu", cbench.profile(step_ms=100), "--max-seqs", 1, "--router", "round-robin", "--workers", 1)
    done = cbench.run(*space, *flags, command="plan", **load, slo={"p90_ttft": slo})
    assert lead(done)[0].startswith("No deployment serves 35 requests/s") and reason in lead(done)[1]
    assert lead(done)[2].count(changed) == 1

    planned = follow(cbench, done, "--workers", 1)
    assert lead(planned)[0].startswith("Serve 35 requests/s within the SLO on 4 replicas")
    assert shlex.join(lead(planned)[2]) == shlex.join(shlex.split(planned.json("plan")["best"]["command"]))
    again = shlex.split(re.search(r"Simulate the fleet again:\n(.*)", planned.out)[1])
    assert lead(cbench.into_folder(*again[1:]))[0].startswith("SLO met: ")
    assert json.loads((planned.folder / "fleet/run.json").read_text())["config"]["target_options"][-1] in again


def test_several_limits_that_fail_are_named_with_the_furthest_first(cbench):
    done = cbench.simulate(**EVEN, requests=30, slo={"p90_tpot": "8ms", "p50_ttft": "2ms"})
    assert re.match(r"SLO missed: TTFT p50 .* \(limit 2 ms\) and TPOT p90 10 ms \(limit 8 ms\)", lead(done)[0])


def test_limits_that_no_load_meets_get_limits_that_this_run_does(cbench):
    cbench.advises = True
    done = cbench.simulate(**EVEN, requests=30, slo={"ttft": "1ms", "p90_tpot": "1s"})
    assert "No load meets these limits" in lead(done)[1] and "p90_tpot:1000ms" in lead(done)[2][-1]
    assert lead(follow(cbench, done))[0].startswith("SLO met")


def test_a_server_that_does_what_was_predicted_passes_whatever_the_band(cbench):
    predicted = cbench.simulate(terms={"source": {"error_band": BAND | {"ttft": [0.3, 0.9]}}}, **EVEN, requests=30)
    done = cbench.into_folder("run", "--simulate", cbench.profile(), "--verify", predicted.folder)
    assert "within its error band" in lead(done)[0]


def test_one_replica_is_checked_at_its_share_of_a_trace_s_peak(cbench):
    """The trace has 5 requests/s, but 28 from 100 s to 130 s. A replica serves 10."""
    times = [n / 5 for n in range(500)] + [100 + n / 28 for n in range(840)] + [130 + n / 5 for n in range(2000)]
    gpu = cbench.profile(step_ms=100, source={"error_band": BAND})
    space = ("--gpu", gpu, "--max-seqs", 1, "--router", "round-robin", "--workers", 1)
    planned = cbench.run(*space, command="plan", **cbench.trace(*((t, 4, 1) for t in times)), slo={"p90_ttft": "1s"})
    assert planned.json("plan")["best"]["replicas"] == 3 and "the trace, with its peaks" in lead(planned)[0]

    done = cbench.into_folder("run", "--simulate", gpu, "--max-seqs", 1, "--verify", planned.folder / "one-replica")
    assert done.summary["client"]["achieved_rate_per_s"] == pytest.approx(28 / 3, rel=0.02)
    assert "within its error band" in lead(done)[0] and lead(done)[2][-1] == str(planned.folder / "fleet")


def test_a_miss_that_was_predicted_says_so(cbench):
    predicted = cbench.simulate(terms={"source": {"error_band": BAND}}, **EVEN, requests=30, slo={"ttft": "5ms"})
    done = cbench.into_folder("run", "--simulate", cbench.profile(), "--verify", predicted.folder)
    assert lead(done)[0].startswith("SLO missed, as predicted: ") and tone(done) == "plain"


def test_a_folder_of_repeats_is_reported_and_exported(cbench):
    folder = cbench.simulate("--repeats", 2).folder
    assert cbench("report", folder).out.count("Report: ") == 2
    cbench("export", folder, "--format", "markdown")
    assert len(list(folder.glob("repeat-*/summary.md"))) == 2


def test_a_growing_queue_is_told_also_where_there_is_no_slo(cbench):
    done = cbench.simulate("--max-seqs", 1, **EVEN | {"arrival": {"process": "constant", "rate": 25}}, requests=200)
    assert f"\n! {done.warnings['queue_growing']}" in done.out
