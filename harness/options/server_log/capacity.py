"""A logged KV capacity in the simulator's tokens, and whether it can belong to the simulated GPU."""

from collections.abc import Mapping

from cbench.engine.core.config import BLOCK_SIZE
from cbench.engine.core.errors import EngineError
from cbench.engine.sim.machine import Machine, find_machine
from cbench.engine.sim.model.hardware import GPUS
from cbench.engine.sim.model.memory import ESTIMATE_ERROR, GIB, MIB
from cbench.engine.sim.model.server import MeasuredTokens
from cbench.harness.errors import BadInput
from cbench.harness.options.server_log.logged import LoggedServer
from cbench.harness.results.config import Setting
from cbench.harness.targets.engine_options import engine_options

_SHARE_ERROR = 0.07  # of a GPU's memory. vLLM's versions differ by as much in their default share
_FIRST_HYBRID_VLLM = (0, 9, 1)  # before it, every layer kept every token


class UnusableError(Exception):
    """Its text says why the capacity is not used."""


def logged_machine(name: str, settings: Mapping[str, Setting]) -> Machine | None:
    """With the capacity that the simulator estimates. None if the server cannot be simulated there."""
    try:
        return find_machine(name, engine_options(settings))
    except (EngineError, BadInput):
        return None


def logged_tokens(server: LoggedServer, machine: Machine | None) -> int:
    """Where layers differ, vLLM counts the tokens of requests of full length, so only its bytes can be used."""
    counts_alike = not machine or machine.limits.footprint.is_uniform or server.runtime != "vllm"
    if server.kv_tokens and (counts_alike or () < server.version < _FIRST_HYBRID_VLLM):
        tokens = server.kv_tokens
    elif machine and server.kv_gib and (size := machine.profile.source.kv_token_bytes):
        tokens = int(server.kv_gib * GIB * int(str(server.settings.get("tp", 1))) / size)
    else:
        raise UnusableError(f"the log does not give it in {'tokens' if server.kv_gib else 'GiB'}")
    try:
        engine_options({"kv_tokens": tokens})
    except BadInput as error:
        raise UnusableError(f"--kv-tokens cannot be {tokens:,}") from error
    return tokens - tokens % BLOCK_SIZE


def capacity_on(name: str, server: LoggedServer, settings: Mapping[str, Setting]) -> int:
    """A log does not name its GPU. A capacity is another GPU's if it is too large, or is what a smaller one gives."""
    machine = logged_machine(name, settings)
    if not machine:
        raise UnusableError(f"the logged server cannot be simulated on {name}")
    tokens = logged_tokens(server, machine)
    if not machine.server:
        return tokens
    excess = _excess(tokens, machine)
    is_smaller = excess < -1 and not server.is_cache_limited and any(_explains(key, tokens, settings) for key in GPUS)
    if is_smaller or excess > 1 or not logged_machine(name, {**settings, "kv_tokens": tokens}):
        estimate = f"{name} holds about {round(machine.limits.kv_tokens, -3):,}"
        raise UnusableError(f"{estimate}, so the log's {tokens:,} tokens seem to be another GPU's; see --kv-tokens")
    return MeasuredTokens(tokens)


def _excess(tokens: int, machine: Machine) -> float:
    """Over the estimate, in multiples of what that may be wrong by."""
    assert machine.server
    error = max(2 * ESTIMATE_ERROR, _SHARE_ERROR * machine.server.deployment.gpu.memory_mib * MIB)
    return (tokens - machine.limits.kv_tokens) * machine.profile.source.kv_token_bytes / machine.layout.tp / error


def _explains(gpu: str, tokens: int, settings: Mapping[str, Setting]) -> bool:
    machine = logged_machine(gpu, settings)
    return machine is not None and abs(_excess(tokens, machine)) <= 1
