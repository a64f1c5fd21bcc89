"""What `vllm bench serve` does around a run: the ready check, warm-up requests and its result file."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from cbench.harness.errors import BadInput, CbenchError
from cbench.harness.formatting import pluralize
from cbench.harness.options.study import StudyOptions
from cbench.harness.results.folder import write_text
from cbench.harness.running.measure import RunSpec
from cbench.harness.targets.base import Target
from cbench.harness.targets.bursts import burst, run_burst
from cbench.harness.targets.choice import TargetChoice

_METRICS = ("ttft", "tpot", "itl", "e2el", "client_queue_time", "e2el_including_client_queue")
_MAX_WARMUP_S = 600.0
_RETRY_S = 1.0


@dataclass(frozen=True)
class ResultFlags:
    """Checked before the run, so that a mistake in them does not waste it."""

    metrics: list[str]
    percentiles: list[float]
    metadata: dict[str, str]


def result_flags(options: StudyOptions) -> ResultFlags:
    vllm = options.vllm
    metrics = [name.strip() for name in (vllm.percentile_metrics or "ttft,tpot,itl").split(",")]
    if not set(metrics) <= set(_METRICS):
        raise BadInput(f"--percentile-metrics {vllm.percentile_metrics}: choose from {', '.join(_METRICS)}")
    texts = [text.strip() for text in (vllm.metric_percentiles or "99").split(",")]
    if not all(text.replace(".", "", 1).isdecimal() and float(text) <= 100 for text in texts):
        raise BadInput(f"--metric-percentiles {vllm.metric_percentiles}: write numbers up to 100, like 50,90,99.9")
    pairs = [item.partition("=") for item in vllm.metadata or ()]
    if not all(equals for _, equals, _ in pairs):
        raise BadInput("--metadata: write KEY=VALUE, like --metadata version=0.3.3 tp=1")
    return ResultFlags(metrics, list(map(float, texts)), {key.strip(): value.strip() for key, _, value in pairs})


def wait_until_ready(choice: TargetChoice, spec: RunSpec, timeout_s: float) -> None:
    """Returns once the server has served a request."""
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            with choice.open(spec.workload, lambda _: None) as target:
                target.prepare(spec.schedule)
            return
        except CbenchError as error:
            if isinstance(error, BadInput) or time.monotonic() > deadline:
                raise
        time.sleep(_RETRY_S)


def warm_up(target: Target, spec: RunSpec, count: int, concurrency: int | None, log: Callable[[str], None]) -> None:
    """Sends requests as long as the run's first, and waits for them. Their prompts are not the run's."""
    log(f"Warming up with {pluralize(count, 'request')}…")
    prompts, outputs = spec.schedule.lengths()
    users, like = min(concurrency or count, count), spec.schedule.measured[0]
    schedule = burst([int(prompts[0])] * count, [int(outputs[0])] * count, users=users, like=like)
    run_burst(target, schedule, _MAX_WARMUP_S).succeeded("the warm-up")


def report_like_vllm(
    typed: StudyOptions, flags: ResultFlags, spec: RunSpec, folder: Path, log: Callable[[str], None]
) -> None:
    """Prints the percentiles that were asked for, and writes the result file. `typed` is as yet untranslated."""
    vllm = typed.vllm
    saves = vllm.save_result or vllm.append_result
    if not (saves or vllm.percentile_metrics or vllm.metric_percentiles):
        return
    from cbench.harness.results.run import read_run  # it imports pyarrow, which loads only after the timed part
    from cbench.harness.results.vllm_results import vllm_metrics

    run = read_run(folder)
    if not run.requests:
        return
    metrics = vllm_metrics(run, flags.metrics, flags.percentiles, detailed=vllm.save_detailed)
    if vllm.percentile_metrics or vllm.metric_percentiles:
        for name in (name for name in _METRICS if f"mean_{name}_ms" in metrics):
            values = (f"p{p:g} {metrics[f'p{p:g}_{name}_ms']:,.2f} ms" for p in flags.percentiles)
            log(f"{name}, as vLLM defines it: {', '.join(values)}")
    if not saves:
        return

    date, backend = f"{datetime.now():%Y%m%d-%H%M%S}", vllm.backend or "openai"
    model = str(typed.settings.get("model") or run.info.config.target.model or "model")
    rate = spec.workload.total_rate or math.inf
    settings = {
        "date": date,
        "endpoint_type": backend,
        "backend": backend,
        "label": vllm.label,
        "model_id": model,
        "tokenizer_id": typed.target.tokenizer or model,
        "num_prompts": len(run.requests),
        **flags.metadata,
        "request_rate": "inf" if rate == math.inf else rate,
        "burstiness": vllm.burstiness or 1.0,
        "max_concurrency": vllm.max_concurrency,
        **({"simulated": True} if run.info.config.target.simulated else {}),
    }
    concurrency = f"-concurrency{vllm.max_concurrency}" if vllm.max_concurrency else ""
    usual_name = f"{vllm.label or backend}-{rate}qps{concurrency}-{model.rstrip('/').rpartition('/')[2]}-{date}.json"
    path = Path(vllm.result_dir or "", vllm.result_filename or usual_name.replace("/", "-"))
    if folder.name.startswith("repeat-") and folder != typed.out and not vllm.append_result:
        path = path.with_stem(f"{path.stem}-{folder.name}")
    path.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps(settings | metrics)
    if vllm.append_result and path.exists() and path.stat().st_size:
        with path.open("a", encoding="utf-8") as file:
            file.write(f"\n{text}")
    else:
        write_text(path, text)
    log(f"Wrote {path}")
