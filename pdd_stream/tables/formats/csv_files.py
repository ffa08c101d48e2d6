"""CSV and TSV files, streamed by Arrow's strict parser in the layout found for them."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.arrays import WINDOW
from pdd_stream.tables.columns import Columns
from pdd_stream.tables.formats import csv_cells
from pdd_stream.tables.formats.arrow import as_numpy
from pdd_stream.tables.formats.csv_cells import TEXT_KIND, WHOLE_KIND, CellError, Kind
from pdd_stream.tables.formats.csv_layout import find_layout, is_comment, lines_of, not_text
from pdd_stream.tables.formats.words import is_missing, is_word, mostly_numbers
from pdd_stream.tables.options import Options
from pdd_stream.tables.sources import Batch, Field, Role, Source
from pdd_stream.tables.stamps import Stamp

BLOCK = 1 << 17
# Arrow reads 32 blocks ahead; the rest is for one block's cells on their way to numbers.
BLOCKS_HELD = 64

_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|mean|average):?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")


class Csv(Source):
    def __init__(self, path: str, options: Options) -> None:
        self.path, self.stamps = path, [Stamp.of(path)]
        self.layout = layout = find_layout(path, options)
        self.notes = layout.notes
        self.block = max(BLOCK, 4 * layout.longest)
        self.number_kind = Kind(
            np.dtype(float), partial(csv_cells.numbers, decimal=options.decimal)
        )
        # For each field, its column's number in the file and how to read it.
        self.columns: dict[Field, tuple[int, Kind]] = {}
        # Date columns that can be read in several ways, each with its warning.
        self.undecided: dict[Field, tuple[list[Kind], str]] = {}
        for at in range(layout.width):
            self._add(at)
        super().__init__("CSV file", list(self.columns), None if layout.sample else 0)
        self.texts = [at for at, kind in self.columns.values() if kind is TEXT_KIND]
        if not layout.sample:
            layout.notes.append(f"{path} has no rows.")
            return
        finder = Columns(self)
        labels = {finder.find(column)[0]: False for column, _ in options.where}
        if options.index is not None:
            labels[finder.find(options.index)[0]] = True
        for field, index in labels.items():
            self._retype(field, index)
        if options.columns is None:
            self._join_numbers({*labels, *(finder.find(one)[0] for one in options.exclude)})
        self.decimal_in_doubt = options.decimal is None and layout.delimiter == ";"

    def _sample(self, at: int) -> list[str]:
        return [row[at].strip() for row in self.layout.sample]

    def _add(self, at: int) -> None:
        layout, sample = self.layout, self._sample(at)
        unnamed = layout.names is not None and not layout.names[at]
        empty = bool(sample) and not any(sample)
        if empty and (unnamed or (layout.names is None and at == layout.width - 1)):
            return  # made by a delimiter at the edge of each line
        kind = self.number_kind if mostly_numbers(sample) else TEXT_KIND
        names = None if layout.names is None else [layout.names[at] or f"column{at}"]
        # pandas and R write row numbers in a first column without a name.
        hint = Role.ROW_NUMBER if unnamed and at == 0 else None
        self.columns[Field(names, 1, kind.dtype, hint=hint)] = at, kind

    def _retype(self, field: Field, index: bool) -> None:
        """Read an index or a filter's column as what it is: whole numbers, dates or text."""
        at, kind = self.columns[field]
        sample = self._sample(at)
        present = [cell for cell in sample if not is_missing(cell)]
        if kind is TEXT_KIND and present[0][:1].isalnum() and re.search(r"\d", present[0]):
            kinds = csv_cells.date_kinds(
                present, (batch.column(at) for batch in self._parsed(self.block))
            )
            kind = kinds[0] if len(kinds) == 1 else kind
            if len(kinds) > 1:
                note = (
                    f"In dates such as {present[0]!r} in {self.path} the day could be the month, "
                    "so they are kept as text."
                )
                self.undecided[field] = kinds, note
                self.layout.notes.append(note)
        elif any(map(is_word, present)):
            kind = TEXT_KIND
        elif index and csv_cells.are_whole(sample):
            kind = WHOLE_KIND
        elif index and all(map(str.isdecimal, present)):
            kind = TEXT_KIND  # codes with leading zeros, with gaps, or too long for a number
        field.dtype, self.columns[field] = kind.dtype, (at, kind)

    def _join_numbers(self, apart: set[Field]) -> None:
        """Make one field of adjacent features, since each field has its cost in every block."""
        joined: list[Field] = []
        end = None
        for field in self.fields:
            at, kind = self.columns[field]
            plain = kind is self.number_kind and not field.hint and field not in apart
            if plain and at == end:
                joined[-1].width += 1
                del self.columns[field]
            else:
                joined.append(field)
            end = at + 1 if plain else None
        for field in joined:
            if field.width > 1 and (names := self.layout.names):
                numbers = self._numbers(field)
                field.names = [names[at] or f"column{at}" for at in numbers]
        self.fields = joined

    def _numbers(self, field: Field) -> range:
        """Return the numbers of a field's columns in the file."""
        return range(self.columns[field][0], self.columns[field][0] + field.width)

    def learn_from(self, shards: Sequence[Source]) -> None:
        """Let the 13th of a month in one day's file tell how to read 01/02 in another's."""
        for field, (kinds, note) in self.undecided.items():
            known = {
                kind.spelling
                for shard in shards
                if isinstance(shard, Csv)
                for other, (_, kind) in shard.columns.items()
                if other.names == field.names
            }
            if len(agreed := [kind for kind in kinds if kind.spelling in known]) == 1:
                self.columns[field] = self.columns[field][0], agreed[0]
                field.dtype = agreed[0].dtype
                self.layout.notes.remove(note)

    def access(self, fields: Sequence[Field]) -> str:
        header = "without" if self.layout.names is None else "with"
        return (
            f"parsed from line {self.layout.skip + 1} on, split at {self.layout.delimiter!r}, "
            f"{header} column names"
        )

    def least_memory(self, fields: Sequence[Field]) -> int:
        return 8 * WINDOW + BLOCKS_HELD * self.block + 4096 * self.layout.width

    def batches(self, fields: Sequence[Field], rows: int, memory: int) -> Iterator[Batch]:
        if self.rows == 0:
            return
        if self.decimal_in_doubt:
            self._check_points([one for one in fields if self.columns[one][1] is self.number_kind])
        block = min(
            4 * self.block, self.block + (memory - self.least_memory(fields)) // BLOCKS_HELD
        )
        for parsed in self._without_blanks(block):
            batch = {field: self._converted(parsed, field) for field in fields}
            for start in range(0, len(parsed), rows):
                yield {field: values[start : start + rows] for field, values in batch.items()}

    def _converted(self, parsed: pa.RecordBatch, field: Field) -> np.ndarray:
        numbers = self._numbers(field)
        cells = pa.concat_arrays([parsed.column(at) for at in numbers])
        try:
            return self.columns[field][1].read(cells).reshape(field.width, len(parsed)).T
        except CellError as error:
            number, cause, remedy = error.args
            at = numbers[number // len(parsed)]
            raise self._fault(at, cells[number].as_py(), cause, remedy) from None

    def _check_points(self, fields: list[Field]) -> None:
        """Refuse a semicolon file in which 980 and 1.250 suggest that points mark thousands."""
        columns = {at: self._sample(at) for field in fields for at in self._numbers(field)}
        pointed = [(at, cell) for at, cells in columns.items() for cell in cells if "." in cell]
        if pointed and all(_THOUSANDS.fullmatch(cell) for _, cell in pointed):
            at, cell = pointed[0]
            remedy = "set decimal to '.' if that is the decimal mark, or to ',' if it is not"
            raise self._fault(at, cell, "has a point that may mark thousands", remedy)

    def _without_blanks(self, block: int) -> Iterator[pa.RecordBatch]:
        """Drop a spreadsheet's empty rows. Amid nothing but numbers, such a row is a dropout."""
        held, last = 0, None
        for parsed in self._parsed(block):
            self._check_quotes(parsed)
            blank = _blank_rows(parsed)
            filled = np.flatnonzero(~blank)
            if not len(filled):
                held += len(parsed)
                continue
            if self.texts:
                last = parsed.filter(~blank) if blank.any() else parsed
                yield last
                continue
            for start in range(0, held, len(parsed)):
                empty = pa.repeat("", min(len(parsed), held - start))
                yield pa.record_batch([empty] * parsed.num_columns, parsed.schema)
            held = len(parsed) - filled[-1] - 1
            yield parsed.slice(0, filled[-1] + 1)
        if last is not None:
            self._check_summary(last)

    def _check_summary(self, last: pa.RecordBatch) -> None:
        at = self.texts[0]
        cell = last.column(at)[-1].as_py()
        if _SUMMARY.fullmatch(cell.strip()) and not any(
            map(_SUMMARY.fullmatch, self._sample(at)[:-1])
        ):
            raise self._fault(at, cell, "marks a summary rather than a row", "delete that line")

    def _check_quotes(self, parsed: pa.RecordBatch) -> None:
        """Refuse a text cell that has swallowed whole rows after a stray quote."""
        mark = self.layout.delimiter
        row = rf"[\r\n]([^\r\n{mark}]*[{mark}]){{{min(self.layout.width - 1, 100)}}}"
        for at in self.texts:
            if pc.any(pc.match_substring_regex(parsed.column(at), row)).as_py():
                line = self._line(lambda cells: any(re.search(row, cell) for cell in cells))
                raise InputError(f"{line} opens a quote that runs into other rows; repair it.")

    def _parsed(self, block: int) -> Iterator[pa.RecordBatch]:
        layout = self.layout
        names = [str(at) for at in range(layout.width)]
        reading = csv.ReadOptions(
            use_threads=False, block_size=block, skip_rows=layout.skip, column_names=names
        )
        parsing = _parsing(layout.delimiter, layout.quote, layout.escape)
        as_text = csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
        try:
            stream = pa.input_stream(self.stamps[0].path)
            with csv.open_csv(stream, reading, parsing, as_text) as reader:
                yield from filter(len, reader)
        except (pa.ArrowInvalid, OSError) as error:
            if ragged := re.search(r"Expected \d+ columns, got (\d+)", str(error)):
                count = int(ragged[1])
                line = self._line(lambda cells: len(cells) == count and not is_comment(cells[0]))
                raise InputError(
                    f"{line} does not have {layout.width} cells like the others, but {count}; "
                    "repair or delete that line."
                ) from None
            if "straddl" in str(error):
                raise InputError(
                    f"{self.path} has a quote that does not close, or a line far longer than its "
                    "first ones; repair it."
                ) from error
            raise not_text(layout.path) from error

    def _fault(self, at: int, cell: str, cause: str, remedy: str) -> InputError:
        name = self.layout.names[at] if self.layout.names else at
        line = self._line(lambda cells: cells[at : at + 1] == [cell])
        shown = cell if len(cell) <= 60 else f"{cell[:60]}..."
        return InputError(f"{line} has {shown!r} in column {name!r}, which {cause}; {remedy}.")

    def _line(self, matches: Callable[[list[str]], bool]) -> str:
        """Find a faulty row again, since Arrow does not count the lines that it skips."""
        with lines_of(self.layout.path) as lines:
            for record in self.layout.records(lines):
                if record.line > self.layout.skip and matches(record.cells):
                    return f"Line {record.line} of {self.path}"
        return f"A line of {self.path}"


@cache
def _parsing(delimiter: str, quote: str, escape: str | None) -> csv.ParseOptions:
    """Return options that live as long as the process.

    Otherwise one of Arrow's threads may be the last to let go of the Python callback, and it
    aborts the process if it asks for the interpreter while that is shutting down.
    """

    def on_ragged(row: Any) -> str:
        blank = not row.text.replace(delimiter, "").strip()
        return "skip" if blank or is_comment(row.text) else "error"

    return csv.ParseOptions(
        delimiter=delimiter,
        quote_char=quote,
        escape_char=escape or False,
        newlines_in_values=True,
        invalid_row_handler=on_ragged,
    )


def _blank_rows(parsed: pa.RecordBatch) -> np.ndarray:
    def blank(cells: pa.Array) -> np.ndarray:
        return as_numpy(pc.equal(pc.utf8_trim_whitespace(cells), ""))

    first = blank(parsed.column(0))
    return reduce(np.logical_and, map(blank, parsed.columns)) if first.any() else first
