"""How each server divides a GPU's memory among the weights, its reserve and the KV cache. Figures are for one GPU."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from cbench.engine.core.config import EngineOptions
from cbench.engine.sim.model.deployment import Deployment
from cbench.engine.sim.model.gpu_memory import GpuMemory
from cbench.engine.sim.model.layers.mlp import Experts

MIB, GIB = 1 << 20, 1 << 30
ESTIMATE_ERROR = 1.5 * GIB  # how far a server's cache may be from our estimate; see benchmarks/kv_capacity.py

_DRIVER = 0.46 * GIB  # nvidia-smi counts it, and CUDA does not: an H100 has 79.65 GiB by one and 79.19 by the other
_CONTEXT = 0.6 * GIB  # assumed, as is the next: both are taken before a server first looks at the memory
_COMMUNICATOR = 1.0 * GIB  # NCCL's, with several GPUs
# In vLLM's start-up logs, these two are the same for every model.
_WORKSPACES = 0.35 * GIB  # of cuBLAS and the attention kernels, and the step's input buffers
_COLLECTIVES = 1.85 * GIB  # the buffers that all-reduce and all-gather take on first use
_VLLM_GRAPH = 1.2 * GIB / 51  # for each captured size. The default 51 sizes take about 1.2 GiB
_VLLM_MARGIN, _VLLM_MARGIN_OF_PEAK = 1.0 * GIB, 0.75  # it leaves the larger of these free
_SGLANG_MAX_SHARE = 0.95  # the most that public launch scripts give it
_TRTLLM_CACHE_SHARE = 0.9  # of the memory that is free after a full step


@dataclass(frozen=True)
class Sizing:
    """What a server would do with no --kv-tokens."""

    share: float | None  # as that server's flag takes it
    reserve: dict[str, float]
    cache_bytes: float  # negative if the rest does not fit
    spare_bytes: float = 0.0  # what a cache of a given size could take beyond that
    own_share: float | None = None  # the server's default, where that leaves no cache and `share` replaces it


def size_memory(deployment: Deployment, options: EngineOptions) -> Sizing:
    return _RULES[deployment.runtime](deployment, options)


def room_beside_weights(deployment: Deployment, share: float = 1.0) -> float:
    """No server could give the cache more."""
    return share * _visible(deployment) - deployment.weight_bytes


def account_for(deployment: Deployment, sizing: Sizing, cache_bytes: float) -> GpuMemory:
    """For a server that would not start, the reserve is cut to what the GPU has left."""
    total, weights, cache = deployment.gpu.memory_mib * MIB, round(deployment.weight_bytes), round(cache_bytes)
    left = total - weights - cache
    scale = min(left / sum(sizing.reserve.values()), 1)
    reserve = {name: int(size * scale) for name, size in sizing.reserve.items() if size > 0}
    return GpuMemory(total, weights, sum(reserve.values()), cache, left - sum(reserve.values()), reserve)


def step_bytes(deployment: Deployment) -> float:
    """The peak of a profiling run: a full step, and then sampling for a full batch."""
    rows = deployment.max_seqs * (1 + deployment.drafts)
    sampler = deployment.server.logit_bytes * rows * deployment.model.vocab
    return max(_activations(deployment, deployment.token_budget), sampler)


def _activations(deployment: Deployment, tokens: int) -> float:
    """The MLP's gate, up and product, beside the residual and the other copies of the hidden state, in 16 bits."""
    return 2 * tokens * (3 * deployment.model.mlp_width / deployment.tp + 5 * deployment.model.hidden)


def _image_tokens(deployment: Deployment) -> int:
    """vLLM encodes so many tokens of images in its profiling run, and keeps a cache of as many."""
    packaging = deployment.model.packaging
    return max(deployment.token_budget, packaging.images.item_tokens) if packaging.encoder else 0


def _encoder_activations(deployment: Deployment) -> float:
    """For each patch: an MLP four times as wide as the encoder, before and after its activation, and four copies."""
    packaging = deployment.model.packaging
    patches = _image_tokens(deployment) * packaging.images.patches_per_token
    return 2 * patches * packaging.encoder.hidden * (2 * 4 / deployment.tp + 4) if packaging.encoder else 0


