"""Quantize a pretrained ResNet-18 from the Hugging Face Hub on your own photos, and see what that costs.

    pip install timm
    python examples/resnet_on_photos.py ~/Pictures

The photos need no labels. Writes resnet18.onnx, resnet18.int8.onnx and resnet18.html.
"""

import argparse
from itertools import islice

import timm
import torch

import quantkit as qk

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("photos", help="a folder with a hundred photos or more")
folder = parser.parse_args().photos

net = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval()
trained_with = net.pretrained_cfg
torch.onnx.export(
    net,
    (torch.zeros(1, *trained_with["input_size"]),),
    "resnet18.onnx",
    input_names=["images"],
    output_names=["logits"],
    dynamic_axes={"images": {0: "batch"}},
    dynamo=False,
)

photos = qk.data.image_folder(
    folder,
    model="resnet18.onnx",
    mean=trained_with["mean"],
    std=trained_with["std"],
    crop_fraction=trained_with["crop_pct"],
)
print(photos)

# Every other batch calibrates, so that the comparison is on photos that the quantizer has not seen.
model = qk.quantize("resnet18.onnx", islice(photos, 0, 32, 2))
model.save("resnet18.int8.onnx")

comparison = qk.compare("resnet18.onnx", "resnet18.int8.onnx", islice(photos, 1, 128, 2))
comparison.save_html("resnet18.html")
print(comparison)
