"""Ollama, with the real model. Its debug log has the length of each prompt."""

import os
import re
import subprocess

import pytest

from tests.servers.install import OLLAMA
from tests.servers.support import get, uniform

pytestmark = pytest.mark.servers
URL = "http://127.0.0.1:11434"
MAX_CONTEXT = 256


@pytest.fixture(scope="module")
def log(start, home, model_folder):
    ollama, settings = OLLAMA / "bin/ollama", {"OLLAMA_HOST": URL, "OLLAMA_MODELS": str(home / "models")}
    settings |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_DEBUG": "1"}
    log = start("ollama", ollama, "serve", ready=lambda: get(f"{URL}/api/version"), **settings)
    (home / "Modelfile").write_text(f"FROM {model_folder}\nPARAMETER num_thread 1\nPARAMETER num_ctx {MAX_CONTEXT}\n")
    environment = os.environ | settings | {"HOME": str(home)}
    created = subprocess.run([ollama, "create", "smol"], cwd=home, env=environment, capture_output=True, text=True)
    assert created.returncode == 0, created.stderr[-3000:]
    return log


@pytest.mark.parametrize("api", ["completions", "chat"])
def test_token_counts_equal_ollamas_own(cbench, log, api):
    done = cbench.run("--url", URL, "--api", api, prompt_tokens=uniform(40, 60), output_tokens=uniform(4, 8))
    requests, text = done.requests, log.read_text()
    assert done.summary["contract"]["client"]["dialect"] == "ollama" and done.summary["requests"]["ok"] == 4
    assert sorted(requests["prompt_tokens"]) == sorted(
        map(int, re.findall(r"loading cache slot.* prompt=(\d+)", text)[-4:])
    )
    assert set(requests["counted_by"]) == {"server"}
    # Ollama has no ignore_eos, so only the responses that it cut off have the length that was asked for.
    missing = requests["asked_output_tokens"] - requests["output_tokens"]
    assert missing.min() >= 0 and not missing[requests["finish_reason"] == "length"].any()


def test_a_prompt_that_ollama_truncates_is_reported_as_truncated(cbench, log):
    done = cbench.run("--url", URL, requests=2, prompt_tokens=2 * MAX_CONTEXT)
    kept = int(re.findall(r"truncating input prompt.* new=(\d+)", log.read_text())[-1])
    assert done.requests["prompt_tokens"].tolist() == [kept, kept]
    assert any("truncat" in message and "--tokenizer" not in message for message in done.warnings.values())


def test_a_wrong_model_ends_with_ollamas_message_and_its_models(cbench, log):
    error = cbench.run("--url", URL, "--model", "absent", code=1).err
    assert "not found" in error and "smol:latest" in error
