"""With `late_streams`, the stand-in HIP does queued work only when something waits for it."""

import ctypes

import numpy as np
import onnxruntime
import pytest

from tests.models import chain, rows
from tests.simulator.clients import call, create, hip
from tests.support import AMD, ROCM, amd_builds, host, in_threads

from .gpu import (
    TO_DEVICE,
    TO_HOST,
    WITHIN_DEVICE,
    copy_later,
    floats_at,
    free,
    malloc,
    new_stream,
    pinned,
    square_later,
)

pytestmark = host("radeon")


@pytest.fixture(autouse=True)
def late(driver):
    driver.late_streams = 1


def record(stream):
    event = create("hipEventCreate")
    call("hipEventRecord", event, stream)
    return event


def wait_through_another_stream(stream):
    other = new_stream()
    call("hipStreamWaitEvent", other, record(stream), 0)
    call("hipStreamSynchronize", other)


def poll(stream):
    while hip().hipStreamQuery(ctypes.c_void_p(stream)):
        pass


def is_done_by(action, flags=1):
    stream, target = new_stream(flags), malloc(4)
    copy_later(target, pinned(7), stream, TO_DEVICE)
    before = floats_at(target, 1)[0]
    action(stream)
    return (before, floats_at(target, 1)[0]) == (0, 7)


def test_what_waits_for_a_stream():
    assert is_done_by(lambda stream: call("hipStreamSynchronize", stream))
    assert is_done_by(lambda stream: call("hipStreamDestroy", stream))
    assert is_done_by(lambda stream: call("hipEventSynchronize", record(stream)))
    assert is_done_by(lambda stream: copy_later(np.zeros(1), malloc(4), stream, TO_HOST))
    assert is_done_by(lambda stream: copy_later(malloc(4), np.zeros(1), stream, TO_DEVICE))
    assert is_done_by(wait_through_another_stream)
    assert is_done_by(poll)
    assert is_done_by(lambda _: call("hipDeviceSynchronize"))
    assert is_done_by(lambda _: call("hipStreamSynchronize", None), flags=0)
    assert is_done_by(lambda _: call("hipHostFree", create("hipHostMalloc", 4, 0)))
    assert is_done_by(lambda _: free(malloc(4)))


def test_what_does_not():
    assert not is_done_by(lambda _: malloc(4))
    assert not is_done_by(lambda _: call("hipStreamSynchronize", new_stream()))
    assert not is_done_by(lambda _: call("hipStreamSynchronize", None))
    assert not is_done_by(lambda stream: call("hipStreamWaitEvent", None, record(stream), 0))
    assert not is_done_by(lambda stream: copy_later(pinned(0), malloc(4), stream, TO_HOST))
    assert not is_done_by(lambda stream: copy_later(malloc(4), malloc(4), stream, WITHIN_DEVICE))


def test_an_event_waits_only_for_what_came_before_it():
    stream, target = new_stream(), malloc(4)
    copy_later(target, pinned(7), stream, TO_DEVICE)
    event = record(stream)
    call("hipMemsetAsync", target, 0, 4, stream)
    call("hipEventSynchronize", event)
    assert floats_at(target, 1) == 7
    call("hipStreamSynchronize", stream)
    assert floats_at(target, 1) == 0


@pytest.mark.parametrize(("synchronised", "expected"), [(True, 9), (False, 25)])
def test_a_block_given_to_another_run_too_early_spoils_the_answer(synchronised, expected):
    ours, theirs, block, answer = new_stream(), new_stream(), malloc(4), malloc(4)
    copy_later(block, np.float32([3]), ours, TO_DEVICE)
    square_later(answer, block, ours)  # ONNX Runtime frees its input now, with the GEMM queued
    if synchronised:
        call("hipStreamSynchronize", ours)
    copy_later(block, np.float32([5]), theirs, TO_DEVICE)
    call("hipDeviceSynchronize")
    assert floats_at(answer, 1) == expected


@amd_builds
def test_stock_onnx_runtime_gives_right_answers(driver):
    session = onnxruntime.InferenceSession(chain(64, 6), providers=[AMD])

    def work(thread):
        for turn in range(60):
            x = rows(1 + (turn + thread) % 7, 64)["x"] + thread
            np.testing.assert_array_equal(session.run(None, {"x": x})[0], x)

    # On MIGraphX, threads with different shapes get each other's programs.
    in_threads(work, 4 if AMD == ROCM else 1)
