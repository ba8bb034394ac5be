"""SessionPool, and results that stay on their GPU."""

import concurrent.futures
import gc
import itertools
import json
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import ortrocm
from ortrocm.sizes import GIB
from tests.models import chain, rows
from tests.sharing.workers import claim_files
from tests.support import AMD, CPU, ROCM, amd_builds, builds, cli, host, in_forked_child, in_threads


def numbered(number):
    return {"x": np.full((1, 8), number, np.float32)}


def number_of(outputs):
    return outputs[0][0, 0]


def gemms(driver):
    return [gpu.gemms for gpu in driver.gpus[: driver.gpu_count]]


@amd_builds
@host("four_shuffled")
def test_results_keep_their_order_and_a_slow_gpu_gets_less(driver):
    for gpu, busy in zip(driver.gpus, (2000, 2000, 50_000, 2000), strict=False):
        gpu.gemm_us = busy
    with ortrocm.SessionPool(chain(), memory_limit="1GiB", reserve=True) as pool:
        assert len(claim_files()) == 4
        assert list(map(number_of, pool.map(None, map(numbered, range(200))))) == list(range(200))
        assert 0 < 3 * gemms(driver)[2] < min(gemms(driver)[:2])
        assert in_threads(lambda n: number_of(pool.run(["y"], numbered(n))), 8) == list(range(8))
    assert (driver.allocated, claim_files()) == ([0] * 4, [])
    pool.close()
    with pytest.raises(ortrocm.OrtRocmError, match="closed"):
        pool.run(None, rows())


@builds("rocm")
@host("igpu_and_radeon")
def test_it_takes_the_discrete_gpus_or_those_named(driver):
    with ortrocm.SessionPool(chain()):
        assert list(map(bool, driver.allocated)) == [False, True]
    with ortrocm.SessionPool(chain(), devices=["0000:c4:00.0", 1]):
        assert all(driver.allocated)
    with pytest.raises(ortrocm.NoDeviceError) as caught:
        ortrocm.SessionPool(chain(), devices=[0, 1, 2])
    assert driver.allocated == [0, 0], f"{caught.value!r} keeps memory"
    for arguments in ({"device": 0}, {"devices": "0,1"}, {"devices": []}):
        with pytest.raises((TypeError, ValueError), match="devices"):
            ortrocm.SessionPool(chain(), **arguments)


@builds("rocm")
@host("two_radeons")
def test_map_reads_lazily_and_stops_when_it_is_dropped(driver):
    counter = itertools.count()
    with ortrocm.SessionPool(chain()) as pool:
        results = pool.map(None, map(numbered, counter))
        assert next(counter) == 0
        assert [number_of(outputs) for outputs in itertools.islice(results, 5)] == [1, 2, 3, 4, 5]
        del results
    assert sum(gemms(driver)) < next(counter) <= 1 + 5 + 16


@builds("rocm")
@host("two_radeons")
def test_an_error_reaches_only_its_caller(driver):
    driver.handle_workspace = 0

    def feeds():
        yield from map(numbered, range(3))
        raise OSError("unreadable input")

    with ortrocm.SessionPool(chain(), memory_limit="8MiB") as pool:
        requests = [numbered(1), rows(1, 3), rows(500_000), numbered(2)]
        good, misshapen, large, later = (pool.submit(None, feed) for feed in requests)
        assert isinstance(misshapen.exception(), InvalidArgument)
        assert isinstance(large.exception(), ortrocm.OutOfMemoryError)
        assert (number_of(good.result()), number_of(later.result())) == (1, 2)
        results = []
        with pytest.raises(OSError, match="unreadable"):
            results.extend(pool.map(None, feeds()))
        assert len(results) == 3
        assert isinstance(in_forked_child(lambda: pool.run(None, rows())), ortrocm.ProviderError)


@builds("rocm")
@host("two_radeons")
def test_close_finishes_the_queue_and_an_exception_cancels_it(driver):
    driver.gpus[0].gemm_us = driver.gpus[1].gemm_us = 20_000
    with ortrocm.SessionPool(chain()) as pool:
        futures = [pool.submit(None, numbered(n)) for n in range(10)]
    assert [number_of(future.result(0)) for future in futures] == list(range(10))

    pool = ortrocm.SessionPool(chain())
    futures = [pool.submit(None, rows()) for _ in range(1000)]
    with pytest.raises(KeyboardInterrupt), pool:
        signal.raise_signal(signal.SIGINT)
    assert not concurrent.futures.wait(futures, 0).not_done
    assert futures[-1].cancelled()
    assert driver.allocated == [0, 0]


