"""Servers that a command starts and always stops: the bundled engine, and the user's own by `--serve-cmd`."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import IO, Any

import msgspec

from cbench._checkout import child_environment, module_command
from cbench.engine.checkpoint import find_checkpoint
from cbench.engine.core.config import EngineOptions
from cbench.engine.server.link import describe_exit
from cbench.engine.server.wire import Failed, Launch, Listening
from cbench.harness.client.fetch import fetch
from cbench.harness.client.options import ClientOptions
from cbench.harness.errors import BadInput, CbenchError
from cbench.harness.targets.base import Log
from cbench.harness.targets.endpoint import Endpoint
from cbench.harness.targets.host import hardware

_MAX_START_S = 1800.0
_MAX_STOP_S = 20.0
_LOG_TAIL = 1500
# Holds a command's process group, and ends it when our end of its standard input closes, even by `kill -9`.
_WARDEN = (
    "import os, signal, subprocess, sys, threading\n"
    "child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)\n"
    "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
    "threading.Thread(target=lambda: (os.read(0, 1), os.killpg(0, signal.SIGTERM)), daemon=True).start()\n"
    "os._exit(abs(child.wait()))"
)


class _Process:
    def __init__(self, name: str, popen: "subprocess.Popen[bytes]", output: IO[bytes]) -> None:
        self.name, self.popen, self._output = name, popen, output

    def log(self) -> str:
        return os.pread(self._output.fileno(), 1 << 24, 0).decode(errors="replace")

    def ending(self) -> str | None:
        if (code := self.popen.poll()) is None:
            return None
        if self.popen.stdout and (line := self.popen.stdout.readline()):
            return msgspec.json.decode(line, type=Failed).message
        tail = self.log()[-_LOG_TAIL:].strip()
        return describe_exit(self.name, code) + (f". Its last output:\n{tail}" if tail else "")


class StartedServer(Endpoint):
    def __init__(self, process: _Process, url: str, options: ClientOptions, log: Log, facts: dict[str, Any]) -> None:
        super().__init__([url], options, log)
        self._process, self._facts = process, facts
        self._ending: str | None = None

    def failure(self) -> str | None:
        self._ending = self._ending or self._process.ending()
        return self._ending

    def _death(self) -> str | None:
        if death := super()._death():  # it closes its port a moment before it tells why
            with suppress(subprocess.TimeoutExpired):
                self._process.popen.wait(3)
        return death and (self.failure() or death)

    def server_log(self) -> str:
        return self.server.addresses[0].redact(self._process.log())

    def contract(self) -> dict[str, Any]:
        gpu = self.server.engine["runtime"]["gpu"] if self.server.engine else None
        return super().contract() | {"urls": None, "hardware": hardware(gpu)} | self._facts


@contextmanager
def bundled_engine(engine: EngineOptions, client: ClientOptions, log: Log) -> Iterator[StartedServer]:
    launch = Launch(engine.model_dump(), find_checkpoint(engine))
    log(f"Starting the engine with {engine.model}…")
    command = [*module_command("cbench.engine.server"), msgspec.json.encode(launch).decode()]
    with _running("the engine", command, child_environment(), talks=True) as process:
        assert process.popen.stdout
        if not (line := process.popen.stdout.readline()):
            process.popen.wait()
            raise CbenchError(process.ending())
        if isinstance(message := msgspec.json.decode(line, type=Listening | Failed), Failed):
            raise message.as_error()
        client = replace(
            client, tokenizer=client.tokenizer or (launch.checkpoint.folder if client.api == "chat" else None)
        )
        server = StartedServer(process, f"http://127.0.0.1:{message.port}", client, log, {"target": "bundled"})
        if server.server.engine and server.server.engine["runtime"]["fallback"]:
            log(process.log())
        yield server


@contextmanager
def commanded_server(words: Sequence[str], url: str | None, client: ClientOptions, log: Log) -> Iterator[StartedServer]:
    """`{port}` in the command and the URL becomes a free port."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    url = (url or "http://127.0.0.1:{port}").replace("{port}", port)
    [address] = client.addresses([url])

    def answers() -> bool:
        with suppress(OSError):
            return fetch(address, f"{address.api_path}/models")[0] < 500
        return False

    if answers():
        raise BadInput(
            f"a server already answers at {address}; stop it, or put {{port}} in --serve-cmd and leave out --url"
        )
    log(f"Starting {words[0]}…")
    command = [sys.executable, "-P", "-c", _WARDEN, *(word.replace("{port}", port) for word in words)]
    with _running(words[0], command, None, talks=False) as process:
        deadline = time.monotonic() + _MAX_START_S
        while not answers():
            if (ending := process.ending()) or time.monotonic() > deadline:
                raise CbenchError(address.redact(ending or f"{words[0]} did not answer at {address} within 30 minutes"))
            time.sleep(0.2)
        yield StartedServer(process, url, client, log, {})


@contextmanager
def _running(name: str, command: list[str], env: dict[str, str] | None, *, talks: bool) -> Iterator[_Process]:
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE if talks else output,
            stderr=output,
            env=env,
            start_new_session=True,
        ) as popen,
    ):
        try:
            yield _Process(name, popen, output)
        finally:
            for stop in (signal.SIGTERM, signal.SIGKILL):
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(popen.pid, stop)
                    popen.wait(_MAX_STOP_S)
