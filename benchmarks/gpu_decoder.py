"""Checks and times a decoder's stream on a GPU. Run `quantize` first, with the checkout on PYTHONPATH.

The model is the tests' Llama, with random int4 weights. Times are the wall clock's, from ids to logits on the
host, beside the native backend on all cores.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from harness import table

import quantkit as qk
from tests.decoders import llama

NAME = "Llama"


class Size(NamedTuple):
    model: dict[str, int]
    prompts: tuple[int, ...]
    decoded: int


# The longer prompt makes the cache grow while it decodes.
FULL = Size({"layers": 8, "heads": 9, "kv_heads": 3, "size": 64, "vocabulary": 49152}, (128, 500), 32)
SMALL = Size({"layers": 1, "vocabulary": 96}, (20,), 2)


def quantize(path: Path, size: Size) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    model = llama(context=1024, **size.model)
    qk.quantize(model, mode="weight_only", weights="int4", effort="fast", max_error=None).save(path)


def generate(session: qk.Session, ids: Any, prompt: int) -> tuple[list[bytes], float, float]:
    """The logits of each run, and the tokens a second of the prompt and of decoding."""
    stream, logits, seconds = session.stream(last_only=True), [], []
    for part in np.split(ids, range(prompt, ids.shape[1]), axis=1):
        start = time.perf_counter()
        outputs = stream.run(part)
        seconds.append(time.perf_counter() - start)
        logits.append(outputs["logits"].tobytes())
    return logits, prompt / seconds[0], 1 / statistics.median(seconds[1:])


def stream(path: Path, size: Size) -> None:
    """Exits with an error unless every step runs on the card, and gives native's bytes."""
    sessions = [qk.Session(path, backend=backend, fallback="error") for backend in ("cuda", "native")]
    rows, differing, rng = [], 0, np.random.default_rng(0)
    for prompt in size.prompts:
        for _ in range(2):  # The second replays the graphs of the first, on another cache.
            ids = rng.integers(size.model["vocabulary"], size=(1, prompt + size.decoded))
            (ours, *speeds), (expected, *natives) = (generate(each, ids, prompt) for each in sessions)
            differing += sum(a != b for a, b in zip(ours, expected, strict=True))
        rows.append((NAME, prompt, *(f"{speed:.0f}" for speed in (*speeds, *natives))))
    table(("Network", "Prompt", "Prompt, tokens/s", "Decoding", "Native's prompt", "Native's decoding"), rows)
    elsewhere = sum(step.backend != "cuda" for step in sessions[0].explain())
    if elsewhere or differing:
        sys.exit(f"{elsewhere} steps ran off the card, and {differing} runs did not give native's bytes.")


def main() -> None:
    tasks = {task.__name__: task for task in (quantize, stream)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--models", type=Path, default="build/gpu-check/models", help="the quantized files")
    parser.add_argument("--small", action="store_true", help="one narrow layer, to rehearse")
    options = parser.parse_args()
    tasks[options.task](options.models / f"{NAME}.onnx", SMALL if options.small else FULL)


if __name__ == "__main__":
    main()
