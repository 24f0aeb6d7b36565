"""Reads the fused ops that ONNX Runtime's optimisers write as the standard ops that they stand for."""
