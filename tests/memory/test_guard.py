"""The guard between the providers and HIP."""

import contextlib
import ctypes
import threading

import onnxruntime
import pytest

import ortrocm
from ortrocm.hardware import libraries
from ortrocm.sizes import GIB, MIB
from tests.measure import inside
from tests.models import blank_rows, chain, mebibytes, rows
from tests.simulator import clients
from tests.simulator.build import stand_ins
from tests.support import (
    AMD,
    NO_GUARD,
    amd_builds,
    builds,
    host,
    in_forked_child,
    in_threads,
    sanitized,
)


@pytest.fixture(autouse=True)
def tensors_alone(driver):
    driver.skip_arithmetic, driver.handle_workspace = 1, 0


@amd_builds
@host("four_shuffled")
@pytest.mark.parametrize("fault", ["mem_info_error", "mem_info_free"])
@sanitized
def test_libraries_get_a_repaired_figure_for_their_current_device(fault, driver):
    setattr(driver, fault, 1 if fault == "mem_info_error" else 2**62)
    driver.occupy(3, compute=4 * GIB)
    miopen = clients.client("libMIOpen.so.1")
    session = ortrocm.InferenceSession(chain(256), device=1)
    session.run(None, mebibytes(1))
    clients.hip().hipSetDevice(3)
    assert miopen.client_free_memory() == 20 * GIB == ortrocm.memory_info(3).free
    assert clients.hip().hipPeekAtLastError() == 0


@builds("rocm")
@host("radeon", env=NO_GUARD)
def test_switched_off_it_hooks_nothing_and_rocm_still_runs(driver):
    driver.mem_info_error = 1
    session = ortrocm.InferenceSession(chain())
    assert clients.hip().hipPeekAtLastError() == 0
    session.run(None, rows())
    assert clients.client("libMIOpen.so.1").client_free_memory() == -1  # not repaired
    with pytest.raises(ortrocm.ProviderError, match="guard"):
        session.memory_usage()
    with pytest.warns(RuntimeWarning, match="ORTROCM_GUARD=0"):
        ortrocm.set_process_limit("1GiB")


@amd_builds
@host("radeon")
@sanitized
def test_the_limit_covers_memory_outside_the_arena_and_shows_as_free(driver):
    miopen = clients.client("libMIOpen.so.1")
    session = ortrocm.InferenceSession(chain(256), memory_limit="100MiB")
    session.run(None, rows(1, 256))
    free = inside(session, miopen.client_free_memory)
    session.trim()  # idle blocks count as free, since they would go back
    assert free == 100 * MIB - session.memory_usage().held
    refused = []
    with pytest.raises(ortrocm.OutOfMemoryError, match="request: 120 MiB"):
        inside(session, lambda: refused.append(miopen.client_allocate(120 * MIB)))
    assert driver.gpu.allocated_peak <= 100 * MIB
    miopen.client_release(*refused)
    workspace = inside(session, lambda: miopen.client_allocate(90 * MIB))
    assert session.memory_usage().held == driver.gpu.allocated > 90 * MIB
    with pytest.raises(ortrocm.OutOfMemoryError):
        session.run(None, mebibytes(8))
    miopen.client_release(workspace)
    session.run(None, mebibytes(8))
    assert session.plan.enforced


@builds("migraphx")
@host("radeon")
def test_a_shape_that_failed_to_compile_works_once_there_is_room(driver):
    session = ortrocm.InferenceSession(chain(256, 3))
    session.run(None, mebibytes(1))
    driver.occupy(compute=16 * GIB - driver.gpu.held - 70 * MIB)
    with pytest.raises(ortrocm.OutOfMemoryError, match="Failed to call function"):
        session.run(None, mebibytes(30))
    driver.occupy(compute=0)
    session.run(None, mebibytes(30))
    assert session.memory_usage().held == driver.gpu.allocated


@amd_builds
@host("radeon")
@sanitized
def test_other_allocations_are_never_refused_counted_or_capped(driver):
    ortrocm.set_process_limit("50MiB")
    framework, miopen = clients.client(), clients.client("libMIOpen.so.1")
    earlier = miopen.client_allocate(GIB)
    session = ortrocm.InferenceSession(chain(256), memory_limit="20MiB")
    session.run(None, rows(1, 256))
    usage = session.memory_usage()
    assert inside(session, lambda: framework.client_allocate(GIB))
    assert miopen.client_allocate(GIB)
    assert inside(session, framework.client_free_memory) == miopen.client_free_memory() > 12 * GIB
    assert inside(session, lambda: miopen.client_release(earlier)) == 0
    assert session.memory_usage() == usage
    assert driver.gpu.allocated == usage.held + 2 * GIB


@amd_builds
@host("radeon")
@pytest.mark.parametrize("order", ["framework first", "session first"])
@pytest.mark.parametrize("scope", ["RTLD_LOCAL", "RTLD_GLOBAL"])
def test_with_two_copies_of_hip_no_call_goes_to_the_other(order, scope, driver):
    def load():
        return clients.client("bundled/libMIOpen.so", getattr(ctypes, scope))

    def copies_called(action):
        before = list(driver.calls_by_copy)
        action()
        return [copy for copy in (0, 1) if driver.calls_by_copy[copy] > before[copy]]

    def use_session():
        sessions.append(ortrocm.InferenceSession(chain(256), memory_limit="100MiB"))
        sessions[-1].run(None, mebibytes(4))
        with pytest.raises(ortrocm.OutOfMemoryError):
            sessions[-1].run(None, mebibytes(200))
        assert sessions[-1].plan.enforced
        sessions[-1].close()

    sessions = []
    # The loader binds a provider to a global copy that came first; ortrocm must follow it.
    providers_copy = int((order, scope) == ("framework first", "RTLD_GLOBAL"))
    if order == "session first":
        use_session()
    bundled = load()
    assert copies_called(use_session) == [providers_copy]
    assert copies_called(lambda: bundled.client_release(bundled.client_allocate(GIB))) == [1]
    assert copies_called(bundled.client_free_memory) == [1]
    assert (driver.gpu.allocated, driver.bad_frees) == (0, 0)


