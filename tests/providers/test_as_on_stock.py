"""A session lands where stock's would, and keeps its booking."""

import copy

import onnxruntime
import pytest
from onnxruntime.capi import _pybind_state

import ortrocm
from tests.differential.models import shifting
from tests.runs import assert_shifted, numbers, options_with, run
from tests.simulator.hosts import GIB, MIB
from tests.support import AMD, CPU, MIGRAPHX, amd_builds, builds, host

SMALL = numbers(0.001)

pytestmark = pytest.mark.usefixtures("under_stress")


def assert_runs_on_the_gpu(session, driver):
    driver.gpu.gemms = 0
    assert_shifted(run(session, SMALL), SMALL, 1)
    assert session.get_providers()[0] == AMD
    assert driver.gpu.gemms


@amd_builds
@host("igpu_and_radeon")
@pytest.mark.parametrize("arenas", ["gpu:0", "cpu:0;gpu:0", "gpu:1"])
def test_the_programs_own_shrink_option_trims_the_sessions_gpu(arenas, driver):
    session, x = ortrocm.InferenceSession(shifting(1)), numbers(16)
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", arenas)
    run(session, x)
    cached = driver.allocated[1]
    for _ in range(2):
        assert_shifted(run(session, x, options), x, 1)
        assert driver.allocated[1] <= cached - 16 * MIB
    assert driver.held[0] == 0


@builds("migraphx")  # the ROCm wheel's Python has no global thread pools
@host("radeon")
def test_global_thread_pools(driver):
    onnxruntime.set_global_thread_pool_sizes(2, 1)
    options = options_with(use_per_session_threads=False)
    session = ortrocm.InferenceSession(shifting(1), options, memory_limit="1GiB")
    assert_runs_on_the_gpu(session, driver)
    assert session.plan.enforced


@builds("migraphx")
@host("radeon")
def test_a_wheel_that_checks_options_before_it_loads_migraphx(driver, monkeypatch):
    """Releases up to 1.22 do that, in onnxruntime_pybind_state.cc. This emulates them."""
    initialize = _pybind_state.InferenceSession.initialize_session

    def check_first(native, providers, provider_options, *arguments):
        options = dict(zip(providers, provider_options, strict=False)).get(MIGRAPHX, {})
        for name in options:
            if name != "device_id" and not name.startswith("migraphx_"):
                raise RuntimeError(f"Invalid MIGraphX EP option: {name}")
        initialize(native, providers, provider_options, *arguments)

    monkeypatch.setattr(_pybind_state.InferenceSession, "initialize_session", check_first)
    assert_runs_on_the_gpu(ortrocm.InferenceSession(shifting(1)), driver)


@amd_builds
@host("radeon")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("others", [[], [CPU], [AMD]], ids=["alone", "cpu", "gpu"])
def test_set_providers_with_an_unknown_name_raises(others, driver):
    errors = []
    for library in (onnxruntime, ortrocm):
        session = library.InferenceSession(shifting(1), providers=[AMD])
        with pytest.raises(Exception, match="NoSuchExecutionProvider") as caught:
            session.set_providers(["NoSuchExecutionProvider", *others])
        errors.append(caught)
    assert errors[1].errisinstance(errors[0].type)
    assert_runs_on_the_gpu(session, driver)


@builds("migraphx", "cpu")  # the ROCm wheel's options take no providers
@host("radeon")
@pytest.mark.parametrize("how", ["policy", "attached"])
def test_asking_for_the_cpu_through_the_options_is_no_fallback(how, driver, recwarn):
    options = onnxruntime.SessionOptions()
    if how == "policy":
        policy = onnxruntime.OrtExecutionProviderDevicePolicy.PREFER_CPU
        options.set_provider_selection_policy(policy)
    else:
        cpus = [device for device in onnxruntime.get_ep_devices() if device.ep_name == CPU]
        options.add_provider_for_devices(cpus, {})
    session = ortrocm.InferenceSession(shifting(1), options)
    assert [warning.category for warning in recwarn] == []
    assert_shifted(run(session, SMALL), SMALL, 1)
    assert (session.get_providers(), driver.gpu.gemms) == ([CPU], 0)


def book_most_of_the_gpu():
    return ortrocm.InferenceSession(shifting(1), memory_limit="10GiB", reserve=True)


def assert_still_booked(session, driver):
    with pytest.raises(ortrocm.OutOfMemoryError):
        book_most_of_the_gpu()
    assert_runs_on_the_gpu(session, driver)
    session.close()
    book_most_of_the_gpu()


@amd_builds
@host("radeon")
def test_set_providers_keeps_the_booking(driver):
    session = book_most_of_the_gpu()
    driver.occupy(compute=12 * GIB)  # a booking that lapsed now could not be made again
    session.set_providers([AMD, CPU])
    driver.occupy(compute=0)
    assert_still_booked(session, driver)


@amd_builds
@host("radeon")
@pytest.mark.parametrize("end", ["closed", "dropped"])
def test_the_end_of_a_copy_keeps_the_booking(end, driver):
    session = book_most_of_the_gpu()
    twin = copy.copy(session)
    assert_runs_on_the_gpu(twin, driver)
    if end == "closed":
        twin.close()
    del twin
    assert_still_booked(session, driver)
