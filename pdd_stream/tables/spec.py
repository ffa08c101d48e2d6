"""`ReadSpec`: how a table is read, from the options of `open_table` to what a model remembers."""

import io
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, starmap
from numbers import Integral, Real
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.parameters import one_of, whole_number
from pdd_stream.tables.source import Role
from pdd_stream.tables.values import parse_number

# A column's name or, if it has none, its place in the file.
Column = str | int
# Pairs of a column (None for all) and the values that stand for a missing value in it.
Fillers = tuple[tuple[Column | None, tuple[float | str, ...]], ...]

LAYOUT_OPTIONS = ("decimal", "header", "delimiter", "skip_rows", "encoding")
TIME_OPTIONS = ("time_format", "timezone")
# The options that a model applies to new data as they were given, unless they are given again.
INHERITED_OPTIONS = ("channel_axis", *LAYOUT_OPTIONS, *TIME_OPTIONS)

# The keys in a model file, and the attributes that they hold. These keys must never change.
# Beside them, "text_options" holds those `LAYOUT_OPTIONS` that are set, and each of the
# `TIME_OPTIONS` has a key of its own if it is set.
_STORED_KEYS = {
    "columns": "columns",
    "categories": "categories",
    "index": "index",
    "group": "group",
    "left_out": "left_out",
    "blank": "blank",
    "file_width": "file_width",
    "category_slots": "category_slots",
    "mixed": "with_categories",
    "na_values": "na_values",
    "channel_axis": "channel_axis",
    "map_axes": "map_axes",
    "guesses": "guesses",
    "ids_dtype": "ids_dtype",
}

COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Condition(NamedTuple):
    """A test of `where`: the column equals one of the values, or compares so with all of them."""

    column: Column
    values: tuple[Any, ...]
    operator: str = "="

    def to_json(self) -> list[Any]:
        """Return [column, values], followed by the operator if that is not "="."""
        values = list(map(_to_json_value, self.values))
        return [self.column, values] + ([] if self.operator == "=" else [self.operator])

    @classmethod
    def from_json(cls, stored: Sequence[Any]) -> "Condition":
        return cls(*_to_tuples(list(stored)))


def _to_json_value(value: Any) -> float | str:
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    if isinstance(value, int | float):
        return value
    return value.decode() if isinstance(value, bytes) else str(value)


