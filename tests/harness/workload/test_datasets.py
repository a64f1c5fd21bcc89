import csv
import io
import json
import random

import pandas as pd
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from cbench.harness.errors import BadInput
from cbench.harness.workload.schedule.build import build_schedule
from cbench.harness.workload.spec.files import workload_from
from cbench.harness.workload.spec.overrides import Overrides


def chat(*messages):
    return [{"role": role, "content": content} for role, content in messages]


def jsonl(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_csv(*rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


TALK = chat(("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Why?"))
ANSWER = "x" * 28  # 7 tokens, by the estimate
PARTS = [{"role": m["role"], "content": [{"type": "text", "text": m["content"]}]} for m in TALK]
GEMINI = [{"role": m["role"].replace("assistant", "model"), "parts": [{"text": m["content"]}]} for m in TALK]


@pytest.fixture
def read(tmp_path):
    def load(content, overrides=None, **keys):
        path = tmp_path / f"data-{len(list(tmp_path.iterdir()))}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        overrides = Overrides(**{"rate": 1} | (overrides or {}))
        made = build_schedule(workload_from({"trace": {"path": str(path), **keys}}, "test", overrides))
        return made.streams[0], " | ".join(made.notes)

    return load


@pytest.fixture
def tokenizer(tmp_path):
    """Each character is a token."""
    characters = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    characters.pre_tokenizer = pre_tokenizers.FixedLength(1)
    characters.enable_truncation(5)
    characters.save(str(tmp_path / "tokenizer.json"))
    return str(tmp_path / "tokenizer.json")


LAYOUTS = {
    "messages": jsonl({"messages": TALK, "max_tokens": 7}),
    "with-its-answer": jsonl({"messages": TALK + chat(("assistant", ANSWER))}),
    "text-parts": jsonl({"messages": PARTS, "max_completion_tokens": 7}),
    "bare-lists": jsonl(*[TALK + chat(("assistant", ANSWER))] * 2),
    "openai-batch": jsonl(
        {"custom_id": "a", "method": "POST", "url": "/v1", "body": {"messages": TALK, "max_tokens": 7}}
    ),
    "responses-batch": jsonl({"body": {"instructions": "Be brief.", "input": TALK[1:], "max_output_tokens": 7}}),
    "anthropic-batch": jsonl({"params": {"system": "Be brief.", "messages": PARTS[1:], "max_tokens": 7}}),
    "gemini-batch": jsonl({"request": {"contents": GEMINI}, "output_length": 7}),
    "lmsys": jsonl({"conversation_id": "a", "conversation": TALK + chat(("assistant", ANSWER))}),
    "prompt-completion": jsonl({"prompt": TALK, "completion": chat(("assistant", ANSWER))}),
    "history": jsonl({"system": "Be brief.", "history": [["Hi", "Hello"]], "instruction": "Why?", "output": ANSWER}),
    "array": json.dumps([{"messages": TALK, "max_tokens": 7}], indent=2),
    "parquet": pd.DataFrame([{"messages": TALK, "max_tokens": 7}]).to_parquet(),
    "csv": as_csv(["messages", "max_tokens"], [json.dumps(TALK, indent=0), 7]),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_of_a_conversation_gives_all_its_messages(read, name):
    stream, notes = read(LAYOUTS[name])
    assert (stream.messages[0], stream.output_tokens[0]) == (TALK, 7)
    assert stream.texts[0] == "Be brief.\n\nHi\n\nHello\n\nWhy?" and stream.prompt_tokens[0] == 7
    assert "not used" not in notes and "left out" not in notes


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Sort these.", "input": "b, a", "output": ANSWER},
        {"instruction": "Sort these.", "context": "b, a", "response": ANSWER},
        {"question": "Sort these.", "context": "b, a", "answer": ANSWER},
        {"text_input": "Sort these.\n\nb, a", "output_length": 7},
        {"prompt": "Sort these.\n\nb, a", "output_tokens_count": 7},
    ],
    ids=["alpaca", "dolly", "squad", "aiperf", "guidellm"],
)
def test_an_instruction_keeps_its_input(read, row):
    for content in (jsonl(row), as_csv(row, row.values())):
        stream, _ = read(content)
        assert (stream.texts, stream.messages, stream.output_tokens[0]) == (["Sort these.\n\nb, a"], None, 7)


def test_tool_calls_are_sent_and_whatever_is_not_sent_is_named(read):
    call = {"role": "assistant", "content": "", "tool_calls": [{"id": "1"}]}
    result = {"role": "tool", "content": "5", "tool_call_id": "1"}
    picture = {"role": "user", "content": [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {}}]}
    stream, notes = read(jsonl({"messages": [picture, call, result], "max_tokens": 1, "tools": [], "top_p": 1}))
    assert stream.messages == [[{"role": "user", "content": "See"}, call, result]]
    assert "not used: tools, top_p" in notes and "1 content part with no text" in notes


