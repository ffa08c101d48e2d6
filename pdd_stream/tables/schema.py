"""What each column is and what it is used for, decided alike for every format."""

import ast
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import count, pairwise, takewhile

import numpy as np

from pdd_stream.runtime.errors import InputError, listing
from pdd_stream.runtime.parallel import PYTHON_PARSER
from pdd_stream.tables.blocks import ID_ROLES
from pdd_stream.tables.source import (
    OTHER,
    SAMPLE,
    TEXT,
    Field,
    Pick,
    Role,
    Source,
    column_name,
    list_arrays,
)
from pdd_stream.tables.spec import Column, ReadSpec
from pdd_stream.tables.times import looks_like_time
from pdd_stream.tables.values import UNREADABLE, is_missing, parse_number, unescape_formulas

MAX_COLUMNS = 1 << 22
# What pandas calls its row numbers once they have been through a file.
_ROW_NUMBERS = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")
# A summary is a file of chosen rows. It has two columns of ours, which get this prefix until their
# names differ from the user's.
OWN_PREFIX = "pdd_"
_OWN_NAMES = re.compile(f"({OWN_PREFIX})*position ({OWN_PREFIX})*weight")
# So many ascending positions are unlikely to be chance.
MIN_POSITIONS = 5
# This stands for a slash in a summary's column names in HDF5, where those are paths.
HDF5_SLASH = "\N{DIVISION SLASH}"


def find_role(source: Source, pick: Pick, options: ReadSpec) -> Role:
    """Say what a column is, from its type, its format's hint, its name and its first cells."""
    field, number = pick
    name = field.names[number] if field.names else ""
    if field.dtype == OTHER or field.dtype.kind in "Mm":
        return Role.OTHER if field.dtype == OTHER else Role.TIME
    if _ROW_NUMBERS.fullmatch(name):
        return Role.ROW_NUMBER
    if field.blank:
        # Only fit can use a column without values.
        hint = None if options.with_categories and field.hint is Role.OTHER else field.hint
        return options.known_roles.get(name, hint or Role.NUMBER)
    if field.numeric or field.hint not in (None, Role.CATEGORY):
        return field.hint or Role.NUMBER
    cells = [cell.strip() for cell in source.sample(field) if not is_missing(cell)]
    times = sum(copies for cell, copies in Counter(cells).items() if looks_like_time(cell))
    if 2 * times > len(cells):
        return Role.TIME
    words = {cell for cell in cells if parse_number(cell) is None}
    # A column of numbers may have been stored as text for the sake of a declared filler.
    only_fillers = words and words != set(cells) and words <= set(options.filler_words)
    return field.hint or (Role.NUMBER if only_fillers else Role.TEXT)


def find_roles(sources: Sequence[Source], options: ReadSpec) -> dict[Column, Role]:
    """Return the role of each named column in the first source where it is not blank."""
    roles: dict[Column, Role] = {}
    for source in sources:
        for field in source.fields:
            for number, name in enumerate(field.names or ()):
                if name not in roles and not field.blank:
                    roles[name] = find_role(source, (field, number), options)
    return roles


def check_width(source: Source, width: int) -> None:
    if width > MAX_COLUMNS:
        raise InputError(
            f"{source.label} has {width:,} columns, above the limit of {MAX_COLUMNS:,}; "
            f"if its rows are stored as columns, transpose it{width_advice(source)}."
        )


def width_advice(source: Source) -> str:
    """Return a clause for a refusal, where the width may come from flattened feature maps."""
    shapes = [field.array.shape for field in source.fields if field.array and not field.side]
    has_maps = any(len(shape) > 2 for shape in shapes)
    return "; if these are feature maps, set channel_axis" if has_maps else ""


