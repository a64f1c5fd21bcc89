"""Small requests before the load, which find the request format that a server accepts or say why there is none."""

import re
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from cbench.harness.client.http.address import Address
from cbench.harness.client.http.fetch import run_async
from cbench.harness.client.load.driver import Driver, Job
from cbench.harness.client.options import ClientOptions
from cbench.harness.client.protocol.bodies import RequestFormat
from cbench.harness.client.protocol.dialects import DIALECTS
from cbench.harness.client.protocol.response import Response
from cbench.harness.client.protocol.words import single_token_words
from cbench.harness.client.server.detect import Server
from cbench.harness.errors import CbenchError
from cbench.harness.results.records import UNREACHABLE, Record
from cbench.harness.workload.requests import IMAGES, NO_EXTRAS, ROUTES, SCHEMA, TOOLS, Api, Extras
from cbench.harness.workload.schedule.prompts import ordinary_ids
from cbench.harness.workload.schedule.schedule import RequestStream, Schedule

_MAX_WAIT_S = 30.0
_MAX_CLASS_TRIALS = 20  # of classes, and of models that the server does not list
_DEFAULT_VOCAB = 32_000
_OUTPUT_TOKENS, _REASONING_OUTPUT_TOKENS = 2, 16  # OpenAI's reasoning models refuse fewer than 16
_MAX_COMPLETIONS_TEMPLATE_TOKENS = 256  # more on that route is a gateway's doing, and is reported, not hidden
_NO_ROUTE, _BAD_FIELD = (404, 405, 501), (400, 422)
_TOO_LONG = re.compile(r"context|too long|too large|too many tokens|maximum.*(length|tokens)|exceed|must be <=", re.I)
_TOO_FEW_OUTPUT_TOKENS = re.compile(
    r"max_\w*tokens.*(minimum|at least|>=|limit was reached|\b16\b)|\b16\b.*tokens", re.I
)


@dataclass(frozen=True)
class Trial:
    request_format: RequestFormat
    status: int | None
    record: Record
    response: Response

    @property
    def is_refused(self) -> bool:
        """A server that is busy or failing has not refused the request's format."""
        return self.status == 501 or (
            self.status is not None and self.status < 500 and self.status not in (200, 408, 429)
        )

    @property
    def message(self) -> str:
        return self.record.error or ""

    @property
    def added_tokens(self) -> int:
        """How much longer the server found the prompt than it was meant to be."""
        return max((self.record.prompt_tokens or 0) - (self.record.asked_prompt_tokens or 0), 0)


@dataclass(frozen=True)
class Negotiated:
    request_format: RequestFormat
    preferred: RequestFormat  # the format that was tried first
    trial: Trial
    template_tokens: int  # what the server adds to every text prompt
    ignored: list[str]  # the features that the server accepts and does not act on
    unlisted: list[str]  # the models that it accepts, though its list lacks them


class _Send(Protocol):
    def __call__(self, request_format: RequestFormat, prompt_tokens: int, extras: Extras = ...) -> Trial: ...


def send_trial(
    address: Address,
    request_format: RequestFormat,
    prompt_tokens: int,
    output_tokens: int = _OUTPUT_TOKENS,
    priority: int | None = None,
    extras: Extras = NO_EXTRAS,
) -> Trial:
    lengths = np.array([prompt_tokens * extras.batch_size]), np.array([output_tokens])
    stream = RequestStream("trial", *lengths, np.zeros(1), priority=priority, extras=extras)

    async def send() -> Trial:
        driver = Driver(Job(Schedule([stream], None), [address], request_format, secrets.token_hex(4)), lambda _: None)
        await driver.run(time.monotonic())
        exchange = driver.last_exchange
        assert exchange
        return Trial(request_format, exchange.status, exchange.record, exchange.response)

    return run_async(send())


