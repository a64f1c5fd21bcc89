"""The command line, as a user runs it."""

import json
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from urllib.request import urlopen

import pandas as pd
import psutil
import yaml

from cbench.harness.cli.main import main
from cbench.harness.client.server.server_metrics import parse_metrics

CBENCH = [sys.executable, "-P", "-m", "cbench"]
TINY = ("--model", "tiny", "--random-weights", "--threads", "1")
PLAIN = {"requests": 4, "arrival": {"process": "offline"}, "prompt_tokens": 16, "output_tokens": 4}


@dataclass
class Done:
    code: int
    out: str
    err: str
    folder: Path | None = None

    def json(self, name):
        return json.loads((self.folder / f"{name}.json").read_text())

    @cached_property
    def summary(self):
        return self.json("summary")

    @cached_property
    def requests(self):
        return pd.read_parquet(self.folder / "requests.parquet")

    @cached_property
    def steps(self):
        return pd.read_parquet(self.folder / "steps.parquet")

    @property
    def warnings(self):
        return {warning["code"]: warning["message"] for warning in self.summary["warnings"]}


class Cbench:
    def __init__(self, home, capsys, *, advises):
        self.home, self._capsys, self._numbers, self.advises = home, capsys, count(1), advises

    def __call__(self, *words, code=0):
        handler = signal.getsignal(signal.SIGTERM)
        try:
            main(list(map(str, words)))
        except SystemExit as ending:
            done = Done(ending.code or 0, *self._capsys.readouterr())
        finally:
            signal.signal(signal.SIGTERM, handler)
        assert done.code == code, done.out + done.err
        return done

    def into_folder(self, *words, code=0):
        folder = self.home / f"out-{next(self._numbers)}"
        done = self(*words, "--out", folder, code=code)
        done.folder = folder
        return done

    def workload(self, **keys):
        """A file of the plain workload, with these keys changed. None removes one."""
        path = self.home / f"workload-{next(self._numbers)}.yaml"
        path.write_text(yaml.safe_dump({key: value for key, value in (PLAIN | keys).items() if value is not None}))
        return path

    def profile(self, **terms):
        path = self.home / f"profile-{next(self._numbers)}.json"
        path.write_text(json.dumps({"step_ms": 10} | terms))
        return path

    def trace(self, *rows):
        """Each row is (seconds, prompt tokens, output tokens)."""
        path = self.home / f"trace-{next(self._numbers)}.csv"
        path.write_text(
            "\n".join(["timestamp_s,input_length,output_length", *(",".join(map(str, row)) for row in rows)])
        )
        return {"trace": {"path": str(path)}, **dict.fromkeys(PLAIN)}

    def run(self, *flags, command="run", code=0, **keys):
        flags += () if self.advises or command != "run" else ("--no-advice",)
        return self.into_folder(command, "--workload", self.workload(**keys), *flags, code=code)

    def simulate(self, *flags, terms=None, **keys):
        """In steps of 10 ms, unless `terms` says more."""
        return self.run("--simulate", self.profile(**terms or {}), *flags, **keys)


def numbers(content):
    """Every number and null of a summary, by its path."""
    if isinstance(content, dict):
        return {f"{key}.{path}": value for key, inner in content.items() for path, value in numbers(inner).items()}
    return {} if isinstance(content, str | list) else {"": content}


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def are_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return wait_until(lambda: all(map(is_gone, processes)))


@contextmanager
def started(*words, **settings):
    with subprocess.Popen(
        list(map(str, words)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **settings
    ) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()


@dataclass
class Served:
    url: str
    process: subprocess.Popen

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])

    def text(self, path):
        with urlopen(self.url + path) as answer:
            return answer.read().decode()

    def metrics(self):
        return parse_metrics(self.text("/metrics"))


@contextmanager
def serving(*flags, **settings):
    with started(*CBENCH, "serve", "--port", "0", *flags, **settings) as process:
        line = process.stdout.readline()
        assert line, process.stderr.read()
        yield Served(re.search(r"http://[\d.:]+", line)[0], process)
