"""The Python API, which the package `cbench` gives its public names. Heavy imports wait for the first call."""

import os
import warnings
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from cbench.harness.errors import BadInput, CbenchError

if TYPE_CHECKING:
    import pandas as pd

    from cbench.harness.options.study import StudyOptions

StrPath = str | os.PathLike[str]
WorkloadSource = StrPath | Mapping[str, object] | None
_KEYWORD_ALIASES = {
    "set": "settings",
    "headers": "header",
    "tags": "tag",
    "base_url": "url",
    "num_prompts": "requests",
    "request_rate": "rate",
}


@dataclass(frozen=True)
class Result:
    """A run folder in memory."""

    folder: Path
    summary: dict[str, Any] = field(repr=False)  # as in summary.json
    requests: "pd.DataFrame" = field(repr=False)  # a row for each request, with its latencies
    events: "pd.DataFrame" = field(repr=False)  # a row for each token-bearing event: id, time_s, tokens
    steps: "pd.DataFrame | None" = field(repr=False)
    server_metrics: "pd.DataFrame | None" = field(repr=False)

    def _repr_html_(self) -> str:
        import msgspec

        from cbench.harness.report.page import overview_html
        from cbench.harness.report.run.overview import overview
        from cbench.harness.results.summary import Summary

        return overview_html(overview(msgspec.convert(self.summary, Summary), self.folder))


@dataclass(frozen=True)
class StudyResult:
    """A study's folder in memory. The keys of its JSON file are attributes too: `best`, `rate_per_s`, `interval`."""

    folder: Path
    kind: str  # sweep, capacity, tune, plan, compare or history
    summary: dict[str, Any] = field(repr=False)  # as in sweep.json and the like

    @property
    def points(self) -> "pd.DataFrame":
        """A row for each point, probe or candidate. Nested keys are joined by dots, as in `latency_ms.ttft.p95`."""
        import pandas as pd

        if self.kind == "history":
            return pd.json_normalize(self.summary["groups"], "runs", "name", meta_prefix="group.")
        if self.summary.get("sweeps"):
            return pd.json_normalize(
                [{"sweep": side["name"], **point} for side in self.sweeps for point in side["result"]["points"]]
            )
        rows = next(
            self.summary[key] for key in ("points", "probes", "candidates", "comparisons") if key in self.summary
        )
        return pd.json_normalize(rows)

    def _repr_html_(self) -> str:
        import msgspec

        from cbench.harness.report.page import overview_html
        from cbench.harness.report.studies.study_pages import study_page
        from cbench.harness.results.studies import STUDIES

        return overview_html(study_page(msgspec.convert(self.summary, STUDIES[self.kind]), self.folder).overview)

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["summary"][name]
        except KeyError:
            raise AttributeError(name) from None


def load(folder: StrPath) -> Any:
    """Read a run's folder as a Result, or a study's as a StudyResult. Nothing in it is changed."""
    from cbench.harness.results.studies import study_kind

    kind = study_kind(Path(folder))
    return _load_study(Path(folder), kind) if kind else _load_run(Path(folder))


def run(workload: WorkloadSource = None, *, advice: bool = True, **options: Any) -> Result:
    """Do what `cbench run` does. Keywords are its options, such as `url=`, `rate=4` or `token_budget=256`."""
    from cbench.harness.running.progress import Progress
    from cbench.harness.studies.run.study import run as run_study

    given = _with_log(_study_options(workload, options, takes_vllm_flags=True))
    [result] = run_study(given, Progress(), advice=advice)
    if result.was_interrupted:
        raise KeyboardInterrupt
    if result.failure:
        raise CbenchError(f"{result.failure}; the records so far are in {result.folder}")
    return _load_run(result.folder)


def sweep(
    workload: WorkloadSource = None,
    *,
    vary: Mapping[str, Sequence[object]] | Sequence[str] = (),
    by: Literal["goodput", "capacity"] = "goodput",
    capacity_time: str | None = None,
    repeats: int = 1,
    shortlist: int | None = None,
    resume: bool = False,
    price: float | None = None,
    **options: Any,
) -> StudyResult:
    """Do what `cbench sweep` does. Options take lists, like `max_seqs=[64, 256]` or `vary={"arrival.cv": [1, 3]}`."""
    from cbench.harness.options.workload import parsed
    from cbench.harness.running.progress import Progress
    from cbench.harness.studies.sweep.study import SweepOptions
    from cbench.harness.studies.sweep.study import sweep as sweep_study
    from cbench.harness.workload.spec.units import parse_seconds

    capacity_time_s = parsed("capacity_time", capacity_time, parse_seconds) if capacity_time else None
    how = SweepOptions(_entries(vary), by, capacity_time_s, repeats, shortlist, resume, price=price)
    given = _with_log(_study_options(workload, options), vary=how.vary)
    return _load_study(sweep_study(given, how, Progress())[0], "sweep")


