"""Translates the flags of vLLM's random-mm dataset into a workload's `images`."""

import ast
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from cbench.harness.errors import BadInput
from cbench.harness.options.vllm_flags import VllmFlags

_DEFAULT_BUCKETS, _DEFAULT_LIMIT = "{(256, 256, 1): 0.5, (720, 1280, 1): 0.5}", 255
_UNREADABLE = (ValueError, SyntaxError, TypeError, AttributeError, RecursionError, MemoryError)


def random_images(vllm: VllmFlags) -> dict[str, object]:
    base = 1 if vllm.random_mm_base_items_per_request is None else vllm.random_mm_base_items_per_request
    ratio, limit = vllm.random_mm_num_mm_items_range_ratio or 0, _limit(vllm.random_mm_limit_mm_per_prompt or "{}")
    fewest, most = math.floor(base * (1 - ratio)), min(math.ceil(base * (1 + ratio)), limit)
    if fewest > most:
        raise BadInput(f"--random-mm-limit-mm-per-prompt allows {limit} images, and every request has {fewest} or more")
    return {"count": {"min": fewest, "max": most}, "sizes": _sizes(vllm.random_mm_bucket_config or _DEFAULT_BUCKETS)}


def _literal(given: object) -> Any:
    return ast.literal_eval(given.strip()) if isinstance(given, str) else given


def _limit(given: str | Mapping[str, int]) -> int:
    with suppress(*_UNREADABLE):
        return int(_literal(given).get("image", _DEFAULT_LIMIT))
    raise BadInput("""--random-mm-limit-mm-per-prompt: write it like '{"image": 3, "video": 0}'""")


def _sizes(given: str) -> list[dict[str, float]]:
    """vLLM writes the height first."""
    with suppress(*_UNREADABLE):
        buckets = [(*_literal(bucket), share) for bucket, share in _literal(given).items() if share]
        if any(frames > 1 for _, _, frames, _ in buckets):
            raise BadInput("--random-mm-bucket-config: cbench sends no video; give each bucket 1 frame")
        if buckets:
            return [{"width": width, "height": height, "weight": share} for height, width, _, share in buckets]
    raise BadInput(f"--random-mm-bucket-config: write (height, width, 1): share, like '{_DEFAULT_BUCKETS}'")