@builds("migraphx")
@host("radeon")
def test_a_probe_before_any_session_loads_the_copy_that_the_provider_would():
    ortrocm.memory_info()
    assert libraries.loaded(libraries.HIP) == (f"{stand_ins()}/libamdhip64.so.7",)


@amd_builds
@host("radeon")
def test_it_takes_effect_after_a_stock_session_and_leaves_that_one_alone(driver):
    stock = onnxruntime.InferenceSession(chain(256), providers=[AMD])
    stock.run(None, mebibytes(1))
    session = ortrocm.InferenceSession(chain(256), memory_limit="100MiB")
    before = driver.gpu.allocated - session.memory_usage().held
    session.run(None, mebibytes(4))
    assert session.plan.enforced
    # HIP may put a small allocation in a page of the stock session's, which then counts as ours.
    assert session.memory_usage().held - (driver.gpu.allocated - before) in (0, 2 * MIB)
    assert session.memory_usage().held > 8 * MIB
    with pytest.raises(ortrocm.OutOfMemoryError):
        session.run(None, mebibytes(200))
    stock.run(None, mebibytes(200))


@amd_builds
@host("radeon")
@sanitized
def test_where_it_cannot_take_effect_the_plan_says_so():
    ctypes.CDLL(str(stand_ins() / "libinterposer.so"), ctypes.RTLD_GLOBAL)
    assert not ortrocm.InferenceSession(chain()).plan.enforced
    with pytest.warns(RuntimeWarning, match="guard cannot take effect.*LD_PRELOAD"):
        session = ortrocm.InferenceSession(chain(), memory_limit="1GiB")
    assert "not enforced" in str(session.plan)
    session.run(None, rows())


@amd_builds
@host("two_radeons")
@sanitized
def test_each_session_has_its_own_account_while_others_run(driver):
    limits = [40 * MIB, 400 * MIB]
    sessions = [
        ortrocm.InferenceSession(chain(256), device=n, memory_limit=limits[n]) for n in (0, 1)
    ]
    for gpu in driver.gpus:
        gpu.reset_peaks()

    def work(thread):
        for size in range(1, 30):
            with contextlib.suppress(ortrocm.OutOfMemoryError):
                sessions[thread % 2].run(None, mebibytes(size))

    in_threads(work, 6)
    for session, gpu, limit in zip(sessions, driver.gpus, limits, strict=False):
        usage = session.memory_usage()
        assert usage.held == gpu.allocated
        assert 20 * MIB < usage.peak <= gpu.allocated_peak <= limit


@amd_builds
@host("radeon")
def test_memory_usage_equals_what_the_driver_saw(driver):
    session = ortrocm.InferenceSession(chain(256, 3))
    for size in (4, 32, 8):
        session.run(None, mebibytes(size))
        session.trim()
        assert session.memory_usage() == ortrocm.MemoryUsage(
            driver.gpu.allocated, driver.gpu.allocated_peak
        )


@builds("rocm")
@host("radeon", env={"ORTROCM_PROCESS_LIMIT": "1400MiB"})
@pytest.mark.parametrize("method", ["run", "run_with_iobinding"])
def test_four_models_share_one_budget(method, driver):
    sessions = [ortrocm.InferenceSession(chain(2048, 10)) for _ in range(4)]
    assert driver.gpu.allocated == 4 * 160 * MIB
    feed = blank_rows(20_000, 2048)
    for session in sessions * 3:
        if method == "run":
            session.run(None, feed)
        else:
            binding = session.io_binding()
            binding.bind_cpu_input("x", feed["x"])
            binding.bind_output("y")
            session.run_with_iobinding(binding)
            del binding
    assert 1108 * MIB <= driver.gpu.allocated_peak <= 1400 * MIB


@amd_builds
@host("two_radeons")
def test_the_process_limit_is_per_gpu_and_applies_to_open_sessions(driver):
    sessions = [ortrocm.InferenceSession(chain(256), device=n) for n in (0, 1)]
    ortrocm.set_process_limit("1%")
    for session in sessions:
        session.run(None, mebibytes(50))
    assert sum(driver.allocated) > 164 * MIB
    with pytest.raises(ortrocm.OutOfMemoryError, match=r"process limit: 163\.84 MiB"):
        sessions[0].run(None, mebibytes(100))
    ortrocm.set_process_limit("none")
    sessions[0].run(None, mebibytes(100))


@amd_builds
@host("radeon")
def test_a_fork_never_leaves_its_lock_held(driver):
    miopen = clients.client("libMIOpen.so.1")
    session = ortrocm.InferenceSession(chain(256))
    session.run(None, rows(1, 256))
    driver.bare_allocations = 1
    done = threading.Event()

    def churn():
        while not done.is_set():
            miopen.client_churn(1000)

    thread = threading.Thread(target=inside, args=(session, churn))
    thread.start()
    try:
        assert [in_forked_child(lambda: miopen.client_release(None)) for _ in range(50)] == [0] * 50
    finally:
        done.set()
        thread.join()
        driver.bare_allocations = 0
