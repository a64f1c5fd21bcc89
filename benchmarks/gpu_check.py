"""Everything that needs a GPU, with no network. `--cpu` runs the same code at a tiny shape in Triton's interpreter."""

import argparse
import os
import subprocess
import sys
import time

from benchmarks.common import print_table

# In order of worth, each with the most seconds that it may take. Together they stay within 8 minutes.
CHECKS = {"kernels": 50, "graphs": 60, "overlap_and_swap": 45, "whole_run": 70, "large_model": 75, "small_model": 165}


def main() -> None:
    """Each check has its own process, so that a fault on the card takes only that check with it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--only", action="append", choices=CHECKS, help="run this check alone, with no time limit")
    args = parser.parse_args()
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": str(int(args.cpu))}
    ask = [sys.executable, "-c", "import torch; print(torch.cuda.get_device_name())"]
    card = "the CPU" if args.cpu else subprocess.run(ask, capture_output=True, text=True).stdout.strip()
    if not card:
        sys.exit("torch sees no CUDA device. Install a CUDA build of torch, or try the check's code with ARGS=--cpu.")
    rows, began = [], time.monotonic()
    for name in args.only or CHECKS:
        print(f"{name}…", file=sys.stderr, flush=True)
        command = [sys.executable, "-m", "benchmarks.gpu_checks", name, "cpu" if args.cpu else "cuda"]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
            try:
                output, ending = (
                    process.communicate(timeout=None if args.cpu or args.only else CHECKS[name])[0],
                    "it crashed",
                )
            except subprocess.TimeoutExpired:
                process.kill()
                output, ending = process.communicate()[0], f"it ran out of time; try --only {name}"
        rows += [line.split("\t") for line in output.splitlines() if line.count("\t") == 3]
        rows += [[name, ending, "", "FAIL"]] if process.returncode else []
    print(f"\nOn {card}, in {time.monotonic() - began:.0f} s:\n")
    print_table(["check", "measured", "wanted", "result"], rows)
    sys.exit(any(row[-1] == "FAIL" for row in rows))


if __name__ == "__main__":
    main()
