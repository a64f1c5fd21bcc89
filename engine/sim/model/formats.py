"""The formats in which weights are stored."""

from dataclasses import dataclass

# By the name that --quantization takes: the bytes of a weight, with its share of the scales.
WEIGHT_BYTES = {"none": 2, "fp8": 1, "int8": 1, "fp4": 0.5 + 1 / 16, "mxfp4": 0.5 + 1 / 32, "int4": 0.5 + 2.5 / 128}


@dataclass(frozen=True)
class Format:
    name: str  # one of WEIGHT_BYTES, or else a checkpoint's own name for a method that is not modelled
    weight_bytes: float
    is_weight_only: bool = False  # activations keep 16 bits, even on a GPU that multiplies in this format
    block: int = 0  # FP8 with a scale for each square of so many rows and columns, which no GPU may cut


FORMATS = {name: Format(name, size) for name, size in WEIGHT_BYTES.items()}
UNQUANTIZED = FORMATS["none"]
BLOCK_FP8 = Format("fp8", 1, block=128)
