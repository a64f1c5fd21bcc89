"""What servers send, through a real socket. Times are far enough apart that a busy machine cannot confuse them."""

import random
from itertools import chain, repeat

import numpy as np
import pytest

from cbench.harness.analysis.live import record_timings
from cbench.harness.client.http.address import parse_address
from cbench.harness.client.http.sse import SseParser
from cbench.harness.client.protocol.bodies import RequestFormat
from cbench.harness.client.protocol.dialects import DIALECTS
from cbench.harness.client.server.trial import send_trial
from cbench.harness.metrics import LATENCIES, REQUEST_LATENCIES
from tests.support.mock_server import CLOSE, DONE, HANG, Whole, delta, event, token, usage

END = token("", finish="length") + DONE


def record_latencies(record):
    return {name: LATENCIES[name].formula(record_timings([record]))[0] for name in REQUEST_LATENCIES}


def near(seconds):
    return pytest.approx(seconds, abs=0.09)


@pytest.fixture
def receive(mock):
    def play(pieces, timeout_s=20):
        form = RequestFormat(DIALECTS["vllm"], "completions", "m", True, timeout_s)
        return send_trial(parse_address(mock(lambda _: pieces).url), form, 16, 100).record

    return play


def tokens_of(record):
    return np.frombuffer(record.event_tokens, np.int32).tolist()


@pytest.mark.parametrize("content", [{"content": ""}, {"content": None}, {}], ids=["empty", "null", "absent"])
def test_a_role_alone_is_no_token(receive, content):
    record = receive(
        [(5, delta(role="assistant", **content)), (300, delta(content="a")), (320, delta("stop", content="b"))]
    )
    assert (record.outcome, tokens_of(record)) == ("ok", [1, 1])
    assert record_latencies(record)["ttft"] == near(0.3)


def test_a_role_that_comes_with_a_token_counts(receive):
    assert tokens_of(receive([(0, delta(role="assistant", content="a") + delta("eos_token", content="b"))])) == [1, 1]


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_reasoning_is_output_and_the_answer_has_its_own_time(receive, key):
    record = receive([(100, delta(**{key: "r"})), (120, delta(**{key: "r"})), (400, delta("stop", content="a"))])
    assert record.output_tokens == 3
    assert (record_latencies(record)["ttft"], record.first_answer_s) == (near(0.1), near(0.4))


def test_hidden_reasoning_is_not_counted_as_streamed(receive):
    hidden = usage(52, completion_tokens_details={"reasoning_tokens": 50})
    assert receive([(0, delta(content="a") + delta("stop", content="b") + hidden + DONE)]).output_tokens == 2


def test_a_tool_call_is_output(receive):
    calls = [delta(tool_calls=[{"id": "x", "function": part}]) for part in ({}, {"name": "f"}, {"arguments": "{}"})]
    assert tokens_of(receive([(0, b"".join(calls) + delta("tool_calls") + DONE)])) == [1, 1]


def test_a_gap_is_not_divided_among_its_tokens(receive):
    record = receive([(100, token("a", 1)), (700, token("bcd", 4, "length"))])
    latencies = record_latencies(record)
    assert (tokens_of(record), latencies["max_itl"]) == ([1, 3], near(0.6))
    assert latencies["tpot"] == pytest.approx(latencies["max_itl"] / 3)


def test_tpot_leaves_out_all_the_tokens_of_the_first_event(receive):
    latencies = record_latencies(receive([(100, token("abcde", 5)), (200, token("fghij", 10, "length"))]))
    assert latencies["tpot"] == pytest.approx(latencies["max_itl"] / 5)


def test_a_rising_count_is_a_token_without_text(receive):
    llama = b"".join(token(text, timings={"predicted_n": n}) for n, text in enumerate(["a", "", "c"], 1))
    assert tokens_of(receive([(0, llama + token("", 3, "length", timings={"predicted_n": 3}) + DONE)])) == [1, 1, 1]


@pytest.mark.parametrize(
    "last",
    [usage(2), token("", 2, "length"), token("", 5, "length"), token("", 5)],
    ids=["alone", "on-finish", "more", "with-an-empty-choice"],
)
def test_late_usage_adds_no_time(receive, last):
    record = receive([(100, token("a")), (120, token("b", finish="length")), (500, last + DONE)])
    assert (len(tokens_of(record)), record_latencies(record)["e2e"]) == (2, near(0.12))


def test_usage_is_trusted_and_its_source_is_recorded(receive):
    counted, uncounted = (
        receive([(0, token(" ") * 8 + token("", finish="length") + last + DONE)]) for last in (usage(8), b"")
    )
    assert (counted.output_tokens, counted.counted_by, uncounted.counted_by) == (8, "server", "events")


def test_ollamas_zero_usage_and_tgis_empty_finish_are_ordinary_events(receive):
    record = receive([(0, token("a", 0, "") + token("b", 0, "") + token("c", 3, "eos_token") + DONE)])
    assert (record.outcome, tokens_of(record)) == ("ok", [1, 1, 1])


