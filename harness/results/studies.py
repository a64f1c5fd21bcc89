"""The content of sweep.json, capacity.json, tune.json, plan.json, compare.json and history.json.

Every field that a release adds has a default, so that older files still decode.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Literal

import msgspec
from msgspec import Struct, field

from cbench.harness.errors import BadInput
from cbench.harness.formatting import pluralize
from cbench.harness.results.config import Contract, RunConfig, Setting, config_from_contract
from cbench.harness.results.folder import FORMAT_VERSION, RunWarning, read_json
from cbench.harness.results.summary import LimitValue, PredictionError, SteadyState

StudyStatus = Literal["complete", "interrupted", "failed"]
DATA_DIGEST = "data_digest"  # among a history's settings
RankedBy = Literal["goodput", "throughput", "capacity"]
DecidedBy = RankedBy | Literal["gpu_hours"]
TIE = 0.03  # a sweep does not tell apart scores, capacities or costs that are closer than this


class ProbeResult(Struct):
    """What turned relative rates and limits into numbers."""

    saturated_rate_per_s: float | None = None  # of arrivals, each of which may be a session
    idle_s: dict[str, dict[str, float]] = {}  # latencies on the idle target, by class
    rates: list[str] = []  # each relative rate, and what it became
    limits: list[str] = []
    bounds: list[str] = []  # the caps and floors that applied


class PointClass(Struct):
    attainment: float | None
    met: bool | None
    latency_ms: dict[str, dict[str, float | None]] = {}  # where there are several classes


class PointMetrics(Struct, kw_only=True):
    """The metrics of one setting, as means over its repeats. A point that has not run has the defaults."""

    goodput_per_s: float | None = None
    attainment: float | None = None
    met: bool | None = None
    classes: dict[str, PointClass] = {}
    worst_class: str | None = None
    limiting: str | None = None
    slo_scale: float | None = None
    starved: float | None = None
    preemptions: float | None = None
    slot_utilization: float | None = None
    prefix_hit_rate: float | None = None
    imbalance: float | None = None
    requests_per_s: float | None = None
    output_tokens_per_s: float | None = None
    offered_per_s: float | None = None
    steady_state: SteadyState | None = None
    latency_ms: dict[str, dict[str, float | None]] = {}  # by latency, then by p50, p95, p99 and max
    worst_ratio: float = 0.0  # the highest p95 / limit
    noise: float = 0.0  # half the 95% interval of the metric that ranks it, from the spread of its repeats
    top_cause: str | None = None
    warnings: list[str] = []  # their codes
    prompt_tokens_per_s: float | None = None  # of embeddings, which have no output
    gpu_hours: float | None = None  # of a simulated fleet that is scaled

    @property
    def tokens_per_s(self) -> float | None:
        return self.prompt_tokens_per_s if self.output_tokens_per_s is None else self.output_tokens_per_s


class Bounds(Struct):
    """An end that was not found is None."""

    low: float | None = None
    high: float | None = None


class PointCapacity(Struct):
    """The highest rate that passed and the lowest that failed, on the schedule that all points share."""

    rate_per_s: float | None
    failed_at_per_s: float | None
    simulated: bool


class SweepPoint(PointMetrics, kw_only=True):
    settings: dict[str, Setting]
    folder: str
    status: Literal["complete", "pending", "failed"] = "pending"
    error: str | None = None
    runs: list[str] = []
    predicted: "SweepPoint | None" = None
    capacity: PointCapacity | None = None
    tie: bool = False
    limits: list[LimitValue] = []
    batches: list[float] = []  # its score in each tenth of the requests, over the mean of those
    scaled_by: Literal["rate", "concurrency"] | None = None
    server_settings: dict[str, Setting] = {}  # the values that it put into --serve-cmd

    @property
    def score(self) -> float:
        """Goodput, or throughput where no SLO was declared."""
        return (self.tokens_per_s if self.met is None else self.goodput_per_s) or 0.0

    @property
    def is_eligible(self) -> bool:
        """It meets its SLO in every class, and starves no request."""
        return self.status == "complete" and self.met is not False and not (self.met and self.starved)

    @property
    def passes_for_now(self) -> bool:
        return bool(self.met) and "queue_growing" in self.warnings

    @property
    def is_short_lived(self) -> bool:
        """It passed its own run, but its queue grew, or the search for its capacity failed at a lower rate."""
        failed_at = self.capacity.failed_at_per_s if self.capacity else None
        return self.passes_for_now or bool(self.met and failed_at and failed_at <= (self.offered_per_s or 0))

    @property
    def capacity_per_s(self) -> float:
        return (self.capacity and self.capacity.rate_per_s) or 0.0


class CapacityProbe(PointMetrics, kw_only=True):
    rate_per_s: float  # the arrivals really offered; in a closed loop, the requests completed
    concurrency: int | None = None
    folder: str
    passed: bool | None = None  # None for a run that was too short to judge, and was repeated
    reason: str | None = None
    significant: bool = False  # the verdict is beyond sampling noise
    stopped_early: bool = False  # so its rates and latencies cover only its start
    requests: int | None = None
    # What the verdict rests on: the steady windows of every run at this load. The other figures are of the last run.
    limits: list[LimitValue] = []
    judged_attainment: dict[str, float] = {}  # by class

    @property
    def load(self) -> float:
        return self.concurrency or self.rate_per_s


class Study(Struct, kw_only=True):
    kind: ClassVar[str]
    format_version: int = FORMAT_VERSION
    simulated: bool
    warnings: list[RunWarning] = []
    notes: list[str] = []  # the messages of the warnings, which is all that releases before 0.3 stored

    def __post_init__(self) -> None:
        self.warn(*(RunWarning("note", note) for note in self.notes if not self.warnings))

    def warn(self, *warnings: RunWarning) -> None:
        self.warnings = list(dict.fromkeys([*self.warnings, *warnings]))
        self.notes = [warning.message for warning in self.warnings]


class LoadStudy(Study, kw_only=True):
    """A study that puts load on a target. Its configuration is that of one of its runs."""

    name: str
    status: StudyStatus
    config: RunConfig | None = None
    contract: Contract | None = None
    limits_ms: dict[str, dict[str, float]] = {}  # by class, then by limit: ttft, or p99_ttft

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.contract and not self.config:
            self.config = config_from_contract(self.contract)

    @property
    def measured(self) -> Sequence[PointMetrics]:
        """Its points or probes that have run."""
        return []


class SweepResult(LoadStudy, kw_only=True):
    kind = "sweep"
    ranked_by: RankedBy
    best: SweepPoint | None
    reason: str = ""  # why the best point is the best, and why any others tie with it
    points: list[SweepPoint]
    simulated_points: list[SweepPoint] = []
    price_per_gpu_hour: float | None = None
    probe: ProbeResult = field(default_factory=ProbeResult)
    fingerprint: str = ""
    inputs: dict[str, str] = {}  # a digest of each input, for --resume
    decided_by: DecidedBy | None = None  # what sets the best apart, where `ranked_by` could not
    leader_config: RunConfig | None = None

    @property
    def measured(self) -> Sequence[PointMetrics]:
        return self.done

    @property
    def done(self) -> list[SweepPoint]:
        return [point for point in self.points if point.status == "complete"]

    @property
    def leader(self) -> SweepPoint | None:
        """The best point, or else the one that comes closest to the SLO."""

        def distance(point: SweepPoint) -> tuple[bool, bool, float, float]:
            return not point.is_eligible, not point.met, point.slo_scale or math.inf, -(point.attainment or 0)

        return self.best or min(self.done, key=distance, default=None)

    @property
    def basis(self) -> DecidedBy:
        """Earlier releases stored no `decided_by`."""
        if self.decided_by or not self.best:
            return self.decided_by or self.ranked_by
        return "gpu_hours" if self.best.gpu_hours else "capacity" if self.best.capacity_per_s else self.ranked_by


class CapacityResult(LoadStudy, kw_only=True):
    """`low`, `high` and `interval` are in the unit of the search: arrivals a second, or users."""

    kind = "capacity"
    search: Literal["rate", "concurrency"] = "rate"
    rate_per_s: float | None  # arrivals, so sessions where there are turns
    requests_per_s: float | None = None
    concurrency: int | None = None
    low: float | None  # the highest load that passed
    high: float | None  # the lowest load that failed
    interval: Bounds = field(default_factory=Bounds)  # 95%, with sampling noise
    limiting: str | None = None  # the limit that breaks first, such as ttft, p99_ttft or queue_growth
    limiting_class: str | None = None
    probes: list[CapacityProbe]

    @property
    def measured(self) -> Sequence[PointMetrics]:
        return self.probes

    @property
    def highest_pass(self) -> CapacityProbe | None:
        """The probe that gave the capacity."""
        capacity, passed = self.concurrency or self.rate_per_s, [probe for probe in self.probes if probe.passed]
        return min(reversed(passed), key=lambda probe: abs(probe.load - capacity), default=None) if capacity else None


class TuneCandidate(Struct, kw_only=True):
    settings: dict[str, Setting]
    options: list[str]  # as command-line words
    rate_per_s: float | None = None  # its capacity, if it led the search at some time
    tested_at_per_s: float | None = None
    slo_scale: float | None = None  # at that rate: below 1 meets the SLO


class TunedSettings(Struct, kw_only=True):
    settings: dict[str, Setting]
    options: list[str]
    vllm_options: list[str] = []
    sglang_options: list[str] = []
    rate_per_s: float | None = None  # confirmed on seeds that the search did not use
    interval: Bounds = field(default_factory=Bounds)
    limiting: str | None = None
    folder: str | None = None  # of that capacity search
    run: str | None = None  # the folder of its highest probe that passed
    limits: list[LimitValue] = []  # there


class TuneResult(LoadStudy, kw_only=True):
    kind = "tune"
    best: TunedSettings | None
    baseline: TunedSettings | None = None  # the default settings
    candidates: list[TuneCandidate] = []
    runs: int = 0


PlanOutcome = Literal[
    "best", "costlier", "misses_slo", "too_slow", "pruned", "does_not_fit", "may_not_start", "unconfirmed", "untested"
]


def fleet_name(label: str, prefill_label: str | None, replicas: int | None = None, prefills: int | None = None) -> str:
    """Without numbers of replicas, it names their type."""

    def name(replicas: int | None, label: str, role: str = "") -> str:
        if replicas:
            return f"{pluralize(replicas, f'{role} replica'.strip())} of {label}"
        return f"{label} for {role}" if role else label

    if prefill_label is None:
        return name(replicas, label)
    return f"{name(prefills, prefill_label, 'prefill')} and {name(replicas, label, 'decode')}"


class PoolDescription(Struct, kw_only=True):
    gpu: str  # as --simulate takes it
    label: str  # of its type of replica
    tp: int
    dp: int = 1
    ep: int = 1
    replicas: int | None  # None where no number would do; a lower bound where arithmetic pruned it


class FleetDescription(PoolDescription, kw_only=True):
    prefill: PoolDescription | None = None  # the fields above are then the decode pool's
    gpus: int | None  # of both pools
    settings: dict[str, Setting]  # those that the search chose, and the limits of a step
    options: list[str]  # all but --tp and --replicas, as command-line words
    cost_per_hour: float | None

    @property
    def name(self) -> str:
        prefill_label, prefills = (self.prefill.label, self.prefill.replicas) if self.prefill else (None, None)
        return fleet_name(self.label, prefill_label, self.replicas, prefills)

    @property
    def target_options(self) -> list[str]:
        """The words that simulate it."""
        return ["--simulate", self.gpu, "--tp", str(self.tp), "--replicas", str(self.replicas), *self.options]

    @property
    def type_name(self) -> str:
        return fleet_name(self.label, self.prefill.label if self.prefill else None)


class PlanCandidate(FleetDescription, kw_only=True):
    cost_per_million_output_tokens: float | None = None
    outcome: PlanOutcome
    reason: str  # why it lost
    met: bool | None = None  # None if it was not simulated
    slo_scale: float | None = None
    limits: list[LimitValue] = []


class Headroom(Struct):
    fraction: float  # of the planned load
    load: float  # the highest that passed
    limiting: str | None  # the limit that breaks first; None if no load that was tried failed
    limiting_class: str | None


class MarginFleet(FleetDescription, kw_only=True):
    command: str  # starts one replica
    commands: list[str] = []
    tpot_factor: float = 1.0  # how much slower than simulated it was taken to be
    ttft_factor: float = 1.0


class SlowEnd(Struct):
    """What the slow end of the error band takes. All but `cheapest` is of the plan's type of replica."""

    tpot_factor: float
    ttft_factor: float
    replicas: int | None
    cost_per_hour: float | None
    reason: str | None  # why no number of replicas will do
    fleet: MarginFleet | None = None  # those replicas, with their settings
    cheapest: MarginFleet | None = None  # of any type; None if no fleet is enough


