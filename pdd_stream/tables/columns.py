"""Finding the columns that the options name, and so the features of one source."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.options import Column, Options, listing
from pdd_stream.tables.sources import Pick, Source

MOST_COLUMNS = 1 << 22


class Columns:
    """The columns of a source by name and by number. Side fields have names only."""

    def __init__(self, source: Source) -> None:
        self.source = source
        check_width(source.label, sum(field.width for field in source.fields if not field.side))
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

    def find(self, column: Column) -> Pick:
        label = self.source.label
        if isinstance(column, str) and column not in self.named:
            alike = [name for name in self.named if name.casefold() == column.casefold()]
            column = alike[0] if len(alike) == 1 else column
        if isinstance(column, str) and column in self.named:
            if len(self.named[column]) > 1:
                raise InputError(f"{label} has several columns named {column!r}; give a number.")
            return self.named[column][0]
        count = len(self.numbered)
        # A command line gives numbers as text.
        if str(column).removeprefix("-").isdecimal() and -count <= int(column) < count:
            return self.numbered[int(column)]
        names = f"one of {listing(self.named)}, or " if self.named else ""
        raise InputError(
            f"{label} has no column {column!r}; give {names}a number from 0 to {count - 1}."
        )

    def features(self, options: Options, used: Sequence[Pick]) -> tuple[list[Pick], list[str]]:
        """Return the features and notes on the rest. `used` are the index and filter columns."""
        label = self.source.label
        dropped = {self.find(column) for column in options.exclude}
        if options.index is not None:
            dropped.add(self.find(options.index))
        if options.columns is not None:
            picks = [pick for pick in map(self.find, options.columns) if pick not in dropped]
            if len(set(picks)) < len(picks):
                raise InputError("columns names the same column twice; list each once.")
            for pick in picks:
                if not pick[0].numeric:
                    raise InputError(
                        pick[0].doubt
                        or f"Column {self.name(pick)!r} of {label} is not numeric; "
                        "leave it out of columns."
                    )
            return picks, []
        dropped.update(used)
        rest = [pick for pick in self.numbered if pick not in dropped]
        others = [pick for pick in rest if pick[0].hint or not pick[0].numeric]
        for field, _ in others:
            if field.doubt:
                raise InputError(field.doubt)
        names = listing(map(self.name, others))
        note = f"Columns that are not numeric features were left out: {names}."
        picks = [pick for pick in rest if pick[0].numeric and not pick[0].hint]
        return picks, [note] if others else []

    def name(self, pick: Pick) -> str:
        field, at = pick
        return field.names[at] if field.names else str(self.numbered.index(pick))


def check_width(label: str, width: int) -> None:
    if width > MOST_COLUMNS:
        raise InputError(
            f"{label} has {width:,} columns, above the limit of {MOST_COLUMNS:,}; "
            "if its rows are stored as columns, transpose it."
        )


def order_like(
    names: Sequence[str] | None,
    width: int,
    label: str,
    wanted: Sequence[str] | None,
    wanted_width: int,
    owner: str,
) -> list[int] | None:
    """Return the order that turns the columns of `label` into `owner`'s; None if they agree."""
    if names is None or wanted is None:
        if width != wanted_width:
            hint = " (a single row must have shape (1, columns))" if width == 1 else ""
            raise InputError(
                f"There are {width} columns in {label} but {wanted_width} in {owner}; "
                f"give the same columns{hint}."
            )
        return None
    if list(names) == list(wanted):
        return None
    have, want = Counter(names), Counter(wanted)
    folded = [name.casefold() for name in names], [name.casefold() for name in wanted]
    if have != want and sorted(folded[0]) == sorted(folded[1]):
        return order_like(folded[0], width, label, folded[1], wanted_width, owner)
    if have != want:
        lacks, extra = want - have, have - want
        faults = [f"lacks {listing(lacks)}"] * bool(lacks)
        faults += [f"also has {listing(extra)}"] * bool(extra)
        remedy = "give the same columns" if lacks else "name those in exclude or index"
        raise InputError(f"Compared with {owner}, {label} {' and '.join(faults)}; {remedy}.")
    if len(have) < width:
        raise InputError(
            f"{label} repeats a column name and is ordered unlike {owner}; rename the columns."
        )
    place = {name: at for at, name in enumerate(names)}
    return [place[name] for name in wanted]
