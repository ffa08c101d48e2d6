"""Finding what the sample of `fit` missed: rows far from the typical ones, and further values.

A table that can be read again gets a second pass. An iterator is searched while it is sampled.
So is the table of a temporal model, which keeps no rare rows, but must know all the values.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from pdd_stream.model.intervals import number_groups
from pdd_stream.model.novelty import Novelty
from pdd_stream.model.preprocessing import Preprocessor, group_rows
from pdd_stream.runtime.arrays import outside
from pdd_stream.runtime.cache import Arrays
from pdd_stream.runtime.parallel import Threads, slices
from pdd_stream.runtime.sampling import BottomK
from pdd_stream.search.index import Index
from pdd_stream.tables import Block, TableReader, no_rows_error
from pdd_stream.tables.blocks import join_blocks
from pdd_stream.tables.ids import factorize
from pdd_stream.training.blend import Group, Settings, TypicalRows, choose_typical_rows, to_points
from pdd_stream.training.checks import find_counters
from pdd_stream.training.dependence import hash_rows
from pdd_stream.training.kmeans import CANDIDATES_PER_PICK
from pdd_stream.training.options import FitOptions
from pdd_stream.training.passes import TrainingData, usable_rows
from pdd_stream.training.sampling import MAX_PARTS, Rows, Sample
from pdd_stream.training.split import Split

# The candidates for rare prototypes take at most one of so many parts of the sample's memory.
CANDIDATE_PARTS = 8
# An iterator's rows are judged by a rough detector, made from this many rows of the sample so far.
MIN_ROUGH_ROWS, MAX_ROUGH_ROWS, ROUGH_PROTOTYPES = 40, 40_000, 4000


class Missed(NamedTuple):
    """What a group's sample lacks: candidates for rare prototypes, and what no row has shown."""

    candidates: Rows | None = None
    novelty: Novelty | None = None


@dataclass
class _FarthestRows:
    """For one detector, the rows outside `held_out` that are farthest from its typical points."""

    preprocessor: Preprocessor
    novelty: Novelty
    typical_points: np.ndarray
    held_out: np.ndarray
    found: BottomK

    @classmethod
    def empty(cls, settings: Settings, group: Group, typical: TypicalRows, size: int) -> Self:
        preprocessor, chosen = typical.preprocessor, typical.training[typical.prototypes]
        points = to_points(settings, preprocessor, group.rows, chosen)
        # Among dirty rows the worst served are the anomalies.
        found = BottomK(0 if settings.options.contamination else size, cutoff=0.0)
        assert preprocessor.novelty is not None
        return cls(preprocessor, preprocessor.novelty, points, group.split.held_out, found)

    @cached_property
    def index(self) -> Index:
        return Index(self.typical_points)

    def add(self, raw: np.ndarray, positions: np.ndarray, threads: Threads) -> np.ndarray:
        """Consider some rows, and return the positions of those that were taken."""
        self.novelty = self.novelty.learn(*self.preprocessor.split(raw))
        is_training = outside(self.held_out, positions) if len(positions) else None
        if is_training is not None:
            raw, positions = raw.compress(is_training, axis=0), positions[is_training]
        if not self.found.size or not len(raw):
            return positions[:0]
        points = self.preprocessor.to_points(raw, lambda row: f"row {positions[row]} of the input")
        distances = self.index.min_score(points, threads, -self.found.cutoff)[0]
        if self.preprocessor.rolling:
            distances *= self.preprocessor.window_fullness(raw) == 1
        return positions[self.found.offer(-distances, raw, positions)]

    def fork(self) -> Self:
        fork = replace(self, found=BottomK(self.found.size, self.found.cutoff))
        fork.index = self.index
        return fork

    def merge(self, later: Self) -> None:
        self.novelty = self.novelty.merge(later.novelty)
        if later.found.result():
            self.found.offer(*later.found.result())


@dataclass
class _FarthestByGroup:
    groups: dict[str | None, _FarthestRows]

    def add(self, block: Block, raw: np.ndarray, threads: Threads) -> None:
        rows = usable_rows(block)
        if None in self.groups:
            usable = raw if block.usable is None else raw[rows]
            self.groups[None].add(usable, block.start + rows, threads)
        elif block.group is not None and len(rows):
            names, numbers = factorize(block.group[rows])
            for number, own in group_rows(numbers):
                if names[number] in self.groups:
                    self.groups[names[number]].add(raw[rows[own]], block.start + rows[own], threads)

    def fork(self) -> Self:
        return type(self)({name: farthest.fork() for name, farthest in self.groups.items()})

    def merge(self, later: Self) -> None:
        for name, farthest in self.groups.items():
            farthest.merge(later.groups[name])

    def to_arrays(self) -> Arrays:
        arrays: dict[str, Any] = {}
        for number, farthest in enumerate(self.groups.values()):
            _, raw, positions = farthest.found.result() or np.empty((3, 0), np.int64)
            own = {"raw": raw, "positions": positions, "watched": farthest.novelty.watched}
            own |= {f"known {at}": codes for at, codes in enumerate(farthest.novelty.known)}
            arrays |= {f"{number} {name}": array for name, array in own.items()}
        return arrays


