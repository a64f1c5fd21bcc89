import json

import pytest

from cbench.engine.core.config import EngineOptions
from cbench.engine.core.outputs import Step
from cbench.engine.sim.machine import find_machine
from tests.support.configs import FAMILIES, LLAMA, family


def machine(model, **options):
    return find_machine("b200", EngineOptions(**{"model": str(model), "tp": 8, "runtime": "vllm"} | options))


def decode_s(profile, context, batch=32):
    return profile.device_s(Step(sequences=batch, decode_tokens=batch, samples=batch, context_tokens=batch * context))


def growth_s(model, start=20_000):
    profile = machine(model).profile
    return decode_s(profile, start + 1000) - decode_s(profile, start)


def test_sparse_attention_costs_more_at_first_and_then_grows_only_by_its_indexer():
    dense, sparse = (machine(name).profile for name in ("deepseek-v3", "deepseek-v3.2"))
    assert decode_s(sparse, 1000) > decode_s(dense, 1000)
    assert growth_s("deepseek-v3.2", start=1000) > growth_s("deepseek-v3") > 5 * growth_s("deepseek-v3.2") > 0


def test_layers_that_share_an_indexer_do_not_pay_for_one():
    assert growth_s("glm-5.2") == pytest.approx(growth_s("glm-5") * 21 / 78)


def test_compressed_attention_grows_more_slowly_still():
    assert 0 < growth_s("deepseek-v4-pro") < growth_s("deepseek-v3.2") / 4


def test_each_sequence_pays_to_read_and_write_its_state():
    hybrid, plain = machine("qwen3.5-397b-a17b"), machine("qwen3-235b-a22b")
    specs = hybrid.server.deployment.model.cache_specs(8, 2)
    at_data_sheet_ms = 2 * sum(spec.layers * spec.state_bytes for spec in specs) / 7700e6
    assert 1 < (hybrid.profile.sequence_ms - plain.profile.sequence_ms) / at_data_sheet_ms < 2


def test_sglang_keeps_only_rings_of_the_tokens_that_wait_to_be_compressed():
    simulated = machine("deepseek-v4-pro", runtime="sglang")
    compressed = 30 * (584 + 132) / 4 + 31 * 584 / 128
    windows = 61 * 584 + 30 * 10_240 * 8 / 256
    assert simulated.profile.source.kv_token_bytes / 8 == pytest.approx(compressed + windows / 10, abs=1)
    assert simulated.limits.max_seqs == 256


def test_weight_only_fp4_saves_memory_traffic_but_no_arithmetic(tmp_path):
    def prefill_s(algorithm):
        config = LLAMA | {
            "hidden_size": 4096,
            "intermediate_size": 16_384,
            "quantization_config": {"quant_algo": algorithm},
        }
        (tmp_path / "config.json").write_text(json.dumps(config))
        return machine(tmp_path, tp=1).profile.device_s(Step(sequences=1, prefill_tokens=8192))

    assert prefill_s("W4A16_NVFP4") == pytest.approx(prefill_s("none"), rel=0.01)
    assert prefill_s("NVFP4") < prefill_s("none") / 2


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("nemotron_h", "Mamba layers"),
        ("minimax_m3", "sparse attention"),
        ("deepseek_v4", "compressed attention"),
        ("llama4_text", "chunked attention"),
        ("gemma4_text", "layers that share a KV cache"),
    ],
)
def test_the_error_band_names_each_kind_that_was_not_measured(tmp_path, name, kind):
    (tmp_path / "config.json").write_text(json.dumps(family(name)))
    assert kind in machine(tmp_path, tp=1).profile.source.error_band.extrapolated


def test_the_error_band_does_not_name_a_kind_that_was_measured(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(family("qwen3_5_text")))
    found = machine(tmp_path, tp=1)
    assert "linear attention" in found.server.deployment.model.features
    assert "linear attention" not in found.profile.source.error_band.extrapolated


@pytest.mark.parametrize("name", FAMILIES)
def test_decode_steps_cost_the_same_in_bulk_as_one_by_one(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(family(name)))
    prices = machine(tmp_path, tp=1).profile.prices()
    steps = [Step(sequences=4, decode_tokens=4, samples=4, context_tokens=4 * context) for context in range(100, 1100)]
    assert prices.decode_s(steps[0], [step.context_tokens for step in steps]) == pytest.approx(
        list(map(prices.device_s, steps)), rel=1e-12
    )
