"""ONNX Runtime's private names and layouts, and the releases that they were tested on."""

PYTHON_MODULE = "onnxruntime_pybind11_state"  # it starts the threads of every session
