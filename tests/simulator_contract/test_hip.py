"""What the stand-in HIP and AMD's must agree on, so that they cannot drift apart."""

import ctypes
import random
import subprocess
import sys

import numpy as np

from tests.simulator import launch
from tests.simulator.clients import call, create, hip
from tests.simulator.driver import Driver
from tests.simulator.hosts import GIB, MIB
from tests.support import host, python

from .gpu import (
    TO_DEVICE,
    TO_HOST,
    copy_later,
    free,
    free_memory,
    malloc,
    new_stream,
    on_both_hips,
    pinned,
    square_later,
)

KIB = 1024
INVALID_VALUE, OUT_OF_MEMORY = 1, 2


def try_malloc(size):
    return hip().hipMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(size))


@on_both_hips
def test_the_first_queue_takes_142_mib_for_good(real_hip, driver):
    assert (free_memory(), driver.gpu.held) == (16 * GIB, 0)
    free(malloc(4 * MIB))
    assert driver.gpu.held == 0
    for stream in [new_stream(), new_stream()]:
        call("hipStreamDestroy", stream)
    assert free_memory() == 16 * GIB - 142 * MIB
    assert 140 * MIB < driver.gpu.held <= 142 * MIB


@on_both_hips
def test_a_nearly_full_gpu_is_spared_the_scratch(real_hip, driver):
    driver.occupy(compute=15 * GIB)
    new_stream()
    assert free_memory() == GIB - 2 * MIB


@on_both_hips
def test_a_large_request_is_rounded_up_and_its_tail_is_never_used(real_hip, driver):
    large = malloc(2 * MIB + 1)
    assert driver.gpu.held == 4 * MIB
    malloc(1)
    assert driver.gpu.held == 6 * MIB
    free(large)
    assert (driver.gpu.held, driver.gpu.peak) == (2 * MIB, 6 * MIB)


@on_both_hips
def test_small_requests_share_a_block_by_pages_and_take_the_best_hole(real_hip, driver):
    a, b, c, d, e = (malloc(size) for size in (16 * KIB, 1, 8 * KIB, 4 * KIB + 1, 1))
    assert [pointer - a for pointer in (b, c, d, e)] == [16 * KIB, 20 * KIB, 28 * KIB, 36 * KIB]
    free(a)
    free(c)
    assert malloc(5 * KIB) == c
    free(b)
    assert malloc(20 * KIB) == a
    assert driver.gpu.held == 2 * MIB


@on_both_hips
def test_emptied_blocks_are_cached_and_count_as_free(real_hip, driver):
    held = []
    for pointer in [malloc(2 * MIB) for _ in range(6)]:
        free(pointer)
        held.append(driver.gpu.held // MIB)
    assert held == [12, 12, 12, 12, 6, 2]
    assert free_memory() == 16 * GIB
    malloc(MIB)
    assert driver.gpu.held == 2 * MIB


@on_both_hips
def test_a_refusal_drops_the_cache_first(real_hip, driver):
    driver.occupy(compute=16 * GIB - 8 * MIB)
    free(malloc(MIB))
    malloc(8 * MIB)
    assert driver.gpu.held == 8 * MIB
    assert try_malloc(1) == hip().hipGetLastError() == OUT_OF_MEMORY
    assert hip().hipGetLastError() == 0


@on_both_hips
def test_odd_requests(real_hip, driver):
    assert malloc(0) is None
    assert try_malloc(17 * GIB) == try_malloc(2**64 - 1) == OUT_OF_MEMORY
    assert hip().hipFree(None) == 0
    pointer = malloc(4 * MIB)
    free(pointer)
    assert hip().hipFree(ctypes.c_void_p(pointer)) == INVALID_VALUE
    free(create("hipHostMalloc", MIB, 0))
    assert driver.gpu.held == 0


@on_both_hips
def test_streams_follow_events_and_a_blocking_copy_waits(real_hip, driver):
    driver.late_streams = not real_hip
    first, second, event = new_stream(), new_stream(), create("hipEventCreate")
    assert first != second
    x, y, answer = malloc(4), malloc(4), np.zeros(1, np.float32)
    copy_later(x, pinned(3), first, TO_DEVICE)
    square_later(y, x, first)
    call("hipEventRecord", event, first)
    call("hipStreamWaitEvent", second, event, 0)
    copy_later(answer, y, second, TO_HOST)  # the array is pageable
    assert answer == 9


def trace_of_random_requests():
    """After each of 3,000 calls: what the kernel driver has handed out, and what HIP calls free."""
    gpu, draw, live = Driver.attach().gpu, random.Random(0), []
    for step in range(3000):
        if live and draw.random() < (0.7 if step // 300 % 2 else 0.35):
            free(live.pop(draw.randrange(len(live))))
        else:
            live.append(malloc(draw.choice([2 * MIB, int(2 ** draw.uniform(12, 23))])))
        print(gpu.held, free_memory())


def test_random_requests_take_the_same_memory_on_both():
    code = f"import {__name__} as test; test.trace_of_random_requests()"
    stand_in, real = (output_on_host(code, real_hip=real_hip) for real_hip in (False, True))
    assert len(set(real)) > 100
    assert stand_in == real


def output_on_host(code, **options):
    with launch.simulated("radeon", [sys.executable, "-c", code], **options) as process:
        return subprocess.check_output(**process, text=True).splitlines()


@host("radeon")
def test_the_stand_in_tells_its_own_memory_apart_and_counts_calls(driver):
    new_stream()
    small, large = malloc(1), malloc(3 * MIB)
    free(small)
    gpu = driver.gpu
    assert (gpu.hip_own, gpu.hip_cached, gpu.allocated) == (142 * MIB, 2 * MIB, 4 * MIB)
    free(large)
    assert (gpu.allocated, gpu.allocated_peak, gpu.allocations, gpu.frees) == (0, 6 * MIB, 2, 2)


@host("radeon")
def test_a_dead_process_holds_nothing(driver):
    python("from tests.simulator_contract.gpu import *; new_stream(); free(malloc(1))")
    assert driver.gpu.held == 144 * MIB
    assert free_memory() == 16 * GIB
    assert (driver.gpu.held, driver.gpu.hip_own, driver.gpu.hip_cached) == (0, 0, 0)
