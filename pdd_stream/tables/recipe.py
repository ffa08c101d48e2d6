"""How a table was read, in a form that a model can keep and that other data can be read by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.columns.fields import Role

# A column's name or, if it has none, its place in the file.
Column = str | int
# Pairs of a column (None for all) and the values that stand for a gap in it.
Fillers = tuple[tuple[Column | None, tuple[float | str, ...]], ...]

TEXT_OPTIONS = ("decimal", "header", "delimiter", "skip_rows", "encoding")


@dataclass(frozen=True)
class Recipe:
    """The columns that were used and left out, and the options that shape their values."""

    columns: Sequence[Column]
    categories: tuple[Column, ...] = ()
    index: Column | None = None
    group: Column | None = None
    left_out: tuple[Column, ...] = ()
    # Those of `columns` that had no value, and so may as well be meant for text.
    blank: tuple[Column, ...] = ()
    # Places are trusted only in a file with as many columns as this.
    file_width: int | None = None
    # Where the categories lie among the columns in use, for an array that has no others.
    category_slots: tuple[int, ...] = ()
    # Whether it was read as `Table.mixed` reads.
    mixed: bool = False
    na_values: Fillers = ()
    channel_axis: int | None = None
    # How many axes the feature maps had, that of the images among them.
    map_axes: int | None = None
    text_options: Mapping[str, Any] = field(default_factory=dict)
    guesses: Mapping[str, Any] = field(default_factory=dict)
    # The type of the ids in a model that was made before they were read exactly.
    ids_dtype: str | None = None

    @classmethod
    def of_release(
        cls,
        feature_names: Sequence[str] | None,
        width: int,
        index_name: str | None = None,
        ids_dtype: Any = None,
    ) -> "Recipe":
        """Return the recipe of a model that recorded only its features and its index."""
        columns = range(width) if feature_names is None else tuple(feature_names)
        return cls(columns, index=index_name, ids_dtype=getattr(ids_dtype, "str", ids_dtype))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Recipe":
        try:
            recipe = cls(**{name: _frozen(value) for name, value in stored.items()})
            labels = (*recipe.columns, *recipe.categories, *recipe.left_out, *recipe.blank)
            if all(type(one) in (str, int) for one in labels):
                dict(recipe.na_values), dict(recipe.guesses)
                if set(recipe.text_options) <= set(TEXT_OPTIONS):
                    return recipe
        except (TypeError, ValueError, AttributeError):
            pass
        raise InputError("The record of how the data was read is damaged; use a good copy.")

    def to_json(self) -> dict[str, Any]:
        """Return plain lists, dicts, text and numbers, for `json.dumps`."""
        return {one.name: _thawed(getattr(self, one.name)) for one in fields(self)}

    def as_mixed(self, without: Sequence[Column] = ()) -> "Recipe":
        """Return the recipe with gaps let through, and some of its categories left out."""
        slots = dict(zip(self.categories, self.category_slots, strict=True))
        gone = {one: slots.pop(one) for one in self.categories if str(one) in map(str, without)}
        moved = tuple(slot - sum(one < slot for one in gone.values()) for slot in slots.values())
        changes: Any = {"categories": (*slots,), "left_out": (*self.left_out, *gone)}
        return replace(self, mixed=True, category_slots=moved, **changes)

    @property
    def changes_values(self) -> bool:
        """Whether a reader that ignored this recipe could give other scores without noticing."""
        return self.mixed or bool(self.na_values) or self.channel_axis is not None

    @property
    def width(self) -> int:
        return len(self.columns)

    @cached_property
    def names(self) -> list[str] | None:
        """The features' names, if all have one."""
        named = all(isinstance(one, str) for one in (*self.columns, *self.categories))
        return list(map(str, self.columns)) if named else None

    @cached_property
    def in_order(self) -> bool:
        """Whether an array that has just these columns has them in this order."""
        return bool(self.names) or all(one == at for at, one in enumerate(self.columns))

    @cached_property
    def roles(self) -> dict[Column, Role]:
        numbers = dict.fromkeys(self.columns, Role.NUMBER)
        return numbers | dict.fromkeys(self.categories, Role.CATEGORY)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _thawed(value: Any) -> Any:
    return list(map(_thawed, value)) if isinstance(value, tuple | range) else value
