"""Checking a model against its training data, with none of the code that built or scores it.

The first pass finds the training rows that score above theta. The second counts the neighbours of
those rows, to see whether any is an inlier, and of the prototypes, to test their radii.

Each row has a random key in [0, 1), and the rows checked are those with keys below a cutoff. The
cutoff is 1 when the work limit allows, and otherwise falls until the rejected rows below it are
few enough to count, so the rows checked are always a uniform sample of the training rows.
"""

import math
from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache
from typing import Any

import numpy as np

from pdd_stream.audit.brute_force import Points
from pdd_stream.audit.radii import check_radii
from pdd_stream.audit.verdict import Verification
from pdd_stream.model import Model
from pdd_stream.model.reading import Reading, points_of, prototypes_in, table_for
from pdd_stream.runtime.budget import parse_memory, require_memory
from pdd_stream.runtime.disk.workdir import Workdir
from pdd_stream.runtime.errors import InputError, number_in, whole_number
from pdd_stream.runtime.host.allocator import prompt_freeing
from pdd_stream.runtime.options import DEFAULT_MEMORY
from pdd_stream.runtime.progress import Progress, ProgressOption
from pdd_stream.runtime.sampling import BottomK, row_keys
from pdd_stream.runtime.threads import Threads, slices
from pdd_stream.store.spools.spooling import spool
from pdd_stream.tables import Block, Table

# The default work limit, counted in column differences with two more for each distance. On huge
# data it rises to this many distances a row, since fewer neighbour counts would show nothing.
DEFAULT_WORK = 2e11
LEAST_DISTANCES_PER_ROW = 200

SCORING_SHARE = 1 / 3
LEAST_HELD = 64
# For each prototype: its place in the shuffle, its two counts, and finding it in a block.
TALLY_BYTES = 40
# So much for tallies, and as much for copies of prototypes, is within any pass's fixed allowance.
SMALL_MODEL_BYTES = 500_000


