"""One copy of a model on its GPUs, and the KV cache that fits beside it."""

from dataclasses import dataclass, replace

from cbench.engine.core.config import BLOCK_SIZE
from cbench.engine.core.errors import DoesNotFit
from cbench.engine.core.footprint import CacheSpec, token_bytes
from cbench.engine.sim.model.hardware import GPU
from cbench.engine.sim.model.layout import Layout
from cbench.engine.sim.model.models import Architecture
from cbench.engine.sim.model.runtimes import RUNTIMES

GIB = 1 << 30
MAX_KV_TOKENS = 1 << 26
MIN_KV_TOKENS = 1024

_CONTEXT_BYTES = 0.45 * GIB  # the CUDA context and library workspaces
_NCCL_BYTES = 1.0 * GIB


@dataclass(frozen=True)
class Deployment:
    gpu: GPU
    model: Architecture
    runtime: str
    layout: Layout
    quantization: str
    kv_bytes: int  # for each value
    token_budget: int
    max_seqs: int
    memory_share: float | None = None

    @property
    def tp(self) -> int:
        return self.layout.tp

    @property
    def cache(self) -> list[CacheSpec]:
        """What the layers store on each GPU."""
        return self.model.cache_specs(self.tp, self.kv_bytes)

    def default_kv_tokens(self) -> int:
        """What the runtime gives the cache when it starts."""
        runtime = RUNTIMES[self.runtime]
        return self._kv_tokens_in(runtime.kv_share * self._free_bytes(self.memory_share or runtime.memory_share))

    def max_kv_tokens(self) -> int:
        """With all of the GPU's memory."""
        return self._kv_tokens_in(self._free_bytes(1.0))

    def _free_bytes(self, memory_share: float) -> float:
        """As in vLLM's profiling run: less the weights, and the peak of a full step or of sampling a full batch."""
        model, runtime = self.model, RUNTIMES[self.runtime]
        width = model.mlp_width
        activations = self.token_budget * max(2 * (3 * width / self.tp + 5 * model.hidden), runtime.budget_token_bytes)
        sampler = runtime.logit_bytes * self.max_seqs * model.vocab
        reserved = max(activations, sampler) + _CONTEXT_BYTES + (_NCCL_BYTES if self.tp > 1 else 0)
        return memory_share * self.gpu.memory_mib * 2**20 - model.weight_bytes(self.tp) - reserved

    def _kv_tokens_in(self, free_bytes: float) -> int:
        """As if every attention layer kept them."""
        tokens = max(free_bytes, 0) / token_bytes(self.cache)
        return int(min(tokens, MAX_KV_TOKENS)) // BLOCK_SIZE * BLOCK_SIZE


def check_fit(deployment: Deployment, name: str, kv_tokens: int | None = None) -> None:
    """Refuse a deployment that the real server could not start, and name the smallest --tp that it could."""
    gpu, model, tp = deployment.gpu, deployment.model, deployment.tp
    if tp > gpu.gpus_per_node:
        raise DoesNotFit(f"--tp {tp} spans nodes of {gpu.gpus_per_node} GPUs, and only one node is modelled")
    sizes = [size for size in range(1, gpu.gpus_per_node + 1) if model.splits_over(size)]
    if tp not in sizes:
        raise DoesNotFit(
            f"--tp {tp} cannot split the {model.unsplit_heads(tp)} of {name}; use one of {', '.join(map(str, sizes))}"
        )
    capacity = deployment.max_kv_tokens()
    if kv_tokens and 0 < capacity < kv_tokens // BLOCK_SIZE * BLOCK_SIZE:
        raise DoesNotFit(
            f"--kv-tokens {kv_tokens:,} does not fit on {tp} × {gpu.name} beside {name}; at most {capacity:,} do"
        )
    if (kv_tokens and capacity) or deployment.default_kv_tokens() >= MIN_KV_TOKENS:
        return
    resized = (replace(deployment, layout=replace(deployment.layout, tp=size)) for size in sizes)
    fitting = [other.tp for other in resized if other.default_kv_tokens() >= MIN_KV_TOKENS]
    if fitting:
        remedy = f"the smallest that fits is --tp {fitting[0]}"
    else:
        remedy = f"it does not fit with --tp {sizes[-1]} either; try --quantization or a larger GPU"
    raise DoesNotFit(
        f"--model {name} does not fit on {tp} × {gpu.name}: {model.weight_bytes(tp) / GIB:.0f} GiB of weights on "
        f"each leave no room for a KV cache in {gpu.memory_mib / 1024:.0f} GiB; {remedy}"
    )
