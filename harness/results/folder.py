"""Result folders: where they go, and what run.json holds."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from cbench.harness.errors import BadInput, CbenchError
from cbench.harness.metrics import REQUEST_LIMITS
from cbench.harness.results.config import Contract, RunConfig, config_from_contract
from cbench.harness.results.records import FleetRecord

FORMAT_VERSION = 1

INFO, JOURNAL, WORKLOAD, SUMMARY, REPORT = "run.json", "journal.bin", "workload.yaml", "summary.json", "report.html"
FLEET_RUN, REPLICA_RUN = "fleet", "one-replica"  # the folders of a plan's runs
AUTOSCALER = "autoscaler.yaml"  # of a plan for a curve
REQUESTS, STEPS, SAMPLES, HISTOGRAMS = "requests.parquet", "steps.parquet", "server_metrics.parquet", "latency.hlog"
ENGINE_LOG = "engine.log"

Status = Literal["running", "complete", "interrupted", "failed"]


class RunWarning(Struct, frozen=True):
    code: str
    message: str


class PercentileLimit(Struct, frozen=True):
    latency: str
    percentile: float
    limit_s: float

    @property
    def name(self) -> str:
        return f"p{self.percentile:g}_{self.latency}"


class ClassInfo(Struct):
    limits_s: dict[str, float] = {}  # on each request
    attainment: float | None = None  # the fraction of requests that must meet them
    tenant: str | None = None
    declared_rate_per_s: float | None = None
    percentile_limits: list[PercentileLimit] = []
    process: str | None = None  # of its arrivals
    period_s: float | None = None  # of an on/off process
    session_think_s: float = 0.0  # the think time within a long session
    session_times_s: list[float] = []  # after a steady start: a whole session's mean, p50, p95, p99 and maximum
    ends_itself: bool = False  # its output lengths are only limits

    @property
    def has_slo(self) -> bool:
        return bool(self.limits_s or self.percentile_limits)

    @property
    def goodput_limits_s(self) -> dict[str, float]:
        """What a good request meets. An SLO on percentiles alone lends it each latency's loosest limit."""
        by_limit = sorted(self.percentile_limits, key=lambda limit: limit.limit_s)
        return self.limits_s or {limit.latency: limit.limit_s for limit in by_limit if limit.latency in REQUEST_LIMITS}

    @property
    def error_budget(self) -> float:
        """The largest fraction of requests that can fail to be good while the SLO is met."""
        if self.attainment is not None:
            return 1 - self.attainment
        return min(sum(1 - limit.percentile / 100 for limit in self.percentile_limits), 1.0)

    def same_slo(self, other: "ClassInfo") -> bool:
        same_limits = self.limits_s == other.limits_s and set(self.percentile_limits) == set(other.percentile_limits)
        return same_limits and self.attainment == other.attainment


class StudyLink(Struct):
    """The study that a run belongs to."""

    kind: str
    label: str  # what sets this run apart from the study's others
    root: str  # the study's folder, relative to the run's


class Advice(Struct):
    options: list[str]  # command-line words to add to the run's
    attainment: float | None = None  # in a simulated replay with them
    tested: bool = False
    meets_slo: bool | None = None
    limiting: str | None = None  # what still fails with them, such as p99_ttft, queue_growth or failures
    detail: str = ""  # the same in words, such as "TTFT p99 is 218 ms"


class AdviceResult(Struct):
    advice: list[Advice] = []  # best first
    note: str = ""  # how it was tested, or why nothing helps
    overload: float | None = None  # the run's load over the load at which the best settings meet the SLO
    was_tested: bool = True
    out_of_reach: bool = False  # the SLO is missed even at a small fraction of the load


class Prediction(Struct):
    """What a simulated run said of this one."""

    folder: str
    met: bool | None
    attainment: float | None
    sent_per_s: float | None
    output_tokens_per_s: float | None
    latency_ms: dict[str, dict[str, float | None]]  # by latency, then by mean, p50, p95 and p99
    error_band: dict[str, tuple[float, float]]  # of real / simulated, by latency
    is_closed_loop: bool = False  # its rate then follows the server's speed
    model: str | None = None
    fleet: str | None = None  # the folder of the whole fleet's run, where this is one replica of a plan
    failed_share: float | None = None
    output_tokens: float | None = None  # the mean of the requests that succeeded


class CacheCurve(Struct):
    """The prefix cache's hit rate at each size, from a run's reuse distances."""

    tokens: list[int]  # of each replica's cache, or each rank's, over both tiers
    hit_rates: list[float]
    reusable: float  # the hit rate of one unlimited cache for all replicas
    unsure: list[tuple[int, int]] = []  # ranges of size in which the misses would change the run's timing
    replayed: list[int] = []  # the sizes that were simulated, if more than the run's own

    @property
    def enough_tokens(self) -> int:
        """The size that is within a point of the best hit rate."""
        return next(
            size for size, rate in zip(self.tokens, self.hit_rates, strict=True) if rate >= self.hit_rates[-1] - 0.01
        )