def find_rare_rows(
    data: TrainingData,
    settings: Settings,
    groups: list[Group],
    typical_rows: list[TypicalRows],
    dimensions: int,
) -> list[Missed]:
    """Make one pass for all the groups whose rows the sample does not hold, if there are any."""
    collector = _FarthestByGroup({})
    for group, typical in zip(groups, typical_rows, strict=True):
        if not group.is_whole:
            size = min(CANDIDATES_PER_PICK * typical.n_rare, group.rows.size // CANDIDATE_PARTS)
            collector.groups[group.name] = _FarthestRows.empty(settings, group, typical, size)

    def collect() -> Arrays:
        data.reduce(collector, "looking for rare rows", dimensions)
        return collector.to_arrays()

    saved = data.run.step("rare rows", collect) if collector.groups else {}
    missed, by_name = {}, {group.name: group for group in groups}
    for number, (name, farthest) in enumerate(collector.groups.items()):
        known = tuple(saved[f"{number} known {at}"] for at in range(len(farthest.novelty.known)))
        novelty = replace(farthest.novelty, watched=saved[f"{number} watched"], known=known)
        raw, positions = saved[f"{number} raw"], saved[f"{number} positions"]
        missed[name] = Missed(_select_candidates(by_name[name], raw, positions), novelty)
    return [missed.get(group.name, Missed()) for group in groups]


def _select_candidates(group: Group, raw: np.ndarray, positions: np.ndarray) -> Rows | None:
    """Return those of some rows that are new to the group, and that it may be trained on."""
    if not len(positions):
        return None
    is_new = ~np.isin(positions, group.rows.positions) & group.split.is_training(positions)
    if group.split.originals is not None:
        hashes = hash_rows(raw)
        is_first = np.isin(np.arange(len(raw)), np.unique(hashes, return_index=True)[1])
        is_new &= is_first & ~np.isin(hashes, hash_rows(group.rows.raw))
    return Rows(raw, positions, *np.zeros((3, len(raw)))).select(is_new)


@dataclass
class OnlyPass:
    """The only pass over an iterator, or for a temporal model: it samples, and seeks rare rows.

    What is rare is judged by a rough detector. That is made afresh each time that the rows have
    doubled, at fixed positions, so nothing depends on how they were cut into chunks. The ids and
    categories of all the rows that are held are kept too.
    """

    data: TrainingData
    options: FitOptions
    _farthest: _FarthestRows | None = None
    # A change of state floods the current finds, so earlier ones are kept apart.
    _earlier: BottomK = field(default_factory=lambda: BottomK(0))
    # Blocks whose values are their rows' positions.
    _ids: list[Block] = field(default_factory=list)
    _n_ids: int = 0
    # For a temporal model, what no row of each detector has shown.
    _novelties: dict[str | None, Novelty] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._sample = Sample.empty(self.data, self.options)
        self._room = min(self._sample.room, self._sample.group_room)
        self._max_dimensions = self.data.max_dimensions

    def sample_rows(self) -> Sample:
        sample, due = self._sample, self._room
        # Under per_group, a rough detector for each group would cost more than the fit.
        seeks_rare_rows = not (sample.per_group or sample.in_stretches)
        for block, raw in self.data.blocks("reading the rows", self._max_dimensions):
            while seeks_rare_rows and block.start + len(raw) > due:
                cut = due - block.start
                self._add(block.picked(slice(cut)), raw[:cut])
                block, raw = block.picked(slice(cut, None))._replace(start=due), raw[cut:]
                due += due if self._refit_rough_detector() else self._room
            self._add(block, raw)
        sample.trim()
        if not sample.total:
            raise no_rows_error(self.data.table)
        # Points with many flags leave room for fewer rows, and those let go must be seen first.
        may_shrink = sample.size > self.data.sample_room(self._max_dimensions)
        if seeks_rare_rows and may_shrink and self._farthest is None:
            self._refit_rough_detector()
        return sample

    def find_rare_rows(self, table: TableReader, groups: list[Group]) -> list[Missed]:
        """Return what the pass found, with the categories that `table` has kept."""
        if self._novelties:
            kept = self._find_kept_categories(table)
            found = [
                None if group.is_whole else self._novelties.get(group.name) for group in groups
            ]
            return [Missed(None, novelty and novelty.select_categories(kept)) for novelty in found]
        if self._farthest is None or groups[0].is_whole:
            return [Missed()] * len(groups)
        (raw, positions), kept = self._list_finds(), self._find_kept_categories(table)
        first = raw.shape[1] - len(self.data.table.category_names)
        raw = raw[:, [*range(first), *(first + column for column in kept)]]
        novelty = self._farthest.novelty.select_categories(kept)
        return [Missed(_select_candidates(groups[0], raw, positions), novelty)]

    def gather_ids(self, table: TableReader, positions: np.ndarray) -> Block:
        """Return the ids of some rows that are held, and the categories that `table` has kept."""
        held, kept = join_blocks(self._ids), self._find_kept_categories(table)
        found = held.picked(np.searchsorted(held.values[:, 0], positions))
        texts = found.categories
        return found._replace(categories=texts[:, kept] if kept and texts is not None else None)

    def _find_kept_categories(self, table: TableReader) -> list[int]:
        return [self.data.table.spec.categories.index(label) for label in table.spec.categories]

    def _add(self, block: Block, raw: np.ndarray) -> None:
        if not len(raw):
            return
        threads, rows = self.data.run.threads, usable_rows(block)
        taken = self._sample.add(block, raw, threads)
        if self._sample.in_stretches and len(rows):
            self._learn_values(block, raw, rows)
        if self._farthest is not None:
            usable = raw if block.usable is None else raw[rows]
            taken = np.union1d(taken, self._farthest.add(usable, block.start + rows, threads))
        if len(taken) and (block.index is not None or block.categories is not None):
            bare = Block(0, block.values[:, :0], None, block.index, categories=block.categories)
            self._keep_ids(bare.picked(taken - block.start)._replace(values=taken[:, None]))

    def _learn_values(self, block: Block, raw: np.ndarray, rows: np.ndarray) -> None:
        table, groups = self.data.table, block.group if self._sample.per_group else None
        names, numbers = number_groups(None if groups is None else groups[rows], len(rows))
        first_code = raw.shape[1] - len(table.category_names)
        for number, own in group_rows(numbers):
            cells = raw[rows[own], : table.width], raw[rows[own], first_code:]
            name = None if groups is None else names[number]
            known = self._novelties.get(name)
            self._novelties[name] = known.learn(*cells) if known else Novelty.fit(*cells)

    def _keep_ids(self, ids: Block) -> None:
        self._ids.append(ids)
        self._n_ids += len(ids.values)
        if self._n_ids > 2 * max(self._sample.size, ROUGH_PROTOTYPES) or len(self._ids) > MAX_PARTS:
            kept, held = join_blocks(self._ids), self._sample.rows.positions
            if self._farthest is not None:
                held = np.concatenate([held, self._list_finds()[1]])
            self._ids = [kept.picked(np.isin(kept.values[:, 0], held))]
            self._n_ids = len(self._ids[0].values)

    def _refit_rough_detector(self) -> bool:
        """Judge later rows by the sample so far. Return False if it is still too small."""
        data, sample = self.data, self._sample
        sample.trim()
        if sample.size < MIN_ROUGH_ROWS:
            return False
        rows, width, threads = sample.rows, data.table.width, data.run.threads
        count = min(MAX_ROUGH_ROWS, data.sample_room(self._max_dimensions) // 4)
        few = rows.select(np.sort(np.argsort(rows.keys)[: max(count, 2)]))
        options = replace(self.options, max_prototypes=min(ROUGH_PROTOTYPES, few.size // 2))
        settings = Settings.of(data, options, find_counters(few, width)[1], sample.room)
        group = Group(None, few, sample.total + 1, Split())
        typical = choose_typical_rows(settings, group)

        # Two sets of finds are held, which together are as large as that of a second pass.
        farthest = _FarthestRows.empty(
            settings, group, typical, self._room // (2 * CANDIDATE_PARTS)
        )
        raw, positions = rows.raw, rows.positions
        if self._farthest is not None:
            (raw, positions), farthest.novelty = self._list_finds(), self._farthest.novelty
        earlier = farthest.fork()
        for part in slices(len(raw), data.block_rows(typical.preprocessor.dimensions)):
            earlier.add(raw[part], positions[part], threads)
        farthest.novelty = earlier.novelty
        self._farthest, self._earlier = farthest, earlier.found
        return True

    def _list_finds(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the raw features and positions of the earlier and current finds, by position."""
        assert self._farthest is not None
        found = [finds.result()[1:] for finds in (self._earlier, self._farthest.found)]
        dtype = self._sample.rows.raw.dtype
        nothing = np.empty((0, self.data.n_raw_features), dtype), np.empty(0, np.int64)
        raw, positions = map(np.concatenate, zip(*filter(None, found), nothing, strict=True))
        order = np.argsort(positions)
        return raw[order], positions[order]
