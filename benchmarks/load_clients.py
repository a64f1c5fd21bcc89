"""Commands that make cbench and its peers send requests at a constant rate to a loopback port."""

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
class Load:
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
    itl_p50_ms: float | None = None


Client = Callable[[Load], Reported]


def run_client(load: Load, result: str, *command: object) -> Any:
    """Runs the command in the load's folder, and returns the JSON file that it wrote."""
    offline = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_DATASETS_OFFLINE": "1"}
    done = subprocess.run(
        list(map(str, command)), cwd=load.folder, env=os.environ | offline, capture_output=True, text=True, timeout=300
    )
    if not (found := sorted(load.folder.glob(result))):
        raise RuntimeError(f"{command[0]} wrote no {result}:\n{done.stdout[-1500:]}{done.stderr[-1500:]}")
    return json.loads(found[0].read_text())


def cbench_command(load: Load) -> list[object]:
    lengths = (f"--set={kind}_tokens={load.tokens}" for kind in ("prompt", "output"))
    flags = ("--rate", load.rate, "--requests", load.requests, "--set=arrival.process=constant", *lengths)
    return [*CBENCH, "run", "--url", load.url, *flags, "--slo", "none", "--out", load.folder / "run"]


def cbench_checkout(checkout: Path, load: Load, api: str = "completions") -> Reported:
    command = ("env", f"PYTHONPATH={checkout.resolve()}", *cbench_command(load), "--api", api)
    latency = run_client(load, "run/summary.json", *command)["latency_ms"]
    ttft = latency["ttft_from_send"]
    return Reported(ttft["p50"], ttft["p99"], latency["tpot"]["p50"], latency["itl"]["p50"])


def vllm_flags(load: Load) -> list[str]:
    """A `vllm bench serve` line, which `cbench run` also takes."""
    return (
        f"--backend openai --base-url {load.url} --model {load.model} --tokenizer {load.tokenizer} "
        f"--dataset-name random --random-input-len {load.tokens} --random-output-len {load.tokens} "
        f"--num-prompts {load.requests} --request-rate {load.rate} --burstiness inf --ignore-eos --disable-tqdm "
        "--save-result --result-filename result.json"
    ).split()


def vllm_rs(program: Path, load: Load) -> Reported:
    found = run_client(load, "result.json", program, "bench", "serve", *vllm_flags(load), "--prompt-token-ids")
    return Reported(found["median_ttft_ms"], found["p99_ttft_ms"], found["median_tpot_ms"], found["median_itl_ms"])


def guidellm(program: Path, load: Load) -> Reported:
    options = {
        "--backend": f"kind=openai_http,target={load.url},model={load.model},request_format=/v1/completions",
        "--profile": f"kind=constant,rate={load.rate}",
        "--constraint": f"kind=max_requests,count={load.requests}",
        "--tokenizer": f"kind=huggingface_auto,model={load.tokenizer}",
        "--data": f"kind=synthetic_text,prompt_tokens={load.tokens},output_tokens={load.tokens}",
        "--output": "kind=json,path=result.json",
    }
    found = run_client(
        load, "result.json", program, "run", "--disable-console", *(word for pair in options.items() for word in pair)
    )
    metrics = found["benchmarks"][0]["metrics"]
    ttft, tpot = (
        metrics[name]["successful"]["percentiles"] for name in ("time_to_first_token_ms", "inter_token_latency_ms")
    )
    return Reported(ttft["p50"], ttft["p99"], tpot["p50"])


def aiperf(program: Path, load: Load) -> Reported:
    """Without its two --no flags it would probe other local ports."""
    flags = (
        f"--url {load.url} --model {load.model} --tokenizer {load.tokenizer} --endpoint-type completions "
        f"--request-rate {load.rate} --arrival-pattern constant --request-count {load.requests} --isl {load.tokens} "
        f"--osl {load.tokens} --extra-inputs ignore_eos:true --use-server-token-count --artifact-dir . --ui none "
        "--streaming --no-gpu-telemetry --no-server-metrics"
    )
    found = run_client(load, "profile_export_aiperf.json", program, "profile", *flags.split())
    return Reported(
        found["time_to_first_token"]["p50"], found["time_to_first_token"]["p99"], found["inter_token_latency"]["p50"]
    )


def inference_perf(program: Path, load: Load) -> Reported:
    length = {
        "min": load.tokens,
        "max": load.tokens,
        "mean": load.tokens,
        "std_dev": 0,
        "total_count": load.requests + 100,
    }
    config = {
        "load": {
            "type": "constant",
            "stages": [{"rate": load.rate, "duration": load.seconds}],
            "worker_max_concurrency": 2000,
        },
        "api": {"type": "completion", "streaming": True},
        "server": {"type": "vllm", "model_name": load.model, "base_url": load.url, "ignore_eos": True},
        "tokenizer": {"pretrained_model_name_or_path": load.tokenizer},
        "data": {"type": "random", "input_distribution": length, "output_distribution": dict(length)},
        "storage": {"local_storage": {"path": "."}},
    }
    (load.folder / "config.yaml").write_text(yaml.safe_dump(config))
    latency = run_client(load, "summary_lifecycle_metrics.json", program, "--config_file", "config.yaml")["successes"][
        "latency"
    ]
    ttft, tpot = latency["time_to_first_token"], latency["time_per_output_token"]
    return Reported(1e3 * ttft["median"], 1e3 * ttft["p99"], 1e3 * tpot["median"])


PEERS = {"vllm-rs": vllm_rs, "guidellm": guidellm, "aiperf": aiperf, "inference-perf": inference_perf}
