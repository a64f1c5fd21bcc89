"""The engine's options."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from cbench.engine.core.errors import OptionError
from cbench.engine.core.wording import suggestion

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
POLICY_NAMES = ("fcfs", "priority", "deadline", "fair")
BLOCK_SIZE = 16
CACHE_ROUTERS = ("prefix", "session")  # those that send a request where its prefix is
OFFLOAD_OPTIONS = ("offload_tokens", "offload_gb")
SCALING_OPTIONS = ("autoscale", "timetable", "prefill_autoscale", "prefill_timetable")
DEFAULT_STARTUP_S = 180.0
MAX_REPLICAS = 1024
_MAX_OFFLOAD_BLOCKS = 1 << 28  # a block's number has 32 bits
# In public measurements of DeepSeek-R1 on random prompts, a step's first draft token is accepted so often, and each
# later one that share as often as the one before it.
_FIRST_ACCEPTED, _NEXT_ACCEPTED = 0.85, 0.55


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def timetable_counts(timetable: Mapping[str, float]) -> dict[float, int]:
    """The replicas from each time on, in order of time."""
    entries = ((float(key.removesuffix("s")), int(count)) for key, count in timetable.items() if key != "startup")
    return dict(sorted(entries))


class Trait(Enum):
    """Marks on an option's type. Code that treats some options alike asks `options_with`, and keeps no list."""

    TIME = "seconds, which a user writes with a unit"
    REAL_ONLY = "a simulation ignores it"
    SIMULATED_ONLY = "the bundled engine refuses it"
    PRICED = "a cost profile's terms hold for one value of it"
    STORED = "a calibration of a server keeps it as a default of the profile"


@dataclass(frozen=True)
class Alias:
    """A mark on an option's type: vLLM's flag for it, which the command line takes too."""

    flag: str


class _Config(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class ModelConfig(_Config):
    """The model, and how a device computes it."""

    model: Annotated[str, Trait.PRICED] = Field(
        DEFAULT_MODEL, min_length=1, description="A hub name, a folder, or a built-in shape such as llama-3.1-8b."
    )
    random_weights: Annotated[bool, Trait.REAL_ONLY] = Field(
        False, description="Use random weights of the model's shape; downloads no weights."
    )
    device: Annotated[str, Trait.REAL_ONLY] = Field(
        "auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="auto, cpu, cuda or cuda:N."
    )
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], Trait.PRICED] = Field(
        "auto", description="auto is bfloat16 on CUDA and float32 on the CPU."
    )
    eager: bool = Field(False, description="Plain torch only: no kernels, C step, graphs, overlap or packed weights.")
    threads: Annotated[int | None, Trait.REAL_ONLY] = Field(
        None, ge=1, le=1024, description="CPU threads for the model. Default: from the cores."
    )


