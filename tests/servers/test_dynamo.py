"""NVIDIA Dynamo's front end, with its mocker as the engine. Its log has a line for each request."""

import re

import pandas as pd
import pytest

from tests.servers.install import DYNAMO
from tests.servers.support import get, metric, uniform
from tests.support.commands import wait_until

pytestmark = pytest.mark.servers
URL = "http://127.0.0.1:8100"
PLANES = ("--discovery-backend", "file", "--request-plane", "tcp", "--event-plane", "zmq")
MAX_CONTEXT = 2048


@pytest.fixture(scope="module")
def log(start, home, model_folder):
    python, store = DYNAMO / "bin/python", str(home / "discovery")
    engine = ("--model-path", model_folder, "--model-name", "mock", "--max-model-len", MAX_CONTEXT, "--max-num-seqs", 2)
    cache = ("--num-gpu-blocks-override", 1024, "--kv-bytes-per-token", 1024)
    start("mocker", python, "-m", "dynamo.mocker", *PLANES, *engine, *cache, DYN_FILE_KV=store)
    frontend = (python, "-m", "dynamo.frontend", *PLANES, "--http-host", "127.0.0.1", "--http-port", 8100)
    return start("frontend", *frontend, ready=lambda: "mock" in get(f"{URL}/v1/models"), DYN_FILE_KV=store)


def served(log, count):
    """Input and output tokens of the last requests that Dynamo completed, sorted."""
    wait_until(lambda: metric(URL, "dynamo_frontend_inflight_requests") == 0)
    text = re.sub(r"\x1b\[[\d;]*m", "", log.read_text())
    lines = re.findall(r"request completed.* status=success .*input_tokens=(\d+) output_tokens=(\d+)", text)
    return sorted((int(prompt), int(output)) for prompt, output in lines[-count:])


def counts(requests):
    return sorted(zip(requests["prompt_tokens"], requests["output_tokens"], strict=True))


@pytest.mark.parametrize("api", ["completions", "chat"])
def test_token_counts_equal_dynamos_own(cbench, log, api):
    done = cbench.run(
        "--url", URL, "--api", api, requests=8, prompt_tokens=uniform(60, 90), output_tokens=uniform(5, 30)
    )
    requests = done.requests
    assert done.summary["contract"]["client"]["dialect"] == "dynamo" and done.summary["requests"]["ok"] == 8
    assert wait_until(lambda: served(log, 8) == counts(requests), 10)
    assert requests["output_tokens"].tolist() == requests["asked_output_tokens"].tolist()


def test_the_scraped_queue_is_dynamos_own(cbench, log):
    """With two sequences at a time, six of eight requests wait until the first two end, which takes seconds."""
    done = cbench.run("--url", URL, requests=8, output_tokens=400)
    scrapes = pd.read_parquet(done.folder / "server_metrics.parquet")
    assert done.summary["requests"]["ok"] == 8 and (scrapes["waiting"] == 6).any() and scrapes["waiting"].max() <= 8


def test_a_request_past_the_context_fails_as_dynamo_counts_it(cbench, log):
    before = metric(URL, "dynamo_frontend_requests_total", status="error")
    done = cbench.run("--url", URL, **cbench.trace((0, 50, 5), (0, 2 * MAX_CONTEXT, 5), (0, 50, 5)))
    assert done.requests["outcome"].tolist() == ["ok", "error", "ok"]
    assert metric(URL, "dynamo_frontend_requests_total", status="error") - before == 1


def test_priority_which_dynamo_refuses_is_not_sent(cbench, log):
    done = cbench.run("--url", URL, classes=[{"name": "a", "priority": 1}, {"name": "b"}])
    assert done.summary["requests"]["ok"] == 4 and "priority" in done.warnings["field_not_sent"]
