"""Draw the README's picture: what a model of two-column data keeps, and what it accepts.

Usage: python scripts/plot_boundary.py [OUTPUT.png]
"""

import argparse
from pathlib import Path

import numpy as np

import pdd_stream as ps
from pdd_stream.audit.plots import draw_boundary, draw_rows, render
from pdd_stream.runtime.files import atomic_path

README_IMAGE = Path(__file__).resolve().parent.parent / "docs" / "images" / "boundary.png"
LOW, HIGH = np.array([-2.0, -1.75]), np.array([6.4, 1.75])


def normal_rows(rng, count):
    """A ring, a wave and a blob: shapes that no single centre describes."""
    turn = rng.uniform(0, 2 * np.pi, count)
    ring = 1.2 * np.column_stack([np.cos(turn), np.sin(turn)])
    wave = np.column_stack([2.1 + 0.6 * turn, 0.9 * np.sin(turn)])
    blob = rng.normal([4.95, 0.8], 0.15, (count, 2))
    shape = rng.choice(3, (count, 1), p=[0.5, 0.4, 0.1])
    return np.choose(shape, [ring, wave, blob]) + rng.normal(0, 0.1, (count, 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", nargs="?", default=README_IMAGE)
    output = parser.parse_args().output

    rng = np.random.default_rng(0)
    model = ps.condense(normal_rows(rng, 100_000), k=20, theta=0.3)
    model = model.calibrate(normal_rows(rng, 5000), false_alarm_rate=0.01)
    new_rows = np.vstack([normal_rows(rng, 3000), rng.uniform(LOW + 0.1, HIGH - 0.1, (60, 2))])

    def draw(axes):
        draw_boundary(axes, model, LOW, HIGH)
        draw_rows(axes, new_rows, model.predict(new_rows), model.prototypes)
        axes.set(xlim=(LOW[0], HIGH[0]), ylim=(LOW[1], HIGH[1]), aspect="equal")
        axes.set_axis_off()
        axes.set_title(f"{model.n_rows:,} rows condensed to {len(model):,} prototypes")
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=3, markerscale=1.6)

    with atomic_path(output) as partial:
        partial.write_bytes(render(draw, (9, 4.4), "png"))
    print(f"Wrote {output}: {model}")


if __name__ == "__main__":
    main()
