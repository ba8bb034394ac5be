"""Calls HIP as other code in the process would."""

import ctypes
import functools

from .build import HIP, stand_ins


@functools.cache
def hip():
    return ctypes.CDLL(HIP)


def current_device():
    ordinal = ctypes.c_int(-1)
    hip().hipGetDevice(ctypes.byref(ordinal))
    return ordinal.value


def call(name, *arguments):
    """Calls a HIP function, which must succeed. An integer is passed as a whole register."""
    widened = (ctypes.c_size_t(a) if isinstance(a, int) else a for a in arguments)
    error = getattr(hip(), name)(*widened)
    assert error == 0, f"{name} returned {error}"


def create(name, *arguments):
    """The pointer or handle that a HIP function gives through its first parameter."""
    out = ctypes.c_void_p()
    call(name, ctypes.byref(out), *arguments)
    return out.value


def client(name="libframework.so", mode=ctypes.RTLD_LOCAL):
    """A library that imports hipMalloc, hipFree and hipMemGetInfo."""
    library = ctypes.CDLL(str(stand_ins() / name), mode)
    library.client_allocate.restype = ctypes.c_void_p
    library.client_allocate.argtypes = [ctypes.c_size_t]
    library.client_release.argtypes = [ctypes.c_void_p]
    library.client_free_memory.restype = ctypes.c_long
    library.client_churn.argtypes = [ctypes.c_long]
    return library


def external_allocator(allocate=None, release=None):
    """ROCm provider options that send every allocation to these C functions, or straight to HIP."""
    library = client()
    functions = {
        "alloc": allocate or library.client_allocate,
        "free": release or library.client_release,
    }
    return {
        f"gpu_external_{name}": ctypes.cast(function, ctypes.c_void_p).value
        for name, function in functions.items()
    }
