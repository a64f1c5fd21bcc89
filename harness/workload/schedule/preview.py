"""What a workload contains, as far as that can be known without a target."""

from typing import Any

from cbench.harness.workload.schedule.build import build_schedule, load_rows
from cbench.harness.workload.schedule.schedule import Schedule
from cbench.harness.workload.schedule.stats import describe_schedule
from cbench.harness.workload.spec.overrides import with_rate
from cbench.harness.workload.spec.workload import Workload

_SAMPLE_REQUESTS = 2000


def sample_schedule(workload: Workload) -> Schedule:
    """Enough requests to know the lengths by, whatever its relative rates turn out to be."""
    if not workload.has_relative_rate:
        return build_schedule(workload)
    sized = {"requests": workload.requests or _SAMPLE_REQUESTS, "duration": None, "min_requests": None, "warmup": None}
    return build_schedule(workload.with_classes(lambda traffic: traffic.absolute_rates(1.0)).model_copy(update=sized))


def preview(workload: Workload) -> tuple[Schedule, dict[str, Any]]:
    unknown, notes = dict[str, None](), []
    if workload.trace and not (workload.classes or workload.arrival or workload.trace.rate):
        rows = load_rows(workload.all_classes()[0])
        if rows and rows.times is None:
            workload, unknown = with_rate(workload, "inf"), {"span_s": None}
            notes.append("it has no times; run it with --rate")
    if workload.has_relative_rate:
        unknown = dict.fromkeys(("span_s", "rate_per_s"))
        notes.append("its rate is relative, so the count and the times depend on the target; --rate shows them")
    schedule = sample_schedule(workload)
    facts = describe_schedule(schedule)
    if workload.has_relative_rate and not workload.requests and not workload.trace:
        notes.append(f"lengths are from a sample of {facts['requests']:,} requests")
    for own in (facts, *facts["classes"].values()):
        own |= unknown
    return schedule, facts | {"notes": facts["notes"] + notes}
