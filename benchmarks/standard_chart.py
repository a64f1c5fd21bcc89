"""The points of a concurrency sweep's chart, measured against the metronome and compared with arithmetic."""

import subprocess
import tempfile
from pathlib import Path

from benchmarks.client import Bench
from benchmarks.common import cbench, print_machine, print_table

TTFT_MS, ITL_MS, OUTPUT_TOKENS, GPUS = 50, 10, 32, 8
CONCURRENCY = (4, 16, 64, 256)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run(["cc", "-O2", "-o", folder / "metronome", Path(__file__).with_name("metronome.c")], check=True)
        with Bench(folder, tokenizer="").metronome(TTFT_MS, ITL_MS) as url:
            load = ("--input-len", 128, "--output-len", OUTPUT_TOKENS, "--concurrency", ",".join(map(str, CONCURRENCY)))
            sweep = cbench("sweep", "--url", url, *load, "--gpus", GPUS, out=folder / "sweep", result="sweep.json")
    request_s, rows = (TTFT_MS + (OUTPUT_TOKENS - 1) * ITL_MS) / 1e3, []
    for users, point in zip(CONCURRENCY, sweep["points"], strict=True):
        row: list[object] = [users]
        for kind, expected in (("user", 1e3 / ITL_MS), ("gpu", users * OUTPUT_TOKENS / request_s / GPUS)):
            measured = point["steady_state"][f"output_tokens_per_s_per_{kind}"]
            row += [f"{measured:,.1f}", f"{measured / expected - 1:+.2%}"]
        rows.append(row)
    print_machine()
    print_table(["concurrency", "tokens/s per user", "error", "tokens/s per GPU", "error"], rows)


if __name__ == "__main__":
    main()
