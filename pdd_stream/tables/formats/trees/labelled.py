"""xarray and AnnData objects, read as their files are."""

import sys
from collections.abc import Mapping
from typing import Any

from pdd_stream.runtime.errors import InputError, listing
from pdd_stream.tables.arrays.lazy import rows_of
from pdd_stream.tables.arrays.rows import RowArray
from pdd_stream.tables.columns.fields import Field, Source, fields_of
from pdd_stream.tables.formats.frames import column_field, open_frame
from pdd_stream.tables.formats.trees.hierarchy import Hierarchy
from pdd_stream.tables.formats.trees.nodes import Node


class _Variable(Node):
    def __init__(self, held: Any, name: str = "", parent: Node | None = None) -> None:
        super().__init__(held, name, parent)
        self.attrs, self.axes = dict(held.attrs), held.dims if parent else ()
        if not parent:
            self.coordinates = set(map(str, held.coords))
        elif {"scale_factor", "add_offset"} & set(held.encoding):
            self.attrs = {}  # xarray has unpacked the values, but not their limits

    def children(self) -> Mapping[str, Any]:
        return {str(name): variable for name, variable in self.held.variables.items()}

    def array(self) -> RowArray:
        return rows_of(self.held.data if self.held.chunks else self.held)

    def column(self) -> list[Field]:
        if self.dtype.kind != "O" or self.held.chunks or len(self.shape) > 1:
            return super().column()
        return [column_field(sys.modules["pandas"].Series(self.held.data), [self.name])]


def open_xarray(data: Any, dataset: str | None) -> Source:
    if hasattr(data, "to_dataset") and not hasattr(data, "data_vars"):
        data = data.to_dataset(name=(dataset := "the values"))
    source = Hierarchy(_Variable(data), "the xarray data set", "xarray").open(dataset)
    source.path = None
    return source


def open_anndata(data: Any, dataset: str | None) -> Source:
    homes = {"layers": data.layers, "obsm": data.obsm, "raw": ["X"] * (data.raw is not None)}
    names = ["X", "obs", *(f"{home}/{key}" for home, keys in homes.items() for key in keys if key)]
    if (name := (dataset or "X").strip("/")) not in names or (name == "X" and data.X is None):
        raise InputError(
            f"The AnnData object has no {name!r}; set dataset to one of {listing(names)}."
        )
    home, _, key = name.rpartition("/")
    owner = data.raw if home == "raw" else data
    held = homes[home][key] if home in ("layers", "obsm") else getattr(owner, key)
    genes = None if home == "obsm" else list(map(str, owner.var_names))
    source = open_frame(data.obs.rename_axis(data.obs.index.name or "_index"))
    if name != "obs":
        for field in source.fields:
            field.side = True
        own = (
            open_frame(held).fields[:-1]
            if hasattr(held, "iloc")
            else fields_of(rows_of(held), genes)
        )
        source.fields = own + source.fields
    source.kind, source.dataset = "AnnData object", name
    return source
