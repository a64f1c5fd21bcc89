"""The CUDA path without a card: padded buckets and overlap in Triton's interpreter, and compilation for real cards."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from cbench.engine.checkpoint import Checkpoint
from cbench.engine.core.config import EngineOptions
from cbench.engine.core.errors import OptionError
from cbench.engine.core.request import Cancel, SamplingParams, Submit
from cbench.engine.core.shape import BUILT_IN_SHAPES
from cbench.engine.runtime.graphs import BUCKETS, bucket
from cbench.engine.runtime.kernels.ops import KernelOps
from cbench.engine.runtime.startup import start
from tests.support.models import make_executor, play, random_model, random_prompt, total

TINY = BUILT_IN_SHAPES["tiny"]
KERNELS = {"paged_attention", "merge_splits", "add_rms_norm", "silu_and_mul", "rope_and_store", "sample"}


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("sm", "dtype", "shapes"),
    [(80, "bfloat16", BUILT_IN_SHAPES), (90, "bfloat16", BUILT_IN_SHAPES), (80, "float32", ["qwen3-0.6b"])],
    ids=["sm_80", "sm_90", "float32"],
)
def test_every_kernel_compiles_within_shared_memory(sm, dtype, shapes):
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.compile_kernels", str(sm), dtype, *shapes],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    binaries = json.loads(done.stdout)
    assert {binary["kernel"] for binary in binaries} == KERNELS
    assert all(binary["cubin"] > 0 for binary in binaries)
    assert max(binary["shared"] for binary in binaries) <= (227 if sm == 90 else 99) * 1024  # 99 KB: A10, L4


def test_a_step_gets_the_smallest_bucket_that_holds_it():
    assert [bucket(size) for size in (1, 2, 3, 16, 17, 512, 513)] == [1, 2, 4, 16, 24, 512, 513]
    assert all(bucket(size) == size for size in BUCKETS)


@pytest.mark.parametrize(
    ("depth", "options"), [(2, {"on_full": "swap"}), (1, {"speculate": 2}), (2, {"batching": "padded"})], ids=str
)
def test_padded_steps_give_the_tokens_of_plain_torch(depth, options):
    model = random_model(TINY)
    commands = [
        Submit(0, random_prompt(44, 512), 9),
        Submit(1, [5, 6, 7] * 4, 9, sampling=SamplingParams(0.9, 20, 0.9, seed=1)),
        Submit(2, random_prompt(14, 512), 7, arrival=0.01, sampling=SamplingParams(1.0, seed=2)),
        Submit(3, random_prompt(3, 512), 9, arrival=0.02),
        Cancel(3, 0.04),
    ]
    expected = play(make_executor(model, "plain"), commands).replies
    executor = make_executor(model, "kernels", token_budget=48, kv_blocks=5, swap_blocks=8, depth=depth)
    script = play(executor, commands, **options)
    assert [script.replies[index] for index in range(3)] == [expected[index] for index in range(3)]
    assert total(script, "swaps") > 0 or "on_full" not in options


def start_kernels():
    options = EngineOptions(model="tiny", random_weights=True, device="cpu", token_budget=8, kv_tokens=64)
    return start(options, Checkpoint(TINY), kernels=True)


def test_start_up_takes_the_fast_path_with_overlap():
    facts = start_kernels().facts
    assert (facts["attention"], facts["overlap"], facts["fallback"]) == ("triton", True, None)


@pytest.mark.parametrize(
    ("attend", "reason"),
    [(lambda *_: 1 / 0, "ZeroDivisionError"), (lambda _, __, q: torch.zeros_like(q).flatten(1), "differ from torch")],
    ids=["raises", "computes-wrongly"],
)
def test_a_broken_kernel_falls_back_loudly(attend, reason, monkeypatch, caplog):
    monkeypatch.setattr(KernelOps, "attention", attend)
    runtime = start_kernels()
    assert reason in runtime.facts["fallback"] and reason in caplog.text
    assert (runtime.facts["attention"], runtime.facts["overlap"]) == ("torch", False)
    assert len(play(runtime.executor, [Submit(0, [1, 2, 3], 4)]).replies[0]) == 4


@pytest.mark.parametrize(
    ("options", "message"), [({"device": "cuda:63"}, "use --device cpu"), ({"kv_tokens": 1 << 26}, "does not fit")]
)
def test_what_the_machine_lacks_is_refused(options, message):
    shape = BUILT_IN_SHAPES["smollm2-135m"]
    with pytest.raises(OptionError, match=message):
        start(EngineOptions(random_weights=True, **options), Checkpoint(shape))
