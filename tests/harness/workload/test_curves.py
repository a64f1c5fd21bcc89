from pathlib import Path

import numpy as np
import pytest

from cbench.harness.errors import BadInput
from cbench.harness.workload.curve import Curve
from cbench.harness.workload.schedule.build import build_schedule
from cbench.harness.workload.schedule.steady_start import USUAL_PACE, steady_schedule
from cbench.harness.workload.spec.distributions import Arrival
from cbench.harness.workload.spec.files import dump_workload, load_workload, workload_from
from cbench.harness.workload.spec.overrides import Overrides

RATES = {"0s": 10, "100s": 0, "200s": 40, "300s": 20}
EDGES_S, COUNTS = [0, 100, 200, 300, 400], [1000, 0, 4000, 2000]
LENGTHS = {"prompt_tokens": 8, "output_tokens": 2}


def workload(arrival=None, **keys):
    return workload_from({"arrival": {"rates": RATES} | (arrival or {})} | LENGTHS | keys, "test")


def assert_counts(times, edges_s, expected, cv=1):
    assert (abs(np.histogram(times, edges_s)[0] - expected) <= 4 * cv * np.sqrt(expected)).all()


@pytest.fixture
def day(tmp_path):
    path = tmp_path / "day.csv"
    path.write_text("start_s,requests_per_s\n0,10\n100,0\n200,40\n300,20\n")
    return path


def test_a_curve_knows_its_mean_its_peak_and_its_windows():
    curve = workload().arrival.curve
    assert (curve.span_s, curve.mean, curve.peak) == (400, 17.5, 40)
    assert curve.window(50, 250) == Curve([0, 50, 150, 200], [10, 0, 40])
    assert curve.window(200, 1000) == Curve([0, 100, 200], [40, 20])


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("cv", [1, 2])
def test_arrivals_follow_the_curve_and_end_with_it(exact, cv):
    schedule = build_schedule(workload({"cv": cv}, exact_rate=exact))
    times = schedule.arrivals()
    assert_counts(times, EDGES_S, COUNTS, cv)
    assert schedule.offered_s == 400 and times[-1] < 400 and (len(times) == 7000 or not exact)
    gaps = np.diff(times[(times > 200) & (times < 300)])
    assert gaps.std() / gaps.mean() == pytest.approx(cv, rel=0.15)


@pytest.mark.parametrize("end", [{"duration": "250s"}, {"requests": 3000}, {"duration": "1s", "min_requests": 3000}])
def test_an_earlier_end_cuts_the_curve_without_squeezing_it(end):
    schedule = build_schedule(workload(**end))
    assert schedule.num_requests == 3000 and schedule.offered_s == pytest.approx(250, abs=0.1)
    assert_counts(schedule.arrivals(), [0, 100, 200, 250], [1000, 0, 2000])


def test_a_longer_duration_ends_with_the_curve_and_says_so():
    schedule = build_schedule(workload(duration="1h"))
    assert schedule.offered_s == 400 and "the curve ends" in schedule.notes[0]


def test_window_speed_and_mean_apply_in_turn():
    window = {"start": "200s", "end": "400s", "speed": 2}
    assert workload(window).arrival.curve == Curve([0, 50, 100], [40, 20])
    assert workload(window).at_rate(3.0).arrival.curve.rates == pytest.approx((4, 2))
    assert workload({"scale": 2}).total_rate == 35 and workload({"scale": 2}).at_rate(7.0).arrival.curve.peak == 16
    relative = workload({"rate": "50%"})
    assert relative.with_classes(lambda traffic: traffic.absolute_rates(35)).arrival.curve.peak == 40


def test_a_new_curve_or_a_steady_rate_keeps_the_burstiness_and_the_cap():
    arrival = workload({"cv": 2, "max_concurrency": 5, "start": "200s", "rate": 3}).arrival
    curve = Curve([0, 0.5, 70], [1.25, 3])
    changed = arrival.with_curve(curve)
    assert (changed.curve, changed.cv, changed.max_concurrency) == (curve, 2, 5)
    assert arrival.steady(4) == Arrival(rate=4, cv=2, max_concurrency=5)


def test_a_warm_up_and_a_steady_start_use_the_first_rate():
    streams = build_schedule(workload(warmup="10s")).streams
    assert [len(stream.arrivals) for stream in streams if stream.is_warmup] == [100]
    sessions = workload(turns={"count": 3, "think": "5s"}, start="steady")
    schedule = steady_schedule(sessions, {"default": USUAL_PACE})
    assert schedule.offered_s == 400 and schedule.expected == {"default": 21_000}
    assert_counts(schedule.streams[0].arrivals, EDGES_S, COUNTS)
    assert steady_schedule(sessions.model_copy(update={"requests": 9000}), {"default": USUAL_PACE}).offered_s == 250


