"""Disaggregated serving: a request goes through a prefill pool, and its KV cache follows it to a decode pool."""

import heapq
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import partial

import msgspec

from cbench.engine.core.description import ReplicaLife
from cbench.engine.core.disaggregation import DecodeScheduler, PrefillScheduler
from cbench.engine.core.outputs import Finished, Output, TokenOutput
from cbench.engine.core.request import Cancel, Request, RequestStats, Submit
from cbench.engine.sim.fleet.events import Actor, Client, EventKind, Handover, Place
from cbench.engine.sim.fleet.executor import Times, round_to_ns
from cbench.engine.sim.fleet.replica import Site
from cbench.engine.sim.fleet.scaled_pool import make_pool
from cbench.engine.sim.machine import Machine


@dataclass
class _Journey:
    submit: Submit
    handover: Handover = field(default_factory=Handover)
    stats: RequestStats | None = None  # of its prefill, once it is on its way to the decode pool
    holds_blocks: bool = False  # in the prefill pool, with no time set at which they are freed
    cancel: Cancel | None = None

    @property
    def source(self) -> Place:
        return self.handover.prefill_replica, self.handover.prefill_rank


class _Links:
    """The links of a pool's ranks. Each moves one prompt at a time, in the order in which they were asked for."""

    def __init__(self, machine: Machine) -> None:
        self._byte_s = 1e-12 * machine.profile.transfer_gb_ms
        self._free_s = defaultdict[Place, float](lambda: -float("inf"))

    def move(self, place: Place, size_bytes: int, now: float) -> float:
        """Returns when the link is done with it."""
        self._free_s[place] = end_s = max(self._free_s[place], now) + size_bytes * self._byte_s
        return end_s


