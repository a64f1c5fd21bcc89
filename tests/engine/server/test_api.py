"""`cbench serve` with the real model, through the official client."""

import openai
import pytest

from cbench.engine.server.tokenizer import load_tokenizer
from tests.support.commands import serving

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def server():
    with serving("--api-key", "sesame") as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="sesame", max_retries=0) as opened:
        yield opened


@pytest.fixture(scope="module")
def complete(client):
    model = client.models.list().data[0].id
    return lambda prompt="One, two, three,", **options: client.completions.create(
        model=model, prompt=prompt, **{"max_tokens": 8, "temperature": 0} | options
    )


def test_chat_answers_and_stops_by_itself(client):
    response = client.chat.completions.create(model="", messages=QUESTION, temperature=0, max_tokens=40)
    assert "Paris" in response.choices[0].message.content and response.choices[0].finish_reason == "stop"
    assert response.cbench["queue_s"] >= 0 and response.cbench["preemptions"] == 0
    options = {
        "temperature": 0,
        "max_completion_tokens": response.usage.completion_tokens + 3,
        "stream_options": {"include_usage": True},
    }
    *chunks, last = client.chat.completions.create(
        model="", messages=QUESTION, stream=True, extra_body={"ignore_eos": True}, **options
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks).startswith(response.choices[0].message.content)
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert (last.usage.completion_tokens, last.usage.prompt_tokens) == (
        options["max_completion_tokens"],
        response.usage.prompt_tokens,
    )


def test_text_token_ids_and_a_stream_give_one_response(complete, smollm2):
    tokenizer, text = load_tokenizer(smollm2), complete().choices[0].text
    by_ids = complete(tokenizer.encode("One, two, three,"), extra_body={"return_token_ids": True}).choices[0]
    assert text.startswith(" four, five") and by_ids.text == tokenizer.decode(by_ids.token_ids) == text
    assert "".join(chunk.choices[0].text for chunk in complete(stream=True)) == text


def test_a_stop_string_may_span_tokens_and_is_left_out(complete):
    chunks = list(complete(stream=True, stop=["r, fi"]))
    assert ("".join(chunk.choices[0].text for chunk in chunks), chunks[-1].choices[0].finish_reason) == (" fou", "stop")


def test_sampling_follows_its_seed_and_its_truncation(complete):
    texts = [complete(temperature=1.5, seed=seed).choices[0].text for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    narrow = [
        complete(temperature=1.5, **options).choices[0].text
        for options in ({"top_p": 1e-6}, {"top_p": 0}, {"extra_body": {"top_k": 1}})
    ]
    assert narrow == [complete().choices[0].text] * 3


def test_too_long_a_request_is_refused_with_the_reason(complete):
    with pytest.raises(openai.BadRequestError, match="context of 8192"):
        complete(max_tokens=9000, stream=True)


def test_only_health_answers_without_the_key(client, server):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    assert "ok" in server.text("/health")
