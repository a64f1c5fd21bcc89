"""No secret reaches a record, in whatever field and encoding a server echoes it."""

import base64
import html
import json
import random
import string
from itertools import count
from urllib.parse import quote, quote_plus

import msgspec
import pytest

from cbench.harness.client.http.redaction import Redactor, secrets_in_command
from cbench.harness.client.options import ClientOptions
from cbench.harness.client.protocol.bodies import RequestFormat
from cbench.harness.client.protocol.dialects import DIALECTS
from cbench.harness.client.server.trial import send_trial
from tests.support.mock_server import DONE, Whole, event, steady, token

ENCODINGS = {
    "plain": str,
    "percent": lambda key: quote(key, safe=""),
    "percent, but not /": quote,
    "form": quote_plus,
    "percent twice": lambda key: quote(quote(key, safe=""), safe=""),
    "lower case": lambda key: quote(key, safe="").lower(),
    "json": lambda key: json.dumps(key)[1:-1].replace("/", "\\/"),
    "go json": lambda key: "".join(char if char.isalnum() else f"\\u{ord(char):04x}" for char in key),
    "html": html.escape,
    "html numbers": lambda key: "".join(char if char.isalnum() else f"&#{ord(char)};" for char in key),
    "hex": lambda key: key.encode().hex(),
    "base64": lambda key: base64.b64encode(key.encode()).decode(),
    "base64 of the header": lambda key: base64.urlsafe_b64encode(f"Bearer {key}".encode()).decode(),
    "base64 of a login": lambda key: base64.b64encode(f"user:{key}".encode()).decode(),
}
FIELDS = {
    "message": lambda echo: Whole(401, {"error": {"message": f"bad key {echo}"}}),
    "code": lambda echo: Whole(401, {"error": {"message": "no", "code": echo}}),
    "code, where it is cut": lambda echo: Whole(401, {"error": {"code": "x" * 80 + echo}}),
    "message, where it is cut": lambda echo: Whole(500, "x" * 370 + echo),
    "type": lambda echo: Whole(400, {"error": {"message": "no", "type": echo}}),
    "nested detail": lambda echo: Whole(422, {"detail": [{"input": {"key": echo}}]}),
    "finish_reason": lambda echo: [(0, token("a", finish=echo) + DONE)],
    "error event": lambda echo: [(0, event({"error": echo, "error_type": echo}))],
    "bad event": lambda echo: [(0, b"data: " + b"x" * 350 + echo.encode() + b"\n\n")],
    "not a stream": lambda echo: Whole(200, f"<p>{echo}</p>"),
}


def test_no_part_of_a_key_survives_in_any_field_or_encoding(mock):
    draw, answer = random.Random(0), []
    server = mock(lambda _: answer[-1])
    request_format = RequestFormat(DIALECTS["vllm"], "completions", "m", True, 20)
    for field, respond in FIELDS.items():
        for encoding, encode in ENCODINGS.items():
            parts = ["".join(draw.choices(string.ascii_letters + string.digits, k=11)) for _ in range(3)]
            key = draw.choice("/+=&\"'<é").join(parts)
            options, query = draw.choice(
                [
                    (ClientOptions(api_key=key), ""),
                    (ClientOptions(headers=[f"X-Key: {key}"]), ""),
                    (ClientOptions(extra_body={"auth": [{"value": key}]}), ""),
                    (ClientOptions(secrets=[key]), ""),
                    (ClientOptions(), f"?key={quote(key, safe='')}"),
                ]
            )
            answer.append(respond(echo := encode(key)))
            record = send_trial(options.addresses([server.url + query])[0], request_format, 4).record
            stored = msgspec.json.encode(record).decode()
            leaked = [echo[n : n + 10] for n in range(len(echo) - 9) if echo[n : n + 10] in stored]
            assert "[hidden]" in stored and not leaked[2:], (field, encoding, key, stored)  # "Bearer " may remain
            assert not any(part in stored for part in parts), (field, encoding)


def test_text_without_a_secret_is_unchanged():
    text = "max_tokens=16 is < 32 at /v1/completions?a=1 (100% sure)"
    assert Redactor(("sk-a/b+c", "1", "")).redact(text) == text


@pytest.mark.parametrize(
    ("command", "secrets"),
    [
        (["vllm", "serve", "m", "--api-key", "A", "B", "--max-num-batched-tokens", "4096"], ["A", "B"]),
        (["env", "HF_TOKEN=A", "serve", "--api-key=B", "--tokenizer", "name", "--port", "1"], ["A", "B"]),
        (["sh", "-c", "VLLM_API_KEY='A' exec serve --hf-token B"], ["A", "B"]),
    ],
)
def test_keys_are_found_in_a_command(command, secrets):
    assert secrets_in_command(command) == secrets


def test_no_secret_reaches_a_result_folder_or_the_terminal(cbench, mock, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-SECRET1")
    numbers = count()

    def echo(sent):
        seen = f"{sent.path} {sent.headers['authorization']} {sent.headers['x-team']} {sent.body['api_key']}"
        return Whole(500, {"error": {"message": seen, "code": seen}})

    server = mock(lambda sent: echo(sent) if next(numbers) % 2 == 0 else steady()(sent))
    headers = ("--header", "X-Team=SECRET2", "--header", "X-B: c=d")
    extra_body = '{"api_key": "SECRET3", "top_k": 5, "temperature": null}'
    done = cbench.run("--url", f"{server.url}/v1?key=a/SECRET4+b", *headers, "--extra-body", extra_body)
    sent = server.load[0]
    assert (sent.headers["authorization"], sent.headers["x-b"], sent.body["top_k"]) == ("Bearer sk-SECRET1", "c=d", 5)
    assert "temperature" not in sent.body and sent.path.endswith("?key=a%2FSECRET4+b")
    texts = [done.out, done.err, done.requests.to_csv(), *(path.read_text("latin-1") for path in done.folder.iterdir())]
    assert not any(f"SECRET{n}" in text for text in texts for n in range(1, 5))
    assert "[hidden]" in done.warnings["failures"]
