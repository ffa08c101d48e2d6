"""Delimited text as a source: what its columns hold, and reading those that are used."""

import copy
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.tables.arrays import WINDOW
from pdd_stream.tables.readers import csv_cells
from pdd_stream.tables.readers.arrow import name_original
from pdd_stream.tables.readers.csv_cells import ID_TYPES, fits, matches
from pdd_stream.tables.readers.csv_layout import TextLayout, is_comment
from pdd_stream.tables.readers.csv_parsing import (
    BLOCK,
    MAX_LINE,
    Records,
    Text,
    encoding_error,
    skip_lines,
)
from pdd_stream.tables.source import SAMPLE, TEXT, Batch, Field, Pick, Role, Source
from pdd_stream.tables.spec import ReadSpec
from pdd_stream.tables.values import STRAY_QUOTE, UNREADABLE, is_number, is_word

# The most bytes that a character takes on its way to becoming a number.
BYTES_PER_CHARACTER = 64
# A column's type is that of most of its first values, once there are this many.
MIN_VALUES = 10
_is_summary = re.compile(r"(?i)((grand |sub)?totals?|sum|mean|average):?").fullmatch

Converter = Callable[[pa.Array], np.ndarray]


class CsvSource(Source):
    """Lines of cells. Each pass parses the text again, and converts only the fields asked for.

    With `is_padded`, the lines may end in any number of empty cells that are no columns.
    """

    is_untyped = True
    # The bytes that are held beside a block.
    held_bytes = 8 * WINDOW
    # The lines that came before `text`, if that is a later part of a pipe.
    lines_before = 0

    def __init__(self, path: str, options: ReadSpec, text: Text, is_padded: bool = False) -> None:
        super().__init__("CSV file", [], 0)
        self.path, self.text = path, text
        self.layout = TextLayout(text, path, options)
        self.notes, self._fillers = self.layout.notes, options.filler_words
        if UNREADABLE in "".join(self.layout.names or ()):
            self.garbled = str(encoding_error(path, options.encoding or "UTF-8"))
        # For each field, the places of its columns in a line.
        self._places: dict[Field, list[int]] = {}
        # The fields that are read as something else than features or text, and those among the
        # features in which a word is no error.
        self._converters: dict[Field, Converter] = {}
        self._tolerant: set[Field] = set()
        self._id_fields: dict[int, Field] = {}
        self._has_warned = False
        # The place from which on all columns are text. Finding the fields needs a first guess.
        self._text_start = self.layout.numeric.max(initial=-1) + 1
        self._add_fields(options, is_padded)
        numeric = [self._places[field][-1] for field in self.fields if field.numeric]
        self._text_start = max(numeric, default=-1) + 1
        if self.rows == 0:
            self.layout.notes.append(f"{path} has no rows.")

    def continued(self, text: Text, lines_before: int) -> "CsvSource":
        """Return a source of further lines, which have the layout and the columns of this one."""
        later = copy.copy(self)
        later.text, later.lines_before, later.rows, later.notes = text, lines_before, None, []
        later._places = {field: self._places[field] for field in self.fields}
        later._converters, later._tolerant, later._id_fields, later.memo = {}, set(), {}, {}
        return later

    def _add_fields(self, options: ReadSpec, is_padded: bool) -> None:
        """Give each column the type of most of its first values, however far down they lie."""
        names, width = self.layout.names, self.layout.width
        known_width = options.like.file_width if options.like and not names else None
        # Without a name or a value, a column comes of a delimiter at the edge of each line.
        is_named = np.array(list(map(bool, names))) if names else np.arange(width) < width - 1
        is_real = is_named | (known_width == width)
        balance, seen, has_text = self._count_values(is_real | is_padded)
        is_real |= has_text
        if is_padded and not names:
            is_real[max(np.flatnonzero(has_text).max(initial=-1) + 1, known_width or 0) :] = False

        known_numbers = {name for name, role in options.known_roles.items() if role is Role.NUMBER}
        known_numbers -= set(options.like.blank if options.like else ())

        def find_run(place: int) -> tuple[bool, int]:
            """Adjacent numbers make one field, since each field has its cost in every block."""
            is_numeric = balance[place] >= 0 or self._name(place) in known_numbers
            joins = is_numeric and seen[place] and (is_named[place] or not names)
            return is_numeric, -1 if joins else place

        for (is_numeric, _), run in groupby(range(width), find_run):
            places = list(run)
            if is_real[places[0]]:
                own_names = names and [names[place] or f"column{place}" for place in places]
                field = Field(own_names, len(places), np.dtype(float) if is_numeric else TEXT)
                field.blank = not seen[places[0]]
                if names and places[0] == 0 and not is_named[0]:
                    field.hint = Role.ROW_NUMBER  # as pandas and R write them
                self._places[field] = places
        self.fields = list(self._places)

    def _count_values(self, followed: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each column's numbers less its words, their total, and whether it has text.

        Reading goes on until each `followed` or filled column has `MIN_VALUES` values.
        """
        width = self.layout.width
        balance, seen, has_text = np.zeros(width, int), np.zeros(width, int), np.zeros(width, bool)
        unknown = np.arange(width)
        for records in self._read_rows():
            cells, self.rows = records.columns(unknown), None
            kinds = csv_cells.classify(cells, self._fillers).reshape(-1, len(unknown))
            has_text[unknown] |= np.reshape(pc.binary_length(cells), kinds.shape).any(axis=0)
            balance[unknown] += kinds.sum(axis=0)
            seen[unknown] += np.count_nonzero(kinds, axis=0)
            unknown = np.flatnonzero((seen < MIN_VALUES) & (followed | has_text))
            if not len(unknown):
                break
        return balance, seen, has_text

    def _name(self, place: int) -> str | int:
        return self.layout.names[place] if self.layout.names else int(place)

    def guesses(self) -> dict[str, Any]:
        layout = self.layout
        return {
            "delimiter": layout.dialect.delimiter,
            "decimal": layout.decimal,
            "header": bool(layout.names),
        }

    def as_ids(self, picks: Sequence[Pick]) -> list[Pick]:
        places = [self._places[field][number] for field, number in picks]
        for place, dtype in self._find_id_types(set(places) - set(self._id_fields)).items():
            field = Field([str(self._name(place))], 1, TEXT if dtype is None else dtype)
            field.blank = dtype is None
            self._places[field], self._id_fields[place] = [place], field
            if field.numeric:
                self._converters[field] = partial(csv_cells.to_ids, dtype=field.dtype)
        return [(self._id_fields[place], 0) for place in places]

    def _find_id_types(self, places: set[int]) -> dict[int, np.dtype | None]:
        """Return for each column the best type that alters no cell, or None if all are empty."""
        found: dict[int, np.dtype | None] = {
            place: ID_TYPES[0] for place in places if self.rows != 0 and self._is_integer(place)
        }
        candidates = {place: list(ID_TYPES) for place in places - set(found)}
        found |= dict.fromkeys(candidates)
        for records in self._read_rows(2 * BLOCK) if candidates else ():
            for place, dtypes in list(candidates.items()):
                cells = records.columns(place)
                dtypes[:] = [
                    dtype for dtype in dtypes if fits(partial(csv_cells.to_ids, dtype=dtype), cells)
                ]
                if pc.max(pc.binary_length(cells)).as_py():
                    found[place] = dtypes[0] if dtypes else TEXT
                if not dtypes:
                    del candidates[place]
            if not candidates:
                break
        return found

    def _is_integer(self, place: int) -> bool:
        """Whether every line has a plain integer here, which needs no parsing to see."""
        dialect = self.layout.dialect
        if dialect.aligned or dialect.escape or not dialect.delimiter or place > 100:
            return False
        mark = re.escape(dialect.delimiter)
        before = rf"([^{mark}{dialect.quote}\n]*{mark}){{{place}}}"
        lines = rf"^({before}(0|-?[1-9]\d{{0,17}})({mark}.*)?\n+)*$"
        pieces = self._read_body(2 * BLOCK, MAX_LINE)
        return all(matches(pa.array([piece]), lines)[0] for piece in pieces)

    def as_bytes(self, pick: Pick) -> Pick:
        if pick[0].dtype != TEXT:
            return pick
        field, _ = self.narrowed(pick[0], [pick[1]])
        self._converters[field] = csv_cells.to_bytes
        return field, 0

    def narrowed(self, field: Field, numbers: list[int]) -> tuple[Field, list[int]]:
        narrow = replace(field, names=None, width=len(numbers))
        self._places[narrow] = [self._places[field][number] for number in numbers]
        return narrow, list(range(len(numbers)))

    def tolerating_words(self, field: Field) -> Field:
        tolerant, _ = self.narrowed(field, list(range(field.width)))
        self._tolerant.add(tolerant)
        return tolerant

    def sample(self, field: Field) -> list[str]:
        places = self._places[field]
        cells = (cell for rows in self._read_rows() for cell in rows.columns(places).tolist())
        return list(islice(cells, SAMPLE))

    def access(self, fields: Sequence[Field]) -> str:
        layout = self.layout
        marks = "runs of spaces" if layout.dialect.aligned else repr(layout.dialect.delimiter)
        commas = " and with decimal commas" if layout.decimal == "," else ""
        return (
            f"parsed from line {layout.skip + 1} on, split at {marks}, "
            f"{'with' if layout.names else 'without'} column names{commas}"
        )

    def min_memory(self, fields: Sequence[Field]) -> int:
        return self.held_bytes + BYTES_PER_CHARACTER * max(2 * BLOCK, self.layout.longest_line)

    def batches(self, fields: Sequence[Field], rows: int, memory: int) -> Iterator[Batch]:
        spare = memory - self.min_memory(fields)
        size = min(8 * BLOCK, BLOCK + spare // (2 * BYTES_PER_CHARACTER))
        features = [field for field in fields if field.numeric and field not in self._converters]
        has_text = any(field.dtype == TEXT for field in self._places)
        sums, count, last = 0.0, 0, None
        for records in self._read_rows(size, min(MAX_LINE, 2 * memory // BYTES_PER_CHARACTER)):
            batch = {field: self._convert(records, field, is_top=not count) for field in fields}
            count += len(records.starts)
            if features and has_text:
                self._check_quotes(records)
                last = records, np.hstack([batch[field] for field in features])
                with np.errstate(invalid="ignore", over="ignore"):
                    sums = sums + np.nansum(last[1], axis=0)
            for start in range(0, len(records.starts), rows):
                yield {field: values[start : start + rows] for field, values in batch.items()}
        if last:
            self._check_summary(*last, sums, count)

    def read_originals(self, memory: int) -> Iterator[pa.RecordBatch]:
        """Yield the cells as text. Numbers lose their thousands marks and decimal commas."""
        layout = self.layout
        columns = [(field, place) for field in self.fields for place in self._places[field]]
        names = [name_original(self._name(place) or place) for _, place in columns]
        for records in self._read_rows(4 * BLOCK):
            arrays, content = [], records.cells.buffers()[2].to_pybytes()
            is_damaged = UNREADABLE.encode() in content or STRAY_QUOTE.encode() in content
            for (field, place), name in zip(columns, names, strict=True):
                cells = records.columns(place, trimmed=False)
                if is_damaged:
                    cells = self._restore_damaged(cells, name)
                if field.numeric:
                    arrays.append(csv_cells.to_plain_numbers(cells, layout.decimal, self._fillers))
                else:
                    arrays.append(pc.if_else(pc.equal(cells, ""), None, cells))
            yield pa.record_batch(arrays, names)

    def _restore_damaged(self, cells: pa.Array, name: str) -> pa.Array:
        if matches(cells, UNREADABLE).any():
            warn(f"Column {name!r} of {self.path} has letters that are lost; set encoding.")
        cells = pc.replace_substring(cells, UNREADABLE, "\ufffd")
        return pc.replace_substring(cells, STRAY_QUOTE, self.layout.dialect.quote)

    def _convert(self, records: Records, field: Field, is_top: bool) -> np.ndarray:
        places, decimal = self._places[field], self.layout.decimal
        is_feature = field.numeric and field not in self._converters
        convert = self._converters.get(field, csv_cells.to_text)
        cells = records.columns(places, trimmed=not is_feature)

        def cell_error(number: int, cause: str) -> InputError:
            row, column = divmod(number, len(places))
            cell = cells[number].as_py().strip()[:60]
            return InputError(
                f"Line {records.lines[row]} of {self.path} has {cell!r} "
                f"in column {self._name(places[column])!r}, which {cause}."
            )

        if is_feature:
            convert = partial(csv_cells.to_numbers, decimal=decimal, fillers=self._fillers)
            if is_top and not decimal and self.layout.dialect.delimiter == ";":
                points = np.flatnonzero(matches(cells, r"\."))
                numbers = records.columns(np.union1d(places, self.layout.numeric))
                if len(points) and matches(numbers, r"^([^.]*|[-+]?[1-9]\d{0,2}\.\d{3})$").all():
                    raise cell_error(points[0], "has a point that may mark thousands; set decimal")
            if field in self._tolerant:
                convert = partial(convert, tolerant=True)  # type: ignore[call-arg]
        with suppress(ValueError):
            return convert(cells).reshape(-1, len(places))
        # Arrow does not say which cell failed, so the shortest failing prefix is sought.
        misfit = bisect_left(
            range(len(cells)), True, key=lambda n: not fits(convert, cells[: n + 1])
        )
        raise cell_error(misfit, csv_cells.explain_misfit(cells[misfit].as_py().strip(), decimal))

    def _read_body(self, size: int, max_line: int) -> Iterator[str]:
        """Yield the text below the titles and the header."""
        return skip_lines(self.text(size, max_line), 0 if self.lines_before else self.layout.skip)

    def _read_rows(self, size: int = BLOCK, max_line: int = MAX_LINE) -> Iterator[Records]:
        """Yield the rows. Amid nothing but numbers, a line of only delimiters is a dropout."""
        layout, width = self.layout, self.layout.width
        has_dropouts = all(field.numeric for field in self.fields)
        # Empty rows count only once a filled one follows.
        pending = 0
        pieces, line = self._read_body(size, max_line), (self.lines_before or layout.skip) + 1
        for records in layout.dialect.read(pieces, line, max_line, self.label):
            ragged = np.flatnonzero((records.widths != width) & records.filled).tolist()
            ragged = [row for row in ragged if not is_comment(records.row(row)[0])]
            if ragged:
                records = records.replaced({row: self._mend(records, row) for row in ragged})
            records = records.only((records.widths == width) & (records.filled | has_dropouts))
            end = np.flatnonzero(records.filled).max(initial=-1) + 1
            while end and pending:
                count = min(pending, 1 + size // width)
                pending -= count
                yield Records.empty(count, width)
            if end:
                yield records.only(slice(end))
            pending += len(records.starts) - end

    def _mend(self, records: Records, row: int) -> list[str]:
        """Return a line that lacks its closing text, or has delimiters in it; no number moves."""
        cells, width = records.row(row, trimmed=False), self.layout.width
        fault = (
            f"Line {records.lines[row]} of {self.path} does not have {width} cells like the "
            f"others, but {len(cells)}"
        )
        ends_in_text = 0 < self._text_start < width and len(cells) >= self._text_start
        if not ends_in_text or any(map(is_number, cells[self._text_start :])):
            is_first = records.lines[row] == self.layout.skip + 1
            remedy = ", or set skip_rows to pass it" if is_first and not self.layout.names else ""
            raise InputError(f"{fault}; repair or delete that line{remedy}.")
        if not self._has_warned:
            self._has_warned = True
            warn(f"{fault}; in such lines, the difference is put down to the text at the end.")
        last = self.layout.dialect.delimiter.join(cells[width - 1 :])
        return [*cells[: width - 1], *[""] * (width - 1 - len(cells)), last]

    def _check_quotes(self, records: Records) -> None:
        """Refuse a cell that has swallowed rows after a stray quote. A note may have lines too."""
        mark = self.layout.dialect.delimiter or "\n"
        for row in np.flatnonzero(records.last_lines > records.lines):
            lines = [line.split(mark) for line in mark.join(records.row(row)).split("\n")]
            whole = [cells for cells in lines if len(cells) == self.layout.width]
            numeric = [self._places[field][0] for field in self.fields if field.numeric]
            if sum(not any(is_word(cells[place]) for place in numeric) for cells in whole) > 1:
                raise InputError(
                    f"Line {records.lines[row]} of {self.path} opens a quote that runs into other "
                    "rows; repair it."
                )

    def _check_summary(self, records: Records, values: np.ndarray, sums: Any, count: int) -> None:
        """Refuse a closing line that is called a total or a mean, and whose numbers are that."""
        for back in range(1, min(4, len(values) + 1, count - 1)):
            with np.errstate(invalid="ignore", over="ignore"):
                row, sums = values[-back], sums - np.nan_to_num(values[-back])
                agrees = np.isclose(row, [sums, sums / (count - back)], 1e-3, 5e-3).any(axis=0)
            is_called = any(map(_is_summary, records.row(-back)))
            if is_called and agrees.any() and all(agrees | np.isnan(row)):
                raise InputError(
                    f"Line {records.lines[-back]} of {self.path} is a summary; delete that line."
                )
