"""The manual's own examples, against servers that the tests start. All but the guides' simulations are made small."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.support.apis import answering
from tests.support.commands import TINY, serving

ROOT = Path(__file__).parents[1]
GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
PAGES = [ROOT / "README.md", *GUIDES, *sorted(ROOT.glob("docs/*.md"))]
SLOW_PAGES = (
    "README.md",
    "measure-a-server.md",
    "size-a-fleet.md",
    "size-for-agents.md",
    "deployments.md",
    "planning.md",
    "scaling.md",
    "simulator.md",
    "studies.md",
)  # they search, or start several engines
STAND_IN_SERVER = f"""#!{sys.executable}
import sys, time
sys.path.insert(0, {str(ROOT)!r})
from tests.support.mock_server import MockServer
MockServer(port=int(sys.argv[sys.argv.index("--port") + 1]))
time.sleep(120)
"""


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(text):
    """Each command's words, and the exit code that its comment promises."""
    lines = [line for line in text.replace("\\\n", " ").splitlines() if line.startswith("cbench ")]
    return [(shlex.split(line, comments=True)[1:], 3 if line.endswith("# exits with 3") else 0) for line in lines]


def without(words, *flags):
    return [word for word, before in zip(words, ["", *words], strict=False) if not {word, before} & set(flags)]


def small(words, url):
    """Every --url becomes the test's own server. Ray has a test of its own, in a network namespace."""
    words = [url + "/v1" * word.endswith("/v1") if "://" in word else word for word in without(words, "--ray", ">")]
    if words[0] == "calibrate":
        return [*words, *(() if "--url" in words else TINY), "--duration", "2s"]
    if words[0] not in ("run", "sweep", "capacity", "tune", "plan"):
        return words
    words += ["--requests", 6, "--set", "warmup=0s", "--set", "output_tokens=3", "--set", "prompt_tokens=20"]
    if words[0] == "sweep":  # so small a load ties every point
        words += ["--capacity-time", "0s"]
    if words[0] == "capacity":
        words = [*without(words, "--max-rate"), "--max-rate", 50]
    if "--simulate" in words or words[0] == "plan":
        return words
    words = [*without(words, "--rate"), "--rate", 50, "--slo", "ttft:60s", "--set", "turns=null"]
    return words if {"--url", "--serve-cmd"} & set(words) else [*words, *TINY]


def options_of_the_fleet(plan):
    """What a guide must tell its reader to simulate again."""
    best = json.loads(plan.read_text())["best"]
    return f"--simulate {best['gpu']} --tp {best['tp']} --replicas {best['replicas']} {' '.join(best['options'])}"


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] if page.name in SLOW_PAGES else [])
        for page in PAGES
        if any(commands(text) for language, text in blocks(page) if language == "sh") and page.name != "requests.md"
    ],
)
def test_the_examples_run(page, cbench, tiny_server, monkeypatch):
    (cbench.home / "vllm").write_text(STAND_IN_SERVER)
    (cbench.home / "vllm").chmod(0o755)
    monkeypatch.setenv("PATH", f"{cbench.home}{os.pathsep}{os.environ['PATH']}")
    for language, text in blocks(page):
        if language == "python":
            exec(text, {})
        elif language in ("yaml", "json", "csv"):
            name = {"yaml": text.split()[1], "json": "ten.json", "csv": "trace.csv"}[language]
            (cbench.home / name).write_text(text)
        for words, code in commands(text) if language == "sh" else []:
            if words[0] == "serve":
                with serving(*without(words[1:], "--port"), *TINY) as server:
                    assert "ok" in server.text("/health")
            elif page in GUIDES and "--url" not in words:
                assert cbench(*words, code=code).out
            else:
                assert cbench(*small(words, tiny_server.url), code=code).out
    for plan in cbench.home.glob("*/plan.json") if page in GUIDES else []:
        assert options_of_the_fleet(plan) in " ".join(page.read_text().replace("\\\n", " ").split())


def test_the_examples_of_what_the_bundled_engine_lacks_run_on_a_scripted_server(cbench, mock):
    url = mock(answering(), models=("base", "sql", "support"), owned_by="vllm").url
    for language, text in blocks(ROOT / "docs/requests.md"):
        if language != "sh":
            (cbench.home / ("requests.jsonl" if language == "jsonl" else text.split()[1])).write_text(text)
        for words, _ in commands(text):
            words = [word.replace("http://localhost:8000", url) for word in without(words, "--rate")]
            assert cbench.into_folder(*words, "--requests", 4, "--rate", 50).summary["requests"]["ok"] >= 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], anchor
