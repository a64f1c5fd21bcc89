"""The datasets and traces that guidellm and aiperf open."""

import base64
import gzip
import json
import sqlite3
import tarfile
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet
import pytest

from cbench.harness.errors import BadInput
from cbench.harness.workload.schedule.build import build_schedule
from cbench.harness.workload.spec.files import load_workload, workload_from
from cbench.harness.workload.spec.workload import TraceConfig
from cbench.harness.workload.traces.reader import read_trace

PROMPTS = [{"prompt": "Why is the sky blue?", "output_tokens_count": 7}, {"prompt": "Hi", "output_tokens_count": 9}]
TEXTS = [row["prompt"] for row in PROMPTS]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content))
    return path


def write_arrow(path, rows, new=pa.ipc.new_stream):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.Table.from_pylist(rows)
    with new(str(path), table.schema) as writer:
        writer.write_table(table)
    return path


def opened(path, **settings):
    """As --workload finds it."""
    assert load_workload(str(path)).trace.path == str(path)
    return read_trace(TraceConfig(path=str(path), **settings), needs_outputs=False)


def bodies(path):
    return [json.loads(b"{%s}" % row.prompt) | json.loads(row.fields) for row in opened(path, verbatim=True).verbatim]


def noted(rows, text):
    return any(text in note for note in rows.notes)


