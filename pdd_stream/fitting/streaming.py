"""The only pass over rows that cannot be read twice: it samples them, and looks for rare ones.

What is rare is judged by a rough draft of the sample so far. It is made afresh each time that the
stream has doubled, at fixed positions, so nothing depends on how the rows were cut into chunks.
"""

from dataclasses import replace

import numpy as np

from pdd_stream.features.encoding import MOST_LEVELS
from pdd_stream.features.novelty import Novelty
from pdd_stream.fitting.drafts import Maker, draft
from pdd_stream.fitting.lessons import Lesson
from pdd_stream.fitting.sample import Rows, Sample, empty_sample
from pdd_stream.fitting.source import Passes
from pdd_stream.fitting.tails import Tail
from pdd_stream.preparing import holdout
from pdd_stream.preparing.requests import FitRequest
from pdd_stream.runtime.arrays import within
from pdd_stream.runtime.sampling import BottomK
from pdd_stream.runtime.threads import slices
from pdd_stream.tables import Block, Table
from pdd_stream.tables.blocks import joined

LEAST_ROUGH_ROWS, ROUGH_ROWS, ROUGH_PROTOTYPES = 40, 40_000, 4000
# Two pools are held, which together are as large as that of a second pass.
SAMPLED_PER_POOLED = 16


class Stream:
    """Collects into `sample`, and keeps the ids and categories of every row that is still held."""

    def __init__(self, source: Passes, request: FitRequest) -> None:
        table, self.limits = source.tables[0], source.limits
        self.sample = sample = empty_sample(source.limits, request.seed)
        self.maker = Maker.of(request, source, sample)
        self.labels = table.recipe.categories
        self._keeps_sides = bool(table.index_name or self.labels)
        self._due = self._stride = min(sample.room, sample.group_room)
        self._most_dimensions = self.limits.cells + table.width + MOST_LEVELS * len(self.labels)
        self._tail: Tail | None = None
        # A change of state floods the current pool, so earlier finds wait in one of their own.
        self._earlier = BottomK(0)
        self._sides: list[Block] = []
        self._noted = 0

    def read(self, source: Passes) -> Sample:
        for block, cells in source.in_order("reading the rows", self._most_dimensions):
            # Under per_group, a rough draft for each group would cost more than the fit.
            while not self.sample.per_group and block.start + len(cells) > self._due:
                cut = self._due - block.start
                self._add(block.picked(slice(cut)), cells[:cut])
                block, cells = block.picked(slice(cut, None))._replace(start=self._due), cells[cut:]
                self._draft_again()
            self._add(block, cells)
        self.sample.trim()
        # Points with many flags leave room for fewer rows, and those let go must be seen first.
        may_shrink = self.sample.held > self.limits.sample_rows(self._most_dimensions)
        if self._tail is None and may_shrink and not self.sample.per_group:
            self._draft_again()
        return self.sample

    def finds(self, made: Lesson, table: Table) -> tuple[Rows | None, Novelty | None]:
        """The rare rows that a lesson may still learn, and what no row at all has shown.

        `table` has the categories that were kept.
        """
        sampled, novelty = made.draft.rows, made.draft.features.novelty
        if self._tail is None or novelty is None:
            return None, None
        (cells, positions), kept = self._pooled(), self._kept(table)
        numbers = cells.shape[1] - len(self.labels)
        cells = cells[:, [*range(numbers), *(numbers + column for column in kept)]]
        rows = Rows(cells, positions, *np.zeros((2, len(positions))))
        new = ~(np.isin(positions, sampled.positions) | within(made.ranges, positions))
        return rows.picked(new), novelty.merged(self._tail.novelty.with_categories(kept))

    def sides_at(self, positions: np.ndarray, table: Table) -> Block:
        """The ids of some rows that are held, and those of their categories that `table` has."""
        noted, kept = joined(self._sides), self._kept(table)
        found = noted.picked(np.searchsorted(noted.values[:, 0], positions))
        texts = found.categories
        return found._replace(categories=texts[:, kept] if kept and texts is not None else None)

    def _kept(self, table: Table) -> list[int]:
        return [self.labels.index(label) for label in table.recipe.categories]

    def _add(self, block: Block, cells: np.ndarray) -> None:
        if not len(cells):
            return
        taken = self.sample.add(block, cells, self.maker.threads)
        rows = np.arange(len(cells)) if block.usable is None else np.flatnonzero(block.usable)
        if self._tail is not None and len(rows):
            own = cells if block.usable is None else cells[rows]
            taken = np.union1d(taken, self._tail.add(own, block.start + rows, self.maker.threads))
        if self._keeps_sides and len(taken):
            bare = Block(0, block.values[:, :0], None, block.index, categories=block.categories)
            self._note(bare.picked(taken - block.start)._replace(values=taken[:, None]))

    def _note(self, sides: Block) -> None:
        """Keep a block whose values are its rows' positions."""
        self._sides.append(sides)
        self._noted += len(sides.values)
        if len(self._sides) > 1000:
            self._sides = [joined(self._sides)]
        if self._noted > 2 * max(self.sample.held, ROUGH_PROTOTYPES):
            noted, held = joined(self._sides), self.sample.rows.positions
            held = held if self._tail is None else np.concatenate([held, self._pooled()[1]])
            self._sides = [noted.picked(np.isin(noted.values[:, 0], held))]
            self._noted = len(self._sides[0].values)

    def _draft_again(self) -> None:
        self.sample.trim()
        if self.sample.held < LEAST_ROUGH_ROWS:
            self._due += self._stride
            return
        self._due *= 2
        rows, threads, tail = self.sample.rows, self.maker.threads, self._tail
        count = min(ROUGH_ROWS, self.limits.sample_rows(self._most_dimensions) // 4)
        few = rows.picked(np.sort(np.argsort(rows.keys)[: max(count, 2)]))
        size = min(ROUGH_PROTOTYPES, len(few.keys) // 2)
        rough = draft(self.maker, few, np.arange(len(few.keys)), size, np.array(True), False)
        features = rough.features
        novelty = Novelty.of(*features.as_read(rows.cells)) if tail is None else tail.novelty
        # Among dirty rows the worst served are the anomalies.
        room = min(self.sample.room, self.sample.group_room) // SAMPLED_PER_POOLED
        pool = BottomK(0 if self.maker.request.contamination else room, cutoff=0.0)
        fresh = Tail(features, novelty, rough.typical_points(), holdout.NOTHING.ranges, pool)
        cells, positions = rows[:2] if tail is None else self._pooled()
        earlier = fresh.fresh()
        for part in slices(len(cells), self.limits.block_rows(features.dimensions)):
            earlier.add(cells[part], positions[part], threads)
        self._tail, self._earlier = replace(fresh, novelty=earlier.novelty), earlier.pool

    def _pooled(self) -> tuple[np.ndarray, np.ndarray]:
        """The cells and positions of both pools, by position."""
        assert self._tail is not None
        found = [pool.result()[1:] for pool in (self._earlier, self._tail.pool)]
        none = (
            np.empty((0, self.limits.cells), self.sample.rows.cells.dtype),
            np.empty(0, np.int64),
        )
        cells, positions = map(np.concatenate, zip(*filter(None, found), none, strict=True))
        order = np.argsort(positions)
        return cells[order], positions[order]
