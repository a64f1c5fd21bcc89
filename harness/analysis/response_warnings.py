"""Warnings on how responses arrived, on their lengths and on prefix cache hits.

Each names only a cause that the records show, and gives only advice that can help with that cause.
"""

from collections.abc import Iterator

import numpy as np

from cbench.harness.analysis.request_metrics import RequestMetrics
from cbench.harness.arrays import Floats, Ints, is_among, known
from cbench.harness.formatting import number, percent, pluralize
from cbench.harness.results.columns import Columns
from cbench.harness.results.config import ClientConfig
from cbench.harness.results.folder import RunWarning
from cbench.harness.results.records import TOOL_CALLS
from cbench.harness.results.summary import Summary

_LENGTH_DRIFT, _UNASKED_HITS = 0.02, 0.05
_MIN_EVENTS_FOR_BURSTS = 8
_BURST_GAP_S, _BURST_SHARE = 0.00025, 0.4
_MIN_TOKENS_PER_EVENT = 1.5


def response_warnings(metrics: RequestMetrics, summary: Summary) -> Iterator[RunWarning]:
    client = summary.config.target.client
    if client:
        yield from _delivery(metrics)
        yield from _token_counts(metrics, client)
    yield from _prompt_lengths(metrics, client)
    yield from _output_lengths(metrics, client)
    yield from _unanswered(metrics)
    yield from _cache_hits(metrics, summary)


def _delivery(metrics: RequestMetrics) -> Iterator[RunWarning]:
    timings, ok = metrics.timings, metrics.outcomes.ok
    buffered = int(timings.buffered.sum())
    if buffered:
        yield RunWarning(
            "buffered_responses",
            f"{buffered:,} of {pluralize(int(ok.sum()), 'response')} arrived with their tokens together, so the server "
            "or a gateway is buffering the stream. They have no TPOT or ITL and meet no limit on those, and their TTFT "
            "includes the time that tokens were held. Turn buffering off (in nginx, proxy_buffering), or limit e2e.",
        )
    streamed = ok & ~timings.buffered & (timings.num_events >= _MIN_EVENTS_FOR_BURSTS)
    is_paced = streamed & (metrics["tpot_s"] > 10 * _BURST_GAP_S)
    in_bursts = (timings.gaps_s < _BURST_GAP_S)[np.repeat(is_paced, timings.num_events)]
    if len(in_bursts) and in_bursts.mean() > _BURST_SHARE:
        yield RunWarning(
            "bursty_stream",
            f"{percent(in_bursts.mean())} of events arrived together with the one before, from buffering, speculative "
            "decoding or a client that fell behind. ITL shows the bursts; use TPOT for the decode speed.",
        )
    resent = int(metrics["resent"].sum())
    if resent:
        yield RunWarning(
            "requests_resent",
            f"The server dropped {resent:,} of {pluralize(len(metrics.table), 'request')}, by closing a reused "
            "connection with no response. Each was sent again, and its latency covers both attempts.",
        )


def _token_counts(metrics: RequestMetrics, client: ClientConfig) -> Iterator[RunWarning]:
    ok, timings = metrics.table.take(metrics.outcomes.ok), metrics.timings
    if (ok["counted_by"] == "events").any():
        advice = "" if client.has_tokenizer else "; give --tokenizer"
        yield RunWarning(
            "tokens_estimated", f"The server gave no usable token counts, so each event counts as one token{advice}."
        )
    streamed = metrics.outcomes.ok & ~timings.buffered
    events, tokens = timings.num_events[streamed].sum(), timings.output_tokens[streamed].sum()
    if tokens - streamed.sum() > _MIN_TOKENS_PER_EVENT * events:  # less an end-of-sequence token, which has no event
        yield RunWarning(
            "multi_token_events",
            f"Each event carried {number(tokens / events)} tokens on average. ITL is the gap between events; "
            "use TPOT for the time per token.",
        )


def _prompt_lengths(metrics: RequestMetrics, client: ClientConfig | None) -> Iterator[RunWarning]:
    """Failed requests count too, since a truncated prompt can leave no room for a response."""
    table = metrics.table.take(~np.isnan(metrics["asked_prompt_tokens"] + metrics["prompt_tokens"]))
    asked, got = table["asked_prompt_tokens"], table["prompt_tokens"]
    if _has_drifted(asked, got):
        cause = _prompt_cause(asked, got, table["turn"], client)
        yield RunWarning("prompt_length_drift", f"Prompts had {_means(asked, got)}: {cause}.")


