"""Choosing the reader for a path, by what the file starts with rather than by its name."""

import os
import re
import zipfile
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import IO, Any

from pdd_stream.runtime.errors import InputError, listing, optional_module, refusing_damage
from pdd_stream.runtime.files import FileStat
from pdd_stream.runtime.paths import Url, absolute, exists, is_folder, join, list_files, open_binary
from pdd_stream.tables.readers.array_files import LISTERS, open_npy
from pdd_stream.tables.readers.parquet_folders import list_parquet_files
from pdd_stream.tables.readers.trees import Node, SeveralTablesError, Tree
from pdd_stream.tables.source import Source
from pdd_stream.tables.spec import ReadSpec

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")
# The formats that hold named arrays, among which `dataset` chooses.
_TREE_FORMATS = ("HDF5", "Zarr", *LISTERS)
SIGNATURES = {
    rb"\x93NUMPY": "NumPy",
    rb"PAR1": "Parquet",
    rb"MATLAB 5": "MATLAB",
    rb"PK\x03\x04": "zip",
    rb"(?s).{4}\0{4}\{": "safetensors",
}
BINARY_SUFFIXES = (".h5", ".hdf5", ".hdf", ".h5ad", ".nc", ".mat", ".npy", ".npz", ".parquet")
# Matched against the start of a file, and the names in a zip archive.
NOT_READ = {
    rb"CDF[\x01\x02\x05]": "classic netCDF, which nccopy -k nc4 converts",
    rb"\x80[\x02-\x05]|\S*/data\.pkl$": "a pickle, which is never loaded",
    rb"\xd0\xcf\x11\xe0|(mimetype|xl/workbook\.bin)$": "a spreadsheet other than .xlsx",
    rb"indptr\.npy$|row\.npy$": "a sparse matrix, which scipy.sparse.load_npz loads",
    rb"ARROW1": "an Arrow or Feather file",
    rb"ORC[\0-\x1f]|Obj\x01": "an ORC or Avro file",
    rb"<stata_dta>|[q-s][\x01\x02]\x01|\$FL[23]@|\0{12}\xc2\xea": "a Stata, SPSS or SAS file",
    rb"\x89PNG|\xff\xd8\xff|%PDF-": "a picture or a PDF",
    rb"version https://git-lfs": "a Git LFS pointer, whose data git lfs pull fetches",
    rb"SQLite format": "an SQLite database",
    rb"\xfd7zXZ|7z\xbc\xaf|Rar!|\x1f\x9d": "an xz, 7z, rar or .Z archive",
    rb"(?i)(\s|%[^\n]*\n)*@relation\s": "ARFF, read only if skip_rows passes its @ lines",
    rb'\s*(\{\s*"|\[\s*[\[{])': "JSON",
    rb"(?i)\s*<(\?xml|!doctype|html)": "XML or HTML",
}


def open_files(path: str, options: ReadSpec) -> list[Source]:
    """Open a file, or each file in a folder of Parquet."""
    kind = detect_format(path)
    if kind == "Parquet":
        optional_module("pyarrow", "parquet", f"Reading {path}")
        from pdd_stream.tables.readers.parquet import ParquetSource

        if is_folder(path):
            return [ParquetSource(file, path) for file in list_parquet_files(path)]
        return [ParquetSource(path)]
    if kind == "NumPy":
        source = open_npy(path)
    elif kind in _TREE_FORMATS:
        with _open_tree(path, kind) as tree:
            source = tree.open(options.dataset)
    else:
        stat = FileStat.of(path)
        source = _open_text(path, kind, options)
        source.file_stats = [stat]
    source.path = path
    return [source]


def list_tables(path: str) -> list[dict[str, Any]]:
    """Return the name, kind and shape of each table in a file of named arrays, or else nothing."""
    kind = detect_format(path)
    if kind not in _TREE_FORMATS:
        return []
    with _open_tree(path, kind) as tree:
        return [
            {"name": table.name, "kind": table.kind, "shape": list(map(int, table.shape))}
            for table in tree.list_tables()
        ]


