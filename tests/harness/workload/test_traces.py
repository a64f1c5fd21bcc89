import gzip
import json
import subprocess
import sys
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pytest

from cbench.harness.errors import BadInput
from cbench.harness.workload.schedule.build import build_schedule
from cbench.harness.workload.schedule.stats import schedule_stats
from cbench.harness.workload.spec.files import workload_from

ROWS = [(0.0, 1200, 5), (1.5, 20, 60), (2.25, 300, 7), (4.0, 40, 1000)]
START = datetime(2025, 3, 24, 23, 59, 58)  # the rows cross midnight
HEADER = "timestamp,input_length,output_length"


def csv(header=HEADER, time=str, length=str, sep=",", rows=ROWS):
    return (
        "\n".join([header.replace(",", sep), *(sep.join([time(t), length(a), length(b)]) for t, a, b in rows)]) + "\n"
    )


def dated(spelling, start=START):
    return lambda t: (start + timedelta(seconds=t)).strftime(spelling)


def lines(make):
    return "".join(json.dumps(make(*row)) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    def load(content, keys=None, **trace):
        path = tmp_path / f"trace-{len(list(tmp_path.iterdir()))}.dat"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return build_schedule(workload_from({"trace": {"path": str(path), **trace}} | (keys or {}), "test"))

    return load


def rows_of(schedule):
    return [(round(t, 4), a, b) for t, a, b in zip(schedule.arrivals(), *schedule.lengths(), strict=True)]


SAME = {
    "generic": csv(),
    "azure-2023": csv("TIMESTAMP,ContextTokens,GeneratedTokens", dated("%Y-%m-%d %H:%M:%S.%f0")).replace("\n", "\r\n"),
    "azure-2024": csv("TIMESTAMP,ContextTokens,GeneratedTokens", dated("%Y-%m-%d %H:%M:%S.%f+00:00")).replace(
        ".000000", ""
    ),
    "mooncake": lines(
        lambda t, a, b: {"timestamp": int(t * 1000), "input_length": a, "output_length": b, "hash_ids": [a]}
    ),
    "bailian": lines(
        lambda t, a, b: {"chat_id": a, "timestamp": t, "input_length": a, "output_length": b, "hash_ids": []}
    ),
    "burstgpt": "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    + "".join(f"{t + 5},,1,GPT-4,{a},{b},{a + b},API log\n" for t, a, b in [*ROWS, (9, 5, 0)]),
    "vidur": csv("arrived_at,num_prefill_tokens,num_decode_tokens"),
    "json-array": json.dumps(
        [{"Timestamp": t, "Input Length": str(a), "output_length": b} for t, a, b in ROWS], indent=1
    ),
    "gzip": gzip.compress(csv().encode()),
    "parquet": pd.DataFrame(ROWS, columns=HEADER.split(",")).to_parquet(),
    "parquet-dates": pd.DataFrame(
        [(START + timedelta(seconds=t), a, b) for t, a, b in ROWS], columns=HEADER.split(",")
    ).to_parquet(),
    "bom": csv().encode("utf-8-sig"),
    "utf-16-tabs": csv(sep="\t").encode("utf-16"),
    "old-mac": csv().replace("\n", "\r"),
    "decimal-commas": csv(
        time=lambda t: str(t).replace(".", ","), length=lambda n: f"{n:,}".replace(",", "."), sep=";"
    ),
    "three-decimals": csv(length=lambda n: f"{n:.3f}"),
    "three-decimal-commas": csv(time=lambda t: str(t).replace(".", ","), length=lambda n: f"{n},000", sep=";"),
    "some-decimals": csv(length=lambda n: f"{n}.000" if n < 50 else str(n)),
    "grouped-times": csv("time_ms,input_length,output_length", lambda t: f'"{t * 1000:,.0f}"'),
    "no-break-spaces": csv(length=lambda n: f"{n:,}".replace(",", "\xa0"), sep=";").encode("cp1252"),
    "utf-16-without-bom": csv().encode("utf-16-le"),
    "quoted-thousands": csv(length=lambda n: f'"{n:,}"'),
    "spaces": csv(" TimeStamp , Input Length , OUTPUT-LENGTH ", sep=" , "),
    "titles": "sep=,\nOur traffic, in March\n\n" + csv(),
    "empty-rows": csv().replace("\n", "\n\n,,\n  \n"),
    "trailing-delimiters": csv().replace("\n", ",\n"),
    "unsorted": csv(rows=ROWS[::-1]),
    "exponents": csv(length=lambda n: f"{n:e}"),
    "unit-in-header": csv("time (ms),input_length,output_length", lambda t: f"{t * 1000:.0f}"),
    "unit-in-cells": csv(time=lambda t: f"{t * 1000:.0f} ms"),
    "clock": csv(time=lambda t: f"0:00:{t:05.2f}"),
    **{f"epoch-{n}": csv(time=lambda t, n=n: f"{(1_750_000_000 + t) * 10**n:.2f}") for n in (0, 3, 6, 9)},
    **{
        spelling: csv(time=dated(spelling), sep=";")
        for spelling in (
            "%Y-%m-%dT%H:%M:%S.%fZ",
            "%Y/%m/%d %H:%M:%S.%f",
            "%d.%m.%Y %H:%M:%S,%f",
            "%m/%d/%y %I:%M:%S.%f %p",
            "%d %b %Y %H:%M:%S.%f UTC",
            "%d/%b/%Y:%H:%M:%S.%f +0100",
            "%B %d, %Y %H:%M:%S.%f",
        )
    },
}


@pytest.mark.parametrize("name", SAME)
def test_every_format_and_spelling_gives_the_same_requests(read, name):
    assert rows_of(read(SAME[name])) == ROWS


@pytest.mark.parametrize(
    ("content", "option", "value"),
    [
        (csv(time=lambda t: f"{t * 1000:.0f}"), "time_unit", "ms"),
        (csv(time=dated("%d/%m/%Y %H:%M:%S.%f", START.replace(day=4))), "day_first", True),
        (csv("when,in,out"), "columns", {"timestamp": "when", "input_length": "In", "output_length": "out"}),
    ],
    ids=["unit", "day-and-month", "columns"],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(read, content, option, value):
    with pytest.raises(BadInput, match=f"--set trace.{option}"):
        read(content)
    assert rows_of(read(content, **{option: value})) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows"),
        (HEADER, "no rows"),
        (csv() + "5,-3,1\n", "line 6 has a length of -3"),
        (csv() + "5,1e12,1\n", "line 6"),
        (csv(time=lambda _: "soon"), "cannot be read"),
        (csv(length=lambda _: "many"), "no usable rows"),
        (csv(time=lambda t: str(t).replace(".", ",")), "more cells"),
        (csv(HEADER + ",Timestamp"), "repeated"),
        (gzip.compress(csv().encode())[:-20], "cannot be read"),
        (b"PAR1 not really", "cannot be read"),
        (b"PK\x03\x04", "spreadsheet"),
        (bytes(range(256)), "trace"),
        ("num_prefill_tokens,num_decode_tokens\n5,5\n", "--rate"),
    ],
    ids=lambda value: str(value)[-16:],
)
def test_a_file_that_is_no_trace_is_refused(read, content, message):
    with pytest.raises(BadInput, match=message):
        read(content)


