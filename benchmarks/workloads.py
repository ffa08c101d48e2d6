"""The tables that the benchmarks run on.

Real data sets come from the folder named by PDD_STREAM_DATA. The synthetic ones give the same
bytes on every run:

normal1, normal2  standard normal rows, as in the paper
cover10           Covertype's Lodgepole Pine rows, resampled with Gaussian jitter
embed128          200 clusters of intrinsic dimension 12 in 128 columns
"""

import gzip
import os
from pathlib import Path

import h5py
import numpy as np

ROOT = Path(__file__).resolve().parent.parent
FASHION = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
BLOCK_ROWS = 250_000


def labelled(name):
    """A real data set's rows, and which of them are normal."""
    if "PDD_STREAM_DATA" not in os.environ:
        raise SystemExit(f"Set PDD_STREAM_DATA to the folder that holds {name}.h5.")
    with h5py.File(Path(os.environ["PDD_STREAM_DATA"]) / f"{name}.h5") as file:
        return file["X"][:], file["y"][:] == file.attrs["normal_class"]


def normal_rows(name):
    rows, normal = labelled(name)
    return rows[normal]


def fashion_mnist(part="train"):
    """The images (n, 784) and classes of the part "train" or "t10k"."""
    images = gzip.decompress((FASHION / f"{part}-images-idx3-ubyte.gz").read_bytes())
    classes = gzip.decompress((FASHION / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 784)
    return pixels, np.frombuffer(classes, np.uint8, offset=8)


def blocks(name, n, seed=0):
    """Yield `n` synthetic float32 rows, a block at a time."""
    rng = np.random.default_rng(seed)
    if name == "cover10":
        real = normal_rows("cover_lodgepole").astype(np.float64)
    if name == "embed128":
        layout = np.random.default_rng(128)
        centres, basis = (
            layout.standard_normal((200, 128)),
            0.15 * layout.standard_normal((12, 128)),
        )
    for start in range(0, n, BLOCK_ROWS):
        size = min(BLOCK_ROWS, n - start)
        if name == "cover10":
            rows = rng.choice(real, size) + 0.05 * real.std(axis=0) * rng.standard_normal(
                (size, 10)
            )
        elif name == "embed128":
            spread = rng.standard_normal((size, 12)) @ basis
            rows = rng.choice(centres, size) + spread + 0.05 * rng.standard_normal((size, 128))
        else:
            rows = rng.standard_normal((size, {"normal1": 1, "normal2": 2}[name]))
        yield rows.astype(np.float32)


def table(name, n, seed=0):
    return np.concatenate(list(blocks(name, n, seed)))


def written(name, n, folder, seed=0):
    """The path of a contiguous HDF5 copy in `folder`, which is written if it is not there yet."""
    path = Path(folder) / f"{name}-{n}-{seed}.h5"
    if not path.exists():
        with h5py.File(path.with_suffix(".partial"), "w") as file:
            for number, block in enumerate(blocks(name, n, seed)):
                data = file.require_dataset("X", (n, block.shape[1]), np.float32)
                data[number * BLOCK_ROWS : number * BLOCK_ROWS + len(block)] = block
        path.with_suffix(".partial").rename(path)
    return path