def verify(
    model: Model,
    data: Any,
    *,
    max_distances: float | None = None,
    seed: int = 0,
    memory: str | float = DEFAULT_MEMORY,
    threads: int | None = None,
    progress: ProgressOption = None,
) -> Verification:
    """Check that a model's radii are right and that it accepts the inliers of its training data.

    A model from `fit` claims only that its prototypes are training rows with radii no smaller than
    the true ones, so that is what is checked.

    `data` must be what the model was made from, with the same filters. Checking everything takes
    quadratic time, so beyond `max_distances` distances a sample drawn with `seed` is checked, and
    the result says how much that proves. `max_distances=math.inf` always checks everything.
    """
    if not isinstance(model, Model):
        raise InputError(f"verify needs a Model, not a {type(model).__name__}; use load on a file.")
    if max_distances is not None:
        max_distances = number_in("max_distances", max_distances, "[1, inf]")
    seed, budget, pool = whole_number("seed", seed, 0), parse_memory(memory), Threads(threads)
    table = table_for(model, data)
    with closing(Workdir(None)) as scratch, prompt_freeing(budget):
        if table.one_shot:
            # Half may hold the rows. Refuse a small budget before using up the iterator.
            require_memory(budget, 2 * _least_memory(table), "verifying an iterator")
            table = spool(table, lambda: scratch.folder("spool"), budget // 2)
        if model.rule != "ball":
            most = max_distances or _default_distances(model, max(model.n_training, 1))
            return check_radii(model, table, most, seed, budget, pool, Progress(progress))
        return _Audit(model, table, seed, budget, pool, Progress(progress)).run(max_distances)


def _default_distances(model: Model, rows: int) -> float:
    return max(DEFAULT_WORK / (model.features.dimensions + 2), LEAST_DISTANCES_PER_ROW * rows)


def _held_row_bytes(table: Table) -> int:
    # While rejected rows are gathered, up to twice as many are held, and trimming copies them.
    return 5 * 8 * (table.width + 4)


def _least_memory(table: Table) -> int:
    return Reading.least_memory(table) + LEAST_HELD * _held_row_bytes(table)


def _plan(model: Model, table: Table, memory: int) -> tuple[Reading, int, int]:
    """Return how to read the table, and how many rejected rows and prototypes to hold at a time."""
    row_bytes = _held_row_bytes(table)
    tallies = max(TALLY_BYTES * len(model) - SMALL_MODEL_BYTES, 0)
    spare = max(memory - _least_memory(table) - tallies, 0)
    held = LEAST_HELD + spare // 3 // row_bytes
    more = min(spare // 3 // row_bytes, len(model))
    reading = Reading.within(table, memory, "verifying", tallies + (held + more) * row_bytes)
    return reading, held, max(SMALL_MODEL_BYTES // row_bytes, 1) + more


class _Audit:
    """The passes of one check, and what they have found so far."""

    def __init__(
        self, model: Model, table: Table, seed: int, memory: int, threads: Threads, shown: Progress
    ) -> None:
        self.model, self.seed, self.threads, self.progress = model, seed, threads, shown
        self.reading, self.most_held, self.piece_size = _plan(model, table, memory)
        self.genuine = np.zeros(len(model), bool)
        self.n_rows = self.n_training = self.rows_checked = 0

    def run(self, max_distances: float | None) -> Verification:
        model = self.model
        rows = max(model.n_training, self.reading.table.known_rows or 0, 1)
        if max_distances is None:
            max_distances = _default_distances(model, rows)
        scoring = min(SCORING_SHARE * max_distances, rows * len(model))
        last_key = scoring / (rows * len(model)) if len(model) else 1.0
        # Each neighbour count costs a distance for every row. Radii get half, and what is left.
        counts = max(math.floor(min((max_distances - scoring) / rows, rows + len(model))), 2)
        for_rows = counts - min(len(model), counts // 2)

        first_key, rejected, missed, radii_checked, bad_radii = 0.0, 0, 0, 0, 0
        while first_key < last_key and rejected < for_rows:
            size = min(for_rows - rejected, self.most_held)
            suspects, cutoff = self._find_rejected(first_key, last_key, size)
            rejected += len(suspects)
            # Only a tight budget makes this loop repeat; radii wait for its last round.
            chosen = np.empty(0, np.int64)
            if cutoff == last_key or rejected == for_rows:
                shuffled = np.random.default_rng(self.seed).permutation(len(model))
                chosen = shuffled[: counts - rejected]
            near, around = self._count_neighbours(suspects, chosen, first_key, cutoff)
            missed += int(np.count_nonzero(near >= model.k))
            too_small, too_large = around[:, 1] < model.k, around[:, 0] >= model.k
            bad_radii += int(np.count_nonzero(too_small | (too_large & model.exact_radii)))
            radii_checked += len(chosen)
            first_key = cutoff

        return Verification(
            missed_inliers=missed,
            rejected_rows=rejected,
            rows_checked=self.rows_checked,
            bad_radii=bad_radii,
            radii_checked=radii_checked,
            bad_prototypes=int(np.count_nonzero(~self.genuine)),
            n_prototypes=len(model),
            n_rows=self.n_rows,
            n_training=self.n_training,
            expected_rows=model.n_rows,
            expected_training=model.n_training,
            tolerance=model.record.tolerance,
        )

    def _find_rejected(
        self, first_key: float, last_key: float, size: int
    ) -> tuple[np.ndarray, float]:
        """Return the `size` rejected rows with the lowest keys in a range, and where they end."""
        model = self.model

        # A large model is taken a piece at a time. A small one is one piece, which is made once.
        @lru_cache(maxsize=1)
        def piece(start: int, stop: int) -> Points:
            return Points(model.transform.apply(model.prototypes[start:stop]), model.metric)

        sample = BottomK(size, last_key)
        self.n_rows = self.n_training = 0
        for block, training, keys in self._training_blocks("finding rejected rows"):
            self.n_rows += len(training)
            self.n_training += int(np.count_nonzero(training))
            self.genuine[prototypes_in(model, block, training)] = True
            chosen = training & (keys >= first_key) & (keys < sample.cutoff)
            points = points_of(model, self.reading.table, block, chosen)
            keys = keys[chosen]
            for part in slices(len(model), self.piece_size):
                if len(points):
                    prototypes, radii = piece(part.start, part.stop), model.radii[part]
                    refused = ~prototypes.accept(points, radii, model.theta, self.threads)
                    keys, points = keys[refused], points[refused]
            sample.offer(keys, points)
        _, suspects = sample.result() or (None, np.empty((0, model.width)))
        return suspects, sample.cutoff

    def _count_neighbours(
        self, suspects: np.ndarray, chosen: np.ndarray, first_key: float, cutoff: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Count rows within theta of each suspect, and at d < r and d <= r of chosen prototypes."""
        model = self.model
        theta_reach = np.full((len(suspects), 1), model.theta)
        near, around = np.zeros((len(suspects), 1), np.int64), np.zeros((len(chosen), 2), np.int64)
        for block, training, keys in self._training_blocks("counting neighbours"):
            sampled = training & (keys >= first_key) & (keys < cutoff)
            self.rows_checked += int(np.count_nonzero(sampled))
            rows = Points(points_of(model, self.reading.table, block, training), model.metric)
            near += rows.count_within(suspects, theta_reach, self.threads)
            for part in slices(len(chosen), self.piece_size):
                centres = model.transform.apply(model.prototypes[chosen[part]])
                radii = model.radii[chosen[part]]
                reach = np.column_stack([np.nextafter(radii, -np.inf), radii])
                around[part] += rows.count_within(centres, reach, self.threads)
        return near[:, 0], around

    def _training_blocks(self, phase: str) -> Iterator[tuple[Block, np.ndarray, np.ndarray]]:
        """Yield each block with a mask of its training rows and the keys of all its rows."""
        starts, stops = self.model.held_out.T
        for block in self.reading.blocks(self.progress, phase):
            count = len(block.values)
            training = np.ones(count, bool) if block.usable is None else block.usable.copy()
            overlapping = (starts < block.start + count) & (stops > block.start)
            for start, stop in (self.model.held_out[overlapping] - block.start).tolist():
                training[max(start, 0) : stop] = False
            yield block, training, row_keys(block.start, count, self.seed)
