"""However a run ends, its records are kept and nothing is left running."""

import resource
import signal
import sys
import threading
from contextlib import ExitStack

import psutil
import pytest

from tests.support.commands import CBENCH, TINY, Done, are_gone, started, wait_until
from tests.support.mock_server import HANG, steady

LONG = {"requests": 2000, "arrival": {"process": "constant", "rate": 20}}


def launch(cbench, *flags, settings=None, **keys):
    return started(*CBENCH, "run", "--workload", cbench.workload(**keys), "--out", "run", *flags, **settings or {})


def ended(cbench, process):
    out, err = process.communicate(timeout=60)
    assert "Traceback" not in err
    return Done(process.returncode, out, err, cbench.home / "run")


def journal_size(cbench):
    path = cbench.home / "run" / "journal.bin"
    return path.stat().st_size if path.exists() else 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_what_was_done_and_what_was_in_flight(cbench, mock, number):
    server = mock(lambda sent: steady()(sent) if len(server.load) <= 5 else [(0, HANG)])
    rows = [(0.05 * n, 16, 4) for n in range(7)] + [(600, 16, 4)]
    with launch(cbench, "--url", server.url, **cbench.trace(*rows), slo={"ttft": "1m"}) as process:
        wait_until(lambda: len(server.load) == 7)
        process.send_signal(number)
        done = ended(cbench, process)
    counts = done.summary["requests"]
    assert (done.code, done.summary["status"], counts["ok"], counts["unfinished"]) == (130, "interrupted", 5, 2)
    assert done.summary["slo"]["attainment"] == 1 and "partial run" in (done.folder / "report.html").read_text()


def test_after_kill_9_the_run_is_recovered_and_no_process_is_left(cbench):
    with launch(cbench, *TINY, **LONG) as process:
        wait_until(lambda: journal_size(cbench) > 15_000)
        assert "still going" in cbench("report", "run", code=2).err
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    assert len(children) == 3 and are_gone(children)
    cbench("report", "run")
    done = Done(0, "", "", cbench.home / "run")
    assert done.summary["status"] == "interrupted" and done.summary["requests"]["ok"] > 5 and len(done.steps)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_simulation_that_is_stopped_keeps_its_records(cbench, number):
    with launch(cbench, "--simulate", cbench.profile(), **LONG | {"requests": 200_000}) as process:
        wait_until(lambda: journal_size(cbench) > 500_000)
        process.send_signal(number)
        done = ended(cbench, process)
    if number == signal.SIGKILL:
        cbench("report", "run")
    assert done.summary["status"] == "interrupted" and 100 < done.summary["requests"]["ok"] < 200_000
    assert len(done.steps) == done.summary["engine"]["steps"] > 100


def test_when_the_engine_dies_the_run_ends_with_its_error(cbench):
    with launch(cbench, *TINY, **LONG) as process:
        wait_until(lambda: journal_size(cbench) > 8000)
        children = psutil.Process(process.pid).children(recursive=True)
        next(child for child in children if "cbench.engine.server.worker" in child.cmdline()).kill()
        done = ended(cbench, process)
    assert (done.code, done.summary["status"]) == (1, "failed") and "killed by SIGKILL" in done.err
    assert 0 < done.summary["requests"]["ok"] < 1000 and are_gone(children)


def test_a_lost_worker_makes_the_result_partial(cbench, mock):
    server = mock()
    with launch(cbench, "--url", server.url, "--workers", 2, **LONG | {"requests": 60}) as process:
        wait_until(lambda: len(server.load) > 10)
        psutil.Process(process.pid).children()[0].kill()
        done = ended(cbench, process)
    assert done.code == 1 and "was lost" in done.warnings["partial"] and 30 <= done.summary["requests"]["ok"] < 60


def test_a_server_that_dies_ends_the_run(cbench, mock):
    server = mock()
    threading.Thread(target=lambda: (wait_until(lambda: len(server.load) > 5), server.close())).start()
    done = cbench.run("--url", server.url, **LONG, code=1)
    assert "has died" in done.err and 5 <= done.summary["requests"]["ok"] <= len(done.requests) < 500


def test_a_server_that_hangs_ends_the_run(cbench, mock, monkeypatch):
    monkeypatch.setattr("cbench.harness.targets.endpoint._MIN_SILENCE_S", 1.0)
    server = mock()
    script, thawed = server.script, threading.Event()
    server.script = lambda sent: (len(server.load) > 5 and thawed.wait(30), script(sent))[1]
    done = cbench.run("--url", server.url, "--timeout", "500ms", **LONG, code=1)
    thawed.set()
    assert "seems to hang" in done.err and done.summary["requests"]["ok"] == 5 and done.summary["requests"]["timeout"]


def test_a_full_disk_keeps_the_records_so_far(cbench, mock):
    small_files = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))}
    with launch(cbench, "--url", mock().url, settings=small_files, **LONG | {"arrival": {"rate": 200}}) as process:
        done = ended(cbench, process)
    assert done.code == 1 and "cbench report run" in done.err
    cbench("report", "run")
    assert done.summary["status"] == "failed" and done.summary["requests"]["ok"] > 5


def test_the_clients_own_failure_is_not_blamed_on_the_server(cbench, mock):
    few_files = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))}
    with launch(
        cbench, "--url", mock(steady(500)).url, settings=few_files, requests=100, slo={"ttft": "1m"}
    ) as process:
        done = ended(cbench, process)
    assert done.summary["requests"]["error"] == 0 and done.summary["slo"]["attainment"] == 1
    assert "ulimit" in done.warnings["client_fault"]


def test_a_busy_neighbour_is_warned_of(cbench, tiny_server):
    with ExitStack() as neighbours:
        for _ in range(-(-psutil.cpu_count() // 2)):
            neighbours.enter_context(started(sys.executable, "-c", "while True: pass"))
        with launch(cbench, "--url", tiny_server.url, **LONG | {"requests": 50}) as process:
            assert "python" in ended(cbench, process).warnings["busy_machine"]
