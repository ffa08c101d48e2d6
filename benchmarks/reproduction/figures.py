"""Markdown tables and small plots, for the manual."""

import io

from matplotlib.figure import Figure
from PIL import Image
from workloads import ROOT

COLOURS = {"CPDD": "#0072b2", "CNNDD": "#d55e00", "Fast CPDD": "#009e73", "OneClassSVM": "#777777"}


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def panels(rows, columns):
    figure = Figure(figsize=(2.5 * columns + 0.5, 2.5 * rows), layout="constrained")
    axes = figure.subplots(rows, columns)
    for one in figure.axes:
        one.spines[["top", "right"]].set_visible(False)
    return figure, axes


def save(figure, name):
    """Write docs/images/paper-NAME.png with a palette, which makes it a third of the size."""
    figure.savefig(drawn := io.BytesIO(), dpi=85)
    image = Image.open(drawn).convert("RGB").quantize(64, Image.Quantize.FASTOCTREE)
    image.save(ROOT / "docs" / "images" / f"paper-{name}.png", optimize=True)
