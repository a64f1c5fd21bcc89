"""The model's process: the scheduler's loop between a socket and the device."""

import gc
import math
import select
import socket
import sys
import time
import traceback
from contextlib import suppress

import msgspec

from cbench.engine.core.config import EngineOptions
from cbench.engine.core.engine_core import make_scheduler, run_loop
from cbench.engine.core.errors import EngineError, OptionError
from cbench.engine.core.outputs import Output, Step
from cbench.engine.core.request import Command
from cbench.engine.server.wire import Failed, Launch, Ready, Unframer, Update, exit_with_parent, frame


class SocketPort:
    now = staticmethod(time.monotonic)  # one clock for all processes of a machine

    def __init__(self, link: socket.socket) -> None:
        self._link = link
        self._commands: Unframer[Command] = Unframer(Command)

    def receive(self, until: float) -> list[Command] | None:
        commands: list[Command] = []
        timeout = None if until == math.inf else max(until - self.now(), 0)
        while select.select([self._link], [], [], timeout)[0]:
            if not (data := self._link.recv(1 << 16)):
                return None
            commands += self._commands.feed(data)
            timeout = 0
        return commands

    def send(self, outputs: list[Output], step: Step | None) -> None:
        self._link.sendall(frame(Update(outputs, step)))


def work(link: socket.socket, launch: Launch) -> None:
    from cbench.engine.runtime.startup import start  # here, so that a torch that fails to import is reported too

    options = EngineOptions(**launch.options)
    runtime = start(options, launch.checkpoint)
    scheduler = make_scheduler(options, runtime.executor)
    gc.collect()
    gc.freeze()  # a full collection would walk all of torch in the middle of a step
    link.sendall(frame(Ready(runtime.executor.limits, runtime.facts)))
    run_loop(scheduler, runtime.executor, SocketPort(link))


def main() -> None:
    exit_with_parent()
    link = socket.socket(fileno=int(sys.argv[1]))
    link.setblocking(True)
    try:
        work(link, msgspec.json.decode(sys.argv[2], type=Launch))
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
        link.sendall(frame(failure))


if __name__ == "__main__":
    main()
