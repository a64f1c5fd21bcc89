"""GPUs as their data sheets describe them."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

Rate = Annotated[float, Field(ge=1e-3, le=1e9)]
_ANY_CASE = BeforeValidator(lambda word: str(word).lower())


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
    nvlink_gb_per_s: Rate | None = None  # or AMD's Infinity Fabric. Without it, a node's GPUs talk over PCIe
    gpus_per_node: int = Field(8, ge=1, le=1024)
    nvlink_gpus: int | None = Field(None, ge=1, le=4096)  # where NVLink reaches beyond a node, as in an NVL72 rack
    network_gb_per_s: Rate = 12.5  # for each GPU, beyond that. A card's data sheet has none, so 100 Gb/s is assumed
    vendor: Annotated[Literal["nvidia", "amd"], _ANY_CASE] = "nvidia"
    efficiency_of: Annotated[Literal["h100", "b200"], _ANY_CASE] = "h100"  # whose shares of the data sheet are assumed
    compute_capability: float | None = Field(None, ge=1, le=100)  # without it, no format is held to be missing

    @property
    def is_b200_class(self) -> bool:
        return self.efficiency_of == "b200"

    @property
    def domain_gpus(self) -> int:
        """The GPUs that reach each other without the network."""
        return max(self.nvlink_gpus or 0, self.gpus_per_node)


_COLUMNS = [*list(GPU.model_fields)[:8], "network_gb_per_s", "compute_capability"]
_BLACKWELL = {"efficiency_of": "b200"}
_NVL72 = _BLACKWELL | {"gpus_per_node": 4, "nvlink_gpus": 72}
_AMD = {"vendor": "amd"}
# The network is that of the maker's own system. A GB200 or GB300 has half of its CPU's NVLink-C2C in place of PCIe.
_DATA_SHEETS: dict[str, tuple[tuple[object, ...], Mapping[str, object]]] = {
    "t4": (("NVIDIA T4", 15_360, 320, 65, None, None, 16, None, 12.5, 7.5), {}),
    "l4": (("NVIDIA L4", 23_034, 300, 121, 242, None, 32, None, 12.5, 8.9), {}),
    "a10": (("NVIDIA A10", 23_028, 600, 125, None, None, 32, None, 12.5, 8.6), {}),
    "l40s": (("NVIDIA L40S", 46_068, 864, 362, 733, None, 32, None, 12.5, 8.9), {}),
    "rtx4090": (("NVIDIA RTX 4090", 24_564, 1008, 165, 330, None, 32, None, 12.5, 8.9), {}),
    "rtxpro6000": (("NVIDIA RTX PRO 6000", 97_887, 1597, 480, 960, 1920, 64, None, 12.5, 12.0), {}),
    "a100-40gb": (("NVIDIA A100 40GB", 40_960, 1555, 312, None, None, 32, 300, 25, 8.0), {}),
    "a100": (("NVIDIA A100 SXM 80GB", 81_920, 2039, 312, None, None, 32, 300, 25, 8.0), {}),
    "h100": (("NVIDIA H100 SXM", 81_559, 3350, 989, 1979, None, 64, 450, 50, 9.0), {}),
    "h200": (("NVIDIA H200 SXM", 143_771, 4800, 989, 1979, None, 64, 450, 50, 9.0), {}),
    "b200": (("NVIDIA B200", 183_359, 7700, 2250, 4500, 9000, 64, 900, 50, 10.0), _BLACKWELL),
    "b300": (("NVIDIA B300", 275_040, 7700, 2250, 4500, 14_000, 128, 900, 100, 10.3), _BLACKWELL),
    "gb200": (("NVIDIA GB200", 189_471, 8000, 2500, 5000, 10_000, 225, 900, 50, 10.0), _NVL72),
    "gb300": (("NVIDIA GB300", 284_208, 8000, 2500, 5000, 15_000, 225, 900, 100, 10.3), _NVL72),
    "mi300x": (("AMD MI300X", 196_592, 5300, 1307, 2615, None, 64, 448, 50, None), _AMD),
    "mi325x": (("AMD MI325X", 262_128, 6000, 1307, 2615, None, 64, 448, 50, None), _AMD),
    "mi355x": (("AMD MI355X", 294_896, 8000, 2517, 5033, 10_066, 64, 538, 50, None), _AMD),
}
GPUS = {
    key: GPU.model_validate({**dict(zip(_COLUMNS, row, strict=True)), **family})
    for key, (row, family) in _DATA_SHEETS.items()
}
