"""`compile_kernels`: fill the cache of compiled kernels before any job needs them.

A kernel is compiled when it is first called, once for each combination of types. So this calls
every kind of search on every layout of rows, and then runs each verb, all on small tables.
"""

import os
import warnings
from functools import partial
from pathlib import Path

import numpy as np

from pdd_stream._condense import condense
from pdd_stream._coreset import coreset
from pdd_stream._deduplicate import deduplicate
from pdd_stream._fit import fit
from pdd_stream.audit.verify import verify
from pdd_stream.kernels.tree import gather
from pdd_stream.runtime.errors import DataWarning, InputError
from pdd_stream.runtime.progress import Progress, ProgressOption
from pdd_stream.search.balls import Balls, all_rows
from pdd_stream.search.index import Index
from pdd_stream.search.radii import count_shells

# Shapes at which rows get boxes, are scanned, and are quantized.
NARROW, MEDIUM, WIDE = (2000, 3), (500, 100), (4000, 100)


def compile_kernels(progress: ProgressOption = None) -> Path:
    """Compile all that jobs need on this machine, and return the folder that keeps it."""
    if gather.stats.cache_path is None:
        raise InputError("No folder for compiled kernels can be written; set NUMBA_CACHE_DIR.")
    dtypes = (np.float32, np.float64)
    steps = [partial(_search, shape, dtype) for shape in (NARROW, MEDIUM, WIDE) for dtype in dtypes]
    steps += [partial(_run_verbs, dtype) for dtype in dtypes]
    with Progress(progress).phase("compiling") as report, warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)
        for number, step in enumerate(steps):
            step()
            report(number + 1)
    return Path(os.environ.get("NUMBA_CACHE_DIR") or Path(gather.stats.cache_path).parent)


def _make_rows(shape: tuple[int, int], dtype: type) -> np.ndarray:
    """Return random rows that vary mostly in a few columns, so that wide ones are rotated."""
    spreads = 0.8 ** np.arange(shape[1])
    return (np.random.default_rng(0).standard_normal(shape) * spreads).astype(dtype)


def _search(shape: tuple[int, int], dtype: type) -> None:
    rows = _make_rows(shape, dtype)
    index, few, zeros = Index(rows), rows[:8], np.zeros(8, np.int64)
    index.expect(10**6)
    index.nearest(rows, 2)
    Balls(few, zeros, 1.0).mark(index, all_rows(len(rows)))
    count_shells(index, few, np.ones((8, 2)), rooms=zeros, exact=zeros > 0)
    index.min_score(np.tile(few, (shape[0], 1)), enough=1.0)


def _run_verbs(dtype: type) -> None:
    rows = _make_rows(NARROW, dtype)
    for options in ({"temporal": True}, {"rolling": 3}, {}):
        model = fit(rows, **options)
        model.predict(rows)
    verify(model, rows)
    verify(condense(rows), rows)
    condense(_make_rows(WIDE, dtype), k=4, theta=2.0)
    # These rows are beyond the budget, and mostly duplicates.
    condense(np.tile(rows, (50, 1)), k=200, theta=2.0, memory="6MB")
    condense(np.tile(rows, (20, 1)), k=200, theta=2.0)
    coreset(rows, 10)
    deduplicate(rows[:100], 0.1)
