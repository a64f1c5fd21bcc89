"""How much the server can stream when the model costs nothing, beside another checkout's server in the same run.

`cbench serve` runs with the real scheduler and tokenizer, and with the executor of `free_executor/`.
"""

import argparse
import json
import os
import re
import selectors
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.common import print_machine, print_table
from cbench.engine.checkpoint import find_checkpoint
from cbench.engine.core.config import EngineOptions

CHECKOUT = Path(__file__).resolve().parents[1]
FREE_EXECUTOR = Path(__file__).resolve().parent / "free_executor"
PROMPT_TOKENS = 300  # the executor's tokens follow on from here, past the special tokens and single bytes
PACED_STEP_S = 0.04  # slow enough for each token to be an event and a write of its own


class Server(NamedTuple):
    port: int
    process: psutil.Process


class Streamed(NamedTuple):
    events: int
    tokens: int
    seconds: float
    cpu_s: float  # of the HTTP process


@contextmanager
def free_server(checkout: Path, model: str, streams: int, step_s: float = 0.0) -> Iterator[Server]:
    flags = ["--model", model, "--random-weights", "--max-seqs", str(streams), "--port", "0"]
    settings = {"PYTHONPATH": f"{FREE_EXECUTOR}{os.pathsep}{checkout}", "FREE_EXECUTOR_STEP_S": str(step_s)}
    with subprocess.Popen(
        [sys.executable, "-m", "cbench", "serve", *flags],
        cwd=checkout,
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            assert process.stdout
            match = next(filter(None, (re.search(r":(\d+)/v1", line) for line in process.stdout)), None)
            if not match:
                raise RuntimeError(f"the server of {checkout} did not start")
            yield Server(int(match[1]), psutil.Process(process.pid))
        finally:
            process.terminate()


def read_streams(server: Server, streams: int, output_tokens: int) -> Streamed:
    """Sends the fields that cbench's client sends. It only counts, to leave the cores to the server."""
    options = {"include_usage": True, "continuous_usage_stats": True}
    fields = {"max_tokens": output_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    body = json.dumps({"prompt": [100] * PROMPT_TOKENS, "stream_options": options, **fields}).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % len(body)
    bare_newlines, tokens = 0, 0
    with selectors.DefaultSelector() as selector, ExitStack() as stack:
        tails = {stack.enter_context(socket.create_connection(("127.0.0.1", server.port))): b"" for _ in range(streams)}
        cpu_before, began = sum(server.process.cpu_times()[:2]), time.monotonic()
        for connection in tails:
            connection.sendall(head + body)
            selector.register(connection, selectors.EVENT_READ, connection)
        while selector.get_map():
            ready = selector.select(60)
            if not ready:
                raise TimeoutError("the server sent nothing for a minute")
            for key, _ in ready:
                data = key.data.recv(1 << 18)
                bare_newlines += data.count(b"\n") - data.count(b"\r")  # two end an event; HTTP's come with \r
                tails[key.data] = (tails[key.data] + data[-1000:])[-1000:]
                if not data:
                    selector.unregister(key.data)
                    tokens += int(re.findall(rb'"completion_tokens":(\d+)', tails[key.data])[-1])
        seconds, cpu_s = time.monotonic() - began, sum(server.process.cpu_times()[:2]) - cpu_before
    return Streamed(bare_newlines // 2 - 2 * streams, tokens, seconds, cpu_s)  # less the usage and [DONE] events


def measure(checkout: Path, model: str, streams: int) -> tuple[float, float, float]:
    """Events/s and tokens/s with free steps, and CPU microseconds for an event with paced steps."""
    with free_server(checkout, model, streams) as server:
        read_streams(server, streams, 10)
        free = read_streams(server, streams, 2000)
    with free_server(checkout, model, streams, PACED_STEP_S) as server:
        read_streams(server, streams, 2)
        paced = read_streams(server, streams, 100)
    return free.events / free.seconds, free.tokens / free.seconds, paced.cpu_s / paced.events * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="another checkout, as `git worktree add DIR COMMIT` makes")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    model = find_checkpoint(EngineOptions()).folder
    assert model
    checkouts = {"this checkout": CHECKOUT} | ({"baseline": args.baseline.resolve()} if args.baseline else {})
    rounds = [
        {name: measure(checkout, model, args.streams) for name, checkout in checkouts.items()}
        for _ in range(args.rounds)
    ]
    medians = {name: [statistics.median(result[name][i] for result in rounds) for i in range(3)] for name in checkouts}
    rows = [[name, *(f"{value:,.0f}" for value in values)] for name, values in medians.items()]
    if args.baseline:
        rows.append(["ratio", *(f"{ours / other:.2f}×" for ours, other in zip(*medians.values(), strict=True))])
    print_machine()
    print_table(["server", "events/s", "tokens/s", "CPU µs an event, paced"], rows)


if __name__ == "__main__":
    main()