def capacity(
    workload: WorkloadSource = None,
    *,
    search: Literal["rate", "concurrency"] = "rate",
    precision: float | str = 0.03,
    max_rate: float = float("inf"),
    **options: Any,
) -> StudyResult:
    """Do what `cbench capacity` does."""
    from cbench.harness.running.progress import Progress
    from cbench.harness.studies.capacity import CapacityOptions
    from cbench.harness.studies.capacity import capacity as capacity_study

    how = CapacityOptions(search, _as_fraction("precision", precision), max_rate)
    return _load_study(capacity_study(_with_log(_study_options(workload, options)), how, Progress())[0], "capacity")


def tune(workload: WorkloadSource = None, **options: Any) -> StudyResult:
    """Do what `cbench tune` does. Engine options that are given stay fixed."""
    from cbench.harness.running.progress import Progress
    from cbench.harness.studies.tune.study import tune as tune_study

    return _load_study(tune_study(_with_log(_study_options(workload, options), use="tune"), Progress())[0], "tune")


def plan(
    workload: WorkloadSource = None,
    *,
    gpu: StrPath | Sequence[StrPath] = (),
    price: Mapping[str, float] | Sequence[str] | float = (),
    max_gpus: int = 256,
    **options: Any,
) -> StudyResult:
    """Do what `cbench plan` does, like `gpu=["h100", "h200"], price={"h100": 2.5, "h200": 3.5}, tp=[2, 4]`."""
    from cbench.harness.running.progress import Progress
    from cbench.harness.studies.plan.space import parse_gpus
    from cbench.harness.studies.plan.study import PlanOptions
    from cbench.harness.studies.plan.study import plan as plan_study

    how = PlanOptions(_entries(gpu or ()), _entries(() if price is None else price), max_gpus)
    given = _with_log(_study_options(workload, options), use="plan", gpus=lambda: parse_gpus(how.gpus, how.prices))
    return _load_study(plan_study(given, how, Progress())[0], "plan")


def calibrate(out: StrPath, *, duration: str = "2m", **options: Any) -> Path:
    """Do what `cbench calibrate` does. Returns the profile's file, which `simulate=` takes."""
    from cbench.harness.calibration.calibrate import calibrate as calibrate_study
    from cbench.harness.options.workload import parsed
    from cbench.harness.running.progress import Progress
    from cbench.harness.workload.spec.units import parse_duration

    given = _with_log(_study_options(None, options), use="calibrate")
    choice = given.target.choice(given.settings)
    calibrate_study(choice, Path(out), parsed("duration", duration, parse_duration), Progress().log)
    return Path(out)


def compare(
    *runs: Result | StudyResult | StrPath,
    out: StrPath | None = None,
    metric: Sequence[str] = (),
    min_effect: float | str = 0.05,
    price: float | Sequence[float] = (),
    per_user: float | None = None,
) -> StudyResult:
    """Do what `cbench compare` does, on results or their folders."""
    from cbench.harness.studies.compare.overlay import parse_prices
    from cbench.harness.studies.compare.study import compare as compare_study

    names = [os.fspath(side.folder if isinstance(side, Result | StudyResult) else side) for side in runs]
    metrics = metric.split(",") if isinstance(metric, str) else metric
    effect, prices = _as_fraction("min_effect", min_effect), parse_prices(price)
    folder, _ = compare_study(names, Path(out) if out else None, metrics, effect, prices, per_user)
    return _load_study(folder, "compare")


def history(folder: StrPath, *, out: StrPath | None = None) -> StudyResult:
    """Do what `cbench history` does."""
    from cbench.harness.studies.history import history as history_study

    return _load_study(history_study(Path(folder), Path(out) if out else None)[0], "history")


def _load_run(folder: Path) -> Result:
    import numpy as np
    import pandas as pd

    from cbench.harness.analysis.request_metrics import request_metrics
    from cbench.harness.analysis.summary import summarize
    from cbench.harness.metrics import REQUEST_LATENCIES
    from cbench.harness.results.run import as_shown, read_run

    stored = read_run(folder)
    metrics = request_metrics(stored)
    # first_answer_s stays the time that the record holds.
    latencies = {f"{name}_s": metrics[f"{name}_s"] for name in REQUEST_LATENCIES if f"{name}_s" not in stored.requests}
    requests = as_shown(stored.requests, stored.info).assign(good=metrics.verdicts.good, **latencies).to_pandas()
    if not metrics.verdicts.has_slo.all():
        requests["good"] = requests["good"].astype("boolean").where(metrics.verdicts.has_slo)
    ids = np.repeat(stored.requests["id"], stored.events.counts)
    events = pd.DataFrame({"id": ids, "time_s": stored.events.times, "tokens": stored.events.tokens})
    steps, samples = (None if log is None else log.to_pandas() for log in (stored.steps, stored.samples))
    return Result(folder, _as_json(summarize(metrics)), requests, events, steps, samples)


