"""Which rows are covered so far: the paper's set C.

Each partition has a bitmap of its *live* rows, those that no prototype covers. New prototypes are
marked in it only when the partition is next visited anyway, so marking needs no sweep of its own.
"""

import secrets
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pdd_stream.cpdd.problem import Prototypes
from pdd_stream.search.bitmaps import all_rows, count_live
from pdd_stream.search.external import StoredPart, save_partition
from pdd_stream.search.partitioned import PartitionedIndex, PartitionState, Visit, ball_reach
from pdd_stream.search.partitions import Partition
from pdd_stream.search.sampling import RowSample, RowSampler, SampleRequest, draw_rows
from pdd_stream.search.searcher import Searcher
from pdd_stream.search.trees import build_tree, frozen

# `UncoveredRows` copies a partition's rows if they are at most this share of it.
MAX_COPIED_SHARE = 0.25


class PendingMarks(NamedTuple):
    """The prototypes that a task must still mark in the bitmap of one partition."""

    state: PartitionState
    part: int
    points: np.ndarray
    radii: np.ndarray
    limit: float

    def apply(self, searcher: Searcher) -> np.ndarray:
        """Return the updated bitmap. Marking twice does no harm, so a task may be run again."""
        live = self.state.get(f"live-{self.part}")
        if live is None:
            live = all_rows(len(searcher.partition))
        if len(self.points):
            searcher.mark(self.points, self.radii, self.limit, live)
            self.state.put(f"live-{self.part}", live)
        return live


class Coverage:
    """The rows of an index that the prototypes added so far cover at one limit."""

    def __init__(self, index: PartitionedIndex, state: PartitionState, limit: float) -> None:
        self.index, self.state, self.limit = index, state, limit
        self._pending = Prototypes.empty(index.plan)

    def add(self, prototypes: Prototypes) -> None:
        if len(self._pending):
            prototypes = Prototypes.concatenate([self._pending, prototypes])
        self._pending = prototypes

    def pending_marks(self, part: int) -> PendingMarks:
        """Return the unmarked prototypes whose balls may reach into a partition."""
        pending = self._pending
        reach = ball_reach(pending.radii, self.limit)
        near = self.index.points_in_reach(part, pending.points, reach)
        if len(near) < len(pending):
            pending = pending[near]
        return PendingMarks(self.state, part, pending.points, pending.radii, self.limit)

    def clear_pending(self) -> None:
        """Note that a sweep has applied the pending marks of every partition."""
        self._pending = Prototypes.empty(self.index.plan)

    def feed_samplers(self, *samplers: RowSampler) -> None:
        """Make one sweep that marks the pending prototypes and samples the rows still live."""

        def visits() -> Iterator[Visit]:
            for part in range(len(self.index.parts)):
                requests = [sampler.request(part) for sampler in samplers]
                yield Visit(part, (self.pending_marks(part), requests))

        for _, draws in self.index.sweep(_mark_and_draw, visits(), positions=True):
            for sampler, drawn in zip(samplers, draws, strict=True):
                sampler.add(drawn)
        self.clear_pending()

    def sample_uncovered(self, size: int, seed: int) -> tuple[RowSample, int]:
        """Return a uniform sample of the uncovered rows, and how many of them there are."""
        sampler = RowSampler(self.index, size, seed)
        self.feed_samplers(sampler)
        return sampler.result(), sampler.population


def _mark_and_draw(
    searcher: Searcher, marks: PendingMarks, requests: list[SampleRequest]
) -> list[tuple[RowSample, int]]:
    live = marks.apply(searcher)
    return [draw_rows(searcher, live, request) for request in requests]


class UncoveredRows:
    """Samples the rows that a growing cover leaves, when those are soon a small share of all.

    A partition with few of them is replaced by a copy of just those, so that later sweeps read
    little. A sample depends only on which rows are uncovered, and not on the samples before it.
    """

    def __init__(self, index: PartitionedIndex, state: PartitionState) -> None:
        self.index, self.state = index, state
        self._parts, self._sizes_left = list(index.parts), [part.size for part in index.parts]

    def sample(
        self, chosen: Prototypes, limit: float, size: int, seed: int
    ) -> tuple[RowSample, int]:
        """Return a uniform sample of the uncovered rows, and how many of them there are."""
        index, reach = replace(self.index, parts=self._parts), ball_reach(chosen.radii, limit)
        sampler = RowSampler(index, size, seed)

        def visits() -> Iterator[Visit]:
            for part in np.flatnonzero(self._sizes_left).tolist():
                near = index.points_in_reach(part, chosen.points, reach)
                marks = PendingMarks(
                    self.state, part, chosen.points[near], chosen.radii[near], limit
                )
                max_copied = int(MAX_COPIED_SHARE * self.index.parts[part].size)
                yield Visit(part, (marks, sampler.request(part), max_copied, index.metric))

        for visit, (drawn, copy) in index.sweep(_copy_and_draw, visits(), positions=True):
            sampler.add(drawn)
            self._sizes_left[visit.part] = drawn[1]
            self._parts[visit.part] = copy or self._parts[visit.part]
        return sampler.result(), sampler.population


def _copy_and_draw(
    searcher: Searcher, marks: PendingMarks, request: SampleRequest, max_copied: int, metric: str
) -> tuple[tuple[RowSample, int], StoredPart | None]:
    partition, live, copy = searcher.partition, all_rows(len(searcher.partition)), None
    searcher.mark(marks.points, marks.radii, marks.limit, live)
    if marks.state.cache and 0 < count_live(live) <= max_copied:
        # The rows keep their order, in which near ones are together already.
        slots = np.flatnonzero(np.unpackbits(live.view(np.uint8), bitorder="little"))
        points = frozen(partition.points_at(slots, f"f{request.itemsize}"))
        order = np.arange(len(slots), dtype=np.int32)
        tree = build_tree(points, order, metric, True, searcher.threads)
        partition, live = Partition(tree, partition.positions_at(slots)), all_rows(len(slots))
        copy = save_partition(marks.state.cache, secrets.token_hex(16), partition)
    return draw_rows(replace(searcher, partition=partition), live, request), copy
