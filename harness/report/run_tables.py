"""A run's summary in words and tables."""

from collections.abc import Iterator
from typing import Any

from cbench.harness.formatting import UNKNOWN, milliseconds, number, percent, pluralize
from cbench.harness.report.content import Cell, Overview, Table, Tone

Summary = dict[str, Any]
LABELS = {"queue": "Queue time", "ttft": "TTFT", "itl": "ITL", "tpot": "TPOT", "e2e": "E2E", "max_itl": "longest gap"}
_MORE_LABELS = {
    "ttft_from_send": "TTFT from the send",
    "first_answer": "First answer token",
    "preempted": "Time preempted",
    "cancel_to_release": "Cancel to release",
}
_PERCENTILES = ("p50", "p95", "p99")


def describe_target(contract: dict[str, Any]) -> str:
    hardware = contract.get("hardware")
    if isinstance(hardware, dict):
        hardware = hardware["gpu"] or f"{hardware['cores']} cores of {hardware['cpu']}"
    where = ", ".join(contract.get("urls") or []) or {"bundled": "the bundled engine"}.get(contract["target"], "")
    if contract["simulated"]:
        where = f"simulated from a {contract['cost_profile']} profile"
    return " · ".join(filter(None, [contract.get("model"), where, hardware]))


def overview(summary: Summary) -> Overview:
    verdict, tone = _verdict(summary)
    tables = [latency_table(summary), *([_class_table(summary)] if len(summary["classes"]) > 1 else [])]
    return Overview(
        title=summary["name"],
        subtitle=describe_target(summary["contract"]),
        verdict=verdict,
        tone=tone,
        simulated=summary["contract"]["simulated"],
        explanation=_explanation(summary),
        tiles=_tiles(summary),
        warnings=[warning["message"] for warning in summary["warnings"]],
        tables=tables,
    )


def _verdict(summary: Summary) -> tuple[str, Tone]:
    slo, requests = summary["slo"], summary["requests"]
    so_far = "" if summary["status"] == "complete" else "In this partial run, "

    def sentence(text: str) -> str:
        return so_far + text if so_far else text[0].upper() + text[1:]

    if not requests["ok"] and not requests["cancelled"]:
        return "No request succeeded.", "bad"
    if slo["met"] is None:
        return sentence(
            f"{requests['ok']:,} of {pluralize(requests['scheduled'], 'request')} succeeded. No SLO was declared."
        ), "plain"
    judged = {name: own["slo"] for name, own in summary["classes"].items() if own["slo"]["met"] is not None}
    name = slo["worst_class"]
    whose = "" if len(summary["classes"]) == 1 else f"{name} "
    kept = f"{percent(judged[name]['attainment'])} of {whose}requests kept every limit"
    needed = f"{percent(judged[name]['target'])} must"
    if slo["met"]:
        return sentence(f"the SLO was met{' by every class' * (len(judged) > 1)}: {kept}, and {needed}."), "good"
    return sentence(f"the SLO was missed: {kept}, and {needed}."), "bad"


def _explanation(summary: Summary) -> str:
    if summary["slo"]["met"] is not False:
        return ""
    broken = [f"{count:,} broke the {LABELS[name]} limit" for name, count in summary["slo"]["broken"].items() if count]
    failed = sum(summary["requests"][name] for name in ("error", "timeout", "rejected"))
    text = "; ".join(broken + ([f"{failed:,} failed or were refused"] if failed else [])) + "."
    if top := next(iter(summary["causes"] or ()), None):
        text += f" The main cause, at {percent(top['share'])}: {top['label']}."
        text += f" Try {top['try']}" if top["try"] else f" {top['advice']}"
        text += ", or a lower rate." if top["try"] and summary["slo"]["queue_growth"] else "." * bool(top["try"])
    return text


