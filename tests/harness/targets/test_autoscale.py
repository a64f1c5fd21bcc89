"""A scaled fleet is checked against a pencil: each replica here serves one request at a time, ten a second."""

import numpy as np
import pytest

import cbench as api
from cbench.engine.core.config import Autoscale
from cbench.engine.sim.fleet.autoscaler import HorizontalAutoscaler
from cbench.harness.targets import thinning

TEN_A_SECOND = {"step_ms": 100}
LOAD = {"requests": None, "prompt_tokens": 4, "output_tokens": 1, "slo": {"ttft": "1s"}}
STEP = {"rates": {"0s": 5, "62s": 15, "200s": 5, "400s": "end"}, "cv": 0.01}


def step_run(cbench, *flags):
    return cbench.simulate(
        "--max-seqs", 1, "--router", "least-loaded", *flags, terms=TEN_A_SECOND, arrival=STEP, **LOAD
    )


def lives(done):
    return done.json("run")["fleet"]["lives"]


def test_a_step_gives_the_backlog_the_recovery_and_the_gpu_hours_of_a_pencil(cbench):
    done = step_run(cbench, "--autoscale", "min=1,max=2,target=4,startup=30s,down_delay=120s")
    # The look at 75 s sees the backlog, so the second replica serves from 105 s. By then 43 s have added 5 a second.
    assert [(life["asked_s"], life["ready_s"]) for life in lives(done)] == [(0, 0), (75, 105)]
    requests, summary = done.requests, done.summary
    waits = requests["first_token_s"] - requests["scheduled_s"]
    assert waits.max() == pytest.approx(43 * 5 / 10, abs=0.3)
    # Two replicas then gain 5 a second on the 215, and the SLO holds again once each has under 10 left.
    assert requests["scheduled_s"][waits > 1].max() == pytest.approx(105 + (215 - 19) / 5, abs=1)
    assert summary["causes"][0]["cause"] == "replicas_starting" and summary["causes"][0]["share"] > 0.95
    # The last look that wants two is at 135 s, and counts for 120 s.
    assert done.summary["fleet"]["gpu_hours"] * 3600 == pytest.approx(400 + (135 + 120 - 75), abs=0.3)
    assert done.summary["fleet"]["peak_replicas"] == 2 and "GPU-hours" in done.out
    cbench("report", done.folder)
    assert done.json("summary") == summary


@pytest.mark.parametrize("startup_s", [30, 0])
def test_a_timetable_that_starts_in_time_has_no_misses(cbench, startup_s):
    done = step_run(cbench, "--timetable", f"0s=1,{62 - startup_s}s=2,3m20s=1,startup={startup_s}s")
    assert done.summary["slo"]["attainment"] == 1
    assert done.summary["fleet"]["gpu_hours"] * 3600 == pytest.approx(400 + 138 + startup_s, abs=0.3)


def test_a_timetable_keeps_the_times_of_the_curve_in_a_window(cbench):
    arrival = {"rates": {"0s": 5, "1h": 15, "2h": 5}, "start": "58m", "end": "62m", "cv": 0.01}
    flags = ("--max-seqs", 1, "--timetable", "0s=3,10m=1,59m=2,2h=8,startup=1m")
    done = cbench.simulate(*flags, terms=TEN_A_SECOND, arrival=arrival, **LOAD)
    assert [(life["asked_s"], life["ready_s"]) for life in lives(done)] == [(0, 0), (60, 120)]
    assert done.summary["slo"]["attainment"] == 1 and "1 to 2 replicas" in " ".join(done.out.split())


def test_a_sweep_picks_the_cheapest_autoscaler_that_meets_the_slo(cbench):
    flags = ("--simulate", cbench.profile(**TEN_A_SECOND), "--max-seqs", 1, "--autoscale", "max=3,target=4,startup=30s")
    done = cbench.run(*flags, "--vary", "autoscale.min=1,2,3", command="sweep", arrival=STEP, **LOAD)
    found = done.json("sweep")
    assert [point["met"] for point in found["points"]] == [False, True, True]
    assert found["best"]["gpu_hours"] * 3600 == pytest.approx(800, abs=1) and "GPU-hours" in done.out
    scalers = [f"min={count},max=3,target=4" for count in (2, 3)]
    swept = api.sweep(LOAD | {"arrival": STEP}, simulate=flags[1], max_seqs=1, autoscale=scalers, workers=1)
    assert swept.best["settings"] == {"autoscale": scalers[0]}


