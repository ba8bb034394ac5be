"""Lists AMD's plugin among the available providers, as programs expect of a built-in one.

It is registered only when it is needed, because that starts HIP and the program may yet fork.
"""

import contextlib
from typing import Any

from ortrocm.providers import plugin_registration
from ortrocm.providers.options import CPU, CUDA, MIGRAPHX


def replacements(*, as_cuda: bool) -> dict[int, Any]:
    """For ONNX Runtime's functions, by their ids."""
    from ortrocm.ort import private
    from ortrocm.providers.installed import usable_plugin

    if not usable_plugin() or not private.register_plugin:
        return {}
    promised = False

    def get_available_providers() -> list[str]:
        nonlocal promised
        promised = True
        rest = [name for name in private.get_available_providers() if name not in (MIGRAPHX, CPU)]
        return [MIGRAPHX, *rest, *[CUDA] * as_cuda, CPU]

    def get_ep_devices() -> list[Any]:
        # A program that has seen it listed may think that it is registered.
        if promised and not plugin_registration.devices():
            with contextlib.suppress(Exception):  # a session says why it cannot be loaded
                plugin_registration.register(MIGRAPHX)
        return plugin_registration.ep_devices()

    return {
        id(private.get_available_providers): get_available_providers,
        id(private.get_ep_devices): get_ep_devices,
        id(private.register_plugin): plugin_registration.register_for_program,
        id(private.unregister_plugin): plugin_registration.unregister_for_program,
        **({id(private.get_device): lambda: "GPU"} if as_cuda else {}),
    }
