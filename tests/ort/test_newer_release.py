"""On an ONNX Runtime beyond the table, ortrocm keeps the GPU and uses no private layout."""

import ctypes
import sys

import numpy as np
import onnxruntime
import pytest

import ortrocm
from ortrocm import _native
from tests.models import chain, mebibytes, rows
from tests.simulator.build import stand_ins
from tests.simulator.plugin import stock
from tests.support import AMD, CPU, builds, host

pytestmark = [builds("migraphx", "plugin"), host("radeon")]


@pytest.fixture(autouse=True)
def newer(monkeypatch):
    """Each test has its own process, in which ortrocm has yet to read the version."""
    assert "ortrocm.ort.c_api" not in sys.modules
    monkeypatch.setattr(onnxruntime, "__version__", "1.99.0")
    for name in ("copy_options", "has_config_entry", "config_keys", "PoolAllocator", "SessionLog"):
        monkeypatch.setattr(_native, name, None, raising=False)
    monkeypatch.delattr(ctypes, "string_at")


def assert_runs_on_the_gpu(session, driver, *run_options):
    before = driver.gpu.gemms
    np.testing.assert_array_equal(session.run(None, rows(), *run_options)[0], rows()["x"])
    assert driver.gpu.gemms == before + 1


def test_the_arena_stays_and_the_plan_says_why(driver):
    session = ortrocm.InferenceSession(chain(), require_gpu=True)
    assert "allocator: onnxruntime, because" in str(session.plan)
    assert "tested with ONNX Runtime 1.17 to 1." in str(session.plan)
    assert "and this is 1.99.0" in str(session.plan)
    run_options = onnxruntime.RunOptions()
    run_options.add_run_config_entry("some.key", "1")
    assert_runs_on_the_gpu(session, driver, run_options)

    driver.skip_arithmetic = 1
    limited = ortrocm.InferenceSession(chain(256), memory_limit="100MiB")
    with pytest.raises(ortrocm.OutOfMemoryError):
        limited.run(None, mebibytes(100))
    assert limited.run(None, mebibytes(1))[0].shape == (1024, 256)


def test_the_callers_options_count_and_are_left_as_they_were(driver, tmp_path):
    options = onnxruntime.SessionOptions()
    options.add_free_dimension_override_by_name("batch", 4)
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = ortrocm.InferenceSession(chain(), options, require_gpu=True)
    assert session.get_inputs()[0].shape == [4, 8]
    assert_runs_on_the_gpu(session, driver)
    assert [session.end_profiling()] == list(map(str, tmp_path.iterdir()))
    assert (options.has_providers(), options.enable_profiling) == (False, True)


@builds("plugin")
def test_options_that_a_copy_would_rob_are_never_copied(driver):
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(stand_ins() / "libep_fail.so"))
    with pytest.warns(ortrocm.CpuFallbackWarning, match="custom operators of libep_fail.so"):
        assert ortrocm.InferenceSession(chain(), options).get_providers() == [CPU]
    assert_runs_on_the_gpu(ortrocm.InferenceSession(chain()), driver)

    for providers in (None, [AMD]):
        attached = ortrocm.InferenceSession(chain(), stock.attached(), providers)
        assert "not managed: the session options cannot be copied" in str(attached.plan)
        assert_runs_on_the_gpu(attached, driver)
