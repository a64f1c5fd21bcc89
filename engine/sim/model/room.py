"""Refuses a deployment that no server could hold, and so cannot be simulated."""

import math
from collections.abc import Iterator
from dataclasses import replace

from cbench.engine.core.config import LAYOUT_OPTIONS, EngineOptions
from cbench.engine.core.errors import DoesNotFit
from cbench.engine.core.footprint import token_bytes
from cbench.engine.core.wording import pluralize
from cbench.engine.sim.model.deployment import Deployment
from cbench.engine.sim.model.layout import Layout
from cbench.engine.sim.model.memory import ESTIMATE_ERROR, GIB, room_beside_weights, size_memory
from cbench.engine.sim.model.pools import lay_out_cache

MIN_CONTEXT = 1024  # a cache that cannot hold one request of this length is of no use
_MAX_GPUS = 64  # of a replica, in the search for one that fits


def check_room(deployment: Deployment, options: EngineOptions) -> None:
    """The error names the smallest layout with which this server would start."""
    _check_layout(deployment, options.model)
    gpu, name, gpus = deployment.gpu, options.model, deployment.layout.replica_gpus
    pools = lay_out_cache(deployment, options, 0)
    room, size = room_beside_weights(deployment, options.gpu_memory_utilization or 1), token_bytes(pools.specs)
    # Where only the sliding-window layers' part of --kv-tokens has no room, the server gets a warning instead.
    full_size = token_bytes([spec for spec in deployment.cache_specs if not spec.span])
    if options.kv_tokens and 0 < room_beside_weights(deployment) < options.kv_tokens * full_size:
        sizing = size_memory(deployment, options)
        most = max(int((sizing.cache_bytes + sizing.spare_bytes) / size), 0)
        raise DoesNotFit(
            f"--kv-tokens {options.kv_tokens:,} does not fit on {gpus} × {gpu.name} beside {name}; at most {most:,} do"
        )
    if room >= size * min(options.kv_tokens or MIN_CONTEXT, MIN_CONTEXT):
        return
    resized = (replace(deployment, layout=layout) for layout in _layouts(deployment))
    fitting = next((each.layout for each in resized if size_memory(each, options).cache_bytes >= ESTIMATE_ERROR), None)
    if room_beside_weights(deployment) > ESTIMATE_ERROR:
        remedy = "raise --gpu-memory-utilization"
    elif fitting:
        sizes = (f"--{name} {size}" for name in LAYOUT_OPTIONS if (size := getattr(fitting, name)) > 1)
        remedy = f"the smallest that fits is {' '.join(sizes) or '--tp 1'}"
    else:
        remedy = f"it does not fit on {_MAX_GPUS} either; try --quantization or a larger GPU"
    share = f"{options.gpu_memory_utilization:g} of " if options.gpu_memory_utilization else ""
    raise DoesNotFit(
        f"--model {name} does not fit on {gpus} × {gpu.name}: {deployment.weight_bytes / GIB:.0f} GiB of weights on "
        f"each leave no room for a KV cache in {share}{gpu.memory_mib / 1024:.0f} GiB; {remedy}"
    )


def _check_layout(deployment: Deployment, name: str) -> None:
    model, layout = deployment.model, deployment.layout
    if not model.splits_over(tp := layout.tp):
        sizes = (size for size in range(1, max(deployment.gpu.gpus_per_node, tp) + 1) if model.splits_over(size))
        raise DoesNotFit(
            f"--tp {tp} cannot split the {model.unsplit_heads(tp)} of {name}; use one of {', '.join(map(str, sizes))}"
        )
    if layout.ep > (count := min((experts.count for experts, _ in model.experts), default=1)):
        has = f"{count} experts" if model.experts else "no experts"
        raise DoesNotFit(f"--ep {layout.ep} divides whole experts among GPUs, and {name} has {has}")
    if layout.replica_gpus % layout.ep:
        gpus, ep = layout.replica_gpus, layout.ep
        remedy = f"add --dp {ep} or --tp {ep}" if gpus == 1 else f"--ep {gpus} would"
        raise DoesNotFit(f"--ep {ep} does not divide the {pluralize(gpus, 'GPU')} of a replica; {remedy}")


def _layouts(deployment: Deployment) -> Iterator[Layout]:
    """From the fewest GPUs up. A model with experts spans nodes by data-parallel attention."""
    model, node = deployment.model, deployment.gpu.gpus_per_node
    for gpus in (*range(1, node), *range(node, _MAX_GPUS + 1, node)):
        if model.experts and (gpus > node or deployment.layout.dp > 1):
            tp = math.gcd(deployment.tp, gpus, node)
            yield Layout(tp, dp=gpus // tp, ep=min(gpus, *(experts.count for experts, _ in model.experts)))
        elif model.splits_over(gpus):
            yield Layout(gpus)