def chat(*texts, **fields):
    return {
        "messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    } | fields


@pytest.fixture
def read(tmp_path):
    return lambda content, name="data", **settings: opened(write(tmp_path / name, content), **settings)


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
def test_arrow_is_read_in_both_forms_and_a_cut_file_is_refused(tmp_path, new):
    rows = [row | {"image": {"bytes": b"\x89PNG"}, "audio": "a.wav", "video": "a.mp4"} for row in PROMPTS]
    found = opened(path := write_arrow(tmp_path / "data.arrow", rows, new))
    assert (found.texts, found.output_tokens.tolist()) == (TEXTS, [7, 9])
    assert noted(found, "not used: image, audio, video")
    (packed := tmp_path / "data.arrow.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert opened(packed).texts == TEXTS
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(BadInput, match="cannot be read"):
        opened(path)


def test_a_saved_hugging_face_dataset_is_read_if_it_has_one_split(tmp_path):
    def save(split):
        write(tmp_path / split / "state.json", "{}")
        for number, row in enumerate(PROMPTS):
            write_arrow(tmp_path / split / f"data-0000{number}-of-00002.arrow", [row])

    write(tmp_path / "dataset_dict.json", "{}")
    save("train")
    assert opened(tmp_path).texts == opened(tmp_path / "train").texts == TEXTS
    save("test")
    with pytest.raises(BadInput, match="has the splits test, train"):
        opened(tmp_path)


def test_sqlite_is_read_if_it_has_one_table(tmp_path):
    def execute(script):
        with closing(sqlite3.connect(path)) as database:
            database.executescript(script)

    path = tmp_path / "my #1.db"
    execute("CREATE TABLE [my rows] (prompt, max_tokens); INSERT INTO [my rows] VALUES ('Hi', 3), (NULL, 4)")
    rows = opened(path)
    assert (rows.texts, rows.output_tokens.tolist()) == (["Hi"], [3]) and noted(rows, "the first is row 2")
    execute("CREATE TABLE other (a); INSERT INTO other VALUES (zeroblob(9000))")
    with pytest.raises(BadInput, match=r"2 tables \(my rows, other\)"):
        opened(path)


def test_hdf5_and_tar_are_refused_by_name(tmp_path):
    (tmp_path / "data.h5").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(600))
    with tarfile.open(tmp_path / "data.tar", "w") as archive:
        archive.add(write(tmp_path / "0.json", PROMPTS[:1]), "0.json")
    for name, kind in (("data.h5", "HDF5"), ("data.tar", "tar archive")):
        with pytest.raises(BadInput, match=f"{kind}.*save its rows as Parquet"):
            opened(tmp_path / name)


def test_a_text_file_may_have_a_title_above_its_header(read):
    assert read("Say hello\nquestion\nSay goodbye\n", "a.text").texts == ["Say hello", "question", "Say goodbye"]
    assert read("My prompts\n\nprompt\nSay hello\nWell, bye\n", "b.txt").texts == ["Say hello", "Well, bye"]


@pytest.mark.parametrize("name", ["prompts", "questions", "instructions", "content", "context", "turn"])
def test_guidellms_other_names_are_the_prompt_where_nothing_else_is(read, name):
    assert read([{name: text} for text in TEXTS]).texts == TEXTS
    rows = read(f"id,{name}\n1,Hello there\n", "data.csv")
    assert rows.texts == ["Hello there"] and noted(rows, f"the column {name} is read as the prompt")
    rows = read([{name: "a label", "input_length": 50}], "trace")
    assert rows.texts is None and rows.prompt_tokens.tolist() == [50]


def test_a_loose_name_is_told_from_a_cell_and_from_a_count(read):
    assert read("content,kind\nHello,text\nBye,text\n").texts == ["Hello", "Bye"]
    with pytest.raises(BadInput, match=r"its columns \(turn, size\) match no trace format"):
        read("turn,size\n1,200\n", "counts")


def test_guidellms_counts_prefix_and_times(read):
    header = "content,prefix,input_tokens_count,completion_tokens_count,relative_timestamp\n"
    rows = read(header + "Hi,Be brief,11,5,0\nBye,,12,6,3\n")
    assert rows.messages[0] == [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    assert [values.tolist() for values in (rows.prompt_tokens, rows.output_tokens, rows.times)] == [
        [11, 12],
        [5, 6],
        [0, 3],
    ]
    messages = chat("a", "b", "c")["messages"]
    assert read([{"chat_messages": messages}], "chats").messages == [messages]


@pytest.mark.parametrize("container", ["csv", "json", "arrow"])
def test_numbered_columns_are_the_turns_of_a_session(tmp_path, container):
    names = ["prefix", "prompt_0", "output_tokens_count_0", "requeue_delay_0", "prompt-1", "output_tokens_count-1"]
    cells = [["Be brief", "One", 3, 1.5, "Two", 4], [None, "Alone", 5, None, None, None]]
    objects, path = [dict(zip(names, row, strict=True)) for row in cells], tmp_path / "data"
    text = "\n".join(",".join(str(cell or "") for cell in row) for row in (names, *cells))
    rows = opened(
        write_arrow(path, objects) if container == "arrow" else write(path, text if container == "csv" else objects)
    )
    assert (rows.texts, rows.output_tokens.tolist()) == (["Be brief\n\nOne", "Two", "Alone"], [3, 4, 5])
    assert (rows.is_first_turn.tolist(), rows.think_s.tolist()) == ([True, False, True], [0, 1.5, 0])


def test_a_spreadsheet_of_turns_may_have_its_own_spelling_a_short_row_and_totals(read):
    rows = read("Prompt 1,Requeue Delay 1,Prompt 2\nOne,2,Two\nCut\nTotal,2,\n")
    assert (rows.texts, rows.think_s.tolist()) == (["One", "Two"], [0, 2])
    assert noted(rows, "skipped 1 malformed row; the first is line 3") and noted(rows, "holds totals")


def test_a_length_with_no_number_holds_for_all_turns_and_other_numbered_columns_are_named(read):
    rows = read([{"content_1": "One", "content_2": "Two", "prefix_2": "Late", "image_2": "a.png", "max_tokens": 6}])
    assert (rows.texts, rows.output_tokens.tolist()) == (["One", "Two"], [6, 6])
    assert noted(rows, "not used: image, prefix_2")


def span(second, attributes, trace="a", **fields):
    attributes = {f"gen_ai.{key}": value for key, value in attributes.items()} or {"http.method": "GET"}
    start = f"2026-01-01T00:00:0{second}Z"
    return {"trace_id": trace, "span_id": f"s{second}", "start_time": start, "attributes": attributes} | fields


ASKED = {"role": "user", "parts": [{"type": "text", "content": "Weather?"}, {"type": "blob", "content": "AAAA"}]}
CALLED = {"role": "assistant", "parts": [{"type": "tool_call", "id": "c", "name": "look", "arguments": {"at": 1}}]}
ANSWERED = {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c", "response": "Rain"}]}
COUNTS = {"usage.input_tokens": 30, "usage.output_tokens": 4}
SPANS = [
    span(0, {}),
    span(0, COUNTS | {"operation.name": "invoke_agent"}),
    span(1, COUNTS | {"operation.name": "chat", "request.model": "m", "input.messages": json.dumps([ASKED])}),
    span(2, COUNTS, status={"code": 2}),
    span(3, COUNTS | {"input.messages": "[{"}),
    span(4, {"usage.prompt_tokens": 60, "usage.completion_tokens": 8, "input.messages": [ASKED, CALLED, ANSWERED]}),
]


@pytest.mark.parametrize(("content", "lines"), [(SPANS, (1, 4, 5)), ([{"trace_id": "a", "spans": SPANS}], (1, 1, 1))])
def test_spans_give_their_calls_to_a_model_and_the_others_are_counted(tmp_path, content, lines):
    rows = opened(path := write(tmp_path / "spans.jsonl", content))
    assert (rows.prompt_tokens.tolist(), rows.output_tokens.tolist(), rows.times.tolist()) == ([30, 60], [4, 8], [0, 3])
    assert rows.session_labels.turns.tolist() == [2, 2] and noted(rows, "2 content parts with no text")
    reasons = ("2 spans with no request for a chat or a completion", "1 span that failed", "1 malformed row")
    assert all(noted(rows, f"{reason}; the first is line {n}") for reason, n in zip(reasons, lines, strict=True))
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": '{"at":1}'}}
    first, second = bodies(path)
    assert first == chat("Weather?", model="m")
    assert second["messages"][1:] == [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "Rain"},
    ]


def test_spans_need_no_messages_and_their_input_tokens_include_the_cached(read):
    rows = read([span(n, COUNTS | {"usage.cache_read_input_tokens": 10 * n}, trace=str(n)) for n in (0, 2)])
    assert rows.texts is None and rows.prompt_tokens.tolist() == [30, 30]
    assert read([{"text": "Ann", "spans": [{"start": 0}], "attributes": {"a": 1}}], "names").texts == ["Ann"]
    with pytest.raises(BadInput, match="skipped 1 span that failed; the first is line 1"):
        read([SPANS[3]], "failed")


SESSIONS = [[chat("One", model="m", max_tokens=3), chat("Two", model="m", max_tokens=4)], [chat("Hi", max_tokens=5)]]


@pytest.mark.parametrize("form", ["inputs.json", "folder"])
def test_aiperfs_payloads_are_sessions_of_whole_requests(tmp_path, form):
    path = tmp_path / form
    if form == "folder":
        for number, payloads in enumerate(SESSIONS):
            write(path / f"{number}.jsonl", payloads)
    else:
        data = [{"session_id": str(number), "payloads": payloads} for number, payloads in enumerate(SESSIONS)]
        write(path, json.dumps({"data": data}, indent=2))
    rows = opened(path)
    assert (rows.texts, rows.is_first_turn.tolist()) == (["One", "Two", "Hi"], [True, False, True])
    assert bodies(path) == [*SESSIONS[0], *SESSIONS[1]]
    [stream] = build_schedule(workload_from({"trace": {"path": str(path), "rate": 1}}, "test")).measured
    assert not stream.adds_history and stream.output_tokens.tolist() == [3, 4, 5]


def test_a_bad_line_in_a_folder_is_named_with_its_file(tmp_path):
    write(tmp_path / "a.jsonl", [chat("Hi")])
    write(tmp_path / "b.jsonl", json.dumps(chat("Bye")) + "\n{oops\n")
    assert noted(opened(tmp_path), "skipped 1 malformed row; the first is b.jsonl: line 2")


def test_a_folder_of_pools_joins_a_row_of_each(tmp_path):
    write(tmp_path / "a.jsonl", [{"texts": [{"name": "query", "contents": [text]}]} for text in ("Q1", "Q2", "Q3")])
    write(tmp_path / "b.jsonl", [{"text": "P1"}, {"text": "P2"}])
    write(tmp_path / "c.jsonl", [{"image": "cat.png"}])
    rows = opened(tmp_path)
    assert rows.texts == ["Q1\nP1", "Q2\nP2", "Q3\nP1"] and noted(rows, "not used: image")


def test_a_folder_of_other_files_is_refused(tmp_path):
    write(tmp_path / "requests.jsonl", [{"input_length": 5}])
    with pytest.raises(BadInput, match=r"is a folder.*--like"):
        opened(tmp_path)


def test_mooncakes_rows_may_hold_requests_and_their_times_are_milliseconds(tmp_path):
    body = chat("Hi", tools=[{"type": "function", "function": {"name": "look"}}])
    for name, fields in (("wrapped", {"payload": body}), ("flat", body)):
        rows = [{"type": "mooncake_trace", "timestamp": ms, "output_length": 4} | fields for ms in (0, 1500)]
        assert opened(path := write(tmp_path / name, rows)).times.tolist() == [0, 1.5]
        assert bodies(path) == [body, body]
    rows = [{"timestamp": seconds} | body for seconds in (0.5, 60.5)]
    assert opened(write(tmp_path / "fractions", rows)).times.tolist() == [0, 60]


def capture(second, encoding, response):
    def side(text):
        return {
            "data": base64.b64encode(text.encode()).decode() if encoding == "BASE64" else text,
            "encoding": encoding,
        }

    sides = {"endpointInput": side(json.dumps(chat("Hello there", max_tokens=50))), "endpointOutput": side(response)}
    return {"captureData": sides, "eventMetadata": {"inferenceTime": f"2026-04-29T00:03:0{second}Z"}}


@pytest.mark.parametrize("encoding", ["JSON", "BASE64"])
def test_sagemakers_captures_are_read_from_a_file_or_from_nested_folders(tmp_path, encoding):
    usage = json.dumps({"usage": {"prompt_tokens": 12, "completion_tokens": 8}})
    first = write(tmp_path / "04" / "00" / "a.jsonl", [capture(0, encoding, usage), {"captureData": {}}])
    write(tmp_path / "04" / "01" / "a.jsonl", [capture(2, encoding, "data: [DONE]")])
    rows = opened(tmp_path)
    assert (rows.prompt_tokens.tolist(), rows.output_tokens.tolist(), rows.times.tolist()) == ([12, 3], [8, 50], [0, 2])
    assert noted(rows, "skipped 1 malformed row; the first is 04/00/a.jsonl: line 2")
    assert bodies(first) == [chat("Hello there", max_tokens=50)]


@pytest.mark.parametrize("session", ["provided_session_id", "poor_man_session_id"])
def test_basetens_hashes_have_the_stated_size_and_its_rows_have_sessions(tmp_path, session):
    same = {"prompt": "Hi", "input_tokens": 130, "output_tokens": 2, "block_size": 48, session: 7}
    rows = [same | {"timestamp_start_unix_ms": 500 * n, "total_hashes": [1, 2 + n]} for n in range(2)]
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path := tmp_path / "trace.parquet")
    found = opened(path)
    assert (found.blocks.tokens, found.blocks.of(1), found.times.tolist()) == (48, [1, 3], [0, 0.5])
    assert found.session_labels.turns.tolist() == [2, 2] and bodies(path)[0] == {"prompt": "Hi"}


def test_the_user_messages_of_speed_bench_and_specbench_are_turns(read):
    def question(*texts):
        messages = [{"role": "user", "content": text} for text in texts]
        return {"question_id": "a" * 32, "category": "qa", "messages": messages}

    rows = read([question("One", "Two"), question("Hi"), question("FULL BENCHMARK DATA SHOULD BE FETCHED FROM X")])
    assert noted(rows, "skipped 1 row with SPEED-Bench's placeholder")
    listed = {"data": [{"question_id": 1, "turns": ["One", "Two"]}, {"question_id": 2, "turns": ["Hi"]}]}
    for found in (rows, read([listed], "specbench")):
        assert (found.texts, found.is_first_turn.tolist()) == (["One", "Two", "Hi"], [True, False, True])


def test_anthropics_prompt_is_the_sum_of_three_counts(read):
    def usage(name, read_tokens, written):
        counts = {"cache_read_input_tokens": read_tokens, "cache_creation_input_tokens": written}
        return {"content": [{"type": "text", "text": "Hi"}], "usage": {name: 500, "output_tokens": 5} | counts}

    rows = read([usage("input_tokens", 0, 300), usage("input_tokens", 300, 20)])
    assert (rows.prompt_tokens.tolist(), rows.segments.repeated_tokens.tolist()) == ([800, 820], [0, 300])
    assert read([usage("prompt_tokens", 300, 20)], "gateway").prompt_tokens.tolist() == [500]


@pytest.mark.parametrize("ending", ["", "\n", "\n,,,\n\n"])
def test_a_last_row_of_totals_is_left_out(read, ending):
    rows = read("id,timestamp,input_length,output_length\na,0.5,10,1\nb,1.5,20,2\nTotal,2.0,30,3" + ending)
    assert rows.prompt_tokens.tolist() == [10, 20] and noted(rows, "holds totals")


@pytest.mark.parametrize("delimiter", ",;")
def test_times_may_have_points_for_thousands(read, delimiter):
    text = "arrival_time_us,input_length\n0,10\n400.500,20\n1.234.567,30\n"
    assert read(text.replace(",", delimiter)).times.tolist() == [0, 0.4005, 1.234567]