def test_rows_need_not_have_the_same_keys(read):
    rows = [{"input_length": 9, "output_length": 1}] * 1200 + [{"prompt_tokens": 5, "max_tokens": 2, "lora": "a"}]
    stream, notes = read(jsonl(*rows, {"other": 1}))
    assert (stream.prompt_tokens[-1], stream.output_tokens[-1]) == (5, 2)
    assert "not used: lora" in notes and "1 malformed row; the first is line 1202" in notes


def test_rows_with_and_without_text_are_both_sent(read):
    stream, _ = read(jsonl({"text_input": "Why not?", "output_length": 1}, {"input_length": 300, "output_length": 2}))
    assert (stream.texts, stream.prompt_tokens.tolist()) == (["Why not?", ""], [2, 300])


def test_sharegpt_gives_its_first_exchanges_or_whole_conversations(read):
    speakers = {"system": "system", "user": "human", "assistant": "gpt"}
    talk = [{"from": speakers[m["role"]], "value": m["content"]} for m in TALK + chat(("assistant", ANSWER))]
    content = json.dumps([{"conversations": talk}, {"conversations": talk[2:3]}, {"conversations": []}])
    stream, notes = read(content)
    assert (stream.texts, stream.output_tokens.tolist()) == (["Hi"], [2])
    assert "left out 3 messages" in notes and "2 rows with a missing or unreadable value; the first is item 2" in notes
    assert read(content, conversation="whole")[0].messages == [TALK]


def test_a_tokenizer_counts_prompts_and_responses(read, tokenizer):
    content = json.dumps(
        [{"conversations": [{"from": "human", "value": "你好" * 20}, {"from": "gpt", "value": "好" * 9}]}]
    )
    stream, notes = read(content, {"tokenizer": tokenizer})
    assert (stream.prompt_tokens[0], stream.output_tokens[0], notes) == (40, 9, "")
    assert "--tokenizer" in read(content)[1]


@pytest.mark.parametrize(
    "content", ["time_s,input_length\n0,5\n1,6\n", "time_s,input_length,output_length\n0,5,\n1,6,2"]
)
def test_a_trace_with_no_output_lengths_runs_when_they_are_given(read, content):
    stream, notes = read(content, {"settings": ["output_tokens=32"]})
    assert (stream.prompt_tokens.tolist(), stream.output_tokens.tolist(), notes) == ([5, 6], [32, 32], "")


def test_a_column_of_numbers_is_not_taken_for_prompts(read):
    with pytest.raises(BadInput, match="input_length=input"):
        read("time_s,input,output\n0,5,6\n")


def test_a_delay_with_no_session_follows_the_row_before(read):
    rows = [
        {"text_input": "a", "output_length": 1} | time for time in ({"timestamp": 0}, {"delay": 250}, {"delay": 500})
    ]
    stream, notes = read(jsonl(*rows), {"rate": None})
    assert stream.arrivals.tolist() == [0, 0.25, 0.75] and "delay is read as milliseconds" in notes


