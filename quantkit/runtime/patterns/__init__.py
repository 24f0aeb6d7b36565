"""The groups of ONNX nodes that are one op."""
