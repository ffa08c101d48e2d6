"""The one parser of delimited text: from a file's bytes to records of cells."""

import codecs
import io
import re
import zipfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from pdd_stream.runtime.errors import InputError, refusing_damage
from pdd_stream.runtime.paths import open_binary
from pdd_stream.tables.values import STRAY_QUOTE, UNREADABLE

# The characters that are parsed at a time, and the most in one record.
BLOCK, MAX_LINE = 1 << 16, 1 << 24
CODECS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"(\xb5/\xfd": "zstd", b'\x04"M\x18': "lz4"}
# A text that can be read again and again. `text(size, max_line)` yields it in pieces of whole
# lines, each of about `size` characters, and refuses a line of more than `max_line`.
Text = Callable[[int, int], Iterator[str]]
# A crash leaves zeros in place of text, and so many may have replaced a row.
_LOST_TEXT = "\0" * 3
# This error handler marks the bytes that cannot be decoded, which matter only where they are used.
MARK_UNREADABLE = __name__
codecs.register_error(__name__, lambda error: (UNREADABLE, error.end))  # type: ignore[attr-defined]


def encoding_error(path: str, encoding: str) -> InputError:
    return InputError(
        f"{path} is neither {encoding} text nor a known format; if it is a CSV file, "
        "save it as UTF-8 or set encoding, for instance to cp1252 or utf-16."
    )


def read_text(path: str, member: Any, encoding: str, size: int, max_line: int) -> Iterator[str]:
    """Yield the `Text` of a file, which may be compressed, or of one member of a zip archive."""
    with refusing_damage(path), open_binary(path) as file:
        codec = next((name for mark, name in CODECS.items() if file.peek().startswith(mark)), None)
        stream: Any = zipfile.ZipFile(file).open(member) if member else file  # noqa: SIM115
        stream = pa.input_stream(stream, compression=codec) if codec else stream
        with io.TextIOWrapper(stream, encoding, MARK_UNREADABLE) as lines:
            for number, start in enumerate(iter(lambda: lines.read(size), "")):
                end = lines.readline(max_line)
                text = clean_lines(start + end, path, encoding, is_top=number == 0)
                check_length(end, path, max_line)
                yield text


def check_length(line: str, path: str, max_line: int) -> None:
    if len(line) >= max_line:
        raise InputError(f"{path} has a line above the limit of {max_line:,} characters.")


def clean_lines(text: str, path: str, encoding: str, is_top: bool) -> str:
    """Return whole lines without the characters that `Dialect.split` needs for itself."""
    if "\0" in text or "\1" in text:
        if is_top and re.search("\\A.*[\0\1]|" + UNREADABLE, text):
            raise encoding_error(path, encoding)
        if _LOST_TEXT in text:
            raise InputError(f"{path} has a stretch of zero bytes; use a good copy.")
        text = re.sub("[\0\1]", UNREADABLE, text)
    return text.removeprefix("\ufeff") + ("" if text[-1] == "\n" else "\n")


def skip_lines(pieces: Iterator[str], skip: int) -> Iterator[str]:
    """Yield the text without its first `skip` lines."""
    for piece in pieces:
        *skipped, text = piece.split("\n", skip)
        skip -= len(skipped)
        if text:
            yield text


class Records(NamedTuple):
    """The cells of some records in one flat array. A record is a line, or several in quotes."""

    cells: pa.Array
    # For each record: its first cell, its number of cells, its first and its last line in the file,
    # and whether any of its cells is not blank.
    starts: np.ndarray
    widths: np.ndarray
    lines: np.ndarray
    last_lines: np.ndarray
    filled: np.ndarray

    @classmethod
    def empty(cls, count: int, width: int) -> "Records":
        """Return records that all share one line of empty cells."""
        zeros = np.zeros(count, int)
        return cls(pa.repeat("", width), zeros, zeros, zeros, zeros, zeros)

    def select(self, which: Any) -> "Records":
        """Return the records that a mask, a slice or an array of numbers picks."""
        return Records(self.cells, *(array[which] for array in self[1:]))

    def row(self, number: int | np.integer, trimmed: bool = True) -> list[str]:
        cells = self.cells.slice(self.starts[number], self.widths[number])
        return (pc.utf8_trim_whitespace(cells) if trimmed else cells).to_pylist()

    def columns(self, places: Any, trimmed: bool = True) -> pa.Array:
        """Return the cells of some columns, row by row."""
        cells = self.cells.take(np.add.outer(self.starts, places).ravel())
        return pc.utf8_trim_whitespace(cells) if trimmed else cells

    def with_rows(self, rows: dict[int, list[str]]) -> "Records":
        """Return the records with other cells in those that have these numbers."""
        starts, widths, numbers = self.starts.copy(), self.widths.copy(), list(rows)
        widths[numbers] = list(map(len, rows.values()))
        starts[numbers] = len(self.cells) + np.cumsum(widths[numbers]) - widths[numbers]
        added = pa.array([cell for row in rows.values() for cell in row], pa.string())
        return Records(pa.concat_arrays([self.cells, added]), starts, widths, *self[3:])


