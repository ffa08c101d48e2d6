"""`open_table` and the `Table` that it returns."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import optional_module
from pdd_stream.runtime.memory import parse_memory
from pdd_stream.runtime.parameters import whole_number
from pdd_stream.tables.blocks import Block
from pdd_stream.tables.opening import as_table
from pdd_stream.tables.table import TableReader


class Table:
    """Out-of-core table: rows from any source, which are read in blocks. `open_table` makes one.

    Every function that takes data takes a table. A *position* counts the input rows from 0 across
    all files, including the rows that are filtered out or skipped. A table that was made of an
    iterator can be read only once, and a file that changes while it is open is refused.

    Examples
    --------
    >>> import pdd_stream as ps
    >>> table = ps.open_table({"heat": [20.5, 21.0], "load": [3, 4]})
    >>> table.shape, table.feature_names
    ((2, 2), ['heat', 'load'])
    """

    __slots__ = ("_pdd_reader",)

    def __init__(self, reader: TableReader) -> None:
        # `as_table` knows a table by this attribute.
        self._pdd_reader = reader

    def __repr__(self) -> str:
        return repr(self._pdd_reader)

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
        """Row provenance: return the file that a position lies in, and its row there.

        Parameters
        ----------
        positions : int or array of int

        Returns
        -------
        tuple or list of tuple
            (file, row) for each position. Rows count from 0 and leave out a header. The file is
            None for data in memory.

        Raises
        ------
        InputError
            If a position is not in the input.

        Examples
        --------
        >>> import pdd_stream as ps
        >>> ps.open_table([[20.5], [21.0]]).locate(1)
        (None, 1)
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
        >>> import pdd_stream as ps
        >>> table = ps.open_table({"id": ["007", "008", "009"], "heat": [20, 21, 25]}, index="id")
        >>> table.take([2, 0])
            id  heat
        2  009    25
        0  007    20
        """
        optional_module("pyarrow", "parquet", "Table.take")
        from pdd_stream.tables.originals import take

        return take(self._pdd_reader, positions)

    def iter_chunks(self, rows: int = 65_536) -> Iterator[np.ndarray]:
        """Chunked reading: yield the features of every input row, in order.

        Parameters
        ----------
        rows : int
            The largest number of rows in a chunk.

        Returns
        -------
        iterator of numpy.ndarray
            Missing values are NaN, and the rows that `where` or `missing` drops are there too.

        Raises
        ------
        InputError
            If a cell is no number, or the table is an iterator that was read before.

        Examples
        --------
        >>> import pdd_stream as ps
        >>> [chunk.tolist() for chunk in ps.open_table([[1], [2], [3]]).iter_chunks(2)]
        [[[1], [2]], [[3]]]
        """
        return self._pdd_reader.iter_chunks(rows)

    def blocks(self, rows: int = 65_536, memory: str | int | None = None) -> Iterator[Block]:
        """Chunked reading with ids: yield every input row in order, and whether it is usable.

        Parameters
        ----------
        rows : int
            The largest number of rows in a block.
        memory : str or int, optional
            What the reader may hold beside the blocks, in bytes or as a size like "64MB".

        Returns
        -------
        iterator of Block
            A block has the features in `values`, the position of its first row in `start`, and
            the rows' ids in `index` and `group`, which are None without such a column. `usable`
            is False for each row that is filtered out or skipped, and None if there is none.

        Raises
        ------
        InputError
            At NaN or infinity, unless `missing` is "skip", or if `memory` is too small.

        Examples
        --------
        >>> import pdd_stream as ps
        >>> table = ps.open_table({"heat": [20.5, 90.0], "on": [1, 0]}, where={"on": 1})
        >>> next(table.blocks()).usable.tolist()
        [True, False]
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
    """Lazy loading: open rows for reading in blocks. Nothing is loaded whole.

    Give a column by its name, or by its place in the file, counted from 0.

    Parameters
    ----------
    source : path, array, data frame, list or iterator
        A path, a URL, a glob, a list of those, an array (NumPy, h5py, Zarr, dask, SciPy sparse),
        a pandas, Polars or Arrow table, a list or iterator of chunks, or an iterator of rows
        (tuples or dicts), such as a database cursor.
    dataset : str, optional
        Which table, sheet or zip member to read from a file that holds several.
    columns : list, optional
        The features, in this order. By default, every numeric column.
    exclude : list, optional
        Columns to leave out.
    index : str or int, optional
        A column that identifies rows. It is carried to results and is never a feature.
    group : str or int, optional
        A column that names each row's machine, site or image. It is carried in the same way.
    categories : list, optional
        Columns that are categories although they hold numbers.
    where : dict or array of bool, optional
        Keep only the rows that pass a test of each named column, or those in a mask. A test is a
        value, a list of values, a slice whose end is left out, or a dict such as
        ``{">": 0, "<=": 9}``. The column is a feature only if `columns` lists it.
    missing : {"error", "skip"}, optional
        "error" refuses NaN and infinity, and "skip" leaves such rows out. By default, `fit` and
        its models, `coreset` and `deduplicate` take missing values, and the rest refuse them.
    na_values : list or dict, optional
        Fillers such as -9999 that stand for a missing value: a list, or {column: list}.
    decimal : {".", ","}, optional
        The decimal mark of a text file, where the file leaves it in doubt.
    header : bool, optional
        Whether a text file has a line of column names, where the file leaves it in doubt.
    delimiter : str, optional
        The character between the cells of a text file, where the guess is wrong.
    skip_rows : int, optional
        The lines above a text file's header or first row, where the guess is wrong.
    encoding : str, optional
        The encoding of a text file that is not UTF-8. It is never guessed.
    time_format : str, optional
        How the index and the columns in `where` spell their times, as in `datetime.strptime`,
        where the spelling is ambiguous or unusual.
    timezone : str, optional
        The zone of those times if they name none, such as "Europe/Berlin". They are then given
        in UTC, like times that name their zone.
    channel_axis : int, optional
        For feature maps, the axis of the channels. Each position is then a row, in C order, and
        its image is its group.

    Returns
    -------
    Table

    Raises
    ------
    InputError
        If the source is missing or cannot be read, lacks a column that is named, or leaves
        something in doubt. The message names the option that settles it.

    Examples
    --------
    >>> import pdd_stream as ps
    >>> rows = {"day": [1, 2, 3], "heat": [20.5, 21.0, 35.0]}
    >>> table = ps.open_table(rows, where={"day": slice(1, 3)})
    >>> table.shape, table.feature_names
    ((3, 1), ['heat'])
    """
    options = {name: value for name, value in locals().items() if name != "source"}
    reader = as_table(source, **options)
    return source if isinstance(source, Table) else Table(reader)
