import csv
import json
from collections import defaultdict
from itertools import pairwise

import pytest


@pytest.fixture
def exported(cbench):
    classes = [{"name": "=HYPERLINK(1)"}, {"name": "007"}, {"name": "a|b*"}]
    done = cbench.simulate("--kv-tokens", 128, requests=6, output_tokens=40, classes=classes, slo={"e2e": "500ms"})
    cbench("export", done.folder)
    return done


def test_text_stays_text_in_a_spreadsheet(exported):
    with (exported.folder / "requests.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert {row["class"] for row in rows} == {"'=HYPERLINK(1)", "'007", "a|b*"}
    assert max(float(row["e2e_s"]) for row in rows) * 1e3 == pytest.approx(exported.summary["latency_ms"]["e2e"]["max"])


def test_the_markdown_summary_has_the_verdict_and_whole_tables(exported):
    text = (exported.folder / "summary.md").read_text()
    assert "(simulated)" in text and "**SLO missed" in text and "| a\\|b\\* | 2 of 2 |" in text


def test_the_perfetto_trace_has_every_step_and_no_overlap_on_a_track(exported):
    tracks = defaultdict(list)
    for event in json.loads((exported.folder / "perfetto.json").read_text())["traceEvents"]:
        if event["ph"] == "X":
            tracks[event["pid"], event["tid"]].append(event)
    assert len(tracks[1, 1]) == len(exported.steps) and "preempted" in {
        e["name"] for events in tracks.values() for e in events
    }
    assert all(a["ts"] + a["dur"] <= b["ts"] for events in tracks.values() for a, b in pairwise(events))
