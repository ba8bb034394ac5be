"""A stand-in for AMD's MIGraphX plugin, which the real stock ONNX Runtime loads."""
