"""Files as other tools write them: nested logs, prefix groups, ids that are words, and plain text."""

import json

import pandas as pd
import pytest

from cbench.harness.workload.schedule.build import build_schedule
from cbench.harness.workload.spec.files import workload_from

EPOCH = 1_750_000_000
ROWS = [(0, 640, 5, 0), (2, 1280, 60, 640), (5, 1920, 7, 1280)]  # seconds, prompt, output and cached tokens


def chat(t, prompt, output, cached):
    usage = {"prompt_tokens": prompt, "completion_tokens": output, "prompt_tokens_details": {"cached_tokens": cached}}
    choices = [{"message": {"role": "assistant", "content": "Hi"}}]
    return {"id": "c", "object": "chat.completion", "created": EPOCH + t, "choices": choices, "usage": usage}


def response(t, prompt, output, cached):
    usage = {"input_tokens": prompt, "output_tokens": output, "input_tokens_details": {"cached_tokens": cached}}
    settings = {"text": {"format": {"type": "text"}}, "prompt": None, "max_output_tokens": 4096, "output": []}
    return {"created_at": EPOCH + t, **settings, "usage": usage}


def gateway(t, prompt, output, cached):
    counts = {"prompt_tokens": prompt, "completion_tokens": output}
    return {"startTime": f"2025-06-15T10:00:0{t}Z", **counts, "metadata": {"usage": {"cached_tokens": cached}}}


def flat(t, prompt, output, cached):
    counts = {"input_tokens": prompt, "output_tokens": output, "cached_tokens": cached}
    return {"timestamp_start_unix_ms": 1000 * t + 100, **counts}


CONTAINERS = {
    "lines": lambda rows, path: path.write_text("\n".join(map(json.dumps, rows))),
    "array": lambda rows, path: path.write_text(json.dumps(rows, indent=1)),
    "wrapped": lambda rows, path: path.write_text(json.dumps({"tags": [{"a": 1}], "page": {"data": rows}})),
    "wrapped on many lines": lambda rows, path: path.write_text(json.dumps({"total": 3, "data": rows}, indent=2)),
    "parquet": lambda rows, path: pd.DataFrame(rows).to_parquet(path),
    "csv": lambda rows, path: pd.json_normalize(rows).dropna(axis=1, how="all").to_csv(path, index=False),
}


def replayed(cbench, path, *flags):
    return cbench.into_folder("run", "--workload", path, "--simulate", cbench.profile(), *flags)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("make", [chat, response, gateway, flat])
def test_a_log_gives_its_times_lengths_and_reuse_wherever_they_are(tmp_path, make, container):
    CONTAINERS[container]([make(*row) for row in ROWS], path := tmp_path / "log")
    [stream] = build_schedule(workload_from({"trace": {"path": str(path)}}, "test")).measured
    found = zip(
        stream.arrivals, stream.prompt_tokens, stream.output_tokens, stream.segments.repeated_tokens, strict=True
    )
    assert list(found) == ROWS


def test_a_dataset_is_not_replayed_at_the_dates_when_it_was_written(cbench):
    rows = [{"prompt": "some words", "created_at": EPOCH + 86_400 * day**3} for day in range(4)]
    CONTAINERS["lines"](rows, path := cbench.home / "prompts.jsonl")
    assert "created_at" in replayed(cbench, path, "--rate", 5, "--output-len", 2).warnings["trace"]


@pytest.mark.parametrize("groups", [("a", "b", "a", "", "a"), (7, 8, 7, None, 7)])
def test_a_prefix_group_is_shared_and_comes_before_the_input(cbench, groups):
    lengths = (64, 64, 64, 0, 32)
    rows = [
        {"arrival_time_us": 10**6 * n, "prefix_group": group, "prefix_length": length}
        | {"input_tokens": 40, "output_tokens": 2}
        for n, (group, length) in enumerate(zip(groups, lengths, strict=True))
    ]
    for container in ("lines", "csv"):
        CONTAINERS[container](rows, path := cbench.home / container)
        found = replayed(cbench, path).requests
        assert found["prompt_tokens"].tolist() == [104, 104, 104, 40, 72]
        assert found["cached_tokens"].tolist() == [0, 0, 64, 0, 32] and found["scheduled_s"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("container", ["lines", "csv"])
def test_block_ids_may_be_words(cbench, container):
    ids = [["a1", "b2"], ["a1", "c2"], ["b1", "c2"]]
    rows = [{"timestamp": 1000 * n, "input_length": 1024, "output_length": 2, "hash_ids": ids[n]} for n in range(3)]
    CONTAINERS[container](rows, path := cbench.home / "trace")
    assert replayed(cbench, path).requests["cached_tokens"].tolist() == [0, 512, 0]


def test_a_text_file_has_a_prompt_on_each_line_unless_it_has_a_header(cbench):
    def texts(content):
        (path := cbench.home / "prompts.txt").write_text(content)
        workload = {"trace": {"path": str(path), "rate": 1}, "output_tokens": 2}
        return build_schedule(workload_from(workload, "test")).measured[0].texts

    prompts = ["Hello, who are you?", "Question, please; then answer", '[INST] Say "hi", twice', "2 + 2"]
    assert texts("\r\n\r\n".join(prompts)) == prompts
    assert texts("prompt\none thing\nanother") == ["one thing", "another"]
    assert texts("My trace\ntimestamp,input_length\n0.5,10\n1.5,20") is None


def test_a_nested_key_does_not_displace_a_plain_column(tmp_path):
    extras = {"input_tokens": 9, "timestamp": 77, "time_ms": 5}
    rows = [{"arrival_s": t, "prompt_length": 100, "output_len": 2, "debug": extras} for t in (0, 3)]
    CONTAINERS["lines"](rows, path := tmp_path / "log")
    [stream] = build_schedule(workload_from({"trace": {"path": str(path)}}, "test")).measured
    assert (stream.arrivals.tolist(), stream.prompt_tokens.tolist()) == ([0, 3], [100, 100])
