"""Whether the simulator names the layout that has more tokens/s per GPU at the same speed per user."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations, permutations

import numpy as np

from benchmarks.gpu_fit.measurements import Point
from benchmarks.gpu_fit.predictions import Prediction
from cbench.harness.arrays import Floats

_SAME_SPEED, _CLEAR_LEAD = math.log(1.1), math.log(1.2)


def at_measured_loads(predictions: Sequence[Prediction]) -> list[bool]:
    """For each pair of points whose TPOTs are within 10%: whether their simulations are in the same order."""
    right = []
    for layouts in _comparable(predictions):
        for one, other in combinations(layouts, 2):
            (tpots, real), (_, simulated) = ((_curve(one, it)[:, None] - _curve(other, it)).T for it in (False, True))
            is_pair = (abs(tpots) < _SAME_SPEED) & (abs(real) > _CLEAR_LEAD)
            right += (real * simulated > 0)[is_pair].tolist()
    return right


def along_curves(predictions: Sequence[Prediction]) -> list[bool]:
    """Stricter: at each measured TPOT, both layouts are read off their simulated curves, where both reach it."""
    right = []
    for layouts in _comparable(predictions):
        for one, other in permutations(layouts, 2):
            tpots, own = _curve(one, is_simulated=False).T
            real = own - _at(tpots, _curve(other, is_simulated=False))
            simulated = _at(tpots, _curve(one, is_simulated=True)) - _at(tpots, _curve(other, is_simulated=True))
            right += (real * simulated > 0)[(abs(real) > _CLEAR_LEAD) & ~np.isnan(simulated)].tolist()
    return right


def _comparable(predictions: Sequence[Prediction]) -> Iterator[list[list[Prediction]]]:
    """The layouts of each engine, GPU, model, format, drafter and pair of lengths, each with its points."""
    found = defaultdict[object, dict[str, list[Prediction]]](lambda: defaultdict(list))
    for prediction in predictions:
        point, options = prediction.point, prediction.point.options
        if point.concurrency and point.ttft_ms:
            lengths = [round(math.log2(each.mean())) for each in (point.prompts, point.outputs)]
            key = point.engine, point.gpu, point.model, options.quantization, options.speculate > 0, *lengths
            found[key][point.series].append(prediction)
    return (list(layouts.values()) for layouts in found.values())


def _curve(predictions: Sequence[Prediction], is_simulated: bool) -> Floats:
    """A row for each point: the logarithms of its TPOT, and of its output tokens/s per GPU by Little's law."""

    def row(prediction: Prediction) -> tuple[float, float]:
        point, tokens = prediction.point, prediction.point.outputs.mean()
        source: Point | Prediction = prediction if is_simulated else point
        request_ms = (source.ttft_ms or 0) + (tokens - 1) * source.tpot_ms
        return source.tpot_ms, 1e3 * point.concurrency * tokens / request_ms / prediction.gpus

    return np.log([row(prediction) for prediction in predictions])


def _at(tpots: Floats, curve: Floats) -> Floats:
    known, values = curve[curve[:, 0].argsort()].T
    return np.interp(tpots, known, values, left=np.nan, right=np.nan)