@dataclass(frozen=True)
class ReadSpec:
    """Which columns of a source are read, and how.

    A spec starts as the user's options, which leave much open. Opening a table gives a *resolved*
    spec, which lists every column in use and what had to be guessed. A model stores that one, and
    new data is read `like` it.
    """

    # The options of `open_table`. `columns` is a sequence, or None for every numeric column.
    columns: Any = None
    categories: tuple[Column, ...] = ()
    index: Column | None = None
    group: Column | None = None
    na_values: Fillers | None = None
    channel_axis: int | None = None
    decimal: str | None = None
    header: bool | None = None
    delimiter: str | None = None
    skip_rows: int | None = None
    encoding: str | None = None
    time_format: str | None = None
    timezone: str | None = None
    # Whether the table is read as `fit` reads it: with its categories and its missing values.
    with_categories: bool = False

    # Options for one reading, which a resolved spec does not keep.
    dataset: str | None = None
    exclude: tuple[Column, ...] = ()
    missing: str | None = None
    # `where` is either conditions or a mask, which has False for each row that it drops.
    where: tuple[Condition, ...] = ()
    mask: np.ndarray | None = field(default=None, compare=False)
    # More columns that are never features. The rows of a file without the weights weigh 1.
    label: Column | None = None
    by: Column | None = None
    weights: Column | None = None
    # What becomes of a row that would be refused for infinity or a word, which is read as infinity.
    # "skip" marks it as not usable. "keep" lets it through, for the caller to look for.
    bad_rows: str | None = None
    # Whether a row of zeros is not usable.
    skips_zeros: bool = False
    # Whether a column that a file lacks is read as missing, if the model takes missing values.
    fills_absent: bool = False
    # Whether summaries are read beside plain files, which lack their positions and weights.
    has_plain_files: bool = False

    # What was found on opening. Places are trusted only in a file of `file_width` columns.
    left_out: tuple[Column, ...] = ()
    file_width: int | None = None
    # Those of `columns` that had no value, and so may as well be meant for text.
    blank: tuple[Column, ...] = ()
    # Where the categories lie among the columns in use, for an array that has no others.
    category_slots: tuple[int, ...] = ()
    # How many axes the feature maps had, that of the images among them.
    map_axes: int | None = None
    # Guesses settle what a later file leaves in doubt, whereas options are orders.
    guesses: Mapping[str, Any] = field(default_factory=dict)
    # The type of the ids in a model that was made before they were read exactly.
    ids_dtype: str | None = None

    # The resolved spec whose columns are wanted. If `owner` says whose it is, the source may have
    # no other numeric columns.
    like: "ReadSpec | None" = None
    owner: str | None = None
    # How the first shard's features were reordered, which a shard without names must follow.
    order: tuple[int, ...] = ()
    # The roles that a model or another shard gives to columns, for those that are blank here.
    known_roles: Mapping[Column, Role] = field(default_factory=dict)

    @classmethod
    def from_options(cls, *, where: Any = None, **options: Any) -> "ReadSpec":
        """Check the options that a user gave. None stands for the default."""
        checked = {
            name: _CHECKS[name](name, value) if name in _CHECKS else value
            for name, value in options.items()
            if value is not None
        }
        if isinstance(where, Mapping):
            checked["where"] = tuple(chain.from_iterable(starmap(_parse_conditions, where.items())))
        elif where is not None:
            checked["mask"] = _check_mask(where)
        return cls(**checked)

    @classmethod
    def of_names(
        cls,
        feature_names: Sequence[str] | None,
        width: int,
        index_name: str | None = None,
        ids_dtype: Any = None,
    ) -> "ReadSpec":
        """Return the resolved spec of a model that recorded only its features and its index."""
        columns = range(width) if feature_names is None else tuple(feature_names)
        ids_dtype = getattr(ids_dtype, "str", ids_dtype)
        return cls(columns, index=index_name, na_values=(), ids_dtype=ids_dtype)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "ReadSpec":
        """Undo `to_json`, for a model file of any format."""
        try:
            given = {key: _to_tuples(value) for key, value in stored.items()}
            layout = dict(given.pop("text_options", {}))
            times = {name: given.pop(name, None) for name in TIME_OPTIONS}
            parts = {_STORED_KEYS[key]: value for key, value in given.items()}
            spec = cls(**{"na_values": (), **parts}, **layout, **times)
            labels = (*spec.columns, *spec.categories, *spec.left_out, *spec.blank)
            dict(spec.fillers), dict(spec.guesses)  # raises unless both hold pairs
            is_sound = set(layout) <= set(LAYOUT_OPTIONS) and {*map(type, labels)} <= {str, int}
        except (TypeError, ValueError, AttributeError, KeyError):
            is_sound = False
        if not is_sound:
            raise InputError("The record of how the data was read is damaged; use a good copy.")
        for name, value in times.items():
            if value is not None:
                _CHECKS[name](name, value)
        return spec

    def to_json(self) -> dict[str, Any]:
        """Return a resolved spec as plain lists, dicts, text and numbers."""
        stored = {key: _to_lists(getattr(self, name)) for key, name in _STORED_KEYS.items()}
        stored["na_values"] = stored["na_values"] or []
        return stored | {"text_options": self.given(LAYOUT_OPTIONS)} | self.given(TIME_OPTIONS)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "text_options" in state:
            # Estimators that the second release pickled have the keys of a model file.
            stored = {key: state[key] for key in (*_STORED_KEYS, "text_options") if key in state}
            state = vars(self.from_json(stored))
        vars(self).update(state)

    def given(self, names: Iterable[str]) -> dict[str, Any]:
        """Return those of these options that are set."""
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def following(self, like: "ReadSpec", owner: str | None = None) -> "ReadSpec":
        """Return these options, with a resolved spec supplying what they leave open."""
        return replace(
            self,
            like=like,
            owner=owner,
            known_roles=like.roles,
            guesses=like.guesses,
            with_categories=like.with_categories,
            **like.given(INHERITED_OPTIONS) | self.given(INHERITED_OPTIONS),
        )

    def resolved(self, **found: Any) -> "ReadSpec":
        """Return the resolved spec for what was `found` in a source under these options."""
        if self.like:
            found["map_axes"] = found.get("map_axes") or self.like.map_axes
            found |= {"blank": self.like.blank, "ids_dtype": self.like.ids_dtype}
        given = self.given(INHERITED_OPTIONS)
        return ReadSpec(with_categories=self.with_categories, **given, **found)

    def for_fit(self, without: Sequence[Column] = ()) -> "ReadSpec":
        """Return options that take missing values, and all categories but those `without`."""
        if self.like:
            like = replace(self.like.without_categories(without), with_categories=True)
            return self.following(like, self.owner)
        return replace(self, with_categories=True, exclude=(*self.exclude, *without))

    def without_categories(self, labels: Sequence[Column]) -> "ReadSpec":
        """Return a resolved spec with some of its categories left out."""
        slots = dict(zip(self.categories, self.category_slots, strict=True))
        dropped = {
            name: slots.pop(name) for name in self.categories if str(name) in map(str, labels)
        }
        moved = [slot - sum(gone < slot for gone in dropped.values()) for slot in slots.values()]
        return replace(
            self,
            categories=tuple(slots),
            category_slots=tuple(moved),
            left_out=(*self.left_out, *dropped),
        )

    @property
    def takes_gaps(self) -> bool:
        """Whether rows with missing values are used."""
        return self.with_categories and self.missing is None

    @property
    def tolerates_bad_rows(self) -> bool:
        return self.bad_rows is not None and self.missing != "error"

    @property
    def fillers(self) -> Fillers:
        """The `na_values` that were given, or else those of the spec that is followed."""
        if self.na_values is None:
            return self.like.fillers if self.like else ()
        return self.na_values

    @property
    def filler_words(self) -> tuple[str, ...]:
        """The fillers that are not numbers. Among numbers they are blanks."""
        fillers = [filler for _, values in self.fillers for filler in values]
        return tuple(
            word for word in fillers if isinstance(word, str) and parse_number(word) is None
        )

    @property
    def changes_values(self) -> bool:
        """Whether a reader that ignored this spec could give other scores without noticing."""
        return self.with_categories or bool(self.na_values) or self.channel_axis is not None

    @property
    def width(self) -> int:
        return len(self.columns)

    @cached_property
    def names(self) -> list[str] | None:
        """The features' names, if all columns in use have one."""
        named = all(isinstance(label, str) for label in (*self.columns, *self.categories))
        return list(self.columns) if named else None

    @cached_property
    def in_order(self) -> bool:
        """Whether an array that has just these columns has them in this order."""
        return bool(self.names) or all(label == place for place, label in enumerate(self.columns))

    @cached_property
    def roles(self) -> dict[Column, Role]:
        numbers = dict.fromkeys(self.columns, Role.NUMBER)
        return numbers | dict.fromkeys(self.categories, Role.CATEGORY)


