"""Choosing what each column is used for: by its role, by the options, or as a model did."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from pdd_stream.runtime.errors import InputError, listing
from pdd_stream.tables.blocks import SIDES
from pdd_stream.tables.columns.fields import OTHER, TEXT, Pick, Role, Source
from pdd_stream.tables.columns.words import UNREADABLE
from pdd_stream.tables.options import Options
from pdd_stream.tables.recipe import TEXT_OPTIONS, Column, Fillers, Recipe
from pdd_stream.tables.schema.lookup import ColumnFinder, mismatch, width_advice
from pdd_stream.tables.schema.roles import role_of


class Schema(ColumnFinder):
    """A source's columns, sorted by the options into features, categories, sides and the rest."""

    def __init__(self, source: Source, options: Options) -> None:
        super().__init__(source)
        self.options, like = options, options.like
        self.notes: list[str] = []
        asked = {side: getattr(options, side) for side in SIDES}
        self.sides = {side: self._usable(one) for side, one in asked.items() if one is not None}
        self.filtered = [self._usable(column) for column, _ in options.where]
        self.declared = self.find_all(options.categories)
        self.barred = {*self.find_all(options.exclude), *self.find_all(options.without)}
        self.barred |= {pick for side, pick in self.sides.items() if side != "label"}
        self.features, self.categories = self._following(like) if like else self._chosen()
        if source.group is not None:
            self.sides.setdefault("group", self.find(source.group))
        # Where a later chunk or shard is read, these are the names that count.
        self.labels = list(like.columns if like else map(self.label, self.features))
        self.category_labels = list(like.categories if like else map(self.label, self.categories))

    def recipe(self) -> Recipe:
        used = {*self.features, *self.categories}
        ordered = sorted(used, key=lambda pick: self.places.get(pick, len(self.places)))
        sides = {side: self.label(pick) for side, pick in self.sides.items()}
        fillers = self.fillers()
        return recipe_of(
            self.source,
            self.options,
            columns=tuple(self.labels),
            categories=tuple(self.category_labels),
            index=sides.get("index"),
            group=sides.get("group"),
            left_out=tuple(self.label(pick) for pick in self.numbered if pick not in used),
            blank=self.options.like.blank if self.options.like else (),
            file_width=len(self.numbered),
            category_slots=tuple(map(ordered.index, self.categories)),
            na_values=tuple(fillers.items()),
        )

    def fillers(self) -> dict[Column | None, tuple[float | str, ...]]:
        """Return the fillers for each label in use that has its own, and for None those of all."""
        if self.options.na_values is None:
            return dict(self.options.fillers)
        picks, labels = self.features + self.categories, self.labels + self.category_labels
        used: dict[Pick | None, Column | None] = {None: None, **dict(zip(picks, labels))}  # noqa: B905
        found: dict[Column | None, tuple[float | str, ...]] = {}
        for column, values in self.options.na_values:
            for pick in [None] if column is None else self.find_all([column]):
                if pick in used:
                    found[used[pick]] = found.get(used[pick], ()) + values
        return found

    def order(self) -> tuple[int, ...]:
        """Return where each feature came from among those offered, unless all kept their places."""
        turn = {pick: at for at, pick in enumerate(self._offered())}
        turns = [turn.get(pick, len(turn)) for pick in self.features]
        return () if turns == sorted(turns) else tuple(np.argsort(np.argsort(turns)).tolist())

    def role(self, pick: Pick) -> Role:
        return Role.CATEGORY if pick in self.declared else role_of(self.source, pick, self.options)

    def _usable(self, column: Column) -> Pick:
        pick = self.find(column)
        if pick[0].dtype == OTHER:
            raise InputError(
                f"Column {column!r} of {self.source.label} holds objects that are never "
                "loaded; choose another, or save it as plain text, numbers or dates."
            )
        return pick

    def _offered(self) -> list[Pick]:
        """Return the columns that may be used: those that were listed, or all that are free."""
        if self.options.columns is None:
            taken = {*self.barred, *self.filtered, *self.sides.values()}
            picks = [pick for pick in self.numbered if pick not in taken]
        else:
            picks = [one for one in self.find_all(self.options.columns) if one not in self.barred]
            if len(set(picks)) < len(picks):
                raise InputError("columns names the same column twice; list each once.")
        return picks + [one for one in self.declared if one not in (*self.barred, *picks)]

    def _chosen(self) -> tuple[list[Pick], list[Pick]]:
        options, listed = self.options, self.options.columns is not None
        features, categories, unused = [], [], {}
        for pick in self._offered():
            field, role = pick[0], self.role(pick)
            if pick in self.declared or (options.mixed and role is Role.CATEGORY):
                categories.append(self._usable(self.places.get(pick, self.label(pick))))
            elif role is Role.NUMBER or (listed and field.numeric):
                features.append(pick)
            elif field.doubt and role is Role.TEXT:
                raise InputError(field.doubt)
            elif options.mixed and role is Role.TEXT:
                categories.append(pick)
            elif listed:
                raise InputError(
                    f"Column {self.label(pick)!r} of {self.source.label} is not numeric; "
                    "leave it out of columns, or name it in categories for fit to use."
                )
            else:
                unused[pick] = role
        self._note_unused(unused)
        return features, categories if options.mixed else []

    def _note_unused(self, unused: Mapping[Pick, Role]) -> None:
        note = f"Columns that are not numeric features were left out: {self._listing(unused)}."
        if words := [pick for pick, role in unused.items() if role in (Role.TEXT, Role.CATEGORY)]:
            note += f" As categories, fit still uses {self._listing(words)}."
        self.notes += [note] * bool(unused)

    def _listing(self, picks: Iterable[Pick]) -> str:
        return listing(map(self.label, picks))

    def _following(self, like: Recipe) -> tuple[list[Pick], list[Pick]]:
        """Find a recipe's columns: by name if both sides have names, else by place or count."""
        remembered = {side: getattr(like, side) for side in ("index", "group")}
        remembered = {side: one for side, one in remembered.items() if side not in self.sides}
        for side, name in remembered.items():
            if len(found := self.with_name(name)) == 1 and found[0][0].dtype != OTHER:
                self.sides[side] = found[0]
        wanted: list = [*like.columns, *like.categories]
        if like.names is not None and any(field.names for field, _ in self.numbered):
            picks = self._by_name(like, wanted)
        else:
            picks = self._by_place(like, wanted) or self._by_count(like)
            for side, place in remembered.items():
                if side not in self.sides and (pick := self._left_at(like, place, picks)):
                    self.sides[side] = pick
        for pick, label in zip(picks, like.columns, strict=False):
            if pick[0].dtype == TEXT and label in like.blank:
                self.notes.append(f"Column {label!r} was blank in training; its words are ignored.")
            if pick[0].dtype.kind in "MmO":
                raise InputError(
                    f"Column {self.label(pick)!r} of {self.source.label} is not numeric, as it "
                    f"is in {self.options.owner or 'the model'}; give the same columns."
                )
        return picks[: like.width], picks[like.width :]

    def _by_name(self, like: Recipe, wanted: list[str]) -> list[Pick]:
        options, label, offered = self.options, self.source.label, self._offered()
        listed = None if options.columns is None else {*offered}
        picks, lacks, seen = [], [], Counter[str]()
        for name in wanted:
            found = [pick for pick in self.with_name(name) if pick not in self.barred]
            found = [pick for pick in found if listed is None or pick in listed]
            seen[name] += 1
            picks += found[seen[name] - 1 : seen[name]]
            lacks += [name] * (len(found) < seen[name])
        known = {*picks, *(one for name in like.left_out for one in self.with_name(name))}
        new = {pick: self.role(pick) for pick in offered if pick not in known}
        numbers = [self.label(pick) for pick, role in new.items() if role is Role.NUMBER]
        if lacks or (numbers and options.owner):
            raise mismatch(label, options.owner or "the model", lacks, numbers)
        repeated = len(seen) < len(wanted) or any(name in seen for name in numbers)
        if repeated and picks[: like.width] != [one for one in offered if self._is_number(one)]:
            raise InputError(
                f"{label} repeats a column name and is ordered unlike "
                f"{options.owner or 'the model'}; rename the columns."
            )
        if new:
            names = self._listing(new)
            self.notes.append(
                f"Columns that {options.owner or 'the model'} does not have were left out: {names}."
            )
        return picks

    def _is_number(self, pick: Pick) -> bool:
        return self.role(pick) is Role.NUMBER

    def _by_place(self, like: Recipe, wanted: list[Column]) -> list[Pick]:
        """Take the same places in a file as wide, unless the options ask for something else."""
        if like.names is not None or len(self.numbered) != like.file_width:
            return []
        picks = list(map(self.find, wanted))
        return picks if self.options.columns is None and self.barred.isdisjoint(picks) else []

    def _by_count(self, like: Recipe) -> list[Pick]:
        picks, wanted = self._offered(), like.width + len(like.categories)
        if like.categories and len(picks) == wanted:
            picks = sorted(picks, key=lambda pick: self.places.get(pick, 0))
            categories = [picks[slot] for slot in like.category_slots]
            return [pick for pick in picks if pick not in categories] + categories
        features, categories = self._chosen()
        if like.file_width is None and len(features) == wanted + 1:
            # A model that recorded no places still knows that of its index.
            index = self._left_at(like, like.index, [])
            features = [pick for pick in features if pick != index]
        if (len(features), len(categories)) == (like.width, len(like.categories)):
            return ([features[at] for at in self.options.order] or features) + categories
        count = len(features) + len(categories)
        hint = " (a single row must have shape (1, columns))" if count == 1 else ""
        raise InputError(
            f"There are {count} columns in {self.source.label} but {wanted} in "
            f"{self.options.owner or 'the model'}; give the same columns{hint}"
            f"{width_advice(self.source)}."
        )

    def _left_at(self, like: Recipe, place: Column | None, used: Sequence[Pick]) -> Pick | None:
        """Return the column at a remembered place, if it is free and the file is as wide."""
        alike = like.names is None and like.file_width in (None, len(self.numbered))
        found = alike and str(place).isdecimal() and self.numbered[int(place or 0) :][:1]
        return found[0] if found and found[0] not in used else None


def schema_of(source: Source, options: Options) -> Schema:
    """Unreadable names refuse a source if one is in use, or may be why a column is not found."""
    with suppress(*[InputError] * bool(source.garbled)):
        schema = Schema(source, options)
        used = [*schema.features, *schema.categories, *schema.sides.values()]
        if not source.garbled or not any(UNREADABLE in str(schema.label(one)) for one in used):
            return schema
    raise InputError(source.garbled)


def recipe_of(source: Source, options: Options, na_values: Fillers, **columns: object) -> Recipe:
    """Return the recipe for these columns, with the options that shape their values."""
    given = {name: getattr(options, name) for name in TEXT_OPTIONS}
    return Recipe(
        **columns,  # type: ignore[arg-type]
        mixed=options.mixed,
        na_values=na_values,
        channel_axis=options.channel_axis,
        map_axes=source.map_axes or (options.like.map_axes if options.like else None),
        text_options={name: value for name, value in given.items() if value is not None},
        guesses=source.guesses(),
        ids_dtype=options.like.ids_dtype if options.like else None,
    )
