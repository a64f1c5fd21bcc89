"""Sends the same sessions to one mock server from aiperf and from cbench, and compares what arrives.

    unshare --map-root-user --net sh -c 'ip link set lo up; python -m benchmarks.beside_aiperf AIPERF WEKA_FILE'

AIPERF is its program, in an environment of its own. It compares the first Weka session and those that have sub-agents,
one at a time and with their pauses cut, and then a conversation with forks and spawns. SmolLM2's tokenizer counts.
"""

import argparse
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.common import CBENCH, print_table, timed
from cbench.engine.checkpoint import find_checkpoint
from cbench.engine.core.config import EngineOptions
from cbench.harness.tokenizer import count_tokens, load_tokenizer
from tests.support.mock_server import DONE, MockServer, Sent, delta, event

_RESPONSE_MS, _PAUSE_S = 300, 0.01  # responses take long enough for sub-agents to overlap
Lengths = list[tuple[int, int]]  # of the prompt and of the output


def _turn(text: str, max_tokens: int, **branches: object) -> dict[str, object]:
    return {"messages": [{"role": "user", "content": text * max_tokens}], "max_tokens": max_tokens, **branches}


BRANCHING = [
    {
        "session_id": "root",
        "turns": [
            _turn(" plan", 10, spawns=[{"children": ["search", "read"], "join_at": 2}]),
            _turn(" think", 11),
            _turn(" decide", 12, forks=["left", "right"]),
        ],
    },
    {"session_id": "search", "turns": [_turn(" find", 20), _turn(" more", 21), _turn(" again", 22)]},
    {"session_id": "read", "turns": [_turn(" read", 30)]},
    {"session_id": "left", "turns": [_turn(" left", 40), _turn(" on", 41)]},
    {"session_id": "right", "turns": [_turn(" right", 50)]},
]


def _script(sent: Sent) -> list[Any]:
    chunk = {"object": "chat.completion.chunk", "choices": [{"delta": {"content": " a" * sent.wanted}}]}
    return [(_RESPONSE_MS, event(chunk) + delta("length") + DONE)]


def _received(command: Sequence[object], tokenizer: Any) -> tuple[Lengths, list[int]]:
    """The requests in order of arrival, and the wave of each: a wave's requests were in flight together."""
    server = MockServer(_script)
    try:
        timed([*command, "--url", server.url])
    finally:
        server.close()
    waves: list[int] = []
    wave_s = 0.0
    for sent in server.load:
        is_new = sent.time > wave_s + _RESPONSE_MS / 1e3
        waves, wave_s = [*waves, (waves[-1] if waves else 0) + is_new], sent.time if is_new else wave_s
    texts = ["".join(message["content"] for message in sent.body["messages"]) for sent in server.load]
    return list(zip(count_tokens(tokenizer, texts), (sent.wanted for sent in server.load), strict=True)), waves


def _compare(name: str, file: Path, kind: str, aiperf: str, model: str) -> list[object]:
    tokenizer, out = load_tokenizer(model, download=False), file.with_suffix("")
    theirs = [aiperf, "profile", "--model", "m", "--tokenizer", model, "--endpoint-type", "chat", "--streaming"]
    theirs += ["--input-file", str(file), "--custom-dataset-type", kind, "--concurrency", "1", "--num-sessions", "1"]
    theirs += ["--artifact-dir", f"{out}-aiperf", "--ui", "none", "--no-gpu-telemetry", "--no-server-metrics"]
    theirs += ["--no-fixed-schedule", "--ignore-trace-delays"] if kind == "weka_trace" else []
    ours = [*CBENCH, "run", "--workload", file, "--concurrency", 1, "--api", "chat", "--tokenizer", model]
    ours += ["--set", f"trace.max_think={_PAUSE_S}s", "--out", f"{out}-cbench"]
    (a, a_waves), (b, b_waves) = (_received(command, tokenizer) for command in (theirs, ours))
    theirs_sent, ours_sent = (sorted(each, key=lambda pair: pair[::-1]) for each in (a, b))
    same_outputs = [output for _, output in theirs_sent] == [output for _, output in ours_sent]
    wanted = theirs_sent
    if kind == "weka_trace":
        wanted = sorted(_recorded(json.loads(file.read_text())), key=lambda pair: pair[::-1])
    gaps = [sorted(x - y for (x, _), (y, _) in zip(sent, wanted, strict=False)) for sent in (theirs_sent, ours_sent)]
    orders = [sorted(zip(waves, (n for _, n in each), strict=True)) for each, waves in ((a, a_waves), (b, b_waves))]
    same = next((i for i, (x, y) in enumerate(zip(*orders, strict=False)) if x != y), len(a))
    return [name, f"{len(a)}, {len(b)}", same_outputs, *(f"{g[0]:+,} to {g[-1]:+,}" for g in gaps), same]


def _recorded(agent: dict[str, Any]) -> Lengths:
    return [pair for e in agent["requests"] for pair in (_recorded(e) if "requests" in e else [(e["in"], e["out"])])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("aiperf")
    parser.add_argument("weka", type=Path)
    given = parser.parse_args()
    sessions = [json.loads(line) for line in given.weka.read_text().splitlines()]
    chosen = [sessions[0], *(s for s in sessions if any("requests" in entry for entry in s["requests"]))]
    files = {session["id"]: ([session], "weka_trace") for session in chosen}
    model, rows = str(find_checkpoint(EngineOptions()).folder), []
    with tempfile.TemporaryDirectory() as folder:
        for name, (items, kind) in (files | {"branching": (BRANCHING, "dag_jsonl")}).items():
            file = Path(folder, f"{name}.json{'l' * (kind == 'dag_jsonl')}")
            file.write_text("\n".join(map(json.dumps, items)))
            rows.append(_compare(name, file, kind, given.aiperf, model))
    print("Prompts are in tokens more than were recorded or, where none were, than aiperf sent.")
    print_table(["", "requests", "same outputs", "aiperf's prompts", "cbench's prompts", "in the same order"], rows)


if __name__ == "__main__":
    main()
