import json
import shlex
import signal
from pathlib import Path

import psutil
import pytest

import cbench as api
from tests.support.commands import CBENCH, TINY, are_gone, started, wait_until

LOAD = {"requests": 200, "arrival": {"rate": 10}, "output_tokens": 50, "slo": {"ttft": "200ms", "tpot": "30ms"}}
COSTS = {"sequence_ms": 0.5}


def sweep(cbench, *flags, code=0, **keys):
    done = cbench.simulate(
        "--workers", 1, "--capacity-time", "0s", *flags, command="sweep", terms=COSTS, code=code, **LOAD | keys
    )
    return done, done.json("sweep")


def test_the_best_point_meets_the_slo_with_the_highest_goodput(cbench):
    done, found = sweep(cbench, "--max-seqs", "2,32", "--batching", "static,continuous", "--workers", 2)
    assert len(found["points"]) == 4 and found["best"]["settings"] == {"batching": "continuous", "max_seqs": 32}
    schedules = {
        tuple(done.__class__(0, "", "", done.folder / p["folder"]).requests["scheduled_s"]) for p in found["points"]
    }
    assert len(schedules) == 1 and "--batching continuous --max-seqs 32" in done.out


def test_without_capacities_equal_goodput_is_settled_by_the_margin(cbench):
    _, found = sweep(cbench, "--token-budget", "32,512", prompt_tokens=64, arrival={"rate": 2})
    assert found["best"]["settings"] == {"token_budget": 512} and [p["tie"] for p in found["points"]] == [True, False]


@pytest.mark.parametrize("by", ["goodput", "capacity"])
def test_points_that_serve_all_the_load_are_told_apart_by_capacity(cbench, by, monkeypatch):
    """A request takes one step of 10 ms, which holds 1, 2 or, under a budget of 32 tokens, again 2 of them."""
    monkeypatch.setattr("cbench.harness.search.paired_runs._MAX_REQUESTS", 500)
    keys = {"arrival": {"process": "constant", "rate": 10}, "output_tokens": 1}
    flags = ("--max-seqs", "1,2,8", "--token-budget", 32, "--by", by, "--workers", 1)
    done = cbench.simulate(*flags, command="sweep", **LOAD | keys)
    found = done.json("sweep")
    assert [point["capacity"]["rate_per_s"] for point in found["points"]] == pytest.approx([100, 200, 200], rel=0.04)
    assert found["best"]["settings"]["max_seqs"] > 1 and sum(point["tie"] for point in found["points"]) == 1
    assert "highest simulated capacity" in done.out and "within noise" in found["reason"]


def test_any_workload_key_can_be_swept_from_python(cbench):
    vary = {"arrival.cv": [1, 3]}
    result = api.sweep(cbench.workload(**LOAD), simulate=cbench.profile(), vary=vary, output_len=[2, 3], workers=1)
    assert result.points["settings.arrival.cv"].tolist() == [1, 3, 1, 3]
    runs = [api.load(result.folder / folder) for folder in result.points["folder"]]
    assert [run.requests["output_tokens"].max() for run in runs] == [2, 2, 3, 3]
    assert runs[1].summary["contract"]["burstiness"] > 2 * runs[0].summary["contract"]["burstiness"]


def test_a_point_that_starves_a_request_is_not_the_best(cbench):
    _, found = sweep(cbench, "--max-seqs", "8,32", "--starved-after", "100ms", slo={"ttft": "1m"})
    assert (
        found["points"][0]["starved"]
        and not found["points"][0]["tie"]
        and found["best"]["settings"] == {"max_seqs": 32}
    )


def test_every_class_must_meet_its_slo(cbench):
    classes = [{"name": "bulk", "slo": {"e2e": "1h"}, "priority": 1}, {"name": "rare", "arrival": {"rate": 0.5}}]
    _, found = sweep(cbench, "--max-seqs", 4, "--policy", "fcfs,priority", "--starved-after", "1h", classes=classes)
    assert found["points"][0]["attainment"] > 0.9 and found["best"]["settings"] == {"policy": "priority"}


def test_when_no_point_meets_the_slo_there_is_no_best(cbench):
    done, found = sweep(cbench, "--rate", "5,10", "--check", slo={"tpot": "1ms"}, code=3)
    assert (
        found["best"] is None
        and [p["settings"]["rate"] for p in found["points"]] == [5, 10]
        and "No point meets" in done.out
    )


