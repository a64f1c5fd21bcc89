"""The roofline model's constants, which are fitted to measurements of real servers."""

from functools import cache
from importlib.resources import files
from typing import NamedTuple

import msgspec

from cbench.engine.sim.model.hardware import GPU


class GpuFactors(NamedTuple):
    """What a GPU reaches of its data sheet, against what an H100 reaches of its own."""

    flops: float = 1.0
    attention_flops: float = 1.0
    bandwidth: float = 1.0
    latency: float = 1.0  # the time of small kernels


class KernelCosts(msgspec.Struct, frozen=True):
    """Fitted constants that all runtimes share. A share is the part of the data sheet's rate that is reached."""

    bandwidth_share: float  # reading weights
    flops_share: float  # large matrix multiplications
    b200_flops_factor: float  # on top of that
    b200_attention_factor: float  # the same, for attention
    b200_bandwidth_factor: float
    amd_flops_factor: float
    amd_bandwidth_factor: float
    amd_latency_factor: float  # on the fixed time of small kernels
    mi300_factor: float  # the speed of all kernels on an MI300X or MI325X, on top of those three
    fp4_flops_factor: float
    fp4_bandwidth_factor: float
    quantize_layer_us: float  # quantizing the activations before each multiplication in FP8 or FP4
    latent_layer_us: float  # the further small kernels of latent attention: its down-projections, norms and absorptions
    roofline_sharpness: float  # p in (read^p + compute^p)^(1/p): 1 is no overlap of the two, infinity is full overlap
    expert_sharpness: float  # the same, for the experts' grouped multiplications
    dequantize_rows: float  # expanding a quantized weight to 16 bits costs as much as multiplying this many rows by it
    expert_dequantize_rows: float  # the same, in the experts' kernels, which have only a few rows for each weight
    activation_passes: float  # trips of a token's hidden state through memory in a layer, for norms and residuals
    projection_passes: float  # the same, of the wider values between a layer's projections, which --tp splits
    attention_flops_share: float
    fp8_attention_factor: float  # on top of that, with an FP8 KV cache on a GPU that multiplies in FP8
    decode_query_rows: float  # decode attention pads the query heads of a KV head to this many rows
    expert_flops_factor: float  # the experts' grouped multiplications against one large one
    weight_only_expert_factor: float  # on top of that, where their weights must be expanded first
    expert_read_width: float  # a GPU's slice of an expert that is this narrow is read at half the rate
    routing_spread: float  # n tokens touch as many experts as n^this would if routing were uniform
    expert_skew: float  # the standard deviation of an expert's share of the tokens, over the mean share
    expert_row_passes: float  # trips through memory of a token's copy for one expert, to sort it and to add it up
    moe_launch_factor: float  # kernels in an MoE layer against a dense one
    whole_experts_us: float  # in each MoE layer, to pick out the tokens whose experts a GPU has
    nvlink_share: float
    pcie_share: float
    one_shot_share: float
    exchange_share: float  # of NVLink, in sending tokens to their experts and back
    network_share: float
    network_us: float  # an all-reduce's latency, for each doubling of the domains that it spans
    network_exchange_us: float  # what the network adds to the latency of each way to the experts

    def factors_of(self, gpu: GPU) -> GpuFactors:
        if gpu.vendor == "amd":
            speed = 1.0 if gpu.fp4_tflops else self.mi300_factor
            flops = speed * self.amd_flops_factor
            return GpuFactors(flops, flops, speed * self.amd_bandwidth_factor, self.amd_latency_factor / speed)
        if gpu.is_b200_class:
            return GpuFactors(self.b200_flops_factor, self.b200_attention_factor, self.b200_bandwidth_factor)
        return GpuFactors()


class RuntimeCosts(msgspec.Struct, frozen=True):
    """Fitted constants of one runtime."""

    matmul_factor: float  # its matrix multiplications' speed against the shared figure
    expert_factor: float  # the same, for its experts' kernels
    kv_bandwidth_share: float  # reading the KV cache
    fp8_kv_factor: float  # on top of that before the B200; at 0.5, an FP8 cache saves memory but no time
    layer_us: float  # the fixed time of a layer's kernels
    moe_layer_us: float  # and of the router's and the permutations' kernels
    all_reduce_us: float  # latency, for each doubling of the GPUs
    exchange_us: float  # latency of each way between data-parallel ranks and the experts
    draft_pass_us: float  # sampling a draft, and preparing the drafter's next pass
    draft_token_us: float  # accepting or rejecting one draft token
    launch_layer_us: float  # the host's time to launch a layer outside a CUDA graph
    latent_launch_factor: float  # on top of that, for a layer with latent attention
    sequence_us: float  # preparing inputs and sampling, for each sequence of a step
    host_sequence_us: float  # scheduling and detokenizing, which overlap with the step
    request_ms: float  # HTTP, and the way to the engine's process and back
    handover_ms: float  # from the prefill pool through the router to the decode pool, but for the KV cache's bytes
    prompt_token_us: float  # tokenizing


class Constants(msgspec.Struct, frozen=True):
    kernels: KernelCosts
    runtimes: dict[str, RuntimeCosts]  # with AMD's own engine, whose measurements inform the fit of its GPUs
    assumed: list[str] = []  # those that the measurements do not determine, and that stay near their guesses


@cache
def fitted_constants() -> Constants:
    """As benchmarks/accuracy.py wrote them."""
    return msgspec.json.decode(files("cbench.engine.sim.cost").joinpath("constants.json").read_bytes(), type=Constants)
