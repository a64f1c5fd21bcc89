"""Greedy float32 tokens of SmolLM2 equal transformers', however the scheduler slices the work."""

import pytest
import torch

from cbench.engine.core.request import Submit
from cbench.engine.runtime.cpu.fallback import packed_linear
from cbench.engine.runtime.weights import load_model
from tests.support.models import CPU, compiled_model, make_executor, play, total

OUTPUT_LEN = 20
SHARED = "The lighthouse keeper wrote in his log every night, noting the wind, the tide and each ship that passed. "
TEXTS = [
    "The capital of France is",
    SHARED + "One night he wrote:",
    "Repeat after me: one two three four, one two three four, one two three four, one two",
    SHARED + "Nobody ever read it, until a storm in the winter of 1903 drove a small boat onto the rocks below, and",
]


@pytest.fixture(scope="module")
def cases(smollm2):
    from transformers import AutoModelForCausalLM, AutoTokenizer  # here, so that only one lane waits for it

    reference = AutoModelForCausalLM.from_pretrained(smollm2.folder, dtype=torch.float32)
    reference.generation_config.eos_token_id = None
    prompts = AutoTokenizer.from_pretrained(smollm2.folder)(TEXTS).input_ids
    outputs = [reference.generate(torch.tensor([p]), max_new_tokens=OUTPUT_LEN, do_sample=False) for p in prompts]
    return [(prompt, output[0, len(prompt) :].tolist()) for prompt, output in zip(prompts, outputs, strict=True)]


@pytest.fixture(scope="module")
def model(smollm2):
    return compiled_model(smollm2)


def compiled_executor(model, **limits):
    return make_executor(model, "compiled", **limits)


def check(cases, executor, gap_s=0.02, **options):
    submits = [
        Submit(index, prompt, OUTPUT_LEN, index * gap_s, tenant=str(index % 2), priority=-index, deadline=100.0 - index)
        for index, (prompt, _) in enumerate(cases)
    ]
    script = play(executor, submits, **options)
    assert [script.replies[index] for index in range(len(cases))] == [output for _, output in cases]
    return script


def test_alone(cases, model):
    script = check(cases, compiled_executor(model), gap_s=1, prefix_cache=False)
    assert max(step.sequences for step in script.steps) == 1


@pytest.mark.slow
def test_eagerly(cases, smollm2):
    check(cases, make_executor(load_model(smollm2, CPU, torch.float32, random=False), "plain"))


@pytest.mark.slow
def test_without_a_compiler(cases, smollm2):
    check(cases, make_executor(load_model(smollm2, CPU, torch.float32, random=False, pack=packed_linear), "in_place"))


def test_in_a_mixed_batch_with_a_prefix_hit(cases, model):
    script = check(cases, compiled_executor(model))
    assert any(step.prefill_tokens and step.decode_tokens for step in script.steps)
    assert script.finished[3].stats.cached_tokens == 16


def test_chunked(cases, model):
    script = check(cases, compiled_executor(model, token_budget=11), prefill_chunk=7)
    assert max(step.prefill_tokens + step.decode_tokens for step in script.steps) <= 11


@pytest.mark.parametrize(
    ("on_full", "evidence"), [("recompute", "preemptions"), ("swap", "swaps"), ("auto", "preemptions"), ("wait", None)]
)
def test_when_the_cache_is_full(cases, model, on_full, evidence):
    executor = compiled_executor(model, kv_blocks=6, swap_blocks=16)
    script = check(cases, executor, on_full=on_full, prefix_cache=False)
    assert total(script, evidence) > 0 if evidence else total(script, "preemptions") == 0
    assert (sum(end.stats.recomputed_tokens for end in script.finished.values()) > 0) or on_full != "recompute"


def test_with_prefixes_that_come_back_from_host_memory(cases, model):
    script = check(cases * 2, compiled_executor(model, kv_blocks=5, offload_blocks=16), gap_s=1)
    assert script.finished[7].stats.offloaded_tokens >= 32


@pytest.mark.parametrize("batching", ["static", "dynamic", "padded"])
def test_under_a_baseline(cases, model, batching):
    script = check(cases, compiled_executor(model), batching=batching)
    assert (total(script, "padding_tokens") > 0) == (batching == "padded")


@pytest.mark.parametrize("prefill", ["whole", "first"])
def test_under_a_prefill_mode(cases, model, prefill):
    check(cases, compiled_executor(model), prefill=prefill)


@pytest.mark.parametrize("policy", ["priority", "deadline", "fair"])
def test_under_a_policy(cases, model, policy):
    script = check(cases, compiled_executor(model, max_seqs=3), policy=policy)
    assert (total(script, "preemptions") > 0) == (policy == "priority")


def test_with_speculation(cases, model):
    script = check(cases, compiled_executor(model), speculate=4)
    assert 0 < total(script, "accepted_tokens") < total(script, "draft_tokens")


def test_with_overlap(cases, model):
    check(cases, compiled_executor(model, depth=2, kv_blocks=7))
