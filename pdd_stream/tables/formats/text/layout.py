"""Guessing a text file's layout from its first lines. No line of numbers is ever passed over."""

import re
import sys
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.columns.words import is_number, is_word
from pdd_stream.tables.formats.text.conversion import matches, votes
from pdd_stream.tables.formats.text.parsing import BLOCK, LONGEST, Dialect, Records, Text, below
from pdd_stream.tables.options import Options

is_comment = re.compile("# |##|#$").match
_is_date = re.compile(r"\d+[-/.:]\w+[-/.:]\d").match
# Numbers in which the first mark is for decimals, since it cannot be for thousands.
_FRACTION = r"^[-+]?(\d*[%s](\d\d?|\d{4,})|(0|\d{4,}|\d+([%s]\d{3})+)[%s]\d+)([eE][-+]?\d+)?$"


class TextLayout:
    """The dialect, the decimal mark, the names, and how many lines lie above the first row."""

    def __init__(self, text: Text, path: str, options: Options) -> None:
        self.path, self.skip, top = path, options.skip_rows or 0, "\n"
        self.names: list[str] | None = None
        self.notes: list[str] = []
        for piece in below(text(BLOCK, LONGEST), self.skip):
            if (top := top + piece).count("\n") > (100 if len(top) < 1e6 else 3):
                break
        self.longest, self.dialect = max(map(len, top.split("\n"))), dialect_of(top, options)
        records, body = _records(self.dialect, top, self.skip)
        self.width = int(body.widths.max(initial=1))
        cells = body.columns(range(self.width))
        self.decimal = options.decimal or _decimal(cells, self.dialect.delimiter, options.guesses)
        found = votes(cells, options.filler_words).reshape(-1, self.width)
        self.numeric = np.flatnonzero((found.sum(axis=0) >= 0) & found.any(axis=0))
        if len(cells):
            self._find_header(records, body, options)

    def _over_numbers(self, cells: list[str]) -> list[str]:
        return [cells[at] if at < len(cells) else "" for at in self.numeric]

    def _find_header(self, top: Records, body: Records, options: Options) -> None:
        row, lines, header = body.row(-1), top.lines.tolist(), options.header

        def is_heading(cells: list[str]) -> bool:
            start, numbers = next(filter(None, cells)), map(is_number, self._over_numbers(cells))
            dated = start[0].isdigit() and row[0][:1].isdigit() and len(cells) > 1
            return is_word(start) and not dated and not all(numbers)

        def merit(at: int) -> tuple[int, ...]:
            cells, over = above[at], self._over_numbers(above[at])
            fits = abs(len(cells) - self.width) < 2 and sum(map(bool, cells)) >= min(2, self.width)
            fits &= at in titles or len(cells) - (cells[0] == "#") == self.width
            named = sum(bool(cell) and not is_number(cell) for cell in over[1:])
            # A blank line sets a title off from the header, but not the header from its units.
            joined = at + 1 == len(above) or lines[at + 1] == lines[at] + 1
            return fits and any(map(is_word, over)), named, at in titles or at - len(above), joined

        candidates = range(len(lines) - 1 if options.skip_rows is None else 0)
        above = list(takewhile(is_heading, map(top.row, candidates)))
        titles = [at for at, cells in enumerate(above) if not is_comment(cells[0])]
        at = max(range(len(above)), key=merit, default=0)
        if header is False or not (above and merit(at)[0]):
            # With no header in sight, only comments and lines of one cell are titles.
            at = next((at for at in titles if sum(map(bool, above[at])) > 1), len(above))
        self.skip = lines[at] - 1
        if header is None and not (header := self._is_header(top.row(at), body, options)):
            # Text above the numbers is never dropped unasked, since it may be a header after all.
            header, at = (True, titles[0]) if titles and titles[0] < at else (False, at)
        if header:
            self.names = list(map(sys.intern, self._names(top, at, body)))
            while at + 2 < len(lines) and self._is_units(top.row(at + 1), row):
                at += 1
                self.notes.append(f"Line {lines[at]} of {self.path} was skipped as units.")
            self.skip = int(top.last[at])

    def _is_units(self, cells: list[str], row: list[str]) -> bool:
        """Whether a line under the header has words in place of numbers, or of a date."""
        words = sum(map(is_word, self._over_numbers(cells))) + any(map(_is_date, row))
        values = any(is_number(cell) or _is_date(cell) for cell in cells)
        return len(cells) == self.width and words > 1 and not values

    def _is_header(self, cells: list[str], body: Records, options: Options) -> bool:
        over, known = self._over_numbers(cells), options.guesses.get("header")
        words = set(filter(is_word, over)).difference(options.filler_words)
        if not any(map(is_number, over)) or len(words) > 1:
            return bool(words) or not over
        under, line = body.columns(range(self.width)), f"Line {self.skip + 1} of {self.path}"
        row = cells[: self.width]
        names = [at for at, cell in enumerate(row) if cell.isalpha() and is_word(cell)]
        words.update(cells[at] for at in names if _is_date(under[at].as_py()))
        # pandas writes 0, 1, 2, ... for the names of columns that have none.
        counts = len(cells) > 1 and all(a == str(b) for b, a in enumerate(cells[not cells[0] :]))
        if known or (known is False and not counts):
            return known and bool(words or counts)
        if words or (counts and not (cells[0] and matches(under, r"^\d+$").all())):
            raise InputError(f"{line} could be names or values; set header to true or false.")
        # Wavelengths or years, say, above measurements.
        whole = len(over) > 2 and all(map(str.isdecimal, over)) and len(set(over)) == len(over)
        counts |= whole and matches(body.columns(self.numeric), r"[.,]").mean() > 0.9
        if counts or (0 in names and pc.sum(pc.equal(body.cells, cells[0])).as_py() == 1):
            self.notes.append(f"{line} was read as values; if it holds names, set header to true.")
        return False

    def _names(self, top: Records, at: int, body: Records) -> list[str]:
        names, line = top.row(at), top.lines[at]
        # NumPy's savetxt writes the header as a comment.
        names = names[names[0] == "#" and len(names) > self.width :]
        names[0] = names[0].removeprefix("# ")
        if not any(names[self.width :]):
            del names[self.width :]
        if len(names) == self.width - 1:
            labels = body.columns(0).to_pylist()
            counted = all(map(str.isdecimal, labels)) and len(set(labels)) == len(labels)
            # Between commas, one cell too many may come of a decimal comma.
            sure = self.dialect.delimiter != "," or matches(body.cells, r"^ *-?\d+\.\d").any()
            if not any(body.columns(self.width - 1).to_pylist()):
                names.append("")
            elif sure and (counted or not (0 in self.numeric or any(map(_is_date, labels)))):
                names.insert(0, "")  # R gives its row names no cell in the header
        elif len(names) > self.width > 1:
            fuller = [one for one in np.flatnonzero(top.widths == len(names)) if one > at]
            if any(is_word(top.row(one)[-1]) for one in fuller):
                self.width = len(names)  # a closing note that few rows have
        if len(names) != self.width:
            raise InputError(
                f"Line {line} of {self.path} names {len(names)} columns but the rows have "
                f"{self.width} cells; name every column, or set header to false if that is a "
                "title, decimal to ',' if the numbers have decimal commas, or delimiter."
            )
        return names


