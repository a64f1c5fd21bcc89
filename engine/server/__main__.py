"""The server as the harness's child, on a free loopback port. It prints a line of JSON when it listens or fails."""

import sys

import msgspec

from cbench.engine.core.errors import EngineError, OptionError
from cbench.engine.server.serve import serve
from cbench.engine.server.wire import Failed, Launch, Listening, exit_with_parent


def tell(message: Listening | Failed) -> None:
    print(msgspec.json.encode(message).decode(), flush=True)


if __name__ == "__main__":
    exit_with_parent()
    try:
        serve(msgspec.json.decode(sys.argv[1], type=Launch), "127.0.0.1", 0, lambda port: tell(Listening(port)))
    except EngineError as error:
        tell(Failed(str(error), isinstance(error, OptionError)))
        sys.exit(1)
