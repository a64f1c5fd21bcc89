"""The standard chart, against arithmetic: a step takes a fixed time and gives each user one token."""

import json
import re

import pytest

import cbench as api


def lead_charts(folder):
    scripts = re.findall(r'<script type="application/json">(.*?)</script>', (folder / "report.html").read_text())
    return [chart for chart in map(json.loads, scripts) if "interactivity" in chart["title"]]


def sweep(cbench, *flags, **terms):
    load = ("--input-len", 8, "--output-len", 20, "--concurrency", "2,16", "--slo", "tpot:20ms", "--workers", 1)
    return cbench.into_folder("sweep", "--simulate", cbench.profile(**terms), *load, *flags).folder


def test_two_sweeps_stand_on_one_chart_with_the_slo_region_and_the_cost(cbench):
    fast, slow = sweep(cbench, "--price", 3.6), sweep(cbench, sequence_ms=1)
    assert lead_charts(fast)[1]["series"][0]["y"] == pytest.approx([5, 0.625], rel=0.01)

    done = cbench.into_folder("compare", fast, slow, "--price", "3.6,7.2")
    throughput, cost = lead_charts(done.folder)
    first, second, missed = throughput["series"]
    assert (first["name"], second["name"], throughput["y"]["title"]) == (
        fast.name,
        slow.name,
        "output tokens/s per GPU",
    )
    assert first["x"] + first["y"] == pytest.approx([100, 100, 200, 1600], rel=0.01)
    assert second["x"] + second["y"] == pytest.approx([1e3 / 12, 1e3 / 26, 2e3 / 12, 16e3 / 26], rel=0.01)
    assert throughput["regions"][0]["low"] == 50 and missed["x"] == second["x"][1:]
    assert cost["series"][1]["y"] == pytest.approx([12, 3.25], rel=0.01)
    assert f"At 83.3 tokens/s per user within the SLO, {fast.name} serves 1,600 output" in done.out
    assert f"{slow.name} 167." in done.out and f"$0.625 on {fast.name}, $12.00 on {slow.name}" in done.out

    loaded = api.load(done.folder)
    assert len(loaded.points) == 4 and "1,600" in loaded._repr_html_() and "<script" not in loaded._repr_html_()
    assert "not sweeps" in cbench("compare", fast, slow, "--check", code=2).err
    assert "--price" in cbench("compare", fast, slow, "--price", "-1", code=2).err


def test_sweeps_are_compared_at_one_speed_per_user_which_the_reader_can_choose(cbench):
    """A step of 10 + n ms serves n users. The other server's takes 5 + 2n ms, and so is better only for fast users."""
    load = ("--input-len", 1, "--output-len", 100, "--concurrency", "1,2,5,10,15,30", "--workers", 1)
    sweeps = [
        cbench.into_folder("sweep", "--simulate", cbench.profile(**terms), *load).folder
        for terms in ({"sequence_ms": 1}, {"step_ms": 5, "sequence_ms": 2})
    ]
    for speed, (first, second), rates in ((40, sweeps, (600, 400)), (80, sweeps[::-1], (300, 200))):
        result = cbench.into_folder("compare", *sweeps, "--per-user", speed).out.strip().splitlines()[0]
        found = re.match(rf"At {speed} tokens/s per user, {first.name} serves (\d+) .*, {second.name} (\d+)", result)
        assert list(map(float, found.groups())) == pytest.approx(rates, rel=0.02)
    assert "does not reach it" in cbench.into_folder("compare", *sweeps, "--per-user", 120).out
    assert "No sweep reaches 500" in cbench.into_folder("compare", *sweeps, "--per-user", 500).out
    assert "--per-user" in cbench("compare", *sweeps, "--per-user", 0, code=2).err


def test_a_price_needs_the_number_of_gpus(cbench, mock):
    words = ("sweep", "--url", mock().url, "--input-len", 8, "--output-len", 2, "--concurrency", "1,2", "--price", 2)
    assert "--gpus" in cbench(*words, code=2).err
