"""How each server lays out the cache of a model whose layers differ. All figures are for one GPU."""

import math
from collections import Counter
from dataclasses import dataclass, replace

from cbench.engine.core.config import BLOCK_SIZE, EngineOptions
from cbench.engine.core.footprint import CacheSpec, token_bytes
from cbench.engine.sim.model.deployment import Deployment
from cbench.engine.sim.model.layers.attention import CompressedAttention

_VLLM_ALIKE_COUNTS = 1.5  # kinds of layer whose counts are within this factor are all padded to the largest count
_VLLM_LATENT_BLOCK = 128  # latent attention's kernels need blocks of a multiple of so many tokens
_SGLANG_STATE_RATIO = 0.9  # the bytes of its pool of states, over those of its pool of tokens
_SGLANG_STATE_SLOTS = 5  # for each running request, with the prefix cache on
_SGLANG_COMPRESSED_PAGE = 256  # tokens, with compressed attention
_SGLANG_COMPRESSED_SEQS = 256  # its default batch there
_SGLANG_WINDOW_SLACK = 128  # a window's old tokens are freed only after so many


@dataclass(frozen=True)
class Pools:
    specs: list[CacheSpec]  # what a sequence takes of the pool that the scheduler shares out
    max_seqs: int
    fixed_bytes: float = 0.0  # of a second pool, in which each running sequence has its place
    state_block_bytes: int = 0  # vLLM's block, in a model with states


def lay_out_cache(deployment: Deployment, options: EngineOptions, cache_bytes: float) -> Pools:
    specs = deployment.cache_specs
    if deployment.runtime == "vllm":
        return _vllm(deployment, options, specs)
    if deployment.runtime == "sglang" and _state_bytes(specs):
        return _sglang_states(deployment, options, specs, cache_bytes)
    if deployment.runtime == "sglang" and _compressed(deployment):
        return _sglang_compressed(deployment, options, specs, cache_bytes)
    if deployment.runtime == "sglang" and any(spec.span for spec in specs):
        return _sglang_windows(deployment, options, specs, cache_bytes)
    return Pools(specs, deployment.max_seqs)


def _state_bytes(specs: list[CacheSpec]) -> int:
    return sum(spec.layers * spec.state_bytes for spec in specs)


def _batch_within(pool_bytes: float, sequence_bytes: float, max_seqs: int) -> int:
    return max(min(int(pool_bytes / sequence_bytes), max_seqs), 1)


def _vllm(deployment: Deployment, options: EngineOptions, specs: list[CacheSpec]) -> Pools:
    """All layers draw blocks from one pool. A block has a page for each layer of a group, and all groups are as large.

    So each kind of layer is padded to whole groups, and a state to a whole page. Where one kind has pages of several
    sizes, as with compressed attention, vLLM packs them, and wastes little.
    """
    kinds = Counter((spec.span, spec.is_chunked, not spec.token_bytes) for spec in specs)
    if len(kinds) == 1 or max(kinds.values()) > 1:
        return Pools(_with_copies(specs, options), deployment.max_seqs)
    counts = [spec.layers for spec in specs]
    group = max(counts) if max(counts) < _VLLM_ALIKE_COUNTS * min(counts) else min(counts)
    specs = [replace(spec, layers=group * math.ceil(spec.layers / group)) for spec in specs]
    widest, state = max(spec.token_bytes for spec in specs), max(spec.state_bytes for spec in specs)
    if not state:
        return Pools(specs, deployment.max_seqs)
    unit = _VLLM_LATENT_BLOCK if deployment.has_latent_attention else BLOCK_SIZE
    block_tokens = unit * math.ceil(state / (unit * widest))  # the attention layers' page grows to hold a state
    page = round(block_tokens * widest)
    specs = [replace(spec, block_tokens=block_tokens, state_bytes=spec.state_bytes and page) for spec in specs]
    return Pools(_with_copies(specs, options), deployment.max_seqs, state_block_bytes=group * page)


