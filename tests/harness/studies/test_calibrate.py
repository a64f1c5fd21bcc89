import json

import pytest

from cbench import BadInput, calibrate
from cbench.engine.core.config import EngineOptions
from cbench.engine.sim.cost.profile import Profile, Source
from cbench.engine.sim.machine import profile_machine
from cbench.harness.calibration.calibrate_endpoint import calibrate_endpoint
from cbench.harness.calibration.latency_fit import load_of
from cbench.harness.targets.bursts import burst, run_burst
from cbench.harness.targets.simulated import Simulated
from tests.support.commands import TINY

SOURCE = Source(options={"token_budget": 256, "max_seqs": 8}, max_context=1024)


def simulated(profile):
    return Simulated(profile_machine(profile, EngineOptions(), "profile"))


@pytest.mark.parametrize("overlap", [False, True])
def test_a_known_servers_costs_are_recovered_from_its_latencies(overlap):
    terms = {"tokens_ms": [(32, 2), (256, 60)], "sequence_ms": 0.4, "context_token_ms": 0.004, "request_ms": 6}
    truth = Profile(step_ms=20, **terms, attention_pair_ms=1e-4, overlap=overlap, source=SOURCE)
    fitted = calibrate_endpoint(simulated(truth), SOURCE, 40, lambda _: None)
    assert fitted.overlap == overlap
    other = burst([700, 40, 300] * 10, [20, 90, 50] * 10, users=5)
    real, predicted = (load_of(run_burst(simulated(profile), other, 1e9).records, 5) for profile in (truth, fitted))
    assert predicted.tpot_ms.mean() == pytest.approx(real.tpot_ms.mean(), rel=0.03)
    assert predicted.ttft_ms.mean() == pytest.approx(real.ttft_ms.mean(), rel=0.03)


@pytest.mark.slow
def test_a_server_is_calibrated_through_http(cbench, tiny_server):
    done = cbench("calibrate", "--url", tiny_server.url, "--max-seqs", 4, "--duration", "4s", "--out", "p.json")
    assert "Sending about 4" in done.err and "in median TTFT" in done.out
    summary = cbench.run("--simulate", "p.json").summary
    assert summary["config"]["target"]["engine_options"]["max_seqs"] == 4
    assert summary["prediction_error"]["tpot"][0] <= 1 <= summary["prediction_error"]["tpot"][1]


def test_a_servers_settings_must_be_given(cbench, mock):
    words = ("calibrate", "--url", mock().url, "--out", "p.json")
    assert "--token-budget and --max-seqs" in cbench(*words, code=2).err
    assert "--threads is for the bundled engine" in cbench(*words, "--threads", 2, code=2).err


def test_python_refuses_what_the_command_refuses(mock, tmp_path):
    with pytest.raises(BadInput, match="--max-seqs"):
        calibrate(tmp_path / "p.json", url=mock().url, token_budget=64)


@pytest.mark.slow
def test_calibration_writes_a_profile_of_its_model(cbench):
    assert "not fitted to" in cbench("calibrate", *TINY, "--duration", "3s", "--out", "p.json").out
    source = json.loads((cbench.home / "p.json").read_text())["source"]
    assert (source["kind"], source["model"]) == ("calibrated", "tiny") and source["held_out_error"]["steps"] > 10
    assert cbench.run("--simulate", "p.json").summary["contract"]["token_budget"] == 512
    assert "describes tiny" in cbench.run("--simulate", "p.json", "--model", "qwen3-0.6b", code=2).err


def test_a_server_with_data_parallel_ranks_gets_a_profile_for_each_rank():
    source = Source(options={"token_budget": 256, "max_seqs": 4, "dp": 4}, max_context=1024)
    terms = {"tokens_ms": [(256, 10)], "replica_tokens_ms": [(256, 40)], "context_token_ms": 0.004, "request_ms": 6}
    truth = Profile(step_ms=20, **terms, source=source)
    fitted = calibrate_endpoint(simulated(truth), source, 40, lambda _: None)
    other = burst([700, 40, 300] * 20, [20, 90, 50] * 20, users=12)
    real, predicted = (load_of(run_burst(simulated(profile), other, 1e9).records, 12) for profile in (truth, fitted))
    assert fitted.source.options == source.options
    assert predicted.tpot_ms.mean() == pytest.approx(real.tpot_ms.mean(), rel=0.1)
    assert predicted.ttft_ms.mean() == pytest.approx(real.ttft_ms.mean(), rel=0.1)
