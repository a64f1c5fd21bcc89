"""One description of a server on its GPUs. Both the simulation and the printed command are made from it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from cbench.engine.core.config import BLOCK_SIZE, EngineOptions
from cbench.engine.core.errors import DoesNotFit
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

_MAX_KV_TOKENS = 1 << 26
_MIN_CONTEXT = 1024  # a cache that cannot hold one request of this length is of no use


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
    _check_room(deployment, options)
    sizing, concerns = size_memory(deployment, options), list(setting_concerns(deployment, options))
    pools = lay_out_cache(deployment, options, sizing.cache_bytes)
    if not options.max_seqs and (slots := _state_slots(options, pools, sizing, ESTIMATE_ERROR)) < deployment.max_seqs:
        deployment = replace(deployment, max_seqs=max(slots, 1))
        sizing, pools = size_memory(deployment, options), replace(pools, max_seqs=deployment.max_seqs)
        concerns.append(Concern("note", f"vLLM needs {_seqs(deployment)} or less for this model's Mamba cache."))

    available, least = sizing.cache_bytes - pools.fixed_bytes, _bytes_for(_MIN_CONTEXT, deployment, pools)
    if options.kv_tokens:
        pool_bytes = options.kv_tokens * token_bytes(pools.specs)
        concerns += _fit(deployment, f"--kv-tokens {options.kv_tokens:,}", available + sizing.spare_bytes - pool_bytes)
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
    if pools.max_seqs < deployment.max_seqs and options.max_seqs:
        concerns.append(
            Concern("note", f"{deployment.server.name} has room to run only {pools.max_seqs} requests at once.")
        )
    deployment = replace(deployment, max_seqs=pools.max_seqs)
    return Server(deployment, sizing.share, pools, kv_tokens, max_context, memory, concerns)


def _seqs(deployment: Deployment) -> str:
    return f"--max-seqs {deployment.max_seqs}"


def _tokens_in(pool_bytes: float, deployment: Deployment, pools: Pools) -> int:
    tokens = pool_bytes / token_bytes(pools.specs) if token_bytes(pools.specs) else _MAX_KV_TOKENS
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
    if options.max_context or deployment.runtime != "vllm" or not size:
        return longest
    return max(longest_sequence(pools.specs, (kv_tokens + 1) * size, _in_flight_tokens(deployment), longest), 2)


def _state_slots(options: EngineOptions, pools: Pools, sizing: Sizing, error: float = 0) -> int:
    """vLLM captures its graphs with a Mamba block for each of --max-seqs."""
    if not pools.state_block_bytes or options.eager:
        return _MAX_KV_TOKENS
    cache_bytes = options.kv_tokens * token_bytes(pools.specs) if options.kv_tokens else sizing.cache_bytes
    if not options.kv_tokens:
        cache_bytes = max(cache_bytes - error, cache_bytes / 2)
    return int(cache_bytes // pools.state_block_bytes) if cache_bytes > 0 else _MAX_KV_TOKENS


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
    context = min(options.max_context or _MIN_CONTEXT, model.max_context)
    needed, what = _bytes_for(context, deployment, pools), f"one request of {context:,} tokens"
    if options.kv_tokens:  # its size is then no estimate
        if is_vllm and options.max_context and needed > options.kv_tokens * token_bytes(pools.specs):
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
        text = f"{name} needs a Mamba block for each of {_seqs(deployment)}, and its cache has about {slots}."
        yield Concern("refusal" if slots < deployment.max_seqs else "doubt", text)
    if deployment.runtime == "sglang":  # it does not check that its share leaves room for a step
        yield from _fit(deployment, "a full step", sizing.reserve["activations"] - step_bytes(deployment))


def _check_room(deployment: Deployment, options: EngineOptions) -> None:
    """Refuses what no server could hold, and names the smallest --tp with which this one would start."""
    gpu, model, tp, name = deployment.gpu, deployment.model, deployment.tp, options.model
    if tp > gpu.gpus_per_node:
        raise DoesNotFit(f"--tp {tp} spans nodes of {gpu.gpus_per_node} GPUs, and only one node is modelled")
    sizes = [size for size in range(1, gpu.gpus_per_node + 1) if model.splits_over(size)]
    if tp not in sizes:
        raise DoesNotFit(
            f"--tp {tp} cannot split the {model.unsplit_heads(tp)} of {name}; use one of {', '.join(map(str, sizes))}"
        )
    pools = lay_out_cache(deployment, options, 0)
    room, size = room_beside_weights(deployment, options.gpu_memory_utilization or 1), token_bytes(pools.specs)
    if options.kv_tokens and 0 < room_beside_weights(deployment) < options.kv_tokens * size:
        sizing = size_memory(deployment, options)
        most = max(int((sizing.cache_bytes + sizing.spare_bytes) / size), 0)
        raise DoesNotFit(
            f"--kv-tokens {options.kv_tokens:,} does not fit on {tp} × {gpu.name} beside {name}; at most {most:,} do"
        )
    if room >= size * min(options.kv_tokens or _MIN_CONTEXT, _MIN_CONTEXT):
        return
    resized = (replace(deployment, layout=replace(deployment.layout, tp=other)) for other in sizes)
    fitting = [other.tp for other in resized if size_memory(other, options).cache_bytes >= ESTIMATE_ERROR]
    if room_beside_weights(deployment) > ESTIMATE_ERROR:
        remedy = "raise --gpu-memory-utilization"
    elif fitting:
        remedy = f"the smallest that fits is --tp {fitting[0]}"
    else:
        remedy = f"it does not fit with --tp {sizes[-1]} either; try --quantization or a larger GPU"
    share = f"{options.gpu_memory_utilization:g} of " if options.gpu_memory_utilization else ""
    raise DoesNotFit(
        f"--model {name} does not fit on {tp} × {gpu.name}: {deployment.weight_bytes / GIB:.0f} GiB of weights on "
        f"each leave no room for a KV cache in {share}{gpu.memory_mib / 1024:.0f} GiB; {remedy}"
    )