class ReplicaLost(Struct):
    met: bool  # by the replicas that are left
    reason: str | None
    replicas: int  # how many it takes to survive the loss
    cost_per_hour: float | None
    cheapest: MarginFleet | None = None  # of any type, with its spare
    fleet: MarginFleet | None = None  # of the plan's type, with a spare in each pool that needs one


class OtherKind(Struct):
    """The cheapest disaggregated fleet if the plan is aggregated, and the cheapest aggregated one if it is not."""

    fleet: MarginFleet | None
    extra_cost: float | None  # as a fraction of the plan's
    reason: str | None  # why there is none


class ScheduleEntry(Struct, omit_defaults=True):
    start_s: float  # when they are asked for. They cost from then on, and serve after the start-up time
    replicas: int
    prefill_replicas: int = 0


class SizeCapacity(Struct):
    replicas: int
    prefill_replicas: int
    load: float


class DayFleet(Struct, kw_only=True):
    """One way to serve a whole curve."""

    gpu_hours: float
    cost: float | None
    options: list[str]  # that simulate it, with the plan's own


class PlannedAutoscaler(DayFleet, kw_only=True):
    min: int
    max: int
    target: float  # unfinished requests on each replica
    manifest: str  # for Kubernetes
    replicas: list[float]  # expected, in equal parts of the curve


