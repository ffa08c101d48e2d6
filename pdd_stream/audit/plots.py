"""The report's three figures. Nothing here touches pyplot, so no window system is needed."""

import base64
import io
import textwrap
import warnings
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter

from pdd_stream.audit.overview import ROWS_DRAWN, Overview
from pdd_stream.model import Model
from pdd_stream.model.fitted import Fitted
from pdd_stream.runtime.parallel import Threads

ACCEPTED, REJECTED, PROTOTYPE, REGION = "#4c86b8", "#d1552b", "#1b2733", "#e3eef7"

_STYLE = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "legend.frameon": False,
    "svg.fonttype": "none",  # the browser draws the text, in any script
    "svg.hashsalt": "pdd_stream",  # the same input gives the same page
    "text.parse_math": False,  # a $ in a column name is only a $
}


def draw_figures(overview: Overview, threads: Threads) -> dict[str, Any]:
    """Return the images as addresses that hold them, and the numbers that their captions give."""
    found: dict[str, Any] = {"histogram": None, "coverage": None}
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        if overview.counts.any():
            found["histogram"] = _draw_histogram(overview)
        curve = overview.measure_coverage(threads)
        if curve:
            label = "rows accepted" if len(overview.sample) else "training rows covered"
            found["coverage"], found["covered"] = _draw_coverage(*curve, label), curve[1][-1]
        found["view"], found["off_plot"] = _draw_rows(overview, threads)
    return found


def _draw_histogram(overview: Overview) -> str:
    """Draw the counts of scores on a logarithmic scale, with the threshold and theta."""
    edges, counts, fitted = overview.edges, overview.counts, overview.fitted
    axes, step = _new_axes(3.2), edges[1] - edges[0]
    colours = np.where(edges < fitted.threshold, ACCEPTED, REJECTED)
    axes.bar(edges[:-1], counts[:-1], step, align="edge", color=colours[:-1], log=True)
    if counts[-1]:
        place = (edges[-1] + 3 * step, counts[-1])
        axes.bar(*place, 2 * step, color=REJECTED, hatch="////")
        axes.annotate("beyond", place, xytext=(0, 3), textcoords="offset points", ha="center")
    axes.axvline(fitted.threshold, color=PROTOTYPE, label=f"threshold {fitted.threshold:.4g}")
    if fitted.rule == "ball" and fitted.theta != fitted.threshold and fitted.theta <= edges[-1]:
        axes.axvline(fitted.theta, color=PROTOTYPE, linestyle=":", label=f"θ {fitted.theta:.4g}")
    axes.set(xlabel="anomaly score", ylabel="rows", ylim=(0.5, 3 * max(counts.max(), 4)))
    axes.yaxis.set(major_formatter="{x:,.0f}", minor_formatter=NullFormatter())
    return _embed(axes)


def _draw_coverage(counts: np.ndarray, shares: np.ndarray, label: str) -> str:
    """Draw the share of rows that the first so many prototypes account for."""
    axes = _new_axes(3)
    axes.plot(counts, shares, color=ACCEPTED, marker="o", markevery=[-1])
    axes.set(xlabel="prototypes, in the order chosen", ylabel=label, ylim=(0, 1.03))
    if counts[-1] > 30:
        axes.set_xscale("log")
    else:
        axes.set_xlim(0, counts[-1] + 1)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.xaxis.set(major_formatter="{x:,.0f}", minor_formatter=NullFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.25)
    return _embed(axes)


