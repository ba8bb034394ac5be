"""Errors at run time say what to do."""

import os

import onnxruntime
import pytest
from onnxruntime.capi._pybind_state import Fail

import ortrocm
from ortrocm import _native
from ortrocm.loading import gpu_fault
from tests.models import chain, rows
from tests.support import AMD, amd_builds, host

ILLEGAL_ADDRESS, INVALID_VALUE = 700, 1


def failure(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return error
    pytest.fail("it did not fail")


@amd_builds
@host("radeon")
def test_a_fault_that_outlasts_the_session_says_to_restart(driver):
    stock = onnxruntime.InferenceSession(chain(), providers=[AMD], enable_fallback=0)
    stock.disable_fallback()
    session = ortrocm.InferenceSession(chain())
    session.run(None, rows())

    driver.stream_error = INVALID_VALUE
    assert "restart" not in str(failure(session.run, None, rows()))
    driver.stream_error = ILLEGAL_ADDRESS
    expected = failure(stock.run, None, rows())
    for _ in range(2):
        error = failure(session.run, None, rows())
        assert type(error) is type(expected)
        assert "HIP failure 700" in str(error)
        assert str(error).count("The process must restart: GPU 0") == 1

    driver.mem_info_error = ILLEGAL_ADDRESS
    with pytest.raises(Exception, match="must restart"):
        ortrocm.InferenceSession(chain(), require_gpu=True).run(None, rows())
    driver.mem_info_error = 0

    # A library hides HIP's code behind its own, so HIP is asked.
    driver.stream_error, device = 0, session.plan.device
    gpu_fault.raise_if_fatal(Fail("Failed to call function"), device)
    driver.mem_info_error = ILLEGAL_ADDRESS
    with pytest.raises(Fail, match=r"(?s)Failed to call function.*must restart.*\(700\)"):
        gpu_fault.raise_if_fatal(Fail("Failed to call function"), device)
    ours = _native.Failure("hipGetDevice failed with hipErrorLaunchFailure (719)")
    with pytest.raises(Fail, match="must restart"):
        gpu_fault.raise_if_fatal(ours, device)


@amd_builds
@host("old_card_first")
def test_an_unsupported_first_card_gives_way_unless_it_was_chosen(driver, caplog):
    for device in (None, "auto"):
        ortrocm.InferenceSession(chain(), device=device).run(None, rows())
    assert [gpu.gemms for gpu in driver.gpus[:2]] == [0, 2]
    assert caplog.text.count("is passed over: there are no kernels for gfx1010") == 1

    assert ortrocm.InferenceSession(chain(), device=0).plan.device.index == 0
    os.environ["HSA_OVERRIDE_GFX_VERSION"] = "10.3.0"
    assert ortrocm.InferenceSession(chain()).plan.device.index == 0
