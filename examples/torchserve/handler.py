"""A TorchServe handler for ONNX models that take tensors, on AMD, NVIDIA or the CPU.

A request is a JSON object of inputs by name, and the response one of outputs.
"""

import json
import logging
import os

import numpy as np
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from ts.utils.util import PredictionException

import ortrocm

log = logging.getLogger(__name__)

DTYPES = {"float": "float32", "double": "float64", "string": "object"}


class OnnxHandler:
    def initialize(self, context):
        properties = context.system_properties
        path = os.path.join(properties["model_dir"], context.manifest["model"]["serializedFile"])
        if (gpu_id := properties.get("gpu_id")) is not None:
            # On an AMD build ortrocm turns this into the AMD provider.
            providers = [("CUDAExecutionProvider", {"device_id": gpu_id})]
        else:
            providers = ["CPUExecutionProvider"]
            if ortrocm.devices():
                log.warning("TorchServe gave no GPU. It counts them in CUDA_VISIBLE_DEVICES.")
        self.session = ortrocm.InferenceSession(path, providers=providers)
        log.info("%s", self.session.plan)

    def handle(self, requests, context):
        names = [output.name for output in self.session.get_outputs()]
        responses = []
        for request in requests:
            feed = self.feed(request.get("data") or request.get("body"))
            try:
                outputs = self.session.run(names, feed)
            except InvalidArgument as error:
                raise PredictionException(" ".join(str(error).split()), 400) from error
            responses.append(dict(zip(names, plain(outputs), strict=True)))
        return responses

    def feed(self, body):
        inputs = self.session.get_inputs()
        try:
            values = body if isinstance(body, dict) else json.loads(body)
            return {i.name: np.array(values[i.name], dtype_of(i)) for i in inputs}
        except (KeyError, TypeError, ValueError) as error:
            wanted = ", ".join(f"{i.name} {i.shape}" for i in inputs)
            raise PredictionException(f"Send a JSON object with {wanted}.", 400) from error


def plain(value):
    """Outputs are tensors, sequences or maps."""
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray) else value


def dtype_of(argument):
    element = argument.type.removeprefix("tensor(").removesuffix(")")
    return DTYPES.get(element, element)
