"""Reads the config entries of a RunOptions, which its Python class cannot list."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

import onnxruntime

from ortrocm.ort.versions import Private, untested

SHRINK = "memory.enable_memory_arena_shrinkage"
NO_SYNCHRONISE = "disable_synchronize_execution_providers"
_KNOWN_KEYS = (SHRINK, NO_SYNCHRONISE, "gpu_graph_id")  # all that the CPU and AMD providers read
_WORD = 8
_FARTHEST_LIST = 12 * _WORD

Read = Callable[[int, int], bytes]  # an address and a size


def config_entries(options: Any) -> dict[str, str]:
    """All of them, or on an untested release those with known keys."""
    if not isinstance(options, onnxruntime.RunOptions):
        return {}  # ONNX Runtime will say so
    offset = _offset_of_entries()
    entries = {}
    for key in _KNOWN_KEYS if offset is None else _keys(options, offset, ctypes.string_at):
        with contextlib.suppress(RuntimeError):
            entries[key] = options.get_run_config_entry(key)
    return entries


def _keys(options: Any, offset: int, read: Read) -> Iterator[str]:
    """RunOptions cannot list their keys, and say "not set" by a C++ exception. That takes longer
    than a small run, and may take the loader's lock with the GIL held.

    So this walks their std::unordered_map, whose nodes libstdc++ keeps in one list. A node starts
    with the pointer to the next, then its key's pointer and length.
    """

    def word(address: int) -> int:
        return int.from_bytes(read(address, _WORD), "little")

    # In a pybind11 instance the pointer to the C++ object follows Python's own header.
    node = word(word(id(options) + object.__basicsize__) + offset)
    while node:
        yield read(word(node + _WORD), word(node + 2 * _WORD)).decode()
        node = word(node)


@functools.cache
def _offset_of_entries() -> int | None:
    """Found by a trial, through reads that cannot crash. None if the layout is another."""
    if untested(Private.INSTANCE, Private.RUN_OPTIONS):
        return None
    options, keys = onnxruntime.RunOptions(), {"a", "a key too long to be stored in place"}
    for key in keys:
        options.add_run_config_entry(key, "")
    with contextlib.suppress(OSError), open("/proc/self/mem", "rb", buffering=0) as memory:

        def read(address: int, size: int) -> bytes:
            memory.seek(address)
            return memory.read(min(size, 64))

        for offset in range(0, _FARTHEST_LIST + 1, _WORD):
            with contextlib.suppress(OSError, OverflowError, ValueError):
                found = _keys(options, offset, read)
                if {next(found, None) for _ in range(len(keys) + 1)} == {*keys, None}:
                    return offset
    return None
