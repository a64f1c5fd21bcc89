"""The roofline model: a deployment's cost profile, from the bytes that a step moves and the FLOPs that it computes.

The fit tries many constants at once, so each may be a column of values. Every price then has a row for each.
"""

import math
from collections import defaultdict
from statistics import NormalDist
from typing import Any, TypeVar

import numpy as np

from cbench.engine.sim.cost.constants import KernelCosts, RuntimeCosts
from cbench.engine.sim.cost.links import Floats, Links
from cbench.engine.sim.cost.profile import Profile
from cbench.engine.sim.model.deployment import Deployment
from cbench.engine.sim.model.formats import Format
from cbench.engine.sim.model.layers.kind import CacheRead, Scan
from cbench.engine.sim.model.layers.mlp import Experts
from cbench.engine.sim.model.models import LayerGroup

Reads = list[tuple[int, CacheRead]]  # each with the number of times that it happens
Scans = list[tuple[int, Scan]]
Times = TypeVar("Times", float, Floats)

_TOKENS = np.array([1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096, 16_384, 65_536.0])
_SAMPLES = np.array([1, 64, 128, 256, 512, 1024, 4096.0])
CURVE_COUNTS = {"tokens_ms": _TOKENS, "samples_ms": _SAMPLES, "replica_tokens_ms": _TOKENS, "drafts_ms": _TOKENS}
_HOST_MS = 0.3  # assumed: it hides behind the step, so no measurement shows it
_SWAP_SHARE = 0.7  # assumed, of the PCIe bandwidth
_STREAM_PASSES = 6  # attention and the MLP each read a further residual stream twice, and write it once


def estimate_profile(deployment: Deployment, kernels: KernelCosts, runtime: RuntimeCosts) -> Profile:
    terms = estimate_terms(deployment, kernels, runtime)
    for key in CURVE_COUNTS.keys() & terms.keys():
        terms[key] = list(zip(CURVE_COUNTS[key].astype(int).tolist(), terms[key].tolist(), strict=True))
    return Profile(**terms, overlap=True)


def estimate_terms(deployment: Deployment, kernels: KernelCosts, runtime: RuntimeCosts) -> dict[str, Any]:
    """By their names in a profile. A curve is its times at `CURVE_COUNTS`."""
    model, tp, drafts = deployment.model, deployment.tp, deployment.drafts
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

    # A drafter is priced as one more of the model's layers. Its first pass sees every token of a step, prompts too.
    passes = drafts * deployment.has_drafter
    first_pass, all_passes = 1 + bool(passes) / model.layers, 1 + passes / model.layers
    draft_experts = deployment.drafter == "mtp"  # an EAGLE head is dense

    own_ms = roofline.dense_ms(_TOKENS) + _TOKENS * (roofline.attention_pair_ms(short) + roofline.scan_token_ms(scans))
    experts_ms = roofline.experts_ms(_TOKENS) * (first_pass if draft_experts else 1)
    fixed_ms = roofline.fixed_ms(kernel_layers, moe_layers)
    terms = {
        "step_ms": fixed_ms,
        "tokens_ms": own_ms * first_pass,
        "samples_ms": roofline.head_ms(_SAMPLES),
        "sequence_ms": 1e-3 * runtime.sequence_us + roofline.context_token_ms(short) + roofline.state_ms(scans),
        "context_token_ms": roofline.context_token_ms(whole) * all_passes,
        "attention_pair_ms": roofline.attention_pair_ms(whole) * first_pass,
        "window_tokens": window,
        "window_token_ms": roofline.context_token_ms(windowed) * all_passes,
        "window_pair_ms": roofline.attention_pair_ms(windowed) * first_pass,
        "launch_ms": roofline.launch_ms(kernel_layers, moe_layers),
        "graph_tokens": deployment.measured_graph_tokens,
        "swap_gb_ms": 1e3 / (tp * deployment.gpu.pcie_gb_per_s * _SWAP_SHARE),
        "host_ms": _HOST_MS,
        "host_sequence_ms": 1e-3 * runtime.host_sequence_us,
        "request_ms": runtime.request_ms,
        "prompt_token_ms": 1e-3 * runtime.prompt_token_us,
    }
    if deployment.layout.dp == 1:
        terms["tokens_ms"] = terms["tokens_ms"] + experts_ms
    elif model.experts:
        terms["replica_tokens_ms"] = experts_ms
    if passes:
        sequences = np.maximum(_TOKENS / passes, 1)
        later_ms = roofline.dense_ms(sequences) + draft_experts * roofline.experts_ms(sequences * deployment.layout.dp)
        terms["drafts_ms"] = passes * roofline.head_ms(sequences) + (passes - 1) * later_ms / model.layers
        terms["drafts_ms"] = terms["drafts_ms"] + 1e-3 * runtime.draft_token_us * _TOKENS
        terms["draft_pass_ms"] = fixed_ms / model.layers + 1e-3 * runtime.draft_pass_us
    if deployment.pool:
        terms |= {"transfer_ms": runtime.handover_ms, "transfer_gb_ms": roofline.links.transfer_gb_ms()}
    return terms | {key: np.maximum.accumulate(terms[key], axis=-1) for key in CURVE_COUNTS if key in terms}


