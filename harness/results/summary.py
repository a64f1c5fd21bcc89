"""The content of summary.json. What is unknown is None."""

import math
from typing import Literal, NamedTuple

from msgspec import Struct, field

from cbench.harness.results.config import Contract, RunConfig
from cbench.harness.results.folder import FORMAT_VERSION, Advice, CacheCurve, Prediction, RunWarning, Status


class Interval(NamedTuple):
    """A 95% confidence interval. An end that the run cannot bound is None."""

    low: float | None
    high: float | None


class LatencyStats(Struct):
    """In milliseconds."""

    count: int = 0
    mean: float | None = None
    p50: float | None = None
    p95: float | None = None
    p99: float | None = None
    max: float | None = None

    def at(self, statistic: str) -> float | None:
        return getattr(self, statistic)


class RequestCounts(Struct):
    scheduled: int
    ok: int
    error: int
    timeout: int
    rejected: int
    cancelled: int
    unfinished: int

    @property
    def failed(self) -> int:
        return self.error + self.timeout + self.rejected


class Throughput(Struct):
    requests_per_s: float | None
    output_tokens_per_s: float | None
    prompt_tokens_per_s: float | None
    output_tokens_per_s_per_user: float | None  # 1 / mean TPOT


class SteadyState(Struct):
    """Rates over the window between the ramp-up and the drain."""

    start_s: float
    end_s: float
    requests_per_s: float
    output_tokens_per_s: float | None
    output_tokens_per_s_per_gpu: float | None
    output_tokens_per_s_per_user: float | None
    goodput_per_s: float | None
    prompt_tokens_per_s: float | None = None  # of embeddings


class PercentileResult(Struct):
    """A limit such as p99_ttft, in which a failed request counts as infinitely slow."""

    latency: str
    percentile: float
    limit_ms: float
    value_ms: float | None  # None if failures reach this percentile, or if no request has this latency
    met: bool


class LimitValue(Struct):
    traffic_class: str
    name: str  # such as p99_ttft
    limit_ms: float
    value_ms: float | None  # None if failures reach this percentile

    @property
    def ratio(self) -> float:
        return math.inf if self.value_ms is None else self.value_ms / self.limit_ms

    @property
    def is_over(self) -> bool:
        return self.ratio > 1 + 1e-9


class SloResult(Struct, kw_only=True):
    """Over the requests that have an SLO."""

    attainment: float | None = None
    goodput_per_s: float | None = None
    broken: dict[str, int] | None = None  # how many requests exceeded each limit
    met: bool | None = None


class ClassSlo(SloResult, kw_only=True):
    target: float | None = None  # None without limits on each request
    limits_ms: dict[str, float] = {}
    percentiles: dict[str, PercentileResult] = {}


class RunSlo(SloResult, kw_only=True):
    worst_class: str | None = None  # the one furthest from its SLO, which is the headline
    limiting: str | None = None  # the limit of that class that is most exceeded, such as ttft or p99_ttft
    slo_scale: float | None = None  # the factor on all limits at which the SLO is just met
    queue_growth: float | None = None  # seconds of delay gained each second
    growing_class: str | None = None  # the one whose queue grew fastest
    too_close_to_call: bool | None = None  # a simulated verdict would flip within the error band
    builds_up_s: float | None = None  # how long the load of sessions takes to, if the run ended before then


class SessionStats(Struct):
    """The times are of the whole sessions: those whose every turn was sent and succeeded."""

    started: int
    whole: int
    time_ms: LatencyStats  # from the first turn's arrival to the last token of the last
    waiting_ms: LatencyStats  # the part of that in which it had a request in flight
    # After a steady start, which cuts most sessions: the time of any whole session, at the run's mean TTFT and TPOT.
    estimated_time_ms: LatencyStats | None = None


class GroupSummary(Struct, kw_only=True):
    """Of any group of requests."""

    requests: RequestCounts
    throughput: Throughput
    latency_ms: dict[str, LatencyStats]


class ClassSummary(GroupSummary, kw_only=True):
    slo: ClassSlo
    intervals: dict[str, Interval] = {}
    sessions: SessionStats | None = None


class ReplicaSummary(GroupSummary, kw_only=True):
    url: str  # a simulated replica has only a name
    slo: SloResult
    prefix_hit_rate: float | None = None


class ModelSummary(GroupSummary, kw_only=True):
    slo: SloResult


