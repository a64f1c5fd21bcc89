"""The records that every target returns. Times are seconds from the start of the measured part.

Journals hold these as arrays, so a new field goes last and has a default.
"""

from collections.abc import Sequence
from typing import Any, Literal, get_args

from msgspec import Struct

from cbench.engine.core.description import ReplicaLife
from cbench.harness.workload.schedule.request import WorkloadRequest

Outcome = Literal["ok", "error", "timeout", "rejected", "cancelled", "unfinished"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)

# Values of `code` that the client sets. Any other comes from the server.
UNREACHABLE, BROKEN, CLIENT_FAULT = "unreachable", "connection_broken", "client_fault"
TOOL_CALLS = ("tool_calls", "function_call", "tool_use")  # the finish reasons of a response that calls a tool


class ServerStats(Struct, gc=False, omit_defaults=True):
    """Per-request statistics that the bundled or simulated engine reports."""

    queue_s: float | None = None
    preemptions: int | None = None
    preempted_s: float | None = None
    longest_wait_s: float | None = None
    recomputed_tokens: int | None = None
    cached_tokens: int | None = None
    cancel_to_release_s: float | None = None
    # Seconds after its arrival at the engine, one for each preemption. A request that never resumed has fewer resumes.
    preempted_at_s: tuple[float, ...] = ()
    resumed_at_s: tuple[float, ...] = ()
    offloaded_tokens: int | None = None  # those of the cached tokens that came from host memory
    load_s: float | None = None  # the part of its queue time that it waited for them
    rank: int | None = None  # of a replica that has data-parallel ranks
    # With a prefill pool. `queue_s` and `cached_tokens` are then that pool's, and `replica` is in the decode pool.
    prefill_replica: int | None = None
    prefill_rank: int | None = None
    prefilled_s: float | None = None  # after its arrival
    decode_queue_s: float | None = None  # from then until its first token, but for the transfer
    transfer_s: float | None = None
    transferred_bytes: int | None = None


class Record(Struct, array_like=True, gc=False):
    traffic_class: str
    index: int
    turn: int
    scheduled_s: float
    due_s: float  # later than scheduled_s if max_concurrency held it back
    asked_prompt_tokens: int | None  # None for a real prompt
    asked_output_tokens: int  # 0 for a request with no limit
    outcome: Outcome = "unfinished"
    error: str | None = None
    code: str | None = None
    begun_s: float | None = None  # when the client started on it, before opening a connection
    sent_s: float | None = None
    first_answer_s: float | None = None  # the first token that is not reasoning
    ended_s: float | None = None
    prompt_tokens: int | None = None
    output_tokens: int = 0
    counted_by: Literal["server", "tokenizer", "events"] = "events"
    finish_reason: str | None = None
    reply_digest: str | None = None
    request_id: str | None = None
    replica: int = 0
    event_times: bytes = b""  # float64
    event_tokens: bytes = b""  # int32
    server_stats: ServerStats | None = None
    text: str | None = None  # kept only until a tokenizer has counted it
    buffered: bool = False  # its tokens arrived together, so it has no TPOT and no ITL
    resent: bool = False  # a reused connection closed with no response, and the request was sent again
    hidden_reasoning_tokens: int = 0  # in the server's usage, but not streamed
    session: int | None = None  # within its class
    session_turns: int | None = None  # of the whole session, of which the run may have sent only some
    agent: int = 0  # a sub-agent's number within its session
    pieces: bytes = b""  # what its prompt shares with others, where requests share prefixes
    model: str | None = None  # if the workload names it
    # A long simulation keeps only the first and the last event of most requests. Those have their longest gap here.
    thinned_max_itl_s: float | None = None


def record_for(request: WorkloadRequest, earlier_tokens: int = 0) -> Record:
    stream = request.stream
    asked = request.prompt_tokens + (request.prefix_tokens if request.begins_context else earlier_tokens)
    key = (stream.name, request.index, request.turn)
    record = Record(*key, request.scheduled_s, request.due_s, None if stream.texts else asked, request.output_tokens)
    record.session, record.session_turns = request.named_session or (None, None)
    record.agent, record.model = request.agent, request.model
    return record


class FleetRecord(Struct):
    lives: list[ReplicaLife] = []  # if they came and went
    step_sample_s: float = 0.0  # a long run keeps the step that is under way at each multiple of this

    def lives_in(self, pool: str) -> list[ReplicaLife]:
        return [life for life in self.lives if life.is_prefill == (pool == "prefill")]


class RecordBatch(Struct, omit_defaults=True):
    """What has happened since the last batch."""

    now_s: float
    records: list[Record] = []
    begun: list[Record] = []  # still in flight; placeholders until their final records arrive
    steps: dict[str, Sequence[Any]] = {}  # the step log, by column
    samples: list[dict[str, float]] = []  # of the server's metrics
    abandoned: dict[str, ServerStats] = {}  # by request_id: a response cannot carry these after a disconnect
    loop_lag_s: list[float] = []
    in_flight: int | None = None
    heard_s: float | None = None  # when the server last sent a byte
    step_table: bytes = b""  # in place of `steps`, as an Arrow stream, since a simulation has so many
    discard_engine_data: bool = False  # the steps and samples so far proved not to be those of one known engine
    unmeasured: list[Record] = []  # those of the warm-up that have pieces, since they fill the caches too
    fleet: FleetRecord | None = None  # in a simulation's last batch
