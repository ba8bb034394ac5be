"""Which package has a library that is missing, on this distribution and for this ROCm."""

import contextlib
import platform
import re
from collections.abc import Collection

from ortrocm.doctor import releases, rocm, wheels
from ortrocm.doctor.finding import lines
from ortrocm.doctor.releases import dotted
from ortrocm.doctor.shell import as_root, pip, quote

# By os-release's ID or ID_LIKE.
_INSTALLERS = {
    "debian": "apt install",
    "ubuntu": "apt install",
    "fedora": "dnf install",
    "rhel": "dnf install",
    "suse": "zypper install",
    "arch": "pacman -S",
}
# AMD's names up to ROCm 7.2, which Arch has too (archlinux.org/packages: miopen-hip, rocm-hip-sdk).
_AMD_NAMES = {
    "libamdhip64": "hip-runtime-amd",
    "libhiprtc": "hip-runtime-amd",
    "libamd_comgr": "comgr",
    "libhsa-runtime64": "hsa-rocr",
    "libMIOpen": "miopen-hip",
    "librocm_smi64": "rocm-smi-lib",
    "libroctracer64": "roctracer",
    "libroctx64": "roctracer",
}
_NAMED_AS_ITS_PACKAGE = re.compile(
    r"lib(migraphx|rccl|hipblaslt|(?:hip|roc)(?:blas|fft|rand|solver|sparse)(?=\.so))"
)
# From this release AMD splits ROCm into other packages, and MIGraphX is not among them.
_REPACKAGED = (7, 9)


def distribution() -> str:
    """Its family, or nothing if the doctor does not know that."""
    with contextlib.suppress(OSError):
        fields = platform.freedesktop_os_release()
        names = (fields["ID"], *fields.get("ID_LIKE", "").split())
        return next((name for name in names if name in _INSTALLERS), "")
    return ""


def amd_name(soname: str) -> str | None:
    """None if the library is no part of ROCm."""
    match = _NAMED_AS_ITS_PACKAGE.match(soname)
    return match[1] if match else _AMD_NAMES.get(soname.partition(".so")[0])


def providing(sonames: Collection[str]) -> str:
    of_rocm = [soname for soname in sonames if amd_name(soname)]
    return lines(
        _from_rocm(of_rocm) if of_rocm else "",
        _from_distribution([soname for soname in sonames if soname not in of_rocm]),
    )


def _from_rocm(sonames: list[str]) -> str:
    found = next((each for each in rocm.installations() if each.origin != "PyTorch"), None)
    release = (found and found.release) or wheels.built_for()
    migraphx = [soname for soname in sonames if amd_name(soname) == "migraphx"]
    if wheels.providers() == [wheels.plugin()] or (release and release >= _REPACKAGED):
        rest = ", ".join(soname for soname in sonames if soname not in migraphx)
        advice = f"# Install the parts of ROCm {dotted(release or (10,))} that have {rest}:"
        return lines(
            f"{advice} {releases.ROCM_GUIDE}" if rest else "",
            _migraphx_by_pip(wheels.built_for() or release) if migraphx else "",
        )
    if found and found.origin == "distribution":
        return _from_distribution(sonames)
    wanted = f"ROCm {dotted(release[:2])}" if release else "ROCm"
    own = distribution() in ("fedora", "arch")  # these package all of ROCm themselves
    if own and not found:
        return lines(f"# The provider needs {wanted}:", _from_distribution(sonames))
    remark = f"# Add AMD's repository for {wanted} ({releases.ROCM_GUIDE}), then:"
    names = dict.fromkeys(filter(None, map(amd_name, sonames)))
    return lines("" if found else remark, _install(names))


def _migraphx_by_pip(release: releases.Release | None) -> str:
    wheel = wheels.fitting(release, releases.PLUGIN) if release else None
    if not wheel:
        return f"# Install the MIGraphX of this ROCm: {releases.MIGRAPHX_PAGE}"
    return pip("install", *(a for a in wheel.arguments if not a.startswith(releases.PLUGIN)))


def _from_distribution(sonames: list[str]) -> str:
    family = distribution()
    if not sonames:
        return ""
    if family in ("fedora", "rhel", "suse"):  # an RPM provides its sonames
        return _install([f"{soname}()(64bit)" for soname in sonames])
    if family in ("debian", "ubuntu"):
        hint = "# If a package has another name, `apt-file search` with the library's finds it."
        return lines(hint, _install([_debian_name(soname) for soname in sonames]))
    if family == "arch" and all(names := [amd_name(soname) or "" for soname in sonames]):
        return _install(dict.fromkeys(names))
    return f"# Install your distribution's packages of {', '.join(sonames)}."


def _debian_name(soname: str) -> str:
    """Debian Policy, 8.1."""
    name = re.sub(r"(\d)\.so\.", r"\1-", soname)
    return re.sub(r"\.so(\.|$)", "", name).replace("_", "-").lower()


def _install(names: Collection[str]) -> str:
    if installer := _INSTALLERS.get(distribution()):
        return as_root(f"{installer} {' '.join(map(quote, names))}")
    return f"# Install your distribution's packages of {', '.join(names)}."
