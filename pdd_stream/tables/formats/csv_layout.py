"""The layout of a CSV file: DuckDB's sniffer proposes it, and the top of the file must bear it out.

Left alone, the sniffer skips rows to get round a ragged line, and takes `#N/A` for a comment. So it
is asked only for the dialect and the header, and no line of numbers is ever passed over.
"""

import csv
import io
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.formats.words import MISSING, SAMPLE, is_number, is_word, mostly_numbers
from pdd_stream.tables.options import Options

LONGEST_LINE = 1 << 24
# The sample ends at about this many characters, once it has a few lines.
SAMPLE_SIZE = 1 << 18


class Record(NamedTuple):
    # The numbers, from 1, of its first and last lines.
    line: int
    end: int
    cells: list[str]


@dataclass
class CsvLayout:
    path: str
    delimiter: str = ","
    quote: str = '"'
    escape: str | None = None
    # The lines above the first row, and the cells of each row.
    skip: int = 0
    width: int = 0
    names: list[str] | None = None
    sample: list[list[str]] = field(default_factory=list)
    longest: int = 0
    notes: list[str] = field(default_factory=list)

    def records(self, lines: Iterator[str]) -> Iterator[Record]:
        reader = csv.reader(
            lines, delimiter=self.delimiter, quotechar=self.quote, escapechar=self.escape
        )
        line = 1
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield Record(line, reader.line_num, cells)
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"Line {line} of {self.path} opens a quote that does not close; repair it."
            ) from error


@contextmanager
def lines_of(path: str) -> Iterator[Iterator[str]]:
    """Open a file as text, decompressing it if its name says so."""

    def lines(file: io.TextIOWrapper) -> Iterator[str]:
        while line := file.readline(LONGEST_LINE):
            if len(line) == LONGEST_LINE:
                raise InputError(
                    f"{path} has a line above the limit of {LONGEST_LINE:,} characters; "
                    "save such wide rows as HDF5 or .npy."
                )
            if "\0" in line:
                raise not_text(path)
            yield line

    try:
        with io.TextIOWrapper(pa.input_stream(path), encoding="utf-8-sig") as file:
            yield lines(file)
    except (UnicodeDecodeError, OSError) as error:
        raise not_text(path) from error


def not_text(path: str) -> InputError:
    return InputError(
        f"{path} is neither UTF-8 text nor whole HDF5, Parquet or .npy; if it is a CSV file, "
        "save it as UTF-8."
    )


@cache
def _database(process: int) -> Any:
    settings = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    return duckdb.connect(config={"threads": 1, **settings})


def database() -> Any:
    """Return a connection of the caller's own to this process's DuckDB."""
    return _database(os.getpid()).cursor()


def _sniff(lines: list[str], **known: Any) -> tuple[Any, ...]:
    """Return the delimiter, the quote, the escape and whether there is a header."""
    known = {"comment": "", "ignore_errors": True, "nullstr": list(MISSING), **known}
    # DuckDB's memory grows with the line that it allows for.
    known["max_line_size"] = 4 * max(map(len, lines)) + (1 << 16)
    known["buffer_size"] = 4 * known["max_line_size"]
    settings = ", ".join(f"{name} = ${name}" for name in known)
    query = f"SELECT Delimiter, Quote, Escape, HasHeader FROM sniff_csv($path, {settings})"
    with tempfile.TemporaryDirectory() as folder, database() as connection:
        path = os.path.join(folder, "top.csv")
        with open(path, "w", encoding="utf-8", newline="") as file:
            file.writelines(lines)
        found = connection.execute(query, {"path": path, **known}).fetchone()
    return tuple(None if one == "(empty)" else one for one in found)


def find_layout(path: str, options: Options) -> CsvLayout:
    lines, size = [], 0
    with lines_of(path) as every:
        for line in islice(every, SAMPLE):
            lines.append(line)
            size += len(line)
            if size > SAMPLE_SIZE and len(lines) > 20:
                break
    layout = CsvLayout(path, longest=max((len(line.encode()) for line in lines), default=0))
    if any(line.strip() for line in lines):
        try:
            _find_dialect(layout, lines, options.decimal)
            _find_rows(layout, list(layout.records(iter(lines))), options.header)
        except duckdb.Error as error:
            raise InputError(
                f"{path} cannot be read as CSV; check its quotes, and separate its cells with "
                "commas, semicolons or tabs."
            ) from error
    return layout


