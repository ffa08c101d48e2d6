"""Guessing a text file's layout from its first lines.

The lower half of those lines, the *body*, shows what a row is like. The lines above the first row
are *headings*: titles, comments, the header and its units. A line of numbers is never skipped
without a warning.
"""

import re
import sys
from itertools import takewhile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.readers.csv_cells import classify, matches
from pdd_stream.tables.readers.csv_parsing import (
    BLOCK,
    MAX_LINE,
    Dialect,
    Records,
    Text,
    skip_lines,
)
from pdd_stream.tables.spec import ReadSpec
from pdd_stream.tables.times import looks_like_time
from pdd_stream.tables.values import is_number, is_word, parse_number

is_comment = re.compile("# |##|#$").match
# Up to this many lines that start with a number may describe the station, above the header.
MAX_STATION_LINES = 3
# A number that lies this many times a column's range outside of it is no reading of that column.
MIN_CODE_DISTANCE = 10
# Numbers whose mark must be for decimals, given the decimal mark, the other one, and the first.
_FRACTION = r"^[-+]?(\d*[%s](\d\d?|\d{4,})|(0|\d{4,}|\d+([%s]\d{3})+)[%s]\d+)([eE][-+]?\d+)?$"


class TextLayout:
    """How a text is laid out, as far as its first lines and the options tell.

    Attributes:
        dialect: How its lines are split into cells.
        decimal: The decimal mark, or None if nothing shows it.
        width: The cells in a row.
        numeric: The places of the columns that mostly hold numbers.
        names: The name of each column, or None if there is no header.
        skip: The lines above the first row.
        longest_line: The characters in the longest of the first lines.
        notes: What the user should be told about the guess.
    """

    def __init__(self, text: Text, path: str, options: ReadSpec) -> None:
        self.path, self.skip = path, options.skip_rows or 0
        self.names: list[str] | None = None
        self.notes: list[str] = []
        top_text = "\n"
        for piece in skip_lines(text(BLOCK, MAX_LINE), self.skip):
            top_text += piece
            if top_text.count("\n") > (100 if len(top_text) < 1e6 else 3):
                break
        self.longest_line = max(map(len, top_text.split("\n")))
        self.dialect = guess_dialect(top_text, options)
        top, body = _split_top(self.dialect, top_text, self.skip)
        self.width = int(body.widths.max(initial=1))
        cells = body.columns(range(self.width))
        self.decimal = options.decimal or _guess_decimal(cells, self.dialect.delimiter, options)
        kinds = classify(cells, options.filler_words).reshape(-1, self.width)
        self.numeric = np.flatnonzero((kinds.sum(axis=0) >= 0) & kinds.any(axis=0))
        if len(cells):
            self._find_header(top, body, options)

    def _over_numbers(self, cells: list[str]) -> list[str]:
        """Return those cells of a line that stand above the numeric columns."""
        return [cells[place] if place < len(cells) else "" for place in self.numeric]

    def _find_header(self, top: Records, body: Records, options: ReadSpec) -> None:
        """Set `names` and `skip`. `top` has the first lines, and `body` some that are rows."""
        lines, sample_row = top.lines.tolist(), body.row(-1)
        headings = [] if options.skip_rows is not None else self._list_headings(top, sample_row)
        titles = [number for number, cells in enumerate(headings) if not is_comment(cells[0])]

        def rate_as_header(number: int) -> tuple[int, ...]:
            """Return what speaks for a heading, weightiest first. The first test is a must."""
            cells = headings[number]
            over, is_title = self._over_numbers(cells), number in titles
            fits = abs(len(cells) - self.width) < 2 and sum(map(bool, cells)) >= min(2, self.width)
            fits &= is_title or len(cells) - (cells[0] == "#") == self.width
            n_names = sum(bool(cell) and not is_number(cell) for cell in over[1:])
            # Any title beats a comment, and a later comment beats an earlier one.
            rank = is_title or number - len(headings)
            # A blank line sets a title off from the header, but not the header from its units.
            is_joined = number + 1 == len(headings) or lines[number + 1] == lines[number] + 1
            return fits and any(map(is_word, over)), n_names, rank, is_joined

        first = max(range(len(headings)), key=rate_as_header, default=0)
        if options.header is False or not (headings and rate_as_header(first)[0]):
            # With no header in sight, only comments and lines of one cell are titles.
            wide = (number for number in titles if sum(map(bool, headings[number])) > 1)
            first = next(wide, len(headings))
        self.skip, has_header = lines[first] - 1, options.header
        if has_header is None:
            has_header = self._is_header(top, first, body, options)
            if not has_header and titles and titles[0] < first:
                # Text above the numbers is never dropped unasked, since it may be a header.
                has_header, first = True, titles[0]
        if not has_header:
            return
        for number in range(first):
            if is_number(top.row(number)[0]):
                self.notes.append(f"Line {lines[number]} of {self.path} was skipped as a title.")
        self.names = list(map(sys.intern, self._read_names(top, first, body)))
        last = first
        while last + 2 < len(lines) and self._is_units(top.row(last + 1), sample_row):
            last += 1
            self.notes.append(f"Line {lines[last]} of {self.path} was skipped as units.")
        self.skip = int(top.last_lines[last])

    def _list_headings(self, top: Records, sample_row: list[str]) -> list[list[str]]:
        """Return the lines above the first row: titles, comments, the header and its units."""

        def is_heading(cells: list[str]) -> bool:
            start = next(filter(None, cells))
            is_dated = start[0].isdigit() and sample_row[0][:1].isdigit() and len(cells) > 1
            has_all_numbers = all(map(is_number, self._over_numbers(cells)))
            return is_word(start) and not is_dated and not has_all_numbers

        def take_headings(start: int) -> list[list[str]]:
            return list(takewhile(is_heading, map(top.row, range(start, len(top.lines) - 1))))

        headings = take_headings(0)
        # A line that describes the station may start with a number. It is no row if it has another
        # width and a full header follows.
        for number in range(len(headings), len(top.lines) - 2)[:MAX_STATION_LINES]:
            if top.widths[number] == self.width or any(map(self._is_full_header, headings)):
                break
            below = take_headings(number + 1)
            if any(map(self._is_full_header, below)):
                return [*map(top.row, range(number + 1)), *below]
        return headings

    def _is_full_header(self, cells: list[str]) -> bool:
        over = self._over_numbers(cells)
        return len(cells) == self.width and len(over) > 1 and all(map(is_word, over))

    def _is_units(self, cells: list[str], sample_row: list[str]) -> bool:
        """Whether a line under the header has words in place of numbers, or of a date."""
        words = sum(map(is_word, self._over_numbers(cells))) + any(map(looks_like_time, sample_row))
        has_values = any(is_number(cell) or looks_like_time(cell) for cell in cells)
        return len(cells) == self.width and words > 1 and not has_values

    def _is_header(self, top: Records, number: int, body: Records, options: ReadSpec) -> bool:
        """Whether the first line that is no title holds names, and not values."""
        cells = top.row(number)
        if options.like and options.like.names and set(options.like.names) <= set(cells):
            return True
        over, known = self._over_numbers(cells), options.guesses.get("header")
        words = set(filter(is_word, over)).difference(options.filler_words)
        if not any(map(is_number, over)) or len(words) > 1:
            return bool(words) or not over
        under, line = body.columns(range(self.width)), f"Line {self.skip + 1} of {self.path}"
        for cell, below in zip(cells, under[: self.width].to_pylist(), strict=False):
            if cell.isalpha() and is_word(cell) and looks_like_time(below):
                words.add(cell)
        # pandas writes 0, 1, 2, ... for the names of columns that have none.
        counted = cells if cells[0] else cells[1:]
        is_count = len(cells) > 1 and counted == list(map(str, range(len(counted))))
        # Channel numbers, wavelengths or years may stand above measurements.
        codes = self._find_codes(cells, body)
        if known or (known is False and not is_count):
            return known and bool(words or is_count or self._are_far(codes, top, number))
        if words or (is_count and not (cells[0] and matches(under, r"^\d+$").all())):
            raise InputError(
                f"{line} could be names or values; set header to true or false, or skip_rows if "
                "it is neither."
            )
        if self._are_far(codes, top, number):
            self.notes.append(f"{line} was read as names; if it holds values, set header to false.")
            return True
        is_name = cells[0].isalpha() and is_word(cells[0])
        is_lone_word = is_name and pc.sum(pc.equal(body.cells, cells[0])).as_py() == 1
        if is_count or codes or is_lone_word:
            self.notes.append(f"{line} was read as values; if it holds names, set header to true.")
        return False

    def _find_codes(self, cells: list[str], body: Records) -> dict[int, int]:
        """Return a line's cells by their place, if they are distinct integers above fractions."""
        if len(cells) != self.width or not all(map(str.isdecimal, self._over_numbers(cells))):
            return {}
        has_fraction = matches(body.columns(self.numeric), r"[.,]").reshape(-1, len(self.numeric))
        places = self.numeric[has_fraction.mean(axis=0) > 0.8].tolist()
        codes = {place: int(cells[place][:18]) for place in places}
        return codes if len(set(codes.values())) == len(codes) > 1 else {}

    def _are_far(self, codes: dict[int, int], top: Records, number: int) -> bool:
        """Whether each of these numbers lies far outside of all that follow in its column."""
        below = top.select(slice(number + 1, number + 101))
        below = below.select(below.widths == self.width)
        for place, code in codes.items():
            numbers = map(parse_number, below.columns(place).to_pylist())
            values = [float(value) for value in numbers if value is not None]
            if len(values) < 50:
                return False
            margin = MIN_CODE_DISTANCE * (max(values) - min(values))
            if min(values) - margin <= code <= max(values) + margin:
                return False
        return bool(codes)

    def _read_names(self, top: Records, number: int, body: Records) -> list[str]:
        """Return a name for each column from the header, whose cells may be more or fewer."""
        names, line = top.row(number), top.lines[number]
        # NumPy's savetxt writes the header as a comment.
        if names[0] == "#" and len(names) > self.width:
            del names[0]
        names[0] = names[0].removeprefix("# ")
        if not any(names[self.width :]):
            del names[self.width :]
        if len(names) == self.width - 1:
            if not any(body.columns(self.width - 1).to_pylist()):
                names.append("")
            elif self._has_row_names(body):
                names.insert(0, "")
        elif len(names) > self.width > 1:
            fuller = [row for row in np.flatnonzero(top.widths == len(names)) if row > number]
            if any(is_word(top.row(row)[-1]) for row in fuller):
                self.width = len(names)  # few rows have the closing note
        if len(names) != self.width:
            raise InputError(
                f"Line {line} of {self.path} names {len(names)} columns but the rows have "
                f"{self.width} cells; name every column, or set skip_rows or header to false if "
                "that is a title, decimal to ',' if the numbers have decimal commas, or delimiter."
            )
        return names

    def _has_row_names(self, body: Records) -> bool:
        """Whether the first column holds R's row names, which have no cell in the header."""
        # Between commas, one cell too many may come of a decimal comma.
        if self.dialect.delimiter == "," and not matches(body.cells, r"^ *-?\d+\.\d").any():
            return False
        labels = body.columns(0).to_pylist()
        if all(map(str.isdecimal, labels)) and len(set(labels)) == len(labels):
            return True
        return 0 not in self.numeric and not any(map(looks_like_time, labels))


