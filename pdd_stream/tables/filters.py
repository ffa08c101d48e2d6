"""The conditions of `where`, whose values are read as their column is."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import InputError, listing
from pdd_stream.tables.id_columns import SURVEY_ROWS, IdColumn
from pdd_stream.tables.ids import spell_id
from pdd_stream.tables.source import Batch, Pick, Role
from pdd_stream.tables.spec import COMPARISONS, Condition, ReadSpec
from pdd_stream.tables.times import TimeParser, parse_time
from pdd_stream.tables.timezones import localize
from pdd_stream.tables.values import coerce_number, find_fillers, parse_number

_PADDED_NUMBER = re.compile(r"-?(0\d.*|\d*\.\d*0)")


@dataclass(frozen=True, eq=False)
class Filter:
    """One condition of `where`, which no missing value passes.

    Under "=", a cell must be among the `values`. Otherwise it must compare so with all of them, and
    times are then given as counts of the column's unit.
    """

    column: IdColumn
    operator: str
    values: Any
    fillers: tuple[float | str, ...] = ()

    def keeps(self, batch: Batch, rows: range | np.ndarray) -> np.ndarray:
        cells = self.column.read(batch, rows)
        if self.operator == "=":
            return self._equal(np.asarray(cells)) & ~np.ma.getmaskarray(cells)
        if not self.values or self.column.field.blank:
            return np.full(len(cells), not self.values)  # the open end of a slice keeps every row
        return self._compare(np.asarray(cells)) & ~np.ma.getmaskarray(cells)

    def _equal(self, cells: np.ndarray) -> np.ndarray:
        if cells.dtype.kind not in "UT":
            return np.isin(cells, self.values)
        wanted = set(self.values.tolist())
        return np.fromiter(map(wanted.__contains__, cells.tolist()), bool, len(cells))

    def _compare(self, cells: np.ndarray) -> np.ndarray:
        kept = cells == cells  # false for NaN and NaT
        if cells.dtype.kind in "Mm":
            cells = cells.astype(_in_fixed_unit(self.column.dtype)).view(np.int64)
        else:
            kept &= ~find_fillers(cells, self.fillers)
        with np.errstate(over="ignore"):
            for bound in self.values:
                kept &= COMPARISONS[self.operator](cells, bound)
        return kept


def build_filter(
    column: IdColumn, stored: Pick, condition: Condition, options: ReadSpec, fillers: Any
) -> Filter:
    """Read a condition's values as `column` is read. `stored` is the column in its source."""
    wanted = [value.decode() if isinstance(value, bytes) else value for value in condition.values]
    field, source = stored[0], column.source
    is_coded = field.numeric and field.hint in (Role.CATEGORY, Role.TIME)
    if is_coded and column.dtype.kind not in "biuf" and None not in map(parse_number, wanted):
        # An enum or an encoded time is asked for by its code.
        column = IdColumn(source, stored, column.name)
    if condition.operator != "=":
        if column.dtype.kind == "U" and field.numeric and not is_coded:
            # As ids, numbers such as 7.10 are text, which has no order.
            narrow, (number,) = source.narrowed(field, [stored[1]])
            column = IdColumn(source, (narrow, number), column.name)
        bounds = [_read_bound(value, condition.operator, column, options) for value in wanted]
        return Filter(column, condition.operator, bounds, fillers)
    if column.dtype.kind == "U" and field.numeric:
        found = _find_spellings(column, set(map(spell_id, wanted)))
    else:
        found = [_coerce(value, column, options) for value in wanted]
    values = np.array([value for value in found if value is not None], column.dtype)
    return Filter(column, "=", values)


def _wrong_kind(value: Any, column: IdColumn) -> InputError:
    kinds = {"M": "dates, written as 2024-01-31", "m": "durations"}
    return InputError(
        f"where asks for {value!r} in column {str(column.name)!r}, which holds "
        f"{kinds.get(column.dtype.kind, 'numbers')}; give a value of that kind."
    )


