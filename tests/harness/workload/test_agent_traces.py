"""Weka's sessions, aiperf's branches, TraceLab's rounds and logs of cached tokens."""

import json

import pytest
import yaml

from tests.support.commands import PLAIN


def call(t, tokens, ids, think=None):
    pause = {} if think is None else {"think_time": think}
    return {"t": t, "type": "n", "in": tokens, "out": 10, "hash_ids": ids, "api_time": 1, **pause}


def subagent(*requests):
    return {"t": 20, "type": "subagent", "agent_id": "a", "duration_ms": 8000, "requests": list(requests)}


WEKA = {
    "id": "one",
    "block_size": 64,
    "hash_id_scope": "local",
    "requests": [
        call(0, 130, [1, 2], 0),
        subagent(call(0, 128, [10, 11], 0), call(3, 200, [10, 11, 12], 2)),
        subagent(call(0, 70, [20], 0)),
        call(12, 260, [1, 2, 3, 4], 11),  # its pause includes the sub-agents' 8 s
        call(100, 200, [1, 5, 6]),
    ],
}


def lines(cbench, *items, name="trace.jsonl"):
    (cbench.home / name).write_text("\n".join(map(json.dumps, items)))
    return cbench.home / name


def replay(cbench, path, *flags, code=0):
    return cbench.into_folder("run", "--workload", path, "--simulate", cbench.profile(), *flags, code=code)


def test_weka_sessions_keep_their_tree_their_pauses_and_their_reuse(cbench):
    rows = replay(cbench, lines(cbench, WEKA), "--concurrency", 1).requests
    assert rows["agent"].tolist() == [0, 1, 2, 1, 0, 0]
    assert rows["prompt_tokens"].tolist() == [130, 128, 70, 200, 260, 200]
    assert rows["cached_tokens"].tolist() == rows["reusable_tokens"].tolist() == [0, 0, 0, 128, 128, 64]
    assert rows["scheduled_s"].round(6).tolist() == [0, 0.1, 0.1, 2.2, 5.3, 92.4]
    capped = replay(cbench, lines(cbench, WEKA), "--concurrency", 1, "--set", "trace.max_think=1s")
    assert capped.requests["scheduled_s"].round(6).tolist() == [0, 0.1, 0.1, 1.2, 2.3, 3.4]


@pytest.mark.parametrize(("scope", "cached"), [("local", 0), ("global", 128)])
def test_block_ids_mean_something_outside_their_session_only_if_they_are_global(cbench, scope, cached):
    session = WEKA | {"hash_id_scope": scope}
    assert replay(cbench, lines(cbench, session, session), "--concurrency", 1).requests["cached_tokens"][6] == cached


def test_sessions_come_round_again_with_new_text_when_the_run_is_longer(cbench):
    rows = replay(cbench, lines(cbench, WEKA), "--concurrency", 3, "--requests", 36).requests
    assert rows["session"].nunique() == 6 and rows["cached_tokens"].sum() == 6 * 320


def test_a_folder_of_files_is_read_like_one_file(cbench):
    (folder := cbench.home / "traces").mkdir()
    for number in range(2):
        (folder / f"{number}.json").write_text(json.dumps(WEKA, indent=2))
    shown = [json.loads(cbench("workload", "show", p, "--json").out) for p in (folder, lines(cbench, WEKA, WEKA))]
    assert shown[0] == shown[1] and (shown[0]["requests"], shown[0]["subagents"]) == (12, 4)


def conversation(name, *turns, **keys):
    said = [{"messages": [{"role": "user", "content": "word" * 64}], "max_tokens": 10, **turn} for turn in turns]
    return {"session_id": name, "turns": said, **keys}


def test_a_fork_inherits_its_parents_history_and_a_spawn_is_waited_for(cbench):
    root = conversation("root", {"spawns": [{"children": ["spawn"], "join_at": 2}]}, {}, {"forks": ["a", "b"]})
    path = lines(cbench, conversation("a", {}), root, conversation("b", {}), conversation("spawn", {}, {"delay": 500}))
    rows = replay(cbench, path, "--concurrency", 1).requests
    assert rows["scheduled_s"].round(6).tolist() == [0, 0.1, 0.1, 0.7, 0.8, 0.9, 0.9]
    assert rows["prompt_tokens"].tolist() == [64, 64, 138, 138, 212, 286, 286]
    assert rows["cached_tokens"].tolist()[-2:] == rows["reusable_tokens"].tolist()[-2:] == [208, 208]


def test_an_orchestrators_rounds_wait_for_each_other(cbench):
    root = conversation("root", orchestrator=True, spawns=["a", "b"], rounds=2)
    path = lines(cbench, root, conversation("a", {}), conversation("b", {}, {}))
    assert replay(cbench, path, "--concurrency", 1).requests["scheduled_s"].round(6).tolist() == [
        0,
        0,
        0.1,
        0.2,
        0.2,
        0.3,
    ]


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([conversation("a", {"forks": ["nobody"]})], "line 1 starts nobody"),
        ([conversation("a", {"forks": ["b"]}), conversation("b", {"spawns": ["a"]})], "in a circle"),
        ([conversation("a", {"forks": []}), conversation("a", {})], "line 2 repeats the session_id"),
        ([WEKA, WEKA | {"requests": [call(0, -5, [])]}], "line 2 is not a session in Weka's format"),
        ([WEKA | {"requests": []}], "has no requests"),
    ],
)
def test_a_faulty_trace_is_refused_with_its_line(cbench, items, message):
    assert message in replay(cbench, lines(cbench, *items), "--concurrency", 1, code=2).err