def test_overload_at_the_maximum_is_not_blamed_on_the_start(cbench):
    arrival = {"rates": {"0s": 40, "300s": "end"}}
    scale = ("--autoscale", "max=2,target=2,startup=5s", "--max-seqs", 1)
    causes = cbench.simulate(*scale, terms=TEN_A_SECOND, arrival=arrival, **LOAD).summary["causes"]
    assert [cause["cause"] for cause in causes[:2]] == ["slot", "replicas_starting"]


@pytest.mark.parametrize(
    ("unfinished", "serving", "starting", "wanted"),
    [
        (110, 10, 0, 10),  # within the tolerance
        (111, 10, 0, 12),
        (900, 2, 0, 6),  # four more at most
        (900, 10, 0, 20),  # or twice as many
        (9000, 40, 0, 50),
        (60, 2, 4, 6),  # those that are starting will do
        (40, 2, 4, 6),  # and a rise never removes them
        (0, 4, 2, 2),
        (0, 4, 0, 1),
    ],
)
def test_the_autoscaler_follows_kubernetes(unfinished, serving, starting, wanted):
    autoscaler = HorizontalAutoscaler(Autoscale(max=50, target=10), serving + starting, 0)
    assert autoscaler.wanted(300, unfinished, serving, starting) == wanted


def test_it_scales_down_to_the_highest_recommendation_of_the_delay():
    autoscaler, replicas, sizes = HorizontalAutoscaler(Autoscale(max=50, target=10, down_delay=45), 8, 0), 8, []
    for period, unfinished in enumerate([10, 50, 10, 10, 10], 1):
        sizes.append(replicas := autoscaler.wanted(15 * period, unfinished, replicas, 0))
    assert sizes == [8, 8, 5, 5, 1]


LAYOUTS = [
    (),
    ("--dp", 2),
    ("--prefill-replicas", 1, "--prefill-autoscale", "max=3,target=0.5,startup=2s,period=1s,down_delay=1s"),
    ("--speculate", 2, "--accepted-length", 2, "--kv-tokens", 600, "--offload-tokens", 5000),
]


