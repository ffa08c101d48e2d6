"""Zarr arrays and groups as trees."""

import base64
import math
import os
import re
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import optional_module, refusing_damage
from pdd_stream.runtime.files import FileStat
from pdd_stream.runtime.paths import Url, absolute, is_folder, join, list_files
from pdd_stream.tables.arrays import WINDOW, Fetch, RowArray
from pdd_stream.tables.readers.lazy_arrays import SlicedArray
from pdd_stream.tables.readers.trees import Node, Tree
from pdd_stream.tables.source import Source


def open_zarr(path: str) -> Tree:
    """Open a folder that holds a Zarr array or group."""
    zarr = optional_module("zarr", "zarr", f"Reading {path}")
    with refusing_damage(path, "check the store and Zarr's settings"), _explaining_errors(path):
        if isinstance(path, Url):
            store = zarr.storage.FsspecStore.from_url(path.full, read_only=True)
        else:
            store = zarr.storage.LocalStore(absolute(path), read_only=True)
        root = ZarrNode(zarr.open(store, mode="r"))
    root.folder = path
    return Tree(root, path, "Zarr")


def _explaining_errors(folder: str | None) -> AbstractContextManager[None]:
    return folder.explaining_errors() if isinstance(folder, Url) else nullcontext()


def open_zarr_object(item: Any, dataset: str | None) -> Source:
    """Open the caller's own array or group."""
    folder = getattr(item.store, "root", None)
    label = os.path.join(folder, item.path).rstrip("/") if folder else "the Zarr store"
    source = Tree(ZarrNode(item), label, "Zarr").open(dataset)
    source.path = source.path if folder else None
    return source


class ZarrNode(Node):
    """A Zarr array or group."""

    # Where the whole store lies, if it lies in a folder.
    folder: str | None

    def __init__(self, item: Any, name: str = "", parent: Node | None = None) -> None:
        super().__init__(item, name, parent)
        self.attrs = item.attrs
        folder = getattr(parent, "folder", None) or getattr(item.store, "root", None)
        self.folder = folder and os.fspath(folder)
        self.axes = getattr(item.metadata, "dimension_names", None) or ()
        # xarray keeps netCDF's fill value as the array's own in format 2, and in base 64 in 3.
        if "_ARRAY_DIMENSIONS" in self.attrs:
            self.axes = self.attrs["_ARRAY_DIMENSIONS"]
            self.fill = item.fill_value if isinstance(item.fill_value, np.number) else None
        elif re.fullmatch("[A-Za-z0-9+/]{11}=", self.get_text("_FillValue")):
            self.fill = np.frombuffer(base64.b64decode(self.get_text("_FillValue")), "<f8")[0]

    def list_children(self) -> dict[str, Any]:
        with _explaining_errors(self.folder):
            return dict(sorted(self.item.members(), key=lambda member: member[0]))

    def open_array(self) -> RowArray:
        return ZarrArray(self.item, self.folder and join(self.folder, self.item.path))


class ZarrArray(SlicedArray):
    """A Zarr array. If it lies in a folder, its chunks are counted and other processes read it."""

    access = "read along its chunks"

    def __init__(self, array: Any, folder: str | None) -> None:
        super().__init__(array, np.dtype(array.dtype))
        chunks, files = _measure_chunks(array)
        # Zarr's threads each keep freed memory of their own, a few chunks' worth.
        size = math.prod(chunks) * self.dtype.itemsize
        self.set_chunks(chunks, copies=4, extra=min(16 * size, 96 * WINDOW))
        self.folder = folder
        self.label = (folder or array.path).rstrip("/") or "the Zarr array"
        if folder is None or not is_folder(folder):
            return
        self.file_stats, self.portable = [FileStat.of(folder)], True
        names = map(os.path.basename, list_files(folder))
        stored = sum(not name.startswith(".") and name != "zarr.json" for name in names)
        # AnnData's flags and codes are often all zero, and Zarr does not store such a chunk.
        if stored < files and not ("encoding-type" in array.attrs and array.ndim == 1):
            self.notes = [
                f"{files - stored:,} of the {files:,} chunks of {self.label} are not stored, "
                f"so they read as the fill value {array.fill_value}."
            ]

    def open(self) -> AbstractContextManager[Fetch]:
        # From another working folder, a relative store would read as fill values.
        if self.file_stats and not os.path.isabs(getattr(self.array.store, "root", os.sep)):
            self.array = open_zarr(self.file_stats[0].path).root.item
        return super().open()

    def fetch(self, start: int, stop: int, *columns: slice) -> np.ndarray:
        with (
            refusing_damage(f"Rows {start} to {stop - 1} of {self.label}"),
            _explaining_errors(self.folder),
        ):
            if columns:
                return np.asarray(self.array[start:stop, *columns])
            band = np.empty((stop - start, *self.shape[1:]), self.dtype)
            # Zarr decodes all that it is asked for at once, so we ask for a column of chunks.
            for chunk_columns in self.iter_chunk_columns():
                band[:, *chunk_columns] = self.array[start:stop, *chunk_columns]
        return band


def _measure_chunks(array: Any) -> tuple[tuple[int, ...], int]:
    """Return the shape of the largest chunk, and the number of files that all chunks would fill."""
    try:
        axes = zip(array.shape, array.shards or array.chunks, strict=True)
        return array.chunks, math.prod(-(-length // step) for length, step in axes)
    except NotImplementedError:  # the chunks differ in size
        largest = tuple(max(sizes, default=1) for sizes in array.read_chunk_sizes)
        return largest, math.prod(map(len, array.write_chunk_sizes))
