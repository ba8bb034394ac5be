"""Checks that there are kernels for each GPU, and what HSA_OVERRIDE_GFX_VERSION does to it."""

import glob
import os
import re
from dataclasses import dataclass

from ortrocm.doctor import linkage, releases, rocm, shell, wheels
from ortrocm.doctor.finding import ERROR, WARNING, Finding, lines
from ortrocm.hardware import support
from ortrocm.hardware.device import Device
from ortrocm.hardware.discovery import survey
from ortrocm.hardware.support import OVERRIDE
from ortrocm.hardware.topology import Node, Topology
from ortrocm.sharing.placement import preferred


@dataclass(frozen=True)
class _Kernels:
    """The targets that are installed. A list is empty where it cannot be read."""

    of_wheel: list[str]
    of_rocblas: list[str]

    def lacking(self, target: str) -> str:
        """What has none for the target, if anything."""
        if self.of_wheel and not support.covers(self.of_wheel, target):
            return "the wheel"
        if self.of_rocblas:  # distributions build for more GPUs than AMD does
            return "" if support.covers(self.of_rocblas, target) else "rocBLAS"
        in_table = support.rocm_supports(target, wheels.rocm_release() or ())
        return "" if self.of_wheel or in_table else "AMD's ROCm"


def check(topology: Topology, chosen: Device | None, *, ran: bool) -> list[Finding]:
    """`chosen` is where the trial session went. One fix serves all GPUs, as an override does."""
    gpus = survey().gpus if topology.nodes else ()  # on WSL2 a survey would start HIP here
    usual = preferred(gpus)
    nodes = {g.device: g.node for g in gpus if g.node and (g in usual or g.device == chosen)}
    if not nodes:
        return []
    chosen = chosen or preferred(support.supported(gpus))[0].device
    kernels = _Kernels(support.wheel_targets(), _rocblas_targets())
    problems = {d: problem for d, node in nodes.items() if (problem := _problem(node, kernels))}
    if not problems:
        return []

    rows = [f"{device}: {problem}" for device, problem in problems.items()]
    for name, built in (("the wheel", kernels.of_wheel), ("rocBLAS", kernels.of_rocblas)):
        rows += [f"  {name}'s targets: {', '.join(built)}"] * bool(built)
    # MIGraphX compiles most kernels itself, so a model may never need those that rocBLAS lacks.
    only_libraries = ran and re.match("rocBLAS|AMD's ROCm", problems.get(chosen, ""))
    severity = ERROR if chosen in problems and not only_libraries else WARNING
    return [Finding("kernels", severity, lines(*rows), _fix(nodes, chosen, kernels))]


def _variable(node: Node) -> str | None:
    return next((v for v in (f"{OVERRIDE}_{node.number}", OVERRIDE) if v in os.environ), None)


def _target(version: str) -> str | None:
    match = re.fullmatch(r"\s*(\d{1,2})\.(\d{1,2})\.(\d{1,2})", version)
    return "gfx{}{:x}{:x}".format(*map(int, match.groups())) if match else None


def _problem(node: Node, kernels: _Kernels) -> str:
    variable = _variable(node)
    target = _target(os.environ[variable]) if variable else node.arch
    override = f"{variable}={os.environ[variable]!r}" if variable else "none"
    override += f", which is {target}" if variable and target else ""
    if not target:
        problem = "the override is not three numbers, which stops ROCm from starting."
    elif _generation(target) != _generation(node.arch):
        problem = "the override is of another generation, so kernels crash or miscompute."
    elif lacking := kernels.lacking(target):
        problem = f"{lacking} has no kernels for {target}."
    else:
        return ""
    return lines(problem, f"  real target: {node.arch}", f"  override: {override}")


def _fix(nodes: dict[Device, Node], chosen: Device, kernels: _Kernels) -> str:
    wanted = {node: _override(node, kernels) for node in nodes.values()}
    hopeless = [d for d, node in nodes.items() if not wanted[node] and kernels.lacking(node.arch)]
    usable = [device for device in nodes if device not in hopeless]
    changes: dict[str, str | None] = dict.fromkeys(filter(None, map(_variable, wanted)))
    if len({_target(version) if version else n.arch for n, version in wanted.items()}) == 1:
        changes[OVERRIDE] = next(filter(None, wanted.values()), None)
    else:  # one for all would disguise the others too
        changes |= {f"{OVERRIDE}_{n.number}": version for n, version in wanted.items() if version}
        changes[OVERRIDE] = None
    if chosen in hopeless and usable:
        changes["ORTROCM_DEVICE"] = str(usable[0].index)
    fix = shell.exports({name: v for name, v in changes.items() if os.environ.get(name) != v})
    if usable:
        return fix or f"# Nothing needs doing: sessions take {chosen}."
    return lines(fix, _other_software(nodes[hopeless[0]].arch, kernels))


def _override(node: Node, kernels: _Kernels) -> str | None:
    """The value that this GPU should have. One that the user has set stays, if it works."""
    if (variable := _variable(node)) and not _problem(node, kernels):
        value = os.environ[variable]
        return None if _target(value) == node.arch else value
    relative = support.relative_of(node.arch)
    if relative and kernels.lacking(node.arch) and not kernels.lacking(relative):
        return ".".join((relative[3:-2], *relative[-2:]))
    return None


def _other_software(arch: str, kernels: _Kernels) -> str:
    release = wheels.rocm_release()
    in_rocm = not _Kernels([], kernels.of_rocblas).lacking(arch)
    if in_rocm and (not release or wheels.fitting(release, releases.MIGRAPHX)):
        remark = "# MIGraphX compiles for the GPU that it finds, if ROCm supports that GPU."
        return lines(remark, wheels.replacement(releases.MIGRAPHX))
    first = support.FIRST_SPLIT_BY_TARGET
    if support.rocm_supports(arch) and (release or ()) < first:
        return f"# Install a ROCm that has kernels for {arch}: {releases.ROCM_GUIDE}"
    served = filter(None, (arch, support.relative_of(arch)))
    if target := next((each for each in served if support.rocm_supports(each, first)), None):
        return lines(
            f"# AMD's ROCm has kernels for {target} from {releases.dotted(first)}, in pip's "
            f"rocm[libraries,device-{target}]. Install that, and run the doctor again:",
            f"# {releases.ROCM_GUIDE}",
        )
    return f"# No published wheel and ROCm serve {arch}, and no override makes them."


def _generation(target: str) -> str:
    """RDNA 1 and 2 share a major number, and so do Vega and each CDNA."""
    major, minor = target[3:-2], target[-2]
    if target in ("gfx908", "gfx90a"):
        return target
    return f"{major}-{minor}" if major in ("9", "10") else major


def _rocblas_targets() -> list[str]:
    """rocBLAS reads its kernels from files beside itself (tensile_host.cpp)."""
    found = linkage.needs(wheels.providers()).found
    stems = ("librocblas.", "libamdhip64.")  # MIGraphX loads rocBLAS late
    beside = [str(path.parent) for soname, path in found.items() if soname.startswith(stems)]
    current = rocm.current()  # pip's has HIP and rocBLAS in different folders
    elsewhere = (
        current.folders if current and (not beside or {*beside} & {*current.folders}) else ()
    )
    names = set()
    for folder in map(glob.escape, {*beside, *elsewhere}):
        files = glob.glob(f"{folder}/rocblas/**/TensileLibrary_lazy_gfx*", recursive=True)
        names |= set(re.findall(r"_lazy_(gfx\d+(?:-\d)?-generic|gfx[0-9a-f]+)", str(files)))
    return sorted(names, key=lambda name: (len(name), name))
