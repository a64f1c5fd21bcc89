"""A printed command is checked by reading it back, and simulating what it says."""

import json
import shlex

import pytest

from cbench.engine.core.config import EngineOptions
from cbench.engine.sim.machine import find_machine
from cbench.harness.client.protocol.dialects import DIALECTS, priority_value
from cbench.harness.options.serve_command import serve_command
from cbench.harness.options.server_flags import SERVER_FLAGS
from tests.support.machines import machine


def read_back(runtime, command):
    words = shlex.split(command)
    flags = {text.split()[0]: name for name, text in SERVER_FLAGS[runtime].items() if "{}" in text}
    return {flags[word]: words[index + 1] for index, word in enumerate(words) if word in flags}


@pytest.mark.parametrize("runtime", ["vllm", "sglang"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"model": "llama-3.3-70b", "quantization": "fp8", "token_budget": 2048, "max_seqs": 32},
        {"token_budget": 512, "max_seqs": 1024},
        {"model": "qwen3-next-80b-a3b", "tp": 4},
        {"model": "gemma-3-27b", "max_context": 9000},
    ],
)
def test_the_command_gives_the_limits_that_were_simulated(runtime, options):
    simulated = machine(runtime=runtime, **options)
    printed = read_back(runtime, serve_command(runtime, simulated)[0])
    assert {"gpu_memory_utilization", "max_context", "token_budget", "max_seqs"} <= set(printed)
    again = machine(runtime=runtime, **options | printed)
    for limit in ("token_budget", "max_seqs", "kv_tokens", "max_request_tokens"):
        assert getattr(again.limits, limit) == getattr(simulated.limits, limit)
    assert not again.refusals and int(printed["max_context"]) == simulated.limits.max_request_tokens


@pytest.mark.parametrize(
    ("runtime", "options", "words"),
    [
        ("vllm", {"kv_tokens": 1024}, f"--kv-cache-memory-bytes {1024 * 131_072}"),
        ("vllm", {"prefill_chunk": 9000, "max_context": 4096}, "--long-prefill-token-threshold 4096"),
        ("vllm", {"model": "kimi-k2.5", "tp": 8, "gpu": "b200"}, "--trust-remote-code"),
        ("sglang", {"eager": True}, "--disable-prefill-cuda-graph --disable-decode-cuda-graph"),
        ("trtllm", {"kv_dtype": "fp8"}, "--kv_cache_dtype fp8"),
        ("trtllm", {}, "--kv_cache_free_gpu_memory_fraction 0.9"),
        ("cbench", {"gpu_memory_utilization": 0.5}, "--kv-tokens"),
    ],
)
def test_each_server_is_told_in_its_own_flags(runtime, options, words):
    command, notes = serve_command(runtime, machine(runtime=runtime, **options))
    assert words in command and "no flag" not in " ".join(notes)


def test_a_setting_with_no_flag_is_named():
    command, [note] = serve_command("vllm", machine(max_wait=2, on_full="swap"))
    assert "--max-wait 2s" in note and "--on-full swap" in note and "--trust-remote-code" not in command


def test_the_urgent_class_goes_first_on_sglang():
    """It serves the highest value first, unless a flag turns that round."""
    command, _ = serve_command("sglang", machine(runtime="sglang", policy="priority"))
    urgent, patient = (priority_value(DIALECTS["sglang"], priority, [0, 1]) for priority in (0, 1))
    assert "--enable-priority-scheduling" in command and "low-priority" not in command and urgent > patient


def test_a_profile_of_the_engine_on_a_cpu_starts_it_with_as_many_threads(tmp_path):
    source = {"hardware": "Xeon, 3 threads", "gpu": False, "model": "tiny", "options": {"runtime": "cbench"}}
    (path := tmp_path / "cpu.json").write_text(json.dumps({"step_ms": 10, "source": source}))
    assert "--device cpu --threads 3" in serve_command("cbench", find_machine(str(path), EngineOptions()))[0]
