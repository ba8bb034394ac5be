"""Compiles the stand-in libraries for the ONNX Runtime that is installed."""

import fcntl
import functools
import hashlib
import importlib.util
import os
import re
import subprocess
import sys
import uuid
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent / "native"
PLUGIN_IMPORTS = Path(__file__).parent / "plugin" / "vendor.h"
CACHE = Path(__file__).parents[2] / "build" / "simulator"

HIP = "libamdhip64.so.7"
ROCBLAS = "librocblas.so.5"
HIP_SOURCES = "hip.cpp hip_memory.cpp hip_streams.cpp"
# File: the symbols it exports as "return 0", its sources, and the stand-ins it links to.
LIBRARIES = {
    HIP: (r"_*hip[A-Z]", HIP_SOURCES, ()),
    ROCBLAS: (r"rocblas", "rocblas.cpp", (HIP,)),
    "libhipblas.so.3": (r"hipblas", "hipblas.cpp", (ROCBLAS,)),
    "libMIOpen.so.1": (r"miopen", "miopen.cpp", (HIP, ROCBLAS)),
    "libhipfft.so.0": (r"hipfft", "", ()),
    "libroctracer64.so.4": (r"roctracer", "", ()),
    "libmigraphx_gpu.so": (None, "migraphx_gpu.cpp", (HIP, ROCBLAS)),
    "libmigraphx_c.so.3": (r"migraphx", "migraphx_c.cpp migraphx_graph.cpp", (HIP,)),
    "libep_fail.so": (None, "ep_fail.cpp", ()),
    "libinterposer.so": (None, "interposer.cpp", ()),
    "libcgroup_denial.so": (None, "cgroup_denial.cpp", ()),
    "libframework.so": (None, "client.cpp", (HIP,)),
    "amdsmi/libamd_smi.so": (r"amdsmi|goamdsmi", "amd_smi.cpp", ()),
    # What a PyTorch wheel brings: HIP under another soname, and libraries linked to that.
    "bundled/libamdhip64.so": (r"_*hip[A-Z]", HIP_SOURCES, ()),
    "bundled/libMIOpen.so": (None, "client.cpp", ("bundled/libamdhip64.so",)),
}
# These do arithmetic, which is worth the longer compile.
VECTORISED = (ROCBLAS, "libMIOpen.so.1", "libmigraphx_c.so.3")


def provider_library():
    return next(package_files("onnxruntime", "capi/libonnxruntime_providers_[rm]*.so"), None)


def plugin_library():
    return next(package_files("onnxruntime_ep_migraphx", "libmigraphx-ep.so*"), None)


def distribution():
    """`rocm`, `migraphx`, `cpu`, or `plugin` for the CPU's with a plugin installed."""
    if library := provider_library():
        return library.stem.rpartition("_")[2]
    return "plugin" if plugin_library() else "cpu"


@functools.cache
def stand_ins():
    """The folder of stand-in libraries, built on first use."""
    if inherited := os.environ.get("SIMULATOR_LIBRARIES"):
        return Path(inherited)
    wanted = _wanted_symbols()
    folder = _sources_folder() / _digest(repr(sorted(wanted.items())).encode())
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "done").open("a+") as done:
        fcntl.flock(done, fcntl.LOCK_EX)
        if not (folder / "done").read_text():
            _compile_all(folder, wanted)
            (folder / "libamdhip64.so").unlink(missing_ok=True)
            (folder / "libamdhip64.so").symlink_to(HIP)  # ahead of any real one on this machine
            done.write(sys.executable)
    return folder


def package_files(package, pattern):
    spec = importlib.util.find_spec(package)
    return Path(spec.origin).parent.glob(pattern) if spec else iter(())


@functools.cache
def _sources_folder():
    inputs = [*sorted(SOURCES.iterdir()), Path(__file__)]
    return CACHE / _digest(b"".join(path.read_bytes() for path in inputs))


def _digest(content):
    return hashlib.sha256(content).hexdigest()[:16]


def _amdsmi_wrapper():
    return package_files("amdsmi", "amdsmi_wrapper.py")


def _wanted_symbols():
    """Name to symbol version, for all that the real binaries and wrappers bind."""
    wanted = {}
    library = provider_library() or plugin_library()
    if not library or CACHE.resolve() in library.resolve().parents:  # the stand-in plugin's
        wanted.update(dict.fromkeys(re.findall(r"migraphx_\w+", PLUGIN_IMPORTS.read_text()), ""))
    else:
        listing = subprocess.check_output(["nm", "-D", "--undefined-only", library], text=True)
        wanted.update(re.findall(r" U (\w+)@?(\S*)", listing))
    for wrapper in _amdsmi_wrapper():
        wanted.update(dict.fromkeys(re.findall(r"\.so'\]\.(\w+)", wrapper.read_text()), ""))
    return wanted


def _compile_all(folder, wanted):
    jobs = {}

    def after_its_links(name, pattern, sources, links):
        for link in links:
            jobs[link].result()
        _compile(folder, name, wanted, pattern, sources, links)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for name, recipe in LIBRARIES.items():
            jobs[name] = pool.submit(after_its_links, name, *recipe)
    for job in jobs.values():
        job.result()


def _compile(folder, name, wanted, pattern, sources, links):
    output = folder / name
    output.parent.mkdir(exist_ok=True)
    symbols = [symbol for symbol in wanted if pattern and re.match(pattern, symbol)]
    stubs = output.with_suffix(".stubs.cpp")
    stub = 'extern "C" __attribute__((weak)) int {}() {{ return 0; }}\n'
    stubs.write_text("".join(map(stub.format, symbols)))
    command = ["c++", "-shared", "-fPIC", "-pthread", "-o", output, stubs]
    command += [
        f"-Wl,-soname,{output.name},-rpath,$ORIGIN,--disable-new-dtags,-Bsymbolic-functions"
    ]
    flags = ["-O3" if name in VECTORISED else "-O1", f"-DCOPY={int(name.startswith('bundled'))}"]
    command += [_object_file(source, flags) for source in sources.split()]
    command += [folder / link for link in links]
    versions = defaultdict(str)
    for symbol in filter(wanted.get, symbols):
        versions[wanted[symbol]] += f"{symbol}; "
    if versions:
        script = output.with_suffix(".map")
        script.write_text("".join(f"{v} {{ global: {names}}};\n" for v, names in versions.items()))
        command += [f"-Wl,--version-script,{script}"]
    subprocess.run([*command, "-ldl"], check=True)


def _object_file(source, flags):
    """Only the stubs differ among ONNX Runtime's builds, so all of them share this."""
    output = _sources_folder() / f"{source}{''.join(flags)}.o"
    if not output.exists():
        partial = output.with_suffix(f".{uuid.uuid4()}")
        command = ["c++", "-std=c++17", "-c", "-fPIC", "-pthread", *flags, SOURCES / source]
        subprocess.run([*command, "-o", partial], check=True)
        partial.replace(output)
    return output
