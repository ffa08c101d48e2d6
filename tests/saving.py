"""One table saved in every format, each time by the library that owns the format."""

import h5py
import hdf5plugin
import netCDF4
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tables as pytables
import zarr

from pdd_stream.tables import as_table


def frame_of(rows):
    return pd.DataFrame(rows, columns=[f"c{number:02}" for number in range(rows.shape[1])])


def hdf5(path, rows, *, beside=None, **layout):
    with h5py.File(path, "w") as file:
        file.create_dataset("X", data=rows, **layout)
        file.update(beside or {})
    return path


def matlab(path, variables, **layout):
    """Write as MATLAB's -v7.3 does: a user block, reversed axes and a class attribute."""
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            text = isinstance(value, str)
            value = np.array([list(map(ord, value))], np.uint16) if text else np.atleast_2d(value)
            dataset = file.create_dataset(name, data=value.T, **layout)
            dataset.attrs["MATLAB_class"] = np.bytes_("char" if text else "double")
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    return path


def columns(path, rows):
    with h5py.File(path, "w") as file:
        file.create_group("log").update(dict(frame_of(rows).items()))


def records(path, rows):
    with pytables.open_file(path, "w") as file:
        file.create_table("/", "readings", frame_of(rows).to_records(index=False))


def virtual(path, rows):
    layout = h5py.VirtualLayout(rows.shape, rows.dtype)
    for number, (start, stop) in enumerate([(0, 40), (40, len(rows))]):
        part = hdf5(path.with_name(f"source{number}.h5"), rows[start:stop], compression="gzip")
        layout[start:stop] = h5py.VirtualSource(part.name, "X", rows[start:stop].shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("X", layout)


def netcdf(path, rows):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("time", None)
        file.createDimension("sensor", rows.shape[1])
        file.createVariable("X", "f8", ("time", "sensor"), zlib=True)[:] = rows


def annotated(convert):
    return lambda path, rows: pytest.importorskip("anndata").AnnData(convert(rows)).write_h5ad(path)


WRITERS = {
    "contiguous.h5": hdf5,
    "big_endian.h5": lambda path, rows: hdf5(path, rows.astype(">f8")),
    "row_chunks.h5": lambda path, rows: hdf5(path, rows, chunks=(37, rows.shape[1])),
    "column_chunks.h5": lambda path, rows: hdf5(path, rows, chunks=(len(rows), 1)),
    "one_gzip_chunk.h5": lambda path, rows: hdf5(path, rows, chunks=rows.shape, compression="gzip"),
    "zstd.h5": lambda path, rows: hdf5(path, rows, **hdf5plugin.Zstd()),
    "three_axes.h5": lambda path, rows: hdf5(path, rows.reshape(len(rows), 2, -1)),
    "external.h5": lambda path, rows: hdf5(path, rows, external=str(path.with_suffix(".raw"))),
    "columns.h5": columns,
    "records.h5": records,
    "virtual.h5": virtual,
    "flat.mat": lambda path, rows: matlab(path, {"X": rows}),
    "compressed.mat": lambda path, rows: matlab(path, {"X": rows}, compression="gzip"),
    "netcdf.nc": netcdf,
    "pandas_fixed.h5": lambda path, rows: frame_of(rows).to_hdf(path, key="df"),
    "pandas_table.h5": lambda path, rows: frame_of(rows).to_hdf(path, key="df", format="table"),
    "dense.h5ad": annotated(np.asarray),
    "csr.h5ad": annotated(scipy.sparse.csr_matrix),
    "csc.h5ad": annotated(scipy.sparse.csc_matrix),
    "rows.npy": np.save,
    "fortran.npy": lambda path, rows: np.save(path, np.asfortranarray(rows)),
    "array.zarr": lambda path, rows: zarr.create_array(path, data=rows, chunks=(64, 3)),
    "version2.zarr": lambda path, rows: zarr.create_array(path, name="X", data=rows, zarr_format=2),
    "groups.parquet": lambda path, rows: frame_of(rows).to_parquet(path, row_group_size=70),
    "commas.csv": lambda path, rows: frame_of(rows).to_csv(path, index=False),
    "tabs.tsv": lambda path, rows: frame_of(rows).to_csv(path, index=False, sep="\t"),
    "packed.csv.gz": lambda path, rows: frame_of(rows).to_csv(path, index=False),
    "packed.csv.bz2": lambda path, rows: frame_of(rows).to_csv(path, index=False),
    "savetxt.txt": np.savetxt,
}


def saved(folder, name, rows):
    WRITERS[name](folder / name, rows)
    return folder / name


def values_of(table, rows=50):
    return np.concatenate(list(table.iter_chunks(rows)))


def read(table, rows=50, memory=None):
    """Return the values, the usable flags and the index, as the library sees them."""
    table = as_table(table)
    blocks = list(table.blocks(rows, memory))
    usable = [np.ones(len(b.values), bool) if b.usable is None else b.usable for b in blocks]
    index = None if table.index_name is None else np.concatenate([b.index for b in blocks])
    return np.concatenate([b.values for b in blocks]), np.concatenate(usable), index