class DayPlan(Struct, kw_only=True):
    span_s: float
    start_s: float  # of the planned window, on the curve. The schedule counts from here
    peak_at_s: float  # on the curve
    mean_load: float
    startup_s: float
    capacities: list[SizeCapacity]
    loads: list[float] = []  # in equal parts of the curve
    fixed: DayFleet
    timetable: DayFleet | None = None
    autoscaler: PlannedAutoscaler | None = None
    no_timetable: str | None = None  # why there is none
    no_autoscaler: str | None = None


class PlannedFleet(PlanCandidate, kw_only=True):
    command: str  # starts one replica, or its first node
    commands: list[str] = []  # every process, and last the router
    hosts: list[str] = []  # where each of those runs
    verify_command: str
    fresh_seeds: int  # it passed on all of them; 0 for a trace, which has one schedule
    requests: int  # in each of those runs
    folder: str  # of a simulated run of the whole fleet
    # The margins are None if the study ended before it found them.
    headroom: Headroom | None = None
    slow_end: SlowEnd | None = None  # also None without an error band
    replica_lost: ReplicaLost | None = None
    other_kind: OtherKind | None = None  # also None where only one kind was searched
    # For a curve. All of the above is then for its peak.
    schedule: list[ScheduleEntry] = []
    gpu_hours: float | None = None  # over that schedule
    day: DayPlan | None = None


