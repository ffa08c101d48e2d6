"""Whatever users have, as blocks of rows.

`formats` opens a file or object as a `Source` of typed `columns`, most of which lie in `arrays`.
`schema` decides what each column is for. A `Shard` reads one source in that way, and a `Table`
strings shards together. A `Recipe` records how that was done, so that other data can be read alike.
"""

from pdd_stream.tables.blocks import Block
from pdd_stream.tables.description import describe, no_rows_error
from pdd_stream.tables.opening import as_table, open_like, open_mixed, open_table
from pdd_stream.tables.recipe import Recipe
from pdd_stream.tables.table import Table

__all__ = [
    "Block",
    "Recipe",
    "Table",
    "as_table",
    "describe",
    "no_rows_error",
    "open_like",
    "open_mixed",
    "open_table",
]
