"""Partitions of rows that do not fit in memory.

If bounding boxes help, the rows are *regrouped*: sorted by region into partition files, so that a
query visits only the files near it. Otherwise they stay in the input and are read again for each
visit, and if they are wide their codes are written to disk once.
"""

import secrets
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pdd_stream.kernels import routing
from pdd_stream.kernels.coding import Codes
from pdd_stream.kernels.tree import Tree
from pdd_stream.runtime.cache import ArrayCache, ArrayFile
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.memory import format_size
from pdd_stream.runtime.parallel import Threads, slices
from pdd_stream.runtime.plan import Plan
from pdd_stream.runtime.run import MAX_STRIPES, TASKS_AT_ONCE, Run, blocks_of
from pdd_stream.search.layouts import (
    Layout,
    can_defer_scaling,
    can_quantize,
    lay_out,
    lay_out_unscaled,
    position_array,
)
from pdd_stream.search.partitioned import Part
from pdd_stream.search.quantize import (
    CodedRows,
    Frame,
    Quantizer,
    build_coded_tree,
    encode_rows,
    fit_principal_frame,
    principal_bytes,
    rotated_queries_pay,
)
from pdd_stream.search.rows import (
    CACHED_VALUES,
    RowSource,
    RowSummary,
    TrainingRows,
    read_joined,
    summarise_rows,
)
from pdd_stream.search.transform import Transform
from pdd_stream.search.trees import exact_rows, frozen

MAX_CELLS, CELLS_FOLDER = 1024, "cells"
LOCAL_STRIPES = 4 * TASKS_AT_ONCE
# Cells aim at this share of a partition, and get enough of the sample to stay below a whole one.
CELL_FILL, MIN_SAMPLE_PER_CELL = 0.8, 100
CODE_BYTES_PER_VALUE = 2.4
# The arrays of a tree that are saved with its codes.
CODED_TREE_ARRAYS = ("row_of", "norms", "boxes")


class StoredPart(Part):
    """A partition in a file, which is mapped for each visit."""

    def __init__(self, file: ArrayFile) -> None:
        self.file, self.size, self.box = file, file.metadata["size"], file.read(name="box")
        self._searched_length = file.layout(file.metadata["first_unsearched"])[2]

    def load(self, threads: Threads) -> Layout:
        arrays, metadata = self.file.map(), self.file.metadata
        positions = arrays.pop("positions")
        del arrays["box"]
        tree = Tree(metadata["metric"], self.size, metadata["scale"], 0.0, **arrays)
        return Layout(tree, positions if positions.ndim else int(positions))

    def cost(self, positions: bool = False) -> int:
        return self.file.length if positions else self._searched_length

    def prefetch(self) -> None:
        self.file.prefetch(self._searched_length)


def save_partition(cache: ArrayCache, name: str, layout: Layout) -> StoredPart:
    """Write a partition that has boxes to a file."""
    tree, positions = layout.tree, layout.positions
    has_rows = len(exact_rows(tree)) > 0
    if not has_rows and not isinstance(positions, int) and np.ptp(positions) < 2**31:
        # Without exact rows to look up, a row's number can just as well count positions.
        by_slot, positions = positions[tree.row_of], int(positions.min())
        tree = tree._replace(row_of=(by_slot - positions).astype(np.int32))
    arrays = {key: array for key, array in tree._asdict().items() if isinstance(array, np.ndarray)}
    # What few visits need comes last. A search needs `row_of` only to find the exact rows.
    arrays["row_of"] = arrays.pop("row_of")
    arrays |= {"positions": np.asarray(positions), "box": bounding_box(tree)}
    metadata = {
        "metric": tree.metric,
        "size": tree.size,
        "scale": tree.scale,
        "first_unsearched": "positions" if has_rows else "row_of",
    }
    return StoredPart(cache.save(name, arrays, metadata))


def bounding_box(tree: Tree) -> np.ndarray:
    """Return the corners (2, width) around all the points of a tree that has boxes."""
    rows = exact_rows(tree)
    if len(rows):
        return np.array([rows.min(axis=0), rows.max(axis=0)], np.float64)
    lows, highs = tree.boxes[-1]
    corners = np.array([lows.min(axis=1), highs.max(axis=1)], np.float64)
    return Transform("euclidean", *tree.scaling).apply(corners)


