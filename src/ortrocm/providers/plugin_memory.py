"""Makes "cuda" and "gpu" mean the plugin's memory, as they mean a built-in provider's.

To stock they mean another vendor's, and `bind_output` has no way to name AMD.
"""

import functools
from typing import Any

from ortrocm.providers.plugin_registration import ep_devices

_AMD, _NVIDIA, _NO_VENDOR = 0x1002, 0x10DE, 0

_names_are_ours = False


def take_names() -> None:
    """Unless another vendor's GPU is registered too, whose names they are."""
    global _names_are_ours
    import onnxruntime

    gpus = (d for d in ep_devices() if d.device.type == onnxruntime.OrtHardwareDeviceType.GPU)
    _names_are_ours = {device.ep_vendor for device in gpus} == {"AMD"}
    _wrap_make()


def on_amd(device: Any) -> Any:
    """The native OrtDevice that this one means."""
    kind = type(device)
    is_gpu = _names_are_ours and device.device_type() == kind.gpu()
    if is_gpu and device.vendor_id() in (_NVIDIA, _NO_VENDOR):
        return kind(kind.gpu(), kind.default_memory(), _AMD, device.device_id())
    return device


@functools.cache
def _wrap_make() -> None:
    """OrtValue names its devices through this."""
    from onnxruntime import OrtDevice

    from ortrocm.ort import private

    make = OrtDevice.make

    @functools.wraps(make)
    def make_on_amd(*arguments: Any, **keywords: Any) -> Any:
        return OrtDevice(on_amd(private.native_device(make(*arguments, **keywords))))

    OrtDevice.make = staticmethod(make_on_amd)
