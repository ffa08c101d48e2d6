"""How many rows of a coreset each class gets.

A *class* is a value of the `by` column. Without one, all rows are of a single class.
"""

from datetime import date
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import InputError, listing
from pdd_stream.tables.ids import spell_id, spell_ids
from pdd_stream.tables.source import is_null
from pdd_stream.tables.times import parse_time
from pdd_stream.training.options import check_size, count_for
from pdd_stream.training.sampling import Sample

# A count or a share, or one for each class by name.
Size = float | dict[str, float]


def check_sizes(size: Any, has_classes: bool, n_kept: int) -> Size:
    """Return the `size` of `coreset`, checked as far as can be before the rows are read."""
    if not hasattr(size, "items"):  # as a dict has, and a pandas series
        size = check_size("size", size)
        if 1 <= size < n_kept:
            raise InputError(f"size is {size:,}, but keep names {n_kept:,} rows; raise it.")
        return size
    if not has_classes:
        raise InputError("A size for each value needs by, the column that has those values.")
    return {_name_class(key): check_size(f"The size of {key!r}", n) for key, n in size.items()}


def _name_class(value: Any) -> str:
    """Spell a value as the cells of the `by` column are spelt."""
    if is_null(value):
        return ""
    if isinstance(value, date | np.datetime64):
        return str(spell_ids(np.array([parse_time(value)[0]]))[0])
    return spell_id(value)


class Quotas:
    """Shares the size of a coreset among the classes by weight, and counts the rows chosen so far.

    Attributes:
        names: The classes, in the order of all the arrays.
        n_rows, n_chosen: How many usable rows each class has, and how many of them are chosen.
        n_left: How many more rows each class gets, as of the last `share_out`.
        n_wanted: How many rows were left to choose at the start.
    """

    def __init__(self, size: Size, sample: Sample, n_kept: dict[str, int]) -> None:
        """Refuse a size that cannot give each class a row, and all those that are to be kept."""
        self.names = sorted(sample.counts)
        self.n_rows = np.array([sample.counts[name] for name in self.names])
        self.n_chosen = np.array([n_kept.get(name, 0) for name in self.names])
        self._weights = np.array([sample.weights[name] for name in self.names])
        floors = np.maximum(self.n_chosen, 1)
        if isinstance(size, dict):
            self._ceilings = _count_by_name(size, self.names, self.n_rows)
            self._total = int(self._ceilings.sum())
            for name, count, floor in zip(self.names, self._ceilings, floors, strict=True):
                if count < floor:
                    raise InputError(
                        f"The size of {name!r} is {count:,}, but keep names {floor:,} such rows."
                    )
        else:
            self._ceilings, self._total = self.n_rows.copy(), count_for(size, sample.total)
        if self._total < floors.sum():
            needs = [f"each of the {len(floors):,} values of by needs a row"] * (len(floors) > 1)
            needs += [f"keep names {self.n_chosen.sum():,} rows"] * bool(n_kept)
            raise InputError(
                f"size comes to {self._total:,} rows, but {' and '.join(needs)}; "
                f"give at least {floors.sum():,}."
            )
        self.share_out()
        self.n_wanted = int(self.n_left.sum())

    def record(self, number: int, n_new: int, is_exhausted: bool) -> None:
        """Count more rows of a class as chosen. An exhausted class has no other distinct rows."""
        self.n_chosen[number] += n_new
        if is_exhausted:
            self._ceilings[number] = self.n_chosen[number]

    def share_out(self) -> None:
        """Work out how many more rows each class gets. What one cannot take goes to the others."""
        floors, ceilings = np.maximum(self.n_chosen, 1), self._ceilings
        total = min(self._total, int(ceilings.sum()))
        shares = np.maximum(self._weights / (self._weights.sum() or 1), 1e-12)
        # Bisect for the number of rows that would give these shares the total, once clipped.
        low, high = 0.0, total / shares.min()
        for _ in range(100):
            middle = (low + high) / 2
            is_short = np.clip(middle * shares, floors, ceilings).sum() < total
            low, high = (middle, high) if is_short else (low, middle)
        exact = np.clip(high * shares, floors, ceilings)
        counts = exact.astype(np.int64)
        counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
        self.n_left: np.ndarray = counts - self.n_chosen


def _count_by_name(sizes: dict[str, float], names: list[str], n_rows: np.ndarray) -> np.ndarray:
    unknown = sorted(sizes.keys() - names)
    if unknown:
        raise InputError(
            f"size names {listing(unknown)}, but the values of by are {listing(names)}."
        )
    absent = [name for name in names if name not in sizes]
    if absent:
        raise InputError(
            f"size has no entry for {listing(absent)}; add one, or leave those rows out by where."
        )
    pairs = zip(names, n_rows.tolist(), strict=True)
    return np.array([min(count_for(sizes[name], rows), rows) for name, rows in pairs])
