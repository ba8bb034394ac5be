"""What a simulated host needs to run on the unpacked ROCm 7: overlays, variables and the twin."""

import fcntl
import functools
import hashlib
import shlex
import subprocess
from pathlib import Path

from .. import parts
from ..build import CACHE, SOURCES
from .packages import LIBRARIES, MIGRAPHX

# For which targets MIGraphX compiles each program. "cpu" is quick, but takes no GPU memory and
# misses the GPU compiler's faults. "gpu" has no twin to take time and host memory, and no answers.
TARGETS = ("both", "cpu", "gpu")
_TWIN = Path(__file__).with_name("twin.cpp")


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
    return [_twin(targets), "/" / LIBRARIES]


def variables(scratch):
    return {
        "MIGRAPHX_SET_GEMM_PROVIDER": "rocblas",  # hipBLASLt is an empty stand-in.
        "MIOPEN_DEBUG_CONV_WINOGRAD": "0",  # Debian's MIOpen lacks those kernels, and would abort.
        # MIOpen would otherwise keep the timings of skipped kernels in the user's home.
        "MIOPEN_USER_DB_PATH": str(scratch / "miopen"),
        "MIOPEN_CUSTOM_CACHE_DIR": str(scratch / "miopen"),
    }


@functools.cache
def _twin(targets):
    """The folder of the library that stands before MIGraphX's C API, built on first use."""
    inputs = (_TWIN, SOURCES / "state.h", Path(__file__))
    key = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()[:16]
    library = CACHE / f"twin-{targets}-{key}" / "libmigraphx_c.so.3"
    library.parent.mkdir(parents=True, exist_ok=True)
    with (library.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            _compile(library, targets)
    return library.parent


def _compile(library, targets):
    # The twin takes the real library's soname, so it must ask for that library by its file name.
    # A linker records only sonames, so it is shown an empty library with the file name for one.
    placeholder, partial = library.with_name("placeholder.so"), library.with_suffix(".new")
    shared = ["c++", "-std=c++17", "-O1", "-shared", "-fPIC"]
    empty = ["-xc++", "/dev/null", f"-Wl,-soname,{MIGRAPHX}", "-o", placeholder]
    subprocess.run([*shared, *empty], check=True)
    defines = [f'-DREAL_MIGRAPHX="{MIGRAPHX}"', f"-DFOR_GPU={int(targets != 'cpu')}"]
    defines += [f"-DFOR_CPU={int(targets != 'gpu')}"]
    links = [f"-Wl,-soname,{library.name},--no-as-needed", placeholder, "-ldl"]
    subprocess.run([*shared, *defines, _TWIN, *links, "-o", partial], check=True)
    partial.rename(library)
