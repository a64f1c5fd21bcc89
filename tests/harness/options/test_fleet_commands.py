"""Every process of a fleet: where it runs, and how the others find it."""

import json
import shlex
import subprocess
from collections import Counter

import pytest

from cbench.harness.options.fleet_commands import fleet_commands
from tests.support.machines import machine

WIDE = {
    "model": "deepseek-r1",
    "dp": 16,
    "ep": 16,
    "token_budget": 512,
    "max_seqs": 128,
    "speculate": 2,
    "drafter": "mtp",
}
WIDE |= {"prefill_replicas": 2, "prefill_dp": 8, "prefill_ep": 8, "router": "least-loaded"}


def processes(runtime, gpu="h200", **options):
    commands = fleet_commands(runtime, machine(gpu, runtime=runtime, **options))
    assert "no flag" not in " ".join(commands.notes)
    return commands.processes


def value(process, flag):
    words = shlex.split(process.command)
    return words[words.index(flag) + 1] if flag in words else None


def test_one_replica_needs_no_router():
    [alone] = processes("vllm")
    assert alone.command.startswith("vllm serve") and "--port" not in alone.command


@pytest.mark.parametrize("runtime", ["vllm", "sglang", "trtllm"])
def test_replicas_share_nodes_but_no_gpu_or_port(runtime):
    *replicas, router = processes(runtime, tp=2, replicas=6)
    assert Counter(replica.host for replica in replicas) == {"node-0": 4, "node-1": 2}
    gpus = [(p.host, gpu) for p in replicas for gpu in shlex.split(p.command)[1].partition("=")[2].split(",")]
    urls = [f"http://{value(p, '--host')}:{value(p, '--port')}" for p in replicas]
    assert len(set(gpus)) == 12 and len(set(urls)) == 6 and router.command.endswith(" ".join(urls))


def test_vllms_ranks_span_nodes_and_its_pools_are_joined_by_nixl():
    first, _, head, other, router = found = processes("vllm", **WIDE)
    assert [process.role for process in found] == ["prefill", "prefill", "decode", "decode", "router"]
    assert len({process.host for process in found}) == 4
    roles = [json.loads(value(process, "--kv-transfer-config"))["kv_role"] for process in (first, head)]
    assert roles == ["kv_producer", "kv_consumer"] and f"SIDE_CHANNEL_HOST={other.host} " in other.command
    assert (value(first, "--data-parallel-size"), value(head, "--data-parallel-size")) == ("8", "16")
    assert (value(other, "--data-parallel-start-rank"), value(other, "--data-parallel-address")) == ("8", head.host)
    assert "--headless" in other.command and "--headless" not in head.command
    assert json.loads(value(head, "--speculative-config")) == {"method": "mtp", "num_speculative_tokens": 2}
    assert router.command.count("--prefill ") == 2 and value(router, "--decode") == f"http://{head.host}:8100"


def test_sglangs_limits_are_for_all_ranks_together():
    first, _, head, other, router = processes("sglang", **WIDE)
    flags = ("--tp-size", "--attn-dp-size", "--ep-size", "--chunked-prefill-size", "--max-running-requests", "--nnodes")
    assert [value(head, flag) for flag in flags] == ["16", "16", "16", "8192", "2048", "2"]
    assert "TOKENS_PER_RANK=384 " in head.command and value(head, "--speculative-num-draft-tokens") == "3"
    assert (value(other, "--node-rank"), value(other, "--dist-init-addr")) == ("1", value(head, "--dist-init-addr"))
    assert f"--prefill http://{first.host}:8100 {value(first, '--disaggregation-bootstrap-port')}" in router.command


def test_tensorrt_llms_lines_write_the_files_that_they_name(tmp_path):
    _, _, decode, router = processes("trtllm", **WIDE)
    for process in (decode, router):
        subprocess.run(["sh", "-c", process.command.partition(" && ")[0]], cwd=tmp_path, check=True)
    options = json.loads((tmp_path / value(decode, "--extra_llm_api_options")).read_text())
    assert options["enable_attention_dp"] and options["speculative_config"]["num_nextn_predict_layers"] == 2
    assert "mpirun -n 16 --host node-0:8,node-1:8 " in decode.command
    servers = json.loads((tmp_path / value(router, "-c")).read_text())
    assert servers["generation_servers"]["urls"] == ["node-0:8100"] and servers["context_servers"]["num_instances"] == 2


@pytest.mark.parametrize(
    ("runtime", "words"), [("vllm", '"num_redundant_experts":32'), ("sglang", "--ep-num-redundant-experts 32")]
)
def test_experts_that_do_not_divide_evenly_get_redundant_copies(runtime, words):
    found = processes(runtime, "gb200", model="deepseek-r1", dp=48, ep=48, token_budget=256)
    assert len(found) == 12 and all(words in process.command for process in found)


def test_two_kinds_of_gpu_share_no_node():
    prefill, decode, _ = processes("vllm", "mi355x", prefill_replicas=1, prefill_gpu="mi300x")
    assert prefill.host != decode.host and "HIP_VISIBLE_DEVICES=0 " in decode.command
