"""Turning a CSV file's cells into numbers, whole numbers and dates, refusing any that misfit."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pdd_stream.tables.formats.arrow import as_numpy
from pdd_stream.tables.formats.csv_layout import database
from pdd_stream.tables.formats.words import MISSING, is_number

_MISSING = pa.array(MISSING)
_WHOLE = re.compile(r"-?(0|[1-9]\d{0,18})")

ISO_TYPES = [pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC")]
TIMES = ["", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p"]
# Each entry lists spellings of a day that cannot be mistaken for one another.
DAYS = [
    *(
        [mark.join(order)]
        for mark in "/.-"
        for year in ("%Y", "%y")
        for order in (("%d", "%m", year), ("%m", "%d", year), (year, "%m", "%d"))
        # Nobody puts the month first between points, and a short year leads only between dashes.
        if (order[0], mark) not in (("%m", "."), ("%y", "."), ("%y", "/"))
    ),
    *(
        [spelling, spelling.replace("%b", "%B")]
        for spelling in ("%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%b %d %Y")
    ),
]


class CellError(ValueError):
    """The cell with this number is at fault; the arguments are that, the cause and the remedy."""


class Kind(NamedTuple):
    """A way to read a column."""

    dtype: np.dtype
    read: Callable[[pa.Array], np.ndarray]
    spelling: str = ""


def _cleaned(cells: pa.Array) -> pa.Array:
    """Trim the cells, and make those that mean "missing" null."""
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(pc.utf8_lower(cells), _MISSING), None, cells)


def _cast(cells: pa.Array, kind: pa.DataType, cause: str, remedy: str) -> pa.Array:
    try:
        return cells.cast(kind)
    except pa.ArrowInvalid:
        low, high = 0, len(cells)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            cells[low:middle].cast(kind)
            low = middle
        except pa.ArrowInvalid:
            high = middle
    raise CellError(low, cause, remedy)


def numbers(cells: pa.Array, decimal: str | None) -> np.ndarray:
    """Return float64 values, NaN where they are missing."""
    try:
        values = None if decimal == "," else cells.cast(pa.float64())
    except pa.ArrowInvalid:
        values = None
    if values is None:
        cells = _respelt(_cleaned(cells), decimal)
        try:
            values = _cast(cells, pa.float64(), "", "")
        except CellError as error:
            raise CellError(
                error.args[0], *_why_not(cells[error.args[0]].as_py(), decimal)
            ) from None
    found = as_numpy(values)
    for at in np.flatnonzero(np.abs(found) >= 2**53):
        text = cells[at].as_py().lstrip("+-")
        if text.isdecimal() and (len(text) > 308 or int(text) != abs(float(found[at]))):
            raise CellError(at, "float64 cannot hold exactly", "make it the index, or exclude it")
    return found


def _respelt(cells: pa.Array, decimal: str | None) -> pa.Array:
    """Write numbers as Arrow reads them. Thousands marks count only once the decimal is known."""
    cells = pc.replace_substring(cells, "−", "-")
    for word, digit in (("true", "1"), ("false", "0")):
        cells = pc.if_else(pc.equal(pc.utf8_lower(cells), word), digit, cells)
    marks = "[ '\u2019\u00a0\u202f" + {None: "]", ".": ",]", ",": ".]"}[decimal]
    pattern = rf"^[-+]?[1-9]\d{{0,2}}({marks}\d{{3}})+([{decimal or '.'}]\d*)?$"
    grouped = pc.match_substring_regex(cells, pattern)
    if pc.any(grouped).as_py():
        cells = pc.if_else(grouped, pc.replace_substring_regex(cells, marks, ""), cells)
    if decimal == ",":
        # A point that is left is no decimal mark, so it must fail the cast.
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "·"), ",", ".")
    return cells


def _why_not(cell: str, decimal: str | None) -> tuple[str, str]:
    if decimal is None and "," in cell and is_number(cell):
        return (
            "has a comma in it",
            "set decimal to ',' if that is the decimal mark, or to '.' if it marks thousands",
        )
    if decimal and {".": ",", ",": "·"}[decimal] in cell:
        return f"is not a number with the decimal mark {decimal!r}", "check decimal, or repair it"
    return "is not a plain number", "repair or empty that cell, or exclude the column"


def _whole_numbers(cells: pa.Array) -> np.ndarray:
    fault = "is not a whole number like those above it", "repair it"
    return as_numpy(_cast(pc.utf8_trim_whitespace(cells), pa.int64(), *fault))


def _text(cells: pa.Array) -> np.ndarray:
    return np.array(pc.utf8_trim_whitespace(cells).to_pylist(), str)


TEXT_KIND = Kind(np.dtype(str), _text)
WHOLE_KIND = Kind(np.dtype(np.int64), _whole_numbers)
_UNLIKE = "is not a date like those above it", "repair it"


def are_whole(sample: list[str]) -> bool:
    return all(_WHOLE.fullmatch(cell) and abs(int(cell)) < 2**63 for cell in sample)


def _iso_kind(kind: pa.DataType) -> Kind:
    return Kind(
        np.dtype(f"M8[{kind.unit}]"), lambda cells: as_numpy(_cast(_cleaned(cells), kind, *_UNLIKE))
    )


def _spelt_kind(days: list[str]) -> Kind:
    spellings = ", ".join(f"'{day}{time}'" for day in days for time in TIMES)

    def read(cells: pa.Array) -> np.ndarray:
        cells = _cleaned(cells)
        with database() as connection:
            connection.register("cells", pa.table({"cell": cells}))
            query = connection.execute(
                f"SELECT try_strptime(cell, [{spellings}]) AS day FROM cells"
            )
            dates = np.ma.filled(query.fetchnumpy()["day"].astype("M8[us]"), np.datetime64("NaT"))
        # %Y also takes a year of two digits, as one in the first century.
        wrong = ~(dates >= np.datetime64("1000")) & as_numpy(cells.is_valid())
        if wrong.any():
            raise CellError(int(wrong.argmax()), *_UNLIKE)
        return dates

    return Kind(np.dtype("M8[us]"), read, days[0])


def _fitting(kinds: Iterable[Kind], cells: pa.Array) -> list[Kind]:
    found = []
    for kind in kinds:
        try:
            kind.read(cells)
        except CellError:
            continue
        found.append(kind)
    return found


def date_kinds(sample: list[str], column: Iterable[pa.Array]) -> list[Kind]:
    """Return the ways to read a column as dates: none, one, or several that disagree.

    The whole `column` is consulted only for as long as the day could be the month.
    """
    cells = pa.array(sample, pa.string())
    if iso := _fitting(map(_iso_kind, ISO_TYPES), cells):
        return iso[:1]
    days = [day for day in DAYS if day[0][2] in sample[0]]
    kinds = _fitting(map(_spelt_kind, days), cells)
    if len(kinds) > 1:
        for cells in column:
            kinds = _fitting(kinds, cells)
            if len(kinds) < 2:
                break
    return kinds
