import os

import pytest

from engine.checkpoint import find_checkpoint
from engine.core.options import EngineOptions

os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when a kernel is defined


@pytest.fixture(scope="session")
def smollm2():
    return find_checkpoint(EngineOptions())
