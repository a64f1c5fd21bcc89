"""Asks a server what it is, before any load is sent."""

import socket
import ssl
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from cbench.harness.client.address import Address
from cbench.harness.client.dialects import DIALECTS, Dialect
from cbench.harness.client.exchange import describe_os_error
from cbench.harness.client.fetch import fetch
from cbench.harness.errors import BadInput, CbenchError
from cbench.harness.formatting import suggestion


@dataclass(frozen=True)
class Server:
    addresses: list[Address]
    dialect: Dialect
    models: list[str]
    model: str | None
    max_context: int | None = None
    vocab: int | None = None
    engine: dict[str, Any] | None = None  # how a cbench server is set up


def dialect_named(name: str) -> Dialect:
    bare = {known.replace(".", "").replace("-", ""): dialect for known, dialect in DIALECTS.items()}
    if dialect := bare.get("".join(filter(str.isalnum, name.lower()))):
        return dialect
    raise BadInput(f"--dialect {name} is not known; {suggestion(name, DIALECTS)}")


def detect_server(addresses: list[Address], model: str | None, dialect: Dialect | None) -> Server:
    """Replicas are taken to be alike, so the first speaks for all. Each must answer."""
    listing, *_ = [_list_models(address) for address in addresses]
    address = addresses[0]
    entries = {str(entry["id"]): entry for entry in listing if isinstance(entry, dict) and entry.get("id")}
    entry = entries.get(model or "") or next(iter(entries.values()), {})
    dialect = dialect or _recognise(address, entry.get("owned_by"))
    if model is None and len(entries) > 1 and dialect.name not in ("vllm", "sglang"):  # those list adapters after it
        raise BadInput(f"{address} has several models; choose one with --model: {', '.join(list(entries)[:20])}")
    engine = _get_json(address, f"{address.root_path}/cbench/info") if dialect.name == "cbench" else {}
    meta = entry["meta"] if isinstance(entry.get("meta"), dict) else {}
    sizes = (entry.get("max_model_len"), engine.get("vocab") or meta.get("n_vocab"))
    max_context, vocab = (size if isinstance(size, int) and size > 8 else None for size in sizes)
    return Server(addresses, dialect, list(entries), model or entry.get("id"), max_context, vocab, engine or None)


def refuses_connections(address: Address) -> bool:
    try:
        fetch(address, f"{address.api_path}/models", timeout_s=1.0)
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def reset_cache(server: Server) -> None:
    if not (path := server.dialect.cache_reset_path):
        raise BadInput(f"--reset-cache works with vLLM and SGLang, and this server is {server.dialect.name}")
    for address in server.addresses:
        try:
            status, _ = fetch(address, address.root_path + path, "POST", 30.0)
        except OSError as error:
            raise CbenchError(f"{address}{path} failed: {describe_os_error(error)}") from error
        if status != 200:
            raise CbenchError(f"{address}{path} answered {status}; vLLM has it only with VLLM_SERVER_DEV_MODE=1")


def _list_models(address: Address) -> list[Any]:
    try:
        status, body = fetch(address, f"{address.api_path}/models")
    except OSError as error:
        via = f" through the proxy {address.proxy.hostname}" if address.proxy else ""
        raise CbenchError(
            f"{address} cannot be reached{via}: {describe_os_error(error)}; {_fix(error, address)}"
        ) from error
    listing = _as_object(body).get("data") if status == 200 else None
    return listing if isinstance(listing, list) else []


def _fix(error: OSError, address: Address) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return "to trust a private authority, set SSL_CERT_FILE to its certificate"
    if isinstance(error, socket.gaierror):
        return "check the host's name"
    if isinstance(error, ConnectionRefusedError | TimeoutError):
        return "check that the server is up, and the port in --url"
    return f"check the port, and whether it should be {'http' if address.tls else 'https'}://"


def _recognise(address: Address, owned_by: Any) -> Dialect:
    for dialect in DIALECTS.values():
        if owned_by in dialect.owned_by:
            return dialect
    for dialect in DIALECTS.values():
        if dialect.telltale and dialect.telltale[1] in _get_json(address, address.root_path + dialect.telltale[0]):
            return dialect
    return DIALECTS["generic"]


def _get_json(address: Address, path: str) -> dict[str, Any]:
    with suppress(OSError):
        status, body = fetch(address, path, timeout_s=2.0)
        return _as_object(body) if status == 200 else {}
    return {}


def _as_object(body: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except (ValueError, RecursionError):
        return {}
