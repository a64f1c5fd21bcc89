"""What the engine and the harness share about child processes."""

import os
import signal
import threading


def describe_exit(name: str, returncode: int) -> str:
    """`returncode` is as in `subprocess`: negative for a signal."""
    if returncode >= 0:
        return f"{name} exited with code {returncode}"
    names = {number.value: number.name for number in signal.Signals}
    hint = "; the system may have run out of memory" if returncode == -signal.SIGKILL else ""
    return f"{name} was killed by {names.get(-returncode, f'signal {-returncode}')}{hint}"


def exit_with_parent() -> None:
    """The parent holds our standard input open, so EOF means that the parent is gone, even by `kill -9`."""

    def watch() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
