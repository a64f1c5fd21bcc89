"""Advice for a run that missed its SLO. It is tested in the simulator before it is given."""

import math
import time
from pathlib import Path

from cbench.engine.core.errors import OptionError
from cbench.engine.sim.machine import find_machine
from cbench.harness.analysis.request_metrics import RequestMetrics, request_metrics
from cbench.harness.formatting import option_words, percent
from cbench.harness.results import folder as files
from cbench.harness.results.folder import Advice, AdviceResult
from cbench.harness.results.run import Run, read_run
from cbench.harness.results.summary import Summary
from cbench.harness.running.output import write_run
from cbench.harness.studies.advice.replay import Replay, at_load, judge, machine_factory, worst_part
from cbench.harness.studies.advice.search import AdviceSearch, Changes, is_better
from cbench.harness.targets.choice import TargetChoice
from cbench.harness.workload.schedule.schedule import Schedule
from cbench.harness.workload.spec.workload import Workload

_MIN_BUDGET_S, _MAX_BUDGET_S = 5.0, 60.0  # of CPU time; between them, the run's own time
_SEARCH_SHARE = 0.7  # of the budget; the rest is for simplifying the advice or measuring the overload
_PLANNED_REPLAYS, _MIN_REPLAYED_REQUESTS = 16, 200
_REQUEST_S, _TOKEN_S = 1.5e-4, 1e-6  # roughly what simulating costs; it only decides how much of a run is replayed
_HASHED_TOKEN_S = 3e-7  # for each prompt token, where requests share prefixes
_MIN_FITTED_STEPS = 20
_MAX_ALTERNATIVES = 2
_MIN_LOAD = 1 / 32
_MAX_BRACKET = 1.25  # a wider one only bounds the overload
_LONGER_SEARCHES = "cbench tune searches for longer, and cbench capacity finds the load that passes."
_KV_GROWTH = 8  # how far a --kv-tokens is raised where the device's memory is not known


def add_advice(folder: Path, workload: Workload, schedule: Schedule, choice: TargetChoice, run_s: float) -> Summary:
    """Stores the advice with the run, and writes its summary and report again."""
    metrics = request_metrics(read_run(folder))
    budget_s = min(max(run_s, _MIN_BUDGET_S), _MAX_BUDGET_S)
    metrics.run.info.advice = find_advice(metrics, workload, schedule, choice, budget_s)
    files.write_json(folder / files.INFO, metrics.run.info)
    return write_run(folder, metrics, with_records=False)


def find_advice(
    metrics: RequestMetrics, workload: Workload, schedule: Schedule, choice: TargetChoice, budget_s: float
) -> AdviceResult:
    run, began = metrics.run, time.process_time()
    if not choice.simulate and (run.steps is None or len(run.steps) < _MIN_FITTED_STEPS):
        return AdviceResult(note="The run has too few steps to test advice on.", was_tested=False)
    engine = run.info.config.target.engine
    if choice.is_external and engine and ":" in engine.policy:  # a file that a server names is never run
        return AdviceResult(note="The server has a policy of its own, so no advice was tested.", was_tested=False)
    machines, max_kv_tokens = machine_factory(choice, workload, run), _max_kv_tokens(choice, workload, run)
    # A long run is searched on its worst part. Only the result is then replayed whole.
    whole_s = _REQUEST_S * len(run.requests) + _TOKEN_S * float(metrics["output_tokens"].sum())
    if schedule.shares_prefixes:
        whole_s += _HASHED_TOKEN_S * float(metrics["prompt_tokens"].sum())
    search_s = max(budget_s - whole_s, _MIN_BUDGET_S / 2)
    num_requests = max(int(len(run.requests) * search_s / _PLANNED_REPLAYS / whole_s), _MIN_REPLAYED_REQUESTS)
    part = schedule if num_requests > 0.7 * len(run.requests) else worst_part(schedule, metrics, num_requests)

    def search_on(replayed: Schedule) -> AdviceSearch:
        search = AdviceSearch(run, workload, replayed, machines, max_kv_tokens)
        if choice.simulate and replayed is schedule:  # the run is its own replay
            search.replays[frozenset()] = judge(metrics)
        return search

    search = search_on(part)
    search.deadline = began + budget_s
    baseline = search.test({})
    if baseline is not None and baseline.met and part is not schedule:  # the queue took longer than that to build up
        search, part = search_on(schedule), schedule
        search_s = (budget_s + _MIN_BUDGET_S / 2) / _SEARCH_SHARE  # or not even one replay would fit
        search.deadline = began + 2 * budget_s
        baseline = search.test({})
    if baseline is None:
        return AdviceResult(note="The run could not be replayed, so no advice was tested.", was_tested=False)
    if baseline.met:
        return AdviceResult(
            note="A replay with costs fitted to this run's step log meets the SLO, so it cannot test advice. "
            "The misses come from uneven step times or from outside the engine.",
            was_tested=False,
        )

    search.deadline = time.process_time() + _SEARCH_SHARE * search_s
    best, result = search.improve({}, baseline)
    out_of_time = time.process_time() > search.deadline
    if out_of_time and len(search.replays) == 1:
        note = f"A replay of this run takes longer than the time allowed, so no advice was tested. {_LONGER_SEARCHES}"
        return AdviceResult(note=note, was_tested=False)
    search.deadline = time.process_time() + (1 - _SEARCH_SHARE) * search_s
    if result.met:
        best, result = search.simplify(best, result)
    if best and part is not schedule:
        search = search_on(schedule)
        if result.met:  # then the part shows no overload
            part = schedule
        confirmed = search.test(best)
        assert confirmed
        search.deadline = began + budget_s
        best, result = (best, confirmed) if confirmed.met else search.improve(best, confirmed)
    if result.met:
        warning = f"The queue of the class {result.growing_class} then keeps growing, so this load cannot be sustained."
        return AdviceResult(_ranked(search, best, result), warning if result.growing_class else "")

    search.deadline = max(search.deadline, time.process_time() + (1 - _SEARCH_SHARE) * search_s)
    overload, note = _overload(search, best, part, out_of_time=out_of_time)
    best, result = search.simplify(best, result)
    helps = best and (result.attainment or 0) >= (metrics.attainment(metrics.all_rows) or 0) + 0.02
    return AdviceResult([_advice(best, result)] if helps else [], note, overload)


