"""Large inputs: a trace of 5 million rows, and a report of 100,000 requests."""

import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from playwright.sync_api import sync_playwright

from benchmarks.common import CBENCH, print_machine, print_table, timed

ROWS = 5_000_000


def write_traces(folder: Path) -> list[Path]:
    random = np.random.default_rng(0)
    micros, lengths = random.exponential(20_000, ROWS).cumsum().astype(np.int64), random.integers(1, 4000, (2, ROWS))
    dates = pa.array(micros + 1_700_000_000 * 10**6, pa.timestamp("us"))
    table = pa.table({"TIMESTAMP": dates, "ContextTokens": lengths[0], "GeneratedTokens": lengths[1]})
    pyarrow.csv.write_csv(table, folder / "dates.csv")
    with (folder / "blocks.jsonl").open("w") as file:
        for start in range(0, ROWS, 100_000):
            rows = np.column_stack([micros[start:][:100_000] // 1000, lengths.T[start:][:100_000] // 4 + 1]).tolist()
            file.writelines(
                f'{{"timestamp":{t},"input_length":{a},"output_length":{b},"hash_ids":[{a},{t}]}}\n' for t, a, b in rows
            )
    return [folder / "dates.csv", folder / "blocks.jsonl"]


def open_s(report: Path) -> tuple[float, float]:
    """Until the page has loaded, and until its last chart is drawn."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        page, began = browser.new_context(offline=True).new_page(), time.monotonic()
        page.goto(report.as_uri())
        loaded_s = time.monotonic() - began
        page.wait_for_function("[...document.querySelectorAll('.chart')].every(c => c.querySelector('.main-svg'))")
        return loaded_s, time.monotonic() - began


def main() -> None:
    rows: list[list[str]] = []

    def measure(name: str, *words: object) -> None:
        usage = timed([*CBENCH, *words])
        rows.append([name, f"{usage.wall_s:.1f}", f"{usage.peak_bytes / 1e9:.2f}"])

    with tempfile.TemporaryDirectory() as name:
        folder, h100 = Path(name), ("--simulate", "h100", "--model", "llama-3.1-8b")
        with ProcessPoolExecutor(1, get_context("spawn")) as writer:  # a child's peak memory starts from its parent's
            paths = writer.submit(write_traces, folder).result()
        for path in paths:
            measure(f"load {ROWS:,} rows of {path.name}", "workload", "show", path, "--json")
        load = ("--workload", "chat-production", "--requests", 100_000, "--rate", 19)
        timed([*CBENCH, "run", *load, *h100, "--out", folder / "large"])
        measure("build the report of 100,000 requests", "report", folder / "large")
        report = folder / "large" / "report.html"
        loaded_s, drawn_s = open_s(report)
        rows.append([f"open it: {report.stat().st_size / 1e6:.1f} MB", f"{loaded_s:.1f}", ""])
        rows.append(["until its last chart is drawn", f"{drawn_s:.1f}", ""])
    print_machine()
    print_table(["", "seconds", "peak GB"], rows)


if __name__ == "__main__":
    main()
