"""A shard: one source seen through the options, with its batches of columns turned into blocks."""

import copy
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby, islice
from typing import Any, NamedTuple, Self

import numpy as np

from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.parallel import slices
from pdd_stream.tables.arrays import WINDOW, RowArray
from pdd_stream.tables.blocks import ALL_IDS, ID_ROLES, Block, join_blocks
from pdd_stream.tables.filters import Filter, build_filter
from pdd_stream.tables.id_columns import IdColumn, open_id_column
from pdd_stream.tables.ids import spell_id, spell_ids, to_ids
from pdd_stream.tables.readers.feature_maps import split_positions
from pdd_stream.tables.schema import ColumnFinder, Schema, build_schema, check_width, find_roles
from pdd_stream.tables.source import TEXT, Batch, Field, Pick, Source, decode_batch, list_arrays
from pdd_stream.tables.spec import Column, ReadSpec
from pdd_stream.tables.timezones import RepeatedHours
from pdd_stream.tables.values import (
    feature_dtype,
    find_fillers,
    first_inexact,
    is_missing,
    may_round,
    parse_number,
)

# A block has room for about this many bytes of ids and filter columns in each row.
ID_BYTES = 32
_NO_COLUMNS = ReadSpec((), na_values=())
_INEXACT = "float64 cannot hold exactly; make that column the index, exclude it, or convert it"

# The numbers of some rows within their source.
Rows = range | np.ndarray


class NoFeaturesError(InputError):
    """Nothing in the source can be used."""


class FeatureRun(NamedTuple):
    """Neighbouring features that lie in one field and have the same fillers."""

    field: Field
    within: slice | list[int]
    fillers: tuple[float | str, ...]


