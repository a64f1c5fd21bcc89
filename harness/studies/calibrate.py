"""Times real steps of the bundled engine and fits a cost profile to them.

The engine is driven over HTTP like any run, so the profile holds what the server and the client cost it too.
"""

from typing import Any

import msgspec
import numpy as np

from cbench.engine.core.config import EngineOptions
from cbench.engine.core.outputs import Step
from cbench.engine.sim.fit import fit_host_terms, fit_terms, prediction_error
from cbench.engine.sim.profile import Profile, Source
from cbench.harness.analysis.live import record_timings
from cbench.harness.client.options import ClientOptions
from cbench.harness.errors import CbenchError
from cbench.harness.metrics import LATENCIES
from cbench.harness.results.config import Hardware
from cbench.harness.targets.base import Log
from cbench.harness.targets.bursts import BurstResult, burst, run_burst
from cbench.harness.targets.choice import engine_errors
from cbench.harness.targets.started import StartedServer, bundled_engine
from cbench.harness.workload.schedule.schedule import Schedule

_HELD_OUT_EVERY, _HELD_OUT_RUN = 5, 8  # one run of 8 steps in every 5 is kept from the fit
_ROUNDS = 2


def calibrate(options: EngineOptions, budget_s: float, log: Log) -> dict[str, Any]:
    # Any schedule is made of the same steps. These settings give the widest range of them.
    plain = {"batching": "continuous", "prefill": "chunked", "policy": "fcfs", "on_full": "swap", "speculate": 0}
    options = options.model_copy(update=plain | {"max_queue": None, "prefill_chunk": None, "swap_tokens": 1024})
    with engine_errors(), bundled_engine(options, ClientOptions(), log) as server:
        engine = msgspec.to_builtins(server.engine)
        assert engine
        idle = run_burst(server, burst([32] * 4, [8] * 4, users=1), 120)
        schedules = _schedules(engine, _steps(idle))
        steps = _steps(idle)[8:]
        # Two rounds, so that a slow spell of the machine does not fall on one kind of step alone.
        for number, (name, schedule) in enumerate(schedules * _ROUNDS, 1):
            log(f"Timing steps {number}/{_ROUNDS * len(schedules)}: {name}")
            steps += _steps(run_burst(server, schedule, budget_s / _ROUNDS / len(schedules)))
        source = _source(server)
    if len(steps) < 50:
        raise CbenchError(f"only {len(steps)} steps ran, too few to fit; give a longer --duration")
    is_held_out = [index // _HELD_OUT_RUN % _HELD_OUT_EVERY == 2 for index in range(len(steps))]
    fitted, held_out = ([s for s, out in zip(steps, is_held_out, strict=True) if out == side] for side in (False, True))
    terms = fit_terms(fitted) | fit_host_terms(steps) | {"swap_gb_ms": _swap_gb_ms(engine, source)}
    profile = Profile(**terms, request_ms=_request_ms(idle), overlap=engine["runtime"]["overlap"])
    source = source.model_copy(update={"held_out_error": prediction_error(profile, held_out)})
    return profile.model_copy(update={"source": source}).model_dump()


def _schedules(engine: dict[str, Any], idle_steps: list[Step]) -> list[tuple[str, Schedule]]:
    """Each has more work than its share of the time, and is stopped there."""
    options, random = engine["options"], np.random.default_rng(0)
    slots, budget = options["max_seqs"], options["token_budget"]
    longest = min(4 * budget, engine["max_context"] // 2, options["kv_tokens"] // 4)
    reply = int(
        np.clip(1 / np.median([step.duration_s for step in idle_steps]), 16, max(longest, 16))
    )  # about a second

    def mix(users: int, most_prompt: int, most_reply: int) -> Schedule:
        prompts = np.exp(random.uniform(np.log(min(8, most_prompt)), np.log(most_prompt), 2000)).astype(int)
        return burst(prompts, random.integers(2, most_reply + 1, 2000), users=min(users, slots))

    return [
        ("one user", mix(1, min(budget, longest), reply // 2)),
        ("a few users", mix(4, min(budget, longest), reply)),
        ("half-full batches", mix(max(slots // 4, 1), max(min(budget // 2, longest), 1), reply)),
        ("full batches", mix(slots, min(16, longest), reply)),
        (
            "long prompts",
            burst(random.integers(longest // 4, longest, 500) + 1, [reply // 2] * 500, users=min(2, slots)),
        ),
    ]


def _steps(played: BurstResult) -> list[Step]:
    columns = [batch.steps for batch in played.batches if batch.steps]
    return [Step(*row) for own in columns for row in zip(*own.values(), strict=True)]


def _request_ms(idle: BurstResult) -> float:
    """On an idle engine, what a first token takes beyond its own step."""
    prefills = [step.duration_s for step in _steps(idle) if step.prefill_tokens]
    ttfts = LATENCIES["ttft"].formula(record_timings(idle.succeeded("the calibration")))
    return max(1e3 * float(np.median(ttfts) - np.median(prefills) * len(prefills) / len(ttfts)), 0.0)


def _swap_gb_ms(engine: dict[str, Any], source: Source) -> float:
    """The engine times a round trip to swap space when it starts."""
    return float(engine["swap_token_s"] / 2 / source.kv_token_bytes * 1e12)


def _source(server: StartedServer) -> Source:
    engine, machine = msgspec.to_builtins(server.engine), server.config().hardware
    assert engine and isinstance(machine, Hardware)
    kv_tokens, runtime = engine["options"]["kv_tokens"], engine["runtime"]
    return Source(
        kind="calibrated",
        hardware=machine.gpu or f"{machine.cpu}, {runtime['threads']} threads",
        model=engine["options"]["model"],
        dtype=runtime["dtype"],
        gpu=bool(machine.gpu),
        max_context=engine["max_context"],
        kv_tokens=kv_tokens,
        kv_token_bytes=engine["kv_bytes"] // kv_tokens,
    )
