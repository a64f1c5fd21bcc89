import json

import pytest

from tests.support.mock_server import DONE, token

LOAD = {
    "requests": 400,
    "arrival": {"rate": 20},
    "output_tokens": {"dist": "uniform", "min": 5, "max": 25},
    "slo": {"ttft": "100ms"},
}


def compare(cbench, *words, code=0):
    done = cbench.into_folder("compare", *(getattr(word, "folder", word) for word in words), code=code)
    return done, done.json("compare")["comparisons"]


def verdicts(comparison):
    return {name: own["verdict"] for name, own in comparison["metrics"].items() if own["verdict"] != "unclear"}


def test_a_planted_slowdown_is_found_and_fails_the_gate(cbench):
    base, same, slow, tiny = (
        cbench.simulate("--max-seqs", 8, terms={"step_ms": ms}, **LOAD) for ms in (10, 10, 11, 10.2)
    )
    _, [unchanged, slower] = compare(cbench, base, same, slow, "--check", code=3)
    tpot = slower["metrics"]["tpot_p50_ms"]
    assert not verdicts(unchanged) and slower["paired"] and tpot["verdict"] == "worse"
    assert (tpot["a"], tpot["b"], tpot["difference"]) == pytest.approx((10, 11, 1)) and tpot["low"] <= 1 <= tpot["high"]
    assert slower["contract_differences"] == {"runtime.profile.step_ms": {"a": 10, "b": 11}}
    assert verdicts(compare(cbench, slow, base, "--check")[1][0])["tpot_p50_ms"] == "better"
    compare(cbench, base, tiny, "--check")
    compare(cbench, base, tiny, "--check", "--min-effect", "1%", code=3)
    compare(cbench, base, slow, "--check", "--metric", "output_tokens_per_s")
    _, [as_in_an_slo] = compare(cbench, base, slow, "--check", "--metric", "p99_tpot", code=3)
    assert as_in_an_slo["regressions"] == ["tpot_p99_ms"]


def test_seeds_alone_seldom_differ(cbench):
    runs = [cbench.simulate("--max-seqs", 4, "--seed", seed, **LOAD) for seed in range(12)]  # 75% load
    found = [compare(cbench, *runs[n : n + 2])[1][0] for n in range(0, 12, 2)]
    assert sum(bool(verdicts(own)) for own in found) <= 1 and not any(own["paired"] for own in found)


def test_the_spread_between_repeats_widens_the_interval(cbench):
    runs = [cbench.simulate(terms={"step_ms": ms}, **LOAD).folder for ms in (9, 10, 11, 9.5, 10.5, 11.5)]
    _, [single] = compare(cbench, runs[1], runs[4])
    _, [repeated] = compare(cbench, *(",".join(map(str, side)) for side in (runs[:3], runs[3:])))
    assert (
        verdicts(single)["tpot_p50_ms"] == "worse"
        and "tpot_p50_ms" not in verdicts(repeated)
        and repeated["repeats"] == [3, 3]
    )


def test_goodput_gets_no_verdict_between_different_terms(cbench):
    _, [found] = compare(cbench, cbench.simulate(**LOAD), cbench.simulate("--slo", "ttft:1ms", **LOAD))
    assert found["metrics"]["attainment"]["difference"] == -1 and not verdicts(found)


def test_replies_that_changed_are_counted(cbench, mock):
    def run(changed):
        server = mock(
            lambda sent: [(0, token(sent.body["prompt"] + "!" * (sent.wanted in changed), finish="stop") + DONE)]
        )
        return cbench.run(
            "--url", server.url, "--same-prompts", "--repeats", 2, **cbench.trace(*((0, 9, n) for n in range(3, 8)))
        )

    done, [found] = compare(cbench, run(()), run((4, 5)))
    assert (found["replies"], found["repeats"]) == (
        {"compared": 5, "identical": 3},
        [2, 2],
    ) and "2 of 5 responses differ" in done.out


