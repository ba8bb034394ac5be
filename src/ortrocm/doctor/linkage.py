"""Finds every library that a provider needs and the loader would not find.

The loader itself stops at the first.
"""

import contextlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile

from ortrocm import installation
from ortrocm.doctor import packages, rocm, shell, wheels
from ortrocm.doctor.finding import ERROR, Finding, lines
from ortrocm.hardware import libraries
from ortrocm.text import printable

# ONNX Runtime loads the first itself, and ortrocm loads the second for the plugin.
_LOADED_FIRST = ("libonnxruntime_providers_shared.so", "libonnxruntime.so.1")


@dataclass
class Needs:
    """All that a provider needs, at any depth, by soname."""

    found: dict[str, Path] = field(default_factory=dict)
    off_path: dict[str, Path] = field(default_factory=dict)
    missing: dict[str, Path] = field(default_factory=dict)  # off the path or not, with who asks


def check() -> list[Finding]:
    """One finding for all providers, so that no fix undoes another's."""
    providers = wheels.providers()
    lacking = [provider for provider in providers if needs([provider]).missing]
    return [_finding(lacking)] if lacking else []


def needs(providers: Sequence[Path], elsewhere: Sequence[str] = ()) -> Needs:
    """It goes on through a library that is only `elsewhere`, to see what that lacks in turn."""
    result, seen = Needs(), set(_LOADED_FIRST)
    if wheels.plugin() in providers:  # ortrocm loads MIGraphX for it first, from pip's folder
        providers = installation.hip_clients()
        seen |= {".".join(library.name.split(".")[:3]) for library in providers}
    waiting: list[tuple[Path, tuple[str, ...]]] = [(provider, ()) for provider in providers]
    for library, inherited in waiting:
        linkage = libraries.read_linkage(library)
        # Unlike RUNPATH, an RPATH also serves the libraries further down.
        folders = [*linkage.folders, *(() if linkage.runpath else inherited)]
        folders += rocm.system_folders()
        for soname in [name for name in linkage.needed if name not in seen]:
            seen.add(soname)
            if path := _first(soname, folders):
                result.found[soname] = path
            else:
                result.missing[soname] = library
                if path := _first(soname, elsewhere) or _unversioned(soname, elsewhere):
                    result.off_path[soname] = path
            if path:
                waiting.append((path, (*linkage.rpath, *inherited)))
    return result


def _first(soname: str, folders: Sequence[str]) -> Path | None:
    return next(filter(os.path.exists, (Path(folder, soname) for folder in folders)), None)


def _unversioned(soname: str, folders: Sequence[str]) -> Path | None:
    """PyTorch's wheels have libhipblas.so.3 in a file named libhipblas.so, or rename it wholly."""
    wanted = wheels.built_for()
    alike = [
        folder
        for each in rocm.installations()
        if each.origin == "PyTorch" and wanted and (each.release or ())[:2] == wanted[:2]
        for folder in each.folders
    ]
    for folder in folders:
        path = Path(folder, f"{soname.partition('.so')[0]}.so")
        if os.path.exists(path) and (folder in alike or _soname(path) == soname):
            return path
    return None


def _soname(library: Path) -> str | None:
    with contextlib.suppress(OSError, ELFError), library.open("rb") as file:
        if isinstance(section := ELFFile(file).get_section_by_name(".dynamic"), DynamicSection):
            return next((vars(tag)["soname"] for tag in section.iter_tags("DT_SONAME")), None)
    return None


def _finding(providers: list[Path]) -> Finding:
    # Libraries of one release belong together, so the installation that has the most goes first.
    installations = rocm.installations()
    installations.sort(key=lambda each: -len(needs(providers, each.folders).off_path))
    elsewhere = [folder for each in installations for folder in each.folders]
    lacks = needs(providers, elsewhere)

    searched = [folder for p in providers for folder in libraries.read_linkage(p).folders]
    current = rocm.current()
    rows, other_release = [], bool(wheels.mismatch())
    for soname, importer in lacks.missing.items():
        if path := lacks.off_path.get(soname):
            name = "" if path.name == soname else f" as {path.name}"
            state = f"found in {path.parent}{name}, where the loader does not look"
        else:
            found = _versions(soname, [*searched, *elsewhere, *rocm.system_folders()])
            state = "found " + (", ".join(f"{d}/{name}" for name, d in found.items()) or "none")
            # With no word on what the provider was built for, its sonames tell.
            in_use = current and not set(found.values()).isdisjoint(current.folders)
            other_release |= bool(in_use and importer in providers and not wheels.built_for())
        asker = "" if importer in providers else f" (for {importer.name})"
        rows.append(printable(f"  wants {soname}{asker}: {state}"))

    absent = [soname for soname in lacks.missing if soname not in lacks.off_path]
    if other_release and any(map(packages.amd_name, absent)):
        # What the next wheel needs is another question, so nothing is installed for this one.
        rows.append(wheels.mismatch())
        fix = wheels.replacement()
    else:
        fix = lines(_bring_on_path(lacks.off_path, elsewhere), packages.providing(absent))
    names = " and ".join(provider.name for provider in providers)
    return Finding("libraries", ERROR, lines(f"{names} cannot be loaded:", *rows), fix)


def _bring_on_path(off_path: dict[str, Path], elsewhere: list[str]) -> str:
    # A link beside the file keeps its $ORIGIN, and the loader takes both names for one library.
    links = (
        f"ln -s {shell.quote(path.name)} {shell.quote(str(path.with_name(soname)))}"
        for soname, path in off_path.items()
        if path.name != soname
    )
    parents = {path.parent for path in off_path.values()}
    folders = [f for f in elsewhere if Path(f) in parents and f not in shell.search_path()]
    return lines(*links, shell.exports(shell.with_folders_first(folders)) if folders else "")


def _versions(soname: str, folders: list[str]) -> dict[str, str]:
    """The sonames that differ from this one at most in their number, each with its folder."""
    pattern = re.compile(re.escape(soname.partition(".so")[0]) + r"\.so(\.\d+)?")
    found: dict[str, str] = {}
    for folder in folders:
        with contextlib.suppress(OSError):
            names = sorted(filter(pattern.fullmatch, os.listdir(folder)))
            for name in names[1:] if len(names) > 1 and names[0].endswith(".so") else names:
                found.setdefault(name, folder)
    return found