class ColumnFinder:
    """Finds the columns of a source by name and by place. Side fields have names only."""

    def __init__(self, source: Source) -> None:
        self.source = source
        fields = [field for field in source.fields if not field.side]
        check_width(source, sum(field.width for field in fields))
        self.numbered = [(field, number) for field in fields for number in range(field.width)]

    @cached_property
    def named(self) -> dict[str, list[Pick]]:
        found: dict[str, list[Pick]] = {}
        for field in sorted(self.source.fields, key=lambda field: field.side):
            for number, name in enumerate(field.names or ()):
                if not (field.side and name in found):
                    found.setdefault(name, []).append((field, number))
        return found

    @cached_property
    def places(self) -> dict[Pick, int]:
        return {pick: place for place, pick in enumerate(self.numbered)}

    @cached_property
    def _names_by_lower_case(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in self.named:
            found.setdefault(name.casefold(), []).append(name)
        return found

    def with_name(self, name: Column | None) -> list[Pick]:
        """Return the columns with this name, or else with the only one that differs in case."""
        if not isinstance(name, str):
            return []
        if name in self.named:
            return self.named[name]
        if name.startswith("("):  # a nested name, as pandas writes it to Parquet
            with suppress(ValueError, SyntaxError), PYTHON_PARSER:
                name = column_name(ast.literal_eval(name))
        alike = self._names_by_lower_case.get(name.casefold(), [])
        return self.named[alike[0]] if len(alike) == 1 else []

    def find(self, column: Column) -> Pick:
        label, found = self.source.label, self.with_name(column)
        if len(found) > 1:
            raise InputError(f"{label} has several columns named {column!r}; give a number.")
        if found:
            return found[0]
        total = len(self.numbered)
        # A command line gives numbers as text.
        if str(column).removeprefix("-").isdecimal() and -total <= int(column) < total:
            return self.numbered[int(column)]
        names = f"one of {listing(self.named)}, or " if self.named else ""
        raise InputError(
            f"{label} has no column {column!r}; give {names}a number from 0 to {total - 1}."
        )

    def find_optional(self, column: Column | None) -> Pick | None:
        """Like `find`, but give None for a name that is not there."""
        if column is None or not (str(column).lstrip("-").isdecimal() or self.with_name(column)):
            return None
        return self.find(column)

    def find_all(self, columns: Iterable[Column]) -> list[Pick]:
        """Find several columns. The name of a column of lists stands for all its members."""
        picks = []
        for column in columns:
            names = () if self.with_name(column) else (f"{column}[{number}]" for number in count())
            members = [found[0] for found in takewhile(bool, map(self.with_name, names))]
            picks += members or [self.find(column)]
        return picks

    def find_own_columns(self) -> list[Pick]:
        """Return a summary's columns of positions and weights, or none if this is no summary."""
        names = (name for field in self.source.fields for name in field.names or ())
        if not any(name.endswith("position") for name in names):
            return []
        for position, weight in list(pairwise(self.numbered))[::-1]:
            is_whole = position[0].dtype.kind in "iu" or self.source.is_untyped
            if is_whole and _OWN_NAMES.fullmatch(f"{self.label(position)} {self.label(weight)}"):
                return [position, weight] if position[0].numeric else []
        return []

    def label(self, pick: Pick) -> Column:
        """Return a column's name or, if it has none, its place."""
        field, number = pick
        return field.names[number] if field.names else self.places[pick]


class Schema(ColumnFinder):
    """A source's columns, sorted by the options into features, categories, ids and the rest.

    Attributes:
        features, categories: The columns in use. Under `options.like` they are in its order.
        labels, category_labels: What those are called in the resolved spec.
        ids: The column for each of the `ID_ROLES` that has one.
        filtered: The column of each condition of `where`.
        declared: The columns that the option `categories` names.
        own_columns: The positions and weights, if the source is read as a summary.
        absent: Stand-ins for the columns that `fills_absent` lets the source lack.
    """

    def __init__(self, source: Source, options: ReadSpec) -> None:
        super().__init__(source)
        self.options, like = options, options.like
        self.notes: list[str] = []
        self.absent: list[Field] = []
        self.own_columns = self._set_own_columns_aside()
        asked = options.given(ID_ROLES)
        if self.find_optional(options.weights) is None:
            asked.pop("weights", None)  # these rows weigh 1
        self.ids = {role: self._require_loadable(self.find(name)) for role, name in asked.items()}
        self.filtered = [self._require_loadable(self.find(test.column)) for test in options.where]
        self.declared = self.find_all(options.categories)
        # These are not used even if `columns` lists them.
        self._barred = {*self.find_all(options.exclude), *self.own_columns}
        self._barred |= {pick for role, pick in self.ids.items() if role != "label"}
        self.features, self.categories = self._match(like) if like else self._choose_by_role()
        if source.group is not None:
            self.ids.setdefault("group", self.find(source.group))
        self.labels = list(like.columns if like else map(self.label, self.features))
        self.category_labels = list(like.categories if like else map(self.label, self.categories))

    def resolve(self, guesses: Mapping[str, object]) -> ReadSpec:
        """Return the resolved spec, by which other data can be read alike."""
        used = {*self.features, *self.categories}
        ordered = sorted(used, key=lambda pick: self.places.get(pick, len(self.places)))
        id_labels = {role: self.label(pick) for role, pick in self.ids.items()}
        return self.options.resolved(
            columns=tuple(self.labels),
            categories=tuple(self.category_labels),
            index=id_labels.get("index"),
            group=id_labels.get("group"),
            left_out=tuple(self.label(pick) for pick in self.numbered if pick not in used),
            file_width=len(self.numbered),
            category_slots=tuple(map(ordered.index, self.categories)),
            na_values=tuple(self.fillers.items()),
            map_axes=self.source.map_axes,
            guesses=guesses,
        )

    @cached_property
    def fillers(self) -> dict[Column | None, tuple[float | str, ...]]:
        """The fillers of each label in use that has its own, and under None those of all."""
        if self.options.na_values is None:
            return dict(self.options.fillers)
        picks, labels = self.features + self.categories, self.labels + self.category_labels
        used: dict[Pick | None, Column | None] = dict(zip(picks, labels, strict=True))
        used |= {pick: self.label(pick) for pick in self.filtered if pick not in used}
        used[None] = None
        found: dict[Column | None, tuple[float | str, ...]] = {}
        for column, values in self.options.na_values:
            for pick in [None] if column is None else self.find_all([column]):
                if pick in used:
                    found[used[pick]] = found.get(used[pick], ()) + values
        return found

    def fillers_of(self, label: Column) -> tuple[float | str, ...]:
        return self.fillers.get(None, ()) + self.fillers.get(label, ())

    def feature_order(self) -> tuple[int, ...]:
        """Return where each feature came from among the candidates, unless none has moved."""
        ranks = {pick: rank for rank, pick in enumerate(self._list_candidates())}
        order = [ranks.get(pick, len(ranks)) for pick in self.features]
        return () if order == sorted(order) else tuple(np.argsort(np.argsort(order)).tolist())

    def role(self, pick: Pick) -> Role:
        if pick in self.declared:
            return Role.CATEGORY
        if pick in self._likely_own_columns:
            return Role.ROW_NUMBER
        return find_role(self.source, pick, self.options)

    def _require_loadable(self, pick: Pick) -> Pick:
        if pick[0].dtype == OTHER:
            raise InputError(
                f"Column {self.label(pick)!r} of {self.source.label} holds objects that are never "
                "loaded; choose another, or save it as plain text, numbers or dates."
            )
        return pick

    def _list(self, picks: Iterable[Pick]) -> str:
        return listing(map(self.label, picks))

    # Summaries

    def _set_own_columns_aside(self) -> list[Pick]:
        """Return a summary's positions and weights, if the options read it as a summary."""
        weights = self.options.weights
        own = self.find_own_columns() if weights is not None or self.options.has_plain_files else []
        if not own:
            return []
        # This finder must not look names up, and so remember them, before they are restored.
        if weights is None or own[1] == ColumnFinder(self.source).find_optional(weights):
            for field in self.source.fields:
                if field.names:
                    field.names = [restore_name(name, self.source) for name in field.names]
            return own
        name = str(self.label(own[1]))
        note = f"The weights of {self.source.label} are in {name!r}"
        if self.with_name(weights) and name.endswith(f"{OWN_PREFIX}{weights}"):
            raise InputError(
                f"{note}, because its rows had a column {weights!r} of their own; give "
                f"weights={name!r}, or that column's number if it is the one you mean."
            )
        if self._likely_own_columns:
            self.notes.append(f"{note}.")
        return []

    @cached_property
    def _likely_own_columns(self) -> list[Pick]:
        """A summary's positions and weights, where no option says that this is a summary.

        The user's own columns may have such names, but a summary's positions also ascend.
        """
        own = self.find_own_columns()
        return own if own and _holds_positions(self.source, own[0]) else []

    # Choosing columns afresh

    def _list_candidates(self) -> list[Pick]:
        """Return the columns that may be used: those that were listed, or all that are free."""
        if self.options.columns is None:
            taken = {*self._barred, *self.filtered, *self.ids.values()}
            picks = [pick for pick in self.numbered if pick not in taken]
        else:
            listed = self.find_all(self.options.columns)
            picks = [pick for pick in listed if pick not in self._barred]
            if len(set(picks)) < len(picks):
                raise InputError("columns names the same column twice; list each once.")
        return picks + [pick for pick in self.declared if pick not in (*self._barred, *picks)]

    def _choose_by_role(self) -> tuple[list[Pick], list[Pick]]:
        """Return the features and the categories of a source that follows no other."""
        with_categories, listed = self.options.with_categories, self.options.columns is not None
        features, categories, unused = [], [], {}
        for pick in self._list_candidates():
            field, role = pick[0], self.role(pick)
            if pick in self.declared or (with_categories and role is Role.CATEGORY):
                categories.append(self._require_loadable(pick))
            elif role is Role.NUMBER or (listed and field.numeric):
                features.append(pick)
            elif field.parse_error and role is Role.TEXT:
                raise InputError(field.parse_error)
            elif with_categories and role is Role.TEXT:
                categories.append(pick)
            elif listed:
                raise InputError(
                    f"Column {self.label(pick)!r} of {self.source.label} is not numeric; "
                    "leave it out of columns, or name it in categories for fit to use."
                )
            else:
                unused[pick] = role
        if unused:
            note = f"Columns that are not numeric features were left out: {self._list(unused)}."
            words = [pick for pick, role in unused.items() if role in (Role.TEXT, Role.CATEGORY)]
            if words:
                note += f" fit, coreset and deduplicate still use {self._list(words)}."
            self.notes.append(note)
        return features, categories if with_categories else []

    # Finding the columns of a model, or of an earlier shard

    @property
    def _owner(self) -> str:
        return self.options.owner or "the model"

    def _match(self, like: ReadSpec) -> tuple[list[Pick], list[Pick]]:
        """Find a resolved spec's columns: by name if both have names, else by place or count."""
        # The model's index and group are used where they are found, but new data may lack them.
        remembered = like.given(role for role in ("index", "group") if role not in self.ids)
        for role, name in remembered.items():
            found = self.with_name(name)
            if len(found) == 1 and found[0][0].dtype != OTHER:
                self.ids[role] = found[0]
        wanted = [*like.columns, *like.categories]
        if like.names is not None and any(field.names for field, _ in self.numbered):
            picks = self._match_by_name(like, wanted)
        else:
            picks = self._match_by_place(like, wanted) or self._match_by_count(like)
            for role, place in remembered.items():
                pick = self._find_at_place(like, place)
                if role not in self.ids and pick and pick not in picks:
                    self.ids[role] = pick
        for pick, label in zip(picks, like.columns, strict=False):
            if pick[0].dtype == TEXT and label in like.blank:
                self.notes.append(f"Column {label!r} was blank in training; its words are ignored.")
            if pick[0].dtype.kind in "MmO":
                raise InputError(
                    f"Column {self.label(pick)!r} of {self.source.label} is not numeric, as it "
                    f"is in {self._owner}; give the same columns."
                )
        return picks[: like.width], picks[like.width :]

    def _match_by_name(self, like: ReadSpec, wanted: list[Column]) -> list[Pick]:
        """Find each name. One that is wanted twice takes the next column of that name."""
        candidates = self._list_candidates()
        listed = None if self.options.columns is None else set(candidates)
        picks, lacking, seen = [], [], Counter[Column]()
        for name in wanted:
            found = [pick for pick in self.with_name(name) if pick not in self._barred]
            found = [pick for pick in found if listed is None or pick in listed]
            if seen[name] < len(found):
                picks.append(found[seen[name]])
            elif self.options.fills_absent and like.with_categories:
                dtype = TEXT if name in like.categories else np.dtype(float)
                self.absent.append(Field([str(name)], 1, dtype, blank=True))
                picks.append((self.absent[-1], 0))
            else:
                lacking.append(name)
            seen[name] += 1

        known = {*picks, *(pick for name in like.left_out for pick in self.with_name(name))}
        new = {pick: self.role(pick) for pick in candidates if pick not in known}
        new_numbers = [self.label(pick) for pick, role in new.items() if role is Role.NUMBER]
        self._refuse_mismatch(wanted if len(self.absent) == len(wanted) else lacking, new_numbers)
        # Only their order tells columns of one name apart.
        if len(seen) < len(wanted) or any(name in seen for name in new_numbers):
            numbers = [pick for pick in candidates if self.role(pick) is Role.NUMBER]
            if picks[: like.width] != numbers:
                raise InputError(
                    f"{self.source.label} repeats a column name and is ordered unlike "
                    f"{self._owner}; rename the columns."
                )
        if new:
            self.notes.append(
                f"Columns that {self._owner} does not have were left out: {self._list(new)}."
            )
        return picks

    def _refuse_mismatch(self, lacking: Sequence[Column], extra: Sequence[Column]) -> None:
        """Refuse a source that lacks columns, or that has more numbers than an `owner` allows."""
        if lacking or (extra and self.options.owner and not self.own_columns):
            lists = {"lacks": lacking, "also has": extra}
            faults = [f"{verb} {listing(names)}" for verb, names in lists.items() if names]
            remedy = "give the same columns" if lacking else "name those in exclude or index"
            subject = f"Compared with {self._owner}, {self.source.label}"
            raise InputError(f"{subject} {' and '.join(faults)}; {remedy}.")

    def _match_by_place(self, like: ReadSpec, wanted: list[Column]) -> list[Pick]:
        """Take the same places in a file as wide, unless the options ask for something else."""
        if like.names is not None or len(self.numbered) != like.file_width:
            return []
        picks = list(map(self.find, wanted))
        return picks if self.options.columns is None and self._barred.isdisjoint(picks) else []

    def _match_by_count(self, like: ReadSpec) -> list[Pick]:
        """Take the columns that the source would give by itself, if they are as many."""
        picks, wanted = self._list_candidates(), like.width + len(like.categories)
        if like.categories and len(picks) == wanted:
            picks = sorted(picks, key=lambda pick: self.places.get(pick, 0))
            categories = [picks[slot] for slot in like.category_slots]
            return [pick for pick in picks if pick not in categories] + categories
        features, categories = self._choose_by_role()
        if like.file_width is None and len(features) == wanted + 1:
            # A model that recorded no places still knows that of its index.
            index = self._find_at_place(like, like.index)
            features = [pick for pick in features if pick != index]
        if (len(features), len(categories)) == (like.width, len(like.categories)):
            return ([features[rank] for rank in self.options.order] or features) + categories
        found = len(features) + len(categories)
        hint = " (a single row must have shape (1, columns))" if found == 1 else ""
        raise InputError(
            f"There are {found} columns in {self.source.label} but {wanted} in {self._owner}; "
            f"give the same columns{hint}{width_advice(self.source)}."
        )

    def _find_at_place(self, like: ReadSpec, place: Column | None) -> Pick | None:
        """Return the column at a remembered place, if the file is as wide as it was."""
        is_alike = like.names is None and like.file_width in (None, len(self.numbered))
        if is_alike and str(place).isdecimal() and int(str(place)) < len(self.numbered):
            return self.numbered[int(str(place))]
        return None


def _holds_positions(source: Source, pick: Pick) -> bool:
    """Whether a column starts with whole numbers that ascend."""
    field, number = pick
    if any(array.problem for array in list_arrays([field])):
        return False
    field, (number,) = source.narrowed(field, [number])
    with suppress(InputError):  # a word, which no summary has there
        for cells in source.read_column((field, number), SAMPLE):
            positions = np.ma.filled(cells.astype(float), np.nan)
            ascends = len(positions) >= MIN_POSITIONS and (np.diff(positions) > 0).all()
            return bool(ascends and not (positions % 1).any())
    return False


def restore_name(name: str, source: Source) -> str:
    """Return the name that a column had before it was written to a summary."""
    return unescape_formulas(name) if source.is_untyped else name.replace(HDF5_SLASH, "/")


def build_schema(source: Source, options: ReadSpec) -> Schema:
    """Return the schema. Refuse unreadable names if one is in use, or may be why that fails."""
    if not source.garbled:
        return Schema(source, options)
    with suppress(InputError):
        schema = Schema(source, options)
        used = [*schema.features, *schema.categories, *schema.ids.values()]
        if not any(UNREADABLE in str(schema.label(pick)) for pick in used):
            return schema
    raise InputError(source.garbled)