def _workspaces(deployment: Deployment) -> float:
    """The experts' kernels keep two buffers with a row for each token and each expert that it is routed to.

    With data-parallel ranks, a GPU also has room to receive the tokens of all of them, and to send them back.
    """
    layout = deployment.layout

    def values(experts: Experts) -> float:
        width, hidden = experts.width / layout.expert_tp, experts.latent_dim or deployment.model.hidden
        rows = experts.per_token * max(layout.dp / layout.ep, 1)
        return rows * (max(2 * width, hidden) + max(width, hidden)) + (layout.dp > 1) * 2 * layout.dp * hidden

    widest = max((values(experts) for experts, _ in deployment.model.experts), default=0)
    return _WORKSPACES + 2 * deployment.token_budget * widest


def _visible(deployment: Deployment) -> float:
    return deployment.gpu.memory_mib * MIB - _DRIVER


def _free_at_start(deployment: Deployment) -> float:
    return _visible(deployment) - _CONTEXT - _at_start(deployment)["nccl"]


def _at_start(deployment: Deployment) -> dict[str, float]:
    return {"driver": _DRIVER + _CONTEXT, "nccl": _COMMUNICATOR * (deployment.layout.replica_gpus > 1)}


def _vllm(deployment: Deployment, options: EngineOptions) -> Sizing:
    """Its share covers all that it allocates after its first look at the memory."""
    server, visible, free = deployment.server, _visible(deployment), _free_at_start(deployment)
    peak = max(step_bytes(deployment), _encoder_activations(deployment))
    peak += 2 * _image_tokens(deployment) * deployment.model.hidden
    collectives = _COLLECTIVES * (deployment.layout.replica_gpus > 1)
    graphs = 0 if options.eager or server.fixed_share else _vllm_graphs(deployment)
    margin = 0 if server.fixed_share else max(_VLLM_MARGIN, _VLLM_MARGIN_OF_PEAK * peak)
    # The default is 1.0, but the margin then binds. This share gives the same cache, and older versions start with it.
    default = server.fixed_share or math.ceil(1000 * (free - _VLLM_MARGIN) / visible) / 1000
    share = options.gpu_memory_utilization or default
    taken = min(share * visible, free - margin)
    reserve = _at_start(deployment) | {"workspaces": _workspaces(deployment), "activations": peak, "graphs": graphs}
    reserve["nccl"] += collectives
    reserve["margin"] = margin if taken < share * visible else 0
    needs = deployment.weight_bytes + reserve["workspaces"] + collectives + peak + graphs
    return Sizing(share, reserve, taken - needs, free - taken)


def _vllm_graphs(deployment: Deployment) -> float:
    """It captures batches of 1, 2, 4, every 8 up to 256, and then every 16. They share one pool of activations."""
    largest = min(2 * deployment.max_seqs, 1024 if deployment.gpu.is_b200_class else 512, deployment.token_budget)
    sizes = 3 + min(largest, 256) // 8 + max(largest - 256, 0) // 16
    return sizes * _VLLM_GRAPH + _activations(deployment, deployment.graph_tokens)


def _sglang(deployment: Deployment, options: EngineOptions) -> Sizing:
    """Its share covers only the weights and the cache. It leaves the rest for a step, and measures nothing."""
    total_mib, free = deployment.gpu.memory_mib, _free_at_start(deployment)
    graphs_mib = 0 if options.eager else _sglang_graphs_mib(deployment, options)
    reserved_mib = _sglang_step_mib(deployment, options) + graphs_mib
    if total_mib > 60 * 1024:
        reserved_mib = max(reserved_mib, 10 * 1024)
    default = max(round((1 - reserved_mib / total_mib) * _sglang_image_factor(deployment), 3), 0.001)
    share, own_share = options.gpu_memory_utilization or default, None
    if not options.gpu_memory_utilization and share * free < deployment.weight_bytes + ESTIMATE_ERROR:
        needed = graphs_mib * MIB + step_bytes(deployment) + _workspaces(deployment) + 2 * ESTIMATE_ERROR
        most = min(math.floor(100 * (1 - needed / free)) / 100, _SGLANG_MAX_SHARE)
        if most * free > deployment.weight_bytes + ESTIMATE_ERROR:
            share, own_share = most, default
    graphs = min(graphs_mib * MIB, (1 - share) * free)
    reserve = _at_start(deployment) | {"graphs": graphs, "activations": (1 - share) * free - graphs}
    return Sizing(share, reserve, share * free - deployment.weight_bytes, own_share=own_share)


