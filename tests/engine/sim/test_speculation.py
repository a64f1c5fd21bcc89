"""Speculation with an accepted length that is given or assumed."""

import re

import pytest

from cbench.engine.core.outputs import Step
from tests.support.machines import machine

MTP = ("--speculate", 3, "--drafter", "mtp")
LONG = {"output_tokens": 1001}


@pytest.mark.parametrize("layout", [(), ("--dp", 2), ("--prefill-replicas", 1)])
def test_two_and_a_half_tokens_in_steps_of_10_ms_give_a_tpot_of_4_ms(cbench, layout):
    done = cbench.simulate(*MTP, "--accepted-length", 2.5, *layout, **LONG)
    assert done.summary["latency_ms"]["tpot"]["mean"] == pytest.approx(4, rel=0.005)
    assert done.summary["engine"]["accepted_length"] == pytest.approx(2.5, rel=0.005)
    assert set(done.requests["output_tokens"]) == {1001} and "assumed_acceptance" not in done.warnings


def test_a_step_pays_for_the_drafter_and_for_verifying_its_drafts(cbench):
    """Four requests have 16 tokens in a step, and the drafter runs three times."""
    terms = {"tokens_ms": [[16, 4]], "draft_pass_ms": 2}
    done = cbench.simulate(*MTP, "--accepted-length", 2, terms=terms, **LONG)
    assert done.summary["latency_ms"]["tpot"]["mean"] == pytest.approx((10 + 4 + 3 * 2) / 2, rel=0.005)


def test_an_accepted_length_that_was_not_given_is_called_assumed(cbench):
    done = cbench.simulate(*MTP, **LONG)
    said = re.search(r"an accepted length of ([\d.]+)", done.warnings["assumed_acceptance"])
    assert float(said[1]) == pytest.approx(done.summary["engine"]["accepted_length"], rel=0.005)
    assert "more than the 4 tokens" in cbench.simulate(*MTP, "--accepted-length", 4.5, code=2).err


def test_a_drafter_takes_memory_and_pays_off_most_in_small_batches():
    def token_s(batch, drafts):
        found = machine("b200", model="deepseek-r1", tp=8, max_seqs=64, drafter="mtp", speculate=drafts)
        sizes = {"sequences": batch, "decode_tokens": batch, "samples": batch * (1 + drafts)}
        step = Step(**sizes, draft_tokens=batch * drafts, context_tokens=1000 * batch)
        return found.profile.device_s(step) / found.options.tokens_per_step, found.limits.kv_tokens

    (plain, cache), (drafted, smaller_cache) = token_s(1, 0), token_s(1, 3)
    assert drafted < plain / 1.5 and 0.9 * cache < smaller_cache < cache
    assert token_s(1024, 0)[0] / token_s(1024, 3)[0] < 0.75 * plain / drafted


def test_a_checkpoint_without_mtp_layers_needs_an_eagle_head():
    assert "--drafter eagle" in machine(speculate=2, drafter="mtp").refusals[0]
    assert not machine(speculate=2, drafter="eagle").refusals
