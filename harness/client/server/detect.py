"""Finds out what a server is, before any load is sent."""

import socket
import ssl
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import msgspec

from cbench.harness.client.http.address import ANTHROPIC_HOST, Address
from cbench.harness.client.http.fetch import BodyTooLarge, describe_os_error, fetch
from cbench.harness.client.options import ClientOptions
from cbench.harness.client.protocol.dialects import DIALECTS, Dialect, dialect_named
from cbench.harness.client.server.server_metrics import MetricsUrl, is_same_process, scrape
from cbench.harness.errors import BadInput, CbenchError

_IDENTITY_SCRAPES = 4  # each on a new connection, which a load balancer sends to its next replica
_OPENAI_OWNERS = ("system", "openai-internal")
_ROUTER_ROUTES = {"/workers": "workers", "/list_workers": "urls"}  # vllm-router's and sglang-router's lists


class _ModelCard(msgspec.Struct):
    """An entry of /v1/models. Servers put values of any type in these fields."""

    id: object = None
    owned_by: object = None
    parent: object = None  # of a LoRA adapter
    max_model_len: object = None
    context_window: object = None
    meta: object = None


@dataclass(frozen=True)
class Server:
    addresses: list[Address]
    dialect: Dialect
    models: list[str]
    model: str | None
    max_context: int | None
    vocab: int | None
    engine_info: bytes | None  # a cbench server's description of itself, as JSON
    is_router: bool  # several replicas stand behind one address
    metrics_urls: list[MetricsUrl]  # each belongs to one replica
    metrics_error: str | None  # why a metrics route that exists could not be read


def detect_server(addresses: list[Address], options: ClientOptions) -> Server:
    """Every address must answer. Replicas are assumed to be alike, so the first one is described."""
    dialect = dialect_named(options.dialect) if options.dialect else None
    listings = [_list_models(address) for address in addresses]
    address, cards = addresses[0], listings[0]
    model = options.model or address.azure_deployment
    card = cards.get(model or "") or next(iter(cards.values()), _ModelCard())
    dialect = dialect or _recognize(address, card, {str(other.owned_by) for other in cards.values()})
    base_models = [name for name, other in cards.items() if not other.parent]
    is_ambiguous = len(base_models) > 1 and dialect.name not in ("vllm", "sglang")  # these list aliases too
    if model is None and (is_ambiguous or not cards):
        model = options.fallback_model
    if model is None and is_ambiguous:
        names = address.redact(", ".join(base_models[:20]))
        raise BadInput(f"{address} has several models; choose one with --model: {names}")
    model = model or next(iter(cards), None)

    is_router = dialect.name not in ("openai", "anthropic") and any(
        _count_router_workers(other) > 1 for other in addresses
    )
    metrics_urls, metrics_error = [], None
    if options.metrics_urls:
        metrics_urls = _check_metrics_urls(options, addresses, dialect, model)
    elif not is_router:
        try:
            metrics_urls = [url for other in addresses for url in _find_metrics_url(other, dialect, model)]
        except OSError as error:
            metrics_error = describe_os_error(error)
        is_router = any(_is_load_balanced(url, model) for url in metrics_urls)
        if is_router:
            metrics_urls = []

    metrics_urls = list({str(url): url for url in metrics_urls}.values())  # a repeated URL must not count twice

    info = _get(address, f"{address.root_path}/cbench/info") if dialect.name == "cbench" else b""
    meta = card.meta if isinstance(card.meta, dict) else {}
    is_one_engine = not is_router and len(metrics_urls) <= len(addresses)
    return Server(
        addresses=addresses,
        dialect=dialect,
        models=list(cards),
        model=model,
        max_context=_size(card.max_model_len or card.context_window),
        vocab=_size(_as_object(info).get("vocab") or meta.get("n_vocab")),
        engine_info=info if info and is_one_engine else None,
        is_router=is_router,
        metrics_urls=metrics_urls,
        metrics_error=metrics_error,
    )


def refuses_connections(address: Address) -> bool:
    try:
        fetch(address, f"{address.api_path}/models", timeout_s=1.0)
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def check_cache_reset(server: Server) -> None:
    if not server.dialect.cache_reset_path:
        raise BadInput(f"--reset-cache works with vLLM and SGLang, and this server is {server.dialect.name}")
    if server.is_router and server.dialect.name != "sglang":  # SGLang's router flushes every worker
        raise BadInput("--reset-cache would reach only one replica behind this router; repeat --url for each replica")


