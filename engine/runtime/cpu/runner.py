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
        *_fields(c_long, "num_layers hidden intermediate heads kv_heads head_dim"),
        ("norm_eps", c_float),
        ("layers", ctypes.POINTER(_Layer)),
        *_fields(c_void_p, "norm cos_sin_cache kv_cache block_tables"),
        ("max_blocks", c_long),
    )


class _Batch(Structure):
    _fields_ = (
        ("num_tokens", c_long),
        *_fields(c_void_p, "positions slots"),
        *_fields(_Matrix, "residual hidden_states qkv attention_output gate_up"),
        ("tiles", c_void_p),
    )


class _Samples(Structure):
    _fields_ = (("logits", _Matrix), ("vocab", c_long), *_fields(c_void_p, "params positions tokens"))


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
        x, output = x.contiguous(), _activations(len(x), self.outputs)
        self.library.linear(byref(self.struct), _matrix(output), _matrix(x), c_long(len(x)))
        return output


class CompiledRunner:
    """The model's linear layers must be PackedLinear. Within a KV block, the C step uses a layout of its own."""

    def __init__(self, model: Model, state: DeviceState) -> None:
        self._model, self._state, self._library = model, state, _packed(model.lm_head).library
        self._last_tokens = state.last_tokens.numpy()
        shape = model.shape
        self._struct = _Model(
            *(shape.layers, shape.hidden, shape.intermediate, shape.heads, shape.kv_heads, shape.head_dim),
            shape.norm_eps,
            (_Layer * shape.layers)(*map(_layer_struct, model.layers)),
            *map(_address, (model.norm, model.cos_sin_cache, state.kv_cache, state.block_tables)),
            state.block_tables.stride(0),
        )

    def forward(self, batch: ForwardBatch) -> Tensor:
        shape, count = self._model.shape, len(batch.tokens)
        tokens = np.where(batch.tokens < 0, self._last_tokens[batch.slots], batch.tokens)
        residual = self._model.embed_tokens.index_select(0, torch.from_numpy(tokens)).float()
        hidden_states = _activations(count, shape.hidden)
        qkv = _activations(count, (shape.heads + 2 * shape.kv_heads) * shape.head_dim)
        attention_output = _activations(count, shape.heads * shape.head_dim)
        gate_up = _activations(count, 2 * shape.intermediate)
        tiles = np.empty((count * shape.group, 2), np.int64)
        positions, slots = (np.ascontiguousarray(array, np.int64) for array in (batch.positions, batch.slots))
        matrices = map(_matrix, (residual, hidden_states, qkv, attention_output, gate_up))
        struct = _Batch(count, positions.ctypes.data, slots.ctypes.data, *matrices, tiles.ctypes.data)
        self._library.forward(byref(self._struct), byref(struct))
        return hidden_states

    def sample(self, batch: ForwardBatch, hidden_states: Tensor) -> Tensor:
        rows = batch.logits_indices
        logits = self._model.lm_head(hidden_states.index_select(0, torch.from_numpy(rows)))
        params = self._state.host_sampling_params[batch.slots[rows]]
        tokens = sample(self._library, logits, params, batch.positions[rows])
        self._last_tokens[batch.output_slots] = tokens.numpy()
        return tokens


def sample(library: ctypes.CDLL, logits: Tensor, params: np.ndarray, positions: np.ndarray) -> Tensor:
    """As sampler.sample, but it overwrites the logits."""
    params, positions = np.ascontiguousarray(params, np.float64), np.ascontiguousarray(positions, np.int64)
    tokens = torch.empty(len(logits), dtype=torch.int32)
    struct = _Samples(_matrix(logits), logits.shape[1], params.ctypes.data, positions.ctypes.data, _address(tokens))
    library.sample(byref(struct), c_long(len(logits)))
    return tokens


def _activations(rows: int, width: int) -> Tensor:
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
