"""How much load the client measures faithfully, against a server whose timing is known, beside its peers."""

import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
if not __package__:  # run as a script, it must still import `benchmarks` and `cbench` from the checkout
    sys.path[0] = str(CHECKOUT)

import argparse
import json
import re
import socket
import subprocess
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from benchmarks.common import CBENCH, print_machine, print_table, timed
from benchmarks.load_clients import PEERS, TOKENS, Client, Load, cbench_checkout, cbench_command, run_client, vllm_flags
from cbench.engine.checkpoint import find_checkpoint
from cbench.engine.core.config import DEFAULT_MODEL, EngineOptions
from cbench.harness.client.http.sse import EventTooLarge, SseParser
from cbench.harness.client.protocol.apis.completions import Completion
from cbench.harness.client.server.server_metrics import parse_metrics

RATES = (20, 40, 60, 80, 100, 150, 200, 250, 300, 400, 500, 600, 800, 1000, 1200)  # requests/s
COMMON_RATE, STEP_S, TRIES = 100, 8, 2
MAX_ERROR_MS, MIN_RATE_SHARE = 5.0, 0.95
EXTRA_TOKENS = 3_200_000
STREAMED_APIS = ("completions", "chat", "responses", "messages")


class Step(NamedTuple):
    error_ms: float  # the reported p99 TTFT minus the server's
    rate_share: float
    start_s: float  # from the launch to the first request of the load
    server_tpot_ms: float  # above 10 ms, the server itself is falling behind
    itl_p50_ms: float | None

    @property
    def is_faithful(self) -> bool:
        return abs(self.error_ms) < MAX_ERROR_MS and self.rate_share >= MIN_RATE_SHARE


@dataclass(frozen=True)
class Bench:
    folder: Path
    tokenizer: str

    def load(self, url: str, rate: float, seconds: int = STEP_S, tokens: int = TOKENS) -> Load:
        return Load(url, "metronome", self.tokenizer, rate, seconds, Path(tempfile.mkdtemp(dir=self.folder)), tokens)

    @contextmanager
    def metronome(self, ttft_ms: float = 100, itl_ms: float = 10, *stall: float, reasoning: int = 0) -> Iterator[str]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = [self.folder / "metronome", port, ttft_ms, itl_ms, self.folder / "log.csv", *stall]
        with subprocess.Popen(list(map(str, command)), env={"REASONING_TOKENS": str(reasoning)}) as server:
            try:
                time.sleep(0.2)
                yield f"http://127.0.0.1:{port}"
            finally:
                server.terminate()

    def server_log(self) -> Any:
        """Without the trial requests, which are short."""
        log = np.loadtxt(self.folder / "log.csv", delimiter=",", skiprows=1, ndmin=2)
        return log[log[:, 3] > 2]

    def step(self, client: Client, rate: float) -> Step:
        with self.metronome() as url:
            load, launched = self.load(url, rate), time.monotonic()
            reported = client(load)
        arrived, first, last, tokens, _ = self.server_log().T
        return Step(
            error_ms=float(reported.ttft_p99_ms - 1e3 * np.percentile(first - arrived, 99)),
            rate_share=float(min(len(arrived) / load.requests, (len(arrived) - 1) / np.ptp(arrived) / rate)),
            start_s=float(arrived.min() - launched),
            server_tpot_ms=float(1e3 * np.median((last - first) / (tokens - 1))),
            itl_p50_ms=reported.itl_p50_ms,
        )

    def run_cbench(self, rate: float, seconds: int, tokens: int, *server: float) -> tuple[Any, int]:
        """The summary, and the peak memory."""
        with self.metronome(*server) as url:
            load = self.load(url, rate, seconds, tokens)
            peak = timed([*cbench_command(load), "--workers", 1]).peak_bytes
        return json.loads((load.folder / "run" / "summary.json").read_text()), peak


