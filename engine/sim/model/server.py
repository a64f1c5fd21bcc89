"""One description of a server on its GPUs. Both the simulation and the printed command are made from it."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace

from cbench.engine.core.config import BLOCK_SIZE, EngineOptions
from cbench.engine.core.footprint import longest_sequence, sequence_bytes, token_bytes
from cbench.engine.sim.model.deployment import Deployment
from cbench.engine.sim.model.gpu_memory import GpuMemory
from cbench.engine.sim.model.memory import (
    ESTIMATE_ERROR,
    GIB,
    Sizing,
    account_for,
    room_beside_weights,
    size_memory,
    step_bytes,
)
from cbench.engine.sim.model.pools import Pools, lay_out_cache
from cbench.engine.sim.model.refusals import Concern, setting_concerns
from cbench.engine.sim.model.room import MIN_CONTEXT, check_room

_MAX_KV_TOKENS = 1 << 26


class MeasuredTokens(int):
    """A value of --kv-tokens that a real server had, so that no estimate of the memory can doubt that it fits."""


@dataclass(frozen=True)
class Server:
    deployment: Deployment  # with the batch that the server really runs
    share: float | None
    pools: Pools
    kv_tokens: int
    max_context: int  # the longest that it can be started with
    memory: GpuMemory
    concerns: list[Concern]

    def said(self, kind: str) -> tuple[str, ...]:
        return tuple(concern.text for concern in self.concerns if concern.kind == kind)


def describe_server(deployment: Deployment, options: EngineOptions) -> Server:
    """`options` are the user's own. A limit that they leave open is chosen so that the server starts.

    One that would not start is still described, with the reasons. Only what no server could hold is an error.
    """
    check_room(deployment, options)
    sizing, concerns = size_memory(deployment, options), list(setting_concerns(deployment, options))
    pools = lay_out_cache(deployment, options, sizing.cache_bytes)
    if sizing.own_share:
        text = (
            f"{deployment.server.name}'s own share of the memory, {sizing.own_share:g}, leaves no room for a KV cache"
        )
        concerns.append(Concern("doubt", f"{text}, so it is simulated with --gpu-memory-utilization {sizing.share:g}."))
    if not options.max_seqs and (slots := _state_slots(options, pools, sizing, ESTIMATE_ERROR)) < deployment.max_seqs:
        text = f"{deployment.server.name} refuses its own --max-seqs {deployment.max_seqs} for lack of Mamba blocks"
        deployment = replace(deployment, max_seqs=max(slots, 1))
        sizing, pools = size_memory(deployment, options), replace(pools, max_seqs=deployment.max_seqs)
        concerns.append(Concern("note", f"{text}, so it is simulated with --max-seqs {deployment.max_seqs}."))

    available, least = sizing.cache_bytes - pools.fixed_bytes, _bytes_for(MIN_CONTEXT, deployment, pools)
    if options.kv_tokens:
        pool_bytes = options.kv_tokens * token_bytes(pools.specs)
        if not isinstance(options.kv_tokens, MeasuredTokens):
            spare = available + sizing.spare_bytes - pool_bytes
            concerns += _fit(deployment, f"--kv-tokens {options.kv_tokens:,}", spare)
    elif available < least:
        concerns += _fit(deployment, "a KV cache", available - least)
        pool_bytes = max(min(ESTIMATE_ERROR, room_beside_weights(deployment)), least)
        pools = lay_out_cache(deployment, options.model_copy(update={"max_seqs": None}), pool_bytes)
        concerns.append(Concern("note", f"It is simulated with {pool_bytes / GIB:.1f} GiB of KV cache on each GPU."))
    else:
        pool_bytes = available
    kv_tokens = options.kv_tokens or _tokens_in(pool_bytes, deployment, pools)
    kv_tokens -= kv_tokens % BLOCK_SIZE
    cache_bytes = kv_tokens * token_bytes(pools.specs) + pools.fixed_bytes
    memory = account_for(deployment, sizing, min(cache_bytes, room_beside_weights(deployment)))

    max_context = deployment.model.max_context
    if options.kv_tokens or available >= least:
        max_context = _longest_context(deployment, options, pools, kv_tokens)
        concerns += _cache_concerns(deployment, options, pools, sizing, max_context)
    deployment = replace(deployment, max_seqs=pools.max_seqs)
    return Server(deployment, sizing.share, pools, kv_tokens, max_context, memory, concerns)


def _tokens_in(pool_bytes: float, deployment: Deployment, pools: Pools) -> int:
    tokens = pool_bytes / token_bytes(pools.specs)
    if deployment.runtime == "cbench":  # it takes no more than a full batch can use
        tokens = min(tokens, deployment.max_seqs * (deployment.model.max_context + BLOCK_SIZE - 1))
    return int(min(tokens, _MAX_KV_TOKENS))


def _in_flight_tokens(deployment: Deployment) -> int:
    """vLLM plans a step while one runs, and at its start checks that a window can hold both."""
    return deployment.token_budget * (2 if deployment.runtime == "vllm" else 1)


def _bytes_for(context: int, deployment: Deployment, pools: Pools) -> float:
    return sequence_bytes(pools.specs, min(context, deployment.model.max_context), _in_flight_tokens(deployment))


def _longest_context(deployment: Deployment, options: EngineOptions, pools: Pools, kv_tokens: int) -> int:
    """The other servers start with any context, and refuse the requests that their cache cannot hold."""
    longest, size = deployment.model.max_context, token_bytes(pools.specs)
    if options.max_context or deployment.runtime != "vllm":
        return longest
    return max(longest_sequence(pools.specs, (kv_tokens + 1) * size, _in_flight_tokens(deployment), longest), 2)


def _state_slots(options: EngineOptions, pools: Pools, sizing: Sizing, error: float = 0) -> int:
    """vLLM captures its graphs with a Mamba block for each of --max-seqs. Any other server has slots enough."""
    estimate = max(sizing.cache_bytes - error, sizing.cache_bytes / 2)  # a small cache is not all taken for error
    cache_bytes = options.kv_tokens * token_bytes(pools.specs) if options.kv_tokens else estimate
    if pools.state_block_bytes and not options.eager and cache_bytes > 0:
        return int(cache_bytes // pools.state_block_bytes)
    return sys.maxsize


def _fit(deployment: Deployment, what: str, spare_bytes: float) -> Iterator[Concern]:
    name, amount = deployment.server.name, f"about {abs(spare_bytes) / GIB:.1f} GiB"
    error = f"the estimate's error of {ESTIMATE_ERROR / GIB:g} GiB"
    if spare_bytes < 0:
        within = f", which is within {error}" if -spare_bytes < ESTIMATE_ERROR else ""
        yield Concern("refusal", f"{name} has no room for {what}: each GPU is {amount} short{within}.")
    elif spare_bytes < ESTIMATE_ERROR:
        yield Concern("doubt", f"{name} has room for {what} with {amount} to spare, which is within {error}.")


def _cache_concerns(
    deployment: Deployment, options: EngineOptions, pools: Pools, sizing: Sizing, max_context: int
) -> Iterator[Concern]:
    name, model, is_vllm = deployment.server.name, deployment.model, deployment.runtime == "vllm"
    # A context that is left open needs room only for a short request, or is cut to the cache.
    context = min(options.max_context or MIN_CONTEXT, model.max_context)
    needed, what = _bytes_for(context, deployment, pools), f"one request of {context:,} tokens"
    if options.kv_tokens:  # its size is then no estimate
        pool_bytes = options.kv_tokens * token_bytes(pools.specs)
        if _bytes_for(2, deployment, pools) > pool_bytes:
            yield Concern("refusal", f"--kv-tokens {options.kv_tokens:,} cannot hold the states of even one request.")
        elif is_vllm and options.max_context and needed > pool_bytes:
            yield Concern("refusal", f"{name} refuses a context of {context:,} tokens that --kv-tokens cannot hold.")
    else:
        spare = sizing.cache_bytes - pools.fixed_bytes - needed
        if spare >= 0 or is_vllm:
            yield from _fit(deployment, what, spare)
        if max_context < model.max_context:
            text = f"{name} refuses the model's context of {model.max_context:,} tokens, which its cache cannot hold"
            yield Concern("note", f"{text}, so it is simulated with --max-context {max_context}.")
    if options.max_seqs and _state_slots(options, pools, sizing, ESTIMATE_ERROR) < deployment.max_seqs:
        slots = _state_slots(options, pools, sizing)
        text = (
            f"{name} needs a Mamba block for each of --max-seqs {deployment.max_seqs}, and its cache has about {slots}."
        )
        yield Concern("refusal" if slots < deployment.max_seqs else "doubt", text)
    if pools.max_seqs < deployment.max_seqs:
        yield Concern("note", f"{name} runs at most {pools.max_seqs} requests at once: its second pool holds no more.")
    # SGLang does not check that its share leaves room for a step.
    if deployment.runtime == "sglang" and not isinstance(options.kv_tokens, MeasuredTokens):
        yield from _fit(deployment, "a full step", sizing.reserve["activations"] - step_bytes(deployment))
