"""An executor without torch that notices every wrong block, and a port that plays a script to the real loop."""

import math
import zlib
from collections import Counter, defaultdict, deque

from cbench.engine.core.config import BLOCK_SIZE, EngineOptions
from cbench.engine.core.engine_core import make_scheduler, run_loop
from cbench.engine.core.footprint import CacheSpec
from cbench.engine.core.limits import Limits, PreemptionCosts
from cbench.engine.core.outputs import PADDING, Finished
from cbench.engine.core.request import Cancel, Submit

VOCAB = 4  # so small that drafts often match and stop tokens often come
STEP_S = 0.01


def chain(digest, token):
    return zlib.crc32(bytes([token % 256, token // 256]), digest)


def next_token(digest, seed):
    return chain(digest, seed) >> 8 & VOCAB - 1


def reply_alone(submit):
    """The reply by definition, with no cache and no scheduler."""
    digest, reply = 1, []
    for token in submit.prompt:
        digest = chain(digest, token)
    while len(reply) < submit.max_tokens and not (reply and reply[-1] in submit.stop_ids):
        reply.append(next_token(digest, submit.sampling.seed))
        digest = chain(digest, reply[-1])
    return reply


class CheckingExecutor:
    """Each KV slot holds a token and the digest of all tokens up to it, so a reader can verify its whole context."""

    def __init__(self, limits):
        self.limits = limits
        self.device, self.host = defaultdict(lambda: [None] * BLOCK_SIZE), {}
        self.tables = defaultdict(list)
        self.seeds, self.last_sample = {}, {}

    def launch(self, plan):
        assert sum(scheduled.count for scheduled in plan.scheduled) <= self.limits.token_budget
        assert all(scheduled.count > 0 and 0 <= scheduled.slot < self.limits.max_seqs for scheduled in plan.scheduled)
        for copy in plan.copies:
            for on_device, on_host in zip(copy.device_blocks, copy.host_blocks, strict=True):
                if copy.to_host:
                    self.host[on_host] = list(self.device[on_device])
                else:
                    self.device[on_device] = list(self.host[on_host])
        for slot, sampling in plan.new_requests:
            self.seeds[slot] = sampling.seed
            self.last_sample.pop(slot, None)
        for write in plan.table_writes:
            assert write.index <= len(self.tables[write.slot])
            self.tables[write.slot][write.index :] = write.blocks
        return [token for scheduled in plan.scheduled for token in self._run(scheduled)]

    def collect(self, handle):
        return handle

    def _kv_slot(self, slot, position):
        assert position < self.limits.max_context
        return self.device[self.tables[slot][position // BLOCK_SIZE]], position % BLOCK_SIZE

    def _run(self, scheduled):
        if scheduled.request_id == PADDING:
            for position in range(scheduled.start, scheduled.start + scheduled.count):
                block, offset = self._kv_slot(scheduled.slot, position)
                block[offset] = None
            return [0] * scheduled.samples
        digest = 1
        for position in range(scheduled.start):
            block, offset = self._kv_slot(scheduled.slot, position)
            assert block[offset] is not None, "read a KV slot that holds nothing"
            digest = chain(digest, block[offset][0])
            assert block[offset][1] == digest, "read a KV slot of another sequence"
        tokens = list(scheduled.tokens) or [self.last_sample[scheduled.slot]]
        assert len(tokens) == scheduled.count
        sampled = []
        for position, token in enumerate(tokens, scheduled.start):
            digest = chain(digest, token)
            block, offset = self._kv_slot(scheduled.slot, position)
            block[offset] = (token, digest)
            sampled.append(next_token(digest, self.seeds[scheduled.slot]))
        if scheduled.samples:
            self.last_sample[scheduled.slot] = sampled[-1]
        return sampled[len(sampled) - scheduled.samples :]


class Script:
    """A port on a virtual clock where a step takes 10 ms. It records all that the loop sends."""

    def __init__(self, commands, max_steps=20_000):
        self._due = deque(sorted(commands, key=self._time_of))
        self._max_steps = max_steps
        self.time = 0.0
        self.replies, self.token_times = defaultdict(list), defaultdict(list)
        self.finished, self.finish_times, self.steps = {}, {}, []

    @staticmethod
    def _time_of(command):
        return command.time if isinstance(command, Cancel) else command.arrival

    def now(self):
        return self.time

    def receive(self, until):
        until = min(until, self._time_of(self._due[0])) if self._due else until
        if until == math.inf:
            return None
        self.time = max(self.time, until)
        commands = []
        while self._due and self._time_of(self._due[0]) <= self.time:
            commands.append(self._due.popleft())
        return commands

    def send(self, outputs, step):
        for output in outputs:
            assert output.id not in self.finished, "output after the final event"
            if isinstance(output, Finished):
                self.finished[output.id], self.finish_times[output.id] = output, self.time
            else:
                self.replies[output.id] += output.tokens
                self.token_times[output.id].append(self.time)
        if step:
            self.steps.append(step)
            assert len(self.steps) < self._max_steps, "the scheduler makes no progress"

    def play(self, scheduler, executor):
        collect = executor.collect

        def timed_collect(handle):
            self.time = round(self.time + STEP_S, 9)
            return collect(handle)

        executor.collect = timed_collect
        try:
            run_loop(scheduler, executor, self)
        finally:
            del executor.collect
        return self


def nodes_of(tree):
    return [*tree._nodes.values(), *(node for node in tree.evictable if node.blocks and not node.parent)]


def check_blocks(scheduler):
    """Every block and page is either free or held, and a shared block's reference count equals its holders."""
    cache, footprint = scheduler.cache, scheduler.limits.footprint
    holders = [*scheduler.running, *scheduler.loading, *getattr(scheduler, "_finished", ())]
    shared = Counter(holding.shared for holding in getattr(cache, "holdings", {}).values() if holding.shared)
    assert all(checkpoint.holders == count for checkpoint, count in shared.items())
    pages = sum(cache.num_pages(request, scheduler.group.num_blocks(request)) for request in holders)
    swapped_pages = sum(footprint.decoding_pages(len(blocks) * BLOCK_SIZE) for blocks in cache.swapped.values())
    for pool, tables, num_pages in (
        (cache.device, [request.blocks for request in holders], pages + sum(each.pages for each in shared)),
        (cache.host, cache.swapped.values(), swapped_pages),
    ):
        held = Counter(block for table in tables for block in table)
        nodes = [node for node in nodes_of(pool.tree) if not node.is_offloaded]
        expected = dict.fromkeys(held, 1) | {block: node.holders for node in nodes for block in node.blocks}
        assert held == Counter(expected), "reference counts do not match the holders"
        assert {node for node in pool.tree.evictable if node.blocks} == {node for node in nodes if not node.holders}
        free = [*pool.ids.unused, *(block for node in pool.tree.evictable for block in node.blocks)]
        assert sorted([*free, *held]) == list(range(pool.ids.next_new)), "reference counts do not match the free blocks"
        assert pool.ids.next_new * pool.full_pages <= pool.size and pool.num_empty >= 0
        assert pool.num_free == pool.size - num_pages + (held.total() - len(held)) * pool.full_pages
        assert pool.checkpoints.keys().isdisjoint(pool.ids.unused), "a checkpoint outlived its prefix"
    if cache.device.host_tier:
        check_host_tier(cache)


def check_host_tier(cache):
    """Every page of it is empty or evictable, and a node is evicted before its parent."""
    tier, order = cache.device.host_tier, list(cache.device.host_tier.evictable)
    in_tree = [node for node in cache.tree._nodes.values() if node.is_offloaded]
    assert set(in_tree) == {node for node in order if node.parent}
    assert not any(node.parent.is_offloaded for node in cache.tree._nodes.values() if not node.is_offloaded)
    assert all(order.index(node) < order.index(node.parent) for node in in_tree if node.parent.is_offloaded)
    blocks = [block for node in order for block in node.blocks]
    assert len({*blocks, *tier.ids.unused}) == len(blocks) + len(tier.ids.unused), "a host block has two owners"
    assert min(blocks, default=math.inf) >= cache.host.size // cache.host.full_pages, "it wrote into the swap space"
    pages = len(blocks) * cache.device.full_pages + sum(getattr(node, "pages", 0) for node in order)
    assert tier.num_empty == tier.size - pages >= 0
    assert cache.device.checkpoints.keys().isdisjoint(tier.ids.unused), "a checkpoint outlived its prefix"


def check_plan(scheduler, plan):
    cached = {block for node in nodes_of(scheduler.cache.tree) if not node.is_offloaded for block in node.blocks}
    assert not {scheduled.request_id for scheduled in plan.scheduled} & {request.id for request in scheduler.preempted}
    for scheduled in plan.scheduled:
        if request := scheduler.requests.get(scheduled.request_id):
            assert len(request.blocks) * BLOCK_SIZE >= min(len(request.tokens), request.num_prefill_tokens)
            written = request.blocks[
                scheduled.start // BLOCK_SIZE : (scheduled.start + scheduled.count - 1) // BLOCK_SIZE + 1
            ]
            assert cached.isdisjoint(written), "wrote a shared block"
    step = plan.step
    counted = step.prefill_tokens + step.decode_tokens + step.draft_tokens + step.padding_tokens
    assert counted == sum(scheduled.count for scheduled in plan.scheduled)


def check_drained(scheduler):
    check_blocks(scheduler)
    assert scheduler.cache.device.num_free == scheduler.cache.device.size
    assert scheduler.cache.host.num_free == scheduler.cache.host.size
    assert sorted(scheduler.free_slots) == list(range(scheduler.limits.max_seqs))
    tables = (scheduler.requests, scheduler.running, scheduler.waiting, scheduler.waiting._heaps)
    tables += (scheduler.ungrouped, scheduler.group.members, scheduler.group.tenants, *scheduler.group.growing)
    tables += (scheduler.loading, *scheduler.group.growth, getattr(scheduler.cache, "holdings", None))
    assert not any(tables) and not scheduler.cache.swapped and not getattr(scheduler.policy, "_num_requests", None)


def run_checked(
    commands,
    *,
    token_budget=64,
    max_seqs=4,
    kv_blocks=256,
    swap_blocks=0,
    depth=1,
    costs=None,
    cache=(),
    offload_blocks=0,
    loads_in_background=False,
    **options,
):
    """Play the commands through the real loop, checking every invariant on the way."""
    limits = Limits(
        token_budget,
        max_seqs,
        2048,
        kv_blocks,
        swap_blocks,
        100,
        depth,
        costs or PreemptionCosts(),
        tuple(CacheSpec(**spec) for spec in cache),
        offload_blocks,
        loads_in_background,
    )
    executor = CheckingExecutor(limits)
    scheduler = make_scheduler(EngineOptions(**options), executor)
    schedule = scheduler.schedule

    def checked_schedule(now):
        plan = schedule(now)
        check_blocks(scheduler)
        if plan:
            check_plan(scheduler, plan)
        return plan

    scheduler.schedule = checked_schedule
    script = Script(commands).play(scheduler, executor)
    check_drained(scheduler)
    for submit in (command for command in commands if isinstance(command, Submit)):
        reply, expected = script.replies[submit.id], reply_alone(submit)
        if script.finished[submit.id].reason not in ("stop", "length"):
            expected = expected[: len(reply)]
        assert reply == expected, "a request got other tokens in a batch than alone"
    return script
