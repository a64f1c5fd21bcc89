"""latency.hlog: a tagged HdrHistogram for each latency, in microseconds."""

from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

import numpy as np
from hdrh.histogram import HdrHistogram

from cbench.harness.arrays import Floats
from cbench.harness.results.folder import HISTOGRAMS, RunInfo, write_text

_MAX_US = 86_400 * 10**6
_CHUNK, _SUB_BUCKETS = 1 << 16, 2048


def new_histogram() -> HdrHistogram:
    return HdrHistogram(1, _MAX_US, 3)


def add_seconds(histogram: HdrHistogram, seconds: Floats) -> None:
    """Rounds to the histogram's precision first, so that millions of values take thousands of calls."""
    totals = np.zeros(_MAX_US.bit_length() * _SUB_BUCKETS + _SUB_BUCKETS, np.int64)
    for start in range(0, len(seconds), _CHUNK):
        fraction, exponent = np.frexp(np.clip(np.rint(seconds[start : start + _CHUNK] * 1e6), 0, _MAX_US))
        counts = np.bincount(exponent * _SUB_BUCKETS + (fraction * _SUB_BUCKETS).astype(np.int32))
        totals[: len(counts)] += counts
    for bucket in np.flatnonzero(totals).tolist():
        exponent, sub_bucket = divmod(bucket, _SUB_BUCKETS)
        histogram.record_value((sub_bucket << exponent) // _SUB_BUCKETS, int(totals[bucket]))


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
