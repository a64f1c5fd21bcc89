"""Ways to drive the real runtime from a test."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch

from cbench.engine.checkpoint import Checkpoint
from cbench.engine.core.config import EngineOptions
from cbench.engine.core.engine_core import make_scheduler
from cbench.engine.core.limits import Limits, PreemptionCosts
from cbench.engine.runtime.cpu.build import load_library, supported_isas
from cbench.engine.runtime.cpu.runner import CompiledRunner, WeightPacker
from cbench.engine.runtime.executor import ModelExecutor
from cbench.engine.runtime.graphs import GraphRunner
from cbench.engine.runtime.state import DeviceState
from cbench.engine.runtime.torch_runner import TorchRunner
from cbench.engine.runtime.weights import load_model
from tests.support.checking import Script, check_drained

CPU = torch.device("cpu")


def random_model(shape, dtype=torch.float32):
    return load_model(Checkpoint(shape), CPU, dtype, random=True)


@cache
def cpu_library(isa=None):
    library = load_library(isa or supported_isas()[0])
    library.start_threads(3)  # shares of unequal size, and on two cores a thread that is descheduled
    return library


def compiled_model(checkpoint, isa=None):
    return load_model(checkpoint, CPU, torch.float32, random=False, pack=WeightPacker(cpu_library(isa)))


def random_prompt(length, vocab, seed=0):
    return np.random.default_rng([seed, length]).integers(vocab, size=length).tolist()


def make_executor(model, path="in_place", *, token_budget=512, max_seqs=8, kv_blocks=64, **limits):
    """`path` is plain, in_place, compiled or kernels."""
    limits = Limits(token_budget, max_seqs, model.shape.max_context, kv_blocks, **limits)
    state = DeviceState(model.shape, limits, model.embed_tokens.device, model.embed_tokens.dtype)
    if path == "compiled":
        return ModelExecutor(limits, state, CompiledRunner(model, state))
    if path != "kernels":
        return ModelExecutor(limits, state, TorchRunner(model, state, in_place=path == "in_place"))
    runner = GraphRunner(model, state, limits)
    runner.capture(max_seqs)
    return ModelExecutor(limits, state, runner)


def play(executor, commands, **options):
    executor.limits = replace(executor.limits, costs=PreemptionCosts(1.0, 0.0, 1 / 40))  # auto swaps past 40 tokens
    scheduler = make_scheduler(EngineOptions(**options), executor)
    script = Script(commands).play(scheduler, executor)
    check_drained(scheduler)
    return script


def total(script, field):
    return sum(getattr(step, field) for step in script.steps)
