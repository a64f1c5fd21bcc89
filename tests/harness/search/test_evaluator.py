"""The server takes one request at a time in 100 ms, so 10 a second is all there is."""

from dataclasses import replace

import pytest

from cbench.harness.running.workers import Workers
from cbench.harness.search.evaluator import Evaluator, Trial, evaluate, together
from cbench.harness.targets.choice import TargetChoice
from cbench.harness.workload.spec.files import workload_from


@pytest.fixture
def trial(cbench):
    choice = TargetChoice(simulate=str(cbench.profile(step_ms=100)), settings={"max_seqs": 1})

    def at(rate, ttft="1h", requests=200, **how):
        keys = {"requests": requests, "arrival": {"process": "constant", "rate": rate}, "slo": {"ttft": ttft}}
        workload = workload_from(keys | {"prompt_tokens": 4, "output_tokens": 1}, "the test")
        return Trial(choice.simulator(workload), workload, **how)

    return at


def test_a_growing_queue_is_no_pass_even_within_the_slo(trial):
    stable, growing = Evaluator().run(together([evaluate(trial(9)), evaluate(trial(11))]))
    assert stable.passed and growing.meets_slo and not growing.passed and "latency grew" in growing.outcome


def test_equal_trials_run_once_and_any_difference_runs_again(trial):
    evaluator = Evaluator()
    first, same = evaluator.run(together([evaluate(trial(5)), evaluate(trial(5))]))
    assert evaluator.run(evaluate(trial(5))) == first == same and evaluator.runs == 1
    evaluator.run(together([evaluate(trial(6)), evaluate(replace(trial(5), ttft_factor=2))]))
    assert evaluator.runs == 3


def test_a_run_stops_once_its_slo_is_lost_and_has_then_failed(trial):
    whole, stopped = (trial(20, "1s", 2000, steady_only=True, **how) for how in ({}, {"patience": 1}))
    whole, stopped = Evaluator().run(together([evaluate(whole), evaluate(stopped)]))
    assert not whole.passed and not stopped.passed and stopped.requests < whole.requests / 2


@pytest.mark.parametrize("workers", [1, 2])
def test_searches_that_run_apart_get_their_own_answers_and_share_their_runs(trial, workers):
    def first_failure(rates):
        for rate in rates:
            if not (yield from evaluate(trial(rate))).passed:
                return rate

    with Workers(workers) as pool:
        evaluator = Evaluator(pool)
        searches = [first_failure([5, 9, 5, 11]), first_failure([5, 12, 13]), first_failure([])]
        assert evaluator.run_apart(searches) == [11, 12, None] and evaluator.runs == 4


def test_a_search_that_runs_apart_does_not_wait_for_a_later_one(trial):
    ended = []

    def search(name, rates):
        for rate in rates:
            yield from evaluate(trial(rate))
        ended.append(name)

    Evaluator().run_apart([search("long", [1, 2, 3]), search("short", [4])])
    assert ended == ["long", "short"]
