"""What every kind of layer says about itself. A transformer layer is two of them: attention, and an MLP."""

from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

from cbench.engine.core.footprint import CacheSpec

# Checkpoints choose a format for each part. They never quantize a router, or what is "fixed".
Part = Literal["attention", "linear attention", "mlp", "shared experts", "routed experts", "head", "router", "fixed"]


class Matrix(NamedTuple):
    part: Part
    name: str  # as most checkpoints name it
    parameters: float


class CacheRead(NamedTuple):
    """One pass of a query over the tokens before it."""

    token_bytes: float  # read for each key
    heads: float  # of queries
    kv_heads: int
    decode_width: int  # multiply-adds for one head and one key
    prefill_width: int
    is_fp8: bool
    span: int = 0  # it reads at most so many tokens' keys; 0 reads all
    keys_per_token: float = 1.0  # under 1 where the cache is compressed
    is_gathered: bool = False  # each query picks its own keys, so a prompt's queries cannot share a multiplication


class Scan(NamedTuple):
    """The update of a recurrent state."""

    state_bytes: float  # each step reads and writes them for each sequence
    token_bytes: float  # moved for each token
    token_flops: float


class LayerKind(ABC):
    """Sizes are those of one layer on one of `tp` GPUs."""

    @property
    def features(self) -> tuple[str, ...]:
        """What sets it apart from plain attention and MLPs. An error band says which of these were measured."""
        return ()

    @property
    def stages(self) -> int:
        """Runs of small kernels, each of which takes the fixed time of half a transformer layer."""
        return 1

    @property
    def heads_in_words(self) -> str:
        """What tensor parallelism must split."""
        return ""

    @abstractmethod
    def matrices(self, hidden: int, tp: int) -> list[Matrix]:
        """Norms and biases are too small to count."""

    def splits_over(self, tp: int) -> bool:
        return True

    def cache(self, tp: int, kv_bytes: int) -> list[CacheSpec]:
        return []

    def reads(self, tp: int, kv_bytes: int) -> list[CacheRead]:
        return []

    def scans(self, tp: int) -> list[Scan]:
        return []


def matrices_of(part: Part, **parameters: float) -> list[Matrix]:
    """Those of no size are left out."""
    return [Matrix(part, name, count) for name, count in parameters.items() if count]
