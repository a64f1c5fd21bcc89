"""Sampling in torch: the eager path, and the reference for the Triton and C samplers.

Gumbel-max: the token is the argmax of logit / temperature + Gumbel noise. The noise is a hash of the request's seed,
the position and the token, so a response does not depend on the rest of its batch.
"""

import math

import torch
from torch import Tensor

_LOW_32 = 0xFFFFFFFF


def sample(logits: Tensor, params: Tensor, positions: Tensor, *, truncate: bool = True) -> Tensor:
    """`params` has a row of temperature, top-k, top-p and seed for each row of logits."""
    temperature, top_k, top_p, seed = params.T[:, :, None]
    scaled = logits.float() / torch.where(temperature > 0, temperature, 1).float()
    if truncate:
        scaled = scaled.masked_fill(scaled < _top_k_top_p_cutoff(scaled, top_k.long(), top_p.float()), -math.inf)
    key = _mix(_mix(seed.long()) + positions[:, None] & _LOW_32)
    bits = _mix(key ^ _mix(torch.arange(logits.shape[1], device=logits.device)))
    uniform = ((bits >> 9).float() + 0.5) * 2.0**-23
    return (scaled - (-uniform.log()).log() * (temperature > 0)).argmax(1)


def _top_k_top_p_cutoff(scaled: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Top-k first, then top-p of what is left. Tokens that tie with the last one kept are kept too."""
    vocab = scaled.shape[1]
    ordered = scaled.sort(descending=True).values
    kth = ordered.gather(1, torch.where(top_k > 0, top_k.clamp(max=vocab), vocab) - 1)
    probs = ordered.masked_fill(ordered < kth, -math.inf).softmax(1)
    kept = (probs.cumsum(1) - probs < top_p).sum(1, keepdim=True).clamp(min=1)
    return torch.where(top_p < 1, ordered.gather(1, kept - 1).maximum(kth), kth)


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finalizer."""
    x = (x ^ x >> 16) * 0x85EBCA6B & _LOW_32
    x = (x ^ x >> 13) * 0xC2B2AE35 & _LOW_32
    return x ^ x >> 16
