"""The ROCm provider, which ships up to ONNX Runtime 1.22."""

import os

from ortrocm import installation
from ortrocm._native import LibraryKind
from ortrocm.hardware.device import Device
from ortrocm.providers.options import ROCM, Options, is_on
from ortrocm.providers.provider import Provider

_NO_LIMIT = 2**64 - 1
# With these, work is queued on a stream other than the run's own, which breaks the stream rule.
_OTHER_STREAMS = {
    "enable_hip_graph": "a captured graph keeps using its tensors' addresses",
    "user_compute_stream": "the caller's stream may still be working when a run returns",
    "tunable_op_enable": "the tunable batched GEMM writes on HIP's null stream",
}


class Rocm(Provider):
    name = ROCM
    library = installation.ROCM_PROVIDER_FILE
    hooked = ((library, LibraryKind.PROVIDER),)
    only_to_load = (("ortrocm_load_only", ""),)  # it refuses this before it creates any handle
    limits_its_arena = True

    def attach(self, given: Options, device: Device, arena_limit: int | None) -> Options:
        options = super().attach(given, device, arena_limit)
        return {**options, "gpu_mem_limit": str(arena_limit or _NO_LIMIT)}

    def frugal(self, options: Options) -> Options:
        return {**options, "arena_extend_strategy": "kSameAsRequested"}

    def allocator_obstacle(self, given: Options) -> str | None:
        # A default that get_provider_options() reported, and the caller passed back, is no choice.
        if "arena_extend_strategy" in given and not _is_report(given):
            return "arena_extend_strategy is set"
        if is_on(os.environ.get("ORT_ROCM_TUNABLE_OP_ENABLE")):
            given = {**given, "tunable_op_enable": "1"}
        reasons = (why for name, why in _OTHER_STREAMS.items() if is_on(given.get(name)))
        return next(reasons, None)

    def foreign_allocator(self, given: Options) -> str | None:
        if is_on(given.get("gpu_external_alloc")):
            return "gpu_external_alloc takes the memory from another allocator"
        return None

    def can_trim_arena(self, given: Options) -> bool:
        return not is_on(given.get("enable_hip_graph"))

    def correct_report(self, reported: Options, limit: int | None) -> None:
        reported["gpu_mem_limit"] = str(limit or _NO_LIMIT)


def _is_report(given: Options) -> bool:
    return given["arena_extend_strategy"] == "kNextPowerOfTwo" and "gpu_external_free" in given