def test_whatever_is_skipped_clipped_or_reordered_is_counted(read):
    schedule = read(csv() + "0.5,10,10\n6,,3\n7,x,3\n8,5,0\n9,5\n", max_prompt=250)
    notes = " ".join(schedule.notes)
    assert schedule.num_requests == 5
    assert all(
        part in notes
        for part in ("1 malformed", "2 rows with a missing", "1 row with a length of 0", "sorted 1 row", "2 prompts")
    )


def test_lengths_whose_mark_may_be_decimal_or_thousands_need_an_option(read):
    content = "time_s;input_length;output_length\n0;128.000;5\n1;64.000;5\n"
    with pytest.raises(BadInput, match=r"128\.000.*trace\.decimal"):
        read(content)
    assert [read(content, decimal=mark).lengths()[0][0] for mark in ".,"] == [128, 128_000]


def test_a_window_a_speed_and_a_scale(read):
    assert rows_of(read(csv(), start="1s", end="3s", speed=2, scale_prompt=0.1, max_output=10)) == [
        (0, 2, 10),
        (0.375, 30, 7),
    ]
    assert schedule_stats(read(csv(), rate=30)).rate_per_s == pytest.approx(30)
    assert rows_of(read(csv(), {"warmup": "2s"})) == [(0.25, 300, 7), (2, 40, 1000)]


def test_lengths_are_drawn_in_pairs(tmp_path):
    (tmp_path / "t.csv").write_text(csv())
    schedule = build_schedule(
        workload_from({"lengths": str(tmp_path / "t.csv"), "requests": 200, "arrival": {"rate": 1}}, "test")
    )
    assert set(zip(*schedule.lengths(), strict=True)) == {row[1:] for row in ROWS}


@pytest.mark.parametrize(
    ("content", "place"),
    [
        (
            "Title\n\n"
            + csv(HEADER + ",note").replace("\n", ",\n").replace("note,", "note")
            + '5,1,1,"a\n{b"\n\n6,1\n',
            "line 11",
        ),
        (csv() + "\n\ntotal,many,many\n", "line 8"),
        (lines(lambda t, a, b: {"time": t, "input_length": a, "output_length": b}) + '\n{"time": 5,\n', "line 6"),
        (lines(lambda t, a, b: {"time": t, "input_length": a, "output_length": b}) + '{"input_length": 5}', "line 5"),
    ],
    ids=["short-row", "total-row", "cut-json", "missing-keys"],
)
def test_a_skipped_row_is_located_by_its_line(read, content, place):
    [note] = [note for note in read(content).notes if "skipped" in note]
    assert "skipped 1 " in note and note.endswith(f"the first is {place}")


