"""What commit 505b3d3 wrote, less its pages and most of its probes. These fixtures are never rewritten."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.commands import numbers

STORED = Path(__file__).parents[2] / "fixtures" / "release-505b3d3"


@pytest.mark.parametrize("name", ["fleet", "advised", "engine", "repeats/repeat-1", "plan/one-replica"])
def test_a_run_gives_its_stored_summary_again(cbench, name):
    folder = shutil.copytree(STORED / name, cbench.home / "run")
    stored = json.loads((folder / "summary.json").read_text())
    cbench("report", folder)
    rebuilt = json.loads((folder / "summary.json").read_text())
    assert {path: numbers(rebuilt)[path] for path in numbers(stored)} == pytest.approx(numbers(stored))
    assert all(old.items() <= new.items() for old, new in zip(stored["advice"], rebuilt["advice"], strict=True))
    assert stored["requests"]["ok"] > 0
    cbench("export", folder)


@pytest.mark.parametrize(
    ("kind", "facts"),
    [
        ("sweep", ["--max-seqs 8", "238", "the queue kept growing"]),
        ("capacity", ["4.69", "64.6%", "Probes had up to 4,500 requests"]),
        ("tune", ["--token-budget 176", "57.4", "Probes had up to 50,038 requests"]),
        ("plan", ["H100", "vllm serve", "0.76 to 1.59"]),
        ("compare", ["sweep/2-max-seqs=8"]),
        ("history", ["plain"]),
    ],
)
def test_a_study_opens_whole(cbench, kind, facts):
    folder = shutil.copytree(STORED / kind, cbench.home / kind)
    cbench("report", folder)
    cbench("export", folder)
    for name in ("report.html", "summary.md"):
        text = (folder / name).read_text()
        assert [fact for fact in facts if fact not in text] == []
    assert (folder / f"{kind}.json").read_bytes() == (STORED / kind / f"{kind}.json").read_bytes()


@pytest.mark.parametrize("simulated", ["calibrated.json", "gpu.yaml"])
def test_a_workload_runs_on_a_stored_profile_or_gpu(cbench, simulated):
    model = ["--model", "llama-3.1-8b"] if simulated == "gpu.yaml" else []
    done = cbench.into_folder("run", "--workload", STORED / "sessions.yaml", "--simulate", STORED / simulated, *model)
    assert done.summary["requests"]["ok"] == 40


def test_a_stored_run_is_simulated_again_to_the_same_figures(cbench):
    stored = json.loads((STORED / "sweep/2-max-seqs=8/summary.json").read_text())
    done = cbench.into_folder(
        "run", "--workload", STORED / "plain.yaml", "--simulate", STORED / "costs.json", "--max-seqs", 8
    )
    for key in ("latency_ms", "engine"):
        assert {path: numbers(done.summary[key])[path] for path in numbers(stored[key])} == pytest.approx(
            numbers(stored[key])
        )
