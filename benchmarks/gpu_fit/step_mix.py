"""Which steps make up a point's mean TPOT and TTFT.

Both are weighted sums of step times, and the weights hardly depend on the constants. So the fit simulates each point,
keeps its mix of steps, and prices that mix for every trial of the constants.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from benchmarks.gpu_fit.measurements import Point
from cbench.engine.core.outputs import Step
from cbench.engine.sim.cost.constants import Constants
from cbench.engine.sim.cost.profile import Profile
from cbench.engine.sim.cost.roofline import CURVE_COUNTS, estimate_terms
from cbench.engine.sim.cost.terms import TERMS, is_outside_graph, tokens
from cbench.engine.sim.machine import Machine
from cbench.engine.sim.model.deployment import Deployment
from cbench.harness.analysis.pools import PoolLog, pool_logs
from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.arrays import Floats, Ints, rows_by_key
from cbench.harness.running.measure import RunSpec, simulate
from cbench.harness.targets.bursts import burst
from cbench.harness.targets.simulated import Simulated
from cbench.harness.workload.spec.files import workload_from

_COUNTS = (
    "prefill_tokens",
    "decode_tokens",
    "draft_tokens",
    "sequences",
    "samples",
    "context_tokens",
    "attention_pairs",
)
_MANY_USERS = 512
Terms = Mapping[str, Any]  # as `estimate_terms` gives them, with a row for each trial


@dataclass(frozen=True)
class PoolMix:
    deployment: Deployment
    steps: Floats  # a row for each kind of step: the slowest rank's _COUNTS, and then the tokens of all ranks
    weights: Floats  # each row's weight in the mean TPOT, and in the mean TTFT


@dataclass(frozen=True)
class StepMix:
    pools: list[PoolMix]
    transfer_gb: float  # of the mean request, with those that it waits for on a link


def run_point(point: Point, machine: Machine) -> RequestMetrics | None:
    """On the target that `cbench run --simulate` uses. None if a request is refused."""
    schedule = burst(point.prompts, point.outputs, point.arrivals, point.concurrency)
    traffic = {"name": schedule.streams[0].name, "arrival": {"rate": 1}, "prompt_tokens": 1, "output_tokens": 1}
    workload = workload_from({"requests": 1, "classes": [traffic]}, "the point")  # it only names the class
    metrics = simulate(Simulated(machine), RunSpec(workload, schedule))
    return metrics if metrics.outcomes.ok.all() else None


def record_mix(point: Point, constants: Constants) -> StepMix | None:
    """An open loop's batch follows from its rate and TPOT, so its profile is first scaled to the measured TPOT."""
    machine, each_once = point.machine(constants), np.ones(len(point.prompts), int)
    if point.arrivals is not None and point.arrivals[-1]:
        paced = replace(machine, profile=Profile(step_ms=point.tpot_ms))
        if not (metrics := run_point(point, paced)):
            return None
        [mix], deployment = _mix(metrics, machine, each_once).pools, _deployment(machine)
        terms = estimate_terms(deployment, constants.kernels, constants.runtimes[point.engine])
        tpot_ms = float(step_times_ms(terms, mix.steps, overlaps=True) @ mix.weights[:, 0])
        machine = replace(machine, profile=machine.profile.slowed(point.tpot_ms / tpot_ms))
    point, counts = point.shortened() if point.concurrency > _MANY_USERS else (point, each_once)
    metrics = run_point(point, machine)
    return _mix(metrics, machine, counts) if metrics else None


def _deployment(machine: Machine) -> Deployment:
    assert machine.server
    return machine.server.deployment


def _mix(metrics: RequestMetrics, machine: Machine, counts: Ints) -> StepMix:
    """`counts` are how many requests each stands for, in the order in which they were sent."""
    logs, profile, once = pool_logs(metrics), machine.profile, np.empty(len(counts))
    once[np.argsort(metrics["scheduled_s"], kind="stable")] = counts / counts.sum()
    delay_s = 1e-3 * (profile.request_ms + profile.prompt_token_ms * metrics["prompt_tokens"])
    sent, first, last = metrics["scheduled_s"], metrics["first_token_s"] - delay_s, metrics["last_token_s"] - delay_s
    per_token = once / np.maximum(metrics.timings.decode_tokens, 1)
    if not machine.prefill:
        return StepMix([_pool_mix(logs[0], metrics, machine, (first, last, per_token), (sent, first, once))], 0)
    prefilled = sent + metrics["prefilled_s"]
    admitted = prefilled + metrics["decode_queue_s"]
    prefill = _pool_mix(logs[0], metrics, machine.prefill, (sent, sent, once), (sent, prefilled, once))
    decode = _pool_mix(logs[1], metrics, machine, (first, last, per_token), (prefilled, admitted, once))
    link_ms = 1e3 * float(metrics["transfer_s"] @ once) - profile.transfer_ms
    return StepMix([prefill, decode], link_ms / (profile.transfer_gb_ms or np.inf))


