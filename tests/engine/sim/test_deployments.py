import json

import pytest

from cbench.engine.core.errors import OptionError
from cbench.engine.core.outputs import Step
from cbench.engine.sim.model.built_in import BUILT_IN_MODELS
from cbench.engine.sim.model.hardware import GPUS
from tests.support.commands import TINY
from tests.support.machines import machine

GPU_FILE = "name: Mine\nmemory_mib: 81559\nmemory_gb_per_s: 1675\nbf16_tflops: 989\n"


def decode_s(gpu="h100", batch=1, context=100, **options):
    step = Step(sequences=batch, samples=batch, decode_tokens=batch, context_tokens=batch * context)
    return machine(gpu, **options).profile.device_s(step)


def prefill_s(gpu="h100", **options):
    return machine(gpu, **options).profile.device_s(Step(sequences=1, prefill_tokens=4096))


@pytest.mark.parametrize("runtime", ["cbench", "vllm", "sglang", "trtllm"])
@pytest.mark.parametrize("gpu", ["l40s", "a100", "h100", "b200"])
def test_an_estimate_never_beats_the_data_sheet(gpu, runtime):
    weights, sheet = sum(matrix.parameters for matrix, _ in BUILT_IN_MODELS["llama-3.1-8b"].weights(1)), GPUS[gpu]
    assert 1 < decode_s(gpu, runtime=runtime) / (2 * weights / sheet.memory_gb_per_s / 1e9) < 2.5
    assert 1 < prefill_s(gpu, runtime=runtime) / (2 * 4096 * weights / sheet.bf16_tflops / 1e12) < 2.5


def test_tensor_parallelism_pays_for_its_all_reduce_and_more_over_pcie():
    nvlink, pcie = (prefill_s(gpu) / prefill_s(gpu, tp=4) for gpu in ("a100", "l40s"))
    assert pcie < 1.5 < nvlink < 4


def test_weight_only_quantization_speeds_up_decodes_but_not_prefills():
    assert decode_s("a100", quantization="fp8") < 0.8 * decode_s("a100")
    assert prefill_s("a100", quantization="fp8") == pytest.approx(prefill_s("a100"), rel=0.02)
    assert prefill_s("h100", quantization="fp8") < 0.7 * prefill_s("h100")


def test_a_step_reads_only_the_experts_that_its_batch_touches():
    weights = BUILT_IN_MODELS["qwen3-30b-a3b"].weights(1)
    experts = sum(matrix.parameters for matrix, _ in weights if matrix.part == "routed experts")
    all_experts_s = 2 * experts / GPUS["h100"].memory_gb_per_s / 1e9
    assert decode_s(model="qwen3-30b-a3b") < all_experts_s / 2
    assert decode_s(model="qwen3-30b-a3b", batch=256) > all_experts_s


def test_kv_capacity_follows_precision_and_replicated_heads():
    assert machine(kv_dtype="fp8").limits.kv_tokens == pytest.approx(2 * machine().limits.kv_tokens, abs=32)
    four, eight = (machine(model="qwen3-30b-a3b", tp=tp).limits.kv_tokens for tp in (4, 8))
    assert 1 < eight / four < 1.25  # it has four KV heads, so only the weights shrink


def test_a_runtime_sets_defaults_and_the_users_options_win():
    assert (machine().limits.token_budget, machine("a100").limits.token_budget) == (8192, 2048)
    assert (machine(runtime="sglang").options.prefill, machine(runtime="trtllm").options.on_full) == ("first", "wait")
    assert machine(runtime="sglang", prefill="chunked").options.prefill == "chunked"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "llama-3.3-70b"}, "the smallest that fits is --tp 2"),
        ({"gpu_memory_utilization": 0.1}, "in 0.1 of 80 GiB; raise --gpu-memory-utilization"),
        ({"model": "deepseek-v3"}, "the smallest that fits is --dp 16 --ep 16"),
        ({"model": "deepseek-v3", "tp": 4, "dp": 2, "ep": 3}, "does not divide the 8 GPUs of a replica; --ep 8 would"),
        ({"tp": 2, "ep": 2}, "has no experts"),
        ({"model": "mixtral-8x7b", "dp": 16, "ep": 16}, "has 8 experts"),
        ({"token_budget": 3, "speculate": 3, "drafter": "eagle"}, "--token-budget 3 has no room"),
        ({"tp": 3}, "use one of 1, 2, 4, 8"),
        ({"kv_tokens": 1_000_000}, "at most"),
        ({"dtype": "float32"}, "float32 is not modelled"),
    ],
)
def test_what_a_real_server_could_not_start_is_refused(options, message):
    with pytest.raises(OptionError, match=message):
        machine(**options)


def test_a_gpu_can_be_described_in_a_file(tmp_path):
    (path := tmp_path / "gpu.yaml").write_text(GPU_FILE)
    assert 1.6 < decode_s(str(path)) / decode_s("h100") < 2
    (path := tmp_path / "gpu.json").write_text(json.dumps({"name": "Mine", "memory_gb": 80}))
    with pytest.raises(OptionError, match="memory_gb: unknown key; the keys are name, memory_mib"):
        machine(str(path))


def test_the_words_in_a_gpus_file_may_be_in_capitals(tmp_path):
    (path := tmp_path / "gpu.yaml").write_text(GPU_FILE + "\nvendor: NVIDIA\nefficiency_of: B200")
    capitals = decode_s(str(path))
    (path := tmp_path / "lower.yaml").write_text(GPU_FILE + "\nvendor: nvidia\nefficiency_of: b200")
    assert capitals == decode_s(str(path))


def test_a_deployment_runs_from_the_command_line(cbench):
    flags = ("--model", "llama-3.3-70b", "--tp", 4, "--quantization", "fp8", "--kv-dtype", "fp8", "--runtime", "trtllm")
    summary = cbench.run("--simulate", "h200", *flags).summary
    assert 5 < summary["latency_ms"]["tpot"]["mean"] < 12
    assert summary["contract"]["token_budget"] == 8192


@pytest.mark.parametrize("flag", [("--tp", 2), ("--quantization", "fp8"), ("--kv-dtype", "fp8"), ("--runtime", "vllm")])
def test_deployment_options_are_refused_where_they_have_no_effect(cbench, flag):
    for target in (TINY, ("--simulate", cbench.profile()), ("--url", "http://127.0.0.1:9")):
        assert flag[0] in cbench.run(*target, *flag, code=2).err
    assert flag[0] in cbench("serve", *TINY, *flag, code=2).err
