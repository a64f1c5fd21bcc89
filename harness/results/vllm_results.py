"""The result file of `vllm bench serve`: reads one as runs, and computes one from a run."""

import json
import re
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from cbench.harness.arrays import Floats, fill_unknown, is_given
from cbench.harness.errors import BadInput
from cbench.harness.formatting import pluralize
from cbench.harness.results.config import Contract, RunConfig, TargetConfig
from cbench.harness.results.folder import ClassInfo, RunInfo, RunWarning
from cbench.harness.results.records import Record, RecordBatch
from cbench.harness.results.run import Run, run_from_batches
from cbench.harness.workload.spec.units import MAX_SECONDS, MAX_TOKENS
from cbench.harness.workload.spec.workload import DEFAULT_CLASS
from cbench.harness.workload.traces.encoding import open_text

_NEXT_VALUE = re.compile(r"\S")
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=MAX_SECONDS)]
_Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]


class _Result(msgspec.Struct):
    duration: _Seconds
    input_lens: list[_Tokens]
    output_lens: list[_Tokens]
    ttfts: list[_Seconds]
    itls: list[list[_Seconds]]
    errors: list[str | None] = []
    generated_texts: list[str | None] = []
    start_times: list[Annotated[float, msgspec.Meta(ge=0, le=1e12)]] = []
    model_id: str | None = None
    request_rate: float | str | None = None
    burstiness: float | None = None
    max_concurrency: int | None = None

    def __post_init__(self) -> None:
        required = (self.input_lens, self.output_lens, self.itls)
        optional = (self.errors, self.generated_texts, self.start_times)
        sizes = {len(values) for values in required} | {len(values) for values in optional if values}
        if not self.ttfts or sizes != {len(self.ttfts)}:
            raise ValueError("its lists are empty or differ in length")

    @property
    def settings(self) -> tuple[object, ...]:
        return self.model_id, self.request_rate, self.burstiness, self.max_concurrency, self.input_lens


def read_vllm_results(path: Path) -> list[Run]:
    """A file from `--append-result` gives its last result and the earlier ones that have the same settings."""
    try:
        with open_text(path) as file:
            documents = list(_json_documents(file.read()))
        detailed = [document for document in documents if isinstance(document, dict) and "ttfts" in document]
        results = msgspec.convert(detailed or documents[-1:] or [{}], list[_Result], strict=False)
    except (ValueError, RecursionError) as error:
        raise BadInput(
            f"{path} is neither a run folder nor a detailed result of vllm bench serve ({error}); "
            "write one with --save-result --save-detailed"
        ) from error
    runs = [_as_run(result, path.stem) for result in results if result.settings == results[-1].settings]
    if len(runs) < len(documents):
        left_out = pluralize(len(documents) - len(runs), "result")
        message = f"{path.name}: left out {left_out} with no details, or with other settings than the last one."
        runs[-1].info.warnings.append(RunWarning("results_left_out", message))
    return runs


def _json_documents(text: str) -> Iterator[object]:
    """Python's decoder, unlike msgspec's, takes the Infinity and NaN that vLLM writes."""
    decoder, start = json.JSONDecoder(), _NEXT_VALUE.search(text)
    while start:
        document, end = decoder.raw_decode(text, start.start())
        yield document
        start = _NEXT_VALUE.search(text, end)


def _as_run(result: _Result, name: str) -> Run:
    if result.start_times:
        starts = np.array(result.start_times) - min(result.start_times)
    else:  # older files have none; these keep the order and the duration
        latest = result.duration - np.array(result.ttfts) - [sum(gaps) for gaps in result.itls]
        starts = np.minimum(np.linspace(0, latest[-1], len(latest)), latest)
    contract: Contract = {
        "target": "vllm bench serve",
        "simulated": False,
        "model": result.model_id,
        "arrival_process": f"rate {result.request_rate}",
        "burstiness": result.burstiness**-0.5 if result.burstiness and result.burstiness > 0 else None,
        "concurrency": result.max_concurrency,
        "timed_from": "the send",
    }
    info = RunInfo(
        name=name,
        started="",
        status="complete",
        config=RunConfig(target=TargetConfig(kind="vllm bench serve", model=result.model_id)),
        contract=contract,
        classes={DEFAULT_CLASS: ClassInfo()},
    )
    records = [_record(result, index, max(start, 0.0)) for index, start in enumerate(starts.tolist())]
    return run_from_batches(info, [RecordBatch(result.duration, records)])


