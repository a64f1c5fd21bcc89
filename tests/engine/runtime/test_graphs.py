"""The CUDA path in Triton's interpreter: padding to graph sizes, overlap, and the check at start-up."""

import os
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from cbench.engine.checkpoint import Checkpoint
from cbench.engine.core.config import EngineOptions
from cbench.engine.core.errors import OptionError
from cbench.engine.core.request import Cancel, SamplingParams, Submit
from cbench.engine.core.shape import BUILT_IN_SHAPES
from cbench.engine.runtime import state
from cbench.engine.runtime.graphs import capture_sizes
from cbench.engine.runtime.kernels import inputs, ops
from cbench.engine.runtime.startup import FastPathFailed, start
from tests.support.models import make_executor, play, random_model, random_prompt, total

TINY = BUILT_IN_SHAPES["tiny"]


@pytest.mark.parametrize("budget", [1, 3, 48, 513, 2048, 10_001, 65_536])
def test_graph_sizes_reach_the_budget_with_little_padding(budget):
    sizes = capture_sizes(budget)
    assert (sizes[0], sizes[-1]) == (1, budget) and len(sizes) < 90
    assert all(size < larger <= max(size + 16, size * 1.125) for size, larger in pairwise(sizes))


@pytest.mark.cuda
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


@pytest.mark.cuda
def test_start_up_takes_the_fast_path_with_overlap():
    info = start_kernels().info
    assert (info["attention"], info["overlap"], info["fallback"]) == ("triton", True, None)


def test_eager_attention_does_not_use_cudnn():
    torch.backends.cuda.enable_cudnn_sdp(True)
    start(EngineOptions(model="tiny", random_weights=True, device="cpu", eager=True, kv_tokens=64), Checkpoint(TINY))
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def greedy_sampler(logits, state, inputs, output):
    output[: len(logits)] = logits.argmax(1)
    state.last_tokens[inputs.output_slots.gpu[: len(logits)]] = output[: len(logits)]


def forgetful_sampler(logits, state, inputs, output):
    output[: len(logits)] = logits.argmax(1)


def zero_attention(self, layer, queries):
    return torch.zeros_like(queries).flatten(1)


def configs_on_a_t4(shape, dtype, device, configs=inputs.attention_configs):
    return configs(shape, dtype, torch.device("cuda"))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("owner", "name", "replacement", "reason"),
    [
        (ops.KernelOps, "attention", lambda *_: 1 / 0, "ZeroDivisionError"),
        (ops.KernelOps, "attention", zero_attention, "hidden states differ from torch"),
        (ops, "sample", greedy_sampler, "tokens differ from torch"),
        (ops, "sample", forgetful_sampler, "did not keep its last token"),
        (inputs, "attention_configs", configs_on_a_t4, "compute capability 8.0 or above, and this is 7.5"),
    ],
    ids=["raises", "wrong-attention", "ignores-temperature", "loses-last-token", "old-gpu"],
)
def test_a_broken_kernel_or_an_old_gpu_is_noticed_at_start_up(owner, name, replacement, reason, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(major=7, minor=5))
    monkeypatch.setattr(owner, name, replacement)
    with pytest.raises(FastPathFailed, match=reason):
        start_kernels()


# As a capture that is invalidated does, it leaves the process unable to run anything. This Python also has no headers.
SPOILED_CAPTURE = """
import sys

if "cbench.engine.server.worker" in sys.orig_argv:
    import functools, sysconfig
    from cbench.engine.runtime import graphs, model, startup

    def capture(*_):
        model.Model.forward = None
        sysconfig.get_path = lambda name: "/nowhere"
        raise RuntimeError("the capture was invalidated")

    graphs.GraphRunner.capture = capture
    startup.start = functools.partial(startup.start, kernels=True)
"""


@pytest.mark.cuda
def test_after_a_failed_capture_the_engine_serves_from_a_new_process_and_says_why(cbench, monkeypatch):
    (cbench.home / "sitecustomize.py").write_text(SPOILED_CAPTURE)
    monkeypatch.setenv("PYTHONPATH", str(cbench.home), prepend=os.pathsep)
    done = cbench.run("--model", "tiny", "--random-weights", "--device", "cpu", "--kv-tokens", 256)
    assert done.summary["requests"]["ok"] == 4 and done.summary["contract"]["runtime"]["attention"] == "torch"
    assert all(part in done.warnings["eager_fallback"] for part in ("capture was invalidated", "/nowhere/Python.h"))


@pytest.mark.parametrize(
    ("options", "message"), [({"device": "cuda:63"}, "use --device cpu"), ({"kv_tokens": 1 << 26}, "does not fit")]
)
def test_what_the_machine_lacks_is_refused(options, message):
    shape = BUILT_IN_SHAPES["smollm2-135m"]
    with pytest.raises(OptionError, match=message):
        start(EngineOptions(random_weights=True, **options), Checkpoint(shape))


def test_swap_space_wastes_little_when_each_piece_is_rounded_up_to_a_power_of_two():
    block = (28, 2, 16, 8, 128)  # 1.75 MiB, and 2,341 of them are just above 4 GiB
    swap = state.SwapSpace(2341, block, torch.bfloat16, pin_memory=False)
    assert sum(1 << (piece.nbytes - 1).bit_length() for piece in swap.pieces) < 1.04 * 2341 * swap[0].nbytes
    assert len({swap[index].data_ptr() for index in range(2341)}) == 2341 == sum(map(len, swap.pieces))
