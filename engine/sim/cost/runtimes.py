"""The servers that can be simulated: their default settings, and the constants fitted to their measurements."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files

import msgspec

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


class KernelCosts(msgspec.Struct, frozen=True):
    """Fitted constants that all runtimes share. A share is the part of the data sheet's rate that is reached."""

    bandwidth_share: float  # reading weights
    flops_share: float  # large matrix multiplications
    b200_flops_factor: float  # on top of that
    fp4_flops_factor: float
    fp4_bandwidth_factor: float
    quantize_layer_us: float  # quantizing the activations before each multiplication in FP8 or FP4
    roofline_sharpness: float  # p in (read^p + compute^p)^(1/p): 1 is no overlap of the two, infinity is full overlap
    dequantize_rows: float  # expanding a quantized weight to 16 bits costs as much as multiplying this many rows by it
    activation_passes: float  # trips of a token's hidden state through memory in a layer, for norms and residuals
    attention_flops_share: float
    fp8_attention_factor: float  # on top of that, for prompts with an FP8 KV cache on a GPU that multiplies in FP8
    decode_query_rows: float  # decode attention pads the query heads of a KV head to this many rows
    expert_flops_factor: float  # the experts' grouped multiplications against one large one
    weight_only_expert_factor: float  # on top of that, where their weights must be expanded first
    expert_read_width: float  # a GPU's slice of an expert that is this narrow is read at half the rate
    routing_spread: float  # n tokens touch as many experts as n^this would if routing were uniform
    moe_layer_us: float  # the router's and the permutations' small kernels
    moe_launch_factor: float  # kernels in an MoE layer against a dense one
    nvlink_share: float
    pcie_share: float
    one_shot_share: float


class RuntimeCosts(msgspec.Struct, frozen=True):
    """Fitted constants of one runtime."""

    matmul_factor: float  # its matrix multiplications' speed against the shared figure
    kv_bandwidth_share: float  # reading the KV cache
    fp8_kv_factor: float  # on top of that before the B200; at 0.5, an FP8 cache saves memory but no time
    layer_us: float  # the fixed time of a layer's kernels
    all_reduce_us: float  # latency, for each doubling of the GPUs
    launch_layer_us: float  # the host's time to launch a layer outside a CUDA graph
    sequence_us: float  # preparing inputs and sampling, for each sequence of a step
    host_sequence_us: float  # scheduling and detokenizing, which overlap with the step
    request_ms: float  # HTTP, and the way to the engine's process and back
    prompt_token_us: float  # tokenizing


class Constants(msgspec.Struct, frozen=True):
    kernels: KernelCosts
    runtimes: dict[str, RuntimeCosts]


@cache
def fitted_constants() -> Constants:
    """As benchmarks/accuracy.py wrote them."""
    return msgspec.json.decode(files("cbench.engine.sim.cost").joinpath("constants.json").read_bytes(), type=Constants)
