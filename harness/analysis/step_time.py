"""What the steps that a request waited for or ran in spent their time on, between any two times."""

from collections.abc import Callable
from functools import partial

import numpy as np

from cbench.harness.analysis.pools import PoolLog
from cbench.harness.arrays import Floats, Ints, encode_texts, group_medians, rows_by_key
from cbench.harness.results.columns import Columns

Integral = Callable[[Floats, Floats], Floats]  # for each request, the seconds spent on one thing between two times
BLOCKERS = ("slot", "budget", "kv", "group")  # the step log's reasons for leaving a request in the queue


def step_integrals(pool: PoolLog, requests: Columns) -> dict[str, Integral]:
    """A request waits in the queue of its own rank, and a prefill on any rank of its replica lengthens its steps."""
    ranks, dp, steps, whole = pool.places(requests), pool.engine.dp, pool.steps, pool.replica_steps
    prefill_s, batch_s = added_time(whole)
    blockers, places = encode_texts(steps["blocked_by"])
    blocked = {name: (np.array(blockers, object) == name)[places] for name in ("", *BLOCKERS)}
    in_queue = {name: steps["duration_s"] * blocked[name] for name in BLOCKERS}
    in_queue["blocked_prefill"] = pool.for_each_rank(prefill_s) * ~blocked[""]
    in_step = {"others_prefill": prefill_s, "large_batch": batch_s, "prefill_tokens": whole["prefill_tokens"]}
    by_rank = _integrals(pool, steps, pool.places(steps), ranks, in_queue)
    return by_rank | _integrals(pool, whole, pool.places(whole) // dp, ranks // dp, in_step)


def added_time(steps: Columns) -> tuple[Floats, Floats]:
    """A step's time is that of the lightest decode, plus what its prefills add, plus what its batch adds."""
    duration, only_decodes = steps["duration_s"], steps["prefill_tokens"] == 0
    sizes, decode_s = group_medians(steps["decode_tokens"][only_decodes], duration[only_decodes])
    lightest = (decode_s if len(decode_s) else duration).min(initial=np.inf)
    decoding = np.interp(steps["decode_tokens"], sizes, decode_s) if len(decode_s) else lightest
    decoding = np.where(steps["decode_tokens"] > 0, np.minimum(decoding, duration), 0)
    decoding = np.where(only_decodes, duration, decoding)
    return duration - decoding, np.maximum(decoding - lightest, 0)


def _integrals(
    pool: PoolLog, steps: Columns, places: Ints, wanted: Ints, amounts: dict[str, Floats]
) -> dict[str, Integral]:
    """Each request is measured on the steps of its own place. A step's amount is spread evenly over its time."""
    steps_at, logs, (start_s, end_s) = rows_by_key(places), [], pool.spans(steps)
    for place, requests in rows_by_key(wanted).items():
        if (rows := steps_at.get(place)) is not None:
            edges = np.maximum.accumulate(np.column_stack([start_s[rows], end_s[rows]]).ravel())
            logs.append((requests, rows, edges[::2].copy(), edges[1::2]))

    def integral(amount: Floats, begin: Floats, end: Floats) -> Floats:
        seconds = np.zeros(len(wanted))
        for requests, rows, starts, ends in logs:
            times, own = np.stack([begin[requests], end[requests]]), amount[rows]
            step = np.searchsorted(starts[1:], times, "right")
            to_come = (ends[step] - times) / np.maximum(ends[step] - starts[step], 1e-12)
            until = own.cumsum()[step] - own[step] * to_come.clip(0, 1)
            seconds[requests] = until[1] - until[0]
        return seconds

    return {name: partial(integral, pool.weighted(steps, amount)) for name, amount in amounts.items()}
