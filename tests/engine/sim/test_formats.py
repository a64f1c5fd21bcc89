import json
from collections import defaultdict

import pytest

from cbench.engine.core.config import EngineOptions
from cbench.engine.core.errors import OptionError
from cbench.engine.sim.machine import find_machine
from cbench.engine.sim.model.hf_config import architecture_from_config, find_architecture
from cbench.engine.sim.model.layout import Layout
from cbench.harness.options.serve_command import serve_command
from tests.support.configs import LLAMA, MOE, family

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
INT4 = {"weights": {"num_bits": 4, "type": "int", "group_size": 32, "symmetric": True}, "targets": ["Linear"]}
W8A8 = {"weights": {"num_bits": 8, "type": "float"}, "input_activations": {"num_bits": 8, "type": "float"}}
PARTS = ("attention", "mlp", "shared experts", "routed experts")


def checkpoint(folder, config=LLAMA, **files):
    for name, content in {"config": config, **files}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return str(folder)


def formats(settings, config=MOE):
    """The names of the formats of each part, and of the LM head."""
    model, names = architecture_from_config(config | {"quantization_config": settings}), defaultdict(set)
    for matrix, format in model.weights(1):
        names[matrix.part].add(format.name)
    return " ".join([*("+".join(sorted(names[part])) for part in PARTS if part in names), model.head_format.name])


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "awq", "bits": 4}, "int4"),
        ({"quant_method": "gptq", "bits": 8}, "int8"),
        ({"quant_method": "fbgemm_fp8"}, "fp8"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "fp4"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "int4"),
        ({"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4"}}}, "mxfp4"),
        ({"config_groups": {"group_0": {"weights": {"num_bits": 8, "type": "float"}}}}, "fp8"),
    ],
)
def test_a_checkpoints_quantization_is_read(settings, name):
    assert architecture_from_config(LLAMA | {"quantization_config": settings}).quantization == name


@pytest.mark.parametrize(
    ("keys", "files"),
    [
        ({"compression_config": {"config_groups": {"group_0": INT4}}}, {}),
        ({"quantization": {"bits": 4, "group_size": 64}}, {}),
        ({"text_config": {"quantization_config": {"quant_method": "awq"}}}, {}),
        ({}, {"quantize_config": {"bits": 4, "group_size": 128, "sym": True}}),
        ({}, {"quant_config": {"w_bit": 4, "q_group_size": 128}}),
    ],
)
def test_four_bits_are_found_wherever_a_quantizer_wrote_them(tmp_path, keys, files):
    assert find_architecture(checkpoint(tmp_path, LLAMA | keys, **files)).quantization == "int4"


_EACH_LAYER = {f"model.language_model.layers.{index}": index for index in range(12)}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (FP8 | {"modules_to_not_convert": ["gate", "lm_head"]}, "fp8 fp8 fp8 fp8 none"),
        (FP8 | {"ignored_layers": ["model.layers.3.self_attn.o_proj"]}, "fp8+none fp8 fp8 fp8 none"),
        ({"quant_method": "mxfp4"}, "none none none mxfp4 none"),
        ({"quant_method": "gptq", "bits": 4, "lm_head": True}, "int4 int4 int4 int4 int4"),
        (
            {"quant_algo": "NVFP4", "ignore": ["*.self_attn*", "language_model.model.layers.0.*", "mtp.layers.1*"]},
            "none none fp4 fp4 none",
        ),
        (
            {"config_groups": {"0": INT4}, "ignore": ["re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj"]},
            "int4 none none int4 none",
        ),
        ({"config_groups": {"0": INT4, "1": W8A8 | {"targets": ["re:.*self_attn.*"]}}}, "fp8 int4 int4 int4 none"),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {f"{layer}.mlp.experts": {"quant_algo": "NVFP4"} for layer in _EACH_LAYER}
                | {f"{layer}.self_attn.q_proj": {"quant_algo": "FP8"} for layer in _EACH_LAYER}
                | {"lm_head": {"quant_algo": "W4A16_NVFP4"}},
            },
            "fp8+none none none fp4 fp4",
        ),
        (
            FP8
            | {"quant_algo": "MIXED_PRECISION", "ignore": ["*.attn.*"]}
            | {"quantized_layers": {f"layers.{index}.ffn.experts": {"quant_algo": "NVFP4"} for index in range(12)}},
            "fp8 fp8 fp8 fp4 none",
        ),
    ],
)
def test_each_part_has_its_own_format(settings, expected):
    assert formats(settings) == expected


