import random

import numpy as np
import pytest

from cbench.engine.core.outputs import Step
from cbench.engine.sim.cost.fit import fit_steps, step_errors
from cbench.engine.sim.cost.profile import Profile, interpolate
from cbench.engine.sim.fleet.executor import round_to_ns


def test_a_curve_runs_from_zero_through_its_points_and_on():
    assert [interpolate([(2, 4.0), (6, 6.0)], count) for count in (0, 1, 2, 4, 10)] == [0, 2, 4, 5, 8]


def test_the_fit_recovers_a_known_machine_from_noisy_steps():
    truth = Profile(step_ms=5, tokens_ms=[(16, 2), (256, 60), (512, 130)], samples_ms=[(64, 3)], context_token_ms=0.002)
    random, steps = np.random.default_rng(0), []
    for _ in range(1500):
        decodes, prefill = int(random.integers(1, 64)), int(random.integers(2) * random.integers(448))
        step = Step(sequences=decodes, samples=decodes, decode_tokens=decodes, prefill_tokens=prefill)
        step.context_tokens = prefill + decodes * int(random.integers(500))
        step.duration_s = truth.device_s(step) * random.normal(1, 0.05)
        steps.append(step)
    fitted = fit_steps(steps[:1000])
    assert max(abs(fitted.device_s(step) / truth.device_s(step) - 1) for step in steps[1000:]) < 0.05
    assert step_errors(fitted, steps[1000:])["median"] == pytest.approx(0.034, abs=0.01)


@pytest.mark.parametrize("window", [0, 40])
def test_a_run_of_decodes_costs_exactly_what_its_steps_do(window):
    terms = {"context_token_ms": 0.0013, "window_tokens": window, "window_token_ms": 0.0007, "launch_ms": 50}
    profile = Profile(step_ms=5, tokens_ms=[(16, 2), (256, 60)], samples_ms=[(64, 3)], sequence_ms=0.01, **terms)
    steps = [Step(sequences=3, samples=3, decode_tokens=3, context_tokens=100 + 3 * index) for index in range(20)]
    assert list(profile.decode_s(steps[0], 20)) == [profile.device_s(step) for step in steps]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "JSON"),
        ("[]", "step_ms"),
        ('{"step_ms": -1}', "step_ms"),
        ('{"step_ms": 0}', "at least"),
        ('{"stepms": 1}', "unknown key"),
        ('{"step_ms": 1, "tokens_ms": [[4, 2], [2, 3]]}', "curve"),
        ('{"format_version": 2, "new": 1}', "upgrade"),
    ],
)
def test_a_bad_profile_is_refused(cbench, text, message):
    (cbench.home / "p.json").write_text(text)
    error = cbench.run("--simulate", "p.json", code=2).err
    assert "p.json" in error and message in error


def test_the_clock_rounds_as_python_does_even_at_ties():
    rng = random.Random(0)
    times = [rng.randint(-(10**digits), 10**digits) / 2e9 for digits in range(1, 19) for _ in range(500)]
    times += [rng.uniform(-100, 4000) for _ in range(5000)]
    assert list(map(round_to_ns, times)) == [round(time, 9) for time in times]
