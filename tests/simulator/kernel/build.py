"""Compiles the kernel driver, and gathers the libraries of a host with AMD's real HIP."""

import fcntl
import functools
import hashlib
import re
import subprocess
from pathlib import Path

from .. import parts
from ..build import CACHE, HIP, stand_ins
from ..build import SOURCES as SHARED_SOURCES

SOURCES = Path(__file__).parent


@functools.cache
def kernel_driver():
    """The library to preload, built on first use."""
    sources = sorted(SOURCES.glob("*.cpp"))
    headers = sorted([*SOURCES.glob("*.h"), *SHARED_SOURCES.glob("*.h")])
    inputs = [*sources, *headers, Path(__file__)]
    key = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()[:16]
    library = CACHE / f"kernel-{key}" / "libkernel_driver.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with (library.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            _compile(sources, library.with_suffix(".new"))
            library.with_suffix(".new").rename(library)
    return library


def link_libraries(folder):
    """Fills a folder with links to the stand-ins, and to the real HIP in place of its stand-in.

    The stand-ins look for HIP beside themselves. HIP's own folder stays off the search path,
    because conda's OpenSSL, SQLite and others in it would replace those of every program.
    """
    links = {path.name: path for path in (*stand_ins().iterdir(), *_hip_and_its_dependencies())}
    # ONNX Runtime's wheels ask for ROCm 7's soname, but use nothing that 6.3 lacks.
    links[HIP] = links["libamdhip64.so"] = links[_real_hip().name]
    folder.mkdir()
    for name, target in links.items():
        (folder / name).symlink_to(target)
    return folder


def _real_hip():
    return parts.hip() / "lib" / "libamdhip64.so.6"


@functools.cache
def _hip_and_its_dependencies():
    listing = subprocess.check_output(["ldd", _real_hip()], text=True)
    needed = [_real_hip().with_name(name) for name in re.findall(r"(\S+) =>", listing)]
    return [_real_hip(), *filter(Path.exists, needed)]


def _compile(sources, output):
    linux_headers = parts.hip() / "x86_64-conda-linux-gnu/sysroot/usr/include"
    includes = (linux_headers, parts.hip() / "include", parts.hip() / "include/libdrm")
    command = ["c++", "-std=c++20", "-O1", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden"]
    command += [f"-isystem{folder}" for folder in includes]
    # As one unit, so that the standard headers are parsed once.
    unit = "".join(f'#include "{source}"\n' for source in sources)
    subprocess.run(
        [*command, "-o", output, "-xc++", "-", "-ldl"], input=unit, text=True, check=True
    )
