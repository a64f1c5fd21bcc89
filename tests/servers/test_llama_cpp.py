"""llama.cpp, on the engine's own weights. It has all five APIs, and its log has each request's token counts."""

import json
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.servers.install import LLAMA_CPP
from tests.servers.support import get, uniform
from tests.support.commands import wait_until

pytestmark = pytest.mark.servers
WITH_ROLES = ["chat", "responses", "messages"]
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
CITY |= {"additionalProperties": False}
WEATHER = {"name": "get_weather", "description": "The weather", "parameters": CITY}


@dataclass
class Server:
    url: str
    log: Path

    def last(self, pattern, count):
        return sorted(map(int, re.findall(pattern, self.log.read_text())[-count:]))

    def agrees_with(self, requests):
        """Its log has the prompt tokens that it computed, and the tokens that it generated."""
        computed = sorted(requests["prompt_tokens"] - requests["cached_tokens"])
        wait_until(lambda: self.last(r"prompt eval time.*?/ +(\d+) tokens", len(requests)) == computed, 5)
        return self.last(r"  eval time.*?/ +(\d+) tokens", len(requests)) == sorted(requests["output_tokens"])


@pytest.fixture(scope="module")
def serve(start, home):
    weights = home / "smollm2.gguf"
    subprocess.run([sys.executable, "-m", "benchmarks.to_gguf", weights], cwd=Path(__file__).parents[2], check=True)

    def started(port, *flags):
        url = f"http://127.0.0.1:{port}"
        flags += (*f"--port {port} --metrics --parallel 2 --ctx-size 1024 --threads 1 --offline".split(),)
        command = LLAMA_CPP / "bin/llama-server", "-m", weights, *flags
        return Server(url, start(f"llama-{port}", *command, ready=lambda: get(f"{url}/health")))

    return started


@pytest.fixture(scope="module")
def server(serve):
    return serve(8101, "--jinja", "--chat-template-file", Path(__file__).with_name("tools.jinja"))


@pytest.mark.parametrize("api", ["completions", *WITH_ROLES])
def test_token_counts_equal_the_servers_own(cbench, server, api):
    done = cbench.run("--url", server.url, "--api", api, prompt_tokens=uniform(40, 60), output_tokens=uniform(5, 12))
    requests = done.requests
    assert done.summary["contract"]["client"]["dialect"] == "llama.cpp" and done.summary["requests"]["ok"] == 4
    assert requests["prompt_tokens"].equals(requests["asked_prompt_tokens"]) and server.agrees_with(requests)
    assert requests["output_tokens"].tolist() == list(map(sum, requests["event_tokens"]))
    if api != "messages":  # that route drops ignore_eos
        assert requests["output_tokens"].equals(requests["asked_output_tokens"])
    assert set(requests["counted_by"]) == {"server"} and done.summary["engine"]["peak_running"] is not None


@pytest.mark.parametrize("api", WITH_ROLES)
def test_a_tool_is_called(cbench, server, api):
    keys = {"requests": 2, "output_tokens": 48, "tools": [WEATHER], "tool_choice": "required"}
    done = cbench.run("--url", server.url, "--api", api, "--same-prompts", **keys)
    assert set(done.requests["finish_reason"]) <= {"tool_calls", "tool_use"} and server.agrees_with(done.requests)
    assert (done.requests["prompt_tokens"] > 100).all()
    assert done.warnings.keys().isdisjoint({"output_length_drift", "unasked_cache_hits", "field_ignored"})


def test_a_schema_ends_the_response(cbench, server):
    done = cbench.run("--url", server.url, "--same-prompts", requests=2, output_tokens=48, json_schema=CITY)
    assert done.summary["config"]["target"]["client"]["api"] == "chat" and "field_ignored" not in done.warnings
    assert set(done.requests["finish_reason"]) == {"stop"} and server.agrees_with(done.requests)


@pytest.mark.parametrize("api", ["responses", "messages"])
def test_a_schema_that_this_version_ignores_is_named(cbench, server, api):
    done = cbench.run("--url", server.url, "--api", api, "--same-prompts", requests=1, json_schema=CITY)
    assert "ignored a JSON schema" in done.warnings["field_ignored"]


@pytest.mark.parametrize("api", WITH_ROLES)
def test_a_conversation_with_a_tools_result_and_later_turns_is_understood(cbench, server, tmp_path, api):
    call = {"id": "c1", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Rome"}'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "Sunny"},
    ]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": messages}))
    keys = {"prompts": "rows.jsonl", "prompt_tokens": None, "turns": 2, "requests": 2}
    first, second = (requests := cbench.run("--url", server.url, "--api", api, **keys).requests).itertuples()
    assert set(requests["outcome"]) == {"ok"} and server.agrees_with(requests)
    assert second.cached_tokens >= first.prompt_tokens > 50


def test_verbatim_rows_run_with_their_own_tools_and_limits(cbench, server, tmp_path):
    user = [{"role": "user", "content": "red house near the sea"}]
    tool = {"name": "get_weather", "input_schema": CITY}
    rows = [{"messages": user, "max_tokens": 3}, {"messages": user, "max_tokens": 48, "tools": [tool]}]
    lines = [json.dumps({"custom_id": "a", "params": row | {"temperature": 0}}) for row in rows]
    (tmp_path / "batch.jsonl").write_text("\n".join(lines))
    done = cbench.into_folder("run", "--url", server.url, "--workload", "batch.jsonl", "--verbatim", "--concurrency", 1)
    assert done.requests["finish_reason"].tolist() == ["max_tokens", "tool_use"] and server.agrees_with(done.requests)


def test_embeddings_have_the_servers_token_counts(cbench, serve):
    server = serve(8102, "--embeddings", "--pooling", "mean")
    done = cbench.run("--url", f"{server.url}/v1/embeddings", prompt_tokens=uniform(10, 30), output_tokens=None)
    counts = sorted(done.requests["prompt_tokens"])
    assert counts == sorted(done.requests["asked_prompt_tokens"])
    assert wait_until(lambda: server.last(r"stop processing: n_tokens = (\d+)", 4) == counts, 5)
    batches = cbench.run("--url", server.url, "--api", "embeddings", requests=2, batch_size=3)
    assert batches.requests["prompt_tokens"].tolist() == [48, 48]


def test_what_it_was_not_started_for_ends_with_its_message(cbench, server):
    assert "context size" in cbench.run("--url", server.url, prompt_tokens=2000, code=1).err
    assert "--embeddings" in cbench.run("--url", server.url, "--api", "embeddings", code=1).err
    assert "mmproj" in cbench.run("--url", server.url, images={"width": 32, "height": 32}, code=1).err
