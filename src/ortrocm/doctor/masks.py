"""Checks the variables that hide GPUs. Hiding some on purpose is no finding."""

import errno
import os
import re

from ortrocm import _native
from ortrocm.doctor.finding import ERROR, WARNING, Finding, lines
from ortrocm.hardware.discovery import open_error, under_masks
from ortrocm.hardware.topology import Node, Topology
from ortrocm.hardware.visibility import Masks, hip_variable

_NVIDIA_NAME = re.compile(r"GPU-[0-9a-f]{8}-|MIG-", re.IGNORECASE)


def check(topology: Topology) -> list[Finding]:
    nodes = [node for node in topology.nodes if not _passed_over(node)]
    masks = Masks(*_native.visibility_masks())
    visible, hidden = under_masks(nodes, masks)
    rocr_left, _ = under_masks(nodes, Masks(masks.rocr))
    name, mask = hip_variable(masks) or ("", "")
    # An entry that selects nothing ends the list, so fewer GPUs are left than were named.
    rocr_is_wrong = len(rocr_left) < _named(masks.rocr) or not rocr_left
    hip_is_wrong = len(visible) < _named(mask) or not visible
    if not hidden or not (rocr_is_wrong or hip_is_wrong):
        return _ignored_variable(nodes)

    head = "A variable names a GPU that it does not select:" if visible else "Every GPU is hidden:"
    rows = [f"  {node.name} at {node.pci_address}: {why}" for node, why in hidden.items()]
    if _NVIDIA_NAME.search(mask):
        rows.append(f"{name} names an NVIDIA GPU, and HIP obeys that variable too.")
    fixes = []
    if rocr_is_wrong:
        rocr_left = nodes
        fixes.append("unset ROCR_VISIBLE_DEVICES")
    if len(under_masks(rocr_left, masks._replace(rocr=None))[0]) < max(_named(mask), 1):
        fixes.append(f"export HIP_VISIBLE_DEVICES={','.join(map(str, range(len(rocr_left))))}")
    return [Finding("visibility", WARNING if visible else ERROR, lines(head, *rows), lines(*fixes))]


def _ignored_variable(nodes: list[Node]) -> list[Finding]:
    value = os.environ.get("GPU_DEVICE_ORDINAL")
    if not value or len(nodes) < 2 or _native.visibility_masks() != Masks():
        return []
    cause = f"GPU_DEVICE_ORDINAL={value!r} hides nothing: only OpenCL reads it."
    return [Finding("visibility", WARNING, cause, f"export HIP_VISIBLE_DEVICES={value}")]


def _named(mask: str | None) -> int:
    return len({entry.strip() for entry in (mask or "").strip('"').split(",")} - {""})


def _passed_over(node: Node) -> bool:
    error = open_error(node.render_node)
    return error is not None and error.errno in (errno.ENOENT, errno.EPERM)
