"""A damaged journal gives up only what was damaged, says so, and is not deleted."""

import json
import random
import resource
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from cbench.harness.results.journal import Journal, JournalReader
from cbench.harness.results.records import Record, RecordBatch
from cbench.harness.results.run import read_run

KILLED = Path(__file__).parents[2] / "fixtures" / "format-1" / "killed"


def record(index):
    times = index + np.array([0.01, 0.02, 0.03])
    events = {"event_times": times.tobytes(), "event_tokens": np.ones(3, np.int32).tobytes(), "output_tokens": 3}
    return Record("default", index, 0, index, index, 16, 3, "ok", sent_s=index, ended_s=times[-1].item(), **events)


RECORDS = [record(index) for index in range(12)]


def set_info(folder, **fields):
    path = folder / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.fixture
def folder(tmp_path):
    """A complete run whose journal has not yet been converted."""
    folder = shutil.copytree(KILLED, tmp_path / "run", ignore=shutil.ignore_patterns("journal.bin"))
    set_info(folder, status="complete", planned_requests=len(RECORDS))
    with closing(Journal(folder / "journal.bin")) as journal:
        for start in range(0, len(RECORDS), 4):
            journal.append(RecordBatch(start + 4.0, RECORDS[start : start + 4]))
    return folder


def read(path, data):
    path.write_bytes(data)
    reader = JournalReader(path)
    return [record for batch in reader for record in batch.records], reader


def test_any_one_changed_byte_is_noticed_and_loses_at_most_one_record(folder):
    path, rng = folder / "journal.bin", random.Random(0)
    whole = path.read_bytes()
    for position in range(len(whole)):
        data = bytearray(whole)
        data[position] ^= rng.randrange(1, 256)
        records, reader = read(path, data)
        assert reader.unread_bytes and len(records) >= len(RECORDS) - 1
        assert all(found == RECORDS[found.index] for found in records)


def test_any_cut_keeps_every_record_before_it(folder):
    path = folder / "journal.bin"
    whole = path.read_bytes()
    for size in range(1, len(whole)):
        records, reader = read(path, whole[:size])
        assert reader.is_truncated or reader.unread_bytes
        assert records == RECORDS[: len(records)] and len(records) >= whole[:size].count(b"default") - 1


@pytest.mark.parametrize("cut", ["empty", "in the header", "between records", "in a record"])
def test_a_truncated_journal_gives_a_partial_run_and_is_kept(cbench, folder, cut):
    path = folder / "journal.bin"
    whole = path.read_bytes()
    size = {"empty": 0, "in the header": 9, "between records": whole.rindex(b"\xc1cbj"), "in a record": -5}[cut]
    path.write_bytes(whole[:size])
    for _ in range(2):
        assert "truncated" in cbench("report", folder).out
        summary = json.loads((folder / "summary.json").read_text())
        assert summary["status"] == "interrupted" and (not size or path.read_bytes() == whole[:size])
        assert summary["requests"]["ok"] == (11 if "record" in cut else 0)


def test_a_whole_journal_is_replaced_and_a_damaged_one_never_overwrites_its_records(cbench, folder):
    whole = (folder / "journal.bin").read_bytes()
    cbench("report", folder)
    assert not (folder / "journal.bin").exists()
    (folder / "journal.bin").write_bytes(whole[:500])
    cbench("report", folder)
    run = read_run(folder)
    assert (run.info.status, len(run.requests)) == ("complete", 12) and (folder / "journal.bin").exists()


def test_a_failed_write_is_named_even_if_nothing_else_could_be_saved(folder):
    set_info(folder, status="running")
    (folder / "journal.bin").unlink()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with closing(Journal(folder / "journal.bin")) as journal, pytest.raises(OSError, match="too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (600, limits[1]))
        try:
            journal.append(RecordBatch(12.0, RECORDS))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    run = read_run(folder)
    assert (run.info.status, run.info.failure) == ("failed", "its records could not be written: File too large")
    assert len(run.requests) > 1


def test_a_journal_with_no_checksums_loses_at_most_one_batch_to_a_changed_byte(tmp_path):
    folder, rng = shutil.copytree(KILLED, tmp_path / "run"), random.Random(0)
    path = folder / "journal.bin"
    whole = path.read_bytes()
    sizes = [len(batch.records) for batch in JournalReader(path)]
    for _ in range(40):
        data = bytearray(whole)
        data[rng.randrange(len(data))] ^= rng.randrange(1, 256)
        path.write_bytes(data)
        assert (read_run(folder).requests["outcome"] == "ok").sum() >= sum(sizes) - max(sizes) > 0


def test_a_truncated_journal_with_no_checksums_is_partial(tmp_path):
    folder = shutil.copytree(KILLED, tmp_path / "run")
    set_info(folder, status="complete")
    run = read_run(folder)
    assert run.info.status == "interrupted" and "truncated" in run.info.failure and run.keep_journal
