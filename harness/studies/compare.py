"""`cbench compare`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cbench.harness.analysis.comparison import CONFIDENCE, METRICS, compare
from cbench.harness.analysis.judged import RequestMetrics, judge
from cbench.harness.errors import BadInput
from cbench.harness.formatting import suggestion
from cbench.harness.results.folder import INFO, check_unused, new_folder
from cbench.harness.results.run import Run, read_run
from cbench.harness.results.vllm_results import read_vllm_results
from cbench.harness.studies.results import study_kind, write_study

GATED = (
    "ttft_p50_ms",
    "ttft_p95_ms",
    "tpot_p50_ms",
    "tpot_p95_ms",
    "output_tokens_per_s",
    "goodput_per_s",
    "attainment",
)


def compare_runs(
    names: Sequence[str], out: Path | None, metrics: Sequence[str], min_effect: float
) -> tuple[Path, dict[str, Any]]:
    if len(names) < 2:
        raise BadInput("compare needs at least two runs, like: cbench compare results/before results/after")
    for metric in set(metrics) - set(METRICS):
        raise BadInput(f"--metric {metric} is not known; {suggestion(metric, METRICS)}")
    check_unused(out)
    baseline, *others = sides = [_read_side(name) for name in names]
    comparisons = []
    for name, other in zip(names[1:], others, strict=True):
        found = compare(baseline, other)
        for metric in set(metrics) - set(found["metrics"]):
            raise BadInput(f"--metric {metric} is not known for both {names[0]} and {name}; choose another")
        regressions = [
            metric for metric in metrics or GATED if _has_regressed(found["metrics"].get(metric), min_effect)
        ]
        comparisons.append({"a": names[0], "b": name, **found, "regressions": regressions})
    content = {
        "comparisons": comparisons,
        "confidence": CONFIDENCE,
        "min_effect": min_effect,
        "simulated": any(side[0].run.info.contract["simulated"] for side in sides),
        "notes": _notes(names, sides),
    }
    folder = new_folder(out, "compare")
    return folder, write_study(folder, "compare", content)


def _read_side(name: str) -> list[RequestMetrics]:
    """A run, a vLLM result, a folder of repeats, or several of these joined by commas."""
    paths = [Path(name)] if Path(name).exists() else [Path(part) for part in name.split(",")]
    runs: list[Run] = []
    for path in paths:
        if path.is_dir() and (kind := study_kind(path)):
            raise BadInput(f"{path} holds a {kind}, not a run; name the folders of the runs inside it")
        repeats = sorted(info.parent for info in path.glob(f"*/{INFO}") if ".partial-" not in info.parent.name)
        runs += [read_vllm_results(path)] if path.is_file() else map(read_run, repeats or [path])
    if any(run.requests.empty for run in runs):
        raise BadInput(f"{name} has a run with no requests, so there is nothing to compare")
    return list(map(judge, runs))


def _has_regressed(figures: dict[str, Any] | None, min_effect: float) -> bool:
    return figures is not None and figures["verdict"] == "worse" and abs(figures["change"] or 1) > min_effect


def _notes(names: Sequence[str], sides: list[list[RequestMetrics]]) -> list[str]:
    notes = []
    for name, side in zip(names, sides, strict=True):
        if any(run.run.info.status != "complete" for run in side):
            notes.append(f"{name} is a partial run.")
        if failed := sum(int((run["counted"] & ~run["ok"] & ~run.where("outcome", "cancelled")).sum()) for run in side):
            notes.append(f"{name} has {failed:,} requests that did not succeed, which its latencies leave out.")
        if side[0].run.info.contract.get("timed_from"):
            notes.append(f"{name} is timed from the send, so its TTFT and E2E leave out any wait in its client.")
    if any(len(side) == 1 and not side[0].run.info.contract["simulated"] for side in sides):
        notes.append(
            "With one run a side, the intervals cannot see the machine drift between runs; use run --repeats 3."
        )
    return notes
