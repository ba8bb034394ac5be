"""Two things that ONNX Runtime's C API can do and its Python module cannot: take our allocator, and
copy a SessionOptions. csrc/bindings/onnxruntime.cpp is the other half."""

import functools
from typing import Any

import onnxruntime

from ortrocm import _native
from ortrocm.ort import PYTHON_MODULE
from ortrocm.ort.versions import VERSION, Private, untested

USE_ENV_ALLOCATORS = "session.use_env_allocators"


@functools.cache
def obstacle() -> str | None:
    """Why the C API cannot be used, or None. The other functions here need None."""
    if reason := untested(Private.INSTANCE, Private.SESSION_OPTIONS):
        return reason
    options = onnxruntime.SessionOptions()
    try:
        options.register_custom_ops_library(_native.__file__)
    except Exception as error:
        return f"ONNX Runtime does not hand over its C API: {error}"
    # The library was told where these options are, which shows how the Python object points there.
    if not _native.was_given_options(options):
        return "its Python objects are laid out anew"
    _native.prepare_to_copy_options(PYTHON_MODULE)
    copied = _native.copy_options(onnxruntime.SessionOptions(), options)
    return None if copied else "its SessionOptions cannot be copied"


class OptionsCopy(onnxruntime.SessionOptions):  # type: ignore[misc]
    """A copy of a SessionOptions, with its custom operators and attached providers.

    It needs the C API, which `copying.copy` does not.
    """

    def __init__(self, original: Any) -> None:
        super().__init__()
        self._original = original  # the copy may point into it, as at a selection delegate
        _native.copy_options(self, original)


def config_entry(options: Any, key: str) -> str | None:
    # Stock says "not set" by a C++ exception, which may take the loader's lock with the GIL held.
    if not obstacle() and not _native.has_config_entry(options, key):
        return None
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return None


def set_config_entry(options: Any, key: str, value: str) -> None:
    if config_entry(options, key) != value:  # stock logs a warning for an entry that is set twice
        options.add_session_config_entry(key, value)


def ask_for_allocator(options: Any) -> None:
    """Changes the options, so pass a copy."""
    set_config_entry(options, USE_ENV_ALLOCATORS, "1")
    options.enable_mem_pattern = False  # a pattern takes a second block, on top of our layout's


def initialize_with_allocator(
    native: Any,
    arguments: tuple[Any, ...],
    gpu_memory: _native.GpuMemory,
    device_index: int,
    *,
    for_plugin: bool = False,
    weights_on_host: bool = False,
) -> None:
    """`initialize_session`, for a session whose options have been through `ask_for_allocator`.

    A plugin has registered an allocator of its own, from which OrtValues are made. Ours takes its
    place, so `for_plugin` it must stay.
    """
    # Up to 1.22 the Python module has an environment of its own, which only a session points to.
    environment_of = None if untested(Private.ENVIRONMENT) else native
    _allocator(gpu_memory, device_index).initialize(
        native.initialize_session, arguments, environment_of, for_plugin, weights_on_host
    )


@functools.cache
def _allocator(gpu_memory: _native.GpuMemory, device_index: int) -> _native.PoolAllocator:
    return _native.PoolAllocator(gpu_memory, device_index, VERSION >= (1, 23))