class Dialect(NamedTuple):
    """How the lines of a file are split into cells."""

    # Empty for a single column.
    delimiter: str
    quote: str = '"'
    escape: str | bool = False
    # Any run of spaces and tabs is one delimiter.
    aligned: bool = False

    def split(self, text: str, line: int = 1) -> tuple[Records, str]:
        """Return the records of whole lines, and the text of a last one whose quote is open.

        Arrow's reader costs kilobytes for each column and cannot say on which line a row lies.
        So it is shown one column: a line for each cell, and a cell of NUL after each record.
        """
        data = (text.replace("\t", " ") if self.aligned else text).encode()
        data = data.replace(self.delimiter.encode() or b"\r", b"\r").replace(b"\n", b"\r\0\n")
        parsing = csv.ParseOptions(delimiter="\1", quote_char=self.quote, escape_char=self.escape)
        parsing.ignore_empty_lines = self.aligned or not self.delimiter
        parsing.newlines_in_values = True
        cells = csv.open_csv(
            # Arrow's own copy: one of its threads may be the last to let go of the buffer, and it
            # aborts the process if it needs the interpreter while that is shutting down.
            pa.scalar(data, pa.binary()).as_buffer(),
            csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=["cell"]),
            parsing,
            csv.ConvertOptions(check_utf8=False, column_types={"cell": pa.string()}),
        ).read_next_batch()[0]
        offsets, content = _offsets(cells), cells.buffers()[2].to_pybytes()
        # Each NUL ends a line, and also a record unless it lies within a quoted cell.
        line_ends = np.flatnonzero(np.frombuffer(content, np.uint8) == 0).astype(np.int32)
        cell_numbers = np.searchsorted(offsets, line_ends, "right") - 1
        last = np.flatnonzero(offsets[cell_numbers] == line_ends)
        ends = cell_numbers[last]
        starts, first, rest = np.append(0, ends + 1)[:-1], np.append(0, last + 1), ""
        if b"\r" in content:  # delimiters or line ends within quotes
            rest, cells = text.split("\n", first[-1])[-1], pc.replace_substring(cells, "\r\0", "")
            cells = pc.replace_substring(cells, "\r", self.delimiter)
        # Only a record whose first cell is blank can be blank, and trimming all cells is slow.
        if not np.diff(_offsets(pc.utf8_trim_whitespace(cells.take(starts)))).all():
            offsets = _offsets(pc.utf8_trim_whitespace(cells))
        filled = offsets[ends] > offsets[starts]
        return Records(cells, starts, ends - starts, line + first[:-1], line + last, filled), rest

    def read(self, pieces: Iterator[str], line: int, max_line: int, path: str) -> Iterator[Records]:
        """Yield the records of a text that starts on `line`. A quote that never closes is stray."""
        rest = ""
        while (text := next(pieces, "")) or rest:
            if rest and (not text or len(rest) > max_line):
                # Within an open cell quotes come in pairs, so the last odd one opened it.
                runs = re.finditer(f"{self.quote}+", rest)
                stray = max((run.start() for run in runs if len(run[0]) % 2), default=-1)
                if stray < 0:
                    raise InputError(f"Line {line} of {path} does not end; repair it.")
                rest = rest[:stray] + STRAY_QUOTE + rest[stray + 1 :]
            elif rest and not self.escape and self.quote not in text:
                rest += text
                continue
            records, rest = self.split(rest + text, line)
            line = int(records.last_lines.max(initial=line - 1)) + 1
            yield records


def _offsets(cells: pa.Array) -> np.ndarray:
    """Return the byte at which each cell starts, and that at which the last one ends."""
    return np.frombuffer(cells.buffers()[1], np.int32, len(cells) + 1)
