"""A plan for a curve is checked by running the whole curve. Each replica here serves ten requests a second."""

import numpy as np
import pytest
import yaml

from cbench.harness.studies.plan.day.load import day_of
from cbench.harness.workload.spec.files import workload_from
from tests.harness.studies.test_plan import plan, profile, short_runs  # noqa: F401 (a fixture)

STAIRS = {"0s": 4, "10m": 15, "20m": 35, "25m": 0, "30m": 4, "40m": "end"}
RISE = {f"{minute}m": 4 * 1.15 ** min(minute // 2, 30 - minute // 2) for minute in range(0, 60, 2)}


def day_plan(cbench, rates, *flags, cv=0.01, code=0, **keys):
    keys = {"arrival": {"rates": rates, "cv": cv}, "requests": None} | keys
    return *plan(cbench, "--gpu", profile(cbench, "ten", 100), "--max-seqs", 1, *flags, code=code, **keys), keys


def whole_day(cbench, best, way, keys):
    flags = ("--simulate", best["gpu"], "--tp", best["tp"], *best["options"], *best["day"][way]["options"])
    keys = {"prompt_tokens": 4, "output_tokens": 1, "slo": {"p99_ttft": "500ms"}} | keys
    return cbench.run(*flags, "--seed", 9, **keys).summary


def test_the_timetable_is_that_of_a_pencil_and_holds(cbench):
    done, found, keys = day_plan(cbench, STAIRS, "--autoscale", "startup=1m", "--price", "ten=2")
    best = found["best"]
    assert (found["load"], best["replicas"]) == (35, 4)
    starts_s, counts = [0, 540, 1140, 1500], [1, 2, 4, 1]
    assert best["schedule"] == [{"start_s": s, "replicas": n} for s, n in zip(starts_s, counts, strict=True)]
    assert best["gpu_hours"] * 3600 == pytest.approx(540 + 2 * 600 + 4 * 360 + 900)
    assert best["day"]["fixed"]["cost"] == pytest.approx(4 * 2 * 40 / 60)
    assert best["day"]["timetable"]["cost"] == pytest.approx(2 * best["gpu_hours"])
    summary = whole_day(cbench, best, "timetable", keys)
    assert summary["slo"]["met"] and summary["fleet"]["gpu_hours"] == pytest.approx(best["gpu_hours"], rel=0.001)
    assert "On a timetable" in done.out
    cbench("report", done.folder)
    assert done.json("plan") == found


def test_the_plan_for_a_window_prints_a_timetable_that_holds_in_it(cbench):
    arrival = {"rates": STAIRS, "start": "5m", "end": "15m", "cv": 0.01}
    done, found, keys = day_plan(cbench, STAIRS, "--autoscale", "startup=1m", arrival=arrival)
    assert found["best"]["day"]["timetable"]["options"] == ["--timetable", "0s=1,9m=2,startup=1m"]
    assert "10m into the curve" in done.out and whole_day(cbench, found["best"], "timetable", keys)["slo"]["met"]


def test_no_autoscaler_keeps_up_with_a_tenfold_step(cbench):
    done, found, _ = day_plan(cbench, {"0s": 3.5, "20m": 35, "40m": "end"})
    assert found["best"]["day"]["autoscaler"] is None and not (done.folder / "autoscaler.yaml").exists()
    said = "No autoscaler can keep up with the rise from 3.5 to 35 requests/s at 20m into the curve, when a replica"
    assert said in " ".join(done.out.split())


def test_the_autoscaler_keeps_up_with_a_slow_rise_at_the_planned_cost(cbench):
    keys = {"output_tokens": 40, "slo": {"p99_ttft": "2s"}}
    flags = ("--gpu", profile(cbench, "batch", 100), "--max-seqs", 32, "--autoscale", "startup=1m")
    keys |= {"arrival": {"rates": RISE}, "requests": None}
    done, found = plan(cbench, *flags, **keys)
    best, scaler = found["best"], found["best"]["day"]["autoscaler"]
    assert best["gpu_hours"] < scaler["gpu_hours"] < 0.9 * best["day"]["fixed"]["gpu_hours"]
    summary = whole_day(cbench, best, "autoscaler", keys)
    assert summary["slo"]["met"] and summary["fleet"]["gpu_hours"] == pytest.approx(scaler["gpu_hours"], rel=0.05)
    spec = yaml.safe_load((done.folder / "autoscaler.yaml").read_text())["spec"]
    assert (spec["minReplicas"], spec["maxReplicas"]) == (scaler["min"], best["replicas"])
    value = spec["metrics"][0]["pods"]["target"]["averageValue"]
    assert (int(value[:-1]) / 1000 if value.endswith("m") else int(value)) == scaler["target"]
    assert "vllm:num_requests_waiting" in done.out


def test_the_plan_for_a_fitted_log_holds_at_the_peak(cbench):
    random, rates = np.random.default_rng(0), [3, 10, 24, 6]
    times = [hour * 3600 + random.uniform(0, 3600, random.poisson(3600 * rate)) for hour, rate in enumerate(rates)]
    log = cbench.trace(*((f"{time:.4f}", 4, 1) for time in np.sort(np.concatenate(times))))["trace"]["path"]
    cbench("workload", "fit", log, "--out", fitted := cbench.home / "fitted.yaml")
    flags = ("--gpu", profile(cbench, "ten", 100), "--max-seqs", 1, "--slo", "p99_ttft:1s", "--workers", 1)
    best = cbench.into_folder("plan", "--workload", fitted, *flags).json("plan")["best"]
    peak = ("--workload", log, "--set", "trace.start=115m", "--set", "trace.end=140m", "--slo", "p99_ttft:1s")
    for replicas, met in ((best["replicas"], True), (best["replicas"] - 1, False)):
        fleet = ("--simulate", best["gpu"], "--replicas", replicas, *best["options"], "--no-advice")
        assert cbench.into_folder("run", *peak, *fleet).summary["slo"]["met"] is met


def test_a_plan_says_what_it_assumed_of_a_gap(cbench):
    (file := cbench.home / "gap.csv").write_text("time_s,rate\n0,1\n60,2\n120,2\n180,3\n3000,1\n3060,1\n")
    assert "long gap" in day_plan(cbench, str(file))[0].out


def test_both_pools_follow_the_timetable(cbench):
    gpu = profile(cbench, "pools", 10, tokens_ms=[[1, 0], [100, 90]])
    keys = {"arrival": {"rates": {"0s": 4, "4m": 35, "6m": "end"}}, "requests": None, "prompt_tokens": 100}
    keys |= {"output_tokens": 10, "slo": {"p99_ttft": "2s"}}
    done, found = plan(cbench, "--gpu", gpu, "--prefill-replicas", "4,5", "--max-seqs", 4, **keys)
    best = found["best"]
    assert [entry["prefill_replicas"] for entry in best["schedule"]] == [1, best["prefill"]["replicas"]]
    summary = whole_day(cbench, best, "timetable", keys)
    assert summary["slo"]["met"] and summary["fleet"]["gpu_hours"] == pytest.approx(best["gpu_hours"], rel=0.01)
    assert "two pools" in done.out


def test_a_curve_may_have_more_requests_than_a_run(cbench):
    _, found, _ = day_plan(cbench, {"0s": 15, "6d": 25, "12d": "end"})
    assert [entry["replicas"] for entry in found["best"]["schedule"]] == [2, 3]


def test_a_flat_curve_has_nothing_to_scale(cbench):
    done, found, _ = day_plan(cbench, {"0s": 5, "1h": 6})
    assert found["best"]["schedule"] == [{"start_s": 0, "replicas": 1}] and found["best"]["gpu_hours"] == 2
    assert "nothing to scale" in " ".join(done.out.split())


def test_the_peak_is_where_the_work_is_and_not_the_requests():
    chat = {"name": "chat", "prompt_tokens": 100, "arrival": {"rates": {"0s": 10, "1h": 1}}}
    batch = {"name": "batch", "prompt_tokens": 20_000, "arrival": {"rates": {"0s": 0, "1h": 2}}}
    day = day_of(workload_from({"classes": [chat, batch], "output_tokens": 10}, "the test"))
    rates = {traffic.name: traffic.arrival.mean_rate for traffic in day.peak.all_classes()}
    assert rates == pytest.approx({"chat": 10, "batch": 2}, rel=0.03)


def test_the_load_of_sessions_follows_their_arrivals_with_a_delay():
    keys = {"arrival": {"rates": {"0s": 0.1, "1h": 1, "2h": 0.1}}, "turns": {"count": 11, "think": "3m"}}
    shares = day_of(workload_from(keys | {"prompt_tokens": 10, "output_tokens": 10}, "the test")).shares
    assert shares.window(3600, 3900).peak < 0.4 and shares.window(5500, 7200).trough == pytest.approx(1)
    assert shares.window(7200, 7800).trough > 0.7


@pytest.mark.parametrize(
    ("flags", "rates", "message"),
    [(("--timetable", "0s=1"), STAIRS, "leave out --timetable"), (("--autoscale", "startup=1"), STAIRS, "no unit")],
)
def test_bad_options(cbench, flags, rates, message):
    assert message in " ".join(day_plan(cbench, rates, *flags, code=2)[0].err.split())


def test_autoscale_needs_a_curve(cbench):
    done, _ = plan(cbench, "--gpu", cbench.profile(), "--autoscale", "startup=1m", code=2)
    assert "a load that changes" in done.err
