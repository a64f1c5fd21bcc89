"""Where an endpoint is, how to reach it, and which of that is secret."""

import ipaddress
import re
import ssl
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import SplitResult, parse_qsl, quote, unquote, urlsplit

from cbench.harness.errors import BadInput

_ROUTES = ("/chat/completions", "/completions", "/models")
_MIN_SECRET = 4


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    tls: bool
    api_path: str  # the routes of the API hang from this, usually /v1
    query: str = field(default="", repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    proxy: SplitResult | None = field(default=None, repr=False)
    secrets: tuple[str, ...] = field(default=(), repr=False)

    def __str__(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self.authority}{self.root_path}"

    @property
    def root_path(self) -> str:
        return self.api_path.removesuffix("/v1")

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == (443 if self.tls else 80) else f"{host}:{self.port}"

    @property
    def proxy_login(self) -> dict[str, str]:
        return {"Proxy-Authorization": _basic(self.proxy)} if self.proxy and self.proxy.username else {}

    def url(self, path: str) -> str:
        target = path + ("&" if "?" in path else "?") + self.query if self.query else path
        return f"{'https' if self.tls else 'http'}://{self.authority}{target}"

    def ssl_context(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    def head(self, method: str, path: str) -> bytes:
        """A request up to the headers that vary. A query in the URL, such as an API version, goes on every path."""
        target = path + ("&" if "?" in path else "?") + self.query if self.query else path
        own = {"Host": self.authority, "User-Agent": "cbench", "Accept": "*/*", "Accept-Encoding": "identity"}
        own |= {"Content-Type": "application/json"} if method == "POST" else {}
        if self.proxy and not self.tls:
            target, own = f"http://{self.authority}{target}", own | self.proxy_login
        headers = {name.lower(): f"{name}: {value}\r\n" for name, value in (own | self.headers).items()}
        return f"{method} {target} HTTP/1.1\r\n{''.join(headers.values())}".encode()

    def redact(self, text: str) -> str:
        """Servers like to quote a key that they refuse."""
        return self._secret_pattern.sub("[hidden]", text) if self.secrets else text

    @cached_property
    def _secret_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, sorted(self.secrets, key=len, reverse=True))))


def parse_address(
    url: str,
    headers: Sequence[str] = (),
    api_key: str | None = None,
    proxy: str | None = None,
    hide: Sequence[str] = (),
) -> Address:
    parts = _split(url, "--url", "http://localhost:8000")
    assert parts.hostname
    path = quote(parts.path.rstrip("/"), safe="/%:@")
    route = next((route for route in _ROUTES if path.endswith(route)), "")
    path = path.removesuffix(route)
    is_whole = route or re.search(r"/v\d\w*(/|$)", path)
    given = dict(map(_parse_header, headers))
    if "authorization" not in map(str.lower, given):
        if parts.username:
            given["Authorization"] = _basic(parts)
        elif api_key and api_key.strip():
            given |= [_parse_header(f"Authorization: Bearer {api_key.strip()}")]
    via = _choose_proxy(parts, proxy)
    secrets = [*hide, *given.values(), *(value.rpartition(" ")[2] for value in given.values())]
    secrets += [value for _, value in parse_qsl(parts.query)] + [unquote(p.password or "") for p in (parts, via) if p]
    return Address(
        host=parts.hostname,
        port=parts.port or (443 if parts.scheme == "https" else 80),
        tls=parts.scheme == "https",
        api_path=path if is_whole else f"{path}/v1",
        query=quote(parts.query, safe="=&%+"),
        headers=given,
        proxy=via,
        secrets=tuple({secret for secret in secrets if len(secret) >= _MIN_SECRET}),
    )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _split(url: str, option: str, example: str) -> SplitResult:
    """The message never repeats the URL, which may hold a password."""
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        is_valid = parts.port != 0 and re.fullmatch(r"[\w.:%-]+", (parts.hostname or "").encode("idna").decode())
    except ValueError:
        is_valid = False
    if not is_valid or parts.scheme not in ("http", "https"):
        raise BadInput(f"{option} is not an HTTP URL; write it like {example}")
    return parts


def _parse_header(text: str) -> tuple[str, str]:
    if not (match := re.fullmatch(r"\s*([\w!#$%&'*+.^`|~-]+)\s*[:=][ \t]*([^\r\n\0]*)", text, re.ASCII)):
        raise BadInput("a --header or the API key is malformed; write Name=value or 'Name: value', on one line")
    return match[1], match[2].strip()


def _basic(parts: SplitResult) -> str:
    return "Basic " + b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()


def _choose_proxy(parts: SplitResult, given: str | None) -> SplitResult | None:
    from urllib.request import getproxies, proxy_bypass  # slow to import, and the workers need neither

    host = parts.hostname or ""
    if given is None and not is_loopback(host) and not proxy_bypass(f"{host}:{parts.port}" if parts.port else host):
        given = getproxies().get(parts.scheme) or getproxies().get("all")
    proxy = _split(given, "the proxy", "http://proxy:3128") if given else None
    if proxy and proxy.scheme != "http":
        raise BadInput("the proxy must be an http:// one; HTTPS endpoints are tunnelled through it")
    return proxy
