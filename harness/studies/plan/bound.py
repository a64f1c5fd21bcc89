"""The fewest replicas that could keep up with a load, by arithmetic: a replica does one second of work each second."""

import math

import numpy as np

from cbench.engine.sim.cost.profile import interpolate
from cbench.harness.search.load_levels import LoadLevels
from cbench.harness.studies.plan.space import ReplicaType
from cbench.harness.workload.schedule.schedule import Schedule

_SLACK = 0.9  # for the sampling noise in the mean lengths


def min_replicas(kind: ReplicaType, levels: LoadLevels, schedule: Schedule, prefix_reuse: float) -> int:
    """It assumes the most efficient steps and an unlimited prefix cache, so no setting can do with fewer."""
    machine = kind.machine(kind.start)
    profile, options = machine.profile, machine.options
    sheds_work = options.speculate or options.max_queue is not None or options.on_full == "reject"
    sheds_work = sheds_work or any(traffic.cancel or traffic.deadline for traffic in levels.workload.all_classes())
    sheds_work = sheds_work or not kind.choices.keys().isdisjoint(("speculate", "max_queue", "on_full"))
    if sheds_work or levels.search != "rate" or (schedule.has_sessions and not levels.is_stationary):
        return 1
    largest = kind.largest("token_budget", "max_seqs")
    budget, max_seqs = (int(str(largest.get(n) or getattr(machine.limits, n))) for n in ("token_budget", "max_seqs"))
    prompts, outputs = (lengths.astype(float) for lengths in schedule.lengths())
    is_served = prompts + outputs <= machine.limits.max_request_tokens
    computed, decodes = prompts * (1 - prefix_reuse) * is_served, (outputs - 1) * is_served
    tokens, samples = (computed + decodes).mean(), (decodes + is_served).mean()
    sizes = [budget, *(size for size, _ in profile.tokens_ms if size < budget)]
    request_ms = (
        profile.step_ms * max(tokens / budget, samples / max_seqs)
        + tokens * min(interpolate(profile.tokens_ms, size) / size for size in sizes)
        + profile.sequence_ms * samples
        + profile.context_token_ms * np.mean(decodes * (prompts + decodes / 2))
        + profile.attention_pair_ms * np.mean(computed**2) / 2
    )
    return max(math.ceil(_SLACK * levels.declared_level * levels.turns * request_ms / 1e3), 1)
