"""Finding the columns of one source by name or by place."""

import ast
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import count, takewhile
from typing import Any

from pdd_stream.runtime.errors import InputError, listing
from pdd_stream.runtime.host.python_parser import PYTHON_PARSER
from pdd_stream.tables.columns.fields import Pick, Source, column_name
from pdd_stream.tables.recipe import Column

MOST_COLUMNS = 1 << 22


class ColumnFinder:
    """The columns of a source by name and by number. Side fields have names only."""

    def __init__(self, source: Source) -> None:
        self.source = source
        check_width(source, sum(field.width for field in source.fields if not field.side))
        self.numbered = [
            (field, at) for field in source.fields if not field.side for at in range(field.width)
        ]

    @cached_property
    def named(self) -> dict[str, list[Pick]]:
        found: dict[str, list[Pick]] = {}
        for field in sorted(self.source.fields, key=lambda field: field.side):
            for at, name in enumerate(field.names or ()):
                if not (field.side and name in found):
                    found.setdefault(name, []).append((field, at))
        return found

    @cached_property
    def places(self) -> dict[Pick, int]:
        return {pick: place for place, pick in enumerate(self.numbered)}

    @cached_property
    def _folded(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in self.named:
            found.setdefault(name.casefold(), []).append(name)
        return found

    def with_name(self, name: Column) -> list[Pick]:
        """Return the columns with this name, or else with the only one that differs in case."""
        if not isinstance(name, str) or name in self.named:
            return self.named.get(name, [])  # type: ignore[arg-type]
        if name.startswith("("):  # a nested name, as pandas writes it to Parquet
            with suppress(ValueError, SyntaxError), PYTHON_PARSER:
                name = column_name(ast.literal_eval(name))
        alike = self._folded.get(name.casefold(), [])
        return self.named[alike[0]] if len(alike) == 1 else []

    def find(self, column: Column) -> Pick:
        label = self.source.label
        if found := self.with_name(column):
            if len(found) > 1:
                raise InputError(f"{label} has several columns named {column!r}; give a number.")
            return found[0]
        total = len(self.numbered)
        # A command line gives numbers as text.
        if str(column).removeprefix("-").isdecimal() and -total <= int(column) < total:
            return self.numbered[int(column)]
        names = f"one of {listing(self.named)}, or " if self.named else ""
        raise InputError(
            f"{label} has no column {column!r}; give {names}a number from 0 to {total - 1}."
        )

    def find_all(self, columns: Iterable[Column]) -> list[Pick]:
        """Find several columns. The name of a column of lists stands for all its members."""
        picks = []
        for column in columns:
            names = () if self.with_name(column) else (f"{column}[{at}]" for at in count())
            members = [found[0] for found in takewhile(bool, map(self.with_name, names))]
            picks += members or [self.find(column)]
        return picks

    def label(self, pick: Pick) -> Column:
        """Return a column's name or, if it has none, its place."""
        field, at = pick
        return field.names[at] if field.names else self.places[pick]


def check_width(source: Source, width: int) -> None:
    if width > MOST_COLUMNS:
        raise InputError(
            f"{source.label} has {width:,} columns, above the limit of {MOST_COLUMNS:,}; "
            f"if its rows are stored as columns, transpose it{width_advice(source)}."
        )


def width_advice(source: Source) -> str:
    """Return a clause for a refusal, where the width may come from flattened feature maps."""
    shapes = [field.array.shape for field in source.fields if field.array and not field.side]
    maps = any(len(shape) > 2 for shape in shapes)
    return "; if these are feature maps, set channel_axis" if maps else ""


def mismatch(label: str, owner: str, lacks: Sequence[Any], extra: Sequence[Any]) -> InputError:
    faults = [f"lacks {listing(lacks)}"] * bool(lacks)
    faults += [f"also has {listing(extra)}"] * bool(extra)
    remedy = "give the same columns" if lacks else "name those in exclude or index"
    return InputError(f"Compared with {owner}, {label} {' and '.join(faults)}; {remedy}.")
