"""Simulated machines on named GPUs."""

from cbench.engine.core.config import EngineOptions
from cbench.engine.sim.machine import find_machine

GIB = 1 << 30


def machine(gpu="h100", **options):
    return find_machine(gpu, EngineOptions(**{"model": "llama-3.1-8b", "runtime": "vllm"} | options))


def cache_gib(gpu="h100", **options):
    return machine(gpu, **options).server.memory.cache_bytes / GIB
