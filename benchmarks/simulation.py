"""In-memory simulations on a cost profile, for the benchmarks of cbench's answers."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.results.config import Setting
from cbench.harness.running.measure import RunSpec, simulate
from cbench.harness.targets.choice import TargetChoice
from cbench.harness.workload.schedule.build import build_schedule
from cbench.harness.workload.spec.files import workload_from


@contextmanager
def simulator(costs: Mapping[str, object], **settings: Setting) -> Iterator[TargetChoice]:
    with tempfile.TemporaryDirectory() as folder:
        profile = Path(folder, "profile.json")
        profile.write_text(json.dumps(costs))
        yield TargetChoice(simulate=str(profile), settings=settings)


def run_once(choice: TargetChoice, keys: Mapping[str, object]) -> RequestMetrics:
    workload = workload_from(dict(keys), "the benchmark")
    with choice.open(workload, print) as target:
        return simulate(target, RunSpec(workload, build_schedule(workload)))
