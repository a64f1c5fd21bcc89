"""Sub-agents, compaction and the steady start, by arithmetic on steps of 10 ms."""

import json
from dataclasses import replace

import numpy as np
import pytest

from cbench.harness.workload.schedule.build import build_schedule
from cbench.harness.workload.schedule.dispatch import Dispatcher, Shard
from cbench.harness.workload.schedule.schedule import Pace
from cbench.harness.workload.schedule.steady_start import steady_schedule
from cbench.harness.workload.spec.files import dump_workload, load_workload, workload_from
from tests.support.mock_server import steady

ONE_SESSION = {"arrival": {"concurrency": 1}, "prompt_tokens": 64, "output_tokens": 10}
TREE = {"count": 2, "think": "1s", "subagents": {"share": 1, "count": 3, "turns": 2, "think": "200ms"}}
# A session takes 20 × (2 s + 10 s) less its last pause.
LONG = {"turns": {"count": 20, "think": "10s"}, "prompt_tokens": 160, "output_tokens": 200, "requests": None}
LONG |= {"start": "steady", "duration": "60s"}


def test_subagents_run_at_once_and_their_parent_resumes_when_all_have_ended(cbench):
    done = cbench.simulate(requests=14, turns=TREE, **ONE_SESSION)
    rows = done.requests
    assert rows["agent"].tolist() == [0, 1, 2, 3, 1, 2, 3, 0, 4, 5, 6, 4, 5, 6]
    assert rows["scheduled_s"].round(6).tolist()[:8] == [0, 0.1, 0.1, 0.1, 0.4, 0.4, 0.4, 1.5]
    assert rows["prompt_tokens"].tolist()[:8] == [64, 64, 64, 64, 138, 138, 138, 138]
    sessions = done.summary["sessions"]
    assert (sessions["whole"], sessions["time_ms"]["max"], sessions["waiting_ms"]["max"]) == (1, 2000, 600)


def test_a_real_server_gets_the_same_tree_and_a_header_for_each_session(cbench, mock):
    server, turns = mock(steady(first_ms=50)), TREE | {"think": "10ms"}
    done = cbench.run("--url", server.url, "--api", "chat", requests=28, turns=turns, **ONE_SESSION)
    assert done.summary["requests"]["ok"] == 28 and server.peak == 3
    assert [len(sent.body["messages"]) for sent in server.load[:8]] == [1, 1, 1, 1, 3, 3, 3, 3]
    assert server.load[7].body["messages"][0] == server.load[0].body["messages"][0]
    names = [sent.headers["x-session-id"] for sent in server.load]
    assert len(set(names[:14])) == len(set(names[14:])) == 1 and names[0] != names[14]


def test_a_context_is_compacted_before_it_would_pass_its_limit(cbench):
    turns = {"count": 8, "compact_at": 1000, "compact_to": 100}
    rows = cbench.simulate(requests=8, turns=turns, prefix=160, **ONE_SESSION | {"prompt_tokens": 200}).requests
    assert rows["prompt_tokens"].tolist() == [360, 570, 780, 990, 460, 670, 880, 460]
    assert rows["cached_tokens"].tolist()[4] == 160  # only the shared prefix survives


def test_an_edited_turn_keeps_its_length_and_loses_its_prefix(cbench):
    rows = cbench.simulate(requests=3, turns={"count": 3, "edited": 1}, **ONE_SESSION).requests
    assert rows["prompt_tokens"].tolist() == [64, 138, 212] and not rows["cached_tokens"].any()


def play(dispatcher):
    """Every request takes a second."""
    sent = []
    while not dispatcher.done:
        now = dispatcher.next_due
        for request in dispatcher.pop_due(now):
            sent.append(request)
            dispatcher.finish(request, now + 1)
    return sent


