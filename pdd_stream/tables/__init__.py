"""Whatever users have, as blocks of rows: formats, column choice, filters and scratch copies.

A format is opened as a `Source` of fields, and a `Schema` decides what each column is. A `Part`
reads one source by its schema, and a `Table` strings parts together and counts positions across
them. A `Recipe` records how that was done, so that other data can be read alike.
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
