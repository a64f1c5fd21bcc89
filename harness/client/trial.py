"""One small request before the load, which finds the form that the server accepts or says why there is none."""

import re
import secrets
import time
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from cbench.harness.client.address import Address
from cbench.harness.client.bodies import RequestForm
from cbench.harness.client.detect import Server
from cbench.harness.client.driver import Driver, Job
from cbench.harness.client.fetch import run_async
from cbench.harness.errors import CbenchError
from cbench.harness.results.records import UNREACHABLE, Record, RecordBatch
from cbench.harness.workload.schedule.schedule import RequestStream, Schedule

_MAX_WAIT_S = 30.0
_MAX_TEMPLATE_TOKENS = 256
_TOO_LONG = r"context|too long|too large|too many tokens|maximum.*(length|tokens)|exceed|must be <="


def send_one(
    address: Address, form: RequestForm, prompt_tokens: int, output_tokens: int = 2
) -> tuple[int | None, Record]:
    """The HTTP status, and the record."""
    stream = RequestStream("trial", np.array([prompt_tokens]), np.array([output_tokens]), np.zeros(1))
    batches: list[RecordBatch] = []

    async def send() -> int | None:
        driver = Driver(Job(Schedule([stream], None), [address], form, secrets.token_hex(4)), batches.append)
        await driver.run(time.monotonic())
        return driver.last_status

    return run_async(send()), batches[-1].records[0]


def choose_form(server: Server, candidates: Iterable[RequestForm], prompt_tokens: int) -> tuple[RequestForm, Record]:
    """The first candidate that is not refused. A server that is busy or failing is left for the run to record."""
    address, refusals = server.addresses[0], list[tuple[RequestForm, int, Record]]()
    for form in candidates:
        if any(status in (404, 405) and tried.api == form.api for tried, status, _ in refusals):
            continue
        status, record = send_one(address, replace(form, timeout_s=min(form.timeout_s, _MAX_WAIT_S)), prompt_tokens)
        if record.code == UNREACHABLE:
            raise CbenchError(f"{address}: {record.error}; check that the server is up")
        if status is None or status in (200, 408, 429) or (status >= 500 and status != 501):
            added = (record.prompt_tokens or 0) - prompt_tokens
            is_template = not form.token_ids and 0 < added <= _MAX_TEMPLATE_TOKENS
            return replace(form, template_tokens=added if is_template else 0), record
        refusals.append((form, status, record))
        if status not in (400, 404, 405, 422, 501) or re.search(_TOO_LONG, record.error or "", re.IGNORECASE):
            refusals = refusals[-1:]
            break
    form, status, record = min(refusals, key=lambda refusal: refusal[1] in (404, 405))
    fix = _likely_fix(server, form, status, record.error or "", prompt_tokens)
    raise CbenchError(f"{address} refused the trial request. {record.error}\n{fix}")


def _likely_fix(server: Server, form: RequestForm, status: int, message: str, prompt_tokens: int) -> str:
    if status in (401, 403):
        return "Set OPENAI_API_KEY to a key that it accepts, or send one with --header."
    if status == 407:
        return "The proxy wants a login; give it like --proxy http://user:password@proxy:3128."
    if 300 <= status < 400:
        return "Redirects are not followed; give the final address in --url, which may begin with https://."
    if status == 413 or re.search(_TOO_LONG, message, re.IGNORECASE):
        return f"The shortest prompt has {prompt_tokens:,} tokens; shorten them all, as with --set prompt_tokens=256."
    if "model" in message.lower() and form.model not in server.models:
        return f"Name the model with --model{': it has ' + ', '.join(server.models[:20]) if server.models else ''}."
    if status in (404, 405, 501):
        route = server.addresses[0].api_path + form.route
        return f"It has no route {route}; check the path in --url, or try the other --api."
    return "If it refuses a field, try --no-ignore-eos, another --dialect, or --extra-body '{\"FIELD\": null}'."
