"""Finds a model, and reads its architecture from the configuration files of a Hugging Face checkpoint."""

import json
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from cbench.engine.checkpoint import config_folder, read_json
from cbench.engine.core.errors import EngineError, OptionError
from cbench.engine.core.quantization import QUANTIZATION_FILES, Json
from cbench.engine.core.wording import suggestion
from cbench.engine.sim.model.built_in import BUILT_IN_MODELS, built_in_model
from cbench.engine.sim.model.checkpoints.context import read_context
from cbench.engine.sim.model.checkpoints.families import FAMILIES, NEMOTRON_H_PATTERNS, Family
from cbench.engine.sim.model.checkpoints.keys import Count, Keys, Ratio
from cbench.engine.sim.model.checkpoints.modules import module_paths
from cbench.engine.sim.model.checkpoints.quantization import CheckpointFormats
from cbench.engine.sim.model.checkpoints.towers import read_towers
from cbench.engine.sim.model.checkpoints.transformer import grouped_attention, hidden_size, layer_count
from cbench.engine.sim.model.checkpoints.unknown import check_unknown_family, refuse_foreign_kinds
from cbench.engine.sim.model.formats import UNQUANTIZED, Format
from cbench.engine.sim.model.layers.kind import LayerKind, Matrix
from cbench.engine.sim.model.layers.mlp import Experts
from cbench.engine.sim.model.models import Architecture, LayerGroup
from cbench.engine.sim.model.packaging import read_packaging

_MAX_LAYERS = 1024  # each is read on its own, and no model has a quarter as many


def find_architecture(model: str) -> Architecture:
    """Of a built-in model, a folder or a hub name. It downloads nothing but the configuration files."""
    if not Path(model).is_dir() and (architecture := built_in_model(model)):
        return architecture
    try:
        folder = config_folder(model)
    except EngineError as error:
        if "/" in model or Path(model).exists():
            raise
        hint = suggestion(model, BUILT_IN_MODELS)
        raise OptionError(f"--model {model} is no folder, hub model or built-in model; {hint}") from error
    files = {name: read_json(folder / name) for name in ("config.json", *QUANTIZATION_FILES)}
    try:
        return _remembered_architecture(json.dumps(files))
    except OptionError as error:
        raise OptionError(f"--model {model} cannot be simulated: {error}") from error


@lru_cache(maxsize=16)
def _remembered_architecture(files_json: str) -> Architecture:
    """A search asks for its model again with each machine that it tries."""
    files = json.loads(files_json)
    return architecture_from_config(files.pop("config.json"), files)


def architecture_from_config(content: Json, files: Mapping[str, Json] | None = None) -> Architecture:
    """`files` holds the contents of the quantizers' own files beside config.json."""
    fields = _language_model_fields(content)
    known = FAMILIES.get(str(fields.get("model_type")).removesuffix("_text"))
    family = known or Family()
    keys = Keys({**family.defaults, **fields})
    try:
        layers = _read_layers(keys, family)
        vocab, hidden = keys.size("vocab_size", "padded_vocab_size"), hidden_size(keys)
    except OptionError as error:
        if known:
            raise
        refuse_foreign_kinds(keys)  # that is a better reason than a key that such a model does not have
        raise OptionError(f"{error}; is it a decoder-only transformer?") from error
    formats = CheckpointFormats(content, files or {})
    context, is_tied = read_context(keys), keys.flag("tie_word_embeddings")
    tower_parameters, tower_caveats = read_towers(content, hidden)
    # Gemma's small models give each layer an embedding of its own, with three small projections.
    layer_vocab = keys.size("vocab_size_per_layer_input", default=vocab)
    layer_embeddings = len(layers) * keys.count("hidden_size_per_layer_input") * (layer_vocab + 3 * hidden)
    rope_values, streams = context.positions * _rotary_dim(keys), keys.size("hc_mult", default=1)
    refuse_foreign_kinds(keys)
    ignored = [caveat for key, caveat in family.caveats.items() if keys.get(Any, key, default=None)]
    family_caveats = ignored if known else check_unknown_family(keys)
    model = Architecture(
        vocab=vocab,
        hidden=hidden,
        max_context=context.tokens,
        default_context=context.default_tokens,
        groups=_groups(layers, hidden, family, formats),
        tied_embeddings=is_tied,
        head_format=UNQUANTIZED if is_tied else formats.of_head(),
        kv_dtype="fp8" if family.has_fp8_cache else formats.kv_dtype,
        residual_streams=streams,
        idle_parameters=tower_parameters + layer_embeddings,
        rope_values=rope_values,
        packaging=read_packaging(content, fields),
        caveats=(*family_caveats, *formats.caveats, *tower_caveats),
    )
    if not any(spec.token_bytes for spec in model.cache_specs(1, 2)):
        raise OptionError("none of its layers keeps a KV cache, by which the scheduler counts memory")
    return model


def _language_model_fields(content: Json) -> Json:
    """A multimodal model nests its language model, and DBRX its attention and MLP."""
    fields = dict(content)
    for name in ("text_config", "llm_config", "language_config", "attn_config", "ffn_config"):
        if isinstance(section := content.get(name), dict):
            del fields[name]
            fields |= {key: value for key, value in section.items() if value != ""}
    given = {key: value for key, value in fields.items() if value is not None}
    if isinstance(pattern := given.get(NEMOTRON_H_PATTERNS[0]), list):  # Nemotron may give no count beside it
        given.setdefault("num_hidden_layers", len(pattern))
    return given


def _read_layers(keys: Keys, family: Family) -> list[list[LayerKind]]:
    count = layer_count(keys)
    if count > _MAX_LAYERS:
        raise OptionError(f"config.json has {count:,} layers, and at most {_MAX_LAYERS:,} are read")
    overrides = keys.get(dict[str, dict[str, Any]], "per_layer_config", default={})
    by_index = {index.lstrip("0") or "0": values for index, values in overrides.items()}
    return [family.layer(keys.overlaid(by_index.get(str(index), {})), index) for index in range(count)]


def _groups(
    layers: list[list[LayerKind]], hidden: int, family: Family, formats: CheckpointFormats
) -> tuple[LayerGroup, ...]:
    has_experts = any(isinstance(kind, Experts) for kinds in layers for kind in kinds)

    def alone(index: int, kind: LayerKind) -> LayerGroup:
        def format_of(matrix: Matrix) -> Format:
            paths = module_paths(index, matrix, family.modules)
            return formats.of_matrix(paths, is_routed=matrix.part == "routed experts", has_experts=has_experts)

        return LayerGroup(1, kind).in_formats(hidden, format_of)

    counts = Counter(alone(index, kind) for index, kinds in enumerate(layers) for kind in kinds)
    return tuple(LayerGroup(count, group.kind, group.formats) for group, count in counts.items())


def _rotary_dim(keys: Keys) -> int:
    share = keys.get(Ratio, "partial_rotary_factor", "rope_parameters.partial_rotary_factor", "rotary_pct", default=1)
    return keys.get(Count, "rotary_dim", "qk_rope_head_dim", default=int(share * grouped_attention(keys).head_dim))
