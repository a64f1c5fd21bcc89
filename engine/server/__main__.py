"""The server as the harness's child, on a free loopback port. It prints a line of JSON when it listens or fails."""

import sys

import msgspec

from cbench._processes import exit_with_parent
from cbench.engine.core.errors import EngineError, OptionError
from cbench.engine.server.app import serve
from cbench.engine.server.ipc import Failed, Launch, Listening


def report(message: Listening | Failed) -> None:
    print(msgspec.json.encode(message).decode(), flush=True)


if __name__ == "__main__":
    exit_with_parent()
    try:
        serve(msgspec.json.decode(sys.argv[1], type=Launch), "127.0.0.1", 0, lambda port: report(Listening(port)))
    except EngineError as error:
        report(Failed(str(error), isinstance(error, OptionError)))
        sys.exit(1)
