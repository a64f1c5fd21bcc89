"""Layers that attend to a cache of earlier tokens."""

from dataclasses import dataclass

from cbench.engine.core.footprint import CacheSpec
from cbench.engine.sim.model.layers.kind import CacheRead, LayerKind, Matrix, matrices_of

_SCALED_VALUES = 128  # DeepSeek's FP8 caches keep a float32 scale for so many values


@dataclass(frozen=True)
class Attention(LayerKind):
    """Multi-head or grouped-query attention, over all tokens, a sliding window or a chunk."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int = 0
    is_chunked: bool = False
    value_dim: int = 0  # where it differs from `head_dim`
    gate_dim: int = 0  # of the gate on each head's output
    keys_are_values: bool = False  # one projection makes both, though both are stored
    shares_kv: bool = False  # it reads an earlier layer's cache, and stores nothing

    @property
    def features(self) -> tuple[str, ...]:
        has = {"chunked attention": self.is_chunked, "layers that share a KV cache": self.shares_kv}
        return tuple(name for name, applies in has.items() if applies)

    @property
    def _width(self) -> int:
        """Of one head's key and value together."""
        return self.head_dim + (self.value_dim or self.head_dim)

    def _local_kv_heads(self, tp: int) -> int:
        """KV heads are replicated when there are fewer of them than GPUs."""
        return max(self.kv_heads // tp, 1)

    def matrices(self, hidden: int, tp: int) -> list[Matrix]:
        heads, value_dim = self.heads / tp, self.value_dim or self.head_dim
        kv_heads = 0 if self.shares_kv else self._local_kv_heads(tp)
        return matrices_of(
            "attention",
            q_proj=hidden * heads * (self.head_dim + self.gate_dim),
            k_proj=hidden * kv_heads * self.head_dim,
            v_proj=0 if self.keys_are_values else hidden * kv_heads * value_dim,
            o_proj=hidden * heads * value_dim,
        )

    @property
    def heads_in_words(self) -> str:
        return f"{self.heads} attention heads and {self.kv_heads} KV heads"

    def splits_over(self, tp: int) -> bool:
        return self.heads % tp == 0 and (self.kv_heads % tp == 0 or tp % self.kv_heads == 0)

    def cache(self, tp: int, kv_bytes: int) -> list[CacheSpec]:
        [read] = self.reads(tp, kv_bytes)
        return [] if self.shares_kv else [CacheSpec(1, read.token_bytes, self.window, self.is_chunked)]

    def reads(self, tp: int, kv_bytes: int) -> list[CacheRead]:
        """A chunk is read as a sliding window of its size, which is the most that it holds."""
        kv_heads, width = self._local_kv_heads(tp), self._width
        size = kv_heads * width * kv_bytes
        return [CacheRead(size, self.heads / tp, kv_heads, width, width, kv_bytes == 1, self.window)]


@dataclass(frozen=True)
class LatentAttention(LayerKind):
    """Multi-head latent attention (MLA): all heads read one compressed vector, which every GPU stores whole."""

    heads: int
    q_rank: int  # 0 when queries are not compressed
    kv_rank: int = 512
    nope_dim: int = 128
    rope_dim: int = 64
    value_dim: int = 128
    is_gated: bool = False

    @property
    def features(self) -> tuple[str, ...]:
        return ("latent attention",)

    def matrices(self, hidden: int, tp: int) -> list[Matrix]:
        heads = self.heads / tp
        queries, outputs = heads * (self.nope_dim + self.rope_dim), heads * self.value_dim
        return matrices_of(
            "attention",
            q_proj=0 if self.q_rank else hidden * queries,
            q_a_proj=hidden * self.q_rank,
            q_b_proj=self.q_rank * queries,
            kv_a_proj_with_mqa=hidden * (self.kv_rank + self.rope_dim),
            kv_b_proj=self.kv_rank * (heads * self.nope_dim + outputs),
            g_proj=hidden * outputs * self.is_gated,
            o_proj=hidden * outputs,
        )

    @property
    def heads_in_words(self) -> str:
        return f"{self.heads} attention heads"

    def splits_over(self, tp: int) -> bool:
        return self.heads % tp == 0

    def cache(self, tp: int, kv_bytes: int) -> list[CacheSpec]:
        return [CacheSpec(1, read.token_bytes) for read in self.reads(tp, kv_bytes)]

    def reads(self, tp: int, kv_bytes: int) -> list[CacheRead]:
        """A decode works on the compressed vector itself, and a prompt on the heads that it expands to."""
        size = (self.kv_rank + self.rope_dim) * kv_bytes
        widths = 2 * self.kv_rank + self.rope_dim, self.nope_dim + self.rope_dim + self.value_dim
        return [CacheRead(size, self.heads / tp, 1, *widths, kv_bytes == 1)]


@dataclass(frozen=True)
class Indexer:
    """Scores every earlier token by one small key, to pick those that attention reads.

    DeepSeek's makes its queries from the compressed ones, keeps its keys in FP8, and runs whole on every GPU. MiniMax's
    has no `q_rank`: it keeps 16 bits, and its heads are divided as KV heads are.
    """

    heads: int
    head_dim: int
    q_rank: int = 0

    def _local_heads(self, tp: int) -> int:
        return self.heads if self.q_rank else max(self.heads // tp, 1)

    def matrices(self, hidden: int, tp: int) -> list[Matrix]:
        queries, keys = self._local_heads(tp) * self.head_dim, hidden * self.head_dim
        if not self.q_rank:
            return matrices_of("attention", index_q_proj=hidden * queries, index_k_proj=keys)
        projections = {"indexer.wq_b": self.q_rank * queries, "indexer.wk": keys}
        return matrices_of("attention", **projections) + matrices_of("fixed", weights_proj=hidden * self.heads)

    def read(self, tp: int) -> CacheRead:
        size = self.head_dim * (1 + 4 / _SCALED_VALUES if self.q_rank else 2)
        return CacheRead(size, self._local_heads(tp), 1, self.head_dim, self.head_dim, is_fp8=bool(self.q_rank))


@dataclass(frozen=True)
class SparseAttention(LayerKind):
    """Stores every token, and reads only the `top_k` that an indexer picks."""

    attention: Attention | LatentAttention
    top_k: int
    indexer: Indexer | None  # None where it takes an earlier layer's picks

    @property
    def features(self) -> tuple[str, ...]:
        return ("sparse attention", *self.attention.features)

    @property
    def stages(self) -> int:
        """An indexer projects, rotates, stores and attends, as attention itself does."""
        return 2 if self.indexer else 1

    def matrices(self, hidden: int, tp: int) -> list[Matrix]:
        return self.attention.matrices(hidden, tp) + (self.indexer.matrices(hidden, tp) if self.indexer else [])

    @property
    def heads_in_words(self) -> str:
        return self.attention.heads_in_words

    def splits_over(self, tp: int) -> bool:
        return self.attention.splits_over(tp)

    def cache(self, tp: int, kv_bytes: int) -> list[CacheSpec]:
        return [CacheSpec(1, sum(read.token_bytes for read in self.reads(tp, kv_bytes)))]

    def reads(self, tp: int, kv_bytes: int) -> list[CacheRead]:
        attention = self.attention
        [read] = attention.reads(tp, kv_bytes)
        if isinstance(attention, LatentAttention) and kv_bytes == 1:  # it has scales, and RoPE's part keeps 16 bits
            read = read._replace(token_bytes=attention.kv_rank * (1 + 4 / _SCALED_VALUES) + 2 * attention.rope_dim)
        picked = read._replace(span=self.top_k, is_gathered=True)
        return [picked, self.indexer.read(tp)] if self.indexer else [picked]


@dataclass(frozen=True)
class CompressedAttention(LayerKind):
    """DeepSeek-V4's: all heads read one vector for each token of a short window, and one for each `ratio` tokens."""

    heads: int
    head_dim: int
    rope_dim: int
    q_rank: int
    output_groups: int
    output_rank: int
    window: int
    ratio: int = 0  # 0 has only the window
    top_k: int = 0  # of the compressed vectors; 0 reads all
    indexer: Indexer | None = None

    @property
    def features(self) -> tuple[str, ...]:
        return ("compressed attention",)

    @property
    def stages(self) -> int:
        """Attention, its compressor, and an indexer with a compressor of its own."""
        return 1 + bool(self.ratio) + 2 * bool(self.indexer)

    @property
    def _overlap(self) -> int:
        """With an indexer, each compressed vector also takes in the tokens of the one before."""
        return 2 if self.indexer else 1

    @property
    def _compressor_width(self) -> int:
        """A value and a score for each channel that is compressed, the indexer's keys included."""
        channels = self.head_dim + (self.indexer.head_dim if self.indexer else 0)
        return 2 * self._overlap * channels if self.ratio else 0

    @property
    def waiting(self) -> CacheSpec:
        """The tokens that wait to be compressed, which are one more window, in float32."""
        return CacheSpec(1, 4 * self._compressor_width, self._overlap * self.ratio)

    def matrices(self, hidden: int, tp: int) -> list[Matrix]:
        queries = self.heads / tp * self.head_dim
        projections = matrices_of(
            "attention",
            wq_a=hidden * self.q_rank,
            wq_b=self.q_rank * queries,
            wkv=hidden * self.head_dim,
            wo_a=queries * self.output_rank,
            wo_b=self.output_groups / tp * self.output_rank * hidden,
        )
        indexing = self.indexer.matrices(hidden, tp) if self.indexer else []
        queries_only = [matrix for matrix in indexing if matrix.name != "indexer.wk"]  # the compressor makes its keys
        return projections + queries_only + matrices_of("fixed", compressor=hidden * self._compressor_width)

    @property
    def heads_in_words(self) -> str:
        return f"{self.heads} attention heads in {self.output_groups} groups"

    def splits_over(self, tp: int) -> bool:
        return self.heads % tp == 0 and self.output_groups % tp == 0

    def cache(self, tp: int, kv_bytes: int) -> list[CacheSpec]:
        recent, *compressed = self.reads(tp, kv_bytes)
        window = CacheSpec(1, recent.token_bytes, self.window)
        if not self.ratio:
            return [window]
        return [CacheSpec(1, sum(read.token_bytes for read in compressed) / self.ratio), window, self.waiting]

    def reads(self, tp: int, kv_bytes: int) -> list[CacheRead]:
        # In FP8, RoPE's part keeps 16 bits, and each 64 values have a scale of one byte.
        size = self.head_dim + self.rope_dim + self.head_dim // 64 if kv_bytes == 1 else 2 * self.head_dim
        width = 2 * self.head_dim
        read = CacheRead(size, self.heads / tp, 1, width, width, kv_bytes == 1, self.window, is_gathered=True)
        if not self.ratio:
            return [read]
        older = [read._replace(span=self.top_k * self.ratio), *([self.indexer.read(tp)] if self.indexer else [])]
        return [read, *(other._replace(keys_per_token=1 / self.ratio) for other in older)]
