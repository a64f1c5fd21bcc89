"""A workload with a curve, as its peak and the share of that peak at each time."""

from dataclasses import dataclass

import numpy as np

from cbench.harness.arrays import Floats
from cbench.harness.errors import BadInput
from cbench.harness.workload.curve import Curve
from cbench.harness.workload.schedule.build import build_schedule
from cbench.harness.workload.schedule.schedule import RequestStream
from cbench.harness.workload.spec.distributions import Arrival
from cbench.harness.workload.spec.workload import TrafficClass, Workload

_SAMPLE_REQUESTS = 5000
_DELAYS = (np.arange(32) + 0.5) / 32  # quantiles of the time from a session's start to its requests
_GRID_S, _MAX_GRID = 60.0, 2000  # on which sessions' load is followed
_LEAST_SHARE = 0.01  # of its mean rate, that a class keeps in a simulation of a time when it is silent
_NO_LENGTH = {"requests": None, "duration": None, "min_requests": None, "warmup": None}


@dataclass(frozen=True)
class Day:
    workload: Workload
    peak: Workload  # steady, for as long as a run needs
    shares: Curve  # of the peak's load; the highest is 1

    def on_curve(self, time_s: float) -> float:
        """As the curve counts it, of which the plan may be for only a window."""
        arrival = self.workload.curve_arrival
        assert arrival
        return round((arrival.start or 0) + float(time_s) * (arrival.speed or 1), 3)

    def window(self, start_s: float, end_s: float, factor: float) -> Workload:
        """That part of the day, at a multiple of its rates."""

        def part(traffic: TrafficClass) -> dict[str, object]:
            arrival = _arrival(traffic)
            if not (curve := arrival.curve):
                return {"arrival": arrival.scaled(factor)}
            edges_s = np.unique(np.clip([*curve.edges_s, end_s], start_s, end_s))
            rates = np.maximum(rates_at(curve, edges_s[:-1]), _LEAST_SHARE * curve.mean)
            return {"arrival": arrival.with_curve(Curve(edges_s - start_s, factor * rates))}

        return self.workload.with_classes(part).model_copy(update=_NO_LENGTH | {"duration": end_s - start_s})


def day_of(workload: Workload) -> Day:
    """Work is part requests, part prompts and part outputs, so the load's share is the highest of those three's.

    The peak has the classes in the proportions of their own peaks, at a rate that covers all three at any time.
    A session's turns come after its arrival, so its load follows the curve with a delay.
    """
    arrivals = {traffic.name: _arrival(traffic) for traffic in workload.all_classes()}
    curves = {name: curve for name, arrival in arrivals.items() if (curve := arrival.curve)}
    longest_s = max(curve.span_s for curve in curves.values())
    span_s = min(workload.duration or longest_s, longest_s)
    curves = {name: curves.get(name) or Curve([0, span_s], [arrival.mean_rate]) for name, arrival in arrivals.items()}

    def steady(rates: dict[str, float]) -> Workload:
        def at_rate(traffic: TrafficClass) -> dict[str, object]:
            arrival, rate = arrivals[traffic.name], float(f"{rates[traffic.name]:.6g}")
            return {"arrival": arrival.steady(rate) if arrival.rates else arrival.scaled(rate / arrival.mean_rate)}

        return workload.with_classes(at_rate).model_copy(update=_NO_LENGTH | {"requests": _SAMPLE_REQUESTS})

    equal = steady(dict.fromkeys(curves, 1.0)).model_copy(update={"start": None})
    work = {stream.name: _session_work(stream) for stream in build_schedule(equal).measured}
    edges_s = np.concatenate([curve.edges_s for curve in curves.values()])
    if max(delays.max() for _, delays in work.values()) > _GRID_S:
        edges_s = np.arange(0, span_s, max(_GRID_S, span_s / _MAX_GRID))
    else:
        work = {name: (amounts, np.zeros((len(amounts), 1))) for name, (amounts, _) in work.items()}
    edges_s = np.append(np.unique(edges_s[edges_s < span_s]), span_s)
    delayed = {name: _delayed(curves[name], edges_s, delays) for name, (_, delays) in work.items()}
    demand = np.sum([work[name][0][:, None] * rates for name, rates in delayed.items()], axis=0)
    if not demand.any():
        raise BadInput("every rate of the curve within the duration is 0; lengthen it")
    mix = {name: max(rates[0].max(), _LEAST_SHARE * curves[name].mean) for name, rates in delayed.items()}
    shares = (demand / np.sum([work[name][0] * rate for name, rate in mix.items()], axis=0)[:, None]).max(axis=0)
    peak = steady({name: rate * shares.max() for name, rate in mix.items()})
    return Day(workload, peak, Curve(edges_s, shares / shares.max()))


def rates_at(curve: Curve, times_s: Floats) -> Floats:
    """Before its start a curve has its first rate, and after its end none."""
    return np.append(curve.rates, 0)[np.searchsorted(curve.edges_s[1:], times_s, "right")]


def _arrival(traffic: TrafficClass) -> Arrival:
    arrival = traffic.arrival
    if not arrival or traffic.requests or arrival.process in ("ramp", "closed", "offline"):
        raise BadInput(
            f"a plan for a curve needs each class to have a curve or a steady rate, and no count of its own; "
            f"change the class {traffic.name}"
        )
    return arrival


def _session_work(stream: RequestStream) -> tuple[Floats, Floats]:
    """A session's requests, prompt tokens and output tokens, and for each of the three the quantiles of its delay."""
    amounts = np.array([np.ones(len(stream.output_tokens)), stream.total_prompt_tokens(), stream.output_tokens]).clip(1)
    delays_s, starts = np.zeros(len(stream.output_tokens)), stream.session_starts
    if stream.think_s is not None and starts is not None:
        sent_s = stream.tree.timeline(starts, stream.think_s, delays_s) if stream.tree else stream.think_s.cumsum()
        delays_s = sent_s - sent_s[starts[:-1]].repeat(np.diff(starts))
    order = delays_s.argsort()
    quantiles = [delays_s[order][(row[order].cumsum() / row.sum()).searchsorted(_DELAYS)] for row in amounts]
    return amounts.sum(axis=1) / stream.sessions, np.array(quantiles)


def _delayed(curve: Curve, edges_s: Floats, delays_s: Floats) -> Floats:
    """The mean rate between each two edges, after each row of delays."""
    times_s = edges_s - delays_s[..., None]
    arrived = curve.expected(times_s) + curve.rates[0] * np.minimum(times_s, 0)
    return np.asarray(np.diff(arrived.mean(axis=1)) / np.diff(edges_s)).round(9)