def _pool_mix(
    pool: PoolLog, metrics: RequestMetrics, machine: Machine, *spans: tuple[Floats, Floats, Floats]
) -> PoolMix:
    """A span has each request's start, its end, and the weight of a step between the two."""
    whole, dp = pool.replica_steps, pool.engine.dp
    weights, requests = np.zeros((len(whole), len(spans))), rows_by_key(pool.places(metrics.table) // dp)
    for replica, rows in rows_by_key(pool.places(whole) // dp).items():
        starts, own = whole["start_s"][rows], requests[replica]
        edges = np.maximum.accumulate(np.column_stack([starts, starts + whole["duration_s"][rows]]).ravel())
        for column, (begin, end, weight) in enumerate(spans):
            weights[rows, column] = _steps_before(end[own], weight[own], edges) - _steps_before(
                begin[own], weight[own], edges
            )
    slowest = _slowest_ranks(pool, machine.profile) if dp > 1 else slice(None)
    all_tokens = whole["prefill_tokens"] + whole["decode_tokens"] + whole["draft_tokens"]
    steps = np.column_stack([*(pool.steps[name][slowest] for name in _COUNTS), all_tokens]).astype(float)
    return PoolMix(_deployment(machine), *_merge_alike(steps, np.maximum(weights, 0)))


def _slowest_ranks(pool: PoolLog, profile: Profile) -> Ints:
    """For each step of a replica, the row of the rank that took longest."""
    counts: dict[str, Any] = {name: pool.steps[name] for name in _COUNTS}
    steps = Step(**counts)
    own_ms = (
        np.interp(tokens(steps), *np.transpose(profile.tokens_ms)) + profile.context_token_ms * steps.context_tokens
    )
    own_ms += profile.attention_pair_ms * steps.attention_pairs
    numbers = pool.for_each_rank(np.arange(len(pool.replica_steps)))
    firsts = np.flatnonzero(np.diff(numbers, prepend=-1))
    is_slowest = own_ms == np.maximum.reduceat(own_ms, firsts)[numbers]
    return np.maximum.reduceat(np.arange(len(own_ms)) * is_slowest, firsts)


def _steps_before(times: Floats, weights: Floats, edges: Floats) -> Floats:
    """For each step, the summed weights of the times that it lies before. It may lie partly before one."""
    count = len(edges) // 2
    positions = np.interp(times, edges, np.arange(1, len(edges) + 1) // 2)
    whole = positions.astype(int)
    partly = np.bincount(whole, weights * (positions - whole), count + 1)
    return (weights.sum() - np.cumsum(np.bincount(whole, weights, count + 1)) + partly)[:count]


def _merge_alike(steps: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Steps within a factor of two in prompt tokens, in decodes and in the tokens of all ranks count as their mean."""
    sizes = np.ceil(np.log2(1 + steps[:, [0, 1, -1]]))
    _, kind = np.unique(sizes @ [10_000, 100, 1], return_inverse=True)
    share = (weights / np.maximum(weights.sum(axis=0), 1e-12)).sum(axis=1) + 1e-12
    means = np.column_stack([np.bincount(kind, share * column) / np.bincount(kind, share) for column in steps.T])
    return means, np.column_stack([np.bincount(kind, column) for column in weights.T])


def step_times_ms(terms: Terms, rows: Floats, *, overlaps: bool) -> Floats:
    """For each trial and each of a mix's steps, as the simulator prices it."""
    steps, device_ms = Step(**dict(zip(_COUNTS, rows.T, strict=False))), terms["step_ms"]
    for term in (term for term in TERMS if term.key in terms):
        counts = rows[:, -1] if term.is_shared else term.within(terms["window_tokens"], np.minimum)(steps)
        price = terms[term.key]
        device_ms = device_ms + (
            _on_curve(CURVE_COUNTS[term.key], price, counts) if term.is_curve else price * counts * term.unit
        )
    device_ms = np.maximum(device_ms, terms["launch_ms"] * is_outside_graph(steps, terms["graph_tokens"]))
    host_ms = terms["host_ms"] + terms["host_sequence_ms"] * steps.sequences
    return np.maximum(device_ms, host_ms) if overlaps else device_ms + host_ms


def _on_curve(knots: Floats, times_ms: Floats, counts: Floats) -> Floats:
    """Straight lines from zero through the points, of which the last goes on."""
    high = np.minimum(np.searchsorted(knots, counts), len(knots) - 1)
    low_count, low_ms = knots[high - 1] * (high > 0), times_ms[..., high - 1] * (high > 0)
    return low_ms + (times_ms[..., high] - low_ms) * ((counts - low_count) / (knots[high] - low_count))