def reset_cache(server: Server) -> None:
    path = server.dialect.cache_reset_path
    assert path
    for address in server.addresses:
        try:
            status, body = fetch(address, address.root_path + path, "POST", 30.0)
        except OSError as error:
            raise CbenchError(f"{address}{path} failed: {describe_os_error(error)}") from error
        if status in (404, 405):
            raise CbenchError(f"{address}{path} answered {status}; vLLM has it only with VLLM_SERVER_DEV_MODE=1")
        if status != 200 or _as_object(body).get("success") is False or body.strip() == b"false":
            message = " ".join(address.redact(body[:65536].decode(errors="replace")).split())[:200]
            raise CbenchError(
                f"{address}{path} did not reset the prefix cache (HTTP {status}: {message}); "
                "a server refuses while requests are running"
            )


def _list_models(address: Address) -> dict[str, _ModelCard]:
    try:
        status, body = fetch(address, f"{address.api_path}/models")
    except OSError as error:
        via = f" through the proxy {address.proxy_name}" if address.proxy else ""
        raise CbenchError(
            f"{address} cannot be reached{via}: {describe_os_error(error)}; {_connection_hint(error, address)}"
        ) from error
    listing = _as_object(body).get("data") if status == 200 else None
    if not isinstance(listing, list):
        return {}
    cards = [msgspec.convert(entry, _ModelCard) for entry in listing if isinstance(entry, dict)]
    # sglang-router lists a model that it could not identify as "unknown".
    return {str(card.id): card for card in cards if card.id and card.id != "unknown"}


def _connection_hint(error: OSError, address: Address) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return "to trust a private certificate authority, set SSL_CERT_FILE to its certificate"
    if isinstance(error, socket.gaierror):
        return "check the host name"
    if isinstance(error, BodyTooLarge):
        return "check the path in --url"
    if address.proxy:
        return "check the proxy, or add the host to NO_PROXY"
    if isinstance(error, ConnectionRefusedError | TimeoutError):
        return "check that the server is up, and the port in --url"
    return f"check the port, and whether it should be {'http' if address.tls else 'https'}://"


def _recognize(address: Address, card: _ModelCard, owners: set[str]) -> Dialect:
    if address.is_azure or address.host == "api.openai.com":
        return DIALECTS["openai"]
    if address.host == ANTHROPIC_HOST:
        return DIALECTS["anthropic"]
    for dialect in DIALECTS.values():
        if card.owned_by in dialect.owned_by:
            return dialect
    if owners & set(_OPENAI_OWNERS):  # NIM also says "system". Gateways say "openai", whatever stands behind them
        is_nim = card.max_model_len or any(
            _get(address, address.api_path + route) for route in ("/health/ready", "/metrics")
        )
        return DIALECTS["nim" if is_nim else "openai"]
    for dialect in DIALECTS.values():
        if dialect.signature and dialect.signature[1] in _get(address, address.root_path + dialect.signature[0]):
            return dialect
    return DIALECTS["generic"]


def _count_router_workers(address: Address) -> int:
    for route, key in _ROUTER_ROUTES.items():
        workers = _as_object(_get(address, address.root_path + route)).get(key)
        if isinstance(workers, list):
            return len(workers)
    return 0


def _find_metrics_url(address: Address, dialect: Dialect, model: str | None) -> list[MetricsUrl]:
    """Empty if the server has no metrics route. Raises OSError if the route is too slow or too large."""
    for path in dialect.metrics_paths:
        url = MetricsUrl(address, address.root_path + path)
        with suppress(ConnectionError):
            scrape(url, model)
            return [url]
    return []


def _is_load_balanced(url: MetricsUrl, model: str | None) -> bool:
    with suppress(OSError):
        samples = [scrape(url, model) for _ in range(_IDENTITY_SCRAPES)]
        return not all(is_same_process(earlier, later) for earlier, later in pairwise(samples))
    return False


def _check_metrics_urls(
    options: ClientOptions, addresses: list[Address], dialect: Dialect, model: str | None
) -> list[MetricsUrl]:
    default_path = next(iter(dialect.metrics_paths), "/metrics")
    urls = [MetricsUrl(*found) for found in options.metrics_addresses(addresses, default_path)]
    for url in urls:
        try:
            metrics = scrape(url, model)
        except OSError as error:
            raise CbenchError(f"--metrics-url {url} cannot be read: {describe_os_error(error)}") from error
        if not metrics.keys() - {"process_start"}:
            raise CbenchError(f"--metrics-url {url} has no metrics of a known inference server; name a replica's")
        if _is_load_balanced(url, model):
            raise CbenchError(f"--metrics-url {url} is answered by several replicas in turn; name each replica's")
    return urls


def _get(address: Address, path: str) -> bytes:
    """The body of a 200 response, or nothing."""
    with suppress(OSError):
        status, body = fetch(address, path, timeout_s=2.0)
        if status == 200:
            return body
    return b""


def _as_object(body: bytes) -> dict[str, object]:
    with suppress(ValueError, RecursionError):
        decoded = msgspec.json.decode(body)
        if isinstance(decoded, dict):
            return decoded
    return {}


def _size(value: object) -> int | None:
    return value if isinstance(value, int) and 8 < value < 2**31 else None
