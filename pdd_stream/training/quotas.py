"""How many rows of a coreset each class gets."""

from dataclasses import dataclass
from datetime import date
from typing import Any, Self

import numpy as np

from pdd_stream.runtime.errors import InputError, listing
from pdd_stream.tables.ids import spell_id, spell_ids
from pdd_stream.tables.readers.lazy_arrays import is_null
from pdd_stream.tables.times import parse_time
from pdd_stream.training.census import Classes
from pdd_stream.training.options import check_size, count_for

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


@dataclass
class Quotas:
    """Shares `total` rows among classes by weight. Each gets from its floor to its ceiling."""

    total: int
    weights: np.ndarray
    floors: np.ndarray
    ceilings: np.ndarray

    @classmethod
    def of(cls, size: Size, classes: Classes, n_kept: np.ndarray) -> Self:
        """Refuse a size that cannot give each class a row, and all those that are to be kept."""
        floors = np.maximum(n_kept, 1)
        if isinstance(size, dict):
            counts = _count_by_name(size, classes)
            for name, count, floor in zip(classes.names, counts, floors, strict=True):
                if count < floor:
                    raise InputError(
                        f"The size of {name!r} is {count:,}, but keep names {floor:,} such rows."
                    )
            return cls(int(counts.sum()), classes.weights, floors, counts)
        total = count_for(size, int(classes.rows.sum()))
        if total < floors.sum():
            needs = [f"each of the {len(floors):,} values of by needs a row"] * (len(floors) > 1)
            needs += [f"keep names {n_kept.sum():,} rows"] * bool(n_kept.any())
            raise InputError(
                f"size comes to {total:,} rows, but {' and '.join(needs)}; "
                f"give at least {floors.sum():,}."
            )
        return cls(total, classes.weights, floors, classes.rows.copy())

    def share_out(self) -> np.ndarray:
        """Return each class's number of rows. What one cannot take goes to the others."""
        total = min(self.total, int(self.ceilings.sum()))
        shares = np.maximum(self.weights / (self.weights.sum() or 1), 1e-12)
        # Bisect for the number of rows that would give these shares the total, once clipped.
        low, high = 0.0, total / shares.min()
        for _ in range(100):
            middle = (low + high) / 2
            is_short = np.clip(middle * shares, self.floors, self.ceilings).sum() < total
            low, high = (middle, high) if is_short else (low, middle)
        exact = np.clip(high * shares, self.floors, self.ceilings)
        counts = exact.astype(np.int64)
        counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
        return counts


def _count_by_name(sizes: dict[str, float], classes: Classes) -> np.ndarray:
    unknown = [name for name in sizes if name not in classes.numbers]
    if unknown:
        raise InputError(
            f"size names {listing(unknown)}, but the values of by are {listing(classes.names)}."
        )
    absent = [name for name in classes.names if name not in sizes]
    if absent:
        raise InputError(
            f"size has no entry for {listing(absent)}; add one, or leave those rows out by where."
        )
    pairs = zip(classes.names, classes.rows.tolist(), strict=True)
    return np.array([min(count_for(sizes[name], rows), rows) for name, rows in pairs])