def _open_tree(path: str, kind: str) -> AbstractContextManager[Tree]:
    """Open a file or folder in one of the `_TREE_FORMATS`."""
    if kind in LISTERS:
        return nullcontext(Tree(Node(LISTERS[kind](path)), path, kind))
    if kind == "Zarr":
        from pdd_stream.tables.readers.zarr_stores import open_zarr

        return nullcontext(open_zarr(path))
    from pdd_stream.tables.readers.hdf5 import open_hdf5

    return open_hdf5(path)


def detect_format(path: str) -> str:
    """Return the name of a file's or folder's format. A file that is nothing else is "CSV"."""
    if is_folder(path):
        if any(exists(join(path, name)) for name in ZARR_MARKERS):
            return "Zarr"
        if list_parquet_files(path):
            return "Parquet"
        suffix = os.path.splitext(max(list_files(path), default=""))[1] or ".h5"
        pattern = join(path, f"*{suffix}")
        raise InputError(f"{path} is a folder; name its files, with a pattern such as {pattern}.")
    if not (isinstance(path, Url) or os.path.isfile(path)):
        raise InputError(f"{path} is a pipe or a device; save the data to a file first.")
    with refusing_damage(path, "check its permissions"), open_binary(path) as file:
        kind = _match_signature(file)
    if kind != "zip":
        return kind
    names = _list_zip(path)
    _refuse_other_formats(path, [os.fsencode(name) for name in names])
    if "xl/workbook.xml" in names:
        return "Excel"
    return "npz" if all(name.endswith(".npy") for name in names) else "zipped CSV"


def _match_signature(file: IO[bytes]) -> str:
    start = file.read(9)
    for signature, kind in SIGNATURES.items():
        if re.match(signature, start):
            return kind
    # HDF5 may follow a user block, whose size is a power of two.
    offset, size = 0, file.seek(0, os.SEEK_END)
    while offset < size:
        file.seek(offset)
        if file.read(8) == HDF5_SIGNATURE:
            return "HDF5"
        offset = max(512, 2 * offset)
    return "CSV"


def _list_zip(path: str) -> list[str]:
    """Return the files in an archive, less the hidden ones."""
    with refusing_damage(path, "save the table as CSV"), open_binary(path) as file:
        names = zipfile.ZipFile(file).namelist()
    return [name for name in names if not re.search(r"/$|(^|/)\.[^./]", name)]


def _refuse_other_formats(path: str, starts: list[bytes]) -> None:
    for signature, what in NOT_READ.items():
        if any(re.match(signature, start) for start in starts):
            raise InputError(f"{path} is {what}; save the table as CSV, Parquet, HDF5 or .npy.")


def _open_text(path: str, kind: str, options: ReadSpec) -> Source:
    member = None
    if kind == "zipped CSV":
        names = _list_zip(path)
        member = names[0] if len(names) == 1 else options.dataset
        if member not in names:
            raise SeveralTablesError(
                f"{path} holds several files; set dataset to one of {listing(names)}."
            )
    guessed = options.skip_rows is None and options.header is None
    if kind == "CSV":
        with open_binary(path) as file:
            start = file.read(1 << 16)
        _refuse_other_formats(path, [start] if guessed else [])
        if path.lower().endswith(BINARY_SUFFIXES):
            fault = "not in the format that its name suggests" if start else "empty"
            raise InputError(f"{path} is {fault}; use a good copy.")
    optional_module("pyarrow", "csv", f"Reading {path} as {kind}")
    from pdd_stream.tables.readers import csv, csv_parsing, excel

    if kind == "Excel":
        return excel.open_sheet(path, options)
    text = partial(csv_parsing.read_text, absolute(path), member, options.encoding or "UTF-8")
    if guessed:  # again, since it may have been compressed
        top = next(text(csv_parsing.BLOCK, csv_parsing.MAX_LINE), "")
        _refuse_other_formats(path, [top.encode()])
    return csv.CsvSource(path, options, text)
