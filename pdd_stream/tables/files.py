"""Choosing the reader for a path, by what the file starts with rather than by its name."""

import os
from contextlib import AbstractContextManager, nullcontext

from pdd_stream.runtime.errors import InputError, optional_module
from pdd_stream.tables.formats.hierarchy import Hierarchy
from pdd_stream.tables.formats.npy import open_npy
from pdd_stream.tables.formats.partitions import parquet_files
from pdd_stream.tables.options import Options
from pdd_stream.tables.sources import Source

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")
SIGNATURES = {b"\x93NUMPY": "NumPy", b"PAR1": "Parquet"}
BINARY_SUFFIXES = (".h5", ".hdf5", ".hdf", ".h5ad", ".nc", ".mat", ".npy", ".parquet")
NOT_READ = {
    (b"CDF\x01", b"CDF\x02", b"CDF\x05"): "classic netCDF; convert it with nccopy -k nc4",
    (b"MATLAB 5",): "in an old MATLAB format; save it with the -v7.3 option",
    (b"PK\x03\x04",): "a zip archive, as .xlsx and .npz files are; save the table as CSV or .npy",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): "a pickle, which is never loaded; "
    "save the table as Parquet, HDF5 or .npy",
}


def format_of(path: str) -> str:
    """Return "HDF5", "Zarr", "NumPy", "Parquet" or "CSV"."""
    if os.path.isdir(path):
        if any(os.path.exists(os.path.join(path, name)) for name in ZARR_MARKERS):
            return "Zarr"
        if parquet_files(path):
            return "Parquet"
        pattern = os.path.join(path, "*.h5")
        raise InputError(f"{path} is a folder; name its files, with a pattern such as {pattern}.")
    if not os.path.isfile(path):
        raise InputError(f"{path} is a pipe or a device; save the data to a file first.")
    try:
        with open(path, "rb") as file:
            start, size, offset = file.read(8), os.path.getsize(path), 0
            for signature, name in SIGNATURES.items():
                if start.startswith(signature):
                    return name
            # HDF5 may follow a user block, whose size is a power of two.
            while offset < size:
                file.seek(offset)
                if file.read(8) == HDF5_SIGNATURE:
                    return "HDF5"
                offset = max(512, 2 * offset)
    except OSError as error:
        raise InputError(
            f"{path} cannot be opened ({error.strerror}); check its permissions."
        ) from error
    for signatures, reason in NOT_READ.items():
        if start.startswith(signatures):
            raise InputError(f"{path} is {reason}.")
    if path.lower().endswith(BINARY_SUFFIXES):
        fault = "not in the format that its name suggests" if size else "empty"
        raise InputError(f"{path} is {fault}; use a good copy.")
    return "CSV"


def hierarchy(path: str, kind: str) -> AbstractContextManager[Hierarchy]:
    """Open an HDF5 file or a Zarr folder."""
    if kind == "Zarr":
        from pdd_stream.tables.formats.zarr_stores import zarr_folder

        return nullcontext(zarr_folder(path))
    from pdd_stream.tables.formats.hdf5 import hdf5_file

    return hdf5_file(path)


def open_files(path: str, options: Options) -> list[Source]:
    """Open a file, or each file in a folder of Parquet."""
    if os.path.isdir(path) and format_of(path) == "Parquet":
        return [open_file(one, options, folder=path) for one in parquet_files(path)]
    return [open_file(path, options)]


def open_file(path: str, options: Options, folder: str | None = None) -> Source:
    kind = format_of(path)
    source: Source
    if kind == "NumPy":
        source = open_npy(path)
    elif kind == "Parquet":
        optional_module("pyarrow", "parquet", f"Reading {path}")
        from pdd_stream.tables.formats.parquet import Parquet

        source = Parquet(path, folder)
    elif kind == "CSV":
        for package in ("duckdb", "pyarrow"):
            optional_module(package, "csv", f"Reading {path} as CSV")
        from pdd_stream.tables.formats.csv_files import Csv

        source = Csv(path, options)
    else:
        with hierarchy(path, kind) as tree:
            source = tree.open(options.dataset)
    source.path = path
    return source
