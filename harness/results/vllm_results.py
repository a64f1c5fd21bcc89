"""Reads the file that `vllm bench serve --save-result --save-detailed` writes, as a run."""

from hashlib import blake2b
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from cbench.harness.errors import BadInput
from cbench.harness.results.config import Contract, RunConfig, TargetConfig
from cbench.harness.results.folder import ClassInfo, RunInfo
from cbench.harness.results.records import Record, RecordBatch
from cbench.harness.results.run import Run, run_from_batches
from cbench.harness.workload.spec.workload import DEFAULT_CLASS


class _Results(msgspec.Struct):
    duration: float
    input_lens: list[int]
    output_lens: list[int]
    ttfts: list[float]
    itls: list[list[float]]
    errors: list[str | None] = []
    generated_texts: list[str] = []
    start_times: list[float] = []
    model_id: str | None = None
    request_rate: Any = None
    burstiness: float | None = None
    max_concurrency: int | None = None


def read_vllm_results(path: Path) -> Run:
    try:
        found = msgspec.json.decode(path.read_bytes().replace(b": Infinity", b': "inf"'), type=_Results)
        lists: tuple[list[Any], ...] = (
            found.input_lens,
            found.output_lens,
            found.itls,
            found.errors,
            found.generated_texts,
            found.start_times,
        )
        if not found.ttfts or any(len(own) != len(found.ttfts) for own in (*lists[:3], *filter(None, lists[3:]))):
            raise ValueError("its lists are empty or differ in length")
    except (OSError, ValueError) as error:
        raise BadInput(
            f"{path} is neither a run folder nor a detailed result of vllm bench serve ({error}); "
            "write one with --save-result --save-detailed"
        ) from error
    latencies = np.array([ttft + sum(gaps) for ttft, gaps in zip(found.ttfts, found.itls, strict=True)])
    if found.start_times:
        starts = np.array(found.start_times) - min(found.start_times)
    else:  # older files have none; these keep the order and the duration
        starts = np.minimum(np.linspace(0, found.duration - latencies[-1], len(latencies)), found.duration - latencies)
    contract: Contract = {
        "target": "vllm bench serve",
        "simulated": False,
        "model": found.model_id,
        "arrival_process": f"rate {found.request_rate}",
        "burstiness": found.burstiness and found.burstiness**-0.5,
        "concurrency": found.max_concurrency,
        "timed_from": "the send",
    }
    info = RunInfo(
        name=path.stem,
        started="",
        status="complete",
        config=RunConfig(target=TargetConfig(kind="vllm bench serve", model=found.model_id)),
        contract=contract,
        classes={DEFAULT_CLASS: ClassInfo()},
    )
    records = [_record(found, index, max(start, 0.0)) for index, start in enumerate(starts.tolist())]
    return run_from_batches(info, [RecordBatch(found.duration, records)])


def _record(found: _Results, index: int, start: float) -> Record:
    record = Record(DEFAULT_CLASS, index, 0, start, start, None, found.output_lens[index], sent_s=start)
    record.prompt_tokens, record.error = found.input_lens[index], found.errors[index] or None if found.errors else None
    if record.error or not found.output_lens[index]:
        record.outcome = "error"
        return record
    times = start + np.cumsum([found.ttfts[index], *found.itls[index]])
    record.outcome, record.output_tokens, record.ended_s = "ok", found.output_lens[index], float(times[-1])
    record.event_times, record.event_tokens = times.tobytes(), np.ones(len(times), np.int32).tobytes()
    if found.generated_texts:
        record.reply_digest = blake2b(found.generated_texts[index].encode(), digest_size=8).hexdigest()
    return record
