"""Rows that are delivered twice, as when each export holds the last three days, or a file grows.

A row is a repeat if an earlier file has a row with its time, group and values. The output folder
keeps a hash of each row, so that this also works when the earlier file has been overwritten.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from pdd_stream.model.intervals import NO_TIME
from pdd_stream.nightly.state import InputFile, Span, pack_mask, unpack_mask
from pdd_stream.tables import Block
from pdd_stream.tables.ids import coded


def hash_rows(block: Block) -> np.ndarray:
    """Hash each row's time, group and values.

    A row that is not usable, or whose time is blank, gets 0, which matches nothing.
    """
    assert block.index is not None
    texts = [] if block.categories is None else list(block.categories.T)
    texts += [] if block.group is None else [block.group]
    words = np.empty((len(block.values), 1 + len(texts) + block.values.shape[1]), np.uint64)
    words[:, 0] = block.index.astype("M8[us]").view(np.uint64)
    for column, ids in enumerate(texts, 1):
        names, codes = coded(ids)
        words[:, column] = _hash_texts(names)[codes]
    words.view(np.float64)[:, 1 + len(texts) :] = block.values
    # Round numbers differ only in their high bits, which a product would mostly shift out.
    words ^= words >> np.uint64(32)
    hashes = words @ (_hash_texts(list(map(str, range(words.shape[1])))) | np.uint64(1))
    hashes[np.isnat(block.index)] = 0
    return hashes if block.usable is None else hashes * block.usable


def _hash_texts(texts: list[str]) -> np.ndarray:
    digests = [xxh3_64_intdigest(text.encode(errors="surrogatepass")) for text in texts]
    return np.array(digests, np.uint64)


class Copies:
    """Finds the rows of some files that have the time, group and values of an earlier file's row.

    Only files whose times overlap are compared, at about 40 bytes for each of their rows.
    """

    def __init__(
        self, files: Sequence[InputFile], load_hashes: Callable[[InputFile], np.ndarray]
    ) -> None:
        self._overlapping = [files[number] for number in _find_overlapping(files)]
        hashes = np.concatenate([np.empty(0, np.uint64), *map(load_hashes, self._overlapping)])
        _, firsts, kinds = np.unique(hashes, return_index=True, return_inverse=True)
        # For each of those rows, the first that equals it.
        self._first = np.where(hashes == 0, np.arange(len(hashes)), firsts[kinds])
        edges = np.cumsum([0, *(entry.rows for entry in self._overlapping)])
        self._rows = {
            id(entry): slice(*edges[number : number + 2])
            for number, entry in enumerate(self._overlapping)
        }

    def repeated(self, entry: InputFile) -> np.ndarray:
        """Return the mask of the rows of one of the files that an earlier one has."""
        rows = self._rows.get(id(entry))
        return np.zeros(entry.rows, bool) if rows is None else self._first[rows] < rows.start

    def learnable(self, entry: InputFile) -> np.ndarray:
        """Return the mask of a file's rows that are neither repeats nor bad."""
        return ~(self.repeated(entry) | unpack_mask(entry.bad_bits, entry.rows))

    def share_exclusions(self, entries: Sequence[InputFile]) -> None:
        """Exclude from these files the repeats of rows that are excluded where they came first."""
        entries = [entry for entry in entries if id(entry) in self._rows]
        for field in ("excluded_bits", "pending_bits") if entries else ():
            masks = [unpack_mask(getattr(entry, field), entry.rows) for entry in self._overlapping]
            mask = np.concatenate(masks)
            for entry in entries:
                rows = self._rows[id(entry)]
                inherited = self.repeated(entry) & mask[self._first[rows]]
                setattr(entry, field, pack_mask(mask[rows] | inherited))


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