def _tiles(summary: Summary) -> list[tuple[str, Cell]]:
    slo, requests, speed = summary["slo"], summary["requests"], summary["throughput"]
    tiles = []
    if slo["attainment"] is not None:
        low, high = summary["intervals"].get("attainment") or (None, None)
        tiles.append(("Goodput", Cell(f"{number(slo['goodput_per_s'])}/s", detail="requests that kept every limit")))
        tiles.append(("Attainment", Cell(percent(slo["attainment"]), detail=f"{percent(low)} to {percent(high)}")))
    tokens = Cell(
        f"{number(speed['output_tokens_per_s'])} tokens/s", detail=f"{number(speed['requests_per_s'])} requests/s"
    )
    others = ", ".join(
        f"{count:,} {name}" for name, count in requests.items() if count and name not in ("ok", "scheduled")
    )
    sent = f"sent at {number(rate)}/s" if (rate := summary["client"]["achieved_rate_per_s"]) else "sent at once"
    return [
        *tiles,
        ("Output", tokens),
        ("Succeeded", Cell(f"{requests['ok']:,} of {requests['scheduled']:,}", detail=others or sent)),
    ]


def latency_table(summary: Summary) -> Table:
    all_limits = [own["slo"]["limits_ms"] for own in summary["classes"].values()]
    rows: list[list[Cell | str]] = []
    for name in ("queue", "ttft", "itl", "tpot", "e2e"):
        figures = summary["latency_ms"][name]
        limits = {own.get("max_itl" if name == "itl" else name) for own in all_limits}
        limit = next(iter(limits)) if len(limits) == 1 else None
        cells = [
            _latency_cell(figures[p], limit, summary["intervals"].get(f"{name}_{p}_ms")) for p in (*_PERCENTILES, "max")
        ]
        rows.append([LABELS[name], *cells, "by class" if len(limits) > 1 else milliseconds(limit) if limit else ""])
    ok, scheduled, queue = summary["requests"]["ok"], summary["requests"]["scheduled"], summary["latency_ms"]["queue"]
    note = f"Over the {ok:,} of {pluralize(scheduled, 'request')} that succeeded. ▲ over its limit; {UNKNOWN} unknown."
    if queue["p50"] is None and queue["mean"] is not None:
        note += f" The server's metrics give a mean queue time of {milliseconds(queue['mean'])}."
    return Table("Latency", ["", *_PERCENTILES, "max", "limit"], rows, note)


def _latency_cell(value: float | None, limit: float | None, interval: list[float] | None = None) -> Cell:
    is_over = value is not None and limit is not None and value > limit
    detail = (
        f"±{milliseconds(interval[1] - value)}".replace(" ", "\xa0")
        if interval and interval[1] and value is not None
        else ""
    )
    return Cell("▲ " * is_over + milliseconds(value), "bad" if is_over else "plain", detail)


def _group_row(name: str, own: Summary) -> list[Cell | str]:
    slo, limits = own["slo"], own["slo"].get("limits_ms", {})
    verdicts: dict[bool | None, tuple[str, Tone]] = {True: ("✓ ", "good"), False: ("✗ ", "bad"), None: ("", "plain")}
    mark, tone = verdicts[slo.get("met")]
    latencies = []
    for metric in ("ttft", "tpot", "e2e"):
        cell = _latency_cell(own["latency_ms"][metric]["p95"], limits.get(metric))
        latencies.append(
            Cell(cell.text, cell.tone, f"limit {milliseconds(limits[metric])}" if metric in limits else "")
        )
    succeeded = f"{own['requests']['ok']:,} of {own['requests']['scheduled']:,}"
    return [name, succeeded, Cell(mark + percent(slo["attainment"]), tone), number(slo["goodput_per_s"]), *latencies]


_GROUP_HEADER = ["succeeded", "attainment", "goodput/s", "TTFT p95", "TPOT p95", "E2E p95"]


def _class_table(summary: Summary) -> Table:
    rows = [_group_row(name, own) for name, own in summary["classes"].items()]
    fair = summary["fairness"]
    note = (
        f"Fairness across tenants: {fair['index']:.2f}, where 1 gives each its fair share of output tokens."
        if fair
        else ""
    )
    return Table("Classes", ["", *_GROUP_HEADER], rows, note)


def cause_table(summary: Summary) -> Table | None:
    rows: list[list[Cell | str]] = [
        [
            own["label"].capitalize().replace("kv", "KV"),
            percent(own["share"]),
            f"{own['requests']:,}",
            Cell(own["try"] or "", detail=own["advice"]),
        ]
        for own in summary["causes"] or ()
    ]
    note = "Each miss counts the same, and is split by its time in the phases that its broken limits cover."
    return (
        Table("Why requests missed", ["cause", "share", "main cause of", "try"], rows, note, numeric=False)
        if rows
        else None
    )


