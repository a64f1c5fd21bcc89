"""`cbench calibrate --url`: the loads that show a server's costs from outside, and the check on other loads."""

import math
from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np

from cbench.engine.core.config import EngineOptions
from cbench.engine.core.outputs import Step
from cbench.engine.sim.cost.profile import ErrorBand, Profile, Source
from cbench.engine.sim.machine import profile_machine
from cbench.harness.arrays import Floats, Ints
from cbench.harness.calibration.latency_fit import Load, fit_latencies, load_of
from cbench.harness.errors import CbenchError
from cbench.harness.formatting import seconds
from cbench.harness.results.run import batch_steps
from cbench.harness.targets.base import Log, Target
from cbench.harness.targets.bursts import BurstResult, burst, run_burst
from cbench.harness.targets.simulated import Simulated
from cbench.harness.workload.schedule.schedule import Schedule

MAX_USERS, MAX_PROMPT_TOKENS, MAX_OUTPUT_TOKENS = 1024, 8192, 512
_MIN_PROMPT_TOKENS = 48  # room for a chat template; and some servers run shorter prompts through other kernels
_MIN_OUTPUT_TOKENS = 12
_MAX_PASSES, _REQUESTS_PER_USER, _MAX_OPEN_LOOP_REQUESTS = 20, 50, 2000
_OF_THE_BUSIEST_RANK = ("sequences", "samples", "context_tokens", "attention_pairs")
_HELD_OUT_SHARE = 0.25  # of the time
_HELD_OUT_UTILIZATIONS = (0.3, 0.6)
_GRACE_S = 30  # for a load's last requests, after which they are cancelled