def _draw_rows(overview: Overview, threads: Threads) -> tuple[str, int]:
    """Draw the prototypes over a sample of rows. Also return how many rows lie off the plot."""
    fitted, (places, labels) = overview.fitted, overview.drawn
    axes, is_projected = _new_axes(5.5), overview.axes is not None
    shown = slice(None, None, len(fitted) // ROWS_DRAWN + 1)
    centres = overview.place(fitted.raw[shown], fitted.radii[shown])
    worst = np.reshape([row["place"] for row in overview.describe_worst()], (-1, 2))
    rows = np.unique(np.vstack([places, worst]), axis=0)
    low, high = _find_limits(np.vstack([centres, places[labels > 0]]), rows)
    if fitted.width == 1 and not is_projected:
        low[1], high[1] = 0, max(high[1], 1.5 * fitted.threshold)
        axes.axhline(fitted.threshold, color=PROTOTYPE, linewidth=1, label="threshold")
    # What a temporal model accepts depends on the rows before, so it has no region to shade.
    if fitted.width == 2 and len(fitted) and not is_projected and not fitted.temporal:
        if not overview.scored:  # leave room for the accepted region around the prototypes
            divisor = 1 if fitted.transform.divisor is None else fitted.transform.divisor
            margin = (fitted.threshold - fitted.radii.min()) * divisor
            low, high = low - margin, high + margin
        _shade_accepted(axes, fitted, low, high, threads)

    size = 22 if len(centres) < 200 else 7
    layers: list[tuple[np.ndarray, dict[str, Any]]] = [
        (places[labels > 0], {"label": "accepted", "s": 6, "color": ACCEPTED, "alpha": 0.5}),
        (places[labels < 0], {"label": "rejected", "s": 11, "color": REJECTED}),
        (centres, {"label": "prototypes", "s": size, "color": PROTOTYPE, "marker": "D"}),
    ]
    for points, style in layers:
        if len(points):
            axes.scatter(*points.T, linewidths=0, rasterized=True, **style)
    if len(worst):
        axes.plot(*worst.T, "o", markersize=8, mfc="none", color=REJECTED, label="highest scores")
    names = ["first direction", "second direction"] if is_projected else fitted.column_names
    x_label, y_label = (_clean_label(name) for name in [*names, "anomaly score"][:2])
    axes.set(xlabel=x_label, ylabel=y_label, xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    return _embed(axes), int(np.count_nonzero(((rows < low) | (rows > high)).any(axis=1)))


def _shade_accepted(
    axes: Axes, fitted: Fitted, low: np.ndarray, high: np.ndarray, threads: Threads
) -> None:
    """Shade the region that a two-column model accepts, between two corners."""
    xs, ys = np.meshgrid(*np.linspace(low, high, 240).T)
    grid, scores = np.dstack([xs, ys]), np.full(xs.shape, np.nan)
    origin = 0 if fitted.transform.centre is None else fitted.transform.centre
    # The origin has no direction.
    valid = (grid != origin).any(axis=2) | (fitted.metric != "angular")
    scores[valid] = Model(fitted).anomaly_score(grid[valid], threads=threads.count)
    if np.nanmin(scores) < fitted.threshold:
        axes.contourf(xs, ys, scores, [-1, fitted.threshold], colors=[REGION])
        axes.contour(xs, ys, scores, [fitted.threshold], colors=[ACCEPTED], linewidths=1.2)


def _find_limits(core: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return corners around the core and those of the others that would not shrink it to a dot."""
    core, others = (points[np.isfinite(points).all(axis=1)] for points in (core, others))
    if not len(core):
        core = others if len(others) else np.zeros((1, 2))
    low, high = core.min(axis=0), core.max(axis=0)
    everything = np.vstack([core, others])
    reach = np.where(high > low, high - low, np.inf)
    near = everything[((everything >= low - reach) & (everything <= high + reach)).all(axis=1)]
    low, high = near.min(axis=0), near.max(axis=0)
    margin = np.where(high > low, 0.05 * (high - low), np.maximum(1, 1e-6 * np.abs(low)))
    return low - margin, high + margin


def _clean_label(name: str) -> str:
    """Return a label that fits and has no control characters, which SVG cannot hold."""
    text = "".join(letter if letter.isprintable() else " " for letter in name)
    return "\n".join(textwrap.wrap(text, 60, max_lines=2))


def _new_axes(height: float) -> Axes:
    return Figure(figsize=(9, height), layout="constrained").add_subplot()


def _embed(axes: Axes) -> str:
    """Add any legend, and return the figure as an address that holds the image itself."""
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=5, borderaxespad=0.2)
    image, unstamped = io.BytesIO(), {"Date": None, "Creator": None}
    axes.figure.canvas.print_figure(image, format="svg", dpi=130, metadata=unstamped)
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
