"""--autoscale and --timetable as users write them."""

import math
import re
from collections.abc import Mapping

from cbench.engine.core.config import DEFAULT_STARTUP_S, MAX_REPLICAS, Autoscale, timetable_counts
from cbench.harness.formatting import elapsed
from cbench.harness.workload.spec.distributions import Arrival
from cbench.harness.workload.spec.units import parse_fraction, parse_seconds

_TIMES = ("startup", "period", "down_delay")
_EXAMPLE = "min=1,max=16,target=24,startup=3m"


def parse_autoscale(value: object) -> dict[str, object]:
    given = {key.replace("-", "_"): entry for key, entry in _pairs(value, _EXAMPLE)}
    parsers = dict.fromkeys(_TIMES, parse_seconds) | {"tolerance": parse_fraction}
    return {key: parsers[key](entry) if key in parsers else entry for key, entry in given.items()}


def with_key(value: object, key: str, entry: object) -> dict[str, object]:
    """For a sweep over one key, as in --vary autoscale.target=8,16."""
    return dict(_pairs(value or {}, _EXAMPLE)) | {key: entry}


def parse_timetable(value: object) -> dict[str, float]:
    """The keys are `startup` and times in seconds, in order."""
    given = dict(_pairs(value, "0s=2,7h=6,20h=3,startup=3m"))
    startup_s = parse_seconds(given.pop("startup")) if "startup" in given else DEFAULT_STARTUP_S
    counts = {0.0 if time == "0" else parse_seconds(time): str(count).strip() for time, count in given.items()}
    if len(counts) < len(given):
        raise ValueError("a time is repeated; keep one")
    if 0 not in counts:
        raise ValueError("it needs the replicas at the start, like 0s=2")
    for count in counts.values():
        if not (count.isdecimal() and 1 <= int(count) <= MAX_REPLICAS):
            raise ValueError(f"{count!r} is not a number of replicas from 1 to {MAX_REPLICAS}")
    return {f"{time:.12g}s": int(counts[time]) for time in sorted(counts)} | {"startup": startup_s}


def autoscale_text(settings: Autoscale) -> str:
    """With the settings that differ from Kubernetes' defaults."""
    shown = settings.model_dump(include={"min", "max", "target", "startup"}, exclude_none=True)
    shown |= settings.model_dump(exclude_defaults=True)
    return ",".join(f"{key}={elapsed(n) if key in _TIMES else f'{n:g}'}" for key, n in shown.items())


def timetable_text(replicas: Mapping[float, int], startup_s: float) -> str:
    entries = (f"{elapsed(time)}={count}" for time, count in replicas.items())
    return ",".join([*entries, f"startup={elapsed(startup_s)}"])


def within_window(timetable: Mapping[str, float], arrival: Arrival) -> dict[str, float]:
    """A timetable's times count from the curve's start, and a run may play only a window of it, or play it faster."""
    start_s, end_s, speed = arrival.start or 0, arrival.end or math.inf, arrival.speed or 1
    counts = timetable_counts(timetable)
    played = {f"{max(time_s - start_s, 0) / speed:.12g}s": count for time_s, count in counts.items() if time_s < end_s}
    return played | {"startup": timetable["startup"]}


def _pairs(value: object, example: str) -> list[tuple[str, object]]:
    items = value.items() if isinstance(value, Mapping) else (re.split("[=:]", part) for part in str(value).split(","))
    pairs = [tuple(item) for item in items]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"write it like {example}")
    named = [(str(key).strip().lower(), entry) for key, entry in pairs]
    if len(dict(named)) < len(named):
        raise ValueError("a key is repeated; keep one")
    return named
