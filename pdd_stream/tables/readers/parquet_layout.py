"""The two things about a Parquet file that the memory bound needs and pyarrow does not tell.

pyarrow holds a whole page, which may be of any size, and a whole footer, as objects of ten times
its bytes. So the pages are measured first, and a long footer is handed over in pieces. Both are
written in Thrift's compact protocol, of which only enough is known here to skip over it.
"""

import os
from collections.abc import Iterator
from itertools import pairwise
from typing import IO

MAX_FOOTER_PIECE = 1 << 18
# Thrift's codes for types. Those below BYTE are booleans, and those from 4 to 6 are integers.
BYTE, BINARY, LIST, STRUCT = 3, 8, 9, 12
# Parquet's number for the footer's list of row groups, and its code for a dictionary page.
ROW_GROUPS_FIELD, DICTIONARY_PAGE = 4, 2


def _read_varint(file: IO[bytes]) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)[0]
        number |= (byte & 127) << shift
        if byte < 128:
            break
    return min(number, 1 << 40)  # beyond any real size, yet safe to seek by


def _read_list_header(file: IO[bytes]) -> tuple[int, int]:
    """Return the length of a list and the type of its items."""
    count, kind = divmod(file.read(1)[0], 16)
    return _read_varint(file) if count == 15 else count, max(kind, BYTE)


def _skip(file: IO[bytes], kind: int) -> None:
    """Skip one value. Running past the end of the file raises IndexError."""
    if kind == STRUCT:
        while header := file.read(1)[0]:
            if header < 16:
                _read_varint(file)
            _skip(file, header & 15)
    elif 4 <= kind <= 6:
        _read_varint(file)
    elif kind == LIST:
        count, kind = _read_list_header(file)
        for _ in range(count):
            _skip(file, kind)
    elif kind >= BYTE:
        size = _read_varint(file) if kind == BINARY else 1 if kind == BYTE else 8
        file.seek(size - 1, os.SEEK_CUR)
        file.read(1)[0]  # this fails beyond the end, where a seek would not


def measure_pages(file: IO[bytes], start: int, size: int) -> int:
    """Return the bytes that decoding a column chunk holds: its dictionary and its largest page."""
    dictionary = largest = 0
    file.seek(start)
    while file.tell() < start + size:
        # A page's header begins with three integers, each doubled and after a byte that names it.
        kind, unpacked, stored = (_read_varint(file) // 2 for _ in range(3) if file.read(1))
        _skip(file, STRUCT)
        file.seek(stored, os.SEEK_CUR)
        dictionary += unpacked if kind == DICTIONARY_PAGE else 0
        largest = max(largest, stored + unpacked)
    return dictionary + largest * 5 // 4


class Footer:
    """A long footer cut into short ones, each of which lists a few of the row groups."""

    def __init__(self, file: IO[bytes]) -> None:
        end = file.seek(-8, os.SEEK_END)
        # The bytes of the longest piece.
        self.size = int.from_bytes(file.read(4), "little")
        # The offset and number of each piece's first row group, and then of the list's end.
        self.cuts: list[tuple[int, int]] = []
        if self.size <= MAX_FOOTER_PIECE or self.size > end or file.read(4) != b"PAR1":
            return
        start, field = file.seek(end - self.size), 0
        while True:
            step, kind = divmod(file.read(1)[0], 16)
            field += step
            if field == ROW_GROUPS_FIELD:
                break
            _skip(file, kind)
        self.head = start, file.tell()
        count, _ = _read_list_header(file)
        for group in range(count):
            if not self.cuts or file.tell() - self.cuts[-1][0] > MAX_FOOTER_PIECE:
                self.cuts.append((file.tell(), group))
            _skip(file, STRUCT)
        self.cuts.append((file.tell(), count))
        self.tail = file.tell(), end
        longest = max((high - low for (low, _), (high, _) in pairwise(self.cuts)), default=0)
        self.size = self.head[1] - start + longest + end - self.tail[0]

    def read_pieces(
        self, file: IO[bytes], low: int, high: int
    ) -> Iterator[tuple[int, bytes | None]]:
        """Yield the pieces that list the row groups from `low` to `high`.

        Each is the number of its first row group, and a Parquet file that is only a footer. That
        is None if the footer was not cut.
        """
        if len(self.cuts) < 2:
            yield 0, None
        for (start, first), (stop, end) in pairwise(self.cuts):
            if low < end and first < high:
                spans = self.head, (start, stop), self.tail
                head, groups, tail = (file.read(to - file.seek(at)) for at, to in spans)
                footer = head + _make_list_header(end - first) + groups + tail
                yield first, b"PAR1" + footer + len(footer).to_bytes(4, "little") + b"PAR1"


def _make_list_header(count: int) -> bytes:
    return bytes([0xF0 | STRUCT, count & 127 | 128, count >> 7 & 127 | 128, count >> 14])
