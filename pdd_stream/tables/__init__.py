"""Whatever users have, as blocks of rows: formats, column choice, filters and scratch copies.

A format is opened as a `Source` of fields. A `Part` picks the features, the index and the filter
out of one source, and a `Table` strings parts together and counts positions across them.
"""

from pdd_stream.tables.description import describe
from pdd_stream.tables.opening import as_table, open_table
from pdd_stream.tables.table import Block, Table

__all__ = ["Block", "Table", "as_table", "describe", "open_table"]