class SchedulerConfig(_Config):
    """What goes into each step, and what the KV cache holds."""

    batching: Annotated[Literal["continuous", "static", "dynamic", "padded"], Trait.STORED] = Field(
        "continuous", description="Admit at every step, or run one batch at a time as a baseline."
    )
    batch_wait: Annotated[float, Trait.TIME] = Field(
        0.1, ge=0, description="How long dynamic batching waits for a full batch."
    )
    token_budget: Annotated[int | None, Trait.STORED, Alias("--max-num-batched-tokens")] = Field(
        None, ge=1, le=1 << 20, description="Maximum tokens in one step. Default: 512 on the CPU, 2048 on a GPU."
    )
    max_seqs: Annotated[int | None, Trait.STORED, Alias("--max-num-seqs")] = Field(
        None, ge=1, le=1 << 14, description="Maximum sequences in one step. Default: 64 on the CPU, 256 on a GPU."
    )
    max_context: Annotated[int | None, Alias("--max-model-len")] = Field(
        None, ge=2, description="Maximum prompt + output tokens in one request. Default: the model's context."
    )
    prefill: Annotated[Literal["chunked", "whole", "first"], Trait.STORED] = Field(
        "chunked", description="Prompts fill what decodes leave, are never split, or run alone ahead of decodes."
    )
    prefill_chunk: Annotated[int | None, Trait.STORED] = Field(
        None, ge=1, description="Maximum tokens of one prompt in a chunked step."
    )
    policy: str = Field(
        "fcfs", description="Who is served first: fcfs, priority, deadline, fair, or your own as FILE.py:Class."
    )
    tenant_weights: dict[str, Annotated[float, Field(gt=0)]] = Field(
        {}, description="A tenant's share under the fair policy, as NAME=WEIGHT. Repeat it for each. Default: 1."
    )
    kv_tokens: int | None = Field(
        None, ge=BLOCK_SIZE, le=1 << 26, description="KV cache on the device. Default: from free memory."
    )
    swap_tokens: int | None = Field(
        None, ge=0, le=1 << 26, description="Host memory for preempted requests. Default: from free memory."
    )
    offload_tokens: int | None = Field(
        None, ge=0, le=1 << 32, description="Host memory for each replica that keeps evicted prefixes, in tokens."
    )
    offload_gb: float | None = Field(None, ge=0, le=1e6, description="The same in GB; give one of the two.")
    on_full: Annotated[Literal["recompute", "swap", "auto", "wait", "reject"], Trait.STORED] = Field(
        "recompute", description="What happens when running requests fill the KV cache."
    )
    max_wait: Annotated[float | None, Trait.TIME] = Field(
        None, ge=0, description="A request that has waited this long goes first."
    )
    max_preemptions: int | None = Field(
        None, ge=0, description="A request preempted this often is not preempted again."
    )
    max_queue: int | None = Field(None, ge=0, description="Maximum waiting requests; more are answered with 429.")
    prefix_cache: Annotated[bool, Trait.STORED] = Field(
        True, description="Reuse the KV blocks of a prompt's known prefix."
    )
    speculate: int = Field(0, ge=0, le=16, description="Draft up to N tokens a step for each sequence.")
    drafter: Annotated[Literal["ngram", "mtp", "eagle"], Trait.SIMULATED_ONLY] = Field(
        "ngram", description="Who drafts: the request's own text, the model's MTP layers, or an EAGLE head."
    )
    accepted_length: Annotated[float | None, Trait.SIMULATED_ONLY] = Field(
        None, ge=1, le=BLOCK_SIZE, description="The mean tokens that a simulated step gives a sequence, up to N + 1."
    )

    @field_validator("policy")
    @classmethod
    def _check_policy(cls, policy: str) -> str:
        if policy in POLICY_NAMES or re.fullmatch(r".+\.py:\w+", policy):
            return policy
        raise ValueError(f"{policy!r} is not known; {suggestion(policy, [*POLICY_NAMES, 'FILE.py:Class'])}")

    @property
    def policy_file(self) -> str:
        """Empty for a built-in policy."""
        return self.policy.rpartition(":")[0]

    @property
    def may_swap(self) -> bool:
        return self.batching == "continuous" and self.on_full in ("swap", "auto")

    def offload_blocks(self, block_bytes: int, ranks: int = 1) -> int:
        """Of each rank. A replica's host memory is divided among them."""
        if self.offload_tokens and self.offload_gb:
            raise OptionError("--offload-tokens and --offload-gb both give the host memory; keep one")
        if self.offload_gb and not block_bytes:
            raise OptionError("--offload-gb needs the size of a token's KV; give --model, or use --offload-tokens")
        blocks = 1e9 * self.offload_gb // block_bytes if self.offload_gb else (self.offload_tokens or 0) // BLOCK_SIZE
        return min(int(blocks) // ranks, _MAX_OFFLOAD_BLOCKS) if self.prefix_cache else 0

    @property
    def assumed_drafts(self) -> int:
        """The draft tokens that every decode verifies, where their acceptance is assumed and no text decides it."""
        return self.speculate if self.drafter != "ngram" or self.accepted_length else 0

    @property
    def tokens_per_step(self) -> float:
        """What a decode gains on average from such a step."""
        drafts = self.assumed_drafts
        usual = 1 + sum(_FIRST_ACCEPTED * _NEXT_ACCEPTED**earlier for earlier in range(drafts))
        return round((drafts and self.accepted_length) or usual, 3)

    def context_limit(self, model_context: int) -> int:
        if self.max_context and self.max_context > model_context:
            raise OptionError(f"--max-context {self.max_context} exceeds the model's context of {model_context} tokens")
        return self.max_context or model_context

    def step_limits(self, *, gpu: bool) -> tuple[int, int]:
        """The token budget and the most sequences, with the device's defaults filled in."""
        token_budget = self.token_budget or (2048 if gpu else 512)
        most = token_budget // (1 + self.assumed_drafts)  # so that a step has room for every decode
        if not most:
            raise OptionError(f"--token-budget {token_budget} has no room for a token and its {self.speculate} drafts")
        return token_budget, min(self.max_seqs or (256 if gpu else 64), most)


class DeploymentConfig(_Config):
    """How one replica lies on its GPUs. Only a simulated GPU honours these, and a cost profile's terms include them."""

    tp: Annotated[int, Alias("--tensor-parallel-size")] = Field(
        1, ge=1, le=1024, description="Simulated GPUs that share each attention layer (tensor parallel)."
    )
    dp: Annotated[int, Alias("--data-parallel-size")] = Field(
        1, ge=1, le=1024, description="Ranks of data-parallel attention in a replica, which has tp × dp GPUs."
    )
    ep: int = Field(1, ge=1, le=1024, description="A replica's GPUs among which whole experts are divided.")
    quantization: Literal["auto", "none", "fp8", "int8", "fp4", "mxfp4", "int4"] = Field(
        "auto", description="The simulated weights' format; auto is the checkpoint's."
    )
    kv_dtype: Annotated[Literal["auto", "fp8", "bfloat16"], Alias("--kv-cache-dtype")] = Field(
        "auto", description="The simulated KV cache's format; auto is the checkpoint's, or else 16 bits."
    )
    gpu_memory_utilization: float | None = Field(
        None, gt=0, le=1, description="The share of a GPU's memory that the server takes. Default: the runtime's."
    )
    runtime: Literal["cbench", "vllm", "sglang", "trtllm"] = Field(
        "cbench", description="The server whose costs, overheads and default settings are simulated."
    )


class Autoscale(_Config):
    """Times are in seconds. The last three defaults are Kubernetes'. A plan finds the first three by itself."""

    min: int = Field(1, ge=1, le=MAX_REPLICAS)
    max: int | None = Field(None, ge=1, le=MAX_REPLICAS)
    target: float | None = Field(None, ge=0.001, le=1e6)  # unfinished requests on each replica
    startup: float = Field(DEFAULT_STARTUP_S, ge=0)
    period: float = Field(15.0, ge=1)
    tolerance: float = Field(0.1, ge=0, le=1)
    down_delay: float = Field(300.0, ge=0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.max and self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        return self


class FleetConfig(_Config):
    """The simulated replicas, and how requests reach them."""

    replicas: int = Field(1, ge=1, le=MAX_REPLICAS, description="Simulated copies of the engine, behind --router.")
    router: Literal["round-robin", "least-loaded", "prefix", "session"] = Field(
        "round-robin", description="How requests are shared among the replicas."
    )
    autoscale: Autoscale | None = Field(
        None,
        description="Scale as Kubernetes does, to about `target` unfinished requests on each replica: "
        "min=1,max=16,target=24,startup=3m. Also period, tolerance and down_delay.",
    )
    timetable: dict[str, float] | None = Field(
        None, description="The replicas to ask for from each time on: 0s=2,7h=6,20h=3,startup=3m."
    )

    @property
    def is_scaled(self) -> bool:
        return bool(self.autoscale or self.timetable)


class PrefillConfig(_Config):
    """A pool of simulated replicas that only prefill. The other options then describe the decode pool."""

    prefill_replicas: int = Field(0, ge=0, le=MAX_REPLICAS, description="Replicas in a separate prefill pool.")
    prefill_gpu: str | None = Field(None, min_length=1, description="Its GPU or profile. Default: the decode pool's.")
    prefill_tp: int | None = Field(None, ge=1, le=1024, description="Its --tp.")
    prefill_dp: int | None = Field(None, ge=1, le=1024, description="Its --dp.")
    prefill_ep: int | None = Field(
        None, ge=1, le=1024, description="Its --ep. Give none of the three for the decode pool's layout."
    )
    prefill_token_budget: int | None = Field(
        None, ge=1, le=1 << 20, description="Its --token-budget. Default: the runtime's."
    )
    prefill_max_seqs: int | None = Field(None, ge=1, le=1 << 14, description="Its --max-seqs. Default: the runtime's.")
    prefill_autoscale: Autoscale | None = Field(None, description="Its --autoscale.")
    prefill_timetable: dict[str, float] | None = Field(None, description="Its --timetable.")


class EngineOptions(PrefillConfig, FleetConfig, DeploymentConfig, SchedulerConfig, ModelConfig):
    """Each field is a command-line flag and a key under `engine:` in a workload file. Times are in seconds."""

    pp: Annotated[int, Alias("--pipeline-parallel-size")] = Field(
        1, ge=1, exclude=True, description="Pipeline stages. More than one is refused."
    )

    @field_validator("pp")
    @classmethod
    def _refuse_pipelines(cls, stages: int) -> int:
        if stages > 1:
            raise ValueError(
                "pipeline parallelism is not simulated, for want of measurements to check it against; "
                "--tp, --dp and --ep can span several nodes"
            )
        return stages

    @property
    def may_overlap(self) -> bool:
        """A lookup drafts from a request's latest token, so it cannot plan a step ahead."""
        return not self.eager and self.speculate == self.assumed_drafts

    def of_prefill_pool(self) -> "EngineOptions":
        """The options of that pool, as if it stood alone."""
        own = {name.removeprefix("prefill_"): getattr(self, name) for name in PREFILL_OPTIONS if name != "prefill_gpu"}
        own = {name: value for name, value in own.items() if value}
        not_shared = {"token_budget", "max_seqs", "kv_tokens", *PREFILL_OPTIONS, *SCALING_OPTIONS}
        not_shared |= set(LAYOUT_OPTIONS) if own.keys() & LAYOUT_OPTIONS else set()
        return EngineOptions.model_validate(self.model_dump(exclude_unset=True, exclude=not_shared) | own)

    def changed(self, names: Iterable[str]) -> list[str]:
        """Those of the named options that differ from their defaults."""
        return [name for name in names if getattr(self, name) != EngineOptions.model_fields[name].default]


def options_with(trait: Trait) -> tuple[str, ...]:
    return tuple(name for name, info in EngineOptions.model_fields.items() if trait in info.metadata)


DEPLOYMENT_OPTIONS, FLEET_OPTIONS = tuple(DeploymentConfig.model_fields), tuple(FleetConfig.model_fields)
PREFILL_OPTIONS, LAYOUT_OPTIONS = tuple(PrefillConfig.model_fields), ("tp", "dp", "ep")
PRICED_OPTIONS = (*options_with(Trait.PRICED), *DEPLOYMENT_OPTIONS)
STORED_OPTIONS = (*options_with(Trait.STORED), *DEPLOYMENT_OPTIONS)
TIME_OPTIONS = options_with(Trait.TIME)
