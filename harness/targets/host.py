"""This machine: its hardware, and what else was using it."""

import platform
import re
import time
from contextlib import suppress
from pathlib import Path

import psutil

from cbench.harness.formatting import number
from cbench.harness.results.config import Hardware
from cbench.harness.results.folder import RunWarning

_BUSY_SHARE = 0.15


def hardware(gpu: str | None = None) -> Hardware:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return Hardware(gpu, cpu, psutil.cpu_count(), round(psutil.virtual_memory().total / 2**30))


class CpuUsage:
    """Measures the CPU time of every process except ours and the server's, from its creation on."""

    def __init__(self, local_ports: set[int]) -> None:
        self._ports, self._began, self._before = local_ports, time.monotonic(), self._cpu_seconds()

    def warnings(self) -> list[RunWarning]:
        elapsed = time.monotonic() - self._began
        used = {process: spent - self._before.get(process, 0) for process, spent in self._cpu_seconds().items()}
        threshold_s = _BUSY_SHARE * (psutil.cpu_count() or 1) * max(elapsed, 2.0)
        if sum(used.values()) < threshold_s:
            return []
        servers = self._servers()
        for root in [psutil.Process(), *servers]:
            with suppress(psutil.Error):
                for process in (root, *root.children(recursive=True)):
                    used.pop(process, None)
        if sum(used.values()) < threshold_s:
            return []
        names = []
        for process in sorted(used, key=used.__getitem__, reverse=True)[:3]:
            with suppress(psutil.Error):
                if used[process] > threshold_s / 5:
                    names.append(process.name())
        caveat = " The server may be among them." if self._ports and not servers else ""
        cores = number(sum(used.values()) / elapsed)
        return [
            RunWarning(
                "busy_machine", f"Other processes ({', '.join(names)}) used {cores} cores during the run.{caveat}"
            )
        ]

    def _servers(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            sockets = psutil.net_connections("tcp") if self._ports else []
            listeners = [s for s in sockets if s.status == psutil.CONN_LISTEN and s.laddr and s.laddr[1] in self._ports]
            return [psutil.Process(listener.pid) for listener in listeners if listener.pid]
        return []

    @staticmethod
    def _cpu_seconds() -> dict[psutil.Process, float]:
        found = ((process, process.info["cpu_times"]) for process in psutil.process_iter(["cpu_times"]))
        return {process: times.user + times.system for process, times in found if times}


def busy_gpu_warnings(uuid: str) -> list[RunWarning]:
    """Processes are counted and not named, since a container sees other ids than the driver does."""
    import pynvml

    try:
        pynvml.nvmlInit()
        others = len(pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByUUID(uuid))) - 1
    except pynvml.NVMLError:
        return []
    if others <= 0:
        return []
    return [RunWarning("busy_gpu", f"Other processes ({others}) hold the engine's GPU, and may have slowed it.")]