def negotiate(server: Server, options: ClientOptions, schedule: Schedule, tokenizer: Callable[[], Any]) -> Negotiated:
    """Chooses the first format that the server does not refuse. `tokenizer` is called only if text is needed."""
    address, prompt_tokens = server.addresses[0], int(schedule.input_tokens().min())
    priority = next((stream.priority for stream in schedule.streams if stream.priority), None)

    def send(request_format: RequestFormat, prompt_tokens: int, extras: Extras = NO_EXTRAS) -> Trial:
        brief = replace(request_format, timeout_s=min(request_format.timeout_s, _MAX_WAIT_S))
        trial = send_trial(address, brief, prompt_tokens, _OUTPUT_TOKENS, priority, extras)
        if trial.status in _BAD_FIELD and _TOO_FEW_OUTPUT_TOKENS.search(trial.message):
            trial = send_trial(address, brief, prompt_tokens, _REASONING_OUTPUT_TOKENS, priority, extras)
        if trial.record.code == UNREACHABLE:
            raise CbenchError(f"{address}: {trial.message}; check that the server is up")
        return replace(trial, request_format=request_format)

    trial = _first_accepted(server, _candidates(server, options, schedule, tokenizer), send, prompt_tokens)
    named = dict.fromkeys(model for stream in schedule.measured for model in stream.models)
    unlisted = [name for name in named if name not in (*server.models, server.model)][:_MAX_CLASS_TRIALS]
    unlisted = [] if "model" in options.extra_body else unlisted
    ignored = _try_classes(server, schedule, unlisted, trial, send, prompt_tokens)
    chosen, template_tokens = trial.request_format, 0
    if not chosen.token_ids:
        template_tokens = trial.added_tokens
        if template_tokens > 1:  # a template adds as much to a single word; words that split into tokens do not
            single_word = send(chosen, 1)
            if single_word.record.prompt_tokens:
                template_tokens = min(template_tokens, single_word.added_tokens)
        if chosen.api != "completions" or template_tokens <= _MAX_COMPLETIONS_TEMPLATE_TOKENS:
            chosen = replace(chosen, template_tokens=template_tokens)
    lacks_event_counts = trial.record.outcome == "ok" and not trial.response.has_event_counts
    # A router may strip continuous_usage_stats.
    if lacks_event_counts and chosen.dialect.return_token_ids and chosen.api in ("completions", "chat"):
        with_ids = replace(chosen, return_token_ids=True)
        if send(with_ids, 1).response.token_ids:
            chosen = with_ids
    if trial.record.counted_by == "events" and tokenizer():
        chosen = replace(chosen, keep_text=True)
    return Negotiated(
        chosen,
        next(_candidates(server, options, schedule, tokenizer)),
        trial,
        template_tokens,
        ignored,
        unlisted * bool(server.models),
    )


def _try_classes(
    server: Server, schedule: Schedule, unlisted: list[str], plain: Trial, send: _Send, prompt_tokens: int
) -> list[str]:
    """Ends the command if what a class adds is refused. A listed adapter is not tried, since that would load it."""
    ignored, plain_tokens = list[str](), plain.record.prompt_tokens

    def accepted(extras: Extras, what: str) -> Trial:
        trial = send(plain.request_format, prompt_tokens, extras)
        # llama.cpp answers 500 to what it was not started for. That differs from a failure in that it comes again.
        may_refuse = trial.status == 500 and plain.record.outcome == "ok" and extras.features
        if trial.is_refused or (may_refuse and send(plain.request_format, prompt_tokens, extras).status == 500):
            hint = _hint(server, trial, prompt_tokens, extras)
            raise CbenchError(f"{server.addresses[0]} refused {what}. {trial.message}" + (f"\n{hint}" if hint else ""))
        return trial

    for model in unlisted:
        accepted(Extras(models=(model,)), f"the model {model[:200]}")
    streams = [s for s in schedule.measured if s.extras.features or s.extras.extra_body or s.extras.batch_size > 1]
    for stream in streams[:_MAX_CLASS_TRIALS]:
        extras = replace(stream.extras, image_counts=(stream.extras.image_counts[1],) * 2)
        trial = accepted(extras, f"a trial request{f' of the class {stream.name}' * (len(schedule.measured) > 1)}")
        if trial.record.outcome != "ok":
            continue
        tokens, start = trial.record.prompt_tokens, bytes(trial.response.text).lstrip()[:1]
        if tokens and plain_tokens and tokens <= plain_tokens and extras.tool_choice in (None, "auto"):
            ignored += [name for name in extras.features if name in (TOOLS, IMAGES)]
        wants_object = extras.json_schema and extras.json_schema["schema"].get("type") == "object" and not extras.tools
        if wants_object and start not in (b"", b"{", b"<"):  # a tag may begin the reasoning
            ignored.append(SCHEMA)
    return list(dict.fromkeys(ignored))