@dataclass(frozen=True)
class Cell:
    """The rows of one region, in the order of their positions, as `record`s in scratch files.

    Each task that scattered rows has a file of its own, and `sizes` counts their rows.
    """

    name: str
    folders: list[str]
    sizes: np.ndarray
    record: np.dtype

    @property
    def span(self) -> range:
        return range(self.sizes.sum())

    @property
    def row_bytes(self) -> int:
        return self.record.itemsize

    def read(self, span: range) -> tuple[np.ndarray, np.ndarray]:
        records, starts = np.empty(len(span), self.record), np.cumsum(self.sizes) - self.sizes
        for folder, start, size in zip(self.folders, starts, self.sizes, strict=True):
            first, last = max(start, span.start), min(start + size, span.stop)
            if first < last:
                place = records[first - span.start : last - span.start].view(np.uint8)
                with open(Path(folder, self.name), "rb") as file:
                    file.seek((first - start) * self.row_bytes)
                    if file.readinto(place.data) < len(place):
                        raise InputError(f"The scratch file {file.name} was cut short; run again.")
        points = np.empty(records["point"].shape, records["point"].dtype)
        # NumPy copies a row far faster as a single item than as its values.
        whole_row = f"V{points.shape[1] * points.itemsize}"
        points.view(whole_row)[:] = records["point"].view(whole_row)
        return points, records["position"].copy()

    def remove(self) -> None:
        for folder in self.folders:
            Path(folder, self.name).unlink(missing_ok=True)


def regroup(
    rows: TrainingRows, summary: RowSummary, cache: ArrayCache, plan: Plan, run: Run
) -> list[StoredPart]:
    """Sort rows by region into partition files in `cache`, with sequential passes only."""
    scaling = Transform()
    if plan.itemsize == 8 and can_defer_scaling(rows.transform, rows.table.dtype):
        rows, scaling = replace(rows, transform=scaling), rows.transform
    exact_copy = 8 * plan.width if plan.itemsize == 8 and scaling.is_identity else 0
    disk_bytes = int(summary.size * (4.2 * plan.width + exact_copy + 12))
    disk_bytes += 2 * TASKS_AT_ONCE * plan.partition_rows * plan.row_bytes
    run.progress.say(
        f"The rows do not fit in {format_size(run.memory)}; regrouping them into about "
        f"{format_size(disk_bytes)} of scratch files in {run.workdir.root.parent}."
    )
    run.workdir.require_space(disk_bytes)
    parts = _Regrouper(cache, rows.transform.metric, scaling, plan, run).regroup(
        rows, summary, "rows"
    )
    shutil.rmtree(cache.folder / CELLS_FOLDER, ignore_errors=True)
    return parts


