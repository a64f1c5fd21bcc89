"""Draws the sessions that `turns` describes: their sub-agents, their pauses, and how their contexts grow."""

from dataclasses import replace

import numpy as np

from cbench.harness.arrays import Floats, Ints
from cbench.harness.workload.call_tree import CallTree, by_place, first_rows
from cbench.harness.workload.schedule.sampling import draw_lengths, gamma_times
from cbench.harness.workload.schedule.schedule import RequestStream
from cbench.harness.workload.schedule.seed import Seed
from cbench.harness.workload.spec.distributions import Distribution
from cbench.harness.workload.spec.units import check_size
from cbench.harness.workload.spec.workload import Pause, Turns

_SUMMARY_SHARE = 0.1  # of compact_at, unless compact_to is given


def _shape(turns: Turns, seed: Seed, sessions: int) -> tuple[Ints, Ints, Ints]:
    """The turns of each session, the sub-agents of each turn, and the turns of each sub-agent."""
    counts, subagents = draw_lengths(turns.count, seed / "turns", sessions), turns.subagents
    assert subagents
    check_size(counts.sum())
    starts_some = (seed / "subagents").generator().random(counts.sum()) < subagents.share
    started = np.zeros(counts.sum(), np.int64)
    started[starts_some] = draw_lengths(subagents.count, seed / "subagents" / "count", int(starts_some.sum()))
    check_size(started.sum())
    return counts, started, draw_lengths(subagents.turns, seed / "subagents" / "turns", int(started.sum()))


def _sums(values: Ints, counts: Ints) -> Ints:
    """Of consecutive groups of so many values."""
    return np.diff(np.append(0, values.cumsum())[np.append(0, counts.cumsum())])


def session_sizes(turns: Turns, seed: Seed, sessions: int) -> Ints:
    """The requests of each of the first sessions, with those of its sub-agents."""
    if not turns.subagents:
        return draw_lengths(turns.count, seed / "turns", sessions)
    counts, started, lengths = _shape(turns, seed, sessions)
    return counts + _sums(_sums(lengths, started), counts)


def with_turns(stream: RequestStream, turns: Turns, seed: Seed) -> RequestStream:
    """`stream` has its sessions, its prefix and the class's own lengths."""
    assert stream.session_starts is not None
    count, subagents = len(stream.prompt_tokens), turns.subagents
    think_s = _pauses(turns.think, turns.think_cv, seed / "think", count)
    if not (subagents or turns.compact_at or turns.edited or turns.first_prompt_tokens):
        return replace(stream, think_s=think_s)
    tree = _call_tree(turns, seed, stream.session_starts) if subagents else CallTree.linear(stream.session_starts)
    prompts, outputs = stream.prompt_tokens.copy(), stream.output_tokens.copy()
    is_sub, is_first = tree.agents > 0, tree.continues == 0

    def redraw(lengths: Ints, rows: np.ndarray, given: Distribution | None, purpose: str) -> None:
        if given and not (stream.texts and lengths is prompts):
            lengths[rows] = draw_lengths(given, seed / purpose, int(rows.sum()))

    redraw(prompts, is_first & ~is_sub, turns.first_prompt_tokens, "first prompts")
    if subagents:
        redraw(prompts, is_sub, subagents.prompt_tokens, "sub-agents' prompts")
        redraw(prompts, is_sub & is_first, subagents.first_prompt_tokens, "sub-agents' first prompts")
        redraw(outputs, is_sub, subagents.output_tokens, "sub-agents' outputs")
        if subagents.think is not None:
            think_s[is_sub] = _pauses(subagents.think, turns.think_cv, seed / "sub-agents' think", int(is_sub.sum()))
        think_s[is_sub & is_first] = 0
        stream = replace(stream, subagent_prefix_tokens=subagents.prefix)
    stream = replace(stream, prompt_tokens=prompts, output_tokens=outputs, think_s=think_s, tree=tree)
    return _with_new_contexts(stream, turns, seed) if turns.compact_at or turns.edited else stream


