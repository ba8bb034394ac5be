"""Limits that hold, follow what is free, and count what the driver counts."""

import contextlib
import ctypes
import itertools
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import ortrocm
from tests.differential.models import shift_matrix, shifting
from tests.models import blank_rows, chain, mebibytes, model
from tests.runs import assert_shifted, leave_free, numbers, options_with, run, start_hip
from tests.simulator.build import stand_ins
from tests.simulator.hosts import GIB, MIB
from tests.support import AMD, ROCM, amd_builds, builds, host, in_threads

COUNTING_ERROR = 6 * MIB

pytestmark = pytest.mark.usefixtures("under_stress")


@amd_builds
@host("radeon")
@pytest.mark.parametrize("batch", ["batch", 4], ids=["dynamic", "static"])
def test_weights_over_the_limit_never_run_from_host_memory(batch, driver):
    driver.skip_arithmetic = 1
    weights_of_40_mib = chain(1024, 10, batch)
    with pytest.raises(ortrocm.OutOfMemoryError):
        ortrocm.InferenceSession(weights_of_40_mib, memory_limit="25MiB").run(
            None, blank_rows(4, 1024)
        )


@amd_builds
@host("radeon")
@pytest.mark.parametrize(("width", "layers"), [(768, 30), (520, 60)])
def test_weights_that_fit_the_drivers_blocks_badly_are_counted_and_packed(width, layers, driver):
    driver.skip_arithmetic = 1
    session = ortrocm.InferenceSession(chain(width, layers))
    session.run(None, blank_rows(1, width))
    taken = driver.gpu.allocated
    assert abs(session.memory_usage().held - taken) <= COUNTING_ERROR
    if AMD == ROCM:  # MIGraphX allocates each weight itself
        assert taken <= 1.15 * layers * 4 * width**2


@builds("rocm")
@host("radeon")
@pytest.mark.parametrize("size", [8, 100])
def test_the_handles_of_four_threads_stay_within_the_limit(size, driver):
    driver.skip_arithmetic, driver.handle_workspace, driver.gpu.gemm_us = 1, 32 * MIB, 50_000
    session = ortrocm.InferenceSession(chain(256), memory_limit="400MiB")
    in_threads(lambda _: [session.run(None, mebibytes(size)) for _ in range(2)], 4)
    assert driver.gpu.allocated_peak <= 400 * MIB
    assert abs(session.memory_usage().held - driver.gpu.allocated) <= COUNTING_ERROR


@amd_builds
@host("radeon")
@pytest.mark.parametrize("cause", ["limit", "full GPU"])
def test_no_room_for_a_handle_is_an_error_and_not_the_end(cause, driver):
    driver.handle_workspace = 32 * MIB
    start_hip()
    if cause == "full GPU":
        leave_free(driver, 24 * MIB)
    limit = "24MiB" if cause == "limit" else None
    with pytest.raises(ortrocm.OutOfMemoryError):
        run(ortrocm.InferenceSession(shifting(1), memory_limit=limit), numbers(0.1))
    driver.occupy(compute=0)
    assert_shifted(run(ortrocm.InferenceSession(shifting(1)), numbers(0.1)), numbers(0.1), 1)


@builds("rocm")
@host("radeon")
@pytest.mark.parametrize("name", ["libhipblaslt.so.0", "librocfft.so.0"])
def test_a_library_that_is_first_loaded_in_a_run_is_counted(name, driver, tmp_path):
    late, loader = tmp_path / name, tmp_path / "librocblas.so.0"
    shutil.copy(stand_ins() / "libframework.so", late)
    source = Path(__file__).with_name("late_loader.cpp")
    settings = [f'-DLIBRARY="{late}"', f"-DWORKSPACE={48 * MIB}"]
    subprocess.run(["c++", "-shared", "-fPIC", *settings, "-o", loader, source, "-ldl"], check=True)
    ctypes.CDLL(loader, ctypes.RTLD_GLOBAL)
    session = ortrocm.InferenceSession(shifting(1))
    run(session, numbers(0.1))
    taken = driver.gpu.allocated
    assert taken >= 48 * MIB
    assert abs(session.memory_usage().held - taken) <= COUNTING_ERROR


@amd_builds
@host("radeon")
@pytest.mark.parametrize("limit", [None, "4GiB", "50%"])
def test_a_session_made_on_a_full_gpu_uses_the_room_that_comes_later(limit, driver):
    driver.skip_arithmetic = 1
    start_hip()
    leave_free(driver, 256 * MIB)
    session = ortrocm.InferenceSession(chain(256), memory_limit=limit)
    with pytest.raises(ortrocm.OutOfMemoryError):
        session.run(None, mebibytes(200))
    driver.occupy(compute=0)
    assert session.run(None, mebibytes(200))[0].nbytes == 200 * MIB


@amd_builds
@host("four_shuffled")
@pytest.mark.parametrize("graphics_come", ["before", "after"])
def test_default_sessions_together_leave_the_desktop_its_memory(graphics_come, driver, tmp_path):
    driver.skip_arithmetic, graphics = 1, 3 * GIB // 2
    driver.occupy(graphics=graphics if graphics_come == "before" else 0)
    # A session that is being profiled is never unloaded for another.
    options = options_with(enable_profiling=True, profile_file_prefix=str(tmp_path / "profile"))
    sessions = [ortrocm.InferenceSession(chain(256), options, device=0) for _ in range(3)]
    driver.occupy(graphics=graphics)
    bindings, x = [], mebibytes(128)["x"]
    with contextlib.suppress(ortrocm.OutOfMemoryError):
        for session in itertools.cycle(sessions):
            bindings.append(session.io_binding())
            bindings[-1].bind_cpu_input("x", x)
    assert len(bindings) > 20
    assert 0 <= driver.gpu.total - graphics - driver.gpu.peak < x.nbytes


@builds("rocm")
@host("radeon")
@pytest.mark.parametrize("limit", [44, 50, 56])
def test_a_doubling_arena_that_fills_its_limit_runs_as_on_stock(limit):
    """A Gemm with a bias, as in GPT-2, takes a few bytes of ones from outside the arena."""
    width, layers = 1024, 9
    names = ["x", *(f"t{layer}" for layer in range(1, layers)), "y"]
    weights = [shift_matrix(f"w{layer}", layer, width) for layer in range(layers)]
    weights.append(numpy_helper.from_array(np.zeros(width, np.float32), "bias"))
    nodes = [
        helper.make_node("Gemm", [names[layer], f"w{layer}", "bias"], [names[layer + 1]])
        for layer in range(layers)
    ]
    gemms, x = model(nodes, ["rows", width], weights), numbers(1).reshape(-1, width)[:8]
    options = {"arena_extend_strategy": "kNextPowerOfTwo", "gpu_mem_limit": limit * MIB}
    for library in (onnxruntime, ortrocm):
        session = library.InferenceSession(gemms, providers=[(ROCM, options)])
        assert_shifted(run(session, x), x, sum(range(layers)))


@amd_builds
@host("radeon", env={"ORTROCM_MEMORY_LIMIT": "1GiB"})
@pytest.mark.parametrize("option", ["gpu_mem_limit", "migraphx_mem_limit"])
def test_a_limit_option_of_none_leaves_it_to_the_variable(option):
    as_pair = ortrocm.InferenceSession(chain(), providers=[(AMD, {option: None})])
    as_lists = ortrocm.InferenceSession(chain(), None, [AMD], [{option: None}])
    assert (as_pair.plan.limit, as_lists.plan.limit) == (GIB, GIB)
