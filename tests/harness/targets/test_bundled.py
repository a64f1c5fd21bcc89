"""The main job, on the bundled engine."""

import os

import psutil
import pytest

from tests.support.commands import CBENCH, TINY, started


def test_a_relative_workload_is_probed_run_and_repeatable(cbench):
    before = psutil.Process().children()
    done = cbench.into_folder("run", "--workload", "chat.yaml", *TINY, "--requests", 40)
    summary = done.summary
    assert {path.name for path in done.folder.iterdir()} >= {
        "report.html",
        "workload.yaml",
        "latency.hlog",
        "steps.parquet",
    }
    assert (summary["status"], summary["requests"]["ok"], summary["contract"]["target"]) == ("complete", 40, "bundled")
    assert summary["latency_ms"]["queue"]["count"] == 40 and "60% of saturation" in done.warnings["relative"]
    assert done.steps["prefill_tokens"].sum() == done.requests["prompt_tokens"].sum()
    assert psutil.Process().children() == before
    again = cbench.into_folder("run", "--like", done.folder, "--simulate", "h100")
    columns = ["scheduled_s", "prompt_tokens", "output_tokens"]
    assert again.requests[columns].equals(done.requests[columns])
    assert again.summary["contract"]["slo"] == summary["contract"]["slo"]


def test_kv_pressure_shows_preemption(cbench):
    done = cbench.into_folder("run", "--workload", "kv-pressure", *TINY)
    assert done.summary["engine"]["preemptions"] == done.requests["preemptions"].sum() > 0
    assert done.summary["requests"]["ok"] == 32 and done.summary["latency_ms"]["preempted"]["p50"] > 0


@pytest.mark.slow
def test_tenant_priority_and_deadline_travel_with_the_request(cbench):
    def finishing_order(policy, first, second):
        classes = [{"name": "a", "requests": 6, **first}, {"name": "b", "requests": 6, **second}]
        done = cbench.run(*TINY, "--max-seqs", 1, "--policy", *policy, requests=12, output_tokens=60, classes=classes)
        return "".join(done.requests.sort_values("last_token_s")["class"])

    assert finishing_order(["priority"], {"priority": 1}, {}).endswith("aaaaa")
    assert finishing_order(["deadline"], {"deadline": "9m"}, {"deadline": "1m"}).endswith("aaaaa")
    assert finishing_order(["fair", "--tenant-weight", "t=100"], {}, {"tenant": "t"}).endswith("aaaa")


def test_sessions_hit_the_cache_as_in_the_simulator(cbench, tiny_server):
    keys = {"requests": 3, "prompt_tokens": 32, "output_tokens": 17, "turns": 3, "prefix": 16}
    real, simulated = cbench.run("--url", tiny_server.url, **keys), cbench.simulate(**keys)
    assert real.requests["cached_tokens"].tolist() == simulated.requests["cached_tokens"].tolist() == [0, 64, 112]


def test_a_cancel_is_followed_to_its_release(cbench, tiny_server):
    done = cbench.run("--url", tiny_server.url, output_tokens=1500, cancel={"after_tokens": 5})
    assert done.summary["requests"]["cancelled"] == done.summary["latency_ms"]["cancel_to_release"]["count"] == 4


def test_too_long_a_request_is_refused_while_the_others_go_on(cbench, tiny_server):
    done = cbench.run("--url", tiny_server.url, **cbench.trace((0, 10, 5), (0, 9000, 5), (0, 20_000, 5)))
    assert (
        done.requests["outcome"].tolist() == ["ok", "rejected", "error"]
        and done.summary["engine"]["out_of_memory"] == 1
    )


def test_steps_and_requests_share_a_clock(cbench, tiny_server):
    done = cbench.run("--url", tiny_server.url, requests=5, arrival={"process": "constant", "rate": 5}, warmup="300ms")
    starts = done.steps.query("prefill_tokens > 0")["start_s"]
    assert starts.tolist() == pytest.approx((done.requests["sent_s"] + done.requests["queue_s"]).tolist(), abs=0.09)


def test_a_failed_download_suggests_random_weights(cbench, mock):
    hub = {"HF_ENDPOINT": mock().url, "HF_HOME": str(cbench.home / "hub")}
    with started(*CBENCH, "run", env=os.environ | hub) as process:
        error = process.communicate()[1]
    assert process.returncode in (1, 2) and "--random-weights" in error and "Traceback" not in error
