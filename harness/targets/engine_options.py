"""Engine options as users spell them, in flags and under `engine:` in a workload file."""

from typing import Any

from pydantic import ValidationError

from cbench.engine.core.config import EngineOptions
from cbench.harness.errors import BadInput
from cbench.harness.formatting import flag
from cbench.harness.workload.spec.units import parse_seconds
from cbench.harness.workload.spec.validation import explain

TIMES = ("batch_wait", "max_wait")


def engine_options(flags: dict[str, Any], defaults: dict[str, Any] | None = None, source: str = "") -> EngineOptions:
    given = {str(name).replace("-", "_"): value for name, value in (defaults or {}).items()} | flags

    def refuse(path: str, problem: str) -> BadInput:
        name = path.partition(".")[0]
        problem += "; lists are for cbench sweep" * (isinstance(flags.get(name), str) and "," in flags[name])
        return BadInput(f"{flag(name) if name in flags else f'{source}: engine.{path}'}: {problem}")

    for name in TIMES:
        try:
            given |= {name: parse_seconds(given[name])} if given.get(name) is not None else {}
        except ValueError as error:
            raise refuse(name, str(error)) from error
    try:
        return EngineOptions.model_validate(given)
    except ValidationError as error:
        raise refuse(*explain(EngineOptions, error)) from error


def engine_contract(description: dict[str, Any]) -> dict[str, Any]:
    """From what an engine says of itself."""
    options = description["options"]
    return {
        "model": options["model"] and options["model"] + (" (random weights)" if options["random_weights"] else ""),
        "scheduler_policy": f"{options['policy']}, {options['batching']} batching, {options['prefill']} prefill",
        "token_budget": options["token_budget"],
        "memory_limit": {"kv_tokens": options["kv_tokens"], "kv_bytes": description["kv_bytes"] or None},
        "runtime": description["runtime"],
        "engine_options": options,
    }
