"""One budget for all of a process's sessions."""

import pytest

import ortrocm
from ortrocm.sharing.claim import folded
from ortrocm.sharing.holding import HIP_MEMORY
from ortrocm.sharing.ledger import current_claims
from ortrocm.sizes import GIB, MIB
from tests.models import chain, mebibytes
from tests.sharing.workers import Worker, claim_files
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


def booked():
    claims = current_claims()[0]
    by_gpu = ([c for c in claims if c.gpu == gpu] for gpu in {c.gpu for c in claims})
    return sorted(claim.booked for each in by_gpu for claim in folded(each) if claim.booked)


@amd_builds
@host("two_radeons", env={"ORTROCM_DEVICE": "auto", "ORTROCM_RESERVE": "1"})
def test_a_worker_books_once_for_all_its_models(driver, monkeypatch):
    driver.skip_arithmetic = 1
    neighbour = Worker(device=1, memory_limit="8GiB")
    neighbour.outcome()
    monkeypatch.setenv("ORTROCM_PROCESS_LIMIT", "8GiB")
    sessions = [ortrocm.InferenceSession(chain(256), memory_limit=m) for m in (None, "50%", "50%")]
    assert [session.plan.device.index for session in sessions] == [0, 0, 0]
    assert "process limit: 8 GiB for all sessions on this GPU, reserved" in str(sessions[2].plan)
    sessions[0].set_providers()
    sessions.pop().close()
    assert booked() == [8 * GIB] * 2

    sessions.append(ortrocm.InferenceSession(chain(), device=1, memory_limit="1GiB", reserve=True))
    assert booked() == [GIB, 8 * GIB, 8 * GIB]
    sessions.pop().close()
    ortrocm.set_process_limit("2GiB")
    sessions.append(ortrocm.InferenceSession(chain(), device=1))
    ortrocm.set_process_limit("3GiB")
    with pytest.raises(ortrocm.OutOfMemoryError, match="Lower the process limit"):
        ortrocm.set_process_limit("12GiB")  # the first GPU has room, and the second has not
    assert booked() == [3 * GIB, 3 * GIB, 8 * GIB]
    with pytest.raises(ortrocm.OutOfMemoryError, match="process limit: 3 GiB"):
        sessions[0].run(None, mebibytes(2048))
    ortrocm.set_process_limit("none")
    assert booked() == [8 * GIB]

    neighbour.kill()
    sessions.clear()
    sessions += [ortrocm.InferenceSession(chain(), device=0, memory_limit="40%") for _ in range(2)]
    with pytest.raises(ortrocm.OutOfMemoryError, match="To book once for all of them"):
        ortrocm.InferenceSession(chain(), device=0, memory_limit="40%")


@builds("rocm")
@host("radeon")
def test_all_of_a_booking_can_be_used_and_idle_models_make_way_in_it(driver):
    driver.skip_arithmetic, driver.handle_workspace = 1, 0
    ortrocm.set_process_limit(100 * MIB)
    sessions = [ortrocm.InferenceSession(chain(2048), reserve=True) for _ in range(2)]
    sessions.append(ortrocm.InferenceSession(chain(256), reserve=True))
    driver.occupy(compute=16 * GIB - HIP_MEMORY - 104 * MIB)  # it has taken the headroom
    sessions[2].run(None, mebibytes(48))
    assert [session.loaded for session in sessions] == [False, False, True]
    sessions.clear()
    assert not claim_files()


@amd_builds
@host("radeon")
@pytest.mark.parametrize("reserve", [False, True])
def test_auto_is_what_is_free(reserve, driver):
    driver.skip_arithmetic = 1
    driver.occupy(compute=10 * GIB)
    ortrocm.set_process_limit("auto")
    session = ortrocm.InferenceSession(chain(256), reserve=reserve)
    size = 6 * GIB - 512 * MIB - HIP_MEMORY
    assert "process limit: 5.36 GiB" in str(session.plan)
    assert booked() == [size] * reserve

    driver.occupy()
    with pytest.raises(ortrocm.OutOfMemoryError) as refusal:
        session.run(None, mebibytes(3000))
    assert refusal.value.limit == size
    session.run(None, mebibytes(1000))
    ortrocm.set_process_limit("auto")
    session.run(None, mebibytes(3000))
    assert booked() == [pytest.approx(size + 10 * GIB, abs=8 * MIB)] * reserve
