from hypothesis import given
from hypothesis import strategies as st

from ortrocm import MemoryInfo
from ortrocm.memory.budget import compute_budget
from ortrocm.sizes import GIB, MIB, parse_limit
from tests.properties import seeded


def budget(limit, free, total=16 * GIB, promised=0):
    memory = None if free is None else MemoryInfo(free, total, total - free, "hip", ())
    return compute_budget(parse_limit(limit, "memory_limit"), memory, promised=promised)


def test_auto_is_free_memory_less_what_others_have_reserved():
    assert budget("auto", 1000 * MIB).limit == 1000 * MIB
    shared = budget("auto", 10 * GIB, promised=4 * GIB)
    assert shared.limit == 6 * GIB
    assert shared.steps[-1].endswith("now 10 GiB free - 4 GiB reserved by others = 6 GiB")


def test_a_share_is_of_total_memory():
    assert budget("25%", 10 * GIB).limit == 4 * GIB


def test_a_limit_above_what_is_free_stays_and_says_so():
    assert budget("75%", 10 * GIB).steps[-1] == (
        "limit: 75% of 16 GiB = 12 GiB (memory_limit); for now the GPU has only 10 GiB free"
    )


def test_with_no_reading_only_bytes_apply():
    limits = [budget(limit, None).limit for limit in ("6GiB", "50%", "auto", "none")]
    assert limits == [6 * GIB, None, None, None]


@seeded
@given(free=st.integers(0, 16 * GIB), asked=st.integers(MIB, 32 * GIB))
def test_only_a_limit_that_was_asked_for_is_a_cap(free, asked):
    auto, explicit = budget("auto", free), budget(asked, free)
    assert auto.limit == free
    assert (auto.cap, explicit.cap, explicit.limit) == (None, asked, asked)
    assert budget("none", free).limit is None
