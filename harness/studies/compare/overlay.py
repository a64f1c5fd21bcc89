"""`cbench compare` of sweeps over concurrency, which draws them on one chart."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cbench.harness.errors import BadInput
from cbench.harness.report.studies.throughput_chart import is_concurrency_sweep, per_gpu
from cbench.harness.results.folder import REPORT, RunWarning, check_unused, new_folder
from cbench.harness.results.studies import ComparedSweep, CompareResult, SweepResult, read_study, study_kind
from cbench.harness.running.output import write_study


def parse_prices(given: str | float | Sequence[float] | None) -> list[float]:
    """Dollars for a GPU-hour. In text, commas separate them, and each may follow a GPU's name, as in `cbench plan`."""
    parts: Any = given if isinstance(given, Sequence) else [] if given is None else [given]
    if given and isinstance(given, str):
        parts = [part.rpartition("=")[2].strip().removeprefix("$") for part in given.split(",")]
    try:
        prices = list(map(float, parts))
    except (ValueError, TypeError):
        prices = [math.nan]
    if not all(0 < price < math.inf for price in prices):
        raise BadInput(f"--price {given}: write the dollars that a GPU costs for an hour, like --price 2.5")
    return prices


def are_sweeps(names: Sequence[str]) -> bool:
    return all(study_kind(Path(name)) == "sweep" for name in names)


def overlay(
    names: Sequence[str], out: Path | None, prices: Sequence[float], per_user: float | None
) -> tuple[Path, CompareResult]:
    """`prices` are for a GPU-hour: one for all, or one for each sweep. Without any, each keeps the one it was given."""
    if len(prices) not in (0, 1, len(names)):
        raise BadInput(f"--price has {len(prices)} values for {len(names)} sweeps; give one for all, or one for each")
    if per_user is not None and not 0 < per_user < math.inf:
        raise BadInput(f"--per-user {per_user:g}: write the output tokens/s of one user, like --per-user 50")
    check_unused(out)
    sweeps = []
    for index, name in enumerate(names):
        sweep = read_study(Path(name), "sweep")
        assert isinstance(sweep, SweepResult)
        if not is_concurrency_sweep(sweep):
            raise BadInput(f"{name} is not a sweep over --concurrency; name the folders of the runs inside it")
        sweeps.append(ComparedSweep(name, prices[index % len(prices)] if prices else sweep.price_per_gpu_hour, sweep))
    folder = new_folder(out, "compare")
    result = CompareResult(
        comparisons=[],
        simulated=any(side.result.simulated for side in sweeps),
        warnings=list(_warnings(sweeps)),
        sweeps=sweeps,
        per_user=per_user,
        reports={name: os.path.relpath(Path(name, REPORT), folder) for name in names},
    )
    write_study(folder, result)
    return folder, result


def _warnings(sweeps: list[ComparedSweep]) -> Iterator[RunWarning]:
    first, first_name = sweeps[0].result, sweeps[0].name
    for side in sweeps:
        if not any(map(per_gpu, side.result.points)):
            message = f"{side.name} was run without --gpus, so it has no throughput per GPU and no cost."
            yield RunWarning("no_gpus", message)
        if side.result.limits_ms != first.limits_ms:
            message = f"{side.name} has another SLO than {first_name}; the chart shades the stricter TPOT limit."
            yield RunWarning("other_slo", message)
        lengths = [(sweep.contract or {}).get("length_distributions") for sweep in (first, side.result)]
        if lengths[0] != lengths[1]:
            message = f"The first points of {first_name} and {side.name} have different lengths."
            yield RunWarning("other_lengths", message)
