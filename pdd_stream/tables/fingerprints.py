"""Tokens that change whenever a table's rows could, by which kept work is recognised."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from pdd_stream.tables.blocks import Block
from pdd_stream.tables.ids import spelling
from pdd_stream.tables.options import Options
from pdd_stream.tables.parts import Part


def file_tokens(parts: Sequence[Part], options: Options, masks: Any) -> list[str]:
    """Return a token for each file, independent of the others, so that a store can grow by files.

    It holds what is read and not how that was asked for, which differs once a model supplies it.
    """
    tokens = []
    for part, mask in zip(parts, masks or [None] * len(parts), strict=True):
        recipe = part.recipe
        how: tuple = (list(part.labels), recipe.categories, part.side_names, recipe.na_values)
        how += (recipe.mixed, options.channel_axis, recipe.text_options, part.source.guesses())
        how += (options.where, options.missing == "skip", options.takes_gaps, options.skips_zeros)
        what = [one.identity() for one in part.stamps], [one.identity() for one in part.arrays]
        reading = hashlib.sha256(ascii((how, part.source.dataset, what)).encode())
        reading.update(b"" if mask is None or mask.all() else np.packbits(mask).data)
        tokens.append(f"{part.stamps[0].path}:{reading.hexdigest()[:32]}")
    return tokens


class ContentHash:
    """A fingerprint of rows that does not depend on how they were cut into blocks."""

    def __init__(self, columns: object) -> None:
        self.hashes = [hashlib.sha256(ascii(columns).encode()) for _ in Block._fields[1:]]

    def add(self, block: Block) -> None:
        values, skipped, *others = self.hashes
        values.update(block.values.reshape(-1).data)
        if block.usable is not None:
            skipped.update((np.flatnonzero(~block.usable) + block.start).data)
        for found, ids in zip(others, block[3:], strict=True):
            if ids is not None and ids.dtype.kind in "UTO":
                cells = ids.ravel().tolist()
                cells = list(map(spelling, cells)) if ids.dtype.kind == "O" else cells
                found.update("\0".join([*cells, ""]).encode(errors="replace"))
            elif ids is not None:
                found.update(ids.tobytes())

    def tokens(self) -> list[str]:
        parts = b"".join(one.digest() for one in self.hashes)
        return [f"content:{hashlib.sha256(parts).hexdigest()}"]
