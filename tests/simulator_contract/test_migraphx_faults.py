"""The faults that a test can switch on in the stand-in MIGraphX, under stock ONNX Runtime."""

import signal
import sys

import numpy as np
import pytest
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, RuntimeException

from tests.models import model
from tests.support import builds, host, run

from .answers import stock

pytestmark = [builds("migraphx"), host("radeon")]

FEED = {"x": np.array([[-1, 0, 4]], np.float32)}


def in_a_row(*operators):
    names = ["x", *(f"t{index}" for index in range(1, len(operators))), "y"]
    nodes = [
        helper.make_node(operator, [names[index]], [names[index + 1]])
        for index, operator in enumerate(operators)
    ]
    return model(nodes, ["n", 3])


def answer(*operators):
    return stock(in_a_row(*operators)).run(None, FEED)[0][0]


def test_wrong_answers_everywhere_or_at_one_operator(driver):
    driver.wrong_answers = 50
    np.testing.assert_array_equal(answer("Relu"), [0.5, 0.5, 6])
    driver.faulty_operator = b"Sinh"
    np.testing.assert_array_equal(answer("Relu"), [0, 0, 4])
    np.testing.assert_allclose(answer("Sinh", "Relu"), [0, 0.5, 1.5 * np.sinh(4)], rtol=1e-6)


@pytest.mark.parametrize("action", ["compile", "run"])
def test_a_failure_at_one_operator_names_it_on_stderr_alone(action, driver, capfd):
    setattr(driver, f"{action}_error", 1)
    driver.faulty_operator = b"Sinh"
    np.testing.assert_array_equal(answer("Relu"), [0, 0, 4])
    with pytest.raises((Fail, RuntimeException), match="Failed to call function") as caught:
        answer("Relu", "Sinh")
    assert f"told to fail this {action} at Sinh" in capfd.readouterr().err
    assert "told to fail" not in str(caught.value)


def test_the_compiler_prints_and_crashes(driver):
    driver.compiler_prints, driver.compiler_crash = 1, signal.SIGSEGV
    driver.faulty_operator = b"Sinh"
    code = f"from {__name__} import answer; answer('Relu'); answer('Sinh')"
    result = run(sys.executable, "-c", code)
    assert result.returncode == -signal.SIGSEGV
    assert result.stdout == 2 * "The stand-in MIGraphX is compiling.\n"
