"""Chooses a GPU."""

from collections.abc import Sequence

from ortrocm.hardware.device import Device


def preferred(devices: Sequence[Device]) -> list[Device]:
    """The discrete GPUs, or all of them if none is."""
    return [device for device in devices if not device.integrated] or list(devices)