@pytest.mark.parametrize("seed", range(16))
def test_no_request_is_lost_as_replicas_come_and_go(cbench, seed):
    random = np.random.default_rng(seed)
    rates = {f"{4 * step}s": float(random.choice([0, 1, 4, 12])) + (step == 0) for step in range(10)}
    router = ["round-robin", "least-loaded", "prefix", "session"][seed // 4]
    scale = f"max=6,target={random.integers(1, 5)},startup={random.integers(0, 4)}s,period=1s,down_delay=2s"
    keys = {"prompt_tokens": 40, "output_tokens": {"dist": "uniform", "min": 1, "max": 60}, "prefix": 64}
    keys |= {"turns": {"count": 3, "think": "1s"}, "cancel": {"share": 0.1, "after": "200ms"}, "seed": seed}
    flags = ("--autoscale", scale, "--router", router, "--max-seqs", 4, *LAYOUTS[seed % 4])
    done = cbench.simulate(*flags, arrival={"rates": rates}, requests=None, **keys)
    counts, requests = done.summary["requests"], done.requests
    assert counts["ok"] + counts["cancelled"] == counts["scheduled"]
    sessions = requests.groupby("session").agg(turns=("turn", "size"), ended_s=("ended_s", "max"))
    assert 3 * len(sessions) == done.json("run")["planned_requests"]
    assert ((sessions["turns"] == 3) | (sessions["ended_s"] + 1 >= 40)).all()  # no turn is sent after the curve's end
    assert (requests["output_tokens"] == requests["asked_output_tokens"])[requests["outcome"] == "ok"].all()
    own = [life for life in lives(done) if not life["is_prefill"]]
    assert any(life["gone_s"] for life in own)
    for request in requests[requests["outcome"] == "ok"].query("output_tokens > 1").itertuples():
        assert any(
            life["number"] == request.replica
            and life["ready_s"] <= request.first_token_s
            and request.sent_s <= (life["removed_s"] or np.inf)
            and request.last_token_s <= (life["gone_s"] or np.inf) + 1e-6
            for life in own
        )


@pytest.mark.parametrize("router", ["prefix", "session", "round-robin"])
def test_a_new_replica_has_an_empty_cache(cbench, router):
    keys = {"arrival": {"rate": 20}, "requests": 800, "prefix": 320, "prompt_tokens": 8, "output_tokens": 200}
    done = cbench.simulate("--timetable", "0s=2,10s=1,20s=2,startup=1s", "--router", router, **keys)
    second = done.requests.query("replica == 1 and sent_s > 10")
    assert second["sent_s"].min() >= 21 and second["cached_tokens"].tolist()[0] == 0
    assert second["cached_tokens"].median() == 320


def test_advice_for_a_slow_autoscaler_meets_the_slo(cbench):
    cbench.advises = True
    [advice] = step_run(cbench, "--autoscale", "max=4,target=4,startup=1m").summary["advice"]
    assert advice["options"] == ["--autoscale", "min=2,max=4,target=4,startup=1m"]
    assert step_run(cbench, *advice["options"]).summary["slo"]["met"]


def test_an_hour_that_misses_is_named(cbench):
    arrival = {"rates": {"0s": 1, "70m": 30, "4220s": 1, "3h": "end"}}
    done = cbench.simulate("--max-seqs", 1, terms=TEN_A_SECOND, arrival=arrival, **LOAD)
    assert [hour["met"] for hour in done.summary["hours"]] == [True, False, True]
    assert done.summary["slo"]["met"] and "missed in 1 of its 3 hours" in done.out
    assert "The first of them begins 1h into the run" in done.out


def test_a_long_run_keeps_its_latencies_and_nearly_its_causes(cbench, monkeypatch):
    keys = {"arrival": {"rate": 30}, "requests": 3000, "prompt_tokens": 200, "output_tokens": 40, "prefix": 64}
    keys |= {"slo": {"ttft": "60ms", "tpot": "17ms", "max_itl": "1s"}}
    flags, terms = ("--replicas", 2, "--max-seqs", 12), {"tokens_ms": [[1, 0], [1000, 90]]}
    whole = cbench.simulate(*flags, terms=terms, **keys)
    for name, value in {"MAX_EVENTS": 1e4, "KEPT_EVENTS": 2e4, "MAX_STEPS": 1e3, "KEPT_STEPS": 2000}.items():
        monkeypatch.setattr(thinning, f"_{name}", value)
    thin = cbench.simulate(*flags, terms=terms, **keys)
    assert "thinned" in thin.warnings.keys() - whole.warnings.keys() and len(thin.steps) < len(whole.steps) / 4
    a, b = whole.summary, thin.summary
    assert a["slo"] == b["slo"] and all(a["latency_ms"][n] == b["latency_ms"][n] for n in ("ttft", "tpot", "max_itl"))
    assert b["latency_ms"]["itl"]["mean"] == pytest.approx(a["latency_ms"]["itl"]["mean"], rel=0.02)
    for name in ("steps", "slot_utilization", "prefix_hit_rate"):
        assert b["engine"][name] == pytest.approx(a["engine"][name], rel=0.03)
    shares = {cause["cause"]: cause["share"] for cause in b["causes"]}
    assert all(shares[cause["cause"]] == pytest.approx(cause["share"], abs=0.1) for cause in a["causes"][:2])
    cbench("report", thin.folder)
    assert thin.json("summary") == b


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--autoscale", "16"), "write it like min=1"),
        (("--autoscale", "min=1,max=4"), "needs max and target"),
        (("--autoscale", "min=5,max=4,target=2"), "min (5) is above max (4)"),
        (("--autoscale", "min=0,max=4,target=2"), "--autoscale: min"),
        (("--autoscale", "max=4,target=2,startup=3"), "has no unit"),
        (("--autoscale", "max=4,taget=2"), "target"),
        (("--timetable", "1h=2"), "like 0s=2"),
        (("--timetable", "0s=2,1h=0"), "not a number of replicas"),
        (("--timetable", "0s=2", "--autoscale", "max=4,target=2"), "keep one"),
        (("--prefill-timetable", "0s=2"), "needs --prefill-replicas"),
    ],
)
def test_bad_settings_name_the_cause(cbench, flags, message):
    assert message in " ".join(cbench.run("--simulate", cbench.profile(), *flags, code=2).err.split())


def test_other_commands(cbench):
    scale, keys = ("--autoscale", "max=2,target=4"), {"arrival": {"rate": 5}, "slo": {"ttft": "1s"}}
    assert "add --simulate" in cbench.run(*scale, code=2).err
    assert "--replicas" in cbench.run("--simulate", cbench.profile(), *scale, command="capacity", code=2, **keys).err
    swept = cbench.run("--simulate", cbench.profile(), *scale, "--max-seqs", "1,2", command="sweep", **keys)
    assert len(swept.json("sweep")["points"]) == 2