class DisaggregatedPools(Actor):
    """It receives the outputs of both pools. The prefill pool keeps a prompt's blocks until they have been moved."""

    def __init__(self, site: Site, client: Client) -> None:
        super().__init__(site.agenda)
        decode, prefill = site.machine, site.machine.prefill
        assert prefill
        self._client, self._journeys = client, dict[int, _Journey]()
        self._longest, self._held_tokens = decode.limits.max_request_tokens, decode.limits.held_tokens
        self._token_bytes = decode.profile.source.kv_token_bytes
        self._latency_s = 1e-3 * max(prefill.profile.transfer_ms, decode.profile.transfer_ms)
        self._senders, self._receivers = _Links(prefill), _Links(decode)
        self._releases: list[tuple[float, int, Place]] = []  # a heap of times, request ids and their prefill replicas
        site = replace(site, receiver=self)
        self._prefill = make_pool(replace(site, pool="prefill", machine=prefill, scheduler_type=PrefillScheduler))
        self._decode = make_pool(replace(site, pool="decode", scheduler_type=partial(DecodeScheduler, load=self._load)))
        self.lives: list[ReplicaLife] = []

    def submit(self, submit: Submit, now: float) -> None:
        journey = self._journeys[submit.id] = _Journey(submit)
        if len(submit.prompt) + submit.max_tokens > self._longest:  # the decode pool refuses it, and says why
            journey.stats = RequestStats()
            self._decode.submit(submit, now)
        else:
            self._prefill.submit(msgspec.structs.replace(submit, max_tokens=1, unwatched_tokens=0), now)

    def cancel(self, cancel: Cancel, now: float, place: Place) -> None:
        journey = self._journeys[cancel.id]
        journey.cancel = cancel
        if journey.stats:
            self._decode.cancel(cancel, now, place)
        else:
            self._prefill.cancel(cancel, now, journey.source)

    def stop(self, now: float, until: float) -> None:
        for pool in (self._prefill, self._decode):
            pool.stop(now, until)
            self.lives += pool.lives
        del self._prefill, self._decode  # they refer to this, and a search would pile up such cycles

    # What the pools say

    def routed(self, request_id: int, place: Place) -> None:
        journey = self._journeys[request_id]
        if journey.stats:
            self._client.routed(request_id, place)
        else:
            journey.handover.prefill_replica, journey.handover.prefill_rank = place

    def receive_unwatched(self, request_id: int, times: Times, counts: list[int]) -> None:
        self._client.receive_unwatched(request_id, times, counts)

    def receive(self, outputs: list[Output], now: float) -> None:
        passed: list[Output] = []
        for output in outputs:
            journey = self._journeys[output.id]
            if isinstance(output, TokenOutput):
                passed += [output] if journey.stats or journey.submit.max_tokens == 1 else []
            elif journey.stats or not self._goes_on(journey, output, now):
                passed.append(self._finish(journey, output, now))
        self._client.receive(passed, now)

    def _goes_on(self, journey: _Journey, prefilled: Finished, now: float) -> bool:
        """Sends a request that the prefill pool has finished to the decode pool, unless nothing is left to do."""
        submit = journey.submit
        if prefilled.reason != "length":
            return False
        journey.holds_blocks, journey.handover.prefilled_s = True, now - submit.arrival
        if journey.cancel:  # it came during the last step
            prefilled.reason, prefilled.stats.cancel_to_release_s = "cancelled", now - journey.cancel.time
        if journey.cancel or submit.max_tokens == 1:
            return False
        journey.stats = prefilled.stats
        submit.prompt.pop()  # type: ignore[attr-defined]  # the decode pool gives this first token again
        self._decode.submit(msgspec.structs.replace(submit, arrival=now), now)
        return True

    def _finish(self, journey: _Journey, finished: Finished, now: float) -> Finished:
        handover = journey.handover
        self._release(journey, now)
        if journey.stats and handover.prefilled_s is not None:
            waited_s = finished.stats.queue_s
            if waited_s is None:  # it never ran there
                waited_s = now - journey.submit.arrival - handover.prefilled_s
            handover.transfer_s = handover.transfer_s and min(handover.transfer_s, waited_s)
            handover.decode_queue_s = waited_s - (handover.transfer_s or 0)
            finished.stats = _both(journey.stats, finished.stats, handover.prefilled_s)
        self._client.handed_over(self._journeys.pop(finished.id).submit.id, handover)
        return finished

    # The transfer

    def _load(self, request: Request, cached_tokens: int, now: float) -> float:
        journey, prompt_tokens = self._journeys[request.id], request.num_prompt_tokens
        size_bytes = round(self._held_tokens(prompt_tokens) * (1 - cached_tokens / prompt_tokens) * self._token_bytes)
        sent_s = self._senders.move(journey.source, size_bytes, now)
        received_s = self._receivers.move(self._client.place_of(request.id), size_bytes, now)
        end_s = max(round_to_ns(max(sent_s, received_s) + self._latency_s), now)
        journey.handover.transfer_s, journey.handover.transferred_bytes = end_s - now, size_bytes
        self._release(journey, end_s)
        return end_s

    def _release(self, journey: _Journey, time: float) -> None:
        if journey.holds_blocks:
            journey.holds_blocks = False
            heapq.heappush(self._releases, (time, journey.submit.id, journey.source))
            self.expect(self._releases[0][0], EventKind.TRANSFER_ENDS)

    def end(self, time: float) -> None:
        self.next_event = None
        _, request_id, source = heapq.heappop(self._releases)
        self._prefill.cancel(Cancel(request_id, time), time, source)
        if self._releases:
            self.expect(self._releases[0][0], EventKind.TRANSFER_ENDS)


def _both(prefill: RequestStats, decode: RequestStats, prefilled_s: float) -> RequestStats:
    """The request's statistics over both pools. Its queue time and its cache hits are those of its prefill."""
    return RequestStats(
        queue_s=prefill.queue_s,
        preemptions=prefill.preemptions + decode.preemptions,
        preempted_s=prefill.preempted_s + decode.preempted_s,
        longest_wait_s=max(prefill.longest_wait_s, decode.longest_wait_s),
        recomputed_tokens=prefill.recomputed_tokens + decode.recomputed_tokens,
        cached_tokens=prefill.cached_tokens,
        offloaded_tokens=prefill.offloaded_tokens,
        load_s=prefill.load_s,
        cancel_to_release_s=decode.cancel_to_release_s,
        preempted_at_s=(*prefill.preempted_at_s, *(prefilled_s + time for time in decode.preempted_at_s)),
        resumed_at_s=(*prefill.resumed_at_s, *(prefilled_s + time for time in decode.resumed_at_s)),
    )
