"""Rows that are delivered twice, as when each export holds the last three days, or a file grows.

A row is a repeat if an earlier file has a row with its time, group and values. The output folder
keeps a hash of each row, so that this also works when the earlier file has been overwritten.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from pdd_stream.model.intervals import NO_TIME
from pdd_stream.nightly.state import InputFile, Span, pack_mask, unpack_mask
from pdd_stream.tables import Block
from pdd_stream.tables.ids import coded

# What comparing takes for each hash, and how many hashes are read from a file at a time.
BYTES_PER_HASH, PIECE_ROWS = 80, 2**16


def hash_rows(block: Block) -> np.ndarray:
    """Hash each row's index, group and values.

    A row that is not usable, or whose time is blank, gets 0, which matches nothing.
    """
    index = block.index
    times = index.astype("M8[us]") if index is not None and index.dtype.kind == "M" else None
    texts = [] if block.categories is None else list(block.categories.T)
    other_ids = (block.group, block.by, index if times is None else None)
    texts += [ids for ids in other_ids if ids is not None]
    words = np.empty((len(block.values), 1 + len(texts) + block.values.shape[1]), np.uint64)
    words[:, 0] = 1 if times is None else times.view(np.uint64)
    for column, ids in enumerate(texts, 1):
        names, codes = coded(ids)
        words[:, column] = _hash_texts(names)[codes]
    words.view(np.float64)[:, 1 + len(texts) :] = block.values
    # Round numbers differ only in their high bits, which a product would mostly shift out.
    words ^= words >> np.uint64(32)
    hashes = words @ (_hash_texts(list(map(str, range(words.shape[1])))) | np.uint64(1))
    if times is not None:
        hashes[np.isnat(times)] = 0
    return hashes if block.usable is None else hashes * block.usable


def _hash_texts(texts: list[str]) -> np.ndarray:
    digests = [xxh3_64_intdigest(text.encode(errors="surrogatepass")) for text in texts]
    return np.array(digests, np.uint64)


class Copies:
    """Finds the rows of some files that have the time, group and values of an earlier file's row.

    As a rule, only files whose times overlap are compared. `find_hashes` gives the path of a file's
    hashes, or None if they are lost. Beside `memory`, this holds a byte for each of their rows.
    """

    def __init__(
        self,
        files: Sequence[InputFile],
        find_hashes: Callable[[InputFile], Path | None],
        memory: int,
        only_overlapping: bool = True,
    ) -> None:
        numbers = _find_overlapping(files) if only_overlapping else range(len(files))
        self._overlapping = [files[number] for number in numbers]
        self._paths, self._memory = list(map(find_hashes, self._overlapping)), memory
        # The rows of those files are numbered through, in order.
        self._edges = np.cumsum([0, *(entry.rows for entry in self._overlapping)])
        self._rows = {
            id(entry): slice(*self._edges[number : number + 2])
            for number, entry in enumerate(self._overlapping)
        }
        self._is_repeat = np.zeros(self._edges[-1], bool)
        for repeats, _ in self._find_pairs():
            self._is_repeat[repeats] = True

    def repeated(self, entry: InputFile) -> np.ndarray:
        """Return the mask of the rows of one of the files that an earlier one has."""
        rows = self._rows.get(id(entry))
        return np.zeros(entry.rows, bool) if rows is None else self._is_repeat[rows]

    def learnable(self, entry: InputFile) -> np.ndarray:
        """Return the mask of a file's rows that are neither repeats nor bad."""
        return ~(self.repeated(entry) | unpack_mask(entry.bad_bits, entry.rows))

    def share_exclusions(self, entries: Sequence[InputFile]) -> None:
        """Exclude from these files the repeats of rows that are excluded where they came first."""
        entries = [entry for entry in entries if id(entry) in self._rows]
        if not entries:
            return
        mask = np.concatenate([unpack_mask(e.excluded_bits, e.rows) for e in self._overlapping])
        for repeats, originals in self._find_pairs() if mask.any() else ():
            mask[repeats] |= mask[originals]
        for entry in entries:
            entry.excluded_bits = pack_mask(mask[self._rows[id(entry)]])

    def _find_pairs(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the numbers of repeated rows, and of the first row that equals each.

        Equal hashes leave the same remainder, so the remainders can be compared one by one.
        """
        parts = -(-int(self._edges[-1]) * BYTES_PER_HASH // self._memory)
        for part in range(parts):
            hashes, rows = [np.empty(0, np.uint64)], [np.empty(0, np.int64)]
            for start, piece in self._read_hashes():
                chosen = np.flatnonzero((piece % np.uint64(parts) == part) & (piece != 0))
                hashes.append(piece[chosen])
                rows.append(start + chosen)
            numbers = np.concatenate(rows)
            _, firsts, kinds = np.unique(
                np.concatenate(hashes), return_index=True, return_inverse=True
            )
            originals = numbers[firsts[kinds]]
            # Equal rows within one file are not repeats.
            is_repeat = originals < self._edges[np.searchsorted(self._edges, numbers, "right") - 1]
            yield numbers[is_repeat], originals[is_repeat]

    def _read_hashes(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the hashes in pieces, each with the number of its first row."""
        for entry, path, start in zip(self._overlapping, self._paths, self._edges, strict=False):
            for row in range(0, entry.rows, PIECE_ROWS) if path else ():
                yield start + row, np.fromfile(str(path), "<u8", PIECE_ROWS, offset=8 * row)


def _find_overlapping(files: Sequence[InputFile]) -> list[int]:
    """Return the numbers of the files in which some group's times overlap those in another file."""
    spans_of: dict[str, list[tuple[Span, int]]] = defaultdict(list)
    for number, entry in enumerate(files):
        for group, stats in entry.groups.items():
            spans_of[group] += [(span, number) for span in stats.spans]
    found = set()
    for spans in spans_of.values():
        reach, owner = NO_TIME, -1
        for span, number in sorted(spans):
            if span.first <= reach:
                found |= {owner, number}
            if span.last > reach:
                reach, owner = span.last, number
    return sorted(found)
