"""Which steps make up a point's mean TPOT and TTFT.

Both are weighted sums of step times, and the weights hardly depend on the constants. So the fit prices a recorded mix
of steps instead of simulating. The mix comes from a sketch of the scheduler that keeps no blocks and never
preempts. Only the fit uses it: every reported error comes from the real simulator.
"""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks.gpu_fit.measurements import Point
from cbench.engine.core.outputs import Step
from cbench.engine.sim.cost.profile import Curve, Profile
from cbench.harness.arrays import Floats

COLUMNS = ("prefill_tokens", "decode_tokens", "sequences", "samples", "context_tokens", "attention_pairs")


@dataclass(frozen=True)
class StepMix:
    steps: Floats  # a row for each kind of step, with COLUMNS
    weights: Floats  # each row's weight in the mean TPOT, and in the mean TTFT


def record_mix(point: Point, step_s: Callable[[Step], float]) -> StepMix:
    steps, repeats, spans = _schedule(point, step_s)
    count, size = len(point.prompts), len(steps)
    arrived, waited, first, last = np.array(spans).T
    arrived, first, last = (index.astype(int) for index in (arrived, first, last))
    per_token = 1 / np.maximum(point.outputs - 1, 1)
    tpot = np.cumsum(np.bincount(first + 1, per_token, size + 1) - np.bincount(last + 1, per_token, size + 1))[:size]
    ttft = np.cumsum(np.bincount(arrived, None, size + 1) - np.bincount(first + 1, None, size + 1))[:size]
    ttft = ttft * np.array(repeats) - np.bincount(arrived, waited, size)
    weights = np.maximum(np.column_stack([tpot * repeats, ttft]), 0) / count
    return _merge_alike(np.array([[getattr(step, name) for name in COLUMNS] for step in steps], dtype=float), weights)


def _merge_alike(steps: Floats, weights: Floats) -> StepMix:
    """Steps within a factor of 1.4 in prompt tokens and in decodes are priced as their mean."""
    sizes = np.round(2 * np.log2(1 + steps[:, :2]))
    _, kind = np.unique(100 * sizes[:, 0] + sizes[:, 1], return_inverse=True)
    share = (weights / weights.sum(axis=0)).sum(axis=1) + 1e-12
    means = np.column_stack([np.bincount(kind, share * column) / np.bincount(kind, share) for column in steps.T])
    return StepMix(means, np.column_stack([np.bincount(kind, column) for column in weights.T]))


def _schedule(point: Point, step_s: Callable[[Step], float]) -> tuple[list[Step], list[int], list[list[float]]]:
    """Runs of equal steps, their lengths, and each request's span.

    A span is the run in which the request arrived, the steps of it that had passed, and the runs of its first and last
    token.
    """
    prompts, outputs, deployment = point.prompts.tolist(), point.outputs.tolist(), point.deployment
    times = [0.0] * point.concurrency if point.arrivals is None else point.arrivals.tolist()
    arriving, issued = deque(enumerate(times[: len(prompts)])), len(times)
    prefill_first, reserves_output = point.options.prefill == "first", point.options.on_full == "wait"
    capacity, reserved = deployment.default_kv_tokens(), 0
    waiting, computed = deque[int](), defaultdict[int, int](int)
    decoding: list[tuple[int, int]] = []  # a heap of (number of the last decode step, request)
    steps: list[Step] = []
    repeats: list[int] = []
    spans = [[0.0] * 4 for _ in prompts]
    now, decode_steps, context = 0.0, 0, 0
    planned_ahead: list[int] = []  # arrivals miss the step that is already planned

    while arriving or waiting or decoding or planned_ahead:
        if not (waiting or decoding):
            now = now if planned_ahead else max(now, arriving[0][1])
            while arriving and arriving[0][1] <= now:
                planned_ahead.append(arriving.popleft()[0])
                spans[planned_ahead[-1]][:2] = len(steps), 0
            waiting.extend(planned_ahead)
            planned_ahead = []

        step, started = Step(), list[int]()
        budget = deployment.token_budget - (0 if prefill_first else len(decoding))
        while waiting and budget > 0 and len(decoding) + len(started) < deployment.max_seqs:
            request = waiting[0]
            start, prompt = computed[request], prompts[request]
            if not start:
                held = reserved + outputs[request] if reserves_output else context + step.context_tokens
                if held + prompt > capacity and (decoding or started):
                    break
                reserved += prompt + outputs[request]
            tokens = min(prompt - start, budget)
            budget -= tokens
            computed[request] += tokens
            step.sequences += 1
            step.prefill_tokens += tokens
            step.context_tokens += start + tokens
            step.attention_pairs += tokens * (2 * start + tokens + 1) // 2
            if start + tokens == prompt:
                started.append(waiting.popleft())
        decodes = 0 if prefill_first and step.prefill_tokens else len(decoding)
        step.decode_tokens, step.samples = decodes, decodes + len(started)
        step.sequences += decodes
        step.context_tokens += context if decodes else 0

        count = 1
        if not step.prefill_tokens and not planned_ahead:
            count = decoding[0][0] - decode_steps
            if arriving:
                count = max(min(count, math.ceil((arriving[0][1] - now) / step_s(step))), 1)
            step.context_tokens += decodes * count // 2
        began, duration = now, step_s(step)
        now += count * duration
        run = len(steps)
        steps.append(step)
        repeats.append(count)

        waiting.extend(planned_ahead)
        planned_ahead = []
        while arriving and arriving[0][1] < now:
            request, time = arriving.popleft()
            spans[request][:2] = run, max(time - began, 0) / duration
            planned_ahead.append(request)
        decode_steps += count if decodes else 0
        context += count * decodes
        for request in started:
            spans[request][2] = run
            context += prompts[request]
            heapq.heappush(decoding, (decode_steps + outputs[request] - 1, request))
        while decoding and decoding[0][0] <= decode_steps:
            request = heapq.heappop(decoding)[1]
            spans[request][3] = run
            context -= prompts[request] + outputs[request] - 1
            reserved -= prompts[request] + outputs[request]
            if point.concurrency and issued < len(prompts):
                arriving.append((issued, now + 0.3 * min(duration, point.tpot_ms / 1e3)))
                issued += 1
    return steps, repeats, spans


def step_times_ms(profile: Profile, steps: Floats) -> Floats:
    """Profile.device_s for many rows at once, or the host's time where that is longer."""
    prefill, decodes, sequences, samples, context, pairs = steps.T
    tokens, window = prefill + decodes, profile.window_tokens
    ms = (
        profile.step_ms
        + _interpolate(profile.tokens_ms, tokens)
        + _interpolate(profile.samples_ms, samples)
        + profile.sequence_ms * sequences
        + profile.context_token_ms * context
        + profile.attention_pair_ms * pairs
        + profile.window_token_ms * np.minimum(context, window * sequences)
        + profile.window_pair_ms * np.minimum(pairs, window * tokens)
    )
    ms = np.maximum(ms, profile.launch_ms * ((prefill > 0) & (tokens > profile.graph_tokens)))
    return np.maximum(ms, profile.host_ms + profile.host_sequence_ms * sequences)


def _interpolate(curve: Curve, counts: Floats) -> Floats:
    knots, times_ms = np.transpose([(0, 0), *curve])
    return np.interp(counts, knots, times_ms)