@pytest.mark.parametrize("seed", range(5))
def test_every_request_of_a_random_tree_is_sent_once_and_after_what_it_waits_for(seed):
    some = {"dist": "uniform", "min": 1, "max": 4}
    turns = {"count": some, "think": "1s", "think_cv": 1, "subagents": {"share": 0.4, "count": some, "turns": some}}
    keys = ONE_SESSION | {"arrival": {"rate": 1}, "requests": 301, "turns": turns, "seed": seed}
    schedule = build_schedule(workload_from(keys, "test"))
    [stream] = schedule.streams
    schedule = replace(schedule, streams=[replace(stream, until_s=np.inf)])
    times = {r.index: r.scheduled_s for number in range(3) for r in play(Dispatcher(schedule, Shard(number, 3)))}
    starts = np.repeat(stream.arrivals, np.diff(stream.session_starts))
    expected = starts + stream.tree.timeline(stream.session_starts, stream.think_s, np.ones(301))
    assert [times[row] for row in range(301)] == pytest.approx(expected)


@pytest.mark.parametrize("step_ms", [2, 10, 60])
def test_a_steady_start_offers_the_long_run_rate_at_once_whatever_the_servers_pace(cbench, step_ms):
    done = cbench.simulate(
        "--max-seqs", 2000, "--token-budget", 65536, terms={"step_ms": step_ms}, arrival={"rate": 1}, **LONG
    )
    rows = done.requests
    assert len(rows) == pytest.approx(20 * 60, rel=0.04) and rows["scheduled_s"].between(0, 60).all()
    assert rows["turn"].mean() == pytest.approx(9.5, rel=0.05)
    later = rows[rows["turn"] > 0]
    assert (later["prompt_tokens"] - later["cached_tokens"]).max() < 160 + 32  # its history was cached before the run
    expected_s = 20 * 200 * step_ms / 1e3 + 190
    assert done.summary["sessions"]["estimated_time_ms"]["p50"] / 1e3 == pytest.approx(expected_s, rel=0.01)


@pytest.mark.parametrize("arrival", [{"rate": 0.2}, {"concurrency": 30}])
def test_a_steady_run_sends_exactly_the_requests_that_are_asked_for(cbench, arrival):
    assert len(cbench.simulate("--requests", 150, arrival=arrival, **LONG).requests) == 150


def test_a_closed_loop_keeps_its_number_of_sessions_open_from_a_steady_start():
    workload = workload_from(LONG | {"arrival": {"concurrency": 30}, "duration": "10m"}, "test")
    schedule = steady_schedule(workload, {"default": Pace(1, 0)})
    sent = [request for number in range(2) for request in play(Dispatcher(schedule, Shard(number, 2)))]
    for start_s in (0, 300, 580):  # a turn takes 11 s, and the last one of a session 1 s
        assert 55 <= sum(start_s <= request.scheduled_s < start_s + 20 for request in sent) <= 62


def test_a_real_engine_is_warmed_before_a_steady_start(cbench, tiny_server):
    keys = {"turns": {"count": 10, "think": "300ms"}, "prompt_tokens": 48, "arrival": {"concurrency": 4}}
    done = cbench.run("--url", tiny_server.url, requests=12, start="steady", warmup="1ms", **keys)
    later = done.requests[done.requests["turn"] > 0]
    assert len(done.requests) == 12 and (later["session"] < 0).any() and "Warming the server's cache" in done.err
    assert (later["prompt_tokens"] - later["cached_tokens"]).max() <= 48 + 32


def test_a_steady_start_without_sessions_says_so(cbench):
    assert "starts empty" in cbench.simulate(start="steady").warnings["trace"]


def test_the_coding_agent_has_the_real_sessions_statistics_and_survives_a_round_trip(cbench):
    stats = cbench("workload", "show", "coding-agent", "--duration", "3h", "--json").out
    stats = json.loads(stats)
    assert stats["prompt_tokens"]["p50"] == pytest.approx(59_792, rel=0.1) and stats["prompt_tokens"]["max"] < 160_000
    assert stats["output_tokens"]["mean"] == pytest.approx(451, rel=0.05) and 0.9 < stats["prefix_reuse"] < 0.93
    assert stats["subagent_requests"] / stats["requests"] == pytest.approx(104 / 758, rel=0.2)
    (path := cbench.home / "again.yaml").write_text(dump_workload(workload := load_workload("coding-agent")))
    assert load_workload(str(path)).model_dump() == workload.model_dump()