def _max_kv_tokens(choice: TargetChoice, workload: Workload, run: Run) -> int:
    """A cache that already takes all of the device's memory cannot grow."""
    engine = run.info.config.target.engine
    assert engine
    if choice.is_external:  # whether its size was chosen is not known
        return 2 * engine.kv_tokens
    options = choice.engine(workload)
    if options.kv_tokens is None:
        return engine.kv_tokens
    if choice.simulate:
        try:
            machine = find_machine(choice.simulate, options.model_copy(update={"kv_tokens": None}))
        except OptionError:
            return engine.kv_tokens
        return machine.limits.kv_tokens
    return _KV_GROWTH * engine.kv_tokens


def _ranked(search: AdviceSearch, best: Changes, result: Replay) -> list[Advice]:
    """The best, then other ways to meet the SLO or to come nearer with fewer changes."""
    advice, seen, baseline = [_advice(best, result)], [set(best)], search.replays.get(frozenset())
    others = [(dict(key), found) for key, found in search.replays.items() if found and key]
    for changes, found in sorted(others, key=lambda other: (other[1].shortfall, len(other[0]))):
        is_different = set(changes) not in seen and not set(changes) >= set(best) and len(changes) <= len(best)
        gain = (found.attainment or 0) - ((baseline and baseline.attainment) or 0)
        is_second = (found.attainment or 0) <= (advice[-1].attainment or 0)
        if baseline and is_better(found, baseline) and gain >= 0.05 and is_different and is_second:
            advice.append(_advice(dict(sorted(changes.items())), found))
            seen.append(set(changes))
    return advice[: 1 + _MAX_ALTERNATIVES]


def _advice(changes: Changes, result: Replay) -> Advice:
    return Advice(option_words(changes), result.attainment, tested=True, meets_slo=result.met)


def _overload(search: AdviceSearch, best: Changes, part: Schedule, *, out_of_time: bool) -> tuple[float | None, str]:
    """Bisects for the fraction of the load at which the best settings meet the SLO."""
    tried = "in the time allowed " if out_of_time else ""
    verdict = f"No settings tried {tried}meet the SLO."
    if any(stream.concurrency_limit for stream in part.streams):
        verdict += " The workload's max_concurrency may hold requests in the client."
    if part.offered_s is None and not any(stream.concurrency for stream in part.streams):
        return None, f"{verdict} All the requests arrive at once."
    passing, failing, load = 0.0, 1.0, 0.5
    while failing > 1.1 * passing:
        found = search.test(best, at_load(part, load))
        if found is None:
            break
        passing, failing = (load, failing) if found.met else (passing, load)
        if failing <= _MIN_LOAD:
            return None, (
                f"{verdict} It is missed even at {percent(_MIN_LOAD)} of this load: "
                "that takes a faster device, a smaller model or a looser limit."
            )
        load = math.sqrt(passing * failing) if passing else load / 4
    if not passing:
        missed = "" if failing == 1 else f" It is missed even at {percent(failing)} of this load."
        return None, f"{verdict}{missed} {_LONGER_SEARCHES}"
    if failing > _MAX_BRACKET * passing:
        return None, f"{verdict} The overload is between {1 / failing:.1f}× and {1 / passing:.1f}×. {_LONGER_SEARCHES}"
    return round(1 / passing, 2), (
        f"{verdict} This is overload by about {1 / passing:.1f}×: with the best of them, "
        f"the same requests meet it at {percent(round(passing, 2))} of this load."
    )