class EngineStats(Struct, kw_only=True):
    steps: int | None = None
    preemptions: int | None = None
    forced_preemptions: int | None = None
    swaps: int | None = None
    swapped_bytes: int | None = None
    evictions: int | None = None
    draft_tokens: int | None = None
    accepted_tokens: int | None = None
    accepted_length: float | None = None  # with speculation: the mean tokens that a step gave a decoding sequence
    slot_utilization: float | None = None  # running sequences / max_seqs
    recomputed_tokens: int | None = None
    starved: int | None = None
    out_of_memory: int | None = None
    prefix_hit_rate: float | None = None  # over both tiers
    offload_hit_rate: float | None = None  # the share of prompt tokens that came from host memory
    peak_running: float | None = None  # on one replica, over its ranks
    peak_waiting: float | None = None
    peak_kv_usage: float | None = None


class PoolSummary(Struct, kw_only=True):
    """The prefill pool or the decode pool."""

    name: str
    hardware: str | None
    replicas: int
    tp: int
    dp: int
    ep: int
    gpus: int | None
    utilization: float | None  # its work in full steps, over the time that it had
    peak_running: float | None
    peak_waiting: float | None
    peak_kv_usage: float | None


class Disaggregation(Struct):
    pools: list[PoolSummary]
    transfer_utilization: float | None  # of the links of the pool in which they are busier
    bottleneck: str | None  # prefill, decode or transfer: whichever is nearest to its capacity


class FleetStats(Struct):
    """Of a simulation. Replicas cost while they start and while they drain."""

    gpu_hours: float
    peak_replicas: int  # the most that were asked for at once; with a prefill pool, of the decode pool
    mean_gpus: float


class Hour(Struct):
    """The requests that arrived in one hour."""

    start_s: float
    requests: int
    attainment: float | None
    met: bool | None


class ClientStats(Struct):
    achieved_rate_per_s: float | None
    send_lag_ms: LatencyStats
    loop_lag_ms: dict[str, float] | None
    peak_concurrency: int
    tokens_counted_by: dict[str, int]


class Fairness(Struct):
    index: float  # Jain's
    served_over_fair_share: dict[str, float]


class PromptLengthBucket(Struct):
    from_tokens: int
    to_tokens: int
    requests: int
    attainment: float | None
    latency_ms: dict[str, LatencyStats]


class ErrorGroup(Struct):
    outcome: str
    message: str
    count: int


class Cause(Struct):
    """One cause of SLO misses, with the rule of thumb against it."""

    cause: str
    label: str
    share: float
    seconds: float
    requests: int  # the misses whose main cause it is
    options: str | None = field(name="try")
    advice: str = ""


class PredictionError(Struct):
    """Where real / simulated fell in 80% of comparable measurements, as [low, high]."""

    tpot: tuple[float, float]
    ttft: tuple[float, float]


class Summary(GroupSummary, kw_only=True):
    format_version: int = FORMAT_VERSION
    name: str
    started: str
    status: Status
    tags: dict[str, str] = {}
    config: RunConfig
    contract: Contract
    slo: RunSlo
    limits: list[LimitValue] = []  # each beside its latency; one on each request is read at the attainment target
    scaled_by: Literal["rate", "concurrency"] | None = None  # what sets the load; None where all arrives at once
    follows_curve: bool = False  # then `steady_state` is over the whole curve, and there are no intervals
    steady_state: SteadyState | None
    sessions: SessionStats | None = None
    engine: EngineStats
    cache_curve: CacheCurve | None = None
    client: ClientStats
    classes: dict[str, ClassSummary]
    models: dict[str, ModelSummary] = {}  # where the workload names any: the busiest first
    replicas: list[ReplicaSummary]
    imbalance: float | None = None  # the busiest replica's prompt and output tokens, over the mean
    disaggregation: Disaggregation | None = None
    fleet: FleetStats | None = None
    hours: list[Hour] = []  # of a run of over an hour whose rate is a curve, or whose fleet is scaled
    fairness: Fairness | None
    by_prompt_length: list[PromptLengthBucket]
    intervals: dict[str, Interval]
    prediction_error: PredictionError | None = None
    prediction: Prediction | None = None  # with --verify
    errors: list[ErrorGroup]
    causes: list[Cause] | None
    evidence: list[str] = []
    advice: list[Advice] = []  # best first
    advice_note: str | None = None
    overload: float | None = None
    out_of_reach: bool = False  # replays missed the SLO even at a small fraction of the load
    warnings: list[RunWarning] = []

    @property
    def failed_share(self) -> float:
        return self.requests.failed / max(self.requests.scheduled, 1)

    @property
    def mean_output_tokens(self) -> float | None:
        """Of the requests that succeeded."""
        tokens, requests = self.throughput.output_tokens_per_s, self.throughput.requests_per_s
        return tokens / requests if tokens and requests else None