class _Roofline:
    """The times of one GPU's part of a step. All of a replica's GPUs do theirs at once, and wait for the slowest."""

    def __init__(self, deployment: Deployment, kernels: KernelCosts, runtime: RuntimeCosts) -> None:
        self._deployment, self._kernels, self._runtime = deployment, kernels, runtime
        self._gpu, self._model, self._tp = deployment.gpu, deployment.model, deployment.tp
        self.links = Links(deployment, kernels, runtime)
        self._factors = kernels.factors_of(self._gpu)
        self._byte_ms = 1e-6 / (self._gpu.memory_gb_per_s * self._factors.bandwidth)

    def fixed_ms(self, kernel_layers: float, moe_layers: int) -> float:
        """Small kernels, whose time does not depend on the tokens."""
        kernels = self._kernels
        layer_us = self._runtime.layer_us + kernels.quantize_layer_us * self._quantizes_inputs(self._model.dense_format)
        latent_us = self._deployment.has_latent_attention * self._model.layers * kernels.latent_layer_us
        moe_us = self._runtime.moe_layer_us + kernels.whole_experts_us * (self._deployment.layout.ep > 1)
        return 1e-3 * (kernel_layers * layer_us + moe_layers * moe_us + latent_us) * self._factors.latency

    def launch_ms(self, kernel_layers: float, moe_layers: int) -> float:
        """The host's time to launch a step's kernels one by one."""
        latent_layers = self._deployment.has_latent_attention * self._model.layers
        further = moe_layers * (self._kernels.moe_launch_factor - 1)
        further = further + latent_layers * (self._runtime.latent_launch_factor - 1)
        return 1e-3 * self._runtime.launch_layer_us * (kernel_layers + further)

    def dense_ms(self, tokens: Floats) -> Floats:
        """What a rank does for its own tokens: all but attention over the cache, and the routed experts."""
        model, parameters = self._model, defaultdict[Format, float](float)
        for matrix, format in model.weights(self._tp):
            if matrix.part != "routed experts":
                # A router keeps 16 bits, but `moe_layer_us` was fitted to what it costs beyond the dense format.
                parameters[model.dense_format if matrix.part == "router" else format] += matrix.parameters
        weights_ms = sum(self._matmul_ms(count, tokens, format) for format, count in parameters.items())
        # Norms and residuals, which tensor parallelism does not split.
        passes = self._kernels.activation_passes + _STREAM_PASSES * (model.residual_streams - 1)
        projected = sum(parameters.values()) / model.hidden * self._kernels.projection_passes
        elementwise_ms = tokens * 2 * (model.layers * model.hidden * passes + projected) * self._byte_ms
        # One follows attention and one the MLP, unless the ranks exchange their tokens there.
        exchanges = sum(group.layers for _, group in model.experts) if self._deployment.layout.dp > 1 else 0
        return weights_ms + elementwise_ms + (2 * model.layers - exchanges) * self.links.all_reduce_ms(tokens)

    def head_ms(self, samples: Floats) -> Floats:
        return self._matmul_ms(self._model.head_parameters / self._tp, samples, self._model.head_format)

    def _matmul_ms(self, parameters: float, tokens: Floats, format: Format) -> Floats:
        read_ms = parameters * self._weight_ms(format, self._kernels.dequantize_rows) * np.ones_like(tokens)
        return self._overlapped(read_ms, 2 * parameters * tokens * self._flop_ms(format))

    def experts_ms(self, tokens: Floats) -> Floats:
        """The routed experts' work on the tokens of all ranks, with the way there and back."""
        times_ms = (self._routed_ms(experts, group, tokens) for experts, group in self._model.experts)
        return sum(times_ms, np.zeros_like(tokens))

    def _routed_ms(self, experts: Experts, group: LayerGroup, tokens: Floats) -> Floats:
        """A step reads only the experts that its tokens are routed to, and each token is computed by its top k."""
        kernels, layout, hidden = self._kernels, self._deployment.layout, self._model.hidden
        touched, rows = self._busiest_gpu(experts, tokens)
        parameters = defaultdict[Format, float](float)  # of this GPU's slice of one expert, in all layers
        for matrix, format in group.weights(hidden, layout.expert_tp):
            if matrix.part == "routed experts":
                parameters[format] += matrix.parameters / experts.count
        narrowness = 1 + kernels.expert_read_width * layout.expert_tp / experts.width
        inputs = experts.latent_dim or hidden
        projected = sum(parameters.values()) / inputs * kernels.projection_passes
        times_ms = rows * 2 * (group.layers * inputs * kernels.expert_row_passes + projected) * self._byte_ms
        for format, count in parameters.items():
            share = kernels.expert_flops_factor * self._runtime.expert_factor / self._runtime.matmul_factor
            share = share * (1 if self._native_tflops(format) else kernels.weight_only_expert_factor)
            read_ms = count * touched * self._weight_ms(format, kernels.expert_dequantize_rows) * narrowness
            compute_ms = 2 * count * rows * self._flop_ms(format) / share
            times_ms = times_ms + _overlapped(read_ms, compute_ms, kernels.expert_sharpness)
        if layout.dp == 1:  # every GPU has every token already
            return times_ms
        # A token goes in the format that the experts multiply in, and comes back in 16 bits.
        sent_bytes = max(format.weight_bytes if self._quantizes_inputs(format) else 2 for format in parameters)
        return times_ms + group.layers * self.links.exchange_ms(tokens, inputs * (sent_bytes + 2), experts.per_token)

    def _busiest_gpu(self, experts: Experts, tokens: Floats) -> tuple[Floats, Floats]:
        """The experts that it reads, and the rows that it multiplies by them.

        Where experts do not divide evenly, it has one more. Both counts vary from GPU to GPU by chance, and the rows
        also because some experts are more popular than others. The step waits for the largest of `ep` such draws.
        """
        kernels, ep, active = self._kernels, self._deployment.layout.ep, experts.per_token / experts.count
        held = math.ceil(experts.count / ep)
        largest = NormalDist().inv_cdf((ep - 0.375) / (ep + 0.25))  # in standard deviations, by Blom's formula
        chance, rows = 1 - (1 - active) ** (tokens**kernels.routing_spread), tokens * active * held
        touched = held * chance + largest * np.sqrt(held * chance * (1 - chance))
        rows = rows + largest * np.sqrt(rows + (rows * kernels.expert_skew) ** 2 / held)
        return np.minimum(touched, held), np.minimum(rows, tokens * min(held, experts.per_token))

    def context_token_ms(self, reads: Reads) -> float:
        """For a decode to attend to one cached token."""
        return sum(count * read.keys_per_token * self._decode_key_ms(read) for count, read in reads)

    def attention_pair_ms(self, reads: Reads) -> float:
        """For one query of a prompt and one token before it."""
        return sum(count * read.keys_per_token * self._prefill_key_ms(read) for count, read in reads)

    def state_ms(self, scans: Scans) -> float:
        """To read one sequence's states, and write them after each token that may be the last one accepted."""
        trips = 2 + self._deployment.drafts
        return sum(layers * trips * scan.state_bytes for layers, scan in scans) * self._cache_byte_ms()

    def scan_token_ms(self, scans: Scans) -> float:
        byte_ms, flop_ms = self._cache_byte_ms(), self._attention_flop_ms()
        times_ms = (n * self._overlapped(scan.token_bytes * byte_ms, scan.token_flops * flop_ms) for n, scan in scans)
        return sum(times_ms)

    def _decode_key_ms(self, read: CacheRead) -> float:
        """A sequence's drafts are verified in the same pass over its cache, unless each picks its own keys."""
        queries = 1 + self._deployment.drafts
        passes, queries = (queries, 1) if read.is_gathered else (1, queries)
        read_ms = read.token_bytes * self._cache_byte_ms()
        if read.is_fp8 and not self._gpu.is_b200_class:
            read_ms = read_ms / self._runtime.fp8_kv_factor
        return passes * self._overlapped(read_ms, self._decode_flops(read, queries) * self._key_flop_ms(read))

    def _prefill_key_ms(self, read: CacheRead) -> float:
        flops = self._decode_flops(read, 1) if read.is_gathered else 2 * read.heads * read.prefill_width
        return flops * self._key_flop_ms(read)

    def _decode_flops(self, read: CacheRead, queries: int) -> float:
        return 2 * np.maximum(queries * read.heads, read.kv_heads * self._kernels.decode_query_rows) * read.decode_width

    def _key_flop_ms(self, read: CacheRead) -> float:
        speedup = self._kernels.fp8_attention_factor if read.is_fp8 and self._gpu.fp8_tflops else 1
        return self._attention_flop_ms() / speedup

    def _quantizes_inputs(self, format: Format) -> bool:
        return format.name != "none" and self._native_tflops(format) is not None

    def _cache_byte_ms(self) -> float:
        return self._byte_ms / self._runtime.kv_bandwidth_share

    def _native_tflops(self, format: Format) -> float | None:
        """None where only the weights are quantized, by the checkpoint's choice or for want of such a GPU."""
        gpu = self._gpu
        mxfp4_tflops = gpu.fp4_tflops and gpu.fp8_tflops  # its activations are FP8
        rates = {"none": gpu.bf16_tflops, "fp8": gpu.fp8_tflops, "fp4": gpu.fp4_tflops, "mxfp4": mxfp4_tflops}
        return None if format.is_weight_only else rates.get(format.name)

    def _flop_ms(self, format: Format) -> float:
        share = self._kernels.flops_share * self._factors.flops * self._runtime.matmul_factor
        tflops = self._native_tflops(format) or self._gpu.bf16_tflops
        if format.name == "fp4" and self._native_tflops(format):
            share = share * self._kernels.fp4_flops_factor
        return 1e-9 / (tflops * np.minimum(share, 1.0))

    def _attention_flop_ms(self) -> float:
        return 1e-9 / (self._gpu.bf16_tflops * self._kernels.attention_flops_share * self._factors.attention_flops)

    def _weight_ms(self, format: Format, dequantize_rows: float) -> float:
        read_ms = format.weight_bytes * self._byte_ms / self._kernels.bandwidth_share
        if self._native_tflops(format):
            return read_ms / (self._kernels.fp4_bandwidth_factor if format.name == "fp4" else 1)
        return self._overlapped(read_ms, 2 * dequantize_rows * self._flop_ms(format))

    def _overlapped(self, read_ms: Times, compute_ms: Times) -> Times:
        return _overlapped(read_ms, compute_ms, self._kernels.roofline_sharpness)


def _overlapped(read_ms: Times, compute_ms: Times, power: float) -> Times:
    """A roofline with a rounded knee: kernels never hide all of one behind the other."""
    return (read_ms**power + compute_ms**power) ** (1 / power)
