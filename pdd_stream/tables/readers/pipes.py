"""Delimited text from a pipe, which is cut into pieces that are each read as a CSV file is."""

import codecs
import io
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.tables.readers.csv import CsvSource
from pdd_stream.tables.readers.csv_layout import TextLayout
from pdd_stream.tables.readers.csv_parsing import (
    BLOCK,
    MARK_UNREADABLE,
    MAX_LINE,
    Text,
    check_length,
    clean_lines,
)
from pdd_stream.tables.source import Source
from pdd_stream.tables.spec import ReadSpec

NAME = "the standard input"
# The layout is settled after this many lines, even if they do not look as the model expects.
MAX_TOP_LINES = 100
# So many rows outweigh the titles above them, and show a decimal comma.
ENOUGH_ROWS = 12


def read_pipe(stream: Any, like: ReadSpec, **options: Any) -> Iterator[Source]:
    """Yield a source for the rows that have arrived on a binary stream, whenever there are some.

    The layout is found as for a file, from the lines up to the first row that has the columns of
    the model's spec `like`. `options` are those of `open_table`.
    """
    spec = ReadSpec.from_options(**options).following(like)
    arrivals, top, first = _read_lines(stream, spec.encoding or "UTF-8"), "", None
    for lines in arrivals:
        top += lines
        first = _open_top(top, spec, like)
        if first or top.count("\n") > MAX_TOP_LINES:
            break
    first = first or CsvSource(NAME, spec, _as_text(top))
    for note in first.notes:
        warn(note)
    lines_done, held = first.layout.skip, ""
    for lines in chain([top.split("\n", lines_done)[-1]], arrivals):
        held += lines
        # A quoted cell may go on in the next line, and empty rows count only before a filled one.
        records, _ = first.layout.dialect.split(held or "\n")
        count = int(records.last_lines[records.filled].max(initial=0))
        count = held.count("\n") if len(held) > MAX_LINE else count
        if count:
            rest = held.split("\n", count)[-1]
            yield first.continue_with(_as_text(held.removesuffix(rest)), lines_done)
            held, lines_done = rest, lines_done + count
    if first.layout.dialect.quote in held:
        yield first.continue_with(_as_text(held), lines_done)


def _as_text(lines: str) -> Text:
    return lambda size, max_line: iter([lines])


def _open_top(top: str, spec: ReadSpec, like: ReadSpec) -> CsvSource | None:
    """Open the first lines, if they reach past all titles, names and units."""
    last = top[top.rfind("\n", 0, -1) + 1 :]
    # The layout is judged by what most lines are like, so a first row stands in for those to come.
    copies = ENOUGH_ROWS if top.count("\n") < 2 * ENOUGH_ROWS and last.count('"') % 2 == 0 else 0
    for text in dict.fromkeys([top + last * copies, top]):
        with suppress(InputError):  # titles alone may make no sense yet
            source = CsvSource(NAME, spec, _as_text(text))
            if source.rows != 0 and _suits(source.layout, like, top.count("\n")):
                return source
    return None


def _suits(layout: TextLayout, like: ReadSpec, n_lines: int) -> bool:
    """Whether the layout of the first `n_lines` lines shows a row with the model's columns."""
    if layout.skip >= n_lines or (like.width and not len(layout.numeric)):
        return False
    if layout.names and like.names:
        return not set(map(str.casefold, like.names)).isdisjoint(map(str.casefold, layout.names))
    # A line of another width may describe the station, above a header.
    wanted = like.width + len(like.categories)
    is_usual = layout.width == wanted or layout.width == like.file_width
    return len(layout.numeric) >= like.width and (is_usual or n_lines > ENOUGH_ROWS)


def _read_lines(stream: Any, encoding: str) -> Iterator[str]:
    """Yield the whole lines that have arrived. A text file would wait until its block is full."""
    decoder = codecs.getincrementaldecoder(encoding)(MARK_UNREADABLE)
    decode = io.IncrementalNewlineDecoder(decoder, translate=True).decode
    rest, is_top = "", True
    while data := stream.read1(4 * BLOCK):
        lines, newline, rest = (rest + decode(data)).rpartition("\n")
        check_length(rest, NAME, MAX_LINE)
        if newline:
            yield clean_lines(lines + newline, NAME, encoding, is_top)
            is_top = False
    rest += decode(b"", final=True)
    if rest:
        yield clean_lines(rest, NAME, encoding, is_top)
