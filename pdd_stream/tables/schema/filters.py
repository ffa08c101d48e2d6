"""`where`: the rows in which a column has one of some values."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import InputError, listing
from pdd_stream.tables.columns.fields import SAMPLE, Field, Pick, Role, Source
from pdd_stream.tables.columns.values import coerced, number_of
from pdd_stream.tables.ids import spelling

_PADDED = re.compile(r"-?(0\d.*|\d*\.\d*0)")


@dataclass(frozen=True, eq=False)
class Filter:
    pick: Pick
    wanted: np.ndarray
    notes: tuple[str, ...] = ()

    @classmethod
    def on(cls, source: Source, stored: Pick, pick: Pick, wanted: Any, name: str) -> "Filter":
        """Read values as the column `stored` is read as an id, which is `pick`."""
        wanted = [one.decode() if isinstance(one, bytes) else one for one in wanted]
        coded = stored[0].numeric and stored[0].hint in (Role.CATEGORY, Role.TIME)
        if coded and not pick[0].numeric and None not in map(number_of, wanted):
            pick = stored  # an enum or an encoded time, asked for by its code
        dtype = pick[0].dtype
        if dtype.kind == "U" and stored[0].numeric:
            cells, others = _as_written(source, pick[0], set(map(spelling, wanted)))
            note = f"where keeps the equal numbers {listing(sorted(others))} in column {name!r}."
            return cls(pick, np.array([*cells, *others], str), (note,) * bool(others))
        found = []
        for value in wanted:
            try:
                found += coerced(value, dtype)
            except (ValueError, TypeError, ArithmeticError):
                kind = "dates, written as 2024-01-31" if dtype.kind == "M" else "numbers"
                raise InputError(
                    f"where asks for {value!r} in column {name!r}, which holds {kind}; "
                    "give a value of that kind."
                ) from None
        return cls(pick, np.array(found, dtype))

    def keeps(self, column: np.ndarray) -> np.ndarray:
        present, values = ~np.ma.getmaskarray(column), np.asarray(column)
        if values.dtype.kind not in "UT":
            return np.isin(values, self.wanted) & present
        cells, wanted = values.tolist(), set(self.wanted.tolist())
        return np.fromiter(map(wanted.__contains__, cells), bool, len(cells)) & present


def _as_written(source: Source, field: Field, wanted: set[str]) -> tuple[set[str], set[str]]:
    """Find the cells that spell the wanted numbers, and those that stand in for any never spelt so.

    7.10 and 007 are ids. They are 7.1 and 7 only in a column that never has these.
    """
    numbers = {number_of(one) for one in wanted if not _PADDED.fullmatch(one)} - {None}
    exact, equal = set(), set()
    for batch in source.batches([field], 16 * SAMPLE, source.least_memory([field])):
        for cell in set(batch[field][:, 0].tolist()):
            if spelling(cell) in wanted:
                exact.add(cell)
            elif numbers and number_of(cell) in numbers:
                equal.add(cell)
    spelt = set(map(number_of, exact))
    return exact, {cell for cell in equal if number_of(cell) not in spelt}
