"""Planning problems drawn from a seed: models, GPUs or cost profiles, prices, lengths, arrivals, classes and SLOs."""

import json
import math
import random
from pathlib import Path
from typing import Any, NamedTuple

from cbench.harness.results.config import Setting

PRICES = {"l4": 0.5, "l40s": 1.1, "a100": 1.6, "h100": 2.6, "h200": 3.5, "b200": 5.5}
# Each model's options, about the prompt tokens a second that a dollar an hour buys, and a TPOT in ms that is easy.
MODELS: list[tuple[dict[str, Setting], float, float]] = [
    ({"model": "llama-3.1-8b"}, 9000, 45),
    ({"model": "qwen3-14b", "quantization": "fp8"}, 8000, 45),
    ({"model": "qwen3-32b"}, 2300, 70),
    ({"model": "qwen3-30b-a3b"}, 9000, 45),
    ({"model": "gpt-oss-20b"}, 12_000, 35),
    ({"model": "llama-3.3-70b", "quantization": "fp8"}, 1800, 80),
]
SHAPES = ("one class", "one class", "shared prefixes", "sessions", "two classes", "a class with no SLO", "closed loop")
ARRIVALS: list[dict[str, object]] = [{}, {}, {"process": "constant"}, {"cv": 2}, {"on": "4s", "off": "4s"}]
_ROUTERS, _POLICIES = {"router": "prefix,least-loaded"}, {"router": "least-loaded", "policy": "fcfs,priority"}
OTHER_LISTS = {
    "shared prefixes": _ROUTERS,
    "sessions": _ROUTERS,
    "two classes": _POLICIES,
    "a class with no SLO": _POLICIES,
}
MAX_RATE = 60


class Problem(NamedTuple):
    summary: str
    workload: dict[str, Any]
    prices: dict[str, float]
    settings: dict[str, Setting]  # the model, and the lists to choose from


def draw(seed: int, number: int, folder: Path) -> Problem:
    """Every third problem is on cost profiles, whose files go in the folder."""
    rng, shape = random.Random(f"{seed}/{number}"), SHAPES[number % len(SHAPES)]
    settings: dict[str, Setting] = {}
    if number % 3 == 2:
        prices, tokens_per_dollar, tpot_ms = dict(_profile(rng, folder / f"{n}.json") for n in "abc"), 8000.0, 50.0
        hardware = "3 profiles"
    else:
        model, tokens_per_dollar, tpot_ms = rng.choice(MODELS)
        prices = {gpu: round(PRICES[gpu] * rng.uniform(0.8, 1.25), 2) for gpu in rng.sample(list(PRICES), 3)}
        settings = model | {"runtime": rng.choice(["vllm", "vllm", "sglang"])}
        hardware = f"{model['model']}, {settings['runtime']}, {'/'.join(prices)}"
    budgets = [rng.choice(pair) for pair in ((128, 256), (512, 1024), (2048, 4096), (8192, 16_384))]
    batches = [rng.choice(pair) for pair in ((16, 32), (128, 256))]
    settings |= {"token_budget": ",".join(map(str, budgets)), "max_seqs": ",".join(map(str, batches))}
    settings |= OTHER_LISTS.get(shape, {"router": "least-loaded,round-robin"})

    # The load takes a fleet of several dollars an hour. Long prompts keep the rate low, and so the runs cheap.
    tokens_per_s, output = _between(rng, 3, 14) * tokens_per_dollar, round(_between(rng, 10, 80))
    prompt = round(max(_between(rng, 150, 4000), tokens_per_s / MAX_RATE))
    rate = float(f"{tokens_per_s / (prompt + 4 * output):.3g}")
    ttft_ms = _between(rng, 1, 6) * (150 + 2000 * prompt / tokens_per_dollar)
    slo = _slo(rng, round(ttft_ms), round(tpot_ms * rng.uniform(0.5, 1.5)), output)
    arrival = rng.choice(ARRIVALS)
    keys: dict[str, Any] = {"arrival": arrival | {"rate": rate}, "slo": slo}
    keys |= {"prompt_tokens": _lengths(rng, prompt), "output_tokens": _lengths(rng, output)}
    other = {"name": "long", "arrival": {"rate": rate / 8}, "prompt_tokens": _lengths(rng, 3 * prompt)}
    shapes: dict[str, dict[str, Any]] = {
        "shared prefixes": {"prefix": {"tokens": prompt, "groups": 20}},
        "sessions": {"turns": {"count": 3, "think": "2s"}, "arrival": {"rate": rate / 3}},
        "two classes": {"classes": [{"name": "chat"}, other | {"slo": {"p90_ttft": f"{round(8 * ttft_ms)}ms"}}]},
        "a class with no SLO": {"classes": [{"name": "chat"}, other | {"slo": None}]},
        "closed loop": {"arrival": {"concurrency": min(math.ceil(rate * output * tpot_ms / 1500), 300)}},
    }
    keys |= shapes.get(shape, {})
    return Problem(f"{hardware}; {shape}", keys | {"requests": 1000, "seed": number}, prices, settings)


def _between(rng: random.Random, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()


def _profile(rng: random.Random, path: Path) -> tuple[str, float]:
    """Its price follows its speed only roughly, so any of them can win."""
    speed = _between(rng, 0.7, 4)
    costs = {
        "step_ms": _between(rng, 8, 25) / speed**0.5,
        "tokens_ms": [[1000, 110 / speed]],
        "context_token_ms": _between(rng, 2e-5, 2e-4) / speed,
        "source": {"kv_tokens": round(_between(rng, 40_000, 300_000))},
    }
    path.write_text(json.dumps(costs))
    return str(path), round(speed * rng.uniform(0.8, 1.25), 2)


def _lengths(rng: random.Random, typical: int) -> object:
    lognormal = {
        "dist": "lognormal",
        "median": typical,
        "sigma": rng.uniform(0.3, 0.7),
        "max": min(4 * typical, 24_000),
    }
    return rng.choice(
        [typical, lognormal, lognormal, {"dist": "uniform", "min": typical // 2, "max": typical * 3 // 2}]
    )


def _slo(rng: random.Random, ttft_ms: int, tpot_ms: int, output: int) -> dict[str, object]:
    slos: list[dict[str, object]] = [
        {"p99_ttft": f"{ttft_ms}ms", "p95_tpot": f"{tpot_ms}ms"},
        {"ttft": f"{ttft_ms}ms", "tpot": f"{tpot_ms}ms", "attainment": 0.9},
        {"p95_ttft": f"{ttft_ms}ms", "p99_itl": f"{2 * tpot_ms}ms"},
        {"p95_e2e": f"{ttft_ms + 2 * output * tpot_ms}ms"},
    ]
    return rng.choice(slos)
