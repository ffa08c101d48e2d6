"""Whatever users have, as blocks of rows.

`opening.as_table` is the one way in. `readers` opens each file or object as a `Source` of typed
fields, most of which lie in `arrays`. A `Schema` decides what each column is for, and a `Shard`
turns one source into `Block`s in that way. A `TableReader` strings shards together, or the chunks
of `iterators`; users hold it as the `Table` of `api`. A `ReadSpec` has the options and records what
was found, so that other data can be read alike.

`filters` tests the conditions of `where`. `id_columns` reads the columns that are no features, with
`ids`, `times` and `timezones`, and `values` checks single cells. `cache` copies a table that is
slow to read, and `description` reports on a file. `originals`, `spool` and `writers` write the
input's own rows out again.
"""

from pdd_stream.tables.blocks import Block
from pdd_stream.tables.description import describe
from pdd_stream.tables.opening import as_table
from pdd_stream.tables.spec import ReadSpec
from pdd_stream.tables.table import TableReader, no_rows_error

__all__ = ["Block", "ReadSpec", "TableReader", "as_table", "describe", "no_rows_error"]
