"""Whatever users have, as blocks of rows.

`readers` opens a file or object as a `Source` of typed fields, most of which lie in `arrays`. A
`Schema` decides what each column is for, and a `Shard` reads one source in that way. A
`TableReader` strings shards together; users hold it as a `Table`. A `ReadSpec` has the options and
records what was found, so that other data can be read alike.
"""

from pdd_stream.tables.blocks import Block
from pdd_stream.tables.description import describe, no_rows_error
from pdd_stream.tables.opening import as_table
from pdd_stream.tables.spec import ReadSpec
from pdd_stream.tables.table import TableReader

__all__ = ["Block", "ReadSpec", "TableReader", "as_table", "describe", "no_rows_error"]
