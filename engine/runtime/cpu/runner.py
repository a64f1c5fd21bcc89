"""Runs a step in the compiled C code: packs the weights for it, and passes it each batch."""

import ctypes
from ctypes import Structure, byref, c_float, c_long, c_void_p

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cbench.engine.runtime.batch import ForwardBatch
from cbench.engine.runtime.model import Layer, Linear, Model
from cbench.engine.runtime.state import DeviceState

_FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_MAX_PANEL = 32
_CACHE_LINE = 64
_BATCH_ARRAYS = ("tokens", "positions", "slots", "logits_indices", "output_slots")


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class _Matrix(Structure):
    _fields_ = (("data", c_void_p), ("stride", c_long))


class _Linear(Structure):
    _fields_ = (*_fields(c_void_p, "weight bias"), *_fields(c_long, "inputs outputs format"))


class _Layer(Structure):
    _fields_ = (
        *_fields(c_void_p, "input_layernorm qk_norm post_attention_layernorm"),
        *_fields(_Linear, "qkv_proj o_proj gate_up_proj down_proj"),
    )


class _Model(Structure):
    _fields_ = (
        *_fields(c_long, "num_layers vocab hidden intermediate heads kv_heads head_dim max_blocks"),
        ("norm_eps", c_float),
        ("layers", ctypes.POINTER(_Layer)),
        ("lm_head", _Linear),
        *_fields(c_void_p, "embed_tokens norm cos_sin_cache kv_cache block_tables sampling_params last_tokens"),
    )


class _Batch(Structure):
    _fields_ = (
        *_fields(c_long, "num_tokens num_samples"),
        *_fields(c_void_p, " ".join(_BATCH_ARRAYS)),
        *_fields(_Matrix, "residual hidden_states qkv attention_output gate_up logits"),
        *_fields(c_void_p, "tiles sampled"),
    )


class WeightPacker:
    """Makes PackedLinear layers in large allocations, for which NumPy asks the system for huge pages."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library, self._free = library, torch.empty(0, dtype=torch.uint8)

    def __call__(self, weight: Tensor, bias: Tensor | None) -> "PackedLinear":
        panel, (outputs, inputs) = self._library.panel_width(), weight.shape
        padding = -outputs % panel
        if weight.dtype not in _FORMATS:
            weight = weight.float()
        if padding:
            weight = functional.pad(weight, (0, 0, 0, padding))
        order = (0, 3, 2, 1) if weight.dtype == torch.bfloat16 else (0, 3, 1, 2)  # bfloat16 interleaves the halves
        panels = weight.view(-1, 2, panel // 2, inputs).permute(order)
        packed = self._allocate(weight.nbytes).view(weight.dtype).view(panels.shape).copy_(panels)
        bias = None if bias is None else functional.pad(bias.float(), (0, padding))
        return PackedLinear(self._library, packed, bias, outputs)

    def _allocate(self, size: int) -> Tensor:
        if len(self._free) < size + _CACHE_LINE:
            self._free = torch.from_numpy(np.empty(max(size + _CACHE_LINE, 64 << 20), np.uint8))
        start = -self._free.data_ptr() % _CACHE_LINE
        memory, self._free = self._free[start : start + size], self._free[start + size :]
        return memory


class PackedLinear:
    """A linear layer whose weight is laid out as matmul.h reads it, in the checkpoint's precision."""

    def __init__(self, library: ctypes.CDLL, weight: Tensor, bias: Tensor | None, outputs: int) -> None:
        self.library, self.outputs, self._weight, self._bias = library, outputs, weight, bias
        self.struct = _Linear(_address(weight), _address(bias), weight.shape[1], outputs, _FORMATS[weight.dtype])

    def __call__(self, x: Tensor) -> Tensor:
        x, output = x.contiguous(), _empty_matrix(len(x), self.outputs)
        self.library.linear(byref(self.struct), _matrix(output), _matrix(x), c_long(len(x)))
        return output


