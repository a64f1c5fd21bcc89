"""The servers that can be simulated: their default settings, and how they share out a GPU's memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from cbench.engine.sim.model.hardware import GPU


@dataclass(frozen=True)
class Runtime:
    title: str
    costs: str  # the runtime whose fitted costs apply
    defaults: Mapping[str, int | str] = field(default_factory=dict)  # engine options
    large_gpu_defaults: Mapping[str, int] = field(default_factory=dict)
    graph_tokens: int = 0  # the largest step with prefill that still runs as a CUDA graph
    memory_share: float = 0.9  # of the GPU's memory, for weights, activations and KV cache
    kv_share: float = 1.0  # of what is then left, for the KV cache
    logit_bytes: int = 36  # the sampler's peak for each logit of a full batch: vLLM sorts float32 copies
    budget_token_bytes: int = 0  # set aside for each token of the budget, whatever the model
    one_shot_tokens: int = 32  # the largest step whose all-reduce sends everything to every GPU

    def settings(self, gpu: GPU | None) -> Mapping[str, int | str]:
        is_large = gpu is not None and gpu.memory_mib >= 70 * 1024 and "A100" not in gpu.name  # vLLM's rule
        return {**self.defaults, **(self.large_gpu_defaults if is_large else {})}


RUNTIMES = {
    # No measurement of the bundled engine on a GPU exists, so it borrows vLLM's costs.
    "cbench": Runtime("cbench", "vllm", graph_tokens=512),
    "vllm": Runtime(
        "vLLM",
        "vllm",
        {"token_budget": 2048, "max_seqs": 256},
        {"token_budget": 8192, "max_seqs": 1024},
        graph_tokens=512,
    ),
    "sglang": Runtime(
        "SGLang",
        "sglang",
        {"token_budget": 2048, "max_seqs": 2048, "prefill": "first"},
        {"token_budget": 8192},
        memory_share=0.98,
        logit_bytes=8,
        budget_token_bytes=3 << 19,
    ),
    "trtllm": Runtime(
        "TensorRT-LLM",
        "trtllm",
        {"token_budget": 8192, "max_seqs": 2048, "on_full": "wait"},
        memory_share=1.0,
        kv_share=0.9,
        logit_bytes=8,
        one_shot_tokens=128,
    ),
}
