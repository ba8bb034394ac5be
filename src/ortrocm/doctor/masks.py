"""Checks the variables that hide GPUs. Hiding some on purpose is no finding."""

import os
import re

from ortrocm import _native
from ortrocm.doctor import shell
from ortrocm.doctor.finding import ERROR, WARNING, Finding, lines
from ortrocm.hardware.discovery import PASSED_OVER, open_error, under_masks
from ortrocm.hardware.topology import Node, Topology
from ortrocm.hardware.visibility import Masks, hip_variable
from ortrocm.text import printable

_NVIDIA_NAME = re.compile(r"GPU-[0-9a-f]{8}-|MIG-", re.IGNORECASE)


def check(topology: Topology) -> list[Finding]:
    nodes = [node for node in topology.nodes if not _passed_over(node)]
    masks = Masks(*_native.visibility_masks())
    visible, hidden = under_masks(nodes, masks)
    rocr_left, _ = under_masks(nodes, Masks(masks.rocr))
    name, mask = hip_variable(masks) or ("", "")
    # An entry that selects nothing ends the list, so fewer GPUs are left than were named.
    rocr_is_wrong = len(rocr_left) < max(len(_entries(masks.rocr)), 1)
    if not hidden or not (rocr_is_wrong or len(visible) < max(len(_entries(mask)), 1)):
        return _ignored_variable(nodes, masks)

    head = "A variable names a GPU that it does not select:" if visible else "Every GPU is hidden:"
    rows = [f"  {node.name} at {node.pci_address}: {why}" for node, why in hidden.items()]
    if _NVIDIA_NAME.search(mask):
        rows.append(f"{name} names an NVIDIA GPU, and HIP obeys that variable too.")
    # The fixes keep every entry that names a GPU: on a shared host the others are not the user's.
    fixes = []
    if rocr_is_wrong:
        valid = [e for e in _entries(masks.rocr) if under_masks(nodes, Masks(rocr=e))[0]]
        rows += _useless("ROCR_VISIBLE_DEVICES", masks.rocr, valid)
        rocr = ",".join(valid) or None
        fixes.append(shell.exports({"ROCR_VISIBLE_DEVICES": rocr}))
        rocr_left, _ = under_masks(nodes, Masks(rocr))
    if len(under_masks(rocr_left, masks._replace(rocr=None))[0]) < max(len(_entries(mask)), 1):
        valid = [e for e in _entries(mask) if under_masks(rocr_left, Masks(hip=e))[0]]
        rows += _useless(name, mask, valid)
        if not valid or mask == masks.rocr:  # the same list twice means all that ROCr leaves
            valid = [str(index) for index in range(len(rocr_left))]
        fixes.append(shell.exports({"HIP_VISIBLE_DEVICES": ",".join(valid)}))
    return [Finding("visibility", WARNING if visible else ERROR, lines(head, *rows), lines(*fixes))]


def _useless(name: str, mask: str | None, valid: list[str]) -> list[str]:
    wrong = [entry for entry in _entries(mask) if entry not in valid]
    if wrong:
        entries = printable(", ".join(wrong))
        return [f"In {name}, {entries} selects no GPU, and the list ends there."]
    return [f"In {name}, a space, quote, repeat or empty entry ends the list."] if mask else []


def _ignored_variable(nodes: list[Node], masks: Masks) -> list[Finding]:
    value = os.environ.get("GPU_DEVICE_ORDINAL")
    if not value or len(nodes) < 2 or masks != Masks():
        return []
    cause = f"GPU_DEVICE_ORDINAL={value!r} hides nothing: only OpenCL reads it."
    return [Finding("visibility", WARNING, cause, shell.exports({"HIP_VISIBLE_DEVICES": value}))]


def _entries(mask: str | None) -> list[str]:
    entries = (entry.strip(" \t\"'") for entry in (mask or "").split(","))
    return list(dict.fromkeys(filter(None, entries)))


def _passed_over(node: Node) -> bool:
    error = open_error(node.render_node)
    return error is not None and error.errno in PASSED_OVER
