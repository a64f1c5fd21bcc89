"""A server's Prometheus metrics, under one set of names."""

import math
import re
from collections import defaultdict
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from cbench.harness.client.http.address import Address
from cbench.harness.client.http.fetch import fetch

_QUEUE_HISTOGRAMS = (
    "cbench_queue_seconds",
    "vllm_request_queue_time_seconds",
    "sglang_queue_time_seconds",
    "tgi_request_queue_duration",
    "trtllm_request_queue_time_seconds",
)
# For each metric, the series that servers report it in, with `:` written as `_`. The first that is present counts.
# Names with no prefix are NIM's. Hit rates that servers keep as gauges cannot be limited to a run, and are not read.
_SERIES = {
    "running": (
        "cbench_requests_running",
        "vllm_num_requests_running",
        "sglang_num_running_reqs",
        "llamacpp_requests_processing",
        "tgi_batch_current_size",
        "trtllm_num_requests_running",
        "nv_trt_llm_request_metrics{request_type=scheduled}",
        "num_requests_running",
    ),
    "waiting": (
        "cbench_requests_waiting",
        "vllm_num_requests_waiting",
        "sglang_num_queue_reqs",
        "llamacpp_requests_deferred",
        "tgi_queue_size",
        "trtllm_num_requests_waiting",
        "nv_trt_llm_request_metrics{request_type=waiting}",
        "nv_inference_pending_request_count",
        "dynamo_frontend_queued_requests",
        "num_requests_waiting",
    ),
    "in_flight": ("dynamo_frontend_inflight_requests",),
    "preemptions": (
        "cbench_preemptions_total",
        "vllm_num_preemptions_total",
        "sglang_num_retracted_requests_total",
        "num_preemptions_total",
    ),
    "kv_usage": (
        "cbench_kv_usage_ratio",
        "vllm_kv_cache_usage_perc",
        "vllm_gpu_cache_usage_perc",
        "sglang_token_usage",
        "trtllm_kv_cache_utilization",
        "nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type=fraction}",
        "gpu_cache_usage_perc",
    ),
    "prefix_hits": (
        "vllm_prefix_cache_hits_total",
        "vllm_gpu_prefix_cache_hits_total",
        "sglang_cached_tokens_total",
        "trtllm_kv_cache_reused_blocks_total",
    ),
    "offload_hits": ("sglang_cached_tokens_total{cache_source=host}",),
    "external_hits": ("vllm_external_prefix_cache_hits_total",),  # from its KV connector, and not among its other hits
    "prefix_queries": (
        "vllm_prefix_cache_queries_total",
        "vllm_gpu_prefix_cache_queries_total",
        "sglang_prompt_tokens_total",
    ),
    "prefix_misses": ("trtllm_kv_cache_missed_blocks_total",),
    "queue_sum": tuple(f"{name}_sum" for name in _QUEUE_HISTOGRAMS),
    "queue_count": tuple(f"{name}_count" for name in _QUEUE_HISTOGRAMS),
    "requests": (
        "cbench_requests_total",
        "vllm_request_success_total",
        "sglang_num_requests_total",
        "tgi_request_count",
        "trtllm_request_success_total",
        "dynamo_frontend_requests_total",
        "request_success_total",
    ),
    # A step that verifies one request's drafts. vLLM counts the tokens that it accepts, and SGLang all that it gives.
    "verifications": ("vllm_spec_decode_num_drafts_total", "sglang_spec_verify_calls_total"),
    "accepted_tokens": ("vllm_spec_decode_num_accepted_tokens_total",),
    "generated_tokens": ("sglang_generation_tokens_total",),
    "accepted_length": ("sglang_spec_accept_length",),  # of the latest steps, where a version has no such counter
    "process_start": ("process_start_time_seconds", "cbench_preemptions_created", "vllm_num_preemptions_created"),
}
_COUNTERS = ("preemptions", "prefix_hits", "prefix_queries", "queue_count", "requests")
_AVERAGED = ("kv_usage", "accepted_length", "process_start")  # over a server's engines; the rest are summed
_RANK_LABELS = ("tp_rank", "pp_rank", "moe_ep_rank")  # SGLang's ranks of one engine each report the same requests
_MAX_SERIES = 10_000