def faithful_load(bench: Bench, clients: dict[str, Client], rates: Sequence[int]) -> None:
    """The clients take turns at each rate, since the machine's speed drifts. One that fails a rate twice stops."""
    steps: dict[str, dict[int, Step]] = {name: {} for name in clients}
    for rate in rates:
        for name, client in clients.items():
            if not all(step.is_faithful for step in steps[name].values()):
                continue
            for _ in range(TRIES):
                steps[name][rate] = step = bench.step(client, rate)
                print(f"{name}, {rate * TOKENS:,} tokens/s: {step}", file=sys.stderr, flush=True)
                if step.is_faithful:
                    break
    rows = []
    for name, client in clients.items():
        common = steps[name].get(COMMON_RATE) or bench.step(client, COMMON_RATE)
        highest = max((rate for rate, step in steps[name].items() if step.is_faithful), default=0)
        faithful, itl = f"under {rates[0] * TOKENS:,}", ""
        if highest:
            faithful, step = f"{highest * TOKENS:,}", steps[name][highest]
            itl = "" if step.itl_p50_ms is None else f"{step.itl_p50_ms:.1f}, {step.server_tpot_ms:.1f}"
        rows.append([name, faithful, itl, f"{abs(common.error_ms):.2f}", f"{common.start_s:.1f}"])
    error = f"p99 TTFT error at {COMMON_RATE * TOKENS:,}, ms"
    print_table(["client", "faithful tokens/s", "ITL p50 there and the server's, ms", error, "first request, s"], rows)


def worker_capacity(bench: Bench) -> None:
    """The load at which one worker still sends on time and reads each token before the next one comes."""

    def keeps_up(rate: int, tokens: int) -> bool:
        summary, _ = bench.run_cbench(rate, 4, tokens)
        lag_ms, latency = summary["client"]["send_lag_ms"]["p99"], summary["latency_ms"]
        print(
            f"{rate:,}/s of {tokens}: send lag p99 {lag_ms:.1f} ms, ITL p95 {latency['itl']['p95']:.1f} ms",
            file=sys.stderr,
        )
        return lag_ms < MAX_ERROR_MS and latency["itl"]["p95"] < 1.5 * latency["tpot"]["p50"]

    def highest(rates: Sequence[int], tokens: int) -> int:
        held = 0
        for rate in rates:
            if not any(keeps_up(rate, tokens) for _ in range(TRIES)):
                break
            held = rate
        return held

    rows = [
        [f"tokens/s, in responses of {TOKENS}", f"{highest((400, 600, 800, 1000), TOKENS) * TOKENS:,}"],
        ["requests/s, with responses of 4 tokens", f"{highest((1000, 2000, 4000, 6000, 8000), 4):,}"],
    ]
    print_table(["one worker keeps up with", "at most"], rows)


def api_timing(bench: Bench) -> None:
    """Each request's latencies beside the server's own log, for responses whose first 16 tokens are reasoning."""
    rows = []
    for api in STREAMED_APIS:
        with bench.metronome(reasoning=16) as url:
            load = bench.load(url, COMMON_RATE / 2)
            timed([*cbench_command(load), "--api", api])
        errors = _errors_ms(pd.read_parquet(load.folder / "run" / "requests.parquet"), bench.server_log())
        rows.append([api, *(f"{np.median(ms):.3f}, {np.percentile(ms, 99):.3f}" for ms in errors)])
    print_table(["API", *(f"{name} error, ms: p50, p99" for name in ("TTFT", "TPOT", "first answer"))], rows)


def large_requests(bench: Bench) -> None:
    """The same text requests, alone and beside others that have 2 MB of images each."""
    text = {"name": "text", "arrival": {"process": "constant", "rate": COMMON_RATE}, "output_tokens": TOKENS}
    images = {"name": "images", "arrival": {"rate": 20}, "output_tokens": 8, "images": {"width": 1600, "height": 1600}}
    rows = []
    for name, classes in (("alone", [text]), ("beside 20 requests/s with images", [text, images])):
        with bench.metronome() as url:
            folder = bench.load(url, COMMON_RATE).folder
            workload = {"duration": f"{2 * STEP_S}s", "prompt_tokens": TOKENS, "classes": classes}
            (folder / "w.yaml").write_text(json.dumps(workload))
            timed(
                [
                    *CBENCH,
                    "run",
                    "--url",
                    url,
                    "--api",
                    "chat",
                    "--workload",
                    folder / "w.yaml",
                    "--out",
                    folder / "run",
                ]
            )
        requests, log = pd.read_parquet(folder / "run" / "requests.parquet"), bench.server_log()
        own = requests[requests["class"] == "text"]
        lag_ms, (ttft_ms, tpot_ms, _) = 1e3 * (own.sent_s - own.scheduled_s), _errors_ms(own, log[log[:, 3] == TOKENS])
        megabytes = requests["prompt_tokens"].max() * 5 / 1e6  # the server counts 5 bytes as a token
        rows.append([name, f"{megabytes:.1f}", *(f"{np.percentile(ms, 99):.3f}" for ms in (lag_ms, ttft_ms, tpot_ms))])
    print_table(
        ["text requests", "largest body, MB", "p99 send lag, ms", "p99 TTFT error, ms", "p99 TPOT error, ms"], rows
    )


