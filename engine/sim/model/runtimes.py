"""The servers that can be simulated, each at a named version: its default settings, and its CUDA graphs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from cbench.engine.sim.model.hardware import GPU


@dataclass(frozen=True)
class Runtime:
    title: str
    version: str  # whose source the defaults, the sizing of memory and the refusals follow
    costs: str  # the runtime whose fitted costs apply
    defaults: Mapping[str, int | str] = field(default_factory=dict)  # engine options
    larger_gpus: Mapping[int, Mapping[str, int]] = field(default_factory=dict)  # the defaults from so many GiB on
    # The largest step with prompt tokens that runs as a CUDA graph: on most GPUs, and on a B200.
    graph_tokens: tuple[float, float] = (0, 0)
    graph_tokens_per_sequence: float = math.inf  # of --max-seqs; it is a further limit on most GPUs
    logit_bytes: float = 8  # the sampler's peak, for each logit of a full batch
    # With it, vLLM takes this share of the memory and ignores its graphs. Without, it measures what is left after them.
    fixed_share: float | None = None
    one_shot_tokens: int = 32  # the largest step whose all-reduce sends everything to every GPU

    @property
    def name(self) -> str:
        return f"{self.title} {self.version}".strip()

    def settings(self, gpu: GPU) -> Mapping[str, int | str]:
        settings = dict(self.defaults)
        if self.title != "vLLM" or "A100" not in gpu.name:  # vLLM excepts it by name
            for gib, larger in self.larger_gpus.items():
                settings |= larger if gpu.memory_mib >= gib * 1024 else {}
        return settings


RUNTIMES = {
    # No measurement of the bundled engine on a GPU exists, so it borrows vLLM's costs.
    "cbench": Runtime("cbench", "", "vllm", graph_tokens=(math.inf, math.inf)),
    "vllm": Runtime(
        "vLLM",
        "0.36",
        "vllm",
        {"token_budget": 2048, "max_seqs": 256},
        {70: {"token_budget": 8192, "max_seqs": 1024}, 160: {"token_budget": 16_384}},
        graph_tokens=(512, 8192),
        graph_tokens_per_sequence=2,
        # The logits in 16 bits; in 32, their copy, probabilities and noise; and the top-k kernel's few rows.
        logit_bytes=2 + 3 * 4 + 0.5,
    ),
    "sglang": Runtime(
        "SGLang",
        "1.0",
        "sglang",
        {"token_budget": 2048, "max_seqs": 2048, "prefill": "first"},
        {20: {"token_budget": 4096}, 60: {"token_budget": 8192}, 160: {"token_budget": 16_384}},
        graph_tokens=(math.inf, math.inf),
    ),
    "trtllm": Runtime(
        "TensorRT-LLM", "", "trtllm", {"token_budget": 8192, "max_seqs": 2048, "on_full": "wait"}, one_shot_tokens=128
    ),
}

_VLLM_0_19 = replace(
    RUNTIMES["vllm"],
    version="0.19",
    larger_gpus={70: {"token_budget": 8192, "max_seqs": 1024}},
    graph_tokens=(512, 512),
    graph_tokens_per_sequence=math.inf,
    fixed_share=0.9,
)
# The versions that public measurements were made with, oldest first. Each also stands for those since the one before.
OLDER_RUNTIMES = {
    "vllm": [replace(_VLLM_0_19, version="0.12", logit_bytes=36), _VLLM_0_19],  # the first sorts copies of the logits
    "sglang": [replace(RUNTIMES["sglang"], version="0.5", graph_tokens=(0, 0))],
}


def find_runtime(name: str, version: str | None = None) -> Runtime:
    """By default, the version that is simulated. Another is one of `OLDER_RUNTIMES`, for a past measurement."""
    return next((older for older in OLDER_RUNTIMES.get(name, ()) if older.version == version), RUNTIMES[name])
