"""A scratch file of Arrow batches that differ in their columns, read back under one schema."""

import json
import re
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from pdd_stream.runtime.errors import strict_json
from pdd_stream.tables.arrays import WINDOW
from pdd_stream.tables.values import unescape_formulas

# The metadata of a column that holds a text file's cells, whose type is yet to be found.
_CELLS = {b"pdd-stream": b"cells"}
# The types that cells may have, best first, each with the cells that Arrow would take but alter.
# Codes such as 007 are no numbers, nor are whole numbers that float64 may round.
_MISFITS = {
    pa.int64(): r"^(\+|-0|0.)",
    pa.float64(): r"^[-+]?(0\d+|\d{16,})$",
    pa.bool_(): r"^\d",
}


class CellTypes:
    """Finds the type of each column of text files from all its cells, chosen or not."""

    def __init__(self) -> None:
        self._possible: dict[str, list[pa.DataType]] = {}

    def learn(
        self, batch: pa.RecordBatch, text_ids: Collection[str], is_escaped: bool
    ) -> pa.RecordBatch:
        """Rule out the types that these cells do not fit, and return them marked as cells.

        The `text_ids` stay text. If `is_escaped`, the cells lose the apostrophes that we added.
        """
        columns = batch.columns
        for place, (name, cells) in enumerate(zip(batch.schema.names, columns, strict=True)):
            if cells.null_count < len(cells):
                possible = [] if name in text_ids else self._possible.get(name, _MISFITS)
                self._possible[name] = [kind for kind in possible if _fits(cells, kind)]
            if is_escaped and pc.any(pc.match_substring(cells, "'")).as_py():
                texts = [text and unescape_formulas(text) for text in cells.to_pylist()]
                columns[place] = pa.array(texts, cells.type)
        return pa.record_batch(columns, pa.schema(f.with_metadata(_CELLS) for f in batch.schema))

    def get(self, name: str) -> pa.DataType:
        """Return the best type for a column, which is null if it has had no value."""
        return next(iter(self._possible.get(name, [pa.null()])), pa.string())


def _fits(cells: pa.Array, kind: pa.DataType) -> bool:
    with suppress(pa.ArrowInvalid):
        cells.cast(kind)
        return not pc.any(pc.match_substring_regex(cells, _MISFITS[kind])).as_py()
    return False


