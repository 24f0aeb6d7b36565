"""Quantize a pretrained ResNet-50 from the Hugging Face Hub on your own photos, and see what that costs.

    pip install torch transformers
    python examples/resnet_on_photos.py ~/Pictures

The photos need no labels. Writes resnet50.onnx, resnet50.int8.onnx and resnet50.html.
"""

import argparse
from itertools import islice

import torch
from transformers import ResNetForImageClassification

import quantkit as qk

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("photos", help="a folder with a hundred photos or more")

# The preprocessing that the model was trained with.
photos = qk.data.image_folder(
    parser.parse_args().photos,
    size=224,
    crop_fraction=0.875,
    mean=(0.485, 0.456, 0.406),
    std=(0.229, 0.224, 0.225),
)
print(photos)
if len(photos) < 2:
    parser.error("there are too few photos to calibrate on some and compare on others")

torch.onnx.export(
    ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval(),
    (torch.zeros(1, 3, 224, 224),),
    "resnet50.onnx",
    input_names=["images"],
    output_names=["logits"],
    dynamic_axes={"images": {0: "batch"}, "logits": {0: "batch"}},
    dynamo=False,
)

# Every other batch calibrates, so that the comparison is on photos that the quantizer has not seen.
model = qk.quantize("resnet50.onnx", islice(photos, 0, 32, 2))
model.save("resnet50.int8.onnx")
print(model.report)

comparison = qk.compare("resnet50.onnx", "resnet50.int8.onnx", islice(photos, 1, 128, 2))
comparison.save_html("resnet50.html")
print(comparison)
