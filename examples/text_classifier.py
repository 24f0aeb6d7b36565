"""Quantize a sentiment classifier from the Hugging Face Hub, straight from its PyTorch module.

    pip install ".[torch]" transformers
    python examples/text_classifier.py
    python examples/text_classifier.py --calibration sentences.txt "A film to see twice."

With a file of typical sentences, one to a line, it uses static mode, which runs faster. Without one it uses
dynamic mode, which needs only an example of the input. Writes sentiment.int8.onnx.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import quantkit as qk

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument(
    "texts", nargs="*", default=["Warm, funny and over too soon.", "I wanted my evening back."]
)
parser.add_argument("--calibration", type=Path, help="about a hundred sentences")
options = parser.parse_args()

module = AutoModelForSequenceClassification.from_pretrained(NAME)
tokenizer = AutoTokenizer.from_pretrained(NAME)


def tokenize(texts):
    return tokenizer(texts, padding=True, truncation=True, return_token_type_ids=False, return_tensors="pt")


if options.calibration:
    lines = options.calibration.read_text(encoding="utf-8").splitlines()
    model = qk.quantize(module, (tokenize(lines[start : start + 8]) for start in range(0, len(lines), 8)))
else:
    model = qk.quantize(module, [tokenize(options.texts)], mode="dynamic")
model.save("sentiment.int8.onnx")
print(model.report)

batch = tokenize(options.texts)
logits = torch.from_numpy(qk.Session("sentiment.int8.onnx").run(batch)["logits"])
with torch.no_grad():
    float_scores = module(**batch).logits.softmax(-1)
for text, scores, expected in zip(options.texts, logits.softmax(-1), float_scores, strict=True):
    best = int(scores.argmax())
    print(f"{module.config.id2label[best]:<8} {scores[best]:.2%} (float {expected[best]:.2%})  {text}")
