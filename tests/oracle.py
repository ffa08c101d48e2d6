"""Brute force from the definitions. It shares no code with the library."""

import numpy as np


def distances(queries, rows, metric="euclidean"):
    """(queries, rows) direct differences in float64, summed in column order."""
    queries, rows = np.asarray(queries, np.float64), np.asarray(rows, np.float64)
    if metric == "angular":
        queries, rows = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (queries, rows))
    total = np.zeros((len(queries), len(rows)))
    for column in range(rows.shape[1]):
        gap = np.abs(queries[:, column, None] - rows[None, :, column])
        if metric == "chebyshev":
            total = np.maximum(total, gap)
        else:
            total += gap if metric == "manhattan" else gap * gap
    return total if metric in ("manhattan", "chebyshev") else np.sqrt(total)


def _in_blocks(reduce, queries, rows, metric):
    step = max(2_000_000 // max(len(rows), 1), 1)
    starts = range(0, max(len(queries), 1), step)
    return np.concatenate([reduce(distances(queries[s : s + step], rows, metric)) for s in starts])


def kth_distances(queries, rows, k, metric="euclidean"):
    return _in_blocks(lambda d: np.partition(d, k - 1, axis=1)[:, k - 1], queries, rows, metric)


def scores(queries, prototypes, radii, metric="euclidean"):
    return _in_blocks(
        lambda d: (d + radii).min(axis=1, initial=np.inf), queries, prototypes, metric
    )


def knn(queries, rows, k, metric="euclidean"):
    d = distances(queries, rows, metric)
    order = np.argsort(d, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(d, order, axis=1), order


def cpdd(rows, k, theta, rho=1.0, eta=1.0, metric="euclidean"):
    """The greedy cover, first at rho * theta and then at theta. Returns row numbers in order."""
    d = distances(rows, rows, metric)
    radii = np.sort(d, axis=1)[:, k - 1]
    chosen = []
    for limit in (rho * theta, theta):
        covers = d + radii[:, None] <= limit
        covered = covers[chosen].any(axis=0)
        while eta == 1 or covered.sum() < eta * (radii <= theta).sum():
            gains = (covers & ~covered).sum(axis=1)
            best = np.lexsort((np.arange(len(rows)), radii, -gains))[0]
            if gains[best] == 0:
                break
            chosen.append(best)
            covered |= covers[best]
    return np.array(chosen, np.int64)
