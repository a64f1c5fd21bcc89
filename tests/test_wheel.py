import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = ("engine", "harness", "templates", "workloads")


@pytest.mark.slow
def test_the_wheel_installs_one_name_and_runs_beside_a_users_modules(tmp_path):
    source, site, home = tmp_path / "source", tmp_path / "site", tmp_path / "home"
    for name in ("cbench", *FOLDERS):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    expected = {f"cbench/{path.relative_to(source)}" for name in FOLDERS for path in (source / name).rglob("*.*")}
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert expected - set(wheel.namelist()) == set()
        assert {name.split("/")[0] for name in wheel.namelist() if ".dist-info" not in name} == {"cbench"}
        wheel.extractall(site)

    (home / "harness").mkdir(parents=True)
    for name in ("engine.py", "harness/__init__.py"):
        (home / name).write_text("raise SystemExit('the wrong module')")
    (home / "job.py").write_text(
        "import cbench\n"
        "print(cbench.__file__)\n"
        "cbench.run(input_len=8, output_len=2, model='tiny', random_weights=True, threads=1)\n"
        "print(len(cbench.sweep(input_len=8, output_len=2, simulate='h100', max_seqs=[1, 2], workers=2).points))\n"
    )
    environment = os.environ | {"PYTHONPATH": str(site)}
    printed = subprocess.check_output([sys.executable, "job.py"], cwd=home, env=environment, text=True)
    assert printed.split() == [str(site / "cbench" / "__init__.py"), "2"]
