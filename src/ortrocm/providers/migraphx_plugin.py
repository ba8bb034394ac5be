"""AMD's MIGraphX plugin, which stock ONNX Runtime loads. On ROCm 10 there is no other provider.

What is said of it here holds for onnxruntime/onnxruntime-ep-amdgpu at a2ea3b2.
"""

import functools
from collections.abc import Mapping
from typing import Any

from ortrocm import _native, installation
from ortrocm._native import LibraryKind
from ortrocm.errors import warn
from ortrocm.hardware import libraries
from ortrocm.hardware.device import Device
from ortrocm.providers import plugin_memory, plugin_registration
from ortrocm.providers.migraphx_base import MigraphxBase
from ortrocm.providers.options import MIGRAPHX, PLUGIN, Options, is_on

_RECORD_PIECES = "session.record_ep_graph_assignment_info"
_NO_STREAMS = "cpu_control_flow"


class MigraphxPlugin(MigraphxBase):
    library = installation.PLUGIN_FILE
    hooked = ((library, LibraryKind.PROVIDER), ("libmigraphx", LibraryKind.COMPILER))
    is_plugin = True

    def __init__(self, name: str = MIGRAPHX) -> None:
        self.name = name  # the one that it is, or will be, registered under

    @property
    def dialect(self) -> str:
        return PLUGIN

    def is_tested_build(self) -> bool:
        return all(map(_is_tested, libraries.loaded(self.library)))

    def waits_for_its_kernels(self) -> bool:
        """Later builds wait only at the end of a run (kLegacyComputeSync in mgx_ep.h)."""
        return self.is_tested_build()

    def register(self, device: Device) -> str | None:
        from ortrocm.ort.versions import VERSION

        if VERSION < (1, 24):
            return "AMD's plugin needs ONNX Runtime 1.24 or later. Upgrade the onnxruntime package."
        try:
            plugin_registration.register(self.name)
        except Exception as error:
            return f"AMD's plugin cannot be loaded: {error}. {installation.PLUGIN_ADVICE}"
        if not (listed := self._devices()):
            return "AMD's plugin lists no GPU: ONNX Runtime finds no AMD card in /sys/class/drm."
        if device.index not in listed:
            return (
                f"AMD's plugin lists one device for each card, {len(listed)} here, and not "
                f"{device}. Make that GPU device 0 with `ortrocm run --device`."
            )
        plugin_memory.take_names()
        return None

    def request(
        self, session_options: Any, providers: Mapping[str, Options]
    ) -> tuple[list[str], list[Options]]:
        """Naming it in `providers`, or naming any other beside it, silently gives the CPU."""
        from ortrocm.ort import c_api

        options = providers[self.name]
        c_api.set_config_entry(session_options, _RECORD_PIECES, "1")
        if session_options.has_providers():  # the program has attached it
            for key, value in options.items():
                c_api.set_config_entry(session_options, f"ep.{self.name.lower()}.{key}", value)
        else:
            # The device decides where inputs and outputs go, and the option where the weights do.
            device = self._devices()[int(options["device_id"])]
            session_options.add_provider_for_devices([device], options)
        return [], []

    def amend(self, native: Any, options: Options) -> Options:
        """With streams, it crashes the process when a CPU node lies between two of its pieces."""
        pieces = [p for p in native.get_provider_graph_assignment_info() if p.ep_name == self.name]
        return {_NO_STREAMS: "1", **options} if len(pieces) > 1 else options

    def explain_amendment(self, given: Options, amended: Options) -> str | None:
        """Its side effects are in the constructor and in GetCapability, in mgx_ep.cc."""
        if _NO_STREAMS in given or _NO_STREAMS not in amended:
            return None
        line = (
            f"{_NO_STREAMS}=1, because the plugin can crash on a model in several pieces; Cast, "
            "Greater, If, Loop and Scan then run on the CPU, and HIP graphs are off"
        )
        if is_on(given.get("hip_graph_enable")):
            warn(f"hip_graph_enable has no effect: ortrocm has set {line}.")
        return line

    def can_trim_arena(self, given: Options) -> bool:
        return False  # it has none

    def caveat(self, device: Device, session_options: Any) -> str | None:
        # It compiles on the thread's current GPU, which is 0 on ONNX Runtime's own threads.
        if device.index and session_options.execution_mode.name == "ORT_PARALLEL":
            return (
                f"With ORT_PARALLEL, MIGraphX may put weights on GPU 0 and not on {device}. Use "
                "ORT_SEQUENTIAL, or make that GPU device 0 with `ortrocm run --device`."
            )
        return None

    def _devices(self) -> dict[int, Any]:
        mine = (d for d in plugin_registration.devices() if d.ep_name == self.name)
        return {plugin_registration.ordinal(device): device for device in mine}


@functools.cache
def _is_tested(path: str) -> bool:
    from ortrocm.ort import versions

    return versions.is_tested_plugin(_native.library_image(path))