def test_without_an_slo_points_are_ranked_by_throughput(cbench):
    done, found = sweep(cbench, "--max-seqs", "1,8", slo=None)
    assert found["best"]["settings"] == {"max_seqs": 8} and "the highest throughput" in done.out


def test_a_bare_token_budget_sweeps_a_ladder_near_saturation(cbench):
    done = cbench.into_folder("sweep", "--token-budget", "--simulate", "l4", "--requests", 60, "--capacity-time", "0s")
    points = done.json("sweep")["points"]
    assert [point["settings"]["token_budget"] for point in points] == [
        32,
        128,
        512,
        2048,
    ] and any("90% of saturation" in note for note in done.json("sweep")["notes"])
    assert len({(done.folder / point["folder"] / "workload.yaml").read_text() for point in points}) == 1


def test_a_failed_point_does_not_end_the_sweep(cbench):
    _, found = sweep(cbench, "--kv-tokens", "16,4096")
    assert [p["status"] for p in found["points"]] == ["failed", "complete"] and "KV cache" in found["points"][0][
        "error"
    ]


def test_a_bad_point_is_refused_before_any_runs(cbench):
    assert "did you mean static" in cbench.run("--batching", "continuous,statik", command="sweep", code=2).err


def test_an_interrupted_sweep_resumes_without_repeating_what_it_has(cbench, mock):
    server = mock()
    words = [
        "sweep",
        "--workload",
        cbench.workload(requests=20),
        "--url",
        server.url,
        "--rate",
        "100,10",
        "--repeats",
        2,
        "--out",
        "s",
    ]
    with started(*CBENCH, *words) as process:
        wait_until(lambda: len(server.load) > 22)
        process.send_signal(signal.SIGINT)
        assert "--resume" in process.communicate()[1] and process.returncode == 130
    server.sent.clear()
    assert "another workload" in cbench(*words, "--seed", 5, "--resume", code=2).err
    assert "3 runs, in about" in cbench(*words, "--resume").err and len(server.load) == 60
    assert [len(point["runs"]) for point in json.loads((cbench.home / "s" / "sweep.json").read_text())["points"]] == [
        2,
        2,
    ]
    assert (cbench.home / "s" / "2-rate=10" / "repeat-1.partial-1" / "requests.parquet").exists()


@pytest.mark.parametrize("changed", ["the cost profile", "the trace", "the model"])
def test_a_sweep_does_not_resume_on_other_inputs(cbench, changed):
    profile, trace = cbench.profile(), cbench.trace((0, 4, 2), (1, 4, 2))
    words = ["sweep", "--workload", cbench.workload(**trace), "--simulate", profile, "--max-seqs", "1,2", "--out", "s"]
    cbench(*words, "--workers", 1)
    if changed == "the cost profile":
        profile.write_text('{"step_ms": 11}')
    elif changed == "the trace":
        Path(trace["trace"]["path"]).write_text("timestamp_s,input_length,output_length\n0,4,2\n2,4,2")
    else:
        words += ["--model", "qwen3-0.6b"]
    assert f": {changed} changed" in cbench(*words, "--resume", code=2).err


def test_a_running_sweep_is_not_resumed_and_a_killed_one_reports_its_finished_points(cbench, mock):
    words = ["sweep", "--workload", cbench.workload(), "--url", mock().url, "--rate", "100,0.01", "--out", "s"]
    with started(*CBENCH, *words) as process:
        wait_until((cbench.home / "s" / "2-rate=0.01" / "journal.bin").exists)
        assert "still running" in cbench(*words, "--resume", code=2).err
        assert "the URL changed" in cbench(*words[:4], mock().url, *words[5:], "--resume", code=2).err
        process.kill()
    cbench("report", "s")
    assert api.load("s").points["status"].tolist() == ["complete", "pending"]


def workers_of(process):
    """Imports may start short-lived children of their own."""
    children = {child.pid for child in psutil.Process(process.pid).children()}
    return [
        child
        for child in psutil.process_iter(["cmdline"])
        if child.pid in children and "loky.backend.popen_loky_posix" in (child.info["cmdline"] or ())
    ]


