"""Reading the columns that are not features: the index, group, label, categories and filters.

Their values are never altered, except that times are parsed and those with a zone are given in UTC.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.tables.ids import spell_ids, to_ids
from pdd_stream.tables.schema import ColumnFinder
from pdd_stream.tables.source import SAMPLE, Batch, Pick, Source, as_text
from pdd_stream.tables.spec import Column, ReadSpec
from pdd_stream.tables.times import TimeParser, TimeSurvey
from pdd_stream.tables.timezones import RepeatedHours, convert_local
from pdd_stream.tables.values import unescape_formulas

# A column that holds times for this many rows is taken to go on doing so.
SURVEY_ROWS = 10 * SAMPLE


class IdColumn:
    """One column of a source, read as ids."""

    # Set if the cells are text or numbers that spell times.
    parser: TimeParser | None = None
    # The zone of the times that name none.
    timezone: str | None = None
    # The rows whose local time is the second occurrence of an hour that the clocks repeat.
    second_pass: Sequence[int] | np.ndarray = ()
    # Whether a time that cannot be read becomes NaT, and is no error.
    tolerant = False
    # Whether its text has the apostrophes that keep our own CSV files from running as formulas.
    is_escaped = False
    _has_warned = False

    def __init__(self, source: Source, pick: Pick, name: Column) -> None:
        self.source, self.name = source, name
        self.field, self.number = pick
        self.dtype, self.utc = self.field.dtype, self.field.utc
        self.notes: list[str] = []

    def read(self, batch: Batch, rows: range | np.ndarray) -> np.ndarray:
        """Return the column of a batch, whose `rows` are numbered within the source."""
        cells = batch[self.field][:, self.number]
        if self.is_escaped and self.dtype.kind == "U":
            return as_text(np.array(list(map(unescape_formulas, cells.tolist())), object))
        if not (self.parser or self.timezone):
            return cells
        times, is_local, failed = self._parse(cells)
        if self.parser and self.parser.time_format:
            cause = f"does not fit {self.parser.time_format!r}; repair it, or set time_format"
        else:
            cause = "is not a date like those above; repair it, or set time_format"
        self._refuse(failed, cells, rows, cause)
        if not self.timezone:
            differs = (is_local == self.utc) & ~np.isnat(times)
            has_zone = "has no zone" if self.utc else "has a zone"
            self._refuse(differs, cells, rows, f"{has_zone}, unlike those above; set timezone")
            times[differs] = "NaT"
            return times
        missing = np.array("NaT", times.dtype)
        local = convert_local(np.where(is_local, times, missing), self.timezone)
        cause = f"the clocks of {self.timezone} skipped; check timezone"
        self._refuse(local.skipped, cells, rows, cause)
        converted = local.first
        if len(self.second_pass):
            converted = np.where(np.isin(rows, self.second_pass), local.second, converted)
        return np.where(local.skipped, missing, np.where(is_local, converted, times))

    def _parse(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the times, which of them name no zone, and which cells are no times."""
        if self.parser is None:
            return to_ids(cells), np.ones(len(cells), bool), np.zeros(len(cells), bool)
        parsed = self.parser.parse(_as_text(cells))
        return parsed.times, ~parsed.zoned, parsed.failed

    def _refuse(self, wrong: np.ndarray, cells: np.ndarray, rows: Any, cause: str) -> None:
        if not wrong.any():
            return
        cell = cells[wrong.argmax()]
        text = cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)
        message = (
            f"Column {self.name!r} holds {text[:60]!r} in row {rows[wrong.argmax()]} of "
            f"{self.source.label}, which {cause}."
        )
        if not self.tolerant:
            raise InputError(message)
        if not self._has_warned:
            self._has_warned = True
            warn(f"{message} Such rows are given no time.")

    def find_repeated_hours(self, group: "IdColumn | None") -> RepeatedHours:
        """Read the whole column, to find its rows in hours that the clocks repeat."""
        assert self.timezone is not None
        key = ("repeated hours", self.name, group and group.name, self.parser, self.timezone)
        if key not in self.source.memo:
            found = RepeatedHours(self.timezone)
            fields = list(dict.fromkeys(column.field for column in (self, group) if column))
            for batch in self.source.batches(fields, SURVEY_ROWS, self.source.min_memory(fields)):
                times, is_local, _ = self._parse(batch[self.field][:, self.number])
                groups = None if group is None else batch[group.field][:, group.number]
                found.add(np.where(is_local, times, np.array("NaT", times.dtype)), groups)
            self.source.memo[key] = found
        return self.source.memo[key]


def _as_text(cells: np.ndarray) -> np.ndarray:
    return np.asarray(cells) if cells.dtype.kind in "SUT" else spell_ids(to_ids(cells))


class _Spelling(NamedTuple):
    """How a column spells its times. Without a parser, it is read as it stands."""

    parser: TimeParser | None = None
    has_zoned: bool = False
    note: str = ""