def _find_dialect(layout: CsvLayout, lines: list[str], decimal: str | None) -> None:
    filled = [line for line in lines if line.strip()]
    # The lower half is clear of titles, which often have a delimiter of their own.
    body = filled[len(filled) // 2 :]
    delimiter = _sniff(body, all_varchar=True)[0]
    # To the sniffer, 1,5;2,5 is three cells, and it never splits at a space.
    for other in ";\t":
        if delimiter == "," and all(other in re.sub('"[^"]*"', "", line) for line in body):
            delimiter = other
    names_two = "," in filled[0] and is_word(filled[0])
    if decimal == delimiter and all(map(is_number, body)) and not names_two:
        delimiter = ";"  # a single column of decimal commas
    elif all(delimiter not in line and len(line.split()) > 1 for line in body):
        delimiter = " "
        if any("  " in line for line in body):
            raise InputError(
                f"{layout.path} lines its columns up with runs of spaces; "
                "separate its cells with commas, semicolons or tabs."
            )
    quote = escape = None
    if any('"' in line or "'" in line for line in filled):
        _, quote, escape, _ = _sniff(filled, delim=delimiter, all_varchar=True)
    layout.delimiter, layout.quote = delimiter, quote or '"'
    layout.escape = escape if escape == "\\" else None


def _find_rows(layout: CsvLayout, records: list[Record], header: bool | None) -> None:
    if not records:
        return
    body = [record.cells for record in records[len(records) // 2 :]]
    lengths = Counter(len(record.cells) for record in records)
    layout.width = width = max(map(len, body), key=lengths.__getitem__)
    body = [cells for cells in body if len(cells) == width]
    columns = list(zip(*body, strict=True))
    numeric = [
        at for at, one in enumerate(columns) if mostly_numbers(one) and any(map(is_number, one))
    ]

    top = _titles(records, numeric, body[-1])
    layout.skip = records[top].line - 1
    titles = [record for record in records[:top] if not is_comment(record.cells[0])]
    records = records[top:]
    if header is None:
        header = _has_header(layout, records, numeric)
        if titles and not header:
            raise InputError(
                f"Line {titles[-1].line} of {layout.path} has text, but not a name for each of "
                f"{width} columns; set header to false if it is a title, or decimal to ',' if the "
                "numbers have decimal commas."
            )
    if header:
        _take_names(layout, records[0], columns)
        layout.skip, records = records[0].end, records[1:]
        while len(records) > 1 and _is_units(records[0].cells, numeric, body[-1]):
            layout.notes.append(f"Line {records[0].line} of {layout.path} was skipped as units.")
            layout.skip, records = records[0].end, records[1:]
    # Too short or long a line is reported when it is read, so it must not pass for no rows.
    layout.sample = [record.cells for record in records if len(record.cells) == width]
    layout.sample = layout.sample or [[""] * width] * bool(records)


def is_comment(line: str) -> bool:
    return line.startswith(("# ", "##")) or line.strip() == "#"


def _titles(records: list[Record], numeric: list[int], row: list[str]) -> int:
    """Count the lines above the header, or above the first row; `row` is a typical one."""

    def could_name(cells: list[str]) -> bool:
        # A delimiter at the end of lines may be on the header or the rows alone.
        fits = abs(len(cells) - len(row)) <= 1 and sum(map(bool, cells)) >= min(2, len(row))
        # The first column may go without a name.
        needed = [at for at in numeric if at or cells[0]]
        return fits and all(at < len(cells) and is_word(cells[at]) for at in needed)

    lone = None
    for number, (_, end, cells) in enumerate(records):
        filled = [cell.strip() for cell in cells if cell.strip()]
        over_numbers = [cells[at] if at < len(cells) else "" for at in numeric]
        if could_name(cells):
            below = records[min(number + 1, len(records) - 1)]
            # A blank line sets a title off from the header, but not the header from its units.
            if not (numeric and below.line > end + 1 and could_name(below.cells)):
                return number
        if lone is None and len(filled) > 1 and not is_comment(cells[0]):
            lone = number
        dated = filled[0][0].isdigit() and row[0].strip()[:1].isdigit() and len(cells) > 1
        if not is_word(filled[0]) or dated or all(map(is_number, over_numbers)):
            # With no header in sight, only comments and lines of one cell are titles.
            return number if lone is None else lone
    return 0


def _is_units(cells: list[str], numeric: list[int], row: list[str]) -> bool:
    """Whether a line under the header has words for all the numbers, as loggers write units."""
    if len(cells) != len(row) or any(cell.strip()[:1].isdigit() for cell in cells):
        return False
    return sum(is_word(cells[at]) for at in numeric) > 1 and not any(map(is_number, cells))


def _has_header(layout: CsvLayout, records: list[Record], numeric: list[int]) -> bool:
    first = [cell.strip() for cell in records[0].cells]
    rows = [record.cells for record in records[1:] if len(record.cells) == layout.width]
    over_numbers = [first[at] for at in numeric if at < len(first)]
    if not any(map(is_number, over_numbers)):
        return any(map(is_word, over_numbers)) or not numeric
    words = sum(map(is_word, over_numbers))
    sniffed = False
    if any(map(is_word, first)):
        sample = io.StringIO()
        csv.writer(sample, lineterminator="\n").writerows([first, *rows[:100]])
        sniffed = _sniff(sample.getvalue().splitlines(True), delim=",", quote='"', skip=0)[3]
    if sniffed and words > 1:
        return True
    # pandas writes 0, 1, 2, ... for the names of columns that have none.
    counting = first[1:] if first[0] == "" else first
    counts = len(first) > 1 and counting == [str(at) for at in range(len(counting))]
    whole = first[0] != "" and all(cell.strip().isdigit() for row in rows for cell in row)
    if words or sniffed or (counts and not whole):
        raise InputError(
            f"Line {records[0].line} of {layout.path} could be column names or a row of values; "
            "set header to true or false."
        )
    if counts or any(is_word(cell) and not cell[0].isdigit() for cell in first):
        layout.notes.append(
            f"Line {records[0].line} of {layout.path} was read as values; "
            "if it holds column names, set header to true."
        )
    return False


def _take_names(layout: CsvLayout, record: Record, columns: list[tuple[str, ...]]) -> None:
    names = [cell.strip() for cell in record.cells]
    # NumPy's savetxt writes the header as a comment.
    if names[0] == "#" and len(names) > layout.width:
        names.pop(0)
    names[0] = names[0].removeprefix("# ")
    while len(names) > layout.width and not names[-1]:
        names.pop()
    if len(names) == layout.width - 1 and not any(cell.strip() for cell in columns[-1]):
        names.append("")
    if len(names) != layout.width:
        raise InputError(
            f"Line {record.line} of {layout.path} names {len(names)} columns but the rows have "
            f"{layout.width} cells; name every column, and quote any cell that holds "
            f"{layout.delimiter!r}."
        )
    layout.names = names
