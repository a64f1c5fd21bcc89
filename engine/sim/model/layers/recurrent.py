"""Layers that keep a state of fixed size for each sequence, in place of a cache of its tokens."""

from abc import abstractmethod
from dataclasses import dataclass

from cbench.engine.core.footprint import CacheSpec
from cbench.engine.sim.model.layers.kind import LayerKind, Matrix, Scan, matrices_of

_CHUNK_TOKENS = 64  # kernels scan a prompt in chunks, with attention inside each and a state between them


@dataclass(frozen=True, kw_only=True)
class Recurrent(LayerKind):
    """A short convolution, and then a matrix of `key_dim` by `value_dim` for each head, which every token updates."""

    heads: int
    key_heads: int  # heads share their queries and keys in so many groups
    key_dim: int
    value_dim: int
    conv_tokens: int = 4
    state_value_bytes: int = 4

    @abstractmethod
    def _projections(self, hidden: int, tp: int) -> list[Matrix]: ...

    def _values(self, tp: int) -> float:
        return self.heads / tp * self.value_dim

    def _channels(self, tp: int) -> float:
        """Queries, keys and values, which all pass the convolution."""
        return 2 * max(self.key_heads // tp, 1) * self.key_dim + self._values(tp)

    def matrices(self, hidden: int, tp: int) -> list[Matrix]:
        return self._projections(hidden, tp) + matrices_of("fixed", conv1d=self.conv_tokens * self._channels(tp))

    @property
    def heads_in_words(self) -> str:
        return f"{self.heads} recurrent heads in {self.key_heads} groups"

    def splits_over(self, tp: int) -> bool:
        return self.heads % tp == 0 and (self.key_heads % tp == 0 or self.key_heads == 1)

    def cache(self, tp: int, kv_bytes: int) -> list[CacheSpec]:
        """The KV cache's format does not apply to a state."""
        return [CacheSpec(1, state_bytes=round(scan.state_bytes)) for scan in self.scans(tp)]

    def scans(self, tp: int) -> list[Scan]:
        state_values, channels = self._values(tp) * self.key_dim, self._channels(tp)
        state_bytes = state_values * self.state_value_bytes + 2 * (self.conv_tokens - 1) * channels
        # The convolution and the scan each read and write the channels, and each chunk's state is written and read.
        token_bytes = 2 * (4 * channels + 2 * state_values / _CHUNK_TOKENS)
        # A token meets the state three times: to recall, to update and to answer. It also attends within its chunk.
        token_flops = 2 * (3 * state_values + _CHUNK_TOKENS * self.heads / tp * (self.key_dim + self.value_dim))
        return [Scan(state_bytes, token_bytes, token_flops)]


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(Recurrent):
    """The linear attention of Qwen3-Next and Qwen3.5."""

    @property
    def features(self) -> tuple[str, ...]:
        return ("linear attention",)

    def _projections(self, hidden: int, tp: int) -> list[Matrix]:
        values = hidden * self._values(tp)
        large = matrices_of(
            "linear attention", in_proj_qkv=hidden * self._channels(tp), in_proj_z=values, out_proj=values
        )
        return large + matrices_of("fixed", in_proj_ba=2 * hidden * self.heads / tp)


@dataclass(frozen=True, kw_only=True)
class KimiDeltaAttention(Recurrent):
    """KDA, the linear attention of Kimi-Linear and Kimi-K3. It forgets at a rate for each channel."""

    has_full_rank_gate: bool = False

    @property
    def features(self) -> tuple[str, ...]:
        return ("linear attention",)

    def _projections(self, hidden: int, tp: int) -> list[Matrix]:
        full_rank, low_rank = hidden * self._values(tp), self.key_dim * (hidden + self._values(tp))
        return matrices_of(
            "attention",
            **dict.fromkeys(("q_proj", "k_proj", "v_proj", "o_proj"), full_rank),
            g_proj=full_rank if self.has_full_rank_gate else low_rank,
            f_b_proj=low_rank,
            b_proj=hidden * self.heads / tp,
        )


@dataclass(frozen=True, kw_only=True)
class Mamba(Recurrent):
    """Mamba-2. Its groups are the `key_heads`, and its state size is the `key_dim`."""

    @property
    def features(self) -> tuple[str, ...]:
        return ("Mamba layers",)

    def _projections(self, hidden: int, tp: int) -> list[Matrix]:
        inputs = self._channels(tp) + self._values(tp) + self.heads / tp  # with a gate, and a time step for each head
        return matrices_of("linear attention", in_proj=hidden * inputs, out_proj=hidden * self._values(tp))
