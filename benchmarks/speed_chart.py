"""Draws the chart of docs/speed.md from the results that speed.py keeps.

python benchmarks/speed_chart.py build/speed/results.json docs/speed.svg
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from speed_models import TITLES

COLOURS = {"quantkit": "#1f6fb2", "OpenVINO": "#8c8c8c", "ONNX Runtime": "#c9c9c9"}
SETTINGS = {"1x1": "batch 1, 1 thread", "1x2": "batch 1, 2 threads", "16x2": "batch 16, 2 threads"}


def best(seconds: dict[str, float], runtime: str) -> float:
    """Only OpenVINO has several int8 contenders."""
    if runtime in seconds:
        return seconds[runtime]
    return min(time for label, time in seconds.items() if label.startswith(runtime))


def main(record: str, target: str) -> None:
    results = json.loads(Path(record).read_text())
    names = [name for name in TITLES if name in results]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9})
    figure, panels = plt.subplots(1, len(SETTINGS), figsize=(9, 3.2), sharey=True, layout="constrained")
    for panel, (setting, title) in zip(panels, SETTINGS.items(), strict=True):
        rows = {row: results[name][setting] for row, name in enumerate(names) if setting in results[name]}
        for place, (runtime, colour) in enumerate(COLOURS.items()):
            speeds = [seconds["quantkit"] / best(seconds, runtime) for seconds in rows.values()]
            panel.barh([row + (place - 1) * 0.27 for row in rows], speeds, 0.25, color=colour, label=runtime)
        panel.set(title=title, xlim=(0, 1.02))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(names)), [TITLES[name] for name in names])
    panels[0].invert_yaxis()
    figure.supxlabel("int8 speed, relative to quantkit (longer is faster)", fontsize=9)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(target, metadata={"Date": None} if target.endswith(".svg") else None)


if __name__ == "__main__":
    main(*sys.argv[1:])
