# moved: only until the nightly job parses its times with tables.times
"""Turning cells of text into numbers, ids and dates. Cells that misfit raise a ValueError."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pdd_stream.tables.source import STRINGS
from pdd_stream.tables.values import ADDRESS, MISSING, NUMBER, STRAY_QUOTE, UNREADABLE

_MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_D, _M, _Y = r"(?P<d>\d\d?)", rf"(?P<m>\d\d?|(?:{_MONTH})[a-z]*)", r"(?P<y>\d\d|\d{4})"
# Nobody puts the month first between points, and a short year leads only between dashes.
ORDERS = {
    "dmy": f"{_D}[-/. ]{_M}[-/. ]{_Y}",
    "mdy": f"{_M}[-/ ]{_D},?[-/ ]{_Y}",
    "ymd": rf"(?P<y>\d{{4}}|\d\d(?=-))[-/.](?P<m>\d\d?)[-/.]{_D}",
}


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(cells, pattern))


def _nulled(cells: pa.Array, fillers: Sequence[str] = ()) -> pa.Array:
    blanks = pa.array([*MISSING, *map(str.lower, fillers)])
    return pc.if_else(pc.is_in(pc.utf8_lower(cells), blanks), None, cells)


def votes(cells: pa.Array, fillers: Sequence[str] = ()) -> np.ndarray:
    """Return 1 for each number, -1 for each word and 0 for what is missing."""
    # A damaged number still counts as one, so that it is reported and not dropped with its column.
    cells = pc.replace_substring(cells, UNREADABLE, "")
    numeric = matches(cells, NUMBER) & ~matches(cells, ADDRESS)
    return np.asarray(_nulled(cells, fillers).is_valid()) * (2 * numeric - 1)


def fits(read: Callable[[pa.Array], np.ndarray], cells: pa.Array) -> bool:
    try:
        return read(cells) is not None
    except ValueError:
        return False


def numbers(cells: pa.Array, decimal: str | None, fillers: Sequence[str] = ()) -> np.ndarray:
    """Return float64 values, NaN where they are missing."""

    def cast(cells: pa.Array) -> np.ndarray:
        if decimal == ",":  # a point is then no decimal mark, so it must fail the cast
            cells = pc.replace_substring(pc.replace_substring(cells, ".", "·"), ",", ".")
        return np.asarray(cells.cast(pa.float64()))

    try:
        values = cast(cells)
    except ValueError:
        cells = pc.utf8_lower(_nulled(pc.utf8_trim_whitespace(cells), fillers))
        for written, plain in (("−", "-"), ("d+", "e+"), ("d-", "e-")):  # d is Fortran's e
            cells = pc.replace_substring(cells, written, plain)
        for word, digit in (("true", "1"), ("false", "0")):
            cells = pc.if_else(pc.equal(cells, word), digit, cells)
        # Commas and points mark thousands only once the decimal mark is known.
        marks = "[ '\u2019\u00a0\u202f" + {None: "]", ".": ",]", ",": ".]"}[decimal]
        pattern = rf"^[-+]?[1-9]\d{{0,2}}({marks}\d{{3}})+([{decimal or '.'}]\d*)?$"
        if pc.any(grouped := pc.match_substring_regex(cells, pattern)).as_py():
            cells = pc.if_else(grouped, pc.replace_substring_regex(cells, marks, ""), cells)
        values = cast(cells)
    for at in np.flatnonzero(np.abs(values) >= 2**53):
        text = cells[at].as_py().lstrip("+-")
        if text.isdecimal() and (len(text) > 308 or int(text) != abs(float(values[at]))):
            raise ValueError(text)
    return values


def texts(cells: pa.Array) -> np.ndarray:
    if matches(cells, f"[{UNREADABLE}{STRAY_QUOTE}]").any():
        raise ValueError("these are damaged")
    return np.array(cells.to_pylist(), STRINGS)


def why_not(cell: str, decimal: str | None) -> str:
    """Say why a cell is no number, or no text."""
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


@dataclass(frozen=True)
class IdKind:
    """A way to read an id that loses nothing. `order` is that of a date not in ISO form."""

    type: pa.DataType
    order: str = ""

    def __call__(self, cells: pa.Array) -> np.ndarray:
        if pa.types.is_timestamp(self.type):
            cells = pc.replace_substring(_nulled(cells), " UTC", "Z")
            return np.asarray((self._iso(cells) if self.order else cells).cast(self.type))
        values = pc.if_else(pc.equal(cells, ""), None, cells).cast(self.type)
        if self.type == pa.float64():
            cells = pc.replace_substring_regex(cells, r"\.0$", "")
        if not values.cast(pa.string()).fill_null("").equals(cells):
            raise ValueError("these would not be printed as they are written")
        found = np.asarray(values.fill_null(0))
        return np.ma.MaskedArray(found, values.is_null()) if values.null_count else found

    def _iso(self, cells: pa.Array) -> pa.Array:
        """Respell each distinct hour. What follows is the same in ISO form, to the nanosecond."""
        hours = pc.replace_substring_regex(cells, r":[\d:.]+ ?", ":").dictionary_encode()
        respelt = pa.array(map(self._hour, hours.dictionary.to_pylist()), pa.string())
        rest = pc.replace_substring_regex(cells, r"^[^:]+| ?[AaPp][Mm]$", "")
        return pc.binary_join_element_wise(respelt.take(hours.indices), rest, "")

    def _hour(self, cell: str) -> str:
        clock = r"(?:,?[ t]+(?P<H>\d\d?):(?P<p>[ap]m)?)?"
        if not (part := re.fullmatch(ORDERS[self.order] + clock, cell.lower())):
            raise ValueError(cell)
        year, month, hour = int(part["y"]), part["m"], int(part["H"] or 0)
        year += 0 if year > 99 else 2000 if year < 69 else 1900
        month = int(month) if month.isdecimal() else _MONTH.index(month[:3]) // 4 + 1
        hour = hour % 12 + 12 * (part["p"] == "pm") if part["p"] else hour
        return datetime(year, month, int(part["d"]), hour).isoformat(timespec="hours")


# Best first. What fits none of them is text.
ID_KINDS = [IdKind(pa.int64()), IdKind(pa.float64())]
ID_KINDS += [IdKind(pa.timestamp(unit, zone)) for unit in ("us", "ns") for zone in (None, "UTC")]
ID_KINDS += [IdKind(pa.timestamp(unit), order) for order in ORDERS for unit in ("us", "ns")]


def fitting(kinds: list[IdKind], cells: pa.Array) -> list[IdKind]:
    """Return the best kind that fits, or one for each order that dates could be in."""
    found: dict[str, IdKind] = {}
    for kind in kinds:
        # The first cell rules most kinds out at no cost.
        if not found.keys() & {"", kind.order} and fits(kind, cells[:1]) and fits(kind, cells):
            found[kind.order] = kind
    return list(found.values())
