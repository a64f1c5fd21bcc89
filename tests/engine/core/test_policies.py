from collections import Counter

from cbench.engine.core.config import EngineOptions
from cbench.engine.core.limits import Limits
from cbench.engine.core.request import Submit
from cbench.engine.core.scheduler import Scheduler


def fair_scheduler():
    return Scheduler(EngineOptions(policy="fair"), Limits(512, 1, 2048, 256))


def serve_next(scheduler):
    """Runs until a request finishes, and returns its tenant."""
    present = dict(scheduler.requests)
    while len(scheduler.requests) == len(present):
        plan = scheduler.schedule(0.0)
        scheduler.update_from_output(plan, [0] * plan.step.samples, 0.0)
    return next(request.tenant for request in present.values() if request.id not in scheduler.requests)


def test_under_fair_a_tenant_keeps_its_count_between_its_requests():
    scheduler, sizes, served = fair_scheduler(), {"heavy": 200, "light": 10}, Counter()
    for number, tenant in enumerate(["heavy", "light", "light"]):
        scheduler.submit(Submit(-number - 1, [1] * sizes[tenant], 1, tenant=tenant))
    for number in range(400):  # each tenant sends its next request when one finishes
        tenant = serve_next(scheduler)
        served[tenant] += sizes[tenant]
        scheduler.submit(Submit(number, [number] * sizes[tenant], 1, tenant=tenant))
    assert abs(served["heavy"] - served["light"]) <= sizes["heavy"]


def test_under_fair_time_away_earns_no_credit():
    scheduler = fair_scheduler()
    for number, tenant in enumerate(["returning"] + ["steady"] * 50):
        scheduler.submit(Submit(number, [1] * 10, 1, tenant=tenant))
        serve_next(scheduler)
    for number, tenant in enumerate(["returning"] * 3 + ["steady"] * 3, 100):
        scheduler.submit(Submit(number, [1] * 10, 1, tenant=tenant))
    assert [serve_next(scheduler) for _ in range(4)] == ["returning", "steady"] * 2


def test_under_fair_tenants_that_have_left_are_forgotten():
    scheduler = fair_scheduler()
    for number in range(1000):
        scheduler.submit(Submit(number, [1], 1, tenant=str(number)))
        serve_next(scheduler)
    assert len(scheduler.policy._counters) < 100
