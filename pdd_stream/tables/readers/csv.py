"""Delimited text as a source: what its columns hold, and reading those that are used.

`csv_parsing` splits the text into cells, `csv_layout` finds the header and the delimiter, and
`csv_cells` converts the cells. A column's *place* is its number within a line, from 0.
"""

import copy
import re
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice
from typing import Any, NamedTuple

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
# So many lines at the end of a file are checked for being a total or a mean.
MAX_SUMMARY_LINES = 3
_is_summary = re.compile(r"(?i)((grand |sub)?totals?|sum|mean|average):?").fullmatch


class _ClosingRow(NamedTuple):
    line: int
    is_called_summary: bool
    numbers: np.ndarray


@dataclass(slots=True, eq=False)
class CsvField(Field):
    """A field that knows where its cells lie in a line, and how they become values."""

    places: Sequence[int] = ()
    convert: Callable[..., np.ndarray] = csv_cells.to_text
    # Whether it holds measurements, as opposed to text or to ids that happen to be numbers.
    is_feature: bool = False


class CsvSource(Source):
    """Lines of cells. Each pass parses the text again, and converts only the fields asked for.

    With `is_padded`, the lines may end in any number of empty cells that are no columns.
    """

    # Every field here is a `CsvField`. The methods of `Source` do not say so, hence `Any`.
    fields: list[Any]
    is_untyped = True
    # The bytes that are held beside a block.
    held_bytes = 8 * WINDOW
    # The lines that came before `text`, if that is a later part of a pipe.
    lines_before = 0
    _has_warned = False

    def __init__(self, path: str, options: ReadSpec, text: Text, is_padded: bool = False) -> None:
        super().__init__("CSV file", [], 0)
        self.path, self.text, self._fillers = path, text, options.filler_words
        self.layout = TextLayout(text, path, options)
        if UNREADABLE in "".join(self.layout.names or ()):
            self.garbled = str(encoding_error(path, options.encoding or "UTF-8"))
        self._id_fields: dict[int, CsvField] = {}
        # The place from which on all columns are text. Finding the fields needs a first guess.
        self._text_start = self.layout.numeric.max(initial=-1) + 1
        self.fields = list(self._find_fields(options, is_padded))
        self._text_start = max((f.places[-1] + 1 for f in self.fields if f.numeric), default=0)
        self.notes = self.layout.notes + ([f"{path} has no rows."] if self.rows == 0 else [])

    def continue_with(self, text: Text, lines_before: int) -> "CsvSource":
        """Return a source of further lines, which have the layout and the columns of this one."""
        later = copy.copy(self)
        later.text, later.lines_before, later.rows = text, lines_before, None
        later.notes, later._id_fields, later.memo = [], {}, {}
        return later

    def guesses(self) -> dict[str, Any]:
        delimiter, decimal = self.layout.dialect.delimiter, self.layout.decimal
        return {"delimiter": delimiter, "decimal": decimal, "header": bool(self.layout.names)}

    def access(self, fields: Sequence[Field]) -> str:
        layout = self.layout
        marks = "runs of spaces" if layout.dialect.aligned else repr(layout.dialect.delimiter)
        commas = " and with decimal commas" if layout.decimal == "," else ""
        return (
            f"parsed from line {layout.skip + 1} on, split at {marks}, "
            f"{'with' if layout.names else 'without'} column names{commas}"
        )

    def _label(self, place: int) -> str | int:
        return self.layout.names[place] if self.layout.names else int(place)

    def _line_error(self, line: int, fault: str) -> InputError:
        return InputError(f"Line {line} of {self.path} {fault}.")

    # What the columns hold

    def _find_fields(self, options: ReadSpec, is_padded: bool) -> Iterator[CsvField]:
        """Give each column the type of most of its first values, however far down they lie."""
        names, width, like = self.layout.names, self.layout.width, options.like
        known_width = like.file_width if like and not names else None
        # Without a name or a value, a column comes of a delimiter at the edge of each line.
        is_named = np.array(list(map(bool, names))) if names else np.arange(width) < width - 1
        is_real = is_named | (known_width == width)
        balance, seen, has_text = self._count_values(is_real | is_padded)
        is_real |= has_text
        if is_padded and not names:
            is_real[max(np.flatnonzero(has_text).max(initial=-1) + 1, known_width or 0) :] = False

        known_numbers = {name for name, role in options.known_roles.items() if role is Role.NUMBER}
        known_numbers -= set(like.blank if like else ())

        def find_run(place: int) -> tuple[bool, int]:
            """Adjacent numbers make one field, since each field has its cost in every block."""
            is_numeric = balance[place] >= 0 or self._label(place) in known_numbers
            joins = is_numeric and seen[place] and (is_named[place] or not names)
            return is_numeric, -1 if joins else place

        numbers = partial(csv_cells.to_numbers, decimal=self.layout.decimal, fillers=self._fillers)
        for (is_numeric, _), run in groupby(range(width), find_run):
            places = list(run)
            if not is_real[places[0]]:
                continue
            own_names = names and [names[place] or name_original(place) for place in places]
            field = CsvField(own_names, len(places), TEXT, blank=not seen[places[0]], places=places)
            if is_numeric:
                field.dtype, field.convert, field.is_feature = np.dtype(float), numbers, True
            if names and places[0] == 0 and not is_named[0]:
                field.hint = Role.ROW_NUMBER  # as pandas and R write them
            yield field

    def _count_values(self, followed: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each column's numbers less its words, their total, and whether it has text.

        Reading goes on until each `followed` or filled column has `MIN_VALUES` values.
        """
        width = self.layout.width
        balance, seen, has_text = np.zeros(width, int), np.zeros(width, int), np.zeros(width, bool)
        unknown = np.arange(width)
        for records in self._read_rows():
            self.rows = None  # there are some, which only a whole pass can count
            cells = records.columns(unknown)
            kinds = csv_cells.classify(cells, self._fillers).reshape(-1, len(unknown))
            has_text[unknown] |= np.reshape(pc.binary_length(cells), kinds.shape).any(axis=0)
            balance[unknown] += kinds.sum(axis=0)
            seen[unknown] += np.count_nonzero(kinds, axis=0)
            unknown = np.flatnonzero((seen < MIN_VALUES) & (followed | has_text))
            if not len(unknown):
                break
        return balance, seen, has_text

    def sample(self, field: Any) -> list[str]:
        cells = (cell for rows in self._read_rows() for cell in rows.columns(field.places).tolist())
        return list(islice(cells, SAMPLE))

    def narrowed(
        self, field: Any, numbers: list[int], tolerant: bool = False
    ) -> tuple[CsvField, list[int]]:
        places = [field.places[number] for number in numbers]
        narrow = replace(field, names=None, width=len(places), places=places)
        if tolerant and field.is_feature:
            narrow.convert = partial(field.convert, tolerant=True)
        return narrow, list(range(len(places)))

    def as_bytes(self, pick: Any) -> Pick:
        return (replace(pick[0], convert=csv_cells.to_bytes), 0) if pick[0].dtype == TEXT else pick

    def as_ids(self, picks: Sequence[Any]) -> list[Pick]:
        places = [field.places[number] for field, number in picks]
        for place, dtype in self._find_id_types(set(places) - set(self._id_fields)).items():
            field = CsvField([str(self._label(place))], 1, TEXT, blank=not dtype, places=[place])
            if dtype in ID_TYPES:
                field.dtype, field.convert = np.dtype(dtype), partial(csv_cells.to_ids, dtype=dtype)
            self._id_fields[place] = field
        return [(self._id_fields[place], 0) for place in places]

    def _find_id_types(self, places: set[int]) -> dict[int, type | None]:
        """Return for each column the best type that alters no cell, or None if all are empty."""
        found = {place: ID_TYPES[0] if self._is_integer(place) else None for place in places}
        possible = {place: ID_TYPES for place in places if not found[place]}
        for records in self._read_rows(2 * BLOCK) if possible else ():
            for place in filter(possible.get, possible):
                cells = records.columns(place)
                possible[place] = [t for t in possible[place] if fits(csv_cells.to_ids, cells, t)]
                if pc.max(pc.binary_length(cells)).as_py():
                    found[place] = next(iter(possible[place]), str)
            if not any(possible.values()):
                break
        return found

    def _is_integer(self, place: int) -> bool:
        """Whether every line has a plain integer here. It is much quicker than parsing."""
        delimiter, quote, escape, aligned = self.layout.dialect
        if self.rows == 0 or aligned or escape or not delimiter or place > 100:
            return False
        mark = re.escape(delimiter)
        before = rf"([^{mark}{quote}\n]*{mark}){{{place}}}"
        lines = rf"^({before}(0|-?[1-9]\d{{0,17}})({mark}.*)?\n+)*$"
        pieces = self._read_body(2 * BLOCK, MAX_LINE)
        return all(matches(pa.array([piece]), lines)[0] for piece in pieces)

    # Reading values

    def min_memory(self, fields: Sequence[Field]) -> int:
        return self.held_bytes + BYTES_PER_CHARACTER * max(2 * BLOCK, self.layout.longest_line)

    def batches(
        self, fields: Sequence[Any], rows: int, memory: int, span: range | None = None
    ) -> Iterator[Batch]:
        spare = memory - self.min_memory(fields)
        size = min(8 * BLOCK, BLOCK + spare // (2 * BYTES_PER_CHARACTER))
        features = [field for field in fields if field.is_feature]
        # Stray quotes and closing totals can go unnoticed only in a column of text.
        has_text = any(field.dtype == TEXT for field in (*self.fields, *self._id_fields.values()))
        sums, count, last_rows = 0.0, 0, deque[_ClosingRow](maxlen=MAX_SUMMARY_LINES)
        for records in self._read_rows(size, min(MAX_LINE, 2 * memory // BYTES_PER_CHARACTER)):
            batch = {field: self._convert(records, field, is_top=not count) for field in fields}
            count += len(records.starts)
            if features and has_text:
                self._check_quotes(records)
                numbers = np.hstack([batch[field] for field in features])
                with np.errstate(invalid="ignore", over="ignore"):
                    sums = sums + np.nansum(numbers, axis=0)
                for row in range(len(numbers))[-MAX_SUMMARY_LINES:]:
                    is_named = any(map(_is_summary, records.row(row)))
                    last_rows.append(_ClosingRow(records.lines[row], is_named, numbers[row].copy()))
            for start in range(0, len(records.starts), rows):
                yield {field: values[start : start + rows] for field, values in batch.items()}
        self._check_summary(last_rows, sums, count)

    def _convert(self, records: Records, field: CsvField, is_top: bool) -> np.ndarray:
        """Return a field's values, or name the first cell that does not fit."""
        layout = self.layout
        cells = records.columns(field.places, trimmed=not field.is_feature)

        def cell_error(number: int, cause: str) -> InputError:
            row, column = divmod(number, field.width)
            cell, label = cells[number].as_py().strip()[:60], self._label(field.places[column])
            fault = f"has {cell!r} in column {label!r}, which {cause}"
            return self._line_error(records.lines[row], fault)

        if field.is_feature and is_top and not layout.decimal and layout.dialect.delimiter == ";":
            points = np.flatnonzero(matches(cells, r"\."))
            numbers = records.columns(np.union1d(field.places, layout.numeric))
            if len(points) and matches(numbers, r"^([^.]*|[-+]?[1-9]\d{0,2}\.\d{3})$").all():
                raise cell_error(points[0], "has a point that may mark thousands; set decimal")
        with suppress(ValueError):
            return field.convert(cells).reshape(-1, field.width)
        # Arrow does not say which cell failed, so the shortest failing prefix is sought.
        numbered = range(len(cells))
        misfit = bisect_left(numbered, True, key=lambda n: not fits(field.convert, cells[: n + 1]))
        raise cell_error(misfit, csv_cells.explain_misfit(cells[misfit].as_py(), layout.decimal))

    def _check_quotes(self, records: Records) -> None:
        """Refuse a cell that has swallowed rows after a stray quote. A note may have lines too."""
        mark = self.layout.dialect.delimiter or "\n"
        for row in np.flatnonzero(records.last_lines > records.lines):
            lines = [line.split(mark) for line in mark.join(records.row(row)).split("\n")]
            whole = [cells for cells in lines if len(cells) == self.layout.width]
            numeric = [field.places[0] for field in self.fields if field.numeric]
            if sum(not any(is_word(cells[place]) for place in numeric) for cells in whole) > 1:
                fault = "opens a quote that runs into other rows; repair it"
                raise self._line_error(records.lines[row], fault)

    def _check_summary(self, last_rows: Sequence[_ClosingRow], sums: Any, count: int) -> None:
        """Refuse a closing line that is called a total or a mean, and whose numbers are that.

        `sums` are those of the features of all `count` rows.
        """
        for n_above, last in zip(range(count - 1, 1, -1), reversed(last_rows), strict=False):
            with np.errstate(invalid="ignore", over="ignore"):
                sums = sums - np.nan_to_num(last.numbers)
                agrees = np.isclose(last.numbers, [sums, sums / n_above], 1e-3, 5e-3).any(axis=0)
            if last.is_called_summary and agrees.any() and all(agrees | np.isnan(last.numbers)):
                raise self._line_error(last.line, "is a summary; delete that line")

    def read_originals(self, memory: int) -> Iterator[pa.RecordBatch]:
        """Yield the cells as text. Numbers lose their thousands marks and decimal commas."""
        decimal, quote = self.layout.decimal, self.layout.dialect.quote
        columns = [(field, place) for field in self.fields for place in field.places]
        names = [name_original(self._label(place) or place) for _, place in columns]
        for records in self._read_rows(4 * BLOCK):
            arrays, content = [], records.cells.buffers()[2].to_pybytes()
            is_damaged = UNREADABLE.encode() in content or STRAY_QUOTE.encode() in content
            for (field, place), name in zip(columns, names, strict=True):
                cells = records.columns(place, trimmed=False)
                if is_damaged and matches(cells, UNREADABLE).any():
                    warn(f"Column {name!r} of {self.path} has letters that are lost; set encoding.")
                    cells = pc.replace_substring(cells, UNREADABLE, "\ufffd")
                if is_damaged:
                    cells = pc.replace_substring(cells, STRAY_QUOTE, quote)
                if field.numeric:
                    arrays.append(csv_cells.to_plain_numbers(cells, decimal, self._fillers))
                else:
                    arrays.append(csv_cells.null_empty(cells))
            yield pa.record_batch(arrays, names)

    # Reading lines

    def _read_body(self, size: int, max_line: int) -> Iterator[str]:
        """Yield the text below the titles and the header."""
        return skip_lines(self.text(size, max_line), 0 if self.lines_before else self.layout.skip)

    def _read_rows(self, size: int = BLOCK, max_line: int = MAX_LINE) -> Iterator[Records]:
        """Yield the records that are rows, all of the layout's width.

        Where all columns are numbers, a line of only delimiters is a row of missing values,
        provided that a filled row follows.
        """
        layout, width = self.layout, self.layout.width
        keeps_empty, n_empty = all(field.numeric for field in self.fields), 0
        pieces, line = self._read_body(size, max_line), (self.lines_before or layout.skip) + 1
        for records in layout.dialect.read(pieces, line, max_line, self.label):
            ragged = np.flatnonzero((records.widths != width) & records.filled).tolist()
            ragged = [row for row in ragged if not is_comment(records.row(row)[0])]
            if ragged:
                records = records.with_rows({row: self._mend(records, row) for row in ragged})
            records = records.select((records.widths == width) & (records.filled | keeps_empty))
            end = np.flatnonzero(records.filled).max(initial=-1) + 1
            while end and n_empty:
                count = min(n_empty, 1 + size // width)
                n_empty -= count
                yield Records.empty(count, width)
            if end:
                yield records.select(slice(end))
            n_empty += len(records.starts) - end

    def _mend(self, records: Records, row: int) -> list[str]:
        """Return a line that lacks its closing text, or has delimiters in it; no number moves."""
        cells, line, width = records.row(row, trimmed=False), records.lines[row], self.layout.width
        fault = f"does not have {width} cells like the others, but {len(cells)}"
        ends_in_text = 0 < self._text_start < width and len(cells) >= self._text_start
        if not ends_in_text or any(map(is_number, cells[self._text_start :])):
            may_be_title = line == self.layout.skip + 1 and not self.layout.names
            remedy = ", or set skip_rows to pass it" if may_be_title else ""
            raise self._line_error(line, f"{fault}; repair or delete that line{remedy}")
        if not self._has_warned:
            self._has_warned = True
            outcome = "in such lines, the difference is put down to the text at the end"
            warn(f"Line {line} of {self.path} {fault}; {outcome}.")
        last = self.layout.dialect.delimiter.join(cells[width - 1 :])
        return [*cells[: width - 1], *[""] * (width - 1 - len(cells)), last]
