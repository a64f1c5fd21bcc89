"""vllm-router in front of two `cbench serve`. It forwards every route in turn, /metrics too."""

import json
import time
from collections import Counter
from urllib.request import Request, urlopen

import pytest

from cbench.engine.core.config import EngineOptions
from cbench.engine.sim.machine import find_machine
from cbench.harness.options.fleet_commands import fleet_commands
from tests.servers.install import ROUTER
from tests.servers.support import get, metric
from tests.support.commands import CBENCH, TINY
from tests.support.mock_server import DONE, HANG, Whole, steady, token

pytestmark = pytest.mark.servers
URL = "http://127.0.0.1:8200"
REPLICAS = ["http://127.0.0.1:8201", "http://127.0.0.1:8202"]
EACH_REPLICA = [word for replica in REPLICAS for word in ("--metrics-url", f"{replica}/metrics")]
KV_PRESSURE = {"requests": 16, "prompt_tokens": 100, "output_tokens": 600}


@pytest.fixture(scope="module", autouse=True)
def router(start):
    for replica in REPLICAS:
        port = replica.rpartition(":")[2]
        serve = (*CBENCH, "serve", *TINY, "--kv-tokens", 1024, "--port", port)
        start(f"replica-{port}", *serve, ready=lambda replica=replica: get(f"{replica}/health"))
    flags = ("--host", "127.0.0.1", "--port", 8200, "--prometheus-port", 8203, "--policy", "round_robin")
    flags += ("--worker-urls", *REPLICAS, "--worker-startup-check-interval", 1)
    start("router", ROUTER / "bin/vllm-router", *flags, ready=lambda: get(f"{URL}/health"))


def total(name, **labels):
    return sum(metric(replica, name, **labels) for replica in REPLICAS)


def test_preemptions_scraped_from_each_replica_equal_their_own_counts(cbench):
    before = [metric(replica, "cbench_preemptions_total") for replica in REPLICAS]
    done = cbench.run("--url", URL, *EACH_REPLICA, **KV_PRESSURE)
    each = [metric(replica, "cbench_preemptions_total") - n for replica, n in zip(REPLICAS, before, strict=True)]
    assert done.summary["requests"]["ok"] == 16 and set(done.requests["output_tokens"]) == {600}
    assert done.summary["engine"]["preemptions"] == done.requests["preemptions"].sum() == sum(each) > 0


def test_one_replicas_old_preemptions_are_not_taken_for_the_runs(cbench):
    cbench.run("--url", REPLICAS[0], **KV_PRESSURE)
    before = total("cbench_preemptions_total")
    done = cbench.run("--url", URL, requests=7, arrival={"process": "constant", "rate": 3})
    assert total("cbench_preemptions_total") == before and not (done.summary["engine"] or {}).get("preemptions")
    assert "--metrics-url" in done.warnings["engine_metrics_unattributed"]


def test_a_refusal_keeps_its_outcome_and_the_replicas_message(cbench):
    before = total("cbench_requests_total", reason="cache_too_small")
    done = cbench.run("--url", URL, *EACH_REPLICA, **cbench.trace((0, 10, 5), (0, 2000, 5), (0, 10, 5)))
    assert done.requests["outcome"].tolist() == ["ok", "rejected", "ok"] and "KV cache" in done.requests["error"][1]
    assert total("cbench_requests_total", reason="cache_too_small") - before == 1


def start_planned_router(cbench, start, name, replicas, port):
    options = EngineOptions(replicas=len(replicas), router=name)
    *_, router = fleet_commands("cbench", find_machine(str(cbench.profile()), options)).processes
    flags = router.command.partition(" --worker-urls")[0].replace("8000", str(port)).split()[1:]
    flags += ["--worker-urls", *(replica.url for replica in replicas)]
    flags += ["--prometheus-port", port + 1, "--worker-startup-check-interval", 1]
    start(name, ROUTER / "bin/vllm-router", *flags, ready=lambda: get(f"http://127.0.0.1:{port}/health"))


def test_a_plans_router_line_keeps_each_session_on_one_replica(cbench, start, mock):
    def script(sent):
        return steady()(sent) if sent.path == "/v1/completions" else Whole(404, "no such route")

    replicas = [mock(script, routes={"/health": "ok"}) for _ in range(3)]
    start_planned_router(cbench, start, "session", replicas, 8210)
    keys = {"requests": 36, "arrival": {"concurrency": 5}, "turns": {"count": 4}, "output_tokens": 5}
    assert cbench.run("--url", "http://127.0.0.1:8210", "--model", "m", **keys).summary["requests"]["ok"] == 36
    served = [
        Counter(sent.headers["x-session-id"] for sent in r.load if sent.path == "/v1/completions") for r in replicas
    ]
    assert all(served) and sum(map(len, served)) == len(set().union(*served)) >= 9


def test_a_plans_router_line_sends_each_request_to_the_least_loaded_replica(cbench, start, mock):
    """Two replicas each hold a stream that never ends. The same prompt then goes to the third every time."""

    def script(sent):
        if sent.path != "/v1/completions":  # the router first asks each replica to render the prompt
            return Whole(404, "no such route")
        return [(0, token()), (0, HANG if sent.wanted > 1 else DONE)]

    def ask(max_tokens):
        body = json.dumps({"model": "m", "prompt": "the same words", "max_tokens": max_tokens, "stream": True})
        request = Request("http://127.0.0.1:8000/v1/completions", body.encode(), {"Content-Type": "application/json"})
        return urlopen(request, timeout=30)

    replicas = [mock(script, routes={"/health": "ok"}) for _ in range(3)]
    start_planned_router(cbench, start, "least-loaded", replicas, 8000)
    with ask(1000), ask(1000):
        for _ in range(6):
            with ask(1) as response:
                assert response.read().endswith(DONE)
            time.sleep(0.1)  # the router may count a stream as ended only after the client has read it
    served = [[sent.wanted for sent in replica.sent if sent.path == "/v1/completions"] for replica in replicas]
    assert sorted(served) == [[1] * 6, [1000], [1000]]
