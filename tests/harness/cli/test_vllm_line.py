import json
import shlex
import socket
import threading

import pytest

import cbench as api
from tests.support.mock_server import steady

USUAL = """--backend vllm --model org/m --served-model-name m --endpoint /v1/completions --dataset-name random
    --random-input-len 40 --random_output_len=5 --random-prefix-len 10 --num-prompts 12 --request-rate inf
    --max-concurrency 3 --ignore-eos --seed 1 --temperature 0 --trust-remote-code --disable-tqdm --num-warmups 2
    --goodput ttft:60000 tpot:5000 --percentile-metrics ttft,tpot,itl,e2el --metric-percentiles 50,99.9
    --metadata tp=1 gpu=h100 --header a=1 b=2 --save-result --save-detailed --result-dir out --result-filename r.json"""


def run(cbench, line, code=0):
    return cbench.into_folder("run", *shlex.split(line), code=code)


def test_a_pasted_line_runs_with_vllm_s_meaning_and_writes_its_result_file(cbench, mock):
    server = mock(steady(20, 10), owned_by="vllm")
    done = run(cbench, f"vllm bench serve --host 127.0.0.1 --port {server.port} {USUAL}")
    assert len(server.load) == 2 + 12 and server.peak == 3
    for sent in server.load[2:]:
        assert (sent.path, sent.prompt_tokens, sent.wanted) == ("/v1/completions", 50, 5)
        assert (sent.body["model"], sent.body["temperature"], sent.body["ignore_eos"]) == ("m", 0, True)
        assert (sent.headers["a"], sent.headers["b"]) == ("1", "2")
        assert sent.body["prompt"][:10] == server.load[2].body["prompt"][:10]
    assert done.summary["slo"]["met"] and done.json("run")["tags"] == {"tp": "1", "gpu": "h100"}

    result = json.loads((cbench.home / "out/r.json").read_text())
    expected = {"model_id": "org/m", "backend": "vllm", "request_rate": "inf", "max_concurrency": 3, "gpu": "h100"}
    expected |= {"completed": 12, "failed": 0, "total_input_tokens": 600, "total_output_tokens": 60}
    assert {key: result[key] for key in expected} == expected
    assert result["request_goodput"] == result["request_throughput"] == 12 / result["duration"]
    assert result["median_tpot_ms"] == pytest.approx(done.summary["latency_ms"]["tpot"]["p50"])
    assert result["p50_ttft_ms"] == pytest.approx(done.summary["latency_ms"]["ttft_from_send"]["p50"])
    assert result["p99.9_e2el_ms"] >= result["median_e2el_ms"] and [len(gaps) for gaps in result["itls"]] == [4] * 12
    cbench.into_folder("compare", "out/r.json", done.folder)


def test_the_random_dataset_has_vllm_s_defaults_and_ranges(cbench):
    simulate = f"--simulate {cbench.profile()} --seed 0"
    done = run(cbench, f"{simulate} --random-input-len 10 --random-output-len 3 --random-range-ratio 0.25")
    sent = done.requests
    assert len(sent) == 1000 and not sent["scheduled_s"].any()
    assert (set(sent["prompt_tokens"]), set(sent["output_tokens"])) == (set(range(7, 14)), {2, 3, 4})
    sent = run(cbench, f"{simulate} --output-len 2 --num-prompts 3").requests
    assert sent["prompt_tokens"].tolist() == [1024] * 3 and not sent["scheduled_s"].any()


@pytest.mark.parametrize(
    ("flags", "process"),
    [
        ("--random-input-len 9 --burstiness 0.25", "gamma (rate 5, burstiness 0.25)"),
        ("--random-input-len 9 --burstiness inf", "constant (rate 5)"),
        ("--workload chat --burstiness 4", "gamma (rate 5, burstiness 4)"),
    ],
)
def test_burstiness_shapes_the_arrivals(cbench, flags, process):
    done = run(cbench, f"--simulate {cbench.profile()} --request-rate 5 --num-prompts 4 --append-result {flags}")
    assert done.summary["contract"]["arrival_process"] == process
    [file] = cbench.home.glob("openai-5.0qps-*.json")
    assert json.loads(file.read_text())["simulated"]


