"""The plugin on stock ONNX Runtime, as AMD tells its users to set it up."""

import ctypes
import warnings

import onnxruntime

from ..build import distribution, package_files

NAME = "MIGraphXExecutionProvider"
_FIRST_GPU = ("gpu", 0, 0x1002)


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


class Session(onnxruntime.InferenceSession):
    """Stock's session, for a program that names the plugin as if it were built in."""

    def __init__(self, model, options=None, providers=(NAME,)):
        super().__init__(model, attached(options), providers, enable_fallback=0)

    def _create_inference_session(self, providers, *arguments):
        if providers[0] == NAME:
            return super()._create_inference_session(None, None)
        with warnings.catch_warnings():  # that the options have a provider attached
            warnings.simplefilter("ignore")
            return super()._create_inference_session(providers, *arguments)

    def io_binding(self):
        return _Binding(self)


class _Binding(onnxruntime.IOBinding):
    def bind_output(self, name, device_type="cpu"):
        """Stock has no name for the plugin's memory."""
        device = onnxruntime.OrtDevice.make(*(("cpu", 0) if device_type == "cpu" else _FIRST_GPU))
        self._iobinding.bind_output(name, device._get_c_device())


def session_class():
    """Stock's session for this installation."""
    return Session if distribution() == "plugin" else onnxruntime.InferenceSession
