"""The forms of request that a server might accept."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from cbench.harness.client.bodies import Api, RequestForm
from cbench.harness.client.detect import Server
from cbench.harness.client.dialects import DIALECTS
from cbench.harness.client.options import ClientOptions
from cbench.harness.client.tokenizer import single_token_words
from cbench.harness.workload.schedule.prompts import ordinary_ids
from cbench.harness.workload.schedule.schedule import Schedule

_USUAL_VOCAB = 32_000


def candidate_forms(
    server: Server, options: ClientOptions, schedule: Schedule, tokenizer: Callable[[], Any]
) -> Iterator[RequestForm]:
    """From the most exact to the plainest. A tokenizer that nobody asked for is loaded only once text is needed."""
    dialect = server.dialect
    apis: tuple[Api, ...] = (options.api,) if options.api else ("completions", "chat")
    ignore_eos = dialect.ignore_eos if options.ignore_eos is None else options.ignore_eos
    form = RequestForm(dialect, apis[0], server.model, ignore_eos, options.timeout_s, extra_body=options.extra_body)
    # A later turn carries the earlier replies, and only our own server gives those back as ids.
    needs_text = any(s.texts for s in schedule.streams) or (schedule.has_sessions and not server.engine)
    vocab = tokenizer().get_vocab_size() if options.tokenizer else _USUAL_VOCAB
    if dialect.token_ids and form.api == "completions" and not needs_text:
        yield replace(form, token_ids=ordinary_ids(server.vocab or vocab))
    if tokenizer():
        form = replace(form, words=single_token_words(tokenizer()))
    yield from (replace(form, api=api) for api in apis)
    if dialect.name == "generic" and not options.dialect:
        for plainer in ("generic", "openai", "plain"):
            plain = replace(form, dialect=DIALECTS[plainer], ignore_eos=bool(options.ignore_eos))
            yield from (replace(plain, api=api) for api in apis)
