"""Rows that are delivered twice, as when each export holds the last three days, or a file grows.

A row is a repeat if an earlier file has a row with its time, group and values. The output folder
keeps a hash of each row, so that this also works when the earlier file has been overwritten.

Rows without an index may be equal by chance. `find_new_rows_without_ids` allows for that.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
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
BYTES_PER_HASH, PIECE_ROWS = 128, 2**16
# A row is *common* if some file has it twice. For each common row, a new file shares about two
# others with the earlier files by chance. Only many more than that are taken for repeats.
MIN_REPEATS_PER_COMMON_ROW = 10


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

    As a rule, only files whose times overlap are compared, and `files` keeps just those. Their rows
    are numbered through, from the `edges` of each. `find_hashes` gives the path of a file's hashes,
    or None if they are lost. Beside `memory`, this holds a byte for each of their rows.
    """

    def __init__(
        self,
        files: Sequence[InputFile],
        find_hashes: Callable[[InputFile], Path | None],
        memory: int,
        only_overlapping: bool,
    ) -> None:
        self.files = _find_overlapping(files) if only_overlapping else files
        self.paths, self._memory = list(map(find_hashes, self.files)), memory
        self.edges = np.cumsum([0, *(entry.rows for entry in self.files)])
        self._rows = {id(e): slice(*self.edges[at : at + 2]) for at, e in enumerate(self.files)}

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
        mask = np.concatenate([unpack_mask(e.excluded_bits, e.rows) for e in self.files])
        for rows, originals in self.match_rows() if mask.any() else ():
            mask[rows] |= mask[originals] & self._is_repeat[rows]
        for entry in entries:
            entry.excluded_bits = pack_mask(mask[self._rows[id(entry)]])

    @cached_property
    def _is_repeat(self) -> np.ndarray:
        mask = np.zeros(self.edges[-1], bool)
        for rows, originals in self.match_rows():
            # Equal rows within one file are not repeats.
            mask[rows] = self.file_of(originals) < self.file_of(rows)
        return mask

    def file_of(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.edges, rows, "right") - 1

    def match_rows(self, is_thinned: bool = False) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield ascending row numbers, and for each the number of the first row that equals it.

        Equal hashes leave the same remainder, so the remainders are compared one by one. Where very
        many rows may be equal, `is_thinned` keeps just two of them from each piece of a file.
        """
        parts = -(-int(self.edges[-1]) * BYTES_PER_HASH // self._memory)
        for part in range(parts):
            hashes, rows = [np.empty(0, np.uint64)], [np.empty(0, np.int64)]
            for start, piece in self._read_pieces():
                chosen = np.flatnonzero((piece % np.uint64(parts) == part) & (piece != 0))
                if is_thinned:
                    _, firsts = np.unique(piece[chosen], return_index=True)
                    _, lasts = np.unique(piece[chosen[::-1]], return_index=True)
                    chosen = chosen[np.union1d(firsts, len(chosen) - 1 - lasts)]
                hashes.append(piece[chosen])
                rows.append(start + chosen)
            numbers = np.concatenate(rows)
            _, firsts, kinds = np.unique(
                np.concatenate(hashes), return_index=True, return_inverse=True
            )
            yield numbers, numbers[firsts[kinds]]

    def _read_pieces(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the hashes in pieces, each with the number of its first row."""
        for entry, path, start in zip(self.files, self.paths, self.edges, strict=False):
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


def find_new_rows_without_ids(repeats: Repeats, n_old_files: int) -> list[np.ndarray]:
    """Return for each file after the old ones the mask of its rows that are sound and new.

    A row came before if its file starts as others do, as when it has grown, was saved again, or was
    joined of several. It also did if an earlier file has its values, unless chance explains that.
    """
    is_shared, n_common = _find_shared_values(repeats)
    starting_with: defaultdict[bytes, list[Path]] = defaultdict(list)
    masks = []
    for number, (entry, path) in enumerate(zip(repeats.files, repeats.paths, strict=True)):
        if number >= n_old_files:
            start = 0 if path is None else _count_repeated_start(path, starting_with)
            shared = is_shared[repeats.edges[number] : repeats.edges[number + 1]]
            is_new = ~unpack_mask(entry.bad_bits, entry.rows)
            is_new[:start] = False
            if np.count_nonzero(shared[start:]) > MIN_REPEATS_PER_COMMON_ROW * n_common:
                is_new[shared] = False
            masks.append(is_new)
        if path is not None:
            starting_with[_read_hashes(path, 0, 1).tobytes()].append(path)
    return masks


def _find_shared_values(repeats: Repeats) -> tuple[np.ndarray, int]:
    """Return the mask of the rows that an earlier file has, and the number of common rows.

    Common rows are not in the mask.
    """
    is_shared, n_common = np.zeros(repeats.edges[-1], bool), 0
    for rows, originals in repeats.match_rows(is_thinned=True):
        order = np.argsort(originals, kind="stable")
        rows, originals = rows[order], originals[order]
        is_twice = (np.diff(originals) == 0) & (np.diff(repeats.file_of(rows)) == 0)
        common = np.unique(originals[1:][is_twice])
        is_shared[rows] = (originals < rows) & ~np.isin(originals, common)
        n_common += len(common)
    return is_shared, n_common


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
