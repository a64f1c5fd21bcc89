"""Each request field works or is refused, and streams stay whole at any speed. The executor costs nothing."""

import gzip
import json
import socket
import string
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import quote

import psutil
import pytest

from benchmarks.server import CHECKOUT, Server, free_server, read_streams
from cbench.engine.server.schema import UNSUPPORTED
from tests.support.commands import wait_until
from tests.support.free_engine import EOS, TEMPLATE, serving_free, write_checkpoint

CHAT = "/v1/chat/completions"
ABC = {"prompt": [1] * 97, "max_tokens": 8}
LONG_STREAM = {"prompt": [1], "max_tokens": 8000, "ignore_eos": True, "stream": True}
HELLO = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 1}
TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    template = "{{ preamble }}{% if tools is not none %}{{ tools | tojson }}{% endif %}" + TEMPLATE
    return str(write_checkpoint(tmp_path_factory.mktemp("model"), chat_template=template))


@pytest.fixture(scope="module")
def server(model):
    with serving_free("--model", model) as running:
        yield running


def send(server, body, path="/v1/completions", method="POST", headers=()):
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, dict(headers))
        response = connection.getresponse()
        return response.status, response.read()


def post(server, body, path="/v1/completions", status=200, **options):
    actual, data = send(server, body, path, **options)
    assert actual == status, data
    return json.loads(data)


def events(data):
    *chunks, done = [event.removeprefix(b"data: ") for event in data.split(b"\n\n") if event]
    assert done == b"[DONE]"
    return list(map(json.loads, chunks))


def requests_ended(server, reason):
    return float(server.text("/metrics").partition(f'cbench_requests_total{{reason="{reason}"}} ')[2].split()[0])


@pytest.mark.parametrize(
    ("fields", "text", "finish_reason"),
    [
        ({}, "abcdefgh", "length"),
        ({"max_completion_tokens": 3}, "abc", "length"),
        ({"stop": ["x", "cd"]}, "ab", "stop"),
        ({"stop": "hi"}, "abcdefgh", "length"),
        ({"stop": "cd", "include_stop_str_in_output": True}, "abcd", "stop"),
        ({"stop_token_ids": [ord("c")], "ignore_eos": True}, "ab", "stop"),
        ({"stop_token_ids": [ord("c")], "include_stop_str_in_output": True}, "abc", "stop"),
        ({"stop": ["b", "f"], "min_tokens": 4, "ignore_eos": True}, "abcde", "stop"),
        ({"prompt": [1] * 256}, "", "stop"),
        ({"prompt": [1] * 256, "skip_special_tokens": False}, "<s>", "stop"),
        ({"prompt": [1] * 256, "skip_special_tokens": False, "ignore_eos": True, "max_tokens": 2}, "<s></s>", "length"),
        ({"prompt": "x" * 96, "max_tokens": 1}, "a", "length"),
        ({"prompt": ["x" * 98], "max_tokens": 1, "add_special_tokens": False}, "b", "length"),
    ],
)
def test_a_field_has_its_effect_whole_and_streamed(server, fields, text, finish_reason):
    [choice] = post(server, ABC | fields)["choices"]
    assert (choice["text"], choice["finish_reason"]) == (text, finish_reason)
    chunks = [chunk["choices"][0] for chunk in events(send(server, ABC | fields | {"stream": True})[1])]
    assert ("".join(chunk["text"] for chunk in chunks), chunks[-1]["finish_reason"]) == (text, finish_reason)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("repetition_penalty", 1.2),
        ("min_p", 0.1),
        ("logprobs", 0),
        ("prompt_logprobs", 0),
        ("min_tokens", 4),
        ("bad_words", ["b"]),
        ("structured_outputs", {"choice": ["a"]}),
        ("response_format", {"type": "json_object"}),
        ("truncate_prompt_tokens", 5),
        ("cache_salt", "s"),
        ("chat_template_kwargs", {"enable_thinking": False}),
        ("reasoning_effort", "low"),
        ("tools", TOOLS),
        ("tool_choice", "required"),
    ],
)
def test_a_field_that_would_have_no_effect_is_refused_by_name(server, name, value):
    for body, path in ((ABC, "/v1/completions"), (HELLO, CHAT)):
        assert name in post(server, body | {name: value}, path, status=400)["error"]["message"]


def test_defaults_and_labels_are_accepted(server):
    defaults = {"n": 1, "repetition_penalty": 1.0, "frequency_penalty": 0.0, "logprobs": None, "logit_bias": {}}
    defaults |= {"echo": False, "min_tokens": 0, "tools": [], "tool_choice": "auto", "user": "u", "of_a_router": 1}
    response = post(server, ABC | defaults | dict.fromkeys(UNSUPPORTED.keys() - defaults) | {"request_id": "r1"})
    assert (response["choices"][0]["text"], response["id"]) == ("abcdefgh", "cmpl-r1")


def test_chat_fields_reach_the_template(server):
    def prompt_tokens(**fields):
        return post(server, HELLO | fields, CHAT)["usage"]["prompt_tokens"]

    plain = len("user: hello\n>")
    assert prompt_tokens() == plain
    assert prompt_tokens(add_generation_prompt=False) == plain - 1
    assert prompt_tokens(add_special_tokens=True) == plain + 1
    assert prompt_tokens(chat_template_kwargs={"preamble": "12345"}) == plain + 5
    assert prompt_tokens(tools=TOOLS, tool_choice="none") == plain + len(json.dumps(TOOLS))


