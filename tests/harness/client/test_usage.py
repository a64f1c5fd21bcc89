"""Token counts from a server are used only where they are possible."""

import json
import random

import msgspec
import numpy as np
import pytest

from cbench.harness.client.protocol.apis.completions import Completion
from cbench.harness.results.records import Record, RecordBatch
from tests.support.mock_server import DONE, token, usage

ODD_VALUES = [
    *("null", "true", "false", "0", "-1", "-5", "2.5", "3.0", "1e30", "1e999", "NaN", "-Infinity", '""', '"7"', '"x"'),
    *(str(2**31 - 1), str(2**31), str(2**63), str(2**64 - 1), str(10**30), "9" * 5000, "[]", "[1]", "{}", '{"a": 1}'),
]
VALID = {
    "usage": {
        "prompt_tokens": 16,
        "completion_tokens": 3,
        "prompt_tokens_details": {"cached_tokens": 8},
        "completion_tokens_details": {"reasoning_tokens": 0},
    },
    "timings": {"predicted_n": 3, "cache_n": 8},
    "metrics": {"queue_time_ms": 1},
    "cbench": {"preemptions": 0, "queue_s": 0.001, "preempted_at_s": []},
}


def read(*events):
    response, record = Completion(), Record("c", 0, 0, 0, 0, 16, 3)
    for time, data in enumerate(events):
        response.add_event(b"", data.removeprefix(b"data: "), time)
    response.fill(record)
    return response, record


def with_odd_values(value, draw):
    if draw.random() < 0.15:
        return draw.choice(ODD_VALUES)
    if isinstance(value, dict):
        return "{" + ",".join(f'"{key}": {with_odd_values(item, draw)}' for key, item in value.items()) + "}"
    return json.dumps(value)


def test_any_json_value_in_a_count_leaves_a_valid_record():
    draw = random.Random(0)
    for _ in range(1500):
        fields = ",".join(f'"{key}": {with_odd_values(value, draw)}' for key, value in VALID.items())
        choice = '{"text": "c", "finish_reason": "length"}'
        last = (
            [f'{{"choices": [{choice}], {fields}}}']
            if draw.random() < 0.5
            else [f'{{"choices": [{choice}]}}', f"{{{fields}}}"]
        )
        response, record = read(token("a"), token("b"), *(text.encode() for text in last))
        assert response.finished_normally and len(record.event_times) == 3 * 8, fields
        assert record.output_tokens in (3, 4, 7) and record.prompt_tokens in (None, 3, 7, 16), fields
        assert np.frombuffer(record.event_tokens, np.int32).sum() == record.output_tokens
        assert record.server_stats is None or record.server_stats.cached_tokens in (None, 0, 3, 7, 8)
        msgspec.msgpack.decode(msgspec.msgpack.encode(RecordBatch(0.0, [record])), type=RecordBatch)


@pytest.mark.parametrize("cached", [2**64 - 1, -1, 17, "many"])
def test_an_impossible_field_is_unknown_and_the_others_stay(cached):
    details = {
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": -5},
    }
    _, record = read(token("a", finish="length"), usage(3, **details))
    assert (record.output_tokens, record.prompt_tokens, record.counted_by) == (3, 16, "server")
    assert record.server_stats is None or record.server_stats.cached_tokens is None


def test_a_count_for_each_event_that_is_not_cumulative_is_not_a_total():
    _, record = read(*[token("a", 1)] * 9, token("a", 1, "length"))
    assert (record.output_tokens, record.counted_by) == (10, "events")


def test_token_ids_count_the_tokens_of_each_event():
    events = [json.dumps({"choices": [{"text": "x", "token_ids": ids}]}).encode() for ids in ([5], [6, 7, 8], [9])]
    _, record = read(*events)
    assert (np.frombuffer(record.event_tokens, np.int32).tolist(), record.counted_by) == ([1, 3, 1], "server")


def test_a_run_with_impossible_counts_keeps_every_record(cbench, mock):
    impossible = usage(10**30, prompt_tokens_details={"cached_tokens": 2**64 - 1})
    done = cbench.run("--url", mock(lambda _: [(0, token("a") + token("b", finish="stop") + impossible + DONE)]).url)
    assert done.requests["output_tokens"].tolist() == [2] * 4 and done.summary["engine"]["prefix_hit_rate"] is None
