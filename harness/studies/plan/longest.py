"""The longest request that a fleet must take. A run draws too few to show it."""

import math
from collections.abc import Iterator

from cbench.harness.analysis.warnings import SESSIONS_OUTGROW
from cbench.harness.arrays import Ints
from cbench.harness.formatting import percent
from cbench.harness.results.folder import RunWarning
from cbench.harness.studies.plan.replica_type import ReplicaType
from cbench.harness.workload.schedule.schedule import Schedule
from cbench.harness.workload.schedule.source import request_source
from cbench.harness.workload.spec.workload import Workload

_DRAWS, _MIN_DRAWS = 1_000_000, 20_000  # of all classes together, and of each
_TURN_DRAWS = 1000  # sessions, to find how many requests one has
_MAX_TOO_LONG = 0.01  # of a class with no SLO; with more of it beyond every context, the class is not served


def serving_all(
    types: list[ReplicaType], workload: Workload, schedule: Schedule
) -> tuple[list[ReplicaType], list[RunWarning]]:
    """The types, which from now on refuse settings that would turn a request away.

    A request beyond the context of every type cannot decide among them, so it gets a warning.
    """
    context = max(map(_context, types))
    longest_request, longest_prompt, warnings = 0, 0, []
    for traffic, (prompts, totals) in zip(workload.all_classes(), _lengths(workload, schedule), strict=True):
        too_long = float((totals > context).mean())
        if too_long:
            message = (
                f"{percent(too_long)} of the requests of the class {traffic.name} are longer than the context of "
                f"{context:,} tokens, so every fleet refuses them."
            )
            warnings.append(RunWarning("too_long", message + f" {SESSIONS_OUTGROW}" * schedule.has_sessions))
        limit = math.inf if too_long > _MAX_TOO_LONG and not traffic.slo else context
        longest_request = max(longest_request, int(totals.max(initial=0, where=totals <= limit)))
        longest_prompt = max(longest_prompt, int(prompts.max(initial=0, where=totals <= limit)))
    return [kind.serving(longest_request, longest_prompt) for kind in types], warnings


def _context(kind: ReplicaType) -> int:
    """The longest that the model or the user allows it."""
    if given := kind.choices.get("max_context") or [*filter(None, [kind.fixed.get("max_context")])]:
        return max(int(str(value)) for value in given)
    return kind.model.max_context if kind.model else kind.machine(kind.start).limits.max_context


def _lengths(workload: Workload, schedule: Schedule) -> Iterator[tuple[Ints, Ints]]:
    """Each class's prompts and whole requests: a trace's own, every real prompt, or else a large sample."""
    classes, replayed = workload.all_classes(), {stream.name: stream for stream in schedule.measured}
    for traffic in classes:
        stream = replayed.get(traffic.name)
        if not (traffic.trace and stream and stream.sessions):
            source = request_source(workload, traffic)
            draws = max(_DRAWS // len(classes), _MIN_DRAWS) / source.turns(source.seed, _TURN_DRAWS).mean()
            if source.rows and not traffic.lengths:
                draws = max(source.rows.num_sessions, min(draws, _MIN_DRAWS))
            stream = source.stream(source.seed, source.turns(source.seed, math.ceil(draws)))
        prompts = stream.total_prompt_tokens()
        yield prompts, prompts + stream.output_tokens
