"""Building the `PartitionedIndex` of some training rows, or finding it again in a workdir.

`build_index` serves a fresh run, and `grow_index` an update. Partitions on disk are kept in
*segments*: folders that each hold a range of the input, so that an update need only add one.

A model depends on how its index was laid out, but must not depend on what a workdir happened to
keep. So an update records where its segments end, and the next one lays out the same segments.
"""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np

from pdd_stream.runtime.cache import ArrayCache, digest
from pdd_stream.runtime.parallel import slices
from pdd_stream.runtime.plan import Plan
from pdd_stream.runtime.run import TASKS_AT_ONCE, Run
from pdd_stream.search.external import (
    StoredPart,
    add_codes,
    regroup,
    save_partition,
    split_input,
    summarise_for_regrouping,
)
from pdd_stream.search.layouts import (
    Layout,
    Positions,
    boxes_prune,
    is_always_quantized,
    lay_out,
    lay_out_wide,
)
from pdd_stream.search.partitioned import PartitionedIndex, ResidentPart
from pdd_stream.search.rows import RowSummary, TrainingRows, read_joined, summarise_rows
from pdd_stream.search.transform import Transform
from pdd_stream.tables.cache import fingerprint

# This is part of each folder's name, so that an index in another layout is simply rebuilt.
LAYOUT_VERSION = 6
SEGMENT_PREFIX, CODES_PREFIX = "store-", "codes-"
# Every search visits each small segment, so beyond this many they are rebuilt as one.
MAX_SEGMENTS = 24


@dataclass(frozen=True)
class Segment:
    """The partitions that hold the positions from `start` to `stop`.

    Attributes:
        name: Its folder in the workdir.
        files: The fingerprints of the input files that it holds.
        from_update: Whether an update laid it out, and so not as a fresh run would have.
    """

    name: str
    parts: list[StoredPart]
    files: list[str]
    start: int
    stop: int
    itemsize: int
    from_update: bool


def build_index(rows: TrainingRows, run: Run) -> PartitionedIndex:
    """Index the rows: in memory if they fit, else regrouped on disk or scanned in the input."""
    metric, width = rows.transform.metric, rows.table.width
    files = fingerprint(rows.table) if run.workdir.kept else []
    name = _name_segment(rows, rows.span, files, run)
    segment = _reuse_segment(name, run) if run.workdir.kept else None
    if segment is not None:
        return _open_segment(segment, metric, Plan(run.memory, width, segment.itemsize), run)

    summary = _summarise(rows, run, alone=True)
    plan = Plan(run.memory, width, summary.itemsize)
    if not summary.size:
        return PartitionedIndex([], metric, plan, run)
    if _directions_fit(rows, summary.size, plan):
        layout = _load_directions(rows, summary.size, plan, run)
    elif summary.size <= plan.resident_rows:
        layout = _load_rows([rows], summary.size, plan, run)
        if run.workdir.kept and layout.has_boxes:
            _write_segment(rows, files, layout, plan, run)
    elif boxes_prune(summary.sample, metric):
        return _open_segment(_write_segment(rows, files, summary, plan, run), metric, plan, run)
    else:
        return _index_in_place([rows], [summary], name, plan, run)
    return PartitionedIndex([ResidentPart(layout)], metric, plan, run)


@dataclass(frozen=True)
class SegmentPlan:
    """How an update lays out the earlier rows.

    Attributes:
        stops: The position at which each segment ends.
        kept: The first of those segments, as far as the workdir has them.
        is_segmented: Whether the last update chose segments, and the rows still need them.
        needs_old_rows: Whether any of the earlier rows must be read.
    """

    stops: list[int] = field(default_factory=list)
    kept: list[Segment] = field(default_factory=list)
    is_segmented: bool = False
    needs_old_rows: bool = True


