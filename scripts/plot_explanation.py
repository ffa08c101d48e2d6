"""Draw the pictures of the manual's explanation into docs/images.

Usage: python scripts/plot_explanation.py
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.patches import Circle

import pdd_stream as ps

IMAGES = Path(__file__).resolve().parent.parent / "docs" / "images"
GREY, BLUE, PALE, RED = "#b4b9c0", "#1f5fa8", "#dbe8f6", "#c8372d"
LOW, HIGH = np.array([-2.0, -1.9]), np.array([6.4, 1.9])


def normal_rows(rng, count):
    """A ring, a wave and a blob: shapes that no single centre describes."""
    turn = rng.uniform(0, 2 * np.pi, count)
    ring = 1.2 * np.column_stack([np.cos(turn), np.sin(turn)])
    wave = np.column_stack([2.1 + 0.6 * turn, 0.9 * np.sin(turn)])
    blob = rng.normal([4.95, 0.8], 0.15, (count, 2))
    shape = rng.choice(3, (count, 1), p=[0.5, 0.4, 0.1])
    return np.choose(shape, [ring, wave, blob]) + rng.normal(0, 0.1, (count, 2))


def start_picture(title, rows):
    figure, axes = plt.subplots(figsize=(8, 4.2), layout="constrained")
    axes.set(title=title, xlim=(LOW[0], HIGH[0]), ylim=(LOW[1], HIGH[1]), aspect="equal")
    axes.set_axis_off()
    axes.scatter(*rows[:3000].T, s=3, color=GREY, linewidths=0, label="normal rows", zorder=2)
    return figure, axes


def save(figure, name):
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(IMAGES / f"{name}.png", dpi=90, bbox_inches="tight")


def draw_coreset(rows):
    positions, weights = ps.coreset(rows, 60, scale=None)
    figure, axes = start_picture(f"coreset: 60 rows stand for {len(rows):,}", rows)
    label = "chosen rows, with areas as their weights"
    axes.scatter(*rows[positions].T, s=60 * weights / weights.mean(), c=BLUE, label=label, zorder=3)
    save(figure, "coreset")


def draw_balls(rows):
    model = ps.condense(rows, k=100, theta=0.4)
    figure, axes = start_picture(f"condense: {len(model)} balls cover the inliers", rows)
    for centre, radius in zip(model.prototypes, model.radii, strict=True):
        axes.add_patch(Circle(centre, model.theta - radius, fc=PALE, ec=BLUE, lw=0.4, alpha=0.6))
    axes.scatter(*model.prototypes.T, s=12, color=BLUE, label="prototypes", zorder=3)
    save(figure, "balls")


def draw_blend(rows):
    model = ps.fit(rows, max_prototypes=150, scale=None)
    figure, axes = start_picture("fit: a row is normal if its prototypes can blend into it", rows)
    x, y = np.meshgrid(*np.linspace(LOW, HIGH, 300).T)
    scores = model.anomaly_score(np.column_stack([x.ravel(), y.ravel()])).reshape(x.shape)
    axes.contourf(x, y, scores, [0, model.threshold], colors=[PALE])
    axes.scatter(*model.prototypes.T, s=12, color=BLUE, label="prototypes", zorder=3)
    new = np.array([[0.1, 0.2], [3.0, -0.6], [3.8, 1.5]])
    expected = model.explain(new).expected
    for row, blend in zip(new, expected, strict=True):
        axes.annotate("", blend, row, arrowprops={"arrowstyle": "->", "color": RED})
    axes.scatter(*new.T, marker="x", color=RED, label="novel rows, and what was expected", zorder=4)
    save(figure, "blend")


def draw_threshold(rows, rng):
    model = ps.condense(rows)
    figure, axes = plt.subplots(figsize=(8, 3), layout="constrained")
    normal_scores = model.anomaly_score(normal_rows(rng, 20_000))
    axes.hist(normal_scores, 80, color=GREY, label="normal rows that were not trained on")
    axes.axvline(model.threshold, color=RED, label="the threshold, with 1% of them above it")
    axes.set(xlabel="anomaly score", yticks=[], title="The false-alarm rate sets the threshold")
    axes.spines[["left", "right", "top"]].set_visible(False)
    save(figure, "threshold")


def draw_temporal(rng):
    heat = 50 + 5 * np.sin(np.arange(5300) / 25) + rng.normal(0, 0.4, 5300)
    past, today = heat[:5000], heat[5000:]
    today[250:] = today[250]
    figure, (top, bottom) = plt.subplots(2, figsize=(8, 4), sharex=True, layout="constrained")
    top.plot(today, color="black", lw=0.8)
    top.set(title="A sensor sticks at a normal value", ylabel="reading")
    for temporal, colour, label in ((False, GREY, "each row alone"), (True, BLUE, "temporal")):
        model = ps.fit({"heat": past}, temporal=temporal)
        scores = model.anomaly_score({"heat": today}) / model.threshold
        bottom.plot(scores, color=colour, lw=1.2, label=label)
    bottom.axhline(1, color=RED, label="the threshold")
    bottom.set(xlabel="row", ylabel="score / threshold")
    for axes in (top, bottom):
        axes.spines[["right", "top"]].set_visible(False)
    save(figure, "temporal")


if __name__ == "__main__":
    generator = np.random.default_rng(0)
    normal = normal_rows(generator, 30_000)
    draw_coreset(normal)
    draw_balls(normal)
    draw_blend(normal)
    draw_threshold(normal, generator)
    draw_temporal(generator)
