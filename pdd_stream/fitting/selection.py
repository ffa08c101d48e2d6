"""Which of some points in random order become prototypes: typical ones, and then the tail."""

import numpy as np

from pdd_stream.kernels.selection.kmeans import add_to_cells, pick_farthest
from pdd_stream.runtime.threads import Threads
from pdd_stream.search.indexed import IndexedPoints
from pdd_stream.store.arrays import frozen

LEAST_SIZE, SHARE, MOST_SIZE = 1000, 0.02, 16_384
# The tail is what a subsample lacks. It keeps rare normal rows from using up the false alarms.
TAIL_SHARE, POOL_PER_PICK = 0.25, 20
LEAST_SAMPLE, SAMPLE_PER_PROTOTYPE, SEEDING_STEPS, LLOYD_PASSES = 20_000, 10, 12, 2
# A clump of anomalies must not vouch for itself, so the inlier rule's k exceeds their number. It
# leaves out more rows than are anomalies, since it cannot tell those from remote normal ones.
LEAST_GROUP, GROUP_PER_ANOMALY, TRIMMED_PER_ANOMALY = 0.05, 1.5, 3
SUPPORTED_SHARE = 0.99
PICKS_PER_CALL = 64


def default_size(rows: int) -> int:
    return min(max(round(SHARE * rows), LEAST_SIZE), MOST_SIZE)


def indexed(
    points: np.ndarray, queries: int, threads: Threads, metric: str = "euclidean"
) -> IndexedPoints:
    return IndexedPoints(points, metric, threads, queries)


def kth_gaps(
    points: np.ndarray,
    others: np.ndarray,
    k: int,
    threads: Threads,
    bounds: np.ndarray | None = None,
    metric: str = "euclidean",
) -> np.ndarray:
    """Each point's distance to its k-th nearest of `others`, or its bound if that is less."""
    limits = np.inf if bounds is None else bounds
    index = indexed(others, len(points), threads, metric)
    return np.minimum(index.kth_distance(points, min(k, len(others)), threads, limits), limits)


def inliers(
    points: np.ndarray, reference: int, contamination: float, threads: Threads
) -> np.ndarray:
    """A mask of the points that pass the paper's inlier rule, against the first `reference`."""
    group = max(LEAST_GROUP, GROUP_PER_ANOMALY * contamination)
    k = max(round(group * min(reference, len(points))), 4)
    radii = kth_gaps(points, points[:reference], k, threads)
    return radii <= np.quantile(radii, max(1 - TRIMMED_PER_ANOMALY * contamination, 0.5))


def typical(points: np.ndarray, size: int, seed: int, threads: Threads) -> np.ndarray:
    """All the distinct points if `size` holds them, and else those nearest to k-means centres."""
    if len(_distinct(points[: 2 * size])) <= size and len(every := _distinct(points)) <= size:
        return every
    sample = points[: max(SAMPLE_PER_PROTOTYPE * size, LEAST_SAMPLE)]
    count = max(round(size * (1 - TAIL_SHARE)), 1)
    seeds = spread_out(sample, count, np.random.default_rng(seed), threads)
    return central(sample, seeds, LLOYD_PASSES, threads)


def central(
    points: np.ndarray,
    seeds: np.ndarray,
    passes: int,
    threads: Threads,
    metric: str = "euclidean",
    gaps: np.ndarray | float = np.inf,
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """The points nearest to the centres that Lloyd's passes make of `seeds`, ascending.

    A point joins no centre beyond its gap, which is its distance to what was chosen before.
    """
    centres, weights = points[seeds], np.ones(len(points)) if weights is None else weights
    for _ in range(passes):
        index = indexed(centres, len(points), threads, metric)
        cells = index.nearest(points, 1, threads, gaps)[1][:, 0] + 1
        counts = np.bincount(cells, weights)
        counts[0] = 0
        sums = np.zeros((len(counts), points.shape[1]))
        add_to_cells(frozen(np.ascontiguousarray(points)), weights, cells, sums)
        centres = sums[counts > 0] / counts[counts > 0, None] if counts.any() else centres
    index = indexed(points, len(centres), threads, metric)
    return np.unique(index.nearest(centres, 1, threads)[1])


def supported(
    points: np.ndarray, chosen: np.ndarray, reference: int, k: int, threads: Threads
) -> np.ndarray:
    """Those of `chosen` that a sample of the rows can vouch for, having radii of a usual size.

    A lone row of a sample may be noise or one of a rare state. Only the other rows can tell.
    """
    asked = np.concatenate([points[chosen], points[:reference]])
    radii, usual = np.split(kth_gaps(asked, points, k, threads), [len(chosen)])
    return chosen[radii <= max(np.quantile(usual, SUPPORTED_SHARE), radii.min())]


def tail(
    points: np.ndarray, index: IndexedPoints, chosen: np.ndarray, count: int, threads: Threads
) -> np.ndarray:
    """Up to `count` of the points that `chosen` serves worst, farthest first.

    A point qualifies only if another is nearer to it than any prototype: a lone one is noise.
    """
    if not count:
        return chosen[:0]
    gaps, most = kth_gaps(points, points[chosen], 1, threads), POOL_PER_PICK * count
    floor = np.partition(gaps, -most)[-most] if most < len(gaps) else 0
    worst = np.flatnonzero((gaps >= floor) & (gaps > 0))
    worst = worst[np.argsort(-gaps[worst], kind="stable")[:most]]
    worst = worst[index.kth_distance(points[worst], 2, threads, gaps[worst]) < gaps[worst]]
    pool = np.ascontiguousarray(points[worst], np.float64)
    picked, copies = np.empty(count, np.int64), np.empty((count, pool.shape[1]))
    state = (np.square(gaps[worst]), np.arange(len(pool)), np.zeros(len(pool), np.int64))
    done = stop = 0
    while len(pool) and done == stop < count:
        stop = min(done + PICKS_PER_CALL, count)
        done = pick_farthest(pool, *state, picked, copies, done, stop)
    return worst[picked[:done]]


def spread_out(
    points: np.ndarray,
    size: int,
    rng: np.random.Generator,
    threads: Threads,
    metric: str = "euclidean",
    gaps: np.ndarray | None = None,
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """k-means++ from the first point, in batches that grow. A batch's picks do not see each other.

    `gaps` and `weights` are as in `central`.
    """
    seeds = new = np.zeros(1, np.int64)
    for count in np.unique(np.geomspace(2, max(size, 2), SEEDING_STEPS).round().astype(int)):
        gaps = kth_gaps(points, points[new], 1, threads, gaps, metric)
        free, wanted = np.flatnonzero(gaps), min(count, size) - len(seeds)
        if not len(free) or not wanted:
            break
        # The first arrivals in a race of exponential clocks are a weighted sample.
        arrivals = np.log(rng.exponential(size=len(free))) - 2 * np.log(gaps[free])
        if weights is not None:
            arrivals -= np.log(weights[free])
        last = np.partition(arrivals, place := min(wanted, len(free)) - 1)[place]
        new = free[arrivals <= last][:wanted]
        new = new[_distinct(points[new])]
        seeds = np.concatenate([seeds, new])
    return seeds


def _distinct(points: np.ndarray) -> np.ndarray:
    """The first of each set of equal points, ascending."""
    # Adding 0 turns −0 into 0, after which equal rows have equal bytes.
    rows = np.ascontiguousarray(points + 0).view(f"V{points.shape[1] * points.itemsize}")
    return np.sort(np.unique(rows[:, 0], return_index=True)[1])
