"""Cutting a table of compressed files into stretches, which several processes read at once."""

from bisect import bisect_left
from collections.abc import Iterator

from pdd_stream.tables.blocks import Block
from pdd_stream.tables.table import READER_MEMORY, Table


class Stretch(Table):
    """The rows of a portable table in `span`, at their own positions, with only their files."""

    def __init__(self, table: Table, span: range) -> None:
        vars(self).update(vars(table))
        pieces = list(table.extents.spans(span.start, span.stop))
        self.span, self._within = span, [range(low, high) for _, low, high in pieces]
        self.shards = [table.shards[number] for number, _, _ in pieces]
        self.stamps = [stamp for shard in self.shards for stamp in shard.stamps]
        self.seekable = False

    def _pass(self, rows: int, memory: int | None) -> Iterator[Block]:
        start = self.span.start
        with self._unchanging():
            for shard, span in zip(self.shards, self._within, strict=True):
                for found in shard.stream(rows, memory or READER_MEMORY, self.dtype, span):
                    yield found._replace(start=start)
                    start += len(found.values)


def stretches_of(table: Table, rows: int) -> Iterator[Stretch]:
    """Cut at the first row group, chunk or file that begins after each `rows` rows."""
    start, total = 0, table.known_rows or 0
    while start < total:
        *_, (number, _, least) = table.extents.spans(start, min(start + rows, total))
        shard = table.shards[number]
        entries = shard.source.entries(shard.fields)
        after = bisect_left(entries, least)
        first, end = table.extents.starts[number : number + 2]
        stop = first + entries[after] if after < len(entries) else end
        yield Stretch(table, range(start, stop))
        start = stop
