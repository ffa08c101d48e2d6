"""The options of `open_table`, checked and put in one form."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import InputError, one_of, whole_number
from pdd_stream.tables.sources import Role

Column = str | int


@dataclass(frozen=True, slots=True)
class Options:
    dataset: str | None = None
    columns: tuple[Column, ...] | None = None
    exclude: tuple[Column, ...] = ()
    index: Column | None = None
    # Pairs of a column and the values that it may have.
    where: tuple[tuple[Column, tuple[Any, ...]], ...] = ()
    missing: str = "error"
    decimal: str | None = None
    header: bool | None = None
    delimiter: str | None = None
    skip_rows: int | None = None
    encoding: str | None = None
    group: Column | None = None
    categories: tuple[Column, ...] = ()
    # What a model or an earlier shard found: each column's role, and its source's `guesses()`.
    # They settle what a file leaves in doubt, whereas the options above are orders.
    roles: Mapping[Column, Role] = field(default_factory=dict)
    guesses: Mapping[str, Any] = field(default_factory=dict)


DEFAULTS = Options()


def parse_options(
    dataset: Any = None,
    columns: Any = None,
    exclude: Any = None,
    index: Any = None,
    where: Any = None,
    missing: Any = "error",
    decimal: Any = None,
    header: Any = None,
    delimiter: Any = None,
    skip_rows: Any = None,
    encoding: Any = None,
) -> tuple[Options, np.ndarray | None]:
    """Return the options, and the mask if `where` is one."""
    if dataset is not None and not isinstance(dataset, str):
        raise InputError(f"dataset must be a name, not {dataset!r}.")
    if decimal not in (None, ".", ","):
        raise InputError(f"decimal must be '.' or ',', not {decimal!r}.")
    if header not in (None, True, False):
        raise InputError(f"header must be True or False, not {header!r}.")
    mask, conditions = None, {}
    if isinstance(where, Mapping):
        conditions = {_column("where", name): _several(value) for name, value in where.items()}
    elif where is not None:
        mask = np.asarray(where)
        if mask.dtype != bool or mask.ndim != 1:
            raise InputError("where must be {column: value} or a mask with one bool for each row.")
    options = Options(
        dataset,
        None if columns is None else tuple(_column("columns", one) for one in _several(columns)),
        () if exclude is None else tuple(_column("exclude", one) for one in _several(exclude)),
        None if index is None else _column("index", index),
        tuple(conditions.items()),
        one_of("missing", missing, ("error", "skip")),
        decimal,
        header,
        delimiter,
        None if skip_rows is None else whole_number("skip_rows", skip_rows, 0),
        encoding,
    )
    return options, mask


def _several(value: Any) -> tuple[Any, ...]:
    if isinstance(value, set | frozenset):
        return tuple(sorted(value, key=repr))
    single = isinstance(value, str | bytes) or not isinstance(value, Iterable)
    return (value,) if single else tuple(value)


def _column(option: str, value: Any) -> Column:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    raise InputError(f"{option} takes column names or numbers, not {value!r}.")


def listing(names: Iterable[Any], most: int = 12) -> str:
    """Quote names for a message, cutting a long list short."""
    names = list(names)
    shown = ", ".join(repr(str(name)) for name in names[:most])
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")
