"""Installs the third-party servers, each in an environment of its own in the user's cache, and fetches the model.

This is the only part of `make test-servers` that needs a network.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from cbench.engine.checkpoint import find_checkpoint
from cbench.engine.core.config import EngineOptions

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cbench-ci"
OLLAMA, DYNAMO, ROUTER, LLAMA_CPP = (CACHE / name for name in ("ollama", "dynamo", "vllm-router", "llama.cpp"))


def pip_install(folder, *arguments):
    return [folder / "bin/python", "-m", "pip", "install", "--quiet", "--only-binary", ":all:", *arguments]


RECIPES = {
    OLLAMA: [["micromamba", "create", "-qy", "-p", OLLAMA, "-c", "conda-forge", "ollama[version=0.24.*,build=*cpu*]"]],
    LLAMA_CPP: [
        ["micromamba", "create", "-qy", "-p", LLAMA_CPP, "-c", "conda-forge", "llama.cpp[version=9222,build=*cpu*]"]
    ],
    # ai-dynamo's own dependencies take 1.8 GB. Its front end and mocker import only these.
    DYNAMO: [
        [sys.executable, "-m", "venv", DYNAMO],
        pip_install(DYNAMO, "ai-dynamo-runtime==1.6.1", "aiohttp", "msgspec", "packaging", "prometheus-client"),
        pip_install(DYNAMO, "pyyaml", "pyzmq", "zstandard"),
        pip_install(DYNAMO, "--no-deps", "ai-dynamo==1.6.1"),
    ],
    ROUTER: [[sys.executable, "-m", "venv", ROUTER], pip_install(ROUTER, "vllm-router==0.1.17")],
}


def install(folder, commands):
    """The stamp is written last, so an install that was cut short, or made by another recipe, is made again."""
    stamp, recipe = folder / "recipe.txt", repr([command[1:] for command in commands]) + sys.base_prefix
    if stamp.exists() and stamp.read_text() == recipe:
        return
    if not shutil.which(commands[0][0]):
        sys.exit(f"{commands[0][0]} is needed to install {folder.name}, and is not on the PATH")
    print(f"Installing {folder.name} in {folder}", flush=True)
    shutil.rmtree(folder, ignore_errors=True)
    for command in commands:
        subprocess.run(command, check=True)
    stamp.write_text(recipe)


if __name__ == "__main__":
    CACHE.mkdir(parents=True, exist_ok=True)
    for folder, commands in RECIPES.items():
        install(folder, commands)
    find_checkpoint(EngineOptions())
