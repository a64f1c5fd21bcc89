"""Waits until a server that was just started has served a request. Many open their port long before that."""

import time
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from cbench.harness.client.http.address import Address
from cbench.harness.client.http.fetch import fetch
from cbench.harness.errors import CbenchError
from cbench.harness.targets.base import Log

MAX_START_S = 1800.0
_MAX_REFUSED_S = 15.0  # an error that outlasts this is no sign of loading, and the trial request explains it
_LOG_EVERY_S = 60.0
_POLL_S = 0.2
_LOADING_STATUSES = (408, 425, 429, 502, 503, 504, 529)
_PROMPTS: dict[str, dict[str, object]] = {
    "/completions": {"prompt": "Hi"},
    "/chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
}


class _Model(msgspec.Struct):
    id: str


class _ModelList(msgspec.Struct):
    data: list[_Model] | None


class _NotReady(NamedTuple):
    reason: str
    is_loading: bool


def wait_until_serving(
    name: str, address: Address, model: str | None, exit_reason: Callable[[], str | None], log: Log
) -> None:
    """Also returns once the server keeps refusing the request for another reason than loading."""
    began = loading_at = logged_at = time.monotonic()
    while True:
        state = _probe(address, model, max(began + MAX_START_S - time.monotonic(), 1))
        failure, now = exit_reason(), time.monotonic()
        if failure:
            raise CbenchError(failure)
        if state is None:
            return
        if now - began > MAX_START_S:
            raise CbenchError(f"{name} served no request at {address} in {MAX_START_S / 60:g} minutes: {state.reason}")
        if state.is_loading:
            loading_at = now
        elif now - loading_at > _MAX_REFUSED_S:
            return
        if now - logged_at > _LOG_EVERY_S:
            log(f"Still waiting for {name} at {address}: {state.reason}.")
            logged_at = now
        time.sleep(_POLL_S)


def _probe(address: Address, model: str | None, timeout_s: float) -> _NotReady | None:
    """The request may take as long as the start itself, since Ollama loads a model on its first request."""
    try:
        listed = _listed_models(address)
        if listed == [] and not model:
            return _NotReady("it lists no model", is_loading=True)
        model = model or (listed[0] if listed else None)
        for route, prompt in _PROMPTS.items():
            body = msgspec.json.encode({**({"model": model} if model else {}), **prompt, "max_tokens": 1})
            status = fetch(address, address.api_path + route, "POST", timeout_s, body).status
            if status in (200, 401, 403):  # waiting does not mend a wrong key
                return None
            if status in _LOADING_STATUSES:
                break
    except OSError:
        return _NotReady("it does not answer", is_loading=True)
    return _NotReady(f"it answers HTTP {status}", is_loading=status in _LOADING_STATUSES or listed == [])


def _listed_models(address: Address) -> list[str] | None:
    """None where the server gives no list."""
    response = fetch(address, f"{address.api_path}/models")
    try:
        return [model.id for model in msgspec.json.decode(response.body, type=_ModelList).data or ()]
    except msgspec.DecodeError:
        return None
