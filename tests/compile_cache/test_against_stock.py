"""The differential test, across restarts between which the weights change."""

import pytest

from tests.differential.search import HOST, Search
from tests.support import host

from .support import on_migraphx, stored


@on_migraphx
@host(HOST)
def test_random_programs_behave_as_on_stock_across_restarts(driver):
    report = Search(6, examples=2, hazards=["limit"], starts=3).run(enter_host=False)
    if report.failure:
        pytest.fail(report.failure, pytrace=False)
    assert report.examples == 6
    # The third start has the first one's weights, and so loads the half that the first has stored.
    assert driver.loads >= len(stored()) / 2 > 2