def open_id_column(
    source: Source,
    pick: Pick,
    name: Column,
    options: ReadSpec,
    use: str,
    others: Sequence[Source] = (),
) -> IdColumn:
    """Return a column for its `use`: one of the `ID_ROLES`, "category", "filter" or "range".

    `time_format` and `timezone` apply to the index and to `where`. `others` are the sources that
    are read with this one, whose dates may tell the day from the month.
    """
    column = IdColumn(source, pick, name)
    if use in ("index", "filter", "range"):
        column.tolerant = options.tolerates_bad_rows
    elif options.time_format or options.timezone:
        options = replace(options, time_format=None, timezone=None)
    is_text = column.dtype.kind == "U"
    is_asked = options.time_format and column.dtype.kind != "M"
    may_be_times = is_text and (source.is_untyped or options.timezone or use == "range")
    if (is_asked or may_be_times) and not column.field.blank:
        order = options.guesses.get("date_order")
        key = ("times", name, use, options.time_format, options.timezone, order, column.tolerant)
        if key not in source.memo:
            source.memo[key] = _find_spelling(column, options, use, others)
        column.parser, has_zoned, note = source.memo[key]
        column.notes += [note] if note else []
        if column.parser:
            column.field, column.number = source.as_bytes(pick)
            column.dtype, column.utc = np.dtype(f"M8[{column.parser.unit}]"), has_zoned
    if options.timezone and column.dtype.kind == "M" and not column.field.utc:
        column.timezone, column.utc = options.timezone, True
        column.dtype = np.promote_types(column.dtype, "M8[s]")
    return column


def _find_spelling(
    column: IdColumn, options: ReadSpec, use: str, others: Sequence[Source]
) -> _Spelling:
    """Decide whether a column holds times, and in which order it has day, month and year."""
    where = f"column {column.name!r} of {column.source.label}"
    time_format, known_order = options.time_format, options.guesses.get("date_order")
    survey = _survey(column, time_format, options.timezone, known_order)
    if time_format and survey.cells and survey.failures == survey.cells:
        if use == "index" and not (options.like and options.like.time_format == time_format):
            raise InputError(
                f"The times in {where}, such as {survey.first_failure!r}, do not fit "
                f"{time_format!r}; correct time_format."
            )
        if column.dtype.kind != "U":
            return _Spelling()
        time_format, survey = None, _survey(column, None, options.timezone, known_order)

    def keep_as_text(reason: str) -> _Spelling:
        return _Spelling(note=f"The times in {where} are kept as text, since {reason}.")

    if survey.unknown_zones:
        zone = min(survey.unknown_zones).upper()
        return keep_as_text(f"{zone} does not name one zone; set timezone")
    if not survey.cells or (2 * survey.failures >= survey.cells and not time_format):
        return _Spelling()
    if survey.failures and not (time_format or (use == "index" and column.tolerant)):
        return keep_as_text(f"{survey.first_failure!r} is none; repair it")
    if survey.has_zoned and survey.has_bare and not options.timezone:
        if use != "index":
            return _Spelling()
        raise InputError(f"Only some of the times in {where} name a zone; set timezone.")

    parser, has_zoned, note = survey.parser, survey.has_zoned, ""
    orders = [known_order] if known_order in survey.orders else _list_orders(survey, column, others)
    if use == "index" and len(orders) > 1 and "ymd" in orders:
        if survey.is_padded:
            raise InputError(
                f"In the dates of {where} the year could come first or last; set time_format, "
                "for instance to '%y/%m/%d %H:%M:%S' or '%d/%m/%y %H:%M:%S'."
            )
        note = f"In the dates of {where} the year was taken to come last; if not, set time_format."
    if len(orders) > 1 and not survey.is_padded:
        # Hardly anyone writes a short year first without padding the month and the day.
        orders = [order for order in orders if order != "ymd"]
    if len(orders) > 1:
        return keep_as_text("the day could be the month; set time_format")
    return _Spelling(replace(parser, order=orders[0]), has_zoned, note)


def _survey(
    column: IdColumn, time_format: str | None, timezone: str | None, known_order: str | None
) -> TimeSurvey:
    survey = TimeSurvey(time_format, timezone)
    _feed(survey, column.source, (column.field, column.number), known_order)
    if survey.parser.timezone != timezone and survey.unknown_zones:
        # A later row, in summer time, has told which zone the earlier rows name.
        return _survey(column, time_format, survey.parser.timezone, known_order)
    return survey


def _list_orders(survey: TimeSurvey, column: IdColumn, others: Sequence[Source]) -> list[str]:
    """Return the likely orders. While there are several, the column is read in other sources."""
    for other in others:
        if len(survey.likely_orders()) > 1 and other is not column.source and other.rows != 0:
            finder, name = ColumnFinder(other), column.name
            same = finder.numbered[name:] if isinstance(name, int) else finder.with_name(name)
            for field, number in other.as_ids(same[:1]):
                if field.dtype.kind == "U":
                    _feed(survey, other, (field, number), None)
    return survey.likely_orders()


def _feed(survey: TimeSurvey, source: Source, pick: Pick, known_order: str | None) -> None:
    """Show a survey the cells of a column until its spelling is clear, or it plainly has none."""
    rows = 0
    for cells in source.read_column(source.as_bytes(pick), SURVEY_ROWS):
        cells, rows = _as_text(cells), rows + len(cells)
        # A few cells are enough to rule out ordinary text, which is slow to survey.
        is_promising = survey.cells or survey.fits_any(cells[:1])
        for part in [cells] if is_promising else [cells[:32], cells[32:]]:
            survey.add(part)
            if survey.failures > max(16, survey.cells // 2) and not survey.unknown_zones:
                return
        is_clear = known_order in survey.orders or len(survey.likely_orders()) == 1
        if rows > SURVEY_ROWS and survey.cells and is_clear and not survey.unknown_zones:
            return