@pytest.mark.parametrize(
    "rows",
    [
        [
            {"session_id": "a", "timestamp": 0, "text_input": "x" * 40, "output_length": 3},
            {"session_id": "b", "timestamp": 5000, "text_input": "y" * 8, "output_length": 3},
            {"session_id": "a", "delay": 2000, "text_input": "z" * 16, "output_length": 3},
        ],
        [
            {"timestamp": 0, "max_tokens": 3, "turns": ["x" * 40, {"text": "z" * 16, "max_tokens": 3, "delay": 2000}]},
            {"turns": [{"text": "y" * 8, "max_tokens": 3, "timestamp": 5000}]},
        ],
    ],
    ids=["rows", "turns"],
)
def test_a_session_s_turn_follows_the_last_response_by_its_delay_and_carries_the_history(cbench, rows):
    (cbench.home / "t.jsonl").write_text(jsonl(*rows))
    sent = cbench.into_folder("run", "--workload", "t.jsonl", "--simulate", cbench.profile()).requests
    assert sent["prompt_tokens"].tolist() == [10, 17, 2]
    assert sent["scheduled_s"].tolist() == pytest.approx([0, sent["ended_s"][0] + 2, 5])


def test_turns_that_hold_their_history_are_not_given_it_again(read):
    rows = [{"session_id": 1, "messages": TALK[:end], "max_tokens": 50, "delay": 10} for end in (2, 4)]
    stream, _ = read(jsonl(*rows))
    assert (stream.sessions, stream.total_prompt_tokens().tolist()) == (1, [4, 7])


def test_one_bad_byte_leaves_the_other_text_intact_and_is_located(read):
    good = jsonl({"prompt": "café 你好", "max_tokens": 1}).encode()
    stream, notes = read(good + good.replace("é".encode(), b"\xe9") + good)
    assert stream.texts == ["café 你好"] * 3 and "not UTF-8" in notes and "line 2" in notes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_a_csv_of_prompts_keeps_its_text(read, encoding):
    texts = ['Parse this:\n{"a": 1}\nthanks', "Zoë’s café; “déjà vu”"]  # noqa: RUF001
    assert read(as_csv(["prompt", "max_tokens"], *([text, 1] for text in texts)).encode(encoding))[0].texts == texts


def test_vllm_s_sharegpt_sample_is_shuffled_by_the_seed_and_filtered_by_length(tmp_path, tokenizer):
    sizes = [(3, 9), (9, 3), (1025, 9), (1000, 1049), *((10 + n, 20 + n) for n in range(30))]
    entries = [{"conversations": [{"from": "human", "value": "p" * a}, {"value": "r" * b}]} for a, b in sizes]
    (tmp_path / "s.json").write_text(json.dumps([{"conversations": []}, *entries]))
    prompts = {"path": str(tmp_path / "s.json"), "vllm_dataset": "sharegpt", "tokenizer": tokenizer}
    made = build_schedule(
        workload_from({"prompts": prompts, "requests": 25, "seed": 5, "arrival": {"rate": 1}}, "test")
    )
    shuffled = sizes.copy()
    random.Random(5).shuffle(shuffled)
    assert list(zip(*made.lengths(), strict=True)) == [size for size in shuffled if size in sizes[4:]][:25]
    assert not made.streams[0].has_cache_buster


def test_a_long_file_keeps_its_rows_and_line_numbers_across_regular_and_irregular_blocks(read):
    rows = [{"input_length": n + 1, "output_length": 1, "id": "x" * 1000} for n in range(6000)]
    stream, notes = read(jsonl(*rows[:3000]) + "\n{\n" + jsonl(*rows[3000:], rows[0] | {"output_length": 0}))
    assert stream.prompt_tokens.tolist() == list(range(1, 6001))
    assert "malformed row; the first is line 3002" in notes and "the first is line 6003" in notes


def test_a_whole_conversation_reaches_the_server(cbench, mock):
    (cbench.home / "d.jsonl").write_text(jsonl({"messages": PARTS, "max_tokens": 7}))
    server = mock()
    cbench.into_folder("run", "--workload", "d.jsonl", "--rate", "inf", "--url", server.url)
    [sent] = server.load
    first, *rest = sent.body["messages"]
    assert (sent.path, sent.wanted, rest) == ("/v1/chat/completions", 7, TALK[1:])
    assert first["role"] == "system" and first["content"].endswith(" Be brief.")
