import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cbench.engine.core import prefix_tree
from cbench.engine.core.kv_cache import KVCacheManager
from cbench.engine.core.limits import PreemptionCosts
from cbench.engine.core.policies import POLICIES
from cbench.engine.core.request import Cancel, SamplingParams, Submit
from tests.support.checking import VOCAB, run_checked
from tests.support.simulations import HYBRIDS

CHOICES = {
    "batching": ["continuous", "static", "dynamic", "padded"],
    "prefill": ["chunked", "whole", "first"],
    "policy": list(POLICIES),
    "on_full": ["recompute", "swap", "auto", "wait", "reject"],
    "prefix_cache": [True, False],
}
STEP_MODES = [{"depth": 1}, {"depth": 2}, {"speculate": 3}]


def random_requests(rng, size):
    """Requests that share prefixes, stop early, carry deadlines and are cancelled at any moment."""
    prefixes = [[rng.randrange(VOCAB) for _ in range(48)] for _ in range(2)]
    commands = []
    for number in range(size):
        arrival = rng.choice([0.0, rng.uniform(0, 0.5)])
        prompt = rng.choice(prefixes)[: rng.choice([1, 15, 16, 32, 33, 48])]
        prompt += [rng.randrange(VOCAB) for _ in range(rng.choice([0, 0, 5, 20]))]
        is_private = rng.random() < 0.2
        if is_private:
            prompt = [VOCAB + number, *prompt]
        commands.append(
            Submit(
                number,
                prompt,
                max_tokens=rng.choice([1, 2, 17, 30, 45]),
                arrival=arrival,
                sampling=SamplingParams(seed=rng.randrange(2)),
                stop_ids=frozenset([0] if rng.random() < 0.2 else []),
                tenant=rng.choice("abc"),
                priority=rng.randrange(3),
                deadline=arrival + rng.uniform(0, 1.5) if rng.random() < 0.4 else None,
                is_private=is_private,
            )
        )
        if rng.random() < 0.25:
            commands.append(Cancel(number, arrival + rng.choice([0, 0.011, rng.uniform(0, 0.6)])))
    return commands


def tight_limits(rng):
    token_budget = rng.choice([3, 16, 50, 128])
    return {
        "token_budget": token_budget,
        "max_seqs": min(rng.choice([1, 3, 8]), token_budget),
        "kv_blocks": rng.choice([4, 7, 9, 14]),
        "swap_blocks": rng.choice([0, 3, 20]),
        "costs": PreemptionCosts(swap_s=30, recompute_token_s=1),
        "prefill_chunk": rng.choice([None, 7]),
        "max_wait": rng.choice([None, None, 0.0, 0.1]),
        "max_preemptions": rng.choice([None, None, 0, 1]),
        "max_queue": rng.choice([None, None, None, 0, 3]),
        "tenant_weights": {"a": 3},
    }


@pytest.mark.parametrize("batching", CHOICES["batching"])
def test_invariants_hold_under_every_combination_of_options(batching):
    others = {name: values for name, values in CHOICES.items() if name != "batching"}
    steps = []
    for seed, (step_mode, *values) in enumerate(itertools.product(STEP_MODES, *others.values())):
        rng = random.Random(seed)
        options = {"batching": batching, **dict(zip(others, values, strict=True)), **step_mode, **tight_limits(rng)}
        steps += run_checked(random_requests(rng, 10), **options).steps
    if batching == "continuous":  # the requests do reach the hard paths
        for counter in ("preemptions", "forced_preemptions", "swaps", "evictions", "accepted_tokens"):
            assert sum(getattr(step, counter) for step in steps) > 0, counter


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    rng=st.randoms(use_true_random=False),
    size=st.integers(1, 14),
    step_mode=st.sampled_from(STEP_MODES),
    options=st.fixed_dictionaries({name: st.sampled_from(values) for name, values in CHOICES.items()}),
)
def test_invariants_hold_for_any_requests(rng, size, step_mode, options):
    script = run_checked(random_requests(rng, size), **options, **step_mode, **tight_limits(rng))
    assert len(script.finished) == size


@pytest.mark.parametrize("seeds", [range(150), pytest.param(range(150, 2500), marks=pytest.mark.slow)])
def test_invariants_hold_for_hybrid_models(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        options = {name: rng.choice(values) for name, values in CHOICES.items()} | rng.choice(STEP_MODES)
        options |= {"batching": "continuous"} if seed % 3 else {}
        script = run_checked(random_requests(rng, 12), cache=rng.choice(HYBRIDS), **options, **tight_limits(rng))
        assert len(script.finished) == 12, seed


def returning_sessions(rng):
    """Turns that repeat all or part of an earlier prompt, long after it has left a small cache."""
    prompts = [[rng.randrange(VOCAB) for _ in range(rng.choice([20, 50]))] for _ in range(4)]
    commands = []
    for number in range(100, 120):
        earlier = rng.choice(prompts)
        prompts.append(earlier[: rng.choice([17, 40, 64, 64])] + [rng.randrange(VOCAB) for _ in range(20)])
        arrival = rng.uniform(0, 2)
        commands.append(Submit(number, prompts[-1], rng.choice([1, 20]), arrival, priority=rng.randrange(2)))
        commands += [Cancel(number, arrival + rng.uniform(0, 0.05))] if rng.random() < 0.15 else []
    return commands


@pytest.mark.parametrize("seeds", [range(150), pytest.param(range(150, 2000), marks=pytest.mark.slow)])
def test_invariants_hold_with_a_host_tier(seeds):
    loaded = waited = 0
    for seed in seeds:
        rng = random.Random(seed)
        options = {name: rng.choice(values) for name, values in CHOICES.items()} | rng.choice(STEP_MODES)
        options |= tight_limits(rng) | ({"batching": "continuous", "prefix_cache": True} if seed % 5 else {})
        options |= {"offload_blocks": rng.choice([1, 3, 8, 60]), "loads_in_background": rng.random() < 0.5}
        options |= {"costs": PreemptionCosts(0.01, 0.001, rng.choice([0.0001, 0.0007, 1, 1]))}
        cache = () if seed % 3 else rng.choice(HYBRIDS)
        script = run_checked(random_requests(rng, 6) + returning_sessions(rng), cache=cache, **options)
        assert len(script.finished) == 26, seed
        loaded += sum(finished.stats.offloaded_tokens for finished in script.finished.values())
        waited += sum(finished.stats.load_s for finished in script.finished.values())
    assert loaded and waited


def run_request_mixes():
    for seed in range(20):
        run_checked(random_requests(random.Random(seed), 12), kv_blocks=9)


def test_checker_catches_a_planted_double_free(monkeypatch):
    free = KVCacheManager.free

    def free_twice(cache, request, plan):
        cache.device.free(request.blocks[:1])
        free(cache, request, plan)

    run_request_mixes()
    monkeypatch.setattr(KVCacheManager, "free", free_twice)
    with pytest.raises(AssertionError, match="reference counts"):
        run_request_mixes()


def test_checker_catches_a_planted_false_match(monkeypatch):
    monkeypatch.setattr(prefix_tree, "_common_blocks", lambda cached, wanted: len(wanted) // 64)
    with pytest.raises(AssertionError, match=r"another sequence|other tokens|shared block"):
        run_request_mixes()
