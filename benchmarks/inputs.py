"""How reading a workload grows with its size, and how quickly one past a limit is refused."""

import argparse
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.common import CBENCH, Usage, print_machine, print_table, timed

LENGTHS = "prompt_tokens: 100\noutput_tokens: 10\n"
MESSAGES = [{"role": role, "content": "word " * 50} for role in ("system", "user", "assistant", "user", "assistant")]


def csv_trace(rows: int) -> Iterator[str]:
    yield "timestamp_s,input_length,output_length\n"
    yield from (f"{row / 50},{row % 4000 + 1},{row % 500 + 1}\n" for row in range(rows))


def mooncake_trace(rows: int) -> Iterator[str]:
    for row in range(rows):
        yield f'{{"timestamp":{row * 20},"input_length":900,"output_length":9,"hash_ids":[{row % 99},{row + 99}]}}\n'


def conversations(rows: int) -> Iterator[str]:
    yield from (json.dumps({"messages": MESSAGES}) + "\n" for _ in range(rows))


def classes(requests: int) -> Iterator[str]:
    yield f"{LENGTHS}requests: {requests}\narrival: {{rate: 100}}\nclasses:\n"
    yield from (f"- name: c{number}\n" for number in range(1000))


GROWING: dict[str, tuple[str, Callable[[int], Iterator[str]], int]] = {
    "rows of CSV": ("csv", csv_trace, 500_000),
    "rows of Mooncake's JSON Lines": ("jsonl", mooncake_trace, 200_000),
    "conversations of 1.4 kB": ("jsonl", conversations, 10_000),
    "requests in 1,000 classes": ("yaml", classes, 1_000_000),
}
PAST_A_LIMIT: dict[str, tuple[str, Callable[[], str]]] = {
    "1,000 classes of 600,000 requests": (
        "yaml",
        lambda: "".join(classes(1)).replace("requests: 1", "duration: 6000s"),
    ),
    "a workload file of 10 MB": ("yaml", lambda: "#" * 10**7),
    "a YAML bomb": (
        "yaml",
        lambda: "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(15)),
    ),
    "YAML nested 50,000 deep": ("yaml", lambda: "[" * 50_000),
}


def show(path: Path, exit_code: int = 0) -> Usage:
    return timed([*CBENCH, "workload", "show", path, "--json"], [exit_code])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the rows to measure")
    only, rows = parser.parse_args().only, []
    with tempfile.TemporaryDirectory() as name:

        def measure(label: str, suffix: str, lines: Iterator[str], exit_code: int = 0) -> None:
            if not re.search(only, label):
                return
            path = Path(name, f"input.{suffix}")
            with path.open("w") as file:
                file.writelines(lines)
            usage = show(path, exit_code)
            rows.append([label, f"{usage.wall_s:.2f}", f"{usage.peak_bytes / 1e6:,.0f}"])

        measure("10 rows of CSV", "csv", csv_trace(10))
        for label, (suffix, write, size) in GROWING.items():
            for count in (size, 10 * size):
                measure(f"{count:,} {label}", suffix, write(count))
        for label, (suffix, text) in PAST_A_LIMIT.items():
            measure(f"refusing {label}", suffix, iter([text()]), exit_code=2)
    print_machine()
    print_table(["`cbench workload show`", "seconds", "peak MB"], rows)


if __name__ == "__main__":
    main()
