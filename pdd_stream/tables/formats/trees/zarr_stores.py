"""Zarr arrays and groups."""

import base64
import math
import os
import re
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from pdd_stream.runtime.disk.stamps import Stamp
from pdd_stream.runtime.errors import InputError, optional_module, refusing_damage
from pdd_stream.tables.arrays.chunks import Fetch
from pdd_stream.tables.arrays.lazy import SlicedArray
from pdd_stream.tables.arrays.rows import WINDOW, RowArray
from pdd_stream.tables.columns.fields import Source
from pdd_stream.tables.formats.trees.hierarchy import Hierarchy
from pdd_stream.tables.formats.trees.nodes import Node


def zarr_folder(path: str) -> Hierarchy:
    zarr = optional_module("zarr", "zarr", f"Reading {path}")
    try:
        root = zarr.open(zarr.storage.LocalStore(path, read_only=True), mode="r")
        return Hierarchy(ZarrNode(root), path, "Zarr")
    except (ValueError, TypeError, KeyError, OSError) as error:
        raise InputError(f"{path} cannot be opened as Zarr ({error}); use a good copy.") from error


def open_node(node: Any, dataset: str | None) -> Source:
    """Open the caller's own array or group."""
    folder = getattr(node.store, "root", None)
    label = os.path.join(folder, node.path).rstrip("/") if folder else "the Zarr store"
    source = Hierarchy(ZarrNode(node), label, "Zarr").open(dataset)
    source.path = source.path if folder else None
    return source


class ZarrNode(Node):
    def __init__(self, held: Any, name: str = "", parent: Node | None = None) -> None:
        super().__init__(held, name, parent)
        self.attrs = held.attrs
        self.axes = getattr(held.metadata, "dimension_names", None) or ()
        # xarray keeps netCDF's fill value as the array's own in format 2, and in base 64 in 3.
        if "_ARRAY_DIMENSIONS" in self.attrs:
            self.axes = self.attrs["_ARRAY_DIMENSIONS"]
            self.fill = held.fill_value if isinstance(held.fill_value, np.number) else None
        elif re.fullmatch("[A-Za-z0-9+/]{11}=", self.text("_FillValue")):
            self.fill = np.frombuffer(base64.b64decode(self.text("_FillValue")), "<f8")[0]

    def children(self) -> dict[str, Any]:
        return dict(sorted(self.held.members(), key=lambda member: member[0]))

    def array(self) -> RowArray:
        return ZarrArray(self.held)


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
        self.stamps, self.portable = [Stamp.of(self.label)], True
        grid = zip(array.shape, array.shards or array.chunks, strict=True)
        chunks = math.prod(-(-length // step) for length, step in grid)
        stored = sum(
            name[0] != "." and name != "zarr.json"
            for _, _, names in os.walk(self.label)
            for name in names
        )
        # AnnData's flags and codes are often all zero, and Zarr does not store such a chunk.
        if stored < chunks and not ("encoding-type" in array.attrs and array.ndim == 1):
            self.notes = [
                f"{chunks - stored:,} of the {chunks:,} chunks of {self.label} are not stored, "
                f"so they read as the fill value {array.fill_value}."
            ]

    def _dtype(self) -> np.dtype:
        return np.dtype(self.array.dtype)

    def open(self) -> AbstractContextManager[Fetch]:
        # From another working folder, a relative store would read as fill values.
        if self.stamps and not os.path.isabs(self.array.store.root):
            self.array = zarr_folder(self.stamps[0].path).root.held
        return super().open()

    def fetch(self, start: int, stop: int, *within: slice) -> np.ndarray:
        with refusing_damage(f"Rows {start} to {stop - 1} of {self.label}"):
            if within:
                return np.asarray(self.array[start:stop, *within])
            band = np.empty((stop - start, *self.shape[1:]), self.dtype)
            # One column of chunks at a time, since Zarr decodes all it is asked for at once.
            for columns in self.columns_of_chunks():
                band[:, *columns] = self.array[start:stop, *columns]
        return band
