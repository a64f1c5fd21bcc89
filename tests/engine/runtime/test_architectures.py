import json
from itertools import product

import pytest
import torch
from safetensors.torch import save_file

from cbench.engine.checkpoint import find_checkpoint
from cbench.engine.core.config import EngineOptions
from cbench.engine.core.errors import OptionError
from cbench.engine.core.outputs import BlockTableWrite, Plan, ScheduledRequest
from cbench.engine.runtime.batch import build_batch
from cbench.engine.runtime.cpu.build import supported_isas
from cbench.engine.runtime.weights import load_model
from tests.support.models import CPU, compiled_model, make_executor, random_prompt

TINY = {
    "vocab_size": 120,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CONFIGS = {
    "llama": ("llama", {}),
    "llama-tied-rope3": ("llama", {"tie_word_embeddings": True, "rope_parameters": LLAMA_3_ROPE}),
    "llama-biases-mha": ("llama", {"num_key_value_heads": 6, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"head_dim": 24, "sliding_window": 128}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
}


def load(folder):
    return load_model(find_checkpoint(EngineOptions(model=str(folder))), CPU, torch.float32, random=False)


def save_random(name, folder):
    from transformers import AutoConfig, AutoModelForCausalLM  # here, so that only one lane waits for it

    model_type, changes = CONFIGS[name]
    torch.manual_seed(0)
    reference = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **TINY | changes)).eval()
    for parameter in reference.parameters():  # norms and biases too, which start as ones and zeros
        parameter.data.add_(torch.randn_like(parameter) * 0.15)
    reference.save_pretrained(folder, max_shard_size="40KB")
    return reference


@pytest.mark.parametrize(
    ("name", "path"),
    [
        *product(CONFIGS, ["plain", "in_place", *supported_isas()]),
        # Triton's interpreter takes seconds for each.
        *(pytest.param(name, "kernels", marks=[] if name == "llama" else [pytest.mark.cuda]) for name in CONFIGS),
    ],
)
@torch.inference_mode()
def test_logits_match_transformers(name, path, tmp_path):
    prompt = random_prompt(41, 120)
    expected = save_random(name, tmp_path)(torch.tensor([prompt])).logits[0]
    checkpoint = find_checkpoint(EngineOptions(model=str(tmp_path)))
    if path in supported_isas():
        model, path = compiled_model(checkpoint, path), "compiled"
    else:
        model = load_model(checkpoint, CPU, torch.float32, random=False)
    executor = make_executor(model, path)
    executor.state.apply(Plan(table_writes=[BlockTableWrite(3, 0, [9, 2, 5])]))
    for start, end in [(0, 30), (30, 40), (40, 41)]:
        batch = build_batch(
            [ScheduledRequest(0, 3, start, end - start, prompt[start:end], 1)], executor.state.padding_slot
        )
        logits = model.lm_head(executor.runner.forward(batch))
        torch.testing.assert_close(logits, expected[start:end], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "architecture GPT2LMHeadModel is not supported"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "yarn is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"intermediate_size": 81}, "config.json implies"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"num_hidden_layers": 1}, "holds model.layers.1.*does not use"),
        ({"quantization": {"bits": 4}}, "quantized"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_key_value_heads": 4}, "multiple of the KV heads"),
        ({"hidden_size": "48"}, "invalid value"),
        ({"rope_parameters": "llama3"}, "invalid value"),
    ],
)
def test_a_checkpoint_that_would_run_wrongly_is_refused(change, message, tmp_path):
    save_random("llama", tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(OptionError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    "name", ["hf_quant_config.json", "quantize_config.json", "quant_config.json", "adapter_config.json"]
)
def test_a_file_that_changes_what_the_weights_mean_is_refused_by_name(name, tmp_path):
    save_random("llama", tmp_path)
    (tmp_path / name).write_text("{}")
    with pytest.raises(OptionError, match=name):
        find_checkpoint(EngineOptions(model=str(tmp_path)))


def save_with(tensors, folder, config="llama"):
    state = save_random(config, folder).state_dict()
    save_file({name: tensor.clone() for name, tensor in state.items()} | tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("weight", torch.ones(80, 48).to(torch.float8_e4m3fn), "quantized .F8_E4M3"),
        ("weight", torch.ones(80, 48, dtype=torch.int8), "quantized .I8"),
        ("weight_scale", torch.ones(1), "up_proj.weight_scale, which"),
        ("bias", torch.ones(80), "up_proj.bias, which"),
    ],
)
def test_tensors_that_the_config_does_not_declare_are_refused(name, tensor, message, tmp_path):
    save_with({f"model.layers.0.mlp.up_proj.{name}": tensor}, tmp_path)
    with pytest.raises(OptionError, match=message):
        load(tmp_path)


def test_a_stored_head_overrides_tying_and_old_rope_buffers_are_ignored(tmp_path):
    head = torch.randn(120, 48)
    save_with(
        {"lm_head.weight": head, "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}, tmp_path, "qwen3"
    )
    torch.testing.assert_close(load(tmp_path).lm_head(torch.eye(48)), head.T)


def test_files_that_the_index_does_not_list_are_not_read(tmp_path):
    reference = save_random("llama", tmp_path)
    save_file({"model.norm.weight": torch.zeros(48)}, tmp_path / "model.old.safetensors")
    assert torch.equal(load(tmp_path).norm, reference.model.norm.weight)
