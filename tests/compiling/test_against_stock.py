"""The differential test, across restarts between which the weights change."""

import pytest

from tests.differential.search import HOST, Search
from tests.support import host

from .support import on_migraphx, stored


@on_migraphx
@host(HOST)
def test_random_programs_behave_as_on_stock_across_restarts():
    report = Search(6, examples=2, hazards=["limit"], starts=3).run(enter_host=False)
    if report.failure:
        pytest.fail(report.failure, pytrace=False)
    assert report.examples == 6
    # The third start has the first one's weights, and so uses the very first entry again.
    made = sorted(((entry / "entry.json").stat().st_mtime, entry) for entry in stored())
    assert made[0][1].stat().st_mtime > made[len(made) * 2 // 3][0]