def _prompt_cause(asked: Floats, got: Floats, turn: Ints, client: ClientConfig | None) -> str:
    excess, is_first_turn = got - asked, turn == 0
    if client is None:
        return "the server counted them differently"
    if excess.sum() < 0:  # a generated word is never less than one token
        limit = got[excess < -_LENGTH_DRIFT * asked].max(initial=0)
        if not (got <= 1.05 * limit).all() and client.dialect != "ollama":
            return "the server counted fewer tokens than it was sent"
        setting = "num_ctx" if client.dialect == "ollama" else "its context length"
        return f"the server truncated long prompts to {limit:,.0f} tokens or fewer; raise {setting}, or shorten them"
    if not _has_drifted(asked[is_first_turn], got[is_first_turn]):
        per_turn = number(excess[~is_first_turn].sum() / turn.sum())
        source = "the chat template" if client.api != "completions" else "tokenizing the earlier responses again"
        return f"{source} adds {per_turn} tokens for each earlier turn"
    first_excess = excess[is_first_turn]
    if client.prompts == "token ids":
        return f"the server adds {pluralize(round(first_excess.mean()), 'token')} to each prompt"
    is_template_sized = first_excess.max() <= client.template_tokens + 1
    is_constant = first_excess.max() - first_excess.min() <= 1
    if client.template_tokens and is_template_sized and (is_constant or asked.min() <= client.template_tokens):
        added = pluralize(client.template_tokens, "token")
        return f"the server adds {added} to each prompt, from its chat template or a system prompt"
    if client.has_tokenizer:
        return "the tokenizer splits text differently from the server's; give the served model's in --tokenizer"
    return "the server splits some words into several tokens; --tokenizer makes text prompts exact"


def _output_lengths(metrics: RequestMetrics, client: ClientConfig | None) -> Iterator[RunWarning]:
    is_asked = ~np.array([info.ends_itself for info in metrics.run.info.classes.values()])[metrics.class_ids]
    ok = metrics.table.take(metrics.outcomes.ok & is_asked)
    asked, got = ok["asked_output_tokens"], ok["output_tokens"]
    if _has_drifted(asked, got):
        causes, places = np.unique(_output_causes(ok, client), return_inverse=True)
        cause = causes[np.bincount(places, abs(got - asked)).argmax()]  # the one behind most of the difference
        yield RunWarning("output_length_drift", f"Outputs had {_means(asked, got)}: {cause}.")


def _output_causes(ok: Columns, client: ClientConfig | None) -> np.ndarray:
    """For each response, why its length would differ from max_tokens. The first rule that holds applies."""
    asked, got, finish_reason = ok["asked_output_tokens"], ok["output_tokens"], ok["finish_reason"]
    hit_limit = is_among(finish_reason, "length", "max_tokens")
    cut_early = ok.take(hit_limit & (got < asked))
    context = known(cut_early["prompt_tokens"] + cut_early["output_tokens"])
    is_one_context = len(context) and context.max() - context.min() <= 1
    if not is_one_context:
        limit = "the server ended them for length before max_tokens, so it has a lower limit of its own"
    elif np.ptp(cut_early["output_tokens"]):
        limit = f"prompt and output reached the server's context length of {context.max():,.0f} tokens"
    else:
        limit = (
            f"the server ended them for length, at its limit on output tokens or at a context of {context.max():,.0f}"
        )
    rules = {
        "the model spent the rest on reasoning that the server does not stream": ok["hidden_reasoning_tokens"] > 0,
        "a tokenizer counted their text, which it can split differently": (
            (ok["counted_by"] == "tokenizer") & (hit_limit | (got > asked))
        ),
        "the server does not honour max_tokens": got > asked,
        "the server gave no counts, and an event can hold several tokens": hit_limit & (ok["counted_by"] == "events"),
        limit: hit_limit,
        "the model ended them with a tool call": is_among(finish_reason, *TOOL_CALLS),
    }
    return np.select(list(rules.values()), list(rules), _stop_cause(client))


def _stop_cause(client: ClientConfig | None) -> str:
    if client is None:
        return "the model stopped early"
    if {"stop", "stop_token_ids"} & set(client.extra_body):
        return "they reached a stop sequence from --extra-body"
    if client.ignore_eos:
        return "the model stopped early, so the server does not honour ignore_eos"
    if client.dialect in ("ollama", "tgi", "triton", "openai", "anthropic", "plain"):
        return f"the model stopped early, and the {client.dialect} dialect has no ignore_eos to prevent that"
    return "the model stopped early, and ignore_eos was not sent"


def _unanswered(metrics: RequestMetrics) -> Iterator[RunWarning]:
    ok = metrics.outcomes.ok
    if metrics.timings.generates and (count := int(np.isnan(metrics.timings.first_answer_s[ok]).sum())):
        yield RunWarning(
            "no_answer",
            f"{count:,} of {pluralize(int(ok.sum()), 'response')} ended while still reasoning. They have no first "
            "answer, and miss any limit on it; allow more output tokens.",
        )


def _cache_hits(metrics: RequestMetrics, summary: Summary) -> Iterator[RunWarning]:
    """Every prompt starts with the same template tokens, so hits on those are expected."""
    hit_rate, client = summary.engine.prefix_hit_rate or 0, summary.config.target.client
    prompt_tokens = known(metrics["prompt_tokens"])
    template_share = client.template_tokens / prompt_tokens.mean() if client and prompt_tokens.any() else 0
    if hit_rate - template_share > _UNASKED_HITS and not summary.config.shared_prefixes:
        cause = " --same-prompts repeats the prompts of earlier runs." if summary.config.same_prompts else ""
        yield RunWarning(
            "unasked_cache_hits",
            f"{percent(hit_rate)} of prompt tokens came from the server's prefix cache, though the workload shares no "
            f"prefix. That lowers TTFT.{cause}",
        )


def _has_drifted(asked: Floats, got: Floats) -> bool:
    return bool(abs(got - asked).sum() > _LENGTH_DRIFT * asked.sum())


def _means(asked: Floats, got: Floats) -> str:
    return f"{number(got.mean())} tokens on average, and {number(asked.mean())} were asked for"