@builds("rocm")
@host("two_radeons")
def test_a_dropped_pool_does_its_work_and_then_frees_all(driver):
    gc.disable()
    driver.gpus[0].gemm_us = driver.gpus[1].gemm_us = 20_000
    pool = ortrocm.SessionPool(chain())
    futures = [pool.submit(None, numbered(n)) for n in range(6)]
    del pool
    assert number_of(futures[-1].result()) == 5
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        thread.join(10)
    assert driver.allocated == [0, 0]


@builds("rocm")
@host("two_radeons")
def test_ctrl_c_ends_a_program_with_a_long_queue(driver):
    driver.gpus[0].gemm_us = driver.gpus[1].gemm_us = 50_000
    code = """if True:
        import ortrocm
        from tests.models import chain, rows
        pool = ortrocm.SessionPool(chain(), memory_limit="1GiB", reserve=True)
        [pool.submit(None, rows()) for _ in range(10_000)][-1].result()
    """
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.DEVNULL) as program:
        while not sum(gemms(driver)) and program.poll() is None:
            time.sleep(0.01)
        program.send_signal(signal.SIGINT)
        assert program.wait(30) == -signal.SIGINT
    assert (driver.allocated, claim_files(), driver.calls_at_exit) == ([0, 0], [], 0)


@pytest.mark.parametrize(
    "_",
    [
        pytest.param(0, id="no GPU", marks=[host("no_gpu"), builds("rocm")]),
        pytest.param(0, id="no provider", marks=[host("two_radeons"), builds("cpu")]),
    ],
)
def test_on_the_cpu_it_is_one_session_and_one_warning(_):
    with pytest.warns(ortrocm.CpuFallbackWarning) as caught:
        pool = ortrocm.SessionPool(chain())
    with pool:
        assert number_of(pool.run(None, numbered(3))) == 3
        assert [worker.session.plan.provider for worker in pool._workers] == [CPU]
    assert len(caught) == 1


@builds("rocm")
@host("four_instincts")
def test_bench_on_all_gpus(driver):
    for gpu in driver.gpus:
        gpu.gemm_us = 5000
    report = json.loads(cli("bench", "--all-gpus", "--json", "--shape", "x=1x256").stdout)
    assert [gpu["runs"] + 1 for gpu in report["gpus"][1:]] == gemms(driver)[1:]
    assert report["runs"] == sum(gpu["runs"] for gpu in report["gpus"])
    assert report["scaling"] == report["runs_per_second"] / report["one_gpu_runs_per_second"]


@amd_builds
@host("four_shuffled")
def test_chained_sessions_pass_nothing_through_the_host(driver):
    driver.occupy(3, compute=20 * GIB)
    first, second = (ortrocm.InferenceSession(chain(256), device="auto") for _ in range(2))
    x = rows(1024, 256)["x"]
    driver.bytes_to_device = 0

    binding = first.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", "cuda", first.plan.device.index)
    first.run_with_iobinding(binding)
    (between,) = binding.get_outputs()
    assert driver.bytes_to_host == 0
    (y,) = second.run(None, {"x": between})

    # On MIGraphX, each model's first run uploads them in the compiling process and then here.
    weights = 0 if AMD == ROCM else 2 * 2 * 4 * 256**2
    assert (driver.bytes_to_device, driver.bytes_to_host) == (x.nbytes + weights, x.nbytes)
    assert gemms(driver) == [0, 0, 2, 0]
    assert [bool(held) for held in driver.allocated] == [False, False, True, False]
    np.testing.assert_array_equal(y, x)


@amd_builds
@host("two_radeons", env={"ORTROCM_DEVICE": "1"})
def test_reused_buffers_nested_waits_and_device_settings(caplog):
    def refilled(feed):
        for value in range(20):
            feed["x"].fill(value)
            yield feed

    with ortrocm.SessionPool(chain()) as pool:
        assert [y[0, 0] for (y,) in pool.map(None, refilled(rows()))] == list(range(20))

        class Names(list):  # it is looked at on the worker's thread, where callbacks run
            def __len__(self):
                return pool.run(None, rows())

        with pytest.raises(ortrocm.OrtRocmError, match="cannot wait for its own pool"):
            pool.run(Names(), rows())
    assert "ORTROCM_DEVICE does not apply to a pool" in caplog.text
