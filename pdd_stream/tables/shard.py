"""A shard: one source seen through the options, with its batches of columns turned into blocks."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.arrays import WINDOW
from pdd_stream.tables.blocks import ALL_IDS, ID_ROLES, Block, join_blocks
from pdd_stream.tables.filters import Filter, RangeFilter, build_filter
from pdd_stream.tables.id_columns import IdColumn, open_id_column
from pdd_stream.tables.ids import ids_of, spelled, spelling
from pdd_stream.tables.readers.feature_maps import split_positions
from pdd_stream.tables.schema import (
    ColumnFinder,
    Schema,
    build_schema,
    check_width,
    find_roles,
    is_summary,
)
from pdd_stream.tables.source import TEXT, Batch, Field, Pick, Source, arrays_of, decoded
from pdd_stream.tables.spec import Column, ReadSpec
from pdd_stream.tables.timezones import RepeatedHours
from pdd_stream.tables.values import (
    feature_dtype,
    find_fillers,
    first_inexact,
    is_missing,
    may_round,
    number_of,
)

# A block has room for about this many bytes of ids and filter columns in each row.
ID_BYTES = 32
_NO_COLUMNS = ReadSpec((), na_values=())
_INEXACT = "float64 cannot hold exactly; make that column the index, exclude it, or convert it"


class NoFeaturesError(InputError):
    """Nothing in the source can be used."""


class FeatureRun(NamedTuple):
    """Neighbouring features that lie in one field and have the same fillers."""

    field: Field
    within: slice | list[int]
    fillers: tuple[float | str, ...]


class Shard:
    """Turns the batches of one source into blocks. The table gives them their `start`.

    `others` are the sources that are read with this one, which may settle how its dates are spelt.
    """

    def __init__(self, source: Source, options: ReadSpec, others: Sequence[Source] = ()) -> None:
        self.source, self.rows, self.options = source, source.rows, options
        self.spec = options.like or _NO_COLUMNS
        self.runs: list[FeatureRun] = []
        self.filters: list[Filter | RangeFilter] = []
        # Each category's column, and the spellings that stand for a blank in it.
        self.categories: list[tuple[IdColumn, list[str]]] = []
        self.declared_categories: list[str] = []
        self.absent: list[Field] = []
        self.ids: dict[str, IdColumn] = {}
        # The names of its positions and weights, if it is a summary that is read by those.
        self.own_columns: list[Column] = []
        # The features' names, and their names or places, in this source.
        self.names = options.like.names if options.like and self.rows == 0 else None
        self.labels: Sequence[Column] = ()
        self.order: tuple[int, ...] = ()
        self.notes: list[str] = []
        try:
            if not self._take_whole_matrix():
                self._choose_columns(build_schema(source, options), others)
        except InputError:
            if not self._may_lack_columns():
                raise
        if not (self.runs or self.categories) and self.rows != 0:
            raise NoFeaturesError(
                f"No numeric column is left in {source.label}; give at least one."
            )
        self.width = self.spec.width
        dtypes = {
            feature_dtype(field.dtype, field.nullable or bool(fillers))
            for field, _, fillers in self.runs
        }
        self.dtype = dtypes.pop() if len(dtypes) == 1 else np.result_type(*dtypes or [float])
        self.id_names = {role: str(column.name) for role, column in self.ids.items()}
        # The types that the ids are given in. A table sets them where its shards differ.
        self.id_types = {role: column.dtype for role, column in self.ids.items()}
        if options.weights is not None:
            self.id_types["weights"] = np.dtype(float)
        self._inspect_storage()

    def _may_lack_columns(self) -> bool:
        """An empty file often lacks the columns that are asked for. An empty array has them."""
        source, options = self.source, self.options
        has_columns = any(field.width for field in source.fields if not field.side)
        follows_model = options.like is not None and options.owner in (None, "the model")
        return self.rows == 0 and not (has_columns and follows_model and not source.file_stats)

    def _inspect_storage(self) -> None:
        """Find out how the chosen columns can be read, and which files hold them."""
        source = self.source
        self.fields = self._fields_for(ALL_IDS)
        self.arrays = arrays_of(self.fields)
        self.notes, self.file_stats = [*source.notes, *self.notes], list(source.file_stats)
        for array in self.arrays:
            if array.problem:
                raise array.problem
            self.notes += array.notes
            self.file_stats += array.file_stats
        self.seekable = bool(self.arrays) and all(array.seekable for array in self.arrays)
        # Files in memory:// are those of this process alone.
        is_shared = not any(stat.path.startswith("memory://") for stat in self.file_stats)
        self.portable = is_shared and bool(source.entries(self.fields))
        self.min_memory = 0 if self.seekable else source.min_memory(self.fields)

    def _take_whole_matrix(self) -> bool:
        """Take a lone matrix as it is if nothing is to be chosen, with no work for each column."""
        source, options, like = self.source, self.options, self.options.like
        if len(source.fields) != 1:
            return False
        field = source.fields[0]
        if not (field.numeric and field.width) or field.names or field.hint or field.side:
            return False
        if options.columns is not None or options.exclude or options.where or options.categories:
            return False
        if options.fillers or any(getattr(options, role) is not None for role in ID_ROLES):
            return False
        if like and (like.width != field.width or like.categories or options.order):
            return False
        if like and like.file_width == field.width and not like.in_order:
            return False
        if options.tolerates_bad_rows and field.array is None:
            return False
        check_width(source, field.width)
        self.labels = range(field.width)
        self.runs = [FeatureRun(field, slice(0, field.width), ())]
        self.spec = like or options.resolved(
            columns=self.labels,
            na_values=(),
            file_width=field.width,
            map_axes=source.map_axes,
            guesses=source.guesses(),
        )
        return True

    def _choose_columns(self, schema: Schema, others: Sequence[Source]) -> None:
        source, options = self.source, self.options
        ids, self.absent = dict(schema.ids), schema.absent
        weights = ids.pop("weights", None)
        stored = list(dict.fromkeys([*schema.filtered, *schema.categories, *ids.values()]))
        stored = [pick for pick in stored if pick[0] not in self.absent]
        exact = dict(zip(stored, source.as_ids(stored), strict=True))
        self.own_columns = list(map(schema.label, schema.own_columns))

        def open_column(pick: Pick, use: str) -> IdColumn:
            name = schema.label(pick)
            column = open_id_column(source, exact.get(pick, pick), name, options, use, others)
            column.is_escaped = bool(self.own_columns) and source.is_untyped
            return column

        for pick, condition in zip(schema.filtered, options.where, strict=True):
            column = open_column(pick, "filter" if condition.operator == "=" else "range")
            fillers = schema.fillers_of(column.name)
            self.filters.append(build_filter(column, pick, condition, options, fillers))
        self.runs = self._group_features(schema)
        for pick, label in zip(schema.categories, schema.category_labels, strict=True):
            blanks = list(map(spelling, schema.fillers_of(label)))
            self.categories.append((open_column(pick, "category"), blanks))
            if pick in schema.declared:
                self.declared_categories.append(str(label))
        self.ids = {role: open_column(pick, role) for role, pick in ids.items()}
        if weights:
            self.ids["weights"] = self._open_numbers(weights, schema.label(weights))
        if "index" in self.ids and options.like and options.like.ids_dtype:
            self._read_index_as_numbers(schema.ids["index"], np.dtype(options.like.ids_dtype))

        columns = self._id_columns(ALL_IDS)
        orders = [column.parser.order for column in columns if column.parser]
        date_order = next(filter(None, orders), options.guesses.get("date_order"))
        guesses = source.guesses() | ({"date_order": date_order} if date_order else {})
        self.spec, self.order = schema.resolve(guesses), schema.feature_order()
        self.labels = list(map(schema.label, schema.features))
        if self.labels and all(isinstance(label, str) for label in self.labels):
            self.names = self.spec.names or list(map(str, self.labels))
        self.notes = [*schema.notes, *(note for column in columns for note in column.notes)]
        has_times = any(column.dtype.kind == "M" for column in columns)
        if (options.time_format or options.timezone) and not (options.like or has_times):
            self.notes.append(
                "time_format and timezone apply to times in the index and in where, "
                "and there are none; set index, and for times written as numbers time_format."
            )

    def _group_features(self, schema: Schema) -> list[FeatureRun]:
        source, options, runs = self.source, self.options, []
        features = zip(schema.features, map(schema.fillers_of, schema.labels), strict=True)
        for (field, fillers), run in groupby(features, lambda pair: (pair[0][0], pair[1])):
            numbers = [number for (_, number), _ in run]
            expects_words = options.filler_words or options.tolerates_bad_rows
            if expects_words and field.array and not (field.hint or field.exact):
                # Words may lie among a column of objects, which is then read as text.
                as_id = source.as_id(field, numbers[0])[0]
                field = as_id if as_id.dtype == TEXT else field
            if field not in self.absent:
                field, numbers = source.narrowed(field, numbers)
                field = source.tolerating_words(field) if options.tolerates_bad_rows else field
            is_adjacent = numbers == list(range(numbers[0], numbers[-1] + 1))
            within = slice(numbers[0], numbers[-1] + 1) if is_adjacent else numbers
            runs.append(FeatureRun(field, within, fillers))
        return runs

    def _read_index_as_numbers(self, stored: Pick, model_type: np.dtype) -> None:
        """Read ids such as 7.10 as plain numbers, for a model from before ids were read exactly."""
        index, kinds = self.ids["index"], {model_type.kind, stored[0].dtype.kind}
        if index.dtype.kind not in "biuf" and (kinds == {"f"} or kinds <= set("biu")):
            self.ids["index"] = self._open_numbers(stored, index.name)

    def _open_numbers(self, pick: Pick, name: Column) -> IdColumn:
        if not pick[0].numeric:
            raise InputError(f"Column {name!r} of {self.source.label} must hold only numbers.")
        field, (number,) = self.source.narrowed(pick[0], [pick[1]])
        return IdColumn(self.source, (field, number), name)

    def _id_columns(self, ids: Collection[str]) -> list[IdColumn]:
        columns = [column for role, column in self.ids.items() if role in ids]
        columns += [condition.column for condition in self.filters]
        return columns + [column for column, _ in self.categories if "categories" in ids]

    def _fields_for(self, ids: Collection[str]) -> list[Field]:
        holders: list[FeatureRun | IdColumn] = [*self.runs, *self._id_columns(ids)]
        fields = dict.fromkeys(holder.field for holder in holders)
        return [field for field in fields if field not in self.absent]

    @cached_property
    def text_length(self) -> int:
        """The characters in a row's ids and categories. Streams bound their own batches."""
        fields = [field for field in self.fields if field.dtype == TEXT and field.array]
        samples = filter(None, map(self.source.sample, fields if self.rows else []))
        return sum(sum(map(len, cells)) // len(cells) for cells in samples)

    def stream(
        self, rows: int, memory: int, dtype: np.dtype, span: range | None = None
    ) -> Iterator[Block]:
        """Yield all the rows, or a `span` that lies between entries of the source."""
        if self.seekable:
            span = span or range(self.rows or 0)
            for start in span[::rows]:
                yield self.read(start, min(start + rows, span.stop), dtype)
            return
        if span:
            start, batches = span.start, self.source.batches_in(span, self.fields, rows, memory)
        else:
            start, batches = 0, self.source.batches(self.fields, rows, memory)
        for batch in batches:
            stop = start + len(batch[self.fields[0]])
            yield self._assemble(batch, dtype, range(start, stop))
            start = stop

    def read(self, start: int, stop: int, dtype: np.dtype, ids: Collection[str] = ALL_IDS) -> Block:
        fields = self._fields_for(ids)
        arrays = arrays_of(fields)
        # Blocks are sized for the columns in use, which may be few of those that are read.
        row_bytes = sum(array.row_bytes for array in arrays if not array.dtype.hasobject)
        step = max(WINDOW // max(row_bytes, 1), 2)
        if stop - start > step and row_bytes > 2 * self.width * dtype.itemsize + ID_BYTES:
            lows = range(start, stop, step)
            return join_blocks([self.read(low, min(low + step, stop), dtype, ids) for low in lows])
        stored = {array: array.read(start, stop) for array in arrays}
        return self._assemble(decoded(fields, stored), dtype, range(start, stop), ids)

    def gather(self, rows: np.ndarray, dtype: np.dtype) -> Block:
        stored = {array: array.gather(rows) for array in self.arrays}
        return self._assemble(decoded(self.fields, stored), dtype, rows)

    def _assemble(
        self,
        batch: Batch,
        dtype: np.dtype,
        rows: range | np.ndarray,
        wanted: Collection[str] = ALL_IDS,
    ) -> Block:
        for field in self.absent:
            batch[field] = np.full((len(rows), 1), np.nan if field.numeric else "")
        usable = None
        for condition in self.filters:
            kept = condition.keeps(batch, rows)
            usable = kept if usable is None else usable & kept
        pieces, first_feature = [], 0
        for field, within, fillers in self.runs:
            pieces.append(self._to_numbers(batch[field][:, within], fillers, first_feature, rows))
            first_feature += pieces[-1].shape[1]
        ids: dict[str, Any] = {"index": None}
        for role, id_type in self.id_types.items():
            if role not in wanted:
                continue
            column = self.ids.get(role)
            if role == "weights":
                weights = column.read(batch, rows) if column else np.ones(len(rows))
                ids[role] = np.ma.filled(weights.astype(float), np.nan)
            elif column and not column.field.blank:
                ids[role] = ids_of(column.read(batch, rows), id_type)
            else:
                ids[role] = ids_of(np.ma.MaskedArray(np.zeros(len(rows), id_type), True))
        if self.categories and "categories" in wanted:
            columns = [spelled(ids_of(column.read(batch, rows))) for column, _ in self.categories]
            for cells, (_, blanks) in zip(columns, self.categories, strict=True):
                for blank in blanks:
                    cells[cells == blank] = ""
            ids["categories"] = np.stack(columns, axis=1)
        return Block(0, _join_columns(pieces, (len(rows), self.width), dtype), usable, **ids)

    def _to_numbers(
        self, piece: np.ndarray, fillers: Any, first_feature: int, rows: Any
    ) -> np.ndarray:
        """Return one run's values as numbers that float64 holds, with its fillers masked."""

        def cell_error(row: int, column: int, value: str, cause: str) -> InputError:
            return InputError(
                f"Column {self.labels[first_feature + column]!r} holds {value} in row {rows[row]} "
                f"of {self.source.label}, which {cause}."
            )

        if piece.dtype.kind in "UT":
            cells = ids_of(piece)
            piece = np.full(cells.shape, np.nan)
            for (row, column), text in np.ndenumerate(cells):
                number = None if "," in text else number_of(text)
                was_blank = self.spec.columns[first_feature + column] in self.spec.blank
                if number is not None:
                    piece[row, column] = number
                    if text.lstrip("+-").isdecimal() and number != float(number):
                        raise cell_error(row, column, text[:60], _INEXACT)
                elif was_blank or is_missing(text) or text.strip() in fillers:
                    continue
                elif self.options.tolerates_bad_rows:
                    piece[row, column] = np.inf
                else:
                    cause = "is not a number; repair it, or name it in na_values"
                    raise cell_error(row, column, repr(str(text[:60])), cause)
        if fillers:
            piece = np.ma.MaskedArray(
                piece, find_fillers(piece, fillers) | np.ma.getmaskarray(piece)
            )
        inexact = first_inexact(np.ma.filled(piece, 0)) if may_round(piece.dtype) else None
        if inexact:
            raise cell_error(*inexact, str(piece[inexact]), _INEXACT)
        return piece

    def options_for_others(self, owner: str) -> ReadSpec:
        """Return the options that give later shards or chunks the columns of this one."""
        options = replace(self.options, guesses={**self.options.guesses, **self.spec.guesses})
        if options.like and (options.like.names or not self.names):
            return replace(options, order=self.order)
        like = replace(self.spec, columns=self.names) if self.names else self.spec
        return replace(options, like=like, owner=owner, known_roles=like.roles)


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
    # A summary may have lost types to its format, so a plain file says what the columns are.
    plain = [source for source in filled if not is_summary(source)]
    if 0 < len(plain) < len(filled):
        options = replace(options, has_plain_files=True)
    lead = next((source for source in (*plain, *filled) if source.has_names), filled[0])
    if plain and lead not in plain:
        # Labels that lie beside a matrix are no features, though its summary has them as columns.
        sides = [name for field in plain[0].fields if field.side for name in field.names or ()]
        finders = list(map(ColumnFinder, filled))
        shared = [name for name in sides if all(finder.with_name(name) for finder in finders)]
        if options.columns is None:
            unwanted = [name for name in shared if name not in options.categories]
            options = replace(options, exclude=(*options.exclude, *unwanted))
    if not options.like and any(field.blank for field in lead.fields):
        options = replace(options, known_roles=find_roles([*filled, *ahead], options))
    first = Shard(lead, options, filled)
    following = first.options_for_others(lead.label)
    return [first if source is lead else Shard(source, following) for source in views]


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
