"""Refuses a deployment that no server could hold, and so cannot be simulated."""

from dataclasses import replace

from cbench.engine.core.config import EngineOptions
from cbench.engine.core.errors import DoesNotFit
from cbench.engine.core.footprint import token_bytes
from cbench.engine.sim.model.deployment import Deployment
from cbench.engine.sim.model.memory import ESTIMATE_ERROR, GIB, room_beside_weights, size_memory
from cbench.engine.sim.model.pools import lay_out_cache

MIN_CONTEXT = 1024  # a cache that cannot hold one request of this length is of no use


def check_room(deployment: Deployment, options: EngineOptions) -> None:
    """The error names the smallest --tp with which this server would start."""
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
    # Where only the sliding-window layers' part of --kv-tokens has no room, the server gets a warning instead.
    full_size = token_bytes([spec for spec in model.cache_specs(tp, deployment.kv_bytes) if not spec.span])
    if options.kv_tokens and 0 < room_beside_weights(deployment) < options.kv_tokens * full_size:
        sizing = size_memory(deployment, options)
        most = max(int((sizing.cache_bytes + sizing.spare_bytes) / size), 0)
        raise DoesNotFit(
            f"--kv-tokens {options.kv_tokens:,} does not fit on {tp} × {gpu.name} beside {name}; at most {most:,} do"
        )
    if room >= size * min(options.kv_tokens or MIN_CONTEXT, MIN_CONTEXT):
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