def _records(dialect: Dialect, top: str, line: int = 1) -> tuple[Records, Records]:
    """Return the records, and the last of the usual width. The lower half is clear of titles."""
    records = dialect.split(top, line)[0]
    records = records.only(records.filled)
    lower = records.only(slice(len(records.widths) // 2, None))
    usual = max(lower.widths, key=np.bincount(records.widths).__getitem__, default=0)
    return records, lower.only(np.flatnonzero(lower.widths == usual)[-100:])


def dialect_of(top: str, options: Options) -> Dialect:
    """Take the delimiter that leaves most of the text in numbers."""
    bare = re.sub(r"(?<![^,;|\s])'[^'\n]*'(?![^,;|\s])", "", top) if "'" in top else top
    quote = "'" if bare != top and "'" not in bare and '"' not in bare else '"'
    escape = '\\"' in top and bool(re.search(r'\\"[^",;|\t\n]', top)) and "\\"
    marks = options.delimiter or ["", *(mark for mark in ";\t|," if mark in top), " "]
    first, *others = [line.strip() for line in top.split("\n") if line.strip()] or [""]
    if options.decimal == "," and not options.delimiter and not ("," in first and is_word(first)):
        marks = [mark for mark in marks if mark != "," or not all(map(is_number, others[-20:]))]

    def merit(dialect: Dialect) -> tuple[float, ...]:
        records, body = _records(dialect, top)
        if (width := body.widths.max(initial=0)) < 2:
            return (0,)
        cells = body.only(slice(len(body.widths) // 2, None)).columns(range(width))
        found, sizes = votes(cells), np.asarray(pc.binary_length(cells))
        share = sizes[found > 0].sum() / max(1, sizes[found != 0].sum())
        fit = np.mean(records.widths[np.argmax(records.widths == width) :] == width)
        # Text has spaces in it, so they count only where they do plainly better.
        return (share == 1) * fit, dialect.delimiter != " " and share > 0, share * fit

    kinds = [(mark, runs) for mark in marks for runs in (True, False) if mark == " " or not runs]
    return max((Dialect(mark, quote, escape, runs) for mark, runs in kinds), key=merit)


def _decimal(cells: pa.Array, delimiter: str, guesses: Mapping[str, Any]) -> str | None:
    """Return the decimal mark if the cells leave no doubt. A few commas may be typing errors."""
    if matches(cells, _FRACTION % tuple(".,.")).any():
        return "." if delimiter == ";" or matches(cells, r"^-?\d+(,\d{3})+\.\d+$").any() else None
    if delimiter != "," and matches(cells, _FRACTION % tuple(",.,")).sum() >= 5:
        return ","
    return guesses.get("decimal") if guesses.get("delimiter") == delimiter else None
