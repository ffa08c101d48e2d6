"""NNDD's score, and CNNDD's subset, over which that score gives each training row the same verdict.

Dropping rows only lengthens distances, so whatever the full set rejects stays rejected. Two passes
see to it that the rest is accepted. The result depends on the order of the rows alone.
"""

from dataclasses import dataclass, replace

import numpy as np

from pdd_stream.estimators.training import read_points
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.parallel import slices
from pdd_stream.runtime.plan import Plan
from pdd_stream.search.index import Index
from pdd_stream.search.neighbours import TRIANGLE_SAFETY, TRIANGLE_UNDERFLOW
from pdd_stream.search.partitioned import MERGE_BYTES, PartitionedIndex
from pdd_stream.search.radii import RadiusFinder
from pdd_stream.training.preparation import Training

NORMS = (1, 2, np.inf)
# Rejected rows are decided one by one in groups of this many, with all their mutual distances.
ROWS_AT_ONCE = 128
# A batch grows while few of its rows are rejected. Above this it saves no more time.
MAX_BATCH_ROWS = 2**14
# Below this k, trying the accepted balls costs about as much as the search that it would save.
# Above it they nearly halve the time on narrow rows.
MIN_K_FOR_BALLS = 32


@dataclass(frozen=True)
class NeighbourNorm:
    """NNDD's score: a norm of the distances from a point to its k nearest reference points."""

    k: int
    norm: float

    def __post_init__(self) -> None:
        if isinstance(self.norm, bool) or self.norm not in NORMS:
            raise InputError(f"norm must be 1, 2 or float('inf'), not {self.norm!r}.")

    def limit_to(self, index: PartitionedIndex) -> "NeighbourNorm":
        """Lower k to the size of an index, since the folds of a tiny table may have fewer rows."""
        return replace(self, k=min(self.k, index.size))

    def combine(self, distances: np.ndarray) -> np.ndarray:
        """Return the norm of ascending `distances` (..., k).

        Sums run in order, so that the result does not depend on the batch, and never falls when
        a distance grows. CNNDD's consistency rests on that.
        """
        largest = distances[..., -1]
        if self.norm == 1:
            return distances.cumsum(axis=-1)[..., -1]
        if self.norm == 2:
            # Squares can vanish, but no norm is below the largest distance.
            return np.maximum(np.sqrt(np.square(distances).cumsum(axis=-1)[..., -1]), largest)
        return largest

    def score(self, index: PartitionedIndex, points: np.ndarray) -> np.ndarray:
        """Return each point's score against all the rows of an index."""
        if self.norm == np.inf:
            return RadiusFinder(index, self.k)(points)
        scores = np.empty(len(points))
        for batch in self.split(index.plan, len(points)):
            scores[batch] = self.combine(index.nearest(points[batch], self.k)[0])
        return scores

    def split(self, plan: Plan, count: int) -> list[slice]:
        """Return slices of `count` points whose lists of neighbours fit the budget."""
        return slices(count, plan.merge_bytes // (MERGE_BYTES * self.k))


def find_consistent_subset(
    training: Training, index: PartitionedIndex, rule: NeighbourNorm, theta: float
) -> np.ndarray:
    """Return the ascending positions of the subset. `index` holds the same training rows.

    The first pass keeps each row that the rows kept before it reject. Some kept rows are then still
    rejected although the full set accepts them, and the second pass adds their k nearest rows.
    """
    rule = rule.limit_to(index)
    points, positions = _keep_rejected_rows(training, rule, theta)
    subset = PartitionedIndex.from_index(Index(points, index.metric), index.run)
    with index.run.progress.phase("adding neighbours", len(points)) as reach:
        for batch in rule.split(index.plan, len(points)):
            rejected = points[batch][rule.score(subset, points[batch]) > theta]
            if len(rejected):
                distances, neighbours = index.nearest(rejected, rule.k)
                positions = np.union1d(positions, neighbours[rule.combine(distances) <= theta])
            reach(batch.stop)
    return positions


def _keep_rejected_rows(
    training: Training, rule: NeighbourNorm, theta: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the points and positions of the rows that those kept before them reject."""
    kept, pieces = _GrowingSubset(training, rule, theta), []
    max_size = max(min(training.plan.share(8) // (MERGE_BYTES * rule.k), MAX_BATCH_ROWS), 1)
    size = min(ROWS_AT_ONCE, max_size)
    for points, positions in read_points(training, "keeping rejected rows"):
        done = 0
        while done < len(points):
            batch = points[done : done + size]
            chosen, decided = kept.offer(batch)
            pieces.append(positions[done + chosen])
            done += decided
            wanted = 2 * decided if decided == len(batch) else decided
            size = min(max(wanted, ROWS_AT_ONCE), max_size)
    return np.concatenate([level.points for level in kept.levels]), np.concatenate(pieces)


class _AcceptedBalls:
    """The latest accepted points. One close enough to any of them is accepted without a search.

    That is the PDD rule, and it stays valid because a growing subset only lowers scores.
    """

    def __init__(self, training: Training, rule: NeighbourNorm, theta: float) -> None:
        self.metric, self.threads = training.options.metric, training.run.threads
        # The most that a score can rise for each unit that its point moves.
        self.slope = rule.k ** (1 / rule.norm)
        self.limit = theta * TRIANGLE_SAFETY / self.slope - TRIANGLE_UNDERFLOW
        is_useful = rule.k >= MIN_K_FOR_BALLS
        self.max_size = min(training.plan.sample_rows, MAX_BATCH_ROWS) if is_useful else 0
        self.points, self.radii = np.empty((0, training.plan.width)), np.empty(0)
        self.index, self.n_unindexed = Index(self.points, self.metric), 0

    def accept(self, points: np.ndarray) -> np.ndarray:
        return self.index.min_score(points, self.threads)[0] <= self.limit

    def add(self, points: np.ndarray, scores: np.ndarray) -> None:
        self.points = np.concatenate([points, self.points])[: self.max_size]
        self.radii = np.concatenate([scores / self.slope, self.radii])[: self.max_size]
        self.n_unindexed += len(points)
        if self.max_size and self.n_unindexed > len(self.radii) // 16:
            self.index, self.n_unindexed = Index(self.points, self.metric, radii=self.radii), 0


class _GrowingSubset:
    """The points kept so far, under a few indexes that are each over twice as large as the next.

    New points are merged with the small indexes only, so the large ones are rarely built again.
    """

    def __init__(self, training: Training, rule: NeighbourNorm, theta: float) -> None:
        self.rule, self.theta = rule, theta
        self.metric, self.threads = training.options.metric, training.run.threads
        self.scratch_bytes = training.plan.scratch_bytes
        self.levels: list[Index] = []
        self.balls = _AcceptedBalls(training, rule, theta)

    def offer(self, points: np.ndarray) -> tuple[np.ndarray, int]:
        """Decide some leading points in order. Return those kept, and how many were decided."""
        undecided = np.flatnonzero(~self.balls.accept(points))
        distances = self._find_nearest(points[undecided])
        scores = self.rule.combine(distances)
        accepted = scores <= self.theta
        self.balls.add(points[undecided[accepted]], scores[accepted])
        rejected, distances = undecided[~accepted], distances[~accepted]
        decided = int(rejected[ROWS_AT_ONCE]) if len(rejected) > ROWS_AT_ONCE else len(points)
        kept = rejected[:ROWS_AT_ONCE]
        if len(kept):
            kept = kept[self._decide_in_order(points[kept], distances)]
            self._add(points[kept])
        return kept, decided

    def _find_nearest(self, points: np.ndarray) -> np.ndarray:
        """Return ascending distances (points, k). One beyond theta rejects, so it stays inf."""
        k = self.rule.k
        distances, pending = np.full((len(points), k), np.inf), np.arange(len(points))
        for level in self.levels:
            if not len(pending):
                break
            found, _ = level.nearest(points[pending], min(k, len(level)), self.threads, self.theta)
            distances[pending] = np.sort(np.hstack([distances[pending], found]), axis=1)[:, :k]
            # More rows cannot undo an acceptance, so those points need no further search.
            pending = pending[self.rule.combine(distances[pending]) > self.theta]
        return distances

    def _decide_in_order(self, points: np.ndarray, distances: np.ndarray) -> np.ndarray:
        """Return a mask of the rejected points that stay so once the earlier ones are kept."""
        found, others = self._index(points).nearest(points, len(points), self.threads, self.theta)
        # The extra place is for neighbour -1, which stands for none within theta.
        kept = np.zeros(len(points) + 1, bool)
        for number in range(len(points)):
            nearest = np.sort(np.append(distances[number], found[number, kept[others[number]]]))
            kept[number] = self.rule.combine(nearest[: self.rule.k]) > self.theta
        return kept[:-1]

    def _add(self, points: np.ndarray) -> None:
        while self.levels and len(self.levels[-1]) <= max(2 * len(points), 8 * ROWS_AT_ONCE):
            points = np.concatenate([self.levels.pop().points, points])
        self.levels.append(self._index(points))

    def _index(self, points: np.ndarray) -> Index:
        return Index(points, self.metric, self.threads, scratch_bytes=self.scratch_bytes)