class RunInfo(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    name: str
    started: str  # ISO 8601
    status: Status = "running"
    failure: str | None = None
    config: RunConfig = field(default_factory=RunConfig)
    contract: Contract = {}
    classes: dict[str, ClassInfo]
    data_digest: str | None = None  # of the traces, datasets and curves that the workload read
    planned_requests: int | None = None
    offered_s: float | None = None  # None for closed loops and offline
    concurrency: int | None = None  # the users of a closed loop
    starts_steady: bool = False
    cache_curve: CacheCurve | None = None
    fleet: FleetRecord = field(default_factory=FleetRecord)
    ended_s: float | None = None
    starved_after_s: float | None = None
    loop_lag_ms: dict[str, float] | None = None
    advice: AdviceResult | None = None
    prediction: Prediction | None = None
    warnings: list[RunWarning] = field(default_factory=list, name="notices")
    tags: dict[str, str] = {}
    study: StudyLink | None = None

    @property
    def has_curve(self) -> bool:
        return any(traffic.process == "curve" for traffic in self.classes.values())

    @property
    def period_s(self) -> float | None:
        return max(filter(None, (traffic.period_s for traffic in self.classes.values())), default=None)


def check_unused(out: Path | None) -> None:
    try:
        if out and out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise BadInput(f"--out {out} already holds something, and results are never overwritten; name a new folder")
    except OSError as error:
        raise BadInput(f"--out {out} cannot be used: {error.strerror}") from error


def new_folder(out: Path | None, name: str) -> Path:
    check_unused(out)
    stem = f"{datetime.now():%Y%m%d-%H%M%S}-{slug(name.replace(',', ''))}"
    try:
        if out:
            out.mkdir(parents=True, exist_ok=True)
            return out
        Path("results").mkdir(exist_ok=True)
        for attempt in count(1):
            folder = Path("results", stem if attempt == 1 else f"{stem}-{attempt}")
            try:
                folder.mkdir()
            except FileExistsError:
                continue
            break
    except OSError as error:
        raise BadInput(
            f"the folder {out or 'results'} cannot be made: {error.strerror}; choose another --out"
        ) from error
    return folder


def run_folders(folder: Path) -> list[Path]:
    """The runs of `run --repeats`, in order, or else the folder itself."""
    repeats = [] if (folder / INFO).exists() else [info.parent for info in folder.glob(f"repeat-*/{INFO}")]
    return sorted(repeats, key=lambda run: (len(run.name), run.name)) or [folder]


def slug(name: str) -> str:
    return re.sub(r"[^\w.=-]+", "-", name, flags=re.ASCII).strip("-.")[:80] or "run"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write. The file takes its name only when it is whole."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        partial.replace(path)
    except OSError as error:
        raise CbenchError(f"{path} cannot be written: {error.strerror or error}") from error
    finally:
        if partial.exists():
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, "utf-8")


def write_json(path: Path, content: Any) -> None:
    """NaN and the infinities become null."""
    write_text(path, msgspec.json.format(msgspec.json.encode(content, enc_hook=_from_numpy)).decode() + "\n")


def _from_numpy(value: Any) -> Any:
    return value.tolist()


def read_json(path: Path) -> dict[str, Any]:
    """Refuses a file of a newer format version."""
    try:
        content = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
    except (OSError, msgspec.DecodeError) as error:
        raise BadInput(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from error
    if isinstance(version := content.get("format_version"), int) and version > FORMAT_VERSION:
        raise BadInput(
            f"{path.parent} has format version {version}, and this cbench reads up to {FORMAT_VERSION}; upgrade cbench"
        )
    return content


def read_info(folder: Path) -> RunInfo:
    if (folder / SUMMARY).exists():
        with _unless_damaged():
            read_json(folder / SUMMARY)
    if not (folder / INFO).is_file():
        raise BadInput(
            f"{folder} is not a run folder: {f'it has no {INFO}' if folder.exists() else 'it does not exist'}"
        )
    try:
        content = read_json(folder / INFO)
        info = msgspec.convert(content, RunInfo)
        if "config" not in content:
            info.config = config_from_contract(info.contract)
        return info
    except msgspec.ValidationError as error:
        raise BadInput(f"{folder / INFO} is damaged: {error}") from error


@contextmanager
def _unless_damaged() -> Iterator[None]:
    """A damaged summary can be rebuilt. One from a newer release must not be."""
    try:
        yield
    except BadInput as error:
        if error.__cause__ is None:
            raise
