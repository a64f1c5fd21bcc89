"""The roofline model: a deployment's cost profile, from the bytes that a step moves and the FLOPs that it computes."""

import math
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from cbench.engine.sim.cost.constants import KernelCosts, RuntimeCosts
from cbench.engine.sim.cost.profile import Curve, Profile
from cbench.engine.sim.model.deployment import Deployment
from cbench.engine.sim.model.formats import Format
from cbench.engine.sim.model.layers.kind import CacheRead, Scan
from cbench.engine.sim.model.layers.mlp import Experts
from cbench.engine.sim.model.runtimes import RUNTIMES

Floats = NDArray[np.float64]
Reads = list[tuple[int, CacheRead]]  # each with the number of times that it happens
Scans = list[tuple[int, Scan]]

_TOKEN_COUNTS = np.array([1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096, 16_384, 65_536.0])
_SAMPLE_COUNTS = np.array([1, 64, 128, 256, 512, 1024, 4096.0])
_HOST_MS = 0.3  # assumed: it hides behind the step, so no measurement shows it
_SWAP_SHARE = 0.7  # assumed, of the PCIe bandwidth
_STREAM_PASSES = 6  # attention and the MLP each read a further residual stream twice, and write it once


def estimate_profile(deployment: Deployment, kernels: KernelCosts, runtime: RuntimeCosts) -> Profile:
    model, tp = deployment.model, deployment.tp
    roofline = _Roofline(deployment, kernels, runtime)
    moe_layers = sum(group.layers for _, group in model.experts)
    kernel_layers = sum(group.layers * group.kind.stages for group in model.groups) / 2
    reads = [(group.layers, read) for group in model.groups for read in group.kind.reads(tp, deployment.kv_bytes)]
    scans = [(group.layers, scan) for group in model.groups for scan in group.kind.scans(tp)]

    # A profile has one window, the longest. A shorter one is priced as if it were always full.
    window = max((read.span for _, read in reads), default=0)
    whole = [(layers, read) for layers, read in reads if not read.span]
    windowed = [(layers, read) for layers, read in reads if 0 < read.span == window]
    short = [(layers * read.span, read) for layers, read in reads if 0 < read.span < window]

    tokens = _TOKEN_COUNTS
    tokens_ms = (
        roofline.layers_ms(tokens)
        + roofline.elementwise_ms(tokens)
        + roofline.all_reduce_ms(tokens)
        + tokens * (roofline.attention_pair_ms(short) + roofline.scan_token_ms(scans))
    )
    layer_us = runtime.layer_us + (kernels.quantize_layer_us if roofline.quantizes_activations else 0)
    head_ms = roofline.matmul_ms(model.head_parameters / tp, _SAMPLE_COUNTS, model.head_format)
    return Profile(
        step_ms=1e-3 * (kernel_layers * layer_us + moe_layers * kernels.moe_layer_us),
        tokens_ms=_curve(tokens, tokens_ms),
        samples_ms=_curve(_SAMPLE_COUNTS, head_ms),
        sequence_ms=1e-3 * runtime.sequence_us + roofline.context_token_ms(short) + roofline.state_ms(scans),
        context_token_ms=roofline.context_token_ms(whole),
        attention_pair_ms=roofline.attention_pair_ms(whole),
        window_tokens=window,
        window_token_ms=roofline.context_token_ms(windowed),
        window_pair_ms=roofline.attention_pair_ms(windowed),
        launch_ms=1e-3 * runtime.launch_layer_us * (kernel_layers + moe_layers * (kernels.moe_launch_factor - 1)),
        graph_tokens=deployment.graph_tokens,
        swap_gb_ms=1e3 / (deployment.layout.replica_gpus * deployment.gpu.pcie_gb_per_s * _SWAP_SHARE),
        host_ms=_HOST_MS,
        host_sequence_ms=1e-3 * runtime.host_sequence_us,
        request_ms=runtime.request_ms,
        prompt_token_ms=1e-3 * runtime.prompt_token_us,
        overlap=True,
    )


