"""Servers that a command starts and always stops: the bundled engine, and the user's own by `--serve-cmd`."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import IO

import msgspec

from cbench._checkout import child_environment, module_command
from cbench._processes import describe_exit
from cbench.engine.checkpoint import find_checkpoint
from cbench.engine.core.config import EngineOptions
from cbench.engine.server.ipc import Failed, Launch, Listening
from cbench.harness.client.http.address import Address
from cbench.harness.client.http.fetch import fetch
from cbench.harness.client.http.redaction import secrets_in_command
from cbench.harness.client.options import ClientOptions
from cbench.harness.errors import BadInput, CbenchError
from cbench.harness.results.config import TargetConfig, TargetKind
from cbench.harness.targets import watchdog
from cbench.harness.targets.base import Log
from cbench.harness.targets.endpoint import Endpoint
from cbench.harness.targets.host import hardware
from cbench.harness.targets.readiness import wait_until_serving

_STOP_GRACE_S = 10.0  # from SIGTERM to SIGKILL
_MAX_LOG_BYTES = 16 << 20
_LOG_TAIL_CHARS = 1500


@dataclass
class _Process:
    name: str
    popen: "subprocess.Popen[bytes]"
    output: IO[bytes]
    redact: Callable[[str], str] = str

    def log(self) -> str:
        """The end of its output, since that is where a failure is."""
        start = max(os.fstat(self.output.fileno()).st_size - _MAX_LOG_BYTES, 0)
        return self.redact(os.pread(self.output.fileno(), _MAX_LOG_BYTES, start).decode(errors="replace"))

    def exit_reason(self) -> str | None:
        returncode = self.popen.poll()
        if returncode is None:
            return None
        line = self.popen.stdout.readline() if self.popen.stdout else None
        if line:
            return msgspec.json.decode(line, type=Failed).message
        if returncode - 128 in signal.valid_signals():  # how the watchdog, like a shell, reports a signal
            returncode = 128 - returncode
        tail = self.log()[-_LOG_TAIL_CHARS:].strip()
        return describe_exit(self.name, returncode) + (f". Its last output:\n{tail}" if tail else "")


class StartedServer(Endpoint):
    def __init__(self, process: _Process, url: str, options: ClientOptions, log: Log, kind: TargetKind) -> None:
        super().__init__([url], options, log)
        self._process, self._kind = process, kind
        self._exit_reason: str | None = None

    def failure(self) -> str | None:
        self._exit_reason = self._exit_reason or self._process.exit_reason()
        return self._exit_reason

    def _death(self) -> str | None:
        death = super()._death()
        if death:  # it closes its port a moment before it reports why
            with suppress(subprocess.TimeoutExpired):
                self._process.popen.wait(3)
        return death and (self.failure() or death)

    def server_log(self) -> str:
        return self._process.log()

    def config(self) -> TargetConfig:
        gpu = self.engine.runtime["gpu"] if self.engine else None
        config = super().config()
        config.kind, config.urls, config.hardware, config.gpus = self._kind, None, hardware(gpu), 1 if gpu else None
        return config


@contextmanager
def bundled_engine(engine: EngineOptions, client: ClientOptions, log: Log) -> Iterator[StartedServer]:
    launch = Launch(engine.model_dump(), find_checkpoint(engine))
    log(f"Starting the engine with {engine.model}…")
    command = [*module_command("cbench.engine.server"), msgspec.json.encode(launch).decode()]
    with _running("the engine", command, child_environment(), reports=True) as process:
        assert process.popen.stdout
        line = process.popen.stdout.readline()
        if not line:
            process.popen.wait()
            raise CbenchError(process.exit_reason())
        message = msgspec.json.decode(line, type=Listening | Failed)
        if isinstance(message, Failed):
            raise message.as_error()
        client = replace(
            client, tokenizer=client.tokenizer or (launch.checkpoint.folder if client.api == "chat" else None)
        )
        server = StartedServer(process, f"http://127.0.0.1:{message.port}", client, log, "bundled")
        if server.engine and server.engine.runtime["fallback"]:
            log(process.log())
        yield server


@contextmanager
def commanded_server(words: Sequence[str], url: str | None, client: ClientOptions, log: Log) -> Iterator[StartedServer]:
    """`{port}` in the command and the URL becomes a free port."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    url = (url or "http://127.0.0.1:{port}").replace("{port}", port)
    client = _with_secrets_of(words, client)
    [address] = client.addresses([url])
    if _answers(address):
        raise BadInput(
            f"a server already answers at {address}; stop it, or put {{port}} in --serve-cmd and leave out --url"
        )
    log(f"Starting {words[0]}…")
    command = [sys.executable, "-P", watchdog.__file__, str(_STOP_GRACE_S)]
    command += [word.replace("{port}", port) for word in words]
    with _running(words[0], command, None, reports=False) as process:
        process.redact = address.redact
        wait_until_serving(words[0], address, client.model, process.exit_reason, log)
        yield StartedServer(process, url, client, log, "endpoint")


def _with_secrets_of(words: Sequence[str], client: ClientOptions) -> ClientOptions:
    """Servers log their arguments and environment. The command's own --api-key is sent if the user set no other."""
    secrets = [*client.secrets, *secrets_in_command(words)]
    secrets += [value for name, value in os.environ.items() if name.endswith(("API_KEY", "HF_TOKEN", "HUB_TOKEN"))]
    options = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    api_key = next((value for name, value in pairwise(options) if name == "--api-key"), None)
    anthropic_key = client.anthropic_key and (api_key or client.anthropic_key)
    return replace(client, secrets=secrets, api_key=client.api_key or api_key, anthropic_key=anthropic_key)


def _answers(address: Address) -> bool:
    """A 5xx may come from a gateway that stands in front of the server to be started."""
    try:
        return fetch(address, f"{address.api_path}/models").status < 500
    except OSError:
        return False


@contextmanager
def _running(name: str, command: list[str], env: dict[str, str] | None, *, reports: bool) -> Iterator[_Process]:
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE if reports else output,
            stderr=output,
            env=env,
            start_new_session=True,
        ) as popen,
    ):
        try:
            yield _Process(name, popen, output)
        finally:
            popen.terminate()
            with suppress(subprocess.TimeoutExpired):
                popen.wait(2 * _STOP_GRACE_S + 1)
            with suppress(ProcessLookupError, PermissionError):  # macOS gives the latter for a group of zombies
                os.killpg(popen.pid, signal.SIGKILL)
