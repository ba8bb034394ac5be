"""Giving memory back, and forking."""

import concurrent.futures
import gc
import os
import signal
import time
from pathlib import Path

import onnxruntime
import pytest

import ortrocm
from ortrocm.loading import unloading
from ortrocm.sizes import MIB
from tests.models import chain, mebibytes, rows
from tests.support import (
    AMD,
    CPU,
    ROCM,
    amd_builds,
    builds,
    host,
    in_forked_child,
    in_threads,
    open_descriptors,
    python,
    sanitized,
    with_and_without_guard,
)


@amd_builds
@with_and_without_guard
def test_trim_gives_the_cache_back(guarded, driver):
    driver.skip_arithmetic = 1
    session = ortrocm.InferenceSession(chain(256))
    session.run(None, mebibytes(64))
    held = driver.gpu.allocated
    session.trim()
    assert driver.gpu.allocated <= held - 128 * MIB
    session.run(None, mebibytes(64))


@amd_builds
@with_and_without_guard
@sanitized
def test_close_gives_all_back_whatever_the_caller_kept(guarded, driver):
    with ortrocm.InferenceSession(chain()) as session:
        inputs, *_kept = (
            session.get_inputs(),
            session.get_modelmeta(),
            session.get_session_options(),
        )
        binding = session.io_binding()
        binding.bind_cpu_input("x", rows()["x"])
        session.run(None, rows())
    assert driver.gpu.allocated == 0
    session.close()
    assert inputs[0].name == "x"
    for use in (session.trim, session.io_binding, session.set_providers, binding.get_outputs):
        with pytest.raises(ortrocm.OrtRocmError, match="closed"):
            use()
    with pytest.raises(ortrocm.OrtRocmError, match="closed"):
        session.run(None, rows())


@builds("cpu")
def test_a_cpu_session_closes_too():
    session = ortrocm.InferenceSession(chain(), providers=[CPU])
    session.close()
    session.close()
    with pytest.raises(ortrocm.OrtRocmError, match="closed"):
        session.run(None, rows())


@amd_builds
@host("radeon")
def test_a_stock_binding_that_has_never_run_closes_with_the_session(driver):
    session = ortrocm.InferenceSession(chain())
    binding = onnxruntime.IOBinding(session)
    binding.bind_cpu_input("x", rows()["x"])
    assert session.memory_usage().held == driver.gpu.allocated > 0
    session.close()
    assert session.memory_usage().held == driver.gpu.allocated == 0


@amd_builds
@host("radeon")
def test_a_stock_binding_that_has_been_run_closes_with_the_session(driver):
    with ortrocm.InferenceSession(chain()) as session:
        binding = onnxruntime.IOBinding(session)
        binding.bind_cpu_input("x", rows()["x"])
        binding.bind_output("y")
        session.run_with_iobinding(binding)
    assert driver.gpu.allocated == 0
    with pytest.raises(ortrocm.OrtRocmError, match="closed"):
        binding.bind_cpu_input("x", rows()["x"])


@amd_builds
@host("radeon")
def test_deleting_a_session_frees_it_without_the_garbage_collector(driver):
    gc.disable()
    ortrocm.InferenceSession(chain()).run(None, rows())
    assert (driver.gpu.allocated, driver.gpu.gemms) == (0, 1)


@amd_builds
@host("radeon")
def test_close_waits_for_a_running_call(driver):
    session = ortrocm.InferenceSession(chain())
    driver.gpu.gemm_us = 300_000
    with concurrent.futures.ThreadPoolExecutor() as pool:
        running = pool.submit(session.run, None, rows())
        while not driver.gpu.gemms:
            time.sleep(0.001)
        session.close()
        assert driver.gpu.allocated == 0
        assert running.result()[0].shape == (4, 8)


@amd_builds
@host("radeon")
def test_close_from_a_signal_handler_during_a_run(driver):
    session = ortrocm.InferenceSession(chain())
    session.run(None, rows())
    driver.gpu.gemm_us = 300_000
    signal.signal(signal.SIGALRM, lambda *_: session.close())
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    with pytest.raises(ortrocm.OrtRocmError, match="closed"):
        [session.run(None, rows()) for _ in range(5)]
    assert driver.gpu.allocated == 0


