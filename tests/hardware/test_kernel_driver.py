"""AMD's real HIP on the simulated kernel driver: what the driver reports is what HIP was asked."""

import ctypes
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import pytest

import ortrocm
from ortrocm.hardware import libraries
from ortrocm.sizes import GIB, MIB
from tests.models import chain, mebibytes, rows
from tests.simulator import clients, parts
from tests.support import amd_builds, card_file, gpus, host, in_forked_child, on, python

INVALID_VALUE, OUT_OF_MEMORY = 1, 2
ANY_DIRECTION = 4


def allocate(size):
    pointer = c_void_p()
    assert clients.hip().hipMalloc(byref(pointer), c_size_t(size)) == 0
    return pointer.value


def release(address):
    assert clients.hip().hipFree(c_void_p(address)) == 0


def copy(to, source, size):
    status = clients.hip().hipMemcpy(c_void_p(to), c_void_p(source), c_size_t(size), ANY_DIRECTION)
    assert status == 0


def memory_query():
    free, total = c_size_t(), c_size_t()
    return clients.hip().hipMemGetInfo(byref(free), byref(total)), free.value, total.value


@host("two_radeons", real_hip=True)
def test_the_report_follows_each_allocation(driver):
    assert clients.hip().hipSetDevice(1) == 0
    (loaded,) = libraries.loaded(libraries.HIP)
    assert Path(loaded).resolve().is_relative_to(parts.hip())
    gpu = driver.gpus[1]
    before, count = driver.held, gpu.allocations

    # ROCr takes whole blocks of 2 MiB.
    taken = {512 * MIB: 512 * MIB, 2 * MIB + 1: 4 * MIB, 3 * GIB: 3 * GIB}
    addresses, expected = [], before[1]
    for asked, blocks in taken.items():
        addresses.append(allocate(asked))
        expected += blocks
        assert driver.held == [before[0], expected]
        assert int(card_file("mem_info_vram_used", 1).read_text()) == expected
        assert memory_query() == (0, pytest.approx(16 * GIB - expected, abs=2 * MIB), 16 * GIB)
    assert gpu.allocations == count + len(taken)

    for address in addresses:
        release(address)
    assert (driver.held, gpu.peak) == (before, expected)


@host("radeon", real_hip=True)
def test_other_programs_leave_less_and_give_it_back_when_they_end(driver):
    driver.occupy(compute=15 * GIB)
    assert memory_query()[1] == pytest.approx(GIB, abs=2 * MIB)
    assert clients.hip().hipMalloc(byref(c_void_p()), c_size_t(2 * GIB)) == OUT_OF_MEMORY
    driver.occupy()
    python(f"from {__name__} import allocate; allocate({15 * GIB})")
    assert driver.gpu.peak >= 15 * GIB
    allocate(2 * GIB)
    assert driver.gpu.held == pytest.approx(2 * GIB, abs=2 * MIB)


@pytest.mark.parametrize(
    "_",
    [
        on("radeon", 0, real_hip=True),
        on("apu", 0, real_hip=True),
        on("pod", 0, real_hip=True),
        # Without copy engines, ROCr runs kernels of its own.
        on("two_radeons", 0, real_hip=True, env={"HSA_ENABLE_SDMA": "0"}),
    ],
)
def test_copies_and_fills_move_the_right_bytes(_):
    random = np.random.default_rng(0)
    for size in (1, 13, 4096, 70_001, 3 * MIB + 5, 40 * MIB):
        for offset in (0, 3):
            sent = random.integers(256, size=size, dtype=np.uint8)
            first, second = allocate(size + offset), allocate(size)
            copy(first + offset, sent.ctypes.data, size)
            copy(second, first + offset, size)
            start, length = size // 3, size // 2
            assert clients.hip().hipMemset(c_void_p(second + start), 7, c_size_t(length)) == 0
            sent[start : start + length] = 7
            received = np.zeros(size + 1, np.uint8)
            copy(received.ctypes.data, second, size)
            assert received.tobytes() == sent.tobytes() + b"\0", (size, offset)
            release(first)
            release(second)


@pytest.mark.parametrize(
    "_", [on(name, 0, real_hip=True) for name in ("igpu_and_radeon", "partitioned_mi300")]
)
def test_hip_sees_the_gpus_that_the_host_describes(_):
    for ordinal, gpu in enumerate(gpus()):
        properties, address = ctypes.create_string_buffer(1472), ctypes.create_string_buffer(13)
        assert clients.hip().hipGetDevicePropertiesR0600(properties, ordinal) == 0
        assert clients.hip().hipDeviceGetPCIBusId(address, len(address), ordinal) == 0
        assert (properties.value.decode(), address.value.decode()) == (gpu.name, gpu.hip_address)
        assert gpu.arch.encode() in properties.raw
        info = ortrocm.memory_info(ordinal, source="hip")
        assert gpu.integrated or info.total == gpu.size


@host("radeon", real_hip=True)
def test_a_forked_child_has_no_gpu():
    assert memory_query()[0] == 0
    assert in_forked_child(memory_query)[0] == INVALID_VALUE


@host("radeon", real_hip=True, kfd="1.8")
def test_on_an_old_kernel_hip_allocates_but_only_rocm_smi_has_the_figures(driver):
    allocate(GIB)
    driver.occupy(compute=2 * GIB)
    assert memory_query()[0] == INVALID_VALUE
    info = ortrocm.memory_info()
    assert (info.source, info.used) == ("rocm_smi", driver.gpu.held + 2 * GIB)
    assert driver.gpu.held >= GIB


@amd_builds
@pytest.mark.parametrize(
    "source",
    [
        pytest.param("hip", marks=host("radeon", real_hip=True)),
        pytest.param("rocm_smi", marks=host("radeon", real_hip=True, kfd="1.8")),
    ],
)
def test_a_sessions_count_and_limit_hold_at_the_kernel_driver(source, driver):
    feed = rows(4, 256)
    with ortrocm.InferenceSession(chain(256)) as session:
        session.run(None, feed)  # HIP keeps what it takes for its first queue
    assert ortrocm.memory_info().source == source
    driver.gpu.reset_peaks()
    start = driver.gpu.held
    slack = 6 * MIB  # the tails of ROCr's blocks, and the emptied ones that it keeps
    with ortrocm.InferenceSession(chain(256), memory_limit="256MiB", pad=False) as session:
        session.run(None, mebibytes(20))
        assert driver.gpu.held - start == pytest.approx(session.memory_usage().held, abs=slack)
        with pytest.raises(ortrocm.OutOfMemoryError):
            session.run(None, mebibytes(200))
        np.testing.assert_array_equal(session.run(None, feed)[0], feed["x"])
    assert 40 * MIB <= driver.gpu.peak - start <= 256 * MIB + slack
    assert driver.gpu.held == pytest.approx(start, abs=slack)
