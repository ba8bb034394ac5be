"""Checks that the wheel has kernels for each GPU, and what HSA_OVERRIDE_GFX_VERSION does to it."""

import mmap
import os
import re

from ortrocm import installation
from ortrocm.doctor import wheels
from ortrocm.doctor.finding import ERROR, WARNING, Finding, lines
from ortrocm.hardware.device import Device
from ortrocm.hardware.discovery import survey
from ortrocm.hardware.topology import Node, Topology
from ortrocm.sharing.placement import preferred

_OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
_TARGET = re.compile(rb"amdgcn-amd-amdhsa--(gfx[0-9a-f]{3,4}\b|gfx\d+(?:-\d)?-generic)")


def check(topology: Topology, chosen: Device | None) -> list[Finding]:
    """`chosen` is where the trial session went."""
    if not topology.nodes:  # on WSL2 a survey would start HIP in this process
        return []
    gpus = list(survey().gpus)
    built = _wheel_targets() if gpus else []
    usual = [gpu.device for gpu in preferred(gpus)]
    chosen = chosen or next(iter(usual), None)
    problems: dict[tuple[str, str], list[Device]] = {}
    for gpu in gpus:
        in_use = gpu.device in (*usual, chosen)
        if in_use and gpu.node and (problem := _problem(gpu.node, built)):
            problems.setdefault(problem, []).append(gpu.device)
    return [
        Finding(
            "kernels",
            ERROR if chosen in devices else WARNING,
            f"{', '.join(map(str, devices))}: {cause}",
            fix,
        )
        for (cause, fix), devices in problems.items()
    ]


def _problem(node: Node, built: list[str]) -> tuple[str, str] | None:
    variable = next((v for v in (f"{_OVERRIDE}_{node.number}", _OVERRIDE) if v in os.environ), "")
    facts = [f"  real target: {node.arch}", "  override: none"]
    facts += [f"  the wheel's targets: {', '.join(built)}"] * bool(built)
    target, problem = node.arch, ""
    if variable:
        value = os.environ[variable]
        facts[1] = f"  override: {variable}={value!r}"
        if match := re.fullmatch(r"\s*(\d{1,2})\.(\d{1,2})\.(\d{1,2})", value):
            target = "gfx{}{:x}{:x}".format(*map(int, match.groups()))
            facts[1] += f", which is {target}"
            if _generation(target) != _generation(node.arch):
                problem = "the override is of another generation, so kernels crash or miscompute."
        else:
            problem = "the override is not three numbers, which stops ROCm from starting."
    if not problem and _covers(built, target):
        return None

    fixes = [f"unset {variable}"] if variable else []
    if not _covers(built, node.arch):
        fixes += ["# MIGraphX compiles for the GPU that it finds, if ROCm supports that GPU."]
        fixes += [wheels.replacement(wheels.MIGRAPHX)]
    return lines(problem or f"the wheel has no kernels for {target}.", *facts), lines(*fixes)


def _generation(target: str) -> str:
    """RDNA 1 and 2 share a major number, and so do Vega and each CDNA."""
    major, minor = target[3:-2], target[-2]
    if target in ("gfx908", "gfx90a"):
        return target
    return f"{major}-{minor}" if major in ("9", "10") else major


def _covers(built: list[str], target: str) -> bool:
    """With no names to read (MIGraphX has no kernels of its own), nothing can be said."""
    generic = (f"gfx{target[3:-2]}-generic", f"gfx{target[3:-2]}-{target[-2]}-generic")
    return not built or any(name in built for name in (target, *generic))


def _wheel_targets() -> list[str]:
    for provider in installation.provider_libraries()[:1]:
        try:
            with (
                open(provider, "rb") as file,
                mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data,
            ):
                names = {name.decode() for name in _TARGET.findall(data)}
        except (OSError, ValueError):
            return []  # the trial session reports a broken library
        return sorted(names, key=lambda name: (len(name), name))
    return []
