"""Every distance, computed the plain way, so that `verify` shares no logic with the search.

There is no tree, no filter and no float32 arithmetic here: only the direct difference in float64,
summed in column order. Points are stored in column-major tiles so that the compiler can work on
several of them at once, which changes no digit.
"""

import numpy as np

from pdd_stream.kernels.jit import inline, kernel
from pdd_stream.runtime.parallel import Threads, slices

_SQUARES, _SUM, _LARGEST = range(3)
_FOLDS = {"euclidean": _SQUARES, "angular": _SQUARES, "manhattan": _SUM, "chebyshev": _LARGEST}

# About a tenth of a second, so that Ctrl-C is heard.
_DIFFERENCES_PER_TASK = 4 * 10**8


class Points:
    """Transformed points that queries are compared with, one by one."""

    def __init__(self, points: np.ndarray, metric: str) -> None:
        self._fold = _FOLDS[metric]
        self._tiles = _make_tiles(points, lanes=256 if points.shape[1] <= 128 else 64)

    def count_within(self, queries: np.ndarray, reach: np.ndarray, threads: Threads) -> np.ndarray:
        """Count the points at distance <= reach[q, j] of query q, for each of its reaches j."""
        limits = _square_limits(reach) if self._fold == _SQUARES else reach.copy()
        counts = np.zeros(reach.shape, np.int64)

        def count(part: slice) -> None:
            rows, sums = _as_float64(queries[part]), np.empty(self._tiles.shape[2])
            _count(self._fold, self._tiles, rows, limits[part], sums, counts[part])

        threads.map(count, self._split(len(queries), threads))
        return counts

    def accept(
        self, queries: np.ndarray, radii: np.ndarray, theta: float, threads: Threads
    ) -> np.ndarray:
        """Say for each query whether some point has distance + radius <= theta."""
        lanes = self._tiles.shape[2]
        tiled_radii = _make_tiles(radii[:, None], lanes)[:, 0]
        accepted = np.zeros(len(queries), bool)

        def decide(part: slice) -> None:
            rows, sums = _as_float64(queries[part]), np.empty(lanes)
            _accept(self._fold, self._tiles, tiled_radii, rows, theta, sums, accepted[part])

        threads.map(decide, self._split(len(queries), threads))
        return accepted

    def _split(self, count: int, threads: Threads) -> list[slice]:
        max_queries = _DIFFERENCES_PER_TASK // max(self._tiles.size, 1)
        return slices(count, min(max_queries, -(-count // (2 * threads.count))))


def _as_float64(points: np.ndarray) -> np.ndarray:
    return np.array(points, np.float64, order="C")


def _make_tiles(points: np.ndarray, lanes: int) -> np.ndarray:
    """Return (tiles, width, lanes), filled up with points that are infinitely far away."""
    whole, extra = divmod(len(points), lanes)
    width = points.shape[1]
    tiles = np.empty((whole + bool(extra), width, lanes), points.dtype)
    tiles[:whole] = points[: whole * lanes].reshape(whole, lanes, width).transpose(0, 2, 1)
    if extra:
        tiles[whole] = np.inf
        tiles[whole, :, :extra] = points[whole * lanes :].T
    return tiles


def _square_limits(reach: np.ndarray) -> np.ndarray:
    """Return the largest sums whose square root is <= reach, which spares a root for each pair."""
    # The square is within two steps of the answer, unless it overflows and so admits everything.
    with np.errstate(over="ignore"):
        limit = np.minimum(np.square(reach), np.finfo(np.float64).max / 2)
    for _ in range(4):
        limit = np.nextafter(limit, np.inf)
    for _ in range(8):
        limit = np.where(np.sqrt(limit) > reach, np.nextafter(limit, 0), limit)
    return np.where(reach < 0, -1.0, limit)


@inline
def _fold_columns(fold: int, tile: np.ndarray, query: np.ndarray, sums: np.ndarray) -> None:
    """Set `sums` to the distance from the query to each point of the tile, before any root."""
    width, lanes = tile.shape
    for lane in range(lanes):
        sums[lane] = 0.0
    for column in range(width):
        value = query[column]
        if fold == _SQUARES:
            for lane in range(lanes):
                gap = np.float64(tile[column, lane]) - value
                sums[lane] += gap * gap
        elif fold == _SUM:
            for lane in range(lanes):
                sums[lane] += abs(np.float64(tile[column, lane]) - value)
        else:
            for lane in range(lanes):
                gap = abs(np.float64(tile[column, lane]) - value)
                sums[lane] = gap if gap > sums[lane] else sums[lane]


@kernel
def _count(
    fold: int,
    tiles: np.ndarray,
    queries: np.ndarray,
    limits: np.ndarray,
    sums: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Add to `counts` the points within each of each query's limits."""
    for tile in range(len(tiles)):
        for query in range(len(queries)):
            _fold_columns(fold, tiles[tile], queries[query], sums)
            for which in range(limits.shape[1]):
                limit, found = limits[query, which], 0
                for lane in range(len(sums)):
                    found += sums[lane] <= limit
                counts[query, which] += found


@kernel
def _accept(
    fold: int,
    tiles: np.ndarray,
    radii: np.ndarray,
    queries: np.ndarray,
    theta: float,
    sums: np.ndarray,
    accepted: np.ndarray,
) -> None:
    """Set `accepted` where some point has distance + radius <= theta."""
    for tile in range(len(tiles)):
        for query in range(len(queries)):
            if accepted[query]:
                continue
            _fold_columns(fold, tiles[tile], queries[query], sums)
            if fold == _SQUARES:
                for lane in range(len(sums)):
                    sums[lane] = np.sqrt(sums[lane])
            found = 0
            for lane in range(len(sums)):
                found += sums[lane] + radii[tile, lane] <= theta
            accepted[query] = found > 0
