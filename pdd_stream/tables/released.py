"""Tables inside the pickles of version 0.1.0, where NNDD kept a large table's description.

Those pickles name modules that have since moved, so each is kept as a module of old names.
"""

import sys
from functools import partial
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

import numpy as np

from pdd_stream.tables.columns.fields import Field
from pdd_stream.tables.formats.files import open_files
from pdd_stream.tables.options import Options
from pdd_stream.tables.schema.lookup import ColumnFinder
from pdd_stream.tables.shards import Shard

_RETIRED = "tables.released:Retired"
# For each old module, its old names and where each is now: a module, or "module:new name".
_MOVED = {
    "parts": {"Part": _RETIRED},
    "stamps": {"Stamp": "runtime.disk.stamps"},
    "sources": dict.fromkeys(("Source", "_Member", "as_text"), "tables.columns.fields")
    | {"Field": "tables.released:OldField"},
    "formats.arrow": {"_to_numpy": "tables.formats.columnar.arrow"},
    "formats.csv_cells": dict.fromkeys(("Kind", "numbers", "_text", "_whole_numbers"), _RETIRED),
    "formats.csv_files": {"Csv": _RETIRED},
    "formats.csv_layout": {"CsvLayout": _RETIRED},
    "formats.hdf5_arrays": {"DatasetArray": "tables.formats.trees.hdf5_arrays"},
    "formats.lazy": dict.fromkeys(("SlicedArray", "DaskArray"), "tables.arrays.lazy"),
    "formats.packing": dict.fromkeys(("_Unpacking", "Categories"), "tables.columns.packing"),
    "formats.pandas_stores": {"_Columns": "tables.formats.trees.pandas_stores:_BlockSlice"},
    "formats.parquet": {"Parquet": _RETIRED},
    "formats.sparse": {"SparseArray": "tables.arrays.sparse"},
    "formats.zarr_stores": {"ZarrArray": "tables.formats.trees.zarr_stores"},
}


class Retired:
    """Holds the attributes of an object that is made afresh."""

    def __new__(cls, *_: object) -> "Retired":
        return object.__new__(cls)


class OldField(Field):
    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        Field.__init__(self, **{name: one for name, one in state[1].items() if name != "label"})


def _moved(homes: dict[str, str], name: str) -> Any:
    if name not in homes:
        raise AttributeError(name)
    module, _, renamed = homes[name].partition(":")
    return resolve_name(f"pdd_stream.{module}:{renamed or name}")


for _name, _homes in _MOVED.items():
    _module = sys.modules[f"pdd_stream.tables.{_name}"] = ModuleType(f"pdd_stream.tables.{_name}")
    vars(_module)["__getattr__"] = partial(_moved, _homes)


def shards_again(state: dict[str, Any]) -> tuple[list[Shard], Options]:
    """Return today's shards for a pickled table: the same features of the same rows."""
    kept = ("dataset", "where", "missing", "decimal", "header")
    given = {name: getattr(state["options"], name) for name in kept}
    shards = []
    for old in state["parts"]:
        columns = old.names
        if not columns or len(set(columns)) < len(columns):
            places = ColumnFinder(old.source).places
            columns = [
                places[field, at]
                for field, within in old.runs
                for at in np.arange(field.width)[within].tolist()
            ]
        options = Options(columns=tuple(columns), **given)
        # Arrays describe themselves, whereas the readers of streams are made afresh.
        source = old.source if old.arrays else open_files(old.source.stamps[0].path, options)[0]
        shards.append(Shard(source, options))
    return shards, Options(**given)
