"""The user's options for talking to a server."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from cbench.harness.client.http.address import Address, Api, parse_address, split_url
from cbench.harness.client.http.redaction import Redactor, secrets_in_json
from cbench.harness.errors import BadInput

# The load given to one worker: about half of what `benchmarks/client.py --parts workers` finds that it can measure.
WORKER_TOKENS_PER_S, WORKER_REQUESTS_PER_S = 25_000, 2_000
WORKER_STREAMS = 250  # the same tokens/s, at 10 ms a token

_WORKLOAD_FIELDS = ("prompt", "messages", "stream", "max_tokens", "max_completion_tokens")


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
    extra_body: dict[str, object] = field(default_factory=dict, repr=False)
    ignore_eos: bool | None = None
    reset_cache: bool = False
    workers: int | None = None
    ray: str | None = None
    metrics_urls: Sequence[str] = field(default=(), repr=False)
    secrets: Sequence[str] = field(default=(), repr=False)  # to redact, besides those in the options above

    def __post_init__(self) -> None:
        if self.api not in (None, "completions", "chat"):
            raise BadInput(f"--api {self.api} is not known; use completions or chat")
        for name in _WORKLOAD_FIELDS:
            if self.extra_body.get(name) is not None:
                raise BadInput(f"--extra-body: {name} comes from the workload; leave it out")
        if self.extra_body.get("n") not in (None, 1):
            raise BadInput("--extra-body: n must be 1, since TTFT and TPOT are defined for one sequence")
        if self.extra_body.get("echo"):
            raise BadInput("--extra-body: echo would make the prompt count as output; leave it out")

    def addresses(self, urls: Sequence[str]) -> list[Address]:
        """They share one redactor, since a router may echo the key of any replica."""
        secrets = [*self.secrets, *secrets_in_json(self.extra_body)]
        addresses = [parse_address(url, self.headers, self.api_key, self.proxy, secrets) for url in urls]
        apis = {api for api in (self.api, *(address.api for address in addresses)) if api}
        if len(apis) > 1:
            raise BadInput("--url and --api name both the chat and the completions route; choose one")
        api = next(iter(apis), None)
        redactor = Redactor(tuple(secret for address in addresses for secret in address.redactor.secrets))
        return [replace(address, api=api, redactor=redactor) for address in addresses]

    def metrics_addresses(self, servers: Sequence[Address], default_path: str) -> list[tuple[Address, str]]:
        """Each --metrics-url as an address and a path. Keys and headers go only to a host that --url names."""
        found = []
        for url in self.metrics_urls:
            parts = split_url(url, "--metrics-url", "http://replica-0:8000/metrics")
            is_same_host = any(parts.hostname == server.host for server in servers)
            headers, api_key = (self.headers, self.api_key) if is_same_host else ((), None)
            address = parse_address(parts._replace(path="").geturl(), headers, api_key, self.proxy)
            path = parts.path.rstrip("/")
            found.append((address, default_path if path in ("", "/v1") else path))
        return found
