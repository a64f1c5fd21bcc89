import asyncio
import json
import shutil
from pathlib import Path

import pytest
from hdrh.histogram import HdrHistogram
from hdrh.log import HistogramLogReader

import cbench as api
from tests.support.commands import numbers

VERSION_1 = Path(__file__).parents[2] / "fixtures" / "format-1"


@pytest.mark.parametrize("name", ["run", "killed"])
def test_a_run_folder_of_format_1_opens_whole(cbench, name):
    """These fixtures are never rewritten: a release that cannot pass this has broken its users' results."""
    folder = shutil.copytree(VERSION_1 / name, cbench.home / name)
    stored = numbers(json.loads((folder / "summary.json").read_text()))
    cbench("report", folder)
    rebuilt = numbers(json.loads((folder / "summary.json").read_text()))
    if name == "run":  # its summary wrongly counts the class with no SLO as good
        stored |= {f"slo.{key}.": stored[f"classes.chat.slo.{key}."] for key in ("attainment", "goodput_per_s")}
    assert {path: rebuilt[path] for path in stored} == pytest.approx(stored) and stored["requests.ok."] > 0
    cbench("export", folder)
    cbench.into_folder("compare", folder, folder)
    cbench.into_folder("run", "--like", folder, "--requests", 5, "--simulate", VERSION_1 / "profile.json")


@pytest.mark.parametrize(
    ("kind", "facts"),
    [("sweep", ["--max-seqs 4", "42.7", "321 ms"]), ("capacity", ["12.8", "87.4%"]), ("compare", ["2.98 ms", "98"])],
)
def test_a_study_folder_of_format_1_opens_whole(cbench, kind, facts):
    folder = shutil.copytree(VERSION_1 / kind, cbench.home / kind)
    cbench("report", folder)
    cbench("export", folder)
    for name in ("report.html", "summary.md"):
        text = (folder / name).read_text()
        assert [fact for fact in facts if fact not in text] == []
    assert (folder / f"{kind}.json").read_bytes() == (VERSION_1 / kind / f"{kind}.json").read_bytes()


@pytest.mark.parametrize("file", ["run.json", "summary.json"])
def test_a_folder_of_a_newer_format_is_refused_and_left_alone(cbench, file):
    path = cbench.simulate().folder / file
    path.write_text(newer := json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    assert "upgrade cbench" in cbench("report", path.parent, code=2).err and path.read_text() == newer


def test_the_summary_and_report_are_rebuilt_from_the_records(cbench):
    done = cbench.simulate("--kv-tokens", 64, output_tokens=40, slo={"e2e": "500ms"})
    before = {name: (done.folder / name).read_bytes() for name in ("summary.json", "report.html", "latency.hlog")}
    for name in before:
        (done.folder / name).write_text("damaged")
    cbench("report", done.folder)
    assert {name: (done.folder / name).read_bytes() for name in before} == before
    (done.folder / "requests.parquet").write_text("damaged")
    assert "damaged" in cbench("report", done.folder, code=2).err


@pytest.mark.parametrize("name", ["run", "sweep", "capacity", "tune", "compare", "history"])
@pytest.mark.parametrize("content", ["{}", "[]", ""])
def test_a_result_file_with_nothing_in_it_gets_a_message(cbench, name, content):
    (cbench.home / f"{name}.json").write_text(content)
    assert f"{name}.json" in cbench("report", cbench.home, code=2).err


def test_earlier_results_are_never_overwritten(cbench):
    words = ("run", "--workload", cbench.workload(), "--simulate", cbench.profile())
    for _ in range(3):
        cbench(*words)
    folders = list((cbench.home / "results").iterdir())
    assert len(folders) == 3 and "never overwritten" in cbench(*words, "--out", folders[0], code=2).err


def test_the_histogram_log_opens_in_hdrhistogram(cbench):
    done = cbench.simulate("--max-seqs", 1, requests=100)
    lines = (done.folder / "latency.hlog").read_text().splitlines()
    ttft = HdrHistogram.decode(next(line for line in lines if line.startswith("Tag=ttft,")).split(",")[-1])
    assert ttft.get_total_count() == 100 and ttft.get_max_value() == pytest.approx(3_970_000, rel=1e-3)
    reader = HistogramLogReader(str(done.folder / "latency.hlog"), ttft)
    assert reader.get_next_interval_histogram().get_total_count() == 100
    reader.close()


def test_the_python_api_runs_and_loads(cbench):
    workload = {"requests": 6, "arrival": {"process": "offline"}, "prompt_tokens": 8, "output_tokens": 3}
    result = api.run(workload, simulate=cbench.profile(), slo="ttft:45ms", max_seqs=2)
    assert result.requests["ttft_s"].round(3).tolist() == [0.01, 0.01, 0.04, 0.04, 0.07, 0.07]
    assert (len(result.events), len(result.steps), result.requests["good"].sum()) == (18, 9, 4)
    assert api.load(result.folder).summary == result.summary
    with pytest.raises(api.BadInput, match="max_seqs"):
        api.run(workload, simulate="h100", max_seq=2)
    with pytest.raises(api.BadInput, match="by its file"):
        api.run(workload, simulate="h100", policy=api.Policy)
    as_mapping = api.run(workload, simulate=cbench.profile(), slo={"ttft": "45ms", "p50_e2e": "1s"}, max_seqs=2)
    assert as_mapping.summary["slo"]["attainment"] == pytest.approx(4 / 6)


def test_the_python_api_works_inside_a_notebooks_event_loop(cbench, mock):
    async def cell():
        return api.run(cbench.workload(), url=mock().url)

    assert asyncio.run(cell()).summary["requests"]["ok"] == 4