def test_a_stop_string_is_not_counted_as_a_cancel(model):
    with serving_free("--model", model, step_s=0.005) as server:
        response = post(server, ABC | {"stop": "c", "max_tokens": 4000, "ignore_eos": True})
        assert (response["usage"]["completion_tokens"], response["cbench"]["cancel_to_release_s"]) == (3, None)
        assert requests_ended(server, "stop") == 1 and "cancelled" not in server.text("/metrics")


def test_a_model_is_found_by_its_id(server, model):
    [listed] = json.loads(server.text("/v1/models"))["data"]
    for path in (model, quote(model, safe="")):
        assert json.loads(server.text(f"/v1/models/{path}")) == listed
    assert post(server, None, "/v1/models/other", status=404, method="GET")["error"]["code"] == "model_not_found"


def test_malformed_http_gets_a_400_and_no_traceback(model):
    body, header = gzip.compress(json.dumps(ABC).encode()), {"Content-Encoding": "gzip"}
    with serving_free("--model", model) as server:
        assert post(server, body, headers=header)["choices"][0]["text"] == "abcdefgh"
        for broken in (b"not gzip", body[:12] + b"\xff" * 20 + body[32:], body[:-20]):
            assert send(server, broken, headers=header)[0] == 400
        with socket.create_connection(("127.0.0.1", server.port)) as client:
            client.sendall(b"not http\r\n\r\n")
            assert b" 400 " in client.recv(100)
        server.process.terminate()
        assert "Traceback" not in server.process.communicate()[1]


@pytest.mark.parametrize("kind", ["text", "ids", "chat"])
def test_a_prompt_of_megabytes_is_refused_before_it_reaches_the_scheduler(server, kind):
    text = "word " * 1_600_000
    body = {"text": {"prompt": text}, "ids": {"prompt": [1] * 2_600_000}}.get(kind)
    body, path = (body, "/v1/completions") if body else ({"messages": [{"role": "user", "content": text}]}, CHAT)
    error = post(server, body, path, status=400)["error"]
    assert error["code"] == "too_long" and ("2600000 tokens" if kind == "ids" else "characters") in error["message"]
    assert "context of 8192" in error["message"]


@pytest.mark.cuda
def test_the_benchmark_of_the_servers_ceiling_runs(model):
    with free_server(CHECKOUT, model, 256) as server:
        streamed = read_streams(server, 256, 200)
    assert (streamed.events, streamed.tokens) == (51_200, 51_200) and streamed.seconds > 0


def test_256_streams_get_an_event_for_each_token(server):
    streamed = read_streams(Server(server.port, psutil.Process(server.process.pid)), 256, 100)
    assert (streamed.events, streamed.tokens) == (25_600, 25_600)


def test_a_stream_over_http_1_0_is_not_chunked(model):
    body = json.dumps(ABC | {"stream": True, "max_tokens": 26}).encode()
    with (
        serving_free("--model", model, step_s=0.005) as server,
        socket.create_connection(("127.0.0.1", server.port)) as client,
    ):
        client.sendall(b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        data = b"".join(iter(lambda: client.recv(1 << 16), b"")).partition(b"\r\n\r\n")[2]
    assert "".join(chunk["choices"][0]["text"] for chunk in events(data)) == string.ascii_lowercase


def test_a_reader_that_stalls_loses_no_token_and_holds_up_nobody(server):
    fields = LONG_STREAM | {"return_token_ids": True, "request_id": "x" * 256}
    post(server, ABC)
    before = requests_ended(server, "length")
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(fields))
        wait_until(lambda: requests_ended(server, "length") > before)
        assert post(server, ABC)["choices"][0]["text"] == "abcdefgh"
        chunks = events(connection.getresponse().read())
    token_ids = [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
    assert token_ids == [position % (EOS + 1) for position in range(1, 8001)]


def test_a_full_queue_answers_429(model):
    with (
        serving_free("--model", model, "--max-seqs", 1, "--max-queue", 0, step_s=0.02) as server,
        closing(HTTPConnection("127.0.0.1", server.port, timeout=60)) as running,
    ):
        running.request("POST", "/v1/completions", json.dumps(LONG_STREAM))
        assert running.getresponse().status == 200
        assert post(server, ABC | {"stream": True}, status=429)["error"]["code"] == "queue_full"


@pytest.mark.parametrize("return_token_ids", [False, True])
def test_a_chat_stream_names_its_role_once_and_counts_as_it_goes(server, return_token_ids):
    fields = {"messages": [{"role": "user", "content": "x" * 25}], "max_tokens": 4, "request_id": '""%b'}
    fields |= {"stream": True, "stream_options": {"continuous_usage_stats": True}, "return_token_ids": return_token_ids}
    chunks = events(send(server, fields, CHAT)[1])
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert deltas == [{"role": "assistant", "content": "!"}, {"content": '"'}, {"content": "#"}, {"content": "$"}]
    assert [chunk["usage"]["total_tokens"] for chunk in chunks] == [34, 35, 36, 37]
    assert {(chunk["id"], chunk["object"]) for chunk in chunks} == {('chatcmpl-""%b', "chat.completion.chunk")}
