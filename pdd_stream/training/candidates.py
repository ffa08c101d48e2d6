"""The passes of `coreset`, and its choice among the candidates that they draw.

Candidates are drawn by priority sampling. A *typical* one is drawn with odds in proportion to its
weight, and a *remote* one to its weight times its squared distance from the rows chosen so far.
Each then stands for its weight divided by its chance of being drawn.

Every dict here is keyed by the name of a class.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from pdd_stream.model.history import RawFeatureReader
from pdd_stream.model.preprocessing import Preprocessor
from pdd_stream.runtime.parallel import Threads
from pdd_stream.runtime.sampling import BottomK, row_keys
from pdd_stream.search.index import Index
from pdd_stream.tables import Block
from pdd_stream.training import kmeans
from pdd_stream.training.passes import TrainingData, name_rows, split_block
from pdd_stream.training.quotas import Quotas
from pdd_stream.training.sampling import UNGROUPED, Rows
from pdd_stream.training.subsets import Assignment, Tally, unassigned, weights_of

MIN_CANDIDATES, CANDIDATES_PER_PICK = 20_000, 20
# A uniform sample misses small, remote groups of rows. So this share of the first candidates is
# drawn from the rows that lie far from a few rough centres: one for each so many picks.
REMOTE_SHARE, PICKS_PER_CENTRE, MAX_CENTRES = 0.125, 16, 1000
# Each round is a pass. A round's rows are better chosen from more candidates each, but to keep to
# about this many rounds, they make do with fewer.
ROUNDS, ENOUGH_PER_PICK, MIN_PER_PICK = 16, 3, 2
# A classifier learns little from the fringes of a class. So within one, a row is favoured for its
# distance only beyond this many times the usual. That is worth a point of accuracy on real tables.
FOR_CLASSES = kmeans.MedoidMethod(iterations=10, near=15)
# Weighted rows are mostly summaries, and the faults of each merge add up, so they get more care.
MERGE_SEEDS_PER_PICK = 2
# Tasks hold candidates of their own, so there is room for fewer than for the rows of a sample.
CANDIDATES_SHARE = 2 / 3
# A row of weight 0 is drawn and chosen as if it had this weight, and so after all others.
TINY_WEIGHT = 1e-100
# A sample this small is joined after every offer, or its pieces would outweigh its rows.
SMALL_SAMPLE_ROWS = 500


class Chosen(NamedTuple):
    """The rows of one class that a round has chosen, by ascending position."""

    positions: np.ndarray
    held: Index


def list_positions(chosen: dict[str, Chosen]) -> np.ndarray:
    """Return the positions of the chosen rows of all the classes."""
    return np.concatenate([np.empty(0, np.int64), *(rows.positions for rows in chosen.values())])


@dataclass(frozen=True, eq=False)
class Chooser:
    """The steps of a round of `coreset`, and what they share."""

    data: TrainingData
    preprocessor: Preprocessor
    metric: str
    rng: np.random.Generator

    @property
    def room(self) -> int:
        """The number of candidates that the budget holds."""
        return int(CANDIDATES_SHARE * self.data.sample_room(self.preprocessor.dimensions))

    def read_kept_rows(self, kept: np.ndarray) -> dict[str, Chosen]:
        if not len(kept):
            return {}
        block = self.data.gather(kept)
        points = self._to_points(RawFeatureReader(None).read(block), kept)
        return {
            name or UNGROUPED: Chosen(kept[rows], Index(points[rows], self.metric))
            for name, rows in split_block(block, block.by)
        }

    def draw_first_candidates(self, sample: Rows, quotas: Quotas) -> dict[str, "Draw"]:
        """Make a pass for typical candidates, and for some that lie far from rough centres."""
        draws, centres = {}, None
        for number, room in self._share_room(quotas):
            n_remote = int(REMOTE_SHARE * room) if room < quotas.n_rows[number] else 0
            draws[quotas.names[number]] = Draw.empty(room - n_remote, n_remote)
        n_remote = sum(draw.remote.size for draw in draws.values() if draw.remote)
        if n_remote:
            count = min(quotas.n_left.sum() // PICKS_PER_CENTRE + 1, MAX_CENTRES, n_remote)
            few = np.argsort(sample.keys)[: CANDIDATES_PER_PICK * count]
            points = self._to_points(sample.raw[few], sample.positions[few])
            points = kmeans.sketch(points, self.metric)
            seeds = kmeans.draw_seeds(points, count, self.rng, self.data.run.threads, self.metric)
            centres = Index(points[seeds], self.metric)
        if draws:
            self._read("drawing candidates", draws=draws, centres=centres)
        return draws

    def choose(
        self, draws: dict[str, "Draw"], kept: dict[str, Chosen], quotas: Quotas
    ) -> dict[str, Chosen]:
        """Use up the draws, and return this round's rows together with those that are `kept`."""
        per_round = max(self.room // ENOUGH_PER_PICK, -(-quotas.n_wanted // ROUNDS))
        # Rounds are of one size, so that none is left with a few rows to choose.
        n_rounds = -(-quotas.n_left.sum() // min(per_round, self.room // MIN_PER_PICK))
        method = FOR_CLASSES if len(quotas.names) > 1 else kmeans.MedoidMethod()
        if "weights" in self.data.table.id_names:
            method = method._replace(seeds_per_pick=MERGE_SEEDS_PER_PICK)
        chosen = dict(kept)
        with self.data.run.progress.phase("choosing rows"):
            for number in np.flatnonzero(quotas.n_left).tolist():
                name, n_left, n_new = quotas.names[number], int(quotas.n_left[number]), 0
                candidates = draws.pop(name).finish()
                wanted = n_left if candidates.is_whole else int(-(-n_left // n_rounds))
                if len(candidates.positions):
                    chosen[name], n_new = self._pick(candidates, wanted, kept.get(name), method)
                quotas.record(number, n_new, candidates.is_whole and n_new < wanted)
                del candidates
        quotas.share_out()
        return chosen

    def assign_and_draw(
        self, chosen: dict[str, Chosen], assignment: Assignment, quotas: Quotas
    ) -> dict[str, "Draw"]:
        """Make a pass that records each row's nearest chosen row, and draws those left far away."""
        shares = self._share_room(quotas)
        draws = {quotas.names[number]: Draw.empty(0, room) for number, room in shares}
        if chosen or draws:
            self._read("weighing the rows", draws=draws, chosen=chosen, assignment=assignment)
        return draws

    def weigh(self, chosen: dict[str, Chosen]) -> Tally:
        """Make a pass that adds each row's weight to that of its nearest chosen row."""
        tally = Tally.empty(list_positions(chosen), self.data.table, follows_copies=True)
        self._read("weighing the rows", chosen=chosen, tally=tally)
        return tally

    def _read(self, phase: str, **targets: Any) -> None:
        seed = int(self.rng.integers(2**62))
        collector = _Pass(self.preprocessor, self.data.table.describe_row, seed, **targets)
        self.data.collect(collector, phase, self.preprocessor.dimensions)

    def _to_points(self, raw: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return self.preprocessor.to_points(raw, name_rows(self.data.describe_row, positions))

    def _share_room(self, quotas: Quotas) -> list[tuple[int, int]]:
        """Return the number of each class that has rows left to choose, and of its candidates."""
        n_left = quotas.n_left
        shares = n_left / max(n_left.sum(), 1)
        wanted = np.maximum(CANDIDATES_PER_PICK * n_left, np.ceil(MIN_CANDIDATES * shares))
        if np.minimum(wanted, quotas.n_rows).sum() > self.room:
            wanted = np.maximum(self.room * shares, MIN_PER_PICK)
        return [(number, int(wanted[number])) for number in np.flatnonzero(n_left).tolist()]

    def _pick(
        self, candidates: "Candidates", size: int, kept: Chosen | None, method: kmeans.MedoidMethod
    ) -> tuple[Chosen, int]:
        """Return the `kept` rows with up to `size` candidates, and how many of those it took."""
        positions, raw, distances, weights, _ = candidates
        points, threads = self._to_points(raw, positions), self.data.run.threads
        if kept is not None:
            distances = kept.held.kth_distance(points, 1, threads)
        picks = kmeans.choose_medoids(
            points, size, self.rng, threads, self.metric, distances, weights, method
        )
        positions, points = positions[picks], points[picks]
        if kept is not None:
            positions = np.concatenate([positions, kept.positions])
            points = np.concatenate([points, kept.held.points])
        order = np.argsort(positions)
        return Chosen(positions[order], Index(points[order], self.metric)), len(picks)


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
        return type(self)(self.typical and self.typical.fork(), self.remote and self.remote.fork())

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


@dataclass
class _Pass:
    """One pass, which measures each row's distance and offers it to the `draws` of its class.

    Before any row is `chosen`, distances are rough ones to the `centres`, which are sketches.
    Afterwards each row's nearest chosen row goes into the `assignment` if another pass will need
    it, and otherwise straight into the `tally`.
    """

    preprocessor: Preprocessor
    describe_row: Callable[[int], str]
    seed: int
    draws: dict[str, Draw] = field(default_factory=dict)
    centres: Index | None = None
    chosen: dict[str, Chosen] = field(default_factory=dict)
    assignment: Assignment | None = None
    tally: Tally | None = None

    def add(self, block: Block, raw: np.ndarray, threads: Threads) -> None:
        start = block.start
        if self.assignment is None:
            records = unassigned(len(raw))
        else:
            records = self.assignment.read(start, start + len(raw))
        records["weight"] = weights_of(block)
        uniform = row_keys(start, len(raw), self.seed) if self.draws else np.empty(0)
        for label, rows in split_block(block, block.by):
            name, positions = label or UNGROUPED, start + rows
            own_raw = raw if len(rows) == len(raw) else raw.take(rows, axis=0)
            describe = name_rows(self.describe_row, positions)
            if name in self.chosen:
                points = self.preprocessor.to_points(own_raw, describe)
                _assign(self.chosen[name], points, positions, records, rows, threads)
            elif self.centres is not None:
                points = self.preprocessor.to_points(own_raw, describe)
                points = kmeans.sketch(points, self.centres.metric)
                records["distance"][rows] = self.centres.kth_distance(points, 1, threads)
            if name in self.draws:
                weights = np.maximum(records["weight"][rows], TINY_WEIGHT)
                fields = (positions, own_raw, records["distance"][rows], weights)
                self.draws[name].offer(uniform[rows], *fields)
        if self.assignment is not None:
            self.assignment.write(start, records)
        if self.tally is not None:
            self.tally.add(start, records)

    def fork(self) -> Self:
        draws = {name: draw.fork() for name, draw in self.draws.items()}
        return replace(self, draws=draws, tally=self.tally and self.tally.fork())

    def merge(self, later: Self) -> None:
        for name, draw in self.draws.items():
            draw.merge(later.draws[name])
        if self.tally is not None and later.tally is not None:
            self.tally.merge(later.tally)


def _assign(
    chosen: Chosen,
    points: np.ndarray,
    positions: np.ndarray,
    records: np.ndarray,
    rows: np.ndarray,
    threads: Threads,
) -> None:
    """Improve the `records` of some `rows` of a block, given their points and positions."""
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
