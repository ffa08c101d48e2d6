"""Delimited text from a pipe, whose rows are read as soon as they come."""

import codecs
import io
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.tables.readers.csv import CsvSource
from pdd_stream.tables.readers.csv_layout import TextLayout
from pdd_stream.tables.readers.csv_parsing import BLOCK, MARK_UNREADABLE, MAX_LINE, clean_lines
from pdd_stream.tables.source import Source
from pdd_stream.tables.spec import ReadSpec, parse_options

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
    given = {name: value for name, value in options.items() if value is not None}
    spec = parse_options(**given)[0].following(like)
    arrivals, top, first = _read_lines(stream, spec.encoding or "UTF-8"), "", None
    for lines in arrivals:
        top += lines
        first = _open_top(top, spec, like)
        if first or top.count("\n") > MAX_TOP_LINES:
            break
    first = first or CsvSource(NAME, spec, partial(_give_text, top))
    for note in first.notes:
        warn(note)
    done, held = first.layout.skip, ""
    for lines in chain([top.split("\n", done)[-1]], arrivals):
        held += lines
        # A quoted cell may go on in the next line, and empty rows count only before a filled one.
        records, _ = first.layout.dialect.split(held or "\n")
        count = int(records.last_lines[records.filled].max(initial=0))
        count = held.count("\n") if len(held) > MAX_LINE else count
        if count:
            rest = held.split("\n", count)[-1]
            yield first.continued(partial(_give_text, held[: len(held) - len(rest)]), done)
            held, done = rest, done + count
    if first.layout.dialect.quote in held:
        yield first.continued(partial(_give_text, held), done)


def _give_text(text: str, size: int, max_line: int) -> Iterator[str]:
    yield text


def _open_top(top: str, spec: ReadSpec, like: ReadSpec) -> CsvSource | None:
    """Open the first lines, if they reach past all titles, names and units."""
    last = top[top.rfind("\n", 0, -1) + 1 :]
    # The layout is judged by what most lines are like, so a first row stands in for those to come.
    copies = ENOUGH_ROWS if top.count("\n") < 2 * ENOUGH_ROWS and last.count('"') % 2 == 0 else 0
    for text in dict.fromkeys([top + last * copies, top]):
        with suppress(InputError):  # titles alone may make no sense yet
            source = CsvSource(NAME, spec, partial(_give_text, text))
            if source.rows != 0 and _suits(source.layout, like, top.count("\n")):
                return source
    return None


def _suits(layout: TextLayout, like: ReadSpec, n_lines: int) -> bool:
    if layout.skip >= n_lines or (like.width and not len(layout.numeric)):
        return False
    if layout.names and like.names:
        return not set(map(str.casefold, like.names)).isdisjoint(map(str.casefold, layout.names))
    # A line of another width may describe the station, above a header.
    wanted = like.width + len(like.categories)
    is_usual = layout.width == wanted or layout.width == like.file_width
    return len(layout.numeric) >= like.width and (is_usual or n_lines > ENOUGH_ROWS)


def _read_lines(stream: Any, encoding: str) -> Iterator[str]:
    """Yield the whole lines that have arrived, waiting only while there are none."""
    decoder = codecs.getincrementaldecoder(encoding)(MARK_UNREADABLE)
    newlines = io.IncrementalNewlineDecoder(decoder, translate=True)
    rest, starting, has_ended = "", True, False
    while not has_ended:
        data = stream.read1(4 * BLOCK)
        has_ended = not data
        text = rest + newlines.decode(data, has_ended)
        end = len(text) if has_ended else text.rfind("\n") + 1
        rest = text[end:]
        if len(rest) > MAX_LINE:
            raise InputError(f"{NAME} has a line above the limit of {MAX_LINE:,} characters.")
        if end:
            yield clean_lines(text[:end], NAME, encoding, starting)
            starting = False
