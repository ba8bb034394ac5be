"""A pool behind a server: full GPUs, live sources, back-pressure and the end of the program."""

import concurrent.futures
import contextvars
import itertools
import queue
import sys
import threading
import time

import pytest

import ortrocm
from ortrocm.sizes import MIB
from tests.models import chain, mebibytes, model, rows
from tests.pool.test_pool import gemms, number_of, numbered
from tests.support import CPU, amd_builds, builds, host, python


def fill(driver, node):
    gpu = driver.gpus[node]
    driver.occupy(node, compute=gpu.total - gpu.held)


def serve_until_used(pool, driver, node, feed):
    before, deadline = gemms(driver)[node], time.monotonic() + 100
    while gemms(driver)[node] == before:
        assert time.monotonic() < deadline, f"GPU {node} has not come back"
        list(pool.map(None, [feed] * 8))
        time.sleep(0.05)


@amd_builds
@host("four_instincts")
def test_a_full_gpu_costs_no_request_and_comes_back(driver, tmp_path, caplog):
    driver.skip_arithmetic, driver.handle_workspace = 1, 0
    path, feed = tmp_path / "model.onnx", mebibytes(2)
    path.write_bytes(chain(256))
    fill(driver, 0)
    with ortrocm.SessionPool(path) as pool:
        path.unlink()
        path.write_bytes(model([], [1]))  # the GPU that joins later must not get this one
        fill(driver, 2)
        assert len(list(pool.map(None, itertools.repeat(feed, 200)))) == 200
        assert [bool(count) for count in gemms(driver)] == [False, True, False, True]
        assert sum(gemms(driver)) == 200
        assert [pool.get_inputs()[0].name, pool.get_outputs()[0].name] == ["x", "y"]

        for node in (1, 3):
            driver.occupy(node, graphics=driver.gpus[node].total - driver.gpus[node].held)
        with pytest.raises(ortrocm.OutOfMemoryError):
            pool.run(None, mebibytes(64))
        with pytest.raises(ortrocm.OutOfMemoryError):
            ortrocm.SessionPool(chain(256), memory_limit="1GiB", reserve=True)

        for node in range(4):
            driver.occupy(node)
        for node in range(4):
            serve_until_used(pool, driver, node, feed)
        held = pool.memory_usage().held
        assert pool.memory_usage().peak >= held == sum(driver.allocated)
        pool.trim()
        assert pool.memory_usage().held == sum(driver.allocated) <= held
        assert max(driver.allocated) <= 8 * MIB
    assert driver.allocated == [0] * 4
    assert "A GPU of the pool has refused" not in caplog.text


class Gate(list):
    """Output names that keep a run waiting until they are opened."""

    def __init__(self):
        super().__init__(["y"])
        self.entered, self.opened = threading.Event(), threading.Event()

    def __len__(self):
        self.entered.set()
        assert self.opened.wait(60)
        return 1


def cpu_pool(**arguments):
    return ortrocm.SessionPool(chain(), providers=[CPU], **arguments)


@builds("cpu")
def test_max_pending_makes_a_caller_wait_but_not_a_callback():
    gate, nested = Gate(), []
    with cpu_pool(max_pending=2) as pool, concurrent.futures.ThreadPoolExecutor() as callers:
        running = pool.submit(gate, rows())
        running.add_done_callback(lambda _: nested.append(pool.submit(None, numbered(9))))
        assert gate.entered.wait(60)
        queued = [pool.submit(None, numbered(n)) for n in range(2)]
        third = callers.submit(pool.submit, None, numbered(2))
        assert concurrent.futures.wait([third], 0.2).not_done
        gate.opened.set()
        futures = [*queued, third.result(60), *nested]
        assert [number_of(future.result(60)) for future in futures] == [0, 1, 2, 9]

        gate = Gate()
        for names in (gate, None, None):
            pool.submit(names, rows())
        waiting = callers.submit(pool.submit, None, rows())
        assert concurrent.futures.wait([waiting], 0.2).not_done
        callers.submit(pool.close)
        assert "closed" in str(waiting.exception(60))
        gate.opened.set()


@pytest.mark.parametrize("value", [0, -1, 1.5, "4", True])
def test_a_bad_max_pending(value):
    with pytest.raises((TypeError, ValueError), match="max_pending"):
        cpu_pool(max_pending=value)


@builds("cpu")
def test_map_yields_a_result_while_its_source_waits():
    live, scale = queue.SimpleQueue(), contextvars.ContextVar("scale")
    scale.set(10)

    def feeds():
        while (number := live.get(timeout=30)) is not None:
            yield numbered(number * scale.get())

    with cpu_pool(max_pending=1) as pool:
        results = pool.map(None, feeds())
        for number in range(20):
            live.put(number)
            assert number_of(next(results)) == 10 * number
        live.put(None)
        assert list(results) == []


@builds("cpu")
def test_a_callback_that_exits_does_not_end_the_pool(caplog):
    gate = Gate()
    with cpu_pool() as pool:
        pool.submit(gate, rows()).add_done_callback(lambda _: sys.exit())
        gate.opened.set()
        assert number_of(pool.submit(None, numbered(3)).result(60)) == 3
    assert "SystemExit" in caplog.text


@builds("cpu")
def test_at_exit_a_run_gives_its_result_or_says_closed():
    code = """if True:
        import atexit
        def run():
            try:
                print(pool.run(None, rows())[0].shape)
            except ortrocm.OrtRocmError as error:
                print(error)
        atexit.register(run)
        import ortrocm
        from tests.models import chain, rows
        pool = ortrocm.SessionPool(chain(), providers=["CPUExecutionProvider"])
        atexit.register(run)
    """
    assert python(code).splitlines() == ["(4, 8)", "This pool is closed. Make a new one."]
