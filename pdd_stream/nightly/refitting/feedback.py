"""The operators' word on what was a fault and what was normal: a CSV file that they edit."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from pdd_stream.model.alarms.gaps import microseconds
from pdd_stream.nightly.inputs.deliveries import DAY
from pdd_stream.nightly.refitting.periods import Period
from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.tables.ids import spelling
from pdd_stream.tables.options import parse_options

NAMES = ("group", "from", "to", "verdict")
VERDICTS = ("fault", "normal")
_OTHER_NAMES = {"start": "from", "end": "to"}
_MINUTE, _OPEN_END = 60 * 10**6, 2**62


@dataclass
class Feedback:
    """The lines that could be read, and a sentence on each that could not."""

    faults: list[Period] = field(default_factory=list)
    normal: list[Period] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    is_readable: bool = True


def read_feedback(
    path: Path, index: str, group_name: object, groups: Collection[str], encoding: str | None
) -> Feedback:
    """`index` is "time", "number" or "other". `groups` are those that the job has seen."""
    feedback = Feedback()
    try:
        lines = _lines(path, encoding)
    except InputError as error:
        return Feedback(problems=[str(error)], is_readable=False)
    places = _places(lines[0][1], str(group_name).lower()) if lines else None
    if places and places[0] is None and any(groups) and len(lines[0][1]) > len(NAMES) - 1:
        problem = f"The header of {path} has no column 'group'; add one, empty for all groups."
        return Feedback(problems=[problem], is_readable=False)
    rows = [(line, _picked(cells, places)) for line, cells in lines[places is not None :]]
    ends = (
        _TimeCells([cell for _, cells in rows for cell in cells[1:3]]) if index == "time" else None
    )
    for line, (group, first, last, verdict) in rows:
        try:
            if (verdict := verdict.lower()) not in VERDICTS:
                raise ValueError(f"has {verdict[:40]!r} where 'fault' or 'normal' should be")
            if index == "other":
                raise ValueError("cannot be used, since the job has no index of times or numbers")
            if not first:
                raise ValueError("needs a value under from")
            low = ends.first(first) if ends else _number(first)
            high = (ends.last(last) if ends else _number(last)) if last else _OPEN_END
            if low > high:
                raise ValueError("ends before it starts")
        except ValueError as error:
            feedback.problems.append(f"Line {line} of {path} {error}; correct it.")
            continue
        if group not in groups:
            group = group.removeprefix("'")  # which keeps a name in a list from being a formula
        if (group := spelling(group)) and group not in groups:
            warn(f"Line {line} of {path} names the group {group!r}, which no input has.")
        periods = feedback.faults if verdict == "fault" else feedback.normal
        periods.append(Period(group or None, low, high))
    return feedback


def _lines(path: Path, encoding: str | None) -> list[tuple[int, list[str]]]:
    """The cells of each line as the table opener splits them, not yet made dates of."""
    from pdd_stream.tables.formats.text.layout import dialect_of, is_comment
    from pdd_stream.tables.formats.text.parsing import BLOCK, LONGEST, file_text

    text = partial(file_text, str(path), None, encoding or "UTF-8", BLOCK, LONGEST)
    top = [line for line in next(text(), "").split("\n") if line.strip() and not is_comment(line)]
    # The first line has no notes or decimal commas to mislead a guess.
    dialect = dialect_of("".join(top[:1]) + "\n", parse_options()[0])
    return [
        (int(records.lines[at]), cells)
        for records in dialect.read(text(), 0, LONGEST, str(path))
        for at in np.flatnonzero(records.filled)
        if not is_comment((cells := records.row(at))[0])
    ]


def _places(cells: list[str], group_name: str) -> list[int | None] | None:
    """Where a header puts each of `NAMES`; None if these cells are no header."""
    others = _OTHER_NAMES | {group_name: "group"}
    names = [others.get(cell.lower(), cell.lower()) for cell in cells]
    if not {"from", "to"} <= set(names):
        return None
    places = [names.index(name) if name in names else None for name in NAMES]
    if places[0] is None and names.index("from"):
        places[0] = 0
    places[3] = names.index("to") + 1 if places[3] is None else places[3]
    return places


def _picked(cells: list[str], places: list[int | None] | None) -> list[str]:
    """The cells under `NAMES`. A line that is pasted from an incident list has its verdict last."""
    found = [cells[at] if at is not None and at < len(cells) else "" for at in places or range(4)]
    if found[3].lower() not in VERDICTS and cells[-1].lower() in VERDICTS:
        found[3] = cells[-1]
    return found


def _number(cell: str) -> float:
    if not re.fullmatch(r"[-+]?\d+(\.\d*)?", cell):
        raise ValueError(f"has {cell[:40]!r} where a number like those of the index should be")
    return float(cell)


class _TimeCells:
    """Reads each cell on its own, so that a file may mix dates, times and zones."""

    def __init__(self, cells: list[str]) -> None:
        self._readings = {cell: self._ways(cell) for cell in cells if cell}
        # A 13th anywhere in the file tells whether days or months come first.
        sure = {order for ways in self._readings.values() if len(ways) == 1 for order in ways}
        self._orders = sure & {"dmy", "mdy"}

    def first(self, cell: str) -> int:
        ways = self._readings[cell]
        if "." in cell.partition(" ")[0] or len(self._orders) != 1:
            times = set(ways.values())
        else:
            times = {ways[one] for one in self._orders & set(ways)} or set(ways.values())
        if len(times) != 1:
            cause = "in which the day could be the month" if times else "which is not a time"
            raise ValueError(f"has {cell[:40]!r}, {cause} (write it as 2026-03-05 14:30)")
        return times.pop()

    def last(self, cell: str) -> int:
        """The end of the day, minute or second that is named."""
        clock = re.search(r"\d:\d\d(:\d\d)?", cell)
        return self.first(cell) + (DAY if not clock else 10**6 if clock[1] else _MINUTE) - 1

    @staticmethod
    def _ways(cell: str) -> dict[str, int]:
        import pyarrow as pa

        from pdd_stream.tables.formats.text.conversion import ID_KINDS, fitting

        cells = pa.array([re.sub(r"(?i) *(utc|z)$", "Z", re.sub(r" (?=[-+][\d:]+$)", "", cell))])
        kinds = fitting([one for one in ID_KINDS if pa.types.is_timestamp(one.type)], cells)
        found = {
            one.order: microseconds(one(cells)) for one in kinds if not np.isnat(one(cells)[0])
        }
        return {order: int(times[0]) for order, times in found.items() if times is not None}
