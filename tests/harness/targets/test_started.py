"""A server started by --serve-cmd: when it counts as ready, what its log keeps, and how it ends."""

import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from cbench.harness.targets import readiness, started, watchdog
from tests.support.commands import wait_until

PREAMBLE = f"""
import json, os, signal, subprocess, sys, time
sys.path.insert(0, {str(Path(__file__).parents[3])!r})
from tests.support.mock_server import MockServer, Whole, steady
port = int(sys.argv[1])
"""
# It and a child in another session ignore SIGTERM.
STUBBORN = """
signal.signal(signal.SIGTERM, signal.SIG_IGN)
child = subprocess.Popen(["sleep", "120"], start_new_session=True)
open("pids.tmp", "w").write(f"{os.getpid()} {child.pid}")
os.rename("pids.tmp", "pids")
"""


def command(cbench, code, *arguments):
    script = cbench.home / "server.py"
    script.write_text(f"{PREAMBLE}{code}\ntime.sleep(120)\n")
    return [sys.executable, str(script), "{port}", *arguments]


def sweep(cbench, words, *flags, code=0):
    return cbench.run("--serve-cmd", shlex.join([*words, "{n}"]), "--vary", "n=1", *flags, command="sweep", code=code)


def ok_requests(done):
    [summary] = done.folder.glob("**/summary.json")
    return json.loads(summary.read_text())["requests"]["ok"]


def failure(cbench, words):
    done = sweep(cbench, words, code=1)
    return " ".join((done.out + done.err).split())


def survivors(cbench):
    pids = map(int, (cbench.home / "pids").read_text().split())
    return [pid for pid in pids if psutil.pid_exists(pid) and watchdog.is_alive(psutil.Process(pid))]


@pytest.mark.parametrize("status", [503, 404, 500])
def test_the_load_waits_for_a_served_request(cbench, status):
    code = f"""
def script(sent):
    return Whole({status}, "loading") if len(server.sent) < 7 else steady()(sent)
server = MockServer(script, port=port)"""
    assert ok_requests(sweep(cbench, command(cbench, code))) == 4


def test_the_load_waits_for_a_model_to_be_listed(cbench, monkeypatch):
    monkeypatch.setattr(readiness, "_MAX_REFUSED_S", 0)
    code = """
def models():
    return {"data": [{"id": "late"}] if len(server.asked) > 4 else []}
def script(sent):
    return steady()(sent) if sent.body.get("model") == "late" else Whole(404, "no model")
server = MockServer(script, {"/v1/models": models}, port=port)"""
    assert ok_requests(sweep(cbench, command(cbench, code))) == 4


def test_a_lasting_refusal_is_reported_in_the_servers_words(cbench, monkeypatch):
    monkeypatch.setattr(readiness, "_MAX_REFUSED_S", 0.2)
    code = 'MockServer(lambda sent: Whole(400, "no such adapter"), port=port)'
    assert "no such adapter" in failure(cbench, command(cbench, code))


@pytest.mark.parametrize("crashes", [False, True])
def test_keys_in_the_command_or_the_environment_reach_no_file(cbench, monkeypatch, crashes):
    monkeypatch.setenv("VLLM_API_KEY", "hunter3")
    code = f"""
print("arguments:", sys.argv, os.environ["VLLM_API_KEY"], flush=True)
if {crashes}:
    sys.exit(3)
def script(sent):
    return steady()(sent) if sent.headers.get("authorization") == "Bearer hunter1" else Whole(401, "no key")
MockServer(script, port=port)"""
    words = command(cbench, code, "--api-key", "hunter1", "--hf-token=hunter2", "--n")
    done = sweep(cbench, words, code=int(crashes))
    files = [path.read_bytes().decode(errors="replace") for path in done.folder.rglob("*") if path.is_file()]
    everything = "".join([*files, done.out, done.err])
    assert "arguments:" in everything and "hunter" not in everything


def test_the_server_gets_the_users_own_environment(cbench, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    sweep(cbench, command(cbench, 'json.dump(dict(os.environ), open("env.json", "w")); MockServer(port=port)'))
    environment = json.loads((cbench.home / "env.json").read_text())
    assert "PYTHONPATH" not in environment and os.environ.items() <= environment.items()


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "killed by SIGKILL"),
        ("os.kill(os.getpid(), signal.SIGUSR1)", "killed by SIGUSR1"),
        ("print('x' * (17 << 20), 'the real cause'); sys.exit(9)", "the real cause"),
    ],
)
def test_a_server_that_dies_is_reported_with_its_signal_or_its_last_output(cbench, code, message):
    assert message in failure(cbench, command(cbench, code))


def test_a_server_that_ignores_sigterm_is_ended_with_its_children(cbench, monkeypatch):
    monkeypatch.setattr(started, "_STOP_GRACE_S", 0.5)
    sweep(cbench, command(cbench, STUBBORN + "MockServer(port=port)"))
    wait_until(lambda: not survivors(cbench), 20)


def test_it_is_also_ended_when_cbench_is_killed(cbench):
    server = [word.replace("{port}", "0") for word in command(cbench, STUBBORN)]
    # `sleep` stands for cbench: it holds the watchdog's standard input open.
    with (
        subprocess.Popen(["sleep", "120"], stdout=subprocess.PIPE) as parent,
        subprocess.Popen(
            [sys.executable, watchdog.__file__, "0.5", *server], stdin=parent.stdout, start_new_session=True
        ) as process,
    ):
        try:
            wait_until((cbench.home / "pids").exists)
            assert len(survivors(cbench)) == 2
        finally:
            parent.kill()
        assert process.wait(30) == 128 + signal.SIGKILL
    wait_until(lambda: not survivors(cbench), 20)
