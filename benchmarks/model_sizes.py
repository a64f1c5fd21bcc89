"""Reads every checkpoint in some folders, and compares its parameter count with the published one.

Each folder holds a folder for each checkpoint, with its config.json. It exits with 1 if one cannot be read, or is more
than 3% from the published count.
"""

import argparse
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.common import print_table
from cbench.engine.checkpoint import read_json
from cbench.engine.core.errors import OptionError
from cbench.engine.sim.model.hf_config import find_architecture
from cbench.engine.sim.model.layout import Layout

_TOLERANCE = 0.03
# In billions, by the start of a name: the total and the active parameters that its makers state. Any other model's are
# those in its name, as in Qwen3-235B-A22B.
_PUBLISHED: dict[str, tuple[float, float | None]] = {
    "DeepSeek-V4-Pro": (1600, 49),
    "DeepSeek-V4-Flash": (284, 13),
    "DeepSeek-V3": (671, 37),
    "DeepSeek-R1": (671, 37),
    "GLM-5": (744, 40),
    "Kimi-K2": (1000, 32),
    "Kimi-K3": (2800, 104),
    "Llama-4-Scout": (109, 17),
    "Llama-4-Maverick": (400, 17),
    "MiMo-V2-Flash": (309, 15),
    "MiniMax-M2": (230, 10),
    "MiniMax-M3": (428, 23),
    "Mixtral-8x7B": (46.7, 12.9),
    "Mixtral-8x22B": (141, 39),
    "NVIDIA-Nemotron-3-Nano": (31.6, 3.6),
    "Qwen3-14B": (14.8, None),
    "Step-3.7-Flash": (198, 11),
    "gpt-oss-120b": (117, 5.1),
    "gpt-oss-20b": (21, 3.6),
}


def published(name: str) -> tuple[float | None, float | None]:
    if stated := [sizes for start, sizes in _PUBLISHED.items() if name.startswith(start)]:
        return stated[0]
    sizes = re.search(r"-(\d+(?:\.\d+)?)B(?:-A(\d+)B)?", name, re.IGNORECASE)
    return (float(sizes[1]), float(sizes[2]) if sizes[2] else None) if sizes else (None, None)


def transformers_billions(folder: Path) -> float | None:
    """Of the model built without weights. A name often rounds its size, or leaves out its vision tower."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    content = read_json(folder / "config.json")
    if content.get("model_type") not in transformers.CONFIG_MAPPING:
        return None
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if "vision_config" in content:
        builder: Any = transformers.AutoModelForImageTextToText
    else:
        builder, config = transformers.AutoModelForCausalLM, config.get_text_config()
    with torch.device("meta"), suppress(ValueError):  # it has the family's config, and no such model
        return builder.from_config(config, trust_remote_code=False).num_parameters() / 1e9
    return None


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument(
        "--exact", action="store_true", help="compare with transformers' count, where it has the family"
    )
    args = parser.parse_args(arguments)
    configs = [file for folder in args.folders for file in sorted(folder.glob("*/config.json"))]
    if not configs:
        parser.error("these folders hold no */config.json")
    rows, failures = [], 0
    for config in configs:
        name = config.parent.name.rpartition("--")[2]
        try:
            model = find_architecture(str(config.parent))
        except OptionError as error:
            print(error)
            failures += 1
            continue
        (total, active), counted = published(name), model.parameters / 1e9
        total = (args.exact and transformers_billions(config.parent)) or total
        is_outside = bool(total and abs(counted / total - 1) > _TOLERANCE)
        failures += is_outside
        gap = f"{counted / total - 1:+.1%}{' OUTSIDE' if is_outside else ''}" if total else ""
        sizes = [
            f"{counted:.1f}",
            f"{total:.1f}" if total else "",
            gap,
            f"{model.active_parameters / 1e9:.1f}",
            active or "",
        ]
        rows.append([name, *sizes, model.quantization, f"{model.weight_bytes(Layout()) / 1e9:.0f}"])
    print_table(["model", "billions", "published", "error", "active", "published", "format", "weights, GB"], rows)
    print(
        f"{failures} of {len(configs)} could not be read, or are more than {_TOLERANCE:.0%} from the published count."
    )
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
