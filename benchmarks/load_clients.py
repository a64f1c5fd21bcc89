"""Our client and its peers, each told to send a constant rate of requests of 128 + 128 tokens to a loopback port."""

import json
import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from benchmarks.common import CBENCH

TOKENS = 128


@dataclass(frozen=True)
class Order:
    url: str
    model: str
    tokenizer: str  # a folder
    rate: float
    seconds: int
    folder: Path
    tokens: int = TOKENS

    @property
    def requests(self) -> int:
        return round(self.rate * self.seconds)


class Reported(NamedTuple):
    """TTFT is from the send."""

    ttft_p50_ms: float
    ttft_p99_ms: float
    tpot_p50_ms: float


Client = Callable[[Order], Reported]


def _run(order: Order, result: str, *command: object) -> Any:
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_DATASETS_OFFLINE": "1"}
    done = subprocess.run(
        list(map(str, command)), cwd=order.folder, env=os.environ | quiet, capture_output=True, text=True, timeout=300
    )
    if not (found := sorted(order.folder.glob(result))):
        raise RuntimeError(f"{command[0]} wrote no {result}:\n{done.stdout[-1500:]}{done.stderr[-1500:]}")
    return json.loads(found[0].read_text())


def cbench_words(order: Order) -> list[object]:
    lengths = (f"--set={kind}_tokens={order.tokens}" for kind in ("prompt", "output"))
    load = ("--rate", order.rate, "--requests", order.requests, "--set=arrival.process=constant", *lengths)
    return [*CBENCH, "run", "--url", order.url, *load, "--slo", "none", "--out", order.folder / "run"]


def ours(order: Order) -> Reported:
    latency = _run(order, "run/summary.json", *cbench_words(order))["latency_ms"]
    return Reported(latency["ttft_from_send"]["p50"], latency["ttft_from_send"]["p99"], latency["tpot"]["p50"])


def guidellm(program: Path, order: Order) -> Reported:
    options = {
        "--backend": f"kind=openai_http,target={order.url},model={order.model},request_format=/v1/completions",
        "--profile": f"kind=constant,rate={order.rate}",
        "--constraint": f"kind=max_requests,count={order.requests}",
        "--tokenizer": f"kind=huggingface_auto,model={order.tokenizer}",
        "--data": f"kind=synthetic_text,prompt_tokens={order.tokens},output_tokens={order.tokens}",
        "--output": "kind=json,path=result.json",
    }
    found = _run(
        order, "result.json", program, "run", "--disable-console", *(word for pair in options.items() for word in pair)
    )
    metrics = found["benchmarks"][0]["metrics"]
    ttft, tpot = (
        metrics[name]["successful"]["percentiles"] for name in ("time_to_first_token_ms", "inter_token_latency_ms")
    )
    return Reported(ttft["p50"], ttft["p99"], tpot["p50"])


def aiperf(program: Path, order: Order) -> Reported:
    """Without its two --no flags it would probe other local ports."""
    flags = (
        f"--url {order.url} --model {order.model} --tokenizer {order.tokenizer} --endpoint-type completions "
        f"--request-rate {order.rate} --arrival-pattern constant --request-count {order.requests} --isl {order.tokens} "
        f"--osl {order.tokens} --extra-inputs ignore_eos:true --use-server-token-count --artifact-dir . --ui none "
        "--streaming --no-gpu-telemetry --no-server-metrics"
    )
    found = _run(order, "profile_export_aiperf.json", program, "profile", *flags.split())
    return Reported(
        found["time_to_first_token"]["p50"], found["time_to_first_token"]["p99"], found["inter_token_latency"]["p50"]
    )


def inference_perf(program: Path, order: Order) -> Reported:
    length = {
        "min": order.tokens,
        "max": order.tokens,
        "mean": order.tokens,
        "std_dev": 0,
        "total_count": order.requests + 100,
    }
    config = {
        "load": {
            "type": "constant",
            "stages": [{"rate": order.rate, "duration": order.seconds}],
            "worker_max_concurrency": 2000,
        },
        "api": {"type": "completion", "streaming": True},
        "server": {"type": "vllm", "model_name": order.model, "base_url": order.url, "ignore_eos": True},
        "tokenizer": {"pretrained_model_name_or_path": order.tokenizer},
        "data": {"type": "random", "input_distribution": length, "output_distribution": dict(length)},
        "storage": {"local_storage": {"path": "."}},
    }
    (order.folder / "config.yaml").write_text(yaml.safe_dump(config))
    latency = _run(order, "summary_lifecycle_metrics.json", program, "--config_file", "config.yaml")["successes"][
        "latency"
    ]
    ttft, tpot = latency["time_to_first_token"], latency["time_per_output_token"]
    return Reported(1e3 * ttft["median"], 1e3 * ttft["p99"], 1e3 * tpot["median"])


PEERS = {"guidellm": guidellm, "aiperf": aiperf, "inference-perf": inference_perf}
