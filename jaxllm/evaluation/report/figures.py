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
    "legend.frameon": False,
    "lines.markersize": 5,
    "lines.linewidth": 1.4,
}


@contextlib.contextmanager
def _styled() -> Iterator[None]:
    """Apart from the user's own settings. The reader's fonts draw the text, so ours may lack some."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        yield


@_styled()
def intervals(
    labels: Sequence[str],
    panels: Mapping[str, Estimates],
    ticks: Mapping[str, Sequence[Sequence[float]]] = {},
    differences: bool = False,
) -> str:
    """A row for each label and a panel for each metric. Differences start from the second run."""
    across = min(len(panels), _PANELS)
    down = math.ceil(len(panels) / across)
    figure = _figure(down * (0.6 + 0.3 * len(labels)))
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
    figure = _figure(0.6 + len(groups) * (0.14 + 0.11 * len(series)) + 0.1 * len(series))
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
    for run, curve in enumerate(series.values()):
        if points := {k: value for k, value in curve.items() if value}:
            mean, low, high = zip(*points.values(), strict=True)
            axes.plot([*points], mean, **_look(run))
            axes.fill_between([*points], low, high, color=_look(run)["color"], alpha=0.08, lw=0)
    ks = sorted({k for curve in series.values() for k in curve})
    axes.set(xscale="log" if ks[-1] > 8 else "linear", xlabel="k", ylabel=_label(heading))
    axes.set_xticks(ks, map(str, ks))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.grid(axis="y")
    _legend(axes, list(series))
    return _svg(figure)


def _figure(height: float) -> Figure:
    return Figure(figsize=(_WIDTH, height), layout="constrained")


def _look(run: int) -> dict[str, Any]:
    return {"color": _COLOURS[run % len(_COLOURS)], "marker": _MARKERS[run % len(_MARKERS)]}


def _label(text: str) -> str:
    return textwrap.fill(one_line(text, 72), 40)


def _point(axes: Axes, place: float, value: Estimate | None, run: int) -> None:
    if value:
        axes.plot([value.low, value.high], [place, place], color=_look(run)["color"])
        axes.plot(value.mean, place, **_look(run))


def _rows(axes: Axes, labels: Sequence[str], heading: str) -> None:
    axes.set_yticks(range(len(labels)), map(_label, labels))
    axes.set(ylim=(len(labels) - 0.5, -0.5), xlabel=_label(heading))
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
