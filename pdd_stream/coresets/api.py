"""`coreset`: the user's options in, positions and weights out."""

from typing import Any

import numpy as np

from pdd_stream import __version__
from pdd_stream.coresets.rounds import choose
from pdd_stream.fitting.limits import Limits
from pdd_stream.fitting.source import Passes
from pdd_stream.preparing.census import Census
from pdd_stream.preparing.holdout import NOTHING
from pdd_stream.preparing.requests import FitRequest, Request, checked_size, count_for
from pdd_stream.preparing.scaling import fit_scale
from pdd_stream.runtime.disk.files import PathLike
from pdd_stream.runtime.disk.workdir import Arrays
from pdd_stream.runtime.errors import whole_number
from pdd_stream.runtime.options import DEFAULT_MEMORY
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.runtime.run import Run
from pdd_stream.store.fingerprints import fingerprint
from pdd_stream.store.rows import settle
from pdd_stream.store.transform import Transform, with_directions
from pdd_stream.tables import as_table, no_rows_error


def coreset(
    data: Any,
    size: float,
    *,
    metric: str = "euclidean",
    scale: str | None = None,
    seed: int = 0,
    memory: str | float = DEFAULT_MEMORY,
    threads: int | None = None,
    workdir: PathLike | None = None,
    client: Any = None,
    progress: ProgressOption = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Choose rows that stand for all the others, and return their positions and weights.

    The choice aims at a low mean squared distance from a row to the nearest chosen one. Positions
    ascend, and count skipped rows too. A weight is the number of usable rows to which that row is
    the nearest, itself included, so the weights add up to the usable rows.

    Args:
        data: A Table, or anything that `open_table` takes. It may be larger than memory.
        size: How many rows to choose, or a share below 1 of the usable rows. Equal rows are never
            both chosen, so a table with fewer distinct rows gives the first copy of each.
        metric: "euclidean", "manhattan", "chebyshev", or "angular", also spelt "cosine".
        scale: None for the columns as they are, or "auto", "standard", "robust" or "minmax".
        seed: The same rows, options, seed and `memory` always give the same coreset.
        memory: The most that the call adds to the process, beside the result, such as "512MB".
        threads: All available cores by default.
        workdir: A folder for scratch files. It keeps the sample and the result for the same call.
        client: A dask.distributed Client whose workers see the input and the workdir.
        progress: True to report on stderr, or a function that receives each event.
    """
    size, seed = checked_size("size", size), whole_number("seed", seed, 0)
    request = Request(metric=metric, scale=scale)
    with Run(memory, threads, progress, workdir, client) as run:
        table = with_directions(as_table(data), request.outline)
        limits = Limits.of(table, FitRequest(), run.memory)
        table = settle(table, run)
        if run.workdir.kept:
            run.resume(__version__, "coreset", fingerprint(table), size, seed, request)

        def chosen() -> Arrays:
            census, transform = Census.of(table, run), request.outline
            if not census.size:
                raise no_rows_error(table)
            if request.scaling:
                fitted = fit_scale(census, NOTHING.ranges, request.scaling, seed)
                transform = Transform(request.metric, *fitted)
            source, count = Passes((table,), None, limits, run), count_for(size, census.size)
            return choose(source, transform, min(count, census.size), seed)

        found = run.step("coreset", chosen)
    return found["positions"], found["weights"]