def _candidates(
    server: Server, options: ClientOptions, schedule: Schedule, tokenizer: Callable[[], Any]
) -> Iterator[RequestFormat]:
    """From the most exact to the plainest."""
    dialect, address = server.dialect, server.addresses[0]
    apis: tuple[Api, ...] = dialect.apis
    if address.api:
        apis = (address.api,)
    elif any(stream.features for stream in schedule.streams) and "chat" in apis:
        apis = ("chat",)
    elif (schedule.has_conversations or address.is_azure) and "chat" in apis:
        apis = ("chat", "completions")
    ignore_eos = dialect.ignore_eos if options.ignore_eos is None else options.ignore_eos
    base = RequestFormat(dialect, apis[0], server.model, ignore_eos, options.timeout_s, extra_body=options.extra_body)
    base = replace(base, always_ignores_eos=bool(options.ignore_eos))
    # A later turn contains the earlier responses, so the server must return those as ids.
    needs_ids = schedule.repeats_responses
    needs_text = any(stream.texts for stream in schedule.streams) or (needs_ids and not dialect.return_token_ids)
    vocab = tokenizer().get_vocab_size() if options.tokenizer else _DEFAULT_VOCAB
    if dialect.token_ids and base.api == "completions" and not needs_text:
        yield replace(base, token_ids=ordinary_ids(server.vocab or vocab), return_token_ids=needs_ids)
    if tokenizer():
        base = replace(base, words=single_token_words(tokenizer()))
    yield from (replace(base, api=api) for api in apis)
    if dialect.may_refuse_fields and not options.dialect:
        for name in ("generic", "openai", "plain"):
            plainer = replace(base, dialect=DIALECTS[name], ignore_eos=bool(options.ignore_eos))
            yield from (replace(plainer, api=api) for api in apis)


def _first_accepted(
    server: Server, candidates: Iterator[RequestFormat], send: Callable[[RequestFormat, int], Trial], prompt_tokens: int
) -> Trial:
    refusals: list[Trial] = []
    for candidate in candidates:
        if any(trial.status in (404, 405) and trial.request_format.api == candidate.api for trial in refusals):
            continue
        trial = send(candidate, prompt_tokens)
        if not trial.is_refused:
            if candidate.return_token_ids and trial.record.outcome == "ok" and not trial.response.token_ids:
                continue
            return trial
        if trial.status not in (*_NO_ROUTE, *_BAD_FIELD) or _TOO_LONG.search(trial.message):
            refusals = [trial]
            break
        refusals.append(trial)
    # A refusal of token ids or of a route says less than a refusal of the plain request.
    trial = min(refusals, key=lambda trial: (trial.status in _NO_ROUTE, bool(trial.request_format.token_ids)))
    hint = _hint(server, trial, prompt_tokens)
    raise CbenchError(
        f"{server.addresses[0]} refused the trial request. {trial.message}" + (f"\n{hint}" if hint else "")
    )


def _hint(server: Server, trial: Trial, prompt_tokens: int, extras: Extras = NO_EXTRAS) -> str | None:
    """Only what the status or the server's message supports."""
    address, status, message = server.addresses[0], trial.status or 0, trial.message.lower()
    if status in (401, 403):
        variable = "ANTHROPIC_API_KEY" if trial.request_format.api == "messages" else "OPENAI_API_KEY"
        return f"Set {variable} to a key that it accepts, or send one with --header."
    if status == 407:
        return "The proxy wants a login; give it like --proxy http://user:password@proxy:3128."
    if 300 <= status < 400:
        return "Redirects are not followed; give the final address in --url, which may begin with https://."
    if extras.models and not (extras.features or extras.extra_body):
        models = address.redact(", ".join(server.models[:20]))
        return f"{f'It has {models}. ' * bool(models)}To send every request to one model, add --set model=NAME."
    if extras is not NO_EXTRAS:
        return None
    if status == 413 or _TOO_LONG.search(message):
        return (
            f"The shortest prompt has {prompt_tokens:,} tokens, with any prefix. Give the server a longer context, "
            "or shorten them all, as with --set prompt_tokens=256."
        )
    if "priority" in message:
        flag = server.dialect.priority_flag
        enable = f"Start the server with {flag}, or leave" if flag else "Leave"
        return f"{enable} priorities out with --extra-body '{{\"priority\": null}}'."
    if "model" in message and trial.request_format.model not in server.models:
        models = address.redact(", ".join(server.models[:20]))
        return f"Name the model with --model: it has {models}." if models else "Name the model with --model."
    if status in _NO_ROUTE and address.azure_deployment and "api-version" not in address.query:
        return "An Azure deployment's URL needs an API version, like ?api-version=2024-10-21."
    if status in _NO_ROUTE and "embeddings" not in message.replace("/embeddings", ""):
        route = address.redact(address.api_path) + ROUTES[trial.request_format.api]
        return f"It has no route {route}; check the path in --url, or try another --api."
    sent = ("ignore_eos", *trial.request_format.dialect.fields, *trial.request_format.extra_body)
    named = next((name for name in sent if name.lower() in message), None)
    if named == "ignore_eos":
        return "Leave that field out with --no-ignore-eos."
    if named:
        return f"Leave that field out with --extra-body '{{\"{named}\": null}}'."
    return None
