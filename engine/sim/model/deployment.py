"""One copy of a model on its GPUs, with the settings that decide what a step costs."""

from dataclasses import dataclass
from typing import Literal

from cbench.engine.sim.model.hardware import GPU
from cbench.engine.sim.model.layers.attention import CompressedAttention, LatentAttention, SparseAttention
from cbench.engine.sim.model.layout import Layout
from cbench.engine.sim.model.models import Architecture
from cbench.engine.sim.model.runtimes import Runtime, find_runtime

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
        """On each GPU."""
        return self.model.weight_bytes(self.tp)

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
