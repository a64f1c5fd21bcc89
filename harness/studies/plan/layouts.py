"""The ways to lay a model over GPUs that a plan tries."""

from collections.abc import Iterator

from cbench.engine.core.config import LAYOUT_OPTIONS
from cbench.engine.sim.model.hardware import GPU
from cbench.engine.sim.model.layout import Layout
from cbench.engine.sim.model.models import Architecture
from cbench.harness.search.space import Settings

_SIZES = [2**power for power in range(7)]  # of a replica, in GPUs
_NVLINK_TP = 8  # a wider all-reduce takes more time than its GPUs save
_WEIGHTS_SHARE = 0.8  # of a GPU's memory, beyond which a replica has hardly any cache
_MAX_SPREAD = 8  # times the GPUs that the weights need. By then they take so little memory that more GPUs gain nothing


def layouts(gpu: GPU, model: Architecture, options: Settings) -> list[Layout]:
    """Where the user gives --tp, --dp or --ep, only what they leave open is searched."""
    given = {name: int(str(options[name])) for name in LAYOUT_OPTIONS if name in options}
    if options["runtime"] == "cbench":  # the bundled engine runs on one device
        return [Layout(**given)]
    stored = model.quantized(str(options.get("quantization", "auto")))
    if given.keys() & {"tp", "dp"}:
        gpus = Layout(**given).replica_gpus
        return [Layout(**{"ep": ep} | given) for ep in ([1] if "ep" in given else _expert_sizes(stored, gpus))]
    if given.get("ep", 1) > 1:
        return [Layout(tp=given["ep"], **given), Layout(dp=given["ep"], **given)]
    return [layout for layout in _usual(gpu, stored) if layout.ep == 1 or "ep" not in given]


def _expert_sizes(model: Architecture, gpus: int) -> list[int]:
    divides = gpus > 1 and model.experts and all(experts.count % gpus == 0 for experts, _ in model.experts)
    return [1, gpus] if divides else [1]


def _usual(gpu: GPU, model: Architecture) -> Iterator[Layout]:
    """Tensor parallelism takes a second node only if the model needs it. Whole experts must nearly fit."""

    def fits(layout: Layout) -> bool:
        return model.weight_bytes(layout) < _WEIGHTS_SHARE * gpu.memory_mib * 2**20

    fewest = next((size for size in _SIZES if fits(Layout(size))), _SIZES[-1])
    widest = min(gpu.domain_gpus, max(_NVLINK_TP, gpu.gpus_per_node))
    if fewest > widest and gpu.nvlink_gb_per_s:
        widest *= 2
    for size in _SIZES:
        if size <= widest and model.splits_over(size):
            yield Layout(size)
        if size in _expert_sizes(model, size)[1:] and fewest / 2 <= size <= _MAX_SPREAD * fewest:
            if size <= widest and model.splits_over(size):
                yield Layout(size, ep=size)
            yield Layout(dp=size, ep=size)