def test_expert_dtype_is_the_format_of_the_routed_experts():
    assert formats(FP8, MOE | {"expert_dtype": "fp4"}) == "fp8 fp8 fp8 mxfp4 none"


def test_gemmas_mlp_is_not_taken_for_its_experts():
    config = family("gemma4_text", enable_moe_block=True, num_experts=8, top_k_experts=2, moe_intermediate_size=32)
    assert formats({"quant_algo": "NVFP4", "ignore": ["*.mlp*"]}, config) == "fp4 none fp4 none"


def test_small_groups_pay_for_their_scales():
    model = architecture_from_config(LLAMA | {"quantization_config": {"config_groups": {"0": INT4}}})
    assert model.dense_format.weight_bytes == 0.5 + 2 / 32


def test_the_option_keeps_a_checkpoints_own_format_and_replaces_any_other():
    model = architecture_from_config(MOE | {"quantization_config": FP8 | {"ignore": ["self_attn"]}})
    assert model.quantized("fp8") == model
    assert [(kind.width, block) for kind, block in model.block_widths()] == [(128, 128), (256, 128)]
    assert model.quantized("none").weight_bytes(Layout(1)) == architecture_from_config(MOE).weight_bytes(Layout(1))
    assert model.quantized("int4").block_widths() == []
    assert [kind.width for kind, _ in model.quantized("fp4").block_widths()] == [128]  # it is for the experts alone


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"quantization_config": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "NVFP4"}}, "NVFP4 KV cache"),
        ({"quantization_config": FP8 | {"sparsity_config": {"sparsity_structure": "2:4"}}}, "sparsity_config"),
        ({"quantization_config": {"quant_algo": "W4A8_AWQ"}}, "activations"),
        ({"compression_config": {"quant_method": "sparseml"}}, "sparseml"),
    ],
)
def test_what_is_not_honoured_is_named(tmp_path, keys, named):
    model = checkpoint(tmp_path, LLAMA | keys)
    [caveat] = find_architecture(model).caveats
    assert named in caveat
    assert caveat in serve_command("vllm", find_machine("h100", EngineOptions(model=model, runtime="vllm")))[1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"quant_method": "aqlm"}, "quantized with aqlm"), (FP8 | {"ignore": ["re:("]}, r"re:\( in its list")],
)
def test_settings_that_cannot_be_read_are_refused(tmp_path, settings, message):
    with pytest.raises(OptionError, match=message):
        find_machine("h100", EngineOptions(model=checkpoint(tmp_path, LLAMA | {"quantization_config": settings})))


def test_the_cache_has_the_checkpoints_format_unless_the_user_names_one(tmp_path):
    exported = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    model = checkpoint(tmp_path, hf_quant_config=exported)
    own, wide = (
        find_machine("h100", EngineOptions(model=model, runtime="vllm", kv_dtype=dtype))
        for dtype in ("auto", "bfloat16")
    )
    assert wide.profile.source.kv_token_bytes == 2 * own.profile.source.kv_token_bytes
    assert "--kv-cache-dtype fp8" in serve_command("vllm", own)[0]
    assert "--kv-cache-dtype bfloat16" in serve_command("vllm", wide)[0]


def test_a_command_lets_the_server_take_the_context_that_yarn_gives(tmp_path):
    model = checkpoint(tmp_path, LLAMA | {"rope_scaling": {"type": "yarn", "factor": 4}})
    short, long = (
        serve_command("vllm", find_machine("h100", EngineOptions(model=model, runtime="vllm", max_context=context)))[0]
        for context in (8192, 30_000)
    )
    assert short.startswith("vllm serve")
    assert long.startswith("env VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 vllm serve")


def test_a_run_warns_of_what_it_ignores(cbench, tmp_path):
    model = checkpoint(tmp_path, hf_quant_config={"quantization": {"kv_cache_quant_algo": "INT8"}})
    assert "checkpoint_ignored" in cbench.run("--simulate", "h100", "--model", model).warnings
