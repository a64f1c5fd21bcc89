import os

import pytest

from engine.checkpoint import find_checkpoint
from engine.core.options import EngineOptions
from tests.support.commands import Cbench, serving
from tests.support.mock_server import MockServer

os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when a kernel is defined
os.environ.pop("OPENAI_API_KEY", None)


@pytest.fixture(scope="session")
def smollm2():
    return find_checkpoint(EngineOptions())


@pytest.fixture
def cbench(tmp_path, monkeypatch, capsys):
    """Runs commands in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return Cbench(tmp_path, capsys)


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
