"""What replays of a run show: tested advice where it missed its SLO, and its hit rate at other sizes of cache."""

import math
from collections.abc import Callable
from dataclasses import replace

from cbench.engine.core.errors import OptionError
from cbench.engine.sim.machine import find_machine
from cbench.harness.analysis.objectives import FAILURES, QUEUE_GROWTH
from cbench.harness.analysis.request_metrics import RequestMetrics, request_metrics
from cbench.harness.formatting import as_flags, milliseconds, option_words, percent
from cbench.harness.report.labels import limit_label
from cbench.harness.results import folder as files
from cbench.harness.results.folder import Advice, AdviceResult
from cbench.harness.results.run import Run, read_run
from cbench.harness.results.summary import Summary
from cbench.harness.running.measure import RunResult, RunSpec
from cbench.harness.running.output import write_run
from cbench.harness.search.bisection import Bracket
from cbench.harness.search.evaluator import Evaluation, assess
from cbench.harness.studies.advice.cache_sizes import affordable_replays, replayed_curve
from cbench.harness.studies.advice.replay import machine_factory, worst_part
from cbench.harness.studies.advice.scaling import scaling_advice
from cbench.harness.studies.advice.search import AdviceSearch, Changes, is_better
from cbench.harness.targets.choice import TargetChoice
from cbench.harness.workload.schedule.schedule import Schedule
from cbench.harness.workload.spec.workload import Workload

_BUDGET_REQUESTS = 24_000  # simulated by the search. It is counted, not timed, so advice is the same on every machine
_TOKENS_PER_REQUEST = 500  # so many output tokens take about as long to simulate as one more request
_MIN_REPLAYS, _MAX_REPLAYS, _MIN_REPLAYED_REQUESTS = 24, 60, 200
_SEARCH_SHARE = 0.7  # of the replays; the rest are for simplifying the advice and measuring the overload
_MIN_WHOLE_REPLAYS = 5  # of a run that is too long for the budget
_CONFIRMING_REPLAYS = 3  # of a whole run, at the load that its part passed and below
_MIN_FITTED_STEPS = 20
_MAX_ALTERNATIVES = 2
_MIN_LOAD = 1 / 32
_OVERLOAD_PRECISION = 0.1
_MAX_BRACKET = 1.25  # a wider one only bounds the overload
_LONGER_SEARCH = "cbench tune searches for longer, and cbench capacity finds the load that passes."
_FASTER = "It takes a faster device, a smaller model or a looser limit."
_KV_GROWTH = 8  # how far a --kv-tokens is raised where the device's memory is not known


def add_advice(result: RunResult, spec: RunSpec, choice: TargetChoice, log: Callable[[str], None]) -> Summary:
    """Stores what replays show with the run, and writes its summary and report again."""
    summary, workload, has_missed = result.summary, spec.workload, result.summary.slo.met is False
    sizes = affordable_replays(summary, choice.engine(workload)) if choice.simulate else 0
    info = files.read_info(result.folder)
    sizes *= not info.fleet.lives
    if not (has_missed or sizes) or any(warning.code == "thinned" for warning in summary.warnings):
        return summary
    metrics = request_metrics(read_run(result.folder))
    run = metrics.run
    if sizes:
        log("Simulating other sizes of cache.")
        machines, max_kv_tokens = machine_factory(choice, workload, run), _max_kv_tokens(choice, workload, run)
        run.info.cache_curve = replayed_curve(metrics, spec, machines, max_kv_tokens, sizes)
    if has_missed:
        log("The SLO was missed. Testing other settings in the simulator.")
        run.info.advice = (
            scaling_advice(metrics, spec, choice)
            if info.fleet.lives
            else find_advice(metrics, workload, spec.schedule, choice)
        )
    files.write_json(result.folder / files.INFO, run.info)
    return write_run(result.folder, metrics, with_records=False)


