"""`open_table` and the `Table` that it returns."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import optional_module, whole_number
from pdd_stream.runtime.memory import parse_memory
from pdd_stream.tables.blocks import Block
from pdd_stream.tables.opening import as_table
from pdd_stream.tables.table import TableReader


class Table:
    """Rows of numbers from any source, which are read in blocks. `open_table` makes one.

    Every function that takes data takes a table. A *position* counts the input rows from 0 across
    all files, including the rows that are filtered out or skipped.
    """

    __slots__ = ("_pdd_reader",)

    def __init__(self, reader: TableReader) -> None:
        # `as_table` knows a table by this attribute.
        self._pdd_reader = reader

    def __repr__(self) -> str:
        return repr(self._pdd_reader)

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self._pdd_reader,)

    @property
    def shape(self) -> tuple[int | None, int]:
        """The number of input rows and of features.

        A text file is read once to count its rows. An iterator that is not yet read gives None.
        """
        return self._pdd_reader.shape

    @property
    def feature_names(self) -> list[str] | None:
        """The names of the features, or None if the source names no columns."""
        return self._pdd_reader.feature_names

    def locate(self, positions: Any) -> Any:
        """Return (file, row in that file) for a position, or a list of them for several.

        Rows count from 0 and leave out a header. The file is None for data in memory.
        """
        return self._pdd_reader.locate(positions)

    def take(self, positions: Any) -> Any:
        """Row selection by position: return a pandas frame of those rows, with every column.

        Parameters
        ----------
        positions : array of int
            The rows, in the order wanted. They may repeat, and `where` does not affect them.

        Returns
        -------
        pandas.DataFrame
            The rows with the input's own values and types, including the columns that are no
            features. Its index holds the positions, unless the input was a frame with an index
            of its own. Columns without names are called ``column0``, ``column1`` and so on.

        Raises
        ------
        InputError
            If a position is not in the input, or the table is an iterator that was read before.
            pandas and pyarrow must be installed.

        Examples
        --------
        >>> table = open_table({"id": ["007", "008", "009"], "heat": [20, 21, 25]}, index="id")
        >>> table.take([2, 0])
            id  heat
        2  009    25
        0  007    20
        """
        optional_module("pyarrow", "parquet", "Table.take")
        from pdd_stream.tables.originals import take

        return take(self._pdd_reader, positions)

    def iter_chunks(self, rows: int = 65_536) -> Iterator[np.ndarray]:
        """Yield the features of every input row in order, at most `rows` at a time.

        Missing values are NaN, and rows that `where` or `missing` drops are there too.
        """
        return self._pdd_reader.iter_chunks(rows)

    def blocks(self, rows: int = 65_536, memory: str | int | None = None) -> Iterator[Block]:
        """Yield every input row in order, with its index and whether it is usable.

        Unlike `iter_chunks`, this refuses NaN and infinity unless `missing` is "skip".

        Args:
            rows: The most rows in a block.
            memory: What the reader may hold beside the blocks, in bytes or as a size like "64MB".
        """
        if memory is not None and not isinstance(memory, int):
            memory = parse_memory(memory)
        return self._pdd_reader.blocks(whole_number("rows", rows), memory)


def open_table(
    source: Any,
    *,
    dataset: str | None = None,
    columns: Any = None,
    exclude: Any = None,
    index: str | int | None = None,
    group: str | int | None = None,
    categories: Any = None,
    where: Any = None,
    missing: str | None = None,
    na_values: Any = None,
    decimal: str | None = None,
    header: bool | None = None,
    delimiter: str | None = None,
    skip_rows: int | None = None,
    encoding: str | None = None,
    time_format: str | None = None,
    timezone: str | None = None,
    channel_axis: int | None = None,
) -> Table:
    """Open rows of numbers for reading in blocks; nothing is loaded whole.

    Args:
        source: A path, a glob, a list of those, an array (NumPy, h5py, Zarr, dask, SciPy sparse),
            a pandas or Arrow table, a list or iterator of chunks, or an iterator of rows (tuples
            or dicts), such as a database cursor.
        dataset: What to read from an HDF5 file or Zarr group that holds several tables.
        columns: The features, by name or number. By default, every numeric column.
        exclude: Columns to leave out, by name or number.
        index: A column that identifies rows. It is carried to results and is never a feature.
        group: A column that names each row's machine, site or image, carried in the same way.
        categories: Columns that are categories although they hold numbers. Only `fit` uses them.
        where: Keep only the rows that match {column: value or values}, or a mask of bools.
        missing: "error" refuses NaN and infinity; "skip" leaves such rows out. By default `fit`
            and its models take missing values, and everything else refuses them.
        na_values: Fillers such as -9999 that stand for a missing value: a list, or {column: list}.
        decimal: The decimal mark of a text file, "." or ",", where the file leaves it in doubt.
        header: Whether a text file has a line of column names, where the file leaves it in doubt.
        delimiter: The character between the cells of a text file, where the guess is wrong.
        skip_rows: The lines above a text file's header or first row, where the guess is wrong.
        encoding: The encoding of a text file that is not UTF-8. It is never guessed.
        time_format: How the index spells its times, as in `datetime.strptime`, where the spelling
            is ambiguous or unusual.
        timezone: The zone of the times in the index that name none, such as "Europe/Berlin".
            They are then given in UTC, like times that name their zone.
        channel_axis: For feature maps, the axis of the channels. Each position is then a row,
            in C order, and its image is its group.

    Example:
        >>> table = open_table([[20.5, 3], [21.0, 4]])
        >>> table.shape
        (2, 2)
    """
    options = {name: value for name, value in locals().items() if name != "source"}
    reader = as_table(source, **options)
    return source if isinstance(source, Table) else Table(reader)
