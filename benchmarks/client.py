"""How much load the client can measure truthfully, against a server whose timing is known, beside its peers."""

import sys
from pathlib import Path

if not __package__:  # run as a script, benchmarks/engine.py would hide the package `engine`
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import argparse
import json
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.common import CBENCH, print_machine, print_table, timed
from benchmarks.load_clients import PEERS, TOKENS, Client, Order, cbench_words, ours
from cbench.engine.checkpoint import find_checkpoint
from cbench.engine.core.config import DEFAULT_MODEL, EngineOptions

RATES = (20, 40, 60, 80, 100, 150, 200, 250, 300, 400, 500, 600, 800)  # requests a second
COMMON_RATE, STEP_S, TRIES = 100, 8, 2
MORE_TOKENS = 3_200_000
MAX_ERROR_MS, MIN_RATE_SHARE = 5.0, 0.95


class Step(NamedTuple):
    error_ms: float  # reported p99 TTFT less the server's own
    rate_share: float
    start_s: float  # from the launch to the first request of the load

    @property
    def is_faithful(self) -> bool:
        return abs(self.error_ms) < MAX_ERROR_MS and self.rate_share >= MIN_RATE_SHARE


@dataclass(frozen=True)
class Bench:
    folder: Path
    tokenizer: str

    def order(self, url: str, rate: float, seconds: int = STEP_S) -> Order:
        return Order(url, "metronome", self.tokenizer, rate, seconds, Path(tempfile.mkdtemp(dir=self.folder)))

    @contextmanager
    def metronome(self, ttft_ms: float = 100, itl_ms: float = 10, *stall: float) -> Iterator[str]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        with subprocess.Popen(
            list(map(str, [self.folder / "metronome", port, ttft_ms, itl_ms, self.folder / "log.csv", *stall]))
        ) as server:
            try:
                time.sleep(0.2)
                yield f"http://127.0.0.1:{port}"
            finally:
                server.terminate()

    def server_log(self) -> Any:
        """Without trial requests, which are short."""
        log = np.loadtxt(self.folder / "log.csv", delimiter=",", skiprows=1, ndmin=2)
        return log[log[:, 3] > 2]

    def step(self, client: Client, rate: float) -> Step:
        with self.metronome() as url:
            launched, reported = time.monotonic(), client(order := self.order(url, rate))
        arrived, first = self.server_log().T[:2]
        share = min(len(arrived) / order.requests, (len(arrived) - 1) / np.ptp(arrived) / rate)
        return Step(reported.ttft_p99_ms - 1e3 * np.percentile(first - arrived, 99), share, arrived.min() - launched)

    def run_ours(self, rate: float, seconds: int, tokens: int, *server: float) -> tuple[dict[str, Any], int]:
        """The summary, and the peak memory."""
        with self.metronome(*server) as url:
            order = replace(self.order(url, rate, seconds), tokens=tokens)
            peak = timed(cbench_words(order)).peak_bytes
        return json.loads((order.folder / "run" / "summary.json").read_text()), peak


def faithful_load(bench: Bench, clients: dict[str, Client]) -> None:
    """Each client climbs until it fails a step twice."""
    rows = []
    for name, client in clients.items():
        steps: dict[int, list[Step]] = {}
        for rate in RATES:
            while len(tries := steps.setdefault(rate, [])) < TRIES and not any(step.is_faithful for step in tries):
                tries.append(bench.step(client, rate))
                print(f"{name}, {rate * TOKENS:,} tokens/s: {tries[-1]}", file=sys.stderr, flush=True)
            if not tries[-1].is_faithful:
                break
        held = [rate for rate, tries in steps.items() if tries[-1].is_faithful]
        error = min(abs(step.error_ms) for step in steps.get(COMMON_RATE) or [bench.step(client, COMMON_RATE)])
        start_s = np.median([step.start_s for tries in steps.values() for step in tries])
        rows.append(
            [
                name,
                f"{held[-1] * TOKENS:,}" if held else f"under {RATES[0] * TOKENS:,}",
                f"{error:.1f}",
                f"{start_s:.1f}",
            ]
        )
    print_table(
        ["client", "faithful tokens/s", f"p99 TTFT error at {COMMON_RATE * TOKENS:,}, ms", "first request, s"], rows
    )


def limits(bench: Bench) -> None:
    def behind(summary: dict[str, Any]) -> str:
        return "warned" if any(warning["code"] == "client_behind" for warning in summary["warnings"]) else "no warning"

    frozen, _ = bench.run_ours(50, STEP_S, TOKENS, 100, 10, 3, 2)
    flooded, _ = bench.run_ours(4000, 2, TOKENS, 100, 10)
    crowd, _ = bench.run_ours(2000, 5, 8, 8000, 500)
    latency = frozen["latency_ms"]
    rows = [
        [
            "the server freezes for 2 s",
            f"TTFT p99 {latency['ttft']['p99']:.0f} ms, longest gap {latency['itl']['max']:.0f} ms; {behind(frozen)}",
        ],
        [
            f"{4000 * TOKENS:,} tokens/s offered",
            f"send lag p99 {flooded['client']['send_lag_ms']['p99']:.0f} ms; {behind(flooded)}",
        ],
        [
            "10,000 streams",
            f"{crowd['client']['peak_concurrency']:,} at once, {crowd['requests']['ok']:,} ok, "
            f"{len(bench.server_log()):,} in the server's log",
        ],
    ]
    floors = {}
    for count in (10_000, 100_000):  # both get the same number of tokens more, so that fixed buffers weigh the same
        floors[count], peak = (
            bench.run_ours(count / 40, 40, tokens, 1, 0.2)[1] for tokens in (4, 4 + MORE_TOKENS // count)
        )
        rows.append(
            [f"memory for each token, at {count:,} requests", f"{(peak - floors[count]) / MORE_TOKENS:.0f} bytes"]
        )
    rows.append(["memory for each request of 4 tokens", f"{(floors[100_000] - floors[10_000]) / 90_000:.0f} bytes"])
    print_table(["case", "result"], rows)


def agreement(bench: Bench, clients: dict[str, Client]) -> None:
    """On the real engine, one request at a time."""
    with subprocess.Popen(
        [*CBENCH, "serve", "--port", "0", "--no-prefix-cache"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            assert server.stdout
            [url] = re.findall(r"http://[\d.:]+", server.stdout.readline())
            found = {
                name: client(replace(bench.order(url, 0.5, 24), model=DEFAULT_MODEL, tokens=32))
                for name, client in clients.items()
            }
        finally:
            server.terminate()
    rows = [[name, f"{own.ttft_p50_ms:.1f}", f"{own.tpot_p50_ms:.1f}"] for name, own in found.items()]
    print_table(["against cbench serve", "TTFT p50 from the send, ms", "TPOT p50, ms"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", default="load,limits,agreement")
    for name in PEERS:
        parser.add_argument(f"--{name}", dest=name, type=Path, help="the path of its command")
    args = vars(parser.parse_args())
    clients: dict[str, Client] = {
        "cbench": ours,
        **{name: partial(peer, args[name]) for name, peer in PEERS.items() if args[name]},
    }
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            ["cc", "-O2", "-o", Path(folder, "metronome"), Path(__file__).with_name("metronome.c")], check=True
        )
        bench = Bench(Path(folder), str(find_checkpoint(EngineOptions()).folder))
        if "load" in args["parts"]:
            faithful_load(bench, clients)
        if "limits" in args["parts"]:
            limits(bench)
        if "agreement" in args["parts"]:
            agreement(bench, clients)


if __name__ == "__main__":
    main()
