"""In steps of 10 ms, a turn of 10 output tokens takes 100 ms."""

import pytest

NAMED = ("--set", "trace.columns.session=Agent run")


def trace(cbench, *lines):
    (cbench.home / "agents.csv").write_text("\n".join(lines))
    return cbench.trace() | {"trace": {"path": str(cbench.home / "agents.csv")}}


def test_a_session_lasts_from_its_first_arrival_to_its_last_token(cbench):
    keys = {"arrival": {"process": "constant", "rate": 1}, "output_tokens": 10, "turns": {"count": 3, "think": "2s"}}
    done = cbench.simulate(requests=None, duration="10s", **keys)
    sessions = done.summary["sessions"]
    assert (sessions["time_ms"]["p50"], sessions["waiting_ms"]["p50"]) == pytest.approx((4300, 300))
    assert (sessions["started"], sessions["whole"]) == (10, 6) and "Session time" in done.out
    assert cbench.simulate().summary["sessions"] is None


def test_a_column_names_the_sessions_of_a_trace_whose_rows_keep_their_times(cbench, mock):
    rows = ["0,a,8,10", "0.2,b,8,10", "0.4,,8,10", "0.6, a ,8,10", "0.8,a,8,10", "1.2,b,8,10"]
    keys = trace(cbench, "timestamp_s,Agent run,input_length,output_length", *rows)
    done = cbench.simulate(*NAMED, **keys)
    assert done.requests["scheduled_s"].tolist() == [0, 0.2, 0.4, 0.6, 0.8, 1.2]
    assert done.requests["session"].tolist() == [0, 1, 2, 0, 0, 1]
    assert [done.summary["sessions"]["time_ms"][key] for key in ("p50", "max")] == pytest.approx([900, 1100])
    assert cbench.simulate(*NAMED, "--requests", 5, **keys).summary["sessions"]["whole"] == 2

    replicas = cbench.run(*NAMED, "--url", mock().url, "--url", mock().url, **keys).requests["replica"]
    assert replicas.tolist() == [0, 1, 0, 0, 0, 1]
    assert "no column agent" in cbench.simulate("--set", "trace.columns.session=agent", code=2, **keys).err


def test_a_turn_with_no_time_follows_the_response_before_it(cbench):
    keys = trace(cbench, "timestamp_s,Agent run,input_length,output_length", "0,a,8,10", ",a,8,10", "5,b,8,10")
    done = cbench.simulate(*NAMED, **keys)
    assert done.requests["scheduled_s"].tolist() == pytest.approx([0, 0.1, 5])
    assert done.summary["sessions"]["time_ms"]["max"] == pytest.approx(200)


def test_an_unused_column_that_looks_like_a_session_gets_a_hint(cbench):
    done = cbench.simulate(**trace(cbench, "timestamp_s,Session,input_length,output_length", "0,a,8,2", "1,a,8,2"))
    assert any("--set trace.columns.session=Session" in warning["message"] for warning in done.summary["warnings"])


def test_a_run_whose_sessions_only_build_up_gives_no_range_of_attainment(cbench):
    keys = {"arrival": {"process": "constant", "rate": 2}, "turns": {"count": 30, "think": "1s"}, "output_tokens": 10}
    done = cbench.simulate(terms={"context_token_ms": 0.01}, requests=None, duration="10s", slo={"e2e": "9s"}, **keys)
    low, high = done.summary["intervals"]["attainment"]
    assert high - low > 0.9 and "95% interval" not in done.out