def test_tracelabs_rounds_are_turns_whose_pauses_are_their_tools(cbench):
    def round_(index, tokens, cached, *seconds):
        kinds = ("tool_result", "text")
        events = [
            {"event_type": k, "timestamp": f"2026-06-01T05:40:{s:02}Z"} for k, s in zip(kinds, seconds, strict=True)
        ]
        lengths = {"input_tokens_total": tokens, "prefix_tokens": cached, "output_tokens": 10}
        return {"session_id": "s", "round_index": index, "timing_events": events, **lengths}

    rows = replay(cbench, lines(cbench, round_(1, 500, 320, 12, 20), round_(0, 320, 0, 0, 9))).requests
    assert rows["scheduled_s"].round(6).tolist() == [0, 3.1] and rows["cached_tokens"].tolist() == [0, 320]


@pytest.fixture
def logged(cbench):
    """A run of chats, whose responses are much of what the next turn repeats."""
    turns = {"count": {"dist": "uniform", "min": 4, "max": 16}, "think": "3s", "think_cv": 1}
    lengths = {"prompt_tokens": {"dist": "uniform", "min": 20, "max": 300}, "output_tokens": 100, "prefix": 400}
    done = cbench.simulate(requests=None, duration="100s", arrival={"rate": 1}, turns=turns, **lengths)
    names = {"scheduled_s": "timestamp_s", "session": "session_id"}
    return done, done.requests[[*names, "prompt_tokens", "output_tokens", "cached_tokens"]].rename(columns=names)


@pytest.mark.parametrize("left_out", [[], ["session_id"]])
def test_a_log_of_cached_tokens_is_replayed_with_its_hits(cbench, logged, left_out):
    done, log = logged
    log.drop(columns=left_out).to_csv(path := cbench.home / "log.csv", index=False)
    rates = [run.summary["engine"]["prefix_hit_rate"] for run in (done, replay(cbench, path))]
    assert rates[0] > 0.85 and rates[1] == pytest.approx(rates[0], abs=0.03 if left_out else 0.003)


def test_a_log_without_them_says_that_no_reuse_is_assumed(cbench, logged):
    logged[1].drop(columns="cached_tokens").to_csv(path := cbench.home / "log.csv", index=False)
    assert "no prompt is assumed to repeat" in cbench("workload", "show", path).out


def test_a_real_server_is_sent_its_own_responses_again(cbench, tiny_server):
    rows = [(0, 64, 0), (1, 160, 96), (2, 256, 192)]
    items = [
        {"time_s": t / 2, "session_id": 7, "input_length": n, "output_length": 32, "cached_tokens": c}
        for t, n, c in rows
    ]
    done = cbench.run("--url", tiny_server.url, trace=str(lines(cbench, *items)), **dict.fromkeys(PLAIN))
    assert done.requests["prompt_tokens"].tolist() == [64, 160, 256]
    assert done.requests["cached_tokens"].tolist() == [0, 80, 176]  # a response's last token is never computed


def test_a_fit_keeps_the_sessions_the_pauses_and_the_reuse(cbench, logged):
    done, log = logged
    log.to_csv(path := cbench.home / "log.csv", index=False)
    cbench("workload", "fit", path, "--out", "fitted.yaml")
    fitted = yaml.safe_load((cbench.home / "fitted.yaml").read_text())
    assert fitted["prefix"]["tokens"] == 400 and fitted["arrival"]["rate"] == pytest.approx(1, rel=0.05)
    again = replay(cbench, "fitted.yaml").summary
    assert again["engine"]["prefix_hit_rate"] == pytest.approx(done.summary["engine"]["prefix_hit_rate"], abs=0.02)
    assert again["sessions"]["started"] == pytest.approx(100, rel=0.15)


def test_a_fit_keeps_subagents(cbench):
    cbench("workload", "fit", lines(cbench, WEKA, WEKA), "--out", "fitted.yaml")
    subagents = yaml.safe_load((cbench.home / "fitted.yaml").read_text())["turns"]["subagents"]
    assert (subagents["share"], subagents["count"], subagents["turns"]["values"]) == (0.333, 2, [1, 2])


def test_more_users_than_sessions_are_not_passed_over_in_silence(cbench):
    path = lines(cbench, WEKA, WEKA)
    assert "only 2 sessions" in replay(cbench, path, "--concurrency", 5).out
    assert "only 2 sessions" not in replay(cbench, path, "--concurrency", 5, "--duration", "20s").out


def test_a_column_of_conversations_that_are_only_names_gets_a_remedy_that_works(cbench):
    rows = (
        {"timestamp": n + 0.5, "conversation": "c1", "input_tokens": 640 + 64 * n, "output_tokens": 1}
        | {"cached_tokens": (576 + 64 * n) * bool(n)}
        for n in range(4)
    )
    path, remedy = lines(cbench, *rows), "trace.columns.session=conversation"
    assert remedy in replay(cbench, path).warnings["trace"]
    assert replay(cbench, path, "--set", remedy).requests["cached_tokens"].tolist() == [0, 640, 704, 768]


def test_sessions_that_start_months_apart_are_fitted_as_a_closed_loop(cbench):
    rows = (
        {"timestamp_s": 1e7 * session + 9 * n, "session_id": session, "input_tokens": 640 + 64 * n, "output_tokens": 5}
        | {"cached_tokens": (576 + 64 * n) * bool(n)}
        for session in range(2)
        for n in range(8)
    )
    cbench("workload", "fit", lines(cbench, *rows), "--out", cbench.home / "fitted.yaml")
    assert yaml.safe_load((cbench.home / "fitted.yaml").read_text())["arrival"]["concurrency"] == 2
