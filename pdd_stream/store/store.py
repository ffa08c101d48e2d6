"""The store: all the training rows as partitions, and how one is opened or found again."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pdd_stream.runtime.budget import format_size
from pdd_stream.runtime.checksums import is_intact, seal
from pdd_stream.runtime.executors import Executor
from pdd_stream.runtime.run import Run
from pdd_stream.runtime.stripes import TASKS_AT_ONCE, blocks_of
from pdd_stream.runtime.threads import slices
from pdd_stream.runtime.workdir import digest
from pdd_stream.store import coded_parts
from pdd_stream.store.fingerprints import fingerprint
from pdd_stream.store.partition import Partition, build_partition, wide_partition
from pdd_stream.store.parts import InPlacePart, Part, ResidentPart, StoredPart
from pdd_stream.store.plan import Plan
from pdd_stream.store.regrouping import regroup, sample_rate
from pdd_stream.store.route import NEVER_BOXES, boxes_prune
from pdd_stream.store.rows import Survey, TrainingRows, listed, survey
from pdd_stream.store.transform import Transform
from pdd_stream.store.wide import is_wide

# A kept store of another layout is simply rebuilt.
LAYOUT_VERSION = 3
PREFIX, MANIFEST = "store-", "manifest.jsonl"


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
    def executor(self) -> Executor:
        return self.run.local if self.resident is not None else self.run.executor

    @property
    def at_once(self) -> int:
        most = self.plan.block_rows if not self.is_regrouped else self.plan.partition_rows
        return (
            TASKS_AT_ONCE if len(self.parts) > 1 and max(p.size for p in self.parts) <= most else 1
        )


@dataclass(frozen=True)
class Segment:
    """The partitions of some input files, kept in a workdir. `files` are their fingerprints."""

    name: str
    files: list[str]
    start: int
    stop: int
    itemsize: int
    joined: bool  # laid out by an update, and so not as `open_store` would have done it
    parts: list[StoredPart]


def open_store(rows: TrainingRows, run: Run) -> Store:
    """Index the rows: in memory if they fit, else regrouped on disk or scanned in place."""
    metric, plan = rows.transform.metric, Plan(run.memory, rows.table.width)
    files = fingerprint(rows.table) if run.workdir.kept else []
    segment, name = None, segment_name(files, rows.span, rows.transform, rows.held_out, run)
    if run.workdir.kept:
        run.workdir.keep_only(coded_parts.PREFIX, [coded_parts.PREFIX + name])
        segment = kept_segment(run.workdir.root / name, run)
        segment = None if segment and segment.joined else segment
        run.workdir.keep_only(PREFIX, [name] if segment else [])
    if segment:
        run.progress.say("Reusing the store in the workdir.")
    else:
        found = survey_rows(rows, run)
        plan, size = replace(plan, itemsize=found.itemsize), int(found.counts.sum())
        if size == 0:
            return Store([], metric, plan, run)
        if _directions_fit(rows, size, plan):
            partition = _gather_directions(rows, size, plan, run)
            return Store([ResidentPart(partition)], metric, plan, run)
        if size <= plan.resident_rows:
            partition = gather_rows([rows], size, plan, run)
            if run.workdir.kept and partition.has_boxes:
                write_segment(rows, files, partition, plan, run)
            return Store([ResidentPart(partition)], metric, plan, run)
        if not boxes_prune(found.sample, metric):
            ranges = in_place_parts(rows, found, plan)
            parts = coded_parts.with_codes(ranges, found.sample, name, plan, run)
            return Store(parts, metric, plan, run)
        segment = write_segment(rows, files, found, plan, run)
    plan = replace(plan, itemsize=segment.itemsize)
    if len(segment.parts) == 1:
        run.bytes_read += segment.parts[0].length
        return Store([ResidentPart(segment.parts[0].load(run.threads))], metric, plan, run)
    return Store(list(segment.parts), metric, plan, run)


def survey_rows(rows: TrainingRows, run: Run, alone: bool = True) -> Survey:
    """Rows that are `alone` in the store and surely fit in memory need no sample."""
    plan, extent = Plan(run.memory, rows.table.width), len(rows.span)
    if extent == 0:
        return Survey(np.zeros(0, np.int64), 4, np.empty((0, plan.width)), np.empty(0, np.int64))
    if alone and extent <= plan.resident_rows:
        return survey(rows, plan.block_rows, 0.0, run, run.local)
    return survey(rows, plan.block_rows, sample_rate(extent, plan), run, run.executor)


def in_place_parts(rows: TrainingRows, found: Survey, plan: Plan) -> list[InPlacePart]:
    blocks = zip(blocks_of(rows.span, plan.block_rows), found.counts.tolist(), strict=True)
    return [InPlacePart(rows, span, count) for span, count in blocks if count]


def gather_rows(
    sources: list[TrainingRows], size: int, plan: Plan, run: Run, boxes: bool = False
) -> Partition:
    """The `size` training rows of `sources` as one partition, under boxes if asked or useful."""
    with run.progress.phase("indexing the rows"):
        points, positions = _read_whole(sources, size, plan, run)
        metric = sources[0].transform.metric
        boxes = boxes or boxes_prune(points, metric)
        return build_partition(points, positions, metric, boxes, run.threads)


def _directions_fit(rows: TrainingRows, size: int, plan: Plan) -> bool:
    """Whether these are wide angular rows that fit in memory as they were read, in float32."""
    return (
        rows.transform.metric == "angular"
        and rows.transform.divisor is None
        and np.can_cast(rows.table.dtype, np.float32)
        and plan.width > NEVER_BOXES
        and is_wide(size, plan.width)
        and size <= replace(plan, itemsize=4).resident_rows
    )


def _gather_directions(rows: TrainingRows, size: int, plan: Plan, run: Run) -> Partition:
    """A row over its length is its point to the last bit, and takes half as much memory."""
    with run.progress.phase("indexing the rows"):
        as_read = replace(rows, transform=Transform())
        values, positions = _read_whole([as_read], size, replace(plan, itemsize=4), run)
        squares = [
            np.square(values[block], dtype=np.float64).sum(axis=1)
            for block in slices(size, plan.block_rows)
        ]
        return wide_partition(values, np.sqrt(np.concatenate(squares)), positions)


def _read_whole(
    sources: list[TrainingRows], size: int, plan: Plan, run: Run
) -> tuple[np.ndarray, np.ndarray | int]:
    first, dtype = sources[0], np.dtype(f"f{plan.itemsize}")
    run.bytes_read += sum(len(rows.span) * rows.row_bytes for rows in sources)
    whole = len(sources) == 1 and size == len(first.span)
    if whole and first.transform.is_identity and first.table.dtype == dtype:
        return first.read(first.span)  # a view of the user's array or file
    points, positions = np.empty((size, plan.width), dtype), np.empty(size, np.int64)
    done = 0
    for rows in sources:
        for span in blocks_of(rows.span, plan.block_rows):
            block, where = rows.read(span)
            points[done : done + len(block)] = block
            positions[done : done + len(block)] = listed(where, len(block))
            done += len(block)
    return points, positions


def segment_name(
    files: list[str], span: range, transform: Transform, held_out: np.ndarray, run: Run
) -> str:
    held_out = held_out[(held_out[:, 0] < span.stop) & (held_out[:, 1] > span.start)]
    frame = (transform.metric, transform.centre, transform.divisor)
    return f"{PREFIX}{LAYOUT_VERSION}-{digest(files, span, *frame, held_out, run.memory)}"


def write_segment(
    rows: TrainingRows,
    files: list[str],
    content: Survey | Partition,
    plan: Plan,
    run: Run,
    joined: bool = False,
) -> Segment:
    """Store a partition as it is, or regroup surveyed rows. The checksums come last."""
    name = segment_name(files, rows.span, rows.transform, rows.held_out, run)
    folder = run.workdir.folder(name, empty=True)
    if isinstance(content, Partition):
        parts = [StoredPart.write(folder / "all.part", content)]
    else:
        exact_copy = 0 if plan.itemsize == 4 else 8 * plan.width
        scratch = int(content.counts.sum() * (4.2 * plan.width + exact_copy + 12))
        scratch += 2 * TASKS_AT_ONCE * plan.partition_rows * plan.row_bytes
        run.progress.say(
            f"The rows do not fit in {format_size(run.memory)}; regrouping them into about "
            f"{format_size(scratch)} of scratch files in {run.workdir.root.parent}. That takes "
            "three passes, and choosing prototypes then takes some 15 to 40 more."
        )
        run.workdir.require_space(scratch)
        parts = regroup(rows, content, folder / "rows", rows.transform.metric, plan, run)
    run.check_inputs()
    segment = Segment(name, files, rows.span.start, rows.span.stop, plan.itemsize, joined, parts)
    if run.workdir.kept:
        with open(folder / MANIFEST, "w") as file:
            file.write(json.dumps(vars(segment) | {"parts": len(parts)}) + "\n")
            file.writelines(part.line() for part in parts)
        seal(folder, {Path(part.path).name: part.checksum for part in parts})
    return segment


def kept_segment(folder: Path, run: Run) -> Segment | None:
    """The segment in a folder, if all of it is as it was written. Finding that out reads it."""
    if not folder.is_dir():
        return None
    with run.progress.phase("checking the workdir"):
        if not is_intact(folder, min(run.threads.count, TASKS_AT_ONCE)):
            run.progress.say("The store in the workdir is unfinished or damaged; making it again.")
            return None
    with open(folder / MANIFEST) as file:
        fields = json.loads(file.readline())
        return Segment(**fields | {"parts": [StoredPart.from_line(line, folder) for line in file]})