def _errors_ms(requests: pd.DataFrame, log: Any) -> list[Any]:
    """Of TTFT, TPOT and the first answer, from the send. Both sides have the requests in the order of their arrival."""
    assert (requests["outcome"] == "ok").all() and len(requests) == len(log)
    ours, (arrived, first, last, tokens, answered) = requests.sort_values("sent_s"), log[log[:, 0].argsort()].T
    pairs = (
        (ours.first_token_s - ours.sent_s, first - arrived),
        ((ours.last_token_s - ours.first_token_s) / (ours.output_tokens - 1), (last - first) / (tokens - 1)),
        (ours.first_answer_s - ours.sent_s, answered - arrived),
    )
    return [1e3 * np.abs(reported.to_numpy() - true) for reported, true in pairs]


def limits(bench: Bench) -> None:
    def warned(summary: Any) -> str:
        return "warned" if any(warning["code"] == "client_behind" for warning in summary["warnings"]) else "no warning"

    frozen, _ = bench.run_cbench(50, STEP_S, TOKENS, 100, 10, 3, 2)
    flooded, _ = bench.run_cbench(4000, 2, TOKENS, 100, 10)
    crowded, _ = bench.run_cbench(2000, 5, 8, 8000, 500)
    latency = frozen["latency_ms"]
    rows = {
        "the server freezes for 2 s": (
            f"TTFT p99 {latency['ttft']['p99']:.0f} ms, max ITL {latency['itl']['max']:.0f} ms; {warned(frozen)}"
        ),
        f"{4000 * TOKENS:,} tokens/s offered": (
            f"send lag p99 {flooded['client']['send_lag_ms']['p99']:.0f} ms; {warned(flooded)}"
        ),
        "10,000 streams": (
            f"{crowded['client']['peak_concurrency']:,} at once, {crowded['requests']['ok']:,} ok, "
            f"{len(bench.server_log()):,} in the server's log"
        ),
    }
    print_table(["case", "result"], list(rows.items()))


