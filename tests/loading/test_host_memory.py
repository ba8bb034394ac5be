"""MIGraphX keeps a copy of the weights on the host for each program. They go back to the kernel."""

import ctypes
import functools
import re
from pathlib import Path

import ortrocm
from ortrocm.loading import unloading
from ortrocm.sizes import GIB, MIB
from tests.models import chain, rows
from tests.support import builds, host

WIDTH, LAYERS, PROGRAMS = 1024, 8, 4
WEIGHTS = LAYERS * 4 * MIB

# What glibc gives back unasked depends on the layout of its heap. Here that is nothing.
HOARDING = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(GIB)}


def resident():
    """In copies of the weights."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(r"RssAnon:\s+(\d+) kB", status)[1]) / WEIGHTS


def in_use():
    ctypes.CDLL(None).malloc_trim(0)
    return resident()


@builds("migraphx")
@host("radeon", env=HOARDING)
def test_host_memory_goes_back(driver, monkeypatch, tmp_path):
    monkeypatch.setattr(unloading, "TRIM_AFTER", 3600)  # The test says when the session is idle.
    driver.skip_arithmetic, driver.handle_workspace = 1, 0
    (path := tmp_path / "model.onnx").write_bytes(chain(WIDTH, LAYERS))
    session = ortrocm.InferenceSession(path, pad=False)

    def keep_programs():
        for count in 2 * [*range(1, PROGRAMS + 1)]:
            session.run(None, rows(count, WIDTH))
        assert session.compile_stats().kept == PROGRAMS
        assert resident() - in_use() < 0.5, "a load has left its spare copies"
        return resident()

    for trim in (session.trim, session._lifecycle.owner.trim_if_idle):
        before = keep_programs()
        trim()
        assert before - resident() > PROGRAMS - 2, trim  # All go but the one that ran last.

    unload_when_idle = functools.partial(session._lifecycle.owner.unload_if_idle, "it is idle")
    for unload in (session.unload, unload_when_idle, session.close):
        before = keep_programs()
        unload()
        assert before - resident() > PROGRAMS, unload  # ONNX Runtime's own two copies go too.
