"""A server's Prometheus metrics, under one set of names."""

import math
from collections import defaultdict
from contextlib import suppress

# For each figure, the names that servers give it, with `:` written as `_`. The first that is present counts.
_NAMES = {
    "running": "cbench_requests_running vllm_num_requests_running sglang_num_running_reqs "
    "llamacpp_requests_processing tgi_batch_current_size trtllm_num_requests_running",
    "waiting": "cbench_requests_waiting vllm_num_requests_waiting sglang_num_queue_reqs "
    "llamacpp_requests_deferred tgi_queue_size trtllm_num_requests_waiting",
    "preemptions": "cbench_preemptions_total vllm_num_preemptions_total sglang_num_retracted_requests_total",
    "kv_usage": "cbench_kv_usage_ratio vllm_kv_cache_usage_perc vllm_gpu_cache_usage_perc sglang_token_usage "
    "trtllm_kv_cache_utilization",
    "prefix_hits": "vllm_prefix_cache_hits_total vllm_gpu_prefix_cache_hits_total",
    "prefix_queries": "vllm_prefix_cache_queries_total vllm_gpu_prefix_cache_queries_total",
    "prefix_hit_rate": "sglang_cache_hit_rate trtllm_kv_cache_hit_rate",
}
_QUEUE_HISTOGRAMS = (
    "cbench_queue_seconds vllm_request_queue_time_seconds sglang_queue_time_seconds tgi_request_queue_duration "
    "trtllm_request_queue_time_seconds"
)
_NAMES |= {f"queue_{part}": " ".join(f"{n}_{part}" for n in _QUEUE_HISTOGRAMS.split()) for part in ("sum", "count")}
_SHARES = ("kv_usage", "prefix_hit_rate")  # averaged over a server's label sets; the rest are summed
_WANTED = set(" ".join(_NAMES.values()).split())


def parse_metrics(text: str) -> dict[str, float]:
    """Only the figures that the server gives."""
    values: dict[str, list[float]] = defaultdict(list)
    for line in text.splitlines():
        name = line.partition("{")[0].partition(" ")[0]
        if name.replace(":", "_") in _WANTED:
            with suppress(ValueError, IndexError):
                value = float(line[max(line.rfind("}") + 1, len(name)) :].split()[0])
                values[name.replace(":", "_")] += [value] if math.isfinite(value) else []
    figures = {}
    for figure, names in _NAMES.items():
        if found := next((values[name] for name in names.split() if values[name]), None):
            figures[figure] = sum(found) / (len(found) if figure in _SHARES else 1)
    return figures
