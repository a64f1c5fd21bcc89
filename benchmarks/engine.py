"""The bundled engine beside transformers, llama.cpp and the roofline, all in one run."""

import sys
from pathlib import Path

if not __package__:  # run as a script, which does not put the checkout on the path
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import argparse
import json
import os
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple
from urllib.error import URLError
from urllib.request import Request, urlopen

import numpy as np
import psutil
import torch
from aiohttp.test_utils import unused_port

from benchmarks import contestants
from benchmarks.common import CBENCH, print_machine, print_table
from benchmarks.contestants import WARM_UP, Case, Timer, Timing
from benchmarks.roofline import measure_roofline
from cbench.engine.checkpoint import find_shape
from cbench.engine.core.config import DEFAULT_MODEL, EngineOptions
from cbench.engine.runtime.cpu.process import default_threads

Engine = Callable[[], AbstractContextManager[Timer]]
Results = dict[str, dict[str, Timing]]  # by case, then by engine
IN_PROCESS, HTTP, ROOFLINE = "cbench in process", "cbench through HTTP", "roofline"
GENERATE, GENERATE_BATCH = "generate", "generate_batch"


def all_cases(mixed_requests: int) -> dict[str, Case]:
    prompts, outputs = np.random.default_rng(0).integers(100, 1025, (2, mixed_requests)).tolist()
    cases = [
        Case("single", [16], [128]),
        Case("batch", [128] * 16, [64] * 16),
        Case("long", [1024] * 8, [128] * 8),
        Case("mixed", prompts, outputs),
    ]
    return {case.name: case for case in cases}


def time_engines(
    options: EngineOptions, device: torch.device, engines: dict[str, Engine], cases: Sequence[Case], rounds: int
) -> Results:
    """The engines take turns, and each is credited with its best round: noise only ever slows one down."""
    results: Results = {case.name: {} for case in cases}

    def record(case: Case, name: str, timing: Timing | None) -> None:
        if timing:
            print(f"{case.name}, {name}: {timing.seconds:.2f} s", file=sys.stderr, flush=True)
            best = results[case.name].setdefault(name, timing)
            if timing.seconds < best.seconds:
                results[case.name][name] = timing

    for _ in range(rounds):
        for name, engine in engines.items():
            torch.set_num_threads(default_threads())  # the bundled engine changes it
            with engine() as timer:
                timer(WARM_UP)
                for case in cases:
                    record(case, name, timer(case))
            del timer
            contestants.release()
        torch.set_num_threads(default_threads())
        roofline = measure_roofline(device)
        print(f"{roofline.bytes_per_s / 1e9:,.1f} GB/s, {roofline.flops_per_s / 1e9:,.0f} GFLOP/s", file=sys.stderr)
        contestants.release()
        for case in cases:
            record(case, ROOFLINE, Timing(roofline.case_s(find_shape(options.model), case.prompts, case.outputs)))
    return results


def print_speeds(cases: Sequence[Case], results: Results) -> None:
    rows = []
    for case in cases:
        timings, tokens = results[case.name], sum(case.prompts) + sum(case.outputs)
        for name, timing in timings.items():
            speedup, share = timing.seconds / timings[HTTP].seconds, timings[ROOFLINE].seconds / timing.seconds
            host = "" if timing.host_ms_per_step is None else f"{timing.host_ms_per_step:.2f}"
            rows.append([case.name, name, f"{tokens / timing.seconds:,.0f}", f"{speedup:.2f}×", f"{share:.0%}", host])
    print_table(["case", "engine", "prompt + output tokens/s", f"{HTTP} is", "of the roofline", "host ms/step"], rows)


class Startup(NamedTuple):
    health_s: float
    peak_bytes: int  # the sum of the peak resident memory of the server's processes


def measure_startup(checkout: Path, options: EngineOptions) -> Startup:
    """Starts a checkout's `cbench serve`, and reads its memory after a prompt that fills a step. Needs Linux."""
    port = unused_port()
    url = f"http://127.0.0.1:{port}"
    command = [*CBENCH, "serve", "--model", options.model, "--port", str(port)]
    if options.random_weights:
        command.append("--random-weights")
    start_s = time.perf_counter()
    with subprocess.Popen(command, cwd=checkout, env=os.environ | {"PYTHONPATH": str(checkout)}) as process:
        try:
            while not _is_healthy(url):
                if process.poll() is not None:
                    raise RuntimeError(f"cbench serve in {checkout} exited with {process.returncode}")
                time.sleep(0.02)
            health_s = time.perf_counter() - start_s
            body = json.dumps({"prompt": [100] * 1024, "max_tokens": 16, "temperature": 0, "ignore_eos": True})
            urlopen(Request(f"{url}/v1/completions", body.encode(), {"Content-Type": "application/json"})).close()
            server = psutil.Process(process.pid)
            return Startup(health_s, sum(_peak_bytes(each.pid) for each in (server, *server.children(recursive=True))))
        finally:
            process.terminate()


def _is_healthy(url: str) -> bool:
    try:
        urlopen(f"{url}/health").close()
    except URLError:
        return False
    return True


def _peak_bytes(pid: int) -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])


def print_startups(baseline: Path, options: EngineOptions, rounds: int) -> None:
    checkouts = {"this checkout": Path(__file__).resolve().parents[1], "baseline": baseline.resolve()}
    startups = [[measure_startup(checkout, options) for checkout in checkouts.values()] for _ in range(rounds)]
    best = np.array(startups).min(axis=0)
    rows = [
        [
            name,
            f"{health_s:.2f} s",
            f"{health_s / best[1, 0]:.2f}×",
            f"{peak / 1e6:,.0f} MB",
            f"{peak / best[1, 1]:.2f}×",
        ]
        for name, (health_s, peak) in zip(checkouts, best, strict=True)
    ]
    print_table(["cbench serve", "time to /health", "of the baseline's", "peak memory", "of the baseline's"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--cases", default="single,batch,long", help="also mixed")
    parser.add_argument("--skip", action="append", default=[], choices=[IN_PROCESS, GENERATE, GENERATE_BATCH])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--llama-cpp", type=Path, help="the path of llama-batched-bench, built for this CPU")
    parser.add_argument("--gguf", type=Path, action="append", default=[], help="from benchmarks/to_gguf.py")
    parser.add_argument("--baseline", type=Path, help="another checkout, to compare start-up time and memory with")
    args = parser.parse_args()
    if bool(args.llama_cpp) != bool(args.gguf):
        parser.error("--llama-cpp and --gguf go together")

    is_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if is_gpu else "cpu")
    options = EngineOptions(model=args.model, random_weights=args.random_weights)
    known_cases = all_cases(256 if is_gpu else 8)
    cases = [known_cases[name] for name in args.cases.split(",")]
    engines: dict[str, Engine] = {
        HTTP: partial(contestants.through_http, options),
        IN_PROCESS: partial(contestants.in_process, options),
        GENERATE: partial(contestants.transformers_generate, options, device),
        GENERATE_BATCH: partial(contestants.transformers_generate_batch, options, device),
    }
    engines = {name: engine for name, engine in engines.items() if name not in args.skip}
    engines |= {f"llama.cpp {path.stem}": partial(contestants.llama_cpp, args.llama_cpp, path) for path in args.gguf}
    results = time_engines(options, device, engines, cases, args.rounds)
    print_machine(torch.cuda.get_device_name() if is_gpu else None)
    print_speeds(cases, results)
    if args.baseline:
        print_startups(args.baseline, options, args.rounds)


if __name__ == "__main__":
    main()
