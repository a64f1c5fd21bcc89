"""Checks the CUDA path on a GPU, with no network. Each row is printed and saved as it comes."""

# This process imports only the standard library, because it starts before the wheels are installed.
import argparse
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.gpu_check import wheels
from benchmarks.gpu_check.rows import Row

# In the order that they run, with the seconds after which each is taken to hang. Each allows for a cold compile.
CHECKS = {
    "kernels": 180,
    "graphs": 150,
    "overlap_and_swap": 150,
    "whole_run": 150,
    "large_model": 200,
    "small_model": 200,
    "simulator": 400,
    "generate_batch": 300,
}
DEFAULT_CHECKS = [name for name in CHECKS if name != "generate_batch"]
TIME_LIMIT_S = 570  # so that a run ends within ten minutes


class Report:
    """The JSON file is whole after every row, so a run that is killed keeps what it has measured."""

    def __init__(self, folder: Path, checks: list[str]) -> None:
        self.folder, self.log = folder, folder / "gpu-check.log"
        self.rows: list[tuple[str, Row]] = []
        self.pending = list(checks)
        self.start_s = time.monotonic()
        folder.mkdir(parents=True, exist_ok=True)
        self.log.write_text("")
        self.save()

    def add(self, check: str, row: Row) -> None:
        self.rows.append((check, row))
        self.save()
        wanted = f" (wanted {row.wanted})" if row.wanted else ""
        print(f"{row.result:<7} {check:<16} {row.name}: {row.measured}{wanted}", flush=True)

    def save(self) -> None:
        rows = [{"check": check, **row._asdict()} for check, row in self.rows]
        content = {"seconds": round(time.monotonic() - self.start_s, 1), "pending": self.pending, "rows": rows}
        scratch = self.folder / "gpu-check.tmp"
        scratch.write_text(json.dumps(content, indent=1))
        scratch.replace(self.folder / "gpu-check.json")

    def checks_with(self, *results: str) -> list[str]:
        return list(dict.fromkeys(check for check, row in self.rows if row.result in results))


def run_check(name: str, device: str, environment: dict[str, str], limit_s: float, report: Report) -> None:
    """In a process of its own, so that a fault on the GPU or a hang ends only this check."""
    read_end, write_end = os.pipe()
    command = [sys.executable, "-m", "benchmarks.gpu_check.worker", name, device, str(report.folder), str(write_end)]
    with report.log.open("a") as log:
        print(f"--- {name}", file=log, flush=True)
        process = subprocess.Popen(
            command,
            cwd=wheels.CHECKOUT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[write_end],
            process_group=0,
        )
    os.close(write_end)

    def kill_group() -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    start_s = time.monotonic()
    timer = threading.Timer(min(limit_s, threading.TIMEOUT_MAX), kill_group)
    timer.start()
    try:
        with os.fdopen(read_end) as lines:
            for line in lines:
                report.add(name, Row(*json.loads(line)))
        process.wait()
    finally:
        timer.cancel()
        kill_group()
    if process.returncode and time.monotonic() - start_s >= limit_s:
        report.add(name, Row("ran out of time", f"stopped after {limit_s:.0f} s", result="FAIL"))
    elif process.returncode:
        last_line = report.log.read_text(errors="replace").strip().splitlines()[-1][:300]
        report.add(name, Row(f"crashed with status {process.returncode}", last_line, result="FAIL"))


def child_environment(site: Path, *, cpu: bool) -> dict[str, str]:
    """Installs the downloaded wheels into `site` if this Python lacks a dependency."""
    if wheels.missing_dependencies() and any(wheels.WHEELS.glob("*.whl")):
        wheels.install_wheels(site)
    if missing := wheels.missing_dependencies(site):
        extra = " ".join(name for name in missing if name in wheels.PREINSTALLED)
        command = f"make gpu-wheels ARGS='{extra}'" if extra else "make gpu-wheels"
        sys.exit(
            f"{sys.executable} lacks {', '.join(missing)}. Run `make setup`, or run `{command}` on a machine with a "
            f"network and copy {wheels.WHEELS.name} here."
        )
    paths = [str(wheels.CHECKOUT), str(site), os.environ.get("PYTHONPATH", "")]
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "HF_HUB_OFFLINE": "1",
        "TRITON_INTERPRET": "1" if cpu else "0",
    }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="run the same code on a tiny model in Triton's interpreter")
    parser.add_argument(
        "--only", action="extend", nargs="+", choices=CHECKS, help="run these checks, with no limit on each one's time"
    )
    parser.add_argument(
        "--time-limit", type=float, metavar="SECONDS", help=f"for the whole run (default: {TIME_LIMIT_S} on a GPU)"
    )
    default_out = os.environ.get("OUT") or wheels.CHECKOUT / "results" / time.strftime("gpu-check-%Y%m%d-%H%M%S")
    parser.add_argument("--out", type=Path, default=default_out, help="the folder for results (default: $OUT if set)")
    args = parser.parse_args()
    if args.time_limit is None:
        args.time_limit = math.inf if args.cpu else TIME_LIMIT_S
    if not args.time_limit > 0:
        parser.error("--time-limit must be above 0")
    return args


def main() -> None:
    args = parse_arguments()
    deadline = time.monotonic() + args.time_limit
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that the running check is ended too
    checks = list(dict.fromkeys(args.only or DEFAULT_CHECKS))
    with tempfile.TemporaryDirectory(prefix="cbench-wheels-") as site:
        environment = child_environment(Path(site), cpu=args.cpu)
        try:
            report = Report(args.out.resolve(), ["machine", *checks])
        except OSError as error:
            sys.exit(f"cannot write the results: {error}")
        for name in list(report.pending):
            limit_s = deadline - time.monotonic()
            if limit_s <= 0:
                report.add(name, Row("skipped", "the time limit has passed", result="not run"))
                continue
            if name in CHECKS and not args.only and not args.cpu:
                limit_s = min(limit_s, CHECKS[name])
            run_check(name, "cpu" if args.cpu else "cuda", environment, limit_s, report)
            report.pending.remove(name)
            report.save()
            if "machine" in report.checks_with("FAIL") and time.monotonic() < deadline:
                sys.exit(f"No check can run. The details are in {report.log}.")
    print(f"\nTook {time.monotonic() - report.start_s:.0f} s. The results and the log are in {report.folder}.")
    if unfinished := [name for name in report.checks_with("FAIL", "not run") if name in CHECKS]:
        cpu = "--cpu " if args.cpu else ""
        sys.exit(f"To run what failed or was skipped: make gpu-check ARGS='{cpu}--only {' '.join(unfinished)}'")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
