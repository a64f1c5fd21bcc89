"""How each server divides a GPU's memory."""

import pytest

from cbench.engine.core.config import EngineOptions
from cbench.engine.sim.cost.constants import fitted_constants
from cbench.engine.sim.machine import gpu_machine
from cbench.engine.sim.model.hardware import GPUS
from tests.support.machines import GIB, cache_gib, machine

RUNTIMES = ["cbench", "vllm", "sglang", "trtllm"]
MAMBA = {"model": "qwen3-next-80b-a3b", "tp": 4}


@pytest.mark.parametrize(
    ("options", "logged_gib"),
    [
        ({}, 58.11),
        ({"tp": 4}, 67.44),
        ({"model": "qwen3-30b-a3b"}, 15.41),
        ({"model": "llama-4-scout", "tp": 4}, 16.75),
    ],
)
def test_the_cache_is_what_vllm_0_19_logged_and_later_versions_set_graphs_aside(options, logged_gib):
    given = {"model": "llama-3.1-8b", "runtime": "vllm", "gpu_memory_utilization": 0.95} | options
    then = gpu_machine(GPUS["h100"], EngineOptions(**given), fitted_constants(), "0.19").server.memory
    assert then.cache_bytes / GIB == pytest.approx(logged_gib, abs=0.5)
    assert 1 < then.cache_bytes / GIB - cache_gib(**given) < 1.4


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("options", [{}, {"kv_tokens": 4096}, {"gpu_memory_utilization": 0.2}, MAMBA])
def test_the_parts_add_up_to_the_gpu_and_a_replica_reports_its_real_bytes(runtime, options):
    found = machine(runtime=runtime, **options)
    memory = found.server.memory
    parts = (memory.weights_bytes, memory.reserve_bytes, memory.cache_bytes, memory.unused_bytes)
    assert min(parts) >= 0 and sum(parts) == memory.total_bytes == GPUS["h100"].memory_mib << 20
    assert found.describe().kv_bytes == memory.cache_bytes * found.options.tp


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_tenth_less_of_the_gpu_comes_out_of_the_cache(runtime):
    larger, smaller = (cache_gib(runtime=runtime, gpu_memory_utilization=share) for share in (0.8, 0.7))
    assert larger - smaller == pytest.approx(7.9, abs=0.1)


@pytest.mark.parametrize(("gpu", "tp"), [("l4", 1), ("h100", 1), ("h100", 8), ("b200", 2)])
def test_vllm_takes_all_by_default_and_names_a_share_below_that_with_the_same_cache(gpu, tp):
    assert machine(gpu, tp=tp).limits == machine(gpu, tp=tp, gpu_memory_utilization=1).limits
    assert 0.9 < machine(gpu, tp=tp).options.gpu_memory_utilization < 1


def test_vllm_reserves_less_for_a_smaller_batch_and_for_no_graphs():
    assert cache_gib(max_seqs=16) > cache_gib() + 1 and cache_gib(eager=True) > cache_gib() + 1


def test_sglang_reserves_at_least_10_gib_only_on_a_large_gpu():
    small = {"runtime": "sglang", "token_budget": 512, "max_seqs": 8}
    assert machine(**small).options.gpu_memory_utilization == round(1 - 10_240 / 81_559, 3)
    assert machine("l40s", **small).server.memory.reserve_bytes < 6 * GIB


@pytest.mark.parametrize(
    ("runtime", "gpu", "budget", "graph_tokens"),
    [
        ("vllm", "a100", 2048, 512),
        ("vllm", "h200", 8192, 512),
        ("vllm", "b200", 16_384, 8192),
        ("sglang", "t4", 2048, 2048),
        ("sglang", "l4", 4096, 4096),
        ("sglang", "a100", 8192, 8192),
        ("sglang", "b200", 16_384, 16_384),
        ("cbench", "h100", 2048, 2048),
        ("trtllm", "h100", 8192, 0),
    ],
)
def test_the_default_budget_and_the_graphs_follow_the_gpu(runtime, gpu, budget, graph_tokens):
    found = machine(gpu, runtime=runtime, model="llama-3.2-1b")
    assert (found.limits.token_budget, found.server.deployment.graph_tokens) == (budget, graph_tokens)
    measured = {"vllm": 512, "sglang": 0}.get(runtime, graph_tokens)  # what their newer versions add saves no time
    assert found.profile.graph_tokens == min(graph_tokens, measured)


def test_vllm_captures_no_step_beyond_twice_its_batch():
    assert machine(max_seqs=32).profile.graph_tokens == 64


def test_vllm_pads_gemma_3s_62_layers_to_70():
    layer_bytes = 2 * 16 * 128 * 2
    assert machine(model="gemma-3-27b").profile.source.kv_token_bytes == 70 * layer_bytes
    assert machine(model="gemma-3-27b", runtime="trtllm").profile.source.kv_token_bytes == 62 * layer_bytes


def test_vllm_grows_an_attention_page_to_hold_a_state_and_pads_the_state_to_it():
    attention, state = sorted(machine(**MAMBA).limits.cache, key=lambda spec: spec.state_bytes)
    real = max(spec.state_bytes for spec in machine(**MAMBA, runtime="trtllm").limits.cache)
    assert real <= state.state_bytes == attention.block_tokens * attention.token_bytes
    assert state.state_bytes - real < 16 * attention.token_bytes


def test_sglang_runs_as_many_requests_as_its_pool_of_states_has_slots_for():
    found = machine(**MAMBA, runtime="sglang")
    state = sum(spec.layers * spec.state_bytes for spec in machine(**MAMBA, runtime="trtllm").limits.cache)
    pool = found.server.memory.cache_bytes * 0.9 / 1.9
    assert found.limits.max_seqs == pool // (5 * state) < 2048
    assert machine(**MAMBA, runtime="sglang", prefix_cache=False).limits.max_seqs == pool // state


def test_sglang_gives_sliding_window_layers_four_fifths_as_many_tokens():
    unpadded = machine(model="gpt-oss-20b", runtime="trtllm").profile.source.kv_token_bytes
    assert machine(model="gpt-oss-20b", runtime="sglang").profile.source.kv_token_bytes == round(0.9 * unpadded)


@pytest.mark.slow
def test_a_run_stores_and_shows_where_the_memory_went(cbench):
    done = cbench.run("--simulate", "h200", "--model", "llama-4-scout", "--tp", 4, "--runtime", "vllm")
    memory = done.summary["config"]["target"]["gpu_memory"]
    assert done.summary["contract"]["memory_limit"]["kv_bytes"] == 4 * memory["cache_bytes"] < 4 * memory["total_bytes"]
    page = (done.folder / "report.html").read_text()
    assert "GPU memory" in page and all(
        f">{memory[f'{part}_bytes'] / GIB:.1f}<" in page for part in ("weights", "cache")
    )
