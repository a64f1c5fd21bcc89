import os

import pytest

from cbench._checkout import child_environment
from cbench.engine.checkpoint import find_checkpoint
from cbench.engine.core.config import EngineOptions
from tests.support.commands import Cbench, serving
from tests.support.mock_server import MockServer

os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when a kernel is defined
for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"):
    os.environ.pop(name, None)
os.environ.update(child_environment())  # processes that the tests start run this checkout

# `make test` runs two lanes side by side. Tests that watch a clock go first, all in one lane. The others only compute,
# so they have a lower priority, and each file of them goes to whichever lane is free.
CLOCKED = ("engine/server", "harness/client", "harness/targets")
CLOCKED += tuple(f"harness/studies/test_{name}" for name in ("calibrate", "endings", "sweep.py::test_a_tie_on"))
SERVERS = {"mock", "tiny_server"}  # fixtures
IS_IN_A_LANE = "PYTEST_XDIST_WORKER" in os.environ
if IS_IN_A_LANE:
    os.environ["OMP_WAIT_POLICY"] = "passive"  # threads that spin would take the other lane's core


def only_computes(test):
    return not test.nodeid.removeprefix("tests/").startswith(CLOCKED) and SERVERS.isdisjoint(test.fixturenames)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for test in items:
        test.add_marker(pytest.mark.xdist_group(test.path.stem if only_computes(test) else "clocked"))


def pytest_runtest_setup(item):
    if IS_IN_A_LANE and only_computes(item):
        os.setpriority(os.PRIO_PROCESS, 0, max(os.getpriority(os.PRIO_PROCESS, 0), 5))


@pytest.fixture(scope="session")
def smollm2():
    return find_checkpoint(EngineOptions())


@pytest.fixture
def cbench(tmp_path, monkeypatch, capsys, request):
    """Runs commands in an empty folder. The search for advice is slow, so only a test named for advice makes it."""
    monkeypatch.chdir(tmp_path)
    return Cbench(tmp_path, capsys, advises="advice" in request.node.nodeid)


@pytest.fixture
def mock():
    """Starts scripted servers on loopback."""
    servers = []

    def start(*arguments, **settings):
        servers.append(MockServer(*arguments, **settings))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture(scope="session")
def tiny_server():
    with serving("--model", "tiny", "--random-weights", "--threads", "1", "--kv-tokens", "8192") as server:
        yield server
