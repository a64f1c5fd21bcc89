"""--verbatim: what the server gets is what the file holds."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.apis import answering
from tests.support.mock_server import Whole

USAGE = {"stream": True, "stream_options": {"include_usage": True}}
USER = [{"role": "user", "content": 'héllo \u2028 "there"'}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 300_000}}
CHAT = [
    {"model": "a", "messages": USER, "max_tokens": 5, "temperature": 0.7, "stop": None, "seed": 2**70},
    {"model": "b", "messages": [{"role": "user", "content": [IMAGE]}], "max_completion_tokens": 6, "stream": False},
    {"model": "a", "messages": [*USER, {"role": "assistant", "content": "Well"}], "tools": [{"name": "requests"}]},
]


@pytest.fixture
def send(cbench, mock, tmp_path):
    """Gives the run and what the server got after the trials."""

    def run(rows, *flags, script=None, code=0, name="rows.jsonl"):
        if rows is not None:
            (tmp_path / name).write_text("\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows))
        server = mock(script or answering(), models=("a", "b"))
        flags = ("--url", server.url, "--workload", name, "--concurrency", 1, "--verbatim", *flags)
        done = cbench.into_folder("run", *flags, code=code)
        return done, server.load

    return run


def bodies(load):
    return [sent.body for sent in load]


def test_rows_are_sent_as_they_are_but_for_streaming(send):
    done, load = send(CHAT)
    assert bodies(load) == [row | USAGE for row in CHAT] and {sent.path for sent in load} == {"/v1/chat/completions"}
    assert done.requests["asked_output_tokens"].tolist() == [5, 6, 0] and list(done.summary["models"]) == ["a", "b"]
    assert done.warnings.keys().isdisjoint({"output_length_drift", "prompt_length_drift"})
    assert "not used" not in done.out and done.summary["config"]["target"]["client"]["ignore_eos"] is False


def test_one_row_is_not_taken_for_a_workload_file(send):
    assert bodies(send(CHAT[2:], name="row.json")[1]) == [CHAT[2] | USAGE]


def test_without_it_the_warning_names_it(cbench, mock, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, CHAT)))
    flags = ("--url", mock(answering()).url, "--workload", "rows.jsonl", "--rate", "inf", "--output-len", 4)
    out = cbench.into_folder("run", *flags, "--api", "chat").out
    assert "not used: model, temperature" in out and "--verbatim sends each row" in out


RESPONSES = {"model": "a", "input": "hi", "instructions": "Be brief.", "text": {"format": {"type": "json_object"}}}
MESSAGES = {"model": "a", "system": [{"type": "text", "text": "x"}], "messages": USER, "max_tokens": 9}
PLAIN = {"model": "a", "messages": USER, "max_tokens": 9}
IDS = {"model": "a", "prompt": [5, 6, 7], "max_tokens": 9}


@pytest.mark.parametrize(
    ("row", "path", "body"),
    [
        (RESPONSES, "responses", RESPONSES | {"stream": True}),
        (MESSAGES, "messages", MESSAGES | {"stream": True}),
        ({"custom_id": "1", "params": PLAIN}, "messages", PLAIN | {"stream": True}),
        ({"custom_id": "1", "url": "/v1/chat/completions", "body": PLAIN}, "chat/completions", PLAIN | USAGE),
        ({"url": "/v1/embeddings", "body": {"model": "a", "input": "x"}}, "embeddings", {"model": "a", "input": "x"}),
        ({"model": "a", "input": ["x", "y"]}, "embeddings", {"model": "a", "input": ["x", "y"]}),
        (
            {"timestamp": 0, "model": "a", "messages": USER, "output_length": 9, "extra": {"top_k": 3}},
            "chat/completions",
            PLAIN | USAGE | {"top_k": 3},
        ),
    ],
)
def test_the_rows_choose_the_api_and_what_stands_beside_a_request_is_left_out(send, row, path, body):
    done, load = send([row])
    assert (load[-1].path, load[-1].body) == (f"/v1/{path}", body) and done.summary["requests"]["ok"] == 1


def test_token_ids_go_to_the_completions_api(cbench, mock, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps(IDS))
    server = mock()
    cbench.into_folder("run", "--url", server.url, "--workload", "rows.jsonl", "--rate", "inf", "--verbatim")
    assert bodies(server.load) == [IDS | USAGE]


def test_options_that_are_given_go_over_the_rows(send):
    flags = ("--output-len", 7, "--ignore-eos", "--set", "model=b", "--extra-body", '{"temperature": null, "top_k": 1}')
    given = {"model": "b", "ignore_eos": True, "top_k": 1, **USAGE}
    first = {key: value for key, value in CHAT[0].items() if key != "temperature"}
    limits = [{"max_tokens": 7}, {"max_completion_tokens": 7}, {"max_tokens": 7}]
    assert bodies(send(CHAT, *flags)[1]) == [
        row | given | limit for row, limit in zip([first, *CHAT[1:]], limits, strict=True)
    ]


def test_a_row_with_no_model_gets_the_servers_and_turns_get_no_history(send):
    rows = [{"session_id": "s", "delay": 1, "messages": [{"role": "user", "content": text}]} for text in "xy"]
    done, load = send(rows, "--model", "b")
    assert bodies(load) == [{"model": "b", "messages": row["messages"], **USAGE} for row in rows]
    assert done.requests["turn"].tolist() == [0, 1]


def test_parquet_rows_do_not_get_each_others_keys(send, tmp_path):
    rows = [PLAIN | {"top_k": None}, PLAIN | {"top_k": 3.0}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    sent = bodies(send(None, name="rows.parquet")[1])
    assert sent == [PLAIN | USAGE, rows[1] | USAGE] and type(sent[1]["top_k"]) is int


def test_another_api_and_a_count_beyond_the_file_are_named(send):
    done, load = send([MESSAGES] * 2, "--api", "chat", "--requests", 5)
    assert len(load) == 2 and "written for the messages API" in done.warnings["other_api"]
    assert "once the file's 2 rows have been sent" in done.out


def test_a_key_in_a_row_stays_out_of_the_results(send):
    script, rows = answering(), [PLAIN | {"mcp_servers": [{"authorization_token": "tok-987654"}]}]
    done, _ = send(rows, script=lambda sent: script(sent) if sent.is_trial else Whole(400, str(sent.body)), code=1)
    stored = [done.out, done.err, done.requests["error"][0], *(p.read_text("latin-1") for p in done.folder.iterdir())]
    assert "[hidden]" in done.requests["error"][0] and not any("987654" in text for text in stored)


@pytest.mark.parametrize(
    ("row", "note"),
    [
        ('{"model": "a", "messages": [', "1 malformed row"),
        ('{"messages": ' + "[" * 5000 + "]" * 5000 + "}", "1 malformed row"),
        (PLAIN | {"messages": []}, "with no messages, prompt or input"),
        (PLAIN | {"messages": 5}, "with no messages, prompt or input"),
        (PLAIN | {"n": 2}, "with several sequences"),
        (PLAIN | {"max_tokens": "many"}, "cannot be read"),
        (PLAIN | {"max_tokens": 10**30}, "cannot be read"),
        (PLAIN | {"model": ["a"]}, "cannot be read"),
    ],
    ids=range(8),
)
def test_a_malformed_row_is_skipped_and_its_line_is_named(send, row, note):
    done, load = send([PLAIN, "", row, PLAIN])
    assert len(load) == 2 and any(note in line and "the first is line 3" in line for line in done.out.splitlines())


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([PLAIN, PLAIN | {"user": "x" * (40 << 20)}], [], "line 2 has over 33,554,432 characters"),
        ([PLAIN, PLAIN, RESPONSES], [], "line 3 is written for the responses API, and line 1 for the chat API"),
        ([PLAIN], ["--api", "responses"], "written for the chat API"),
        ([{"input": "x"}], [], "add --api embeddings or responses"),
        ([{"instruction": "x", "input": "y", "output": "z"}], [], "leave out --verbatim"),
        ([{"input_length": 5, "output_length": 5}], [], "leave out --verbatim"),
        (["prompt,max_tokens", "hi,5"], [], "needs JSON or Parquet"),
        ([PLAIN], ["--set", "prefix=100"], "prefix would change rows that are sent verbatim"),
    ],
    ids=range(8),
)
def test_a_file_that_cannot_be_sent_verbatim_is_refused(send, rows, flags, message):
    done, load = send(rows, *flags, code=2)
    assert message in done.err and not load
