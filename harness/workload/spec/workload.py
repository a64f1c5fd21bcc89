"""A workload file's content."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, PlainSerializer, PlainValidator, model_validator

from cbench.harness.credentials import credentials_in
from cbench.harness.errors import BadInput
from cbench.harness.workload.requests import PROMPT_FIELDS, extra_body_problem
from cbench.harness.workload.spec.distributions import Arrival, Distribution, Length
from cbench.harness.workload.spec.images import Images
from cbench.harness.workload.spec.rates import TimeUnit
from cbench.harness.workload.spec.slo import Slo
from cbench.harness.workload.spec.units import (
    Count,
    Duration,
    Fraction,
    Positive,
    Rate,
    Relative,
    Seconds,
    SpecModel,
    TokenCount,
    Whole,
    format_duration,
    parse_fraction,
    parse_seconds,
)

FORMAT_VERSION = 1
FIXED_LENGTHS = "fixed-lengths"  # the name of a workload that --input-len and the like give
DEFAULT_CLASS = "default"

Name = Annotated[str, Field(min_length=1, max_length=200, coerce_numbers_to_str=True)]


class Cancel(SpecModel):
    share: Fraction = Field(1.0, description="The fraction of requests whose user gives up.")
    after: Duration | None = Field(None, description="From the send.")
    after_tokens: TokenCount | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.after or self.after_tokens):
            raise ValueError("needs after, like 2s, or after_tokens")
        return self


class Prefix(SpecModel):
    tokens: TokenCount = Field(description="Shared tokens, which come before prompt_tokens.")
    groups: Count = Field(1, description="How many different prefixes there are.")
    name: Name | None = Field(None, description="Classes whose prefixes have the same name share them.")


def _parse_pause(value: object) -> float | dict[float, float]:
    if not isinstance(value, dict):
        return parse_seconds(value)
    quantiles = {parse_fraction(share): parse_seconds(pause) for share, pause in value.items()}
    pauses = [pause for _, pause in sorted(quantiles.items())]
    if not {0, 1} <= set(quantiles) or pauses != sorted(pauses):
        raise ValueError("quantiles must run from 0 to 1 and never fall, like {0: 1s, 0.5: 8s, 1: 10m}")
    return quantiles


def _format_pause(pause: float | dict[float, float]) -> object:
    return {k: format_duration(v) for k, v in pause.items()} if isinstance(pause, dict) else format_duration(pause)


Pause = Annotated[
    float | dict[float, float],
    PlainValidator(_parse_pause, json_schema_input_type=Seconds | dict[str, Seconds]),
    PlainSerializer(_format_pause),
]


class Subagents(SpecModel):
    """Each has a context of its own. What is not given here is as in the class."""

    share: Fraction = Field(1.0, description="The fraction of turns that start sub-agents.")
    count: Length = Field(1, validate_default=True, description="How many such a turn starts. They run at once.")
    turns: Length = Field(1, validate_default=True, description="The requests of each.")
    prefix: TokenCount | None = Field(None, description="Tokens that all sub-agents share, in place of the class's.")
    first_prompt_tokens: Length | None = None
    prompt_tokens: Length | None = None
    output_tokens: Length | None = None
    think: Pause | None = None


class Turns(SpecModel):
    count: Length
    think: Pause = Field(0.0, description="The pause between a response and the next turn: its mean, or quantiles.")
    think_cv: float = Field(0.0, ge=0, le=30, description="0 is a fixed pause, and 1 an exponential one.")
    first_prompt_tokens: Length | None = Field(None, description="The first turn's, in place of prompt_tokens.")
    subagents: Subagents | None = None
    compact_at: TokenCount | None = Field(None, description="A context that would pass this begins again.")
    compact_to: TokenCount | None = Field(
        None, description="The summary that it begins with. Default: a tenth of that."
    )
    edited: Fraction = Field(0.0, description="The fraction of turns whose history has changed, so no cache has it.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.compact_to and self.compact_to >= (self.compact_at or 0):
            raise ValueError("compact_to needs a larger compact_at")
        return self

    def without_pauses(self) -> "Turns":
        """And with one sub-agent at a time."""
        one = Distribution(dist="fixed", value=1)
        subagents = self.subagents and self.subagents.model_copy(update={"think": 0.0, "count": one})
        return self.model_copy(update={"think": 0.0, "subagents": subagents})


class Columns(SpecModel):
    timestamp: Name | None = None
    input_length: Name | None = None
    output_length: Name | None = None
    prompt: Name | None = None
    session: Name | None = Field(None, description="Rows with the same value are the turns of one session.")
    cached_tokens: Name | None = Field(None, description="So much of the row's prompt repeats an earlier one.")


class TraceConfig(SpecModel):
    section: ClassVar[str] = "trace"  # how messages name the place of its keys

    path: str = Field(min_length=1, description="Relative to the workload file.")
    time_unit: TimeUnit | None = None
    day_first: bool | None = Field(None, description="Whether 03/04/2025 is the third of April.")
    columns: Columns | None = Field(None, description="The file's names for the columns.")
    start: Seconds | None = Field(None, description="The window's start, from the first row.")
    end: Duration | None = None
    speed: float | None = Field(None, ge=1e-6, le=1e6, description="2 replays twice as fast.")
    rate: Rate | None = Field(None, description="Sets the speed so that this is the mean rate.")
    spread: bool = Field(False, description="Spread arrivals that share a coarse tick over that tick.")
    scale_prompt: Positive | None = None
    scale_output: Positive | None = None
    max_prompt: TokenCount | None = None
    max_output: TokenCount | None = None
    max_think: Seconds | None = Field(None, description="A session's longer pauses are cut to this.")
    block_tokens: TokenCount | None = Field(None, description="Tokens for each of hash_ids.")
    decimal: Literal[".", ","] | None = Field(None, description="The decimal mark, where 128.000 is ambiguous.")
    conversation: Literal["first", "whole"] | None = Field(
        None, description="Send a conversation's first user message, or all of it. Default: first for ShareGPT only."
    )
    shuffle: bool = Field(True, description="For prompts: false sends them in the file's order.")
    vllm_dataset: Literal["sharegpt", "custom"] | None = Field(
        None, description="For prompts: choose rows as vllm bench serve does, and send them with no cache buster."
    )
    verbatim: bool = Field(False, description="Send each row as it is written, but for streaming.")
    tokenizer: str | None = Field(
        None, description="Counts the tokens of real prompts: a hub name or a tokenizer.json."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.speed and self.rate:
            raise ValueError("takes speed or rate, not both")
        if self.end and self.end <= (self.start or 0):
            raise ValueError("end must come after start")
        if self.verbatim and self.vllm_dataset:
            raise ValueError("takes verbatim or vllm_dataset, not both")
        return self


def _shorthand(key: str, short: Any, full: Any) -> BeforeValidator:
    def expand(value: Any) -> Any:
        return {key: value} if isinstance(value, str | int | float) else value

    return BeforeValidator(expand, json_schema_input_type=short | full)


TraceFile = Annotated[TraceConfig, _shorthand("path", str, TraceConfig)]


def _none_for_its_name(value: object) -> object:
    """YAML reads `none` as text, and `--slo none` teaches that spelling."""
    return None if isinstance(value, str) and value.strip().lower() == "none" else value


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _without_credentials(value: Any) -> Any:
    for name, _ in credentials_in(value):
        raise ValueError(f"{name[:40]} is a secret, and a workload is stored with its results; give it in --extra-body")
    return value


def _check_extra_body(fields: dict[str, Any]) -> dict[str, Any]:
    if problem := extra_body_problem(fields, (*PROMPT_FIELDS.values(), "max_output_tokens")):
        raise ValueError(problem)
    return _without_credentials(fields)


def _file_or(kind: type, example: str) -> PlainValidator:
    def check(value: Any) -> Any:
        if not (isinstance(value, str | kind) and value):
            raise ValueError(f"must be the path of a JSON file, or like {example}")
        return _without_credentials(value)

    return PlainValidator(check, json_schema_input_type=str | kind)


_Models = Annotated[list[Name], Field(min_length=1, max_length=10_000), BeforeValidator(_as_list, str | list[str])]
_ExtraBody = Annotated[dict[str, JsonValue], AfterValidator(_check_extra_body)]
_Tools = Annotated[Any, _file_or(list, "[{name: search, parameters: {type: object}}]")]
_JsonSchema = Annotated[Any, _file_or(dict, "{type: object, properties: {city: {type: string}}}")]
_NOT_WITH_VERBATIM = ("prompt_tokens", "prefix", "turns", "tools", "json_schema", "images")


class Traffic(SpecModel):
    """What a class has. At the top of a file these describe the only class, or are defaults for every class."""

    arrival: Arrival | None = None
    prompt_tokens: Length | None = None
    output_tokens: Length | None = None
    trace: TraceFile | None = Field(None, description="Replay a trace. With arrival, only its lengths are used.")
    lengths: TraceFile | None = Field(None, description="Draw both lengths in pairs from a trace's rows.")
    prompts: TraceFile | None = Field(None, description="Real prompts, from JSON Lines or ShareGPT.")
    add_chat_template: bool | None = Field(None, description="The server's template comes on top of prompt_tokens.")
    slo: Annotated[Slo | None, BeforeValidator(_none_for_its_name, Slo | Literal["none"] | None)] = None
    tenant: Name | None = None
    priority: Annotated[Whole, Field(ge=-1_000_000, le=1_000_000)] | None = Field(None, description="Lower goes first.")
    deadline: Duration | None = Field(None, description="When the last token is due, from the arrival.")
    cancel: Cancel | None = None
    prefix: Annotated[Prefix, _shorthand("tokens", int, Prefix)] | None = None
    turns: Annotated[Turns, _shorthand("count", int, Turns)] | None = None
    model: _Models | None = Field(None, description="A served model or LoRA adapter. Of several, a session takes one.")
    model_order: Literal["random", "round-robin"] | None = Field(None, description="Default: random.")
    extra_body: _ExtraBody | None = Field(None, description="Fields for each request; null removes one.")
    tools: _Tools | None = Field(None, description="Tool definitions in any API's form, or a JSON file of them.")
    tool_choice: Name | None = Field(None, description="auto, required, none, or a tool's name.")
    json_schema: _JsonSchema | None = Field(None, description="What responses must follow, or a JSON file of it.")
    images: Images | None = Field(None, description="Generated images, which come on top of prompt_tokens.")
    batch_size: Annotated[Whole, Field(ge=1, le=2048)] | None = Field(
        None, description="For embeddings: the inputs of a request, each of prompt_tokens."
    )
    reasoning: Fraction | None = Field(
        None, description="For a simulation: the fraction of each response that comes before its answer."
    )

    @property
    def rows(self) -> TraceConfig | None:
        return self.trace or self.lengths or self.prompts

    @property
    def is_verbatim(self) -> bool:
        return any(file and file.verbatim for file in (self.trace, self.prompts))

    @property
    def has_relative_rate(self) -> bool:
        if self.arrival:
            return self.arrival.is_relative
        return self.trace is not None and isinstance(self.trace.rate, Relative)

    @property
    def has_relative_limits(self) -> bool:
        return self.slo is not None and any(isinstance(limit, Relative) for limit in self.slo.all_limits.values())

    def absolute_rates(self, saturated: float) -> dict[str, object]:
        """The keys that change once the saturated rate is known."""
        if self.arrival and self.arrival.is_relative:
            return {"arrival": self.arrival.scaled(saturated)}
        if self.trace and isinstance(self.trace.rate, Relative):
            rate = float(f"{self.trace.rate.factor * saturated:.6g}")
            return {"trace": self.trace.model_copy(update={"rate": rate})}
        return {}

    def problem(self) -> str | None:
        sources = [key for key in ("trace", "lengths", "prompts") if getattr(self, key)]
        if len(sources) > 1:
            return f"{sources[0]} and {sources[1]} both give the lengths; keep one"
        if not self.arrival and not self.trace:
            return "arrival is missing; add one like `arrival: {process: poisson, rate: 4}`, or a trace"
        if self.prompts and self.prompt_tokens:
            return "prompt_tokens does not apply to real prompts; remove it"
        for key in ("prompt_tokens", "output_tokens"):
            if not sources and not getattr(self, key):
                return f"{key} is missing; add a length like `{key}: 128`"
        if self.is_verbatim and (given := [key for key in _NOT_WITH_VERBATIM if getattr(self, key)]):
            return f"{given[0]} would change rows that are sent verbatim; remove one or the other"
        if self.tool_choice and not self.tools:
            return "tool_choice needs tools"
        if self.batch_size and (self.prompts or self.trace or self.prefix or self.turns):
            return "batch_size is for synthetic prompts with no prefix or turns; a verbatim row can hold its own batch"
        return None


class TrafficClass(Traffic):
    name: Name
    requests: Count | None = Field(None, description="At most this many requests of this class.")


class Workload(Traffic):
    format_version: Whole = FORMAT_VERSION
    name: Name = "workload"
    seed: Annotated[Whole, Field(ge=0)] = 0
    duration: Duration | None = Field(None, description="Arrivals end here, or at requests if that comes first.")
    requests: Count | None = None
    min_requests: Count | None = Field(None, description="Extends the duration until this many have arrived.")
    # None marks a stored workload from before this key. It repeats its schedule until it is given another rate.
    exact_rate: bool | None = Field(True, description="Scale random gaps so that the run offers exactly its rate.")
    warmup: Seconds | None = Field(None, description="Extra load before the measured part.")
    start: Literal["empty", "steady"] | None = Field(
        None, description="steady begins with sessions under way and warm caches. Default: empty, except in a search."
    )
    max_concurrency: Count | None = Field(None, description="One cap for all the classes that have none.")
    classes: list[TrafficClass] | None = Field(None, min_length=1, max_length=1000)
    engine: dict[str, Any] = Field({}, description="Defaults for the engine options.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.format_version > FORMAT_VERSION:
            raise ValueError(
                f"format_version is {self.format_version}, and this cbench reads {FORMAT_VERSION}; upgrade"
            )
        classes = self.all_classes()
        names = [traffic.name for traffic in classes]
        for index, traffic in enumerate(classes):
            where = f"classes.{index}: " if self.classes else ""
            problem = traffic.problem()
            if problem:
                raise ValueError(where + problem)
            if names.index(traffic.name) < index:
                raise ValueError(f"{where}the name {traffic.name} is used twice; give each class a different one")
            if self.requests or traffic.requests or traffic.trace:
                continue
            if traffic.arrival and traffic.arrival.process == "offline":
                raise ValueError(f"{where}offline arrivals need a count; add one like `requests: 500`")
            if not (self.duration or self.has_curve):
                raise ValueError("nothing ends the arrivals; add `duration: 60s` or `requests: 500`")
        return self

    @property
    def title(self) -> str:
        """What a reader would call it. One that is made of options alone is called by its lengths."""
        prompt, output = (length and length.value for length in (self.prompt_tokens, self.output_tokens))
        if self.name != FIXED_LENGTHS or self.classes or not (prompt and output):
            return "synthetic" if self.name == FIXED_LENGTHS else self.name
        return f"{prompt:,} in, {output:,} out"

    def all_classes(self) -> list[TrafficClass]:
        """With the defaults from the top of the file filled in."""
        defaults = {key: value for key, value in self if key in Traffic.model_fields and value is not None}
        return [
            traffic.model_copy(update={key: defaults[key] for key in defaults.keys() - traffic.model_fields_set})
            for traffic in self.classes or [TrafficClass(name=DEFAULT_CLASS)]
        ]

    def with_classes(self, change: Callable[[TrafficClass], Mapping[str, object]]) -> "Workload":
        """A copy in which each class has the keys that `change` gives for it."""
        changes = [change(traffic) for traffic in self.all_classes()]
        if not self.classes:
            return self.model_copy(update=changes[0])
        classes = [traffic.model_copy(update=keys) for traffic, keys in zip(self.classes, changes, strict=True)]
        replaced = set.intersection(*map(set, changes))
        return self.model_copy(update=dict.fromkeys(replaced) | {"classes": classes})

    @property
    def curve_arrival(self) -> Arrival | None:
        """Of the first class that has a curve."""
        return next((c.arrival for c in self.all_classes() if c.arrival and c.arrival.rates), None)

    @property
    def has_curve(self) -> bool:
        return self.curve_arrival is not None

    def ending_with_curves(self) -> "Workload":
        """With the longest curve's span as its duration, unless another class has a reason to go on."""
        if not self.has_curve:
            return self
        classes = self.all_classes()
        curves = [traffic.arrival and traffic.arrival.curve for traffic in classes]
        others = [traffic for traffic, curve in zip(classes, curves, strict=True) if not curve]
        if others and (self.duration or self.requests or all(c.requests or c.trace for c in others)):
            return self
        span_s = max(curve.span_s for curve in curves if curve)
        return self.model_copy(update={"duration": min(self.duration or span_s, span_s)})

    @property
    def has_slo(self) -> bool:
        return any(traffic.slo for traffic in self.all_classes())

    @property
    def has_relative_rate(self) -> bool:
        return any(traffic.has_relative_rate for traffic in self.all_classes())

    @property
    def has_relative_limits(self) -> bool:
        return any(traffic.has_relative_limits for traffic in self.all_classes())

    @property
    def total_rate(self) -> float:
        """Arrivals a second, over the classes that declare a number."""
        rates = (c.arrival.mean_rate if c.arrival else c.trace and c.trace.rate for c in self.all_classes())
        return float(f"{sum(rate for rate in rates if isinstance(rate, float)):.6g}")

    def at_rate(self, rate: float | Relative) -> "Workload":
        """Classes keep their proportions. Those with no rate stay as they are, unless no class has one."""
        if self.exact_rate is None:
            return self.model_copy(update={"exact_rate": True}).at_rate(rate)
        classes = self.all_classes()
        if len(classes) == 1 and not (classes[0].arrival and classes[0].arrival.has_rate):
            return self.with_classes(lambda traffic: _with_rate(traffic, rate))
        rated = [traffic.arrival for traffic in classes if traffic.arrival and traffic.arrival.has_rate]
        if len({arrival.is_relative for arrival in rated}) != 1 or any(not traffic.arrival for traffic in classes):
            raise BadInput(
                "one rate can be split only among classes whose arrivals have rates, all absolute or all relative; "
                "set each like --set classes.0.arrival.rate=4"
            )
        relative = isinstance(rate, Relative)
        factor = (rate.factor if isinstance(rate, Relative) else rate) / sum(arrival.mean_rate for arrival in rated)
        return self.with_classes(lambda c: {"arrival": c.arrival and c.arrival.scaled(factor, relative=relative)})

    def at_concurrency(self, concurrency: int) -> "Workload":
        """A closed loop of so many users, with the same requests."""
        if len(self.all_classes()) > 1:
            raise BadInput(
                f"{self.name} has several classes, so one concurrency cannot describe it; "
                "set each like --set classes.0.arrival.concurrency=8, or cap them all with --set max_concurrency=8"
            )

        def closed_loop(traffic: TrafficClass) -> dict[str, object]:
            arrival = Arrival(process="closed", concurrency=concurrency)
            think = traffic.arrival.think if traffic.arrival else None
            return {"arrival": arrival.model_copy(update={"think": think}) if think else arrival}

        return self.with_classes(closed_loop)


def _with_rate(traffic: TrafficClass, rate: float | Relative) -> dict[str, object]:
    if traffic.trace and not traffic.arrival:
        return {"trace": traffic.trace.model_copy(update={"rate": rate, "speed": None})}
    cap = traffic.arrival and traffic.arrival.max_concurrency
    return {"arrival": Arrival(rate=1, max_concurrency=cap).model_copy(update={"rate": rate})}
