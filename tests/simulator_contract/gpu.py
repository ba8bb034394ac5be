"""Small programs for HIP and the stand-in libraries."""

import ctypes

import numpy as np
import pytest

from tests.simulator.build import ROCBLAS
from tests.simulator.clients import call, create
from tests.support import host

TO_DEVICE, TO_HOST, WITHIN_DEVICE = 1, 2, 3
NON_BLOCKING = 1

on_both_hips = pytest.mark.parametrize(
    "real_hip",
    [
        pytest.param(False, id="stand-in", marks=host("radeon")),
        pytest.param(True, id="real", marks=host("radeon", real_hip=True)),
    ],
)


def malloc(size):
    return create("hipMalloc", size)


def free(pointer):
    call("hipFree", pointer)


def free_memory():
    found, total = ctypes.c_size_t(), ctypes.c_size_t()
    call("hipMemGetInfo", ctypes.byref(found), ctypes.byref(total))
    return found.value


def new_stream(flags=NON_BLOCKING):
    return create("hipStreamCreateWithFlags", flags)


def floats_at(pointer, count):
    """A view that looks at memory without telling HIP."""
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(pointer))


def pinned(*numbers):
    view = floats_at(create("hipHostMalloc", 4 * len(numbers), 0), len(numbers))
    view[:] = numbers
    return view


def copy_later(to, source, stream, kind):
    """Queues the copy of one float. Each end is a pointer or an array."""
    to, source = (end if isinstance(end, int) else end.ctypes.data for end in (to, source))
    call("hipMemcpyAsync", to, source, 4, kind, stream)


def square_later(to, source, stream):
    """Queues a GEMM that squares one float."""
    blas, handle = ctypes.CDLL(ROCBLAS), ctypes.c_void_p()
    blas.rocblas_create_handle(ctypes.byref(handle))
    blas.rocblas_set_stream(handle, ctypes.c_void_p(stream))
    as_is, single = 111, 151
    one, zero = (ctypes.byref(ctypes.c_float(number)) for number in (1, 0))
    x, y = ((ctypes.c_void_p(pointer), single, 1) for pointer in (source, to))
    assert blas.rocblas_gemm_ex(handle, as_is, as_is, 1, 1, 1, one, *x, *x, zero, *y, *y) == 0
