"""Draws the figures of compare.py and served.py.

python -m scripts.bench.plot FIGURES.jsonl PLOT.svg
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from scripts.bench.model_files import FILE_TYPES

PANELS = {"ratio": "llama.cpp", "other ratio": "The faster of OpenVINO\nand ONNX Runtime"}


def label(line: dict) -> str:
    weights = line["weights"] if line["weights"] == "bf16" else line["weights"].upper()
    return f"{line['work'].capitalize()}, {weights}" + ", fast" * (line["arithmetic"] == "fast")


def main(figures: str, picture: str) -> None:
    """A row for each work and kind of weights, a mark for each model, a panel for each peer."""
    lines = [json.loads(line) for line in Path(figures).read_text().splitlines()]
    works, models = ([*dict.fromkeys(line[key] for line in lines)] for key in ("work", "model"))
    lines.sort(key=lambda x: (works.index(x["work"]), [*FILE_TYPES].index(x["weights"])))
    rows = {label(line): works.index(line["work"]) for line in lines}
    panels = [key for key in PANELS if any(key in line for line in lines)]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jaxllm"})
    size = 8, 1.8 + 0.28 * len(rows)
    figure, [grid] = plt.subplots(
        1, len(panels), figsize=size, sharey=True, squeeze=False, layout="constrained"
    )
    for key, axes in zip(panels, grid, strict=True):
        for row, work in enumerate(rows.values()):
            axes.axhspan(row - 0.5, row + 0.5, color="white" if work % 2 else "0.95", linewidth=0)
        for index, model in enumerate(models):
            ratios = {label(x): x[key] for x in lines if x["model"] == model and key in x}
            name = model.removesuffix(".json").removesuffix("-Instruct")
            places = [[*rows].index(row) for row in ratios]
            axes.plot(ratios.values(), places, "osD^vP"[index % 6], label=name, alpha=0.85)
        axes.axvline(1, color="black", linewidth=1)
        axes.set(title=PANELS[key], xlim=(0, 1.05 * axes.get_xlim()[1]))
        axes.set(yticks=range(len(rows)), yticklabels=rows, ylim=(len(rows) - 0.5, -0.5))
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.tick_params(left=False)
        axes.grid(axis="x", alpha=0.3)
        axes.spines[["top", "right", "left"]].set_visible(False)
    figure.suptitle("jaxllm's tokens a second, as a multiple of each peer's")
    marks = grid[0].get_legend_handles_labels()
    figure.legend(*marks, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(picture, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
