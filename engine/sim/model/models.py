"""A model as far as it decides cost and memory: a list of groups of like layers."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

from cbench.engine.core.footprint import CacheSpec
from cbench.engine.sim.model.formats import FORMATS, UNQUANTIZED, Format
from cbench.engine.sim.model.layers.kind import LayerKind, Matrix
from cbench.engine.sim.model.layers.mlp import MLP, Experts
from cbench.engine.sim.model.layout import Layout
from cbench.engine.sim.model.packaging import PLAIN, Packaging

# vLLM's Marlin kernel pads an MXFP4 expert's slice, and its input, to multiples of these.
_MXFP4_WIDTH_TILE, _MXFP4_INPUT_TILE = 128, 256


@dataclass(frozen=True)
class LayerGroup:
    """Layers of one shape and format. A model's attention and its MLPs are in separate groups."""

    layers: int
    kind: LayerKind
    formats: tuple[Format, ...] = ()  # of each of the kind's matrices. Without them, all have 16 bits

    def weights(self, hidden: int, tp: int) -> Iterator[tuple[Matrix, Format]]:
        """Of all the group's layers together, on one of `tp` GPUs."""
        for index, (part, name, parameters) in enumerate(self.kind.matrices(hidden, tp)):
            yield Matrix(part, name, self.layers * parameters), self.formats[index] if self.formats else UNQUANTIZED

    def in_formats(self, hidden: int, format_of: Callable[[Matrix], Format]) -> Self:
        matrices = self.kind.matrices(hidden, 1)
        formats = tuple(UNQUANTIZED if matrix.part in ("router", "fixed") else format_of(matrix) for matrix in matrices)
        return replace(self, formats=formats if set(formats) != {UNQUANTIZED} else ())

    def with_routed(self, hidden: int, format: Format) -> Self:
        """Only its routed experts change."""
        formats = tuple(format if matrix.part == "routed experts" else own for matrix, own in self.weights(hidden, 1))
        return replace(self, formats=formats if set(formats) != {UNQUANTIZED} else ())


