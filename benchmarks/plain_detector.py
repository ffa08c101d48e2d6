"""The speed baseline for `fit`: a blend detector as a careful user would build it in NumPy.

It holds every row in memory, and borrows only the library's neighbour search.
"""

import numpy as np

import pdd_stream as ps

SAMPLE_PER_PROTOTYPE, SEEDING_STEPS, LLOYD_PASSES = 25, 60, 4
TAIL_SHARE, CANDIDATES_PER_PLACE, K = 0.25, 20, 5


def select(rows, size, seed=0):
    """Return the prototypes, in scaled units, and their radii."""
    rng = np.random.default_rng(seed)
    rows = rng.permutation(rows)
    sampled = max(SAMPLE_PER_PROTOTYPE * size, 20_000)
    middle = np.clip(rows[:sampled], *np.quantile(rows[:sampled], [0.001, 0.999], axis=0))
    spread = np.maximum(middle.std(axis=0), np.ptp(middle, axis=0) / 4)
    points = (rows - middle.mean(axis=0)) / np.where(spread > 0, spread, 1)
    prototypes = np.unique(points, axis=0)
    if len(prototypes) > size:
        sample = points[:sampled]
        centres = _lloyd(sample, _seeds(sample, round((1 - TAIL_SHARE) * size), rng))
        typical = sample[np.unique(ps.knn(sample, centres, 1)[1])]
        prototypes = np.vstack([typical, *_tail(points, typical, size - len(typical))])
    return prototypes, _distance(points, prototypes, K)


def _distance(rows, queries, k=1):
    return ps.knn(rows, queries, k)[0][:, -1]


def _seeds(sample, size, rng):
    """k-means++, in batches that grow geometrically."""
    seeds = sample[:1]
    served = _distance(seeds, sample)
    for total in np.unique(np.geomspace(2, size, SEEDING_STEPS).round().astype(int)):
        wanted = min(total - len(seeds), np.count_nonzero(served))
        if not wanted:
            break
        batch = rng.choice(sample, wanted, replace=False, p=served**2 / (served @ served))
        seeds, served = np.vstack([seeds, batch]), np.minimum(served, _distance(batch, sample))
    return seeds


def _lloyd(sample, centres):
    for _ in range(LLOYD_PASSES):
        _, cells = np.unique(ps.knn(centres, sample, 1)[1].ravel(), return_inverse=True)
        sums = np.column_stack([np.bincount(cells, column) for column in sample.T])
        centres = sums / np.bincount(cells)[:, None]
    return centres


def _tail(points, typical, places):
    """Farthest first, among the rows that have a neighbour nearer than any prototype."""
    served = _distance(typical, points)
    worst = np.argsort(served)[-CANDIDATES_PER_PLACE * places :]
    worst = worst[_distance(points, points[worst], 2) < served[worst]]
    candidates, served = points[worst], served[worst]
    for _ in range(min(places, len(candidates))):
        farthest = candidates[served.argmax()]
        served = np.minimum(served, np.linalg.norm(candidates - farthest, axis=1))
        yield farthest
