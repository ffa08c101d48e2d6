"""Blocks: consecutive rows of features, with the side columns that travel beside them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pdd_stream.tables.ids import joined_ids

SIDES = ("index", "group", "label")
# All that a block may hold beside its values.
BESIDE = (*SIDES, "categories")


class Block(NamedTuple):
    """Consecutive input rows, skipped and filtered ones included."""

    start: int
    # (rows, width), native, C-ordered and aligned; perhaps a read-only view.
    values: np.ndarray
    # False for rows filtered out or skipped as missing; None if all are usable.
    usable: np.ndarray | None
    index: np.ndarray | None  # type: ignore[assignment]
    group: np.ndarray | None = None
    label: np.ndarray | None = None
    # (rows, categories) of `STRINGS`, with "" for a blank.
    categories: np.ndarray | None = None

    def picked(self, rows: Any) -> "Block":
        """Return the rows that a mask or an array of numbers picks, under the same `start`."""
        arrays: list[Any] = [None if one is None else one[rows] for one in self[1:]]
        return Block(self.start, *arrays)


def joined(blocks: Sequence[Block]) -> Block:
    """Return the rows of several blocks as one."""
    if len(blocks) == 1:
        return blocks[0]
    _, values, usable, *others = zip(*blocks, strict=True)
    masks = [np.ones(len(b.values), bool) if b.usable is None else b.usable for b in blocks]
    mask = None if all(one is None for one in usable) else np.concatenate(masks)
    sides = [None if pieces[0] is None else joined_ids(pieces) for pieces in others]
    return Block(blocks[0].start, np.concatenate(values), mask, *sides)
