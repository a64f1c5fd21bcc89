"""The evaluator under every search. It runs trials side by side, and none twice. `judge_load` says what passes.

A search is a generator: it yields the trials that it needs next, and is sent their evaluations. Several searches can so
share the workers, and no answer depends on how many workers there are.
"""

import math
import pickle
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np

from cbench.harness.analysis.engine_stats import prefix_hit_rate
from cbench.harness.analysis.live import LiveMetrics
from cbench.harness.analysis.load_verdict import LoadVerdict, judge_load
from cbench.harness.analysis.objectives import limit_values, objectives
from cbench.harness.analysis.pools import PoolLog, pool_logs
from cbench.harness.analysis.prediction_error import stretched
from cbench.harness.analysis.request_metrics import RequestMetrics, request_metrics
from cbench.harness.analysis.steady_state import steady_state, steady_window
from cbench.harness.arrays import encode_texts
from cbench.harness.errors import CbenchError
from cbench.harness.results.folder import StudyLink
from cbench.harness.results.run import read_run
from cbench.harness.results.summary import LimitValue, Summary
from cbench.harness.running.measure import RunSpec, StopRule, measure, simulate
from cbench.harness.running.progress import Progress
from cbench.harness.running.run_config import RunOptions
from cbench.harness.running.workers import Queue, Workers
from cbench.harness.targets.base import Target
from cbench.harness.targets.simulated import Simulated
from cbench.harness.workload.schedule.build import build_schedule
from cbench.harness.workload.schedule.schedule import Schedule
from cbench.harness.workload.spec.workload import Workload

CLEAR_FAILURE = 3.0  # error budgets: a run that has spent so many has failed beyond noise


@dataclass(frozen=True)
class Trial:
    """One run, and how it is judged."""

    target: Target
    workload: Workload
    options: RunOptions = field(default_factory=RunOptions)
    schedule: Schedule | None = None  # by default the workload's own, which a worker then builds
    steady_only: bool = False
    patience: float = math.inf  # it stops once a class has spent this many times its error budget for the whole run
    ttft_factor: float = 1.0  # stretches the time before each first token
    logs_steps: bool = False
    keeps_records: bool = False
    out: Path | None = None  # a run on a real server needs a folder
    label: str = "Running"
    study: StudyLink | None = None

    def spec(self) -> RunSpec:
        schedule = self.schedule or build_schedule(self.workload)
        return RunSpec(self.workload, schedule, self.options, self.out, self.label, self.study)

    def key(self) -> bytes:
        """Equal for trials that have the same evaluation. No two runs on a real server do."""
        if not self.target.simulated:
            return bytes(self.out or Path())
        judging = self.steady_only, self.patience, self.ttft_factor, self.logs_steps, self.keeps_records
        described = msgspec.json.encode(self.target.config()), self.workload.model_dump_json()
        return blake2b(pickle.dumps((described, self.schedule, judging))).digest()


@dataclass(frozen=True)
class StepUse:
    """Which of its limits a scheduler reached, from the step log."""

    blockers: frozenset[str] = frozenset()  # what kept requests in the queue
    peak_running: int = 0
    peak_step_tokens: int = 0
    peak_kv_tokens: int = 0
    preemptions: int = 0


@dataclass(frozen=True)
class Evaluation:
    verdict: LoadVerdict
    meets_slo: bool  # a pass also takes stable queues
    attainment: float | None
    shortfall: float  # 0 if the SLO is met; it grows with the share of misses and with their size
    budgets_spent: float  # the misses of the worst objective, over those that it allows
    exceeded: frozenset[str]  # the latencies that some request was too slow in
    limits: list[LimitValue]
    error: str | None  # of the first request that failed
    refused: frozenset[str]  # the classes of which the server turned a request away for want of room or time
    requests: int
    output_tokens_per_s: float
    peak_decoding: int  # on one rank of one replica
    steps: StepUse  # with a prefill pool, of the decode pool
    prefill_steps: StepUse | None = None
    hit_rate: float = 0.0  # of the prefix cache
    metrics: RequestMetrics | None = None

    @property
    def passed(self) -> bool:
        return self.verdict.passed

    @property
    def slo_scale(self) -> float:
        return self.verdict.slo_scale

    @property
    def rank(self) -> tuple[bool, float]:
        """Lower is better."""
        return not self.passed, self.slo_scale

    @property
    def reason(self) -> str:
        reason = self.verdict.reason or ""
        return f"{reason} ({self.error})" if reason and self.error else reason

    @property
    def outcome(self) -> str:
        return "PASS" if self.passed else f"FAIL, {self.reason}"


