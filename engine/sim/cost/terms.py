"""The terms of a step's time on the device. The simulation, the fits and the planner's bounds all read this table.

A term counts something in a step, and a cost profile prices that count with a rate or with a curve. Each count also
works on a step whose fields are arrays, with an element for each of many steps.
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from cbench.engine.core.outputs import Step

Count = Callable[[Step], Any]


@dataclass(frozen=True)
class Term:
    key: str  # of its rate or curve in a profile
    count: Count
    is_curve: bool = False
    is_fitted: bool = True  # a calibration can tell it from the others
    unit: float = 1.0  # one of the count, in the unit that the rate is for
    is_shared: bool = False  # data-parallel ranks do this work together, so it counts what all of them bring
    windows: Count | None = None  # the count is at most this many sliding windows

    def within(self, window: int, minimum: Callable[[Any, Any], Any] = min) -> Count:
        """The count, for a model whose sliding window has this many tokens. Arrays need NumPy's `minimum`."""
        count, windows = self.count, self.windows
        return count if windows is None else lambda step: minimum(count(step), window * windows(step))


def tokens(step: Step) -> int:
    return step.prefill_tokens + step.decode_tokens + step.draft_tokens + step.padding_tokens


def is_outside_graph(step: Step, graph_tokens: int) -> bool:
    """Such a step takes at least as long as the host needs to launch its kernels. Mean counts are rounded."""
    return (step.prefill_tokens > 0) & (tokens(step) > graph_tokens + 0.5)


def draft_passes(step: Step) -> float:
    """A drafter runs once for each of a sequence's draft tokens."""
    return step.draft_tokens / (step.decode_tokens + (step.decode_tokens == 0))


sequences: Count = attrgetter("sequences")
context_tokens: Count = attrgetter("context_tokens")
attention_pairs: Count = attrgetter("attention_pairs")

# They are added to `step_ms` in this order, with the curves first. Another order would round differently, and so change
# the runs of a stored profile.
TERMS = (
    Term("tokens_ms", tokens, is_curve=True),
    Term("samples_ms", attrgetter("samples"), is_curve=True),
    Term("replica_tokens_ms", tokens, is_curve=True, is_fitted=False, is_shared=True),
    Term("drafts_ms", attrgetter("draft_tokens"), is_curve=True, is_fitted=False),
    Term("draft_pass_ms", draft_passes, is_fitted=False),
    Term("sequence_ms", sequences),
    Term("context_token_ms", context_tokens),
    Term("attention_pair_ms", attention_pairs),
    Term("swap_gb_ms", attrgetter("swapped_bytes"), is_fitted=False, unit=1e-9),
    # A step records only sums over its sequences, so each counts as having the mean length.
    Term("window_token_ms", context_tokens, is_fitted=False, windows=sequences),
    Term("window_pair_ms", attention_pairs, is_fitted=False, windows=tokens),
    Term("prefill_step_ms", lambda step: step.prefill_tokens > 0),
)
