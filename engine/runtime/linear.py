"""Matrix products with a fixed weight."""

import torch
from torch import Tensor
from torch.nn import functional

from engine.runtime.model import Linear


def plain_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    return lambda x: functional.linear(x, weight, bias)


def packed_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """The CPU's BLAS repacks the weight at every call, which for a few rows costs more than the product."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x, packed, bias, "none", [], "")


def can_pack() -> bool:
    """oneDNN's operators are private to torch, and some builds lack them."""
    try:
        return bool(packed_linear(torch.eye(4), None)(torch.ones(2, 4)).eq(1).all())
    except (AttributeError, RuntimeError, NotImplementedError):
        return False
