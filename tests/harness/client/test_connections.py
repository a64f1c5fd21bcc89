"""URLs, certificates, proxies and connections."""

import pickle
import socket
import ssl
import subprocess
import sys
import threading
import time
from contextlib import suppress

import numpy as np
import pytest

from cbench.harness.client.http.address import _ssl_context, parse_address
from cbench.harness.client.http.connection import Connection, ConnectionPool
from cbench.harness.client.http.fetch import run_async
from cbench.harness.client.options import ClientOptions
from cbench.harness.client.protocol.bodies import RequestFormat
from cbench.harness.client.protocol.dialects import DIALECTS
from cbench.harness.client.server.trial import send_trial
from cbench.harness.errors import BadInput
from tests.support.mock_server import steady

FORMAT = RequestFormat(DIALECTS["generic"], "completions", "m", True, 20)


@pytest.mark.parametrize(
    ("url", "api_path", "api"),
    [
        ("host:8000", "/v1", None),
        ("http://host/v1/", "/v1", None),
        ("http://host/v1/models", "/v1", None),
        ("http://host/v1/chat/completions", "/v1", "chat"),
        ("http://host/team/completions/", "/team", "completions"),
        ("https://host/v1beta/openai/", "/v1beta/openai", None),
        ("https://name.openai.azure.com/", "/openai/v1", None),
        ("https://name.openai.azure.com/openai/v1/", "/openai/v1", None),
        ("https://gateway/openai/deployments/gpt?api-version=1", "/openai/deployments/gpt", None),
        ("https://gateway/openai/deployments/gpt/chat/completions", "/openai/deployments/gpt", "chat"),
    ],
)
def test_a_url_gives_the_api_path_and_may_choose_the_api(url, api_path, api):
    address = parse_address(url)
    assert (address.api_path, address.api) == (api_path, api)


@pytest.mark.parametrize(
    ("options", "urls", "message"),
    [
        ({"api": "completions"}, ["host/v1/chat/completions"], "choose one"),
        ({}, ["a/v1/chat/completions", "b/v1/completions"], "choose one"),
        ({}, ["host/v1/rerank"], "/rerank is not supported"),
        ({"extra_body": {"n": 2}}, ["host"], "n must be 1"),
        ({"extra_body": {"echo": True}}, ["host"], "echo"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(options, urls, message):
    with pytest.raises(BadInput, match=message):
        ClientOptions(**options).addresses(urls)


@pytest.mark.parametrize(
    ("host", "is_proxied"),
    [("10.1.2.3", False), ("11.1.2.3", True), ("[fd00::1]", False), ("a.corp", False), ("a.example", True)],
)
def test_no_proxy_takes_names_and_cidr_ranges(host, is_proxied, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://me:password@proxy:3128")
    monkeypatch.setenv("no_proxy", ".corp, 10.0.0.0/8,fd00::/8")
    assert parse_address(f"http://{host}:8000").proxy_name == ("proxy:3128" if is_proxied else None)


def test_a_names_addresses_are_tried_in_turn(mock):
    first, second = mock(), mock()

    async def connect_twice():
        pool = ConnectionPool(parse_address(first.url))
        pool._peers = [socket.getaddrinfo("127.0.0.1", s.port, type=socket.SOCK_STREAM)[0] for s in (first, second)]
        ports = [(await pool.connect()).sock.getpeername()[1]]
        first.close()
        ports.append((await pool.connect()).sock.getpeername()[1])
        pool.close()
        return ports

    assert run_async(connect_twice()) == [first.port, second.port]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux timestamps TCP packets")
def test_a_slow_reader_does_not_delay_a_timestamp(mock, monkeypatch):
    feed = Connection.feed

    def feed_and_stall(self, data, timestamp):
        feed(self, data, timestamp)
        if data.startswith(b"HTTP"):
            time.sleep(1.2)

    monkeypatch.setattr(Connection, "feed", feed_and_stall)
    record = send_trial(parse_address(mock(steady(300)).url), FORMAT, 4, 3).record
    assert 0.3 <= np.frombuffer(record.event_times)[0] - record.sent_s < 1 and record.ended_s > 1.2


@pytest.fixture
def tls(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    request += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context, str(certificate)


def test_https_checks_the_certificate(cbench, mock, tls, monkeypatch):
    server = mock(tls=tls[0])
    assert "SSL_CERT_FILE" in cbench.run("--url", server.url, code=1).err
    monkeypatch.setenv("SSL_CERT_FILE", tls[1])
    assert cbench.run("--url", server.url).summary["requests"]["ok"] == 4


def test_https_goes_through_a_proxys_tunnel(cbench, mock, tls, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", tls[1])
    server, heads = mock(tls=tls[0]), []

    def pipe(source, target):
        with suppress(OSError), source:
            while data := source.recv(65536):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def accept():
        with suppress(OSError):
            while True:
                client = listener.accept()[0]
                heads.append(client.recv(4096).decode())
                upstream = socket.create_connection(("127.0.0.1", server.port))
                client.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
                for pair in ((client, upstream), (upstream, client)):
                    threading.Thread(target=pipe, args=pair, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        done = cbench.run("--url", server.url, "--proxy", f"http://me:pw@127.0.0.1:{listener.getsockname()[1]}")
    assert done.summary["requests"]["ok"] == 4 and "proxy-authorization" not in server.load[0].headers
    assert (
        all(head.startswith(f"CONNECT 127.0.0.1:{server.port} ") and "Basic bWU6cHc=" in head for head in heads)
        and heads
    )


def test_http_goes_through_the_proxy_of_the_environment(cbench, mock, monkeypatch):
    proxy = mock()
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "")
    done = cbench.run("--url", "http://model.invalid:81", "--model", "m")
    assert done.summary["contract"]["client"]["proxy"] == f"127.0.0.1:{proxy.port}"
    assert {sent.path for sent in proxy.load} == {"http://model.invalid:81/v1/completions"}


def test_a_port_with_no_server_is_named(cbench):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "Connection refused" in cbench.run("--url", f"127.0.0.1:{closed.getsockname()[1]}", code=1).err


def test_a_worker_on_another_machine_needs_neither_ssl_cert_file_nor_the_file(mock, tls, monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", tls[1])
    shipped = pickle.dumps(parse_address(mock(tls=tls[0]).url))
    monkeypatch.delenv("SSL_CERT_FILE")
    (tmp_path / "certificate.pem").unlink()
    _ssl_context.cache_clear()
    assert send_trial(pickle.loads(shipped), FORMAT, 4).record.outcome == "ok"