class RowSpool:
    """Holds batches in memory while they are few, and then in a file in `folder()`."""

    def __init__(self, cell_types: CellTypes, folder: Callable[[], Path] | None = None) -> None:
        self.rows, self.cell_types = 0, cell_types
        self._file = SpooledTemporaryFile(WINDOW, dir=str(folder()) if folder else None)  # noqa: SIM115
        self._close = weakref.finalize(self, self._file.close)
        self._n_batches = 0
        # The types that each column has had, where None stands for the cells of a text file.
        self._types: dict[str, set[pa.DataType | None]] = {}
        self._last_schema = pa.schema([])
        # What pandas has noted about the frames that the rows came from.
        self._pandas_columns: dict[str, tuple[pa.DataType, Any]] = {}
        self._pandas_index: list[Any] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._close()

    def append(self, batch: pa.RecordBatch) -> None:
        if not batch.schema.equals(self._last_schema, check_metadata=True):
            self._note_columns(batch.schema)
        if len(batch):
            with pa.ipc.new_stream(self._file, batch.schema) as stream:
                stream.write_batch(batch)
            self.rows, self._n_batches = self.rows + len(batch), self._n_batches + 1

    def _note_columns(self, schema: pa.Schema) -> None:
        self._last_schema, noted = schema, schema.pandas_metadata or {}
        for field in schema:
            kind = None if field.metadata == _CELLS else field.type
            self._types.setdefault(field.name, set()).add(kind)
        for column in noted.get("columns", ()):
            name = column.get("field_name")
            # pandas cannot read back its own names for Arrow's types that have parameters.
            if re.search(r"[<(].*\[pyarrow]|binary\[\d", str(column.get("numpy_type"))):
                column["numpy_type"] = "object"
            if name in schema.names:
                self._pandas_columns.setdefault(name, (schema.field(name).type, column))
        index = [name for name in noted.get("index_columns", ()) if isinstance(name, str)]
        # A column is the index only if it is so in all the sources.
        self._pandas_index = index if self._pandas_index in (None, index) else []

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        self._file.seek(0)
        for _ in range(self._n_batches):
            yield from pa.ipc.open_stream(self._file)

    def find_schema(self, without: Collection[str] = (), keeps_spelling: bool = False) -> pa.Schema:
        """Return all the columns, each in a type that holds its values.

        With `keeps_spelling`, cells are text unless their type prints them as they were written.
        """
        names = [name for name in self._types if name not in without]
        choices = {name: self._list_types(name) for name in names}
        # What a conversion does to the values is only seen by trying it.
        doubtful = {name for name in names if len(self._types[name]) > 1}
        doubtful |= {name for name in names if keeps_spelling and None in self._types[name]}
        for batch in self if doubtful else ():
            for name in doubtful.intersection(batch.schema.names):
                is_spelt = keeps_spelling and batch.schema.field(name).metadata == _CELLS
                choices[name] = [k for k in choices[name] if _converts(batch[name], k, is_spelt)]
        found = {name: next(iter(kinds), pa.string()) for name, kinds in choices.items()}
        return pa.schema(found.items(), self._describe_for_pandas(found))

    def _list_types(self, name: str) -> list[pa.DataType]:
        """Return the types that a column may be given instead of text, best first."""
        kinds = {kind or self.cell_types.get(name) for kind in self._types[name]} - {pa.null()}
        # Short codes may not be enough for the categories of all batches together.
        coded = set(filter(types.is_dictionary, kinds))
        kinds -= coded
        kinds |= {pa.dictionary(pa.int32(), kind.value_type, kind.ordered) for kind in coded}
        if len(kinds) <= 1:
            return [*kinds] or [pa.null()]
        kinds = {kind.value_type if types.is_dictionary(kind) else kind for kind in kinds}
        # Values may have been through a format that lacks their type.
        if any(map(types.is_temporal, kinds)):
            kinds -= {pa.string(), pa.large_string()}
        if any(map(types.is_duration, kinds)):
            kinds.discard(pa.int64())
        if any(map(types.is_timestamp, kinds)):
            kinds.discard(pa.date32())
        if any(map(types.is_integer, kinds)):
            kinds.discard(pa.bool_())
        schemas = [pa.schema([(name, kind)]) for kind in kinds]
        with suppress(pa.ArrowException):
            return pa.unify_schemas(schemas, promote_options="permissive").types
        if all(types.is_timestamp(kind) and kind.tz for kind in kinds):
            return [pa.timestamp(unit, "UTC") for unit in ("us", "ns")]
        return []

    def _describe_for_pandas(self, found: dict[str, pa.DataType]) -> dict[str, str] | None:
        """Return the metadata by which pandas restores the index, and types such as Int64."""
        columns = {
            name: column
            for name, (kind, column) in self._pandas_columns.items()
            if found.get(name) == kind or (name in found and types.is_dictionary(found[name]))
        }
        index = [name for name in self._pandas_index or () if name in columns]
        noted = {"index_columns": index, "column_indexes": [], "columns": list(columns.values())}
        return {"pandas": json.dumps(noted)} if columns else None

    def read(self, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        """Yield an empty batch and then all others, under a schema from `find_schema`.

        A column that a batch lacks is null.
        """
        yield pa.record_batch([pa.nulls(0, kind) for kind in schema.types], schema)
        for batch in self:
            present = dict(zip(batch.schema.names, batch.columns, strict=True))
            columns = [
                convert(present[name], kind) if name in present else pa.nulls(len(batch), kind)
                for name, kind in zip(schema.names, schema.types, strict=True)
            ]
            yield pa.record_batch(columns, schema)


def _converts(column: pa.Array, kind: pa.DataType, is_spelt: bool) -> bool:
    """Whether a column can be converted and, if `is_spelt`, is then printed as it was written."""
    with suppress(pa.ArrowException):
        converted = convert(column, kind)
        return not is_spelt or converted.cast(column.type).equals(column)
    return False


def convert(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """Cast a column without altering a value. Anything can become text: lists do so as JSON."""
    if column.type == kind:
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), kind)
    if types.is_dictionary(column.type) and not types.is_dictionary(kind):
        column = column.dictionary_decode()
    if types.is_decimal(column.type) and types.is_floating(kind):
        column = column.cast(pa.string())  # the direct cast is not correctly rounded
    if kind != pa.string():
        return column.cast(kind)
    # Arrow would spell a duration as a number without its unit.
    if not (isinstance(column, pa.ExtensionArray) or types.is_duration(column.type)):
        with suppress(pa.ArrowException):
            return column.cast(kind)
    return pa.array(list(map(_spell, column.to_pylist())), kind)


def _spell(value: Any) -> str | None:
    if isinstance(value, list | dict):
        return strict_json(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return None if value is None else str(value)


def take_rows(batch: pa.RecordBatch, rows: np.ndarray) -> pa.RecordBatch:
    """Return some rows of a batch, in types that Arrow can take from, write and give to pandas."""
    if re.search("_view|run_end|union|values=extension", str(batch.schema.types)):
        columns = list(map(_simplify, batch.columns))
        fields = [f.with_type(c.type) for f, c in zip(batch.schema, columns, strict=True)]
        batch = pa.record_batch(columns, pa.schema(fields, batch.schema.metadata))
    return batch.take(rows)


def _simplify(column: pa.Array) -> pa.Array:
    kind = column.type
    if types.is_run_end_encoded(kind):
        return pc.run_end_decode(column)
    if types.is_dictionary(kind) and isinstance(kind.value_type, pa.BaseExtensionType):
        return column.dictionary_decode()
    return convert(column, pa.string() if types.is_union(kind) else _without_views(kind))


def _without_views(kind: pa.DataType) -> pa.DataType:
    """Return a type with plain text and bytes in place of views, which Polars uses."""
    if types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _without_views(kind.value_type), kind.ordered)
    if types.is_struct(kind):
        return pa.struct([field.with_type(_without_views(field.type)) for field in kind])
    if types.is_list(kind) or types.is_large_list(kind):
        return pa.large_list(_without_views(kind.value_type)) if "_view" in str(kind) else kind
    return {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}.get(kind, kind)
