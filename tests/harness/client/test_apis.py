"""The events of the chat, Responses and Messages APIs give the same records."""

import json
import socket
import subprocess
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pytest

from cbench.harness.analysis.live import record_timings
from cbench.harness.client.http.address import parse_address
from cbench.harness.client.http.sse import SseParser
from cbench.harness.client.options import ClientOptions
from cbench.harness.client.protocol.bodies import RequestFormat
from cbench.harness.client.protocol.dialects import DIALECTS
from cbench.harness.client.server.trial import send_trial
from cbench.harness.metrics import LATENCIES
from cbench.harness.workload.requests import ROUTES
from tests.support.apis import EVENT_TYPES, WITH_ROLES, Reply, answering, encode, response, stream
from tests.support.commands import started, wait_until
from tests.support.mock_server import CLOSE, Whole

each_api = pytest.mark.parametrize("api", WITH_ROLES)
new_apis = pytest.mark.parametrize("api", ["responses", "messages"])


@pytest.fixture
def receive(mock):
    def play(api, pieces):
        pieces = stream(api, pieces) if isinstance(pieces, Reply) else pieces
        form = RequestFormat(DIALECTS["generic"], api, "m", True, 20)
        return send_trial(parse_address(mock(lambda _: pieces).url), form, 16, 100).record

    return play


def latency(name, record):
    return LATENCIES[name].formula(record_timings([record]))[0]


def near(seconds):
    return pytest.approx(seconds, abs=0.09)


@each_api
def test_only_tokens_start_the_clock_and_reasoning_is_no_answer(receive, api):
    tokens = [(200, "reasoning", "a"), (300, "reasoning", "b"), (400, "text", "c"), (500, "text", "d")]
    record = receive(api, Reply(tokens, prompt_tokens=50, cached_tokens=32))
    assert (record.outcome, record.counted_by, record.output_tokens, record.prompt_tokens) == ("ok", "server", 4, 50)
    assert record.server_stats.cached_tokens == 32 and len(record.event_times) == 4 * 8
    assert [latency(name, record) for name in ("ttft", "first_answer", "e2e")] == [near(0.2), near(0.4), near(0.5)]


@each_api
def test_reasoning_that_is_not_streamed_stays_out_of_the_output(receive, api):
    record = receive(api, Reply(hidden_tokens=30))
    assert (record.output_tokens, record.hidden_reasoning_tokens) == (2, 30)


@each_api
def test_a_tool_call_is_an_answer_whose_held_tokens_come_with_its_name(receive, api):
    arguments = [(100 + 20 * step, "arguments", "x") for step in range(1, 7)]
    record = receive(api, Reply([(100, "name", "search"), *arguments], output_tokens=20))
    assert record.outcome == "ok" and record.finish_reason in ("tool_calls", "tool_use")
    assert np.frombuffer(record.event_tokens, np.int32).tolist() == [14, 1, 1, 1, 1, 1, 1]
    assert latency("first_answer", record) == latency("ttft", record) == near(0.1)


@pytest.mark.parametrize(
    ("texts", "answer"),
    [
        (["<think>", "a", "</think>", "\n\n", "b", "c"], 4),
        (["a", "</", "think>b", "c"], 2),  # the template wrote the first tag
        (["<think>", "a", "b"], None),
        (["<b>", "a"], 0),
    ],
)
def test_reasoning_that_is_left_in_the_text_is_no_answer(receive, texts, answer):
    record = receive("chat", Reply([(10 * place, "text", text) for place, text in enumerate(texts)]))
    assert record.first_answer_s == (None if answer is None else np.frombuffer(record.event_times)[answer])


@new_apis
def test_a_stream_gives_the_same_record_wherever_it_is_split(receive, api):
    data = b"".join(piece for _, piece in stream(api, Reply([(0, "reasoning", "é"), (0, "text", "✓")], 50, 7)))
    data = b'event: ping\ndata: {"type": "ping"}\n\n: alive\n\nevent: beat\ndata: 1\n\n' + data
    for pieces in ([data], [data[at : at + 7] for at in range(0, len(data), 7)], [data.replace(b"\n", b"\r\n")]):
        record = receive(api, [(0, piece) for piece in pieces])
        assert (record.outcome, record.output_tokens, record.prompt_tokens) == ("ok", 2, 50)


@new_apis
def test_a_stream_that_is_cut_is_an_error(receive, api):
    pieces = stream(api, Reply())[: -2 if api == "messages" else -1]
    assert "during the response" in receive(api, [*pieces, (0, CLOSE)]).error
    assert "without a finish reason" in receive(api, pieces).error


def failed(code):
    result = response("failed", error={"code": code, "message": "no"})
    return encode("responses", {"type": "response.failed", "sequence_number": 1, "response": result})


def anthropic_error(kind):
    return {"type": "error", "error": {"type": kind, "message": "no"}}


@pytest.mark.parametrize(
    ("api", "event", "outcome"),
    [
        ("responses", failed("server_error"), "error"),
        ("responses", failed("rate_limit_exceeded"), "rejected"),
        ("responses", encode("responses", {"type": "error", "message": "no", "sequence_number": 1}), "error"),
        ("responses", b'data: {"error": {"message": "no", "code": 503}}\n\n', "rejected"),
        (
            "messages",
            b"event: error\ndata: %b\n\n" % json.dumps(anthropic_error("overloaded_error")).encode(),
            "rejected",
        ),
        ("messages", b"data: %b\n\n" % json.dumps(anthropic_error("api_error")).encode(), "error"),
    ],
)
def test_an_error_after_some_tokens_has_the_servers_message(receive, api, event, outcome):
    record = receive(api, [*stream(api, Reply())[:6], (0, event)])
    assert (record.outcome, record.error) == (outcome, "no") and record.output_tokens


