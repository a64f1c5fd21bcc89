"""A cost profile from the step logs of runs that were made anyway."""

from collections.abc import Sequence

import numpy as np

from cbench.engine.core.outputs import Step
from cbench.engine.sim.cost.fit import fit_host_terms, fit_steps
from cbench.engine.sim.cost.profile import Profile, Source
from cbench.harness.arrays import known
from cbench.harness.results.run import Run

_MAX_FITTED_STEPS = 20_000
_MAX_HTTP_S = 0.05
_SWAP_GB_MS = 100.0  # assumed: the step log does not time a swap by itself


def fit_profile(runs: Sequence[Run]) -> Profile:
    """A cost profile from the step logs of runs on one cbench engine."""
    target = runs[0].info.config.target
    assert target.engine
    steps = []
    for frame in (run.steps.to_pandas() for run in runs if run.steps is not None):
        frame = frame[frame["duration_s"] > 0].head(_MAX_FITTED_STEPS // len(runs))
        frame = frame.assign(prefill_tokens=frame["prefill_tokens"] + frame["padding_tokens"])
        steps += [Step(*row) for row in frame[list(Step.__struct_fields__)].itertuples(index=False)]
    runtime, drafts = target.runtime or {}, sum(step.draft_tokens for step in steps)
    source = Source(
        kind="calibrated",
        gpu=bool(runtime.get("gpu")),
        kv_tokens=target.engine.kv_tokens,
        kv_token_bytes=(target.kv_bytes or 0) // target.engine.kv_tokens,
    )
    terms = {
        "source": source,
        "overlap": bool(runtime.get("overlap")),
        "request_ms": 1e3 * _http_s(runs[0]),
        "swap_gb_ms": _SWAP_GB_MS,
        "draft_acceptance": sum(step.accepted_tokens for step in steps) / drafts if drafts else 0.5,
    }
    has_decodes = sum(1 for step in steps if step.decode_tokens) > 2
    return fit_steps(steps).model_copy(update=terms | (fit_host_terms(steps) if has_decodes else {}))


def _http_s(run: Run) -> float:
    """Twice the usual time from the end of a step until the client has its token."""
    assert run.steps is not None
    ends = run.steps["start_s"] + run.steps["duration_s"]
    times = known(run.requests["first_token_s"])
    lags = times - ends[np.searchsorted((ends[:-1] + ends[1:]) / 2, times)]  # from the nearest end
    return float(np.clip(2 * np.median(lags), 0, _MAX_HTTP_S)) if len(lags) else 0.0
