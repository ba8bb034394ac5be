"""run_async behaves as stock's does."""

import queue

import numpy as np
import pytest

import ortrocm
from tests.differential.models import shifting
from tests.runs import assert_shifted, numbers, options_with
from tests.simulator.driver import HELD
from tests.support import amd_builds, host

pytestmark = [amd_builds, host("two_radeons"), pytest.mark.usefixtures("under_stress")]
FEED = {"x": numbers(0.001)}


def serving(device=0):
    """With these options stock serves run_async on one thread of the session's own."""
    options = options_with(intra_op_num_threads=2)
    return ortrocm.InferenceSession(shifting(1), options, device=device)


def replying_to(replies):
    return lambda outputs, data, problem: replies.put((data, problem or outputs[0]))


@pytest.mark.parametrize("layout", ["strided", "transposed", "lists"])
def test_an_input_that_stock_copies_at_once_can_be_reused(layout, driver):
    driver.gpu.gemm_us = 2000
    session, replies = serving(), queue.SimpleQueue()
    x = {
        "strided": np.zeros((4, 32), np.float32)[:, ::2],
        "transposed": np.zeros((16, 4), np.float32).T,
        "lists": [[0.0] * 16 for _ in range(4)],
    }[layout]
    for request in range(50):
        for row in x:
            row[:] = [float(request)] * 16
        session.run_async(None, {"x": x}, replying_to(replies), request)
    answers = [replies.get() for _ in range(50)]
    assert [request for request, y in answers if not np.all(y == request)] == []


def test_a_callback_may_wait_for_another_sessions_callback():
    first, second, replies = serving(), serving(), queue.SimpleQueue()

    def pass_on(outputs, data, problem):
        inner = queue.SimpleQueue()
        second.run_async(None, {"x": outputs[0]}, replying_to(inner), data)
        replies.put(inner.get())

    for request in range(50):
        first.run_async(None, FEED, pass_on, request)
    for _ in range(50):
        assert_shifted(replies.get()[1], FEED["x"], 2)


def test_a_backlog_on_one_gpu_does_not_delay_another(driver):
    busy, other, replies = serving(0), serving(1), queue.SimpleQueue()
    driver.gpu.gemm_us = HELD
    for _ in range(100):
        busy.run_async(None, FEED, replying_to(replies), "busy")
    other.run_async(None, FEED, replying_to(replies), "other")
    assert replies.get()[0] == "other"
    driver.gpu.gemm_us = 0
    assert [replies.get()[0] for _ in range(100)] == ["busy"] * 100


def test_replies_come_in_the_order_of_the_requests():
    session, replies = serving(), queue.SimpleQueue()
    feeds = [{"x": numbers(4)}, FEED, FEED] * 8
    for request, feed in enumerate(feeds):
        session.run_async(None, feed, replying_to(replies), request)
    assert [replies.get()[0] for _ in feeds] == list(range(len(feeds)))
