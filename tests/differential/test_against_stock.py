"""A short search on fixed seeds. `soak.py` runs long ones."""

import numpy as np
import pytest

from tests.differential import models
from tests.differential.machine import SHORTAGES
from tests.differential.program import Answer, Program
from tests.differential.search import HOST, Search
from tests.simulator.plugin.stock import session_class
from tests.support import builds, host

pytestmark = [builds("rocm", "migraphx", "plugin"), host(HOST)]


@pytest.mark.parametrize(
    ("seed", "hazards"),
    [
        pytest.param(1, ["handles"], id="with-room"),
        pytest.param(2, ["limit"], id="limit"),
        pytest.param(3, ["neighbour"], id="neighbour"),
        pytest.param(4, ["refusal"], id="refusal"),
        pytest.param(5, SHORTAGES, id="all-shortages"),
        pytest.param(6, ["files", "random", "neighbour"], id="files-and-random"),
        pytest.param(7, ["locks", "full", "process", "handles"], id="locks-and-room"),
    ],
)
def test_random_programs_behave_as_on_stock(seed, hazards):
    report = Search(seed, examples=6, hazards=hazards).run(enter_host=False)
    if report.failure:
        pytest.fail(report.failure, pytrace=False)
    assert report.steps > 50


def test_stock_computes_the_models(driver, tmp_path):
    """If the simulator skipped a model's work, any two libraries would agree on it."""
    program, x = Program(session_class(), tmp_path), models.Input(3, 16)
    for kind, places in models.SHIFTS.items():
        program.create(kind, kind, {})
        driver.bytes_to_device = 0
        assert program.run(kind, x) == Answer.of(np.roll(x.array(kind), places, -1)), kind
        assert driver.bytes_to_device >= x.nbytes


def test_stock_computes_the_other_models(driver, tmp_path):
    program, x = Program(session_class(), tmp_path), models.Input(3, 16)
    for kind, places in {"file": 6, "two_inputs": 7, "seeded": 4, "unseeded": 4}.items():
        program.create(kind, kind, {})
        driver.bytes_to_device = 0
        first, second = program.run(kind, x), program.run(kind, x)
        assert first.checksum == Answer.of(np.roll(x.array(kind), places, -1)).checksum, kind
        assert driver.bytes_to_device >= 2 * x.nbytes
        assert (first.drawn != second.drawn) == (kind in models.RANDOM_KINDS)
