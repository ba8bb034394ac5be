import os

import onnxruntime
import pytest

from tests.differential.watchdog import watchdog


@pytest.fixture(autouse=True)
def alive(capfd):
    """Fails a test that hangs. A long one calls this now and then, to restart the clock."""
    with capfd.disabled():  # what is captured would be lost with the process
        descriptor = os.dup(2)
    with watchdog(descriptor) as restart:
        yield restart
    os.close(descriptor)


@pytest.fixture(autouse=True)
def free_handles(driver):
    """Limits are then about tensors alone. A test of BLAS workspaces sets their size itself."""
    driver.handle_workspace = 0


@pytest.fixture(autouse=True)
def quiet_onnxruntime():
    onnxruntime.set_default_logger_severity(4)
