"""Threads, signals and forks: nothing hangs, and nothing crashes."""

import concurrent.futures
import contextlib
import ctypes
import os
import random
import signal
import subprocess
import sys
import threading
import time

import pytest

import ortrocm
from tests.differential.models import shifting
from tests.runs import assert_shifted, numbers, run, run_bound, wait_until
from tests.simulator.driver import STATE_FILE
from tests.simulator.hosts import MIB
from tests.support import AMD, amd_builds, builds, host, in_threads, python

pytestmark = [host("radeon"), pytest.mark.usefixtures("under_stress")]
SMALL = numbers(0.001)


def until_closed(function):
    with pytest.raises(ortrocm.OrtRocmError, match="closed"):  # noqa: PT012
        while True:
            function()


@amd_builds
def test_listing_libraries_in_python_while_another_thread_works():
    """threadpoolctl 3.6.0 does this: its callback waits for the GIL, holding the loader's lock."""
    session = ortrocm.InferenceSession(shifting(1))

    def work():
        for size in (0.01, 0.1, 1):
            run(session, numbers(size))
            run_bound(session, numbers(size))
        session.trim()
        with ortrocm.InferenceSession(shifting(2)) as other:
            run(other, SMALL)

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
    def visit(*_):
        time.sleep(0.002)
        return 1

    work()  # whatever is imported on first use
    with concurrent.futures.ThreadPoolExecutor() as threads:
        working = threads.submit(lambda: [work() for _ in range(3)])
        while not working.done():
            ctypes.CDLL(None).dl_iterate_phdr(visit, None)
            time.sleep(0.001)
    working.result()


@amd_builds
def test_closing_while_threads_make_and_use_bindings():
    sys.setswitchinterval(1e-6)
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        for _ in range(40):
            session = ortrocm.InferenceSession(shifting(1))
            calls = [session.io_binding] * 3 + [lambda s=session: run_bound(s, SMALL)]
            futures = [threads.submit(until_closed, call) for call in calls]
            time.sleep(0.002)
            session.close()
            for future in futures:
                future.result()


@builds("rocm")
@pytest.mark.parametrize("change", ["close", "set_providers"])
def test_a_run_that_is_short_of_memory_finishes_before_a_change(change, driver):
    x = numbers(16)
    ortrocm.set_process_limit("108MiB")
    idle, session = (
        ortrocm.InferenceSession(shifting(1)),
        ortrocm.InferenceSession(shifting(1, 2, 3)),
    )
    run(idle, numbers(32))  # what it caches leaves room for two of the three tensors below
    driver.gpu.gemms, driver.gpu.gemm_us = 0, 200_000
    with concurrent.futures.ThreadPoolExecutor() as threads:
        running = threads.submit(run, session, x)
        wait_until(lambda: driver.gpu.gemms)
        session.close() if change == "close" else session.set_providers([AMD])
    assert_shifted(running.result(), x, 6)
    driver.gpu.gemm_us, driver.skip_arithmetic = 0, 1
    if change == "set_providers":
        with pytest.raises(ortrocm.OutOfMemoryError):
            run(session, numbers(60))
    assert driver.gpu.allocated_peak <= 108 * MIB


@amd_builds
@pytest.mark.parametrize("call", [run, run_bound])
def test_a_caught_ctrl_c_leaves_nothing_locked(call):
    session = ortrocm.InferenceSession(shifting(1))
    call(session, SMALL)
    sys.unraisablehook = lambda _: None  # Python drops an interrupt that lands in a finalizer
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    delays = random.Random(0)
    for _ in range(3000):
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-5, 3e-4))
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                call(session, SMALL)
            time.sleep(0.001)  # in case it is still on its way

    def use(_):
        assert_shifted(call(session, SMALL), SMALL, 1)
        session.trim()
        session.close()

    in_threads(use, 1)


@amd_builds
def test_closing_in_a_sigterm_handler_stops_every_thread(driver):
    driver.gpu.gemm_us = 5000
    for _ in range(5):
        session = ortrocm.InferenceSession(shifting(1))
        signal.signal(signal.SIGTERM, lambda *_, s=session: s.close())
        with concurrent.futures.ThreadPoolExecutor() as threads:
            serve = (until_closed, lambda s=session: run(s, SMALL))
            others = [threads.submit(*serve) for _ in range(2)]
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGTERM)).start()
            until_closed(serve[1])
        for other in others:
            other.result()


@amd_builds
def test_forking_with_a_live_binding_while_another_thread_allocates(driver):
    session, x = ortrocm.InferenceSession(shifting(1)), numbers(8)
    binding = session.io_binding()
    binding.bind_cpu_input("x", SMALL)
    # The stand-in driver takes this lock in each allocation, so the run stays inside one.
    stall = ["flock", STATE_FILE, "sh", "-c", "echo; sleep 0.5"]
    with (
        subprocess.Popen(stall, stdout=subprocess.PIPE) as stalling,
        concurrent.futures.ThreadPoolExecutor() as threads,
    ):
        stalling.stdout.readline()
        running = threads.submit(run, session, x)
        time.sleep(0.2)
        if (child := os.fork()) == 0:
            os._exit(0)
    deadline = time.monotonic() + 5
    while not os.waitpid(child, os.WNOHANG)[0]:
        if time.monotonic() > deadline:
            os.kill(child, signal.SIGKILL)
            pytest.fail("the child hangs in fork()")
        time.sleep(0.01)
    assert_shifted(running.result(), x, 1)
    assert driver.calls_after_fork == 0


@amd_builds
@pytest.mark.parametrize("imported", ["early", "late"])
def test_the_first_session_after_the_main_thread_has_returned(imported):
    output = python(f"""if True:
        import faulthandler, queue, threading
        from tests.models import chain, rows
        {"import ortrocm" if imported == "early" else ""}
        faulthandler.dump_traceback_later(15, exit=True)

        def serve():
            threading.main_thread().join()
            import onnxruntime, ortrocm
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 2
            session = ortrocm.InferenceSession(chain(), options, require_gpu=True)
            feed, replies = rows(), queue.SimpleQueue()
            session.run_async(None, feed, lambda outputs, *_: replies.put(outputs), None)
            print(replies.get()[0].shape, session.run(None, feed)[0].shape)

        threading.Thread(target=serve).start()
    """)
    assert output == "(4, 8) (4, 8)\n"
