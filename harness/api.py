"""The Python API, which the package `cbench` gives its public names."""

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

_LATENCIES = ["ttft_s", "ttft_from_send_s", "tpot_s", "max_itl_s", "e2e_s"]


@dataclass(frozen=True)
class Result:
    """A run folder in memory."""

    folder: Path
    summary: dict[str, Any] = field(repr=False)
    requests: "pd.DataFrame" = field(repr=False)  # a row for each request, with its latencies
    events: "pd.DataFrame" = field(repr=False)  # a row for each token-bearing event: id, time_s, tokens
    steps: "pd.DataFrame | None" = field(repr=False)
    server_metrics: "pd.DataFrame | None" = field(repr=False)


def load(folder: str | os.PathLike[str]) -> Result:
    """Read a run folder. Nothing in it is changed."""
    import numpy as np
    import pandas as pd

    from cbench.harness.analysis.judged import judge
    from cbench.harness.analysis.summary import summarize
    from cbench.harness.results.run import read_run

    judged = judge(stored := read_run(Path(folder)))
    good = judged["good"] if judged.has_slo else None
    requests = stored.requests.assign(good=good, **{name: judged[name] for name in _LATENCIES})
    ids = np.repeat(requests["id"].to_numpy(), stored.events.counts)
    events = pd.DataFrame({"id": ids, "time_s": stored.events.times, "tokens": stored.events.tokens})
    return Result(Path(folder), summarize(judged), requests, events, stored.steps, stored.samples)


def run(
    workload: str | os.PathLike[str] | dict[str, Any] = "chat",
    *,
    url: str | Sequence[str] = (),
    simulate: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    rate: float | str | None = None,
    requests: int | None = None,
    duration: str | None = None,
    seed: int | None = None,
    slo: str | None = None,
    same_prompts: bool = False,
    **engine: Any,
) -> Result:
    """Do what `cbench run` does. Further keywords are engine options, such as `token_budget=256`."""
    from cbench.harness.client.options import ClientOptions
    from cbench.harness.errors import CbenchError
    from cbench.harness.studies import run as running
    from cbench.harness.studies.contract import RunOptions
    from cbench.harness.studies.progress import Progress
    from cbench.harness.targets.choice import TargetChoice
    from cbench.harness.workload.spec.files import load_workload, workload_from
    from cbench.harness.workload.spec.overrides import Overrides

    rate_text, count, seed_text = (None if value is None else str(value) for value in (rate, requests, seed))
    overrides = Overrides(rate_text, count, duration, seed_text, slo)
    if isinstance(workload, dict):
        loaded = workload_from(copy.deepcopy(workload), "the workload", overrides)
    else:
        loaded = load_workload(os.fspath(workload), overrides)
    urls = [url] if isinstance(url, str) else list(url)
    client = (
        ClientOptions(model=engine.pop("model", None), api_key=os.environ.get("OPENAI_API_KEY"))
        if urls
        else ClientOptions()
    )
    choice = TargetChoice(urls, os.fspath(simulate) if simulate else None, None, engine, client)
    [result] = running.run(
        loaded, choice, Path(out) if out else None, RunOptions(same_prompts), Progress(), probe=rate is not None
    )
    if result.was_interrupted:
        raise KeyboardInterrupt
    if result.failure:
        raise CbenchError(f"{result.failure}; the records so far are in {result.folder}")
    return load(result.folder)
