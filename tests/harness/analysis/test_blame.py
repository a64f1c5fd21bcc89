"""The cause, and the headline, are those of the limit that failed."""

import numpy as np
import pytest

PREFILL = {"tokens_ms": [[1, 0], [1000, 100]]}


def main_cause(done):
    assert done.summary["slo"]["met"] is False
    return done.summary["causes"][0]["cause"]


@pytest.mark.parametrize("others", [{}, {"tpot": "1s"}, {"max_itl": "20ms", "attainment": "10%"}])
def test_a_percentile_that_fails_has_its_own_cause(cbench, others):
    classes = [{"name": "a", "arrival": {"rate": 14}, "prompt_tokens": 8, "output_tokens": 20}]
    classes += [{"name": "b", "arrival": {"rate": 0.2}, "prompt_tokens": 200, "output_tokens": 1, "slo": None}]
    keys = {"classes": classes, "requests": 500, "slo": {"p99_ttft": "100ms"} | others}
    assert main_cause(cbench.simulate("--max-seqs", 4, terms=PREFILL, **keys)) == "slot"


def test_a_percentile_of_itl_has_a_cause_whose_rule_of_thumb_helps(cbench):
    keys = {"arrival": {"rate": 4}, "requests": 200, "prompt_tokens": 1000, "output_tokens": 50}
    keys |= {"slo": {"p99_itl": "50ms"}}
    done = cbench.simulate(terms=PREFILL, **keys)
    assert main_cause(done) == "others_prefill"
    assert cbench.simulate(*done.summary["causes"][0]["try"].split(), terms=PREFILL, **keys).summary["slo"]["met"]


@pytest.mark.parametrize(
    ("long_prompt", "own_prompt", "cause"), [(4000, 30, "others_prefill"), (30, 4000, "own_prefill")]
)
def test_a_step_is_shared_among_its_prompts_by_their_tokens(cbench, long_prompt, own_prompt, cause):
    arrival = {"process": "constant", "rate": 1}
    classes = [{"name": "other", "prompt_tokens": long_prompt}]
    classes += [{"name": "own", "prompt_tokens": own_prompt, "slo": {"ttft": "100ms"}}]
    done = cbench.simulate("--token-budget", 8192, terms=PREFILL, classes=classes, arrival=arrival, requests=40)
    assert main_cause(done) == cause and done.summary["causes"][0]["share"] > 0.9


def test_a_growing_queue_is_never_too_close_to_call(cbench):
    band = {"tpot": [0.9, 1.1], "ttft": [0.01, 2], "basis": "a test", "max_running": 99}
    band |= {"prompt_tokens": [1, 99], "output_tokens": [1, 99]}
    keys = {"arrival": {"rate": 30}, "requests": 600, "slo": {"ttft": "1s"}}
    slo = cbench.simulate("--max-seqs", 1, terms={"source": {"error_band": band}}, **keys).summary["slo"]
    assert slo["queue_growth"] and not slo["met"] and not slo["too_close_to_call"]


@pytest.mark.parametrize(
    ("flags", "step_ms", "said"),
    [
        (("--max-context", 40), 10, "does not test the prediction. (simulated) 25 of this run's 40 requests failed"),
        (
            ("--output-len", 3),
            10,
            "does not test the prediction. (simulated) This run's responses had 3 tokens on average, and not 20",
        ),
        ((), 14.1, "slower than its error band"),
        ((), 10, "within its error band"),
    ],
)
def test_verify_says_when_a_closed_loop_did_not_test_the_prediction(cbench, flags, step_ms, said):
    band = {"tpot": [0.9, 1.1], "ttft": [0.9, 1.1], "basis": "a test", "max_running": 99}
    band |= {"prompt_tokens": [1, 99], "output_tokens": [1, 99]}
    keys = {"arrival": {"concurrency": 4}, "requests": 40, "output_tokens": 20}
    keys |= {"prompt_tokens": {"dist": "uniform", "min": 10, "max": 30}}
    predicted = cbench.simulate(terms={"source": {"error_band": band}}, **keys)
    done = cbench.into_folder(
        "run", "--simulate", cbench.profile(step_ms=step_ms), "--verify", predicted.folder, *flags
    )
    assert said in " ".join(done.out.split())


def incident(cause, random):
    """Flags, cost terms and workload keys that plant the cause, and the latency that it hurts."""
    output = int(random.integers(40, 120))
    lengths = {"dist": "uniform", "min": output // 2, "max": output * 3 // 2}
    keys = {"prompt_tokens": int(random.integers(50, 200)), "output_tokens": lengths, "arrival": {"rate": 10}}
    running = 10 * output * 0.011 * random.uniform(0.9, 1.1)
    if cause == "slot":
        return ("--max-seqs", round(running)), PREFILL, keys, "ttft"
    if cause == "kv":
        tokens = round(running * (keys["prompt_tokens"] + output))
        return ("--kv-tokens", tokens, "--on-full", "wait"), PREFILL, keys, "ttft"
    if cause == "budget":
        return ("--token-budget", 32 + round(running)), PREFILL, keys | {"prompt_tokens": 320}, "ttft"
    if cause == "others_prefill":
        return ("--token-budget", 4096), PREFILL, keys | {"prompt_tokens": int(random.integers(600, 800))}, "tpot"
    if cause == "large_batch":
        return (), {"samples_ms": [[1, 0], [100, 100 * random.uniform(0.7, 0.9) / (output / 100)]]}, keys, "tpot"
    return ("--batching", "static"), PREFILL, keys, "ttft"


def test_the_main_cause_is_the_planted_one(cbench):
    causes, found = ["slot", "kv", "budget", "others_prefill", "large_batch", "group"] * 5, []
    for seed, cause in enumerate(causes):
        flags, terms, keys, latency = incident(cause, np.random.default_rng(seed))
        limit = {"ttft": "200ms", "tpot": "20ms"}[latency]
        slo = {f"p95_{latency}": limit, "e2e": "1h"} if seed // 6 % 2 else {latency: limit}
        found.append(main_cause(cbench.simulate(*flags, terms=terms, requests=300, seed=seed, slo=slo, **keys)))
    assert sum(map(str.__eq__, causes, found)) >= 27, list(zip(causes, found, strict=True))


def test_a_run_that_is_shorter_than_its_sessions_says_so_first(cbench):
    keys = {"arrival": {"rate": 0.3}, "requests": None, "duration": "3m", "slo": {"ttft": "2s"}}
    keys |= {"turns": {"count": 13, "think": "20s"}, "output_tokens": 40}
    done = cbench.simulate("--max-seqs", 1, **keys)
    assert "SLO met so far, but the load had not built up" in done.out and "--set start=steady" in done.out
    assert cbench.simulate("--max-seqs", 1, "--set", "start=steady", **keys).summary["slo"]["met"] is False
    assert "built up" not in cbench.simulate("--max-seqs", 8, **keys | {"duration": "15m"}).out