def plan_segments(
    old_rows: TrainingRows, new_rows: TrainingRows, size: int, recorded: Sequence[int], run: Run
) -> SegmentPlan:
    """Decide what an update can reuse, given its `size` in all and the last one's stops."""
    if _surely_fit(size, [old_rows, new_rows], run):
        return SegmentPlan([new_rows.offset])
    stops = sorted({*recorded, new_rows.offset})
    if len(stops) >= MAX_SEGMENTS:
        stops = [stops[0], new_rows.offset]
    if not run.workdir.kept or old_rows.table.one_shot:
        return SegmentPlan(stops, [], bool(recorded))
    files = fingerprint(old_rows.table)
    kept = _find_segments(old_rows, files, stops, run)
    # Without a record, only a segment that `condense` wrote shows that a spatial index helps.
    if kept and kept[0].from_update and not recorded:
        kept = []
    is_short = len(kept) < len(stops) or sum(len(segment.files) for segment in kept) < len(files)
    return SegmentPlan(stops, kept, bool(recorded), is_short)


def grow_index(
    new_rows: TrainingRows,
    run: Run,
    old_rows: TrainingRows | None = None,
    segments: SegmentPlan | None = None,
) -> tuple[PartitionedIndex, list[int]]:
    """Index the rows of an update. Also return where the segments end, if there are any."""
    segments, sources = segments or SegmentPlan(), [new_rows]
    kept, metric = segments.kept, new_rows.transform.metric
    if old_rows is not None:
        spans = list(pairwise([0, *segments.stops]))[len(kept) :]
        sources[:0] = [replace(old_rows, start=start, stop=stop) for start, stop in spans]
    # Each summary holds a sample, so those of many segments are made one at a time.
    summaries: Iterable[RowSummary] = (_summarise(rows, run, alone=False) for rows in sources)
    if not kept and not segments.is_segmented:
        summaries = list(summaries)
        index = _index_without_segments(sources, summaries, run)
        if index is not None:
            return index, []

    if old_rows is not None:  # new rows alone say nothing about what else is worth keeping
        run.workdir.keep_only(SEGMENT_PREFIX, [segment.name for segment in kept])
    written, fingerprint_once = list(kept), cache(fingerprint)
    itemsize = max((segment.itemsize for segment in kept), default=4)
    plan = Plan(run.memory, new_rows.table.width, itemsize)
    for rows, summary in zip(sources, summaries, strict=True):
        if not summary.size:
            continue
        plan = replace(plan, itemsize=max(plan.itemsize, summary.itemsize))
        files = _select_files(rows, fingerprint_once(rows.table)) if run.workdir.kept else []
        content: RowSummary | Layout = summary
        # The first segment is laid out as `build_index` does it.
        if summary.size <= (plan.partition_rows if rows.span.start else plan.resident_rows):
            content = _load_rows([rows], summary.size, plan, run, boxes=True)
        written.append(_write_segment(rows, files, content, plan, run, from_update=True))
        del content  # before the next rows are read
    parts = [part for segment in written for part in segment.parts]
    return PartitionedIndex(parts, metric, plan, run), [segment.stop for segment in written]


def _index_without_segments(
    sources: list[TrainingRows], summaries: list[RowSummary], run: Run
) -> PartitionedIndex | None:
    """Index an update's rows in memory if they fit, or in the input if no tree helps."""
    total, metric = RowSummary.join(summaries), sources[0].transform.metric
    plan = Plan(run.memory, sources[0].table.width, total.itemsize)
    if _surely_fit(total.size, sources, run):
        part = ResidentPart(_load_rows(sources, total.size, plan, run))
        return PartitionedIndex([part], metric, plan, run)
    if boxes_prune(total.sample, metric) or _would_get_boxes(sources[0], summaries[0], run):
        return None
    if run.workdir.kept:
        run.workdir.keep_only(CODES_PREFIX, [])  # they are of other rows
    return _index_in_place(sources, summaries, "update", plan, run)


