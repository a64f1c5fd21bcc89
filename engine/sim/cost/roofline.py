"""The roofline model: a deployment's cost profile, from the bytes that a step moves and the FLOPs that it computes."""

import math

import numpy as np
from numpy.typing import NDArray

from cbench.engine.sim.cost.constants import KernelCosts, RuntimeCosts
from cbench.engine.sim.cost.profile import Curve, Profile
from cbench.engine.sim.model.deployment import WEIGHT_BYTES, Deployment
from cbench.engine.sim.model.runtimes import RUNTIMES

Floats = NDArray[np.float64]

_TOKEN_COUNTS = np.array([1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096, 16_384, 65_536.0])
_SAMPLE_COUNTS = np.array([1, 64, 128, 256, 512, 1024, 4096.0])
_HOST_MS = 0.3  # assumed: it hides behind the step, so no measurement shows it
_SWAP_SHARE = 0.7  # assumed, of the PCIe bandwidth


def estimate_profile(deployment: Deployment, kernels: KernelCosts, runtime: RuntimeCosts) -> Profile:
    model, tp = deployment.model, deployment.tp
    roofline = _Roofline(deployment, kernels, runtime)
    moe_layers = model.experts.layers if model.experts else 0
    full_layers = model.layers - model.window_layers
    tokens = _TOKEN_COUNTS
    tokens_ms = (
        roofline.matmul_ms(model.dense_parameters(tp), tokens, deployment.dense_quantization)
        + roofline.experts_ms(tokens)
        + roofline.elementwise_ms(tokens)
        + roofline.all_reduce_ms(tokens)
    )
    layer_us = runtime.layer_us + (kernels.quantize_layer_us if roofline.quantizes_activations else 0)
    return Profile(
        step_ms=1e-3 * (model.layers * layer_us + moe_layers * kernels.moe_layer_us),
        tokens_ms=_curve(tokens, tokens_ms),
        samples_ms=_curve(_SAMPLE_COUNTS, roofline.matmul_ms(model.head_parameters / tp, _SAMPLE_COUNTS, "none")),
        sequence_ms=1e-3 * runtime.sequence_us,
        context_token_ms=full_layers * roofline.context_token_ms(),
        attention_pair_ms=full_layers * roofline.attention_pair_ms(),
        window_tokens=model.window,
        window_token_ms=model.window_layers * roofline.context_token_ms(),
        window_pair_ms=model.window_layers * roofline.attention_pair_ms(),
        launch_ms=1e-3 * runtime.launch_layer_us * (model.layers + moe_layers * (kernels.moe_launch_factor - 1)),
        graph_tokens=RUNTIMES[deployment.runtime].graph_tokens,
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
        quantization = deployment.dense_quantization
        self.quantizes_activations = quantization != "none" and self._native_tflops(quantization) is not None

    def matmul_ms(self, parameters: float, tokens: Floats, quantization: str) -> Floats:
        read_ms = parameters * self._weight_ms(quantization)
        return self._overlapped(read_ms, 2 * parameters * tokens * self._flop_ms(quantization))

    def experts_ms(self, tokens: Floats) -> Floats:
        """A step reads only the experts that its tokens are routed to, and each token is computed by its top k."""
        experts, kernels, quantization = self._model.experts, self._kernels, self._deployment.quantization
        if experts is None:
            return np.zeros_like(tokens)
        parameters, active = self._model.expert_parameters / self._tp, experts.per_token / experts.count
        touched = 1 - (1 - active) ** (tokens**kernels.routing_spread)
        width = experts.intermediate / self._tp
        read_ms = parameters * touched * self._weight_ms(quantization) * (1 + kernels.expert_read_width / width)
        compute_ms = 2 * parameters * active * tokens * self._flop_ms(quantization) / kernels.expert_flops_factor
        if not self._native_tflops(quantization):
            compute_ms = compute_ms / kernels.weight_only_expert_factor
        return self._overlapped(read_ms, compute_ms)

    def elementwise_ms(self, tokens: Floats) -> Floats:
        """Norms and residuals, which tensor parallelism does not split."""
        return tokens * self._model.layers * 2 * self._model.hidden * self._kernels.activation_passes * self._byte_ms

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

    def context_token_ms(self) -> float:
        """For a decode to attend to one cached token in one layer."""
        model, kv_heads = self._model, self._model.local_kv_heads(self._tp)
        read_ms = self._deployment.kv_layer_bytes * self._byte_ms / self._runtime.kv_bandwidth_share
        if self._deployment.kv_bytes == 1 and self._gpu.efficiency_of != "b200":
            read_ms /= self._runtime.fp8_kv_factor
        rows = max(model.heads / self._tp, kv_heads * self._kernels.decode_query_rows)
        width = 2 * model.latent.kv_rank + model.latent.rope_dim if model.latent else 2 * model.head_dim
        return float(self._overlapped(read_ms, 2 * rows * width * self._attention_flop_ms()))

    def attention_pair_ms(self) -> float:
        """For one query of a prompt and one key, in one layer."""
        model = self._model
        width = model.head_dim + (model.latent.value_dim if model.latent else model.head_dim)
        in_fp8 = self._deployment.kv_bytes == 1 and self._gpu.fp8_tflops
        speedup = self._kernels.fp8_attention_factor if in_fp8 else 1
        return 2 * model.heads / self._tp * width * self._attention_flop_ms() / speedup

    def _native_tflops(self, quantization: str) -> float | None:
        """None where the GPU cannot multiply in that format, so that only the weights are quantized."""
        gpu = self._gpu
        fp4_tflops = gpu.fp4_tflops and gpu.fp4_tflops * self._kernels.fp4_flops_factor
        mxfp4_tflops = gpu.fp4_tflops and gpu.fp8_tflops  # its activations are FP8
        rates = {"none": gpu.bf16_tflops, "fp8": gpu.fp8_tflops, "fp4": fp4_tflops, "mxfp4": mxfp4_tflops}
        return rates.get(quantization)

    def _flop_ms(self, quantization: str) -> float:
        share = self._kernels.flops_share * self._generation_factor * self._runtime.matmul_factor
        tflops = self._native_tflops(quantization) or self._gpu.bf16_tflops
        return 1e-9 / (tflops * min(share, 1.0))

    def _attention_flop_ms(self) -> float:
        return 1e-9 / (self._gpu.bf16_tflops * self._kernels.attention_flops_share * self._generation_factor)

    def _weight_ms(self, quantization: str) -> float:
        read_ms = WEIGHT_BYTES[quantization] * self._byte_ms / self._kernels.bandwidth_share
        if self._native_tflops(quantization):
            return read_ms / (self._kernels.fp4_bandwidth_factor if quantization == "fp4" else 1)
        return float(self._overlapped(read_ms, 2 * self._kernels.dequantize_rows * self._flop_ms(quantization)))

    def _overlapped(self, read_ms: Floats | float, compute_ms: Floats | float) -> Floats:
        """A roofline with a rounded knee: kernels never hide all of one behind the other."""
        power = self._kernels.roofline_sharpness
        return np.asarray((read_ms**power + compute_ms**power) ** (1 / power))
