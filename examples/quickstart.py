"""Quantize a model, save it and run it. Put in your own ONNX file and a few hundred of its inputs."""

import quantkit as qk
from quantkit.data import demo

images = demo.load()

model = qk.quantize(demo.MODEL, images.calibration)
model.save("model.int8.onnx")
print(model.report)

logits = qk.Session("model.int8.onnx").run(images.test)["logits"]
print(f"accuracy: {(logits.argmax(1) == images.labels).mean():.1%}")
