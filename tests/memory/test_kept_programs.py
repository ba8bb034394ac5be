"""How much MIGraphX's kept programs may hold, on the GPU and on the host."""

from pathlib import Path

import pytest

import ortrocm
from tests.compiling.support import UNSHARED, cost, saved
from tests.models import blank_rows, chain
from tests.runs import leave_free, start_hip
from tests.simulator.hosts import GIB, MIB
from tests.support import builds, host, python

pytestmark = builds("migraphx", "plugin")
WIDE, WEIGHT = 2048, 16 * MIB


@pytest.fixture(autouse=True)
def allocations_alone(driver):
    driver.skip_arithmetic, driver.handle_workspace = 1, 0


def run(session, batches, width=WIDE):
    return cost(lambda: [session.run(None, blank_rows(batch, width)) for batch in batches])


def kept(session, size=WEIGHT):
    """Beside the one that ran last."""
    return session.memory_usage().held // size - 1


@host("radeon", env={**UNSHARED, "ORTROCM_CACHE_DIR": "off"})
def test_another_process_fits_beside_a_model_of_many_shapes(driver):
    leave_free(driver, GIB)
    session = ortrocm.InferenceSession(chain(WIDE, 4))
    run(session, [*range(1, 9)] * 2)
    size = 640 * MIB
    python(f"from tests.simulator.clients import client\nassert client().client_allocate({size})")


@host("radeon", env=UNSHARED)
def test_all_sessions_share_a_tenth_of_what_is_free(driver):
    start_hip()
    leave_free(driver, 400 * MIB)
    first, second = (ortrocm.InferenceSession(saved(chain(WIDE))) for _ in range(2))
    run(first, [1, 2, 3, 4] * 2)
    assert kept(first) == 2
    assert run(first, [3, 2, 4]) == (0, 0)  # the most recently used
    run(second, [1, 2] * 2)
    assert (kept(first), kept(second)) == (1, 1)

    leave_free(driver, 200 * MIB)
    assert run(second, [1]) == (0, 0)
    assert (kept(first), kept(second)) == (0, 1)


@host("radeon", env=UNSHARED)
def test_a_program_counts_with_all_that_it_has_allocated(driver):
    """These weights are tiny, and the scratch between the layers is not."""
    start_hip()
    leave_free(driver, 400 * MIB)
    session, large = ortrocm.InferenceSession(saved(chain(256, 2))), 48 * 1024
    run(session, [1, 2, large] * 2, 256)
    assert run(session, [1, 2], 256) == (0, 0)
    assert run(session, [large], 256) != (0, 0)


@host("radeon", env=UNSHARED)
@pytest.mark.parametrize("limited", ["session", "process"])
def test_a_limit_takes_the_place_of_the_tenth(limited, driver):
    start_hip()
    leave_free(driver, 200 * MIB)
    ortrocm.set_process_limit("100MiB" if limited == "process" else None)
    limit = "100MiB" if limited == "session" else None
    session = ortrocm.InferenceSession(chain(WIDE), memory_limit=limit)
    run(session, [1, 2, 3, 4] * 2)
    assert kept(session) == 3


@host("radeon", meminfo=True, env=UNSHARED)
def test_kept_programs_answer_to_the_hosts_memory_even_under_a_limit():
    def leave_on_host(size):
        Path("/proc/meminfo").write_text(f"MemAvailable: {size // 1024} kB\n")

    session = ortrocm.InferenceSession(chain(WIDE), memory_limit="1GiB")
    leave_on_host(7 * WEIGHT)  # half of it is spare, and the next program needs one weight of that
    run(session, [1, 2, 3, 4] * 2)
    assert kept(session) == 2
    leave_on_host(WEIGHT)
    run(session, [3])
    assert kept(session) == 0