def _surely_fit(size: int, sources: list[TrainingRows], run: Run) -> bool:
    """Judge by their types alone whether rows fit in memory, since kept rows are not read."""
    is_narrow = all(rows.transform.keeps_values(rows.table.dtype) for rows in sources)
    return size <= Plan(run.memory, sources[0].table.width, 4 if is_narrow else 8).resident_rows


def _would_get_boxes(rows: TrainingRows, summary: RowSummary, run: Run) -> bool:
    """Return whether `build_index` gives these rows boxes, and so a segment."""
    plan = Plan(run.memory, rows.table.width, summary.itemsize)
    if 0 < summary.size <= plan.resident_rows:
        return _load_rows([rows], summary.size, plan, run).has_boxes
    return summary.size > 0 and boxes_prune(summary.sample, rows.transform.metric)


def _summarise(rows: TrainingRows, run: Run, alone: bool) -> RowSummary:
    """Count the rows, and sample them unless they are `alone` in the index and surely fit."""
    plan, max_size = Plan(run.memory, rows.table.width), len(rows.span)
    if max_size == 0:
        return RowSummary(np.zeros(1, int), 4, np.empty((0, plan.width)), np.empty(0, np.int64))
    if alone and max_size <= plan.resident_rows:
        return summarise_rows(rows, plan.block_rows, 0.0, run, local=True)
    return summarise_for_regrouping(rows, max_size, plan, run)


def _index_in_place(
    sources: list[TrainingRows], summaries: list[RowSummary], name: str, plan: Plan, run: Run
) -> PartitionedIndex:
    """Leave the rows in the input. A workdir keeps any quantized copy under `name`."""
    parts = [
        part
        for rows, summary in zip(sources, summaries, strict=True)
        for part in split_input(rows, summary, plan)
    ]
    folder = CODES_PREFIX + (name if run.workdir.kept else secrets.token_hex(16))
    parts = add_codes(parts, RowSummary.join(summaries).sample, folder, plan, run)
    return PartitionedIndex(parts, sources[0].transform.metric, plan, run)


def _load_rows(
    sources: list[TrainingRows], size: int, plan: Plan, run: Run, boxes: bool = False
) -> Layout:
    """Read `size` rows into a single partition, with boxes if they are asked for or useful."""
    with run.progress.phase("indexing the rows"):
        points, positions = _read_whole(sources, size, plan, run)
        metric = sources[0].transform.metric
        return lay_out(points, positions, metric, boxes or boxes_prune(points, metric), run.threads)


def _directions_fit(rows: TrainingRows, size: int, plan: Plan) -> bool:
    """Return whether these are wide angular rows that fit in memory as read, in float32."""
    return (
        rows.transform.metric == "angular"
        and rows.transform.divisor is None
        and np.can_cast(rows.table.dtype, np.float32)
        and is_always_quantized("angular", size, plan.width)
        and size <= replace(plan, itemsize=4).resident_rows
    )


def _load_directions(rows: TrainingRows, size: int, plan: Plan, run: Run) -> Layout:
    """Hold float32 rows and their lengths, which give the unit vectors in half of the memory."""
    with run.progress.phase("indexing the rows"):
        as_read = replace(rows, transform=Transform())
        values, positions = _read_whole([as_read], size, replace(plan, itemsize=4), run)
        squares = [
            np.square(values[block], dtype=np.float64).sum(axis=1)
            for block in slices(size, plan.block_rows)
        ]
        return lay_out_wide(values, np.sqrt(np.concatenate(squares)), positions)


def _read_whole(
    sources: list[TrainingRows], size: int, plan: Plan, run: Run
) -> tuple[np.ndarray, Positions]:
    run.bytes_read += sum(len(rows.span) * rows.row_bytes for rows in sources)
    spans = [(rows, rows.span) for rows in sources]
    return read_joined(spans, size, plan.dtype, plan.block_rows, run.threads)


