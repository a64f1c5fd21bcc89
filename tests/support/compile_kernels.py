"""Runs the graph path on meta tensors and compiles each kernel that it launches, for a card that is not here.

A meta tensor has no values, so the run also fails if a captured step reads anything back to the host.
Usage: python -m tests.support.compile_kernels SM DTYPE SHAPE...; prints a JSON list.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

from cbench.engine.checkpoint import Checkpoint
from cbench.engine.core.config import Limits
from cbench.engine.core.shape import BUILT_IN_SHAPES
from cbench.engine.runtime import weights
from cbench.engine.runtime.batch import build_batch
from cbench.engine.runtime.graphs import GraphRunner
from cbench.engine.runtime.state import DeviceState
from cbench.engine.runtime.trials import trial_plan

POINTERS = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32", torch.float64: "*fp64"}
POINTERS[torch.int32] = "*i32"
META = torch.device("meta")
sm, dtype, compiled = int(sys.argv[1]), getattr(torch, sys.argv[2]), {}


def compile_instead(kernel, *args, grid, warmup, **kwargs):
    options = {name: kwargs.pop(name) for name in ("num_warps", "num_stages") if name in kwargs}
    given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    tensors = {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
    assert all(tensor.storage_offset() * tensor.element_size() % 16 == 0 for tensor in tensors.values())
    assert all(parameter.is_constexpr or given[parameter.name] is None or parameter.name in tensors
               for parameter in kernel.params), "a size that changes could compile in mid-run"  # fmt: skip
    signature = {name: POINTERS[tensors[name].dtype] if name in tensors else "constexpr" for name in kernel.arg_names}
    constants = {name: value for name, value in given.items() if name not in tensors}
    key = repr((kernel.__name__, signature, constants, options))
    if key not in compiled:
        aligned = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in tensors}
        binary = triton.compile(ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", sm, 32), options)
        compiled[key] = {"kernel": kernel.__name__, "shared": binary.metadata.shared, "cubin": len(binary.asm["cubin"])}


JITFunction.run = compile_instead
weights._random_weights = lambda device: lambda name, size: torch.empty(size, device=device)
for name in sys.argv[3:]:
    shape = BUILT_IN_SHAPES[name]
    model = weights.load_model(Checkpoint(shape), META, dtype, random=True)
    limits = Limits(2048, 256, shape.max_context, 40_000)
    state = DeviceState(shape, limits, META, dtype)
    runner = GraphRunner(model, state, limits)
    for sequences, may_compile in [([(0, 100), (5, 1)], True), ([(900, 1)], False), ([(0, 1001)], False)]:
        before, plan = len(compiled), trial_plan(limits, sequences)
        state.apply(plan)
        batch = build_batch(plan.scheduled, state.padding_slot)
        runner.sample(batch, runner.forward(batch))
        assert may_compile or len(compiled) == before, "a later step compiled a kernel"
print(json.dumps(list(compiled.values())))
