"""What ortrocm relies on that ONNX Runtime does not promise, and the releases it was tested on.

To take in a new release, raise NEWEST here and TESTED in noxfile.py, and run `nox -s cpu plugin`.
"""

import enum
import re
from collections.abc import Iterable

import onnxruntime

VERSION = tuple(int(part) for part in onnxruntime.__version__.split(".")[:2])
OLDEST, NEWEST = (1, 17), (1, 32)


class Private(enum.Enum):
    NAMES = enum.auto()  # those in ort/private.py
    INSTANCE = enum.auto()  # a Python object starts with the pointer to its C++ object
    SESSION_OPTIONS = enum.auto()  # the Python module's start with the C API's
    RUN_OPTIONS = enum.auto()  # their entries are in one of libstdc++'s hash maps
    ENVIRONMENT = enum.auto()  # a native session starts with the pointer to its environment
    MIGRAPHX = enum.auto()  # PyPI's provider compiles for every change of shape


# The first and last release. Outside them a layout is not used, since a wrong one corrupts memory.
# The names are, since a session cannot do without them and a wrong one raises.
TESTED = {
    Private.NAMES: (OLDEST, NEWEST),
    Private.INSTANCE: (OLDEST, NEWEST),
    Private.SESSION_OPTIONS: (OLDEST, NEWEST),
    Private.RUN_OPTIONS: (OLDEST, NEWEST),
    # Tested on 1.22, and read in the source of the others. From 1.23 the C API returns it.
    Private.ENVIRONMENT: (OLDEST, (1, 22)),
    Private.MIGRAPHX: ((1, 23), (1, 27)),
}

# AMD's wheels come from its fork, under the same names and versions as PyPI's. All of PyPI's
# onnxruntime-migraphx report this one commit, whatever their release.
_PYPI_COMMIT = "git-commit-id=f217402897"
# AMD's plugin has given its version as 0.1.0 through many changes, but adds a variable for each new
# way of running. These are all that it reads at a2ea3b2, less ORT_MIGRAPHX_.
_PLUGIN_VARIABLES = b"""
    BF16_ENABLE CACHE_DIR COALESCE_IO COMPILE_BATCHES COMPUTE_MODE CPU_CONTROL_FLOW
    DISABLE_COMPILED_MODEL_CACHING DUMP_EP_CONTEXT_MODEL DUMP_SUBGRAPHS EXHAUSTIVE_TUNE
    FORCE_RECOMPILE FP16_ENABLE FP8_ENABLE HIP_GRAPH_ENABLE INT8_CALIBRATION_TABLE_NAME INT8_ENABLE
    INT8_USE_NATIVE_CALIBRATION_TABLE MAX_DYNAMIC_BATCH MLSS_USE_SPECIFIC_OPS MODEL_ARCH
    STATIC_PAD_INPUTS STATIC_PAD_OUTPUTS STATIC_PAD_SEQ STATIC_PAD_SEQ_LEN
"""


def untested(*parts: Private) -> str | None:
    """Why these cannot be relied on here, or None."""
    for first, last in (TESTED[part] for part in parts):
        if not first <= VERSION <= last:
            span = " to ".join(f"{major}.{minor}" for major, minor in (first, last))
            here = onnxruntime.__version__
            return f"ortrocm was tested with ONNX Runtime {span}, and this is {here}"
    return None


def is_tested_migraphx() -> bool:
    """Of the provider that is built in."""
    return not untested(Private.MIGRAPHX) and _PYPI_COMMIT in onnxruntime.get_build_info()


def is_tested_plugin(image: Iterable[memoryview]) -> bool:
    """`image` is the plugin's code and constants."""
    read = {name for part in image for name in re.findall(rb"ORT_MIGRAPHX_(\w+)\0", part)}
    return bool(read) and read <= set(_PLUGIN_VARIABLES.split())
