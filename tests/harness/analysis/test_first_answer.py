"""An SLO on the first token that is not reasoning."""

import pytest

from tests.support.apis import WITH_ROLES, Reply, answering, stream

ONE_BY_ONE = {"arrival": {"concurrency": 1}, "output_tokens": 100}


@pytest.mark.parametrize("api", WITH_ROLES)
def test_a_quick_first_token_does_not_meet_it(cbench, mock, api):
    server = mock(answering(Reply([(0, "reasoning", "a"), (0, "reasoning", "b"), (300, "text", "c")])))
    flags = ("--url", server.url, "--api", api, "--check")
    done = cbench.run(*flags, "--slo", "ttft:10s,first_answer:200ms", code=3)
    assert done.summary["slo"]["broken"]["first_answer"] == 4 and "First answer p90" in done.out
    assert cbench.run(*flags, "--slo", "p95_first_answer:10s").summary["slo"]["met"]


@pytest.mark.parametrize("slo", ["first_answer:60s", "p50_first_answer:60s"])
def test_a_response_that_never_answers_misses_it(cbench, mock, slo):
    server = mock(answering(Reply([(0, "reasoning", "a")] * 4)))
    done = cbench.run("--url", server.url, "--api", "messages", "--slo", slo)
    assert done.summary["requests"]["ok"] == 4 and done.summary["slo"]["met"] is False
    assert "4 of 4 responses ended while still reasoning" in done.warnings["no_answer"]


def test_a_simulated_answer_begins_after_the_reasoning(cbench):
    done = cbench.simulate(**ONE_BY_ONE, reasoning="80%", slo={"first_answer": "500ms"})
    assert done.summary["latency_ms"]["first_answer"]["p50"] == pytest.approx(810)
    assert done.summary["causes"][0]["cause"] == "own_decoding" and "no_reasoning" not in done.warnings
    assert "first_answer_p95_ms" in done.summary["intervals"]
    assert "no_answer" in cbench.simulate(**ONE_BY_ONE, reasoning=1).warnings


def test_with_drafts_it_begins_in_the_step_that_passes_the_reasoning(cbench):
    done = cbench.simulate("--speculate", 3, "--accepted-length", 4, **ONE_BY_ONE, reasoning="50%")
    assert done.summary["latency_ms"]["first_answer"]["p50"] == pytest.approx(140)  # 1 + 13 × 4 tokens are over 50


def test_a_simulation_says_when_it_does_not_know_the_reasoning(cbench):
    done = cbench.simulate(slo={"p99_first_answer": "20ms"})
    assert done.summary["slo"]["met"] and "--set reasoning=" in done.warnings["no_reasoning"]


def test_a_wait_in_the_queue_is_its_cause(cbench):
    done = cbench.simulate("--max-seqs", 1, output_tokens=100, reasoning="10%", slo={"first_answer": "500ms"})
    assert done.summary["slo"]["attainment"] == 0.25 and done.summary["causes"][0]["cause"] == "slot"


def test_a_later_turn_repeats_the_answer_alone_in_the_client_and_in_the_simulator(cbench, mock):
    def script(sent):
        words = sum(len(message["content"].split()) for message in sent.body["messages"])
        tokens = [(0, "reasoning", " r")] * (sent.wanted - 20) + [(0, "text", " a")] * min(sent.wanted, 20)
        return stream("chat", Reply(tokens, words))

    keys = {**ONE_BY_ONE, "prompt_tokens": 100, "requests": 3, "turns": 3}
    real, simulated = (
        cbench.run("--url", mock(script).url, "--api", "chat", **keys),
        cbench.simulate(**keys, reasoning=0.8),
    )
    assert real.requests["prompt_tokens"].tolist() == simulated.requests["prompt_tokens"].tolist() == [100, 220, 340]
    assert "prompt_length_drift" not in real.warnings
    assert simulated.requests["cached_tokens"].tolist() == [0, 96, 208]
    assert simulated.requests["reusable_tokens"].tolist() == pytest.approx([0, 100, 220], abs=15)


def test_compare_and_verify_see_a_later_answer(cbench, mock):
    keys = {**ONE_BY_ONE, "requests": 200, "slo": {"p95_first_answer": "5s"}}
    plain, reasoning = cbench.simulate(**keys), cbench.simulate(**keys, reasoning="50%")
    done = cbench.into_folder(
        "compare", plain.folder, reasoning.folder, "--check", "--metric", "p95_first_answer", code=3
    )
    assert "First answer p95 went from 10 ms to 510 ms" in done.out
    flags = ("--url", mock(answering()).url, "--api", "chat", "--requests", 2)
    assert "First answer mean" in cbench.into_folder("run", *flags, "--verify", reasoning.folder).out
