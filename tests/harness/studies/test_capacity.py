import pytest

from tests.support.mock_server import Whole, steady


def capacity(cbench, *flags, code=0, **keys):
    keys = {"requests": None, "duration": "60s", "arrival": {"rate": 1}} | keys
    done = cbench.simulate(*flags, command="capacity", code=code, **keys)
    return done, done.json("capacity")


@pytest.mark.parametrize("process", ["constant", "poisson"])
def test_a_queue_that_grows_slowly_is_no_pass(cbench, process):
    """Two slots and five steps a request serve 40 a second. The limit is so loose that only growth can fail."""
    _, found = capacity(
        cbench, "--max-seqs", 2, output_tokens=5, arrival={"process": process, "rate": 1}, slo={"ttft": "1h"}
    )
    assert found["rate_per_s"] == pytest.approx(40, rel=0.05) and found["low"] < found["high"] <= 1.03 * found["low"]
    assert len(found["probes"]) <= 8 and any("grew" in (probe["reason"] or "") for probe in found["probes"])


def test_a_fractional_capacity_that_the_slo_sets(cbench):
    """In M/D/1, a share of arrivals equal to the load has to wait. So 70% wait for nothing at 30% of 0.5 a second."""
    keys = {"output_tokens": 2, "slo": {"ttft": "1s", "attainment": 0.7}, "terms": {"step_ms": 1000}}
    _, found = capacity(cbench, "--max-seqs", 1, "--rate", 0.4, **keys)
    assert found["rate_per_s"] == pytest.approx(0.15, rel=0.05) and "stopped early" in found["probes"][0]["reason"]


def test_when_no_rate_passes_it_says_so(cbench):
    done, found = capacity(cbench, "--check", slo={"tpot": "5ms"}, code=3)
    assert found["rate_per_s"] is None and len(found["probes"]) == 2 and "No rate keeps the SLO" in done.out


def test_it_needs_an_slo_and_an_open_loop(cbench):
    assert "needs an SLO" in cbench.run(command="capacity", arrival={"rate": 1}, code=2).err
    assert "--rate" in cbench.run(command="capacity", slo={"ttft": "1s"}, code=2).err


def test_an_endpoint_is_left_to_drain_between_probes(cbench, mock):
    def script(sent):
        is_too_soon = (
            len(server.load) > 1
            and not sent.is_trial
            and sent.time - server.load[-9:][0].time < 0.08
            and len(server.load) > 9
        )
        return Whole(429, "slow down") if is_too_soon else steady()(sent)

    server = mock(script)  # it takes 100 a second
    keys = {"requests": 60, "arrival": {"process": "constant", "rate": 70}, "slo": {"ttft": "5s"}}
    found = cbench.run("--url", server.url, "--precision", "50%", command="capacity", **keys).json("capacity")
    assert 45 < found["low"] < found["high"] <= 140
    assert sum(sent.is_trial for sent in server.sent) >= len(found["probes"])