def _load_study(folder: Path, kind: str) -> StudyResult:
    from cbench.harness.results.studies import read_study

    return StudyResult(folder, kind, _as_json(read_study(folder, kind)))


def _as_json(result: object) -> Any:
    import msgspec

    return msgspec.json.decode(msgspec.json.encode(result, enc_hook=lambda value: value.tolist()))


def _study_options(
    workload: WorkloadSource, keywords: Mapping[str, object], *, takes_vllm_flags: bool = False
) -> "StudyOptions":
    """Each keyword goes to the group of options that has it, and the rest to the engine."""
    from cbench.harness.options.study import StudyOptions
    from cbench.harness.options.target import TargetFlags
    from cbench.harness.options.vllm_flags import VllmFlags
    from cbench.harness.options.workload import WorkloadFlags, WorkloadOverrides

    given = {
        _KEYWORD_ALIASES.get(name, name): value for name, value in keywords.items() if _plain(value) not in (None, [])
    }
    inline = dict(workload) if isinstance(workload, Mapping) else None
    if workload is not None and inline is None:
        given["workload"] = workload
    if isinstance(given.get("policy"), type):
        raise BadInput('policy: name the class by its file, like policy="my_policy.py:ShortestFirst"')
    out, serve_cmd = given.pop("out", None), given.pop("serve_cmd", None)

    def take(group: Any, typed: Container[str] = ()) -> Any:
        chosen = [option for option in fields(group) if option.name in given]
        return group(**{o.name: _as_option(given.pop(o.name), o.type, is_typed=o.name in typed) for o in chosen})

    source, target = take(WorkloadFlags), take(TargetFlags, typed=["extra_body"])
    overrides = take(WorkloadOverrides, typed=WorkloadOverrides.__annotations__)
    vllm = take(VllmFlags) if takes_vllm_flags else VllmFlags()
    settings: dict[str, Any] = {name: _one_or_list(value) for name, value in given.items()}
    folder = Path(str(out)) if out else None
    return StudyOptions(
        source, overrides, target, settings, folder, inline, str(serve_cmd) if serve_cmd else None, vllm
    )


def _with_log(options: "StudyOptions", **how: Any) -> "StudyOptions":
    """These functions print nothing, so what `server_log=` could not use is a warning."""
    from cbench.harness.options.server_log import NOT_USED
    from cbench.harness.options.server_log.study import with_server_log

    lines: list[str] = []
    options = with_server_log(options, lines.append, **how)
    if any(line.startswith(NOT_USED) for line in lines):
        warnings.warn("\n".join(lines), stacklevel=3)
    return options


def _as_option(value: object, annotation: Any, *, is_typed: bool) -> object:
    """A typed option's reader takes numbers, lists and mappings. Other text options are names, or imitate vLLM's."""
    from cbench.harness.values import as_text

    kind = annotation.__origin__
    if kind == list[str] | None:  # a flag that can be repeated
        return _entries(value) if is_typed else list(map(as_text, _entries(value)))
    if kind == Path | None:
        return Path(str(value.folder if isinstance(value, Result) else value))
    return _one_or_list(value) if is_typed or kind not in (str, str | None) else as_text(_plain(value))


def _entries(value: object) -> list[Any]:
    """A mapping stands for a list of KEY=VALUE, and a single value for a list of one."""
    if isinstance(value, Mapping):
        return [(str(key), _plain(inner)) for key, inner in value.items()]
    return list(map(_plain, value if isinstance(value, list | tuple) else [value]))


def _one_or_list(value: object) -> object:
    """As on the command line, a list of one is that value."""
    value = _plain(value)
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _plain(value: object) -> object:
    """Paths become their names, NumPy's numbers and arrays Python's, and a range or a tuple a list."""
    if isinstance(value, list | tuple | range):
        return list(map(_plain, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _as_fraction(name: str, value: float | str) -> float:
    from cbench.harness.workload.spec.units import parse_fraction

    try:
        return parse_fraction(value)
    except ValueError as error:
        raise BadInput(f"{name}: {error}") from error
