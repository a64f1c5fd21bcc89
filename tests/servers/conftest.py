"""Third-party servers may bind every address or call home, so they start only in a new network namespace."""

import fcntl
import os
import shutil
import signal
import socket
import struct
import subprocess
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.support.commands import wait_until

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


@pytest.fixture(scope="session", autouse=True)
def loopback_only():
    """In a new namespace every interface is down, loopback too."""
    if any(interface.isup for interface in psutil.net_if_stats().values()):
        pytest.skip("these tests need a network namespace of their own; run `make test-servers`")
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="module")
def model_folder(home, smollm2):
    """A copy, since Ollama refuses the links in the hub's cache."""
    folder = shutil.copytree(smollm2.folder, home / "model")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def start(home):
    """Starts a server, waits until `ready()` is true, and gives the file that holds its output."""

    def stop(process):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def start_server(name, *command, ready=lambda: True, **environment):
        log = home / f"{name}.log"
        settings = os.environ | {"HOME": str(home), "NO_COLOR": "1"} | environment
        with log.open("wb") as output:
            process = subprocess.Popen(
                list(map(str, command)), stdout=output, stderr=output, cwd=home, env=settings, start_new_session=True
            )
        stack.callback(stop, process)

        def is_ready():
            assert process.poll() is None, f"{name} ended:\n{log.read_text()[-3000:]}"
            with suppress(OSError):
                return ready()

        wait_until(is_ready, 180)
        return log

    with ExitStack() as stack:
        yield start_server