STANDARD = (
    b"\xef\xbb\xbfdata:" + token("é")[6:] + b": a comment\r\rid: 7\r\nretry: 5\r\nevent: message\r\n"
    b'data: {"choices":\r\ndata: [{"text": "\xe2\x82\xac"}]}\r\n\r\nevent: ping\ndata: hello\n\ndata\n\n'
    b'data: {"choices": [{"text": "\\ud83d"}]}\r\r' + token("d", finish="stop") + DONE
)


def test_a_stream_cut_at_every_byte_gives_the_same_tokens(receive):
    whole, bytewise = receive([(0, STANDARD)]), receive([(n * 0.5, STANDARD[n : n + 1]) for n in range(len(STANDARD))])
    assert (whole.outcome, whole.output_tokens) == (bytewise.outcome, bytewise.output_tokens) == ("ok", 4)
    assert whole.reply_digest == bytewise.reply_digest


def test_any_cuts_give_the_same_events():
    expected, draw = SseParser().feed(STANDARD), random.Random(0)
    for _ in range(500):
        cuts, stream = sorted(draw.sample(range(1, len(STANDARD)), 8)), SseParser()
        assert [
            e for a, b in zip([0, *cuts], [*cuts, None], strict=True) for e in stream.feed(STANDARD[a:b])
        ] == expected


@pytest.mark.parametrize(
    "failure",
    [
        event({"error": {"message": "out of memory"}}) + DONE,
        event({"error": "out of memory"}),
        event({"object": "error", "message": "out of memory"}),
        b'event: error\ndata: {"message": "out of memory"}\n\n',
        b'error: {"message": "out of memory"}\n\n',
        token("", finish="length") + event({"error": {"message": "out of memory"}})[:-2],
    ],
)
def test_an_error_in_the_stream_is_an_error(receive, failure):
    record = receive([(0, token("a")), (10, failure)])
    assert (record.outcome, record.error) == ("error", "out of memory")


@pytest.mark.parametrize(
    "pieces",
    [
        [DONE],
        [END],
        [token("a"), CLOSE],
        [token("a")],
        [token("a"), DONE],
        [token("a", finish="abort"), DONE],
        [b"data: <html>\n\n"],
    ],
    ids=["done-alone", "no-token", "close", "quiet-end", "no-finish", "abort", "not-json"],
)
def test_a_response_that_does_not_end_normally_is_an_error(receive, pieces):
    record = receive([(0, piece) for piece in pieces])
    assert record.outcome == "error" and record.error
    assert bool(record.event_times) == pieces[0].startswith(b'data: {"choices": [{"text": "a"')


def test_a_response_is_over_at_its_end_marker(receive):
    assert receive([(0, token("a") + END), (0, HANG)]).ended_s < 10


def test_a_server_that_does_not_stream_gives_one_event(receive):
    record = receive(
        Whole(
            200,
            {"choices": [{"message": {"content": "abc"}, "finish_reason": "stop"}], "usage": {"completion_tokens": 3}},
        )
    )
    assert (
        (record.outcome, tokens_of(record)) == ("ok", [3])
        and record.buffered
        and np.isnan(record_latencies(record)["tpot"])
    )


@pytest.mark.parametrize(
    ("status", "outcome"), [(429, "rejected"), (503, "rejected"), (529, "rejected"), (500, "error"), (400, "error")]
)
def test_a_status_becomes_an_outcome_with_the_servers_message(receive, status, outcome):
    record = receive(Whole(status, {"error": {"message": "not now"}}))
    assert (record.outcome, record.error) == (outcome, f"HTTP {status}: not now")


@pytest.mark.parametrize(("timeout_s", "outcome"), [(0.2, "timeout"), (20, "ok")])
def test_only_the_users_timeout_applies(receive, timeout_s, outcome):
    assert receive([(600, token("a") + END)], timeout_s).outcome == outcome


@pytest.mark.parametrize(
    "error",
    [
        {"error": "Model is overloaded", "error_type": "overloaded"},
        {"error": {"message": "busy", "http_status_code": 429}},
    ],
)
def test_overload_in_a_200_response_is_a_rejection(receive, error):
    assert receive([(0, event(error))]).outcome == "rejected"


@pytest.mark.parametrize("line_end", [b"", b"\ndata: "], ids=["one-line", "many-lines"])
def test_an_endless_event_is_cut_off(receive, line_end):
    record = receive(chain([(0, token("a") + b"data: ")], repeat((0, b"x" * 500_000 + line_end), 40), [(0, HANG)]))
    assert record.outcome == "error" and "larger than 16 MiB" in record.error


def test_a_page_that_is_not_a_stream_is_quoted(receive):
    assert receive(Whole(200, "<html>Sign in</html>")).error.endswith("not an event stream: <html>Sign in</html>")
