"""Rows that are delivered twice, as when each export holds the last three days, or a file grows.

A row is a repeat if an earlier file has a row with its time, group and values. The output folder
keeps a hash of each row, so that this also works when the earlier file has been overwritten.

Without an index, new rows may equal old ones, as whole degrees do from one day to the next. So
`count_repeated_starts` recognises only whole files, and the start of one.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128

from pdd_stream.model.intervals import NO_TIME
from pdd_stream.nightly.state import InputFile, Span, pack_mask, unpack_mask
from pdd_stream.runtime.files import checksum_pieces
from pdd_stream.tables import Block
from pdd_stream.tables.blocks import usable_mask
from pdd_stream.tables.ids import factorize

HASH_BYTES = 8
# The memory that comparing takes for each hash, and how many are read from a file at a time.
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
        names, codes = factorize(ids)
        words[:, column] = _hash_texts(names)[codes]
    words.view(np.float64)[:, 1 + len(texts) :] = block.values
    # Round numbers differ only in their high bits, which a product would mostly shift out.
    words ^= words >> np.uint64(32)
    hashes = words @ (_hash_texts(list(map(str, range(words.shape[1])))) | np.uint64(1))
    if times is not None:
        hashes[np.isnat(times)] = 0
    return hashes * usable_mask(block)


def _hash_texts(texts: list[str]) -> np.ndarray:
    digests = [xxh3_64_intdigest(text.encode(errors="surrogatepass")) for text in texts]
    return np.array(digests, np.uint64)


class Repeats:
    """Finds the rows of some files that have the hash of an earlier file's row.

    As a rule, only files whose times overlap are compared. `find_hashes` gives the path of a file's
    hashes, or None if they are lost. Beside `memory`, this holds a byte for each of their rows.
    """

    def __init__(
        self,
        files: Sequence[InputFile],
        find_hashes: Callable[[InputFile], Path | None],
        memory: int,
        only_overlapping: bool,
    ) -> None:
        self._files = _find_overlapping(files) if only_overlapping else files
        self._paths, self._memory = list(map(find_hashes, self._files)), memory
        # The rows of those files are numbered through, in order.
        self._edges = np.cumsum([0, *(entry.rows for entry in self._files)])
        self._rows = {id(e): slice(*self._edges[at : at + 2]) for at, e in enumerate(self._files)}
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
        mask = np.concatenate([unpack_mask(e.excluded_bits, e.rows) for e in self._files])
        for repeats, originals in self._find_pairs() if mask.any() else ():
            mask[repeats] |= mask[originals]
        for entry in entries:
            entry.excluded_bits = pack_mask(mask[self._rows[id(entry)]])

    def _find_pairs(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the numbers of repeated rows, and of the first row that equals each.

        Equal hashes leave the same remainder, so the remainders are compared one by one.
        """
        parts = -(-int(self._edges[-1]) * BYTES_PER_HASH // self._memory)
        for part in range(parts):
            hashes, rows = [np.empty(0, np.uint64)], [np.empty(0, np.int64)]
            for start, piece in self._read_pieces():
                chosen = np.flatnonzero((piece % np.uint64(parts) == part) & (piece != 0))
                hashes.append(piece[chosen])
                rows.append(start + chosen)
            numbers = np.concatenate(rows)
            _, firsts, kinds = np.unique(
                np.concatenate(hashes), return_index=True, return_inverse=True
            )
            originals = numbers[firsts[kinds]]
            # Equal rows within one file are not repeats.
            file_starts = self._edges[np.searchsorted(self._edges, numbers, "right") - 1]
            is_repeat = originals < file_starts
            yield numbers[is_repeat], originals[is_repeat]

    def _read_pieces(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the hashes in pieces, each with the number of its first row."""
        for entry, path, start in zip(self._files, self._paths, self._edges, strict=False):
            if path is not None:
                for row in range(0, entry.rows, PIECE_ROWS):
                    yield start + row, _read_hashes(path, row, PIECE_ROWS)


def _read_hashes(path: Path, start: int, count: int) -> np.ndarray:
    return np.fromfile(path, "<u8", count, offset=HASH_BYTES * start)


def _find_overlapping(files: Sequence[InputFile]) -> list[InputFile]:
    """Return the files in which some group's times overlap those in another file."""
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
    return [files[number] for number in sorted(found)]


def count_repeated_starts(paths: Sequence[Path | None], n_old: int) -> list[int]:
    """Return for each file after the first `n_old` how many of its first rows came before.

    They did if the file has grown, was saved again, or was joined of earlier ones. `paths` are
    those of the files' hashes, or None where they are lost.
    """
    starting_with: defaultdict[bytes, list[Path]] = defaultdict(list)
    counts = []
    for number, path in enumerate(paths):
        if number >= n_old:
            counts.append(0 if path is None else _count_repeated_start(path, starting_with))
        if path is not None:
            starting_with[_read_hashes(path, 0, 1).tobytes()].append(path)
    return counts


def _count_repeated_start(path: Path, starting_with: Mapping[bytes, list[Path]]) -> int:
    """Return how many rows at the start of a file of hashes repeat earlier files, each once."""
    done, used = 0, set[Path]()
    while True:
        similar = set(starting_with.get(_read_hashes(path, done, 1).tobytes(), ())) - used
        equal = {old: _count_equal_rows(path, done, old) for old in similar}
        if not any(equal.values()):
            return done
        done += max(equal.values())
        used |= {old for old, count in equal.items() if count}


def _count_equal_rows(new: Path, start: int, old: Path) -> int:
    """Count the rows of `old` if `new` has them at `start`, or of `new` if `old` begins so."""
    size = old.stat().st_size if start else min(new.stat().st_size, old.stat().st_size)
    with new.open("rb") as file, old.open("rb") as other:
        file.seek(HASH_BYTES * start)
        is_same = len({checksum_pieces(own, xxh3_128(), size) for own in (file, other)}) == 1
    return size // HASH_BYTES if is_same else 0