@dataclass(frozen=True)
class Architecture:
    vocab: int
    hidden: int
    max_context: int
    groups: tuple[LayerGroup, ...]
    default_context: int = 0  # where YaRN gives more than config.json declares: a server must be told to allow more
    tied_embeddings: bool = False
    head_format: Format = UNQUANTIZED
    kv_dtype: Literal["auto", "fp8"] = "auto"  # what the checkpoint asks for; "auto" is 16 bits
    residual_streams: int = 1  # copies of the hidden state that run from layer to layer
    idle_parameters: int = 0  # in memory, but not multiplied for text: vision and audio towers, per-layer embeddings
    rope_values: int = 0  # the table of sines and cosines, which servers count among the weights
    packaging: Packaging = PLAIN
    caveats: tuple[str, ...] = ()  # what the checkpoint says and the simulation does not honour, each as a sentence

    @cached_property
    def parameters(self) -> float:
        """Without the layers that draft tokens, which a server loads only to speculate."""
        return sum(matrix.parameters for matrix, _ in self.weights(1)) + self._embeddings + self.idle_parameters

    @property
    def active_parameters(self) -> float:
        """Those that one token of text passes, with the embeddings."""
        unused = sum(
            matrix.parameters * (1 - experts.per_token / experts.count)
            for experts, group in self.experts
            for matrix, _ in group.weights(self.hidden, 1)
            if matrix.part == "routed experts"
        )
        return self.parameters - self.idle_parameters - unused

    @property
    def head_parameters(self) -> int:
        return self.vocab * self.hidden

    @property
    def _embeddings(self) -> int:
        """Of the input embeddings and the LM head together."""
        return self.head_parameters * (1 if self.tied_embeddings else 2)

    @property
    def layers(self) -> float:
        """In transformer layers, of which attention and an MLP are each a half."""
        return sum(group.layers for group in self.groups) / 2

    @property
    def experts(self) -> list[tuple[Experts, LayerGroup]]:
        return [(group.kind, group) for group in self.groups if isinstance(group.kind, Experts)]

    @property
    def mlp_width(self) -> int:
        """The most MLP channels that a token has in one layer. In an MoE model, those of its routed experts."""
        routed = [experts.per_token * experts.width for experts, _ in self.experts]
        return max(routed or [group.kind.width for group in self.groups if isinstance(group.kind, MLP)], default=0)

    @property
    def features(self) -> list[str]:
        """What its layers have beyond plain attention, MLPs and experts."""
        names = [name for group in self.groups for name in group.kind.features]
        return list(dict.fromkeys(names))

    def weights(self, tp: int) -> list[tuple[Matrix, Format]]:
        """The layers' matrices on one of `tp` GPUs."""
        return [weight for group in self.groups for weight in group.weights(self.hidden, tp)]

    def splits_over(self, tp: int) -> bool:
        """Tensor parallelism gives each GPU whole heads."""
        return all(group.kind.splits_over(tp) for group in self.groups)

    def unsplit_heads(self, tp: int) -> str:
        """Those that do not split over `tp` GPUs, in words."""
        return next((group.kind.heads_in_words for group in self.groups if not group.kind.splits_over(tp)), "")

    def cache_specs(self, tp: int, kv_bytes: int) -> list[CacheSpec]:
        """What the layers store on one of `tp` GPUs, with so many bytes for a value."""
        layers = Counter[CacheSpec]()
        for group in self.groups:
            for spec in group.kind.cache(tp, kv_bytes):
                layers[spec] += group.layers
        return [replace(spec, layers=count) for spec, count in layers.items()]

    def weight_bytes(self, layout: Layout) -> float:
        """On the fullest GPU, as vLLM reports them once it has loaded the model."""
        head = 0 if self.tied_embeddings else self.head_parameters * self.head_format.weight_bytes
        outside = (head + 2 * (self.head_parameters + self.idle_parameters)) / layout.tp + 2 * self.rope_values
        return self.layer_bytes(layout) + outside

    def layer_bytes(self, layout: Layout) -> float:
        """Each data-parallel rank has a copy of all but the routed experts."""
        return sum(
            matrix.parameters * format.weight_bytes * self._held(group.kind, matrix, format, layout)
            for group in self.groups
            for matrix, format in group.weights(self.hidden, layout.tp)
        )

    def _held(self, kind: LayerKind, matrix: Matrix, format: Format, layout: Layout) -> float:
        """What a GPU holds of a matrix, over its slice under tensor parallelism alone."""
        if not (isinstance(kind, Experts) and matrix.part == "routed experts"):
            return 1
        held = math.ceil(kind.count / layout.ep) / kind.count * layout.tp / layout.expert_tp
        if format.name != "mxfp4":
            return held
        width, inputs = kind.width / layout.expert_tp, kind.latent_dim or self.hidden
        return held * (1 + -width % _MXFP4_WIDTH_TILE / width) * (1 + -inputs % _MXFP4_INPUT_TILE / inputs)

    def block_widths(self) -> list[tuple[MLP | Experts, int]]:
        """Each MLP or routed expert in block FP8, and its block. A GPU's slice of its width must be whole blocks."""
        widths = (
            (group.kind, format.block)
            for group in self.groups
            if isinstance(group.kind, MLP | Experts)
            for matrix, format in group.weights(self.hidden, 1)
            if format.block and matrix.name == "down_proj" and matrix.part != "shared experts"
        )
        return list(dict.fromkeys(widths))

    @cached_property
    def quantization(self) -> str:
        """The name of the format that most of the quantized weights have."""
        quantized = [(matrix, format) for matrix, format in self.weights(1) if format != UNQUANTIZED]
        return _commonest(quantized).name

    @cached_property
    def dense_format(self) -> Format:
        """That of most of the weights that every token uses."""
        return _commonest([(matrix, format) for matrix, format in self.weights(1) if matrix.part != "routed experts"])

    def quantized(self, name: str) -> Self:
        """As --quantization asks: every layer in that format, unless it is the checkpoint's own.

        The LM head stays in 16 bits. As in published checkpoints, FP4 and MXFP4 apply only to the routed experts of a
        model that has them.
        """
        if name in ("auto", self.quantization):
            return self
        format = FORMATS[name]
        if name not in ("fp4", "mxfp4") or not self.experts:
            return self.in_formats(format, format)
        return replace(self, groups=tuple(group.with_routed(self.hidden, format) for group in self.groups))

    def in_formats(self, dense: Format, routed: Format) -> Self:
        def format_of(matrix: Matrix) -> Format:
            return routed if matrix.part == "routed experts" else dense

        groups = tuple(group.in_formats(self.hidden, format_of) for group in self.groups)
        return replace(self, groups=groups, head_format=UNQUANTIZED)


def _commonest(weights: list[tuple[Matrix, Format]]) -> Format:
    totals = dict.fromkeys((format for _, format in weights), 0.0)
    for matrix, format in weights:
        totals[format] += matrix.parameters
    return max(totals, key=totals.__getitem__, default=UNQUANTIZED)
