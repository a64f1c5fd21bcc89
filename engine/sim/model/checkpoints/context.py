"""The longest context that a checkpoint allows."""

from typing import Any, NamedTuple

from cbench.engine.sim.model.checkpoints.keys import Keys, Ratio

_YARN = ("yarn", "deepseek_yarn")
_ALREADY_SCALED = ("su", "longrope", "llama3", "deepseek_llama_scaling", "proportional")  # as vLLM takes them
_LONGEST = 1 << 30


class Context(NamedTuple):
    tokens: int
    positions: int  # in the table of sines and cosines
    default_tokens: int  # the most that a server takes unless it is told to allow more; 0 if that is all of them


def declared_context(keys: Keys) -> int:
    names = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
    allowed = keys.get(float, "model_max_length", default=0)  # tokenizers write 1e30 for no limit
    allowed = int(allowed) if 0 < allowed <= _LONGEST else 0
    return max(keys.size(*names, "max_seq_length", "seq_len", default=allowed or 2048), allowed, 2)


def read_context(keys: Keys) -> Context:
    """Linear and dynamic RoPE scaling multiply the declared context, and YaRN the one that the model was trained on.

    vLLM 0.19 derives all of that. vLLM 0.36 and SGLang expect config.json to declare what YaRN gives.
    """
    declared = stretched = by_yarn = declared_context(keys)
    for rope in _rope_settings(keys):
        kind, factor = rope.text("rope_type", "type"), rope.get(Ratio, "factor", default=1)
        if kind in _YARN:
            by_yarn = max(by_yarn, int(factor * rope.size("original_max_position_embeddings", default=declared)))
        elif kind not in _ALREADY_SCALED:
            stretched = max(stretched, int(factor * declared))
    positions = max(stretched, by_yarn)
    if keys.text("model_type").startswith("gemma3"):  # it declares the context that it has after scaling
        return Context(declared, positions, 0)
    return Context(positions, positions, stretched if by_yarn > stretched else 0)


def _rope_settings(keys: Keys) -> list[Keys]:
    """A model may have a set for each type of layer."""
    sections = [keys.get(Any, name, default=None) for name in ("rope_parameters", "rope_scaling")]
    settings = [section for section in sections if isinstance(section, dict)]
    nested = [value for section in settings for value in section.values() if isinstance(value, dict)]
    return [Keys(section, "config.json's RoPE settings") for section in settings + nested]
