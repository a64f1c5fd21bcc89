"""One copy of a model on its GPUs, with the settings that decide what a step costs."""

from dataclasses import dataclass, replace
from typing import Literal

from cbench.engine.core.footprint import CacheSpec
from cbench.engine.sim.model.hardware import GPU
from cbench.engine.sim.model.layers.attention import CompressedAttention, LatentAttention, SparseAttention
from cbench.engine.sim.model.layout import Layout
from cbench.engine.sim.model.models import Architecture
from cbench.engine.sim.model.runtimes import OLDER_RUNTIMES, Runtime, find_runtime

Pool = Literal["", "prefill", "decode"]  # empty where a replica does both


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
    checkpoint_quantization: str = "none"
    version: str | None = None  # of the runtime, for a measurement that was made with an older one
    drafter: str = "ngram"
    drafts: int = 0  # the tokens that each decode verifies beside its own, where their acceptance is assumed
    pool: Pool = ""

    @property
    def tp(self) -> int:
        return self.layout.tp

    @property
    def server(self) -> Runtime:
        return find_runtime(self.runtime, self.version)

    @property
    def weight_bytes(self) -> float:
        """On each GPU. An MTP drafter is one more of the model's layers, and an EAGLE head a dense one in 16 bits."""
        model, drafter_bytes = self.model, 0.0
        if self.has_drafter:
            is_mtp = self.drafter == "mtp"
            drafter_bytes = model.layer_bytes(self.layout) / model.layers if is_mtp else 24 * model.hidden**2 / self.tp
        return model.weight_bytes(self.layout) + drafter_bytes

    @property
    def has_drafter(self) -> bool:
        return self.drafts > 0 and self.drafter != "ngram"

    @property
    def cache_specs(self) -> list[CacheSpec]:
        """A drafter's layer stores what one of the model's layers with the longest reach does."""
        specs = self.model.cache_specs(self.tp, self.kv_bytes)
        longest = max(specs, key=lambda spec: (spec.token_bytes > 0, not spec.span, spec.span))
        return [replace(spec, layers=spec.layers + (self.has_drafter and spec is longest)) for spec in specs]

    @property
    def nodes(self) -> int:
        return self.layout.nodes(self.gpu.gpus_per_node)

    @property
    def has_wide_experts(self) -> bool:
        """Its ranks send tokens to whole experts on other nodes, for which servers have all-to-all kernels."""
        return self.layout.dp > 1 and self.layout.ep == self.layout.replica_gpus and self.nodes > 1

    @property
    def spare_experts(self) -> int:
        """The redundant copies that make the experts divide evenly over the GPUs."""
        return max((-experts.count % self.layout.ep for experts, _ in self.model.experts), default=0)

    @property
    def has_latent_attention(self) -> bool:
        kinds = (group.kind for group in self.model.groups)
        attentions = (kind.attention if isinstance(kind, SparseAttention) else kind for kind in kinds)
        return any(isinstance(kind, LatentAttention | CompressedAttention) for kind in attentions)

    @property
    def graph_tokens(self) -> int:
        """The largest step with prompt tokens that runs as a CUDA graph."""
        server = self.server
        if self.gpu.is_b200_class:
            return int(min(server.graph_tokens[1], self.token_budget))
        return int(min(server.graph_tokens[0], server.graph_tokens_per_sequence * self.max_seqs, self.token_budget))

    @property
    def measured_graph_tokens(self) -> int:
        """The same, without the larger graphs of versions that no measurement covers."""
        measured = (replace(self, version=older.version) for older in OLDER_RUNTIMES.get(self.runtime, ()))
        return min(each.graph_tokens for each in (self, *measured))
