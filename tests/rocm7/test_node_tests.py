"""The rules by which the node tests are judged. These need no ROCm."""

import numpy as np
import pytest

from .node_tests.cases import difference
from .node_tests.known import Comparison

ON_GPU = {f"case{number}": "gpu" for number in range(100)}


@pytest.mark.parametrize(
    ("found", "expected", "said"),
    [
        (np.float32([1, np.nan]), np.float32([1.0001, np.nan]), None),
        (np.float32([1, 2]), np.float32([1, 2.1]), "values: 1 of 2 differ"),
        (np.float16([1.002, 1.01]), np.float16([1, 1]), "values: 1 of 2 differ"),
        (np.int64([10001]), np.int64([10000]), "values: 1 of 1 differ"),
        (np.float32([1]), np.ones((), np.float32), "shape: (1,) for ()"),
        (np.int32([1]), np.int64([1]), "type: int32 for int64"),
        ([np.ones(1)], [np.ones(1), np.ones(1)], "shape: 1 tensors for 2"),
        (None, np.ones(1), "type"),
    ],
)
def test_what_counts_as_a_difference(found, expected, said):
    detail = difference([found], [expected], rtol=1e-3, atol=1e-7)
    assert detail.startswith(said) if said else detail is None


@pytest.fixture
def compare(tmp_path):
    (tmp_path / "failures").write_text("broken\n")
    (tmp_path / "on_gpu").write_text("\n".join(ON_GPU))
    return lambda **new: Comparison(ON_GPU | new, tmp_path / "failures", tmp_path / "on_gpu")


def test_the_failures_may_only_shrink(compare):
    assert not list(compare(broken="crash").problems())
    changed = compare(broken="cpu", case1="wrong")
    assert (changed.mended, changed.new_failures) == ({"broken"}, {"case1"})
    assert len(list(changed.problems())) == 2
    changed.update()
    assert compare(broken="error", case1="wrong").new_failures == {"broken", "case1"}


def test_few_may_leave_the_gpu(compare):
    assert not list(compare(case1="cpu", case2="cpu").problems())
    (problem,) = compare(case1="cpu", case2="cpu", case3="cpu").problems()
    assert problem.endswith("case1 case2 case3")
