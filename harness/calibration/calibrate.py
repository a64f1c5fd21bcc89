"""`cbench calibrate`: fits a cost profile to the bundled engine's step log, or to any server's latencies."""

from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from cbench.engine.core.config import STORED_OPTIONS, EngineOptions, Trait, options_with
from cbench.engine.core.outputs import Step
from cbench.engine.sim.cost.fit import fit_host_terms, fit_steps, step_errors
from cbench.engine.sim.cost.profile import Profile, Source
from cbench.engine.sim.model.runtimes import RUNTIMES
from cbench.harness.calibration.calibrate_endpoint import calibrate_endpoint, steps_of
from cbench.harness.calibration.latency_fit import load_of
from cbench.harness.client.options import ClientOptions
from cbench.harness.errors import BadInput, CbenchError
from cbench.harness.formatting import flag
from cbench.harness.results.config import EngineSettings, Hardware
from cbench.harness.results.folder import write_json
from cbench.harness.running.progress import Progress
from cbench.harness.targets.base import Log
from cbench.harness.targets.bursts import BurstResult, burst, run_burst
from cbench.harness.targets.choice import TargetChoice, engine_errors
from cbench.harness.targets.endpoint import Endpoint
from cbench.harness.targets.engine_options import engine_options
from cbench.harness.targets.started import bundled_engine
from cbench.harness.workload.schedule.schedule import Schedule
from cbench.harness.workload.spec.workload import Workload

_HELD_OUT_EVERY, _HELD_OUT_RUN = 5, 8  # one run of 8 steps in every 5 is held out of the fit
_ROUNDS = 2
_CALIBRATION_S = 120.0

# With --url, engine options describe the server. It must be told the first two, and may be told the limits.
_REQUIRED_OPTIONS = ("token_budget", "max_seqs")
_LIMIT_OPTIONS = ("kv_tokens", "max_context")


def calibrate(choice: TargetChoice, out: Path, duration_s: float, log: Log) -> Profile:
    options = engine_options(choice.settings)
    if choice.simulate or len(choice.urls) > 1:
        raise BadInput("calibrate measures one real server: give one --url, or none for the bundled engine")
    if out.exists():
        raise BadInput(f"--out {out} exists, and nothing is overwritten; name a new file")
    out.parent.mkdir(parents=True, exist_ok=True)
    if choice.client.stated_api(choice.urls) == "embeddings":
        raise BadInput("calibrate measures prefill and decode, and the simulator has no model of embeddings")
    if choice.urls:
        if unused := sorted(options.model_fields_set.difference(STORED_OPTIONS, _LIMIT_OPTIONS)):
            raise BadInput(
                f"{flag(unused[0])} is for the bundled engine or a simulation, and not for a server at --url"
            )
        server = Endpoint(choice.urls, choice.client, log)
        profile = calibrate_endpoint(server, _endpoint_source(server, options), duration_s, log)
    else:
        profile = calibrate_bundled(options, duration_s, log)
    write_json(out, profile.model_dump())
    return profile


def _endpoint_source(endpoint: Endpoint, options: EngineOptions) -> Source:
    """What the user says of the server comes first, then what the server says of itself, then --runtime's defaults."""
    server, given = endpoint.server, options.model_dump(exclude_unset=True)
    reported = endpoint.engine.options if endpoint.engine else {}
    defaults = RUNTIMES[options.runtime].defaults
    known = {name: value for name, value in defaults.items() if name not in _REQUIRED_OPTIONS} | reported | given
    stored = {name: known[name] for name in STORED_OPTIONS if known.get(name) is not None}
    if missing := [flag(name) for name in _REQUIRED_OPTIONS if name not in stored]:
        raise BadInput(
            f"calibrate --url needs the server's {' and '.join(missing)}: vLLM's --max-num-batched-tokens and "
            "--max-num-seqs, or llama.cpp's --batch-size and --parallel"
        )
    return Source(
        kind="calibrated",
        hardware=f"{server.dialect.name} server at {server.addresses[0].host}",
        model=server.model,
        gpu="tp" in given or "dp" in given,  # otherwise the number of GPUs is unknown
        max_context=options.max_context or server.max_context,
        kv_tokens=known.get("kv_tokens"),
        options=stored,
    )


