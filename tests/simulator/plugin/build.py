"""Lays the stand-in plugin out as AMD's two packages are."""

import fcntl
import functools
import hashlib
import os
import subprocess
from pathlib import Path

from .. import parts
from ..build import HIP, ROCBLAS, distribution, package_files, stand_ins

MIGRAPHX = "libmigraphx_c.so.3"
_HERE = Path(__file__).parent
_PACKAGE = """
import pathlib

def get_library_path():
    return str(pathlib.Path(__file__).with_name("libmigraphx-ep.so"))
"""


def environment():
    """The variables with which Python finds the simulator's migraphx_libs, and a plugin.

    That is AMD's if it is installed, and otherwise the stand-in.
    """
    folders = [_package("migraphx_libs", _link_libraries)]
    if distribution() != "plugin":
        folders.append(_plugin("tested"))
    return {"PYTHONPATH": os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))}


def untested_build(variant="untested"):
    """For `host(prepare=...)`: a plugin with the faults of AMD's fork and of later plugins."""
    return {"env": {"PYTHONPATH": os.pathsep.join([_plugin(variant), os.environ["PYTHONPATH"]])}}


def _plugin(variant):
    return _package("onnxruntime_ep_migraphx", functools.partial(_build_plugin, variant), variant)


def _package(name, build, variant=""):
    """A folder with this package in it, built on first use."""
    key = b"".join(path.read_bytes() for path in sorted(_HERE.glob("*.*")))
    folder = stand_ins() / f"{name}-{variant}{hashlib.sha256(key).hexdigest()[:16]}"
    folder.mkdir(exist_ok=True)
    with (folder / "done").open("a+") as done:
        fcntl.flock(done, fcntl.LOCK_EX)
        if not (folder / "done").read_text():
            build(folder / name)
            done.write("yes")
    return str(folder)


def _compile_common_part(package):
    package.mkdir(exist_ok=True)
    command = ["c++", "-std=c++17", "-c", "-fPIC", "-o", package / "plugin.o", _HERE / "plugin.cpp"]
    subprocess.run([*command, "-I", parts.prefix("onnxruntime-headers")], check=True)


def _build_plugin(variant, package):
    package.mkdir(exist_ok=True)
    (package / "__init__.py").write_text(_PACKAGE)
    command = ["c++", "-std=c++17", "-shared", "-fPIC", "-o", package / "libmigraphx-ep.so"]
    common = Path(_package("common", _compile_common_part), "common", "plugin.o")
    command += ["-pthread", common, _HERE / f"{variant}.cpp"]
    # As in AMD's, nothing tells the loader where these three are.
    command += ["-Wl,--no-as-needed", stand_ins() / MIGRAPHX, stand_ins() / HIP]
    command += package_files("onnxruntime", "capi/libonnxruntime.so.*")
    subprocess.run(command, check=True)


def _link_libraries(package):
    package.mkdir(exist_ok=True)
    (package / "__init__.py").touch()
    for name in (MIGRAPHX, "libmigraphx_gpu.so", ROCBLAS, HIP):
        (package / name).unlink(missing_ok=True)
        (package / name).symlink_to(stand_ins() / name)
