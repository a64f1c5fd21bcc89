"""The engine's process: it loads the model, and runs the engine core on commands from a socket."""

import gc
import math
import os
import select
import socket
import sys
import time
import traceback
from contextlib import suppress
from typing import NoReturn

import msgspec

from cbench._checkout import module_command
from cbench._processes import exit_with_parent
from cbench.engine.core.config import EngineOptions
from cbench.engine.core.engine_core import make_scheduler, run_loop
from cbench.engine.core.errors import EngineError, OptionError
from cbench.engine.core.outputs import Output, Step
from cbench.engine.core.request import Command
from cbench.engine.server.ipc import Failed, FrameDecoder, Launch, Ready, Update, frame
from cbench.engine.user_policy import make_policy, policy_digest


class SocketPort:
    now = staticmethod(time.monotonic)  # one clock for all processes of a machine

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._commands: FrameDecoder[Command] = FrameDecoder(Command)

    def receive(self, until: float) -> list[Command] | None:
        commands: list[Command] = []
        timeout = None if until == math.inf else max(until - self.now(), 0)
        while select.select([self._connection], [], [], timeout)[0]:
            data = self._connection.recv(1 << 16)
            if not data:
                return None
            commands += self._commands.feed(data)
            timeout = 0
        return commands

    def send(self, outputs: list[Output], step: Step | None) -> None:
        self._connection.sendall(frame(Update(outputs, step)))


def run_engine(connection: socket.socket, launch: Launch) -> None:
    # Imported here, so that a torch that fails to import is reported too.
    from cbench.engine.runtime.startup import FastPathFailed, start

    options = EngineOptions.model_validate(launch.options)
    policy = make_policy(options)
    try:
        engine = start(options, launch.checkpoint, fallback=launch.fallback)
    except FastPathFailed as failure:
        _start_again(connection, msgspec.structs.replace(launch, fallback=str(failure)))
    scheduler = make_scheduler(options, engine.executor, policy)
    gc.collect()
    gc.freeze()  # a full collection would walk all of torch in the middle of a step
    connection.sendall(frame(Ready(engine.executor.limits, {**engine.info, **policy_digest(options)})))
    run_loop(scheduler, engine.executor, SocketPort(connection))


def _start_again(connection: socket.socket, launch: Launch) -> NoReturn:
    """A new program takes this process's place, with a new CUDA context. The server sees the same child and socket."""
    command = [*module_command(__spec__.name), str(connection.fileno()), msgspec.json.encode(launch).decode()]
    os.execv(command[0], command)


def main() -> None:
    exit_with_parent()
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.setblocking(True)
    try:
        run_engine(connection, msgspec.json.decode(sys.argv[2], type=Launch))
    except (BrokenPipeError, ConnectionResetError):
        return
    except EngineError as error:
        failure = Failed(str(error), isinstance(error, OptionError))
    except Exception as error:
        traceback.print_exc()
        failure = Failed(f"the engine failed: {type(error).__name__}: {error}")
    else:
        return
    with suppress(OSError):
        connection.sendall(frame(failure))


if __name__ == "__main__":
    main()
