"""A run's configuration, as data. Code reads this; the `contract` key of the result files is for display."""

from functools import cached_property
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from cbench.engine.sim.cost.profile import ErrorBand
from cbench.engine.sim.model.gpu_memory import GpuMemory

Setting = bool | int | float | str | dict[str, float] | None
TargetKind = Literal["bundled", "endpoint", "simulator", "vllm bench serve"]


class Hardware(Struct):
    gpu: str | None = None
    cpu: str = ""
    cores: int | None = None
    memory_gib: int | None = None


class EngineSettings(Struct):
    """The engine options that the analysis reads."""

    token_budget: int
    max_seqs: int
    kv_tokens: int
    batching: str
    prefill: str
    policy: str
    prefix_cache: bool
    max_queue: int | None = None
    tenant_weights: dict[str, float] = {}
    replicas: int = 1
    tp: int = 1
    dp: int = 1
    ep: int = 1
    router: str = ""
    on_full: str = ""
    offload_tokens: int | None = None  # of a replica
    autoscale: dict[str, float] | None = None
    timetable: dict[str, float] | None = None

    @property
    def is_scaled(self) -> bool:
        """`replicas` is then only the number at the start."""
        return bool(self.autoscale or self.timetable)

    @property
    def replica_range(self) -> tuple[int, int]:
        counts = [count for key, count in (self.timetable or {}).items() if key != "startup"] or [self.replicas]
        least, most = (self.autoscale["min"], self.autoscale["max"]) if self.autoscale else (min(counts), max(counts))
        return int(least), int(most)

    @property
    def cache_tokens(self) -> int:
        """Of a rank, in both tiers."""
        return self.kv_tokens + (self.offload_tokens or 0) // self.dp

    @property
    def schedulers(self) -> int:
        """Each has the limits above. Of a scaled pool, the most that it may have."""
        return self.replica_range[1] * self.dp


class CacheLayout(Struct, frozen=True):
    """What a cached prefix takes in a hybrid model, in the unit of `kv_tokens`."""

    token_share: float = 1.0  # of a token, since only some layers keep it
    checkpoint_tokens: float = 0.0  # that each request leaves behind
    prefill_tokens: float = 0.0  # that the windows of a step's prompts hold
    keeps_outputs: bool = True  # a later prompt can resume after the response, and not only after the prompt
    resumes_every: int = 16  # tokens


class ClientConfig(Struct, kw_only=True):
    api: str
    dialect: str
    prompts: Literal["token ids", "text"]
    ignore_eos: bool
    timeout_s: float | None = None
    extra_body: dict[str, Setting] = {}
    cache_reset: bool = False
    hardware: Hardware | None = None
    workers: int | None = None
    clock_offsets_ms: list[float] | None = None
    proxy: str | None = None
    metrics_urls: list[str] | None = None
    has_tokenizer: bool = False  # text prompts were built with the model's tokenizer
    template_tokens: int = 0  # what the server added to the trial request's prompt


class TargetConfig(Struct, kw_only=True, dict=True):
    kind: TargetKind = "endpoint"
    model: str | None = None
    urls: list[str] | None = None
    gpus: int | None = None
    hardware: Hardware | str | None = None  # a simulated device has only a name
    cost_profile: str | None = None  # where a simulation's costs come from
    error_band: ErrorBand | None = None  # of a simulation, before any widening
    runtime: dict[str, Any] | None = None  # what the server says of itself
    engine_options: dict[str, Setting] | None = None  # of a cbench engine, with its defaults filled in
    kv_bytes: int | None = None
    gpu_memory: GpuMemory | None = None  # of each simulated GPU
    cache_layout: CacheLayout | None = None
    client: ClientConfig | None = None
    prefill: "TargetConfig | None" = None  # a prefill pool. `gpus` counts it too, and the rest is the decode pool's

    @property
    def simulated(self) -> bool:
        return self.kind == "simulator"

    @property
    def generates(self) -> bool:
        """Embeddings have no output tokens, so they have no TTFT, ITL or TPOT either."""
        return self.client is None or self.client.api != "embeddings"

    @cached_property
    def engine(self) -> EngineSettings | None:
        return msgspec.convert(self.engine_options, EngineSettings) if self.engine_options else None

    @property
    def engines(self) -> dict[str, EngineSettings]:
        """By pool: prefill and decode, or one with no name where every replica does both."""
        pools = {"prefill": self.prefill, "decode": self} if self.prefill else {"": self}
        return {name: pool.engine for name, pool in pools.items() if pool.engine}


class RunConfig(Struct, kw_only=True):
    """With the workload, which is stored beside it."""

    target: TargetConfig = field(default_factory=TargetConfig)
    seed: int | None = None
    same_prompts: bool = False
    shared_prefixes: bool = False
    cbench_version: str | None = None
    workload_title: str | None = None  # of a workload that has no name of its own
    target_options: list[str] | None = None  # the words that choose this target again, if they are known
    withheld_options: list[str] = []  # flags that were given too, whose values may be secret


def token_rate(config: RunConfig | None) -> str:
    """The metric that stands for a run's tokens a second."""
    return "output_tokens_per_s" if config is None or config.target.generates else "prompt_tokens_per_s"


# The stored description of a run, with a label for each key and often a sentence for a value.
Contract = dict[str, object]


def config_from_contract(contract: Contract) -> RunConfig:
    """Folders written before `config` existed hold the same facts among the contract's text."""
    memory = contract.get("memory_limit")
    target = contract | {
        "kind": contract.get("target", "endpoint"),
        "kv_bytes": memory.get("kv_bytes") if isinstance(memory, dict) else None,
    }
    return msgspec.convert(contract | {"target": target, "cbench_version": contract.get("cbench")}, RunConfig)