def _record(result: _Result, index: int, start: float) -> Record:
    record = Record(DEFAULT_CLASS, index, 0, start, start, None, result.output_lens[index], sent_s=start)
    record.prompt_tokens = result.input_lens[index]
    record.error = (result.errors[index] or None) if result.errors else None
    if record.error or not result.output_lens[index]:
        record.outcome = "error"
        return record
    times = start + np.cumsum([result.ttfts[index], *result.itls[index]])
    record.outcome, record.output_tokens, record.ended_s = "ok", result.output_lens[index], float(times[-1])
    record.first_answer_s = float(times[0])
    record.event_times, record.event_tokens = times.tobytes(), np.ones(len(times), np.int32).tobytes()
    if result.generated_texts:
        text = (result.generated_texts[index] or "").encode(errors="replace")
        record.reply_digest = blake2b(text, digest_size=8).hexdigest()
    return record


def vllm_metrics(run: Run, names: Sequence[str], percentiles: Sequence[float], *, detailed: bool) -> dict[str, object]:
    """The measured part of vLLM's result, by vLLM's definitions: latencies count from the send."""
    requests, events = run.requests, run.events
    ok = (requests["outcome"] == "ok") & (events.counts > 0)
    sent, scheduled = requests["sent_s"], requests["scheduled_s"]
    inputs = np.nan_to_num(fill_unknown(requests["prompt_tokens"], requests["asked_prompt_tokens"])).astype(int)
    outputs = np.where(ok, requests["output_tokens"], 0)
    ttft, e2el = (np.where(ok, requests[column] - sent, 0.0) for column in ("first_token_s", "last_token_s"))
    tpot = (e2el - ttft) / np.maximum(outputs - 1, 1)
    itls = [np.diff(times) for times in np.split(events.times, events.starts[1:-1])]
    queued = np.nan_to_num(sent - scheduled)
    samples = {
        "ttft": ttft[ok],
        "tpot": tpot[outputs > 1],
        "itl": np.concatenate([[], *(gaps for gaps, is_ok in zip(itls, ok, strict=True) if is_ok)]),
        "e2el": e2el[ok],
        "client_queue_time": queued[ok],
        "e2el_including_client_queue": (e2el + queued)[ok],
    }

    good, has_limits = ok.copy(), False
    for class_name, info in run.info.classes.items():
        for name, values in (("ttft", ttft), ("tpot", tpot), ("e2e", e2el)):
            if name in info.limits_s:
                good &= (requests["class"] != class_name) | (values <= info.limits_s[name])
                has_limits = True
    duration = max(float(np.nanmax(requests["ended_s"], initial=0)), 1e-9)
    total_input, total_output = int(inputs[ok].sum()), int(outputs.sum())
    result: dict[str, object] = {
        "duration": duration,
        "completed": int(ok.sum()),
        "failed": int((~ok).sum()),
        "total_input_tokens": total_input,
        "total_output_tokens": total_output,
        "request_throughput": ok.sum() / duration,
        "request_goodput": good.sum() / duration if has_limits else None,
        "output_throughput": total_output / duration,
        "total_token_throughput": (total_input + total_output) / duration,
        "max_output_tokens_per_s": float(np.bincount(events.times.astype(int).clip(0), events.tokens, 1).max()),
        "max_concurrent_requests": _peak_in_one_second(sent[ok], (sent + e2el)[ok]),
    }
    if not run.info.config.target.generates:  # as in vLLM, where embeddings have only an E2E
        result = {key: value for key, value in result.items() if "output" not in key}
        names = [name for name in names if name not in ("ttft", "tpot", "itl")] or ["e2el"]
    if detailed:
        result |= {
            "input_lens": inputs.tolist(),
            "output_lens": outputs.tolist(),
            "ttfts": ttft.tolist(),
            "itls": [gaps.tolist() for gaps in itls],
            "latencies": e2el.tolist(),
            "start_times": np.where(np.isnan(sent), scheduled, sent).tolist(),
            "queue_times": queued.tolist(),
            "errors": np.where(
                ok, "", np.where(is_given(requests["error"]), requests["error"], requests["outcome"])
            ).tolist(),
        }
    for name in names:
        values_ms = samples[name] * 1e3 if len(samples[name]) else np.zeros(1)
        statistics = {"mean": values_ms.mean(), "median": np.median(values_ms), "std": values_ms.std()}
        statistics |= {f"p{percentile:g}": np.percentile(values_ms, percentile) for percentile in percentiles}
        result |= {f"{statistic}_{name}_ms": float(value) for statistic, value in statistics.items()}
    return result


def _peak_in_one_second(starts: Floats, ends: Floats) -> int:
    """vLLM's peak concurrency: the most requests that were in flight at some time within one whole second."""
    first, last = starts.astype(int).clip(0), ends.astype(int).clip(0)
    size = int(last.max(initial=0)) + 2
    return int((np.bincount(first, minlength=size) - np.bincount(last + 1, minlength=size)).cumsum().max())