class PlanResult(LoadStudy, kw_only=True):
    kind = "plan"
    search: Literal["rate", "concurrency"]
    load: float  # arrivals a second, or users
    requests_per_s: float | None
    ranked_by: Literal["cost", "gpus"]
    max_gpus: int
    device: str = "GPU"  # what a fleet is counted in: a machine, where the cost profiles are of CPUs
    best: PlannedFleet | None
    candidates: list[PlanCandidate]
    prediction_error: PredictionError | None = None  # of the best
    title: str | None = None  # what a reader would call the workload
    is_trace: bool = False  # `load` is then only the mean
    search_options: list[str] | None = None  # the words that repeat this search, with --like and its folder
    runs: int = 0


class MetricChange(Struct, kw_only=True):
    """`low` and `high` bound the difference, b - a."""

    a: float
    b: float
    difference: float
    low: float | None
    high: float | None
    change: float | None  # difference / a
    verdict: Literal["better", "worse", "unclear"]
    # For an unclear verdict: whether the interval rules out a regression of the minimum effect.
    evidence: Literal["no_change", "too_little_data"] | None = None
    reason: str | None = None  # why it gets no verdict


class Regression(Struct):
    name: str  # as in `regressions`: a metric or `slo`, after `CLASS.` where there are several classes
    traffic_class: str | None
    metric: str  # `slo` when the SLO went from met to missed, and `failures` when more requests failed
    change: float | None
    message: str


