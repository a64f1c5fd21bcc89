import pytest

from benchmarks.capacity import cases
from benchmarks.simulation import simulator
from benchmarks.single_queue import serve
from cbench.harness.running.measure import RunSpec, simulate
from cbench.harness.workload.schedule.build import build_schedule
from cbench.harness.workload.spec.files import workload_from


@pytest.mark.parametrize("name", ["Poisson", "gamma", "on/off", "sessions", "mixed"])
def test_the_capacity_benchmarks_queue_gives_the_simulators_latencies(name):
    keys = cases(1.0)[name].keys | {"duration": "6s", "prompt_tokens": 4, "output_tokens": 1, "slo": {"ttft": "1s"}}
    workload = workload_from(keys, name)
    spec = RunSpec(workload, build_schedule(workload))
    with simulator({"step_ms": 10}, max_seqs=1) as choice, choice.open(workload, print) as target:
        by_recursion, simulated = serve(target, spec), simulate(target, spec)
    assert sorted(by_recursion["ttft_s"]) == pytest.approx(sorted(simulated["ttft_s"]), abs=1e-6)
