import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import cbench as api
from cbench.harness.analysis.change_points import change_points
from cbench.harness.analysis.run_changes import significant_changes

RELEASED_RUN = Path(__file__).parents[2] / "fixtures" / "format-1" / "run"


def noisy(rng, levels):
    return np.array(levels) + rng.normal(0, 0.03, len(levels))


@pytest.mark.parametrize("count", [3, 8, 40])
def test_noise_alone_is_rarely_called_a_change(count):
    rng = np.random.default_rng(0)
    assert sum(bool(change_points(noisy(rng, [0.0] * count), 0.01)) for _ in range(300)) <= 9


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ([0] * 8 + [0.3] * 5, [8]),
        ([0] * 10 + [0.3], [10]),
        ([0] * 6 + [0.3] * 4 + [0] * 6, [6, 10]),
        ([0] * 6 + [0.5] + [0] * 6, []),
    ],
    ids=["a step", "the newest run", "a regression that was reverted", "an outlier"],
)
def test_a_change_is_placed_where_it_began(levels, expected):
    rng = np.random.default_rng(0)
    assert sum(change_points(noisy(rng, levels), 0.01) == expected for _ in range(100)) >= 90


def test_history_marks_the_run_that_slowed_down_and_keeps_configurations_apart(cbench):
    workload = cbench.workload(name="nightly", slo={"tpot": "12ms"})

    def night(number, step_ms, *flags):
        words = ("--workload", workload, "--simulate", cbench.profile(step_ms=step_ms), "--seed", number, *flags)
        cbench("run", *words, "--tag", f"commit=c{number}", "--out", f"runs/night-{number}")

    for number, step_ms in enumerate([10, 10.1, 9.9, 13, 13.1]):
        night(number, step_ms)
    night(5, 10, "--max-seqs", 1)
    shutil.copytree(RELEASED_RUN, "runs/released")
    shutil.copytree("runs/night-0", "runs/damaged")
    Path("runs/damaged/summary.json").write_text("{}")

    done = cbench.into_folder("history", "runs")
    groups = {len(group["runs"]): group for group in done.json("history")["groups"] if group["name"] == "nightly"}
    assert groups[1]["settings"] == {"engine_options.max_seqs": 1} and not groups[1]["changes"]
    assert {(change["run"], change["verdict"]) for change in groups[5]["changes"]} == {(3, "worse")}
    assert "cbench compare runs/night-2 runs/night-3" in done.out.replace(f"{cbench.home}/", "")
    assert "met to missed at run night-3 (commit=c3)" in done.out and "damaged is left out" in done.out
    assert "7 runs in 3 configurations" in (done.folder / "report.html").read_text()
    assert {"commit": "c5"} in [run["tags"] for group in api.load(done.folder).groups for run in group["runs"]]
    points = api.load(done.folder).points
    assert points.set_index("tags.commit").loc["c3", ["name", "group.name"]].tolist() == ["night-3", "nightly"]


def test_bad_tags_and_folders_get_a_message(cbench):
    assert "KEY=VALUE" in cbench.simulate("--tag", "nightly", code=2).err
    assert "holds no complete run" in cbench("history", cbench.home, code=2).err


def test_links_a_foreign_plan_and_a_date_with_no_zone_hide_no_run(cbench):
    runs = cbench.home / "runs"
    for name in ("runs/a", "runs/b", "elsewhere/c"):
        cbench("run", "--workload", cbench.workload(name="n"), "--simulate", cbench.profile(), "--out", name)
    (runs / "plan.json").write_text('{"terraform_version": "1"}')
    for name, target in {"c": cbench.home / "elsewhere/c", "latest": runs / "b", "loop": runs}.items():
        (runs / name).symlink_to(target)
    info = json.loads((runs / "b/run.json").read_text())
    (runs / "b/run.json").write_text(json.dumps(info | {"started": "2020-01-01T10:00:00"}))
    [group] = cbench.into_folder("history", runs).json("history")["groups"]
    assert len(group["runs"]) == 3 and group["runs"][0]["started"].startswith("2020")


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ({"queue_p50_ms": 4.7, "ttft_p50_ms": 13.5}, {"ttft_p50_ms"}),
        ({"queue_p50_ms": 8}, set()),
        ({"ttft_p50_ms": 15.9}, set()),
        ({"queue_p50_ms": 14, "ttft_p50_ms": 25}, {"queue_p50_ms", "ttft_p50_ms"}),
        ({"tpot_p50_ms": 2.5}, {"tpot_p50_ms"}),
    ],
    ids=["queue up and TTFT down", "queue alone", "under a millisecond", "queue with TTFT", "each token"],
)
def test_only_a_change_that_a_user_would_notice_counts(after, expected):
    before = {"queue_p50_ms": 4, "ttft_p50_ms": 15, "tpot_p50_ms": 2}
    assert {change.metric for change in significant_changes([before] * 5 + [before | after] * 5)} == expected


@pytest.mark.parametrize("kind", ["trace", "curve"])
def test_a_file_that_was_edited_begins_a_series_and_an_older_run_joins_the_first(cbench, kind):
    path, profile = cbench.home / "load.csv", cbench.profile()
    header = {
        "trace": "timestamp_s,input_length,output_length\n0,4,2\n1,4,{}\n",
        "curve": "time,rate\n0,5\n5,{}\n10,5\n",
    }
    keys = {"arrival": {"rates": str(path)}, "requests": None}
    if kind == "trace":
        keys = dict.fromkeys(("requests", "arrival", "prompt_tokens", "output_tokens")) | {"trace": {"path": str(path)}}
    for number, value in enumerate([5, 5, 6, 6]):
        path.write_text(header[kind].format(value))
        cbench("run", "--workload", cbench.workload(name="n", **keys), "--simulate", profile, "--out", f"runs/{number}")
    info = json.loads(Path("runs/0/run.json").read_text())
    assert info.pop("data_digest")
    Path("runs/0/run.json").write_text(json.dumps(info))
    newer, older = cbench.into_folder("history", "runs").json("history")["groups"]
    assert [[run["name"] for run in group["runs"]] for group in (older, newer)] == [["0", "1"], ["2", "3"]]
    assert "data_digest" in newer["follows"]["settings"]


def test_configurations_that_take_turns_follow_none(cbench):
    workload, profile = cbench.workload(name="n", slo={"ttft": "15ms"}), cbench.profile()
    for number, max_seqs in enumerate([8, 1, 8, 1]):
        flags = ("--simulate", profile, "--max-seqs", max_seqs, "--no-advice")
        cbench("run", "--workload", workload, *flags, "--out", f"runs/{number}")
    done = cbench.into_folder("history", "runs")
    assert not any(group["follows"] for group in done.json("history")["groups"])
    assert "still missed in 1 of 2 configurations" in done.out
