"""Carries out the scheduler's plans on a device."""

from typing import Protocol

import torch
from torch import Tensor

from cbench.engine.core.limits import Limits
from cbench.engine.core.outputs import Plan
from cbench.engine.runtime.batch import ForwardBatch, build_batch
from cbench.engine.runtime.state import DeviceState

Launched = tuple[Tensor, torch.cuda.Event | None]


class Runner(Protocol):
    """On a GPU, neither call waits for the device. Their results are valid until the next step."""

    def forward(self, batch: ForwardBatch) -> Tensor:
        """A hidden state for each token."""

    def sample(self, batch: ForwardBatch, hidden_states: Tensor) -> Tensor:
        """A token for each of the batch's samples. Each sequence's last stays on the device, as its next input."""


class ModelExecutor:
    def __init__(self, limits: Limits, state: DeviceState, runner: Runner) -> None:
        self.limits, self.state, self.runner = limits, state, runner

    @torch.inference_mode()
    def launch(self, plan: Plan) -> Launched:
        self.state.apply(plan)
        batch = build_batch(plan.scheduled, self.state.padding_slot)
        hidden_states = self.runner.forward(batch)
        if len(batch.logits_indices):
            tokens = self.runner.sample(batch, hidden_states)
        else:
            tokens = torch.empty(0, dtype=torch.int32)
        tokens = tokens.to("cpu", non_blocking=True, copy=True)
        if self.state.device.type != "cuda":
            return tokens, None
        done = torch.cuda.Event()
        done.record()
        return tokens, done

    def collect(self, handle: Launched) -> list[int]:
        tokens, done = handle
        if done is not None:
            done.synchronize()
        return tokens.tolist()
