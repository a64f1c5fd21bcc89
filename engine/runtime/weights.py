"""Builds a Model from safetensors files, or from random weights."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn import functional

from cbench.engine.checkpoint import Checkpoint, weight_files
from cbench.engine.core.errors import OptionError
from cbench.engine.runtime.model import Layer, Linear, Model, build_cos_sin_cache

WeightSource = Callable[[str, tuple[int, ...]], Tensor]  # a tensor by its name in the checkpoint and its size
LinearFactory = Callable[[Tensor, Tensor | None], Linear]  # from a weight and a bias in the checkpoint's dtype

_FLOAT_DTYPES = ("F64", "F32", "F16", "BF16")
_DERIVED_TENSORS = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")  # in older checkpoints


def load_model(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, *, random: bool, pack: LinearFactory | None = None
) -> Model:
    """`pack` makes linear layers that keep their weights in a layout of their own."""
    shape = checkpoint.shape
    files = None if random or checkpoint.folder is None else _Safetensors(Path(checkpoint.folder))
    source = files.read if files else _random_weights(device)
    hidden, queries, keys = shape.hidden, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim

    def read(name: str, *size: int) -> Tensor:
        return source(name, size).to(device, dtype, copy=True)  # a view would keep the whole file mapped

    def make_linear(weight: Tensor, bias: Tensor | None) -> Linear:
        if pack:
            return pack(weight, bias)
        weight, bias = weight.to(device, dtype), None if bias is None else bias.to(device, dtype)
        return lambda x: functional.linear(x, weight, bias)

    def linear(prefix: str, inputs: int, has_bias: bool, **outputs: int) -> Linear:
        """Projections of the same input are merged into one layer."""
        weight = torch.cat(
            [source(f"{prefix}{name}.weight", (rows, inputs)).to(device) for name, rows in outputs.items()]
        )
        biases = [source(f"{prefix}{name}.bias", (rows,)) for name, rows in outputs.items() if has_bias]
        return make_linear(weight, torch.cat(biases) if biases else None)

    def layer(prefix: str) -> Layer:
        attention, mlp, intermediate = f"{prefix}self_attn.", f"{prefix}mlp.", shape.intermediate
        norms = [read(f"{attention}{name}_norm.weight", shape.head_dim) for name in "qk" if shape.qk_norm]
        return Layer(
            input_layernorm=read(f"{prefix}input_layernorm.weight", hidden),
            qkv_proj=linear(attention, hidden, shape.qkv_bias, q_proj=queries, k_proj=keys, v_proj=keys),
            qk_norm=torch.stack(norms) if norms else None,
            o_proj=linear(attention, queries, shape.out_bias, o_proj=hidden),
            post_attention_layernorm=read(f"{prefix}post_attention_layernorm.weight", hidden),
            gate_up_proj=linear(mlp, hidden, shape.mlp_bias, gate_proj=intermediate, up_proj=intermediate),
            down_proj=linear(mlp, intermediate, shape.mlp_bias, down_proj=hidden),
        )

    embedding = source("model.embed_tokens.weight", (shape.vocab, hidden))
    embed_tokens = embedding.to(device, dtype, copy=True)
    head_weight = embedding if pack else embed_tokens
    if not shape.tied_embeddings or (files and "lm_head.weight" in files.unread):
        # As in transformers, a stored head that differs from the embedding overrides tie_word_embeddings.
        stored = source("lm_head.weight", (shape.vocab, hidden))
        head_weight = head_weight if shape.tied_embeddings and torch.equal(stored, embedding) else stored
    model = Model(
        shape=shape,
        embed_tokens=embed_tokens,
        layers=[layer(f"model.layers.{index}.") for index in range(shape.layers)],
        norm=read("model.norm.weight", hidden),
        lm_head=make_linear(head_weight, None),
        cos_sin_cache=build_cos_sin_cache(shape).to(device),
    )
    if files:
        files.check_all_read()
    return model


def _random_weights(device: torch.device) -> WeightSource:
    generator = torch.Generator(device).manual_seed(0)

    def source(name: str, size: tuple[int, ...]) -> Tensor:
        if name.endswith("norm.weight"):
            return torch.ones(size, device=device)
        weight = torch.empty(size, device=device).normal_(0, size[-1] ** -0.5, generator=generator)
        return weight.bfloat16()  # the usual dtype of a checkpoint

    return source


class _Safetensors:
    """A checkpoint's tensors. One that a layer leaves unread means that the engine would run another model."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.unread: dict[str, safe_open] = {}
        for path in weight_files(folder):
            try:
                file = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise OptionError(f"{path} cannot be read ({error}); download it again") from error
            for name in file.keys():  # noqa: SIM118, not a dict
                dtype = file.get_slice(name).get_dtype()
                if dtype not in _FLOAT_DTYPES:
                    raise OptionError(
                        f"{name} in {path} is quantized ({dtype}); use the model's unquantized checkpoint"
                    )
                if name in self.unread:
                    raise OptionError(f"{name} is in two files of {folder}; remove the files of the other checkpoint")
                if not name.endswith(_DERIVED_TENSORS):
                    self.unread[name] = file

    def read(self, name: str, size: tuple[int, ...]) -> Tensor:
        if name not in self.unread:
            raise OptionError(f"the weights in {self._folder} lack {name}; is a file of the checkpoint missing?")
        tensor: Tensor = self.unread.pop(name).get_tensor(name)
        if tensor.shape != size:
            raise OptionError(
                f"{name} in {self._folder} has the size {tuple(tensor.shape)}, but config.json implies {size}"
            )
        return tensor

    def check_all_read(self) -> None:
        if unused := sorted(name for name in self.unread if name.startswith(("model.layers.", "lm_head."))):
            raise OptionError(
                f"{self._folder} holds {unused[0]}, which the architecture in its config.json does not use; "
                "the weights may be quantized, or belong to another config.json"
            )