def detail_tables(summary: Summary) -> Iterator[Table]:
    engine, speed, client = summary["engine"], summary["throughput"], summary["client"]
    yield Table("Outcomes", [], [[name, f"{count:,}"] for name, count in summary["requests"].items()])
    load: list[list[Cell | str]] = [
        [name.removesuffix("_per_s").replace("_", " ") + "/s", number(v)] for name, v in speed.items()
    ]
    load += [["sent/s", number(client["achieved_rate_per_s"])], ["most in flight", number(client["peak_concurrency"])]]
    load += [
        [f"{name} lag p99", milliseconds((client[f"{name}_lag_ms"] or {}).get("p99"))] for name in ("send", "loop")
    ]
    yield Table("Throughput and client", [], load)
    counts = {
        "steps": "steps",
        "preemptions": "preemptions",
        "swaps": "swaps",
        "recomputed_tokens": "recomputed tokens",
    }
    counts |= {"starved": "starved requests", "evictions": "evicted blocks", "out_of_memory": "refused for KV space"}
    counts |= {
        name: name.replace("_", " ")
        for name in ("forced_preemptions", "draft_tokens", "accepted_tokens")
        if engine[name]
    }
    shares = {
        "prefix_hit_rate": "prefix hit rate",
        "slot_utilization": "slot utilization",
        "peak_kv_usage": "peak KV use",
    }
    rows: list[list[Cell | str]] = [[label, number(engine[name])] for name, label in counts.items()]
    yield Table("Engine", [], rows + [[label, percent(engine[name])] for name, label in shares.items()])


def wide_tables(summary: Summary) -> Iterator[Table]:
    if summary["errors"]:
        rows: list[list[Cell | str]] = [[f"{e['count']:,}", e["outcome"], e["message"]] for e in summary["errors"]]
        yield Table("Errors", ["requests", "outcome", "message"], rows, numeric=False)
    if summary["replicas"]:
        yield Table("Replicas", ["", *_GROUP_HEADER], [_group_row(own["url"], own) for own in summary["replicas"]])
    latencies = summary["latency_ms"]
    shown = [name for name in _MORE_LABELS if latencies[name]["count"] and latencies[name] != latencies["ttft"]]
    rows = [
        [_MORE_LABELS[n], f"{latencies[n]['count']:,}", *(milliseconds(latencies[n][p]) for p in _PERCENTILES)]
        for n in shown
    ]
    if rows:
        yield Table("Other latencies", ["", "requests", *_PERCENTILES], rows)
    rows = [
        [
            f"{band['from_tokens']:,}–{band['to_tokens']:,}",
            f"{band['requests']:,}",
            percent(band["attainment"]),
            *(milliseconds(band["latency_ms"][name][p]) for name in ("ttft", "tpot") for p in ("p50", "p95")),
        ]
        for band in summary["by_prompt_length"]
    ]
    if rows:
        header = ["prompt tokens", "requests", "attainment", "TTFT p50", "TTFT p95", "TPOT p50", "TPOT p95"]
        yield Table("Latency by prompt length", header, rows)


def contract_table(contract: dict[str, Any], title: str = "Benchmark contract") -> Table:
    labels = {"burstiness": "burstiness (CV of gaps)", "slo": "SLO", "cbench": "cbench version", "urls": "URLs"}
    hidden = ("same_prompts", "shared_prefixes", "relative")  # told in other rows and in the warnings
    unknown = ("scheduler_policy", "token_budget", "memory_limit", "hardware", "model")
    rows: list[list[Cell | str]] = [
        [labels.get(key, key.replace("_", " ")), "unknown" if value is None else spelt(value)]
        for key, value in contract.items()
        if key not in hidden and (value is not None or key in unknown)
    ]
    return Table(title, [], rows, numeric=False)


def spelt(value: Any, depth: int = 0) -> str:
    if isinstance(value, dict):
        text = ", ".join(f"{key}: {spelt(own, depth + 1)}" for key, own in value.items() if own not in (None, {}, []))
        return f"({text})" if depth else text
    if isinstance(value, list | tuple):
        text = ", ".join(spelt(own, depth + 1) for own in value)
        return f"[{text}]" if depth else text
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.4g}" if isinstance(value, float) else UNKNOWN if value is None else str(value)
