"""Registers AMD's plugin with ONNX Runtime, and lets the program go on as if it had not.

ONNX Runtime is imported late here, because `import ortrocm` comes this way.
"""

import importlib
import os
import threading
from typing import Any

from ortrocm import _native, installation

_lock = threading.RLock()
_in_use: set[str] = set()  # the names under which ortrocm's sessions rely on it


def ep_devices() -> list[Any]:
    from ortrocm.ort import private

    return list(private.get_ep_devices())


def devices() -> list[Any]:
    """The plugin's, under whichever name and by whomever it was registered."""
    return [d for d in ep_devices() if _is_the_plugin(d.ep_metadata.get("library_path", ""))]


def ordinal(device: Any) -> int:
    """HIP's. The plugin pairs cards and ordinals in order, so `pci_bus_id` can be another's."""
    import onnxruntime

    return int(device.memory_info(onnxruntime.OrtDeviceMemoryType.DEFAULT).device_id)


def register(name: str) -> None:
    """Unless the program has. It starts HIP, so it must not precede a fork."""
    import onnxruntime

    from ortrocm.ort import private

    with _lock:
        if name in _in_use:
            return
        if name not in (device.ep_name for device in devices()):
            path = importlib.import_module(installation.PLUGIN_PACKAGE).get_library_path()
            for library in installation.plugin_prerequisites():
                _native.load_library(str(library))
            private.register_plugin(name, path)
        _in_use.add(name)
        onnxruntime.register_execution_provider_library = register_for_program
        onnxruntime.unregister_execution_provider_library = unregister_for_program


def register_for_program(name: str, path: str, /) -> None:
    """Registering a name twice raises, and the program cannot know that ortrocm was first."""
    from ortrocm.ort import private

    with _lock:
        if not (name in _in_use and _is_the_plugin(path)):
            private.register_plugin(name, path)


def unregister_for_program(name: str, /) -> None:
    """It stays: the program cannot know which of its sessions run on it, and they would crash."""
    from ortrocm.ort import private

    with _lock:
        if name not in _in_use:
            private.unregister_plugin(name)


def _is_the_plugin(path: str) -> bool:
    return os.path.basename(path).startswith(installation.PLUGIN_FILE)


os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]