def _split_top(dialect: Dialect, text: str, line: int = 1) -> tuple[Records, Records]:
    """Return the filled records, and the body: the last of those that have the usual width."""
    records = dialect.split(text, line)[0]
    records = records.select(records.filled)
    lower = records.select(slice(len(records.widths) // 2, None))
    usual = max(lower.widths, key=np.bincount(records.widths).__getitem__, default=0)
    return records, lower.select(np.flatnonzero(lower.widths == usual)[-100:])


def guess_dialect(top: str, options: ReadSpec) -> Dialect:
    """Return the dialect whose delimiter leaves most of the text in numbers."""
    # Apostrophes are quotes only if they all enclose cells, and no other quote is in sight.
    unquoted = re.sub(r"(?<![^,;|\s])'[^'\n]*'(?![^,;|\s])", "", top) if "'" in top else top
    quote = "'" if unquoted != top and "'" not in unquoted and '"' not in unquoted else '"'
    escape = '\\"' in top and bool(re.search(r'\\"[^",;|\t\n]', top)) and "\\"
    marks = options.delimiter or ["", *(mark for mark in ";\t|," if mark in top), " "]
    first, *others = [line.strip() for line in top.split("\n") if line.strip()] or [""]
    if options.decimal == "," and not options.delimiter and not ("," in first and is_word(first)):
        # Lines that are each one number with a decimal comma are not split there.
        marks = [mark for mark in marks if mark != "," or not all(map(is_number, others[-20:]))]

    dialects = [Dialect(mark, quote, escape) for mark in marks if mark != " "]
    ratings = {dialect: _rate_dialect(dialect, top) for dialect in dialects}
    # Spaces beat a delimiter that finds numbers only if they leave no words, so they are not tried
    # where every line has one.
    has_numbers = any(any(rating[1:2]) for rating in ratings.values())
    spaces_lose = has_numbers and all(any(map(is_word, line.split())) for line in others)
    if " " in marks and not spaces_lose:
        dialects = [Dialect(" ", quote, escape, aligned) for aligned in (True, False)]
        ratings |= {dialect: _rate_dialect(dialect, top) for dialect in dialects}
    return max(ratings, key=ratings.__getitem__)


def _rate_dialect(dialect: Dialect, top: str) -> tuple[float, ...]:
    """Return a key that is higher for more text in numbers, and for more lines of one width."""
    if not dialect.delimiter:
        return (0,)
    records, body = _split_top(dialect, top)
    width = body.widths.max(initial=0)
    if width < 2:
        return (0,)
    cells = body.select(slice(len(body.widths) // 2, None)).columns(range(width))
    kinds, sizes = classify(cells), np.asarray(pc.binary_length(cells))
    in_numbers = sizes[kinds > 0].sum() / max(1, sizes[kinds != 0].sum())
    regular = np.mean(records.widths[np.argmax(records.widths == width) :] == width)
    # Text has spaces in it, so they count only where they do plainly better.
    finds_numbers = dialect.delimiter != " " and in_numbers > 0
    return (in_numbers == 1) * regular, finds_numbers, in_numbers * regular


def _guess_decimal(cells: pa.Array, delimiter: str, options: ReadSpec) -> str | None:
    """Return the decimal mark if the cells leave no doubt. A few commas may be typing errors."""
    if matches(cells, _FRACTION % tuple(".,.")).any():
        return "." if delimiter == ";" or matches(cells, r"^-?\d+(,\d{3})+\.\d+$").any() else None
    if delimiter != "," and matches(cells, _FRACTION % tuple(",.,")).sum() >= 5:
        return ","
    return options.guesses.get("decimal") if options.guesses.get("delimiter") == delimiter else None
