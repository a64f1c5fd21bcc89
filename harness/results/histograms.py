"""latency.hlog: a tagged HdrHistogram for each latency, in microseconds."""

from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

import numpy as np
from hdrh.histogram import HdrHistogram

from cbench.harness.arrays import Floats
from cbench.harness.results.folder import HISTOGRAMS, RunInfo, write_text

_MAX_US = 86_400 * 10**6
_CHUNK = 1 << 16


def new_histogram() -> HdrHistogram:
    return HdrHistogram(1, _MAX_US, 3)


def add_seconds(histogram: HdrHistogram, seconds: Floats) -> None:
    """Rounds to the histogram's precision first, so that millions of values take thousands of calls."""
    totals: Counter[float] = Counter()
    for start in range(0, len(seconds), _CHUNK):
        fraction, exponent = np.frexp(np.clip(np.rint(seconds[start : start + _CHUNK] * 1e6), 0, _MAX_US))
        values, counts = np.unique(np.ldexp(np.floor(fraction * 2048) / 2048, exponent), return_counts=True)
        totals.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
    for value, count in totals.items():
        histogram.record_value(int(value), count)


def write_histograms(folder: Path, info: RunInfo, latencies: Iterable[tuple[str, Floats]]) -> None:
    lines = [
        "#[Histogram log format version 1.3]",
        "#[Values are microseconds; Interval_Max is in milliseconds]",
        f"#[StartTime: {datetime.fromisoformat(info.started).timestamp():.3f} (seconds since epoch), {info.started}]",
        '"StartTimestamp","Interval_Length","Interval_Max","Interval_Compressed_Histogram"',
    ]
    for name, seconds in latencies:
        if len(seconds):
            histogram = new_histogram()
            add_seconds(histogram, seconds)
            lines.append(
                f"Tag={name},0.000,{info.ended_s or 0:.3f},{seconds.max() * 1e3:.3f},{histogram.encode().decode()}"
            )
    write_text(folder / HISTOGRAMS, "\n".join(lines) + "\n")
