"""Wheels for an offline GPU machine, which has PyTorch and the usual libraries but not all of cbench's dependencies.

Run as a program, it downloads them: `make gpu-wheels`.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from importlib import metadata
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
WHEELS = CHECKOUT / ".wheels"
# What such a machine already has. Every other dependency in pyproject.toml is downloaded, with what it requires.
PREINSTALLED = {
    "aiohappyeyeballs",
    "aiohttp",
    "charset-normalizer",
    "huggingface-hub",
    "jinja2",
    "numpy",
    "nvidia-ml-py",
    "packaging",
    "pandas",
    "prometheus-client",
    "psutil",
    "pyarrow",
    "pyyaml",
    "rich",
    "safetensors",
    "scipy",
    "setuptools",
    "tokenizers",
    "torch",
    "typer",
    "uvloop",
}
_PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def package_name(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


def dependencies() -> list[str]:
    return list(tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"])


def missing_dependencies(*more_paths: Path) -> list[str]:
    found = metadata.distributions(path=[*map(str, more_paths), *sys.path])
    installed = {package_name(distribution.name) for distribution in found if distribution.name}
    return [name for name in map(package_name, dependencies()) if name not in installed]


def install_wheels(target: Path) -> None:
    """Into a folder of their own, so that the machine's environment stays as it is."""
    options = ["--no-index", "--no-deps", "--no-compile", "--no-cache-dir", "--target", str(target)]
    done = subprocess.run([*_PIP, "install", *options, *WHEELS.glob("*.whl")], capture_output=True, text=True)
    if done.returncode:
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        sys.exit(
            f"{done.stderr.strip()}\nThe wheels in {WHEELS} could not be installed. "
            f"For this Python, download them with `make gpu-wheels ARGS='--python-version {version}'`."
        )


def download(python_version: str, machine: str, extra: list[str]) -> None:
    requirements = [entry for entry in dependencies() if package_name(entry) not in PREINSTALLED]
    # pip matches a manylinux tag exactly, so each glibc up to 2.35 is named.
    tags = ["manylinux1", "manylinux2010", "manylinux2014", *(f"manylinux_2_{minor}" for minor in range(5, 36))]
    target = ["--only-binary=:all:", "--implementation=cp", f"--python-version={python_version}"]
    target += [f"--platform={tag}_{machine}" for tag in tags]
    with tempfile.TemporaryDirectory() as folder:
        if subprocess.run([*_PIP, "download", *target, "--dest", folder, *requirements, *extra]).returncode:
            sys.exit(f"pip could not download the wheels, and {WHEELS} is unchanged.")
        WHEELS.mkdir(exist_ok=True)
        for wheel in WHEELS.glob("*.whl"):  # two versions of one package could not be installed together
            wheel.unlink()
        preinstalled = PREINSTALLED - set(map(package_name, extra))
        for wheel in Path(folder).glob("*.whl"):
            if package_name(wheel.name.partition("-")[0]) not in preinstalled:
                shutil.move(wheel, WHEELS)
    wheels = sorted(WHEELS.glob("*.whl"))
    print(*(wheel.name for wheel in wheels), sep="\n")
    print(f"{sum(wheel.stat().st_size for wheel in wheels) / 1e6:.1f} MB in {WHEELS}. Copy it with the checkout.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="make gpu-wheels", description=__doc__)
    parser.add_argument("--python-version", default="3.12", help="the GPU machine's (default: %(default)s)")
    parser.add_argument("--machine", default="x86_64", help="what `uname -m` prints there (default: %(default)s)")
    parser.add_argument("packages", nargs="*", help="more packages that it lacks")
    args = parser.parse_args()
    download(args.python_version, args.machine, args.packages)


if __name__ == "__main__":
    main()
