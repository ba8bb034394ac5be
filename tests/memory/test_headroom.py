"""The headroom holds back what is optional, and never what a run needs."""

import pytest

import ortrocm
from ortrocm.metrics import current_models
from tests.measure import inside
from tests.memory.test_footprint import calls_in
from tests.models import blank_rows, chain, mebibytes, rows
from tests.runs import leave_free, start_hip
from tests.simulator import clients
from tests.simulator.hosts import GIB, MIB
from tests.support import amd_builds, builds, host

WIDE = 2048  # a weight of 16 MiB


@pytest.fixture(autouse=True)
def tensors_alone(driver):
    driver.handle_workspace = 0


def unloads_and_shortages():
    return sum(model.row.unloads + model.row.shortages for model in current_models())


@amd_builds
@host("radeon")
@pytest.mark.parametrize("count", [1, 2])
def test_weights_that_reach_into_the_headroom_run_and_stay(count, driver):
    driver.skip_arithmetic = 1
    start_hip()
    leave_free(driver, 138 * MIB)
    sessions = [ortrocm.InferenceSession(chain(WIDE, 8 // count)) for _ in range(count)]
    for session in sessions * 2:
        session.run(None, blank_rows(1, WIDE))
    assert driver.gpu.allocated >= 128 * MIB
    assert unloads_and_shortages() == 0
    assert sessions[0].plan.limit == pytest.approx(138 * MIB, abs=2 * MIB)


@amd_builds
@host("wsl2")
def test_the_driver_decides_where_only_hip_gives_a_figure(driver):
    driver.skip_arithmetic, driver.mem_info_free = 1, 0
    first, second = (ortrocm.InferenceSession(chain(256)) for _ in range(2))
    assert "only HIP gives a figure, so the driver decides what fits" in str(first.plan)
    for session in (first, second):
        calls_in(driver, session, mebibytes(8), runs=3)
    assert calls_in(driver, second, mebibytes(8), runs=3) == 0
    assert unloads_and_shortages() == 0

    leave_free(driver, 50 * MIB)
    with pytest.raises(ortrocm.OutOfMemoryError, match="neither in use nor reserved"):
        second.run(None, mebibytes(100))


@amd_builds
@host("wsl2")
def test_an_idle_model_makes_way_once_the_driver_has_refused(driver):
    driver.skip_arithmetic = 1
    start_hip()
    leave_free(driver, 100 * MIB)
    sessions = []
    for _ in range(2):
        sessions.append(ortrocm.InferenceSession(chain(WIDE, 4)))
        sessions[-1].run(None, blank_rows(1, WIDE))
    assert [session.loaded for session in sessions] == [False, True]


@amd_builds
@host("radeon")
def test_a_low_figure_from_hip_does_not_beat_the_kernels(driver):
    """As under HIP_HIDDEN_FREE_MEM."""
    driver.mem_info_free = 0
    assert (ortrocm.InferenceSession(chain()).run(None, rows())[0] == rows()["x"]).all()


@builds("rocm")
@host("radeon")
def test_miopen_is_told_of_the_headroom_but_not_of_the_desktops_memory(driver):
    miopen = clients.client("libMIOpen.so.1")
    session = ortrocm.InferenceSession(chain(256))
    session.run(None, rows(1, 256))
    session.trim()
    driver.occupy(graphics=driver.gpu.total - driver.gpu.held - GIB)
    assert inside(session, miopen.client_free_memory) == GIB
