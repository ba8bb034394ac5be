"""The real rocm_smi, in two releases, under each condition that is known to break it."""

import contextlib
import os
import subprocess
import sys
import threading
import time

import pytest

import ortrocm
from ortrocm.hardware import libraries
from ortrocm.sizes import GIB
from tests.hardware.sources import with_rocm_smi
from tests.simulator.parts import ROCM_SMI_RELEASES, rocm_smi
from tests.support import (
    card_file,
    gpus,
    host,
    in_forked_child,
    in_threads,
    open_descriptors,
    sanitized,
)


def on_release(name, release, **options):
    return host(name, prepare=with_rocm_smi(release), **options)


def each_release(name="radeon", releases=ROCM_SMI_RELEASES, **options):
    marked = [pytest.param(r, marks=on_release(name, r, **options)) for r in releases]
    return pytest.mark.parametrize("release", marked)


@pytest.fixture(autouse=True)
def hip_fails_and_stdout_stays_empty(driver, capfd):
    driver.mem_info_error = 1
    yield
    assert capfd.readouterr().out == ""


@each_release()
def test_each_release_is_the_one_that_is_loaded(release):
    assert ortrocm.memory_info().source == "rocm_smi"
    (loaded,) = libraries.loaded(libraries.ROCM_SMI)
    assert os.path.samefile(loaded, rocm_smi(release))


@contextlib.contextmanager
def lock_held_by_a_stalled_process():
    code = """if True:
        import ctypes, mmap, os, sys
        memory = mmap.mmap(os.open("/dev/shm/rocm_smi_card0", os.O_RDWR), 0)
        mutex = ctypes.byref(ctypes.c_char.from_buffer(memory))
        print(ctypes.CDLL(None).pthread_mutex_lock(mutex), flush=True)
        sys.stdin.read()
        ctypes.CDLL(None).pthread_mutex_unlock(mutex)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as holder:
        assert holder.stdout.readline() == b"0\n"
        yield


@each_release("four_shuffled")
@sanitized
def test_many_queries_on_many_threads_are_right_and_leak_nothing(release):
    def ask(device):
        """If this machine stalls for longer than a query's patience, sysfs rightly answers."""
        deadline = time.monotonic() + 30
        while "no answer in" in str((info := ortrocm.memory_info(device)).notes):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return info.total, info.source

    def query(thread):
        return set(map(ask, [thread % 4] * 300))

    in_threads(query, 4)
    before = open_descriptors()
    assert in_threads(query, 8) == [{(gpu.vram, "rocm_smi")} for gpu in gpus() * 2]
    assert open_descriptors() == before


@each_release(releases=["5.7.1"])
def test_a_held_lock_costs_one_bounded_wait(release):
    assert ortrocm.memory_info().source == "rocm_smi"
    with lock_held_by_a_stalled_process():
        for info in in_threads(lambda _: ortrocm.memory_info(), 4):
            assert (info.source, info.free) == ("sysfs", 16 * GIB)
            assert "rocm_smi: no answer in 1500 ms" in info.notes[1]
        assert "forked while rocm_smi was in use" in in_forked_child(ortrocm.memory_info).notes[1]
    for _ in range(500):
        if ortrocm.memory_info().source == "rocm_smi":
            return
        time.sleep(0.01)
    pytest.fail("rocm_smi was not used again once the lock was free")


@each_release(releases=["5.7.1"])
def test_a_held_lock_does_not_stall_the_first_query(release):
    assert in_forked_child(ortrocm.memory_info).source == "rocm_smi"
    with lock_held_by_a_stalled_process():
        assert "rocm_smi: no answer in 1500 ms" in ortrocm.memory_info().notes[1]


@each_release(shm="size=4k")
def test_a_full_dev_shm(release):
    with open("/dev/shm/filler", "wb") as filler:
        filler.write(bytes(4096))
    info = ortrocm.memory_info()
    assert info.free == 16 * GIB
    assert info.source == "rocm_smi" or "/dev/shm" in info.notes[1]
    assert release != "7.0.2" or info.source == "rocm_smi"


@each_release(shm="ro")
def test_a_read_only_dev_shm(release, capfd):
    assert ortrocm.memory_info().free == 16 * GIB
    assert capfd.readouterr() == ("", "")


@each_release()
@pytest.mark.parametrize("damage", ["missing", "empty", "unreadable", "above total"])
def test_a_bad_counter_is_never_read_as_nothing_used(release, damage):
    counter = card_file("mem_info_vram_used")
    counter.write_text(f"{17 * GIB}\n" if damage == "above total" else "")
    if damage == "missing":
        counter.unlink()
    if damage == "unreadable":
        counter.chmod(0)
    with pytest.raises(ortrocm.ProbeError, match="rocm_smi: "):
        ortrocm.memory_info()


@each_release()
def test_a_total_of_minus_one(release):
    card_file("mem_info_vram_total").write_text("-1\n")
    info = ortrocm.memory_info()
    assert (info.source, info.total) == ("sysfs", 16 * GIB)


@each_release("headless_radeon")
def test_a_lone_gpu_numbered_card1(release):
    assert ortrocm.memory_info().total == 16 * GIB


@each_release("eight_instincts")
def test_forking_while_another_thread_starts_it(release):
    thread = threading.Thread(target=ortrocm.memory_info, kwargs={"source": "rocm_smi"})
    thread.start()
    totals = {in_forked_child(ortrocm.memory_info).total for _ in range(10)}
    thread.join()
    assert totals == {192 * GIB}
    assert ortrocm.memory_info().source == "rocm_smi"
