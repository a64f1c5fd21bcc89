"""The settings that a real server refuses, whatever its memory."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from cbench.engine.core.config import EngineOptions
from cbench.engine.sim.model.deployment import Deployment
from cbench.engine.sim.model.layers.attention import CompressedAttention, SparseAttention
from cbench.engine.sim.model.layers.mlp import Experts

_AMPERE, _ADA, _HOPPER, _BLACKWELL = 8.0, 8.9, 9.0, 10.0  # compute capabilities
_NO_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")  # vLLM holds them unstable in it
_DEEPEP_TOKENS = 1024  # from one rank in one step, with DeepEP's low-latency kernels


class Concern(NamedTuple):
    """A refusal stops the server, and a doubt might. A note names a limit that was changed so that it starts."""

    kind: Literal["refusal", "doubt", "note"]
    text: str


def setting_concerns(deployment: Deployment, options: EngineOptions) -> Iterator[Concern]:
    for rule in _RULES[deployment.runtime]:
        yield from rule(deployment, options)


def _batch_within_budget(deployment: Deployment, options: EngineOptions) -> Iterator[Concern]:
    if (options.max_seqs or 0) > deployment.token_budget:
        text = f"{deployment.server.name} refuses a token budget below --max-seqs {options.max_seqs}"
        yield Concern("note", f"{text}, so it is simulated with --max-seqs {deployment.token_budget}.")


def _whole_fp8_blocks(deployment: Deployment, options: EngineOptions) -> Iterator[Concern]:
    name, layout = deployment.server.name, deployment.layout
    for kind, block in deployment.model.block_widths():
        is_expert, width = isinstance(kind, Experts), kind.width
        tp = layout.expert_tp if is_expert else layout.tp
        if tp == 1 or width % (tp * block) == 0:
            continue
        layers = "Experts" if is_expert else "MLPs"
        text = f"{layers} of {width:,} over {tp} GPUs are no whole number of FP8 blocks of {block}"
        remedy = f"fewer GPUs, or expert parallelism with --ep {layout.replica_gpus}" if is_expert else "a smaller --tp"
        fallback = " or falls back to kernels whose speed is not modelled" if is_expert else ""
        yield Concern("refusal", f"{text}, so {name} stops{fallback}; it takes {remedy}.")


def _quantized_once(deployment: Deployment, options: EngineOptions) -> Iterator[Concern]:
    """FP8 is the one format that the command asks the server to make. Any other needs a checkpoint of its own."""
    if deployment.quantization == "fp8" and deployment.checkpoint_quantization not in ("none", "fp8"):
        yield Concern(
            "refusal",
            f"{deployment.server.name} refuses --quantization fp8 for a checkpoint in "
            f"{deployment.checkpoint_quantization}; name a checkpoint in FP8 or in 16 bits.",
        )


def _gpu_has_kernels(deployment: Deployment, options: EngineOptions) -> Iterator[Concern]:
    gpu, model = deployment.gpu, deployment.model
    is_sparse = any(isinstance(group.kind, SparseAttention | CompressedAttention) for group in model.groups)
    is_compressed = any(isinstance(group.kind, CompressedAttention) for group in model.groups)
    needs = {
        "an FP8 KV cache": deployment.kv_bytes == 1 and (_ADA if deployment.has_latent_attention else _AMPERE),
        "MXFP4 weights": deployment.quantization == "mxfp4" and _AMPERE,
        "--dtype bfloat16": options.dtype == "bfloat16" and _AMPERE,
        "a 16-bit KV cache with compressed attention": is_compressed and deployment.kv_bytes == 2 and _BLACKWELL,
        "--kv-dtype bfloat16": options.kv_dtype == "bfloat16" and _AMPERE,
        "sparse latent attention": is_sparse and deployment.has_latent_attention and _HOPPER,
    }
    for feature, capability in needs.items():
        if gpu.compute_capability and gpu.compute_capability < capability:
            yield Concern(
                "refusal",
                f"{deployment.server.name} needs compute capability {capability} for {feature}, "
                f"and the {gpu.name} has {gpu.compute_capability}.",
            )


def _stable_dtype(deployment: Deployment, options: EngineOptions) -> Iterator[Concern]:
    family, capability = deployment.model.packaging.family, deployment.gpu.compute_capability or _AMPERE
    if family in _NO_FLOAT16 and (options.dtype == "float16" or capability < _AMPERE):
        lacks = "" if options.dtype == "float16" else f", and the {deployment.gpu.name} has no bfloat16"
        yield Concern("refusal", f"{deployment.server.name} refuses float16 for a {family} model{lacks}.")


def _item_within_budget(deployment: Deployment, options: EngineOptions) -> Iterator[Concern]:
    images = deployment.model.packaging.images
    if images.is_indivisible and deployment.token_budget < images.item_tokens:
        yield Concern(
            "refusal",
            f"{deployment.server.name} needs a --token-budget of {images.item_tokens} or more for this model, "
            "to take its largest image or video in one step.",
        )


def _budget_in_pages(deployment: Deployment, options: EngineOptions) -> Iterator[Concern]:
    """SGLang's page is one token, but for the attention kernels that need more."""
    kinds = {type(group.kind) for group in deployment.model.groups}
    page = (
        256 if CompressedAttention in kinds else 64 if SparseAttention in kinds or deployment.gpu.is_b200_class else 1
    )
    if deployment.token_budget % page:
        yield Concern("refusal", f"{deployment.server.name} needs a --token-budget that is a multiple of {page} here.")


