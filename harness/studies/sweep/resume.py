"""Makes `sweep --resume` safe: it checks a digest of every input, and that no other process has the folder."""

import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from cbench.harness.errors import BadInput
from cbench.harness.results.studies import SweepResult, read_study
from cbench.harness.running.digests import digest, file_digest
from cbench.harness.running.run_config import RunOptions
from cbench.harness.studies.sweep.grid import Axes
from cbench.harness.targets.choice import TargetChoice
from cbench.harness.values import as_text
from cbench.harness.workload.spec.files import dump_workload
from cbench.harness.workload.spec.workload import Workload


def input_digests(
    workloads: Sequence[Workload], axes: Axes, choice: TargetChoice, options: RunOptions, plan: object
) -> dict[str, str]:
    """By the name that a message gives each input. Credentials may change, so they are left out."""
    client, settings = choice.client, choice.settings
    traces = sorted({c.rows.path for workload in workloads for c in workload.all_classes() if c.rows})
    models = [client.model, settings.get("model"), workloads[0].engine.get("model"), *axes.get("model", [])]
    policies = [str(policy).rpartition(":")[0] for policy in (settings.get("policy"), *axes.get("policy", []))]
    inputs = {
        "the policy's file": [file_digest(path) for path in policies if path],
        "the workload": [dump_workload(workload) for workload in workloads],
        "the trace": [file_digest(path) for path in traces],
        "the grid": ({name: list(map(as_text, values)) for name, values in axes.items()}, plan),
        "the engine options": {name: value for name, value in sorted(settings.items()) if name != "model"},
        "the model": [(model, file_digest(str(model))) for model in models if model],
        "the cost profile": choice.simulate and (file_digest(choice.simulate) or choice.simulate),
        "the URL": [url.partition("?")[0] for url in choice.urls],
        "--serve-cmd": choice.serve_cmd,
        "the client options": (replace(client, model=None, workers=None, ray=None), client.extra_body, options),
    }
    return {name: digest(value) for name, value in inputs.items()}


def read_for_resume(out: Path | None, inputs: dict[str, str]) -> SweepResult:
    if not out or not (out / "sweep.json").is_file():
        raise BadInput("--resume needs the --out of an earlier sweep, with the rest of the command as it was")
    earlier = read_study(out, "sweep")
    assert isinstance(earlier, SweepResult)
    if not earlier.inputs:
        raise BadInput(
            f"{out} was written by a release that drew other arrival times and kept no digest of its inputs, so new "
            f"points would not compare with its own; `cbench report {out}` shows those it has, or name a new --out"
        )
    if changed := [name for name, value in inputs.items() if earlier.inputs.get(name) != value]:
        raise BadInput(
            f"{out} holds a sweep of another workload, grid or target: {' and '.join(changed)} changed; "
            "repeat its command, or name a new --out"
        )
    return earlier


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The lock ends with the process, however that ends."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(f"the sweep in {folder} is still running; wait for it, or stop it with Ctrl-C") from None
        yield
    finally:
        os.close(descriptor)
