"""What the user says about how to talk to a server."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from cbench.harness.client.address import Address, parse_address
from cbench.harness.client.bodies import Api

_SECRET_KEY = re.compile("key|token$|secret|password|auth", re.IGNORECASE)


@dataclass(frozen=True)
class ClientOptions:
    api: Api | None = None
    model: str | None = None
    tokenizer: str | None = None
    dialect: str | None = None
    timeout_s: float = 600.0
    headers: Sequence[str] = field(default=(), repr=False)
    api_key: str | None = field(default=None, repr=False)
    proxy: str | None = field(default=None, repr=False)
    extra_body: dict[str, Any] = field(default_factory=dict, repr=False)
    ignore_eos: bool | None = None
    reset_cache: bool = False
    workers: int | None = None
    ray: str | None = None

    def addresses(self, urls: Sequence[str]) -> list[Address]:
        return [
            parse_address(url, self.headers, self.api_key, self.proxy, list(_secrets_in(self.extra_body)))
            for url in urls
        ]


def _secrets_in(value: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _secrets_in(inner, is_secret or bool(_SECRET_KEY.search(key)))
    elif isinstance(value, str) and is_secret:
        yield value
