"""Checks who owns the `onnxruntime` folder. Every build installs into it, and pip lets them."""

import os

from ortrocm import installation
from ortrocm.doctor import wheels
from ortrocm.doctor.finding import ERROR, Finding


def check() -> list[Finding]:
    folder, owners = installation.package_folder(), wheels.owners()
    site = os.path.realpath(folder.parent) if folder else None
    if folder and owners and all(owner.site != site for owner in owners):
        if installation.provider_libraries():
            return []  # a build from source
        cause = f"{folder} hides {owners[0]}, which is in {owners[0].site}."
        return [Finding("installation", ERROR, cause, "# Rename it, or take it off PYTHONPATH.")]
    cause = _cause(owners, site)
    if not cause and not installation.provider_libraries():
        cause = f"{owners[0] if owners else folder} has no provider for AMD GPUs."
        cause = cause if folder else "ONNX Runtime is not installed."
    return [Finding("installation", ERROR, cause, wheels.replacement())] if cause else []


def _cause(owners: list[wheels.Owner], site: str | None) -> str:
    here = [owner for owner in owners if site in (owner.site, None)]
    if len(here) > 1:
        return (
            f"{' and '.join(map(str, here))} each own {here[0].site}/onnxruntime, and the last "
            "one installed has overwritten the rest. Remove all of them, then install one."
        )
    if not here:
        return ""
    (owner,) = here
    if gone := [name for name in owner.files if not os.path.exists(f"{owner.site}/{name}")]:
        return (
            f"{owner} owns {owner.site}/onnxruntime, but {len(gone)} of its {len(owner.files)} "
            "files are gone, as they are after another ONNX Runtime has been uninstalled."
        )
    if len(owners) > 1 and not installation.provider_libraries():
        hidden = ", ".join(f"{other} in {other.site}" for other in owners if other != owner)
        return f"{owner} in {owner.site} has no provider for AMD GPUs, and hides {hidden}."
    return ""
