import pytest
import torch

from cbench.engine.checkpoint import find_checkpoint
from cbench.engine.core.config import EngineOptions
from cbench.engine.core.errors import OptionError
from cbench.engine.core.request import Submit
from cbench.engine.runtime.startup import start
from cbench.engine.sim.machine import find_machine
from tests.support.models import play


@pytest.mark.parametrize("max_context", [2, 40])
def test_max_context_limits_requests_and_the_default_cache(max_context):
    options = EngineOptions(
        model="tiny",
        random_weights=True,
        device="cpu",
        max_seqs=2,
        max_context=max_context,
        threads=torch.get_num_threads(),
    )
    executor = start(options, find_checkpoint(options)).executor
    assert executor.limits.kv_tokens < 2 * (max_context + 16)
    finished = play(executor, [Submit(0, [1], max_context - 1), Submit(1, [1], max_context)]).finished
    assert (finished[0].reason, finished[1].reason) == ("length", "too_long")


def test_max_context_applies_to_a_simulated_gpu():
    assert find_machine("h100", EngineOptions(model="llama-3.1-8b", max_context=40)).limits.max_context == 40


def test_max_context_cannot_exceed_the_models():
    with pytest.raises(OptionError, match="exceeds the model's context of 16384"):
        find_checkpoint(EngineOptions(model="tiny", random_weights=True, max_context=16_385))
