"""GPUs as their data sheets describe them."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

Rate = Annotated[float, Field(ge=1e-3, le=1e9)]


class GPU(BaseModel):
    """A user's GPU file has these keys. FLOPS are dense, without sparsity; links are one way."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    name: str = Field(min_length=1)
    memory_mib: int = Field(ge=1024, le=1 << 30)  # usable memory, as nvidia-smi shows it
    memory_gb_per_s: Rate
    bf16_tflops: Rate
    fp8_tflops: Rate | None = None  # without them, quantized weights are expanded to 16 bits in the kernel
    fp4_tflops: Rate | None = None
    pcie_gb_per_s: Rate = 32
    nvlink_gb_per_s: Rate | None = None  # without it, all-reduce goes over PCIe
    gpus_per_node: int = Field(8, ge=1, le=1024)
    efficiency_of: Literal["h100", "b200"] = "h100"  # the GPU whose shares of its data sheet are assumed
    compute_capability: float | None = Field(None, ge=1, le=100)  # without it, no format is held to be missing

    @property
    def is_b200_class(self) -> bool:
        return self.efficiency_of == "b200"


_COLUMNS = [*list(GPU.model_fields)[:8], "compute_capability"]
_DATA_SHEETS = {
    "t4": ("NVIDIA T4", 15_360, 320, 65, None, None, 16, None, 7.5),
    "l4": ("NVIDIA L4", 23_034, 300, 121, 242, None, 32, None, 8.9),
    "a10": ("NVIDIA A10", 23_028, 600, 125, None, None, 32, None, 8.6),
    "l40s": ("NVIDIA L40S", 46_068, 864, 362, 733, None, 32, None, 8.9),
    "rtx4090": ("NVIDIA RTX 4090", 24_564, 1008, 165, 330, None, 32, None, 8.9),
    "rtxpro6000": ("NVIDIA RTX PRO 6000", 97_887, 1597, 480, 960, 1920, 64, None, 12.0),
    "a100-40gb": ("NVIDIA A100 40GB", 40_960, 1555, 312, None, None, 32, 300, 8.0),
    "a100": ("NVIDIA A100 SXM 80GB", 81_920, 2039, 312, None, None, 32, 300, 8.0),
    "h100": ("NVIDIA H100 SXM", 81_559, 3350, 989, 1979, None, 64, 450, 9.0),
    "h200": ("NVIDIA H200 SXM", 143_771, 4800, 989, 1979, None, 64, 450, 9.0),
    "b200": ("NVIDIA B200", 183_359, 7700, 2250, 4500, 9000, 64, 900, 10.0),
}
GPUS = {key: GPU.model_validate(dict(zip(_COLUMNS, row, strict=True))) for key, row in _DATA_SHEETS.items()}
GPUS["b200"] = GPUS["b200"].model_copy(update={"efficiency_of": "b200"})
