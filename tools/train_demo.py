"""Trains the model behind `quantkit demo` and writes it, with its images, into the package.

Needs torch and Fashion-MNIST (on Debian: `apt install dataset-fashion-mnist`).
Takes a few minutes on one core.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from torch import nn

EPOCHS = 4
BATCH = 128
TEST_IMAGES = 1000
CALIBRATION_IMAGES = 256


def conv(inputs: int, outputs: int, size: int = 3, groups: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, padding=size // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs),
    )


class Net(nn.Module):
    """One of each thing that image classifiers are made of, in about 110,000 weights."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = conv(1, 32)
        self.widen = conv(32, 64)
        self.residual1 = conv(64, 64)
        self.residual2 = conv(64, 64)
        self.depthwise = conv(64, 64, groups=64)
        self.pointwise = conv(64, 128, size=1)
        self.fc = nn.Linear(128, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = nn.functional.max_pool2d(self.stem(x).relu(), 2)
        x = nn.functional.max_pool2d(self.widen(x).relu(), 2)
        x = (x + self.residual2(self.residual1(x).relu())).relu()
        x = self.pointwise(self.depthwise(x).relu()).relu()
        return self.fc(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


def read_split(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    def read(name: str, header: int) -> np.ndarray:
        content = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header).copy()

    return read("images-idx3", 16).reshape(-1, 1, 28, 28), read("labels-idx1", 8)


def scaled(pixels: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(pixels).float() / 255


def train(images: np.ndarray, labels: np.ndarray) -> Net:
    net = Net().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(net.parameters(), weight_decay=0.05)
    steps = EPOCHS * -(-len(images) // BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.01, total_steps=steps)
    for epoch in range(EPOCHS):
        losses = []
        for chosen in torch.randperm(len(images)).split(BATCH):
            logits = net(scaled(images[chosen]))
            loss = nn.functional.cross_entropy(logits, torch.from_numpy(labels[chosen]))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
        print(f"epoch {epoch + 1} of {EPOCHS}: loss {np.mean(losses):.3f}", flush=True)
    return net.to(memory_format=torch.contiguous_format).eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "quantkit/data/demo")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)

    train_images, train_labels = read_split(options.dataset, "train")
    test_images, test_labels = read_split(options.dataset, "t10k")
    net = train(train_images, train_labels)

    options.output.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(
        options.output / "images.npz",
        calibration=train_images[:CALIBRATION_IMAGES],
        test=test_images[:TEST_IMAGES],
        labels=test_labels[:TEST_IMAGES],
    )
    torch.onnx.export(
        net,
        (scaled(test_images[:2]),),
        options.output / "model.onnx",
        input_names=["images"],
        output_names=["logits"],
        dynamic_axes={"images": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        # BatchNorm stays in the file, so that the demo exercises the quantizer's own folding.
        do_constant_folding=False,
        dynamo=False,
    )
    with torch.no_grad():
        predicted = torch.cat([net(batch).argmax(1) for batch in scaled(test_images).split(BATCH)])
    print(
        f"accuracy on all {len(test_images):,} test images: {np.mean(predicted.numpy() == test_labels):.2%}"
    )


if __name__ == "__main__":
    main()