def test_each_class_has_its_own_curve_and_a_steady_one_lasts_as_long():
    classes = [
        {"name": "long"},
        {"name": "short", "arrival": {"rates": {"0s": 5, "50s": "end"}}},
        {"name": "steady", "arrival": {"rate": 2}},
    ]
    schedule = build_schedule(workload(classes=classes))
    assert [len(stream.arrivals) for stream in schedule.streams] == [7000, 250, 800] and schedule.offered_s == 400


def test_a_curve_too_large_to_run_still_loads():
    large = workload({"rate": 100_000})
    assert large.arrival.curve.mean == pytest.approx(100_000)
    with pytest.raises(BadInput, match="a run holds"):
        build_schedule(large)
    assert build_schedule(large.model_copy(update={"requests": 10})).num_requests == 10


@pytest.mark.parametrize("rates", ["day.csv", "{0s: 10, 250ms: 0.123456789, 7m: end}"])
def test_a_stored_workload_repeats_from_another_folder(day, rates):
    (day.parent / "w.yaml").write_text(f"arrival: {{rates: {rates}, cv: 2}}\nprompt_tokens: 8\noutput_tokens: 2")
    loaded, stored = load_workload(str(day.parent / "w.yaml"), Overrides(rate=3)), day.parent / "run/workload.yaml"
    stored.parent.mkdir()
    stored.write_text(dump_workload(loaded))
    assert np.array_equal(build_schedule(load_workload(str(stored))).arrivals(), build_schedule(loaded).arrivals())


@pytest.mark.parametrize(
    ("more", "options", "requests"),
    [
        ([], {}, 7000),
        (["arrival.cv=2"], {}, 7000),
        (["arrival.rate=1"], {}, 400),
        (["duration=50s"], {}, 500),
        ([], {"rate": 2}, 800),
        ([], {"duration": "50s"}, 500),
    ],
)
def test_only_the_command_line_rescales_or_cuts_a_curve_that_it_gives(day, more, options, requests):
    for settings in ([f"arrival.rates={day}", *more], [*more, f"arrival.rates={day}"]):
        assert build_schedule(load_workload("chat", Overrides(settings=settings, **options))).num_requests == requests


def test_classes_share_a_curve_from_the_command_line(day):
    classes = [{"name": "a", "arrival": {"rate": 3, "cv": 2}}, {"name": "b", "arrival": {"rate": 1}}]
    settings = [f"arrival.rates={day}", "arrival.start=200s"]
    shared = workload_from({"duration": "5s", "classes": classes} | LENGTHS, "test", Overrides(settings=settings))
    assert [(c.arrival.curve.rates, c.arrival.cv) for c in shared.classes] == [((30, 15), 2), ((10, 5), None)]
    assert build_schedule(shared).num_requests == 6000


def test_a_short_trace_gives_its_lengths_again(day):
    Path(trace := day.with_name("trace.csv")).write_text("timestamp,input_length,output_length\n0.5,5,2\n1.5,7,2\n")
    schedule = build_schedule(load_workload(str(trace), Overrides(settings=[f"arrival.rates={day}"])))
    assert schedule.num_requests == 7000 and "sent again" in schedule.notes[-1]


def test_a_file_of_rates_is_a_workload_once_it_has_lengths(cbench, day):
    assert "--input-len" in cbench("workload", "show", day, code=2).err
    shown = " ".join(cbench("workload", "show", day, "--input-len", "64").out.split())
    assert "7,000 requests" in shown and "peak 40/s" in shown


@pytest.mark.parametrize(
    ("arrival", "cause"),
    [
        ({"rates": {"0s": 1}}, "two or more"),
        ({"rates": {"0s": 1, "1m": -2}}, "not a rate"),
        ({"rates": {"0s": 0, "1m": 0}}, "every rate is 0"),
        ({"rates": {0: 1, 60: 2}}, "no unit"),
        ({"rates": "missing.csv"}, "cannot be read"),
        ({"start": "1h"}, "past the curve's end"),
        ({"start": "100s", "end": "200s"}, "widen the window"),
        ({"rate": 1, "scale": 2}, "not both"),
        ({"series": "a"}, "only where rates is a file"),
    ],
)
def test_a_wrong_curve_is_refused_with_its_cause(arrival, cause):
    with pytest.raises(BadInput, match=cause):
        build_schedule(workload(arrival))


def test_a_server_gets_a_window_of_a_curve_at_twice_the_speed(cbench, mock):
    arrival = {"rates": {"0s": 1, "1h": 10, "3602s": 40, "2h": "end"}, "start": "1h", "end": "3604s", "speed": 2}
    done = cbench.run("--url", mock().url, arrival=arrival | {"cv": 0.01}, requests=None)
    assert done.summary["requests"]["ok"] == 50 and done.json("run")["offered_s"] == 2
    assert (done.requests["scheduled_s"] < 0.95).sum() == 10