def _pauses(think: Pause, cv: float, seed: Seed, count: int) -> Floats:
    if not isinstance(think, dict):
        return gamma_times(seed, think, cv, count)
    shares, pauses_s = np.array(sorted(think.items())).T
    return np.expm1(np.interp(seed.generator().random(count), shares, np.log1p(pauses_s)))


def _call_tree(turns: Turns, seed: Seed, session_starts: Ints) -> CallTree:
    """A turn's row is followed by those of its sub-agents, and then by the next turn, which waits for all of them."""
    counts, started, lengths = _shape(turns, seed, len(session_starts) - 1)
    sizes = 1 + _sums(lengths, started)  # of each turn with its sub-agents
    check_size(sizes.sum())
    turn_rows, parents = sizes.cumsum() - sizes, np.repeat(np.arange(len(sizes)), started)
    sub_rows = parents + 1 + lengths.cumsum() - lengths  # each sub-agent's first
    first_turns = counts.cumsum() - counts
    is_last_turn = np.zeros(len(sizes), bool)
    is_last_turn[counts.cumsum() - 1] = True

    agents, continues = np.zeros(sizes.sum(), np.int64), np.ones(sizes.sum(), np.int64)
    numbers = 1 + first_rows(np.zeros(len(counts), np.int64), _sums(started, counts))
    agents[first_rows(sub_rows, lengths)] = np.repeat(numbers, lengths)
    continues[turn_rows[1:]], continues[turn_rows[first_turns]], continues[sub_rows] = sizes[:-1], 0, 0

    later, is_joined = np.flatnonzero(continues), ~is_last_turn[parents]
    joining = (turn_rows + sizes)[parents]
    rows = np.concatenate([later, sub_rows, joining[is_joined]])
    waits = np.concatenate(
        [continues[later], sub_rows - turn_rows[parents], (joining - sub_rows - lengths + 1)[is_joined]]
    )
    wait_counts = np.bincount(rows, minlength=len(agents))
    tree = CallTree(
        agents, continues, wait_counts.cumsum() - wait_counts, wait_counts, waits[rows.argsort(kind="stable")]
    )
    return tree.take(first_rows(turn_rows[first_turns], np.diff(session_starts)))  # a run's last session may be cut


def _with_new_contexts(stream: RequestStream, turns: Turns, seed: Seed) -> RequestStream:
    """A compacted turn begins with a summary in place of its history, and an edited one with as many new tokens."""
    assert stream.tree and stream.session_starts is not None
    own, outputs, prefixes = stream.prompt_tokens.copy(), stream.output_tokens, stream.row_prefix_tokens()
    answers = stream.answer_tokens
    continues, totals = stream.tree.continues.copy(), np.zeros(len(own), np.int64)
    limit = turns.compact_at or np.iinfo(np.int64).max
    summary = turns.compact_to or round(_SUMMARY_SHARE * (turns.compact_at or 0))
    is_edited = (seed / "edited").generator().random(len(own)) < turns.edited
    for rows in by_place(stream.session_starts):
        earlier, room = rows - continues[rows], np.maximum(limit - outputs[rows] - prefixes[rows], 1)
        history = np.where(earlier < rows, totals[earlier] + answers[earlier] - prefixes[rows], 0)
        is_full = history + own[rows] > room
        length = np.where(is_full, np.minimum(np.minimum(history, summary) + own[rows], room), history + own[rows])
        is_new = is_full | is_edited[rows]
        own[rows[is_new]], continues[rows[is_new]], totals[rows] = length[is_new], 0, length + prefixes[rows]
    is_rewritten = (own != stream.prompt_tokens).tolist()
    return replace(stream, prompt_tokens=own, tree=replace(stream.tree, continues=continues)).with_synthetic(
        is_rewritten
    )
