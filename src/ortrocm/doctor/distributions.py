"""Checks who owns the `onnxruntime` folder. Every build installs into it, and pip lets them."""

import os

from ortrocm import installation
from ortrocm.doctor import releases, rocm, wheels
from ortrocm.doctor.finding import ERROR, Finding
from ortrocm.text import printable


def check() -> list[Finding]:
    folder, owners = installation.package_folder(), wheels.owners()
    site = os.path.realpath(folder.parent) if folder else None
    if folder and owners and all(owner.site != site for owner in owners):
        if installation.provider_libraries() or (wheels.plugin() and (folder / "capi").is_dir()):
            return []  # a build from source
        cause = printable(f"{folder} hides {owners[0]}, which is in {owners[0].site}.")
        return [Finding("installation", ERROR, cause, "# Rename it, or take it off PYTHONPATH.")]
    cause = _cause(owners, site) or _lack_of_provider([o for o in owners if o.site == site])
    if not cause:
        return []
    return [Finding("installation", ERROR, printable(cause), wheels.replacement())]


def _lack_of_provider(owners: list[wheels.Owner]) -> str:
    folder = installation.package_folder()
    if not folder:
        return "ONNX Runtime is not installed."
    if installation.provider_libraries():
        return ""
    if wheels.plugin():
        needed = releases.STOCK_FOR_PLUGIN
        old = [owner for owner in owners if (rocm.parse_release(owner.version) or needed) < needed]
        return f"AMD's plugin needs {releases.dotted(needed)}, and {old[0]} is here." if old else ""
    cause = f"{owners[0] if owners else folder} has no provider for AMD GPUs."
    if version := rocm.version_of(releases.PLUGIN):
        cause += f" {releases.PLUGIN} {version} is a placeholder, with no library in it."
    return cause


def _cause(owners: list[wheels.Owner], site: str | None) -> str:
    here = [owner for owner in owners if site in (owner.site, None)]
    if len(here) > 1:
        return (
            f"{' and '.join(map(str, here))} each own {here[0].site}/onnxruntime, and the last "
            "one installed has overwritten the rest."
        )
    if not here:
        return ""
    (owner,) = here
    if gone := wheels.lost_files(owner):
        return (
            f"{owner} owns {owner.site}/onnxruntime, but {len(gone)} of its {len(owner.files)} "
            "files are gone, as they are after another ONNX Runtime has been uninstalled."
        )
    if len(owners) > 1 and not wheels.providers():
        hidden = ", ".join(f"{other} in {other.site}" for other in owners if other != owner)
        return f"{owner} in {owner.site} has no provider for AMD GPUs, and hides {hidden}."
    return ""