def test_a_chat_template_comes_on_top_of_the_input_length(cbench, mock):
    server = mock(steady(extra_prompt=9))
    line = "--backend openai-chat --endpoint /v1/chat/completions --input-len 30 --output-len 3 --num-prompts 2"
    done = run(cbench, f"--base-url {server.url} {line}")
    assert [(sent.path, sent.prompt_tokens) for sent in server.load] == [("/v1/chat/completions", 30)] * 2
    assert done.requests["prompt_tokens"].tolist() == [39, 39] and "prompt_length_drift" not in done.warnings


@pytest.mark.parametrize(
    ("flags", "route", "lengths"),
    [
        ("", "/v1/chat/completions", [256] * 3),
        ("--skip-chat-template --custom-output-len -1", "/v1/completions", [3, 4, 3]),
    ],
)
def test_the_custom_dataset_s_prompts_are_sent_as_they_are(cbench, mock, flags, route, lengths):
    (cbench.home / "d.jsonl").write_text(
        '{"prompt": "One?", "output_tokens": 3}\n{"prompt": "Two?", "output_tokens": 4}'
    )
    server = mock(owned_by="vllm")
    dataset = "--dataset-name custom --dataset-path d.jsonl --disable-shuffle --num-prompts 3 --max-concurrency 1"
    run(cbench, f"--base-url {server.url} --endpoint /v1/completions {dataset} {flags}")
    texts = [sent.body.get("prompt") or sent.body["messages"][0]["content"] for sent in server.load]
    assert (texts, [sent.wanted for sent in server.load]) == (["One?", "Two?", "One?"], lengths)
    assert {(sent.path, sent.body.get("ignore_eos")) for sent in server.load} == {(route, None)}


def test_sharegpt_runs_from_python_too(cbench, mock):
    talk = [{"from": "human", "value": "What is the answer?"}, {"from": "gpt", "value": "x" * 28}]
    (cbench.home / "s.json").write_text(json.dumps([{"conversations": talk}]))
    server = mock()
    api.run(port=server.port, dataset_name="sharegpt", dataset_path="s.json", num_prompts=2, goodput={"ttft": 9000})
    assert [(sent.body["prompt"], sent.wanted) for sent in server.load] == [("What is the answer?", 7)] * 2


def test_each_repeat_has_its_result_file(cbench):
    run(cbench, f"--simulate {cbench.profile()} --num-prompts 2 --repeats 2 --save-result --result-filename r.json")
    assert sorted(path.name for path in cbench.home.glob("r*.json")) == ["r-repeat-1.json", "r-repeat-2.json"]


def test_the_ready_check_waits_for_the_server(cbench, mock):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    starter = threading.Timer(0.5, lambda: mock(port=port))
    starter.start()
    done = run(cbench, f"--port {port} --ready-check-timeout-sec 60 --num-prompts 1 --random-output-len 3")
    assert done.summary["requests"]["ok"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ramp-up-strategy linear", "--ramp-up-strategy is not supported; use --set arrival.end_rate"),
        ("--hf_split train", "--hf-split is not supported; download"),
        ("--asr-min-audio-len-sec 1", "is not supported; cbench measures no video, audio or reranking"),
        ("--insecure", "SSL_CERT_FILE"),
        ("--dataset-name burstgpt", "--workload FILE"),
        ("--dataset-name sharegpt", "--dataset-path"),
        ("--dataset-path x.json", "--dataset-name sharegpt"),
        ("--backend vllm-rerank", "use one of openai, vllm, openai-chat"),
        ("--backend openai --endpoint /v1/chat/completions", "disagree"),
        ("--endpoint /v1/rerank", "/v1/completions"),
        ("--random-range-ratio 1.0", "so 0 is fixed"),
        ("--goodput itl:5", "ttft, tpot or e2el"),
        ("--burstiness 0", "above 0"),
        ("--save-result --metric-percentiles high", "--metric-percentiles"),
        ("--workload chat --random-input-len 5", "keep one"),
    ],
)
def test_a_flag_that_is_not_honoured_is_refused_with_what_to_use(cbench, mock, flags, message):
    server = mock()
    assert message in run(cbench, f"--base-url {server.url} {flags}", code=2).err
    assert not server.sent
