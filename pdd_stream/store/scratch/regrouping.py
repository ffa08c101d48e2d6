"""Regrouping rows by region into partition files, in sequential passes.

A sample gives a tree of splits. One pass counts the rows of each cell, so that its file can be
reserved and every task knows where to write; the next scatters them. Each cell then becomes a
partition, or is regrouped in turn if it is too large.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pdd_stream.kernels import routing
from pdd_stream.runtime.disk.files import reserve
from pdd_stream.runtime.run import Run
from pdd_stream.runtime.threads import Threads
from pdd_stream.store.partition import build_partition, frozen
from pdd_stream.store.parts import StoredPart
from pdd_stream.store.plan import Plan
from pdd_stream.store.rows import RowSource, Survey, listed, read_blocks, survey

MOST_CELLS = 1024
# Cells aim at this share of a partition, and get enough of the sample to stay below a whole one.
FILL, LEAST_SAMPLE_PER_CELL = 0.8, 100


@dataclass(frozen=True)
class Cell:
    """A scratch file of rows with their positions, in the order of those."""

    path: Path
    span: range
    record: np.dtype

    @property
    def row_bytes(self) -> int:
        return self.record.itemsize

    def read(self, span: range) -> tuple[np.ndarray, np.ndarray]:
        records = np.fromfile(self.path, self.record, len(span), offset=span.start * self.row_bytes)
        points = np.empty(records["point"].shape, records["point"].dtype)
        _whole_rows(points)[:] = _whole_rows(records["point"])
        return points, records["position"].copy()


def regroup(
    source: RowSource, found: Survey, stem: Path, metric: str, plan: Plan, run: Run
) -> list[StoredPart]:
    """Write the rows of `source` as partitions whose file names begin with `stem`."""
    size = int(found.counts.sum())
    wanted = min(int(np.ceil(size / (FILL * plan.partition_rows))), MOST_CELLS)
    if len(found.sample) < min(LEAST_SAMPLE_PER_CELL * wanted, plan.sample_rows // 4, size // 4):
        found = survey(source, plan.block_rows, sample_rate(size, plan), run)
    count = max(min(wanted, len(found.sample) // LEAST_SAMPLE_PER_CELL), 2)
    cells = _scatter(source, _choose_splits(found, count), stem, plan, run)
    del found

    parts: dict[Path, list[StoredPart]] = {}
    small = [cell for cell in cells if 0 < len(cell.span) <= plan.partition_rows]
    with run.progress.phase("building partitions", len(small)) as reach:
        calls = ((len(cell.span) * cell.row_bytes, (cell, metric)) for cell in small)
        for cell, part in zip(small, run.map(_build, calls), strict=True):
            cell.path.unlink()
            parts[cell.path] = [part]
            reach(len(parts))
    for cell in cells:
        if len(cell.span) > plan.partition_rows:
            rate = sample_rate(len(cell.span), plan)
            inside = survey(cell, plan.block_rows, rate, run)
            parts[cell.path] = regroup(cell, inside, cell.path.with_suffix(""), metric, plan, run)
        cell.path.unlink(missing_ok=True)
    return [part for cell in cells for part in parts.get(cell.path, [])]


def sample_rate(size: int, plan: Plan) -> float:
    """The share of `size` rows that a survey should sample for `regroup`."""
    return min(1000 * (size // plan.partition_rows + 4), plan.sample_rows, size) / size


def _choose_splits(found: Survey, cells: int) -> np.ndarray:
    """Halve the sample along its widest column, again and again."""
    splits: list[tuple[Any, ...]] = []
    _split(found, np.arange(len(found.sample)), 0, cells, splits)
    return np.array(splits, routing.NODE)


# A nested function that called itself would hold on to the sample until a garbage collection.
def _split(
    found: Survey, members: np.ndarray, first: int, count: int, splits: list[tuple[Any, ...]]
) -> int:
    node = len(splits)
    splits.append((np.inf, 0, 0, (node, node), first))
    if count == 1:
        return node
    glance = found.sample[members[:: len(members) // 512 + 1]]
    column = int(np.abs(glance - glance.mean(axis=0)).sum(axis=0).argmax())
    # Members are in the order of their positions, and a stable sort keeps ties so.
    members = members[np.argsort(found.sample[members, column], kind="stable")]
    left, cut = count // 2, len(members) * (count // 2) // count
    value, position = found.sample[members[cut], column], found.sample_positions[members[cut]]
    children = (
        _split(found, np.sort(members[:cut]), first, left, splits),
        _split(found, np.sort(members[cut:]), first + left, count - left, splits),
    )
    splits[node] = (value, position, column, children, -1)
    return node


def _scatter(source: RowSource, splits: np.ndarray, stem: Path, plan: Plan, run: Run) -> list[Cell]:
    record = np.dtype([("position", np.int64), ("point", f"f{plan.itemsize}", (plan.width,))])
    starts = [np.zeros(len(splits) // 2 + 1, np.int64)]
    for counts in run.scan("regrouping the rows", _count_stripe, source, plan.block_rows, splits):
        starts.append(starts[-1] + counts)
    cells = [
        Cell(stem.with_name(f"{stem.name}-{number}.cell"), range(size), record)
        for number, size in enumerate(starts[-1])
    ]
    for cell in cells:
        reserve(cell.path, len(cell.span) * record.itemsize)
    arguments = (source, plan.block_rows, splits, cells)
    for _ in run.scan("regrouping the rows", _scatter_stripe, *arguments, each=starts):
        pass
    return cells


def _routed(
    threads: Threads, source: RowSource, stripe: range, rows: int, splits: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    for points, where in read_blocks(threads, source, stripe, rows):
        positions, cells = listed(where, len(points)), np.empty(len(points), np.int64)
        routing.route(frozen(points), positions, frozen(splits), cells)
        yield points, positions, cells
        del points, where, positions, cells


def _count_stripe(
    threads: Threads, source: RowSource, stripe: range, rows: int, splits: np.ndarray
) -> np.ndarray:
    counts = np.zeros(len(splits) // 2 + 1, np.int64)
    for _, _, cells in _routed(threads, source, stripe, rows, splits):
        counts += np.bincount(cells, minlength=len(counts))
    return counts


def _scatter_stripe(
    threads: Threads,
    source: RowSource,
    stripe: range,
    rows: int,
    splits: np.ndarray,
    cells: list[Cell],
    starts: np.ndarray,
) -> None:
    record, written = cells[0].record, starts.copy()
    for points, positions, numbers in _routed(threads, source, stripe, rows, splits):
        counts = np.bincount(numbers, minlength=len(cells))
        ends, records = np.cumsum(counts) - counts, np.empty(len(points), record)
        points = points.astype(record["point"].base, copy=False)
        routing.deal(frozen(_words(points)), _words(positions), numbers, ends, _words(records))
        for number in np.flatnonzero(counts):
            with open(cells[number].path, "r+b") as file:
                file.seek(written[number] * record.itemsize)
                file.write(
                    records[ends[number] - counts[number] : ends[number]].view(np.uint8).data
                )
        written += counts
        del points, positions, numbers, records  # before the next block is read


def _words(array: np.ndarray) -> np.ndarray:
    """A view with each row or item as a line of 32-bit words."""
    return (array if array.ndim > 1 else array[:, None]).view(np.uint32)


def _whole_rows(points: np.ndarray) -> np.ndarray:
    """A view with each row as one item, which NumPy copies far faster than its values."""
    return points.view(f"V{points.shape[1] * points.itemsize}")


def _build(threads: Threads, cell: Cell, metric: str) -> StoredPart:
    points, positions = cell.read(cell.span)
    partition = build_partition(points, positions, metric, True, threads)
    return StoredPart.write(cell.path.with_suffix(".part"), partition)
