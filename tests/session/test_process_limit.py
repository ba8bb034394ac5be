"""One budget for all of a process's sessions."""

import pytest

import ortrocm
from ortrocm.sizes import MIB
from tests.models import chain, mebibytes
from tests.support import amd_builds, builds, host


@amd_builds
@host("radeon", env={"ORTROCM_PROCESS_LIMIT": "12GiB"})
def test_bound_runs_with_room_to_spare_leave_one_another_alone(driver):
    driver.skip_arithmetic = 1
    sessions = [ortrocm.InferenceSession(chain(256, 3)) for _ in range(2)]
    counts = []
    for session in sessions * 10:
        binding = session.io_binding()
        binding.bind_cpu_input("x", mebibytes(4)["x"])
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        counts.append(driver.gpu.allocations)
    assert counts[-1] == counts[8]


@builds("rocm")
@host("radeon")
def test_lowering_it_trims_and_warns_if_that_is_not_enough(driver):
    driver.skip_arithmetic, driver.handle_workspace = 1, 0
    session = ortrocm.InferenceSession(chain(1024))
    session.run(None, {"x": mebibytes(100)["x"].reshape(-1, 1024)})
    ortrocm.set_process_limit("50MiB")
    assert driver.gpu.allocated < 50 * MIB
    with pytest.warns(RuntimeWarning, match="more than the new process limit"):
        ortrocm.set_process_limit("2MiB")
