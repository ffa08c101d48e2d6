"""The options of `open_table`, checked and put in one form."""

import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import InputError, listing, one_of, whole_number
from pdd_stream.tables.columns.fields import Role
from pdd_stream.tables.columns.values import number_of
from pdd_stream.tables.recipe import Column, Fillers, Recipe


@dataclass(frozen=True, slots=True)
class Options:
    dataset: str | None = None
    columns: tuple[Column, ...] | None = None
    exclude: tuple[Column, ...] = ()
    index: Column | None = None
    # Pairs of a column and the values that it may have.
    where: tuple[tuple[Column, tuple[Any, ...]], ...] = ()
    missing: str | None = None
    decimal: str | None = None
    header: bool | None = None
    delimiter: str | None = None
    skip_rows: int | None = None
    encoding: str | None = None
    group: Column | None = None
    categories: tuple[Column, ...] = ()
    na_values: Fillers | None = None
    channel_axis: int | None = None
    label: Column | None = None
    # What a model or an earlier shard found: each column's role, and its source's `guesses()`.
    # They settle what a file leaves in doubt, whereas the options above are orders.
    roles: Mapping[Column, Role] = field(default_factory=dict)
    guesses: Mapping[str, Any] = field(default_factory=dict)
    # Whether categories are read and gaps let through, and the categories to do without.
    mixed: bool = False
    without: tuple[Column, ...] = ()
    skips_zeros: bool = False
    # The recipe whose columns are wanted. If `owner` says whose it is, no others may be there.
    like: Recipe | None = None
    owner: str | None = None
    # How the first shard's features were reordered, which one without names must follow.
    order: tuple[int, ...] = ()

    @property
    def takes_gaps(self) -> bool:
        return self.mixed and self.missing is None

    @property
    def fillers(self) -> Fillers:
        return self.like.na_values if self.like and self.na_values is None else self.na_values or ()

    @property
    def filler_words(self) -> tuple[str, ...]:
        """The fillers that are not numbers. Among numbers they are blanks."""
        fillers = [one for _, values in self.fillers for one in values]
        return tuple(one for one in fillers if isinstance(one, str) and number_of(one) is None)

    def following(self, recipe: Recipe, owner: str | None = None) -> "Options":
        """Return these options, with a recipe supplying what they leave open."""
        known = {"channel_axis": recipe.channel_axis, **recipe.text_options}
        known = {name: value for name, value in known.items() if getattr(self, name) is None}
        known |= {"roles": recipe.roles, "guesses": recipe.guesses, "mixed": recipe.mixed}
        return replace(self, like=recipe, owner=owner, without=(), **known)


DEFAULTS = Options()


def parse_options(*, where: Any = None, **given: Any) -> tuple[Options, np.ndarray | None]:
    """Return the options, and the mask if `where` is one."""
    if unknown := set(given) - set(_CHECKS):
        raise TypeError(f"{listing(sorted(unknown))} is not an option for reading a table")
    checked = {name: _CHECKS[name](name, one) for name, one in given.items() if one is not None}
    mask = None
    if isinstance(where, Mapping):
        checked["where"] = tuple((_column("where", at), _several(one)) for at, one in where.items())
    elif where is not None:
        mask = np.asarray(where)
        if mask.dtype != bool or mask.ndim != 1:
            raise InputError("where must be {column: value} or a mask with one bool for each row.")
    return Options(**checked), mask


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


def _columns(option: str, value: Any) -> tuple[Column, ...]:
    return tuple(_column(option, one) for one in _several(value))


def _fillers(option: str, value: Any) -> Fillers:
    def plain(one: Any) -> float | str:
        if not isinstance(one, str | Real):
            raise InputError(f"{option} takes numbers and text, not {one!r}.")
        if isinstance(one, Integral):
            return int(one)
        # JSON has no infinity, so that is kept as text.
        return float(one) if isinstance(one, Real) and np.isfinite(float(one)) else str(one).strip()

    pairs = value.items() if isinstance(value, Mapping) else [(None, value)]
    return tuple(
        (None if column is None else _column(option, column), tuple(map(plain, values)))
        for column, given in pairs
        if (values := _several(given))
    )


def _delimiter(option: str, value: Any) -> str:
    value = {"\\t": "\t", "tab": "\t", "space": " ", r"\s+": " "}.get(str(value), value)
    if not (isinstance(value, str) and len(value) == 1 and value.isascii()) or value in '\r\n"\0':
        raise InputError(f"{option} must be one character, such as ';' or tab, not {value!r}.")
    return value


def _encoding(option: str, value: Any) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), value)
    except (LookupError, TypeError, ValueError):
        raise InputError(f"{option} must name one, such as cp1252, not {value!r}.") from None
    return value


def _must_be(wanted: str, test: Any, convert: Any = str) -> Any:
    def check(option: str, value: Any) -> Any:
        if not test(value):
            raise InputError(f"{option} must be {wanted}, not {value!r}.")
        return convert(value)

    return check


_CHECKS: dict[str, Any] = {
    **dict.fromkeys(("columns", "exclude", "categories"), _columns),
    **dict.fromkeys(("index", "group", "label"), _column),
    "dataset": _must_be("a name", lambda value: isinstance(value, str)),
    "missing": lambda option, value: one_of(option, value, ("error", "skip")),
    "decimal": _must_be("'.' or ','", lambda value: value in (".", ",")),
    "header": _must_be("True or False", lambda value: value in (True, False), bool),
    "delimiter": _delimiter,
    "skip_rows": lambda option, value: whole_number(option, value, 0),
    "encoding": _encoding,
    "na_values": _fillers,
    "channel_axis": _must_be("an axis, such as 1 or -1", lambda v: isinstance(v, Integral), int),
}
