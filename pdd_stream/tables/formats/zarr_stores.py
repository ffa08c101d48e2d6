"""Zarr arrays and groups."""

import math
import os
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import InputError, optional_module
from pdd_stream.tables.arrays import WINDOW, RowArray
from pdd_stream.tables.formats.hierarchy import Hierarchy
from pdd_stream.tables.formats.lazy import SlicedArray
from pdd_stream.tables.sources import Source
from pdd_stream.tables.stamps import Stamp


def zarr_folder(path: str) -> Hierarchy:
    zarr = optional_module("zarr", "zarr", f"Reading {path}")
    try:
        return Zarr(zarr.open(zarr.storage.LocalStore(path, read_only=True), mode="r"), path)
    except (ValueError, TypeError, KeyError, OSError) as error:
        raise InputError(f"{path} cannot be opened as Zarr ({error}); use a good copy.") from error


def open_node(node: Any, dataset: str | None) -> Source:
    """Open the caller's own array or group."""
    folder = getattr(node.store, "root", None)
    tree = Zarr(node, os.path.join(folder, node.path).rstrip("/") if folder else "the Zarr store")
    source = tree.open(None if tree.is_array(node) else dataset)
    source.path = source.path if folder else None
    return source


class Zarr(Hierarchy):
    kind = "Zarr"

    def is_array(self, node: Any) -> bool:
        return hasattr(node, "shape")

    def open(self, dataset: str | None) -> Source:
        return super().open(None if self.is_array(self.root) else dataset)

    def children(self, group: Any) -> dict[str, Any]:
        return dict(sorted(group.members(), key=lambda member: member[0]))

    def array(self, node: Any, transposed: bool | None = None) -> RowArray:
        return ZarrArray(node)

    def is_coordinate(self, name: str, node: Any) -> bool:
        if not self.is_array(node):
            return False
        axes = getattr(node.metadata, "dimension_names", None)
        return name in (axes or node.attrs.get("_ARRAY_DIMENSIONS", ()))

    def default_fill(self, node: Any) -> Any:
        # In format 2, xarray keeps netCDF's fill value as the array's own.
        fill = node.fill_value if "_ARRAY_DIMENSIONS" in node.attrs else None
        return fill if isinstance(fill, np.number) else None


class ZarrArray(SlicedArray):
    access = "read along its chunks"

    def __init__(self, array: Any) -> None:
        super().__init__(array)
        # Zarr's threads each keep freed memory of their own, a few chunks' worth.
        size = math.prod(array.chunks) * self.dtype.itemsize
        self.set_chunks(array.chunks, 4, extra=min(16 * size, 96 * WINDOW))
        folder = getattr(array.store, "root", None)
        self.label = os.path.join(folder or "", array.path).rstrip("/") or "the Zarr array"
        if folder is None or not os.path.isdir(self.label):
            return
        self.stamps = [Stamp.of(self.label)]
        grid = zip(array.shape, array.shards or array.chunks, strict=True)
        chunks = math.prod(-(-length // step) for length, step in grid)
        stored = sum(
            name[0] != "." and name != "zarr.json"
            for _, _, names in os.walk(self.label)
            for name in names
        )
        if stored < chunks:
            self.notes = [
                f"{chunks - stored:,} of the {chunks:,} chunks of {self.label} are not stored, "
                f"so they read as the fill value {array.fill_value}."
            ]

    def _dtype(self) -> np.dtype:
        return np.dtype(self.array.dtype)

    def fetch(self, start: int, stop: int, *within: slice) -> np.ndarray:
        try:
            if within:
                return np.asarray(self.array[start:stop, *within])
            band = np.empty((stop - start, *self.shape[1:]), self.dtype)
            # One column of chunks at a time, since Zarr decodes all it is asked for at once.
            for columns in self.columns_of_chunks():
                band[:, *columns] = self.array[start:stop, *columns]
        except Exception as error:  # each codec has errors of its own
            if isinstance(error, MemoryError):
                raise
            raise InputError(
                f"Rows {start} to {stop - 1} of {self.label} cannot be read ({error}); "
                "use a good copy."
            ) from error
        return band
