"""The tables below a run's first screen."""

from msgspec.structs import asdict

from cbench.harness.formatting import capitalize, milliseconds, number, percent, seconds
from cbench.harness.metrics import LATENCIES, PERCENTILES
from cbench.harness.report.content import Cell, Row, Table, verdict_cell
from cbench.harness.report.labels import column_latencies, limit_label
from cbench.harness.report.run.overview import group_table
from cbench.harness.results.folder import Advice
from cbench.harness.results.summary import Summary

_RATES = {
    "requests_per_s": "requests/s",
    "output_tokens_per_s": "output tokens/s",
    "output_tokens_per_s_per_gpu": "output tokens/s per GPU",
    "output_tokens_per_s_per_user": "output tokens/s per user",
    "prompt_tokens_per_s": "prompt tokens/s",
    "goodput_per_s": "goodput/s",
}
_ENGINE_COUNTS = {
    "steps": "steps",
    "preemptions": "preemptions",
    "swaps": "swaps",
    "recomputed_tokens": "recomputed tokens",
    "starved": "starved requests",
    "evictions": "evicted blocks",
    "out_of_memory": "rejected for KV space",
}
_RARE_ENGINE_COUNTS = ("forced_preemptions", "draft_tokens", "accepted_tokens")  # shown only when not zero
_ENGINE_FRACTIONS = {
    "prefix_hit_rate": "prefix cache hit rate",
    "offload_hit_rate": "hits from host memory",
    "slot_utilization": "running / max sequences",
    "peak_kv_usage": "peak KV cache usage",
}


def cause_tables(summary: Summary) -> list[Table]:
    is_tested = any(advice.tested for advice in summary.advice)  # a rule of thumb could contradict it
    rows: list[Row] = [
        [
            capitalize(cause.label),
            percent(cause.share),
            f"{cause.requests:,}",
            Cell(cause.advice) if is_tested else Cell(cause.options or "", detail=cause.advice),
        ]
        for cause in summary.causes or ()
    ]
    note = "Each miss has the same weight, split by its time in the phases of the limits that the run failed."
    header = ["cause", "share", "main cause of", "why" if is_tested else "rule of thumb"]
    return [Table("Why requests missed", header, rows, note, numeric=False), *_advice_tables(summary)] if rows else []


def _advice_tables(summary: Summary) -> list[Table]:
    rows: list[Row] = [
        [" ".join(advice.options), percent(advice.attainment), _standing(advice)]
        for advice in summary.advice
        if advice.tested
    ]
    costs = "the same cost model" if summary.config.target.simulated else "step costs fitted to this run's step log"
    note = f"Each was tested by replaying this run's requests in the simulator, with {costs}."
    return [Table("Advice", ["options", "simulated attainment", "SLO"], rows, note, numeric=False)] if rows else []


def _standing(advice: Advice) -> Cell:
    """Attainment alone does not show why a limit on a percentile, or a growing queue, still fails."""
    why = advice.detail or limit_label(advice.limiting or "")
    return Cell(f"FAIL: {why}", "bad") if why and not advice.meets_slo else verdict_cell(advice.meets_slo)


def count_tables(summary: Summary) -> list[Table]:
    engine, client, steady = asdict(summary.engine), summary.client, summary.steady_state
    whole_run = asdict(summary.throughput) | {"goodput_per_s": summary.slo.goodput_per_s}
    in_window = asdict(steady) if steady else {}
    rates: list[Row] = [
        [label, number(in_window.get(name)), number(whole_run.get(name))]
        for name, label in _RATES.items()
        if in_window.get(name) is not None or whole_run.get(name) is not None
    ]
    window = f"The steady window is {seconds(steady.start_s)} to {seconds(steady.end_s)}." if steady else ""
    requests: list[Row] = [[name, f"{count:,}"] for name, count in asdict(summary.requests).items() if count]
    requests += [
        ["sent/s", number(client.achieved_rate_per_s)],
        ["peak concurrency", number(client.peak_concurrency)],
        ["send lag p99", milliseconds(client.send_lag_ms.p99)],
        ["event loop lag p99", milliseconds((client.loop_lag_ms or {}).get("p99"))],
    ]
    engine_rows: list[Row] = [[label, number(engine[name])] for name, label in _ENGINE_COUNTS.items()]
    engine_rows += [[name.replace("_", " "), number(engine[name])] for name in _RARE_ENGINE_COUNTS if engine[name]]
    engine_rows += [
        [label, percent(engine[name])]
        for name, label in _ENGINE_FRACTIONS.items()
        if engine[name] or name != "offload_hit_rate"
    ]
    return [
        Table("Throughput", ["", "steady", "whole run"], rates, window),
        Table("Requests and client", [], requests),
        Table("Engine", [], engine_rows),
    ]


def breakdown_tables(summary: Summary) -> list[Table]:
    errors: list[Row] = [[f"{group.count:,}", group.outcome, group.message] for group in summary.errors]
    tables = [
        Table("Errors", ["requests", "outcome", "message"], errors, numeric=False),
        _replica_table(summary),
        _other_latencies(summary),
        _by_prompt_length(summary),
    ]
    return [table for table in tables if table.rows]


def _replica_table(summary: Summary) -> Table:
    note = (
        f"The busiest got {summary.imbalance:.2f}× the mean of prompt and output tokens." if summary.imbalance else ""
    )
    table = group_table(
        summary, "Replicas", [(replica.url, replica, replica.slo) for replica in summary.replicas], note
    )
    rows: list[Row] = [
        [*row, percent(replica.prefix_hit_rate)] for row, replica in zip(table.rows, summary.replicas, strict=True)
    ]
    return Table(table.title, [*table.header, "prefix hit rate"], rows, note)


def _other_latencies(summary: Summary) -> Table:
    rows: list[Row] = [
        [LATENCIES[name].label, f"{stats.count:,}", *(milliseconds(stats.at(p)) for p in PERCENTILES)]
        for name, stats in summary.latency_ms.items()
        if not LATENCIES[name].headline
        and stats.count
        and name != "first_answer"
        and stats != summary.latency_ms["ttft"]
    ]
    return Table("Other latencies", ["", "requests", *PERCENTILES], rows)


def _by_prompt_length(summary: Summary) -> Table:
    latencies = column_latencies([], generates=summary.config.target.generates)
    columns = [(name, p) for name in latencies if not LATENCIES[name].per_event for p in ("p50", "p95")]
    has_slo = summary.slo.attainment is not None
    rows: list[Row] = [
        [
            f"{bucket.from_tokens:,}–{bucket.to_tokens:,}",
            f"{bucket.requests:,}",
            *([percent(bucket.attainment)] if has_slo else []),
            *(milliseconds(bucket.latency_ms[name].at(p)) for name, p in columns),
        ]
        for bucket in summary.by_prompt_length
    ]
    header = ["prompt tokens", "requests", *(["attainment"] if has_slo else [])]
    return Table("Latency by prompt length", header + [f"{LATENCIES[name].label} {p}" for name, p in columns], rows)
