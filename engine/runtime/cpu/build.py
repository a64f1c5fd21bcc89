"""Compiles the C step on first use, and caches the library for later starts."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from cbench.engine.core.config import BLOCK_SIZE
from cbench.engine.core.errors import EngineError

# Named features, not -march=native, so that machines which share a home folder can share the cache.
ISA_FLAGS = {
    "avx512": ["-mavx512f", "-mavx512vl", "-mavx512dq", "-mavx512bw", "-mfma", "-mprefer-vector-width=512"],
    "avx2": ["-mavx2", "-mfma", "-mf16c"],
    "portable": [],
}
_FLAGS = ["-std=gnu11", "-O2", "-fopenmp-simd", "-ffp-contract=fast", "-fno-trapping-math", "-fno-math-errno"]
_FLAGS += ["-shared", "-fPIC", "-pthread", f"-DBLOCK_SIZE={BLOCK_SIZE}"]
_SOURCES = Path(__file__).parent


class BuildError(EngineError):
    """The C step cannot be built or loaded on this machine."""


def supported_isas() -> list[str]:
    """The instruction sets that this CPU runs, fastest first. torch's ATEN_CPU_CAPABILITY can lower the first."""
    isas, capability = list(ISA_FLAGS), torch.backends.cpu.get_cpu_capability().lower()
    return isas[isas.index(capability if capability in isas else "portable") :]


def load_library(isa: str) -> ctypes.CDLL:
    flags = _FLAGS + ISA_FLAGS[isa]
    digest = hashlib.sha256(repr((flags, os.environ.get("CC"), platform.machine(), platform.libc_ver())).encode())
    for source in sorted(_SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "cbench")
    stem = Path(os.path.expanduser(cache), f"cpu-{isa}-{digest.hexdigest()[:16]}")  # noqa: PTH111, never raises
    with suppress(OSError):
        for cached in stem.parent.glob(f"{stem.name}-*.so"):
            if cached == _named_by_content(stem, cached):
                return ctypes.CDLL(str(cached))
            cached.unlink()
    try:
        return _build(flags, stem)
    except OSError as error:
        raise BuildError(f"the C step could not be built: {error}") from error


def _named_by_content(stem: Path, library: Path) -> Path:
    """The name shows whether a library is whole. Loading one that was cut short would kill the process with SIGBUS."""
    return Path(f"{stem}-{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so")


def _build(flags: list[str], stem: Path) -> ctypes.CDLL:
    """Builds beside the cached path and renames, so that no other engine loads half a file."""
    command = _find_compiler()
    with suppress(OSError):
        stem.parent.mkdir(parents=True, exist_ok=True)
    can_cache = os.access(stem.parent, os.W_OK)
    with tempfile.TemporaryDirectory(dir=stem.parent if can_cache else None) as folder:
        built = Path(folder, "step.so")
        arguments = [*command, *flags, str(_SOURCES / "model.c"), "-o", str(built), "-lm"]
        compiler = subprocess.run(arguments, capture_output=True, text=True, errors="replace")
        if compiler.returncode:
            lines = compiler.stderr.splitlines() or [f"exit code {compiler.returncode}"]
            reason = next((line for line in lines if "error" in line), lines[-1])
            raise BuildError(f"{command[0]} could not compile the C step: {reason}")
        return ctypes.CDLL(str(built.replace(_named_by_content(stem, built)) if can_cache else built))


def _find_compiler() -> list[str]:
    candidates = [shlex.split(os.environ.get("CC", "")) or [name] for name in ("cc", "gcc", "clang")]
    for command in candidates:
        if shutil.which(command[0]):
            return command
    raise BuildError(f"no C compiler was found ({candidates[0][0]}); install gcc or clang, or name one in CC")
