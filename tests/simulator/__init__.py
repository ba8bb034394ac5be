"""A Linux host with AMD GPUs, made up well enough for the real ONNX Runtime and rocm_smi."""
