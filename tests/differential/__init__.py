"""Drives ortrocm and stock ONNX Runtime with the same random programs, and compares them."""
