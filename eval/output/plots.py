"""Draw a document's plots. Each gets a Figure of its own, so that matplotlib's global state is not touched."""

import io
import math
import warnings
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from drafthead.eval.output.acceptance import acceptance_bars
from drafthead.eval.output.document import Bars, Lines, printable

_STYLE: Any = {
    "text.parse_math": False,  # a name may hold dollar signs
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "drafthead",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
}
# Okabe and Ito's colours, which readers with any kind of colour blindness can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_BAR = "#8CC4E8"
_DASHES = ("-", "--", ":")
_WIDTH, _LONGEST_LABEL, _MAX_TICKS = 7.0, 28, 17


def acceptance_png(report: dict[str, Any]) -> bytes:
    """Acceptance length per workload and category, with intervals."""
    return draw(acceptance_bars(report), "png")


def draw(plot: Bars | Lines, file_type: str) -> bytes:
    image = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # in SVG, the reader's own fonts draw the text
        figure = _bars(plot) if isinstance(plot, Bars) else _lines(plot)
        figure.savefig(image, format=file_type, dpi=150, metadata={"Date": None} if file_type == "svg" else None)
    return image.getvalue()


def _axes(height: float, left: float, right: float) -> tuple[Figure, Axes]:
    """Margins are in inches. Fitting them to the text would take longer than all the drawing."""
    figure = Figure(figsize=(_WIDTH, height))
    return figure, figure.add_axes((left / _WIDTH, 0.5 / height, 1 - (left + right) / _WIDTH, 1 - 0.6 / height))


def _bars(plot: Bars) -> Figure:
    labels = [_shorten(label) for label in plot.labels]
    figure, axes = _axes(0.8 + 0.24 * len(labels), 0.3 + 0.07 * max(map(len, labels)), 0.3)
    axes.barh(range(len(labels)), [value or 0 for value in plot.values], 0.68, color=_BAR)
    for row, value in enumerate(plot.values):
        low, high = (plot.intervals[row] if plot.intervals else None) or (value, value)
        if value is not None and low is not None and high is not None:
            axes.plot([low, high], [row, row], color="black", linewidth=1, marker="|" if low < high else "")
            axes.annotate(f"{value:.2f}", (high, row), (5, 0), textcoords="offset points", va="center")
    if plot.reference is not None:
        axes.axvline(plot.reference, color=_COLOURS[1], linewidth=1, linestyle="--")
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlabel=plot.axis, ylim=(len(labels) - 0.4, -0.6))
    left, right = axes.get_xlim()
    axes.set_xlim(left, right + (right - left) * 0.06)  # room for the longest bar's label
    axes.grid(axis="x")
    return figure


def _lines(plot: Lines) -> Figure:
    labels = [_shorten(label) for label, _ in plot.series]
    figure, axes = _axes(max(2.7, 0.8 + 0.19 * len(labels)), 0.75, 0.7 + 0.07 * max(map(len, labels)))
    lines = []
    for index, (_, values) in enumerate(plot.series):
        dash, colour = _DASHES[index // len(_COLOURS) % len(_DASHES)], _COLOURS[index % len(_COLOURS)]
        points = [math.nan if value is None else value for value in values]
        lines += axes.plot(points, color=colour, linestyle=dash, marker="o", markersize=3.5)
    if plot.reference is not None:
        axes.axhline(plot.reference, color="grey", linewidth=1, linestyle="--")
    step = math.ceil(len(plot.x) / _MAX_TICKS)
    axes.set_xticks(range(0, len(plot.x), step), plot.x[::step])
    axes.set(xlabel=plot.x_axis, ylabel=plot.y_axis, ylim=(0, axes.get_ylim()[1] * 1.05))
    if plot.percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y")
    axes.legend(lines, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def _shorten(label: str) -> str:
    """Cut a long label in the middle, since it starts with a workload's name and ends with a category's."""
    text, half = printable(label), _LONGEST_LABEL // 2
    return text if len(text) <= _LONGEST_LABEL else f"{text[: half - 1]}…{text[-half:]}"
