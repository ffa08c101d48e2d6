"""CNNDD's subset: rows over which NNDD gives each training row the verdict that all rows give.

Dropping rows only lengthens distances, so whatever the full set rejects stays rejected. The two
passes see to it that the rest is accepted. The result depends on the order of the rows alone.
"""

import numpy as np

from pdd_stream.estimators.norms import HeldPoints, NeighbourNorm, indexed
from pdd_stream.estimators.training import Training
from pdd_stream.search.neighbours import MERGE_BYTES, nearest_in_store
from pdd_stream.search.outliers import SAFETY, UNDERFLOW
from pdd_stream.search.scoring import BallScorer
from pdd_stream.search.searcher import Searcher
from pdd_stream.store.store import Store

# Rejected rows are replayed one by one in groups of this many, with all their mutual distances.
ROWS_AT_ONCE = 128
# A batch grows while few of its rows are rejected. Above this it saves no more time.
MOST_BATCH = 2**14
# Below this k, asking the witnesses costs about as much as the search that it would save.
WITNESS_K = 32


def consistent_subset(
    training: Training, store: Store, rule: NeighbourNorm, theta: float
) -> np.ndarray:
    """The positions of the subset, ascending. `store` holds the same training rows."""
    points, positions = _keep_the_rejected(training, store, rule, theta)
    subset = HeldPoints(points, store.metric).store(store.run)
    with store.run.progress.phase("adding neighbours", len(points)) as reach:
        for batch in rule.batches(store.plan, len(points)):
            rejected = points[batch][rule.scores(subset, points[batch]) > theta]
            if len(rejected):
                distances, neighbours = nearest_in_store(store, rejected, rule.k)
                positions = np.union1d(positions, neighbours[rule.of(distances) <= theta])
            reach(batch.stop)
    return positions


def _keep_the_rejected(
    training: Training, store: Store, rule: NeighbourNorm, theta: float
) -> tuple[np.ndarray, np.ndarray]:
    """Pass one: the points and positions of the rows that those kept before them reject."""
    kept, positions = _GrowingSubset(store, rule, theta), []
    most = max(min(store.plan.share(8) // (MERGE_BYTES * rule.k), MOST_BATCH), 1)
    size = min(ROWS_AT_ONCE, most)
    for points, where in training.blocks("keeping rejected rows"):
        done = 0
        while done < len(points):
            batch = points[done : done + size]
            chosen, decided = kept.offer(batch)
            positions.append(where[done + chosen])
            done += decided
            size = min(max(2 * decided if decided == len(batch) else decided, ROWS_AT_ONCE), most)
    return kept.points(), np.concatenate(positions)


class _Witnesses:
    """The latest accepted points. One close enough to any of them is accepted without a search.

    That is the PDD rule, and it stays valid because a growing subset only lowers scores.
    """

    def __init__(self, store: Store, rule: NeighbourNorm, theta: float) -> None:
        self.store, self.slope = store, rule.slope
        self.limit = theta * SAFETY / self.slope - UNDERFLOW
        self.most = min(store.plan.sample_rows, MOST_BATCH) if rule.k >= WITNESS_K else 0
        self.points, self.radii = np.empty((0, store.plan.width)), np.empty(0)
        self.scorer, self.unindexed = BallScorer(self.points, self.radii, store.metric), 0

    def vouch_for(self, points: np.ndarray) -> np.ndarray:
        return self.scorer.least(points, self.store.run.threads)[0] <= self.limit

    def add(self, points: np.ndarray, scores: np.ndarray) -> None:
        self.points = np.concatenate([points, self.points])[: self.most]
        self.radii = np.concatenate([scores / self.slope, self.radii])[: self.most]
        self.unindexed += len(points)
        if self.most and self.unindexed > len(self.radii) // 16:
            self.scorer, self.unindexed = BallScorer(self.points, self.radii, self.store.metric), 0


class _GrowingSubset:
    """Points under a few indexes. Like digits of a counter, each is rebuilt half as often."""

    def __init__(self, store: Store, rule: NeighbourNorm, theta: float) -> None:
        self.store, self.rule, self.theta = store, rule, theta
        self.levels: list[tuple[np.ndarray, Searcher]] = []
        self.witnesses = _Witnesses(store, rule, theta)

    def points(self) -> np.ndarray:
        return np.concatenate([points for points, _ in self.levels])

    def offer(self, points: np.ndarray) -> tuple[np.ndarray, int]:
        """Decide some leading points in order. Return those kept, and how many were decided."""
        doubtful = np.flatnonzero(~self.witnesses.vouch_for(points))
        distances = self._nearest(points[doubtful])
        scores = self.rule.of(distances)
        self.witnesses.add(points[doubtful[scores <= self.theta]], scores[scores <= self.theta])
        rejected = np.flatnonzero(scores > self.theta)
        decided = (
            int(doubtful[rejected[ROWS_AT_ONCE]]) if len(rejected) > ROWS_AT_ONCE else len(points)
        )
        group = doubtful[rejected[:ROWS_AT_ONCE]]
        if len(group):
            group = group[self._replay(points[group], distances[rejected[:ROWS_AT_ONCE]])]
            self._add(points[group])
        return group, decided

    def _nearest(self, points: np.ndarray) -> np.ndarray:
        """Ascending distances (points, k). One beyond theta rejects, so it is left as infinity."""
        k = self.rule.k
        distances, open_ = np.full((len(points), k), np.inf), np.arange(len(points))
        for held, searcher in self.levels:
            if not len(open_):
                break
            found, _ = searcher.nearest(points[open_], min(k, len(held)), self.theta)
            distances[open_] = np.sort(np.hstack([distances[open_], found]), axis=1)[:, :k]
            # More rows cannot undo an acceptance, so those points need no further search.
            open_ = open_[self.rule.of(distances[open_]) > self.theta]
        return distances

    def _replay(self, points: np.ndarray, distances: np.ndarray) -> np.ndarray:
        """Which of these rejected points are still rejected once the earlier ones are kept."""
        searcher = self._searcher(points)
        found, slots = searcher.nearest(points, len(points), self.theta)
        others = np.where(slots < 0, len(points), searcher.partition.positions_at(slots))
        kept = np.zeros(len(points) + 1, bool)
        for number in range(len(points)):
            nearest = np.sort(np.append(distances[number], found[number, kept[others[number]]]))
            kept[number] = self.rule.of(nearest[: self.rule.k]) > self.theta
        return kept[:-1]

    def _add(self, points: np.ndarray) -> None:
        while self.levels and len(self.levels[-1][0]) <= max(2 * len(points), 8 * ROWS_AT_ONCE):
            points = np.concatenate([self.levels.pop()[0], points])
        self.levels.append((points, self._searcher(points)))

    def _searcher(self, points: np.ndarray) -> Searcher:
        threads = self.store.run.threads
        partition = indexed(points, self.store.metric, threads)
        return Searcher(partition, threads, self.store.plan.scratch_bytes)
