"""Runs a command, and ends it with all its descendants on SIGTERM or when the parent dies, even by `kill -9`.

    python watchdog.py GRACE_SECONDS COMMAND...

It must lead a session, and the parent must hold its standard input open. It is run by its path and imports nothing
of cbench, so that it can run in the user's own environment and pass that on unchanged.
"""

import os
import select
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

_POLL_S = 0.1


def descendants() -> set[psutil.Process]:
    """Those whose parent has already died are found by their session."""
    found = set(psutil.Process().children(recursive=True))
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if pid != os.getpid() and os.getsid(pid) == os.getpid():
                found.add(psutil.Process(pid))
    return found


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def stop_descendants(grace_s: float) -> None:
    processes: set[psutil.Process] = set()
    for number in (signal.SIGTERM, signal.SIGKILL):
        processes |= descendants()
        for process in processes:
            with suppress(psutil.Error):
                process.send_signal(number)
        deadline = time.monotonic() + grace_s
        while any(map(is_alive, processes)) and time.monotonic() < deadline:
            time.sleep(_POLL_S / 5)


def main() -> int:
    """Returns the command's exit status as a shell does: 128 + N for signal N."""
    grace_s, command = float(sys.argv[1]), sys.argv[2:]
    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 126
    while child.poll() is None and not terminated.is_set():
        if select.select([sys.stdin], [], [], _POLL_S)[0]:
            break
    stop_descendants(grace_s)
    returncode = child.wait()
    return returncode if returncode >= 0 else 128 - returncode


if __name__ == "__main__":
    sys.exit(main())
