"""The MIGraphX provider that is built into ONNX Runtime."""

from typing import Any

from ortrocm import installation
from ortrocm._native import LibraryKind
from ortrocm.hardware.device import Device
from ortrocm.providers.migraphx_base import MigraphxBase
from ortrocm.providers.options import MIGRAPHX, MIGRAPHX_CACHE_FOLDER, Options, without_quotes


class Migraphx(MigraphxBase):
    name = MIGRAPHX
    library = installation.MIGRAPHX_PROVIDER_FILE
    hooked = ((library, LibraryKind.PROVIDER), ("libmigraphx", LibraryKind.COMPILER))

    def is_tested_build(self) -> bool:
        from ortrocm.ort import versions

        return versions.is_tested_migraphx()

    def allocator_obstacle(self, given: Options) -> str | None:
        from ortrocm.ort.versions import VERSION

        if VERSION < (1, 23):
            return "MIGraphX takes no other before ONNX Runtime 1.23"
        return super().allocator_obstacle(given)

    def correct_report(self, reported: Options, limit: int | None) -> None:
        if MIGRAPHX_CACHE_FOLDER in reported:
            reported[MIGRAPHX_CACHE_FOLDER] = without_quotes(reported[MIGRAPHX_CACHE_FOLDER])
        if limit and "migraphx_mem_limit" in reported:
            reported["migraphx_mem_limit"] = str(limit)

    def caveat(self, device: Device, session_options: Any) -> str | None:
        # It runs on the thread's current GPU, which is 0 on the threads that ONNX Runtime starts.
        if device.index and session_options.execution_mode.name == "ORT_PARALLEL":
            return (
                f"With ORT_PARALLEL, MIGraphX runs on GPU 0 and not on {device}. Use "
                "ORT_SEQUENTIAL, or make that GPU device 0 with `ortrocm run --device`."
            )
        return None
