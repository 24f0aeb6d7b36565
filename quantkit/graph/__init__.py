"""ONNX in and out: one light graph that the quantizer and the runtime share."""
