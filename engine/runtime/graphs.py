"""Runs a step in our kernels, padded to a bucket whose CUDA graph was captured at start-up."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cbench.engine.core.config import Limits
from cbench.engine.core.outputs import PADDING, ScheduledRequest
from cbench.engine.runtime.batch import ForwardBatch, build_batch
from cbench.engine.runtime.kernels import ops
from cbench.engine.runtime.kernels.inputs import StepInputs
from cbench.engine.runtime.model import Model
from cbench.engine.runtime.state import DeviceState

# Beyond the last, a step is long enough to hide the launch of its kernels.
BUCKETS = (1, 2, 4, 8, 16, 24, *range(32, 256, 16), *range(256, 513, 32))

Work = Callable[[], None]


def bucket(size: int) -> int:
    return BUCKETS[bisect_left(BUCKETS, size)] if size <= BUCKETS[-1] else size


class GraphRunner:
    """The layers and the head have separate graphs, since a step's tokens and its samples vary apart."""

    def __init__(self, model: Model, state: DeviceState, limits: Limits) -> None:
        self._model, self._state = model, state
        self._capacity = capacity = bucket(limits.token_budget)
        self._inputs = StepInputs(model.shape, state, capacity)
        self._hidden = model.embed_tokens.new_zeros((capacity, model.shape.hidden))
        self._sampled = torch.zeros(capacity, dtype=torch.int32, device=state.device)
        self._layer_graphs: dict[tuple[int, bool], Work] = {}
        self._head_graphs: dict[int, Work] = {}

    @torch.inference_mode()
    def capture(self, most_samples: int) -> None:
        """Largest first, so that the others fit into its memory."""
        spare = self._state.padding_slot
        self._inputs.load(build_batch([ScheduledRequest(PADDING, spare, 0, 1, [0], 1)], spare), self._capacity)
        pool = torch.cuda.graph_pool_handle() if self._state.device.type == "cuda" else None
        for size in [size for size in reversed(BUCKETS) if size <= self._capacity]:
            for has_long in (True, False) if size >= self._inputs.long_tokens else (False,):
                self._layer_graphs[size, has_long] = _capture(partial(self._run_layers, size, has_long), pool)
            if size <= bucket(most_samples):
                self._head_graphs[size] = _capture(partial(self._run_head, size), pool)

    def forward(self, batch: ForwardBatch) -> Tensor:
        size = bucket(len(batch.tokens))
        has_long = self._inputs.load(batch, size)
        self._layer_graphs.get((size, has_long), partial(self._run_layers, size, has_long))()
        return self._hidden[: len(batch.tokens)]

    def sample(self, batch: ForwardBatch, hidden: Tensor) -> Tensor:
        size = bucket(len(batch.logits_indices))
        self._head_graphs.get(size, partial(self._run_head, size))()
        return self._sampled[: len(batch.logits_indices)]

    def _run_layers(self, size: int, has_long: bool) -> None:
        tokens = self._state.input_tokens(self._inputs.tokens[:size], self._inputs.slots[:size])
        kernels = ops.KernelOps(self._model, self._state, self._inputs, has_long=has_long)
        self._hidden[:size] = self._model.forward(tokens, kernels)

    def _run_head(self, size: int) -> None:
        logits = self._model.lm_head(self._hidden.index_select(0, self._inputs.logits_indices[:size]))
        ops.sample(logits, self._state, self._inputs, self._sampled)


def _capture(work: Work, pool: Any) -> Work:
    """Off CUDA there is nothing to capture, and the same padded work runs as it is."""
    if pool is None:
        return work
    work()  # compiles the kernels, which a capture does not allow
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        work()
    graph.replay()  # the first replay uploads the graph
    return graph.replay