def calibrate_bundled(options: EngineOptions, duration_s: float, log: Log) -> Profile:
    """The engine is driven over HTTP like any run, so the profile includes what the server and the client cost it."""
    # Any schedule is made of the same steps. These settings give the widest range of them.
    plain = {"batching": "continuous", "prefill": "chunked", "policy": "fcfs", "on_full": "swap", "speculate": 0}
    options = options.model_copy(update=plain | {"max_queue": None, "prefill_chunk": None, "swap_tokens": 1024})
    with engine_errors(), bundled_engine(options, ClientOptions(), log) as server:
        engine = server.engine
        assert engine
        limits = msgspec.convert(engine.options, EngineSettings)
        idle = run_burst(server, burst([32] * 4, [8] * 4, users=1), 120)
        schedules, steps = _step_schedules(limits, engine.max_context, steps_of(idle)), steps_of(idle)[8:]
        # Two rounds, so that a slow spell of the machine does not fall on one kind of step alone.
        for number, (name, schedule) in enumerate(schedules * _ROUNDS, 1):
            log(f"Timing steps {number}/{_ROUNDS * len(schedules)}: {name}")
            steps += steps_of(run_burst(server, schedule, duration_s / _ROUNDS / len(schedules)))
        hardware = server.config().hardware
    assert isinstance(hardware, Hardware)
    if len(steps) < 50:
        raise CbenchError(f"only {len(steps)} steps ran, too few to fit; give a longer --duration")
    fitted, held_out = list[Step](), list[Step]()
    for index, step in enumerate(steps):
        (held_out if index // _HELD_OUT_RUN % _HELD_OUT_EVERY == 2 else fitted).append(step)
    profile = fit_steps(fitted)
    source = Source(
        kind="calibrated",
        hardware=hardware.gpu or f"{hardware.cpu}, {engine.runtime['threads']} threads",
        model=options.model,
        dtype=engine.runtime["dtype"],
        gpu=bool(hardware.gpu),
        max_context=engine.max_context,
        kv_tokens=limits.kv_tokens,
        kv_token_bytes=engine.kv_bytes // limits.kv_tokens,
        options={"runtime": "cbench"},
        held_out_error=step_errors(profile, held_out),
    )
    terms = {
        "swap_gb_ms": engine.swap_token_s / 2 / source.kv_token_bytes * 1e12,  # the engine times a round trip at start
        "request_ms": _request_ms(idle),
        "overlap": engine.runtime["overlap"],
    }
    return profile.model_copy(update={**terms, **fit_host_terms(steps), "source": source})


def _step_schedules(limits: EngineSettings, max_context: int, idle_steps: list[Step]) -> list[tuple[str, Schedule]]:
    """Each has more work than its share of the time, and is stopped there."""
    max_seqs, budget, random = limits.max_seqs, limits.token_budget, np.random.default_rng(0)
    longest = min(4 * budget, max_context // 2, limits.kv_tokens // 4)
    steps_per_s = 1 / np.median([step.duration_s for step in idle_steps])
    output = int(np.clip(steps_per_s, 16, max(longest, 16)))

    def mix(users: int, max_prompt: int, max_output: int) -> Schedule:
        prompts = np.exp(random.uniform(np.log(min(8, max_prompt)), np.log(max_prompt), 2000)).astype(int)
        return burst(prompts, random.integers(2, max_output + 1, 2000), users=min(users, max_seqs))

    long_prompts = random.integers(longest // 4, longest, 500) + 1
    return [
        ("one user", mix(1, min(budget, longest), output // 2)),
        ("a few users", mix(4, min(budget, longest), output)),
        ("half-full batches", mix(max(max_seqs // 4, 1), max(min(budget // 2, longest), 1), output)),
        ("full batches", mix(max_seqs, min(16, longest), output)),
        ("long prompts", burst(long_prompts, [output // 2] * 500, users=min(2, max_seqs))),
    ]


def _request_ms(idle: BurstResult) -> float:
    """On an idle engine, what a first token takes beyond its own step."""
    prefills_ms = [1e3 * step.duration_s for step in steps_of(idle) if step.prefill_tokens]
    ttfts_ms = load_of(idle.succeeded("the calibration"), 1).ttft_ms
    return max(float(np.median(ttfts_ms) - np.median(prefills_ms) * len(prefills_ms) / len(ttfts_ms)), 0.0)


def calibrated_choice(choice: TargetChoice, workload: Workload, folder: Path, progress: Progress) -> TargetChoice:
    """The simulator in place of the bundled engine, on a cost profile that is calibrated once into `folder`."""
    profile = folder / "profile.json"
    if not profile.exists():
        write_json(profile, calibrate_bundled(choice.engine(workload), _CALIBRATION_S, progress.log).model_dump())
    settings = {name: value for name, value in choice.settings.items() if name not in options_with(Trait.REAL_ONLY)}
    return replace(choice, simulate=str(profile), settings=settings)