def _to_tuples(value: Any) -> Any:
    return tuple(map(_to_tuples, value)) if isinstance(value, list) else value


def _to_lists(value: Any) -> Any:
    return list(map(_to_lists, value)) if isinstance(value, tuple | range) else value


# Checking the options


def _check_mask(value: Any) -> np.ndarray:
    mask = np.asarray(value)
    if mask.dtype != bool or mask.ndim != 1:
        raise InputError("where must be {column: value} or a mask with one bool for each row.")
    return mask


def _parse_conditions(column: Any, wanted: Any) -> list[Condition]:
    """Read what `where` asks of a column: values, a slice, or {operator: bound}."""
    column = _check_column("where", column)
    if isinstance(wanted, slice):
        if wanted.step is not None:
            raise InputError(f"The slice that where has for {column!r} must not have a step.")
        wanted = {">=": wanted.start, "<": wanted.stop}
    conditions = []
    for sign, value in wanted.items() if isinstance(wanted, Mapping) else [("=", wanted)]:
        one_of("An operator in where", sign, ("=", *COMPARISONS))
        values = () if value is None and sign != "=" else _as_tuple(value)
        conditions.append(Condition(column, values, sign))
    return conditions


def _as_tuple(value: Any) -> tuple[Any, ...]:
    if isinstance(value, set | frozenset):
        return tuple(sorted(value, key=repr))
    single = isinstance(value, str | bytes) or not isinstance(value, Iterable)
    return (value,) if single else tuple(value)