Value = TypeVar("Value")
Reply = list[Evaluation | CbenchError]
Search = Generator[list[Trial], Reply, Value]


class Evaluator:
    def __init__(self, workers: Workers | None = None, progress: Progress | None = None) -> None:
        """Without workers, trials run in this process. Those on a real server must."""
        self._workers, self._progress = workers or Workers(1), progress or Progress()
        self._known: dict[bytes, Evaluation] = {}
        self.runs = 0

    def run(self, search: Search[Value]) -> Value:
        return self.run_apart([search])[0]

    def run_apart(self, searches: Sequence[Search[Value]]) -> list[Value]:
        """For searches that share nothing that they change, so that none need wait for another's runs.

        The earlier ones get the workers first.
        """
        values: dict[int, Value] = {}
        waiting: dict[int, _Batch] = {}
        places: dict[bytes, int] = {}  # of the search that first asked for each trial that has not yet ended
        todo: Queue[bytes, Evaluation] = []

        def advance(place: int, reply: Reply | None) -> None:
            try:
                trials = next(searches[place]) if reply is None else searches[place].send(reply)
                while (batch := _Batch(trials, self._known)).is_complete:
                    trials = searches[place].send(batch.reply)
            except StopIteration as end:
                values[place] = end.value
                return
            waiting[place] = batch
            for key, trial in batch.missing.items():
                if key not in places:
                    places[key] = place
                    todo.append((key, partial(_run_and_assess, trial, self._progress)))
            todo.sort(key=lambda task: places[task[0]])

        for place in range(len(searches)):
            advance(place, None)
        for key, outcome in self._workers.run(todo):
            self.runs += 1
            del places[key]
            if isinstance(outcome, Evaluation) and not outcome.metrics:  # records are too large to keep
                self._known[key] = outcome
            for place, batch in list(waiting.items()):
                batch.add(key, outcome)
                if batch.is_complete:
                    advance(place, waiting.pop(place).reply)
        return [values[place] for place in range(len(searches))]


class _Batch:
    """The trials that a search waits for."""

    def __init__(self, trials: list[Trial], known: Mapping[bytes, Evaluation]) -> None:
        self._keys = [trial.key() for trial in trials]
        self._outcomes: dict[bytes, Evaluation | CbenchError] = {key: known[key] for key in self._keys if key in known}
        self.missing = {key: trial for key, trial in zip(self._keys, trials, strict=True) if key not in known}

    def add(self, key: bytes, outcome: Evaluation | CbenchError) -> None:
        if self.missing.pop(key, None):
            self._outcomes[key] = outcome

    @property
    def is_complete(self) -> bool:
        return not self.missing

    @property
    def reply(self) -> Reply:
        return [self._outcomes[key] for key in self._keys]


def evaluate(trial: Trial) -> Search[Evaluation]:
    [outcome] = yield [trial]
    if isinstance(outcome, CbenchError):
        raise outcome
    return outcome


def together(searches: Sequence[Search[Value]]) -> Search[list[Value]]:
    """Advances the searches in step, so that what one learns reaches the others at the same point in every run."""
    values: dict[int, Value] = {}
    replies: dict[int, Reply | None] = dict.fromkeys(range(len(searches)))
    while replies:
        wanted = {}
        for index, reply in replies.items():
            try:
                wanted[index] = next(searches[index]) if reply is None else searches[index].send(reply)
            except StopIteration as end:
                values[index] = end.value
        outcomes = iter((yield [trial for trials in wanted.values() for trial in trials]))
        replies = {index: [next(outcomes) for _ in trials] for index, trials in wanted.items()}
    return [values[index] for index in range(len(searches))]


