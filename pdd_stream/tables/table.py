"""The table: parts strung together, with one count of positions across them."""

import copy
import hashlib
import secrets
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pdd_stream.runtime.budget import require_memory
from pdd_stream.runtime.errors import InputError, whole_number
from pdd_stream.tables.arrays import WINDOW
from pdd_stream.tables.columns import order_like
from pdd_stream.tables.options import Options
from pdd_stream.tables.parts import Part, Rows, share_index_type
from pdd_stream.tables.positions import Layout, checked_positions
from pdd_stream.tables.stamps import ContentHash
from pdd_stream.tables.values import finite_rows

# What a reader may hold when the caller names no limit.
READER_MEMORY = 256 * 10**6


class Block(NamedTuple):
    """Consecutive input rows, skipped and filtered ones included."""

    start: int
    # (rows, width), native, C-ordered and aligned; perhaps a read-only view.
    values: np.ndarray
    # False for rows filtered out or skipped as missing; None if all are usable.
    usable: np.ndarray | None
    index: np.ndarray | None  # type: ignore[assignment]


class Table:
    """Rows of numbers from any source, read in blocks. Made by `open_table`.

    `shape`, `feature_names`, `locate` and `iter_chunks` are public; the rest serves the library.
    """

    def __init__(self, parts: list[Part], options: Options, mask: np.ndarray | None = None) -> None:
        self.options, self._mask = options, mask
        self.stamps = list({stamp: None for part in parts for stamp in part.stamps})
        self.notes = list({note: None for part in parts for note in part.notes})
        # An empty shard often has no columns to speak of.
        parts = [part for part in parts if part.rows != 0] or parts[:1]
        first = next((part for part in parts if part.names), parts[0])
        self.width, self.feature_names = first.width, first.names
        self.dtype, self.index_name = first.dtype, first.index_name
        if len(parts) > 1:
            parts = [part.like(first.names, first.width, first.source.label) for part in parts]
            self.dtype = np.result_type(*{part.dtype for part in parts})
            share_index_type(parts)
        self.parts = parts
        self.layout = Layout([part.source.path for part in parts], [part.rows for part in parts])
        # Where positions came from; a spool keeps those of its original.
        self.origins = self.layout
        self.one_shot = first.one_shot
        self.seekable = all(part.seekable for part in parts)
        self.portable = mask is None and all(part.portable for part in parts)
        self.least_memory = max(part.least_memory for part in parts)
        self.resident_bytes = 0
        self.tokens: list[str] | None = None
        if self.known_rows is not None:
            self._check_mask(self.known_rows, whole=True)

    def __repr__(self) -> str:
        rows = "?" if self.known_rows is None else f"{self.known_rows:,}"
        return f"<Table of {rows} rows and {self.width:,} {self.dtype} columns>"

    @property
    def shape(self) -> tuple[int | None, int]:
        """(input rows, features). A CSV file is read to count; an unread iterator gives None."""
        if self.known_rows is None and not self.one_shot:
            for _ in self._pass(self.block_rows(), None):
                pass
        return self.known_rows, self.width

    def locate(self, positions: Any) -> Any:
        """Return (file, row in that file) for a position, or a list of them for several.

        Rows count from 0 and leave out a header. The file is None for data in memory.
        """
        rows = self.shape[0]
        found = [self.origins.locate(one) for one in checked_positions(positions, rows).tolist()]
        return found if np.ndim(positions) else found[0]

    def iter_chunks(self, rows: int = 65_536) -> Iterator[np.ndarray]:
        """Yield every input row in order, at most `rows` at a time; missing values are NaN."""
        return (found.values for _, found in self._pass(whole_number("rows", rows), None))

    @property
    def known_rows(self) -> int | None:
        return self.layout.total

    @property
    def paths(self) -> list[str]:
        return [stamp.path for stamp in self.stamps]

    def block_rows(self, size: int = WINDOW) -> int:
        """Return how many rows take about `size` bytes as float64."""
        return max(1, size // (8 * self.width + 8))

    def blocks(self, rows: int, memory: int | None = None) -> Iterator[Block]:
        """Yield checked blocks of at most `rows` rows, holding `memory` bytes beside them."""
        self._check_memory(memory)
        return (self._checked(start, found) for start, found in self._pass(rows, memory))

    def read(self, start: int, stop: int) -> Block:
        """Return exactly these positions of a seekable table."""
        if not (self.seekable and 0 <= start <= stop <= (self.known_rows or 0)):
            raise IndexError(f"cannot read rows {start} to {stop} of {self!r}")
        if not self.known_rows:
            values, index = self.take([])
            return Block(0, values, None, index)
        found = [
            self.parts[number].read(low, high, self.dtype)
            for number, low, high in self.layout.spans(start, stop)
        ]
        return self._checked(start, found[0] if len(found) == 1 else _joined(found))

    def take(self, positions: Any, memory: int | None = None) -> tuple[np.ndarray, Any]:
        """Return the values and the index (or None) at `positions`, in the order given."""
        self._check_memory(memory)
        positions = checked_positions(positions, self.known_rows)
        order = np.argsort(positions, kind="stable")
        values, labels, done = np.empty((len(order), self.width), self.dtype), [], 0
        for found, index in self._gathered(positions[order], memory):
            values = values.astype(found.dtype, copy=False)
            values[order[done : done + len(found)]] = found
            labels.append(index)
            done += len(found)
        checked_positions(positions, self.known_rows)
        if self.index_name is None:
            return values, None
        if not labels:
            pick = self.parts[0].index
            return values, np.empty(0, pick[0].dtype if pick else None)
        return values, np.concatenate(labels)[np.argsort(order)]

    def spool(self, folder: Callable[[], Path], memory: int, to_disk: bool = False) -> "Table":
        """Read once into a seekable copy, kept in memory while it fits `memory // 2`."""
        from pdd_stream.tables.spooling import spool

        return spool(self, folder, memory, to_disk)

    def fingerprint(self) -> list[str]:
        """Return tokens that change whenever the rows could."""
        if self.tokens is not None:
            return list(self.tokens)
        if self.one_shot:
            return [f"unread iterator {secrets.token_hex(16)}"]
        if not self.on_disk:
            content = self.content_hash()
            for block in self.blocks(self.block_rows(), max(self.least_memory, 4 * WINDOW)):
                content.add(*block)
            return content.tokens()
        # One token for each file, independent of the others, so that a store can grow by files.
        tokens, masked = [], self._mask is not None and self.shape[0]
        for number, part in enumerate(self.parts):
            how = (self.options, self.feature_names, part.source.dataset, list(part.stamps))
            reading = hashlib.sha256(repr(how).encode())
            if masked and self._mask is not None:
                own = self._mask[self.layout.starts[number] : self.layout.starts[number + 1]]
                reading.update(b"" if own.all() else np.packbits(own).data)
            tokens.append(f"{part.stamps[0].path}:{reading.hexdigest()[:32]}")
        return tokens

    def content_hash(self) -> ContentHash:
        return ContentHash((self.width, self.dtype.str, self.feature_names, self.index_name))

    @property
    def on_disk(self) -> bool:
        """Whether the files' stamps tell if the rows changed."""
        return not self.one_shot and all(part.stamps for part in self.parts)

    def check_unchanged(self) -> None:
        for stamp in self.stamps:
            stamp.check()

    def matched(self, names: Sequence[str] | None, width: int) -> "Table":
        """Return the table with a model's columns, by name if both sides have names."""
        table = self
        # An empty file or iterator may not know its columns; an empty array does.
        if self.known_rows == 0 and (self.width == 0 or self.stamps):
            table = copy.copy(self)
            table.width, table.feature_names = width, list(names) if names else None
        elif self.width != width or (names and self.feature_names not in (None, list(names))):
            lead = next((part for part in self.parts if part.names), self.parts[0])
            label = lead.source.label
            order = order_like(self.feature_names, self.width, label, names, width, "the model")
            table = copy.copy(self)
            table.parts = [part.reordered(order) for part in self.parts]
            table.feature_names = list(names or ())
            table.tokens = self.tokens and [*self.tokens, repr(table.feature_names)]
        return table

    def describe_row(self, position: int) -> str:
        path, row = self.origins.locate(int(position))
        return f"row {row}" if path is None else f"row {row} of {path}"

    def _check_memory(self, memory: int | None) -> None:
        if memory is not None and memory < self.least_memory:
            source = max(self.parts, key=lambda part: part.least_memory).source
            require_memory(memory, self.least_memory, f"decoding a chunk of {source.label}")

    def _check_mask(self, rows: int, whole: bool) -> None:
        size = rows if self._mask is None else len(self._mask)
        if size < rows or (whole and size > rows):
            raise InputError(
                f"The where mask has {size:,} values but the input has "
                f"{'' if whole else 'at least '}{rows:,} rows; give one for each row."
            )

    def _pass(self, rows: int, memory: int | None) -> Iterator[tuple[int, Rows]]:
        memory = max(READER_MEMORY, 2 * self.least_memory) if memory is None else memory
        self.check_unchanged()
        start = 0
        for number, part in enumerate(self.parts):
            try:
                for found in part.stream(rows, memory, self.dtype):
                    self.dtype = found.values.dtype
                    yield start, found
                    start += len(found.values)
                    del found  # a mapped window is released before the next is made
            except InputError:
                self.check_unchanged()  # the likelier cause of whatever went wrong
                raise
            self.layout.ends_at(number, start)
        self.check_unchanged()
        self._check_mask(start, whole=True)

    def _checked(self, start: int, found: Rows) -> Block:
        values, usable, index = found
        if self._mask is not None:
            self._check_mask(start + len(values), whole=False)
            mask = self._mask[start : start + len(values)]
            usable = mask if usable is None else usable & mask
        finite = finite_rows(values)
        if finite is not None and self.options.missing == "skip":
            usable = finite if usable is None else usable & finite
        elif finite is not None:
            bad = ~finite if usable is None else usable & ~finite
            if bad.any():
                row = int(bad.argmax())
                column = int(np.isfinite(values[row]).argmin())
                fault = "a missing value (NaN)" if np.isnan(values[row, column]) else "infinity"
                name = self.feature_names[column] if self.feature_names else column
                raise InputError(
                    f"There is {fault} in column {name!r}, {self.describe_row(start + row)}; "
                    "repair it, exclude the column, or set missing to 'skip' to drop such rows."
                )
        return Block(start, values, None if usable is None or usable.all() else usable, index)

    def _gathered(self, ascending: np.ndarray, memory: int | None) -> Iterator[tuple[Any, Any]]:
        step = self.block_rows()
        if not len(ascending):
            return
        if self.seekable:
            for part, first in zip(self.parts, self.layout.starts, strict=False):
                low, high = np.searchsorted(ascending, [first, first + (part.rows or 0)])
                for at in range(low, high, step):
                    found = part.gather(ascending[at : min(at + step, high)] - first, self.dtype)
                    yield found.values, found.index
            return
        for start, found in self._pass(step, memory):
            low, high = np.searchsorted(ascending, [start, start + len(found.values)])
            if low < high:
                rows = ascending[low:high] - start
                yield found.values[rows], None if found.index is None else found.index[rows]
            if high == len(ascending):
                return self.check_unchanged()


def _joined(found: list[Rows]) -> Rows:
    keeps = [one.keep for one in found if one.keep is not None]
    labels = [one.index for one in found if one.index is not None]
    return Rows(
        np.concatenate([one.values for one in found]),
        np.concatenate(keeps) if keeps else None,
        np.concatenate(labels) if labels else None,
    )
