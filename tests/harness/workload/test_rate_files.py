import json

import pandas as pd
import pytest

from cbench.harness.errors import BadInput
from cbench.harness.workload.spec.distributions import Arrival

EPOCH = 1_741_000_000


def prometheus(*series, kind="matrix"):
    result = [
        {"metric": metric, "values": [[EPOCH + 60 * n, str(v)] for n, v in enumerate(values) if v is not None]}
        for metric, values in series
    ]
    return json.dumps({"status": "success", "data": {"resultType": kind, "result": result}})


def rows(header, *values, times=(0, 60, 120, 180, 240, 300, 360)):
    return "\n".join([header, *(f"{time},{value}" for time, value in zip(times, values, strict=False))]) + "\n"


@pytest.fixture
def read(tmp_path):
    def read(text, **keys):
        (tmp_path / "rates").write_text(text, "utf-8")
        return Arrival(rates=str(tmp_path / "rates"), **keys)

    return read


DATES = [f"2025-03-04 10:0{minute}:00" for minute in range(3)]
MILLISECONDS = [1000 * (EPOCH + 60 * n) for n in range(3)]
SAME_CURVE = {
    "plain": rows("start_s,requests_per_s", 2, 1200, 0.5),
    "no header": "0,2\n60,1200\n120,0.5\n",
    "titles": "Requests, by minute\n\n" + rows("minute,rps", 2, 1200, 0.5, times=range(3)),
    "grafana": "\ufeffsep=,\r\n" + rows('"Time","Requests"', "2 req/s", "1.20K req/s", "0.500 req/s", times=DATES),
    "grafana, unformatted": rows('"Time","sum(rate(requests_total[5m]))"', 2, 1200, 0.5, times=MILLISECONDS),
    "old grafana": "sep=;\nSeries;Time;Value\n"
    + "".join(f"a;{t};{v}\n" for t, v in zip(DATES, (2, 1200, "0,5"), strict=True)),
    "a minute's, in cells": rows("Time,A", "120 req/m", "72K req/m", "30 req/m", times=DATES),
    "a minute's, in the header": rows("time,requests_per_min", 120, '"72,000"', 30),
    "a minute's, in the query": rows("Time,sum(increase(requests_total[1m]))", 120, 72_000, 30),
    "past midnight": rows("time,rate", 2, 1200, 0.5, times=("23:58", "23:59", "00:00")),
    "date and time": rows("date,time,rate", 2, 1200, 0.5, times=[date.replace(" ", ",") for date in DATES]),
    "unsorted and repeated": rows("time,rate", 0.5, 2, 1200, 2, times=(120, 0, 60, 0)),
    "empty ends": rows("time,rate", "", 2, 1200, 0.5, "null"),
    "other columns": rows("time,latency_ms,rps", "80,2", "90,1200", "70,0.5"),
    "json lines": "\n".join(json.dumps({"t": 60 * n, "qps": v}) for n, v in enumerate((2, 1200, 0.5))),
    "prometheus": prometheus(({}, [2, 1200, 0.5])),
}


@pytest.mark.parametrize("form", SAME_CURVE)
def test_every_form_gives_the_same_curve(read, form):
    curve = read(SAME_CURVE[form]).curve
    assert curve.edges_s == (0, 60, 120, 180) and curve.rates == pytest.approx((2, 1200, 0.5))


@pytest.mark.parametrize("times", [("0", "600", "1.200"), ("45730,5", "45730,506944444", "45730,513888889")])
def test_a_spreadsheets_times_are_read(read, times):
    curve = read("Time;rate\n" + "".join(f"{time};2,5\n" for time in times)).curve
    assert curve.edges_s == pytest.approx((0, 600, 1200, 1800)) and curve.peak == 2.5


def test_parquet_is_read(tmp_path):
    pd.DataFrame({"time": pd.to_datetime(DATES), "rate": [2, None, 4]}).to_parquet(tmp_path / "rates.parquet")
    assert Arrival(rates=str(tmp_path / "rates.parquet")).curve.edges_s == (0, 120, 180)


