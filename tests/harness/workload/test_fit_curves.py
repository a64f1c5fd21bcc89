import numpy as np
import pytest

from cbench.harness.workload.curve import Curve
from cbench.harness.workload.schedule.build import build_schedule
from cbench.harness.workload.spec.files import load_workload
from cbench.harness.workload.traces.fit_curve import find_curve, leftover_cv

MINUTES_S = np.arange(1440) * 60.0
STEPS = Curve([0, 3600, 7200, 7800, 10_800, 14_400], [2, 6, 20, 3, 2])
CURVES = {
    "steps": STEPS,
    "swing": Curve.from_samples(MINUTES_S, 11 + 9 * np.sin(MINUTES_S / 86_400 * 2 * np.pi)),
    "silent night": Curve([0, 3600, 36_000, 39_600], [4, 0, 4]),
}


def log(curve, cv, seed=0):
    events = np.random.default_rng(seed).gamma(cv**-2, cv**2, int(2 * curve.total)).cumsum()
    return curve.times(events[events < curve.total])


def hourly(curve):
    return np.diff(curve.expected(np.arange(0, round(curve.span_s / 3600) * 3600 + 1, 3600.0)))


@pytest.mark.parametrize("cv", [1, 2])
@pytest.mark.parametrize("name", CURVES)
def test_a_known_curve_is_found_again(name, cv):
    times = log(CURVES[name], cv)
    found = find_curve(times)
    assert hourly(found) == pytest.approx(hourly(CURVES[name]), rel=0.1, abs=25)
    assert found.peak == pytest.approx(CURVES[name].peak, rel=0.1)
    assert leftover_cv(times, found) == pytest.approx(cv, rel=0.1)


def test_a_modest_log_is_followed_in_each_hour():
    times = log(CURVES["swing"].scaled(0.03), 1)
    assert hourly(find_curve(times)) == pytest.approx(np.histogram(times, np.arange(25) * 3600)[0], rel=0.1)


@pytest.mark.parametrize("cv", [0.3, 1, 2, 4])
@pytest.mark.parametrize(("rate", "span_s"), [(2, 300), (0.5, 3600), (10, 3600)])
def test_a_steady_log_gets_no_curve_however_bursty(cv, rate, span_s):
    assert not any(find_curve(log(Curve([0, span_s], [rate]), cv, seed)) for seed in range(5))


@pytest.mark.parametrize("turns", [1, 3])
def test_fit_writes_a_file_that_needs_no_other(cbench, turns):
    curve, path = STEPS.scaled(0.5), cbench.home / "log.csv"
    lines = [
        f"{time_s + 20 * turn:.4f},{100 * (turn + 1)},20{f',{session}' * (turns > 1)}"
        for session, time_s in enumerate(log(curve, 1))
        for turn in range(turns)
    ]
    path.write_text("\n".join([f"timestamp_s,input_length,output_length{',session_id' * (turns > 1)}", *lines]))
    result = cbench("workload", "fit", path, "--out", cbench.home / "fitted.yaml")
    assert "trough" in result.out and "holds it steady" not in result.out + result.err
    path.unlink()
    fitted = load_workload(str(cbench.home / "fitted.yaml"))
    counts = np.histogram(build_schedule(fitted).arrivals(), np.arange(5) * 3600)[0]
    assert counts == pytest.approx(hourly(curve), rel=0.1) and fitted.arrival.cv is None
    assert fitted.arrival.curve.peak == pytest.approx(curve.peak, rel=0.1)