def find_advice(metrics: RequestMetrics, workload: Workload, schedule: Schedule, choice: TargetChoice) -> AdviceResult:
    run = metrics.run
    if not choice.simulate and (run.steps is None or len(run.steps) < _MIN_FITTED_STEPS):
        return AdviceResult(note="The run has too few steps to test advice on.", was_tested=False)
    engine = run.info.config.target.engine
    if choice.is_external and engine and ":" in engine.policy:  # a file that a server names is never run
        return AdviceResult(note="The server has a policy of its own, so no advice was tested.", was_tested=False)
    machines, max_kv_tokens = machine_factory(choice, workload, run), _max_kv_tokens(choice, workload, run)
    # A long run is searched on its worst part. Only the result is then replayed whole.
    size = len(run.requests)
    affordable = _BUDGET_REQUESTS / (1 + float(metrics["output_tokens"].mean()) / _TOKENS_PER_REQUEST)
    part_size = max(int(affordable / _MIN_REPLAYS), _MIN_REPLAYED_REQUESTS)

    def search_on(replayed: Schedule, requests: int) -> tuple[AdviceSearch, int]:
        """With the number of replays that it can afford. After a steady start, any part of a run is like the rest."""
        shortened = workload.model_copy(update={"requests": requests}) if requests < size else workload
        search = AdviceSearch(run, shortened if run.info.starts_steady else workload, replayed, machines, max_kv_tokens)
        if choice.simulate and replayed is schedule:  # the run is its own replay
            search.replays[frozenset()] = assess(metrics, steady_only=False)
        replays = min(max(round(affordable / requests), _MIN_WHOLE_REPLAYS), _MAX_REPLAYS)
        search.allow(math.ceil(_SEARCH_SHARE * replays))
        return search, replays

    whole, whole_replays = search, replays = search_on(schedule, size)
    if part_size < 0.7 * size:
        part = replace(schedule) if run.info.starts_steady else worst_part(schedule, metrics, part_size)
        search, replays = search_on(part, part_size)
        if (found := search.test({})) and found.meets_slo:  # the queue took longer than that to build up
            search, replays = whole, whole_replays
    baseline = search.test({})
    if baseline is None:
        return AdviceResult(note="The run could not be replayed, so no advice was tested.", was_tested=False)
    if baseline.meets_slo:
        return AdviceResult(
            note="A replay with costs fitted to this run's step log meets the SLO, so it cannot test advice. "
            "The misses come from uneven step times or from outside the engine.",
            was_tested=False,
        )

    best, result = search.improve({}, baseline)
    ran_out, closing = search.ran_out, max(round((1 - _SEARCH_SHARE) * replays), _MIN_WHOLE_REPLAYS)
    search.allow(closing)
    best, result = search.simplify(best, result)
    sized_on = search
    if best and search is not whole:
        confirmed = whole.test(best)
        assert confirmed
        sized_on = whole if result.passed else search  # then the part shows no overload
        search, (best, result) = whole, (best, confirmed) if confirmed.passed else whole.improve(best, confirmed)
    if result.passed:
        return AdviceResult(_ranked(search, best, result))
    if result.meets_slo:
        growth = (
            "keeps growing, so this load cannot" if result.verdict.significant else "may grow, so this load may not"
        )
        warning = f"With those settings, the queue of the class {result.verdict.traffic_class} {growth} be sustained."
        return AdviceResult(_ranked(search, best, result), warning)
    best, passing, failing = _size_overload(sized_on, whole, best, closing)
    overload = round(1 / passing, 2) if passing and failing <= _MAX_BRACKET * passing else None
    error = result.error if result.slo_scale == math.inf else None
    note = _no_settings_note(sized_on, best, passing, failing, error, ran_out=ran_out)
    helps = (result.attainment or 0) >= (metrics.attainment(metrics.all_rows) or 0) + 0.02
    advice = [_advice(search, best, result)] if best and (helps or passing) else []
    return AdviceResult(advice, note, overload, out_of_reach=not passing and failing <= _MIN_LOAD)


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


def _ranked(search: AdviceSearch, best: Changes, result: Evaluation) -> list[Advice]:
    """The best, then other ways to meet the SLO or to come nearer with fewer changes."""
    advice, seen, baseline = [_advice(search, best, result)], [set(best)], search.replays.get(frozenset())
    others = [(dict(key), found) for key, found in search.replays.items() if key]
    for changes, found in sorted(others, key=lambda other: (other[1].shortfall, len(other[0]))):
        is_different = set(changes) not in seen and not set(changes) >= set(best) and len(changes) <= len(best)
        gain = (found.attainment or 0) - ((baseline and baseline.attainment) or 0)
        is_second = (found.attainment or 0) <= (advice[-1].attainment or 0)
        if baseline and is_better(found, baseline) and gain >= 0.05 and is_different and is_second:
            advice.append(_advice(search, dict(sorted(changes.items())), found))
            seen.append(set(changes))
    return advice[: 1 + _MAX_ALTERNATIVES]


