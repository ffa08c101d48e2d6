"""The passes over rows that the sample could not hold: for the tail, and for held-out scores."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from pdd_stream.features import Features
from pdd_stream.features.codes import rows_by_number
from pdd_stream.features.novelty import Novelty
from pdd_stream.fitting.sample import EVERY_ROW, Rows
from pdd_stream.model.detector import Detector
from pdd_stream.runtime.arrays import outside, within
from pdd_stream.runtime.disk.workdir import Arrays
from pdd_stream.runtime.remote.shelves import Shelf
from pdd_stream.runtime.sampling import BottomK, row_keys
from pdd_stream.runtime.threads import Threads
from pdd_stream.search.indexed import IndexedPoints
from pdd_stream.tables import Block
from pdd_stream.tables.ids import coded


@dataclass
class Tail:
    """For one detector: the training rows farthest from its `typical` points, and what they show.

    Rows within `held_out` are only counted.
    """

    features: Features
    novelty: Novelty
    typical: np.ndarray
    held_out: np.ndarray
    pool: BottomK
    held: int = 0
    _index: Shelf = field(default_factory=Shelf)

    def add(self, cells: np.ndarray, positions: np.ndarray, threads: Threads) -> np.ndarray:
        """Return the positions of the rows that joined the pool."""
        if (training := outside(self.held_out, positions)) is not None:
            self.held += len(training) - int(np.count_nonzero(training))
            cells, positions = cells.compress(training, axis=0), positions[training]
        self.novelty = self.novelty.shown(*self.features.as_read(cells))
        if not self.pool.size or not len(cells):
            return positions[:0]
        points = self.features.points(cells, _naming(positions))
        if self._index.value is None:
            self._index.value = IndexedPoints(self.typical, "euclidean", threads)
        gaps = self._index.value.gaps_beyond(points, -self.pool.cutoff, threads)
        if self.features.rolling:
            gaps *= self.features.fullness(cells) == 1
        return positions[self.pool.offer(-gaps, cells, positions)]

    def fresh(self) -> Self:
        return replace(self, pool=BottomK(self.pool.size, self.pool.cutoff), held=0)

    def merge(self, later: Self) -> None:
        self.novelty, self.held = self.novelty.merged(later.novelty), self.held + later.held
        if found := later.pool.result():
            self.pool.offer(*found)

    def saved(self) -> Arrays:
        _, cells, positions = self.pool.result() or (None, np.empty(0), np.empty(0, np.int64))
        known = {f"known {at}": codes for at, codes in enumerate(self.novelty.known)}
        facts = {"watched": self.novelty.watched, "held": np.array(self.held)}
        return {"cells": cells, "positions": positions} | facts | known

    def restored(self, saved: Arrays, sampled: Rows) -> tuple[Rows, Novelty, int]:
        """The rows found that are not among `sampled`, what is still novel, and the rows held."""
        cells, positions = saved["cells"].reshape(-1, sampled.cells.shape[1]), saved["positions"]
        new = ~np.isin(positions, sampled.positions)
        known = tuple(saved[f"known {at}"] for at in range(len(self.novelty.known)))
        novelty = replace(self.novelty, watched=saved["watched"], known=known)
        found = Rows(cells, positions, *np.zeros((2, len(positions)))).picked(new)
        return found if new.any() else sampled.picked(positions[:0]), novelty, int(saved["held"])


@dataclass
class Tails:
    """The tails of some groups, or of `EVERY_ROW`."""

    tails: dict[str, Tail]
    per_group: bool

    def add(self, block: Block, cells: np.ndarray, threads: Threads) -> None:
        for name, rows in _usable_rows(block, self.per_group):
            if name in self.tails and len(rows):
                own = cells if len(rows) == len(cells) else cells[rows]
                self.tails[name].add(own, block.start + rows, threads)

    def fresh(self) -> Self:
        return replace(self, tails={name: tail.fresh() for name, tail in self.tails.items()})

    def merge(self, later: Self) -> None:
        for name, tail in self.tails.items():
            tail.merge(later.tails[name])


@dataclass
class HeldScores:
    """A uniform sample of the scores of the usable rows within `held_out`."""

    detector: Detector
    held_out: np.ndarray
    sample: BottomK = field(repr=False)

    def add(self, block: Block, cells: np.ndarray, threads: Threads) -> None:
        ((_, rows),) = _usable_rows(block, False)
        if len(rows := rows[within(self.held_out, block.start + rows)]):
            # Another stream of keys than the sample's, so that the two are independent.
            keys = row_keys(block.start, len(cells), seed=2**40)
            rows = rows[keys[rows] < self.sample.cutoff]
            scores, _ = self.detector.score(cells[rows], threads, _naming(block.start + rows))
            self.sample.offer(keys[rows], scores)

    def fresh(self) -> Self:
        return replace(self, sample=BottomK(self.sample.size, self.sample.cutoff))

    def merge(self, later: Self) -> None:
        if found := later.sample.result():
            self.sample.offer(*found)


def _usable_rows(block: Block, per_group: bool) -> Iterator[tuple[str, np.ndarray]]:
    rows = np.arange(len(block.values)) if block.usable is None else np.flatnonzero(block.usable)
    if not per_group or block.group is None:
        yield EVERY_ROW, rows
    elif len(rows):
        names, numbers = coded(block.group[rows])
        yield from ((names[number], rows[own]) for number, own in rows_by_number(numbers))


def _naming(positions: np.ndarray) -> Callable[[int], str]:
    return lambda row: f"row {positions[row]} of the input"