def test_a_killed_worker_fails_only_its_own_point(cbench):
    words = ["--workload", cbench.workload(), "--simulate", cbench.profile(), "--max-seqs", "1,2,3", "--workers", 2]
    with started(*CBENCH, "sweep", *words, "--out", "s") as process:
        wait_until(lambda: workers_of(process))[0].kill()
        assert process.wait(120) == 0
    points = api.load("s").points
    assert sorted(points["status"]) == ["complete", "complete", "failed"]
    assert "SIGKILL" in points["error"].dropna().iloc[0]


@pytest.mark.slow
def test_workers_end_when_their_parent_is_killed(cbench):
    workload = cbench.workload(requests=20_000, output_tokens=200)
    words = ["--workload", workload, "--simulate", cbench.profile(), "--max-seqs", "1,2", "--workers", 2]
    with started(*CBENCH, "sweep", *words, "--out", "s") as process:
        wait_until(lambda: len(list((cbench.home / "s").glob("*/journal.bin"))) == 2)
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    assert len(children) >= 2 and are_gone(children)


@pytest.mark.slow
def test_a_shortlist_is_simulated_first_and_then_measured(cbench):
    done, found = sweep(cbench, *TINY, "--max-seqs", "1,2,32", "--shortlist", 1, requests=20)
    [point] = found["points"]
    assert (point["settings"], len(found["simulated_points"]), found["contract"]["simulated"]) == (
        {"max_seqs": 32},
        3,
        False,
    )
    assert point["predicted"]["latency_ms"]["tpot"]["p50"] > 10 and "simulated" in done.out


def test_an_external_servers_own_flags_are_swept_without_a_shell(cbench):
    command = shlex.join([*CBENCH, "serve", *TINY]) + " --port {port} --max-seqs {slots}"
    done = cbench.run("--serve-cmd", command, "--vary", "slots=2,3; touch oops", command="sweep")
    first, second = done.json("sweep")["points"]
    assert done.json("sweep")["contract"]["engine_options"]["max_seqs"] == 2 and first["status"] == "complete"
    assert "--max-seqs" in second["error"] and not (cbench.home / "oops").exists()


@pytest.mark.parametrize(
    ("command", "message"), [("sleep {port} {n}", "--vary n="), ("sleep {k}", "{port}"), ("no-such {port} {k}", "PATH")]
)
def test_a_bad_server_command_is_refused(cbench, command, message):
    assert message in cbench.run("--serve-cmd", command, "--vary", "k=1,2", command="sweep", code=2).err


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "simulated"), [((), True), (("--capacity-time", "4s"), False)])
def test_a_tie_on_the_real_engine_is_settled_by_capacity_and_says_how(cbench, flags, simulated):
    keys = {"requests": 40, "arrival": {"rate": 30}, "output_tokens": 16, "slo": {"ttft": "5s"}}
    found = cbench.run(*TINY, "--max-seqs", "1,16", *flags, command="sweep", **keys).json("sweep")
    assert [point["capacity"]["simulated"] for point in found["points"]] == [simulated] * 2
    assert f"{'simulated' if simulated else 'measured'} capacity" in found["reason"]
    assert any("--capacity-time" in note for note in found["notes"])


@pytest.mark.parametrize("slo", [{"ttft": "5s", "tpot": "100ms"}, None])
@pytest.mark.parametrize(("flags", "ties"), [(("--tp", "2,4"), 0), (("--token-budget", "4096,8192"), 1)])
def test_a_closed_loop_ties_only_where_its_rates_are_alike(cbench, slo, flags, ties):
    lengths = {"dist": "lognormal", "median": 60, "sigma": 0.5}
    load = {"requests": 300, "arrival": {"concurrency": 64}, "prompt_tokens": 200, "output_tokens": lengths}
    target = ("--simulate", "h100", "--model", "llama-3.1-8b", "--workers", 1)
    found = cbench.run(*target, *flags, command="sweep", slo=slo, **load).json("sweep")
    assert sum(point["tie"] for point in found["points"]) == ties


def test_a_higher_rate_that_passes_is_no_tie_and_one_whose_queue_grows_is_not_the_best(cbench):
    """The server takes 100 a second."""
    keys = {"requests": 600, "arrival": {"process": "constant", "rate": 1}, "output_tokens": 1, "slo": {"ttft": "5s"}}
    done, found = sweep(cbench, "--max-seqs", 1, "--rate", "60,80,120", **keys)
    assert [point["met"] for point in found["points"]] == [True] * 3 and "PASS, not for long" in done.out
    assert found["best"]["settings"] == {"rate": 80} and not any(point["tie"] for point in found["points"])
