"""What the engine and the harness share about child processes."""

import gc
import os
import signal
import threading
import time

GC_THRESHOLD = 50_000  # at the default of 700, the collector takes a fifth of the time that imports do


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


def become_worker(parent_id: int) -> None:
    """Starts a process of a pool. Ctrl-C is for its parent, and it ends when the parent does, even by `kill -9`."""

    def watch() -> None:
        while os.getppid() == parent_id:
            time.sleep(0.2)
        os._exit(0)

    os.setsid()
    gc.set_threshold(GC_THRESHOLD)
    threading.Thread(target=watch, daemon=True).start()