def _name_segment(rows: TrainingRows, span: range, files: list[str], run: Run) -> str:
    """Return a name that depends on everything that the segment of this span depends on."""
    held_out = rows.held_out[(rows.held_out[:, 0] < span.stop) & (rows.held_out[:, 1] > span.start)]
    return SEGMENT_PREFIX + digest(
        LAYOUT_VERSION, files, span, rows.transform, held_out, run.memory
    )


def _write_segment(
    rows: TrainingRows,
    files: list[str],
    content: RowSummary | Layout,
    plan: Plan,
    run: Run,
    from_update: bool = False,
) -> Segment:
    """Save the rows as a segment: as one partition if they are laid out, or else regrouped."""
    name = _name_segment(rows, rows.span, files, run)
    folder = ArrayCache(run.workdir.root / name)
    folder.clear()
    if isinstance(content, Layout):
        parts = [save_partition(folder, "all.part", content)]
    else:
        parts = regroup(rows, content, folder, plan, run)
    run.check_inputs()
    description = (files, rows.span.start, rows.span.stop, plan.itemsize, from_update)
    folder.commit([part.file for part in parts], description)
    return Segment(name, parts, *description)


def _read_segment(folder: Path, run: Run) -> Segment | None:
    """Return the segment in a folder if it is as it was written. Checking that reads all of it."""
    if not folder.is_dir():
        return None
    with run.progress.phase("checking the workdir"):
        found = ArrayCache(folder).reopen(min(run.threads.count, TASKS_AT_ONCE))
    if found is None:
        run.progress.say("The store in the workdir is unfinished or damaged; making it again.")
        return None
    files, description = found
    return Segment(folder.name, [StoredPart(file) for file in files], *description)


def _reuse_segment(name: str, run: Run) -> Segment | None:
    """Return the workdir's segment of this name if a fresh run wrote it. Discard all others."""
    run.workdir.keep_only(CODES_PREFIX, [CODES_PREFIX + name])
    segment = _read_segment(run.workdir.root / name, run)
    if segment is None or segment.from_update:
        run.workdir.keep_only(SEGMENT_PREFIX, [])
        return None
    run.workdir.keep_only(SEGMENT_PREFIX, [name])
    run.progress.say("Reusing the store in the workdir.")
    return segment


def _open_segment(segment: Segment, metric: str, plan: Plan, run: Run) -> PartitionedIndex:
    if len(segment.parts) > 1:
        return PartitionedIndex(segment.parts, metric, plan, run)
    (part,) = segment.parts
    run.bytes_read += part.file.length
    return PartitionedIndex([ResidentPart(part.load(run.threads))], metric, plan, run)


def _find_segments(
    rows: TrainingRows, files: list[str], stops: list[int], run: Run
) -> list[Segment]:
    """Return the workdir's segments that hold the first of `files` and end at the first `stops`."""
    folders = sorted(run.workdir.root.glob(f"{SEGMENT_PREFIX}*"))
    intact = filter(None, (_read_segment(folder, run) for folder in folders))
    found: list[Segment] = []
    for segment in sorted(intact, key=lambda segment: segment.start):
        span = range(found[-1].stop if found else 0, segment.stop)
        is_next = len(found) < len(stops) and segment.stop == stops[len(found)]
        # An update without the earlier rows may have cut its own for a narrower type.
        is_wide_enough = not found or segment.itemsize >= found[-1].itemsize
        name = _name_segment(rows, span, files[: len(segment.files)], run)
        if is_next and is_wide_enough and name == segment.name:
            found.append(segment)
            files = files[len(segment.files) :]
    return found


def _select_files(rows: TrainingRows, files: list[str]) -> list[str]:
    """Return those of a table's fingerprints that stand for just these rows of it."""
    starts = rows.table.origins.starts
    if len(rows.span) == rows.table.known_rows:
        return files
    if len(files) == len(starts) - 1 and {rows.start, rows.stop} <= set(starts):
        return files[starts.index(rows.start) : starts.index(rows.stop or 0)]
    return [f"part of a file {secrets.token_hex(16)}"]  # which no later run will recognise
