import json

import pytest

from cbench.engine.core.errors import OptionError
from cbench.engine.core.footprint import CacheSpec
from cbench.engine.sim.model.built_in import BUILT_IN_MODELS, hub_name
from cbench.engine.sim.model.hf_config import architecture_from_config, find_architecture
from cbench.engine.sim.model.layout import Layout
from tests.support.configs import FAMILIES, LLAMA, family


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("llama-3.3-70b", 70.6),
        ("llama-3.1-405b", 405.9),
        ("qwen3-32b", 32.8),
        ("qwen3-30b-a3b", 30.5),
        ("qwen3-235b-a22b", 235.1),
        ("mixtral-8x7b", 46.7),
        ("gpt-oss-20b", 20.9),
        ("gpt-oss-120b", 116.8),
        ("minimax-m2.5", 228.7),
        ("deepseek-v3", 671.0),
    ],
)
def test_a_built_in_model_has_its_published_size(name, billions):
    assert BUILT_IN_MODELS[name].parameters / 1e9 == pytest.approx(billions, rel=0.003)


def test_a_built_in_model_has_the_round_size_that_its_makers_state():
    stated = {"llama-4-scout": 109, "llama-4-maverick": 400, "qwen3-next-80b-a3b": 80, "qwen3.5-397b-a17b": 397}
    stated |= {"gemma-3-27b": 27, "gemma-4-31b": 31, "minimax-m3": 428, "deepseek-v3.2": 671, "deepseek-v4-pro": 1600}
    stated |= {"glm-5": 744, "glm-5.2": 744, "kimi-k2.5": 1000, "kimi-k3": 2800, "mimo-v2-flash": 309}
    stated |= {"step-3.7-flash": 198, "nemotron-3-ultra": 550, "nemotron-super-49b": 49}
    assert {name: BUILT_IN_MODELS[name].parameters / 1e9 for name in stated} == pytest.approx(stated, rel=0.03)
    assert BUILT_IN_MODELS["deepseek-v3"].active_parameters / 1e9 == pytest.approx(37, rel=0.03)


def test_a_built_in_model_is_served_from_the_checkpoint_that_has_its_context():
    assert BUILT_IN_MODELS["qwen3-30b-a3b"].max_context == 262_144
    assert hub_name("qwen3-30b-a3b") == "Qwen/Qwen3-30B-A3B-Instruct-2507"
    assert hub_name("someone/else") == "someone/else"


@pytest.mark.parametrize(
    ("name", "quantization", "tp", "logged_gib"),
    [
        ("llama-3.1-8b", "auto", 1, 14.99),
        ("llama-3.3-70b", "fp8", 2, 33.88),
        ("llama-4-scout", "auto", 4, 53.12),
        ("gemma-3-27b", "auto", 1, 51.45),
        ("gpt-oss-20b", "auto", 2, 7.01),
    ],
)
def test_the_weights_are_as_large_as_vllm_logged(name, quantization, tp, logged_gib):
    model = BUILT_IN_MODELS[name].quantized(quantization)
    assert model.weight_bytes(Layout(tp)) / 2**30 == pytest.approx(logged_gib, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3_moe", "gemma2", "gemma3_text", "phi", "phi3"),
        *("deepseek_v3", "gpt_oss", "llama4_text", "glm4_moe", "olmoe", "granitemoe", "cohere2", "starcoder2"),
        *("gpt_neox", "gptj", "falcon", "phimoe", "ernie4_5_moe", "qwen3_next", "kimi_linear", "nemotron_h"),
        *("glm_moe_dsa", "deepseek_v4", "mimo_v2_flash", "gemma4", "qwen3_5", "qwen3_vl", "step3p7", "minimax_m3_vl"),
    ],
)
def test_the_parameter_count_is_that_of_transformers(name):
    import torch
    import transformers

    sharing = {"num_kv_shared_layers": 18, "use_double_wide_mlp": True}
    keys = {"text_config": sharing, "audio_config": {}, "vision_config": {}} if name == "gemma4" else {}
    config = transformers.AutoConfig.for_model(name, **keys)
    builder = "AutoModelForImageTextToText" if hasattr(config, "vision_config") else "AutoModelForCausalLM"
    with torch.device("meta"):
        model = getattr(transformers, builder).from_config(config)
    counted = architecture_from_config(json.loads(config.to_json_string(use_diff=False)))
    assert counted.parameters == pytest.approx(model.num_parameters(), rel=0.01)
    assert not counted.caveats


