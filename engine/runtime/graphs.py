"""Runs a step in the Triton kernels, padded to a size whose CUDA graph was captured at start-up."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from cbench.engine.core.limits import Limits
from cbench.engine.core.outputs import PADDING, ScheduledRequest
from cbench.engine.runtime.batch import ForwardBatch, build_batch
from cbench.engine.runtime.kernels import ops
from cbench.engine.runtime.kernels.inputs import StepInputs
from cbench.engine.runtime.model import Model
from cbench.engine.runtime.state import DeviceState

Launch = Callable[[], None]


def capture_sizes(token_budget: int) -> list[int]:
    """The buckets that steps are padded to. From 128 tokens on, padding adds at most an eighth.

    They reach the token budget, because a step with no graph is host-bound: a sweep of budgets would measure that.
    """
    sizes = [1, 2, 4, 8, 16, 24, 32]
    while sizes[-1] < token_budget:
        power_of_two = 1 << (sizes[-1].bit_length() - 1)
        sizes.append(sizes[-1] + max(power_of_two // 8, 16))
    return [*(size for size in sizes if size < token_budget), token_budget]


class GraphRunner:
    """The layers and the LM head have separate graphs, since a step's token and sample counts vary independently."""

    def __init__(self, model: Model, state: DeviceState, limits: Limits) -> None:
        self._model, self._state = model, state
        self.sizes = capture_sizes(limits.token_budget)
        self._inputs = StepInputs(model.shape, state, limits.token_budget)
        self._hidden_states = model.embed_tokens.new_zeros((limits.token_budget, model.shape.hidden))
        self._sampled = torch.zeros(limits.token_budget, dtype=torch.int32, device=state.device)
        self._decode_graphs: dict[int, Launch] = {}
        self._mixed_graphs: dict[int, Launch] = {}  # these also launch the prefill kernel, so they can run any step
        self._head_graphs: dict[int, Launch] = {}

    def padded_size(self, size: int) -> int:
        return self.sizes[bisect_left(self.sizes, size)]

    @torch.inference_mode()
    def capture(self, max_samples: int) -> None:
        """Largest first, so that the smaller graphs reuse its memory."""
        slot = self._state.padding_slot
        self._inputs.load(build_batch([ScheduledRequest(PADDING, slot, 0, 1, [0], 1)], slot))
        capture = graph_capturer(self._state.device)
        max_decode_size = self.padded_size(min(max_samples, self.sizes[-1]))
        for size in reversed(self.sizes):
            if size > min(self._inputs.decode.config.tile_tokens, max_decode_size):
                self._mixed_graphs[size] = capture(partial(self._run_layers, size, has_prefill=True))
            if size <= max_decode_size:
                self._decode_graphs[size] = capture(partial(self._run_layers, size, has_prefill=False))
                self._head_graphs[size] = capture(partial(self._run_head, size))

    def forward(self, batch: ForwardBatch) -> Tensor:
        size = self.padded_size(len(batch.tokens))
        has_prefill = self._inputs.load(batch)
        if not has_prefill and size in self._decode_graphs:
            self._decode_graphs[size]()
        elif size in self._mixed_graphs:
            self._mixed_graphs[size]()
        else:  # memory profiling, which comes before the capture
            self._run_layers(size, has_prefill=True)
        return self._hidden_states[: len(batch.tokens)]

    def sample(self, batch: ForwardBatch, hidden: Tensor) -> Tensor:
        size = self.padded_size(len(batch.logits_indices))
        if size in self._head_graphs:
            self._head_graphs[size]()
        else:
            self._run_head(size)
        return self._sampled[: len(batch.logits_indices)]

    def _run_layers(self, size: int, *, has_prefill: bool) -> None:
        inputs = self._inputs
        tokens = self._state.input_tokens(inputs.tokens.gpu[:size], inputs.slots.gpu[:size])
        kernels = ops.KernelOps(self._model, self._state, inputs, has_prefill=has_prefill)
        self._hidden_states[:size] = self._model.forward(tokens, kernels)

    def _run_head(self, size: int) -> None:
        hidden_states = self._hidden_states.index_select(0, self._inputs.logits_indices.gpu[:size])
        ops.sample(self._model.lm_head(hidden_states), self._state, self._inputs, self._sampled)


def graph_capturer(device: torch.device) -> Callable[[Launch], Launch]:
    """Turns launches into replays of graphs that share one memory pool. Off CUDA, the launches run as they are."""
    if device.type != "cuda":
        return lambda launch: launch
    pool = torch.cuda.graph_pool_handle()

    def capture(launch: Launch) -> Launch:
        launch()  # compiles and loads the kernels, which a capture does not allow
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool):
            launch()
        graph.replay()  # the first replay uploads the graph, and is slow
        return graph.replay

    return capture
