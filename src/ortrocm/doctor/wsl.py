"""WSL 2, where HIP reaches the GPU through /dev/dxg and Linux has no amdgpu driver to ask."""

import os
from collections.abc import Iterator

from ortrocm.doctor import child
from ortrocm.doctor.experiments import Remedy
from ortrocm.doctor.finding import lines
from ortrocm.hardware import hip
from ortrocm.hardware.topology import read_topology

NO_GPU_FIX = lines(
    "# On Windows, install an Adrenalin driver that supports this GPU under WSL 2.",
    "# Here, ROCm needs AMD's librocdxg: https://github.com/ROCm/librocdxg",
    "ldconfig -p | grep -e librocdxg -e libdxcore",
)


def lists_no_gpu(result: child.Result) -> bool:
    is_wsl = os.path.exists(hip.DXG) and not read_topology().nodes
    return is_wsl and "HIP lists none" in result.error


def remedies() -> Iterator[Remedy]:
    """Detection became the default in ROCm 7.13 (ROCm/librocdxg issue 34)."""
    if os.environ.get(hip.DXG_DETECTION) != "1":
        cause = "On WSL 2, ROCm before 7.13 looks for the GPU only when it is told to."
        yield Remedy(cause, {hip.DXG_DETECTION: "1"})
