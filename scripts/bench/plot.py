"""Draws the figures of compare.py: `python -m scripts.bench.plot FIGURES.jsonl PLOT.svg`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np


def main(figures: str, picture: str) -> None:
    lines = map(json.loads, Path(figures).read_text().splitlines())
    ratios = {(x["model"], x["work"], x["weights"]): x["ratio"] for x in lines}
    models = list(dict.fromkeys(key[0] for key in ratios))
    works = sorted(dict.fromkeys(key[1:] for key in ratios), key=lambda work: work[0])
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jaxllm"})
    _, axes = plt.subplots(figsize=(7, 4.5), layout="constrained")
    for index, model in enumerate(models):
        values = [ratios.get((model, *work), np.nan) for work in works]
        label = model.removesuffix(".json").removesuffix("-Instruct")
        axes.plot(values, range(len(works)), "osD^"[index % 4], label=label, alpha=0.85)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(works)), [", ".join(work) for work in works])
    axes.set(xlabel="Tokens a second, as a multiple of llama.cpp's", xlim=(0, None))
    axes.invert_yaxis()
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    plt.savefig(picture, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