def _advice(search: AdviceSearch, changes: Changes, result: Evaluation) -> Advice:
    advice = Advice(option_words(search.as_tested(changes)), result.attainment, tested=True, meets_slo=result.meets_slo)
    if not result.passed:
        advice.limiting, advice.detail = _what_fails(result, names_class=len(search.run.info.classes) > 1)
    return advice


def _what_fails(result: Evaluation, *, names_class: bool) -> tuple[str, str]:
    """The limit's name, and a clause that says how it fails."""
    name, traffic_class = result.verdict.limiting or FAILURES, result.verdict.traffic_class
    whose = f" of the class {traffic_class}" if names_class and traffic_class else ""
    if name == QUEUE_GROWTH:
        return name, f"the queue{whose} {'keeps growing' if result.verdict.significant else 'may grow'}"
    # A limit on each request is named without the percentile at which it is read.
    own = [v for v in result.limits if v.traffic_class == traffic_class and name in (v.name, v.name.partition("_")[2])]
    if not own or own[0].value_ms is None:
        return FAILURES, f"too many requests{whose} fail or are refused"
    if own[0].ratio <= 1:  # it takes the other limits' misses too
        return name, f"too many requests{whose} exceed a limit, most often on {limit_label(name)}"
    return name, f"{limit_label(own[0].name)}{whose} is {milliseconds(own[0].value_ms)}"


def _size_overload(
    part: AdviceSearch, whole: AdviceSearch, best: Changes, replays: int
) -> tuple[Changes, float | None, float]:
    """The settings that take the most load, and the fractions of this load at which they pass and fail."""

    def bisect(search: AdviceSearch, stride: float, low: float | None, high: float) -> tuple[float | None, float]:
        bracket = Bracket(1.0, stride, _OVERLOAD_PRECISION, lowest=_MIN_LOAD, low=low, high=high)
        while not _is_offline(search.schedule) and (load := bracket.next()) and (found := search.test(best, load)):
            bracket.add(load, is_below=found.passed)
        return bracket.low, bracket.high or high

    part.allow(replays)
    passing, failing = bisect(part, 2.0, None, 1.0)
    part.allow(replays)
    # Settings that lose the fewest requests to an overload, such as a small batch, can have a lower capacity.
    if best and failing < 1 and (own := part.test({}, failing)) and own.passed:
        best = {}
        passing, failing = bisect(part, 2.0, failing, 1.0)
    if passing and part is not whole:  # a part begins with an empty queue, and so takes a little more
        whole.allow(_CONFIRMING_REPLAYS)
        passing, failing = bisect(whole, failing / passing, None, failing)
    return best, passing, failing


def _is_offline(schedule: Schedule) -> bool:
    return schedule.offered_s is None and not any(stream.concurrency for stream in schedule.streams)


def _no_settings_note(
    search: AdviceSearch, best: Changes, passing: float | None, failing: float, error: str | None, *, ran_out: bool
) -> str:
    verdict = f"No settings tried {'in the replays allowed ' * ran_out}meet the SLO"
    if any(stream.concurrency_limit for stream in search.schedule.streams):
        verdict += ", and the workload's max_concurrency may hold requests in the client"
    if _is_offline(search.schedule):
        return f"{verdict}. All the requests arrive at once."
    if not passing:
        even = "" if failing == 1 else f", even at {percent(failing)} of this load"
        at_any_load = f"Requests still fail: {error}." if error else _FASTER
        return f"{verdict}{even}. {at_any_load if failing <= _MIN_LOAD else _LONGER_SEARCH}"
    settings = f"With {as_flags(search.as_tested(best))}, it" if best else "It"
    is_sized = failing <= _MAX_BRACKET * passing
    size = f"about {1 / passing:.1f}×" if is_sized else f"between {1 / failing:.1f}× and {1 / passing:.1f}×"
    return f"{verdict}. {settings} is met at {percent(round(passing, 2))} of this load, so the overload is {size}."