def _check_column(option: str, value: Any) -> Column:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    raise InputError(f"{option} takes column names or numbers, not {value!r}.")


def _check_columns(option: str, value: Any) -> tuple[Column, ...]:
    return tuple(_check_column(option, column) for column in _as_tuple(value))


def _check_fillers(option: str, value: Any) -> Fillers:
    def to_plain(filler: Any) -> float | str:
        if not isinstance(filler, str | Real):
            raise InputError(f"{option} takes numbers and text, not {filler!r}.")
        if isinstance(filler, Integral):
            return int(filler)
        # JSON has no infinity, so that is kept as text.
        finite = isinstance(filler, Real) and np.isfinite(float(filler))
        return float(filler) if finite else str(filler).strip()

    fillers = []
    for column, given in value.items() if isinstance(value, Mapping) else [(None, value)]:
        values = tuple(map(to_plain, _as_tuple(given)))
        if values:
            fillers.append((None if column is None else _check_column(option, column), values))
    return tuple(fillers)


def _check_delimiter(option: str, value: Any) -> str:
    value = {"\\t": "\t", "tab": "\t", "space": " ", r"\s+": " "}.get(str(value), value)
    if not (isinstance(value, str) and len(value) == 1 and value.isascii()) or value in '\r\n"\0':
        raise InputError(f"{option} must be one character, such as ';' or tab, not {value!r}.")
    return value


def _check_encoding(option: str, value: Any) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), value)
    except (LookupError, TypeError, ValueError):
        raise InputError(f"{option} must name one, such as cp1252, not {value!r}.") from None
    return value


def _check_timezone(option: str, value: Any) -> str:
    try:
        return ZoneInfo(str(value)).key
    except (KeyError, ValueError, OSError):
        raise InputError(
            f"{option} must name a zone, such as 'Europe/Berlin' or 'UTC', not {value!r}; "
            "if this system knows no zones, install the package tzdata."
        ) from None


def _must_be(wanted: str, test: Callable[[Any], bool], convert: Any = str) -> Any:
    def check(option: str, value: Any) -> Any:
        if not test(value):
            raise InputError(f"{option} must be {wanted}, not {value!r}.")
        return convert(value)

    return check


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("columns", "exclude", "categories"), _check_columns),
    **dict.fromkeys(("index", "group", "label", "by", "weights"), _check_column),
    "dataset": _must_be("a name", lambda value: isinstance(value, str)),
    "missing": lambda option, value: one_of(option, value, ("error", "skip")),
    "decimal": _must_be("'.' or ','", lambda value: value in (".", ",")),
    "header": _must_be("True or False", lambda value: value in (True, False), bool),
    "delimiter": _check_delimiter,
    "skip_rows": lambda option, value: whole_number(option, value, 0),
    "encoding": _check_encoding,
    "na_values": _check_fillers,
    "channel_axis": _must_be(
        "an axis, such as 1 or -1", lambda value: isinstance(value, Integral), int
    ),
    "time_format": _must_be(
        "a format of strptime, such as '%d/%m/%Y %H:%M'",
        lambda value: isinstance(value, str) and "%" in value,
    ),
    "timezone": _check_timezone,
}
