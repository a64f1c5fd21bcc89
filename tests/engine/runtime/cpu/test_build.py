import pytest
import torch

from cbench.engine.checkpoint import find_checkpoint
from cbench.engine.core.config import EngineOptions
from cbench.engine.core.request import Submit
from cbench.engine.runtime.cpu.build import load_library, supported_isas
from cbench.engine.runtime.startup import start
from tests.support.models import play


@pytest.fixture
def start_tiny():
    options = EngineOptions(model="tiny", random_weights=True, device="cpu", kv_tokens=256)
    threads = torch.get_num_threads()
    yield lambda: start(options, find_checkpoint(options))
    torch.set_num_threads(threads)


def test_the_library_is_built_once_and_then_needs_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    load_library("portable")
    assert [path.suffix for path in (tmp_path / "cbench").iterdir()] == [".so"]
    monkeypatch.setenv("PATH", "")
    assert load_library("portable").panel_width() == 8


def test_a_library_that_was_cut_short_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "first"))
    load_library("portable")
    [whole] = (tmp_path / "first/cbench").iterdir()
    (tmp_path / "cbench").mkdir()
    (tmp_path / "cbench" / whole.name).write_bytes(whole.read_bytes()[:5000])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert load_library("portable").panel_width() == 8
    assert [path.stat().st_size for path in (tmp_path / "cbench").iterdir()] == [whole.stat().st_size]


def test_a_cache_that_cannot_be_written_does_not_stop_the_build(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert load_library("portable").panel_width() == 8


@pytest.mark.parametrize(("compiler", "reason"), [("no-such-cc", "no C compiler"), ("false", "could not compile")])
def test_without_a_compiler_the_engine_says_so_once_and_runs_in_torch(
    compiler, reason, start_tiny, monkeypatch, caplog
):
    compiled = start_tiny()
    assert (compiled.info["cpu_isa"], compiled.info["fallback"]) == (supported_isas()[0], None)
    monkeypatch.setenv("CC", compiler)
    fallback = start_tiny()
    assert (fallback.info["attention"], fallback.info["cpu_isa"]) == ("torch", None)
    assert reason in fallback.info["fallback"] and caplog.text.count(reason) == 1
    requests = [Submit(0, [1, 2, 3], 8)]
    assert play(fallback.executor, requests).replies == play(compiled.executor, requests).replies