_NAMES = {series.partition("{")[0] for all_series in _SERIES.values() for series in all_series}
_WANTED_LINE = re.compile(rf"^(?:{'|'.join(name.replace('_', '[_:]', 1) for name in _NAMES)})[{{ \t].*", re.MULTILINE)


class MetricsUrl(NamedTuple):
    address: Address
    path: str

    def __str__(self) -> str:
        return self.address.origin + self.address.redact(self.path)


def scrape(url: MetricsUrl, model: str | None) -> dict[str, float]:
    """Raises OSError unless the server answers with HTTP 200."""
    status, body = fetch(url.address, url.path, timeout_s=2.0)
    if status != 200:
        raise ConnectionError(f"HTTP {status}")
    return parse_metrics(body.decode(errors="replace"), model)


def is_same_process(earlier: dict[str, float], later: dict[str, float]) -> bool:
    """False if the process has another start time, or a counter has fallen."""
    start = earlier.get("process_start", 0)
    if start and abs(later.get("process_start", start) - start) > 1e-6:
        return False
    return all(later[name] >= earlier[name] for name in _COUNTERS if name in earlier and name in later)


def parse_metrics(text: str, model: str | None = None) -> dict[str, float]:
    """Only the metrics that the server has. If it labels some series with `model`, other models' are left out."""
    samples: dict[str, list[Sample]] = defaultdict(list)
    # Parsing is slow, and nearly all of a page is histogram buckets that are not needed.
    for line in islice(_WANTED_LINE.finditer(text), _MAX_SERIES):
        with suppress(ValueError, IndexError):
            for family in text_string_to_metric_families(line[0]):
                for sample in family.samples:
                    if math.isfinite(sample.value) and sample.value >= 0:
                        samples[sample.name.replace(":", "_")].append(sample)
    metrics = {}
    for name, all_series in _SERIES.items():
        values = next(filter(None, (_values(series, samples, model) for series in all_series)), None)
        if values:
            metrics[name] = sum(values) / len(values) if name in _AVERAGED else float(sum(values))
    if "in_flight" in metrics:  # Dynamo counts a request as queued until its first token, and as in flight throughout
        metrics.setdefault("running", max(metrics.pop("in_flight") - metrics.get("waiting", 0), 0))
    if "external_hits" in metrics:
        metrics["offload_hits"] = metrics.pop("external_hits")
        metrics["prefix_hits"] = metrics.get("prefix_hits", 0) + metrics["offload_hits"]
    if "prefix_misses" in metrics:
        metrics["prefix_queries"] = metrics.pop("prefix_misses") + metrics.get("prefix_hits", 0)
    if "prefix_queries" in metrics:  # a labelled counter is absent until it first rises
        metrics.setdefault("prefix_hits", 0)
    if "generated_tokens" in metrics:
        metrics = {"verifications": 0, "first_tokens": metrics.get("requests", 0)} | metrics
    return metrics


def _values(series: str, samples: dict[str, list[Sample]], model: str | None) -> list[float]:
    """One value for each engine or label set, with nothing counted twice."""
    name, _, selector = series.removesuffix("}").partition("{")
    found = samples.get(name, [])
    if selector:
        label, value = selector.split("=")
        found = [sample for sample in found if sample.labels.get(label) == value]
    found = [s for s in found if model and model in (s.labels.get("model_name"), s.labels.get("model"))] or found
    if not name.endswith(("_total", "_sum", "_count")):  # SGLang has a total beside each priority's gauge
        found = [sample for sample in found if not sample.labels.get("priority")] or found
    by_engine: dict[frozenset[tuple[str, str]], float] = {}
    for sample in found:
        key = frozenset(item for item in sample.labels.items() if item[0] not in _RANK_LABELS)
        by_engine[key] = max(sample.value, by_engine.get(key, 0))
    return list(by_engine.values())
