"""Advice for a run whose autoscaler was too slow, or had too few replicas to give."""

from cbench.engine.core.config import MAX_REPLICAS
from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.formatting import pluralize
from cbench.harness.results.folder import Advice, AdviceResult
from cbench.harness.running.measure import RunSpec
from cbench.harness.search.bisection import Bracket
from cbench.harness.search.evaluator import Evaluation, Evaluator, Trial, evaluate
from cbench.harness.targets.choice import TargetChoice
from cbench.harness.targets.scaling_options import autoscale_text

_MAX_REQUESTS = 50_000  # only a replay of the whole run has the autoscaler's history
_MOST_GROWTH, _PRECISION = 4, 0.2
_PLAN = "cbench plan on a curve of this load finds a timetable and a target, which can cost less."


def scaling_advice(metrics: RequestMetrics, spec: RunSpec, choice: TargetChoice) -> AdviceResult:
    """It finds about the lowest `min` that meets the SLO."""
    given = choice.engine(spec.workload).autoscale
    if not (given and given.max) or len(metrics.table) > _MAX_REQUESTS:
        return AdviceResult(was_tested=False)
    counts = range(given.min + 1, min(_MOST_GROWTH * given.max, MAX_REPLICAS) + 1)
    bracket = Bracket(given.max, 1.3, _PRECISION, choices=counts)
    passed: tuple[str, Evaluation] | None = None
    while level := bracket.next():
        text = autoscale_text(given.model_copy(update={"min": int(level), "max": max(given.max, int(level))}))
        target = choice.with_settings({"autoscale": text}).simulator(spec.workload)
        found = Evaluator().run(evaluate(Trial(target, spec.workload, spec.options, spec.schedule)))
        bracket.add(level, is_below=not found.meets_slo)
        passed = (text, found) if found.meets_slo else passed
    if passed is None:
        note = f"The SLO is missed even with {pluralize(int(bracket.low or given.max), 'replica')} from the start."
        return AdviceResult(note=note, was_tested=False)
    return AdviceResult([Advice(["--autoscale", passed[0]], passed[1].attainment, tested=True, meets_slo=True)], _PLAN)