def test_a_filtered_or_refused_response_is_not_ok(receive):
    for api, old, new in (
        ("responses", b"max_output_tokens", b"content_filter"),
        ("messages", b"max_tokens", b"refusal"),
    ):
        record = receive(api, [(ms, piece.replace(old, new)) for ms, piece in stream(api, Reply())])
        assert record.outcome == "error" and new.decode() in record.error
    assert receive("messages", Whole(529, anthropic_error("overloaded_error"))).outcome == "rejected"


@new_apis
def test_an_impossible_count_is_unknown_and_the_rest_stays(receive, api):
    pieces = [(ms, piece.replace(b'"output_tokens": 2', b'"output_tokens": -2')) for ms, piece in stream(api, Reply())]
    record = receive(api, pieces)
    assert (record.outcome, record.counted_by, record.output_tokens, record.prompt_tokens) == ("ok", "events", 2, 16)


def test_messages_usage_that_a_later_event_corrects_is_taken_from_that(receive):
    later = b'"usage": {"input_tokens": 0, "cache_read_input_tokens": 40, "cache_creation_input_tokens": 0, "output'
    pieces = [(ms, piece.replace(b'"usage": {"output', later)) for ms, piece in stream("messages", Reply())]
    record = receive("messages", pieces)
    assert (record.prompt_tokens, record.server_stats.cached_tokens) == (40, 40)


@new_apis
def test_a_response_that_is_not_streamed_is_buffered(receive, api):
    usage, text = {"input_tokens": 9, "output_tokens": 20}, [{"type": "text", "text": "a b"}]
    whole = response("completed", output=[{"type": "message", "content": text}], usage=usage)
    if api == "messages":
        whole = {"type": "message", "content": text, "stop_reason": "end_turn", "usage": usage}
    record = receive(api, Whole(200, whole))
    assert (record.outcome, record.buffered, record.prompt_tokens, record.output_tokens) == ("ok", True, 9, 20)


@each_api
def test_each_api_gets_its_own_key_and_no_key_is_stored(cbench, mock, monkeypatch, api):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-openai-123456")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-ant-654321")
    script = answering()
    server = mock(lambda sent: script(sent) if sent.is_trial else Whole(401, {"error": json.dumps(sent.headers)}))
    done = cbench.run("--url", f"{server.url}/v1{ROUTES[api]}", code=1)
    headers = server.load[0].headers
    if api == "messages":
        assert headers["x-api-key"] == "sk-ant-654321" and headers["anthropic-version"] == "2023-06-01"
    assert headers["authorization"] == f"Bearer {'sk-ant-654321' if api == 'messages' else 'sk-openai-123456'}"
    assert ("x-api-key" in headers) == (api == "messages") and "[hidden]" in done.requests["error"][0]
    stored = [done.out, done.err, *done.requests["error"], *(p.read_text("latin-1") for p in done.folder.iterdir())]
    assert not any(key in text for text in stored for key in ("openai-123456", "ant-654321"))


def test_keys_go_only_where_they_belong():
    [anthropic] = ClientOptions(api_key="sk-openai").addresses(["https://api.anthropic.com"])
    assert (anthropic.api, list(anthropic.headers)) == ("messages", ["anthropic-version"])
    [own] = ClientOptions("messages", headers=["X-Api-Key: mine"], api_key="sk-openai").addresses(["host"])
    assert "sk-openai" not in own.headers.values()
    [vllm] = ClientOptions("messages", api_key="sk-openai").addresses(["host"])
    assert vllm.headers["Authorization"] == "Bearer sk-openai"


@pytest.mark.parametrize(
    ("url", "api", "found"),
    [
        ("http://embeddings", None, (None, "/v1")),
        ("http://gateway/embeddings", None, (None, "/embeddings/v1")),
        ("http://gateway/embeddings", "embeddings", ("embeddings", "")),
        ("http://gateway/team/v1/messages/?beta=true", None, ("messages", "/team/v1")),
    ],
)
def test_a_route_names_its_api_and_a_mere_prefix_does_not(url, api, found):
    [address] = ClientOptions(api).addresses([url])
    assert (address.api, address.api_path) == found


@each_api
def test_the_metronomes_streams_have_the_official_types(tmp_path, api):
    program = tmp_path / "metronome"
    subprocess.run(["cc", "-o", program, Path(__file__).parents[3] / "benchmarks/metronome.c"], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def post():
        try:
            with urlopen(f"http://127.0.0.1:{port}/v1{ROUTES[api]}", b'{"max_tokens": 4}') as answer:
                return answer.read()
        except OSError:
            return None

    with started(program, port, 1, 1, tmp_path / "log.csv", env={"REASONING_TOKENS": "2"}):
        events = [data for _, data in SseParser().feed(wait_until(post)) if data != b"[DONE]"]
    assert sum(b'" the"' in data for data in events) == 4
    for data in events:
        EVENT_TYPES[api].validate_json(data)
