"""A class's model, fields, tools, schema and images, as each API takes them."""

import base64
import io
import json
import re
from collections import Counter
from collections.abc import Iterator

import pytest
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from PIL import Image
from pydantic import TypeAdapter

from tests.support.apis import WITH_ROLES, answering
from tests.support.commands import TINY
from tests.support.mock_server import Whole

each_api = pytest.mark.parametrize("api", WITH_ROLES)
BODY_TYPES = {
    "chat": CompletionCreateParamsStreaming,
    "responses": ResponseCreateParamsStreaming,
    "messages": MessageCreateParamsStreaming,
}
CITY = {"type": "object", "properties": {"city": {"type": "string"}, "api_key": {"type": "string"}}}
TOOL = {"name": "weather", "description": "Of a city", "parameters": CITY}
IMAGE = {"width": 48, "height": 32}


def as_the_sdk_takes_it(api, body):
    """Without the keys that its types lack. They check a list only as it is read."""

    def read(value):
        if isinstance(value, dict):
            return {key: read(inner) for key, inner in value.items()}
        return list(map(read, value)) if isinstance(value, list | Iterator) else value

    adapter = TypeAdapter(BODY_TYPES[api])
    return read(adapter.validate_python(body))


def images_in(sent):
    found = re.findall(r'(?:base64,|"data": ")([\w+/=]+)"', json.dumps(sent.body))
    return [Image.open(io.BytesIO(base64.b64decode(data, validate=True))) for data in found]


@each_api
def test_a_session_with_tools_a_schema_and_images_is_a_valid_request(cbench, mock, api):
    server = mock(answering())
    keys = {"tools": [TOOL], "tool_choice": "weather", "json_schema": CITY, "images": IMAGE, "turns": 2, "requests": 2}
    done = cbench.run("--url", server.url, "--api", api, **keys)
    first, second = server.load
    for sent in server.load:
        sent.body.pop("temperature")  # Anthropic's own models no longer take one
        assert as_the_sdk_takes_it(api, sent.body) == sent.body and "ignore_eos" not in sent.body
        assert json.dumps(sent.body, sort_keys=True).count(json.dumps(CITY, sort_keys=True)) == 2
        assert "weather" in str(sent.body["tool_choice"])
    turns = "input" if api == "responses" else "messages"
    assert second.body[turns][:1] == first.body[turns] and second.body[turns][1]["content"] == " a" * 4
    assert done.warnings.keys().isdisjoint({"prompt_length_drift", "output_length_drift"})


@each_api
def test_a_files_conversation_is_put_into_the_apis_own_form(cbench, mock, tmp_path, api):
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Rome"}'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": "Asking.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "Sunny"},
    ]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": messages}))
    server = mock(answering())
    cbench.run("--url", server.url, "--api", api, prompts="rows.jsonl", prompt_tokens=None, requests=1, images=IMAGE)
    body = {key: value for key, value in server.load[0].body.items() if key not in ("temperature", "ignore_eos")}
    assert as_the_sdk_takes_it(api, body) == body and len(images_in(server.load[0])) == 1
    assert all(json.dumps(body).count(text) == 1 for text in ("Be brief.", "Weather?", "Asking.", "Rome", "Sunny"))
    assert ("Be brief." in body.get("system", "")) == (api == "messages")


def test_tools_may_be_written_for_any_api_and_in_a_file(cbench, mock, tmp_path):
    anthropics, mcps = (
        {"name": "weather", "description": "Of a city", key: CITY} for key in ("input_schema", "inputSchema")
    )
    forms = [TOOL, {"type": "function", "function": TOOL}, {"type": "function", **TOOL}, anthropics, mcps]
    (tmp_path / "tools.json").write_text(json.dumps({"tools": forms}), "utf-16")
    server = mock(answering())
    done = cbench.run("--url", server.url, tools="tools.json", requests=1)
    assert server.load[0].body["tools"] == [{"type": "function", "function": TOOL}] * 5
    assert server.load[0].body["ignore_eos"] and "unasked_cache_hits" not in done.warnings
    cbench.into_folder("run", "--url", server.url, "--like", done.folder)
    assert server.load[1].body["tools"] == server.load[0].body["tools"]


def test_every_image_has_its_size_and_pixels_of_its_own(cbench, mock):
    sizes = [{"width": 48, "height": 32, "weight": 3}, {"width": 1, "height": 9}]
    server = mock(answering())
    for _ in range(2):
        cbench.run("--url", server.url, requests=40, images={"sizes": sizes, "count": {"min": 0, "max": 2}})
    by_request = [images_in(sent) for sent in server.load]
    images = [image for found in by_request for image in found]
    counts, large = Counter(image.size for image in images), [image for image in images if image.width > 1]
    assert set(map(len, by_request)) == {0, 1, 2} and counts[48, 32] > 2 * counts[1, 9] > 0
    assert len({image.tobytes() for image in large}) == len(large)
    assert sorted(map(len, by_request[:40])) == sorted(map(len, by_request[40:]))


def test_a_large_body_arrives_whole_and_its_connection_is_used_again(cbench, mock):
    server = mock(answering())
    arrival = {"concurrency": 1, "think": "200ms"}  # the response's last bytes come after its last event
    keys = {"images": {"width": 1600, "height": 1600, "count": 4}, "arrival": arrival, "requests": 2}
    assert cbench.run("--url", server.url, **keys).summary["requests"]["ok"] == 2
    assert int(server.load[1].headers["content-length"]) > 8e6 and server.load[1].is_on_reused_connection
    assert [len(image.tobytes()) for image in images_in(server.load[1])] == [3 * 1600**2] * 4


