"""Choosing among points in memory: typical ones by k-means, and rare ones farthest first.

The points are in a random order, so the first of them are a uniform sample.
"""

from typing import NamedTuple

import numpy as np

from pdd_stream.kernels.selection.kmeans import add_to_cells, pick_farthest
from pdd_stream.runtime.parallel import Threads, slices
from pdd_stream.search.index import Index
from pdd_stream.search.trees import frozen

SEEDING_BATCHES, SEEDS_PER_REMOTE = 12, 20
# Farthest-first selection looks at this many of the worst served points for each that it picks.
CANDIDATES_PER_PICK = 20
# To find those, this many times as many get exact distances. So many points estimate which.
TRIAL_MARGIN, TRIAL_POINTS = 1.5, 2000
# With fewer points the trial saves milliseconds, and a first run must compile two kernels for it.
MIN_POINTS_FOR_TRIAL = 100_000
PICKS_PER_CALL = 64
SKETCH_WIDTH, VALUES_AT_ONCE = 32, 2**16


def measure_kth_distances(
    queries: np.ndarray,
    points: np.ndarray,
    k: int,
    threads: Threads,
    bounds: np.ndarray | float = np.inf,
    metric: str = "euclidean",
) -> np.ndarray:
    """Return each query's distance to its k-th nearest point, or its bound if that is less."""
    index = Index(points, metric, threads, len(queries))
    return np.minimum(index.kth_distance(queries, min(k, len(points)), threads, bounds), bounds)


