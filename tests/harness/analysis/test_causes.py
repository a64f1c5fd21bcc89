"""Runs built to suffer from one thing."""

import pytest

COSTS = {"tokens_ms": [[1000, 100]], "sequence_ms": 0.05}
LOAD = {
    "requests": 300,
    "arrival": {"rate": 6},
    "prompt_tokens": 100,
    "output_tokens": 100,
    "slo": {"ttft": "300ms", "max_itl": "100ms"},
}
LONG_PROMPTS = {"arrival": {"rate": 1}, "prompt_tokens": 3000, "slo": {"ttft": "3s", "max_itl": "100ms"}}
SLOW_DECODES = {"arrival": {"process": "constant", "rate": 8}, "slo": {"tpot": "30ms"}}


@pytest.mark.parametrize(
    ("flags", "keys", "terms", "causes"),
    [
        ("--kv-tokens 1200", {}, {}, ("kv", "preempted")),
        ("--kv-tokens 1200 --on-full wait", {}, {}, ("kv",)),
        ("--kv-tokens 1200 --on-full reject", {}, {}, ("kv",)),
        ("--max-seqs 6", {}, {}, ("slot",)),
        ("--prefill whole --token-budget 8192", LONG_PROMPTS, {}, ("others_prefill",)),
        ("--token-budget 64", {"prompt_tokens": 600, "output_tokens": 5}, {}, ("budget",)),
        ("--batching static", {}, {}, ("group",)),
        ("--max-seqs 256", SLOW_DECODES, {"sequence_ms": 1.0}, ("large_batch",)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_top_cause_is_the_planted_one_and_its_remedy_raises_goodput(cbench, flags, keys, terms, causes):
    before = cbench.simulate(*flags.split(), terms=COSTS | terms, **LOAD | keys)
    top = before.summary["causes"][0]
    assert top["cause"] in causes
    after = cbench.simulate(*flags.split(), *top["try"].split(), terms=COSTS | terms, **LOAD | keys)
    assert after.summary["slo"]["goodput_per_s"] > 1.1 * before.summary["slo"]["goodput_per_s"]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"arrival": {"rate": 6, "max_concurrency": 3}}, "client"),
        ({"slo": {"tpot": "5ms"}}, "own_decoding"),
        ({"arrival": {"rate": 0.1}, "prompt_tokens": 2000, "slo": {"ttft": "100ms"}}, "own_prefill"),
    ],
)
def test_what_no_engine_option_mends_gets_none(cbench, keys, cause):
    top = cbench.simulate(terms=COSTS, **LOAD | keys).summary["causes"][0]
    assert (top["cause"], top["try"]) == (cause, None)


def test_an_external_server_gets_evidence_and_no_cause(cbench, mock):
    server = mock(routes={"/metrics": "vllm:num_requests_waiting 7\n"})
    summary = cbench.run("--url", server.url, slo={"ttft": "1us"}).summary
    assert summary["causes"] is None and any("7 requests waited" in fact for fact in summary["evidence"])
