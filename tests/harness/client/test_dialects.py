"""Each server is recognized, and gets requests in a format that it accepts."""

from threading import Event

import numpy as np
import pytest

from cbench.harness.client.options import ClientOptions
from cbench.harness.errors import CbenchError
from cbench.harness.targets.endpoint import Endpoint
from cbench.harness.workload.schedule.schedule import RequestStream, Schedule
from tests.support.mock_server import DONE, Whole, event, steady

BASE_FIELDS = {"model", "prompt", "messages", "max_tokens", "stream", "stream_options", "temperature"}


def schedule(priority=None, **stream):
    return Schedule(
        [RequestStream("c", np.array([16, 16]), np.array([4, 4]), np.zeros(1), priority=priority, **stream)], None
    )


def prepared(url, workload=None, **options):
    endpoint = Endpoint([url], ClientOptions(**options), lambda _: None)
    endpoint.prepare(workload or schedule())
    return endpoint


@pytest.mark.parametrize(
    ("server", "dialect", "prompt", "fields"),
    [
        ({"owned_by": "vllm"}, "vllm", list, {"ignore_eos": True, "priority": 5}),
        ({"owned_by": "vllm-frontend-rs"}, "vllm", list, {"ignore_eos": True, "priority": 5}),
        ({"owned_by": "sglang"}, "sglang", list, {"ignore_eos": True, "priority": -5}),
        (
            {"owned_by": "local", "routes": {"/get_model_info": {"model_path": "m"}}},
            "sglang",
            list,
            {"ignore_eos": True, "priority": -5},
        ),
        ({"owned_by": "tensorrt_llm"}, "tensorrt-llm", list, {"ignore_eos": True, "priority": 0.5}),
        ({"owned_by": "nvidia"}, "dynamo", list, {"ignore_eos": True}),
        ({"owned_by": "system", "routes": {"/v1/metrics": "num_requests_running 0"}}, "nim", str, {"ignore_eos": True}),
        ({"owned_by": "Triton Inference Server"}, "triton", str, {"ignore_eos": True}),
        ({"owned_by": "llamacpp"}, "llama.cpp", list, {"ignore_eos": True, "timings_per_token": True}),
        ({"routes": {"/info": {"model_id": "m"}}}, "tgi", str, {}),
        ({"routes": {"/api/version": {"version": "1"}}}, "ollama", "chat", {}),
        (
            {"owned_by": "openai", "routes": {"/health/liveliness": "I'm alive!"}},
            "litellm",
            "chat",
            {"ignore_eos": True},
        ),
        ({"owned_by": "openai"}, "generic", str, {"ignore_eos": True}),
        ({"owned_by": "system"}, "openai", str, {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_server_gets_its_dialect(mock, server, dialect, prompt, fields):
    server = mock(**server)
    client = prepared(f"{server.url}/v1/", schedule(priority=5)).config().client
    body = server.sent[0].body
    assert client.dialect == dialect and (type(body["prompt"]) if "prompt" in body else client.api) == prompt
    assert {name: value for name, value in body.items() if name not in BASE_FIELDS} == fields


@pytest.mark.parametrize(
    ("owned_by", "priorities", "code", "text"),
    [
        ("vllm", [0, 5], "priority_needs_flag", "--scheduling-policy priority"),
        ("tensorrt_llm", [1, 0], "priority_needs_flag", "waiting_queue_policy"),
        ("nvidia", [None, None], "field_not_sent", "priority"),
    ],
)
def test_priorities_are_converted_and_the_user_is_told_what_they_need(cbench, mock, owned_by, priorities, code, text):
    server, classes = mock(owned_by=owned_by), [{"name": "first", "output_tokens": 3}, {"name": "later", "priority": 5}]
    warnings = cbench.run("--url", server.url, requests=2, classes=classes).warnings
    assert [sent.body.get("priority") for sent in sorted(server.load, key=lambda sent: sent.wanted)] == priorities
    assert {"priority_needs_flag", "field_not_sent"} & set(warnings) == {code} and text in warnings[code]


def test_a_refused_priority_is_found_before_the_load(mock):
    server = mock(lambda sent: Whole(400, "Priority scheduling is not enabled."), owned_by="sglang")
    with pytest.raises(CbenchError, match="--enable-priority-scheduling"):
        prepared(server.url, schedule(priority=1))


def test_a_reasoning_model_gets_a_trial_of_16_tokens(mock):
    refusal = Whole(400, {"error": {"message": "Invalid 'max_output_tokens': integer below minimum value."}})
    server = mock(lambda sent: refusal if sent.wanted < 16 else steady()(sent), owned_by="system")
    prepared(server.url).wait_until_idle()
    assert [sent.wanted for sent in server.sent] == [2, 16, 16]


def test_a_route_in_the_url_is_the_one_that_is_used(mock):
    server = mock(owned_by="vllm")
    prepared(f"{server.url}/v1/chat/completions")
    assert {sent.path for sent in server.sent} == {"/v1/chat/completions"}


def test_an_azure_deployment_gets_its_route_version_and_key(mock):
    server = mock()
    prepared(f"{server.url}/openai/deployments/gpt?api-version=2024-10-21", api_key="azure-key")
    [sent] = server.sent
    assert sent.path == "/openai/deployments/gpt/chat/completions?api-version=2024-10-21"
    assert (sent.headers["api-key"], sent.body["model"], sent.body["max_completion_tokens"]) == ("azure-key", "gpt", 2)


def test_a_session_continues_with_token_ids_only_if_the_server_returns_them(mock):
    def with_ids(sent):
        choice = {"text": "a", "token_ids": [7, 8], "finish_reason": "length"}
        return [(0, event({"choices": [choice]}) + DONE)]

    session = schedule(session_starts=np.array([0, 2]), think_s=np.zeros(2))
    assert prepared(mock(owned_by="vllm").url, session).config().client.prompts == "text"
    server = mock(with_ids, owned_by="vllm")
    prepared(server.url, session).run(session, "salt", lambda _: None, Event())
    first, second = (sent.body["prompt"] for sent in server.load)
    assert second[:18] == [*first, 7, 8]


def test_a_routers_refusal_gets_no_hint_that_its_message_does_not_support(mock):
    with pytest.raises(CbenchError) as refusal:
        prepared(mock(lambda _: Whole(400, {"error": {"message": "no worker can take this"}}), owned_by="sglang").url)
    assert str(refusal.value).endswith("HTTP 400: no worker can take this")


def test_a_strict_chat_only_server_is_found_out(cbench, mock):
    def script(sent):
        if not sent.path.endswith("/chat/completions"):
            return Whole(404, "no")
        return Whole(400, "unknown field") if {"ignore_eos", "max_tokens"} & set(sent.body) else steady()(sent)

    client = cbench.run("--url", mock(script).url).summary["contract"]["client"]
    assert (client["api"], client["dialect"], client["ignore_eos"]) == ("chat", "openai", False)


@pytest.mark.parametrize(
    ("answer", "flags", "fix"),
    [
        (Whole(401, {"error": {"message": "bad key"}}), (), "OPENAI_API_KEY"),
        (Whole(404, {"message": "The model `x` does not exist"}), ("--model", "x"), "--model: it has m"),
        (Whole(400, {"detail": "maximum context length is 8 tokens"}), (), "prompt_tokens"),
        (Whole(404, "<html>Not here</html>"), (), "check the path"),
        (Whole(308, "moved"), (), "Redirects"),
    ],
    ids=["key", "model", "too-long", "path", "redirect"],
)
def test_a_refused_trial_ends_the_run_with_the_message_and_a_fix(cbench, mock, answer, flags, fix):
    server = mock(lambda _: answer)
    done = cbench.run("--url", server.url, *flags, code=1)
    assert fix in done.err and f"HTTP {answer.status}: " in done.err and not server.load and not done.folder.exists()


def test_one_of_several_models_must_be_chosen(cbench, mock):
    assert "a, b" in cbench.run("--url", mock(models="ab").url, code=2).err


@pytest.mark.parametrize(("tokens_per_word", "template", "expected"), [(1, 30, 30), (1, 500, 500), (3, 0, 2)])
def test_words_that_split_into_tokens_are_not_taken_for_a_template(mock, tokens_per_word, template, expected):
    server = mock(lambda sent: steady(extra_prompt=template + (tokens_per_word - 1) * sent.prompt_tokens)(sent))
    assert prepared(server.url, api="chat").config().client.template_tokens == expected
