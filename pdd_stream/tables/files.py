"""Choosing the reader for a path."""

from pdd_stream.tables.options import Options
from pdd_stream.tables.sources import Source


def open_file(path: str, options: Options) -> Source:
    from pdd_stream.tables.hdf5 import open_hdf5

    return open_hdf5(path, options)
