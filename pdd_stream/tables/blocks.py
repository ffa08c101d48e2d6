"""Blocks of consecutive rows, and the positions by which rows are known."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, takewhile
from typing import Any, NamedTuple

import numpy as np

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.ids import join_ids

# The columns that travel beside the features and are never altered.
ID_ROLES = ("index", "group", "label", "by", "weights")
# All that a block may hold beside its values.
ALL_IDS = (*ID_ROLES, "categories")


class Block(NamedTuple):
    """Consecutive input rows, skipped and filtered ones included.

    Attributes:
        start: The position of the first row.
        values: The features, of shape (rows, features) and in C order. It may be a read-only view.
        usable: False for each row that is filtered out or skipped, or None if all rows are usable.
        index: Each row's value in the index column, or None if the table has none.
        group: Each row's value in the group column, likewise.
        label: Each row's value in the column of labels, when a model is evaluated.
        categories: The categories as text, of shape (rows, categories), when `fit` reads the table.
        by: Each row's class, when a table is made smaller class by class.
        weights: How many rows each row stands for, if a column of weights was named.
    """

    start: int
    values: np.ndarray
    usable: np.ndarray | None = None
    index: np.ndarray | None = None  # type: ignore[assignment]
    group: np.ndarray | None = None
    label: np.ndarray | None = None
    categories: np.ndarray | None = None
    by: np.ndarray | None = None
    weights: np.ndarray | None = None

    def picked(self, rows: Any) -> "Block":
        """Return the rows that a mask or an array of numbers picks, under the same `start`."""
        arrays: list[Any] = [None if array is None else array[rows] for array in self[1:]]
        return Block(self.start, *arrays)


def usable_mask(block: Block) -> np.ndarray:
    """Return a block's `usable` as an array, even if all its rows are usable."""
    return np.ones(len(block.values), bool) if block.usable is None else block.usable


def join_blocks(blocks: Sequence[Block]) -> Block:
    """Return the rows of several blocks as one."""
    if len(blocks) == 1:
        return blocks[0]
    _, values, masks, *id_columns = zip(*blocks, strict=True)
    usable = None
    if any(mask is not None for mask in masks):
        usable = np.concatenate(list(map(usable_mask, blocks)))
    ids = [None if pieces[0] is None else join_ids(pieces) for pieces in id_columns]
    return Block(blocks[0].start, np.concatenate(values), usable, *ids)


class Extents:
    """Where each shard of a table starts, as far as is known; a pass fills in the rest."""

    def __init__(self, paths: list[str | None], sizes: Sequence[Any]) -> None:
        self.paths = paths
        self.starts = [0, *accumulate(takewhile(lambda size: size is not None, sizes))]

    @property
    def total(self) -> int | None:
        return self.starts[-1] if len(self.starts) > len(self.paths) else None

    def set_end(self, number: int, position: int) -> None:
        self.starts[number + 1 : number + 2] = [position]

    def locate(self, position: int) -> tuple[str | None, int]:
        number = self._find_shard(position)
        path = self.paths[number]
        return path, position if path is None else position - self.starts[number]

    def cut(self, start: int, stop: int) -> Iterator[tuple[int, range]]:
        """Yield the number of each shard that a range touches, and the range within that shard."""
        for number in range(self._find_shard(start), self._find_shard(max(start, stop - 1)) + 1):
            first, end = self.starts[number : number + 2]
            yield number, range(max(start, first) - first, min(stop, end) - first)

    def _find_shard(self, position: int) -> int:
        return min(bisect_right(self.starts, position), len(self.paths)) - 1


def check_positions(positions: Any, rows: int | None) -> np.ndarray:
    """Return positions as a flat int64 array, refusing any that is not a row of the input."""
    flat = np.asarray(positions).ravel()
    if flat.size and flat.dtype.kind not in "iu":
        raise InputError(f"Positions must be whole numbers, not {flat.dtype}.")
    if flat.size and (flat.min() < 0 or (rows is not None and flat.max() >= rows)):
        outside = flat.min() if flat.min() < 0 else flat.max()
        size = "" if rows is None else f", which has {rows:,} rows"
        raise InputError(f"Position {outside} is not in the input{size}; positions count from 0.")
    return flat.astype(np.int64, copy=False)
