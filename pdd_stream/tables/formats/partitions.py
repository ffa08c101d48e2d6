"""Folders of Parquet files, in which a folder named `key=value` gives a column to all below it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import unquote

import numpy as np

from pdd_stream.tables.sources import Field

# Arrow, Spark and DuckDB spell a missing key in these ways.
NO_VALUE = ("__HIVE_DEFAULT_PARTITION__", "NULL", "")


def parquet_files(folder: str) -> list[str]:
    """Return the data files in and below a folder, sorted, or none if the first is not Parquet."""
    found = []
    for home, folders, names in os.walk(folder, followlinks=True):
        # Writers keep marks, checksums and unfinished parts under such names.
        folders[:] = [name for name in folders if name[0] not in "._" or "=" in name]
        found += [os.path.join(home, name) for name in names if name[0] not in "._"]
    found = [path for path in found if path.lower().endswith(".parquet")] or found
    with suppress(OSError, ValueError), open(min(filter(os.path.isfile, found)), "rb") as file:
        return sorted(found) if file.read(4) == b"PAR1" else []
    return []


def keys_of(path: str) -> dict[str, str | None]:
    pairs = (name.partition("=") for name in os.path.dirname(path).split(os.sep) if "=" in name)
    return {unquote(key): None if value in NO_VALUE else unquote(value) for key, _, value in pairs}


def type_keys(keys: Sequence[tuple[Field, object]]) -> None:
    """Make a key whole numbers or dates, if that alters none of its values: 007 stays text."""
    for name in {tuple(field.names or ()) for field, _ in keys}:
        own = [(field, value) for field, value in keys if tuple(field.names or ()) == name]
        values = np.array([value for _, value in own if value is not None], str)
        for dtype in (np.dtype(np.int64), np.dtype("M8[D]")):
            with suppress(ValueError, OverflowError):
                if len(values) and (values.astype(dtype).astype(str) == values).all():
                    for field, _ in own:
                        field.dtype, field.nullable = dtype, len(values) < len(own)
                        field.hint = field.hint if field.numeric else None
                    break
