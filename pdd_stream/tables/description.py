"""What a data file holds and how it would be read, as `pdd-stream info` prints it."""

import os
from dataclasses import replace
from typing import Any

from pdd_stream.runtime.paths import as_path, expand
from pdd_stream.tables.opening import as_table
from pdd_stream.tables.readers.files import detect_format, list_tables
from pdd_stream.tables.readers.trees import SeveralTablesError
from pdd_stream.tables.schema import Schema
from pdd_stream.tables.shard import NoFeaturesError, Shard
from pdd_stream.tables.source import Role

# What can be said only once a table has been chosen.
_READING_KEYS = (
    *("dataset", "rows", "columns", "dtype", "feature_names", "other_columns", "index"),
    *("access", "least_memory", "group", "schema"),
)


def describe(path: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
    """Return a JSON-able account of a file or glob, read with the options of `open_table`.

    `contents` lists the tables in an HDF5 file or Zarr group (the first, for a glob). If one
    has to be chosen and none was, `notes` says so and the keys about reading are None.
    """
    files = expand(path)
    kind, contents = detect_format(files[0]), list_tables(files[0])
    found = {"path": str(as_path(path)), "format": kind, "files": len(files), "contents": contents}
    try:
        table = as_table(files, announce=False, **options)
    except NoFeaturesError:  # it may still have categories, which `fit` can use
        table = as_table(files, announce=False, with_categories=True, **options)
    except SeveralTablesError as error:
        return found | dict.fromkeys(_READING_KEYS) | {"notes": [str(error)]}
    shard = table.shards[0]
    used = {*(table.feature_names or ()), *table.id_names.values()}
    named = [name for field in shard.source.fields for name in field.names or ()]
    return found | {
        "dataset": shard.source.dataset,
        "rows": table.shape[0],
        "columns": table.width,
        "dtype": str(table.dtype),
        "feature_names": table.feature_names,
        "other_columns": [name for name in named if name not in used],
        "index": table.index_name,
        "group": table.group_name,
        "schema": _describe_columns(shard),
        "access": shard.source.access(shard.fields),
        "least_memory": table.min_memory,
        "notes": table.notes,
    }


def _describe_columns(shard: Shard) -> list[dict[str, Any]]:
    """List each column's kind and use. Neighbours without names that are alike share an entry."""
    if shard.rows == 0:
        return []
    schema = Schema(shard.source, replace(shard.options, with_categories=True))
    uses = dict.fromkeys(schema.filtered, "filter") | dict.fromkeys(schema.features, "feature")
    uses |= dict.fromkeys(schema.categories, "category, for fit")
    uses |= {pick: role for role, pick in schema.ids.items()}
    as_read = {schema.ids[role]: column for role, column in shard.ids.items()}
    entries: list[dict[str, Any]] = []
    for pick in dict.fromkeys([*schema.numbered, *uses]):
        column, role = as_read.get(pick, pick[0]), schema.role(pick)
        if role in (Role.NUMBER, Role.TEXT) and pick in as_read:
            role = {"M": Role.TIME, "U": Role.TEXT}.get(column.dtype.kind, role)
        stored = "text" if column.dtype.kind == "U" else str(column.dtype)
        stored += ", UTC" if column.utc else ""
        entry = {"kind": str(role), "type": stored, "use": uses.get(pick, "left out")}
        label, last = schema.label(pick), entries[-1] if entries else {}
        if type(label) is type(last.get("column")) is int and last.items() >= entry.items():
            last["count"] += 1
        else:
            entries.append({"column": label, "count": 1, **entry})
    return entries