@dataclass(frozen=True)
class _Regrouper:
    """A sample gives a tree of splits, whose leaves are the cells, and a pass scatters the rows.

    Each cell then becomes a partition, or is regrouped in turn if it is too large. Cells hold what
    their source gives, which `scaling` turns into points.
    """

    cache: ArrayCache
    metric: str
    scaling: Transform
    plan: Plan
    run: Run

    def regroup(self, source: RowSource, summary: RowSummary, name: str) -> list[StoredPart]:
        """Write the rows of `source` as partitions whose file names begin with `name`."""
        plan, run = self.plan, self.run
        cells = self._scatter(source, self._choose_splits(source, summary), name)
        parts: dict[str, list[StoredPart]] = {}
        small = [cell for cell in cells if 0 < len(cell.span) <= plan.partition_rows]
        with run.progress.phase("building partitions", len(small)) as reach:
            arguments = (self.cache, self.metric, self.scaling)
            calls = ((len(cell.span) * cell.row_bytes, (cell, *arguments)) for cell in small)
            for cell, part in zip(small, run.map(_build_cell, calls), strict=True):
                cell.remove()
                parts[cell.name] = [part]
                reach(len(parts))
        for cell in cells:
            if len(cell.span) > plan.partition_rows:
                summary = self._summarise(cell, len(cell.span))
                parts[cell.name] = self.regroup(cell, summary, cell.name)
                cell.remove()
        return [part for cell in cells for part in parts.get(cell.name, [])]

    def _summarise(self, source: RowSource, size: int) -> RowSummary:
        summary = summarise_for_regrouping(source, size, self.plan, self.run)
        return summary._replace(sample=self.scaling.apply(summary.sample))

    def _choose_splits(self, source: RowSource, summary: RowSummary) -> np.ndarray:
        plan, size = self.plan, summary.size
        wanted = min(int(np.ceil(size / (CELL_FILL * plan.partition_rows))), MAX_CELLS)
        enough = min(MIN_SAMPLE_PER_CELL * wanted, plan.sample_rows // 4, size // 4)
        if len(summary.sample) < enough:  # many of the rows were skipped or held out
            summary = self._summarise(source, size)
        cells = max(min(wanted, len(summary.sample) // MIN_SAMPLE_PER_CELL), 2)
        nodes: list[tuple[Any, ...]] = []
        _split_sample(summary, np.arange(len(summary.sample)), range(cells), nodes)
        return np.array(nodes, routing.NODE)

    def _scatter(self, source: RowSource, splits: np.ndarray, name: str) -> list[Cell]:
        plan, folder = self.plan, self.cache.folder / CELLS_FOLDER
        folder.mkdir(exist_ok=True)
        value = plan.dtype if self.scaling.is_identity else np.float32
        record = np.dtype([("position", np.int64), ("point", value, (plan.width,))])
        arguments = (source, plan.block_rows, self.scaling, splits, record, folder, name)
        # Each stripe makes a file for every cell, so only a cluster gains from many stripes.
        stripes = MAX_STRIPES if self.run.cluster else LOCAL_STRIPES
        scan = self.run.scan(
            "regrouping the rows", _scatter_stripe, *arguments, max_stripes=stripes
        )
        written = list(scan)
        folders, sizes = [own for own, _ in written], np.array([counts for _, counts in written])
        return [
            Cell(f"{name}-{number}", folders, own_sizes, record)
            for number, own_sizes in enumerate(sizes.T)
        ]


def summarise_for_regrouping(source: RowSource, size: int, plan: Plan, run: Run) -> RowSummary:
    """Count about `size` rows, and sample a thousand for each partition that they will fill."""
    sample_size = min(1000 * (size // plan.partition_rows + 4), plan.sample_rows, size)
    return summarise_rows(source, plan.block_rows, sample_size / size, run)


def _split_sample(
    summary: RowSummary, members: np.ndarray, cells: range, nodes: list[tuple[Any, ...]]
) -> int:
    """Share some sampled rows among `cells` by halving on the widest column; return the node."""
    node = len(nodes)
    nodes.append((np.inf, 0, 0, (node, node), cells.start))
    if len(cells) == 1:
        return node
    spaced = summary.sample[members[:: len(members) // 512 + 1]]
    column = int(np.abs(spaced - spaced.mean(axis=0)).sum(axis=0).argmax())
    # Members are in the order of their positions, and a stable sort keeps ties so.
    members = members[np.argsort(summary.sample[members, column], kind="stable")]
    half = len(cells) // 2
    cut = len(members) * half // len(cells)
    value, position = summary.sample[members[cut], column], summary.sample_positions[members[cut]]
    children = (
        _split_sample(summary, np.sort(members[:cut]), cells[:half], nodes),
        _split_sample(summary, np.sort(members[cut:]), cells[half:], nodes),
    )
    nodes[node] = (value, position, column, children, -1)
    return node


def _scatter_stripe(
    threads: Threads,
    source: RowSource,
    stripe: range,
    block_rows: int,
    scaling: Transform,
    splits: np.ndarray,
    record: np.dtype,
    parent: Path,
    name: str,
) -> tuple[str, np.ndarray]:
    """Append each row to its cell's file. Return the files' folder, and the rows in each file."""
    # The folder is new, so a task that is run twice cannot spoil the work of its first run.
    folder, sizes = parent / secrets.token_hex(8), np.zeros(len(splits) // 2 + 1, np.int64)
    folder.mkdir()
    for block in blocks_of(stripe, block_rows):
        threads.check()
        rows, positions = source.read(block)
        positions, cells = position_array(positions, len(rows)), np.empty(len(rows), np.int64)
        for part in slices(len(rows), CACHED_VALUES // (8 * rows.shape[1])):
            points = rows[part] if scaling.is_identity else scaling.apply(rows[part])
            routing.route(frozen(points), positions[part], frozen(splits), cells[part])
            del points
        counts = np.bincount(cells, minlength=len(sizes))
        ends, records = np.cumsum(counts) - counts, np.empty(len(rows), record)
        rows = rows.astype(record["point"].base, copy=False)
        # The kernel moves each cell's entry in `ends` from the start of its records to their end.
        routing.deal(frozen(_as_words(rows)), _as_words(positions), cells, ends, _as_words(records))
        for cell in np.flatnonzero(counts):
            with open(folder / f"{name}-{cell}", "ab") as file:
                file.write(records[ends[cell] - counts[cell] : ends[cell]].view(np.uint8).data)
        sizes += counts
        del rows, positions, cells, records  # before the next block is read
    return str(folder), sizes


def _as_words(array: np.ndarray) -> np.ndarray:
    """Return a view with each row or item as a line of 32-bit words."""
    return (array if array.ndim > 1 else array[:, None]).view(np.uint32)


def _build_cell(
    threads: Threads, cell: Cell, cache: ArrayCache, metric: str, scaling: Transform
) -> StoredPart:
    if scaling.is_identity:
        layout = lay_out(*cell.read(cell.span), metric, True, threads)
    else:
        layout = lay_out_unscaled(*cell.read(cell.span), scaling, threads)
    return save_partition(cache, f"{cell.name}.part", layout)


@dataclass(frozen=True, eq=False)
class InputPart(Part):
    """A range of the input, which is read and packed for a scan on each visit.

    Wide rows may have `codes` on disk, in a `frame` that all parts share but for its scale.
    Without them a visit encodes the rows as it reads them.
    """

    rows: TrainingRows
    span: range
    size: int
    plan: Plan
    codes: ArrayFile | None = None
    frame: Frame | None = None

    def load(self, threads: Threads) -> Layout:
        rows, plan = self.rows, self.plan
        if len(self.span) <= plan.block_rows:
            points, positions = rows.read(self.span)
        else:  # a block that is on its way in has to fit beside the part
            spans, block_rows = [(rows, self.span)], plan.block_rows // 4
            points, positions = read_joined(spans, self.size, plan.dtype, block_rows, threads)
        layout = lay_out(points, positions, rows.transform.metric, False, threads)
        if self.codes is None or self.frame is None:
            return layout
        arrays, frame = self.codes.map(), replace(self.frame, scale=self.codes.metadata)
        tree = build_coded_tree(layout.tree, frame, *map(arrays.pop, CODED_TREE_ARRAYS))
        coded = CodedRows(tree, Codes(**arrays), frame)
        return replace(layout, quantizer=Quantizer(layout.tree, coded))

    def cost(self, positions: bool = False) -> int:
        return len(self.span) * self.rows.row_bytes + (self.codes.length if self.codes else 0)

    def prefetch(self) -> None:
        if self.codes:
            self.codes.prefetch()


def split_input(rows: TrainingRows, summary: RowSummary, plan: Plan) -> list[InputPart]:
    """Cut the input into ranges. Those of wide rows are long, as each encodes the queries anew."""
    is_wide = can_quantize(rows.transform.metric, plan.partition_rows, plan.width)
    blocks = max(plan.partition_rows // plan.block_rows, 1) if is_wide else 1
    sizes = [int(summary.counts[some].sum()) for some in slices(len(summary.counts), blocks)]
    spans = zip(blocks_of(rows.span, blocks * plan.block_rows), sizes, strict=True)
    return [InputPart(rows, span, size, plan) for span, size in spans if size]


def add_codes(
    parts: list[InputPart], sample: np.ndarray, folder: str, plan: Plan, run: Run
) -> list[InputPart]:
    """Return the parts with codes in a `folder` of the workdir, if those would save time."""
    wide = [
        part for part in parts if can_quantize(part.rows.transform.metric, part.size, plan.width)
    ]
    if not wide or not rotated_queries_pay(wide[0].size, plan.width):
        return parts
    if principal_bytes(plan.width) > plan.share(2):
        return parts
    cache, files = ArrayCache(run.workdir.root / folder), []
    if run.workdir.kept:
        with run.progress.phase("checking the workdir"):
            files, _ = cache.reopen() or ([], None)
    files = files or _write_codes(wide, fit_principal_frame(sample), cache, plan, run)
    if not files:
        return parts
    # Mapped arrays are aligned as the kernels want them.
    arrays = files[0].map()
    frame = Frame(arrays["origin"], files[0].metadata, arrays["axes"])
    coded = {
        part.span: replace(part, codes=file, frame=frame)
        for part, file in zip(wide, files[1:], strict=True)
    }
    return [coded.get(part.span, part) for part in parts]


def _write_codes(
    parts: list[InputPart], frame: Frame, cache: ArrayCache, plan: Plan, run: Run
) -> list[ArrayFile]:
    """Write the frame and then each part's codes, if they prune and the disk has room."""
    disk_bytes = int(CODE_BYTES_PER_VALUE * plan.width * sum(part.size for part in parts))
    if frame.axes is None or 2 * disk_bytes > shutil.disk_usage(run.workdir.root).free:
        return []
    run.progress.say(
        f"The rows do not fit in {format_size(run.memory)}; writing an index of about "
        f"{format_size(disk_bytes)} to {run.workdir.root.parent}."
    )
    cache.clear()
    files = [cache.save("frame", {"origin": frame.origin, "axes": frame.axes}, frame.scale)]
    calls = (
        (part.cost(), (part, frame, cache, f"{number}.codes")) for number, part in enumerate(parts)
    )
    with run.progress.phase("indexing the rows", len(parts)) as reach:
        for file in run.map(_encode_part, calls):
            files.append(file)
            reach(len(files) - 1)
    run.check_inputs()
    cache.commit(files)
    return files


def _encode_part(
    threads: Threads, part: InputPart, frame: Frame, cache: ArrayCache, name: str
) -> ArrayFile:
    coded = encode_rows(part.load(threads).tree, frame, threads, part.plan.scratch_bytes)
    arrays = {key: getattr(coded.tree, key) for key in CODED_TREE_ARRAYS} | coded.codes._asdict()
    return cache.save(name, arrays, coded.frame.scale)
