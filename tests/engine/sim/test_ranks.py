"""Data-parallel ranks and whole experts: against arithmetic on a cost profile, and against their links on a GPU."""

import pytest

from cbench.engine.core.outputs import Step
from tests.support.machines import GIB, machine

R1 = {"model": "deepseek-r1", "kv_dtype": "fp8"}


def decode_ms(gpu, batch, **options):
    step = Step(sequences=batch, decode_tokens=batch, samples=batch, context_tokens=1000 * batch)
    return 1e3 * machine(gpu, **R1 | options).profile.device_s(step)


def test_the_slowest_rank_sets_the_pace(cbench):
    """The second request's prompt takes 100 ms on the other rank."""
    rows = cbench.trace((0, 1, 20), (0.055, 1000, 1))
    together, apart = (
        cbench.simulate(option, 2, terms={"tokens_ms": [[1, 0], [1000, 90]]}, **rows)
        for option in ("--dp", "--replicas")
    )
    assert together.requests["rank"].tolist() == [0, 1]
    assert together.summary["latency_ms"]["itl"]["max"] == pytest.approx(100)
    assert apart.summary["latency_ms"]["itl"]["max"] == pytest.approx(10)


def test_limits_are_for_each_rank_and_the_peak_is_for_all(cbench):
    terms = {"replica_tokens_ms": [[12, 6]], "source": {"kv_token_bytes": 10}}
    done = cbench.simulate("--dp", 3, "--max-seqs", 4, "--kv-tokens", 640, terms=terms, requests=24, prompt_tokens=1)
    assert done.summary["engine"]["peak_running"] == 12
    assert done.summary["latency_ms"]["tpot"]["mean"] == pytest.approx(10 + 6)
    assert done.summary["contract"]["memory_limit"]["kv_bytes"] == 3 * 640 * 10


def test_each_rank_has_a_cache_of_its_own_and_a_copy_of_all_but_the_experts():
    split, ranks = machine("h200", **R1, tp=8), machine("h200", **R1, dp=8, ep=8)
    assert (
        ranks.layout.gpus == 8 and 4 * split.limits.kv_tokens < 8 * ranks.limits.kv_tokens < 8 * split.limits.kv_tokens
    )
    experts = 58 * 256 * 3 * 7168 * 2048
    wide = machine("h200", **R1, dp=32, ep=32).server.memory.weights_bytes
    assert ranks.server.memory.weights_bytes - wide == pytest.approx(experts / 8 - experts / 32)
    assert ranks.server.memory.weights_bytes - experts / 8 == pytest.approx(17.5 * GIB, rel=0.05)


def test_experts_need_not_divide_evenly():
    """With 48 GPUs, the fullest has 6 of the 256, as it does with 43."""
    weights = [machine("gb200", **R1, dp=size, ep=size).server.memory.weights_bytes for size in (42, 43, 48)]
    assert weights[0] > weights[1] == weights[2]


def test_the_all_to_all_costs_what_its_link_does():
    """A GB200 and a B200 differ little, but for the reach of their NVLink."""
    within_a_node = decode_ms("b200", 64, dp=8, ep=8) / decode_ms("gb200", 64, dp=8, ep=8)
    assert within_a_node < 1.15 < 1.5 < decode_ms("b200", 64, dp=32, ep=32) / decode_ms("gb200", 64, dp=32, ep=32)
    assert decode_ms("gb200", 64, dp=32, ep=32) < decode_ms("gb200", 64, dp=8, ep=8)
    assert decode_ms("h200", 8, tp=16) > decode_ms("h200", 8, tp=8)


def test_the_busiest_gpu_has_more_than_its_share_of_the_experts_work():
    shared_ms = {ep: machine("gb200", **R1, dp=ep, ep=ep).profile.replica_tokens_ms[-1][1] for ep in (8, 32)}
    assert shared_ms[8] / 4 < shared_ms[32] < shared_ms[8] / 2


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"runtime": "vllm", "tp": 8, "ep": 4}, "--ep must be 1 or 8"),
        ({"runtime": "sglang", "dp": 9, "ep": 9}, "9 do not divide over 2"),
        ({"runtime": "sglang", "dp": 16, "ep": 16, "token_budget": 2048, "max_seqs": 2048}, "--max-seqs 1024 at most"),
        ({"runtime": "trtllm", "tp": 2, "dp": 4, "ep": 8}, "not both"),
        ({"runtime": "trtllm", "dp": 24, "ep": 24}, "do not divide evenly"),
        ({"runtime": "trtllm", "tp": 8, "gpu": "mi355x"}, "does not run on an AMD MI355X"),
    ],
)
def test_a_layout_that_its_server_refuses_is_named(options, reason):
    assert reason in " ".join(machine(**R1 | {"gpu": "b200"} | options).refusals)


@pytest.mark.parametrize("flag", ["--pp", "--pipeline-parallel-size"])
def test_pipeline_parallelism_is_refused_by_name(cbench, flag):
    assert "pipeline parallelism is not simulated" in cbench.simulate(flag, 2, code=2).err
    assert cbench.simulate(flag, 1).summary["requests"]["ok"] == 4
