"""Seeded tables that are hard on a float32 filter, on ties, or on a tree."""

import numpy as np


def _heavy_tails(rng, n, width):
    return rng.standard_cauchy((n, width)) ** 3


def _one_far_row(rng, n, width):
    rows = rng.standard_normal((n, width))
    rows[n // 2] = 1e40
    return rows


def _fillers(rng, n, width):
    """A tenth of the rows have one of a few values that no float32 frame holds with the rest."""
    rows, filled = rng.standard_normal((n, width)), np.arange(1, n, 10)
    fillers = [-9999, 1e23, 3e23, 1e24, 1e30, -1e30, 9.97e36]
    rows[filled, rng.integers(min(width, 2), size=len(filled))] = rng.choice(fillers, len(filled))
    return rows


SHAPES = {
    "normal": lambda rng, n, w: rng.standard_normal((n, w)),
    "float32": lambda rng, n, w: rng.standard_normal((n, w)).astype(np.float32),
    "grid": lambda rng, n, w: rng.integers(0, 4, (n, w)).astype(np.float32),
    "tenths": lambda rng, n, w: rng.integers(0, 12, (n, w)) / 10,
    "duplicates": lambda rng, n, w: rng.standard_normal((7, w))[rng.integers(0, 7, n)],
    "offset": lambda rng, n, w: (1e4 + 0.01 * rng.standard_normal((n, w))).astype(np.float32),
    "close": lambda rng, n, w: rng.integers(0, 2, (n, 1)) + 1e-10 * rng.standard_normal((n, w)),
    "huge": lambda rng, n, w: (1e30 * rng.standard_normal((n, w))).astype(np.float32),
    "tiny": lambda rng, n, w: (1e-30 * rng.standard_normal((n, w))).astype(np.float32),
    "vanishing": lambda rng, n, w: 1e-160 * rng.standard_normal((n, w)),
    "heavy tails": _heavy_tails,
    "one far row": _one_far_row,
    "fillers": _fillers,
}
