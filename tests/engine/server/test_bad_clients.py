"""Clients that misbehave get an error or a clean cancel, and harm nobody else."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest

from tests.support.commands import CBENCH, TINY, started, wait_until


def post(server, body, path="/v1/completions"):
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body))
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def open_stream(server, max_tokens):
    body = json.dumps({"prompt": [1, 2, 3], "max_tokens": max_tokens, "stream": True}).encode()
    client = socket.socket()
    client.connect(("127.0.0.1", server.port))
    client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
    return client


def is_drained(server):
    metrics = server.metrics()
    return metrics["running"] == metrics["waiting"] == metrics["kv_usage"] == 0


BAD_FIELDS = [
    *({"prompt": prompt} for prompt in ("", [], [512], [-1], [2**70], ["a", "b"], [1.5], None, {})),
    *(
        {"prompt": "a", name: value}
        for name, values in {
            "max_tokens": (0, -1, 1.5, 10**30, 100_000),
            "temperature": (-1, 1e9, "hot"),
            "top_p": (-0.1, 2),
            "top_k": (-2,),
            "stop": ("", ["a"] * 99),
            "n": (2,),
            "priority": (10**30,),
        }.items()
        for value in values
    ),
]


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff\xfe", b"[" * 100_000, b'{"prompt":"a","top_p":NaN}', *BAD_FIELDS],
    ids=lambda b: str(b)[:40],
)
def test_a_bad_body_gets_an_openai_style_error(tiny_server, body):
    status, response = post(tiny_server, body)
    assert (status, response["error"]["type"]) == (400, "invalid_request_error") and response["error"]["message"]


def test_other_mistakes_have_their_own_status(tiny_server):
    mistakes = [
        (b" " * (9 << 20),),
        ({}, "/v1/nothing"),
        ({"prompt": "a", "model": "x"},),
        ({"messages": []}, "/v1/chat/completions"),
    ]
    responses = [post(tiny_server, *mistake) for mistake in mistakes]
    assert [status for status, _ in responses] == [413, 404, 404, 400] and all(
        response["error"]["message"] for _, response in responses
    )


def test_a_thousand_disconnects_leave_every_block_free(tiny_server):
    bystander = {"prompt": [7, 8], "max_tokens": 400, "temperature": 0}
    alone = post(tiny_server, bystander)[1]["choices"]
    with ThreadPoolExecutor(1) as thread:
        beside = thread.submit(post, tiny_server, bystander)
        for _ in range(20):
            clients = [open_stream(tiny_server, 4000) for _ in range(50)]
            assert all(client.recv(100).startswith(b"HTTP/1.1 200") for client in clients)
            for client in clients:
                client.close()
    assert beside.result()[1]["choices"] == alone and wait_until(lambda: is_drained(tiny_server))
    assert float(tiny_server.text("/metrics").split('cbench_requests_total{reason="cancelled"} ')[1].split()[0]) >= 1000
    _, whole = post(tiny_server, {"prompt": [5] * 8190, "max_tokens": 2})  # it needs every block
    assert (whole["usage"]["total_tokens"], whole["cbench"]["preemptions"]) == (8192, 0)


def test_a_port_in_use_is_reported_before_the_model_loads(cbench, tiny_server):
    assert "--port" in cbench("serve", *TINY, "--port", tiny_server.port, code=1).err


@pytest.mark.parametrize(("flags", "is_warned"), [((), True), (("--api-key", "k"), False)])
def test_listening_beyond_loopback_without_a_key_is_warned_of(flags, is_warned):
    with started(
        *CBENCH, "serve", "--model", "tiny", "--host", "0.0.0.0", *flags
    ) as process:  # it ends before it listens
        assert ("--api-key" in process.communicate()[1]) == is_warned