def _even_nodes(deployment: Deployment, options: EngineOptions) -> Iterator[Concern]:
    name, gpus, nodes = deployment.server.name, deployment.layout.replica_gpus, deployment.nodes
    if gpus % nodes:
        yield Concern("refusal", f"{name} needs as many GPUs on each node, and {gpus} do not divide over {nodes}.")


def _experts_on_all_gpus(deployment: Deployment, options: EngineOptions) -> Iterator[Concern]:
    layout = deployment.layout
    if layout.ep not in (1, layout.replica_gpus):
        text = f"{deployment.server.name} divides experts among all of a replica's GPUs or none"
        yield Concern("refusal", f"{text}, so --ep must be 1 or {layout.replica_gpus}.")


def _whole_ranks(deployment: Deployment, options: EngineOptions) -> Iterator[Concern]:
    if min(deployment.tp, deployment.layout.dp) > 1:
        yield Concern("refusal", f"{deployment.server.name} takes --tp or --dp for attention, and not both.")
    if deployment.spare_experts:
        text = f"{deployment.server.name} needs its load balancer for experts that do not divide evenly"
        yield Concern("refusal", f"{text} over --ep {deployment.layout.ep}, and the command does not set that up.")


def _batch_within_deepep(deployment: Deployment, options: EngineOptions) -> Iterator[Concern]:
    most = _DEEPEP_TOKENS // (1 + deployment.drafts)
    if deployment.has_wide_experts and deployment.pool != "prefill" and deployment.max_seqs > most:
        yield Concern(
            "refusal", f"{deployment.server.name}'s all-to-all between nodes takes --max-seqs {most} at most."
        )


def _has_drafter(deployment: Deployment, options: EngineOptions) -> Iterator[Concern]:
    if deployment.drafts and deployment.drafter == "mtp" and not deployment.model.packaging.has_mtp:
        yield Concern("refusal", f"{options.model} has no MTP layers to draft with; it takes --drafter eagle.")


def _nvidia_only(deployment: Deployment, options: EngineOptions) -> Iterator[Concern]:
    if deployment.gpu.vendor != "nvidia":
        yield Concern("refusal", f"{deployment.server.name} does not run on an {deployment.gpu.name}.")


_COMMON = (_whole_fp8_blocks, _gpu_has_kernels, _even_nodes, _has_drafter)
_RULES = {
    "vllm": (_batch_within_budget, *_COMMON, _quantized_once, _stable_dtype, _item_within_budget, _experts_on_all_gpus),
    "sglang": (*_COMMON, _quantized_once, _budget_in_pages, _batch_within_deepep),
    "trtllm": (_nvidia_only, *_COMMON, _whole_ranks),
    "cbench": (),  # it is also the default runtime, and stands for any model and format that one would like to try
}
