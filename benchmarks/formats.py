"""Stream a table ten times the budget in each format, and show the memory and the time it takes.

    python benchmarks/formats.py [--memory 32MB] [--folder DIR] [FORMAT ...]

Each format is read in a process of its own. That process first reads a small file of the same
format, so that imports are not counted, and then reports how far VmHWM rose above its resident
size. Opening the file is counted. Linux only. The exit status is 1 if any format broke the budget.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

from pdd_stream.runtime.memory import MEGABYTE, parse_memory
from pdd_stream.tables import as_table

WIDTH = 16
NAMES = [f"c{number}" for number in range(WIDTH)]
CHUNK_ROWS = 8192


def hdf5(**layout):
    def write(path, rows):
        import h5py

        with h5py.File(path, "w") as file:
            file.create_dataset("X", data=rows, **layout)

    return write


def blosc(path, rows):
    import hdf5plugin

    hdf5(chunks=(CHUNK_ROWS, WIDTH), **hdf5plugin.Blosc())(path, rows)


def records(path, rows):
    hdf5()(path, rows.view([(name, rows.dtype) for name in NAMES])[:, 0])


def columns(path, rows):
    import h5py

    with h5py.File(path, "w") as file:
        for name, column in zip(NAMES, rows.T, strict=True):
            file[name] = column


def virtual(path, rows):
    import h5py

    layout, step = h5py.VirtualLayout(rows.shape, rows.dtype), len(rows) // 8 + 1
    for start in range(0, len(rows), step):
        part = rows[start : start + step]
        hdf5()(f"{path}.{start}", part)
        layout[start : start + len(part)] = h5py.VirtualSource(f"{path}.{start}", "X", part.shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("X", layout)


def matlab(path, rows):
    import h5py

    with h5py.File(path, "w", userblock_size=512) as file:
        variable = file.create_dataset("X", data=rows.T, chunks=(WIDTH, 512))
        variable.attrs["MATLAB_class"] = np.bytes_("double")


def netcdf(path, rows):
    import netCDF4

    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("row", len(rows))
        file.createDimension("column", WIDTH)
        variable = file.createVariable("X", "f8", ("row", "column"), fill_value=-1.0)
        variable.scale_factor = 0.5
        variable[:] = rows


def pandas_store(layout):
    def write(path, rows):
        import pandas as pd

        pd.DataFrame(rows, columns=NAMES).to_hdf(path, key="X", format=layout, index=False)

    return write


def sparse(layout):
    def write(path, rows):
        import anndata
        import h5py
        import scipy.sparse

        with h5py.File(path, "w") as file:
            anndata.io.write_elem(file, "X", getattr(scipy.sparse, f"{layout}_matrix")(rows))

    return write


def npy(path, rows):
    with open(path, "wb") as file:
        np.save(file, rows)


def zarr_array(path, rows):
    import zarr

    zarr.create_array(path, data=rows, chunks=(CHUNK_ROWS, WIDTH))


def arrow_table(rows):
    import pyarrow as pa

    return pa.table(dict(zip(NAMES, rows.T, strict=True)))


def parquet(path, rows):
    import pyarrow.parquet

    pyarrow.parquet.write_table(arrow_table(rows), path)


def csv(path, rows):
    import pyarrow.csv

    pyarrow.csv.write_csv(arrow_table(rows), path)


WRITERS = {
    "hdf5": hdf5(),
    "hdf5-gzip": hdf5(chunks=(CHUNK_ROWS, WIDTH), compression="gzip", compression_opts=1),
    "hdf5-column-chunks": hdf5(chunks=(4 * CHUNK_ROWS, 1)),
    "hdf5-tiny-chunks": hdf5(chunks=(16, WIDTH)),
    "hdf5-blosc": blosc,
    "hdf5-records": records,
    "hdf5-columns": columns,
    "hdf5-virtual": virtual,
    "matlab": matlab,
    "netcdf": netcdf,
    "pandas-fixed": pandas_store("fixed"),
    "pandas-table": pandas_store("table"),
    "anndata-csr": sparse("csr"),
    "anndata-csc": sparse("csc"),
    "npy": npy,
    "zarr": zarr_array,
    "dask": hdf5(),
    "parquet": parquet,
    "csv": csv,
}


def status(key):
    return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def stream(name, path, budget):
    """Read as the library does: a third of the budget, or more if the format needs it."""
    source = path
    if name == "dask":
        import dask.array
        import h5py

        source = dask.array.from_array(h5py.File(path)["X"], chunks=(4 * CHUNK_ROWS, WIDTH))
    table = as_table(source)
    memory = max(budget // 3, table.min_memory)
    blocks = table.blocks(table.block_rows(budget // 32), memory)
    return sum(float(block.values.sum()) for block in blocks), table.min_memory


def measure(name, small, large, budget):
    stream(name, small, budget)
    Path("/proc/self/clear_refs").write_text("5")
    baseline, start = status("VmRSS"), time.perf_counter()
    total, least = stream(name, large, budget)
    seconds = time.perf_counter() - start
    print(json.dumps([status("VmHWM") - baseline, least, seconds, total]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("formats", nargs="*", help=f"any of {', '.join(WRITERS)}")
    parser.add_argument("--memory", default="32MB")
    parser.add_argument("--folder", help="where to write the files")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    budget = parse_memory(arguments.memory)
    if arguments.measure:
        return measure(arguments.formats[0], *arguments.measure, budget)
    warnings.simplefilter("ignore")
    rows = np.random.default_rng(0).random((10 * budget // (8 * WIDTH), WIDTH))
    print(
        f"{len(rows):,} rows, {rows.nbytes / MEGABYTE:.0f}MB as float64; budget {arguments.memory}"
    )
    print(f"{'format':20} {'least MB':>9} {'peak MB':>8} {'MB/s':>6}")
    within = True
    for name in arguments.formats or WRITERS:
        folder = Path(tempfile.mkdtemp(dir=arguments.folder))
        try:
            small, large = str(folder / "small"), str(folder / "large")
            WRITERS[name](small, rows[: 4 * CHUNK_ROWS] if "chunks" in name else rows[:CHUNK_ROWS])
            WRITERS[name](large, rows)
            command = [sys.executable, __file__, name, "--memory", arguments.memory]
            output = subprocess.check_output([*command, "--measure", small, large])
        finally:
            shutil.rmtree(folder)
        peak, least, seconds, total = json.loads(output)
        np.testing.assert_allclose(total, rows.sum(), rtol=1e-9)
        within &= peak <= budget
        speed = rows.nbytes / MEGABYTE / seconds
        print(f"{name:20} {least / MEGABYTE:9.1f} {peak / MEGABYTE:8.1f} {speed:6.0f}", flush=True)
    return 0 if within else 1


if __name__ == "__main__":
    sys.exit(main())
