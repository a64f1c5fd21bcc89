"""What a real server would not start with."""

import pytest

from tests.support.machines import machine

MAMBA = {"model": "qwen3-next-80b-a3b", "tp": 2, "gpu": "h200", "gpu_memory_utilization": 0.62}
TIGHT = {"model": "qwen3-32b", "gpu_memory_utilization": 0.9}


@pytest.mark.parametrize(
    ("options", "reason", "remedy"),
    [
        (TIGHT | {"max_context": 40_000}, "no room for one request of 40,000 tokens", {"max_context": 8000}),
        ({"kv_tokens": 4096, "max_context": 8192}, "that --kv-tokens cannot hold", {"max_context": 4096}),
        ({"kv_tokens": 510_000}, "no room for --kv-tokens 510,000", {"kv_tokens": 400_000}),
        ({"gpu_memory_utilization": 0.2}, "no room for a KV cache", {"gpu_memory_utilization": 0.3}),
        (
            {"runtime": "sglang", "gpu_memory_utilization": 1},
            "no room for a full step",
            {"gpu_memory_utilization": 0.9},
        ),
        ({"model": "minimax-m2.5", "tp": 8, "runtime": "trtllm"}, "FP8 blocks of 128", {"tp": 4}),
        ({"model": "minimax-m2.5", "tp": 8}, "expert parallelism", {"tp": 4}),
        ({"model": "gpt-oss-20b", "quantization": "fp8"}, "for a checkpoint in mxfp4", {"quantization": "auto"}),
        ({"model": "llama-3.2-1b", "gpu": "t4", "kv_dtype": "fp8"}, "for an FP8 KV cache", {"gpu": "a10"}),
        ({"model": "llama-3.2-1b", "gpu": "t4", "dtype": "bfloat16"}, "for --dtype bfloat16", {"dtype": "auto"}),
        ({"model": "glm-5", "quantization": "int4", "tp": 8, "gpu": "a100"}, "sparse latent", {"gpu": "h200"}),
        ({"model": "gemma-3-27b", "dtype": "float16"}, "refuses float16", {"dtype": "bfloat16"}),
        ({"model": "gemma-4-31b", "token_budget": 2048}, "--token-budget of 2496", {"token_budget": 2496}),
        ({"runtime": "sglang", "gpu": "b200", "token_budget": 480}, "multiple of 64", {"token_budget": 512}),
        (MAMBA | {"kv_tokens": 64}, "states of even one request", {"kv_tokens": 65_536}),
        ({"model": "gpt-oss-120b", "kv_tokens": 200_000}, "no room for --kv-tokens", {"kv_tokens": 50_000}),
        (MAMBA | {"max_seqs": 1024}, "a Mamba block for each", {"max_seqs": 64}),
    ],
)
def test_a_refusal_gives_its_reason_and_goes_with_its_remedy(options, reason, remedy):
    assert reason in " ".join(machine(**options).refusals)
    assert not machine(**options | remedy).refusals


def test_a_fit_within_the_estimates_error_is_a_doubt():
    found = machine(model="gpt-oss-120b", gpu_memory_utilization=0.9, max_context=2048)
    assert not found.refusals and "within the estimate's error" in found.doubts[0]
    assert not machine(model="gpt-oss-120b", max_context=2048).doubts


@pytest.mark.parametrize(
    ("options", "limit"),
    [(TIGHT, "max_context"), (MAMBA, "max_seqs"), ({"token_budget": 64, "max_seqs": 99}, "max_seqs")],
)
def test_a_limit_that_would_stop_the_server_is_lowered_to_one_that_starts_it(options, limit):
    found = machine(**options)
    value = getattr(found.limits, limit)
    assert not found.refusals and f"--{limit.replace('_', '-')} {value}." in " ".join(found.server.said("note"))
    assert not machine(**options | {limit: value}).refusals


def test_vllm_raises_its_default_budget_to_a_video_that_it_cannot_split():
    assert machine("a100", model="gemma-4-31b").limits.token_budget == 2496


def test_a_run_warns_of_a_server_that_would_not_start_and_still_simulates_it(cbench):
    done = cbench.run(
        "--simulate", "h100", "--model", "llama-3.1-8b", "--runtime", "vllm", "--gpu-memory-utilization", 0.2
    )
    assert "would_not_start" in done.warnings and done.summary["latency_ms"]["tpot"]["mean"] > 0


@pytest.mark.slow
def test_a_sweep_does_not_choose_a_server_that_would_not_start(cbench):
    flags = ("--simulate", "h100", "--model", "llama-3.1-8b", "--runtime", "vllm", "--capacity-time", "0s")
    done = cbench.run(*flags, "--gpu-memory-utilization", "0.2,0.9", command="sweep", slo={"ttft": "1s"})
    assert done.json("sweep")["best"]["settings"] == {"gpu_memory_utilization": 0.9}
