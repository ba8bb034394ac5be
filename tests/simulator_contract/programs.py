"""MIGraphX's C API, called as ONNX Runtime's provider calls it."""

import ctypes
import functools


@functools.cache
def library():
    return ctypes.CDLL("libmigraphx_c.so.3")


def new(function, *arguments):
    out = ctypes.c_void_p()
    assert function(ctypes.byref(out), *arguments) == 0
    return out


def compiled(migraphx, source):
    options, size = new(migraphx.migraphx_onnx_options_create), ctypes.c_size_t(len(source))
    program = new(migraphx.migraphx_parse_onnx_buffer, source, size, options)
    target = new(migraphx.migraphx_target_create, b"gpu")
    options = new(migraphx.migraphx_compile_options_create)
    assert migraphx.migraphx_program_compile(program, target, options) == 0
    return program
