"""What a request holds beside its prompt and its length, and the APIs that can carry it."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from cbench.harness.workload.schedule.seed import Seed

Api = Literal["completions", "chat", "responses", "messages", "embeddings"]
APIS: tuple[Api, ...] = get_args(Api)
ROUTES: dict[Api, str] = {  # chat comes first, since its route ends in that of completions
    "chat": "/chat/completions",
    "completions": "/completions",
    "responses": "/responses",
    "messages": "/messages",
    "embeddings": "/embeddings",
}
PROMPT_FIELDS: dict[Api, str] = {
    "completions": "prompt",
    "chat": "messages",
    "responses": "input",
    "messages": "messages",
    "embeddings": "input",
}
LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
TOOL_CHOICES = ("auto", "required", "none")
TOOLS, SCHEMA, IMAGES = "tools", "a JSON schema", "images"  # features, as messages name them


def route_api(path: str) -> Api | None:
    return next((api for api, route in ROUTES.items() if path.endswith(route)), None)


def extra_body_problem(fields: dict[str, Any], prompt_fields: tuple[str, ...]) -> str | None:
    for name in (*prompt_fields, "stream", "max_tokens", "max_completion_tokens"):
        if fields.get(name) is not None:
            return f"{name} comes from the workload; leave it out"
    if fields.get("n") not in (None, 1):
        return "n must be 1, since TTFT and TPOT are defined for one sequence"
    return "echo would make the prompt count as output; leave it out" if fields.get("echo") else None


class VerbatimRequest(NamedTuple):
    """A row of a file that is a request's whole body."""

    prompt: bytes  # that field with its name, as JSON. It may be megabytes, and nothing changes it
    fields: bytes  # the others, as a JSON object
    apis: tuple[Api, ...]  # that it could be written for
    model: str | None
    max_tokens: int | None
    is_limit_added: bool  # max_tokens stood beside the request, and is not among its fields
    features: frozenset[str]
    secrets: tuple[str, ...]


class ImageSize(NamedTuple):
    width: int
    height: int


@dataclass(frozen=True)
class Extras:
    """Of a class."""

    seed: Seed = field(default_factory=lambda: Seed(()))
    models: tuple[str, ...] = ()
    is_round_robin: bool = False
    extra_body: dict[str, Any] = field(default_factory=dict, repr=False)
    tools: tuple[dict[str, Any], ...] = field(default=(), repr=False)  # a function as in the Responses API
    tool_choice: str | None = None  # one of TOOL_CHOICES, or a function's name
    json_schema: dict[str, Any] | None = None  # its name, the schema and any `strict`
    image_counts: tuple[int, int] = (0, 0)  # the fewest and the most in a request
    image_sizes: dict[ImageSize, float] = field(default_factory=dict)  # with their weights
    batch_size: int = 1  # the inputs among which an embeddings request's tokens are divided
    reasoning: float = 0.0  # the share of a simulated response that comes before its answer

    @property
    def features(self) -> list[str]:
        has = {TOOLS: self.tools, SCHEMA: self.json_schema, IMAGES: self.image_counts[1]}
        return [name for name, given in has.items() if given]

    @property
    def constrains_output(self) -> bool:
        """A grammar then ends the response, and a server cannot go on past its end."""
        return bool(self.json_schema) or self.tool_choice not in (None, "auto", "none")

    def reasoning_tokens(self, output_tokens: Any) -> Any:
        """Of one length, or of an array of them."""
        return output_tokens * round(self.reasoning * 1e6) // 1_000_000

    def model_of(self, session: int) -> str | None:
        if len(self.models) < 2:
            return self.models[0] if self.models else None
        place = session if self.is_round_robin else (self.seed / "model").draw(session)
        return self.models[place % len(self.models)]

    def images_of(self, index: int) -> list[ImageSize]:
        fewest, most = self.image_counts
        count = fewest + (self.seed / "images").draw(index) % (most - fewest + 1) if most else 0
        shares = [(self.seed / "images" / number).draw(index) / 2**64 for number in range(count)]
        return [self._size_at(share) for share in shares]

    def _size_at(self, share: float) -> ImageSize:
        edges = np.cumsum([*self.image_sizes.values()])
        return [*self.image_sizes][int(edges.searchsorted(share * edges[-1]))]


NO_EXTRAS = Extras()
