"""The engine options that a row of measurements stands for."""

from cbench.engine.sim.model.runtimes import OLDER_RUNTIMES, RUNTIMES

Row = dict[str, str]

_MOST = {"token_budget": 1 << 20, "max_seqs": 1 << 14}  # that the options take
AMD_ENGINE = "atom"
# It sizes its memory as vLLM does, and runs prompts ahead of decodes.
_AMD_ENGINE_DEFAULTS = {"runtime": "vllm", "prefill": "first", "token_budget": 16_384, "max_seqs": 512}


def one_node_settings(row: Row) -> dict[str, object]:
    layout = {"dp" if "data parallel" in row["notes"] else "tp": row["gpus"], "ep": row["expert_parallel"] or 1}
    return _common(row) | layout | {name: row[name] for name in ("token_budget", "max_seqs", "kv_tokens") if row[name]}


def frontier_settings(row: Row) -> dict[str, object]:
    settings = _common(row) | (_AMD_ENGINE_DEFAULTS if row["engine"] == AMD_ENGINE else {})
    if row["mode"] == "aggregated":
        settings |= _pool(row, "")
    else:
        settings |= _pool(row, "decode_") | {f"prefill_{name}": n for name, n in _pool(row, "prefill_").items()}
    return settings | (_speculation(row) if row["speculation"] == "mtp" else {})


def version_of(row: Row) -> str | None:
    """The simulated version that stands for the measured one. A row that gives no release is from the oldest."""

    def number(version: str) -> list[int]:
        return [int(part) for part in version.removeprefix("v").split(".")[:2] if part.isdigit()]

    if row["engine"] not in RUNTIMES:
        return OLDER_RUNTIMES["vllm"][-1].version
    versions = (older.version for older in OLDER_RUNTIMES.get(row["engine"], ()))
    return next((version for version in versions if number(row["engine_version"]) <= number(version)), None)


def _common(row: Row) -> dict[str, object]:
    return {
        "runtime": row["engine"] if row["engine"] in RUNTIMES else "vllm",
        "quantization": "none" if row["weights_dtype"] == "bf16" else row["weights_dtype"],
        "kv_dtype": "fp8" if row["kv_dtype"] == "fp8" else "auto",
        "prefix_cache": False,  # the prompts are random, so it would find nothing
    }


def _pool(row: Row, prefix: str) -> dict[str, object]:
    """A row's `tp` is the GPUs of a worker. SGLang's limits are for all ranks together, and −1 is the default."""
    gpus = int(row[f"{prefix}tp"])
    dp = gpus if row[f"{prefix}dp_attention"] == "yes" else 1
    limits = {name: int(row[prefix + name] or 0) for name in ("token_budget", "max_seqs")}
    ranks = dp if row["engine"] == "sglang" else 1
    layout = {"replicas": row[f"{prefix}workers"], "tp": gpus // dp, "dp": dp, "ep": row[f"{prefix}ep"]}
    return layout | {name: min(max(limit // ranks, 1), _MOST[name]) for name, limit in limits.items() if limit > 0}


def _speculation(row: Row) -> dict[str, object]:
    """Where every step was streamed, ITL over TPOT is the accepted length. Elsewhere it is the simulator's assumption.

    The scripts that name no number of draft tokens take one with data-parallel attention, and otherwise three.
    """
    streamed = float(row["itl_ms"] or 0) / float(row["tpot_ms"])
    drafts = int(row["draft_tokens"] or (1 if row["dp_attention"] == "yes" or 1 < streamed < 2 else 3))
    return {"drafter": "mtp", "speculate": drafts} | (
        {"accepted_length": streamed} if 1 < streamed <= drafts + 1 else {}
    )
