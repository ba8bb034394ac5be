"""The plugin on stock ONNX Runtime, as AMD tells its users to set it up."""

import ctypes

import onnxruntime

from ..build import package_files

NAME = "MIGraphXExecutionProvider"


def register(name=NAME):
    import onnxruntime_ep_migraphx

    for library in package_files("onnxruntime", "capi/libonnxruntime.so.*"):
        ctypes.CDLL(library)
    for library in package_files("migraphx_libs", "libmigraphx_c.so.3*"):
        ctypes.CDLL(library)
    path = onnxruntime_ep_migraphx.get_library_path()
    onnxruntime.register_execution_provider_library(name, path)


def devices(name=NAME):
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == name]


def attached(options=None, *, name=NAME, device=0, **provider_options):
    """Session options with the plugin attached. It is registered first, if need be."""
    if not devices(name):
        register(name)
    options = options or onnxruntime.SessionOptions()
    options.add_provider_for_devices([devices(name)[device]], provider_options)
    return options