@pytest.mark.parametrize(
    ("keys", "layers"),
    [
        ({"sliding_window": 128}, 12),
        ({"sliding_window": 128, "use_sliding_window": False}, 0),
        ({"sliding_window": 8192}, 0),
        ({"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * 6}, 6),
        ({"text_config": {"model_type": "gemma3_text", "sliding_window": 128}}, 10),
    ],
)
def test_sliding_window_layers_are_counted(keys, layers):
    specs = architecture_from_config(LLAMA | keys).cache_specs(1, 2)
    assert sum(spec.layers for spec in specs if spec.span) == layers


def test_latent_attention_caches_one_vector_on_every_gpu():
    model = architecture_from_config(LLAMA | {"kv_lora_rank": 512, "qk_rope_head_dim": 64})
    assert model.cache_specs(1, 2) == model.cache_specs(4, 2) == [CacheSpec(12, 2 * 576)]


_STORED = {
    "qwen3_5_text": {CacheSpec(9, state_bytes=4 * 8 * 16 * 32 + 2 * 3 * (2 * 4 * 16 + 8 * 32)), CacheSpec(3, 256)},
    "kimi_linear": {CacheSpec(3, state_bytes=4 * 4 * 16 * 16 + 2 * 3 * 3 * 64), CacheSpec(9, 1152)},
    "nemotron_h": {CacheSpec(6, state_bytes=4 * 8 * 16 * 32 + 2 * 3 * (2 * 2 * 32 + 8 * 16)), CacheSpec(2, 256)},
    "deepseek_v32": {CacheSpec(12, 1152 + 132)},
    "glm_moe_dsa": {CacheSpec(5, 1152 + 132), CacheSpec(7, 1152)},
    "minimax_m3": {CacheSpec(2, 256), CacheSpec(10, 256 + 16)},
    "deepseek_v4": {
        *(CacheSpec(12, 1024, 128), CacheSpec(5, (1024 + 132) / 4), CacheSpec(5, 1024 / 128)),
        *(CacheSpec(5, 4 * 4 * (512 + 128), 8), CacheSpec(5, 4 * 2 * 512, 128)),
    },
    "gemma4_text": {CacheSpec(5, 128, 512), CacheSpec(1, 256)},
    "llama4_text": {CacheSpec(9, 256, 1024, is_chunked=True), CacheSpec(3, 256)},
    "mimo_v2_flash": {CacheSpec(4, 48), CacheSpec(8, 96, 128)},
    "step3p5": {CacheSpec(6, 128), CacheSpec(6, 128, 512)},
    "nemotron-nas": {CacheSpec(6, 128)},
}


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_stores_what_its_layers_hold(name):
    assert set(architecture_from_config(family(name)).cache_specs(1, 2)) == _STORED[name]


def test_an_fp8_cache_halves_neither_a_state_nor_an_indexers_keys():
    hybrid, sparse = (architecture_from_config(family(name)) for name in ("qwen3_5_text", "deepseek_v32"))
    assert hybrid.cache_specs(1, 1)[0] == hybrid.cache_specs(1, 2)[0]
    assert sparse.cache_specs(1, 1) == [CacheSpec(12, 656 + 132)]


def test_a_state_is_split_over_gpus_by_whole_groups_of_heads():
    model = architecture_from_config(family("nemotron_h"))
    assert 2 * model.cache_specs(2, 2)[0].state_bytes == model.cache_specs(1, 2)[0].state_bytes
    assert [tp for tp in (1, 2, 4) if model.splits_over(tp)] == [1, 2]
    assert model.unsplit_heads(4) == "8 recurrent heads in 2 groups"


def test_a_vision_tower_is_counted_where_its_shape_is_given():
    tower = {"hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 64}
    plain, seeing = architecture_from_config(LLAMA), architecture_from_config(LLAMA | {"vision_config": tower})
    assert seeing.weight_bytes(Layout(1)) - plain.weight_bytes(Layout(1)) == 2 * (
        2 * (4 * 32 * 32 + 2 * 32 * 64) + 32 * 64
    )
    assert seeing.active_parameters == plain.parameters
    assert "vision tower" in architecture_from_config(LLAMA | {"vision_config": {"hidden_size": 32}}).caveats[0]


@pytest.mark.parametrize(
    ("keys", "context"),
    [
        ({"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}}, 16_384),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4}}, 32_768),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "original_max_position_embeddings": 4096}}, 8192),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, 16_384),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, 8192),
        ({"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "model_type": "gemma3_text"}, 8192),
        ({"model_max_length": 20_000}, 20_000),
        ({"model_max_length": 1e30}, 8192),
    ],
)
def test_rope_scaling_sets_the_context(keys, context):
    assert architecture_from_config(LLAMA | keys).max_context == context


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"mamba_d_state": 16}, "Mamba"),
        ({"layer_types": ["linear_attention"] * 12}, "linear_attention"),
        (family("qwen3_5_text", layer_types=["full_attention", "wavelet"] * 6), "type wavelet"),
        (family("nemotron_h", hybrid_override_pattern="M*X" * 4), "type X"),
        (family("nemotron_h", hybrid_override_pattern="M-" * 6), "none of its layers keeps a KV cache"),
        (family("deepseek_v4", compress_ratios=[2] * 12), "2 in compress_ratios"),
        (family("qwen3_5_text", index_topk=2048), "sparse"),
        ({"model_type": "novel", "retention_heads": 8, "hyena_layers": [1, 3]}, "retention_heads, hyena_layers"),
        ({"is_encoder_decoder": True}, "encoder"),
        ({"model_type": "modernbert", "architectures": ["ModernBertForMaskedLM"]}, "encoder"),
        ({"layer_types": ["full_attention"] * 3}, "only 3 of the layers"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_hidden_layers": 10**9}, "at most 1,024"),
        ({"num_experts": 8}, "num_experts_per_tok"),
    ],
)
def test_what_cannot_be_modelled_is_refused_by_name(tmp_path, keys, message):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | keys))
    with pytest.raises(OptionError, match=message):
        find_architecture(str(tmp_path))


def test_an_unknown_family_with_plain_layers_is_read_with_a_caveat():
    model = architecture_from_config(LLAMA | {"model_type": "novel", "adapter_dim": 4, "attention_dropout": 0.1})
    assert model.parameters == architecture_from_config(LLAMA).parameters
    assert "family novel" in model.caveats[0]
    assert model.caveats[1].endswith("ignored: adapter_dim.")


def test_layers_that_attend_to_images_are_read_with_a_caveat():
    text = LLAMA | {"model_type": "mllama_text_model", "cross_attention_layers": [3, 8]}
    [caveat] = architecture_from_config({"model_type": "mllama", "text_config": text}).caveats
    assert "attend to images" in caveat


def test_an_edited_config_is_read_again(tmp_path):
    for layers in (12, 24):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"num_hidden_layers": layers}))
        assert find_architecture(str(tmp_path)).layers == layers
