"""A child inherits each lock as it was at the fork, even glibc's on its list of libraries."""

import concurrent.futures
import contextlib
import ctypes
import functools
import threading

import pytest

import ortrocm
from ortrocm import _native
from ortrocm.hardware import discovery, hip
from tests.support import host, in_forked_child

Visit = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)


@contextlib.contextmanager
def another_thread_lists_the_libraries():
    """As threadpoolctl does."""
    inside, done = threading.Event(), threading.Event()
    visit = Visit(lambda *_: inside.set() or done.wait())
    with concurrent.futures.ThreadPoolExecutor() as threads:
        threads.submit(ctypes.CDLL(None).dl_iterate_phdr, visit, None)
        inside.wait()
        try:
            yield threads
        finally:
            done.set()


@host("radeon")
@pytest.mark.parametrize("state", ["absent", "loaded", "started"])
def test_a_child_knows_whether_hip_had_started_without_asking_the_loader(state):
    if state != "absent":
        runtime = hip.library()
    if state == "started":
        runtime.devices()  # As PyTorch would, so that ortrocm has no record of it.
    with another_thread_lists_the_libraries():
        assert in_forked_child(hip.forked) is (state == "started")


@host("radeon")
def test_a_fork_ends_while_ortrocm_waits_for_the_loader():
    with another_thread_lists_the_libraries() as threads:
        threads.submit(_native.loaded_libraries)
        assert in_forked_child(lambda: "it runs") == "it runs"


@host("radeon")
@pytest.mark.parametrize("look", [_native.loader_generation, _native.loaded_libraries])
def test_ortrocms_own_threads_never_leave_the_loader_locked_in_a_child(look):
    def keep_looking():
        while not done.is_set():
            look()

    done = threading.Event()
    ortrocm.devices()
    with concurrent.futures.ThreadPoolExecutor() as threads:
        try:
            for _ in range(3):
                threads.submit(keep_looking)
            for _ in range(200):
                assert len(in_forked_child(ortrocm.devices)) == 1
        finally:
            done.set()


@host("radeon")
def test_a_child_reads_memory_although_another_thread_was_opening_the_counters(monkeypatch):
    inside, done, gauge_of = threading.Event(), threading.Event(), discovery.gauge_of

    def slow_gauge_of(node):
        if not inside.is_set():
            inside.set()
            done.wait()
        return gauge_of(node)

    monkeypatch.setattr(discovery, "gauge_of", slow_gauge_of)
    read = functools.partial(ortrocm.memory_info, source="sysfs")
    with concurrent.futures.ThreadPoolExecutor() as threads:
        threads.submit(read)
        inside.wait()
        try:
            assert in_forked_child(read).source == "sysfs"
        finally:
            done.set()
