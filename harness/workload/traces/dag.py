"""aiperf's branching conversations. A fork goes on from its parent's history, and a spawn begins afresh."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct

from cbench.harness.errors import BadInput
from cbench.harness.workload.call_tree import Call, CallTree
from cbench.harness.workload.spec.units import MAX_SECONDS, MAX_TOKENS
from cbench.harness.workload.traces.conversations import Omissions, as_prompt
from cbench.harness.workload.traces.rows import TraceRows

_Ms = Annotated[float, Meta(ge=0, le=1e3 * MAX_SECONDS)]
_MAX_CALLS = 100_000  # in one session. Conversations that each start the next one twice would have no end


class _Fork(Struct):
    child: str


class _Spawn(Struct):
    children: list[str]
    join_at: int | None = None  # the turn that waits for them; by default the next


class _Round(Struct):
    spawns: list[str]
    think_time_ms: _Ms | None = None


class _Turn(Struct):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=1, le=MAX_TOKENS)] | None = None
    delay: _Ms = 0.0
    forks: list[str | _Fork] = []
    spawns: list[str | _Spawn] = []
    model: Any = None
    tools: Any = None
    extra: Any = None


class _Conversation(Struct):
    session_id: str
    turns: list[_Turn] = []
    pre_session_spawns: list[str] = []
    context_mode: str | None = None
    # An orchestrator sends nothing itself. It starts these, in one round or in several.
    spawns: list[str] = []
    rounds: Annotated[int, Meta(ge=1, le=_MAX_CALLS)] | list[_Round] | None = None
    think_time_ms: _Ms | None = None
    think_time_sigma: float | None = None

    def all_rounds(self) -> list[_Round]:
        return self.rounds if isinstance(self.rounds, list) else [_Round(self.spawns)] * (self.rounds or 1)

    def children(self) -> list[str]:
        names = [*self.pre_session_spawns, *(name for each in self.all_rounds() for name in each.spawns)]
        return names + [name for turn in self.turns for name, _, _ in _branches(turn)]


def _branches(turn: _Turn) -> Iterable[tuple[str, bool, int | None]]:
    """Each child, whether it is a fork, and the turn that waits for it if that is stated."""
    for fork in turn.forks:
        yield fork if isinstance(fork, str) else fork.child, True, None
    for spawn in turn.spawns:
        group = _Spawn([spawn]) if isinstance(spawn, str) else spawn
        yield from ((name, False, group.join_at) for name in group.children)


def read_dag(
    items: Iterable[tuple[str, object]], count_tokens: Callable[[list[str]], list[int]], omitted: Omissions
) -> TraceRows:
    """A conversation that no other starts is a session. Each item comes with its place in the file."""
    conversations, places = dict[str, _Conversation](), dict[str, str]()
    for place, item in items:
        try:
            found = msgspec.convert(item, _Conversation)
        except msgspec.ValidationError as error:
            raise BadInput(f"{place} is not a conversation in aiperf's format: {error}") from error
        if conversations.setdefault(found.session_id, found) is not found:
            raise BadInput(f"{place} repeats the session_id {found.session_id[:40]}; give each its own")
        places[found.session_id] = place
    children = {child: name for name, each in conversations.items() for child in each.children()}
    if unknown := next((child for child in children if child not in conversations), None):
        raise BadInput(f"{places[children[unknown]]} starts {unknown[:40]}, which is no session_id of the file")
    sessions = [_Unfolding(conversations, places, name) for name in conversations if name not in children]
    reached = {name for session in sessions for name in session.reached}
    if unreached := [name for name in conversations if name not in reached]:
        raise BadInput(f"{places[unreached[0]]}: its conversations start each other in a circle")
    sessions = [session for session in sessions if session.calls]
    turns = [turn for session in sessions for turn in session.turns]
    for name in ("model", "tools", "extra"):
        omitted.fields |= dict.fromkeys([name] * any(getattr(turn, name) for turn in turns))
    omitted.fields |= dict.fromkeys("think_time_sigma" for each in conversations.values() if each.think_time_sigma)
    prompts, outputs = [as_prompt(turn.messages, omitted) for turn in turns], [turn.max_tokens for turn in turns]
    texts = [prompt.text or "" for prompt in prompts]
    return TraceRows(
        prompt_tokens=np.array(count_tokens(texts), np.int64).clip(1),
        output_tokens=None if None in outputs else np.array(outputs, np.int64),
        texts=texts,
        messages=[prompt.messages for prompt in prompts] if any(prompt.messages for prompt in prompts) else None,
        is_first_turn=np.array([not place for session in sessions for place in range(len(session.calls))], bool),
        think_s=1e-3 * np.array([pause for session in sessions for pause in session.pauses_ms]),
        tree=CallTree.of([session.calls for session in sessions]),
    )


class _Unfolding:
    """The requests of one session, with a copy of each conversation for each time that it is started."""

    def __init__(self, conversations: dict[str, _Conversation], places: dict[str, str], root: str) -> None:
        self.calls, self.turns, self.pauses_ms = list[Call](), list[_Turn](), list[float]()
        self.reached: set[str] = set()
        self._conversations, self._places, self._agents = conversations, places, 0
        self._add([root], [], None, 0.0)

    def _add(self, lineage: list[str], after: list[int], history: int | None, pause_ms: float) -> list[int]:
        """The last of `lineage`, which the others have led to. Returns the requests that it ends with."""
        *ancestors, name = lineage
        if name in ancestors:
            raise BadInput(f"{self._places[name]}: its conversations start each other in a circle")
        if max(len(self.calls), self._agents) > _MAX_CALLS:
            raise BadInput(f"{self._places[lineage[0]]}: its session has over {_MAX_CALLS:,} requests")
        conversation, agent = self._conversations[name], self._agents
        self._agents += 1
        self.reached.add(name)
        for child in conversation.pre_session_spawns:
            self._add([*lineage, child], after, None, pause_ms)
        for each in conversation.all_rounds() if conversation.spawns or conversation.rounds else ():
            pause_ms += (conversation.think_time_ms or 0.0) if each.think_time_ms is None else each.think_time_ms
            after = [end for child in each.spawns for end in self._add([*lineage, child], after, None, pause_ms)]
            pause_ms = 0.0
        joins: dict[int, list[int]] = {}  # by the turn that waits
        is_isolated = conversation.context_mode == "message_array_with_responses"  # each turn has its whole history
        for number, turn in enumerate(conversation.turns):
            self.calls.append(Call(agent, sorted({*after, *joins.pop(number, ())}), None if is_isolated else history))
            self.turns.append(turn)
            self.pauses_ms.append(turn.delay + (0.0 if number else pause_ms))
            history = len(self.calls) - 1
            after = [history]
            for child, is_fork, join_at in _branches(turn):
                ends = self._add([*lineage, child], after, history if is_fork else None, 0.0)
                joins.setdefault(-1 if is_fork else max(join_at or 0, number + 1), []).extend(ends)
        return [*after, *(end for ends in joins.values() for end in ends)]
