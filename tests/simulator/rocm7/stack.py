"""What a simulated host needs to run on the unpacked ROCm 7: overlays, variables and the twin."""

import fcntl
import functools
import hashlib
import shlex
import subprocess
from pathlib import Path

from .. import parts
from ..build import CACHE, SOURCES
from ..kernel.build import kernel_driver
from .packages import LIBRARIES, MIGRAPHX

# For which targets MIGraphX compiles each program. "cpu" is quick, but takes no GPU memory and
# misses the GPU compiler's faults. "gpu" has no twin to take time and host memory, and no answers.
TARGETS = ("both", "cpu", "gpu")
_TWIN = Path(__file__).with_name("twin.cpp")
_ROCR_FAULT = _TWIN.with_name("rocr_fault.cpp")


def overlays():
    """Shell commands that lay the packages over the machine's own files.

    The libraries need sid's C library, which needs sid's loader, and programs name their loader by
    its absolute path. Kernels that are compiled at run time find their headers in the same way.
    """
    root, commands = parts.rocm7(), []
    for folder in ("/usr/include", "/usr/lib"):
        layers = f"lowerdir={root}{folder}:{folder}"
        commands.append(shlex.join(["mount", "-t", "overlay", "overlay", "-o", layers, folder]))
    return "\n".join(commands)


def search_path(targets):
    """The overlaid folder is named so that it beats the older libstdc++ beside rocm_smi."""
    if targets not in TARGETS:
        raise ValueError(f"MIGraphX's targets are one of {', '.join(TARGETS)}, not {targets!r}.")
    return [_own_libraries(targets), "/" / LIBRARIES]


def variables(targets, scratch):
    return {
        "LD_PRELOAD": f"{kernel_driver()}:{_own_libraries(targets) / 'librocr_fault.so'}",
        "MIGRAPHX_SET_GEMM_PROVIDER": "rocblas",  # hipBLASLt is an empty stand-in.
        "MIOPEN_DEBUG_CONV_WINOGRAD": "0",  # Debian's MIOpen lacks those kernels, and would abort.
        # MIOpen would otherwise keep the timings of skipped kernels in the user's home.
        "MIOPEN_USER_DB_PATH": str(scratch / "miopen"),
        "MIOPEN_CUSTOM_CACHE_DIR": str(scratch / "miopen"),
    }


@functools.cache
def _own_libraries(targets):
    """The folder of the twin and of ROCr's fault, built on first use."""
    inputs = (_TWIN, _ROCR_FAULT, SOURCES / "state.h", Path(__file__))
    key = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()[:16]
    folder = CACHE / f"rocm7-{targets}-{key}"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            _compile(folder, targets)
            (folder / "done").touch()
    return folder


def _compile(folder, targets):
    def library(name, *arguments):
        flags = ("-std=c++17", "-O1", "-shared", "-fPIC", f"-Wl,-soname,{name}")
        subprocess.run(["c++", *flags, *arguments, "-ldl", "-o", folder / name], check=True)
        return folder / name

    library("librocr_fault.so", _ROCR_FAULT)
    # The twin takes the real library's soname, so it must ask for that library by its file name.
    # A linker records only sonames, so it is shown an empty library with the file name for one.
    placeholder = library(MIGRAPHX, "-xc++", "/dev/null")
    defines = [f"-DFOR_GPU={int(targets != 'cpu')}", f"-DFOR_CPU={int(targets != 'gpu')}"]
    defines += [f'-DREAL_MIGRAPHX="{MIGRAPHX}"']
    library("libmigraphx_c.so.3", *defines, _TWIN, "-Wl,--no-as-needed", placeholder)
    placeholder.unlink()
