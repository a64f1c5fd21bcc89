"""Each server here is simple enough that arithmetic gives its capacity."""

import pytest

from cbench.harness.analysis.load_verdict import LoadVerdict
from cbench.harness.results.studies import CapacityProbe
from cbench.harness.running.run_config import RunOptions
from cbench.harness.search.capacity_search import CapacitySearch, Level, SearchOptions
from cbench.harness.search.load_levels import LoadLevels
from cbench.harness.studies import capacity as study
from cbench.harness.workload.spec.files import workload_from
from tests.support.commands import CBENCH, PLAIN, started
from tests.support.mock_server import Whole, steady

# One request at a time, in 100 ms: 10 a second is all there is.
QUEUE = {"terms": {"step_ms": 100}, "prompt_tokens": 4, "output_tokens": 1, "slo": {"ttft": "2s"}}
CONSTANT = {"process": "constant", "rate": 1}


def capacity(cbench, *flags, code=0, **keys):
    keys = QUEUE | {"requests": None, "duration": "60s", "arrival": CONSTANT} | keys
    done = cbench.simulate("--max-seqs", 1, *flags, command="capacity", code=code, **keys)
    return done, done.json("capacity")


def holds(found, truth):
    return found["interval"]["low"] <= truth <= found["interval"]["high"] < 1.35 * found["interval"]["low"]


def test_a_queue_that_grows_slowly_is_no_pass(cbench):
    _, found = capacity(cbench, slo={"ttft": "1h"})
    assert found["rate_per_s"] == pytest.approx(10, rel=0.03) and holds(found, 10)
    assert found["low"] < found["high"] <= 1.03 * found["low"] and found["limiting"] == "queue_growth"


@pytest.mark.slow
@pytest.mark.parametrize("slo", [{"ttft": "100ms", "attainment": 0.7}, {"p70_ttft": "100ms"}])
def test_a_capacity_that_the_slo_sets(cbench, slo):
    """In M/D/1, a fraction of arrivals equal to the load has to wait. So 70% wait for nothing at 30% load."""
    _, found = capacity(cbench, "--rate", 8, arrival={"rate": 1}, slo=slo)
    assert found["rate_per_s"] == pytest.approx(3, rel=0.1) and holds(found, 3) and found["limiting"] == next(iter(slo))
    assert found["probes"][0]["stopped_early"] and "stopped early" in found["probes"][0]["reason"]


def test_probes_last_until_later_turns_have_piled_up(cbench):
    _, found = capacity(cbench, "--precision", "8%", turns={"count": 5, "think": "60s"}, slo={"ttft": "1m"})
    assert found["rate_per_s"] == pytest.approx(2, rel=0.1) and holds(found, 2)
    assert found["requests_per_s"] == pytest.approx(5 * found["rate_per_s"], rel=0.01)


@pytest.mark.slow
def test_probes_cover_whole_cycles_of_a_burst_in_any_class(cbench):
    """During a burst the server gets 1 + 2 × 1 parts of a total rate of 2 parts."""
    classes = [{"name": "chat"}, {"name": "batch", "arrival": {"rate": 1, "on": "5m", "off": "5m"}, "slo": None}]
    _, found = capacity(cbench, "--precision", "8%", classes=classes)
    assert 5.8 < found["rate_per_s"] < 10 * 2 / 3 and found["limiting_class"] == "chat"


def test_a_trace_reports_the_rate_that_its_replayed_part_offered(cbench):
    """Its first 300 rows come at 1 a second, and the whole trace at nearly 2."""
    trace = cbench.trace(*((n, 4, 1) for n in range(301)), *((300 + n / 100, 4, 1) for n in range(1, 300)))
    done, found = capacity(cbench, "--requests", 300, **trace | {"duration": None})
    probe = next(probe for probe in found["probes"] if probe["rate_per_s"] == found["rate_per_s"])
    assert found["rate_per_s"] == pytest.approx(10, rel=0.05)
    assert probe["offered_per_s"] == pytest.approx(found["rate_per_s"], rel=0.01) and "requests/s" in done.out


def test_the_most_users(cbench):
    """The last of n users waits n steps for its token."""
    _, found = capacity(cbench, "--search", "concurrency", slo={"ttft": "1.25s"})
    assert (found["concurrency"], found["low"], found["high"]) == (12, 12, 13)
    assert found["requests_per_s"] == pytest.approx(10, rel=0.01)


def test_when_no_rate_passes_it_says_so(cbench):
    done, found = capacity(cbench, "--check", slo={"ttft": "5ms"}, code=3)
    assert found["rate_per_s"] is None and len(found["probes"]) == 2 and "one request at a time" in done.out