@pytest.mark.parametrize(
    ("count", "tokens", "time_step", "size", "gap_s", "notes"),
    [
        (10, 160, 1.5, 16, 1.5, ["blocks of 16 tokens", "read as seconds"]),
        (3, 1100, 1500, 512, 1.5, ["read as milliseconds"]),
        (3, 1100, 1500.5, 512, 1.5005, ["read as milliseconds"]),
        (50, 5000, 20, 100, 0.02, ["blocks of 100 tokens"]),
        (1, 5000, 20, 512, 0.02, ["512 tokens is assumed"]),
    ],
)
def test_the_block_size_and_the_time_unit_of_hash_ids_are_found_and_stated(
    read, count, tokens, time_step, size, gap_s, notes
):
    row = {"input_length": tokens, "output_length": 1, "hash_ids": list(range(count))}
    schedule = read("\n".join(json.dumps(row | {"timestamp": n * time_step}) for n in range(3)))
    assert (schedule.streams[0].blocks.tokens, schedule.arrivals()[1]) == (size, gap_s)
    assert all(note in " ".join(schedule.notes) for note in notes)


def test_hash_ids_become_shared_prefixes(cbench):
    rows = [(0, 1100, [1, 2, 3]), (1000, 1300, [1, 2, 4]), (2000, 600, [1, 5]), (3000, 700, [6, 7])]
    objects = [{"timestamp": t, "input_length": n, "output_length": 2, "hash_ids": ids} for t, n, ids in rows]
    (cbench.home / "t.jsonl").write_text("\n".join(map(json.dumps, objects)))
    done = cbench.into_folder("run", "--workload", "t.jsonl", "--simulate", cbench.profile())
    assert done.requests["cached_tokens"].tolist() == [0, 1024, 512, 0]
    assert json.loads(cbench("workload", "show", "t.jsonl", "--json").out)["prefix_reuse"] == 1536 / 3700


@pytest.mark.parametrize(("cv", "tick", "fitted_cv"), [(2, 1e-6, 2), (1, 3, 1)])
def test_a_fit_resembles_its_trace_and_sees_through_a_coarse_clock(cbench, cv, tick, fitted_cv):
    random, count = np.random.default_rng(0), 20_000
    times = random.gamma(cv**-2, cv**2 / 4, count).cumsum() // tick * tick
    prompts = np.where(random.random(count) < 0.1, 4096, random.lognormal(6, 0.7, count).round())
    path = cbench.trace(*zip(times, prompts, random.integers(1, 500, count), strict=True))["trace"]["path"]
    cbench("workload", "fit", path, "--out", "fitted.yaml")
    trace, fitted = (json.loads(cbench("workload", "show", name, "--json").out) for name in (path, "fitted.yaml"))
    for key, stat in [(key, stat) for key in ("prompt_tokens", "output_tokens") for stat in ("p50", "p95", "p99")]:
        assert fitted[key][stat] == pytest.approx(trace[key][stat], rel=0.05)
    assert (fitted["rate_per_s"], fitted["gap_cv"]) == pytest.approx((trace["rate_per_s"], fitted_cv), rel=0.05)
    assert trace["gap_cv"] > 1.9 and "exists" in cbench("workload", "fit", path, "--out", "fitted.yaml", code=2).err


def test_skipped_rows_are_not_counted_as_sessions(read):
    rows = ["seconds,,tokens,tokens", "0.5,a,10,2", "1.5,b,10,2", ",,,", "2.5,a,10,2", "3.5,b,10,2", "Total,,40,8"]
    notes = read("\n".join(["timestamp,session_id,input_length,output_length", *rows])).notes
    assert any("the turns of 2 sessions" in note for note in notes)


def test_a_spreadsheet_s_serial_dates_are_pointed_out(read):
    assert any("spreadsheet's dates" in note for note in read(csv(time=lambda t: str(45730.5 + t / 86400))).notes)
    assert not any("spreadsheet" in note for note in read(csv()).notes)


def test_hash_ids_of_64_bits_stay_apart(read):
    rows = [{"timestamp": n, "input_length": 512, "output_length": 1, "hash_ids": [2**64 - 1 - n]} for n in range(3)]
    assert len(set(read("\n".join(map(json.dumps, rows))).streams[0].blocks.ids)) == 3


def test_the_published_formats_are_read_without_importing_pandas(tmp_path):
    for name in ("azure-2023", "mooncake", "burstgpt"):
        (tmp_path / name).write_text(SAME[name].replace(",5,0,5,", ",5,1,6,"))
    script = """import sys
from cbench.harness.workload.spec.workload import TraceConfig
from cbench.harness.workload.traces.reader import read_trace
print([len(read_trace(TraceConfig(path=path))) for path in sys.argv[1:]], "pandas" in sys.modules)"""
    printed = subprocess.check_output([sys.executable, "-c", script, *sorted(tmp_path.iterdir())], text=True)
    assert printed == "[4, 5, 4] False\n"
