"""MIGraphX's peak GPU memory over the true need, as the stand-in driver sees it.

`nox -s footprint` runs it on each wheel and on the plugin.
"""

import functools
import gc
import os
import tempfile

import onnxruntime

import ortrocm
from ortrocm.sizes import MIB
from tests.providers.plugin.footprint import WORKLOADS
from tests.simulator.build import distribution
from tests.simulator.driver import Driver
from tests.simulator.plugin.stock import session_class

onnxruntime.set_default_logger_severity(3)
driver = Driver.attach()
print(f"ONNX Runtime {onnxruntime.__version__}, {distribution()}")
ratios = {name: [] for name in WORKLOADS}
unpadded = functools.partial(ortrocm.InferenceSession, pad=False)  # The need is the whole feed's.
cache = tempfile.TemporaryDirectory()
os.environ["ORTROCM_CACHE_DIR"] = cache.name
# Stock is first, before any hook. The first pass of ortrocm compiles, and the second loads.
for library in (session_class(), unpadded, unpadded):
    for name, workload in WORKLOADS.items():
        ratios[name].append(workload.peak(driver, library) / workload.need)
        gc.collect()
for name, (stock, compiling, ours) in ratios.items():
    need = WORKLOADS[name].need / MIB
    print(
        f"{name}: need {need:.0f} MiB; stock {stock:.2f}x; "
        f"ortrocm {ours:.2f}x, and {compiling:.2f}x with its compiling process"
    )