def test_it_says_why_probes_are_longer_than_asked(cbench):
    _, found = capacity(cbench, "--requests", 100, "--precision", "50%")
    [warning] = [warning for warning in found["warnings"] if warning["code"] == "longer_probes"]
    assert "not the workload's 100" in warning["message"] and warning["message"] in found["notes"]


def test_it_needs_an_slo_and_an_open_loop(cbench):
    assert "needs an SLO" in cbench.run(command="capacity", arrival={"rate": 1}, code=2).err
    assert "--rate" in cbench.run(command="capacity", slo={"ttft": "1s"}, code=2).err


def test_a_search_that_takes_long_on_a_real_server_says_so_first(cbench, mock):
    server = mock()
    turns = {"count": 5, "think": "60s"}
    workload = cbench.workload(arrival={"rate": 1}, turns=turns, start="empty", slo={"ttft": "1s"})
    with started(*CBENCH, "capacity", "--workload", workload, "--url", server.url) as process:
        assert "An honest answer takes long" in process.stderr.readline()


def test_an_endpoint_is_left_to_drain_between_probes(cbench, mock):
    def script(sent):
        is_too_soon = not sent.is_trial and len(server.load) > 9 and sent.time - server.load[-9].time < 0.08
        return Whole(429, "slow down") if is_too_soon else steady()(sent)

    server = mock(script)  # it takes 100 a second
    keys = {"requests": 60, "arrival": {"process": "constant", "rate": 70}, "slo": {"ttft": "5s"}}
    found = cbench.run("--url", server.url, "--precision", "50%", command="capacity", **keys).json("capacity")
    assert 45 < found["low"] < found["high"] <= 140
    assert sum(sent.is_trial for sent in server.sent) >= len(found["probes"])


def test_a_class_that_the_policy_starves_is_no_pass(cbench):
    """Up to 20 a second the chat class alone fits, and the other is served after the arrivals end."""
    classes = [{"name": "chat"}, {"name": "batch", "priority": 1, "slo": None}]
    _, found = capacity(cbench, "--policy", "priority", "--rate", 19, "--precision", "10%", classes=classes)
    assert 9 < found["rate_per_s"] < 10.4 and (found["limiting"], found["limiting_class"]) == ("queue_growth", "batch")


@pytest.mark.slow
def test_a_starved_class_is_no_pass_when_a_probe_has_few_of_its_cycles(cbench):
    batch = {"name": "batch", "priority": 1, "slo": None, "arrival": {"rate": 1, "on": "30s", "off": "90s"}}
    flags = ("--policy", "priority", "--rate", 15, "--precision", "10%")
    _, found = capacity(cbench, *flags, classes=[{"name": "chat"}, batch])
    assert not found["probes"][0]["passed"]
    assert 8.5 < found["rate_per_s"] < 10.4
    assert (found["limiting"], found["limiting_class"]) == (
        "queue_growth",
        "batch",
    )


def test_a_significant_failure_below_a_lucky_pass_reopens_the_search():
    class Scripted(CapacitySearch):
        """The capacity is 10, but luck passes every short test up to 12."""

        def test(self, level, *, for_bound=False):
            is_long = for_bound or any(tested.size > 100 for tested in self.tested)
            passed = level <= (10 if is_long else 12)
            verdict = LoadVerdict(passed, significant=is_long or not 8 < level < 13)
            self.tested.append(Level(level, verdict, CapacityProbe(rate_per_s=level, folder=""), 100 + is_long))
            return self.tested[-1]

    workload = workload_from(PLAIN | {"arrival": CONSTANT, "slo": {"ttft": "1s"}}, "the test")
    search = Scripted(None, LoadLevels(workload), SearchOptions(100, 1000), RunOptions())
    search.run(6, 1.25)
    assert 9.7 <= search.low.level <= 10 < search.high.level and search.interval.low <= 10 <= search.interval.high


def test_a_server_that_slows_down_during_the_search_is_named():
    class Scripted(CapacitySearch):
        def test(self, level, *, for_bound=False):
            verdict = LoadVerdict(level <= (10 if for_bound or len(self.tested) > 5 else 20), significant=for_bound)
            self.tested.append(Level(level, verdict, CapacityProbe(rate_per_s=level, folder=""), 100))
            return self.tested[-1]

    levels = LoadLevels(workload_from(PLAIN | {"arrival": CONSTANT, "slo": {"ttft": "1s"}}, "the test"))
    search = Scripted(None, levels, SearchOptions(100, 1000, precision=0.1), RunOptions())
    search.run(6, 1.25)
    result = study._result(search, levels, "complete", simulated=False)
    assert "probes_disagree" in [warning.code for warning in result.warnings]
