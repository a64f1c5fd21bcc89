"""Embeddings have requests and tokens a second and an E2E, and nothing else."""

import json
import re

import pandas as pd
import pytest

import cbench as library
from tests.support.apis import embeddings
from tests.support.mock_server import Whole

KEYS = {"output_tokens": None, "requests": 40, "arrival": {"concurrency": 4}, "slo": {"e2e": "5s"}}
OF_TOKENS = re.compile("TTFT|TPOT|ITL|[Oo]utput tokens|First answer")


def taking(ms):
    return lambda sent: [(ms, json.dumps(embeddings(sent).body).encode())]


def test_figures_that_do_not_exist_are_left_out(cbench, mock):
    server = mock(taking(20))
    done = cbench.run("--url", f"{server.url}/v1/embeddings", **KEYS)
    summary, rates = done.summary, done.summary["throughput"]
    assert server.sent[-1].body.keys() == {"model", "input"} and summary["slo"]["met"]
    assert rates["prompt_tokens_per_s"] == pytest.approx(16 * rates["requests_per_s"])
    assert summary["steady_state"]["prompt_tokens_per_s"] == pytest.approx(
        16 * summary["steady_state"]["requests_per_s"]
    )
    assert rates["output_tokens_per_s"] is summary["steady_state"]["output_tokens_per_s"] is None
    assert [name for name, stats in summary["latency_ms"].items() if stats["count"]] == ["e2e"]
    assert summary["latency_ms"]["e2e"]["p50"] >= 20 and not OF_TOKENS.search(done.out)
    assert done.warnings.keys() <= {"few_samples", "not_converged", "busy_machine", "client_behind"}

    cbench("report", done.folder)
    assert done.json("summary") == summary
    cbench("export", done.folder, "--format", "csv")
    for table in (done.requests, library.load(done.folder).requests, pd.read_csv(done.folder / "requests.csv")):
        assert table.filter(regex="output_tokens|first_token|ttft|tpot").isna().all(axis=None)


def test_a_batch_has_distinct_inputs_of_the_given_length(cbench, mock):
    server = mock(embeddings)
    line = f"--base-url {server.url} --backend openai-embeddings --endpoint /v1/embeddings --random-input-len 10"
    done = cbench.into_folder("run", *line.split(), "--random-batch-size", 4, "--num-prompts", 12, "--save-result")
    inputs = [text for sent in server.sent[-3:] for text in sent.body["input"]]
    assert done.requests["prompt_tokens"].tolist() == [40] * 3 and len(set(inputs)) == 12
    saved = json.loads(next(cbench.home.glob("openai-embeddings*.json")).read_text())
    assert saved["total_input_tokens"] == 120 and "mean_e2el_ms" in saved and "mean_ttft_ms" not in saved


@pytest.mark.parametrize("body", [{"data": []}, {"data": [{"embedding": []}]}, {"error": "no"}, "<html>", ""])
def test_a_response_with_no_embedding_is_an_error(cbench, mock, body):
    done = cbench.run("--url", mock(lambda _: Whole(200, body)).url, "--api", "embeddings", code=1)
    assert "the response has no embedding" in done.err


def test_only_an_e2e_can_be_limited_and_the_default_workload_has_no_slo(cbench, mock):
    flags = ("--url", mock(embeddings).url, "--api", "embeddings")
    assert "embeddings have only an E2E" in cbench.run(*flags, "--slo", "p99_ttft:1s", code=2).err
    assert "No SLO was declared" in cbench.into_folder("run", *flags, "--rate", 100, "--requests", 5).out


def test_compare_and_history_see_a_slower_server(cbench, mock):
    quick, slow = (cbench.run("--url", mock(taking(ms)).url, "--api", "embeddings", **KEYS) for ms in (20, 100))
    done = cbench.into_folder("compare", quick.folder, slow.folder, "--check", code=3)
    [comparison] = done.json("compare")["comparisons"]
    assert {"e2e_p50_ms", "prompt_tokens_per_s"} <= set(comparison["regressions"]) and not OF_TOKENS.search(done.out)
    assert not any(name.startswith(("ttft", "tpot", "output")) for name in comparison["metrics"])
    out = cbench("history", ".", "--out", "history").out
    assert "prompt tokens/s" in out and "E2E p95" in out and not OF_TOKENS.search(out)


@pytest.mark.slow
def test_capacity_is_that_of_a_server_that_takes_one_request_at_a_time(cbench, mock):
    free_at = [0.0]

    def one_at_a_time(sent):
        free_at[0] = max(free_at[0], sent.time) + 0.01
        return taking(1e3 * (free_at[0] - sent.time))(sent)

    flags = ("--url", mock(one_at_a_time).url, "--api", "embeddings", "--slo", "e2e:50ms")
    keys = {"output_tokens": None, "requests": None, "duration": "2s", "arrival": {"process": "constant", "rate": 60}}
    done = cbench.run(*flags, command="capacity", **keys)
    assert done.json("capacity")["rate_per_s"] == pytest.approx(100, rel=0.15)
    assert "Prompt tokens/s" in done.out and not OF_TOKENS.search(done.out)
