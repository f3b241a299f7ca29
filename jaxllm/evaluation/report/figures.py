"""The figures, as SVG whose bytes depend on the numbers alone."""

import contextlib
import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator
from matplotlib.transforms import offset_copy

from jaxllm.evaluation.report.results import Estimate
from jaxllm.evaluation.report.tables import one_line

Estimates = Sequence[Estimate | None]

_WIDTH = 7.0  # inches: both columns of a paper
_PANELS = 3  # in a row
# Okabe and Ito's colours, which colour-blind readers can tell apart. Shapes serve for print.
_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#444444"]
_MARKERS = "osD^vPX<>h"
_STYLE = {
    "font.size": 8.5,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "text.parse_math": False,  # a label's dollar sign is text
    "svg.fonttype": "none",
    "svg.hashsalt": "jaxllm",  # otherwise ids are random
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888888",
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "figure.constrained_layout.wspace": 0.07,
    "legend.frameon": False,
    "lines.markersize": 5,
    "lines.linewidth": 1.4,
}


@contextlib.contextmanager
def _styled() -> Iterator[None]:
    """Whatever the user's settings. The reader's fonts draw the text, so ours may lack glyphs."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        yield


@_styled()
def intervals(
    labels: Sequence[str],
    panels: Mapping[str, Estimates],
    ticks: Mapping[str, Sequence[Sequence[float]]] = {},
    baseline: str | None = None,
) -> str:
    """A row for each label and a panel for each metric. Differences have a `baseline`."""
    differences = baseline is not None  # which is the first run, and keeps its colour to itself
    across = min(len(panels), _PANELS)
    down = math.ceil(len(panels) / across)
    figure = _figure(down * (0.8 + 0.28 * len(labels)) + 0.2 * differences)
    if baseline is not None:
        figure.suptitle(f"Against {one_line(baseline, 72)}", x=0.99, ha="right", size="medium")
    grid = figure.subplots(down, across, sharey=True, squeeze=False).flatten()
    for unused in grid[len(panels) :]:
        unused.remove()
    for axes, (heading, values) in zip(grid, panels.items(), strict=False):
        for row, value in enumerate(values):
            _point(axes, row, value, row + differences)
        for row, marks in enumerate(ticks.get(heading, ())):
            axes.plot(marks, [row + 0.27] * len(marks), "|", color="#555555", markersize=4)
        if differences:
            axes.axvline(0, color="#555555", linewidth=0.8, zorder=1)
        _rows(axes, labels, heading)
    return _svg(figure)


@_styled()
def grouped(groups: Sequence[str], series: Mapping[str, Estimates], heading: str) -> str:
    """A band for each group, with a point for each run."""
    figure = _figure(1 + len(groups) * (0.18 + 0.1 * len(series)) + 0.12 * len(series))
    axes = figure.subplots()
    for run, values in enumerate(series.values()):
        for row, value in enumerate(values):
            _point(axes, row + (run + 1) / (len(series) + 1) - 0.5, value, run)
    for row in range(0, len(groups), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#f4f4f4", linewidth=0, zorder=0)
    _rows(axes, groups, heading)
    _legend(axes, list(series))
    return _svg(figure)


@_styled()
def curves(series: Mapping[str, Mapping[int, Estimate | None]], heading: str) -> str:
    figure = _figure(2.7 + 0.1 * len(series))
    axes = figure.subplots()
    ks = sorted({k for curve in series.values() for k in curve})
    axes.set(xscale="log" if ks[-1] > 8 else "linear", xlabel="k", ylabel=_label(heading))
    for run, curve in enumerate(series.values()):
        if points := {k: value for k, value in curve.items() if value}:
            mean, low, high = zip(*points.values(), strict=True)
            # Side by side, so that no interval hides another.
            shift = (run - (len(series) - 1) / 2) * min(5, 24 / len(series))
            beside = offset_copy(axes.transData, figure, x=shift, units="points")
            axes.plot([*points], mean, **_look(run), transform=beside)
            axes.vlines([*points], low, high, _look(run)["color"], alpha=0.45, transform=beside)
            axes.update_datalim([*zip(points, low, strict=True), *zip(points, high, strict=True)])
    axes.autoscale()
    axes.set_xticks(ks, map(str, ks))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.grid(axis="y")
    _legend(axes, list(series))
    return _svg(figure)


def _figure(height: float) -> Figure:
    return Figure(figsize=(_WIDTH, height), layout="constrained")


def _look(run: int) -> dict[str, Any]:
    return {"color": _COLOURS[run % len(_COLOURS)], "marker": _MARKERS[run % len(_MARKERS)]}


def _label(text: str, width: int = 36) -> str:
    return textwrap.fill(one_line(text, 2 * width - 10), width)


def _point(axes: Axes, place: float, value: Estimate | None, run: int) -> None:
    if value:
        axes.plot([value.low, value.high], [place, place], color=_look(run)["color"])
        axes.plot(value.mean, place, **_look(run))


def _rows(axes: Axes, labels: Sequence[str], heading: str) -> None:
    axes.set_yticks(range(len(labels)), map(_label, labels))
    axes.set(ylim=(len(labels) - 0.5, -0.5), xlabel=_label(heading, 24))
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")


def _legend(axes: Axes, labels: list[str]) -> None:
    handles = [axes.plot([], [], **_look(run))[0] for run in range(len(labels))]
    axes.figure.legend(handles, list(map(_label, labels)), loc="outside upper center", ncols=2)


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()
