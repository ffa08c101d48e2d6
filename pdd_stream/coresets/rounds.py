"""Choosing a coreset by k-means on samples, as many rows in a round as the budget holds."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pdd_stream.coresets.serving import Assignment, Far, Serving
from pdd_stream.coresets.sketches import sketched
from pdd_stream.fitting import selection
from pdd_stream.fitting.sample import draw
from pdd_stream.fitting.source import Passes
from pdd_stream.runtime.disk.workdir import Arrays
from pdd_stream.runtime.sampling import BottomK
from pdd_stream.search.indexed import IndexedPoints
from pdd_stream.store.transform import Transform

LEAST_SAMPLE, SAMPLE_PER_PICK, LLOYD_PASSES = 20_000, 20, 3
# A uniform sample misses small, remote groups of rows. So a few of its rows scout all the others,
# and this share of the first sample is drawn from those that are far from them.
FAR_SHARE, PICKS_PER_SCOUT, MOST_SCOUTS = 0.125, 16, 1000
# Each round is a pass. A round's rows are better chosen from more rows each, but to keep to about
# this many rounds, they make do with fewer.
ROUNDS, ENOUGH_PER_PICK, LEAST_PER_PICK = 16, 8, 2


class Finalists(NamedTuple):
    """Rows to choose from, in random order. Each stands for `weights` rows of the table."""

    positions: np.ndarray
    points: np.ndarray
    gaps: np.ndarray  # to the rows chosen in earlier rounds
    weights: np.ndarray
    is_whole: bool


def choose(source: Passes, transform: Transform, size: int, seed: int) -> Arrays:
    """The positions and weights of up to `size` rows of one seekable table."""
    limits, run = source.limits, source.run
    fitting = min(limits.sample_rows(limits.cells), limits.group_rows)
    room = min(max(SAMPLE_PER_PICK * size, LEAST_SAMPLE), fitting)
    each = min(max(room // ENOUGH_PER_PICK, -(-size // ROUNDS)), room // LEAST_PER_PICK)
    chooser = Chooser(source, transform, seed, np.random.default_rng(seed))
    chosen: list[np.ndarray] = []
    far: Far | None = None
    served: Assignment | None = None
    left = size
    while left and (far is None or len(far.positions)):
        pool = chooser.first_pool(size, room) if far is None else chooser.pool_of(far)
        # Rounds are of one size, so that none is left with a few rows to choose.
        wanted = left if pool.is_whole else math.ceil(left / math.ceil(left / each))
        with run.progress.phase("choosing rows"):
            picks = chooser.picks(pool, wanted)
        positions, points = pool.positions[picks], pool.points[picks]
        del pool
        before, served = served, Assignment.empty(source.known_rows or 0, run, len(chosen))
        chosen.append(positions)
        left -= len(picks)
        far = chooser.serve("weighing the rows", positions, points, left and room, before, served)
        del points, before
    assert served is not None
    found = _weighed(np.sort(np.concatenate(chosen)), served)
    if served.folder is not None:
        run.workdir.keep_only("served-", [])
    return found


@dataclass(frozen=True, eq=False)
class Chooser:
    source: Passes
    transform: Transform
    seed: int
    rng: np.random.Generator

    @property
    def metric(self) -> str:
        """Under the angular metric, points have unit length already."""
        return "euclidean" if self.transform.metric == "angular" else self.transform.metric

    def points_at(self, positions: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        source = self.source
        if rows is None:
            rows = source.tables[0].gather(positions).values
        return self.transform.apply(rows, lambda row: source.describe(int(positions[row])))

    def first_pool(self, size: int, room: int) -> Finalists:
        """All the rows if there is room, and else a uniform sample and some remote rows."""
        threads, sample = self.source.run.threads, draw(self.source, self.seed, room)
        total = sample.counts.total()
        remote = int(FAR_SHARE * room) if total > room else 0
        order = np.argsort(sample.rows.keys)[: room - remote]
        positions = sample.rows.positions[order]
        points, weights = self.points_at(positions, sample.rows.cells[order]), np.ones(len(order))
        del sample
        if remote:
            wanted = min(size // PICKS_PER_SCOUT + 1, MOST_SCOUTS, remote)
            few = sketched(points[: SAMPLE_PER_PICK * wanted], self.metric)
            scouts = few[selection.spread_out(few, wanted, self.rng, threads, self.metric)]
            far = self.serve("looking for remote rows", np.arange(len(scouts)), scouts, remote)
            drawn = far.positions[~np.isin(far.positions, positions)]
            positions = np.concatenate([positions, drawn])
            points = np.concatenate([points, self.points_at(drawn)])
            sketches = sketched(points, self.metric)
            gaps = selection.kth_gaps(sketches, scouts, 1, threads, metric=self.metric)
            share = len(order) / total
            weights = 1 / (share + (1 - share) * far.chances(gaps))
        return Finalists(positions, points, np.full(len(points), np.inf), weights, not remote)

    def pool_of(self, far: Far) -> Finalists:
        points, weights = self.points_at(far.positions), 1 / far.chances(far.gaps)
        return Finalists(far.positions, points, far.gaps, weights, far.cutoff == np.inf)

    def picks(self, pool: Finalists, size: int) -> np.ndarray:
        """The numbers of `size` distinct points of the pool, or of all there are, by position."""
        threads, metric, (_, points, gaps, weights, _) = self.source.run.threads, self.metric, pool
        # Seeds are drawn by lot, so rough distances serve.
        arguments = (self.rng, threads, metric, gaps, weights)
        picks = selection.spread_out(sketched(points, metric), size, *arguments)
        new = picks = selection.central(points, picks, LLOYD_PASSES, threads, metric, gaps, weights)
        # Centres can share their nearest point, and seeds of one batch can be copies of each other.
        while len(picks) < size:
            gaps = selection.kth_gaps(points, points[new], 1, threads, gaps, metric)
            if not len(free := np.flatnonzero(gaps)):
                break
            arguments = (self.rng, threads, metric, gaps[free], weights[free])
            new = free[selection.spread_out(points[free], size - len(picks), *arguments)]
            picks = np.concatenate([picks, new])
        return picks[np.argsort(pool.positions[picks])]

    def serve(
        self,
        phase: str,
        positions: np.ndarray,
        points: np.ndarray,
        room: int,
        before: Assignment | None = None,
        after: Assignment | None = None,
    ) -> Far:
        """Make a pass that offers these rows to all, and return `room` of those left far away.

        Without an `after` to fill, the distances may be rough, and `points` are sketches.
        """
        source, run, seed = self.source, self.source.run, int(self.rng.integers(2**62))
        offer = (source.tables[0], self.transform, self.metric, points, positions)
        serving = Serving(*offer, before, after, BottomK(room and room + 1), seed, after is None)
        if not run.cluster:
            serving = replace(serving, index=IndexedPoints(points, self.metric, run.threads))
        source.feed(serving, phase, source.limits.cells)
        return serving.drawn()


def _weighed(positions: np.ndarray, served: Assignment) -> Arrays:
    weights, firsts, is_exact = np.zeros(len(positions), np.int64), positions.copy(), True
    for start, block in served:
        rows = np.flatnonzero(block["owner"] >= 0)
        owners = np.searchsorted(positions, block["owner"][rows])
        np.add.at(weights, owners, 1)
        if is_exact := is_exact and not block["gap"][rows].any():
            np.minimum.at(firsts, owners, start + rows)
    if is_exact:
        order = np.argsort(firsts)
        positions, weights = firsts[order], weights[order]
    # Rows that differ by so little that their distance is 0 count as copies.
    return {"positions": positions[weights > 0], "weights": weights[weights > 0]}
