"""Matches a checkpoint's lists of modules, such as those left in 16 bits, against a model's matrices."""

import fnmatch
import re
from collections.abc import Iterable, Mapping

from cbench.engine.core.errors import OptionError
from cbench.engine.sim.model.layers.kind import Matrix, Part

_MOE_MODULES = ("mlp", "block_sparse_moe", "feed_forward", "ffn", "mixer")
# What families call the module that holds each part of a layer. One routed expert stands for all.
_MODULES: dict[Part, tuple[str, ...]] = {
    "attention": ("self_attn", "attn", "mixer"),
    "linear attention": ("linear_attn", "mixer"),
    "mlp": ("mlp", "feed_forward", "mixer"),
    "shared experts": (
        *(f"{module}.shared_experts" for module in _MOE_MODULES),
        *("mlp.shared_expert", "feed_forward.shared_expert", "share_expert"),
    ),
    "routed experts": (*(f"{module}.experts.0" for module in _MOE_MODULES), "moe"),
}
_OTHER_NAMES = {
    "gate_proj": ("w1", "gate_up_proj"),
    "up_proj": ("w3", "gate_up_proj"),
    "down_proj": ("w2",),
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), ("qkv_proj",)),
    **dict.fromkeys(("in_proj_qkv", "in_proj_z"), ("in_proj_qkvz",)),
}
HEAD_PATHS = ("lm_head", "head")
# The ways from a checkpoint's root to its language model. Those to a tower or to the drafting layers differ.
_ROOTS = ("", "model.", "model.language_model.", "language_model.", "language_model.model.", "backbone.")
_ROOT = re.compile(r"^((model|language_model|backbone|transformer)\.)+")
_EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d+")


def module_paths(index: int, matrix: Matrix, own_modules: Mapping[Part, tuple[str, ...]]) -> list[str]:
    """Each name that this matrix of a layer may have, from the language model's root."""
    modules = own_modules.get(matrix.part) or _MODULES[matrix.part]
    names = (matrix.name, *_OTHER_NAMES.get(matrix.name, ()))
    return [f"layers.{index}.{module}.{name}" for module in modules for name in names]


class ModuleList:
    """An entry is a name, a pattern with wildcards, or `re:` and a regular expression. It covers what lies under it."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._names, wildcards, self._expressions = set(), set(), []
        for entry in entries:
            if entry.startswith("re:"):
                try:
                    self._expressions.append(re.compile(entry.removeprefix("re:")))
                except re.error as error:
                    raise OptionError(f"{entry} in its list of quantized modules is not valid: {error}") from error
            elif "*" in entry:
                wildcards.add(_ROOT.sub("", entry))
            else:
                self._names.add(_EXPERT_NUMBER.sub("0", _ROOT.sub("", entry)))
        patterns = [fnmatch.translate(f"{wildcard}.*") for wildcard in wildcards]
        self._wildcards = re.compile("|".join(patterns)) if patterns else None

    def covers(self, paths: Iterable[str]) -> bool:
        return any(self._has_name(path) or self._has_pattern(path) for path in paths)

    def _has_name(self, path: str) -> bool:
        """Only whole parts of a name count, so that `gate` is the router and not `gate_proj`."""
        parts = path.split(".")
        runs = (".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end))
        return bool(self._names) and not self._names.isdisjoint(runs)

    def _has_pattern(self, path: str) -> bool:
        if self._wildcards and (self._wildcards.match(f"{path}.") or self._wildcards.match(f"model.{path}.")):
            return True
        return any(expression.match(root + path) for expression in self._expressions for root in _ROOTS)