@pytest.mark.parametrize("starts", [{}, {"start_times": [100 + n / 10 for n in range(50)]}])
def test_a_detailed_vllm_result_is_read(cbench, starts):
    result = {
        "duration": 5.06,
        "input_lens": [16] * 50,
        "output_lens": [4] * 50,
        "ttfts": [0.1] * 50,
        "itls": [[0.02] * 3] * 50,
    }
    (cbench.home / "v.json").write_text(
        json.dumps(result | starts | {"errors": ["boom"] + [""] * 49, "request_rate": float("inf")})
    )
    _, [found] = compare(cbench, "v.json", cbench.simulate(**LOAD))
    assert [found["metrics"][name]["a"] for name in ("ttft_p50_ms", "tpot_p50_ms", "requests_per_s")] == pytest.approx(
        [100, 20, 49 / 5.06]
    )
    (cbench.home / "v.json").write_text('{"duration": 1}')
    assert "--save-detailed" in cbench("compare", "v.json", "v.json", code=2).err


def test_a_small_class_that_loses_its_slo_fails_the_gate(cbench):
    classes = [{"name": "bulk", "slo": {"e2e": "1h"}, "priority": 1}, {"name": "chat", "arrival": {"rate": 1}}]
    before, after = (
        cbench.simulate("--max-seqs", 3, "--policy", policy, classes=classes, **LOAD) for policy in ("priority", "fcfs")
    )
    done, [found] = compare(cbench, before, after, "--check", code=3)
    assert found["metrics"]["attainment"]["change"] > -0.05 and found["regressions"][0] == "chat.slo"
    assert "went from met to missed" in done.out
    compare(cbench, after, before, "--check", "--metric", "attainment")


def test_a_kv_cache_that_the_token_budget_changes_is_listed_once(cbench):
    h100 = ("--simulate", "h100", "--model", "llama-3.1-8b", "--runtime", "vllm")
    sides = [cbench.run(*h100, "--token-budget", budget) for budget in (512, 8192)]
    page = (cbench.into_folder("compare", *(side.folder for side in sides)).folder / "report.html").read_text()
    assert "--kv-tokens" in page and "KV cache tokens" not in page


def test_no_change_is_told_from_too_little_data(cbench):
    base, same, other = (
        cbench.simulate("--max-seqs", 4, "--seed", seed, **LOAD | {"requests": 60}) for seed in (0, 0, 1)
    )
    assert compare(cbench, base, same, "--check")[1][0]["metrics"]["ttft_p95_ms"]["evidence"] == "no_change"
    done, [found] = compare(cbench, base, other, "--check", "--metric", "ttft_p95_ms")
    assert found["too_little_data"] == ["ttft_p95_ms"] and "too little data" in done.err.lower()


def test_meeting_the_slo_is_no_regression_whatever_it_costs(cbench):
    terms = {"tokens_ms": [[1, 0], [1000, 100]]}
    keys = LOAD | {"arrival": {"rate": 4}, "prompt_tokens": 1000, "slo": {"ttft": "5s", "max_itl": "50ms"}}
    before, after = (cbench.simulate("--token-budget", budget, terms=terms, **keys) for budget in (4096, 128))
    done, [found] = compare(cbench, before, after, "--check")
    assert found["gained_slo"] and verdicts(found)["ttft_p50_ms"] == "worse"
    assert "meets the SLO, which" in done.out and "What it costs: " in done.out
    compare(cbench, before, after, "--check", "--metric", "p50_ttft", code=3)
    compare(cbench, after, before, "--check", code=3)


def test_new_failures_fail_the_gate(cbench):
    keys = LOAD | {"prompt_tokens": {"dist": "uniform", "min": 1, "max": 500}}
    whole, some, again = (cbench.simulate("--max-context", tokens, **keys) for tokens in (600, 505, 504))
    assert 0.01 < some.summary["requests"]["error"] / 400 < 0.04 and some.summary["slo"]["met"]
    assert compare(cbench, whole, some, "--check", code=3)[1][0]["regressions"] == ["failures"]
    compare(cbench, some, again, "--check")
    compare(cbench, some, whole, "--check")


def test_sides_with_one_folder_name_are_told_apart(cbench):
    for branch, step_ms in (("main", 10), ("pr", 12)):
        (cbench.home / branch).mkdir()
        cbench.simulate(terms={"step_ms": step_ms}, **LOAD).folder.rename(cbench.home / branch / "run")
    assert "but pr/run regressed" in compare(cbench, cbench.home / "main/run", cbench.home / "pr/run")[0].out
