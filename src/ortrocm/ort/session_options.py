"""Finds out what a SessionOptions holds, of which its Python class shows only a part."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

import numpy
import onnxruntime

from ortrocm import _native
from ortrocm.ort import c_api, copying
from ortrocm.ort.versions import VERSION

T = TypeVar("T")

# Up to 1.22 entries cannot be listed, but those releases no longer change. Of all keys in their
# onnxruntime_session_options_config_keys.h, only these make a load write files or keep state.
_KEYS_WITH_EFFECTS = (
    "ep.context_enable",
    "ep.share_ep_contexts",
    "session.collect_node_memory_stats_to_file",
    "session.debug_layout_transformation",
    "session.node_partition_config_file",
    "session.resource_cuda_partitioning_settings",
)


def config_keys(options: Any) -> list[str]:
    """All that are set, or up to 1.22 all that matter. It needs the C API."""
    if VERSION >= (1, 23):
        return _native.config_keys(options)
    return [key for key in _KEYS_WITH_EFFECTS if c_api.config_entry(options, key) is not None]


def hold_initializers(options: Any, names: Collection[str], files: Collection[str]) -> bool:
    """Options point into the caller's arrays, and show it only by refusing the same name again."""
    if not names or copying.obstacle(options):
        return False
    probe, array = copying.copy(options), numpy.zeros(1, numpy.uint8)
    value = onnxruntime.OrtValue.ortvalue_from_numpy(array)
    try:
        probe.add_external_initializers(list(names), [value] * len(names))
        for name in names:
            probe.add_initializer(name, value)
        if files and hasattr(probe, "add_external_initializers_from_files_in_memory"):
            count = len(files)
            probe.add_external_initializers_from_files_in_memory(
                list(files), [array] * count, [1] * count
            )
    except RuntimeError:
        return True
    return False


def despite_cancellation(options: Any, load: Callable[[], T]) -> T:
    """For a load that the program has not asked for, and so cannot have meant to cancel.

    Every copy of the options shares one flag with the program's own, and nothing but a cancelled
    load shows that it is set (SessionOptions::load_cancellation_flag in session_options.h, 1.22).
    """
    try:
        return load()
    except Exception as error:
        if "MODEL_LOAD_CANCELED" not in str(error):  # its class depends on where the load stopped
            raise
        options.set_load_cancellation_flag(False)
    try:
        return load()
    finally:
        options.set_load_cancellation_flag(True)
