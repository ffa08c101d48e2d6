"""Folders of Parquet files, in which a folder named `key=value` gives a column to all below it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import unquote

import numpy as np

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.columns.fields import Field

# Arrow, Spark and DuckDB spell a missing key in these ways.
NO_VALUE = ("__HIVE_DEFAULT_PARTITION__", "NULL", "")
NOTES = (".md", ".json", ".crc")


def parquet_files(folder: str) -> list[str]:
    """Return the data files in and below a folder, sorted, if they are all Parquet; else none."""
    found = []
    for home, folders, names in os.walk(folder, followlinks=True):
        if {"_delta_log", ".hoodie"} & set(folders):
            raise InputError(
                f"{home} is a Delta or Hudi table, whose files include rows that were deleted; "
                "export it, or give the list of its current files."
            )
        # Writers keep marks, checksums and unfinished parts under such names.
        folders[:] = [name for name in folders if name[0] not in "._" or "=" in name]
        for name in names:
            if name[0] not in "._" and not name.lower().endswith(NOTES):
                found.append(os.path.join(home, name))
                if not _is_parquet(found[-1]):
                    return []
    return sorted(found)


def _is_parquet(path: str) -> bool:
    # A part that is empty or damaged is named when it is opened.
    if path.lower().endswith(".parquet") or not os.path.isfile(path):
        return os.path.isfile(path)
    with suppress(OSError), open(path, "rb") as file:
        return file.read(4) == b"PAR1"
    return False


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
