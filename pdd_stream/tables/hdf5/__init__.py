"""HDF5 files as their producers write them."""

from typing import Any

import h5py

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.hdf5.datasets import array_of, opened
from pdd_stream.tables.options import Options, listing
from pdd_stream.tables.sources import Source, as_text, fields_of


def open_hdf5(path: str, options: Options) -> Source:
    with opened(path) as file:
        source = open_node(file, options, keep_open=False)
    source.path = path
    return source


def open_node(node: Any, options: Options, keep_open: bool = True) -> Source:
    path = node.file.filename
    if isinstance(node, h5py.Group):
        found: list[str] = []
        node.visititems(lambda name, one: found.append(name) if hasattr(one, "ndim") else None)
        found = [name for name in found if node[name].ndim > 1] or found
        name = options.dataset or (found[0] if len(found) == 1 else None)
        if name is None or name not in node:
            raise InputError(f"Name the data set to read from {path}: one of {listing(found)}.")
        node = node[name]
    array = array_of(node, False, keep_open)
    names = node.attrs.get("feature_names", node.file.attrs.get("feature_names"))
    fields = fields_of(array)
    if names is not None and len(names) == fields[0].width:
        fields[0].names = as_text(names).tolist()
    for name, one in node.parent.items():
        if getattr(one, "shape", None) == node.shape[:1] and one != node:
            for field in fields_of(array_of(one, False, keep_open), [name]):
                field.side = True
                fields.append(field)
    source = Source("HDF5", fields, len(node))
    source.path, source.dataset = path, node.name
    return source