def _coerce(value: Any, column: IdColumn, options: ReadSpec) -> Any:
    """Return a value as the column holds it, or None if no value there can equal it."""
    dtype = column.dtype
    if dtype.kind == "U":
        return str(value)
    try:
        if dtype.kind not in "Mm":
            return coerce_number(value, dtype)
        time, _ = _read_time(value, column, options)
        return time.astype(dtype) if time.astype(dtype).astype(time.dtype) == time else None
    except (ValueError, TypeError, ArithmeticError):
        raise _wrong_kind(value, column) from None


def _read_time(value: Any, column: IdColumn, options: ReadSpec) -> tuple[Any, bool]:
    """Return a time or a duration that `where` names, and whether it named a zone."""
    if column.dtype.kind == "m":
        return np.timedelta64(getattr(value, "asm8", value)), False
    parser = column.parser or TimeParser()
    if parser.time_format and isinstance(value, int):
        value = str(value)
    try:
        time, has_zone = parse_time(value, parser.order, parser.time_format)
    except ValueError:
        time, has_zone = parse_time(value)
    if options.timezone and not has_zone:
        time = localize(np.array([time]), options.timezone)[0]
    return time, has_zone


def _read_bound(value: Any, operator: str, column: IdColumn, options: ReadSpec) -> Any:
    """Return the number with which the column's values are compared, so that none is rounded."""
    where = f"column {str(column.name)!r} of {column.source.label}"
    if column.field.blank:
        return value
    if column.dtype.kind == "U":
        raise InputError(
            f"where asks for a range in {where}, which holds text; list the values that are "
            "wanted, or set time_format if they are times."
        )
    has_zone = False
    try:
        if column.dtype.kind in "Mm":
            time, has_zone = _read_time(value, column, options)
            time = time.astype(_in_fixed_unit(time.dtype))
            if np.isnat(time):
                raise ValueError(value)
            nanoseconds = int(time.view(np.int64)) * _count_nanoseconds(time.dtype)
            exact = Fraction(nanoseconds, _count_nanoseconds(column.dtype))
        elif math.isnan(float(value)):
            raise ValueError(value)
        elif column.dtype.kind == "f" or math.isinf(float(value)):
            return float(value)
        else:
            exact = Fraction(str(value))
    except (ValueError, TypeError, ArithmeticError):
        raise _wrong_kind(value, column) from None
    if has_zone and not column.utc:
        raise InputError(f"{value!r} in where has a zone, but {where} has none; set timezone.")
    return math.ceil(exact) if operator in ("<", ">=") else math.floor(exact)


def _in_fixed_unit(dtype: np.dtype) -> np.dtype:
    """Return a type of times in a unit of fixed length, which months and years are not."""
    return np.promote_types(dtype, f"{dtype.kind}8[D]")


def _count_nanoseconds(dtype: np.dtype) -> int:
    unit, count = np.datetime_data(_in_fixed_unit(dtype))
    return count * int(np.array(1, f"m8[{unit}]").astype("m8[ns]").view(np.int64))


def _find_spellings(column: IdColumn, wanted: set[str]) -> list[str]:
    """Find the cells that spell the wanted numbers, and those that stand in for any never spelt so.

    7.10 and 007 are ids. They are 7.1 and 7 only in a column that never has these.
    """
    numbers = {parse_number(text) for text in wanted if not _PADDED_NUMBER.fullmatch(text)} - {None}
    exact, equal = set(), set()
    for cells in column.source.read_column((column.field, column.number), SURVEY_ROWS):
        for cell in set(cells.tolist()):
            if spell_id(cell) in wanted:
                exact.add(cell)
            elif numbers and parse_number(cell) in numbers:
                equal.add(cell)
    spelt = set(map(parse_number, exact))
    stand_ins = sorted(cell for cell in equal if parse_number(cell) not in spelt)
    if stand_ins:
        column.notes.append(
            f"where keeps the equal numbers {listing(stand_ins)} in column {str(column.name)!r}."
        )
    return [*exact, *stand_ins]