def calibrate_endpoint(server: Target, source: Source, budget_s: float, log: Log) -> Profile:
    """`source.options` says how the server schedules."""
    users = _max_users(source)
    batch_sizes = sorted({round(size) for size in np.geomspace(1, users, min(users.bit_length(), 6))} - {1})
    mixed_users = sorted({min(size, users) for size in (2, max(users // 4, 4))})
    count = 3 + len(batch_sizes) + len(mixed_users)
    log(
        f"Sending about {seconds(budget_s)} of load: {count + len(_HELD_OUT_UTILIZATIONS)} short runs with up to "
        f"{users} concurrent requests and prompts of up to {_context_limit(source):,} tokens. Other traffic on the "
        "server would spoil the fit. Ctrl-C stops it."
    )
    prober = _Prober(server, source, budget_s * (1 - _HELD_OUT_SHARE) / count, log)
    prober.one_user()
    for size in batch_sizes:
        prober.decodes(size)
    prober.one_user()  # three times, so that a slow spell of the server does not fall on one kind of load alone
    for size in mixed_users:
        prober.mixed(size)
    prober.one_user()

    if 2 * len(prober.loads) <= count:
        raise CbenchError(
            f"requests failed in {count - len(prober.loads)} of {count} loads, which leaves too few to fit"
        )

    def replay(profile: Profile, load: Load) -> tuple[Load, list[Step]]:
        arrivals = None if load.users else load.sent_s
        result = _simulate(profile, source, burst(load.prompts, load.outputs, arrivals, load.users))
        return load_of(result.succeeded("the replay"), load.users), steps_of(result)

    log("Fitting")
    profile = fit_latencies(prober.loads, replay, prober.guess, _ranks(source))
    held_out_s = budget_s * _HELD_OUT_SHARE / len(_HELD_OUT_UTILIZATIONS)
    real = [prober.open_loop(profile, utilization, held_out_s) for utilization in _HELD_OUT_UTILIZATIONS]
    checked = _with_errors(source, prober.loads, real, [replay(profile, load)[0] for load in real])
    return _described(profile, checked)


def _ranks(source: Source) -> int:
    return int(source.options.get("dp", 1))


def _described(profile: Profile, source: Source) -> Profile:
    """With data-parallel ranks, the fit's curve is over the tokens of all of them."""
    shared = {"tokens_ms": [], "replica_tokens_ms": profile.tokens_ms} if _ranks(source) > 1 else {}
    return profile.model_copy(update={"source": source, **shared})


class _Prober:
    """Sends the loads, each sized from what the earlier ones showed so that it fills its share of the time."""

    def __init__(self, server: Target, source: Source, share_s: float, log: Log) -> None:
        self._server, self._source, self._share_s, self._log = server, source, share_s, log
        self._random = np.random.default_rng(0)
        self.loads: list[Load] = []

        context = _context_limit(source)
        short, longer = min(_MIN_PROMPT_TOKENS, context // 2), min(128, context // 2)
        for output in (16, 256):  # a fast server can end a short response before a busy client reads any of it
            warm_up = burst([short, longer] * 2, [min(output, context // 2)] * 4, users=1)
            first = load_of(run_burst(server, warm_up, 10 * _GRACE_S).succeeded("the calibration"), 1)
            if (first.tpot_ms > 0).any():
                break
        else:
            raise CbenchError("the server sent each response in one piece, so its steps cannot be timed from outside")
        self._step_s = {1: float(np.nanmin(first.tpot_ms)) / 1e3}  # by batch size
        token_ms = float((first.ttft_ms / first.prompts).min())
        self._token_s = token_ms / 1e3
        self.guess = Profile(step_ms=max(1e3 * self._step_s[1], 1e-3), tokens_ms=[(1, token_ms)], request_ms=1)
        self._context = self._accepted_context(min(context, max(int(share_s / 4 / self._token_s), 256)))

    def one_user(self) -> None:
        """Whole passes over prompts of every size, with decodes at those context lengths."""
        output = self._output_tokens(self._share_s / 30)
        longest = self._context - output
        sizes = np.geomspace(min(_MIN_PROMPT_TOKENS, longest), longest, max((longest // 32).bit_length(), 2))
        pass_s = sizes.sum() * self._token_s + len(sizes) * output * self._step_s[1]
        prompts = np.tile(sizes.astype(int), int(np.clip(round(self._share_s / pass_s), 1, _MAX_PASSES)))
        self._closed_loop("one user", 1, prompts, np.full(len(prompts), output), math.inf)

    def decodes(self, users: int) -> None:
        """One batch of short prompts. As its requests end one by one, it shows every smaller batch too."""
        prompts = np.full(users, min(_MIN_PROMPT_TOKENS, self._context // 2))
        output = self._output_tokens(self._share_s - prompts.sum() * self._token_s, users)
        outputs = np.linspace(output, output / 2, users).round().astype(int)
        load = self._closed_loop(f"a batch of {users}", users, prompts, outputs, math.inf)
        if load is None:
            return
        self._step_s[users] = float(np.nanmin(load.tpot_ms)) / 1e3
        if (peak := load.running_at(load.first_s).max()) < 0.6 * users:
            self._log(f"At most {peak:.0f} of {users} requests ran at once; is --max-seqs the server's?")

    def mixed(self, users: int) -> None:
        """Prompts that join running decodes."""
        count, output = _REQUESTS_PER_USER * users, self._output_tokens(self._share_s / 6, users)
        room = min(self._context, (self._source.kv_tokens or math.inf) / users) - output
        prompts = self._prompts(min(self._share_s / 3 / users / self._token_s, room), count)
        name = f"{users} users with prompts of up to {prompts.max():,} tokens"
        self._closed_loop(name, users, prompts, self._up_to(output, count), 0.8 * self._share_s)

    def open_loop(self, profile: Profile, utilization: float, duration_s: float) -> Load:
        """Poisson arrivals with lengths of their own, at a share of the load that the profile says saturates."""
        output = self._output_tokens(duration_s / 10)
        prompts = self._prompts(min(duration_s / 40 / self._token_s, self._context - output), _MAX_OPEN_LOOP_REQUESTS)
        outputs = self._up_to(output, _MAX_OPEN_LOOP_REQUESTS)
        users = _max_users(self._source)
        saturated = _simulate(profile, self._source, burst(prompts[: 4 * users], outputs[: 4 * users], users=users))
        rate = utilization * len(saturated.records) / saturated.batches[-1].now_s
        count = int(np.clip(rate * duration_s, 4, _MAX_OPEN_LOOP_REQUESTS))
        arrivals = np.sort(self._random.uniform(0, count / rate, count))
        self._log(f"Checking on {count:,} requests at {rate:.3g}/s, which the fit has not seen")
        schedule = burst(prompts[:count], outputs[:count], arrivals - arrivals[0])
        records = run_burst(self._server, schedule, duration_s + _GRACE_S).succeeded("the check")
        return load_of([record for record in records if record.event_times], 0)

    def _closed_loop(self, name: str, users: int, prompts: Ints, outputs: Ints, until_s: float) -> Load | None:
        """A load in which a request fails is left out, since its replay would differ."""
        self._log(f"Timing {name}")
        schedule = burst(prompts, outputs, users=users)
        schedule = replace(schedule, streams=[replace(schedule.streams[0], until_s=until_s)])
        result = run_burst(self._server, schedule, 2 * self._share_s + _GRACE_S)
        if failed := [record for record in result.records if record.outcome != "ok" or not record.event_times]:
            self._log(f"Left out of the fit: {len(failed)} of its requests failed ({failed[0].error or 'no answer'})")
            return None
        self.loads.append(load_of(result.records, users))
        return self.loads[-1]

    def _accepted_context(self, tokens: int) -> int:
        """Servers often do not say how long a request may be."""
        while tokens > 64:
            [record] = run_burst(self._server, burst([tokens + 8], [2]), self._share_s + _GRACE_S).records
            if record.outcome == "ok":
                break
            tokens //= 2
        return tokens

    def _output_tokens(self, duration_s: float, users: int = 1) -> int:
        """As many as a batch of `users` decodes in that time, judged from the largest batch timed so far."""
        timed = max(size for size in self._step_s if size <= users)
        tokens = duration_s / (self._step_s[timed] * math.sqrt(users / timed) + 1e-6)
        return min(int(np.clip(tokens, _MIN_OUTPUT_TOKENS, MAX_OUTPUT_TOKENS)), self._context // 2)

    def _prompts(self, longest: float, count: int) -> Ints:
        """Log-uniform lengths."""
        floor = min(_MIN_PROMPT_TOKENS, self._context // 4)
        low, high = np.log([max(longest / 8, floor), max(longest, 2 * floor)])
        return np.exp(self._random.uniform(low, high, count)).round().astype(int)

    def _up_to(self, largest: int, count: int) -> Ints:
        return self._random.integers(largest // 2, largest, count) + 1


def steps_of(result: BurstResult) -> list[Step]:
    steps, has_ranks = [], False
    for part in (part for batch in result.batches for part in batch_steps(batch)):
        names, has_ranks = [name for name in part.names if name not in ("replica", "rank")], "rank" in part
        rows = zip(*(part[name].tolist() for name in names), strict=True)
        steps += [Step(**dict(zip(names, row, strict=True))) for row in rows]
    if not has_ranks:
        return steps
    start = attrgetter("start_s")
    return [_of_all_ranks([*together]) for _, together in groupby(sorted(steps, key=start), start)]


def _of_all_ranks(steps: list[Step]) -> Step:
    """Their tokens add up, and in all else the busiest rank sets the pace."""
    counts: dict[str, Any] = {name: sum(map(attrgetter(name), steps)) for name in ("prefill_tokens", "decode_tokens")}
    counts |= {name: max(map(attrgetter(name), steps)) for name in _OF_THE_BUSIEST_RANK}
    return Step(start_s=steps[0].start_s, duration_s=steps[0].duration_s, **counts)


def _max_users(source: Source) -> int:
    return min(_ranks(source) * min(int(source.options[name]) for name in ("max_seqs", "token_budget")), MAX_USERS)


def _context_limit(source: Source) -> int:
    """Long enough to fill the token budget twice, with room left for a chat template."""
    wanted = min(max(2 * int(source.options["token_budget"]), 2048), MAX_PROMPT_TOKENS)
    return min(wanted, *(int(0.9 * limit) for limit in (source.max_context or 1e9, source.kv_tokens or 1e9)))


def _simulate(profile: Profile, source: Source, schedule: Schedule) -> BurstResult:
    machine = profile_machine(_described(profile, source), EngineOptions(prefix_cache=False), "")
    return run_burst(Simulated(machine), schedule, math.inf)


def _with_errors(source: Source, fitted: list[Load], real: list[Load], simulated: list[Load]) -> Source:
    """An open loop's requests arrive at the same times in its replay, so they compare one by one."""
    errors: dict[str, float] = {"requests": sum(len(load.prompts) for load in real)}
    bands = {}
    for metric in ("tpot", "ttft"):
        measured, predicted = (_joined(loads, f"{metric}_ms") for loads in (real, simulated))
        errors[f"median_{metric}"] = float(np.nanmedian(predicted) / np.nanmedian(measured) - 1)
        low, high = np.nanpercentile(measured / predicted, [10, 90]).tolist()
        bands[metric] = (min(max(low, 1e-3), 1.0), max(high, 1.0))
    prompt, output = (float(_joined(fitted, name).max()) for name in ("prompts", "outputs"))
    band = ErrorBand(
        tpot=bands["tpot"],
        ttft=bands["ttft"],
        basis=f"{errors['requests']:,.0f} requests to this server that the calibration was not fitted on",
        prompt_tokens=(1.0, prompt),
        output_tokens=(1.0, prompt + output),  # decodes were timed at contexts up to this length
        max_running=max(load.users for load in fitted),
    )
    return source.model_copy(update={"held_out_error": errors, "error_band": band})


def _joined(loads: list[Load], name: str) -> Floats:
    return np.concatenate([getattr(load, name) for load in loads])
