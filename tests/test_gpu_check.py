"""The GPU check, from a bare checkout on a stand-in for an offline GPU machine."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement

from benchmarks.gpu_check import wheels
from benchmarks.gpu_check.__main__ import CHECKS
from benchmarks.gpu_check.commands import built_in_gpu

pytestmark = pytest.mark.cuda

# Libraries that require these in some versions. An offline machine's versions may not, so cbench cannot count on it.
ABSENT = {"pydantic", "pydantic-core", "annotated-types", "typing-inspection", "msgspec"}


def with_requirements(names):
    """The installed distributions of these names and of all that they require."""
    found, pending = {}, list(names)
    while pending:
        name = wheels.package_name(pending.pop())
        if name not in found:
            found[name] = metadata.distribution(name)
            required = map(Requirement, found[name].requires or [])
            pending += [entry.name for entry in required if not entry.marker or entry.marker.evaluate({"extra": ""})]
    return found


def repack_as_wheel(distribution, folder):
    tag = max(line[5:] for line in distribution.read_text("WHEEL").splitlines() if line.startswith("Tag: "))  # not py2
    if not tag.endswith("-any"):  # one that was built here, or has several tags, gets a tag that an index would serve
        tag = f"{tag.rpartition('-')[0]}-manylinux2014_{os.uname().machine}"
    name = wheels.package_name(distribution.name).replace("-", "_")
    with zipfile.ZipFile(folder / f"{name}-{distribution.version}-{tag}.whl", "w", strict_timestamps=False) as wheel:
        for file in distribution.files:
            if file.parts[0] != ".." and file.suffix != ".pyc":
                wheel.write(file.locate(), file)


class Machine:
    """A copy of the source, and a Python that has only the libraries of a PyTorch image, linked from this one."""

    def __init__(self, root):
        self.root, self.checkout, self.python = root, root / "checkout", root / "python/bin/python"
        ignore = shutil.ignore_patterns("__pycache__")
        for folder in ("benchmarks", "cbench", "engine", "harness", "templates", "workloads"):
            shutil.copytree(wheels.CHECKOUT / folder, self.checkout / folder, ignore=ignore)
        for file in ("Makefile", "pyproject.toml"):
            shutil.copy(wheels.CHECKOUT / file, self.checkout)
        venv.create(root / "python", symlinks=True)
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": root / "python"}))
        for name, distribution in with_requirements({*wheels.PREINSTALLED, "pip", "transformers", "triton"}).items():
            for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if name not in ABSENT and not (self.site / top).exists():
                    (self.site / top).symlink_to(distribution.locate_file(top))

    def make(self, target, arguments="", **environment):
        inherited = {
            name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "OUT", "MAKEFLAGS")
        }
        return subprocess.Popen(
            ["make", "--silent", target, f"PYTHON={self.python}", f"ARGS={arguments}"],
            cwd=self.checkout,
            env=inherited | {"PIP_NO_INDEX": "1"} | {name: str(value) for name, value in environment.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *arguments, **environment):
        with self.make(*arguments, **environment) as process:
            output = process.communicate()[0]
        return process.returncode, output


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    """With its wheels, which `make gpu-wheels` takes from a folder of this environment's packages."""
    machine, index = Machine(tmp_path_factory.mktemp("machine")), tmp_path_factory.mktemp("index")
    lacking = set(map(wheels.package_name, wheels.dependencies())) - wheels.PREINSTALLED
    for distribution in with_requirements(lacking).values():
        repack_as_wheel(distribution, index)
    version = f"--python-version {sys.version_info.major}.{sys.version_info.minor} --machine {os.uname().machine}"
    status, output = machine.run("gpu-wheels", version, PIP_FIND_LINKS=index)
    assert status == 0, output
    return machine


def saved(folder):
    return json.loads((folder / "gpu-check.json").read_text())


def test_without_wheels_it_names_what_is_missing(tmp_path):
    status, output = Machine(tmp_path).run("gpu-check", "--cpu")
    assert status and "msgspec" in output and "make gpu-wheels" in output and "Traceback" not in output


def test_every_check_passes_with_only_the_downloaded_wheels(machine, tmp_path):
    installed = sorted(path for path in machine.site.iterdir() if path.name != "__pycache__")
    status, output = machine.run("gpu-check", f"--cpu --only {' '.join(CHECKS)}", OUT=tmp_path)

    assert status == 0, output + (tmp_path / "gpu-check.log").read_text()[-3000:]
    report = saved(tmp_path)
    assert {row["check"] for row in report["rows"]} == {"machine", *CHECKS} and not report["pending"]
    assert all(f"{row['name']}: {row['measured']}" in output for row in report["rows"])
    assert any(row["name"].startswith("calibrated, budget") and row["value"] > -1 for row in report["rows"])
    assert json.loads((tmp_path / "profile.json").read_text())["source"]["kind"] == "calibrated"
    with tarfile.open(tmp_path / "sweep.tar.gz") as archive:
        assert {"sweep/sweep.json", "sweep/report.html"} <= set(archive.getnames())
    assert sorted(path for path in machine.site.iterdir() if path.name != "__pycache__") == installed


def test_a_failed_check_spares_the_next_and_a_stopped_run_keeps_its_rows(machine, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/triton.py").write_text("raise ImportError('a broken Triton')")
    arguments = "--cpu --only kernels whole_run simulator"
    with machine.make("gpu-check", arguments, OUT=tmp_path, PYTHONPATH=tmp_path / "broken") as process:
        lines = []
        for line in process.stdout:  # rows arrive while the run goes on
            lines.append(line)
            if "it used CUDA graphs" in line:
                break
        check, *children = psutil.Process(process.pid).children(recursive=True)
        check.send_signal(signal.SIGTERM)
        process.communicate()

    assert any(line.startswith("FAIL") and "a broken Triton" in line for line in lines), lines
    report = saved(tmp_path)
    assert [row["result"] for row in report["rows"] if row["check"] != "machine"] == ["FAIL", "PASS", "PASS"]
    assert "simulator" in report["pending"]
    _, alive = psutil.wait_procs(children, timeout=30)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)


def test_past_the_time_limit_it_says_what_is_left(machine, tmp_path):
    status, output = machine.run("gpu-check", "--cpu --time-limit 0.01 --only graphs simulator", OUT=tmp_path)
    assert status and "--only graphs simulator'" in output
    assert {row["result"] for row in saved(tmp_path)["rows"]} == {"not run"}


def test_with_no_gpu_it_says_so(machine, tmp_path):
    status, output = machine.run("gpu-check", OUT=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert status and "torch sees no CUDA device" in output and "Traceback" not in output


def test_the_drivers_name_for_a_gpu_finds_the_simulators():
    names = {"NVIDIA H100 80GB HBM3": "h100", "NVIDIA A100-SXM4-40GB": "a100-40gb", "NVIDIA A100-SXM4-80GB": "a100"}
    names |= {"NVIDIA GeForce RTX 4090": "rtx4090", "NVIDIA L40S": "l40s", "Tesla V100-SXM2-16GB": None}
    assert {name: built_in_gpu(name) for name in names} == names
