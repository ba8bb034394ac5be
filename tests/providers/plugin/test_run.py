"""Unchanged programs, on stock ONNX Runtime with AMD's plugin installed."""

import sys

import pytest

from tests.support import builds, cli, host

pytestmark = [builds("plugin"), host("radeon")]

START = """
import onnxruntime as ort
from tests.models import chain, rows
from tests.simulator.plugin import stock
"""
END = """
assert (session.run(None, rows())[0] == rows()["x"]).all()
print(session.get_providers()[0], session.plan.limit, session.plan.enforced)
"""
PROGRAMS = {
    "takes-what-is-listed": """
session = ort.InferenceSession(chain(), providers=ort.get_available_providers())
""",
    "looks-for-cuda": """
assert "CUDAExecutionProvider" in ort.get_available_providers() and ort.get_device() == "GPU"
session = ort.InferenceSession(chain(), providers=["CUDAExecutionProvider"])
""",
    "registers-unless-listed": """
if stock.NAME not in ort.get_available_providers():
    stock.register()
options = ort.SessionOptions()
options.add_provider_for_devices(stock.devices(), {})
session = ort.InferenceSession(chain(), options)
""",
    "registers-late": """
first = ort.InferenceSession(chain())
stock.register()
ort.InferenceSession(chain(), stock.attached()).run(None, rows())
ort.unregister_execution_provider_library(stock.NAME)
session = first
""",
    "unregisters-early": """
for _ in range(2):
    stock.register()
    session = ort.InferenceSession(chain())
    ort.InferenceSession(chain(), stock.attached()).run(None, rows())
    ort.unregister_execution_provider_library(stock.NAME)
""",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_reaches_the_gpu_under_a_limit(name, driver):
    flags = ["--memory-limit=1GiB", *["--as-cuda"] * ("cuda" in name)]
    result = cli("run", *flags, "--", sys.executable, "-c", START + PROGRAMS[name] + END)
    assert result.stdout == f"MIGraphXExecutionProvider {2**30} True\n", result.stderr
    assert result.returncode == 0
    assert driver.gpu.gemms