def test_a_rate_is_held_across_a_gap_with_a_note(read):
    arrival = read(rows("time_s,rate", 1, 2, 3, "NaN", 5, 6, times=(0, 60, 120, 180, 3600, 3660)))
    assert arrival.curve.edges_s == (0, 60, 120, 3600, 3660, 3720) and arrival.curve.rates == (1, 2, 3, 5, 6)
    assert "no value at 1 time" in arrival.notes[0] and "3/s is held" in arrival.notes[1]


SEVERAL = {
    "joined": rows("Time,a,b", "1,10", "2,20", "3,"),
    "long": "time,pod,value\n0,a,1\n60,a,2\n120,a,3\n0,b,10\n60,b,20\n",
    "prometheus": prometheus(({"job": "x", "pod": "a"}, [1, 2, 3]), ({"job": "x", "pod": "b"}, [10, 20])),
}


@pytest.mark.parametrize("form", SEVERAL)
def test_several_series_need_a_choice(read, form):
    with pytest.raises(BadInput, match=r"2 series \(a, b\)"):
        _ = read(SEVERAL[form]).curve
    assert read(SEVERAL[form], series="b").curve.rates == (10, 20)
    assert read(SEVERAL[form], series="sum").curve.rates == (11, 22, 3)


def test_a_replica_that_stops_adds_nothing_until_it_returns(read):
    text = prometheus(({"pod": "a"}, [1] * 8), ({"pod": "b"}, [5, 5, 5, None, None, None, 5, 5]))
    assert read(text, series="sum").curve.rates == (6, 6, 6, 1, 1, 1, 6, 6)


@pytest.mark.parametrize("total", ["Total", "fleet"])
def test_a_total_is_never_added_to_its_parts(read, total):
    text = rows(f"Time,a,b,{total}", "1,10,11", "2,20,22")
    with pytest.raises(BadInput, match=f"{total} looks like the total"):
        _ = read(text, series="sum").curve
    assert read(text, series=["a", "b"]).curve == read(text, series=total).curve


def test_counts_in_each_step_are_read_with_per(read):
    text = rows("time_s,requests", 120, 600, 60)
    assert "arrival.per=60s" in read(text).notes[0] and read(text, per="1m").curve.rates == (2, 10, 1)


def test_a_ramp_is_not_taken_for_a_counter(read):
    assert read(rows("time,A", *range(1, 8))).curve.peak == 7
    assert read(rows("time,rps", *range(1000, 8000, 1000))).curve.peak == 7000


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no table of rates"),
        ("time,rate\n", "no rows"),
        (rows("time,rate", 4), "only one time"),
        (rows("time,rate", 0, 0), "every rate is 0"),
        (rows("time,rate", 4, -1), "line 3 is negative"),
        (rows("time,rate", 4, 5, 6, times=(0, 60, 60)), "line 3 and line 4 have the same time"),
        (rows("time,rate", 4, "many", 6), "'many' at line 3"),
        (rows("Time,A", "40 ms", "50 ms"), "not a rate of requests"),
        (rows("Time,A", "40 tokens/s", "50 tokens/s"), "not a rate of requests"),
        (rows("time,rate", "4,5", "5,5"), "more cells than the header"),
        ("time;rate\n0;950\n60;1,200\n", "arrival.decimal"),
        (rows("time,rate", 4, 5, times=("01/02/2025", "02/02/2025")), "arrival.day_first"),
        (rows("Time,A", *range(5000, 12_000, 1000)), "counter"),
        (prometheus(({"__name__": "vllm:request_success_total"}, [3, 9, 20])), "counter"),
        (prometheus(), "matched no series"),
        (prometheus(({}, [1, 2]), kind="vector").replace("values", "value"), "instant query"),
        (prometheus(({}, [1, 2]))[:-9], "cannot be read as a curve"),
        ('{"status": "error", "error": "bad step"}', "bad step"),
        (rows("timestamp,input_length,output_length", "5,5", "6,6"), "workload fit"),
    ],
)
def test_a_file_that_gives_no_load_names_the_cause(read, text, cause):
    with pytest.raises(BadInput, match=cause):
        _ = read(text).curve
