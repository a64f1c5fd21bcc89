"""Tokenizer files and chat templates as checkpoints really have them, and text that arrives a token at a time."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from cbench.engine.server.detokenizer import IncrementalDetokenizer
from cbench.engine.server.schema import ChatMessage, FunctionCall, ToolCall
from cbench.engine.server.tokenizer import CheckpointTokenizer, is_far_too_long
from tests.support.free_engine import BOS, byte_tokenizer, write_checkpoint

MESSAGES = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes"}]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return CheckpointTokenizer(write_checkpoint(tmp_path_factory.mktemp("model")))


def stream(tokenizer, tokens, prompt=(), **options):
    detokenizer, pieces = IncrementalDetokenizer(tokenizer, prompt, **options), []
    for token in tokens:
        detokenizer.update([token])
        pieces.append(detokenizer.take_text())
    detokenizer.flush()
    return [*pieces, detokenizer.take_text(last=True)]


def test_truncation_padding_and_dropout_left_in_the_file_are_off(tmp_path):
    saved = Tokenizer(models.BPE({"a": 0, "aa": 1}, [("a", "a")], dropout=1.0))
    saved.enable_truncation(4)
    saved.enable_padding(length=64)
    assert CheckpointTokenizer(write_checkpoint(tmp_path, saved)).encode("aa" * 10) == [1] * 10


@pytest.mark.parametrize(
    ("template", "variables", "expected"),
    [
        ("{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}", {}, "hiyes"),
        ("{%- generation -%} {{ eos_token }} {%- endgeneration -%}", {}, "</s>"),
        ("{% if tools is not none %}{{ tools | length }}{% endif %}{{ documents is none }}", {}, "True"),
        ("{{ tools | tojson(sort_keys=true) }}", {"tools": [{"b": "<é>", "a": 1}]}, '[{"a": 1, "b": "<é>"}]'),
        ("{% if thinking is defined and not thinking %}no{% endif %}", {"thinking": False}, "no"),
        ([{"name": "default", "template": "d"}, {"name": "tool_use", "template": "{{ tools }}"}], {}, "d"),
        ([{"name": "default", "template": "d"}, {"name": "tool_use", "template": "{{ tools }}"}], {"tools": 1}, "1"),
    ],
)
def test_a_chat_template_renders_as_in_transformers(tmp_path, template, variables, expected):
    tokenizer = CheckpointTokenizer(write_checkpoint(tmp_path, chat_template=template))
    assert tokenizer.apply_chat_template(MESSAGES, variables) == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages[0].content + 1 }}", "template failed"),
        ("{% unknown %}", "template failed"),
        (None, "no chat template"),
    ],
)
def test_a_template_that_fails_says_why_and_spares_plain_prompts(tmp_path, template, message):
    tokenizer = CheckpointTokenizer(write_checkpoint(tmp_path, chat_template=template))
    with pytest.raises(ValueError, match=message):
        tokenizer.apply_chat_template(MESSAGES, {})
    assert tokenizer.encode("a") == [BOS, 97]


def test_a_tool_call_reaches_the_template_with_its_arguments_parsed():
    message = ChatMessage("assistant", tool_calls=[ToolCall(FunctionCall("f", '{"x": 1}'), "id1")]).for_template()
    assert (message["content"], message["tool_calls"][0]["function"]) == ("", {"name": "f", "arguments": {"x": 1}})


def test_a_long_text_of_few_tokens_is_not_refused_for_its_size(tmp_path):
    saved = byte_tokenizer()
    saved.add_tokens(["=" * 30])
    tokenizer = CheckpointTokenizer(write_checkpoint(tmp_path, saved))
    assert not is_far_too_long(tokenizer, "=" * 30 * 8192, 8192)
    assert is_far_too_long(tokenizer, "=" * 30 * 9000, 8192)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(text=st.text("ab é語🙂", max_size=30), stop=st.lists(st.text("ab語", min_size=2, max_size=2), max_size=3))
def test_streamed_text_is_the_whole_text_up_to_the_first_stop_string(tokenizer, text, stop):
    end = min((text.find(string) for string in stop if string in text), default=len(text))
    assert "".join(stream(tokenizer, text.encode(), stop=stop)) == text[:end]


def test_invalid_bytes_neither_stall_a_stream_nor_leak_the_prompt(tokenizer):
    pieces = stream(tokenizer, [0x80] * 100)
    assert "".join(pieces) == "\ufffd" * 100 and any(pieces[:40])
    assert "".join(stream(tokenizer, b"ok", prompt=[*b"abc", 0xE8])) == "ok"


def test_the_first_token_keeps_its_space_after_a_prompt(tmp_path):
    saved = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1}, unk_token="▁one"))
    saved.decoder = decoders.Metaspace()
    tokenizer = CheckpointTokenizer(write_checkpoint(tmp_path, saved))
    assert ["".join(stream(tokenizer, [1, 0], prompt)) for prompt in ([0], [])] == [" two one", "two one"]
