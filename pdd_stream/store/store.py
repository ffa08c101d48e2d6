"""The store: all the training rows as partitions, and how one is opened or found again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pdd_stream.kernels.tree import EUCLIDEAN
from pdd_stream.runtime.run import Run
from pdd_stream.runtime.stripes import TASKS_AT_ONCE, blocks_of
from pdd_stream.runtime.threads import slices
from pdd_stream.store.fingerprints import fingerprint
from pdd_stream.store.gathering import directions_fit, gather_directions, gather_rows
from pdd_stream.store.partition import METRIC_CODES, Partition
from pdd_stream.store.parts import InPlacePart, Part, ResidentPart, StoredPart
from pdd_stream.store.plan import Plan
from pdd_stream.store.route import boxes_prune
from pdd_stream.store.rows import Survey, TrainingRows, evident_survey, join_surveys, survey
from pdd_stream.store.scratch import coded_parts
from pdd_stream.store.scratch.regrouping import sample_rate
from pdd_stream.store.scratch.segments import (
    PREFIX,
    Segment,
    kept_segment,
    segment_name,
    write_segment,
)
from pdd_stream.store.wide.index import is_wide


@dataclass(frozen=True, eq=False)
class Store:
    parts: list[Part]
    metric: str
    plan: Plan
    run: Run

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def resident(self) -> Partition | None:
        """All the rows, if they are one partition in memory."""
        only = self.parts[0] if len(self.parts) == 1 else None
        return only.partition if isinstance(only, ResidentPart) else None

    @property
    def is_regrouped(self) -> bool:
        """Whether partitions are regions of space, and not ranges of the input."""
        return all(part.box is not None for part in self.parts)

    @property
    def at_once(self) -> int:
        small = all(part.size <= self.plan.partition_rows for part in self.parts)
        return TASKS_AT_ONCE if len(self.parts) > 1 and small else 1


def open_store(rows: TrainingRows, run: Run) -> Store:
    """Index the rows: in memory if they fit, else regrouped on disk or scanned in place."""
    plan = Plan(run.memory, rows.table.width)
    files = fingerprint(rows.table) if run.workdir.kept else []
    name = segment_name(files, rows.span, rows.transform, rows.held_out, run)

    def store_of(parts: Sequence[Part]) -> Store:
        if len(parts) == 1 and isinstance(only := parts[0], StoredPart):
            run.bytes_read += only.length
            parts = [ResidentPart(only.load(run.threads))]
        return Store(list(parts), rows.transform.metric, plan, run)

    if segment := _taken_up(name, run):
        plan = replace(plan, itemsize=segment.itemsize)
        return store_of(segment.parts)

    found = surveyed(rows, run, alone=True)
    plan = replace(plan, itemsize=found.itemsize)
    if not (size := int(found.counts.sum())):
        return store_of([])
    if directions_fit(rows, size, plan):
        return store_of([ResidentPart(gather_directions(rows, size, plan, run))])
    if size <= plan.resident_rows:
        partition = gather_rows([rows], size, plan, run)
        if run.workdir.kept and partition.has_boxes:
            write_segment(rows, files, partition, plan, run)
        return store_of([ResidentPart(partition)])
    if not boxes_prune(found.sample, rows.transform.metric):
        return scanned_store([rows], [found], name, plan, run)
    return store_of(write_segment(rows, files, found, plan, run).parts)


def _taken_up(name: str, run: Run) -> Segment | None:
    """The workdir's store of this name, if it is sound. Any other is discarded."""
    if not run.workdir.kept:
        return None
    run.workdir.keep_only(coded_parts.PREFIX, [coded_parts.PREFIX + name])
    segment = kept_segment(run.workdir.root / name, run)
    if segment is None or segment.joined:
        run.workdir.keep_only(PREFIX, [])
        return None
    run.workdir.keep_only(PREFIX, [name])
    run.progress.say("Reusing the store in the workdir.")
    return segment


def surveyed(rows: TrainingRows, run: Run, alone: bool) -> Survey:
    """Rows that are `alone` in the store and surely fit in memory need no sample."""
    plan, extent = Plan(run.memory, rows.table.width), len(rows.span)
    if extent == 0:
        return Survey(np.zeros(0, np.int64), 4, np.empty((0, plan.width)), np.empty(0, np.int64))
    if alone and extent <= plan.resident_rows:
        return evident_survey(rows) or survey(rows, plan.block_rows, 0.0, run, local=True)
    return survey(rows, plan.block_rows, sample_rate(extent, plan), run)


def scanned_store(
    sources: list[TrainingRows], surveys: list[Survey], name: str, plan: Plan, run: Run
) -> Store:
    """Rows that no boxes prune stay in the input. Any codes of theirs are kept under `name`."""
    ranges = [
        part for pair in zip(sources, surveys, strict=True) for part in _in_place(*pair, plan)
    ]
    parts = coded_parts.with_codes(ranges, join_surveys(surveys).sample, name, plan, run)
    return Store(parts, sources[0].transform.metric, plan, run)


def _in_place(rows: TrainingRows, found: Survey, plan: Plan) -> list[InPlacePart]:
    """Ranges of the input. Queries are coded again for each, so those of wide rows are long."""
    coded = METRIC_CODES[rows.transform.metric] == EUCLIDEAN
    coded &= is_wide(plan.partition_rows, plan.width)
    blocks = max(plan.partition_rows // plan.block_rows, 1) if coded else 1
    sizes = [int(found.counts[some].sum()) for some in slices(len(found.counts), blocks)]
    spans = zip(blocks_of(rows.span, blocks * plan.block_rows), sizes, strict=True)
    return [InPlacePart(rows, span, size, plan) for span, size in spans if size]
