"""The kernels as they compile and launch on real GPUs, seen through a fake Triton driver."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from tests.support.fake_gpu import GPUS, STEPS

pytestmark = pytest.mark.cuda

KERNELS = {"paged_attention", "merge_partials", "add_rms_norm", "silu_and_mul", "rope_and_store", "sample"}
SIXTEEN_BIT = [
    (90, "bfloat16", "llama-3.1-8b"),
    (90, "bfloat16", "qwen3-0.6b"),
    (90, "bfloat16", "smollm2-135m"),
    (80, "bfloat16", "llama-3.1-8b"),
    (86, "float16", "qwen3-0.6b"),
    (89, "bfloat16", "llama-3.2-1b"),
]
ALL = [*SIXTEEN_BIT, (90, "float32", "tiny"), (86, "float32", "qwen3-0.6b")]


@cache
def run_on(sm, dtype, shape):
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.fake_gpu", str(sm), dtype, shape],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[4],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


def attention_kernels(case):
    kernels = {
        kernel["is_prefill"]: kernel for kernel in run_on(*case)["kernels"] if kernel["kernel"] == "paged_attention"
    }
    return kernels[False], kernels[True]


@pytest.mark.parametrize("case", ALL, ids=str)
def test_every_step_up_to_the_budget_is_a_graph_and_compiles_nothing(case):
    report = run_on(*case)
    assert report["compiled_later"] == 0 and set(report["steps"]) == set(STEPS)
    for launches in report["steps"].values():
        assert {kernel for kernel, _, _ in launches} == KERNELS
        assert all(in_graph for _, _, in_graph in launches)


@pytest.mark.parametrize("case", ALL, ids=str)
def test_attention_launches_at_most_two_blocks_for_each_sm(case):
    num_sms = GPUS[case[0]][0]
    for name, launches in run_on(*case)["steps"].items():
        attention = [blocks for kernel, blocks, _ in launches if kernel == "paged_attention"]
        merges = [blocks for kernel, blocks, _ in launches if kernel == "merge_partials"]
        assert 0.9 * num_sms <= min(attention) and max(attention + merges) <= 2 * num_sms
        if "decode" in name:
            assert len(attention) == 2  # one for each layer: a decode step does not launch the prefill kernel


@pytest.mark.parametrize("case", ALL, ids=str)
def test_kernels_fit_in_registers_and_shared_memory(case):
    sm = case[0]
    for kernel in run_on(*case)["kernels"]:
        # Before Hopper the queries of a prefill tile are in registers too, and a few values spill.
        assert kernel["spilled_bytes"] <= (64 if kernel["is_prefill"] and sm < 90 else 0), kernel
        assert kernel["shared_bytes"] <= GPUS[sm][1] * 1024, kernel
    decode, _ = attention_kernels(case)
    assert 2 * decode["registers"] * decode["threads"] <= 65_536  # two blocks fit in an SM's registers
    assert 2 * decode["shared_bytes"] <= GPUS[80][1] * 1024


@pytest.mark.parametrize("case", SIXTEEN_BIT, ids=str)
def test_attention_uses_tensor_cores_and_double_buffers_k_and_v(case):
    decode, prefill = attention_kernels(case)
    assert (decode["mma"], prefill["mma"]) == (["mma"], ["wgmma" if case[0] == 90 else "mma"])
    assert len(decode["kv_buffers"]) == 2 and len(prefill["kv_buffers"]) == 4  # K and V in each loop
    assert min(decode["kv_buffers"] + prefill["kv_buffers"]) >= 2


def test_no_kernel_is_compiled_below_sm_80():
    report = run_on(75, "float16", "llama-3.2-1b")
    assert "compute capability 8.0" in report["refused"] and not report["kernels"]
