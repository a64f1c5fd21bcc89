"""Compares the simulated KV cache with what vLLM 0.19.0 logged at start-up on H100s.

    python -m benchmarks.kv_capacity kv-capacity.csv

The file's columns are model, options, weights_gib and kv_gib, for each GPU. Each row is sized as 0.19 does, and as the
simulated version does, which also sets memory aside for CUDA graphs. It exits with 1 if one is outside the tolerance.
"""

import argparse
import csv
import json
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.common import print_table
from cbench.engine.core.config import EngineOptions
from cbench.engine.sim.cost.constants import fitted_constants
from cbench.engine.sim.machine import gpu_machine
from cbench.engine.sim.model.gpu_memory import GpuMemory
from cbench.engine.sim.model.hardware import GPUS
from cbench.engine.sim.model.memory import ESTIMATE_ERROR, GIB
from cbench.engine.sim.model.runtimes import RUNTIMES

Json = dict[str, Any]
_TOLERANCE = 0.07
_LOGGED_VERSION, _LOGGED_SHARE = "0.19", "0.9"
_KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


def _shape(kind: str, *sizes: int, kv: int, context: int = 131_072, **rest: Any) -> Json:
    named = dict(zip(_KEYS, sizes, strict=True))
    return {"model_type": kind, **named, "num_key_value_heads": kv, "max_position_embeddings": context, **rest}


def _with_images(kind: str, text: Json, layers: int, hidden: int, intermediate: int) -> Json:
    vision = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": intermediate}
    return {"model_type": kind, "text_config": text, "vision_config": vision}


