"""The report's figures. Nothing here touches pyplot, so no window system is needed."""

import base64
import io
import textwrap
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from pdd_stream.audit.overview import ROWS_DRAWN, Coverage, Histogram, Overview, measure_coverage
from pdd_stream.model import Model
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
    """Return the report's three images, and the figures that their captions give."""
    found: dict[str, Any] = dict.fromkeys(("histogram", "coverage", "covered"))
    model, histogram = overview.model, overview.histogram
    if histogram.counts.any():
        found["histogram"] = embed(lambda axes: draw_histogram(axes, model, histogram), (9, 3.2))

    curve = measure_coverage(overview, threads)
    if curve:
        found["covered"] = curve.shares[-1]
        found["coverage"] = embed(lambda axes: draw_coverage(axes, curve), (9, 3))

    def draw_view(axes: Axes) -> None:
        found["off_plot"] = draw_projection(axes, overview, threads)

    found["view"] = embed(draw_view, (9, 5.5))
    return found


def render(draw: Callable[[Axes], None], size: tuple[float, float], kind: str) -> bytes:
    """Return the image, in a format such as "svg" or "png", of what `draw` puts on fresh axes."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(figsize=size, layout="constrained")
        draw(figure.add_subplot())
        image = io.BytesIO()
        unstamped = {"Date": None, "Creator": None} if kind == "svg" else {"Software": None}
        figure.savefig(image, format=kind, dpi=130, metadata=unstamped)
    return image.getvalue()


def embed(draw: Callable[[Axes], None], size: tuple[float, float]) -> str:
    """Return a figure as an address that holds the image itself."""
    return "data:image/svg+xml;base64," + base64.b64encode(render(draw, size, "svg")).decode()


def draw_histogram(axes: Axes, model: Model, histogram: Histogram) -> None:
    """Draw the counts of scores on a logarithmic scale, with the threshold and theta."""
    edges, counts = histogram.edges, histogram.counts
    step = edges[1] - edges[0]
    colours = np.where(edges < model.threshold, ACCEPTED, REJECTED)
    axes.bar(edges[:-1], counts[:-1], step, align="edge", color=colours[:-1], log=True)
    if counts[-1]:
        axes.bar(edges[-1] + 3 * step, counts[-1], 2 * step, color=REJECTED, hatch="////")
        place = (edges[-1] + 3 * step, counts[-1])
        axes.annotate("beyond", place, xytext=(0, 3), textcoords="offset points", ha="center")
    axes.axvline(model.threshold, color=PROTOTYPE, label=f"threshold {model.threshold:.4g}")
    if model.rule == "ball" and model.theta != model.threshold and model.theta <= edges[-1]:
        axes.axvline(model.theta, color=PROTOTYPE, linestyle=":", label=f"θ {model.theta:.4g}")
    axes.set(xlabel="anomaly score", ylabel="rows", ylim=(0.5, 3 * max(counts.max(), 4)))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    _add_legend(axes)


def draw_coverage(axes: Axes, curve: Coverage) -> None:
    """Draw the share of rows that the first so many prototypes account for."""
    counts, shares, label = curve
    axes.plot(counts, shares, color=ACCEPTED, marker="o", markevery=[-1])
    axes.set(xlabel="prototypes, in the order chosen", ylabel=label)
    axes.set_ylim(0, 1.03)
    if counts[-1] > 30:
        axes.set_xscale("log")
    else:
        axes.set_xlim(0, counts[-1] + 1)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.25)


def draw_projection(axes: Axes, overview: Overview, threads: Threads) -> int:
    """Draw the prototypes over a sample of rows, and return how many rows lie off the plot."""
    model, projection, (places, labels) = overview.model, overview.projection, overview.drawn
    shown = slice(None, None, len(model) // ROWS_DRAWN + 1)
    centres = projection.place(model._raw[shown], model.radii[shown])
    worst = np.reshape([row["place"] for row in overview.worst.describe(projection)], (-1, 2))
    low, high = _find_limits(np.vstack([centres, places[labels > 0]]), np.vstack([places, worst]))
    if model._width == 1 and not projection.projected:
        low[1], high[1] = 0, max(high[1], 1.5 * model.threshold)
        axes.axhline(model.threshold, color=PROTOTYPE, linewidth=1, label="threshold")
    # What a temporal model accepts depends on the rows before, so it has no region to shade.
    if model._width == 2 and len(model) and not projection.projected and not model.temporal:
        if not overview.scored:  # leave room for the accepted region around the prototypes
            divisor = 1 if model._transform.divisor is None else model._transform.divisor
            margin = (model.threshold - model.radii.min()) * divisor
            low, high = low - margin, high + margin
        draw_boundary(axes, model, low, high, threads.count)
    draw_rows(axes, places, labels, centres)
    if len(worst):
        axes.plot(*worst.T, "o", markersize=8, mfc="none", color=REJECTED, label="highest scores")
    names = ["first direction", "second direction"] if projection.projected else model._column_names
    x_label, y_label = (_clean_label(name) for name in [*names, "anomaly score"][:2])
    axes.set(xlabel=x_label, ylabel=y_label, xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    _add_legend(axes)
    drawn = np.unique(np.vstack([places, worst]), axis=0)
    return int(np.count_nonzero(((drawn < low) | (drawn > high)).any(axis=1)))


def draw_rows(axes: Axes, places: np.ndarray, labels: np.ndarray, centres: np.ndarray) -> None:
    """Draw accepted rows, rejected rows and prototypes, each given as (n, 2) coordinates."""
    size = 22 if len(centres) < 200 else 7
    layers: list[tuple[np.ndarray, str, dict[str, Any]]] = [
        (places[labels > 0], "accepted", {"s": 6, "color": ACCEPTED, "alpha": 0.5}),
        (places[labels < 0], "rejected", {"s": 11, "color": REJECTED}),
        (centres, "prototypes", {"s": size, "color": PROTOTYPE, "marker": "D"}),
    ]
    for points, label, style in layers:
        if len(points):
            axes.scatter(
                points[:, 0], points[:, 1], label=label, linewidths=0, rasterized=True, **style
            )


def draw_boundary(
    axes: Axes, model: Model, low: np.ndarray, high: np.ndarray, threads: int | None = None
) -> None:
    """Shade the region that a two-column model accepts, between two corners."""
    xs, ys = np.meshgrid(*np.linspace(low, high, 240).T)
    grid = np.column_stack([xs.ravel(), ys.ravel()])
    scores = np.full(len(grid), np.nan)
    valid = np.full(len(grid), True)
    if model.metric == "angular":  # the origin has no direction
        valid = (grid != (0 if model._transform.centre is None else model._transform.centre)).any(1)
    scores[valid] = model.anomaly_score(grid[valid], threads=threads)
    if np.nanmin(scores) < model.threshold:
        surface = scores.reshape(xs.shape)
        axes.contourf(xs, ys, surface, [-1, model.threshold], colors=[REGION])
        axes.contour(xs, ys, surface, [model.threshold], colors=[ACCEPTED], linewidths=1.2)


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


def _add_legend(axes: Axes) -> None:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=5, borderaxespad=0.2)


def _clean_label(name: str) -> str:
    """Return a label that fits and has no control characters, which SVG cannot hold."""
    text = "".join(letter if letter.isprintable() else " " for letter in name)
    return "\n".join(textwrap.wrap(text, 60, max_lines=2))