def _with_copies(specs: list[CacheSpec], options: EngineOptions) -> list[CacheSpec]:
    """With its prefix cache on, vLLM keeps the state at the last block's end beside the current one."""
    return [replace(spec, num_states=2) if options.prefix_cache and not spec.token_bytes else spec for spec in specs]


def _sglang_states(deployment: Deployment, options: EngineOptions, specs: list[CacheSpec], cache: float) -> Pools:
    """The states have a pool of their own, whose slots limit the running requests."""
    state, pool = _state_bytes(specs), cache * _SGLANG_STATE_RATIO / (1 + _SGLANG_STATE_RATIO)
    # The scheduler's pool pays nothing for a state. It must still know of one, since a prefix resumes only from a copy.
    specs = [replace(spec, state_bytes=min(spec.state_bytes, 1)) for spec in specs]
    if options.prefix_cache:
        pool = max(pool, _SGLANG_STATE_SLOTS * state)
        return Pools(specs, _batch_within(pool, _SGLANG_STATE_SLOTS * state, deployment.max_seqs), pool)
    max_seqs = deployment.max_seqs if options.max_seqs else _batch_within(pool, state, deployment.max_seqs)
    return Pools(specs, max_seqs, (max_seqs + 1) * state)


def _compressed(deployment: Deployment) -> list[tuple[int, CompressedAttention]]:
    groups = deployment.model.groups
    return [(group.layers, group.kind) for group in groups if isinstance(group.kind, CompressedAttention)]


def _sglang_compressed(deployment: Deployment, options: EngineOptions, specs: list[CacheSpec], cache: float) -> Pools:
    """Tokens wait for compression in rings: one for each page in a layer with an indexer, else one for a request."""
    waiting = {kind.waiting for _, kind in _compressed(deployment)}
    specs, request_bytes = [spec for spec in specs if replace(spec, layers=1) not in waiting], 0.0
    for layers, kind in _compressed(deployment):
        ring_bytes = kind.waiting.span * kind.waiting.token_bytes
        if kind.indexer:
            specs.append(CacheSpec(layers, ring_bytes / _SGLANG_COMPRESSED_PAGE, kind.window))
        else:
            request_bytes += layers * ring_bytes
    if not options.max_seqs:
        deployment = replace(deployment, max_seqs=min(deployment.max_seqs, _SGLANG_COMPRESSED_SEQS))
    pools = _sglang_windows(deployment, options, specs, cache)
    return replace(pools, fixed_bytes=pools.fixed_bytes + pools.max_seqs * request_bytes)


def _sglang_window_ratio(deployment: Deployment) -> float:
    """The tokens of the sliding-window layers' pool, over those of the other layers'."""
    if _compressed(deployment):
        return 0.1
    is_gemma3 = deployment.model.packaging.family.startswith("gemma3")
    return 1.0 if is_gemma3 and deployment.gpu.compute_capability == 9 else 0.8  # Hopper's kernel keeps all of it


def _sglang_windows(deployment: Deployment, options: EngineOptions, specs: list[CacheSpec], cache: float) -> Pools:
    """The sliding-window layers have a pool of their own. It is the other layers' pool that long sequences fill."""
    full, windowed = [spec for spec in specs if not spec.span], [spec for spec in specs if spec.span]
    ratio = _sglang_window_ratio(deployment) if token_bytes(full) else 1.0
    if options.prefix_cache or ratio == 1:
        shrunk = [CacheSpec(spec.layers, ratio * spec.token_bytes) for spec in windowed]
        return Pools([*full, *shrunk], deployment.max_seqs)
    # With no prefix cache, that pool holds a window for each request that may run, and two steps.
    window = sum(spec.layers * spec.token_bytes * (spec.span + _SGLANG_WINDOW_SLACK) for spec in windowed)
    steps = 2 * deployment.token_budget * token_bytes(windowed)
    usual_pool = cache / (1 + token_bytes(full) / (ratio * token_bytes(windowed)))
    fitting = _batch_within(usual_pool - steps, window, deployment.max_seqs)
    max_seqs = deployment.max_seqs if options.max_seqs else fitting
    return Pools(full, max_seqs, max_seqs * window + steps)
