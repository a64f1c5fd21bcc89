"""latency.hlog: a tagged HdrHistogram for each latency, in microseconds."""

from datetime import datetime

import numpy as np
from hdrh.histogram import HdrHistogram

from cbench.harness.arrays import Floats
from cbench.harness.results.folder import RunInfo

_MAX_US = 86_400 * 10**6
# The lowest value of each bucket. For three digits, each doubling has 1,024 of them.
_BUCKETS_US = np.append(np.arange(1024), np.arange(1024, 2048) << np.arange(_MAX_US.bit_length() - 10)[:, None])
_EDGES_S = (_BUCKETS_US[1:] - 0.5) / 1e6  # a value is rounded to the microsecond


def new_histogram() -> HdrHistogram:
    return HdrHistogram(1, _MAX_US, 3)


def add_seconds(histogram: HdrHistogram, seconds: Floats) -> None:
    _add_sorted(histogram, np.sort(seconds))


def _add_sorted(histogram: HdrHistogram, seconds: Floats) -> None:
    """It counts the values between the buckets' edges, since recording each one is a call in Python."""
    if not len(seconds):
        return
    first, last = np.searchsorted(_EDGES_S, seconds[[0, -1]], "right").tolist()
    places = np.searchsorted(seconds, _EDGES_S[first:last])
    np.frombuffer(histogram.counts, np.int64)[first : last + 1] += np.diff(places, prepend=0, append=len(seconds))
    histogram.total_count += len(seconds)
    for bucket in (first, last):
        histogram.record_value(int(_BUCKETS_US[bucket]), count=0)  # for its minimum and maximum


def histogram_log(info: RunInfo, latencies: dict[str, Floats]) -> str:
    """Each latency's values are sorted."""
    lines = [
        "#[Histogram log format version 1.3]",
        "#[Values are microseconds; Interval_Max is in milliseconds]",
        f"#[StartTime: {datetime.fromisoformat(info.started).timestamp():.3f} (seconds since epoch), {info.started}]",
        '"StartTimestamp","Interval_Length","Interval_Max","Interval_Compressed_Histogram"',
    ]
    for name, seconds in latencies.items():
        if len(seconds):
            histogram = new_histogram()
            _add_sorted(histogram, seconds)
            lines.append(
                f"Tag={name},0.000,{info.ended_s or 0:.3f},{seconds[-1] * 1e3:.3f},{histogram.encode().decode()}"
            )
    return "\n".join(lines) + "\n"
