"""`compile_kernels`: fill the cache of compiled kernels, by running each verb on small tables."""

import warnings
from pathlib import Path

import numpy as np

from pdd_stream._condense import condense
from pdd_stream._fit import fit
from pdd_stream.kernels.tree import gather
from pdd_stream.runtime.errors import DataWarning, InputError
from pdd_stream.runtime.progress import Progress, ProgressOption


def compile_kernels(progress: ProgressOption = None) -> Path:
    """Compile what the jobs need on this machine, and return the folder that keeps it."""
    if gather.stats.cache_path is None:
        raise InputError("No folder for compiled kernels can be written; set NUMBA_CACHE_DIR.")
    rows = np.random.default_rng(0).standard_normal((2000, 4))
    with Progress(progress).phase("compiling"), warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)
        for verb in (fit, condense):
            verb(rows).predict(rows)
    return Path(gather.stats.cache_path)
