"""The passes of `coreset`, which draw the rows to choose from and weigh the rows chosen.

Candidates are drawn by priority sampling. A *typical* one is drawn with odds in proportion to its
weight, and a *remote* one to its weight times its squared distance from the rows chosen so far.
Each then stands for its weight divided by its chance of being drawn.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from pdd_stream.model.preprocessing import Preprocessor
from pdd_stream.runtime.parallel import Threads
from pdd_stream.runtime.sampling import BottomK, row_keys
from pdd_stream.search.index import Index
from pdd_stream.tables import Block
from pdd_stream.training.assignment import Assignment, Tally, unassigned
from pdd_stream.training.blend import name_rows
from pdd_stream.training.census import Classes, weights_of
from pdd_stream.training.kmeans import sketch
from pdd_stream.training.passes import usable_rows

# A row of weight 0 is drawn and chosen as if it had this weight, and so after all others.
TINY_WEIGHT = 1e-100
# A sample this small is joined after every offer, or its pieces would outweigh its rows.
SMALL_SAMPLE_ROWS = 500


class Candidates(NamedTuple):
    """Rows of one class in a random order. They are all that are left to choose if `is_whole`."""

    positions: np.ndarray
    raw: np.ndarray
    distances: np.ndarray
    weights: np.ndarray
    is_whole: bool


@dataclass
class Draw:
    """The typical and the remote candidates of one class, while they are being drawn.

    Each sample holds one row more than it gives, whose key is the cutoff for all the others.
    """

    typical: BottomK | None
    remote: BottomK | None

    @classmethod
    def empty(cls, n_typical: int, n_remote: int) -> Self:
        return cls(*(BottomK(size + 1) if size else None for size in (n_typical, n_remote)))

    def offer(self, uniform: np.ndarray, *fields: np.ndarray) -> None:
        """Consider rows, given a random number for each and the fields of `Candidates`."""
        _, _, distances, weights = fields
        # Keys are logarithms, since a squared distance could vanish.
        keys = np.log1p(-uniform) - np.log(weights)
        if self.typical:
            _offer(self.typical, keys, *fields)
        if self.remote:
            _offer(self.remote, keys - _log_squares(distances), *fields)

    def fork(self) -> Self:
        samples = (self.typical, self.remote)
        return type(self)(*(own and BottomK(own.size, own.cutoff) for own in samples))

    def merge(self, later: Self) -> None:
        for own, other in ((self.typical, later.typical), (self.remote, later.remote)):
            if own and other and (drawn := other.result()):
                _offer(own, *drawn)

    def finish(self) -> Candidates:
        parts, cutoffs = [], []
        for sample in filter(None, (self.typical, self.remote)):
            keys, *fields = sample.result()
            parts.append([array[: sample.size - 1] for array in fields])
            cutoffs.append(keys[-1] if len(keys) == sample.size else np.inf)
        joined = [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]
        firsts = np.sort(np.unique(joined[0], return_index=True)[1])
        positions, raw, distances, weights = (array[firsts] for array in joined)

        # A row was drawn if either of its keys lay below that sample's cutoff.
        log_odds = np.full(len(positions), cutoffs[0] if self.typical else -np.inf)
        if self.remote:
            apart = distances > 0
            remote_odds = cutoffs[-1] + _log_squares(distances[apart])
            log_odds[apart] = np.maximum(log_odds[apart], remote_odds)
        if self.typical:
            distances[:] = np.inf  # they were from rough centres, and nothing is chosen yet
        weights = np.maximum(weights, np.exp(-log_odds))
        return Candidates(positions, raw, distances, weights, cutoffs[0] == np.inf)


def _offer(sample: BottomK, *arrays: np.ndarray) -> None:
    if len(sample.offer(*arrays)) and sample.size <= SMALL_SAMPLE_ROWS:
        sample.result()


def _log_squares(distances: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return 2 * np.log(distances)


class Chosen(NamedTuple):
    """The rows of one class that a round has chosen, by ascending position."""

    positions: np.ndarray
    held: Index


@dataclass
class CoresetPass:
    """One pass, which measures each row's distance and offers it to the `draws` of its class.

    Before any row is `chosen`, distances are rough ones to the `centres`, which are sketches.
    Afterwards each row's nearest chosen row goes into the `assignment` if another pass will need
    it, and otherwise straight into the `tally`.
    """

    classes: Classes
    preprocessor: Preprocessor
    describe_row: Callable[[int], str]
    seed: int
    draws: dict[int, Draw]
    centres: Index | None = None
    chosen: dict[int, Chosen] | None = None
    assignment: Assignment | None = None
    tally: Tally | None = None

    def add(self, block: Block, raw: np.ndarray, threads: Threads) -> None:
        start, rows = block.start, usable_rows(block)
        if self.assignment is None:
            records = unassigned(len(raw))
        else:
            records = self.assignment.read(start, start + len(raw))
        records["weight"] = weights_of(block)
        uniform = row_keys(start, len(raw), self.seed) if self.draws else np.empty(0)
        for number, places in self.classes.split(block, rows):
            own = rows[places]
            own_raw = raw if len(own) == len(raw) else raw.take(own, axis=0)
            self._measure(number, start + own, own_raw, records, own, threads)
            if number in self.draws:
                weights = np.maximum(records["weight"][own], TINY_WEIGHT)
                fields = (start + own, own_raw, records["distance"][own], weights)
                self.draws[number].offer(uniform[own], *fields)
        if self.assignment is not None:
            self.assignment.write(start, records)
        if self.tally is not None:
            self.tally.add(start, records)

    def fork(self) -> Self:
        draws = {number: draw.fork() for number, draw in self.draws.items()}
        return replace(self, draws=draws, tally=self.tally and self.tally.fork())

    def merge(self, later: Self) -> None:
        for number, draw in self.draws.items():
            draw.merge(later.draws[number])
        if self.tally is not None and later.tally is not None:
            self.tally.merge(later.tally)

    def _measure(
        self,
        number: int,
        positions: np.ndarray,
        raw: np.ndarray,
        records: np.ndarray,
        rows: np.ndarray,
        threads: Threads,
    ) -> None:
        """Improve the `records` of those `rows` of a block that are of one class."""
        chosen = (self.chosen or {}).get(number)
        if chosen is None and self.centres is None:
            return
        points = self.preprocessor.to_points(raw, name_rows(self.describe_row, positions))
        if chosen is None:
            assert self.centres is not None
            sketches = sketch(points, self.centres.metric)
            records["distance"][rows] = self.centres.kth_distance(sketches, 1, threads)
            return
        old_distances, old_owners = records["distance"][rows], records["position"][rows]
        distances, nearest = chosen.held.nearest(points, 1, threads, old_distances)
        distances, owners = distances[:, 0], chosen.positions[nearest[:, 0]]
        # A chosen row stands for itself, even if `keep` names a copy of it too.
        copies = np.flatnonzero(distances == 0)
        copies = copies[np.isin(positions[copies], chosen.positions)]
        owners[copies] = positions[copies]
        is_better = distances < old_distances
        is_better |= (distances == old_distances) & (owners < old_owners)
        records["distance"][rows[is_better]] = distances[is_better]
        records["position"][rows[is_better]] = owners[is_better]
