"""Tokens that change whenever a table's rows could, by which kept work is recognised."""

import hashlib
import secrets
from functools import singledispatch

import numpy as np

from pdd_stream.runtime.disk.checksums import Checksum
from pdd_stream.tables import Block, Table
from pdd_stream.tables.arrays.rows import WINDOW
from pdd_stream.tables.ids import spelling


@singledispatch
def fingerprint(table: Table) -> list[str]:
    """Return tokens that change whenever the rows could."""
    if table.one_shot:
        return [f"unread iterator {secrets.token_hex(16)}"]
    if is_on_disk(table):
        return _file_tokens(table)
    content = ContentHash(table)
    for block in table.blocks(table.block_rows(), max(table.least_memory, 4 * WINDOW)):
        content.add(block)
    return content.tokens()


def is_on_disk(table: Table) -> bool:
    """Whether the files' stamps tell if the rows changed."""
    return not table.one_shot and all(shard.stamps for shard in table.shards)


def _file_tokens(table: Table) -> list[str]:
    """Return a token for each file, independent of the others, so that a store can grow by files.

    It holds what is read and not how that was asked for, which differs once a model supplies it.
    """
    tokens, options = [], table.options
    for shard, mask in zip(table.shards, table.shard_masks(), strict=True):
        recipe = shard.recipe
        how: tuple = (list(shard.labels), recipe.categories, shard.side_names, recipe.na_values)
        how += (recipe.mixed, options.channel_axis, recipe.text_options, shard.source.guesses())
        how += (options.where, options.missing == "skip", options.takes_gaps, options.skips_zeros)
        what = [one.identity() for one in shard.stamps], [one.identity() for one in shard.arrays]
        reading = hashlib.sha256(ascii((how, shard.source.dataset, what)).encode())
        reading.update(b"" if mask is None or mask.all() else np.packbits(mask).data)
        tokens.append(f"{shard.stamps[0].path}:{reading.hexdigest()[:32]}")
    return tokens


class ContentHash:
    """A fingerprint of rows that does not depend on how they were cut into blocks."""

    def __init__(self, table: Table) -> None:
        names = (table.feature_names, table.category_names, table.side_names)
        columns = (table.width, table.dtype.str, names)
        self.hashes = [Checksum(ascii(columns).encode()) for _ in Block._fields[1:]]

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
        digests = b"".join(one.digest() for one in self.hashes)
        return [f"content:{hashlib.sha256(digests).hexdigest()}"]
