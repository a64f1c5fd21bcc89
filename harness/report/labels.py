"""The names that reports give to limits, latencies and runs."""

from collections.abc import Iterable
from datetime import datetime

from cbench.harness.metrics import HEADLINE_LATENCIES, LATENCIES, METRICS, OUTPUT_LATENCIES
from cbench.harness.results.config import RunConfig

_MAX_NAMED = 4


def tail_percentile(latency: str) -> str:
    """The percentile that stands for a latency where there is room for only one."""
    return "p99" if LATENCIES[latency].per_event else "p95"


def tail_label(latency: str) -> str:
    return f"{LATENCIES[latency].label} {tail_percentile(latency)}"


def limit_label(limit: str) -> str:
    """For a name such as ttft, p99_ttft or queue_growth."""
    if limit in LATENCIES:
        return LATENCIES[limit].label
    percentile, _, latency = limit.partition("_")
    return f"{LATENCIES[latency].label} {percentile}" if latency in LATENCIES else limit.replace("_", " ")


def column_latencies(limits: Iterable[str], *, generates: bool) -> list[str]:
    """The latencies of tables with a row for each class or point: all headline ones but the server's queue time."""
    limited = {limit if limit in LATENCIES else limit.partition("_")[2] for limit in limits}
    usual = set(HEADLINE_LATENCIES) - {"queue", *(() if generates else OUTPUT_LATENCIES)}
    return [name for name in LATENCIES if name in limited | usual]


def format_date(iso: str) -> str:
    return f"{datetime.fromisoformat(iso):%Y-%m-%d %H:%M %Z}".strip()


def format_tags(tags: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in tags.items())


def workload_title(name: str, config: RunConfig | None) -> str:
    return (config and config.workload_title) or name


def metric_label(name: str) -> str:
    """For a metric, which may follow its class and a dot."""
    traffic_class, _, metric = name.rpartition(".")
    text = METRICS[metric].label if metric in METRICS else metric.replace("slo", "the SLO").replace("_", " ")
    return f"{text} of {traffic_class}" if traffic_class else text


def load_unit(search: str, arrivals_per_s: float | None, requests_per_s: float | None) -> str:
    if search == "concurrency":
        return "concurrent users"
    return "sessions/s" if arrivals_per_s and (requests_per_s or 0) > 1.05 * arrivals_per_s else "requests/s"


def some_of(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more
