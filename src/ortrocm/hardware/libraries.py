"""Chooses which copy of a vendor library to open.

The first copy loaded under a soname is the one that everybody gets, so opening the wrong one
early would change what ONNX Runtime or PyTorch runs on.
"""

import functools
import os
from dataclasses import dataclass
from pathlib import Path

from ortrocm import _native, installation

HIP = "libamdhip64"
ROCM_SMI = "librocm_smi64"
AMD_SMI = "libamd_smi"

_SONAME_ENDINGS = (".so", ".so.7", ".so.6", ".so.5", ".so.1")


@dataclass(frozen=True)
class Linkage:
    """What a library needs, and where it tells the loader to look."""

    needed: tuple[str, ...]
    rpath: tuple[str, ...]
    runpath: tuple[str, ...]

    @property
    def folders(self) -> list[str]:
        """In the loader's order; after them it tries the system's folders."""
        rpath = () if self.runpath else self.rpath
        # An empty entry means the working directory, which is no place to take a driver from.
        folders = (*rpath, *os.environ.get("LD_LIBRARY_PATH", "").split(":"), *self.runpath)
        return [folder for folder in folders if folder]


def loaded(stem: str) -> tuple[str, ...]:
    """The paths of the copies that are in the process."""
    return _loaded(stem, _native.loader_generation())


def candidates(stem: str) -> tuple[str, ...]:
    """What to hand to the loader, best first."""
    return _candidates(stem, _native.loader_generation())


def provider_needs(stem: str) -> list[str]:
    """Where the installed providers would look for this library, in their order."""
    places = []
    for provider in map(read_linkage, installation.hip_clients()):
        for soname in (name for name in provider.needed if name.startswith(stem)):
            places += [*(f"{folder}/{soname}" for folder in provider.folders), soname]
    return places


def load_providers_hip() -> bool:
    """Loads the HIP that a provider will bind to, even beside another copy. False if it cannot."""
    if _native.library_exporting_globally("hipGetDeviceCount") or _with_providers_soname():
        return True
    try:
        _native.Hip(provider_needs(HIP))
    except _native.Failure:
        return False
    return True


def rocm_folders() -> list[str]:
    roots = (os.environ.get("ROCM_PATH"), os.environ.get("ROCM_HOME"), "/opt/rocm")
    return [f"{root}/lib" for root in roots if root]


@functools.cache
def read_linkage(library: Path) -> Linkage:
    from elftools.common.exceptions import ELFError
    from elftools.elf.dynamic import DynamicSection
    from elftools.elf.elffile import ELFFile

    found: dict[str, list[str]] = {"needed": [], "rpath": [], "runpath": []}
    try:
        with library.open("rb") as file:
            section = ELFFile(file).get_section_by_name(".dynamic")
            for tag in section.iter_tags() if isinstance(section, DynamicSection) else ():
                for name in found.keys() & vars(tag).keys():
                    text = getattr(tag, name).replace("${ORIGIN}", "$ORIGIN")
                    found[name] += text.replace("$ORIGIN", str(library.parent)).split(":")
    except (OSError, ELFError):
        pass  # the loader reports a broken library better, when a session needs it
    return Linkage(**{name: tuple(values) for name, values in found.items()})


@functools.lru_cache(maxsize=16)
def _loaded(stem: str, generation: int) -> tuple[str, ...]:
    return tuple(p for p in _native.loaded_libraries() if p.rpartition("/")[2].startswith(stem))


@functools.lru_cache(maxsize=16)
def _candidates(stem: str, generation: int) -> tuple[str, ...]:
    if copies := loaded(stem):
        return (_hip_in_use(copies) if stem == HIP else copies[0],)
    sonames = [stem + ending for ending in _SONAME_ENDINGS]
    in_rocm = [f"{folder}/{soname}" for folder in rocm_folders() for soname in sonames]
    return tuple(dict.fromkeys([*provider_needs(stem), *sonames, *in_rocm]))


def _hip_in_use(copies: tuple[str, ...]) -> str:
    """Among loaded copies, the one that the provider's calls go to, or would go to."""
    providers = [
        path
        for name in (*installation.PROVIDER_FILES, installation.PLUGIN_FILE)
        for path in loaded(name)
    ]
    preferred = [_native.library_bound_by(path, "hipGetDeviceCount") for path in providers]
    preferred.append(_native.library_exporting_globally("hipGetDeviceCount"))
    if len(copies) > 1:
        preferred.append(_with_providers_soname())
    return next((path for path in preferred if path in copies), copies[0])


def _with_providers_soname() -> str:
    sonames = [place for place in provider_needs(HIP) if "/" not in place]
    return _native.library_loaded_as(sonames[0], "hipGetDeviceCount") if sonames else ""