def draw_seeds(
    points: np.ndarray,
    size: int,
    rng: np.random.Generator,
    threads: Threads,
    metric: str = "euclidean",
    distances: np.ndarray | float = np.inf,
    weights: np.ndarray | None = None,
    near: float = 0.0,
) -> np.ndarray:
    """Return the numbers of up to `size` distinct points, drawn by k-means++ from the first.

    They are drawn in growing batches, within which they do not see each other. `distances` are
    those to any points that were chosen before, and a point stands for `weights` rows. Up to
    `near` times the median, a distance does not add to a point's odds, so seeds follow the density.
    The last few then go by distance alone, lest a small group apart be missed.
    """
    seeds = new = np.zeros(1, np.int64)
    n_dense = max(size - size // SEEDS_PER_REMOTE if near else size, 2)
    counts = np.geomspace(2, n_dense, SEEDING_BATCHES).round().astype(int)
    for count in np.unique([*counts, max(size, 2)]):
        distances = measure_kth_distances(points, points[new], 1, threads, distances, metric)
        free = np.flatnonzero(distances)
        wanted = min(min(count, size) - len(seeds), len(free))
        if not wanted:
            break
        # The lowest of exponential keys, each divided by its weight, are a weighted sample.
        floor = near * np.median(distances[free]) if near and count <= n_dense else 0
        odds = 2 * np.log(np.maximum(distances[free], floor))
        keys = np.log(rng.exponential(size=len(free))) - odds
        if weights is not None:
            keys -= np.log(weights[free])
        new = free[keys <= np.partition(keys, wanted - 1)[wanted - 1]][:wanted]
        new = new[find_distinct(points[new])]
        seeds = np.concatenate([seeds, new])
    return seeds


def find_central_points(
    points: np.ndarray,
    seeds: np.ndarray,
    iterations: int,
    threads: Threads,
    metric: str = "euclidean",
    distances: np.ndarray | float = np.inf,
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """Return the points nearest to the centres that Lloyd's iterations make of `seeds`, ascending.

    `distances` and `weights` are as in `draw_seeds`. A point joins no centre beyond its distance.
    """
    centres, weights = points[seeds], np.ones(len(points)) if weights is None else weights
    for _ in range(iterations):
        index = Index(centres, metric, threads, len(points))
        # Cell 0 takes the points that join no centre.
        cells = index.nearest(points, 1, threads, distances)[1][:, 0] + 1
        counts = np.bincount(cells, weights)
        counts[0] = 0
        sums = np.zeros((len(counts), points.shape[1]))
        add_to_cells(frozen(np.ascontiguousarray(points)), weights, cells, sums)
        if counts.any():
            centres = sums[counts > 0] / counts[counts > 0, None]
    index = Index(points, metric, threads, len(centres))
    return np.unique(index.nearest(centres, 1, threads)[1])


class MedoidMethod(NamedTuple):
    """Lloyd's iterations, `near` as in `draw_seeds`, and the seeds drawn for each that is used."""

    iterations: int = 3
    near: float = 0.0
    seeds_per_pick: int = 1


def choose_medoids(
    points: np.ndarray,
    size: int,
    rng: np.random.Generator,
    threads: Threads,
    metric: str,
    distances: np.ndarray,
    weights: np.ndarray,
    method: MedoidMethod,
) -> np.ndarray:
    """Return the numbers of `size` distinct points that serve the rest well, or of all there are.

    `distances` and `weights` are as in `draw_seeds`. No point at distance 0 is chosen.
    """
    free = np.flatnonzero(distances)
    if not len(free):
        return free
    if np.isfinite(distances[0]):
        # The first point is the first seed, and it too must lie where those before leave a gap.
        keys = np.log(rng.exponential(size=len(free)) / weights[free]) - 2 * np.log(distances[free])
        free = np.roll(free, -keys.argmin())
        points, distances, weights = points[free], distances[free], weights[free]
    # Seeds are drawn at random, so rough distances serve.
    sketches, n_seeds = sketch(points, metric), size * method.seeds_per_pick
    seeds = draw_seeds(sketches, n_seeds, rng, threads, metric, distances, weights, method.near)
    del sketches
    while len(seeds) > size:
        count = min(len(seeds) - size, (len(seeds) - size) // 3 + size // 50 + 1)
        seeds = _drop_least_useful(points, seeds, count, threads, metric, distances, weights)
    new = picks = find_central_points(
        points, seeds, method.iterations, threads, metric, distances, weights
    )
    # Centres can share their nearest point, and seeds of one batch can be copies of each other.
    while len(picks) < size:
        distances = measure_kth_distances(points, points[new], 1, threads, distances, metric)
        rest = np.flatnonzero(distances)
        if not len(rest):
            break
        arguments = (rng, threads, metric, distances[rest], weights[rest])
        new = rest[draw_seeds(points[rest], size - len(picks), *arguments)]
        picks = np.concatenate([picks, new])
    return free[picks]


def _drop_least_useful(
    points: np.ndarray,
    seeds: np.ndarray,
    count: int,
    threads: Threads,
    metric: str,
    distances: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """Return the seeds without up to `count` whose loss adds least to the squared distances."""
    found, nearest = Index(points[seeds], metric, threads, len(points)).nearest(points, 2, threads)
    first, second = np.square(np.minimum(found, distances[:, None])).T
    losses = np.bincount(nearest[:, 0], weights * (second - first), len(seeds))
    ranks = np.argsort(np.argsort(losses, kind="stable"))
    # Each of two near seeds seems of little use, but only one of them may go.
    is_dropped = (ranks < count) & (ranks <= ranks[nearest[seeds, 1]])
    return seeds[~is_dropped]


def pick_rare_points(
    points: np.ndarray, chosen: np.ndarray, count: int, index: Index, threads: Threads
) -> np.ndarray:
    """Return up to `count` of the points that `chosen` serves worst, farthest first.

    A point qualifies only if another is nearer to it than any chosen one, for a lone one is noise.
    `index` holds all the points.
    """
    if not count:
        return chosen[:0]
    wanted = CANDIDATES_PER_PICK * count
    distances = _measure_largest_distances(points, points[chosen], wanted, threads)
    floor = np.partition(distances, -wanted)[-wanted] if wanted < len(distances) else 0
    worst = np.flatnonzero((distances >= floor) & (distances > 0))
    worst = worst[np.argsort(-distances[worst], kind="stable")[:wanted]]
    worst = worst[
        index.kth_distance(points[worst], 2, threads, distances[worst]) < distances[worst]
    ]

    candidates = np.ascontiguousarray(points[worst], np.float64)
    picked, picked_points = np.empty(count, np.int64), np.empty((count, points.shape[1]))
    state = (np.square(distances[worst]), np.arange(len(worst)), np.zeros(len(worst), np.int64))
    done = stop = 0
    # Short calls let Ctrl-C through.
    while len(worst) and done == stop < count:
        stop = min(done + PICKS_PER_CALL, count)
        done = pick_farthest(candidates, *state, picked, picked_points, done, stop)
    return worst[picked[:done]]


def _measure_largest_distances(
    points: np.ndarray, centres: np.ndarray, count: int, threads: Threads
) -> np.ndarray:
    """Return each point's distance to the nearest centre. Only the `count` largest are exact."""
    index = Index(centres, "euclidean", threads, len(points))
    share = TRIAL_MARGIN * count / len(points)
    if len(points) >= MIN_POINTS_FOR_TRIAL and share < 0.5:
        # The first points show from what distance on a search must not stop early.
        enough = np.quantile(index.min_score(points[:TRIAL_POINTS], threads)[0], 1 - share)
        distances = index.min_score(points, threads, enough)[0]
        if np.count_nonzero(distances > enough) >= count:
            return distances
    return index.min_score(points, threads)[0]


def find_distinct(points: np.ndarray) -> np.ndarray:
    """Return the first of each set of equal points, ascending."""
    # Adding 0 turns −0 into 0, after which equal rows have equal bytes.
    rows = np.ascontiguousarray(points + 0).view(f"V{points.shape[1] * points.itemsize}")
    return np.sort(np.unique(rows[:, 0], return_index=True)[1])


def sketch(points: np.ndarray, metric: str) -> np.ndarray:
    """Return the points, or for wide ones a few sums that keep distances to about an eighth.

    Every column counts in one sum, so a point that is remote in any column stays so. The sums are
    made in a fixed order, unlike a matrix product's, which keeps them the same on any machine.
    """
    width = points.shape[1]
    if metric != "euclidean" or width <= 2 * SKETCH_WIDTH:
        return points
    rng = np.random.default_rng(0)
    # Factors of unequal size keep flags and counts from cancelling.
    factors = rng.choice([-1, 1], width) * rng.uniform(0.9, 1.1, width)
    sums, whole = np.empty((len(points), SKETCH_WIDTH)), width - width % SKETCH_WIDTH
    for part in slices(len(points), VALUES_AT_ONCE // width):
        terms = points[part] * factors
        sums[part] = terms[:, :whole].reshape(len(terms), -1, SKETCH_WIDTH).sum(axis=1)
        sums[part, : width - whole] += terms[:, whole:]
    return sums
