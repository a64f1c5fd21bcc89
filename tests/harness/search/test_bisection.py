import pytest

from cbench.harness.search.bisection import Bracket


def search(bracket, turn, slo_scale=lambda level: float("inf")):
    tried = []
    while level := bracket.next():
        tried.append(level)
        bracket.add(level, is_below=level <= turn, slo_scale=slo_scale(level))
    return tried


@pytest.mark.parametrize("start", [0.01, 9.9, 10, 5000])
def test_it_brackets_the_turn_from_any_start_and_tries_no_level_twice(start):
    bracket = Bracket(start, 1.1, precision=0.02)
    tried = search(bracket, 10)
    assert bracket.low <= 10 < bracket.high <= 1.022 * bracket.low and len(set(tried)) == len(tried) < 20


@pytest.mark.parametrize(("turn", "ends"), [(0.5, (None, 1)), (5, (4, 8)), (8, (8, 32)), (99, (32, None))])
def test_among_choices_it_ends_at_two_neighbours_or_at_the_last(turn, ends):
    bracket = Bracket(3, 1.1, choices=[1, 2, 4, 8, 32])
    assert set(search(bracket, turn)) <= {1, 2, 4, 8, 32} and (bracket.low, bracket.high) == ends


def test_it_goes_no_further_than_its_limits():
    assert max(search(Bracket(1, 2, highest=7), 100)) == 7 and min(search(Bracket(1, 2, lowest=0.1), 0)) == 0.1


def test_the_latencies_of_a_queue_shorten_the_search():
    """In M/M/1 the latency is 1 / (20 - rate), which reaches 0.1 s at a rate of 10."""
    halved, guided = (Bracket(6, 3, precision=0.01) for _ in range(2))
    assert len(search(guided, 10, lambda rate: 10 / (20 - rate))) < len(search(halved, 10))
    assert guided.low <= 10 < guided.high <= 1.012 * guided.low