def _gemma2(hidden: int, layers: int, heads: int) -> Json:
    sizes = (256_000, hidden, 4 * hidden, layers, heads)
    return _shape("gemma2", *sizes, kv=heads // 2, context=8192, head_dim=256, sliding_window=4096)


def _gemma3(hidden: int, layers: int, heads: int, head_dim: int) -> Json:
    sizes = (262_208, hidden, 4 * hidden, layers, heads)
    text = _shape("gemma3_text", *sizes, kv=heads // 2, head_dim=head_dim, sliding_window=1024)
    text["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    return _with_images("gemma3", text, 27, 1152, 4304)


def _granite(hidden: int, intermediate: int) -> Json:
    return _shape("granite", 49_155, hidden, intermediate, 40, 32, kv=8, tie_word_embeddings=True)


def _deepseek_lite(kind: str, vocab: int, intermediate: int) -> Json:
    experts = {"n_routed_experts": 64, "num_experts_per_tok": 6, "n_shared_experts": 2, "moe_intermediate_size": 1408}
    latent = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    return _shape(kind, vocab, 2048, intermediate, 27, 16, kv=16, first_k_dense_replace=1, **experts, **latent)


_QWEN_72B = _shape("qwen2", 152_064, 8192, 29_568, 80, 64, kv=8, context=32_768)
_SCOUT = _shape("llama4_text", 202_048, 5120, 8192, 48, 40, kv=8, context=10_485_760, head_dim=128) | {
    "intermediate_size_mlp": 16_384,
    "num_local_experts": 16,
    "num_experts_per_tok": 1,
    "interleave_moe_layer_step": 1,
    "attention_chunk_size": 8192,
}
# By a part of the hub name: a built-in model, or the keys of its config.json that decide its size. The table shows
# the logged weights beside ours, which checks each shape.
_SHAPES: dict[str, str | Json] = {
    "CodeLlama-7b": _shape("llama", 32_016, 4096, 11_008, 32, 32, kv=32, context=16_384),
    "DeepSeek-V2-Lite": _deepseek_lite("deepseek_v2", 102_400, 10_944),
    "Llama-3.3-70B": "llama-3.3-70b",
    "Llama-3.1-8B": "llama-3.1-8b",
    "Llama-4-Scout": _with_images("llama4", _SCOUT, 34, 1408, 5632),
    "Qwen2.5-7B": _shape("qwen2", 152_064, 3584, 18_944, 28, 28, kv=4, context=32_768),
    "Qwen2.5-72B": _QWEN_72B,
    "Kimi-Dev-72B": _QWEN_72B,
    "Qwen3-30B-A3B": "qwen3-30b-a3b",
    "Qwen3-8B": "qwen3-8b",
    "gemma-7b": _shape("gemma", 256_000, 3072, 24_576, 28, 16, kv=16, context=8192, head_dim=256),
    "gemma-2-2b": _gemma2(2304, 26, 8),
    "gemma-2-9b": _gemma2(3584, 42, 16),
    "gemma-3-4b": _gemma3(2560, 34, 8, 256),
    "gemma-3-12b": _gemma3(3840, 48, 16, 256),
    "gemma-3-27b": _gemma3(5376, 62, 32, 128),
    "granite-3.1-2b": _granite(2048, 8192),
    "granite-3.1-8b": _granite(4096, 12_800),
    "granite-3.3-8b": _granite(4096, 12_800),
    "granite-vision-3.3-2b": _with_images("llava_next", _granite(2048, 8192), 27, 1152, 4304),
    "phi-2": _shape("phi", 51_200, 2560, 10_240, 32, 32, kv=32, context=2048),
    "phi-4": _shape("phi3", 100_352, 5120, 17_920, 40, 40, kv=10, context=16_384),
    "Kimi-VL-A3B": _with_images("kimi_vl", _deepseek_lite("deepseek_v3", 163_840, 11_264), 27, 1152, 4304),
    "gpt-oss-20b": "gpt-oss-20b",
    "Mistral-Small-3.1": _with_images(
        "mistral3", _shape("mistral", 131_072, 5120, 32_768, 40, 32, kv=8, head_dim=128), 24, 1024, 4096
    ),
}
_FORMATS = {"fp8-dynamic": "fp8", "w8a8": "int8", "w4a16": "int4"}  # by the end of the hub name
_OPTIONS = {
    "--max-model-len": "max_context",
    "--tensor-parallel-size": "tp",
    "--kv-cache-dtype": "kv_dtype",
    "--gpu-memory-utilization": "gpu_memory_utilization",
    "--quantization": "quantization",
    "--dtype": "dtype",
}


def simulate(name: str, flags: str, version: str | None, folder: Path) -> GpuMemory | str:
    """Or why the row cannot be simulated."""
    shape = next((shape for part, shape in _SHAPES.items() if part in name), None)
    words = shlex.split(flags)
    given = {_OPTIONS[flag]: value for flag, value in zip(words[::2], words[1::2], strict=True)}
    if shape is None or given.get("dtype") == "float32":
        return "float32 is not modelled" if shape else "its shape is not known"
    if isinstance(shape, dict):
        (folder / "config.json").write_text(json.dumps(shape))
    settings = {
        "model": shape if isinstance(shape, str) else str(folder),
        "runtime": "vllm",
        "gpu_memory_utilization": _LOGGED_SHARE,
        "quantization": next((known for end, known in _FORMATS.items() if name.endswith(end)), "auto"),
    }
    machine = gpu_machine(GPUS["h100"], EngineOptions.model_validate(settings | given), fitted_constants(), version)
    assert machine.server
    return machine.refusals[0] if machine.refusals else machine.server.memory


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=argparse.FileType(encoding="utf-8"))
    with parser.parse_args(arguments).file as file:
        logs = list(csv.DictReader(file))
    versions = (_LOGGED_VERSION, RUNTIMES["vllm"].version)
    rows, errors, outside = [], {version: list[float]() for version in versions}, 0
    for log in logs:
        logged, cells, weights = float(log["kv_gib"]), [], ""
        for version in versions:
            with tempfile.TemporaryDirectory() as folder:
                memory = simulate(log["model"], log["options"], version, Path(folder))
            if isinstance(memory, str):
                cells.append(memory)
                outside += memory.startswith("vLLM")  # it did start
                continue
            error = memory.cache_bytes / GIB - logged
            is_outside = abs(error) > max(_TOLERANCE * logged, ESTIMATE_ERROR / GIB)
            errors[version].append(error)
            cells.append(f"{logged + error:.2f} ({error:+.2f}){' OUTSIDE' if is_outside else ''}")
            weights, outside = f"{memory.weights_bytes / GIB:.2f}", outside + is_outside
        rows.append([log["model"], log["options"], log["weights_gib"], weights, logged, *cells])
    print_table(["model", "options", "weights logged", "ours", "cache logged", *(f"as {v}" for v in versions)], rows)
    for version, found in errors.items():
        if found:
            mean = sum(map(abs, found)) / len(found)
            span = f"from {min(found):+.2f} to {max(found):+.2f}"
            print(f"As {version}: {len(found)} of {len(logs)} rows; mean absolute error {mean:.2f} GiB, {span}.")
    print(f"{outside} are outside {_TOLERANCE:.0%} or {ESTIMATE_ERROR / GIB:g} GiB.")
    return int(outside > 0)


if __name__ == "__main__":
    sys.exit(main())