class CompiledRunner:
    """The model's linear layers must be PackedLinear. Within a KV block, the C step uses a layout of its own.

    A step evicts Python from the CPU's caches, which makes each call to torch slow. So buffers are kept between steps.
    """

    def __init__(self, model: Model, state: DeviceState) -> None:
        shape, lm_head = model.shape, _packed(model.lm_head)
        self._model, self._state, self._library = model, state, lm_head.library
        self._model_struct = _Model(
            *(shape.layers, shape.vocab, shape.hidden, shape.intermediate, shape.heads, shape.kv_heads, shape.head_dim),
            state.block_tables.stride(0),
            shape.norm_eps,
            (_Layer * shape.layers)(*map(_layer_struct, model.layers)),
            lm_head.struct,
            *map(_address, (model.embed_tokens, model.norm, model.cos_sin_cache)),
            *map(_address, (state.kv_cache, state.block_tables, state.sampling_params, state.last_tokens)),
        )
        self._allocate(1, 1)

    def forward(self, batch: ForwardBatch) -> Tensor:
        num_tokens, num_samples = len(batch.tokens), len(batch.logits_indices)
        if num_tokens > self._max_tokens or num_samples > self._max_samples:
            self._allocate(max(num_tokens, self._max_tokens), max(num_samples, self._max_samples))
        if batch.tokens.max() >= self._model.shape.vocab or batch.positions.max() >= self._model.shape.max_context:
            raise IndexError("a token or a position is out of the model's range")
        self._batch_struct.num_tokens, self._batch_struct.num_samples = num_tokens, num_samples
        self._inputs = [np.ascontiguousarray(getattr(batch, name), np.int64) for name in _BATCH_ARRAYS]
        for name, array in zip(_BATCH_ARRAYS, self._inputs, strict=True):
            setattr(self._batch_struct, name, array.ctypes.data)
        self._library.forward(byref(self._model_struct), byref(self._batch_struct))
        return self._activations["hidden_states"][:num_tokens]

    def sample(self, batch: ForwardBatch, hidden_states: Tensor) -> Tensor:
        self._library.sample(byref(self._model_struct), byref(self._batch_struct))
        return self._sampled[: len(batch.logits_indices)]

    def _allocate(self, max_tokens: int, max_samples: int) -> None:
        shape, self._max_tokens, self._max_samples = self._model.shape, max_tokens, max_samples
        self._activations = {
            "residual": _empty_matrix(max_tokens, shape.hidden),
            "hidden_states": _empty_matrix(max_tokens, shape.hidden),
            "qkv": _empty_matrix(max_tokens, (shape.heads + 2 * shape.kv_heads) * shape.head_dim),
            "attention_output": _empty_matrix(max_tokens, shape.heads * shape.head_dim),
            "gate_up": _empty_matrix(max_tokens, 2 * shape.intermediate),
            "logits": _empty_matrix(max_samples, shape.vocab),
        }
        self._tiles = torch.empty((max_tokens * shape.group, 2), dtype=torch.int64)
        self._sampled = torch.empty(max_samples, dtype=torch.int32)
        matrices = {name: _matrix(tensor) for name, tensor in self._activations.items()}
        self._batch_struct = _Batch(**matrices, tiles=_address(self._tiles), sampled=_address(self._sampled))


def _empty_matrix(rows: int, width: int) -> Tensor:
    """Rows have room for whole panels, and one more cache line so that they do not all map to the same cache sets."""
    return torch.empty(rows, width + -width % _MAX_PANEL + _CACHE_LINE // 4)[:, :width]


def _layer_struct(layer: Layer) -> _Layer:
    norms = (layer.input_layernorm, layer.qk_norm, layer.post_attention_layernorm)
    linears = (layer.qkv_proj, layer.o_proj, layer.gate_up_proj, layer.down_proj)
    return _Layer(*map(_address, norms), *(_packed(linear).struct for linear in linears))


def _packed(linear: Linear) -> PackedLinear:
    assert isinstance(linear, PackedLinear)
    return linear


def _matrix(tensor: Tensor) -> _Matrix:
    return _Matrix(tensor.data_ptr(), tensor.stride(0))


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