def _sglang_step_mib(deployment: Deployment, options: EngineOptions) -> float:
    """1.5 MiB for each token of all ranks, and padding for their graphs. A decode pool's steps have no prompts."""
    layout, batch = deployment.layout, _sglang_graph_batch(deployment, options)
    tokens = batch * (1 + deployment.drafts) if deployment.pool == "decode" else deployment.token_budget
    padding_mib = batch * layout.dp * (4.5 if batch > 300 else 3) if layout.dp > 1 else 0
    return 512 + 1.5 * max(tokens * layout.dp, 2048) + 128 * layout.replica_gpus + padding_mib


def _sglang_image_factor(deployment: Deployment) -> float:
    """It takes 5% less for an image encoder like ViT-L, and 10% less again for each further such size."""
    encoder = deployment.model.packaging.encoder
    if encoder is None:
        return 1.0
    size = encoder.layers * encoder.hidden**2 / (24 * 1024**2)
    return 0.95 * min(max(1 - 0.1 * (size - 1), 0.8), 1.05)


def _sglang_graph_batch(deployment: Deployment, options: EngineOptions) -> int:
    """The sequences of its largest decode graph. A prefill pool has none."""
    gib, is_wide = deployment.gpu.memory_mib / 1024, deployment.layout.replica_gpus >= 4
    by_gpu = {0: 8, 20: 160 if is_wide else 128, 60: 512 if is_wide else 256, 160: 512}
    batch = deployment.max_seqs if options.max_seqs else max(size for least, size in by_gpu.items() if gib >= least)
    return 0 if deployment.pool == "prefill" else batch


def _sglang_graphs_mib(deployment: Deployment, options: EngineOptions) -> float:
    """2 MiB for each sequence of its largest decode graph, and 8 MiB for each size of prefill graph."""
    batch, tokens = _sglang_graph_batch(deployment, options), deployment.graph_tokens * (deployment.pool != "decode")
    if tokens and deployment.has_latent_attention:
        return 2 * batch + 1536
    spacing = ((0, 32, 4), (32, 256, 16), (256, 512, 32), (512, 1024, 64), (1024, 4096, 256), (4096, tokens, 512))
    return 2 * batch + 8 * sum(max(min(tokens, last) - first, 0) // step for first, last, step in spacing)


def _trtllm(deployment: Deployment, options: EngineOptions) -> Sizing:
    """It has no share of the whole GPU: the cache takes a share of what is free after a full step."""
    reserve = _at_start(deployment) | {"workspaces": _workspaces(deployment), "activations": step_bytes(deployment)}
    return _of_free_memory(deployment, options, reserve, _TRTLLM_CACHE_SHARE)


def _cbench(deployment: Deployment, options: EngineOptions) -> Sizing:
    """As `engine/runtime/memory.py` does: the graphs' pool holds a second copy of a step's activations."""
    step, margin = step_bytes(deployment), max(GIB, _visible(deployment) / 25)
    reserve = _at_start(deployment) | {"activations": step, "graphs": step, "margin": margin}
    return _of_free_memory(deployment, options, reserve, 1.0)


def _of_free_memory(deployment: Deployment, options: EngineOptions, reserve: dict[str, float], part: float) -> Sizing:
    share = options.gpu_memory_utilization
    free = deployment.gpu.memory_mib * MIB - deployment.weight_bytes - sum(reserve.values())
    cache = free - (1 - share) * _visible(deployment) if share else min(part * free, free)
    return Sizing(share, reserve, cache, free - cache)


_RULES: dict[str, Callable[[Deployment, EngineOptions], Sizing]] = {
    "vllm": _vllm,
    "sglang": _sglang,
    "trtllm": _trtllm,
    "cbench": _cbench,
}
