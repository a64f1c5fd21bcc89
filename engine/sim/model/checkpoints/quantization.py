"""Reads the format of each part of a checkpoint, from the settings that its quantizer wrote."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from cbench.engine.core.quantization import Json, quantization_keys
from cbench.engine.sim.model.checkpoints.keys import Keys, Ratio, Size
from cbench.engine.sim.model.checkpoints.modules import HEAD_PATHS, ModuleList
from cbench.engine.sim.model.formats import FORMATS, UNQUANTIZED, Format

_EXCLUSION_KEYS = (
    *("ignore", "ignored_layers", "exclude", "exclude_modules"),
    *("modules_to_not_convert", "llm_int8_skip_modules"),
)
_INTEGER_GROUP = 128  # weights that share a scale, where the settings do not say
_MX_GROUP = 32  # and in the MX formats, whose scale is one byte
_MIXED = "mixed_precision"
# Settings that change sizes or speeds, and that are not modelled.
_UNMODELLED_KEYS = (
    *("sparsity_config", "transform_config", "dynamic", "modules_in_block_to_quantize", "modules_to_convert"),
    *("layer_quant_config", "extra_config"),
)


class CheckpointFormats:
    """`files` holds the contents of the quantizers' own files beside config.json."""

    def __init__(self, config: Json, files: Mapping[str, Json]) -> None:
        self.caveats: list[str] = []
        self._settings = settings = _merged_settings(config, files)
        # An unknown method keeps its name where a server would apply it, so that the user must name the nearest format.
        self._is_loaded_by_servers = bool(config.get("quantization_config") or files.get("hf_quant_config.json"))
        method = settings.text("quant_method").lower()
        algorithm = settings.text("quant_algo").lower()
        excluded = [name for key in _EXCLUSION_KEYS for name in settings.get(list[str], key, default=[])]
        # NVIDIA's DeepSeek-V4 is an FP8 checkpoint with new experts, and what that second pass skipped is still FP8.
        self._excluded = ModuleList([] if algorithm == _MIXED and method == "fp8" else excluded)
        self._listed: defaultdict[Format, list[str]] = defaultdict(list)
        if algorithm == _MIXED:
            self._dense = self._named_format("fp8") if method == "fp8" else UNQUANTIZED
            for name, entry in settings.get(dict[str, dict[str, Any]], "quantized_layers", default={}).items():
                self._listed[self._named_format(str(entry.get("quant_algo")).lower())].append(name)
        elif algorithm:
            self._dense = self._named_format(algorithm)
        elif groups := settings.get(dict[str, dict[str, Any]], "config_groups", default={}):
            self._dense = self._read_groups([Keys(group, "its config_groups") for group in groups.values()])
        else:
            self._dense = self._method_format(method)
        self._rules = [(ModuleList(names), format) for format, names in self._listed.items()]
        self._routed = self._dense
        self._is_experts_only = method == "mxfp4"
        if (config.get("expert_dtype") or settings.text("expert_dtype")) == "fp4":
            self._routed = FORMATS["mxfp4"]
        self.kv_dtype = self._read_kv_dtype()
        self._has_quantized_head = settings.flag("lm_head")
        for key in _UNMODELLED_KEYS:
            if settings.get(Any, key, default=None):
                self._ignore(f"The checkpoint's {key} is ignored.")

    def of_matrix(self, paths: Sequence[str], *, is_routed: bool, has_experts: bool) -> Format:
        """`paths` are the names that the matrix may have."""
        if is_routed:
            return self._format(paths, self._routed)
        return self._format(paths, UNQUANTIZED if self._is_experts_only and has_experts else self._dense)

    def of_head(self) -> Format:
        """Quantizers skip the LM head unless they name it."""
        return self._format(HEAD_PATHS, self._dense if self._has_quantized_head else UNQUANTIZED)

    def _format(self, paths: Sequence[str], default: Format) -> Format:
        if self._excluded.covers(paths):
            return UNQUANTIZED
        return next((format for modules, format in self._rules if modules.covers(paths)), default)

    def _ignore(self, caveat: str) -> None:
        if caveat not in self.caveats:
            self.caveats.append(caveat)

    def _named_format(self, name: str) -> Format:
        """From a name such as fbgemm_fp8, or ModelOpt's W4A16_NVFP4."""
        if "w4a8" in name:
            self._ignore_activations()
        is_weight_only = "a16" in name or "w4a8" in name or name.endswith("_wo")
        if "mxfp4" in name:
            return FORMATS["mxfp4"]
        if "fp4" in name:
            return replace(FORMATS["fp4"], is_weight_only=is_weight_only)
        if "mxfp8" in name:
            return Format("fp8", 1 + 1 / _MX_GROUP)
        if "awq" in name or "int4" in name:
            return self._integer_format(4, self._settings)
        if "fp8" in name:
            block = self._settings.get(list[Size], "weight_block_size", default=[128] if "_pb" in name else [])
            return Format("fp8", 1, is_weight_only, max(block, default=0))
        if "int8" in name:
            self._ignore_activations()
            return FORMATS["int8"]
        if name in ("", "none"):
            return UNQUANTIZED
        self._ignore(f"The checkpoint's quantization with {name} is ignored, since the cost model does not cover it.")
        return Format(name, UNQUANTIZED.weight_bytes) if self._is_loaded_by_servers else UNQUANTIZED

    def _method_format(self, method: str) -> Format:
        settings = self._settings
        if dtype := settings.text("global_quant_config.weight.dtype"):  # AMD's Quark, whose FP4 is MXFP4
            return self._named_format("mxfp4" if dtype == "fp4" else dtype)
        if (mode := settings.text("mode")) and "fp" in mode:  # MLX
            return self._named_format(mode)
        loaded_bits = 4 * settings.flag("load_in_4bit") or 8 * settings.flag("load_in_8bit")  # bitsandbytes
        if "fp" not in method and (bits := settings.get(Ratio, "bits", "w_bit", default=loaded_bits)):
            return self._integer_format(bits, settings)
        format = self._named_format(method)
        if not method and (names := list(settings.unread())):
            self._ignore(f"The checkpoint's quantization names no method, so it is ignored: {', '.join(names)}.")
        return format

    def _integer_format(self, bits: float, settings: Keys) -> Format:
        """Each group of weights has a scale of 16 bits and, unless it is symmetric, a zero point."""
        if bits > 8:
            return UNQUANTIZED
        group = settings.get(int, "group_size", "q_group_size", default=_INTEGER_GROUP if bits < 8 else 0)
        group_bytes = 2 + (0 if settings.flag("sym", "symmetric") else bits / 8)
        return Format("int4" if bits <= 4 else "int8", bits / 8 + (group_bytes / group if group > 0 else 0))

    def _read_groups(self, groups: list[Keys]) -> Format:
        """Those of compressed-tensors. Returns the format of the matrices that no group names."""
        default = UNQUANTIZED
        for group in groups:
            format = self._group_format(group)
            targets = group.get(list[str], "targets", default=["Linear"])
            self._listed[format] += targets
            if "Linear" in targets:
                default = format
        return default

    def _group_format(self, group: Keys) -> Format:
        weights = Keys(group.get(dict[str, Any], "weights", default={}), "its config_groups")
        bits, activation_bits = (
            weights.size("num_bits", default=16),
            group.size("input_activations.num_bits", default=16),
        )
        is_float, is_mx = weights.text("type") == "float", weights.get(int, "group_size", default=0) == _MX_GROUP
        if is_float and bits == 4 and is_mx:
            return FORMATS["mxfp4"]
        if activation_bits < 16 and not (is_float and activation_bits == bits):
            self._ignore_activations()
        if not is_float or bits not in (4, 8):
            return self._integer_format(bits, weights)
        if bits == 4:
            return replace(FORMATS["fp4"], is_weight_only=activation_bits != 4)
        block = max(weights.get(list[Size], "block_structure", default=[]), default=0)
        return Format("fp8", 1 + is_mx / _MX_GROUP, activation_bits != 8, block)

    def _ignore_activations(self) -> None:
        self._ignore("The checkpoint's quantized activations are ignored, so it is priced at the 16-bit rate.")

    def _read_kv_dtype(self) -> Literal["auto", "fp8"]:
        scheme = self._settings.get(Any, "kv_cache_quant_algo", "kv_cache_scheme", default=None)
        if isinstance(scheme, dict):
            scheme = f"{'fp' if scheme.get('type') == 'float' else 'int'}{scheme.get('num_bits')}"
        if str(scheme).lower().startswith("fp8"):
            return "fp8"
        if scheme:
            self._ignore(f"The checkpoint's {scheme} KV cache is ignored; --kv-dtype chooses between 16 bits and FP8.")
        return "auto"


def _merged_settings(config: Json, files: Mapping[str, Json]) -> Keys:
    """A checkpoint may say part in config.json and part in a quantizer's own file, which then has the last word."""
    merged: dict[str, Any] = {}
    for settings in reversed(quantization_keys(config).values()):
        merged |= _given(settings) if isinstance(settings, dict) else {"quant_method": str(settings)}
    for content in files.values():
        settings = content.get("quantization", content)  # ModelOpt's are in a section
        merged |= _given(settings) if isinstance(settings, dict) else {}
    return Keys(merged, "its quantization settings")


def _given(settings: Json) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}
