"""What a data file holds, and how it would be read."""

import os
from typing import Any

from pdd_stream.tables.files import format_of, hierarchy
from pdd_stream.tables.formats.hierarchy import SeveralTablesError
from pdd_stream.tables.opening import build_table, expand
from pdd_stream.tables.options import parse_options


def describe(path: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
    """Return a JSON-able account of a file or glob, read with the options of `open_table`.

    `contents` lists the tables in an HDF5 file or Zarr group (the first, for a glob). If one
    has to be chosen and none was, `notes` says so and the keys about reading are None.
    """
    files = expand(path)
    kind = format_of(files[0])
    contents = []
    if kind in ("HDF5", "Zarr"):
        with hierarchy(files[0], kind) as tree:
            contents = [
                {"name": entry.name, "kind": entry.kind, "shape": list(map(int, entry.shape))}
                for entry in tree.entries()
            ]
    found = {"path": os.fspath(path), "format": kind, "files": len(files), "contents": contents}
    keys = "dataset rows columns dtype feature_names other_columns index access least_memory"
    try:
        table = build_table(files, *parse_options(**options))
    except SeveralTablesError as error:
        return found | dict.fromkeys(keys.split()) | {"notes": [str(error)]}
    part = table.parts[0]
    used = {*(table.feature_names or ()), table.index_name}
    named = [name for field in part.source.fields for name in field.names or ()]
    return found | {
        "dataset": part.source.dataset,
        "rows": table.shape[0],
        "columns": table.width,
        "dtype": str(table.dtype),
        "feature_names": table.feature_names,
        "other_columns": [name for name in named if name not in used],
        "index": table.index_name,
        "access": part.source.access(part.fields),
        "least_memory": table.least_memory,
        "notes": table.notes,
    }
