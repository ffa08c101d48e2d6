"""Which rows are covered so far, the paper's set C, and uniform samples of the others.

Each partition has a bitmap of its *live* rows, those that no prototype covers. New prototypes are
marked in it only when the partition is next visited anyway, so marking needs no sweep of its own.

A sample needs no permutation of the rows. Each row's key is a hash of a seed, its partition and its
slot. The rows with the lowest keys are a uniform sample, and those with the next keys a fresh one.
"""

import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pdd_stream.cpdd.problem import Prototypes
from pdd_stream.kernels.selection.bitmaps import draw_in_key_range
from pdd_stream.runtime.cache import ArrayCache
from pdd_stream.runtime.sampling import BottomK
from pdd_stream.search.balls import Balls, all_rows, count_live, shuffle_keys
from pdd_stream.search.external import StoredPart, save_partition
from pdd_stream.search.index import Index
from pdd_stream.search.layouts import Layout
from pdd_stream.search.partitioned import Arguments, PartitionedIndex
from pdd_stream.search.trees import build_tree, frozen

SCRATCH_PREFIX = "state-"
MIN_KEY, MAX_KEY = -(2**63), 2**63 - 1
LEAVES_AT_A_TIME = 1024
# `UncoveredRows` copies a partition's rows if they are at most this share of it.
MAX_COPIED_SHARE = 0.25