def test_classes_have_their_own_models_and_fields_and_the_report_is_by_model(cbench, mock):
    server = mock(answering(), models=("base", "sql", "a", "b"))
    classes = [
        {"name": "x", "model": "sql", "extra_body": {"top_k": 5, "seed": 1, "temperature": None}, "requests": 4},
        {"name": "y", "model": ["a", "b"], "turns": 2, "requests": 40},
    ]
    flags = ("--url", server.url, "--api", "chat", "--extra-body", '{"seed": 2}')
    done = cbench.run(*flags, classes=classes, requests=None, slo={"e2e": "60s"})
    for sent in server.load:
        is_x = sent.body["model"] == "sql"
        assert (sent.body["seed"], "top_k" in sent.body, "temperature" in sent.body) == (2, is_x, not is_x)
    counts = Counter(sent.body["model"] for sent in server.load)
    assert counts == Counter(done.requests["model"]) and counts.keys() == {"sql", "a", "b"}
    assert {name: group["requests"]["ok"] for name, group in done.summary["models"].items()} == counts
    assert done.requests.groupby("session")["model"].nunique().max() == 1
    assert re.search(r"^sql +4 of 4 +100%", done.out, re.MULTILINE) and "3 models" in done.out


def test_vllms_adapters_and_random_images(cbench, mock):
    server = mock(answering(), owned_by="vllm")
    line = f"--base-url {server.url} --backend openai-chat --endpoint /v1/chat/completions --dataset-name random-mm"
    line += " --num-prompts 6 --random-input-len 8 --random-output-len 4 --max-concurrency 1"
    line += " --lora-modules a 7 c --lora-assignment round-robin --random-mm-base-items-per-request 2"
    buckets = "--random-mm-bucket-config", "{(32, 48, 1): 1, (8, 8, 16): 0}"
    done = cbench.into_folder(
        "run", *line.split(), *buckets, "--random-mm-limit-mm-per-prompt", '{"image": 3, "video": 0}'
    )
    assert [sent.body["model"] for sent in server.load] == ["a", "7", "c"] * 2
    assert "does not list a, 7 and c" in done.warnings["model_not_listed"]
    assert {tuple(image.size for image in images_in(sent)) for sent in server.load} == {((48, 32), (48, 32))}
    assert "no video" in cbench("run", *line.split(), buckets[0], "{(8, 8, 16): 1}", code=2).err


def test_vllm_is_asked_for_whole_responses_in_the_way_that_each_route_has(cbench, mock):
    server = mock(answering(), owned_by="vllm")
    for api in ("responses", "messages"):
        cbench.run("--url", server.url, "--api", api, requests=1)
    responses, messages = (sent.body for sent in server.load)
    assert responses.keys() == {"model", "stream", "temperature", "ignore_eos", "max_output_tokens", "input"}
    assert messages.keys() == {"model", "stream", "temperature", "min_tokens", "max_tokens", "messages"}
    assert messages["min_tokens"] == 4


def test_a_refused_model_or_feature_ends_the_command_before_the_load(cbench, mock):
    def script(sent):
        if sent.body["model"] != "m" or "tools" in sent.body:
            return Whole(404 if sent.body["model"] != "m" else 400, {"error": {"message": "not enabled"}})
        return answering()(sent)

    server = mock(script)
    error = cbench.run("--url", server.url, "--api", "chat", model=["m", "typo"], code=1).err
    assert "refused the model typo" in error and "It has m." in error
    assert "not enabled" in cbench.run("--url", server.url, tools=[TOOL], code=1).err and not server.load


@pytest.mark.parametrize(
    ("flags", "keys", "message"),
    [
        ("--api completions", {"tools": [TOOL], "images": IMAGE}, "completions API cannot carry tools and images"),
        ("", {"tools": [{"description": "x"}]}, "tool 1 has no name"),
        ("", {"tools": [{"name": "x", "paramters": CITY}]}, "did you mean parameters"),
        ("", {"temperature": 0.7}, "did you mean extra_body.temperature"),
        ("", {"tools": "absent.json"}, "absent.json cannot be read"),
        ("", {"tools": [TOOL], "tool_choice": "wether"}, "did you mean weather"),
        ("", {"schema": CITY}, "did you mean json_schema"),
        ("", {"images": {"width": 64}}, "needs width and height"),
        ("", {"images": {"width": 8000, "height": 8000, "count": 9}}, "at most 67,108,864 pixels"),
        ("", {"extra_body": {"n": 2}}, "n must be 1"),
        ("", {"extra_body": {"litellm": {"api_key": "sk-123456"}}}, "api_key is a secret"),
        ("", {"batch_size": 4}, "batch_size is for embeddings"),
    ],
)
def test_what_cannot_be_sent_is_refused_before_any_request(cbench, mock, flags, keys, message):
    server = mock()
    error = cbench.run("--url", server.url, *flags.split(), code=2, **keys).err
    assert message in error and "sk-123456" not in error and not server.sent


def test_the_simulator_and_the_bundled_engine_say_what_they_cannot_represent(cbench):
    keys = {"tools": [TOOL], "json_schema": CITY, "images": IMAGE, "model": ["a", "b"], "model_order": "round-robin"}
    done = cbench.simulate(**keys)
    assert all(word in done.warnings["not_represented"] for word in ("tool", "constrained", "images", "LoRA"))
    assert list(done.summary["models"]) == ["a", "b"] and "not_represented" not in cbench.simulate().warnings
    assert "cannot serve a JSON schema, images and tools" in cbench.run(*TINY, code=2, **keys).err
    assert "no LoRA adapters" in cbench.run(*TINY, model=["a", "b"], code=2).err
    assert "has no messages API" in cbench.run(*TINY, "--api", "messages", code=2).err
    assert "no model of embeddings" in cbench.simulate("--api", "embeddings", code=2).err
