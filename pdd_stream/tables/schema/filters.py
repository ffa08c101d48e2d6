"""`where`: the rows in which a column has one of some values."""

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.columns.fields import Pick, Role, Source
from pdd_stream.tables.columns.values import coerced, number_of
from pdd_stream.tables.ids import spelling

_PADDED = re.compile(r"-?(0\d.*|\d*\.\d*0)")


@dataclass(frozen=True, eq=False)
class Filter:
    pick: Pick
    wanted: np.ndarray
    # In numbers that are read as text, these match however a cell spells them.
    numbers: frozenset[Decimal | None] | None = None

    @classmethod
    def on(cls, source: Source, stored: Pick, pick: Pick, wanted: Any, name: str) -> "Filter":
        """Read values as the column `stored` is read as an id, which is `pick`."""
        wanted = [one.decode() if isinstance(one, bytes) else one for one in wanted]
        coded = stored[0].numeric and stored[0].hint in (Role.CATEGORY, Role.TIME)
        if coded and not pick[0].numeric and None not in map(number_of, wanted):
            pick = stored  # an enum or an encoded time, asked for by its code
        dtype = pick[0].dtype
        if dtype.kind == "U" and stored[0].numeric:
            # 7.10 and 007 are ids, unless the column never writes the number in that way.
            wanted, seen = list(map(spelling, wanted)), set(map(spelling, source.sample(pick[0])))
            loose = [
                number_of(one) for one in wanted if not (one in seen or _PADDED.fullmatch(one))
            ]
            return cls(pick, np.array(wanted, str), frozenset(loose) - {None})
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
        if (numbers := self.numbers) is not None:
            wanted |= {
                cell
                for cell in set(cells)
                if spelling(cell) in wanted or (numbers and number_of(cell) in numbers)
            }
        return np.fromiter(map(wanted.__contains__, cells), bool, len(cells)) & present
