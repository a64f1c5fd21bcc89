"""What a run with --verify says of the prediction that it checks."""

import re
from pathlib import Path, PurePath

from cbench.harness.formatting import capitalize, number
from cbench.harness.metrics import LATENCIES
from cbench.harness.report.commands import cbench
from cbench.harness.report.content import Action, Headline, Tone, sentences
from cbench.harness.report.run.prediction import band_of, has_reasoning, ratio_of, times
from cbench.harness.results.folder import Prediction
from cbench.harness.results.summary import Summary

_LOAD_TOLERANCE, _FAILURE_TOLERANCE = 0.1, 0.05
_MODEL_SIZE = re.compile(r"\d[bmt]\b", re.IGNORECASE)


def judge_prediction(summary: Summary, folder: Path) -> Headline | None:
    """The error band is for means, so they decide. With no action here, the run's own stands."""
    if (prediction := summary.prediction) is None:
        return None
    ratios = {name: ratio for name in ("tpot", "ttft") if (ratio := _mean_ratio(summary, prediction, name))}
    measured = " and ".join(f"mean {LATENCIES[name].label} is {times(ratio)}" for name, ratio in ratios.items())
    bands = [(ratio, *band) for name, ratio in ratios.items() if (band := band_of(prediction, name))]
    answer_ratio = _mean_ratio(summary, prediction, "first_answer") or 1.0

    def headline(result: str, tone: Tone, more: str | None = None, action: str = "") -> Headline:
        reason = sentences(f"Measured {measured} the prediction." if ratios else None, more)
        return Headline(result, tone, reason, _calibrate(action, summary, folder) if action else Action(""))

    if why := _other_work(summary, prediction) or (None if ratios else "no response has a latency"):
        return Headline("It does not test the prediction.", "plain", f"{capitalize(why)}.", Action(""))
    alias = _alias(summary.config.target.model, prediction.model)
    if not bands:
        return headline("The prediction had no error band.", "good", alias)
    if any(ratio > high for ratio, _, high in bands):
        action = "Calibrate, and plan again with --gpu and that profile"
        return headline("The server is slower than its error band.", "bad", alias, action)
    if any(ratio < low for ratio, low, _ in bands):
        action = "Calibrate, since a plan on that profile may need fewer GPUs"
        return headline("The server is faster than its error band.", "good", alias, action)
    if has_reasoning(summary, prediction) and answer_ratio > max(high for _, _, high in bands):
        more = (
            f"But the mean first answer is {times(answer_ratio)} the prediction: "
            "the model reasons for longer than the workload's `reasoning` says."
        )
        return headline("The server is within its error band, but answers later.", "plain", more)
    within = headline("The server is within its error band.", "good", alias)
    if not prediction.fleet:
        return within
    alone = "Alone, a replica has no router to smooth its arrivals, so the fleet can still meet the SLO."
    reason = sentences(within.reason, alone if prediction.met is False and not summary.slo.met else None)
    label = "Start the whole fleet, and check it through its router, with that router's --url"
    urls = summary.config.target.urls if summary.config.target.kind == "endpoint" else None
    command = cbench("run", "--url", urls[0] if urls else "http://localhost:8000", "--verify", prediction.fleet)
    return Headline(within.result, within.tone, reason, Action(label, command))


def _calibrate(label: str, summary: Summary, folder: Path) -> Action:
    target = summary.config.target
    if target.kind != "endpoint" or not target.urls:
        return Action("")
    return Action(label, cbench("calibrate", "--url", target.urls[0], "--out", folder / "profile.json"))


def _mean_ratio(summary: Summary, prediction: Prediction, latency: str) -> float | None:
    return ratio_of(summary.latency_ms[latency].mean, prediction.latency_ms.get(latency, {}).get("mean"))


def _other_work(summary: Summary, prediction: Prediction) -> str | None:
    """How the work that the server did differs from what was simulated."""
    served = summary.config.target.model
    if _names_differ(served, prediction.model) and not _alias(served, prediction.model):
        return f"the server's model is {served}, and the prediction is for {prediction.model}"
    if prediction.failed_share is not None and summary.failed_share - prediction.failed_share > _FAILURE_TOLERANCE:
        return f"{summary.requests.failed:,} of this run's {summary.requests.scheduled:,} requests failed"
    tokens = summary.mean_output_tokens, prediction.output_tokens
    if abs((ratio_of(*tokens) or 1) - 1) > _LOAD_TOLERANCE:
        return f"this run's responses had {number(tokens[0])} tokens on average, and not {number(tokens[1])}"
    rate_ratio = ratio_of(summary.client.achieved_rate_per_s, prediction.sent_per_s) or 1.0
    if abs(rate_ratio - 1) > _LOAD_TOLERANCE and not prediction.is_closed_loop:
        return f"this run sent {times(rate_ratio)} the predicted run's rate"
    return None


def _names_differ(served: str | None, predicted: str | None) -> bool:
    """llama-3.1-8b and meta-llama/Llama-3.1-8B-Instruct do not, since one has all the parts of the other."""

    def parts(name: str | None) -> set[str]:
        path = PurePath((name or "").lower().removesuffix("config.json"))
        return set(re.findall(r"[a-z]+|\d+", path.name))

    return not (parts(served) <= parts(predicted) or parts(predicted) <= parts(served))


def _alias(served: str | None, predicted: str | None) -> str | None:
    """A server may give its model any name. One with a maker or a size in it is taken for the checkpoint's own."""
    if not (served and _names_differ(served, predicted)) or "/" in served or _MODEL_SIZE.search(served):
        return None
    return f"That holds only if the server's model, {served}, is {predicted}."
