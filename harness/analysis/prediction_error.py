"""How far a simulated run can be trusted: its error band, and whether its SLO verdict holds across that band."""

import numpy as np
from msgspec.structs import replace

from cbench.engine.sim.cost.error_bands import held_out_errors, load_differences, widen
from cbench.engine.sim.cost.profile import ErrorBand
from cbench.harness.analysis.objectives import objectives
from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.analysis.slo import check_requests
from cbench.harness.arrays import Floats
from cbench.harness.results.folder import RunWarning
from cbench.harness.results.summary import PredictionError, Summary


def add_prediction_error(metrics: RequestMetrics, summary: Summary) -> None:
    """A run with no band, such as a real one or one from a hand-written profile, is left as it is."""
    band, ok = summary.config.target.error_band, metrics.outcomes.ok
    if band is None or not ok.any():
        return
    prompt, output = (float(metrics[column][ok].mean()) for column in ("prompt_tokens", "output_tokens"))
    differences = band.extrapolated + load_differences(band, prompt, output, summary.engine.peak_running or 0)
    error = summary.prediction_error = prediction_error(band, is_extrapolated=bool(differences))
    if differences:
        message = f"Outside the measured range, so the error band is widened: {', '.join(differences)}."
        summary.warnings.append(RunWarning("extrapolated", message))
    if summary.slo.met is not None and (summary.slo.met or not summary.slo.queue_growth):  # a longer run does worse
        summary.slo.too_close_to_call = _verdict_flips(metrics, summary, error)
    if summary.slo.too_close_to_call:
        other = "miss" if summary.slo.met else "meet"
        message = f"Too close to call: within the simulator's error band, a real server could {other} this SLO."
        summary.warnings.append(RunWarning("too_close_to_call", message))


def prediction_error(band: ErrorBand, *, is_extrapolated: bool) -> PredictionError:
    if not is_extrapolated:
        return PredictionError(band.tpot, band.ttft)
    errors = held_out_errors()
    return PredictionError(widen(band.tpot, errors.of_any_model("tpot")), widen(band.ttft, errors.of_any_model("ttft")))


def _verdict_flips(metrics: RequestMetrics, summary: Summary, error: PredictionError) -> bool:
    """A met SLO is judged again at the band's slow end, and a missed one at its fast end."""
    met, slo_scale = summary.slo.met, summary.slo.slo_scale
    tpot, ttft = (high if met else low for low, high in (error.tpot, error.ttft))
    if slo_scale is not None and (slo_scale * max(tpot, ttft) < 1 if met else slo_scale * min(tpot, ttft) > 1):
        return False
    scaled = stretched(metrics, ttft, tpot)
    return all(objective.met for objective in objectives(scaled, scaled.all_rows)) != met


def stretched(metrics: RequestMetrics, ttft_factor: float, tpot_factor: float) -> RequestMetrics:
    """The same requests, with the time before each first token and the time after it stretched."""
    timings = metrics.timings

    def stretch(times: Floats) -> Floats:
        prefilled = np.fmin(times, timings.first_token_s)
        return timings.scheduled_s + ttft_factor * (prefilled - timings.scheduled_s) + tpot_factor * (times - prefilled)

    event_times = np.repeat(stretch(timings.first_token_s) - tpot_factor * timings.first_token_s, timings.num_events)
    event_times += tpot_factor * timings.event_times
    scaled = replace(
        timings,
        first_answer_s=stretch(timings.first_answer_s),
        ended_s=stretch(timings.ended_s),
        event_times=event_times,
        thinned_max_itl_s=metrics["thinned_max_itl_s"] * tpot_factor,
    )
    verdicts = check_requests(scaled, metrics.outcomes, list(metrics.run.info.classes.values()), metrics.class_ids)
    return replace(metrics, timings=scaled, verdicts=verdicts)
