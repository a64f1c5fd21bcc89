import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from cbench.harness.errors import BadInput
from cbench.harness.workload.schedule.build import build_schedule
from cbench.harness.workload.spec.files import load_workload, workload_from
from cbench.harness.workload.spec.overrides import Overrides

STORED = Path(__file__).parents[2] / "fixtures/format-1/schedules"
SCHEDULED = ["class", "index", "turn", "scheduled_s", "asked_prompt_tokens", "asked_output_tokens"]
PROCESSES = {
    "poisson": {"rate": 3.7},
    "gamma": {"rate": 3.7, "cv": 3},
    "extreme": {"rate": 3.7, "cv": 30},
    "onoff": {"rate": 3.7, "on": "2s", "off": "5s"},
    "ramp": {"start_rate": 1.2, "end_rate": 6.2},
}
ENDS = {
    "few": {"requests": 5},
    "count": {"requests": 1000},
    "short": {"duration": "3s"},
    "duration": {"duration": "60s", "warmup": "4s"},
    "extended": {"duration": "5s", "min_requests": 100},
    "both": {"duration": "60s", "requests": 50},
    "sessions": {"requests": 90, "turns": {"count": {"dist": "uniform", "min": 1, "max": 5}}},
}


def schedule(**keys):
    return build_schedule(workload_from({"prompt_tokens": 8, "output_tokens": 2} | keys, "test"))


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("process", PROCESSES)
def test_every_random_process_offers_its_rate_with_any_seed(process, end):
    for seed in range(5):
        made = schedule(arrival=PROCESSES[process], seed=seed, **ENDS[end])
        times = made.arrivals()
        assert len(times) / made.offered_s == pytest.approx(3.7)
        assert times[0] == 0 and times[-1] < made.offered_s
        if process not in ("onoff", "ramp"):
            assert (len(times) - 1) / times[-1] == pytest.approx(3.7)
        if end == "duration":
            assert len(times) == 222 and len(made.streams[1].arrivals) == (5 if process == "ramp" else 15)


@pytest.mark.parametrize("end", [{"requests": 700}, {"duration": "51s"}])
def test_each_class_offers_its_rate(end):
    rates = {"a": 1.3, "b": 2.9, "c": 9.1}
    made = schedule(classes=[{"name": name, "arrival": {"rate": rate, "cv": 2}} for name, rate in rates.items()], **end)
    assert len(made.arrivals()) / made.offered_s == pytest.approx(sum(rates.values()))
    for stream in made.streams:
        assert len(stream.arrivals) / made.offered_s == pytest.approx(rates[stream.name], rel=0.01)
        assert (len(stream.arrivals) - 1) / stream.arrivals[-1] == pytest.approx(rates[stream.name])


def test_an_exact_rate_keeps_the_gaps_as_bursty_as_they_were_drawn():
    keys = {"requests": 2000, "arrival": {"rate": 5, "cv": 2}}
    exact, independent = (np.diff(schedule(**keys, exact_rate=flag).arrivals()) for flag in (True, False))
    assert exact == pytest.approx(independent * 0.2 / independent.mean(), abs=1e-6)
    poisson = np.diff(schedule(requests=2000, arrival={"rate": 5}).arrivals())
    assert stats.kstest(poisson, stats.expon(scale=0.2).cdf).statistic < 0.04


@pytest.mark.parametrize("folder", sorted(STORED.iterdir()), ids=lambda folder: folder.name)
def test_a_format_1_run_repeats_its_schedule_and_so_does_the_repeat(cbench, folder):
    expected = pd.read_parquet(folder / "requests.parquet")[SCHEDULED].astype({"class": str})
    source = ["--workload", shutil.copy(folder / "workload.yaml", cbench.home)]
    for _ in range(2):
        done = cbench.into_folder("run", *source, "--simulate", cbench.profile())
        pd.testing.assert_frame_equal(done.requests[SCHEDULED].astype({"class": str}), expected, check_dtype=False)
        source = ["--like", done.folder]


@pytest.mark.parametrize("overrides", [Overrides(rate=10), Overrides(seed=1), Overrides(requests=30)])
def test_a_format_1_workload_with_another_schedule_offers_its_rate(overrides):
    made = build_schedule(load_workload(str(STORED / "poisson-by-count/workload.yaml"), overrides))
    assert made.num_requests / made.offered_s == pytest.approx(10)


def test_a_new_run_repeats_its_schedule(cbench):
    first = cbench.simulate(requests=20, arrival={"rate": 10})
    again = cbench.into_folder("run", "--like", first.folder, "--simulate", cbench.profile())
    assert first.requests["scheduled_s"].tolist() == again.requests["scheduled_s"].tolist()
    assert first.requests["scheduled_s"].max() == pytest.approx(1.9)


@pytest.mark.parametrize(
    ("keys", "each"),
    [
        ({"duration": "600s"}, {"arrival": {"rate": 1000}}),
        ({"requests": 10, "warmup": "600s"}, {"arrival": {"rate": 1000}}),
        ({}, {"arrival": {"process": "offline"}, "requests": 600_000}),
        ({}, {"arrival": {"concurrency": 2}, "requests": 600_000}),
    ],
)
def test_classes_that_are_too_large_together_are_refused_before_anything_is_drawn(keys, each):
    tracemalloc.start()
    with pytest.raises(BadInput, match="a run holds 10,000,000"):
        schedule(classes=[{"name": n} | each for n in range(1000)], **keys)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


@pytest.mark.parametrize("arrival", [{"rate": 1}, {"process": "offline"}])
def test_many_classes_share_one_count_without_each_drawing_all_of_it(arrival):
    made = schedule(requests=600_000, arrival=arrival, classes=[{"name": n} for n in range(1000)])
    assert {len(stream.arrivals) for stream in made.streams} == {600}
