"""Runs that share one seed, so that settings and loads get the same luck (common random numbers).

That tells settings apart at a fraction of the cost of a capacity search, which also bounds its noise.
"""

from copy import copy

from cbench.harness.running.run_config import RunOptions
from cbench.harness.search.bisection import Bracket
from cbench.harness.search.evaluator import CLEAR_FAILURE, Evaluation, Search, Trial, evaluate
from cbench.harness.search.load_levels import LoadLevels
from cbench.harness.targets.base import Target

RAMP_UP_MARGIN = 1.25  # a little more load must not lengthen the runs again
_MIN_REQUESTS, _MAX_REQUESTS, _TOKENS = 1500, 4000, 200_000
_MAX_LENGTHENING = 1.5
_LOWEST_SHARE = 1 / 500  # of the first level; an SLO that is missed even there is missed at any load


class PairedRuns:
    def __init__(self, levels: LoadLevels, options: RunOptions, size: int | None = None) -> None:
        self.levels, self._options = copy(levels), options
        self.size = size or min(max(round(_TOKENS / levels.mean_output_tokens), _MIN_REQUESTS), _MAX_REQUESTS)

    def trial(self, target: Target, level: float, replication: int = 0, share: float = 1.0) -> Trial:
        """Each replication from 1 on has a seed of its own. `share` shortens the run."""
        levels, seed = self.levels, self.levels.workload.seed
        workload = levels.at(level, self.size, (seed + 1) * 1000 + replication if replication else seed, share)
        return Trial(target, workload, self._options, steady_only=levels.is_stationary, patience=CLEAR_FAILURE)

    def was_too_short(self, level: float, found: Evaluation) -> bool:
        """A run that lasts only a few responses is a burst, which a queue can absorb. Later runs are then longer."""
        levels, verdict = self.levels, found.verdict
        is_open_loop = levels.is_stationary and levels.search == "rate"
        if not (found.passed and is_open_loop and verdict.ramp_up_s > levels.ramp_up_s):
            return False
        longer = copy(levels)
        longer.ramp_up_s = RAMP_UP_MARGIN * verdict.ramp_up_s
        lengthening = longer.span_s(level, self.size) / levels.span_s(level, self.size)
        if lengthening <= (_MAX_LENGTHENING if verdict.covers_ramp_up else 1.0):
            return False
        self.levels = longer
        return True

    def test(self, target: Target, level: float) -> Search[Evaluation]:
        while self.was_too_short(level, found := (yield from evaluate(self.trial(target, level)))):
            pass
        return found

    def capacity(self, target: Target, start: float, stride: float, precision: float) -> Search[Bracket]:
        bracket = Bracket(start, stride, precision, lowest=start * _LOWEST_SHARE)
        while level := bracket.next():
            bracket.add(level, is_below=(yield from self.test(target, level)).passed)
        return bracket
