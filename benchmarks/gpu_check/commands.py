"""Checks through the command line: a whole run, and the simulator's error beside a real token-budget sweep."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec
import torch

from benchmarks.common import CBENCH, cbench, timed
from benchmarks.gpu_check.device import Device
from benchmarks.gpu_check.rows import Row, expect
from cbench.engine.sim.model.hardware import GPUS

WORKLOAD = """\
name: gpu-check
arrival: {{process: poisson, rate: 60%}}
prompt_tokens: {{dist: lognormal, median: {prompt}, sigma: 0.6, min: 4, max: {max_prompt}}}
output_tokens: {{dist: lognormal, median: {output}, sigma: 0.5, min: 2, max: {max_output}}}
"""


class Point(msgspec.Struct):
    """What this check reads of a point in sweep.json."""

    settings: dict[str, int | float | str]
    status: str
    error: str | None = None
    offered_per_s: float | None = None
    latency_ms: dict[str, dict[str, float | None] | None] | None = None

    def latency(self, metric: str, statistic: str) -> float | None:
        return ((self.latency_ms or {}).get(metric) or {}).get(statistic)


def engine_flags(device: Device, model: str) -> list[str]:
    return ["--model", model, "--random-weights", "--device", device.name, *([] if device.is_gpu else ["--threads=1"])]


def whole_run(device: Device) -> Iterator[Row]:
    model = device.small_model
    load = ["--duration", "5s"] if device.is_gpu else ["--requests", "10", "--rate", "20", "--slo", "none"]
    with tempfile.TemporaryDirectory() as folder:
        summary = cbench("run", "--workload", "chat.yaml", *engine_flags(device, model), *load, out=Path(folder, "run"))
    ok, scheduled = summary["requests"]["ok"], summary["requests"]["scheduled"]
    yield expect(f"cbench run, {model}", f"{ok} of {scheduled} requests succeeded", "all", ok == scheduled)
    used_graphs = summary["contract"]["runtime"]["cuda_graphs"]
    yield expect("it used CUDA graphs", str(used_graphs), str(device.is_gpu), used_graphs == device.is_gpu)


def simulator(device: Device) -> Iterator[Row]:
    """Saves profile.json, and the real sweep as sweep.tar.gz."""
    model, profile = device.large_model, device.out / "profile.json"
    budgets, prompt, output, seconds = ([512, 2048, 4096], 1024, 64, 10) if device.is_gpu else ([16, 64], 24, 16, 1)
    engine = engine_flags(device, model)
    profile.unlink(missing_ok=True)
    timed(
        [*CBENCH, "calibrate", *engine, f"--token-budget={budgets[-1]}", f"--duration={4 * seconds}s", "--out", profile]
    )
    yield Row(f"calibrated profile of {model}", profile.name)

    with tempfile.TemporaryDirectory() as scratch:
        workload = Path(scratch, "workload.yaml")
        workload.write_text(WORKLOAD.format(prompt=prompt, max_prompt=4 * prompt, output=output, max_output=4 * output))

        def sweep(name: str, *flags: object) -> list[Point]:
            grid = ["--workload", workload, "--slo", "none", "--token-budget", ",".join(map(str, budgets))]
            result = cbench("sweep", *grid, *flags, out=Path(scratch, name), result="sweep.json")
            return sorted(msgspec.convert(result["points"], list[Point]), key=lambda p: p.settings["token_budget"])

        # The profile gives the rate, which saves a probe of the real engine. All sweeps then get one schedule.
        rate = sweep("rate", "--simulate", profile, "--rate", "60%", "--requests", 100)[0].offered_per_s
        assert rate
        if not device.is_gpu:
            rate = min(rate, 20)
        load = ["--rate", f"{rate:.3g}", "--requests", max(round(rate * seconds), 20)]
        real = sweep("sweep", *engine, *load)
        shutil.make_archive(str(device.out / "sweep"), "gztar", scratch, "sweep")
        for point in real:
            name = f"real sweep at {rate:.3g} requests/s, budget {point.settings['token_budget']}"
            yield expect(name, point.error or point.status, "complete", point.status == "complete")
        yield from errors("calibrated", real, sweep("calibrated", "--simulate", profile, *load))
        if gpu := built_in_gpu(torch.cuda.get_device_name() if device.is_gpu else "H100"):
            yield from errors(f"--simulate {gpu}", real, sweep(gpu, "--simulate", gpu, "--model", model, *load))


def built_in_gpu(device_name: str) -> str | None:
    """The simulator's name for a GPU: the longest one that occurs in the driver's name for it."""
    words = re.sub(r"rtx (?=\d)", "rtx", device_name.lower()).replace("-", " ").split()
    return max((name for name in GPUS if set(name.split("-")) <= set(words)), key=len, default=None)


def errors(label: str, real_points: list[Point], simulated_points: list[Point]) -> Iterator[Row]:
    for real_point, simulated_point in zip(real_points, simulated_points, strict=True):
        for metric, statistic in (("ttft", "p50"), ("tpot", "p50"), ("itl", "p99")):
            real, simulated = real_point.latency(metric, statistic), simulated_point.latency(metric, statistic)
            if real and simulated:
                name = f"{label}, budget {real_point.settings['token_budget']}, {metric.upper()} {statistic}"
                error = simulated / real - 1
                yield Row(name, f"error {error:+.0%} (simulated {simulated:.2f} ms, real {real:.2f} ms)", value=error)