@contextmanager
def open_scratch(index: PartitionedIndex) -> Iterator[ArrayCache | None]:
    """Provide an empty folder that workers share, unless the rows are in memory.

    It is never kept, since a resumed run can derive its contents again.
    """
    if index.resident is not None:
        yield None
        return
    index.run.workdir.keep_only(SCRATCH_PREFIX, [])
    # A worker of a stopped run may still be writing, so the folder has a name of its own.
    folder = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=index.run.workdir.root))
    try:
        yield ArrayCache(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


class PartitionState:
    """Named vectors that partitions keep between visits, in `scratch` or else in memory.

    A vector keeps its length, and any mix of its old and new values must be valid, as it is for
    bitmaps and upper bounds. A task that was killed while writing can then simply be run again.
    """

    def __init__(self, scratch: ArrayCache | None) -> None:
        self._scratch = scratch
        self._vectors: dict[str, np.ndarray] = {}

    def get(self, name: str) -> np.ndarray | None:
        if self._scratch is None:
            return self._vectors.get(name)
        file = self._scratch.open(name, verify=False)
        return None if file is None else file.read()

    def put(self, name: str, vector: np.ndarray) -> None:
        if self._scratch is None:
            self._vectors[name] = vector
        elif file := self._scratch.open(name, verify=False):
            file.write(0, vector)  # renaming over a file would make ext4 wait for the disk
        else:
            self._scratch.save(name, {"rows": vector})


class PendingMarks(NamedTuple):
    """The balls that a task must still mark in the bitmap of one partition."""

    state: PartitionState
    part: int
    balls: Balls

    def apply(self, partition: Index) -> np.ndarray:
        """Return the updated bitmap. Marking twice does no harm, so a task may be run again."""
        live = self.state.get(f"live-{self.part}")
        if live is None:
            live = all_rows(len(partition))
        if len(self.balls):
            self.balls.mark(partition, live)
            self.state.put(f"live-{self.part}", live)
        return live


class RowSample(NamedTuple):
    """Some rows in the order of their keys, and how many rows they were drawn from."""

    keys: np.ndarray
    points: np.ndarray
    positions: np.ndarray
    population: int


class _Request(NamedTuple):
    """Asks a partition for its `size` live rows with the lowest keys in (after, up_to]."""

    seed: int
    after: int
    up_to: int
    size: int
    dtype: np.dtype

    def draw(self, partition: Index, live: np.ndarray) -> RowSample:
        slots = keys = np.empty(0, np.int64)
        population, up_to = 0, self.up_to
        for first in range(0, len(live), LEAVES_AT_A_TIME):
            words = live[first : first + LEAVES_AT_A_TIME]
            found = np.empty((2, count_live(words) + 1), np.int64)
            population += draw_in_key_range(words, first, self.seed, self.after, up_to, *found)
            count = int(np.argmax(found[0] < 0))  # the kernel ends the list of slots with -1
            slots, keys = np.append(slots, found[0, :count]), np.append(keys, found[1, :count])
            if len(keys) > self.size:  # the rest cannot be in the sample, so they are not read
                up_to = int(np.partition(keys, self.size - 1)[self.size - 1])
                slots, keys = slots[keys <= up_to], keys[keys <= up_to]
        points = partition.points_at(slots, self.dtype)
        return RowSample(keys, points, partition.positions_at(slots), population)


class RowSampler:
    """Collects the `size` live rows with the lowest keys above `after`, in one sweep."""

    def __init__(self, size: int, seeds: list[int], after: int = MIN_KEY) -> None:
        self._seed, self._after = int(shuffle_keys(*seeds).view(np.int64)[0]), after
        self._lowest, self._population = BottomK(size), 0

    def request(self, part: int, dtype: np.dtype) -> _Request:
        up_to = int(min(self._lowest.cutoff, MAX_KEY))
        return _Request(self._seed ^ (part << 32), self._after, up_to, self._lowest.size, dtype)

    def add(self, drawn: RowSample) -> None:
        self._lowest.offer(drawn.keys, drawn.points, drawn.positions)
        self._population += drawn.population

    def take_sample(self) -> RowSample:
        """Return the sample, and let go of it."""
        (keys, points, positions), self._lowest = self._lowest.result(), BottomK(0)
        return RowSample(keys, points, positions, self._population)


class Coverage:
    """The rows of an index that the prototypes added so far cover at one limit.

    Prototypes can be added to an index on disk only if there is `scratch` for its bitmaps.
    """

    def __init__(
        self, index: PartitionedIndex, limit: float = 0.0, scratch: ArrayCache | None = None
    ) -> None:
        self.index, self.limit, self.state = index, limit, PartitionState(scratch)
        self.clear_pending()

    def add(self, prototypes: Prototypes) -> None:
        if len(self._pending):
            prototypes = Prototypes.concatenate([self._pending, prototypes])
        self._pending: Prototypes = prototypes

    def pending_marks(self, part: int) -> PendingMarks:
        """Return the unmarked balls that may reach into a partition."""
        balls = _select_in_reach(self.index, part, self._pending.balls(self.limit))
        return PendingMarks(self.state, part, balls)

    def clear_pending(self) -> None:
        """Note that a sweep has applied the pending marks of every partition."""
        self._pending = Prototypes.empty(self.index.plan)

    def sample(self, *samplers: RowSampler) -> list[RowSample]:
        """Make one sweep that marks the pending prototypes and samples the rows still live."""

        def arguments(part: int) -> Arguments:
            requests = [sampler.request(part, self.index.plan.dtype) for sampler in samplers]
            return self.pending_marks(part), requests

        for _, draws in self.index.sweep(_mark_and_draw, arguments, positions=True):
            for sampler, drawn in zip(samplers, draws, strict=True):
                sampler.add(drawn)
            del draws, drawn  # the samplers hold copies
        self.clear_pending()
        return [sampler.take_sample() for sampler in samplers]


def sample_index(index: PartitionedIndex, size: int, seed: int) -> RowSample:
    """Draw a uniform sample of all the rows, in random order."""
    return Coverage(index).sample(RowSampler(size, [seed]))[0]


def _select_in_reach(index: PartitionedIndex, part: int, balls: Balls) -> Balls:
    near = index.find_in_reach(part, balls.centres, balls.reach)
    return balls[near] if len(near) < len(balls) else balls


def _mark_and_draw(
    partition: Index, marks: PendingMarks, requests: list[_Request]
) -> list[RowSample]:
    live = marks.apply(partition)
    return [request.draw(partition, live) for request in requests]


class UncoveredRows:
    """Samples the rows that a growing cover leaves, when those are soon a small share of all.

    A partition with few of them is replaced by a copy of just those, so that later sweeps read
    little. A sample depends only on which rows are uncovered, and not on the samples before it.
    """

    def __init__(self, index: PartitionedIndex, scratch: ArrayCache | None) -> None:
        self._index, self.scratch = index, scratch
        self._parts, self._sizes_left = list(index.parts), [part.size for part in index.parts]

    def sample(self, balls: Balls, sampler: RowSampler) -> RowSample:
        """Make one sweep that samples the rows which none of the balls holds."""
        index = replace(self._index, parts=self._parts)

        def arguments(part: int) -> Arguments | None:
            if not self._sizes_left[part]:
                return None
            request = sampler.request(part, index.plan.dtype)
            max_copied = int(MAX_COPIED_SHARE * self._index.parts[part].size)
            return _select_in_reach(index, part, balls), request, max_copied, self.scratch

        for part, (drawn, copy) in index.sweep(_copy_and_draw, arguments, positions=True):
            sampler.add(drawn)
            self._parts[part], self._sizes_left[part] = copy or self._parts[part], drawn.population
        return sampler.take_sample()


def _copy_and_draw(
    partition: Index, balls: Balls, request: _Request, max_copied: int, scratch: ArrayCache
) -> tuple[RowSample, StoredPart | None]:
    live = all_rows(len(partition))
    balls.mark(partition, live)
    if not 0 < count_live(live) <= max_copied:
        return request.draw(partition, live), None
    # The rows keep their order, in which near ones are together already.
    slots = np.flatnonzero(np.unpackbits(live.view(np.uint8), bitorder="little"))
    points, order = partition.points_at(slots, request.dtype), np.arange(len(slots), dtype=np.int32)
    tree = build_tree(frozen(points), order, partition.metric, True, partition.threads)
    layout = Layout(tree, partition.positions_at(slots))
    copy = save_partition(scratch, secrets.token_hex(16), layout)
    return request.draw(Index(layout, partition.metric), all_rows(len(slots))), copy
