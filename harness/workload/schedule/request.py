"""One request of a schedule, and the state of the call tree that it belongs to."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from cbench.harness.credentials import credentials_in
from cbench.harness.workload.call_tree import CallTree
from cbench.harness.workload.requests import VerbatimRequest
from cbench.harness.workload.schedule.schedule import RequestStream
from cbench.harness.workload.traces.rows import Conversation


class OpenTree:
    """A session whose requests wait for sets of others. They go by their places in the session, which are `turns`."""

    def __init__(self, tree: CallTree, first_row: int, turns: list[int]) -> None:
        self.followers: dict[int, list[int]] = {turn: [] for turn in turns}
        self.num_waits: Counter[int] = Counter()  # for requests that have not ended
        self.heirs: Counter[int] = Counter()  # the requests to come that continue each one's context
        self.histories: dict[int, Any] = {}  # of those that have ended and still have heirs
        for turn in turns:
            for other in (turn - back for back in tree.waits_of(first_row + turn)):
                if other in self.followers:
                    self.followers[other].append(turn)
                    self.num_waits[turn] += 1
            if back := int(tree.continues[first_row + turn]):
                self.heirs[turn - back] += 1
        self.num_left = len(turns)

    def end(self, turn: int, history: Any) -> list[int]:
        """Returns the requests that now wait for nothing."""
        self.num_left -= 1
        self.num_waits.subtract(self.followers[turn])
        if self.heirs[turn]:
            self.histories[turn] = history
        return [follower for follower in self.followers[turn] if not self.num_waits[follower]]

    def inherit(self, turn: int) -> Any:
        self.heirs[turn] -= 1
        return self.histories.get(turn) if self.heirs[turn] else self.histories.pop(turn, None)


@dataclass(slots=True, eq=False)
class WorkloadRequest:
    stream: RequestStream
    session: int
    turn: int
    turns: int
    index: int  # within its class: the same request has the same index in every run of a schedule
    scheduled_s: float
    due_s: float  # later than scheduled_s if a concurrency limit held it back
    measured: bool
    history: Any = None  # the earlier turns, in whatever form the target keeps them
    tree: OpenTree | None = None
    primed_tokens: int = 0  # if it only warms a cache, with so much of its prompt

    @property
    def row(self) -> int:
        return self.index % len(self.stream.prompt_tokens)

    @property
    def prompt_tokens(self) -> int:
        return self.primed_tokens or int(self.stream.prompt_tokens[self.row])

    @property
    def output_tokens(self) -> int:
        return 1 if self.primed_tokens else int(self.stream.output_tokens[self.row])

    @property
    def messages(self) -> Conversation | None:
        return self.stream.messages[self.row] if self.stream.messages else None

    @property
    def verbatim(self) -> VerbatimRequest | None:
        return self.stream.verbatim[self.row] if self.stream.verbatim else None

    @property
    def max_tokens(self) -> int | None:
        """What it asks for. Only a verbatim row can have no limit."""
        return self.verbatim.max_tokens if self.verbatim and self.stream.keeps_limits else self.output_tokens

    @property
    def model(self) -> str | None:
        """None leaves it to the target."""
        if self.stream.extras.models:
            return self.stream.extras.model_of((self.named_session or (self.session,))[0])
        return self.verbatim and self.verbatim.model

    @property
    def secrets(self) -> tuple[str, ...]:
        """The keys in its body, which a server's error may echo."""
        if self.verbatim:
            return self.verbatim.secrets
        return tuple(secret for _, secret in credentials_in(list(self.stream.extras.tools)))

    @property
    def cancels(self) -> bool:
        return self.stream.cancels is not None and bool(self.stream.cancels[self.row]) and not self.primed_tokens

    @property
    def named_session(self) -> tuple[int, int] | None:
        """Its session, and how many turns that has in all. None in a class that has no sessions."""
        if labels := self.stream.session_labels:
            return int(labels.ids[self.row]), int(labels.turns[self.row])
        return None if self.stream.session_starts is None else (self.session, self.turns)

    @property
    def agent(self) -> int:
        return int(self.stream.tree.agents[self.row]) if self.stream.tree else 0

    @property
    def begins_context(self) -> bool:
        """Whether its prompt begins with the shared prefix, and not with an earlier request."""
        stream = self.stream
        if stream.segments:
            return True
        return not (stream.tree.continues[self.row] if stream.tree else self.turn)

    @property
    def prefix_tokens(self) -> int:
        own = self.stream.subagent_prefix_tokens
        return own if own is not None and self.agent else self.stream.prefix_tokens

    @property
    def has_heir(self) -> bool:
        """Whether a later request begins with this one's prompt and response."""
        if self.primed_tokens or not self.stream.adds_history:
            return False
        return bool(self.tree.heirs[self.turn]) if self.tree else self.turn + 1 < self.turns
