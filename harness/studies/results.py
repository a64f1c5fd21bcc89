"""Everything that is derived from a run's records."""

from pathlib import Path
from typing import Any

from cbench.harness.analysis.judged import judge
from cbench.harness.analysis.summary import summarize
from cbench.harness.report.run_page import run_page
from cbench.harness.report.study_pages import STUDY_PAGES
from cbench.harness.results import folder as files
from cbench.harness.results.histograms import write_histograms
from cbench.harness.results.run import read_run, write_records


def rebuild_run(folder: Path) -> dict[str, Any]:
    judged = judge(read_run(folder))
    if (folder / files.JOURNAL).exists():
        write_records(folder, judged.run, judged["good"] if judged.has_slo else None)
    summary = summarize(judged)
    files.write_json(folder / files.SUMMARY, summary)
    latencies = ((name, judged.latencies(name, judged.everyone)) for name in ("queue", "ttft", "itl", "tpot", "e2e"))
    write_histograms(folder, judged.run.info, latencies)
    files.write_text(folder / files.REPORT, run_page(judged, summary))
    return summary


def study_kind(folder: Path) -> str | None:
    return next((kind for kind in STUDY_PAGES if (folder / f"{kind}.json").is_file()), None)


def write_study(folder: Path, kind: str, content: dict[str, Any]) -> dict[str, Any]:
    """Gives the content as it reads back."""
    files.write_json(folder / f"{kind}.json", {"format_version": files.FORMAT_VERSION, **content})
    return rebuild_study(folder, kind)


def rebuild_study(folder: Path, kind: str) -> dict[str, Any]:
    content = files.read_json(folder / f"{kind}.json")
    files.write_text(folder / files.REPORT, STUDY_PAGES[kind](content))
    return content
