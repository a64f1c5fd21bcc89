"""Linear layers with weights packed by torch, for a machine on which the C step cannot be built."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from cbench.engine.runtime.model import Linear

_FLOAT32_ROUNDING = 2**-24


def _unpacked(weight: Tensor, bias: Tensor | None) -> Linear:
    return lambda x: functional.linear(x, weight, bias)


def packed_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """BLAS repacks a float32 weight at every call, which for a few rows is most of the time."""
    weight, bias = weight.float(), None if bias is None else bias.float()
    if _works(_fbgemm_fp16) and (weight.half() - weight).norm() <= _FLOAT32_ROUNDING * weight.norm():
        return _fbgemm_fp16(weight, bias)
    return (_mkldnn_fp32 if _works(_mkldnn_fp32) else _unpacked)(weight, bias)


def can_pack() -> bool:
    return _works(_fbgemm_fp16) or _works(_mkldnn_fp32)


def _fbgemm_fp16(weight: Tensor, bias: Tensor | None) -> Linear:
    """FBGEMM keeps the weight in 16 bits, as checkpoints do, and computes in 32. A decode reads half the bytes."""
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda x: multiply(x, packed)


def _mkldnn_fp32(weight: Tensor, bias: Tensor | None) -> Linear:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x, packed, bias, "none", [], "")


@cache
def _works(make: Callable[[Tensor, Tensor | None], Linear]) -> bool:
    """These operators are private to torch, and some builds lack them."""
    try:
        return bool(make(torch.eye(4), None)(torch.ones(2, 4)).eq(1).all())
    except (AttributeError, RuntimeError, NotImplementedError):
        return False
