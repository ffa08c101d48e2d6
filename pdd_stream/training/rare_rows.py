"""How `fit` reads its rows: for a sample, and for what that sample misses.

It may miss rows that lie far from the typical ones, and values that would otherwise be novel.
`RereadingReader` reads the table again for those. `OnePassReader` looks for them while it samples,
and has the same three methods.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from pdd_stream.model.novelty import Novelty
from pdd_stream.model.preprocessing import Preprocessor
from pdd_stream.runtime.arrays import outside
from pdd_stream.runtime.cache import Arrays
from pdd_stream.runtime.parallel import Threads, slices
from pdd_stream.runtime.sampling import BottomK
from pdd_stream.search.index import Index
from pdd_stream.tables import Block, no_rows_error
from pdd_stream.tables.blocks import join_blocks
from pdd_stream.training.blend import TypicalRows, choose_typical_rows
from pdd_stream.training.checks import find_counters
from pdd_stream.training.dependence import hash_rows
from pdd_stream.training.groups import Group
from pdd_stream.training.kmeans import CANDIDATES_PER_PICK
from pdd_stream.training.options import FitOptions
from pdd_stream.training.passes import TrainingData, name_rows, split_block
from pdd_stream.training.sampling import MAX_PARTS, Rows, Sample, sample_rows
from pdd_stream.training.scaling import find_ranges

# The candidates for rare prototypes take at most one of so many parts of the sample's memory.
CANDIDATE_PARTS = 8
# An iterator's rows are judged by a rough detector, made from this many rows of the sample so far.
MIN_ROUGH_ROWS, MAX_ROUGH_ROWS, ROUGH_PROTOTYPES = 40, 40_000, 4000


class RereadingReader:
    """Reads a table once for the sample, and again if the sample does not hold all its rows."""

    def __init__(self, data: TrainingData, options: FitOptions) -> None:
        self._data, self._options = data, options

    def sample_rows(self) -> Sample:
        return sample_rows(self._data, self._options)

    def collect_far_rows(self, groups: list[Group], typical_rows: list[TypicalRows]) -> list[Group]:
        """Return the groups with what their samples missed, from one pass or from the workdir."""
        data = groups[0].data
        findings = _Findings(data.make_preprocessor(self._options.metric))
        for group, typical in zip(groups, typical_rows, strict=True):
            if not group.is_fully_sampled:
                size = min(CANDIDATES_PER_PICK * typical.n_rare, group.rows.size // CANDIDATE_PARTS)
                assert typical.preprocessor.novelty is not None
                findings.novelties[group.name] = typical.preprocessor.novelty
                findings.farthest[group.name] = _FarthestRows.empty(group, typical, size)
        if not findings.farthest:
            return groups

        def collect() -> Arrays:
            dimensions = max(typical.preprocessor.dimensions for typical in typical_rows)
            data.collect(findings, "looking for rare rows", dimensions)
            return findings.to_arrays()

        found = findings.unpack(data.run.step("rare rows", collect))
        return [
            _add_findings(group, *found[group.name]) if group.name in found else group
            for group in groups
        ]

    def gather_ids(self, data: TrainingData, positions: np.ndarray) -> Block:
        """Return the ids of some rows, and the categories that `data` has kept."""
        return data.gather(positions)


class OnePassReader:
    """Reads an iterator, or the table of a temporal model, only once.

    An iterator's rows are judged by a rough detector. That is made afresh each time that the rows
    have doubled, at fixed positions, so nothing depends on how they were cut into chunks. A
    temporal model keeps no rare rows, and only learns their values. The ids and the categories of
    all the rows that are held are kept too.
    """

    def __init__(self, data: TrainingData, options: FitOptions) -> None:
        self._data, self._options, self._sample = data, options, Sample.empty(data, options)
        self._room = min(self._sample.room, self._sample.group_room)
        self._findings = _Findings(data.make_preprocessor(options.metric))
        # The rows of a new state would displace all earlier candidates, so those are kept apart.
        self._earlier = BottomK(0)
        self._ids: list[Block] = []  # their values are their rows' positions

    def sample_rows(self) -> Sample:
        data, sample, due = self._data, self._sample, self._room
        # Under per_group, a rough detector for each group would cost more than the fit.
        seeks_rare_rows = not (data.per_group or data.is_temporal)
        for block, raw in data.blocks("reading the rows", data.max_dimensions):
            while seeks_rare_rows and block.start + len(raw) > due:
                cut = due - block.start
                self._add(block.picked(slice(cut)), raw[:cut])
                block, raw = block.picked(slice(cut, None))._replace(start=due), raw[cut:]
                due += due if self._refit_rough_detector() else self._room
            self._add(block, raw)
        sample.trim()
        if not sample.total:
            raise no_rows_error(data.table)
        # Points with many flags leave room for fewer rows, and those let go must be seen first.
        may_shrink = sample.size > data.sample_room(data.max_dimensions)
        if seeks_rare_rows and may_shrink and not self._findings.farthest:
            self._refit_rough_detector()
        return sample

    def collect_far_rows(self, groups: list[Group], typical_rows: list[TypicalRows]) -> list[Group]:
        """Return the groups with what the pass has found outside their samples."""
        kept, novelties = self._find_kept_categories(groups[0].data), self._findings.novelties
        raw, positions = self._list_finds()
        first_code = raw.shape[1] - len(self._data.table.category_names)
        raw = raw[:, [*range(first_code), *(first_code + column for column in kept)]]
        return [
            _add_findings(group, novelties[group.name].select_categories(kept), raw, positions)
            if group.name in novelties and not group.is_fully_sampled
            else group
            for group in groups
        ]

    def gather_ids(self, data: TrainingData, positions: np.ndarray) -> Block:
        """Return the ids of some rows that are held, and the categories that `data` has kept."""
        held, kept = join_blocks(self._ids), self._find_kept_categories(data)
        found = held.picked(np.searchsorted(held.values[:, 0], positions))
        texts = found.categories
        return found._replace(categories=texts[:, kept] if kept and texts is not None else None)

    def _find_kept_categories(self, data: TrainingData) -> list[int]:
        labels = self._data.table.spec.categories
        return [labels.index(label) for label in data.table.spec.categories]

    def _add(self, block: Block, raw: np.ndarray) -> None:
        if not len(raw):
            return
        threads = self._data.run.threads
        taken = [self._sample.add(block, raw, threads)]
        if self._findings.farthest or self._data.is_temporal:
            taken += self._findings.add(block, raw, threads)
        if block.index is not None or block.categories is not None:
            self._keep_ids(block, np.unique(np.concatenate(taken)))

    def _keep_ids(self, block: Block, positions: np.ndarray) -> None:
        """Keep the ids of some of a block's rows, and now and then drop those no longer held."""
        if not len(positions):
            return
        bare = Block(0, block.values[:, :0], None, block.index, categories=block.categories)
        self._ids.append(bare.picked(positions - block.start)._replace(values=positions[:, None]))
        n_kept = sum(len(ids.values) for ids in self._ids)
        if n_kept > 2 * max(self._sample.size, ROUGH_PROTOTYPES) or len(self._ids) > MAX_PARTS:
            kept = join_blocks(self._ids)
            held = np.concatenate([self._sample.rows.positions, self._list_finds()[1]])
            self._ids = [kept.picked(np.isin(kept.values[:, 0], held))]

    def _refit_rough_detector(self) -> bool:
        """Judge later rows by the sample so far. Return False if it is still too small."""
        data, sample, findings = self._data, self._sample, self._findings
        sample.trim()
        if sample.size < MIN_ROUGH_ROWS:
            return False
        rows, threads = sample.rows, data.run.threads
        count = min(MAX_ROUGH_ROWS, data.sample_room(data.max_dimensions) // 4)
        few = rows.select(np.sort(np.argsort(rows.keys)[: max(count, 2)]))
        options = replace(self._options, max_prototypes=min(ROUGH_PROTOTYPES, few.size // 2))
        counters = find_counters(few, data.table.width)[1]
        group = Group(data, options, counters, sample.room, threads, few, sample.total + 1)
        typical = choose_typical_rows(group)

        # Two sets of finds are held, which together are as large as that of a second pass.
        farthest = _FarthestRows.empty(group, typical, self._room // (2 * CANDIDATE_PARTS))
        if findings.farthest:
            raw, positions = self._list_finds()
        else:
            raw, positions, novelty = rows.raw, rows.positions, typical.preprocessor.novelty
            assert novelty is not None
            findings.novelties[None] = novelty.learn(*data.split_raw(raw))
        earlier = farthest.fork()
        for part in slices(len(raw), data.block_rows(typical.preprocessor.dimensions)):
            earlier.add(raw[part], positions[part], threads)
        findings.farthest[None], self._earlier = farthest, earlier.found
        return True

    def _list_finds(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the raw features and positions of the earlier and current finds, by position."""
        sets = [self._earlier, *(farthest.found for farthest in self._findings.farthest.values())]
        no_raw = np.empty((0, self._data.n_raw_features), self._sample.rows.raw.dtype)
        found = [finds.result()[1:] or (no_raw, np.empty(0, np.int64)) for finds in sets]
        raw, positions = map(np.concatenate, zip(*found, strict=True))
        order = np.argsort(positions)
        return raw[order], positions[order]


def _start_or_extend(novelty: Novelty | None, values: np.ndarray, codes: np.ndarray) -> Novelty:
    """Learn more rows of a temporal model, which has no detector yet whose checks could do so."""
    if novelty is None:
        return Novelty.fit(values, codes)
    is_blank = np.isnan(novelty.constants)
    if is_blank.any():  # a column's first value is no change, in whichever block it comes
        constants = np.where(is_blank, find_ranges(values)[0], novelty.constants)
        novelty = replace(novelty, constants=constants)
    return novelty.learn(values, codes)


def _add_findings(group: Group, novelty: Novelty, raw: np.ndarray, positions: np.ndarray) -> Group:
    """Give a group those of some far rows that are new to it, and that it may be trained on."""
    if not len(positions):
        return replace(group, novelty=novelty)
    is_new = ~group.rows.has(positions) & group.split.is_training(positions)
    if group.split.originals is not None:
        hashes = hash_rows(raw)
        is_first = np.isin(np.arange(len(raw)), np.unique(hashes, return_index=True)[1])
        is_new &= is_first & ~np.isin(hashes, hash_rows(group.rows.raw))
    far_rows = Rows(raw, positions, *np.zeros((3, len(raw)))).select(is_new)
    return replace(group, novelty=novelty, far_rows=far_rows)


@dataclass(frozen=True)
class _FarthestRows:
    """For one detector, the rows outside `held_out` that are farthest from its typical points."""

    preprocessor: Preprocessor
    typical_points: Index
    held_out: np.ndarray
    found: BottomK

    @classmethod
    def empty(cls, group: Group, typical: TypicalRows, size: int) -> Self:
        preprocessor, chosen = typical.preprocessor, typical.training[typical.prototypes]
        index = Index(group.to_points(preprocessor, group.rows, chosen))
        # Among dirty rows the farthest are the anomalies.
        found = BottomK(0 if group.options.contamination else size, cutoff=0.0)
        return cls(preprocessor, index, group.split.held_out, found)

    def add(self, raw: np.ndarray, positions: np.ndarray, threads: Threads) -> np.ndarray:
        """Consider one or more rows, and return the positions of those that were taken."""
        is_training = outside(self.held_out, positions)
        if is_training is not None:
            raw, positions = raw.compress(is_training, axis=0), positions[is_training]
        if not self.found.size or not len(raw):
            return positions[:0]
        points = self.preprocessor.to_points(
            raw, name_rows("row {} of the input".format, positions)
        )
        distances = self.typical_points.min_score(points, threads, -self.found.cutoff)[0]
        if self.preprocessor.rolling:
            distances *= self.preprocessor.window_fullness(raw) == 1
        return positions[self.found.offer(-distances, raw, positions)]

    def fork(self) -> Self:
        return replace(self, found=self.found.fork())


@dataclass(frozen=True)
class _Findings:
    """Collects, by the names of detectors, what no row has shown and the farthest rows."""

    unfitted: Preprocessor
    novelties: dict[str | None, Novelty] = field(default_factory=dict)
    farthest: dict[str | None, _FarthestRows] = field(default_factory=dict)

    def add(self, block: Block, raw: np.ndarray, threads: Threads) -> list[np.ndarray]:
        """Consider a block's rows, and return the positions of those that were taken."""
        taken = []
        for name, rows in split_block(block, block.group if self.unfitted.with_group else None):
            own_raw = raw if len(rows) == len(raw) else raw[rows]
            values, codes = self.unfitted.split(own_raw)
            if self.unfitted.smoothing:
                self.novelties[name] = _start_or_extend(self.novelties.get(name), values, codes)
            elif name in self.novelties:
                self.novelties[name] = self.novelties[name].learn(values, codes)
            if name in self.farthest:
                taken.append(self.farthest[name].add(own_raw, block.start + rows, threads))
        return taken

    def fork(self) -> Self:
        farthest = {name: rows.fork() for name, rows in self.farthest.items()}
        return replace(self, novelties=dict(self.novelties), farthest=farthest)

    def merge(self, later: Self) -> None:
        for name, farthest in self.farthest.items():
            self.novelties[name] = self.novelties[name].merge(later.novelties[name])
            farthest.found.merge(later.farthest[name].found)

    def to_arrays(self) -> Arrays:
        """Return a checkpoint, in which the detectors are numbered."""
        arrays = {}
        for number, (name, novelty) in enumerate(self.novelties.items()):
            _, raw, positions = self.farthest[name].found.result() or np.empty((3, 0), np.int64)
            for place, array in enumerate([raw, positions, novelty.watched, *novelty.known]):
                arrays[f"{number} {place}"] = array
        return arrays

    def unpack(self, arrays: Arrays) -> dict[str | None, tuple[Novelty, np.ndarray, np.ndarray]]:
        """Return each detector's checks in a checkpoint, and its far rows with their positions."""
        found = {}
        for number, (name, novelty) in enumerate(self.novelties.items()):
            places = range(3 + len(novelty.known))
            raw, positions, watched, *known = (arrays[f"{number} {place}"] for place in places)
            found[name] = replace(novelty, watched=watched, known=tuple(known)), raw, positions
        return found
