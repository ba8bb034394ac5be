"""Messages whose cause is known, each with its source, and what mends it on this machine."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass

from ortrocm.doctor import child, experiments, releases, shell, wheels
from ortrocm.doctor.finding import lines
from ortrocm.hardware.support import OVERRIDE
from ortrocm.text import printable


@dataclass(frozen=True)
class Symptom:
    pattern: str
    check: str
    cause: str
    fix: Callable[[re.Match[str]], str]


def _numpy_1(_: re.Match[str]) -> str:
    if wheels.PYTHON in ("3.10", "3.11", "3.12"):
        return shell.pip("install", "numpy<2")
    return lines(f"# NumPy 1 does not exist for Python {wheels.PYTHON}.", wheels.replacement())


def _any_numpy(_: re.Match[str]) -> str:
    versions = [owner.version for owner in wheels.owners()]
    return shell.pip("install", wheels.numpy_for(min(versions, default="")))


def _executable_stack(match: re.Match[str]) -> str:
    if match[1].startswith("/") and os.access(match[1], os.W_OK):
        command = f"patchelf --clear-execstack {shell.quote(match[1])}"
        return lines("# With patchelf 0.18 or later:", command)
    tunables = filter(None, ["glibc.rtld.execstack=2", os.environ.get("GLIBC_TUNABLES")])
    return shell.exports({"GLIBC_TUNABLES": ":".join(tunables)})


def _libstdcxx(match: re.Match[str]) -> str:
    return experiments.conda_update(match[1]) or (
        f"# Install a libstdc++ that has {match[2]}: a newer distribution's, or conda-forge's."
    )


def _newer_glibc(match: re.Match[str]) -> str:
    if "/onnxruntime/" in match[2]:
        return wheels.replacement()
    return f"# Install the build of {printable(match[2])} for this distribution's release."


def _other_migraphx(_: re.Match[str]) -> str:
    if (wanted := wheels.built_for()) and not wheels.mismatch():
        return f"# Install the MIGraphX of ROCm {releases.dotted(wanted)}."
    return wheels.replacement()


def _memory(match: re.Match[str]) -> str:
    variable = {"session's": "ORTROCM_MEMORY_LIMIT", "process": "ORTROCM_PROCESS_LIMIT"}
    if (name := variable.get(match[1], "")) in os.environ:
        return lines("# Raise the limit, or lift it:", f"unset {name}")
    return lines("# See what holds the memory:", "ortrocm devices")


def _folders(_: re.Match[str]) -> str:
    return lines(
        "# ROCm compiles kernels in TMPDIR, and keeps them under ~/.cache. Free or move those:",
        'df -h "${TMPDIR:-/tmp}" "$HOME"',
    )


def _driver_log(_: re.Match[str]) -> str:
    overrides = sorted(name for name in os.environ if name.startswith(OVERRIDE))
    return lines(
        shell.as_root("dmesg | grep -i amdgpu"),
        *(f"# {printable(name)} makes it run another GPU's kernels." for name in overrides),
    )


# A GPU that hangs or faults can take the desktop with it, so nothing is tried after one of these.
_HARMFUL = (
    # The first two are from ROCr, Runtime::HwExceptionHandler.
    Symptom(
        r"GPU Hang",
        "session",
        "The GPU hung, so the doctor has tried nothing more on it. The driver's log has the reset.",
        _driver_log,
    ),
    Symptom(
        r"HW Exception by GPU",
        "session",
        "The GPU had a hardware error, such as in its memory. The driver's log names it.",
        _driver_log,
    ),
    # ROCr, Runtime::VMFaultHandler; HIP, callbackQueue in rocdevice.cpp; and HIP's error 700.
    Symptom(
        r"Memory access fault by GPU|[Aa]borting with error : HSA_STATUS_ERROR_(?!OUT_OF)"
        r"|hipErrorIllegalAddress|HIP failure 700",
        "session",
        "A kernel faulted on the GPU. The driver's log has the address and the process.",
        _driver_log,
    ),
)
SYMPTOMS = (
    *_HARMFUL,
    # NumPy's "Troubleshooting ImportError". ONNX Runtime before 1.19 was built with NumPy 1.
    Symptom(
        r"_ARRAY_API not found|compiled using NumPy 1\.x",
        "installation",
        "This ONNX Runtime was built for NumPy 1, and NumPy 2 is installed.",
        _numpy_1,
    ),
    # onnxruntime-rocm declares no dependencies.
    Symptom(r"No module named 'numpy'", "installation", "NumPy is not installed.", _any_numpy),
    # glibc's NEWS for 2.41, and microsoft/onnxruntime#24911.
    Symptom(
        r"(/[^:\n]+|\S+): cannot enable executable stack",
        "libraries",
        "The library asks for an executable stack, which glibc refuses from 2.41.",
        _executable_stack,
    ),
    # The next two are the loader's (glibc, elf/dl-version.c).
    Symptom(
        r"(/[^:\n]+): version `((?:GLIBCXX|CXXABI)_[\d.]+)' not found",
        "libraries",
        "That copy of libstdc++ is too old.",
        _libstdcxx,
    ),
    Symptom(
        r"version `(GLIBC_[\d.]+)' not found \(required by ([^\n]+?)\)",
        "libraries",
        "It was built for a newer distribution than this one.",
        _newer_glibc,
    ),
    # ONNX Runtime's MIGraphX provider. MIGraphX renumbered its types in ROCm 7.1, under one soname.
    Symptom(
        r"param type mismatch",
        "libraries",
        "The provider was built for another release of MIGraphX.",
        _other_migraphx,
    ),
    # rocBLAS, tensile_host.cpp.
    Symptom(
        r"rocBLAS error: Cannot read .*TensileLibrary",
        "kernels",
        "The installed rocBLAS has no kernels for this GPU.",
        lambda _: f"# Install a ROCm that supports this GPU: {releases.ROCM_GUIDE}",
    ),
    Symptom(
        r"No space left on device|Disk quota exceeded|Read-only file system",
        "session",
        "A folder that it writes to is full or read-only.",
        _folders,
    ),
    # The rest are ortrocm's own. conda and system packages overwrite pip's with no record.
    Symptom(
        r"this ONNX Runtime has no \w+Provider",
        "installation",
        "The provider's library is left from another ONNX Runtime, which this one has overwritten.",
        lambda _: wheels.replacement(),
    ),
    Symptom(
        r"AMD's plugin lists no GPU",
        "access",
        "The plugin gets its GPUs from there, and WSL2 and some sandboxes have none.",
        lambda _: "# Run it where the kernel's amdgpu driver has the GPU, with /sys visible.",
    ),
    Symptom(r"^OutOfMemoryError(?:.* The (session's|process) limit)?", "session", "", _memory),
)


def recognise(evidence: str) -> tuple[Symptom, str] | None:
    """The first symptom in it, and the fix."""
    for symptom in SYMPTOMS:
        if match := re.search(symptom.pattern, evidence):
            return symptom, symptom.fix(match)
    return None


def harmed_gpu(result: child.Result) -> bool:
    """A process that never answered may be waiting for a GPU that has hung."""
    return result.hung or any(re.search(each.pattern, result.evidence) for each in _HARMFUL)