class Shard:
    """Turns the batches of one source into blocks.

    The table gives the blocks their `start`. It also sets `dtype` and `id_types`, which its shards
    share. `others` are the sources that are read with this one, whose dates may settle its own.
    """

    id_types: Mapping[str, np.dtype]
    # The rows that `stream` gives, if not all.
    span: range | None = None
    # The features' names or places in this source.
    labels: Sequence[Column] = ()
    # How the features were reordered to suit `options.like`.
    order: tuple[int, ...] = ()
    declared_categories: Sequence[str] = ()
    # Stand-ins for the columns that the source lacks.
    absent: Sequence[Field] = ()
    # The names of its positions and weights, if it is read as a summary.
    own_columns: Sequence[Column] = ()

    def __init__(self, source: Source, options: ReadSpec, others: Sequence[Source] = ()) -> None:
        self.source, self.rows, self.options = source, source.rows, options
        self.spec = options.like or _NO_COLUMNS
        self.names = options.like.names if options.like and self.rows == 0 else None
        self.runs: list[FeatureRun] = []
        self.filters: list[Filter] = []
        # Each category's column, and the spellings that stand for a blank in it.
        self.categories: list[tuple[IdColumn, list[str]]] = []
        self.ids: dict[str, IdColumn] = {}
        self.notes: list[str] = []
        try:
            if _is_whole_matrix(source, options):
                self._take_whole_matrix()
            else:
                schema = build_schema(source, options)
                self._open_columns(schema, others)
                self._record_findings(schema)
        except InputError:
            if not _may_lack_columns(source, options):
                raise
        if not (self.runs or self.categories) and self.rows != 0:
            raise NoFeaturesError(
                f"No numeric column is left in {source.label}; give at least one."
            )
        dtypes = {
            feature_dtype(field.dtype, field.nullable or bool(fillers))
            for field, _, fillers in self.runs
        }
        self.dtype = np.result_type(*dtypes or [float])
        self._inspect_storage()

    def _take_whole_matrix(self) -> None:
        source, (field,) = self.source, self.source.fields
        check_width(source, field.width)
        self.labels = range(field.width)
        self.runs = [FeatureRun(field, slice(0, field.width), ())]
        self.spec = self.options.like or self.options.resolved(
            columns=self.labels,
            na_values=(),
            file_width=field.width,
            map_axes=source.map_axes,
            guesses=source.guesses(),
        )

    def _open_columns(self, schema: Schema, others: Sequence[Source]) -> None:
        """Prepare to read the filters, features, categories and ids that the schema has chosen."""
        source, options, like = self.source, self.options, self.options.like
        self.absent, self.own_columns = schema.absent, list(map(schema.label, schema.own_columns))
        ids = dict(schema.ids)
        weights = ids.pop("weights", None)
        wanted = dict.fromkeys([*schema.filtered, *schema.categories, *ids.values()])
        stored = [pick for pick in wanted if pick[0] not in self.absent]
        exact = dict(zip(stored, source.as_ids(stored), strict=True))

        def open_column(pick: Pick, use: str) -> IdColumn:
            name = schema.label(pick)
            column = open_id_column(source, exact.get(pick, pick), name, options, use, others)
            column.is_escaped = bool(self.own_columns) and source.is_untyped
            return column

        for pick, condition in zip(schema.filtered, options.where, strict=True):
            column = open_column(pick, "filter" if condition.operator == "=" else "range")
            fillers = schema.fillers_of(column.name)
            self.filters.append(build_filter(column, pick, condition, options, fillers))
        self.runs = _group_features(schema)
        for pick, label in zip(schema.categories, schema.category_labels, strict=True):
            blanks = list(map(spell_id, schema.fillers_of(label)))
            self.categories.append((open_column(pick, "category"), blanks))
        self.ids = {role: open_column(pick, role) for role, pick in ids.items()}
        if weights:
            self.ids["weights"] = _open_numbers(schema, weights)
        if "index" in ids and like and like.ids_dtype:
            # A model from before ids were read exactly has those such as 7.10 as plain numbers.
            kinds = {np.dtype(like.ids_dtype).kind, ids["index"][0].dtype.kind}
            is_numeric = self.ids["index"].dtype.kind in "biuf"
            if not is_numeric and (kinds == {"f"} or kinds <= set("biu")):
                self.ids["index"] = _open_numbers(schema, ids["index"])

    def _record_findings(self, schema: Schema) -> None:
        """Record what was found in the columns, for the model and for the user."""
        options, columns = self.options, self._list_id_columns(ALL_IDS)
        orders = [column.parser.order for column in columns if column.parser]
        date_order = next(filter(None, orders), options.guesses.get("date_order"))
        guesses = self.source.guesses() | ({"date_order": date_order} if date_order else {})
        self.spec, self.order = schema.resolve(guesses), schema.feature_order()
        self.labels = list(map(schema.label, schema.features))
        if self.labels and all(isinstance(label, str) for label in self.labels):
            self.names = self.spec.names or list(map(str, self.labels))
        categories = zip(schema.categories, schema.category_labels, strict=True)
        self.declared_categories = [
            str(name) for pick, name in categories if pick in schema.declared
        ]
        self.notes = [*schema.notes, *(note for column in columns for note in column.notes)]
        has_times = any(column.dtype.kind == "M" for column in columns)
        if (options.time_format or options.timezone) and not (options.like or has_times):
            self.notes.append(
                "time_format and timezone apply to times in the index and in where, "
                "and there are none; set index, and for times written as numbers time_format."
            )

    def _inspect_storage(self) -> None:
        """Find out how the chosen columns can be read, and which files hold them."""
        source = self.source
        self.fields = self._list_fields(ALL_IDS)
        self.arrays = list_arrays(self.fields)
        self.notes, self.file_stats = [*source.notes, *self.notes], list(source.file_stats)
        for array in self.arrays:
            if array.problem:
                raise array.problem
            self.notes += array.notes
            self.file_stats += array.file_stats
        self.seekable = bool(self.arrays) and all(array.seekable for array in self.arrays)
        self.min_memory = 0 if self.seekable else source.min_memory(self.fields)
        # A mask, and files in memory://, are those of this process alone.
        is_shared = not any(stat.path.startswith("memory://") for stat in self.file_stats)
        self.portable = (
            is_shared and self.options.mask is None and bool(source.entries(self.fields))
        )

    def _list_id_columns(self, ids: Collection[str]) -> list[IdColumn]:
        columns = [column for role, column in self.ids.items() if role in ids]
        columns += [condition.column for condition in self.filters]
        return columns + [column for column, _ in self.categories if "categories" in ids]

    def _list_fields(self, ids: Collection[str]) -> list[Field]:
        holders: list[FeatureRun | IdColumn] = [*self.runs, *self._list_id_columns(ids)]
        fields = dict.fromkeys(holder.field for holder in holders)
        return [field for field in fields if field not in self.absent]

    @cached_property
    def text_length(self) -> int:
        """The characters in a row's ids and categories. Streams bound their own batches."""
        fields = [field for field in self.fields if field.dtype == TEXT and field.array]
        samples = filter(None, map(self.source.sample, fields if self.rows else []))
        return sum(sum(map(len, cells)) // len(cells) for cells in samples)

    def options_for_others(self, owner: str) -> ReadSpec:
        """Return the options that give later shards or chunks the columns of this one."""
        options = replace(self.options, guesses={**self.options.guesses, **self.spec.guesses})
        if options.like and (options.like.names or not self.names):
            return replace(options, order=self.order)
        like = replace(self.spec, columns=self.names) if self.names else self.spec
        return replace(options, like=like, owner=owner, known_roles=like.roles)

    def restricted(self, span: range) -> Self:
        """Return the shard with only these rows, and those up to where another can begin."""
        entries, shard = self.source.entries(self.fields), copy.copy(self)
        after = bisect_left(entries, span.stop)
        shard.span = range(span.start, entries[after] if after < len(entries) else self.rows or 0)
        return shard

    # Reading

    def stream(self, rows: int, memory: int) -> Iterator[Block]:
        """Yield the rows in order, at most `rows` at a time."""
        if self.seekable:
            span = self.span or range(self.rows or 0)
            return (self.read(span[start : start + rows]) for start in range(0, len(span), rows))
        step = self._limit_rows(rows, self.arrays)
        pieces = self._decode(step, memory)
        return map(join_blocks, iter(lambda: list(islice(pieces, rows // step)), []))

    def _decode(self, rows: int, memory: int) -> Iterator[Block]:
        start = self.span.start if self.span else 0
        for batch in self.source.batches(self.fields, rows, memory, self.span):
            stop = start + len(batch[self.fields[0]])
            yield self._assemble(batch, range(start, stop))
            start = stop

    def read(self, rows: Rows, ids: Collection[str] = ALL_IDS) -> Block:
        """Return a range of a seekable shard, or the rows with some ascending numbers."""
        fields = self._list_fields(ids)
        arrays = list_arrays(fields)
        step = self._limit_rows(len(rows), arrays)
        if step < len(rows):
            return join_blocks([self.read(rows[part], ids) for part in slices(len(rows), step)])
        stored = {
            array: array.read(rows.start, rows.stop)
            if isinstance(rows, range)
            else array.gather(rows)
            for array in arrays
        }
        return self._assemble(decode_batch(fields, stored), rows, ids)

    def _limit_rows(self, rows: int, arrays: Sequence[RowArray]) -> int:
        """Return how many of so many rows may be read at once.

        Blocks are sized for the columns in use, which may be few of those that the arrays hold.
        """
        row_bytes = sum(array.row_bytes for array in arrays if not array.dtype.hasobject)
        is_wasteful = row_bytes > 2 * self.spec.width * self.dtype.itemsize + ID_BYTES
        return min(rows, max(WINDOW // row_bytes, 2)) if is_wasteful else rows

    def _assemble(self, batch: Batch, rows: Rows, wanted: Collection[str] = ALL_IDS) -> Block:
        for field in self.absent:
            batch[field] = np.full((len(rows), 1), np.nan if field.numeric else "")
        usable = None
        for condition in self.filters:
            kept = condition.keeps(batch, rows)
            usable = kept if usable is None else usable & kept
        values = self._read_features(batch, rows)
        ids = {role: self._read_ids(role, batch, rows) for role in self.id_types if role in wanted}
        if self.categories and "categories" in wanted:
            ids["categories"] = self._read_categories(batch, rows)
        return Block(0, values, usable, **ids)

    def _read_ids(self, role: str, batch: Batch, rows: Rows) -> np.ndarray:
        column = self.ids.get(role)
        if role == "weights":
            weights = column.read(batch, rows) if column else np.ones(len(rows))
            return np.ma.filled(weights.astype(float), np.nan)
        if column is None or column.field.blank:
            return to_ids(np.ma.MaskedArray(np.zeros(len(rows), self.id_types[role]), True))
        return to_ids(column.read(batch, rows), self.id_types[role])

    def _read_categories(self, batch: Batch, rows: Rows) -> np.ndarray:
        columns = []
        for column, blanks in self.categories:
            cells = spell_ids(to_ids(column.read(batch, rows)))
            for blank in blanks:
                cells[cells == blank] = ""
            columns.append(cells)
        return np.stack(columns, axis=1)

    def _read_features(self, batch: Batch, rows: Rows) -> np.ndarray:
        """Return the features as numbers that float64 holds, with NaN for each filler."""
        pieces, first = [], 0
        for field, within, fillers in self.runs:
            piece = batch[field][:, within]
            if piece.dtype.kind in "UT":
                piece = self._parse_numbers(to_ids(piece), fillers, rows, first)
            if fillers:
                missing = find_fillers(piece, fillers) | np.ma.getmaskarray(piece)
                piece = np.ma.MaskedArray(piece, missing)
            inexact = first_inexact(np.ma.filled(piece, 0)) if may_round(piece.dtype) else None
            if inexact:
                row, column = inexact
                raise self._cell_error(rows[row], first + column, str(piece[inexact]), _INEXACT)
            pieces.append(piece)
            first += piece.shape[1]
        return _join_columns(pieces, (len(rows), first), self.dtype)

    def _parse_numbers(self, cells: np.ndarray, fillers: Any, rows: Rows, first: int) -> np.ndarray:
        """Read features that are stored as text. `first` is the number of the first of them."""
        numbers = np.full(cells.shape, np.nan)
        for (row, column), text in np.ndenumerate(cells):
            number = None if "," in text else parse_number(text)
            was_blank = self.spec.columns[first + column] in self.spec.blank
            if number is not None:
                numbers[row, column] = number
                if text.lstrip("+-").isdecimal() and number != float(number):
                    raise self._cell_error(rows[row], first + column, text[:60], _INEXACT)
            elif not (was_blank or is_missing(text) or text.strip() in fillers):
                numbers[row, column] = np.inf
                if not self.options.tolerates_bad_rows:
                    cause = "is not a number; repair it, or name it in na_values"
                    raise self._cell_error(rows[row], first + column, repr(str(text[:60])), cause)
        return numbers

    def _cell_error(self, row: Any, feature: int, value: str, cause: str) -> InputError:
        return InputError(
            f"Column {self.labels[feature]!r} holds {value} in row {row} of {self.source.label}, "
            f"which {cause}."
        )


def _is_whole_matrix(source: Source, options: ReadSpec) -> bool:
    """Whether the source is a lone matrix that is wanted as it is.

    Such a source needs no schema, whose work for each column would slow down small or wide arrays.
    """
    if len(source.fields) != 1:
        return False
    (field,), like = source.fields, options.like
    if not (field.numeric and field.width) or field.names or field.hint or field.side:
        return False
    if options.columns is not None or options.exclude or options.where or options.categories:
        return False
    if (
        options.fillers
        or options.given(ID_ROLES)
        or (options.tolerates_bad_rows and not field.array)
    ):
        return False
    if like is None:
        return True
    is_moved = options.order or (like.file_width == field.width and not like.in_order)
    return like.width == field.width and not (like.categories or is_moved)


def _may_lack_columns(source: Source, options: ReadSpec) -> bool:
    """An empty file often lacks the columns that are asked for. An empty array has them."""
    has_columns = any(field.width for field in source.fields if not field.side)
    follows_model = options.like is not None and options.owner in (None, "the model")
    return source.rows == 0 and not (has_columns and follows_model and not source.file_stats)


def _group_features(schema: Schema) -> list[FeatureRun]:
    source, options, runs = schema.source, schema.options, []
    expects_words = options.filler_words or options.tolerates_bad_rows
    features = zip(schema.features, map(schema.fillers_of, schema.labels), strict=True)
    for (field, fillers), run in groupby(features, lambda pair: (pair[0][0], pair[1])):
        numbers = [number for (_, number), _ in run]
        if expects_words and field.array and not (field.hint or field.exact):
            # Words may lie among a column of objects, which is then read as text.
            ((exact, _),) = source.as_ids([(field, numbers[0])])
            field = exact if exact.dtype == TEXT else field
        if field not in schema.absent:
            field, numbers = source.narrowed(field, numbers, options.tolerates_bad_rows)
        is_adjacent = numbers == list(range(numbers[0], numbers[-1] + 1))
        within = slice(numbers[0], numbers[-1] + 1) if is_adjacent else numbers
        runs.append(FeatureRun(field, within, fillers))
    return runs


def _open_numbers(schema: Schema, pick: Pick) -> IdColumn:
    """Open a column that is no feature as plain numbers, and not as exact ids."""
    source, name, (field, number) = schema.source, schema.label(pick), pick
    if not field.numeric:
        raise InputError(f"Column {name!r} of {source.label} must hold only numbers.")
    field, (number,) = source.narrowed(field, [number])
    return IdColumn(source, (field, number), name)


def _join_columns(pieces: list[np.ndarray], shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
    """Return the pieces side by side, without a copy if there is only one that suits as it is."""
    only = pieces[0] if len(pieces) == 1 else None
    if type(only) is np.ndarray and only.dtype == dtype and only.flags["C"] and only.flags.aligned:
        return only
    values, column = np.empty(shape, dtype), 0
    for piece in pieces:
        target = values[:, column : column + piece.shape[1]]
        target[...] = np.asarray(piece)
        if type(piece) is not np.ndarray and np.ma.is_masked(piece):
            target[np.ma.getmaskarray(piece)] = np.nan
        column += piece.shape[1]
    return values


# Several shards of one table


def open_shards(
    sources: Sequence[Source], options: ReadSpec, ahead: Sequence[Source] = ()
) -> list[Shard]:
    """Give all sources the columns of the first that has rows, and names if any has.

    The sources `ahead` get no shard, but may show what a column is that starts blank.
    """
    views, images = [], 0
    for source in sources:
        views.append(split_positions(source, options, images))
        images += views[-1].images
    if len(views) == 1 and not ahead:
        return [Shard(views[0], options)]
    filled = [source for source in views if source.rows != 0] or views
    lead, options = _choose_lead(filled, options)
    if not options.like and any(field.blank for field in lead.fields):
        options = replace(options, known_roles=find_roles([*filled, *ahead], options))
    first = Shard(lead, options, filled)
    following = first.options_for_others(lead.label)
    return [first if source is lead else Shard(source, following) for source in views]


def _choose_lead(sources: Sequence[Source], options: ReadSpec) -> tuple[Source, ReadSpec]:
    """Return the source whose columns the others follow, and the options that suit them all."""
    # A summary may have lost types to its format, so a plain file says what the columns are.
    plain = [
        source
        for source in sources
        if not (source.has_names and ColumnFinder(source).find_own_columns())
    ]
    if 0 < len(plain) < len(sources):
        options = replace(options, has_plain_files=True)
    lead = next((source for source in (*plain, *sources) if source.has_names), sources[0])
    if plain and lead not in plain:
        # Labels that lie beside a matrix are no features, though its summary has them as columns.
        sides = [name for field in plain[0].fields if field.side for name in field.names or ()]
        finders = list(map(ColumnFinder, sources))
        shared = [name for name in sides if all(finder.with_name(name) for finder in finders)]
        if options.columns is None:
            unwanted = [name for name in shared if name not in options.categories]
            options = replace(options, exclude=(*options.exclude, *unwanted))
    return lead, options


def check_zones(shards: Sequence[Shard]) -> None:
    """Refuse times with a zone in one shard beside times without in another."""
    for role in ID_ROLES if len(shards) > 1 else ():
        columns = [shard.ids[role] for shard in shards if role in shard.ids and shard.rows != 0]
        by_zone = {column.utc: column for column in columns if column.dtype.kind == "M"}
        if len(by_zone) > 1:
            remedy = "set timezone to the zone of those" if role == "index" else "give all a zone"
            raise InputError(
                f"The times in column {by_zone[True].name!r} have a zone in "
                f"{by_zone[True].source.label} but none in {by_zone[False].source.label}; {remedy}."
            )


def place_repeated_hours(shards: Sequence[Shard], earlier: RepeatedHours) -> list[str]:
    """Tell the shards which of their local times came after the clocks were set back.

    `earlier` has the rows before these shards, and gains theirs. Returns notes for the user.
    """
    starts, known = {}, len(earlier)
    for shard in shards:
        index = shard.ids.get("index")
        if index and index.timezone and shard.rows != 0:
            starts[index] = earlier.rows
            earlier.extend(index.find_repeated_hours(shard.ids.get("group")))
    if len(earlier) == known:
        return []
    second_pass, unsettled = earlier.find_second_pass()
    for index, start in starts.items():
        index.second_pass = second_pass - start
    if unsettled is None:
        return []
    return [
        f"The clocks of {earlier.timezone} showed {unsettled} twice, and the order of the rows "
        "does not tell which is meant; such times are read as the first."
    ]
