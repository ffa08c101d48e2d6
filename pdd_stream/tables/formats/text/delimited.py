"""Delimited text as a source: what its columns hold, and reading those that are used."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pdd_stream.runtime.disk.stamps import Stamp
from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.tables.arrays.rows import WINDOW
from pdd_stream.tables.columns.fields import SAMPLE, TEXT, Batch, Field, Pick, Role, Source
from pdd_stream.tables.columns.words import UNREADABLE, is_number, is_word
from pdd_stream.tables.formats.text import conversion
from pdd_stream.tables.formats.text.conversion import ID_KINDS, IdKind, fits, fitting, matches
from pdd_stream.tables.formats.text.layout import TextLayout, is_comment
from pdd_stream.tables.formats.text.parsing import BLOCK, LONGEST, Records, Text, below, not_text
from pdd_stream.tables.options import Options

# The most bytes that a character takes on its way to becoming a number.
GROWTH = 64
_is_summary = re.compile(r"(?i)((grand |sub)?totals?|sum|mean|average):?").fullmatch


class Csv(Source):
    shards: Sequence[Source] = ()
    warned = False
    # The bytes that are held beside a block.
    held = 8 * WINDOW

    def __init__(self, path: str, options: Options, text: Text) -> None:
        super().__init__("CSV file", [], 0)
        self.path, self.stamps, self.text = path, [Stamp.of(path)], text
        self.layout = TextLayout(text, path, options)
        self.notes, self.fillers = self.layout.notes, options.filler_words
        if UNREADABLE in "".join(self.layout.names or ()):
            self.garbled = not_text(path, options.encoding or "UTF-8").args[0]
        self.date_order: str | None = options.guesses.get("date_order")
        # The places in the file of each field's columns, and the kinds that fit each id's place.
        self.places: dict[Field, list[int]] = {}
        self.fitting: dict[int, list[IdKind]] = {}
        self.ids: dict[Field, IdKind] = {}
        # The place from which on all columns are text.
        self.tail = self.layout.numeric.max(initial=-1) + 1
        self._add_fields(options)
        self.tail = max((self.places[one][-1] + 1 for one in self.fields if one.numeric), default=0)
        if self.rows == 0:
            self.layout.notes.append(f"{path} has no rows.")

    def _add_fields(self, options: Options) -> None:
        """Give each column the type of most of its first values, however far down they lie."""
        names, width = self.layout.names, self.layout.width
        balance, seen, unknown = np.zeros(width, int), np.zeros(width, int), np.arange(width)
        # Without a name or a value, a column comes of a delimiter at the edge of each line.
        named = np.array(list(map(bool, names))) if names else unknown < width - 1
        real = named | bool(not names and options.like and options.like.file_width == width)
        for records in self._rows():
            cells, self.rows = records.columns(unknown), None
            found = conversion.votes(cells, self.fillers).reshape(-1, len(unknown))
            real[unknown] |= np.reshape(pc.binary_length(cells), found.shape).any(axis=0)
            balance[unknown] += found.sum(axis=0)
            seen[unknown] += np.count_nonzero(found, axis=0)
            if not len(unknown := np.flatnonzero((seen < 10) & real)):
                break

        known = {one for one, role in options.roles.items() if role is Role.NUMBER}
        known -= set(options.like.blank if options.like else ())

        def run_of(at: int) -> tuple[bool, int]:
            """Adjacent numbers make one field, since each field has its cost in every block."""
            numeric = balance[at] >= 0 or self._name(at) in known
            return numeric, -1 if numeric and seen[at] and (named[at] or not names) else at

        for (numeric, _), run in groupby(range(width), run_of):
            at, *_ = places = list(run)
            if real[at]:
                own = names and [names[one] or f"column{one}" for one in places]
                field = Field(own, len(places), np.dtype(float) if numeric else TEXT)
                # pandas and R write row numbers in a first column without a name.
                field.hint = Role.ROW_NUMBER if names and not at and not named[0] else None
                field.blank, self.places[field] = not seen[at], places
        self.fields = list(self.places)

    def learn_from(self, shards: Sequence[Source]) -> None:
        self.shards = shards

    def guesses(self) -> dict[str, Any]:
        found = {"delimiter": self.layout.dialect.delimiter, "decimal": self.layout.decimal}
        return found | {"header": bool(self.layout.names), "date_order": self.date_order}

    def as_ids(self, picks: Sequence[Pick]) -> list[Pick]:
        places = [self.places[field][at] for field, at in picks]
        self._try_kinds(places)
        return [(self._id_field(place), 0) for place in places]

    def _try_kinds(self, places: list[int]) -> None:
        """Find the kinds that alter no cell. A date's shows once day and month are told apart."""
        self.fitting |= {at: ID_KINDS[:1] for at in {*places} - {*self.fitting} if self._counts(at)}
        unsettled = {*places} - {*self.fitting}
        self.fitting |= dict.fromkeys(unsettled, ID_KINDS)
        for records in self._rows(2 * BLOCK) if unsettled else ():
            for at in list(unsettled):
                self.fitting[at] = kinds = fitting(self.fitting[at], records.columns(at))
                dated = len(kinds) == 1 and pa.types.is_timestamp(kinds[0].type)
                if not kinds or (dated and records.lines[-1] > 10 * SAMPLE):
                    unsettled.remove(at)
            if not unsettled:
                break

    def _counts(self, place: int) -> bool:
        """Whether every line has a plain integer here, which needs no parsing to see."""
        dialect = self.layout.dialect
        if dialect.aligned or dialect.escape or not dialect.delimiter or place > 100:
            return False
        mark = re.escape(dialect.delimiter)
        before = rf"([^{mark}{dialect.quote}\n]*{mark}){{{place}}}"
        lines = rf"^({before}(0|-?[1-9]\d{{0,17}})({mark}.*)?\n+)*$"
        pieces = below(self.text(2 * BLOCK, LONGEST), self.layout.skip)
        return all(matches(pa.array([one]), lines)[0] for one in pieces)

    def _order_in_shards(self, place: int) -> str | None:
        """Let the 13th of a month in one day's file tell how to read 01/02 in another's."""
        for shard in self.shards:
            if isinstance(shard, Csv) and shard.layout.width == self.layout.width:
                shard._try_kinds([place])
                if len(kinds := shard.fitting[place]) == 1 and kinds[0].order:
                    return kinds[0].order
        return None

    def _id_field(self, place: int) -> Field:
        kinds, field = self.fitting[place], Field([str(self._name(place))], 1, TEXT)
        if len(kinds) > 1 and kinds[0].order:
            order = self.date_order or self._order_in_shards(place)
            if not (kinds := [kind for kind in kinds if kind.order == order]):
                self.layout.notes.append(
                    f"In the dates of column {self._name(place)!r} of {self.path} the day could "
                    "be the month, so they are kept as text."
                )
        for kind in kinds[:1]:
            self.ids[field], self.date_order = kind, kind.order or self.date_order
            field.dtype = kind(pa.array([], pa.string())).dtype
            field.utc = bool(getattr(kind.type, "tz", None))
        self.places[field] = [place]
        return field

    def narrowed(self, field: Field, numbers: list[int]) -> tuple[Field, list[int]]:
        narrow = replace(field, names=None, width=len(numbers))
        self.places[narrow] = [self.places[field][at] for at in numbers]
        return narrow, list(range(len(numbers)))

    def sample(self, field: Field) -> list[str]:
        cells = (one for rows in self._rows() for one in rows.columns(self.places[field]).tolist())
        return list(islice(cells, SAMPLE))

    def access(self, fields: Sequence[Field]) -> str:
        layout = self.layout
        marks = "runs of spaces" if layout.dialect.aligned else repr(layout.dialect.delimiter)
        return (
            f"parsed from line {layout.skip + 1} on, split at {marks}, "
            f"{'with' if layout.names else 'without'} column names"
        ) + " and with decimal commas" * (layout.decimal == ",")

    def least_memory(self, fields: Sequence[Field]) -> int:
        return self.held + GROWTH * max(2 * BLOCK, self.layout.longest)

    def batches(self, fields: Sequence[Field], rows: int, memory: int) -> Iterator[Batch]:
        size = min(8 * BLOCK, BLOCK + (memory - self.least_memory(fields)) // (2 * GROWTH))
        features = [field for field in fields if field.numeric and field not in self.ids]
        sums, count, last = 0.0, 0, None
        for records in self._rows(size, min(LONGEST, 2 * memory // GROWTH)):
            batch = {field: self._converted(records, field, not count) for field in fields}
            count += len(records.starts)
            if features and any(field.dtype == TEXT for field in self.places):
                self._check_quotes(records)
                last = records, np.hstack([batch[field] for field in features])
                sums = sums + np.nansum(last[1], axis=0)
            for start in range(0, len(records.starts), rows):
                yield {field: values[start : start + rows] for field, values in batch.items()}
        if last:
            self._check_summary(*last, sums, count)

    def _converted(self, records: Records, field: Field, first: bool) -> np.ndarray:
        places, kind, decimal = self.places[field], self.ids.get(field), self.layout.decimal
        numbers = partial(conversion.numbers, decimal=decimal, fillers=self.fillers)
        read = kind or (numbers if field.numeric else conversion.texts)
        cells = records.columns(places, trimmed=read is not numbers)

        def fault(at: int, cause: str) -> InputError:
            (row, column), cell = divmod(at, len(places)), cells[at].as_py().strip()[:60]
            return InputError(
                f"Line {records.lines[row]} of {self.path} has {cell!r} in column "
                f"{self._name(places[column])!r}, which {cause}."
            )

        if first and read is numbers and not decimal and self.layout.dialect.delimiter == ";":
            points = np.flatnonzero(matches(cells, r"\."))
            every = records.columns(np.union1d(places, self.layout.numeric))
            if len(points) and matches(every, r"^([^.]*|[-+]?[1-9]\d{0,2}\.\d{3})$").all():
                raise fault(points[0], "has a point that may mark thousands; set decimal")
        with suppress(ValueError):
            return read(cells).reshape(-1, len(places))
        at = bisect_left(range(len(cells)), True, key=lambda at: not fits(read, cells[: at + 1]))
        cause = conversion.why_not(cells[at].as_py().strip(), decimal)
        raise fault(at, "is not a date like those above; repair it" if kind else cause)

    def _name(self, place: int) -> str | int:
        return self.layout.names[place] if self.layout.names else int(place)

    def _rows(self, size: int = BLOCK, most: int = LONGEST) -> Iterator[Records]:
        """Yield the rows. Amid nothing but numbers, a line of only delimiters is a dropout."""
        layout, width, held = self.layout, self.layout.width, 0
        dropouts = all(field.numeric for field in self.fields)
        for records in layout.dialect.read(self.text(size, most), layout.skip, most, self.label):
            ragged = np.flatnonzero((records.widths != width) & records.filled).tolist()
            if ragged := [at for at in ragged if not is_comment(records.row(at)[0])]:
                records = records.replaced({at: self._mended(records, at) for at in ragged})
            records = records.only((records.widths == width) & (records.filled | dropouts))
            end = np.flatnonzero(records.filled).max(initial=-1) + 1
            while end and held:  # empty rows count only once a filled one follows
                held -= len(zeros := np.zeros(min(held, 1 + size // width), int))
                yield Records(pa.repeat("", width), *[zeros] * 5)
            if end:
                yield records.only(slice(end))
            held += len(records.starts) - end

    def _mended(self, records: Records, at: int) -> list[str]:
        """Return a line that lacks its closing text, or has delimiters in it; no number moves."""
        cells, width = records.row(at, trimmed=False), self.layout.width
        fault = (
            f"Line {records.lines[at]} of {self.path} does not have {width} cells like the others, "
            f"but {len(cells)}"
        )
        closing = 0 < self.tail < width and len(cells) >= self.tail
        if not closing or any(map(is_number, cells[self.tail :])):
            raise InputError(f"{fault}; repair or delete that line.")
        if not self.warned:
            self.warned = True
            warn(f"{fault}; in such lines, the difference is put down to the text at the end.")
        last = self.layout.dialect.delimiter.join(cells[width - 1 :])
        return [*cells[: width - 1], *[""] * (width - 1 - len(cells)), last]

    def _check_quotes(self, records: Records) -> None:
        """Refuse a cell that has swallowed rows after a stray quote. A note may have lines too."""
        mark = self.layout.dialect.delimiter or "\n"
        for at in np.flatnonzero(records.last > records.lines):
            lines = [line.split(mark) for line in mark.join(records.row(at)).split("\n")]
            whole = [cells for cells in lines if len(cells) == self.layout.width]
            numeric = [self.places[field][0] for field in self.fields if field.numeric]
            if sum(not any(is_word(cells[one]) for one in numeric) for cells in whole) > 1:
                raise InputError(
                    f"Line {records.lines[at]} of {self.path} opens a quote that runs into other "
                    "rows; repair it."
                )

    def _check_summary(self, records: Records, values: np.ndarray, sums: Any, count: int) -> None:
        """Refuse a closing line that is called a total or a mean, and whose numbers are that."""
        for back in range(1, min(4, len(values) + 1, count - 1)):
            row, sums = values[-back], sums - np.nan_to_num(values[-back])
            agrees = np.isclose(row, [sums, sums / (count - back)], 1e-3, 5e-3).any(axis=0)
            called = any(map(_is_summary, records.row(-back)))
            if called and agrees.any() and all(agrees | np.isnan(row)):
                raise InputError(
                    f"Line {records.lines[-back]} of {self.path} is a summary; delete that line."
                )
