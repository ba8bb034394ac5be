"""A GPU as users see it, and the ways to name one."""

import numbers
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ortrocm.sizes import unquoted

_PCI_ADDRESS = re.compile(r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")
# PyTorch and ONNX Runtime call AMD GPUs "cuda" too. With no number it is the first, as there.
_INDEX = re.compile(r"(?:(?:cuda|gpu|hip|rocm)\s*(?::\s*)?)?(-?[0-9]{1,9})|cuda|gpu|hip|rocm")
_UUID = re.compile(r"gpu-(?:[0-9a-f]{16}|xx)")


@dataclass(frozen=True)
class Device:
    """A GPU that this process can use. `index` is its HIP ordinal."""

    index: int
    pci_address: str
    uuid: str
    name: str
    arch: str
    integrated: bool

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.name}, {self.pci_address})"


def parse_device(value: object, setting: str = "device") -> int | str | Device:
    """An index, a Device, or a PCI address or UUID in the spelling that Device has."""
    advice = 'Give an index like 0, a PCI address like "0000:c3:00.0" or a UUID like "GPU-0cc3...".'
    if isinstance(value, Device):
        return value
    from_torch = hasattr(value, "type") and hasattr(value, "index")
    if isinstance(value, bool) or not (from_torch or isinstance(value, str | numbers.Integral)):
        raise TypeError(f"{setting}={value!r} does not name a GPU. {advice}")
    text = unquoted(str(value)).lower()
    if match := _INDEX.fullmatch(text):
        return int(match[1] or 0)
    if match := _PCI_ADDRESS.fullmatch(text):
        return f"{int(match[1] or '0', 16):04x}:{match[2]}"
    if _UUID.fullmatch(text):
        return f"GPU-{text[4:].replace('x', 'X')}"
    if "," in text or text == "all":
        advice = f"A session runs on one; a SessionPool spreads over several. {advice}"
    raise ValueError(f"{setting}={value!r} does not name a GPU. {advice}")


def matching(wanted: int | str | Device, devices: Sequence[Device]) -> list[Device]:
    if isinstance(wanted, Device):
        if wanted in devices:
            return [wanted]
        # It was listed in a process that numbers the GPUs differently.
        return [d for d in devices if (d.pci_address, d.uuid) == (wanted.pci_address, wanted.uuid)]
    return [d for d in devices if wanted in (d.index, d.pci_address, d.uuid)]
