"""The simulator as a target: the real scheduler in virtual time, with a cost model in place of the device."""

from collections.abc import Callable
from threading import Event

from cbench.engine.core.config import BLOCK_SIZE, blocks_for
from cbench.engine.core.errors import EngineError
from cbench.engine.core.limits import Limits
from cbench.engine.sim.fleet.executor import VirtualClock
from cbench.engine.sim.fleet.loop import run_fleet
from cbench.engine.sim.fleet.step_log import StepLog
from cbench.engine.sim.machine import Machine, as_prefill_flags
from cbench.engine.user_policy import make_policy
from cbench.harness.errors import CbenchError
from cbench.harness.formatting import percent
from cbench.harness.results.config import CacheLayout, TargetConfig
from cbench.harness.results.folder import RunWarning
from cbench.harness.results.records import FleetRecord, RecordBatch
from cbench.harness.targets.base import TargetWords
from cbench.harness.targets.engine_options import engine_config
from cbench.harness.targets.thinning import thinning_for
from cbench.harness.targets.virtual_client import VirtualClient
from cbench.harness.workload.schedule.schedule import Schedule


class Simulated:
    simulated = True
    max_workers = 1
    words: TargetWords | None = None
    logs_steps = True  # a search that needs only a verdict turns it off
    traces_prefixes = True  # and this too

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        make_policy(machine.options)  # a file that cannot be loaded is refused before the run

    def prepare(self, schedule: Schedule) -> None:
        pass

    def run(self, schedule: Schedule, salt: str, on_batch: Callable[[RecordBatch], None], stop: Event) -> None:
        try:
            simulate(
                schedule,
                self._machine,
                on_batch,
                stop,
                logs_steps=self.logs_steps and not schedule.held_paces,
                traces_prefixes=self.traces_prefixes and not schedule.held_paces,
            )
        except EngineError as error:  # from a user's policy
            raise CbenchError(str(error)) from error

    def wait_until_idle(self) -> None:
        pass

    def config(self) -> TargetConfig:
        return _config(self._machine)

    def take_warnings(self) -> list[RunWarning]:
        profile, warnings = self._machine.profile, []
        if profile.source.kind == "data sheet":
            text = (
                f"Uncalibrated: costs come from the {profile.source.hardware}'s data sheet and public measurements. "
                "cbench calibrate --url measures your own server."
            )
            warnings.append(RunWarning("uncalibrated", text))
        machine = self._machine
        if machine.prefill:
            for found in _server_warnings(machine.prefill, "The prefill pool's servers"):
                warnings.append(RunWarning(found.code, as_prefill_flags(found.message)))
        warnings += _server_warnings(machine, "The decode pool's servers" if machine.prefill else "The real server")
        caveats = machine.server.deployment.model.caveats if machine.server else ()
        warnings += [RunWarning("checkpoint_ignored", caveat) for caveat in caveats]
        if machine.options.speculate and not machine.options.accepted_length:
            assumed = f"that {percent(profile.draft_acceptance)} of drafts are right"
            if machine.options.assumed_drafts:
                assumed = f"an accepted length of {machine.options.tokens_per_step:.2f} tokens a step"
            text = f"The simulator assumes {assumed}; real text decides that. Give yours with --accepted-length."
            warnings.append(RunWarning("assumed_acceptance", text))
        return warnings

    def server_log(self) -> str:
        return ""


def _server_warnings(machine: Machine, whose: str) -> list[RunWarning]:
    notes = machine.server.said("note") if machine.server else ()
    return [
        *(RunWarning("would_not_start", f"{whose} would not start. {why}") for why in machine.refusals),
        *(RunWarning("doubtful_start", f"{whose} might not start. {why}") for why in machine.doubts),
        *(
            RunWarning("limit_changed", f"In the {machine.pool} pool: {note}" if machine.pool else note)
            for note in notes
        ),
    ]


def _config(machine: Machine) -> TargetConfig:
    source, config = machine.profile.source, engine_config(machine.describe())
    config.kind, config.hardware, config.cost_profile = "simulator", source.hardware, source.kind
    config.error_band = source.error_band
    config.gpus = machine.gpus if source.gpu else None
    config.gpu_memory = machine.server.memory if machine.server else None
    config.cache_layout = _cache_layout(machine.limits)
    config.prefill = _config(machine.prefill) if machine.prefill else None
    return config


def _cache_layout(limits: Limits) -> CacheLayout | None:
    if (footprint := limits.footprint).is_uniform:
        return None
    checkpoint = footprint.checkpoint_pages(blocks_for(limits.max_context) - 1) * BLOCK_SIZE / footprint.block_pages
    share = footprint.full_pages / footprint.block_pages
    prefill = (1 - share) * limits.token_budget
    return CacheLayout(share, checkpoint, prefill, not footprint.windows, footprint.alignment * BLOCK_SIZE)


def simulate(
    schedule: Schedule,
    machine: Machine,
    on_batch: Callable[[RecordBatch], None],
    stop: Event,
    *,
    bulk: bool = True,
    logs_steps: bool = True,
    traces_prefixes: bool = True,
) -> None:
    """`bulk` lets requests advance together, and over many plain decode steps at a time. It changes no result."""
    clock = VirtualClock(schedule.start_s)
    options, thinning = machine.options, thinning_for(schedule, machine)
    sample_s, has_drafts = thinning.step_sample_s, bool(options.assumed_drafts)
    log = StepLog(has_drafts=has_drafts, is_kept=logs_steps, is_scaled=options.is_scaled, sample_s=sample_s)
    client = VirtualClient(
        schedule, machine, clock, log, on_batch, thinning, bulk=bulk, traces_prefixes=traces_prefixes
    )
    lives = run_fleet(machine, clock, client, log, stop.is_set, schedule.offered_s or 0.0)
    client.close(FleetRecord(lives, sample_s))
