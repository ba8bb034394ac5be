"""The fixed programs of `scripts.py`."""

import pytest

from tests.differential.machine import HAZARDS
from tests.differential.scripts import SCRIPTS
from tests.differential.search import Search
from tests.simulator.requirements import unavailable
from tests.support import builds

pytestmark = builds("rocm", "migraphx", "plugin")


@pytest.fixture(scope="module")
def failures():
    """Scripts share a process, which costs more to start than they do to run, until one fails."""
    if reason := unavailable():
        pytest.skip(reason)
    found, left = {}, list(SCRIPTS)
    while left:
        # No script makes ortrocm wait for another thread, so a hang can be called early.
        report = Search(0, 0, HAZARDS, scripts=left, patience=3).run(enter_host=True)
        assert report.examples, report.failure
        found[left[report.examples - 1]] = report.failure
        del left[: report.examples]
    return found


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_fixed_program_behaves_as_on_stock(failures, name):
    if failure := failures.get(name):
        pytest.fail(failure, pytrace=False)
