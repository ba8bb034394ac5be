"""What the cache remembers beside its entries, and entries that have no such notes."""

import hashlib
import json
import logging
import math
import os
import shutil
import time
from pathlib import Path

from ortrocm import _native
from ortrocm.compiling import cache_key, library_digests
from ortrocm.settings import cache_settings
from tests.models import rows
from tests.simulator.build import stand_ins
from tests.support import builds, host

from .support import COMPILED, LOADED, cache_root, on_migraphx, start, times

pytestmark = host("radeon")
FORMAT_1 = Path(__file__).parents[1] / "data/cache-format-1"


@on_migraphx
def test_a_miss_says_what_the_nearest_entry_has(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "ortrocm")

    def explanation(*arguments):
        caplog.clear()
        assert start(times(2), 2, *arguments) == COMPILED
        return [line.partition("It has it for ")[2] for line in caplog.messages if "lacks" in line]

    assert explanation(rows(4)) == []
    assert explanation(rows(5)) == ["the shapes x=4x8, not x=5x8"]
    assert explanation(rows(4), {"migraphx_fp16_enable": "1"}) == ["the precision fp32, not fp16"]
    with monkeypatch.context() as patch:
        patch.setattr(cache_key, "_build", lambda *_: ["a later one"])
        assert explanation(rows(5)) == ["another build of MIGraphX, or of ROCm under it"]
    monkeypatch.setenv("MIGRAPHX_DISABLE_MLIR", "1")
    cache_key.note_variables.cache_clear()  # as in a new process
    assert explanation(rows(4)) == ["MIGRAPHX_DISABLE_MLIR unset, not 1"]


@builds("migraphx")
def test_a_librarys_digest_is_remembered_for_that_very_file(tmp_path, monkeypatch):
    path = Path(shutil.copy(stand_ins() / "libinterposer.so", tmp_path))
    _native.load_library(str(path))

    def digest():
        library_digests._known.clear()
        return library_digests.digest_of_library(str(path), cache_settings({}))

    true = digest()
    assert not list(cache_root().rglob("library-*"))  # the file is too new to tell by its times
    monkeypatch.setattr(library_digests, "_SETTLED_AFTER", -1)
    assert digest() == true
    (note,) = cache_root().rglob("library-*")
    note.write_text(f'"{64 * "0"}"')
    assert digest() == 64 * "0"
    time.sleep(0.02)  # for the kernel's clock to tick
    os.utime(path, ns=(path.stat().st_atime_ns, path.stat().st_mtime_ns))
    assert digest() == true
    shutil.copy(path, tmp_path / "next")
    (tmp_path / "next").replace(path)
    assert (digest(), len(list(cache_root().rglob("library-*")))) == (true, 2)


@builds("migraphx")
def test_a_librarys_digest_is_the_one_in_release_0_1s_keys(monkeypatch):
    """The next test has to replace this part of the key."""
    path = str(stand_ins() / "libinterposer.so")
    _native.load_library(path)
    parts = [hashlib.sha256(part).hexdigest() for part in _native.library_image(path)]
    released = hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    monkeypatch.setattr(library_digests, "_SETTLED_AFTER", -math.inf)
    for _ in ("computed", "from its note"):
        library_digests._known.clear()
        assert library_digests.digest_of_library(path, cache_settings({})) == released
        assert len(list(cache_root().rglob("library-*"))) == 1


@builds("migraphx")
def test_an_entry_that_release_0_1_wrote_is_a_hit(tmp_path, monkeypatch):
    """It was written under onnxruntime-migraphx 1.27.1, whose version shows in the graph.

    The stand-in's code depends on the C++ compiler, so its digest was replaced then as it is here.
    """
    monkeypatch.setattr(cache_key, "_build", lambda *_: ["stand-in"])
    monkeypatch.setenv("ORTROCM_CACHE_DIR", str(shutil.copytree(FORMAT_1, tmp_path / "cache")))
    assert start(times(2), 2) == LOADED
