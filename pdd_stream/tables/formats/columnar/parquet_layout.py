"""Where a Parquet file's row groups and pages lie, which pyarrow finds only by loading them.

Both are described in Thrift's compact protocol, of which only enough is known here to pass over it.
"""

from itertools import pairwise
from typing import IO

# pyarrow's objects take about ten times the bytes of the footer that they come from.
FOOTER_PIECE = 1 << 18
BYTE, BINARY, LIST, STRUCT = 3, 8, 9, 12
ROW_GROUPS = 4
DICTIONARY_PAGE = 2


def _number(file: IO[bytes]) -> int:
    number = shift = 0
    while (byte := file.read(1)[0]) > 127 and shift < 70:
        number, shift = number | (byte & 127) << shift, shift + 7
    return min(number | byte << shift, 1 << 40)  # beyond any size, yet safe to seek by


def _list(file: IO[bytes]) -> tuple[int, int]:
    """Return the length of a list and the type of its items."""
    count, kind = divmod(file.read(1)[0], 16)
    return _number(file) if count == 15 else count, max(kind, BYTE)


def _skip(file: IO[bytes], kind: int) -> None:
    if kind == STRUCT:
        while head := file.read(1)[0]:
            if head < 16:
                _number(file)
            _skip(file, head & 15)
    elif 4 <= kind <= 6:
        _number(file)
    elif kind == LIST:
        count, kind = _list(file)
        for _ in range(count):
            _skip(file, kind)
    elif kind >= BYTE and (size := _number(file) if kind == BINARY else 1 if kind == BYTE else 8):
        file.seek(size - 1, 1)
        file.read(1)[0]  # which fails beyond the end, where a seek would not


class Footer:
    """A long footer cut into short ones, each of which lists a few of the row groups."""

    def __init__(self, file: IO[bytes]) -> None:
        end = file.seek(-8, 2)
        self.size = int.from_bytes(file.read(4), "little")
        # The place and the number of the first row group of each piece, and of none after the last.
        self.cuts: list[tuple[int, int]] = []
        if self.size <= FOOTER_PIECE or self.size > end or file.read(4) != b"PAR1":
            return
        start, field = file.seek(end - self.size), 0
        while (field := field + (head := file.read(1)[0]) // 16) != ROW_GROUPS:
            _skip(file, head & 15)
        self.head, self.size = (start, file.tell()), file.tell() - start
        count, _ = _list(file)
        for group in range(count + 1):
            if group in (0, count) or file.tell() - self.cuts[-1][0] > FOOTER_PIECE:
                self.cuts.append((file.tell(), group))
            _skip(file, STRUCT * (group < count))
        self.tail = file.tell(), end
        longest = max((high[0] - low[0] for low, high in pairwise(self.cuts)), default=0)
        self.size += longest + end - file.tell()

    def piece(self, file: IO[bytes], number: int) -> bytes:
        """Return a file that holds only the footer of one piece."""
        (low, first), (high, last) = self.cuts[number : number + 2]
        head, groups, tail = (
            file.read(stop - file.seek(start))
            for start, stop in (self.head, (low, high), self.tail)
        )
        count = last - first
        length = bytes([0xF0 | STRUCT, count & 127 | 128, count >> 7 & 127 | 128, count >> 14])
        footer = head + length + groups + tail
        return b"PAR1" + footer + len(footer).to_bytes(4, "little") + b"PAR1"


def page_memory(file: IO[bytes], start: int, size: int) -> int:
    """Return what decoding a column chunk holds: its dictionary, and its largest page twice."""
    dictionary = largest = 0
    file.seek(start)
    while file.tell() < start + size:
        # A page's header begins with three numbers, each after a byte that names it.
        kind, unpacked, stored = (_number(file) // 2 for _ in range(3) if file.seek(1, 1))
        _skip(file, STRUCT)
        file.seek(stored, 1)
        dictionary += unpacked * (kind == DICTIONARY_PAGE)
        largest = max(largest, stored + unpacked)
    return dictionary + largest * 5 // 4
