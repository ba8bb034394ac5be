"""device="auto"."""

import collections

import pytest

import ortrocm
from ortrocm.sizes import GIB
from tests.models import chain, rows
from tests.sharing.workers import Worker, started_together
from tests.support import CPU, amd_builds, builds, card_file, host, on


def placed(**arguments):
    worker = Worker(device="auto", **arguments)
    plan = worker.outcome()
    worker.kill()
    return plan.device.index


@amd_builds
@pytest.mark.parametrize("_", [on("eight_instincts", 0), on("partitioned_mi300_one_address", 0)])
def test_sixteen_processes_released_together_land_two_on_each(_, driver):
    for limit in (None, "45%", "100%"):
        before = [gpu.gemms for gpu in driver.gpus]
        workers, _ = started_together(16, device="auto", memory_limit=limit, run=1)
        assert [gpu.gemms - n for gpu, n in zip(driver.gpus, before, strict=True)] == [2] * 8
        for worker in workers:
            worker.kill()


@builds("rocm")
@host("four_shuffled")
def test_the_choice_follows_free_memory(driver):
    assert placed() == 3
    driver.occupy(3, graphics=10 * GIB)
    assert placed() == 2
    driver.occupy(3, compute=23 * GIB)
    _, plans = started_together(9, device="auto")
    assert collections.Counter(plan.device.index for plan in plans) == {0: 2, 1: 3, 2: 4}


@builds("rocm")
@host("two_radeons")
def test_a_gpu_where_it_fits_comes_before_an_idle_one(driver):
    driver.occupy(1, compute=6 * GIB)
    assert Worker(device=0).outcome().device.index == 0
    assert (placed(memory_limit="2GiB"), placed(memory_limit="12GiB")) == (1, 0)


@builds("rocm")
@host("igpu_and_radeon")
def test_discrete_comes_first_even_when_it_is_fuller(driver):
    driver.occupy(1, compute=15 * GIB)
    assert placed() == 1
    assert placed(env={"HIP_VISIBLE_DEVICES": "0"}) == 0


@amd_builds
@host("four_instincts", env={"ORTROCM_DEVICE": " 'Auto' "})
def test_a_process_keeps_its_sessions_together_while_they_fit(driver):
    driver.occupy(0, compute=GIB)
    sessions = [ortrocm.InferenceSession(chain(), memory_limit="40%") for _ in range(2)]
    for session in sessions:
        session.run(None, rows())
    assert [gpu.gemms for gpu in driver.gpus[:4]] == [0, 2, 0, 0]
    assert [bool(gpu.peak) for gpu in driver.gpus[:4]] == [False, True, False, False]
    assert ortrocm.InferenceSession(chain(), memory_limit="40%").plan.device.index == 2


@builds("rocm")
@host("two_radeons")
def test_a_gpu_that_cannot_be_read_comes_last():
    card_file("mem_info_vram_used", 0).unlink()
    assert placed() == 1


@builds("rocm")
@host("wsl2")
def test_without_sysfs_hip_is_asked():
    session = ortrocm.InferenceSession(chain(), device="auto", memory_limit="25%", reserve=True)
    assert session.plan.limit == 4 * GIB


@builds("rocm", "cpu")
@host("no_gpu")
def test_with_no_gpu_it_is_the_usual_warning():
    with pytest.warns(ortrocm.CpuFallbackWarning):
        session = ortrocm.InferenceSession(chain(), device="auto", memory_limit=0.5, reserve=True)
    assert session.plan.provider == CPU
