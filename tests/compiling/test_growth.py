"""The cache's own work does not grow with its size, and writers do not get in each other's way."""

import os
import threading
from pathlib import Path

import pytest

from ortrocm.compiling.cache_folder import Label, open_folder
from ortrocm.settings import CacheSettings
from ortrocm.sizes import Limit

LABEL = Label("model.onnx", {"x": [1]}, "gfx1030", None)
SIZE = 10_000


def settings(root, limit=None):
    return CacheSettings(str(root), Limit("limit", size=limit), named=True)


def store(folder, number, before_saving=lambda: None):
    def save(path):
        before_saving()
        return Path(path).write_bytes(bytes(SIZE))

    folder.store(f"{number:064x}", LABEL, save)


@pytest.mark.parametrize("limit", [None, 200 * SIZE])
def test_a_store_seldom_reads_the_other_entries(limit, tmp_path, monkeypatch):
    with open_folder(settings(tmp_path, limit)) as folder:
        counts, entries = [], folder.entries
        monkeypatch.setattr(folder, "entries", lambda: counts.append(1) or entries())
        for number in range(400):
            store(folder, number)
        assert len(counts) <= (13 if limit else 1)
        assert 170 * SIZE <= sum(entry.size for entry in entries()) <= (limit or 410 * SIZE)


@pytest.mark.parametrize("tally", [None, b"", b"[0, 0]", b"[1e999, 1e999]", b"[" * 100_000])
def test_the_limit_holds_whatever_has_become_of_the_tally(tally, tmp_path):
    with open_folder(settings(tmp_path, int(3.5 * SIZE))) as folder:
        for number in range(5):
            store(folder, number)
            path = tmp_path / "migraphx-v1/notes/tally"
            path.unlink() if tally is None else path.write_bytes(tally)
        assert len(folder.entries()) == 3


def test_two_writers_of_one_key_both_succeed(tmp_path):
    both_write, outcomes = threading.Barrier(2, timeout=60), []

    def write():
        with open_folder(settings(tmp_path)) as folder:
            outcomes.append(store(folder, 1, both_write.wait))

    writers = [threading.Thread(target=write) for _ in range(2)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert outcomes == [None, None]
    with open_folder(settings(tmp_path)) as folder, folder.program(f"{1:064x}") as path:
        assert os.path.getsize(path) == SIZE
    assert not list(tmp_path.glob("*/*.part"))
