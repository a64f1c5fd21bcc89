"""summary.json."""

from typing import Any

import msgspec

from cbench.harness.analysis.advice import evidence
from cbench.harness.analysis.causes import rank_causes
from cbench.harness.analysis.cautions import cautions
from cbench.harness.analysis.engine_figures import engine_figures, scraped_queue_ms
from cbench.harness.analysis.fairness import fairness
from cbench.harness.analysis.figures import by_prompt_length, group_figures, peak_concurrency, spread_ms
from cbench.harness.analysis.growth import queue_growth
from cbench.harness.analysis.intervals import intervals
from cbench.harness.analysis.judged import RequestMetrics
from cbench.harness.results.folder import FORMAT_VERSION, ClassInfo

_MAX_ERROR_GROUPS = 20


def summarize(judged: RequestMetrics) -> dict[str, Any]:
    info, table = judged.run.info, judged.table
    whole = group_figures(judged, judged.everyone, has_slo=judged.has_slo)
    if not whole["latency_ms"]["queue"]["count"]:
        whole["latency_ms"]["queue"] |= scraped_queue_ms(judged.run.samples) or {}
    classes = {name: _class_figures(judged, name, own, whole) for name, own in info.classes.items()}
    verdicts = [own["slo"]["met"] for own in classes.values() if own["slo"]["met"] is not None]
    urls = info.contract.get("urls") or []
    summary = {
        "format_version": FORMAT_VERSION,
        "name": info.name,
        "started": info.started,
        "status": info.status,
        "contract": info.contract,
        **whole,
        "slo": whole["slo"] | {"met": all(verdicts) if verdicts else None, "queue_growth": queue_growth(judged)},
        "engine": engine_figures(judged),
        "client": {
            "achieved_rate_per_s": _achieved_rate(table["sent_s"].dropna()),
            "send_lag_ms": spread_ms(table["send_lag_s"].dropna().to_numpy(copy=True)),
            "loop_lag_ms": info.loop_lag_ms,
            "peak_concurrency": peak_concurrency(judged),
            "tokens_counted_by": table["counted_by"][judged["ok"]].value_counts().to_dict(),
        },
        "classes": classes,
        "replicas": [
            {"url": url, **group_figures(judged, judged.where("replica", index), has_slo=judged.has_slo)}
            for index, url in enumerate(urls if len(urls) > 1 else ())
        ],
        "fairness": fairness(judged),
        "by_prompt_length": by_prompt_length(judged),
        "intervals": intervals(judged),
        "errors": _errors(judged),
        "causes": rank_causes(judged),
    }
    summary["evidence"] = evidence(judged, summary) if summary["causes"] is None else []
    return summary | {"warnings": msgspec.to_builtins(cautions(judged, summary))}


def _class_figures(judged: RequestMetrics, name: str, own: ClassInfo, whole: dict[str, Any]) -> dict[str, Any]:
    is_alone = len(judged.run.info.classes) == 1
    figures = whole if is_alone else group_figures(judged, judged.where("class", name), has_slo=bool(own.limits_s))
    attained = figures["slo"]["attainment"]
    met = None if attained is None or own.attainment is None else attained >= own.attainment - 1e-12
    limits_ms = {limit: round(seconds * 1e3, 6) for limit, seconds in own.limits_s.items()}
    return figures | {"slo": figures["slo"] | {"met": met, "target": own.attainment, "limits_ms": limits_ms}}


def _achieved_rate(sent: Any) -> float | None:
    return float((len(sent) - 1) / (sent.max() - sent.min())) if len(sent) > 1 and sent.max() > sent.min() else None


def _errors(judged: RequestMetrics) -> list[dict[str, Any]]:
    """Messages that differ only in their numbers, past the HTTP status, form one group."""
    failed = judged.table[judged.table["error"].notna()]
    kind = failed["error"].str[:9] + failed["error"].str[9:].str.replace(r"[0-9a-f-]*\d[0-9a-f-]*", "#", regex=True)
    groups = (
        failed.groupby([failed["outcome"], kind])["error"].agg(["first", "size"]).nlargest(_MAX_ERROR_GROUPS, "size")
    )
    return [{"outcome": key[0], "message": row["first"], "count": int(row["size"])} for key, row in groups.iterrows()]
