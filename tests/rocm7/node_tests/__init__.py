"""ONNX's own node tests, with no provider named, on ortrocm and on stock ONNX Runtime."""