def _curve(counts: Floats, times_ms: Floats) -> Curve:
    return list(zip(counts.astype(int).tolist(), np.maximum.accumulate(times_ms).tolist(), strict=True))


class _Roofline:
    """The times of one GPU's part of a step. With tensor parallelism all GPUs do the same at once."""

    def __init__(self, deployment: Deployment, kernels: KernelCosts, runtime: RuntimeCosts) -> None:
        self._deployment, self._kernels, self._runtime = deployment, kernels, runtime
        self._gpu, self._model, self._tp = deployment.gpu, deployment.model, deployment.tp
        self._byte_ms = 1e-6 / self._gpu.memory_gb_per_s
        self._generation_factor = kernels.b200_flops_factor if self._gpu.efficiency_of == "b200" else 1.0
        dense = self._model.dense_format
        self.quantizes_activations = dense.name != "none" and self._native_tflops(dense) is not None

    def layers_ms(self, tokens: Floats) -> Floats:
        """The multiplications by the layers' weights."""
        model = self._model
        parameters = defaultdict[tuple[Experts | None, Format], float](float)
        for group in model.groups:
            for matrix, format in group.weights(model.hidden, self._tp):
                experts = group.kind if isinstance(group.kind, Experts) and matrix.part == "routed experts" else None
                # A router keeps 16 bits, but `moe_layer_us` was fitted to what it costs beyond the dense format.
                parameters[experts, model.dense_format if matrix.part == "router" else format] += matrix.parameters
        times_ms = (
            self._experts_ms(experts, count, tokens, format) if experts else self.matmul_ms(count, tokens, format)
            for (experts, format), count in parameters.items()
        )
        return sum(times_ms, np.zeros_like(tokens))

    def matmul_ms(self, parameters: float, tokens: Floats, format: Format) -> Floats:
        read_ms = parameters * self._weight_ms(format)
        return self._overlapped(read_ms, 2 * parameters * tokens * self._flop_ms(format))

    def _experts_ms(self, experts: Experts, parameters: float, tokens: Floats, format: Format) -> Floats:
        """A step reads only the experts that its tokens are routed to, and each token is computed by its top k."""
        kernels, active = self._kernels, experts.per_token / experts.count
        touched = 1 - (1 - active) ** (tokens**kernels.routing_spread)
        width = experts.width / self._tp
        read_ms = parameters * touched * self._weight_ms(format) * (1 + kernels.expert_read_width / width)
        compute_ms = 2 * parameters * active * tokens * self._flop_ms(format) / kernels.expert_flops_factor
        if not self._native_tflops(format):
            compute_ms = compute_ms / kernels.weight_only_expert_factor
        return self._overlapped(read_ms, compute_ms)

    def elementwise_ms(self, tokens: Floats) -> Floats:
        """Norms and residuals, which tensor parallelism does not split."""
        model = self._model
        passes = self._kernels.activation_passes + _STREAM_PASSES * (model.residual_streams - 1)
        return tokens * model.layers * 2 * model.hidden * passes * self._byte_ms

    def all_reduce_ms(self, tokens: Floats) -> Floats:
        """Two in each layer. A ring moves 2(n-1)/n of the data over a link; small steps send all of it to each peer."""
        gpu, kernels, tp = self._gpu, self._kernels, self._tp
        copy_ms = 2 * self._model.hidden * 1e-6 / (gpu.nvlink_gb_per_s or gpu.pcie_gb_per_s)
        link_share = kernels.nvlink_share if gpu.nvlink_gb_per_s else kernels.pcie_share
        ring_ms = tokens * 2 * (tp - 1) / tp * copy_ms / link_share
        one_shot_tokens = np.minimum(tokens, RUNTIMES[self._deployment.runtime].one_shot_tokens)
        one_shot_ms = one_shot_tokens * (tp - 1) * copy_ms / kernels.one_shot_share
        latency_ms = 1e-3 * self._runtime.all_reduce_us * math.log2(tp)
        return 2 * self._model.layers * (latency_ms + np.maximum(ring_ms, one_shot_ms))

    def context_token_ms(self, reads: Reads) -> float:
        """For a decode to attend to one cached token."""
        return sum(count * read.keys_per_token * self._decode_key_ms(read) for count, read in reads)

    def attention_pair_ms(self, reads: Reads) -> float:
        """For one query of a prompt and one token before it."""
        return sum(count * read.keys_per_token * self._prefill_key_ms(read) for count, read in reads)

    def state_ms(self, scans: Scans) -> float:
        """To read and write one sequence's states."""
        return sum(layers * 2 * scan.state_bytes for layers, scan in scans) * self._cache_byte_ms()

    def scan_token_ms(self, scans: Scans) -> float:
        byte_ms, flop_ms = self._cache_byte_ms(), self._attention_flop_ms()
        times_ms = (n * self._overlapped(scan.token_bytes * byte_ms, scan.token_flops * flop_ms) for n, scan in scans)
        return float(sum(times_ms))

    def _decode_key_ms(self, read: CacheRead) -> float:
        read_ms = read.token_bytes * self._cache_byte_ms()
        if read.is_fp8 and self._gpu.efficiency_of != "b200":
            read_ms /= self._runtime.fp8_kv_factor
        return float(self._overlapped(read_ms, self._decode_flops(read) * self._attention_flop_ms()))

    def _prefill_key_ms(self, read: CacheRead) -> float:
        flops = self._decode_flops(read) if read.is_gathered else 2 * read.heads * read.prefill_width
        speedup = self._kernels.fp8_attention_factor if read.is_fp8 and self._gpu.fp8_tflops else 1
        return flops * self._attention_flop_ms() / speedup

    def _decode_flops(self, read: CacheRead) -> float:
        return 2 * max(read.heads, read.kv_heads * self._kernels.decode_query_rows) * read.decode_width

    def _cache_byte_ms(self) -> float:
        return self._byte_ms / self._runtime.kv_bandwidth_share

    def _native_tflops(self, format: Format) -> float | None:
        """None where only the weights are quantized, by the checkpoint's choice or for want of such a GPU."""
        gpu = self._gpu
        fp4_tflops = gpu.fp4_tflops and gpu.fp4_tflops * self._kernels.fp4_flops_factor
        mxfp4_tflops = gpu.fp4_tflops and gpu.fp8_tflops  # its activations are FP8
        rates = {"none": gpu.bf16_tflops, "fp8": gpu.fp8_tflops, "fp4": fp4_tflops, "mxfp4": mxfp4_tflops}
        return None if format.is_weight_only else rates.get(format.name)

    def _flop_ms(self, format: Format) -> float:
        share = self._kernels.flops_share * self._generation_factor * self._runtime.matmul_factor
        tflops = self._native_tflops(format) or self._gpu.bf16_tflops
        return 1e-9 / (tflops * min(share, 1.0))

    def _attention_flop_ms(self) -> float:
        return 1e-9 / (self._gpu.bf16_tflops * self._kernels.attention_flops_share * self._generation_factor)

    def _weight_ms(self, format: Format) -> float:
        read_ms = format.weight_bytes * self._byte_ms / self._kernels.bandwidth_share
        if self._native_tflops(format):
            return read_ms / (self._kernels.fp4_bandwidth_factor if format.name == "fp4" else 1)
        return float(self._overlapped(read_ms, 2 * self._kernels.dequantize_rows * self._flop_ms(format)))

    def _overlapped(self, read_ms: Floats | float, compute_ms: Floats | float) -> Floats:
        """A roofline with a rounded knee: kernels never hide all of one behind the other."""
        power = self._kernels.roofline_sharpness
        return np.asarray((read_ms**power + compute_ms**power) ** (1 / power))
