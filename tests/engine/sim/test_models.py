import json

import pytest

from cbench.engine.core.errors import OptionError
from cbench.engine.core.footprint import CacheSpec
from cbench.engine.sim.model.built_in import BUILT_IN_MODELS
from cbench.engine.sim.model.hf_config import architecture_from_config, find_architecture

LLAMA = {
    "model_type": "llama",
    "vocab_size": 1000,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 12,
    "num_attention_heads": 4,
    "max_position_embeddings": 8192,
}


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


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        *("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3_moe", "gemma2", "gemma3_text", "phi", "phi3"),
        *("deepseek_v3", "gpt_oss", "llama4_text", "glm4_moe", "olmoe", "granitemoe", "cohere2", "starcoder2"),
        *("gpt_neox", "gptj", "falcon", "phimoe", "ernie4_5_moe"),
    ],
)
def test_the_parameter_count_is_that_of_transformers(family):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(family)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    counted = architecture_from_config(json.loads(config.to_json_string(use_diff=False))).parameters
    assert counted == pytest.approx(model.num_parameters(), rel=0.01)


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
    assert sum(spec.layers for spec in architecture_from_config(LLAMA | keys).cache_specs(1, 2) if spec.span) == layers


def test_latent_attention_caches_one_vector_on_every_gpu():
    model = architecture_from_config(LLAMA | {"kv_lora_rank": 512, "qk_rope_head_dim": 64})
    assert model.cache_specs(1, 2) == model.cache_specs(4, 2) == [CacheSpec(12, 2 * 576)]


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "awq", "bits": 4}, "int4"),
        ({"quant_method": "gptq", "bits": 8}, "int8"),
        ({"quant_method": "fbgemm_fp8"}, "fp8"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "fp4"),
        ({"config_groups": {"group_0": {"weights": {"num_bits": 8, "type": "float"}}}}, "fp8"),
    ],
)
def test_a_checkpoints_quantization_is_read(settings, name):
    assert architecture_from_config(LLAMA | {"quantization_config": settings}).quantization == name


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"mamba_d_state": 16}, "Mamba"),
        ({"layer_types": ["linear_attention"] * 12}, "linear_attention"),
        ({"index_topk": 2048}, "sparse"),
        ({"is_encoder_decoder": True}, "encoder"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_experts": 8}, "num_experts_per_tok"),
    ],
)
def test_what_cannot_be_modelled_is_refused_by_name(tmp_path, keys, message):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | keys))
    with pytest.raises(OptionError, match=message):
        find_architecture(str(tmp_path))