def run_trial(trial: Trial, progress: Progress) -> tuple[RequestMetrics, Summary | None]:
    """A simulation writes nothing, and so has no summary."""
    target, spec = trial.target, trial.spec()
    should_stop = _stop_rule(spec.schedule, trial.patience)
    if isinstance(target, Simulated):
        target.logs_steps, target.traces_prefixes = trial.logs_steps, trial.keeps_records or bool(trial.out)
        return simulate(target, spec, should_stop), None
    target.prepare(spec.schedule)
    target.wait_until_idle()
    result = measure(target, spec, progress, should_stop)
    if result.was_interrupted:
        raise KeyboardInterrupt
    if result.target_failed:
        raise CbenchError(result.failure)
    return request_metrics(read_run(result.folder)), result.summary


def assess(metrics: RequestMetrics, *, steady_only: bool) -> Evaluation:
    """A run that was stopped has failed, and is judged whole, since its misses may have come before its window."""
    steady_only = steady_only and metrics.run.info.status != "interrupted"
    window, pools = steady_window(metrics), pool_logs(metrics)
    rows = window.arrivals(metrics) if window and steady_only else metrics.all_rows
    found = objectives(metrics, rows)
    missed = [objective for objective in found if not objective.met]
    exceeded = {name for name, slow in metrics.verdicts.exceeded.items() if slow.any()}
    return Evaluation(
        verdict=judge_load([metrics], steady_only=steady_only),
        meets_slo=bool(found) and not missed,
        attainment=metrics.attainment(rows),
        shortfall=sum(
            max(o.exceeded.mean() - o.error_budget, 0) + 0.1 * math.log(np.clip(o.slo_scale, 1, 1e4)) for o in missed
        ),
        budgets_spent=max((objective.budgets_spent for objective in found), default=math.inf),
        exceeded=frozenset(exceeded | {o.percentile_limit.latency for o in missed if o.percentile_limit}),
        limits=limit_values(metrics, rows),
        error=next(filter(None, metrics["error"]), None),
        refused=frozenset(metrics["class"][metrics["outcome"] == "rejected"]),
        requests=len(metrics.table),
        output_tokens_per_s=(window and steady_state(metrics, window).output_tokens_per_s) or 0.0,
        peak_decoding=_peak_decoding(metrics),
        steps=_step_use(pools[-1]) if pools else StepUse(),
        prefill_steps=_step_use(pools[0]) if len(pools) > 1 else None,
        hit_rate=prefix_hit_rate(metrics.table, None) or 0.0,
    )


def _run_and_assess(trial: Trial, progress: Progress) -> Evaluation:
    metrics, _ = run_trial(trial, progress)
    judged = stretched(metrics, trial.ttft_factor, 1.0) if trial.ttft_factor > 1 else metrics
    return replace(assess(judged, steady_only=trial.steady_only), metrics=metrics if trial.keeps_records else None)


def _stop_rule(schedule: Schedule, patience: float) -> StopRule | None:
    """Only an open loop is stopped: a closed one is not slower to run when it fails."""

    def has_failed(live: LiveMetrics) -> bool:
        for name, misses in live.misses.items():
            budget = live.classes[name].error_budget
            if misses > min(patience * budget, (1 + budget) / 2) * live.planned_by_class[name] + 3:
                return True
        return False

    return has_failed if schedule.offered_s and patience < math.inf else None


def _peak_decoding(metrics: RequestMetrics) -> int:
    first, last, replicas = metrics.timings.first_token_s, metrics.timings.last_token_s, metrics["replica"]
    rows = metrics.outcomes.ok & (replicas == replicas.min(initial=0)) & ~(metrics["rank"] > 0)  # all of them are alike
    begun, ended = np.sort(first[rows]), np.sort(last[rows])
    return int((np.arange(len(begun)) + 1 - np.searchsorted(ended, begun)).max(initial=0))


def _step_use(pool: PoolLog) -> StepUse:
    if not (steps := pool.steps):
        return StepUse()
    return StepUse(
        blockers=frozenset(encode_texts(steps["blocked_by"])[0]),
        peak_running=int(steps["running"].max()),
        peak_step_tokens=int((steps["prefill_tokens"] + steps["decode_tokens"] + steps["draft_tokens"]).max()),
        peak_kv_tokens=int(steps["kv_used_tokens"].max()),
        preemptions=int(steps["preemptions"].sum()),
    )
