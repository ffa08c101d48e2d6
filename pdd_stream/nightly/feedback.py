"""The feedback file, in which operators say which periods were faults and which were normal."""

import csv
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pdd_stream.model.intervals import has_times
from pdd_stream.nightly.timeline import DAY, split_by_group
from pdd_stream.runtime.errors import warn
from pdd_stream.tables import TableReader
from pdd_stream.tables.ids import spell_id
from pdd_stream.tables.times import list_readings, parse_time
from pdd_stream.tables.timezones import localize
from pdd_stream.tables.values import unescape_formulas

COLUMNS = ("group", "from", "to", "verdict")
VERDICTS = ("fault", "normal")
_SECOND, _MINUTE, _OPEN_END = 10**6, 60 * 10**6, 2**62


class Period(NamedTuple):
    """From `first` to `last`, both included. A `group` of None stands for every group."""

    group: str | None
    first: float
    last: float


class Periods:
    """Any number of periods, which may overlap."""

    def __init__(self, periods: Iterable[Period] = ()) -> None:
        self.periods, ends_of = list(periods), defaultdict(list)
        for group, first, last in self.periods:
            ends_of[group].append((first, last))
        # For each group: the starts in order, and how far the periods up to each one reach.
        self._ends: dict[str | None, tuple[np.ndarray, np.ndarray]] = {}
        for group, ends in ends_of.items():
            firsts, lasts = np.array(sorted(ends)).T
            self._ends[group] = firsts, np.maximum.accumulate(lasts)

    def __bool__(self) -> bool:
        return bool(self._ends)

    def overlap(self, group: str | None, first: float, last: float) -> bool:
        """Say whether a period of this group, or of any for None, overlaps `first` to `last`."""
        groups = self._ends if group is None else (None, group)
        return any(self._overlap(name, np.array([first]), np.array([last]))[0] for name in groups)

    def contain(self, group: np.ndarray | None, keys: np.ndarray) -> np.ndarray:
        """Return the mask of the rows that lie in a period, given their groups and their keys."""
        inside = self._overlap(None, keys, keys)
        if self._ends.keys() - {None}:
            for name, rows in split_by_group(group, np.arange(len(keys))):
                inside[rows] |= self._overlap(name, keys[rows], keys[rows])
        return inside

    def _overlap(self, group: str | None, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        if group not in self._ends:
            return np.zeros(len(first), bool)
        firsts, lasts = self._ends[group]
        at = np.searchsorted(firsts, last, "right") - 1
        return (at >= 0) & (lasts[at] >= first)


class Feedback(NamedTuple):
    """The lines that could be read, and a sentence on each that could not."""

    faults: Periods = Periods()
    normal: Periods = Periods()
    problems: Sequence[str] = ()
    is_readable: bool = True


def read_feedback(
    path: Path, table: TableReader, groups: Collection[str], reading: dict[str, str]
) -> Feedback:
    """Read the periods in terms of the index of `table`, which was opened with the keys `reading`.

    `groups` are those that the job has seen.
    """
    try:
        lines = _read_lines(path, reading.get("encoding"), str(table.group_name), any(groups))
    except (OSError, ValueError, csv.Error) as error:
        return Feedback(problems=[f"{path} cannot be read: {error}."], is_readable=False)
    cells = [cell for _, first, last, _ in lines.values() for cell in (first, last) if cell]
    parse_end, problems = _choose_parser(table, cells, reading), []
    periods: dict[str, list[Period]] = {verdict: [] for verdict in VERDICTS}
    for number, (group, first, last, verdict) in lines.items():
        try:
            if verdict not in VERDICTS:
                raise ValueError(f"has {verdict[:40]!r} where 'fault' or 'normal' should be")
            if not first:
                raise ValueError("needs a value under from")
            low, high = parse_end(first)[0], parse_end(last)[1] if last else _OPEN_END
            if low > high:
                raise ValueError("ends before it starts")
        except ValueError as error:
            problems.append(f"Line {number} of {path} {error}; correct it.")
            continue
        # A name that is copied from an incident list may have been kept from being a formula.
        name = spell_id(group if group in groups else unescape_formulas(group).removeprefix("'"))
        if name and name not in groups:
            warn(f"Line {number} of {path} names the group {name!r}, which no input has.")
        periods[verdict].append(Period(name or None, low, high))
    return Feedback(Periods(periods["fault"]), Periods(periods["normal"]), problems)


def _read_lines(
    path: Path, encoding: str | None, group_name: str, has_groups: bool
) -> dict[int, list[str]]:
    """Return the cells under COLUMNS by line number.

    The file is not opened as a table, since that would refuse all lines for one of another length.
    """
    text = path.read_text(encoding or "utf-8").removeprefix("\ufeff")
    lines = ["\n" if line.lstrip().startswith("#") else line for line in text.splitlines(True)]
    # The first line has no notes or decimal commas to mislead a guess.
    first_line = next((line for line in lines if line.strip()), "")
    reader = csv.reader(lines, delimiter=max(",;\t|", key=first_line.count), skipinitialspace=True)
    rows = {}
    for row in reader:
        if "".join(row).strip():
            rows[reader.line_num] = [cell.strip() for cell in row]

    places: list[int | None] = [0, 1, 2, 3]
    synonyms = {"start": "from", "end": "to", group_name.lower(): "group"}
    header = [synonyms.get(cell.lower(), cell.lower()) for cell in next(iter(rows.values()), [])]
    if "from" in header and "to" in header:
        del rows[min(rows)]
        start, stop = header.index("from"), header.index("to")
        group = header.index("group") if "group" in header else 0 if start else None
        if group is None and has_groups and len(header) >= len(COLUMNS):
            raise ValueError("its header has no column 'group'; add one, empty for all groups")
        places = [group, start, stop, header.index("verdict") if "verdict" in header else stop + 1]

    picked = {}
    for number, row in rows.items():
        *period, verdict = (row[at] if at is not None and at < len(row) else "" for at in places)
        # A line that is pasted from an incident list has its verdict last.
        is_pasted = verdict.lower() not in VERDICTS and row[-1].lower() in VERDICTS
        picked[number] = [*period, (row[-1] if is_pasted else verdict).lower()]
    return picked


def _choose_parser(
    table: TableReader, cells: list[str], reading: dict[str, str]
) -> Callable[[str], tuple[float, float]]:
    """Return a function that gives the first and the last index value that a cell stands for."""
    is_numbered = "index" in table.id_types and table.id_types["index"].kind in "iuf"
    # A 13th anywhere in the file tells whether days or months come first.
    readings = map(list_readings, cells if has_times(table) else ())
    orders = {order for ways in readings if len(ways) == 1 for order in ways} & {"dmy", "mdy"}
    order = min(orders) if len(orders) == 1 else None

    def parse_number(cell: str) -> tuple[float, float]:
        if not is_numbered:
            raise ValueError("cannot be used, since the job has no index of times or numbers")
        if not re.fullmatch(r"[-+]?\d+(\.\d*)?", cell):
            raise ValueError(f"has {cell[:40]!r} where a number like those of the index should be")
        return float(cell), float(cell)

    def parse_times(cell: str) -> tuple[float, float]:
        # A cell may be spelt as in the data, or as in an incident list.
        for options in ({"time_format": reading.get("time_format")}, {"order": order}, {}):
            try:
                time, has_zone = parse_time(cell, **options)
            except ValueError:
                continue
            # It stands for the whole day, minute or second that it names.
            clock = re.search(r"\d:\d\d(:\d\d)?", cell)
            length = DAY if not clock else _SECOND if clock[1] else _MINUTE
            ends = time.astype("M8[us]") + np.array([0, length - 1], "m8[us]")
            if "timezone" in reading and not has_zone:
                ends = localize(ends, reading["timezone"])
            first, last = ends.astype("M8[us]").astype(np.int64).tolist()
            return first, last
        cause = (
            "in which the day could be the month" if list_readings(cell) else "which is not a time"
        )
        raise ValueError(f"has {cell[:40]!r}, {cause} (write it as 2026-03-05 14:30)")

    return parse_times if has_times(table) else parse_number