def memory(bench: Bench) -> None:
    rows, baselines = {}, {}
    for count in (10_000, 100_000):  # both get the same number of extra tokens, so that fixed buffers weigh the same
        _, baselines[count] = bench.run_cbench(count / 40, 40, 4, 1, 0.2)
        _, peak = bench.run_cbench(count / 40, 40, 4 + EXTRA_TOKENS // count, 1, 0.2)
        rows[f"each token, at {count:,} requests"] = f"{(peak - baselines[count]) / EXTRA_TOKENS:.0f}"
    rows["each request of 4 tokens"] = f"{(baselines[100_000] - baselines[10_000]) / 90_000:.0f}"
    print_table(["peak memory for", "bytes"], list(rows.items()))


def large_responses() -> None:
    def read_event(data: bytes) -> None:
        parser, response = SseParser(), Completion()
        with suppress(EventTooLarge):
            for start in range(0, len(data), 1460):  # a TCP segment at a time
                for kind, event in parser.feed(data[start : start + 1460]):
                    response.add_event(kind, event, 0.0)

    def event(megabytes: float) -> Callable[[], object]:
        return partial(read_event, b'data: {"choices": [{"text": "%b"}]}\n\n' % (b"a" * int(megabytes * 1e6)))

    def metrics_page(megabytes: float) -> Callable[[], object]:
        buckets = 'vllm:time_to_first_token_seconds_bucket{engine="0",le="0.5",model_name="m"} 12.0\n' * 100
        block = buckets + 'vllm:num_requests_running{engine="0",model_name="m"} 3.0\n'
        return partial(parse_metrics, block * int(megabytes * 1e6 / len(block)))

    rows = []
    for name, make, sizes in (("one event", event, (1.5, 15, 100)), ("a metrics page", metrics_page, (1.5, 15))):
        for megabytes in sizes:
            work, began = make(megabytes), time.process_time()
            work()
            cpu_ms = (time.process_time() - began) * 1e3
            tracemalloc.start()
            work()
            rows.append(
                [f"{name} of {megabytes:g} MB", f"{cpu_ms:.0f}", f"{tracemalloc.get_traced_memory()[1] / 1e6:.0f}"]
            )
            tracemalloc.stop()
    print_table(["input", "CPU time, ms", "peak memory, MB"], rows)


@contextmanager
def real_server() -> Iterator[str]:
    command = [*CBENCH, "serve", "--port", "0", "--no-prefix-cache"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield re.findall(r"http://[\d.:]+", server.stdout.readline())[0]
        finally:
            server.terminate()


def agreement(bench: Bench, clients: dict[str, Client]) -> None:
    """On the real engine, one request at a time."""
    rows = []
    with real_server() as url:
        for name, client in clients.items():
            reported = client(replace(bench.load(url, 0.5, 24, 32), model=DEFAULT_MODEL))
            rows.append([name, f"{reported.ttft_p50_ms:.1f}", f"{reported.tpot_p50_ms:.1f}"])
    print_table(["against cbench serve", "TTFT p50 from the send, ms", "TPOT p50, ms"], rows)


def same_line(bench: Bench, vllm_rs: Path) -> None:
    """One `vllm bench serve` line, given three times to each client in turn, on the real engine."""
    commands = {"cbench run": [*CBENCH, "run"], "vllm-rs bench serve": [str(vllm_rs), "bench", "serve"]}
    keys = ("total_input_tokens", "total_output_tokens", "median_ttft_ms", "median_tpot_ms")
    results: dict[str, list[list[float]]] = {name: [] for name in commands}
    with real_server() as url:
        for _ in range(3):
            for name, command in commands.items():
                load = replace(bench.load(url, 1.5, 8, 32), model=DEFAULT_MODEL)
                found = run_client(load, "result.json", *command, *vllm_flags(load))
                results[name].append([found[key] for key in keys])
    rows = [
        [name, *(", ".join(f"{value:.4g}" for value in column) for column in zip(*runs, strict=True))]
        for name, runs in results.items()
    ]
    print_table(["client", *keys], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", default="load,apis,images,workers,limits,memory,large,agreement,same-line")
    parser.add_argument("--rates", default=",".join(map(str, RATES)), help="the steps of `load`, in requests/s")
    parser.add_argument("--checkout", type=Path, action="append", default=[], help="another checkout of cbench")
    parser.add_argument("--api", choices=STREAMED_APIS, action="append", default=[], help="another API, for `load`")
    for name in PEERS:
        parser.add_argument(f"--{name}", dest=name, type=Path, help="the path of its command")
    args = vars(parser.parse_args())
    clients: dict[str, Client] = {
        "cbench": partial(cbench_checkout, CHECKOUT),
        **{f"cbench --api {api}": partial(cbench_checkout, CHECKOUT, api=api) for api in args["api"]},
        **{f"cbench at {path.name}": partial(cbench_checkout, path) for path in args["checkout"]},
        **{name: partial(peer, args[name].resolve()) for name, peer in PEERS.items() if args[name]},
    }
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("metronome.c")
        subprocess.run(["cc", "-O2", "-o", Path(folder, "metronome"), source], check=True)
        bench = Bench(Path(folder), str(find_checkpoint(EngineOptions()).folder))
        parts: dict[str, Callable[[], None]] = {
            "load": lambda: faithful_load(bench, clients, [int(rate) for rate in args["rates"].split(",")]),
            "apis": lambda: api_timing(bench),
            "images": lambda: large_requests(bench),
            "workers": lambda: worker_capacity(bench),
            "limits": lambda: limits(bench),
            "memory": lambda: memory(bench),
            "large": large_responses,
            "agreement": lambda: agreement(bench, clients),
            "same-line": lambda: same_line(bench, args["vllm-rs"].resolve()) if args["vllm-rs"] else None,
        }
        for part in args["parts"].split(","):
            parts[part]()


if __name__ == "__main__":
    main()
