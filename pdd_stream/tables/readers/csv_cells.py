"""Turning cells of text into numbers, ids and text. A cell that does not fit raises ValueError."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pdd_stream.tables.source import STRINGS
from pdd_stream.tables.times import MAX_LENGTH
from pdd_stream.tables.values import ADDRESS, MISSING, NUMBER, STRAY_QUOTE, UNREADABLE

# The types that an id may be read as, best first. What fits neither is text.
ID_TYPES: list[type] = [np.int64, np.float64]
# More cells than this that look like numbers but cannot be read are no typing errors. The file
# then needs an option such as `decimal`, and is refused even where words are tolerated.
MAX_MISSPELT_NUMBERS = 5


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    """Return a mask of the cells in which a regular expression is found."""
    return np.asarray(pc.match_substring_regex(cells, pattern))


def null_empty(cells: pa.Array) -> pa.Array:
    return pc.if_else(pc.equal(cells, ""), None, cells)


def _null_missing(cells: pa.Array, fillers: Sequence[str] = ()) -> pa.Array:
    blanks = pa.array([*MISSING, *map(str.lower, fillers)])
    return pc.if_else(pc.is_in(pc.utf8_lower(cells), blanks), None, cells)


def classify(cells: pa.Array, fillers: Sequence[str] = ()) -> np.ndarray:
    """Return 1 for each number, -1 for each word and 0 for what is missing."""
    # A damaged number still counts as one, so that it is reported and not dropped with its column.
    cells = pc.replace_substring(cells, UNREADABLE, "")
    numeric = matches(cells, NUMBER) & ~matches(cells, ADDRESS)
    return np.asarray(_null_missing(cells, fillers).is_valid()) * (2 * numeric - 1)


def fits(convert: Callable[..., np.ndarray], *arguments: Any) -> bool:
    """Whether a conversion succeeds."""
    try:
        convert(*arguments)
    except ValueError:
        return False
    return True


def to_numbers(
    cells: pa.Array, decimal: str | None, fillers: Sequence[str] = (), tolerant: bool = False
) -> np.ndarray:
    """Return float64 values, NaN where they are missing. If `tolerant`, words are infinity."""
    try:
        values = _cast_to_float(cells, decimal)
    except ValueError:
        cells = _respell_numbers(cells, decimal, fillers)
        if tolerant:
            is_plain = _is_plain_number(cells, decimal)
            if matches(cells.filter(pc.invert(is_plain)), NUMBER).sum() <= MAX_MISSPELT_NUMBERS:
                cells = pc.if_else(is_plain, cells, "inf")
        values = _cast_to_float(cells, decimal)
    for number in np.flatnonzero(np.abs(values) >= 2**53):  # whole numbers that may be rounded
        text = cells[number].as_py().lstrip("+-")
        if text.isdecimal() and (len(text) > 308 or int(text) != abs(float(values[number]))):
            raise ValueError(text)
    return values


def _is_plain_number(cells: pa.Array, decimal: str | None) -> pa.Array:
    mark = f"[{decimal or '.'}]"
    pattern = rf"^[-+]?((\d+{mark}?\d*|{mark}\d+)(e[-+]?\d+)?|inf|infinity)$"
    return pc.match_substring_regex(cells, pattern)


def _cast_to_float(cells: pa.Array, decimal: str | None) -> np.ndarray:
    if decimal == ",":  # a point is then no decimal mark, so it must fail the cast
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "·"), ",", ".")
    return np.asarray(cells.cast(pa.float64()))


def _respell_numbers(cells: pa.Array, decimal: str | None, fillers: Sequence[str]) -> pa.Array:
    """Return the cells without blanks, thousands marks and other spellings that Arrow refuses."""
    cells = pc.utf8_lower(_null_missing(pc.utf8_trim_whitespace(cells), fillers))
    for written, plain in (("−", "-"), ("d+", "e+"), ("d-", "e-")):  # d is Fortran's e
        cells = pc.replace_substring(cells, written, plain)
    for word, digit in (("true", "1"), ("false", "0")):
        cells = pc.if_else(pc.equal(cells, word), digit, cells)
    # Commas and points mark thousands only once the decimal mark is known.
    marks = "[ '\u2019\u00a0\u202f" + {None: "]", ".": ",]", ",": ".]"}[decimal]
    pattern = rf"^[-+]?[1-9]\d{{0,2}}({marks}\d{{3}})+([{decimal or '.'}]\d*)?$"
    is_grouped = pc.match_substring_regex(cells, pattern)
    if pc.any(is_grouped).as_py():
        cells = pc.if_else(is_grouped, pc.replace_substring_regex(cells, marks, ""), cells)
    return cells


def to_plain_numbers(cells: pa.Array, decimal: str | None, fillers: Sequence[str]) -> pa.Array:
    """Return numbers as text that any program reads, and null for what is missing. Words stay."""
    with suppress(ValueError):  # most cells are plain already, or empty
        present = null_empty(cells)
        if decimal != "," and not pc.any(pc.is_nan(present.cast(pa.float64()))).as_py():
            return present
    cells = pc.utf8_trim_whitespace(cells)
    plain = _respell_numbers(cells, decimal, fillers)
    is_truth = pc.match_substring_regex(cells, "^(?i:true|false)$")
    is_number = pc.and_not(_is_plain_number(plain, decimal), is_truth)
    plain = pc.replace_substring(plain, decimal or ".", ".")
    # What is written plainly keeps its very spelling, such as the E of a code like 12E3.
    is_respelt = pc.and_(is_number, pc.not_equal(plain, pc.utf8_lower(cells)))
    return pc.if_else(is_respelt, plain, cells)


def to_ids(cells: pa.Array, dtype: type) -> np.ndarray:
    """Return numbers of one of the `ID_TYPES`, if all would be printed as they are written."""
    values = null_empty(cells).cast(pa.from_numpy_dtype(dtype))
    if dtype is np.float64:
        cells = pc.replace_substring_regex(cells, r"\.0$", "")
    if not values.cast(pa.string()).fill_null("").equals(cells):
        raise ValueError("these would not be printed as they are written")
    ids = np.asarray(values.fill_null(0))
    return np.ma.MaskedArray(ids, values.is_null()) if values.null_count else ids


def to_text(cells: pa.Array) -> np.ndarray:
    if matches(cells, f"[{UNREADABLE}{STRAY_QUOTE}]").any():
        raise ValueError("these are damaged")
    return np.array(cells.to_pylist(), STRINGS)


def to_bytes(cells: pa.Array) -> np.ndarray:
    """Return cells for the parser of times, which is much quicker than by way of `to_text`."""
    shortest, longest = pc.min_max(pc.binary_length(cells)).as_py().values()
    if shortest and shortest == longest <= MAX_LENGTH:
        fixed = cells.cast(pa.binary(longest))
        return np.frombuffer(fixed.buffers()[1], f"S{longest}", len(fixed), fixed.offset * longest)
    cells = pc.utf8_slice_codeunits(cells, 0, MAX_LENGTH)
    return np.asarray(cells.cast(pa.binary())).astype("S")


def explain_misfit(cell: str, decimal: str | None) -> str:
    """Say why a cell is no number, or no text."""
    cell = cell.strip()
    if UNREADABLE in cell:
        return "is damaged or in another encoding; set encoding, such as cp1252, or exclude it"
    if STRAY_QUOTE in cell:
        return "opens a quote that does not close; repair it"
    if re.fullmatch(r"[-+]?[0-9]+", cell):
        return "float64 cannot hold exactly; make it the index, or exclude it"
    if re.fullmatch(r"[-+]?\d[\d ]*[.,][\d.,]*", cell):
        mark = decimal or "."
        return f"is not a number with the decimal mark {mark!r}; set decimal to ',' or '.'"
    return "is not a plain number; repair it, name it in na_values, or exclude the column"
