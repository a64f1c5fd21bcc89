"""Builds a Model from safetensors files, or from noise."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from cbench.engine.checkpoint import Checkpoint, weight_files
from cbench.engine.core.errors import OptionError
from cbench.engine.runtime.linear import packed_linear, plain_linear
from cbench.engine.runtime.model import Layer, Linear, Model, rope_table

Source = Callable[[str, tuple[int, ...]], Tensor]  # a tensor by its name in the checkpoint and its size


def load_model(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, *, random: bool, packed: bool = False
) -> Model:
    shape = checkpoint.shape
    source = _random_weights(device) if random or checkpoint.folder is None else _files(Path(checkpoint.folder))
    make_linear = packed_linear if packed else plain_linear
    hidden, queries, keys = shape.hidden, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim

    def read(name: str, *size: int) -> Tensor:
        return source(name, size).to(device, dtype)

    def linear(prefix: str, inputs: int, has_bias: bool, **outputs: int) -> Linear:
        """Projections of the same input become one product."""
        weight = torch.cat([read(f"{prefix}{name}.weight", rows, inputs) for name, rows in outputs.items()])
        biases = [read(f"{prefix}{name}.bias", rows) for name, rows in outputs.items() if has_bias]
        return make_linear(weight, torch.cat(biases) if biases else None)

    def layer(prefix: str) -> Layer:
        attention, mlp, wide = f"{prefix}self_attn.", f"{prefix}mlp.", shape.intermediate
        norms = [read(f"{attention}{name}_norm.weight", shape.head_dim) for name in "qk" if shape.qk_norm]
        return Layer(
            input_layernorm=read(f"{prefix}input_layernorm.weight", hidden),
            qkv_proj=linear(attention, hidden, shape.qkv_bias, q_proj=queries, k_proj=keys, v_proj=keys),
            qk_norm=torch.stack(norms) if norms else None,
            o_proj=linear(attention, queries, shape.out_bias, o_proj=hidden),
            post_attention_layernorm=read(f"{prefix}post_attention_layernorm.weight", hidden),
            gate_up_proj=linear(mlp, hidden, shape.mlp_bias, gate_proj=wide, up_proj=wide),
            down_proj=linear(mlp, wide, shape.mlp_bias, down_proj=hidden),
        )

    embedding = read("model.embed_tokens.weight", shape.vocab, hidden)
    return Model(
        shape=shape,
        embed_tokens=embedding,
        layers=[layer(f"model.layers.{index}.") for index in range(shape.layers)],
        norm=read("model.norm.weight", hidden),
        lm_head=make_linear(embedding if shape.tied_embeddings else read("lm_head.weight", shape.vocab, hidden), None),
        cos_sin_cache=rope_table(shape).to(device),
    )


def _random_weights(device: torch.device) -> Source:
    generator = torch.Generator(device).manual_seed(0)

    def source(name: str, size: tuple[int, ...]) -> Tensor:
        if name.endswith("norm.weight"):
            return torch.ones(size, device=device)
        noise = torch.empty(size, device=device).normal_(0, size[-1] ** -0.5, generator=generator)
        return noise.bfloat16()  # as a checkpoint holds them

    return source


def _files(folder: Path) -> Source:
    holders = {}
    for path in weight_files(folder):
        try:
            file = safe_open(path, framework="pt")
        except (SafetensorError, OSError) as error:
            raise OptionError(f"{path} cannot be read ({error}); download it again") from error
        holders.update(dict.fromkeys(file.keys(), file))

    def source(name: str, size: tuple[int, ...]) -> Tensor:
        if name not in holders:
            raise OptionError(f"the weights in {folder} lack {name}; is a file of the checkpoint missing?")
        tensor: Tensor = holders[name].get_tensor(name)
        if tensor.shape != size:
            raise OptionError(f"{name} in {folder} has the size {tuple(tensor.shape)}, but config.json implies {size}")
        return tensor

    return source
