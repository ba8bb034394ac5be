"""ONNX Runtime's execution providers: choosing among them, and what each one needs."""
