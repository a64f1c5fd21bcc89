import pickle
import random

import numpy as np
import pytest

from cbench.engine.core.config import EngineOptions
from cbench.engine.core.outputs import Step
from cbench.engine.sim.cost.fit import fit_steps, step_errors
from cbench.engine.sim.cost.profile import Profile, interpolate
from cbench.engine.sim.fleet.executor import round_all_to_ns, round_to_ns
from cbench.engine.sim.machine import find_machine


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
    prices, one_by_one = profile.prices(), [profile.device_s(step) for step in steps]
    assert (
        prices.decode_s(steps[0], [step.context_tokens for step in steps])
        == list(map(prices.one_decode_s, steps))
        == one_by_one
    )


EVERY_TERM = Profile(
    step_ms=5,
    tokens_ms=[(16, 8), (256, 20), (512, 60)],
    samples_ms=[(64, 3)],
    sequence_ms=0.01,
    context_token_ms=0.001,
    attention_pair_ms=1e-5,
    swap_gb_ms=20,
    window_tokens=100,
    window_token_ms=0.002,
    window_pair_ms=2e-5,
    prefill_step_ms=1,
    launch_ms=30,
    graph_tokens=32,
)


def random_steps(count):
    rng, steps = random.Random(0), []
    for _ in range(count):
        decodes, prompt = rng.randint(1, 60), rng.choice([0, rng.randint(1, 450)])
        counts = {"context_tokens": prompt + decodes * rng.randint(1, 300), "attention_pairs": prompt**2 // 2}
        sizes = {"sequences": decodes + (prompt > 0), "samples": decodes, "swapped_bytes": rng.choice([0, 10**8])}
        steps.append(Step(decode_tokens=decodes, prefill_tokens=prompt, **counts, **sizes))
    return steps


def test_a_step_costs_the_sum_of_its_terms():
    sizes = {"sequences": 2, "samples": 32, "context_tokens": 1000, "attention_pairs": 50_000, "swapped_bytes": 10**8}
    step = Step(prefill_tokens=380, decode_tokens=1, draft_tokens=1, padding_tokens=2, **sizes)
    assert 1e3 * EVERY_TERM.device_s(step) == pytest.approx(5 + 40 + 1.5 + 0.02 + 1 + 0.5 + 2 + 0.4 + 0.768 + 1)
    assert EVERY_TERM.device_s(Step(prefill_tokens=33)) == 0.03 > EVERY_TERM.device_s(Step(prefill_tokens=32))


def test_a_copy_of_a_profile_has_its_own_prices():
    [step] = random_steps(1)
    before = EVERY_TERM.device_s(step)
    assert EVERY_TERM.slowed(2).device_s(step) == pytest.approx(2 * before)
    assert pickle.loads(pickle.dumps(EVERY_TERM)) == EVERY_TERM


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
    for rising in (sorted(times), sorted(time for time in times if abs(time) < 1e6)):
        assert list(map(round_to_ns, rising)) == round_all_to_ns(rising) == [round(time, 9) for time in rising]


def test_a_profile_charges_a_sequence_what_the_named_model_holds(tmp_path):
    (path := tmp_path / "ten.json").write_text('{"step_ms": 10}')
    limits = find_machine(str(path), EngineOptions(model="gemma-3-27b", kv_tokens=20_000)).limits
    assert limits.held_tokens(16_000) == pytest.approx((10 * 16_000 + 52 * 1040) / 62)
