"""Matrix products with a fixed weight."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from cbench.engine.runtime.model import Linear

_FLOAT32_ROUNDING = 2**-24


def plain_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    return lambda x: functional.linear(x, weight, bias)


def packed_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """For float32 on the CPU, whose BLAS repacks the weight at every call. For a few rows that is most of the time."""
    if _works(_sixteen_bit) and (weight.half() - weight).norm() <= _FLOAT32_ROUNDING * weight.norm():
        return _sixteen_bit(weight, bias)
    return (_thirty_two_bit if _works(_thirty_two_bit) else plain_linear)(weight, bias)


def can_pack() -> bool:
    return _works(_sixteen_bit) or _works(_thirty_two_bit)


def _sixteen_bit(weight: Tensor, bias: Tensor | None) -> Linear:
    """FBGEMM keeps the weight in 16 bits, as checkpoints do, and computes in 32. A decode reads half the bytes."""
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda x: multiply(x, packed)


def _thirty_two_bit(weight: Tensor, bias: Tensor | None) -> Linear:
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
