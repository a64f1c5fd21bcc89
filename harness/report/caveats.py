"""Which warnings stand beside a verdict, and the few words that stand for each of the others."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from cbench.harness.analysis.prediction_error import prediction_error
from cbench.harness.formatting import pluralize
from cbench.harness.report.content import Caveat
from cbench.harness.results.config import TargetConfig
from cbench.harness.results.folder import RunWarning
from cbench.harness.results.studies import LoadStudy, PointMetrics
from cbench.harness.results.summary import PredictionError


class _Kind(NamedTuple):
    brief: str
    # The verdict that it puts in doubt. What slowed a run casts none on a met SLO, and what sped it up none on a miss.
    # `always` means that the run did not measure what was asked for.
    doubts: Literal["always", "met", "missed", "never"]
    clause: str = ""  # for a study, which stores only the codes of its runs' warnings

    def casts_doubt(self, met: bool | None) -> bool:
        """`met` is None where the result is a figure and not a verdict, and so can be wrong in either direction."""
        return {"always": True, "met": met is not False, "missed": met is not True, "never": False}[self.doubts]


KINDS = {
    "assumed_acceptance": _Kind("an assumed acceptance rate", "always", "the acceptance rate of drafts is assumed"),
    "buffered_responses": _Kind("buffered responses", "always", "responses were buffered, and have no TPOT or ITL"),
    "bursty_stream": _Kind("events in bursts", "never", "events arrived in bursts, which distorts ITL"),
    "busy_gpu": _Kind("a busy GPU", "missed", "other processes used the GPU"),
    "busy_machine": _Kind("a busy machine", "missed", "other processes used the CPU"),
    "cache_can_tip": _Kind("a cache that can tip", "always"),
    "capacity_time": _Kind("capacities from short runs", "never"),
    "cheaper_but_doubtful": _Kind("a cheaper fleet that might not start", "always"),
    "checkpoint_ignored": _Kind(
        "parts of the checkpoint ignored", "always", "the simulation ignores part of what the checkpoint says"
    ),
    "client_behind": _Kind("a client that fell behind", "missed", "the client fell behind"),
    "client_fault": _Kind("unsent requests", "always", "the client could not send some requests"),
    "command": _Kind("notes on the commands", "always"),
    "conversations_flattened": _Kind("flattened conversations", "never", "conversations were sent as single prompts"),
    "doubtful_start": _Kind("a doubtful start", "always", "the real server might not start with these settings"),
    "eager_fallback": _Kind("no fast path", "missed", "the engine's fast path was not available"),
    "engine_metrics_partial": _Kind("partial engine metrics", "never", "engine metrics cover only some replicas"),
    "engine_metrics_unattributed": _Kind(
        "no engine metrics", "never", "engine metrics were left out, since their replica is unknown"
    ),
    "engine_metrics_unreadable": _Kind("no engine metrics", "never", "the server's metrics could not be read"),
    "error_band": _Kind("the error band", "never"),
    "extrapolated": _Kind(
        "extrapolation", "never", "the simulation lay outside the measured range, so its error band is widened"
    ),
    "failures": _Kind("failed requests", "always", "requests failed or were rejected"),
    "few_samples": _Kind("few samples", "never", "there were too few samples for p99"),
    "field_ignored": _Kind("ignored fields", "always", "the server ignored tools, a schema or images"),
    "field_not_sent": _Kind("unsent fields", "always", "a field of the workload could not be sent to this server"),
    "left_out": _Kind("runs left out", "always"),
    "limit_changed": _Kind("a changed limit", "always", "a limit was changed to fit the simulated server"),
    "long_search": _Kind("a long search", "never"),
    "longer_probes": _Kind("longer probes", "never"),
    "may_not_start": _Kind("a doubtful start", "always"),
    "model_not_listed": _Kind("an unlisted model", "always", "a model of the workload is not in the server's list"),
    "multi_token_events": _Kind("several tokens in an event", "never", "events carried several tokens each"),
    "no_answer": _Kind(
        "responses with no answer", "always", "responses ended while still reasoning, and so had no first answer"
    ),
    "no_gain": _Kind("no gain on other seeds", "never"),
    "no_gpus": _Kind("an unknown number of GPUs", "always"),
    "no_kv_size": _Kind("no KV cache size", "always"),
    "no_reasoning": _Kind(
        "no reasoning",
        "always",
        "the simulated first answer is the first token, since the workload gives no `reasoning`",
    ),
    "no_repeats": _Kind("one run a side", "never"),
    "no_slo": _Kind("no SLO", "never"),
    "node_names": _Kind("the names of nodes", "never"),
    "not_converged": _Kind(
        "wide intervals", "never", "the run was too short, or too near saturation, to bound its metrics"
    ),
    "not_represented": _Kind(
        "costs left out", "always", "the requests hold something that the simulator cannot represent"
    ),
    "note": _Kind("a note", "never"),
    "option_ignored": _Kind("an ignored option", "always", "an option had no effect"),
    "other_api": _Kind("another API", "always", "verbatim rows were sent to another API than they are written for"),
    "other_lengths": _Kind("different lengths", "always"),
    "other_slo": _Kind("different SLOs", "always"),
    "other_traffic": _Kind("other clients", "missed", "the server also served other clients"),
    "output_length_drift": _Kind("other output lengths", "always", "responses were not of the requested length"),
    "partial": _Kind("an early end", "always", "the run ended early"),
    "priorities": _Kind("priorities to send", "always"),
    "priority_needs_flag": _Kind(
        "priorities that may be ignored", "missed", "priorities were sent, which the server heeds only with a flag"
    ),
    "probe_bounded": _Kind("a bounded probe", "never"),
    "probes_disagree": _Kind("probes that disagree", "always"),
    "prompt_length_drift": _Kind("other prompt lengths", "always", "prompts were not of the requested length"),
    "queue_growing": _Kind("a growing queue", "met", "the queue kept growing"),
    "rate_drift": _Kind(
        "another rate than declared", "always", "the rate sent was more than 10% from the declared rate"
    ),
    "rate_raised": _Kind("a raised rate", "always"),
    "relative": _Kind("a relative load or SLO", "never"),
    "requests_resent": _Kind("resent requests", "never", "the server dropped requests, which were sent again"),
    "results_left_out": _Kind("results left out", "never"),
    "search_limit": _Kind("a search that reached its limit", "always"),
    "server_not_idle": _Kind("a server that was not idle", "missed", "the server was not idle at the start"),
    "short_capacities": _Kind("capacities from short runs", "never"),
    "short_context": _Kind("a shortened context", "always"),
    "simulated_capacities": _Kind("simulated capacities", "never"),
    "simulated_search": _Kind("a simulated search", "never"),
    "steps_lost": _Kind("a partial step log", "never", "part of the step log was lost"),
    "swap_is_not_offload": _Kind(
        "swap in place of offload", "missed", "swap space was asked for, which keeps no evicted prefix"
    ),
    "thinned": _Kind("sampled token times", "never", "only a sample of the steps and token times was kept"),
    "timed_from_send": _Kind("times from the send", "never"),
    "tokens_estimated": _Kind("estimated token counts", "never", "token counts are estimates"),
    "too_close_to_call": _Kind(
        "a close call", "never", "the verdict was too close to call: it flips within the simulator's error band"
    ),
    "too_long": _Kind("requests that are too long", "always"),
    "too_slow": _Kind("limits out of reach", "never"),
    "trace": _Kind("how the workload was read", "always"),
    "unasked_cache_hits": _Kind("unasked cache hits", "met", "the prefix cache was hit, though no prefix is shared"),
    "uncalibrated": _Kind(
        "uncalibrated costs", "never", "costs come from a data sheet and public measurements, not from your server"
    ),
    "unknown_capacity": _Kind("an unknown capacity", "never"),
    "unused_options": _Kind("an ignored option", "always"),
    "would_not_start": _Kind(
        "settings that would not start", "always", "the real server would not start with these settings"
    ),
}
_TOLD_BY_THE_STUDY = ("relative", "probe_bounded", "trace")


def _kind(code: str) -> _Kind:
    """A later release may have stored the code."""
    return KINDS.get(code) or _Kind(code.replace("_", " "), "always")


def caveats_of(warnings: Iterable[RunWarning], met: bool | None = None) -> list[Caveat]:
    return [Caveat(w.message, _kind(w.code).brief, _kind(w.code).casts_doubt(met)) for w in warnings]


def band_caveats(error: PredictionError | None, target: TargetConfig) -> list[Caveat]:
    if error is None or target.error_band is None:
        return []
    tpot, ttft = (f"{low:.2f} to {high:.2f}" for low, high in (error.tpot, error.ttft))
    message = (
        f"Expect a real server's TPOT at {tpot} times the simulated one, and its TTFT at {ttft} times "
        f"(80% band, from {target.error_band.basis})."
    )
    return caveats_of([RunWarning("error_band", message)])


def study_caveats(
    study: LoadStudy,
    points: Sequence[PointMetrics],
    noun: str,
    *,
    deciding: Sequence[PointMetrics] = (),
    expected: Sequence[str] = (),
) -> list[Caveat]:
    """A warning of its runs stands beside the result only if it puts a `deciding` point's verdict in doubt."""
    ending = {"failed": "failed", "interrupted": "was interrupted"}.get(study.status, "was killed")
    partial = [RunWarning("partial", f"Partial: it {ending} before its end.")] * (study.status != "complete")
    counts = Counter(
        code for point in points for code in point.warnings if code not in (*_TOLD_BY_THE_STUDY, *expected)
    )
    caveats = caveats_of([*partial, *study.warnings])
    for code, count in counts.items():
        kind = _kind(code)
        message = (
            f"In {count} of {pluralize(len(points), noun)}, {kind.clause or f'the report has the warning {code}'}."
        )
        is_beside = any(kind.casts_doubt(point.met) for point in deciding if code in point.warnings)
        caveats.append(Caveat(message, kind.brief, is_beside))
    if study.config and (band := study.config.target.error_band):
        error = prediction_error(band, is_extrapolated="extrapolated" in counts or bool(band.extrapolated))
        caveats += band_caveats(error, study.config.target)
    return caveats
