"""The steady window, the intervals and the limits on percentiles, against arithmetic."""

import numpy as np
import pytest

from cbench.harness.analysis.statistics import Series, autocorrelation_time, quantile

QUEUE = {"prompt_tokens": 4, "output_tokens": 1, "slo": {"ttft": "200ms"}}  # with one sequence, 100 a second


def test_steady_throughput_leaves_out_the_drain(cbench):
    """32 users who are always busy, at 10 ms a step."""
    lengths = {"dist": "uniform", "min": 500, "max": 2500}
    keys = {"requests": None, "duration": "30s", "arrival": {"concurrency": 32}, "output_tokens": lengths}
    summary = cbench.simulate(**keys).summary
    assert summary["steady_state"]["output_tokens_per_s"] == pytest.approx(3200, rel=0.01)
    assert summary["throughput"]["output_tokens_per_s"] < 2800
    assert summary["throughput"]["output_tokens_per_s_per_user"] == pytest.approx(100)


def test_the_window_covers_whole_cycles(cbench):
    keys = {"requests": None, "duration": "35s", "arrival": {"rate": 20, "on": "2s", "off": "8s"}}
    steady = cbench.simulate(**QUEUE | keys).summary["steady_state"]
    assert steady["end_s"] - steady["start_s"] == pytest.approx(30)


@pytest.mark.parametrize("rate", [50, 150])
def test_goodput_never_exceeds_throughput(cbench, rate):
    keys = {"requests": 500, "arrival": {"rate": rate}, "slo": {"ttft": "1m"}}
    steady = cbench.simulate("--max-seqs", 1, **QUEUE | keys).summary["steady_state"]
    assert steady["goodput_per_s"] == steady["requests_per_s"] == pytest.approx(min(rate, 100), rel=0.05)


def test_requests_with_no_slo_are_in_neither_goodput_nor_attainment(cbench):
    classes = [{"name": "fast"}, {"name": "strict", "slo": {"ttft": "1ms"}}, {"name": "free", "slo": None}]
    keys = {"requests": 90, "arrival": {"process": "constant", "rate": 10}, "classes": classes}
    done = cbench.simulate(**QUEUE | keys)
    slo = done.summary["slo"]
    assert (slo["attainment"], slo["goodput_per_s"], slo["worst_class"]) == (0.5, pytest.approx(10), "strict")
    assert done.requests["good"].isna().tolist() == (done.requests["class"] == "free").tolist()


@pytest.mark.parametrize(
    ("limit", "code"), [("p50_ttft:505ms", 0), ("p50_ttft:504ms", 3), ("p99_ttft:1s,ttft:10ms", 3)]
)
def test_a_limit_on_a_percentile(cbench, limit, code):
    """The TTFTs are 10, 20, ... 1,000 ms."""
    done = cbench.simulate("--max-seqs", 1, "--slo", limit, "--check", requests=100, code=code, **QUEUE)
    [result] = done.summary["classes"]["default"]["slo"]["percentiles"].values()
    assert result["value_ms"] == done.summary["latency_ms"]["ttft"][limit[:3]]


@pytest.mark.parametrize("latency", ["ttft", "tpot", "itl", "e2e"])
def test_a_failed_request_is_infinitely_slow(cbench, latency):
    rows = cbench.trace(*((n, 500 if n % 20 == 0 else 4, 3) for n in range(100)))  # 5% do not fit
    limits = {f"p90_{latency}": "1m", f"p99_{latency}": "1m"}
    slo = cbench.simulate("--kv-tokens", 64, **rows, slo=limits).summary["classes"]["default"]["slo"]
    assert [result["met"] for result in slo["percentiles"].values()] == [True, False] and slo["met"] is False


def test_a_run_near_saturation_says_how_much_longer_it_needs(cbench):
    light, heavy, over = (
        cbench.simulate("--max-seqs", 1, requests=1000, arrival={"rate": rate}, **QUEUE) for rate in (50, 98, 130)
    )
    assert "not_converged" not in light.warnings and None not in light.summary["intervals"]["ttft_p99_ms"]
    assert "× the length" in heavy.warnings["not_converged"] and heavy.summary["intervals"]["ttft_p99_ms"][1] is None
    assert "no longer run" in over.warnings["not_converged"]
    assert all(
        end is None or end >= 0 for run in (light, heavy) for ends in run.summary["intervals"].values() for end in ends
    )


def test_a_run_shorter_than_its_sessions_has_not_converged(cbench):
    keys = {"requests": None, "duration": "100s", "arrival": {"rate": 5}, "turns": {"count": 5, "think": "60s"}}
    assert "builds up over 4 min" in cbench.simulate(**QUEUE | keys).warnings["not_converged"]


@pytest.mark.parametrize("count", [1, 2, 101, 1000])
def test_a_quantile_is_numpys_with_or_without_sorting(count):
    values = np.random.default_rng(0).random(count)
    for fraction in (0, 0.29, 0.5, 0.99, 1):
        expected = pytest.approx(np.quantile(values, fraction))
        assert quantile(values, fraction) == Series(values).quantile(fraction) == expected


def test_the_autocorrelation_time_of_a_two_state_chain():
    """One that switches with probability p has (1 - p) / p."""
    flags = np.cumsum(np.random.default_rng(0).random(200_000) < 0.05) % 2 == 1
    assert autocorrelation_time(flags) == pytest.approx(19, rel=0.2)


def test_intervals_hold_the_percentiles_of_a_queue():
    """In M/M/1 at half load, the time in the system is exponential with a mean of two service times."""
    random, held = np.random.default_rng(0), 0
    for _ in range(100):
        service = random.exponential(1, 1000)
        backlog = np.concatenate([[0], np.cumsum(service[:-1] - random.exponential(2, 999))])
        series = Series(backlog - np.minimum.accumulate(backlog) + service)
        ends = {fraction: series.quantile_interval(fraction) for fraction in (0.5, 0.95, 0.99)}
        held += all(low <= -2 * np.log(1 - fraction) <= high for fraction, (low, high) in ends.items())
    assert held >= 90
