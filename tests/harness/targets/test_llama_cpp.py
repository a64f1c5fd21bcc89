"""A real server that is not ours: llama.cpp, on the engine's own weights."""

import re
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.commands import Served, wait_until

pytestmark = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp's llama-server is not on the PATH")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    weights = tmp_path_factory.mktemp("llama") / "smollm2.gguf"
    subprocess.run([sys.executable, "-m", "benchmarks.to_gguf", weights], cwd=Path(__file__).parents[3], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --metrics --parallel 2 --ctx-size 1024 --threads 1 --offline".split()
    with subprocess.Popen(
        ["llama-server", "-m", weights, *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        served = Served(f"http://127.0.0.1:{port}", process)

        def is_up():
            with suppress(OSError):
                return served.text("/health")

        try:
            wait_until(is_up)
            yield served
        finally:
            process.kill()


def counter(server, name):
    return int(re.search(rf"^llamacpp:{name} (\d+)", server.text("/metrics"), re.MULTILINE)[1])


@pytest.mark.parametrize("api", ["completions", "chat"])
def test_token_counts_equal_the_servers_own(cbench, server, api):
    before = counter(server, "tokens_predicted_total")
    lengths = {
        "prompt_tokens": {"dist": "uniform", "min": 40, "max": 60},
        "output_tokens": {"dist": "uniform", "min": 5, "max": 12},
    }
    done = cbench.run("--url", server.url, "--api", api, **lengths)
    requests = done.requests
    assert done.summary["contract"]["client"]["dialect"] == "llama.cpp" and done.summary["requests"]["ok"] == 4
    assert requests["prompt_tokens"].equals(requests["asked_prompt_tokens"]) and set(requests["counted_by"]) == {
        "server"
    }
    assert (
        requests["output_tokens"].tolist()
        == requests["asked_output_tokens"].tolist()
        == list(map(sum, requests["event_tokens"]))
    )
    trial_tokens = 4 if api == "chat" else 2  # a second trial measures the chat template
    assert counter(server, "tokens_predicted_total") - before == requests["output_tokens"].sum() + trial_tokens
    assert done.summary["engine"]["peak_running"] is not None


def test_too_long_a_prompt_ends_with_the_servers_message(cbench, server):
    assert "context size" in cbench.run("--url", server.url, prompt_tokens=2000, code=1).err
