"""The report of each kind of study."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from cbench.harness.report.page import Page
from cbench.harness.report.studies.capacity_page import capacity_page, tune_page
from cbench.harness.report.studies.compare_page import compare_page
from cbench.harness.report.studies.history_page import history_page
from cbench.harness.report.studies.plan_page import plan_page
from cbench.harness.report.studies.sweep_page import sweep_page
from cbench.harness.results.studies import Study

_PAGES: dict[str, Callable[[Any, Path], Page]] = {
    "sweep": sweep_page,
    "capacity": capacity_page,
    "tune": tune_page,
    "plan": plan_page,
    "compare": compare_page,
    "history": history_page,
}


def study_page(study: Study, folder: Path) -> Page:
    return _PAGES[study.kind](study, folder)
