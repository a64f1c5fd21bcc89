"""Where an endpoint is and how to reach it: URL, credentials, proxy and certificates."""

import ipaddress
import os
import re
import ssl
from base64 import b64encode
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from urllib.parse import SplitResult, quote, unquote, urlsplit

from cbench.harness.client.http.redaction import Redactor
from cbench.harness.errors import BadInput
from cbench.harness.workload.requests import ROUTES, Api, route_api

_UNSUPPORTED_ROUTE = re.compile(r"/v\d\w*(/(rerank|score))$|(/generate|/api/chat)$")
_VERSIONED_PATH = re.compile(r"/v\d\w*(/|$)")
_AZURE_DEPLOYMENT = re.compile(r"/openai/deployments/([^/]+)$")
ANTHROPIC_HOST, _ANTHROPIC_VERSION = "api.anthropic.com", "2023-06-01"
_AZURE_HOSTS = (".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com")


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    tls: bool
    api_path: str  # the prefix of the API's routes, usually /v1
    api: Api | None = None  # set if the user or the URL's route named it
    query: str = field(default="", repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    proxy: SplitResult | None = field(default=None, repr=False)
    ca_certificates: str | None = field(default=None, repr=False)  # as text, since a Ray node may lack the file
    redactor: Redactor = field(default_factory=Redactor, repr=False)

    def __str__(self) -> str:
        return self.origin + self.redact(self.root_path)

    @property
    def origin(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self.authority}"

    @property
    def root_path(self) -> str:
        return self.api_path.removesuffix("/v1")

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == (443 if self.tls else 80) else f"{host}:{self.port}"

    @property
    def azure_deployment(self) -> str | None:
        match = _AZURE_DEPLOYMENT.search(self.api_path)
        return unquote(match[1]) if match else None

    @property
    def is_azure(self) -> bool:
        return bool(self.azure_deployment) or self.host.endswith(_AZURE_HOSTS)

    @property
    def proxy_name(self) -> str | None:
        """The proxy without its login."""
        return self.proxy.netloc.rpartition("@")[2] if self.proxy else None

    @property
    def proxy_headers(self) -> dict[str, str]:
        return {"Proxy-Authorization": _basic_auth(self.proxy)} if self.proxy and self.proxy.username else {}

    def target(self, path: str) -> str:
        """A query in the URL, such as an API version, goes on every path."""
        if not self.query:
            return path
        return path + ("&" if "?" in path else "?") + self.query

    def post_head(self, path: str) -> bytes:
        """The request line and the headers that every POST to `path` shares."""
        target = self.target(path)
        headers = {
            "Host": self.authority,
            "User-Agent": "cbench",
            "Accept": "*/*",
            "Accept-Encoding": "identity",
            "Content-Type": "application/json",
        }
        if self.proxy and not self.tls:
            target = self.origin + target
            headers |= self.proxy_headers
        lines = {name.lower(): f"{name}: {value}\r\n" for name, value in (headers | self.headers).items()}
        return f"POST {target} HTTP/1.1\r\n{''.join(lines.values())}".encode()

    def ssl_context(self) -> ssl.SSLContext:
        return _ssl_context(self.ca_certificates)

    def redact(self, text: str) -> str:
        return self.redactor.redact(text)


def parse_address(
    url: str,
    headers: Sequence[str] = (),
    api_key: str | None = None,
    proxy: str | None = None,
    secrets: Sequence[str] = (),
    api: Api | None = None,
) -> Address:
    parts = split_url(url, "--url")
    assert parts.hostname
    path = quote(parts.path.rstrip("/"), safe="/%:@")
    named = api_of_url(url, api)
    api_path, api = path.removesuffix(ROUTES[named]) if named else _api_path(path, parts.hostname), named or api
    given = dict(map(_parse_header, headers))
    api_key = (api_key or "").strip()
    if not {"authorization", "api-key"} & set(map(str.lower, given)) and api_key and _AZURE_DEPLOYMENT.search(api_path):
        given.update([_parse_header(f"api-key: {api_key}")])
    names = set(map(str.lower, given))
    if api == "messages" and api_key and "x-api-key" in names:  # the user's own key takes the place of ours
        secrets, api_key = [*secrets, api_key], ""
    if api == "messages" and api_key and "authorization" not in names:  # Anthropic reads this, and vLLM the other
        given.update([_parse_header(f"x-api-key: {api_key}")])
    if "authorization" not in names:
        if parts.username:
            given["Authorization"] = _basic_auth(parts)
        elif api_key:
            given.update([_parse_header(f"Authorization: Bearer {api_key}")])
    proxy_parts = _choose_proxy(parts, proxy)
    found = [*secrets, api_key, *_secrets_in_url(parts), *(_secrets_in_url(proxy_parts) if proxy_parts else ())]
    for value in given.values():
        found += [value, value.rpartition(" ")[2], *re.findall(r"=([^;,\s]+)", value)]  # "Bearer KEY", and cookies
    if api == "messages" and "anthropic-version" not in names:
        given["anthropic-version"] = _ANTHROPIC_VERSION
    is_tls = parts.scheme == "https"
    return Address(
        host=parts.hostname,
        port=parts.port or (443 if is_tls else 80),
        tls=is_tls,
        api_path=api_path,
        api=api,
        query=quote(parts.query, safe="=&%+"),
        headers=given,
        proxy=proxy_parts,
        ca_certificates=_read_ca_certificates() if is_tls else None,
        redactor=Redactor(tuple(found)),
    )


def split_url(url: str, option: str, example: str = "http://localhost:8000") -> SplitResult:
    """The error never repeats the URL, which may hold a password."""
    with suppress(ValueError):
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        host = (parts.hostname or "").encode("idna").decode()
        if parts.scheme in ("http", "https") and parts.port != 0 and re.fullmatch(r"[\w.:%-]+", host):
            return parts
    raise BadInput(f"{option} is not an HTTP URL; write it like {example}")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def api_of_url(url: str, chosen: Api | None) -> Api | None:
    """The API whose route the URL ends in. A bare /embeddings may be only a gateway's prefix, unless it was chosen."""
    path = re.sub(r"^\s*(\w+://)?[^/]*|[?#].*", "", url).strip().rstrip("/")
    api = route_api(path)
    prefix = path.removesuffix(ROUTES[api]) if api else ""
    is_route = (
        api in (chosen, "chat", "completions") or _VERSIONED_PATH.search(prefix) or _AZURE_DEPLOYMENT.search(prefix)
    )
    return api if is_route else None


def _api_path(path: str, host: str) -> str:
    """The prefix of the API's routes, from a path that ends in none of them."""
    if match := _UNSUPPORTED_ROUTE.search(path):
        raise BadInput(
            f"the route {match[1] or match[3]} is not supported; give the server's base URL, "
            f"or one that ends in {', '.join(ROUTES.values())}"
        )
    if path.endswith("/models"):
        return path.removesuffix("/models")
    if _VERSIONED_PATH.search(path) or _AZURE_DEPLOYMENT.search(path):
        return path
    if not path and host.endswith(_AZURE_HOSTS):
        return "/openai/v1"
    return f"{path}/v1"


def _parse_header(text: str) -> tuple[str, str]:
    match = re.fullmatch(r"\s*([\w!#$%&'*+.^`|~-]+)\s*[:=][ \t]*([^\0-\x08\n-\x1f\x7f]*)", text, re.ASCII)
    if not match:
        raise BadInput("a --header or the API key is malformed; write Name=value or 'Name: value', on one line")
    return match[1], match[2].strip()


def _basic_auth(parts: SplitResult) -> str:
    return "Basic " + b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()


def _secrets_in_url(parts: SplitResult) -> list[str]:
    """A user name with no password is a token."""
    values = [item.split("=", 1)[-1] for item in parts.query.split("&") if not item.startswith("api-version=")]
    return [unquote(value) for value in (*values, parts.password or parts.username or "")]


def _choose_proxy(parts: SplitResult, given: str | None) -> SplitResult | None:
    from urllib.request import getproxies, proxy_bypass  # slow to import, and the load workers need neither

    host, proxies = parts.hostname or "", getproxies()
    if given is None:
        host_and_port = f"{host}:{parts.port}" if parts.port else host
        if is_loopback(host) or proxy_bypass(host_and_port) or _is_in_any_network(host, proxies.get("no", "")):
            return None
        given = proxies.get(parts.scheme) or proxies.get("all")
    proxy = split_url(given, "the proxy", "http://proxy:3128") if given else None
    if proxy and proxy.scheme != "http":
        raise BadInput("the proxy must be an http:// one; HTTPS endpoints are tunnelled through it")
    return proxy


def _is_in_any_network(host: str, no_proxy: str) -> bool:
    """curl and Go accept CIDR ranges in NO_PROXY, and urllib does not."""
    for entry in re.split(r"[,\s]+", no_proxy):
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False):
                return True
    return False


def _read_ca_certificates() -> str | None:
    path = os.environ.get("SSL_CERT_FILE")
    if not path:
        return None
    try:
        certificates = Path(path).read_text("ascii", errors="ignore")  # bundles have comments in any language
        _ssl_context(certificates)
    except (OSError, ValueError) as error:
        raise BadInput(f"SSL_CERT_FILE names {path}, which cannot be read as PEM certificates") from error
    return certificates


@cache
def _ssl_context(ca_certificates: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if ca_certificates is not None:
        context.load_verify_locations(cadata=ca_certificates)
    return context
