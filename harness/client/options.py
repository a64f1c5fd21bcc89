"""The user's options for talking to a server."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from cbench.harness.client.http.address import ANTHROPIC_HOST, Address, api_of_url, parse_address, split_url
from cbench.harness.client.http.redaction import Redactor, secrets_in_json
from cbench.harness.errors import BadInput
from cbench.harness.formatting import suggestion
from cbench.harness.workload.requests import APIS, PROMPT_FIELDS, Api, extra_body_problem

# The load given to one worker: about half of what `benchmarks/client.py --parts workers` finds that it can measure.
WORKER_TOKENS_PER_S, WORKER_REQUESTS_PER_S = 25_000, 2_000
WORKER_STREAMS = 250  # the same tokens/s, at 10 ms a token


@dataclass(frozen=True)
class ClientOptions:
    api: Api | None = None
    model: str | None = None
    fallback_model: str | None = None  # of a workload whose every request names one, for the trial request
    tokenizer: str | None = None
    dialect: str | None = None
    timeout_s: float = 600.0
    headers: Sequence[str] = field(default=(), repr=False)
    api_key: str | None = field(default=None, repr=False)
    anthropic_key: str | None = field(default=None, repr=False)  # goes before api_key, on the Messages API alone
    proxy: str | None = field(default=None, repr=False)
    extra_body: dict[str, object] = field(default_factory=dict, repr=False)
    ignore_eos: bool | None = None
    reset_cache: bool = False
    workers: int | None = None
    ray: str | None = None
    metrics_urls: Sequence[str] = field(default=(), repr=False)
    secrets: Sequence[str] = field(default=(), repr=False)  # to redact, besides those in the options above

    def __post_init__(self) -> None:
        if self.api not in (None, *APIS):
            raise BadInput(f"--api {self.api} is not known; {suggestion(str(self.api), APIS)}")
        self._check_extra_body(self.api)

    def stated_api(self, urls: Sequence[str]) -> Api | None:
        """By --api, or by a route in --url."""
        apis = [api for api in APIS if api in (self.api, *(api_of_url(url, self.api) for url in urls))]
        if len(apis) > 1:
            raise BadInput(f"--url and --api name both the {apis[1]} and the {apis[0]} route; choose one")
        return apis[0] if apis else "messages" if any(map(_is_anthropic, urls)) else None

    def addresses(self, urls: Sequence[str]) -> list[Address]:
        """They share one redactor, since a router may echo the key of any replica."""
        api = self.stated_api(urls)
        self._check_extra_body(api)
        secrets = [*self.secrets, *secrets_in_json(self.extra_body), self.api_key or "", self.anthropic_key or ""]
        addresses = [parse_address(url, self.headers, self._key(url, api), self.proxy, secrets, api) for url in urls]
        redactor = Redactor(tuple(secret for address in addresses for secret in address.redactor.secrets))
        return [replace(address, redactor=redactor) for address in addresses]

    def metrics_addresses(self, servers: Sequence[Address], default_path: str) -> list[tuple[Address, str]]:
        """Each --metrics-url as an address and a path. Keys and headers go only to a host that --url names."""
        found = []
        for url in self.metrics_urls:
            parts = split_url(url, "--metrics-url", "http://replica-0:8000/metrics")
            is_same_host = any(parts.hostname == server.host for server in servers)
            headers, api_key = (self.headers, self._key(url, servers[0].api)) if is_same_host else ((), None)
            address = parse_address(parts._replace(path="").geturl(), headers, api_key, self.proxy)
            path = parts.path.rstrip("/")
            found.append((address, default_path if path in ("", "/v1") else path))
        return found

    def _key(self, url: str, api: Api | None) -> str | None:
        """Anthropic is never sent OpenAI's key."""
        if _is_anthropic(url):
            return self.anthropic_key
        return (self.anthropic_key if api == "messages" else None) or self.api_key

    def _check_extra_body(self, api: Api | None) -> None:
        own = (PROMPT_FIELDS[api], *["max_output_tokens"] * (api == "responses")) if api else ()
        if problem := extra_body_problem(self.extra_body, ("prompt", "messages", *own)):
            raise BadInput(f"--extra-body: {problem}")


def _is_anthropic(url: str) -> bool:
    return ANTHROPIC_HOST in url.lower() and split_url(url, "--url").hostname == ANTHROPIC_HOST
