"""Layers that work on each token alone."""

from dataclasses import dataclass

from cbench.engine.sim.model.layers.kind import LayerKind, Matrix, Part, matrices_of


def _mlp(part: Part, size: float, is_gated: bool) -> list[Matrix]:
    return matrices_of(part, gate_proj=size * is_gated, up_proj=size, down_proj=size)


@dataclass(frozen=True)
class MLP(LayerKind):
    width: int
    is_gated: bool = True

    def matrices(self, hidden: int, tp: int) -> list[Matrix]:
        return _mlp("mlp", hidden * self.width / tp, self.is_gated)


@dataclass(frozen=True)
class Experts(LayerKind):
    """A mixture of experts (MoE). Each GPU has a slice of every expert, and the whole router."""

    count: int
    per_token: int
    width: int
    shared_width: int = 0  # of the shared experts, which every token passes, side by side
    is_gated: bool = True
    latent_dim: int = 0  # the routed experts work on a projection of this size, in place of the hidden state
    latent_part: Part = "mlp"  # "fixed" where the family never quantizes that projection

    @property
    def features(self) -> tuple[str, ...]:
        return ("latent experts",) if self.latent_dim else ()

    def matrices(self, hidden: int, tp: int) -> list[Matrix]:
        latent = hidden * self.latent_dim
        return [
            *_mlp("routed experts", self.count * (self.latent_dim or hidden) * self.width / tp, self.is_gated),
            *_mlp("shared experts", hidden * self.shared_width / tp, self.is_gated),
            *matrices_of(self.latent_part, fc1_latent_proj=latent, fc2_latent_proj=latent),
            *matrices_of("router", gate=hidden * self.count),
        ]
