"""Runs the tests that need no model and no torch with each dependency at the floor that pyproject.toml declares.

python tests/floors.py VENV [PYTEST_ARGUMENT...]
"""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
NOT_INSTALLED = {"torch"}
TEST_TOOLS = ["anthropic", "hypothesis", "jsonschema", "openai", "playwright", "pytest", "pytest-xdist"]
NEEDS_MODEL = {"smollm2", "tiny_server"}  # fixtures
NEEDS_PACKAGE = re.compile(r"No module named '(torch|triton|transformers|ray|gguf)'")


def pytest_collection_modifyitems(items):
    for test in items:
        if NEEDS_MODEL.intersection(test.fixturenames):
            test.add_marker(pytest.mark.skip(reason="needs a model"))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return skip_for_missing_package((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return skip_for_missing_package((yield))


def skip_for_missing_package(report):
    missing = report.failed and NEEDS_PACKAGE.search(report.longreprtext + report.capstderr)
    if missing:
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"needs {missing[1]}")
    return report


def pins():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    result = []
    for dependency in dependencies:
        floor = re.fullmatch(r"([\w.\[\]-]+)>=([\w.]+)[^;]*(;.*)?", dependency)
        if not floor:
            sys.exit(f"{dependency} in pyproject.toml declares no floor")
        if floor[1] not in NOT_INSTALLED:
            result.append(f"{floor[1]}=={floor[2]}{floor[3] or ''}")
    return result


def main():
    venv, requirements = Path(sys.argv[1]).absolute(), [*pins(), *TEST_TOOLS]
    python, stamp = venv / "bin/python", venv / "requirements.txt"
    if not stamp.exists() or stamp.read_text().splitlines() != requirements:
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        install = [python, "-m", "pip", "install", "--quiet", "--prefer-binary", "--no-compile"]
        subprocess.run([*install, *requirements], check=True)
        subprocess.run([*install, "--no-deps", "--editable", ROOT], check=True)
        stamp.write_text("\n".join(requirements))
    return subprocess.run([python, "-m", "pytest", "-p", "tests.floors", *sys.argv[2:]], cwd=ROOT).returncode


if __name__ == "__main__":
    sys.exit(main())