@amd_builds
@host("radeon")
def test_a_forked_child_gets_a_clear_error_and_never_calls_hip(driver):
    session, cpu = (ortrocm.InferenceSession(chain(), providers=[p]) for p in (AMD, CPU))
    binding = session.io_binding()
    for use in (
        lambda: session.run(None, rows()),
        lambda: session.run_with_iobinding(binding),
        lambda: ortrocm.InferenceSession(chain()),
        session.trim,
    ):
        error = in_forked_child(use)
        assert isinstance(error, ortrocm.ProviderError)
        assert "forkserver" in str(error)
    assert in_forked_child(lambda: (session.close(), gc.collect())[0]) is None
    assert in_forked_child(lambda: cpu.run(None, rows()))[0].shape == (4, 8)
    assert driver.calls_after_fork == 0
    session.run(None, rows())


@amd_builds
@host("radeon")
def test_a_server_may_list_devices_and_then_fork(driver):
    ortrocm.memory_info(ortrocm.devices()[0], source="sysfs")
    assert in_forked_child(lambda: ortrocm.InferenceSession(chain()).plan.provider) == AMD


@amd_builds
@host("radeon")
def test_exiting_with_open_sessions_makes_no_hip_call_late(driver):
    python("""if True:
        import os, sys, ortrocm
        from tests.models import chain, rows
        session = ortrocm.InferenceSession(chain())
        session.run(None, rows())
        if os.fork():
            sys.exit(os.wait()[1])
    """)
    assert driver.gpu.gemms == 1
    assert (driver.calls_at_exit, driver.calls_after_fork) == (0, 0)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


@amd_builds
@host("radeon")
def test_a_thousand_cycles_leak_nothing(driver, tmp_path, monkeypatch):
    """On MIGraphX, the file's program comes from the cache, and a child compiles that of bytes."""
    monkeypatch.setattr(unloading, "TRIM_AFTER", 0.1)  # Each timer lasts until it is due.
    onnxruntime.set_default_logger_severity(3)
    (path := tmp_path / "model.onnx").write_bytes(chain())

    def cycle(times):
        for number in range(times):
            with ortrocm.InferenceSession(path if number % 10 else chain()) as session:
                session.run(None, rows())
        return open_descriptors(), resident_bytes()

    before, midway, after = cycle(100), cycle(500), cycle(500)
    assert (driver.gpu.allocated, driver.bad_frees, after[0]) == (0, 0, before[0])
    # A leak shows in both halves. The heap may also take one step of 1 MiB, at any time.
    assert min(midway[1] - before[1], after[1] - midway[1]) < MIB


@amd_builds
@host("two_radeons")
@sanitized
def test_sixteen_threads_create_run_trim_and_close(driver):
    ortrocm.set_process_limit("48MiB")
    driver.skip_arithmetic = driver.mem_info_error = 1
    driver.handle_workspace = 0
    shared = ortrocm.InferenceSession(chain(256))

    def work(thread):
        completed = 0
        for step in range(6):
            try:
                with ortrocm.InferenceSession(chain(256), device=thread % 2) as session:
                    for runner in (session, shared):
                        runner.run(None, mebibytes(1 + step % 3))
                        runner.trim()
                completed += 1
            except ortrocm.OutOfMemoryError:
                pass
        return completed

    assert sum(in_threads(work, 16)) >= (48 if AMD == ROCM else 1)
    shared.close()
    assert (driver.allocated, driver.bad_frees, driver.host_spills) == ([0, 0], 0, 0)
    assert max(gpu.allocated_peak for gpu in driver.gpus) <= 48 * MIB


@amd_builds
@host("radeon")
@pytest.mark.parametrize("providers", [None, ["CPUExecutionProvider"]], ids=["gpu", "cpu"])
def test_close_waits_for_async_runs(providers):
    problems = []
    with ortrocm.InferenceSession(chain(256), providers=providers) as session:
        for _ in range(30):
            session.run_async(None, rows(64, 256), lambda *reply: problems.append(reply[2]), None)
    assert problems == [""] * 30


@amd_builds
@host("radeon")
def test_a_failed_set_providers_changes_nothing_although_the_file_has_gone(tmp_path, driver):
    path = tmp_path / "model.onnx"
    path.write_bytes(chain())
    with ortrocm.InferenceSession(path) as session:
        path.unlink()
        with pytest.raises(Exception, match="NO_SUCHFILE"):
            session.set_providers([AMD])
        assert (session.run(None, rows())[0] == rows()["x"]).all()
    assert driver.gpu.allocated == 0