class Difference(Struct):
    a: object
    b: object


class IdenticalResponses(Struct):
    compared: int
    identical: int


class ComparedSide(Struct):
    folders: list[str]  # of its runs
    config: RunConfig
    warnings: list[RunWarning]
    met: bool | None
    limits: list[LimitValue] = []  # as means over its runs
    requests: int | None = None  # of its first run
    gpu_hours: float | None = None  # of a simulated fleet that is scaled


class Comparison(Struct, kw_only=True):
    a: str
    b: str
    sides: list[ComparedSide] = []  # a and b
    paired: bool
    repeats: list[int]
    metrics: dict[str, MetricChange]
    classes: dict[str, dict[str, MetricChange]] = {}  # where there are several
    contract_differences: dict[str, Difference]
    responses: IdenticalResponses | None = field(name="replies")
    regressions: list[str] = []  # the largest first
    regression_details: list[Regression] = []
    too_little_data: list[str] = []  # gated metrics whose interval cannot rule out a regression
    gained_slo: bool = False  # b meets the SLO that a missed, at the same load and limits


class ComparedSweep(Struct):
    name: str
    price_per_gpu_hour: float | None
    result: SweepResult


class CompareResult(Study, kw_only=True):
    kind = "compare"
    comparisons: list[Comparison]
    confidence: float | None = None
    min_effect: float | None = None
    sweeps: list[ComparedSweep] = []  # in place of comparisons, when the sides are sweeps over concurrency
    per_user: float | None = None  # the output tokens/s per user at which sweeps are compared, if it was chosen
    reports: dict[str, str] = {}  # the relative path of each side's report


class HistoryRun(Struct):
    name: str  # its path within the folder of runs
    folder: str  # relative to the history's own folder
    started: str
    tags: dict[str, str]
    met: bool | None
    metrics: dict[str, float]  # attainment is that of the worst class
    limits: list[LimitValue] = []  # of a run from an earlier release, only those on percentiles


class HistoryChange(Struct):
    run: int  # the index of the first run at the new level
    metric: str
    before: float  # the medians of the runs on each side
    after: float
    verdict: Literal["better", "worse"]


class HistorySwitch(Struct):
    """A configuration that began when another of its workload had ended."""

    group: int  # the index of that other
    settings: dict[str, Difference]


class HistoryGroup(Struct):
    """The runs of one configuration, oldest first."""

    name: str
    config: RunConfig
    settings: dict[str, object]  # what sets it apart from the other groups of its workload
    runs: list[HistoryRun]
    changes: list[HistoryChange]
    follows: HistorySwitch | None = None
    limits_ms: dict[str, dict[str, float]] = {}  # of its newest run: by class, then by limit
    target: float | None = None  # the attainment that the SLO asks for


class HistoryResult(Study, kw_only=True):
    kind = "history"
    source: str  # the folder of runs
    groups: list[HistoryGroup]


STUDIES: dict[str, type[Study]] = {
    study.kind: study for study in (SweepResult, CapacityResult, TuneResult, PlanResult, CompareResult, HistoryResult)
}


def study_kind(folder: Path) -> str | None:
    return next((kind for kind in STUDIES if (folder / f"{kind}.json").is_file()), None)


def read_study(folder: Path, kind: str) -> Study:
    path = folder / f"{kind}.json"
    try:
        return msgspec.convert(read_json(path), STUDIES[kind])
    except msgspec.ValidationError as error:
        raise BadInput(f"{path} is damaged: {error}") from error
