"""`coreset`: rows that stand for all the others, chosen by k-means on samples.

It usually reads the input three times: for the scale, for the candidates and for the weights. A
result too large for one round in `memory` takes more, and `output` may take another. The passes are
in `training.candidates`, and the steps that it shares with `deduplicate` in `training.subsets`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pdd_stream.runtime.cache import Arrays
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.files import PathLike
from pdd_stream.runtime.parameters import DEFAULT_MEMORY
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.runtime.run import Run
from pdd_stream.tables.blocks import check_positions
from pdd_stream.training.candidates import Chooser, list_positions
from pdd_stream.training.checks import select_categories
from pdd_stream.training.options import Options
from pdd_stream.training.passes import SEARCH_BYTES, TrainingData
from pdd_stream.training.quotas import Quotas, Size, check_sizes
from pdd_stream.training.sampling import sample_few_rows
from pdd_stream.training.subsets import (
    Assignment,
    Tally,
    fit_preprocessor,
    open_input,
    write_output,
)

# A class's draws and index take about as much memory as this many rows.
ROWS_PER_CLASS = 16


def coreset(
    data: Any,
    size: float | Mapping[Any, float],
    *,
    by: str | int | None = None,
    weights: str | int | None = None,
    keep: Any = None,
    output: PathLike | None = None,
    metric: str = "euclidean",
    scale: str | None = "auto",
    seed: int = 0,
    memory: str | float = DEFAULT_MEMORY,
    threads: int | None = None,
    workdir: PathLike | None = None,
    client: Any = None,
    progress: ProgressOption = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Coreset selection: choose a few rows that stand for all, each with a weight.

    The choice aims at a low mean squared distance from a row to the nearest chosen one. Text
    columns count as categories and missing values as part of a row, as in `fit`. Rare kinds of
    rows get more than their share of the choice, so statistics and models are biased unless they
    use the weights.

    Parameters
    ----------
    data : Table, or anything that `open_table` takes
        It may be larger than memory.
    size : int, float or dict
        How many rows to choose, or a share below 1 of the usable rows. With `by` it may also be
        {value: count or share}, with an entry for every value. Equal rows are never both chosen,
        so a table with fewer distinct rows gives the first copy of each.
    by : str or int, optional
        A column, such as a class label, which is not a feature. Each value gets its share of
        `size`, by weight, and at least one row. A row stands only for rows of its own value.
    weights : str or int, optional
        A column that says how many rows each row stands for, which is not a feature. The rows of
        a file without it weigh 1, so an earlier `output` can be merged with new rows.
    keep : array of int, optional
        Positions that must be in the result, such as rows already labelled. They count towards
        `size`, and the other rows are chosen where these leave gaps.
    output : path, optional
        A Parquet, CSV or HDF5 file for the chosen rows, with every column of the input and also
        `position` and `weight`. It may be one of the inputs, and is replaced whole or not at all.
    metric : str
        "euclidean", "manhattan", "chebyshev", or "angular", also spelt "cosine".
    scale : str or None
        "auto", "standard", "robust" or "minmax" as in `fit`, or None for your own units.
    seed : int
        The same rows, options, seed and `memory` always give the same coreset.
    memory : str or int
        The most that the call adds to the process, beside the result, such as "512MB".
    threads : int, optional
        All available cores by default.
    workdir : path, optional
        A folder for scratch files. It keeps the sample and the result for the same call.
    client : dask.distributed.Client, optional
        A cluster whose workers see the input and the workdir.
    progress : bool or callable, optional
        True to report on stderr, or a function that receives each event.

    Returns
    -------
    positions : ndarray of int64
        The chosen rows, ascending. Positions count skipped rows too.
    weights : ndarray
        The total weight of the rows to which each is the nearest, itself included. They add up to
        the weight of all usable rows, and are whole numbers unless `weights` is given.

    Raises
    ------
    InputError
        If a column is unknown, a weight is negative or missing, or `size` is less than the number
        of values of `by` or of rows to `keep`.

    Examples
    --------
    >>> import pdd_stream as ps
    >>> positions, weights = ps.coreset([[1.0], [2.0], [3.0], [50.0]], 2)
    >>> positions.tolist(), weights.tolist()
    ([1, 3], [3, 1])
    """
    options = Options(metric=metric, scale=scale, seed=seed)
    kept = np.unique(check_positions([] if keep is None else keep, None))
    sizes = check_sizes(size, by is not None, len(kept))
    with Run(memory, threads, progress, workdir, client) as run:
        table, writer = open_input(data, by, weights, output, options, run)
        rows = TrainingData((table,), run, reserved_bytes=SEARCH_BYTES)
        rows.check_budget()
        rows.resume("coreset", sizes, kept, options)
        found = run.step("coreset", lambda: _choose_rows(rows, sizes, kept, options))
        write_output(writer, found, rows)
    return found["positions"], found["weights"]


def _choose_rows(data: TrainingData, size: Size, kept: np.ndarray, options: Options) -> Arrays:
    # First read: count the classes, and fit the map from rows to points on a sample.
    _check_kept_rows(data, kept)
    sample = sample_few_rows(data, options)
    data = select_categories(data, sample, keep_periods=True)
    preprocessor = fit_preprocessor(data, options, sample)
    data.require_room(len(kept) + ROWS_PER_CLASS * len(sample.counts), preprocessor.dimensions)
    chooser = Chooser(data, preprocessor, options.point_metric, np.random.default_rng(options.seed))

    # Share the size among the classes. The rows to keep count towards it.
    chosen = chooser.read_kept_rows(kept)
    quotas = Quotas(size, sample, {name: len(rows.positions) for name, rows in chosen.items()})

    # Second read: draw typical and remote candidates of each class. k-means chooses among them.
    draws = chooser.draw_first_candidates(sample.rows, quotas)
    del sample
    chosen = chooser.choose(draws, chosen, quotas)

    # Third read: give each row's weight to its nearest chosen row.
    if not quotas.n_left.any():
        return _summarise(chooser.weigh(chosen), kept)

    # But if the budget held too few candidates, that read notes each row's nearest chosen row, and
    # draws new candidates among the rows left far away, round after round.
    assignment = Assignment.create(data.known_rows or 0, data.run)
    positions = list_positions(chosen)
    while draws := chooser.assign_and_draw(chosen, assignment, quotas):
        del chosen
        chosen = chooser.choose(draws, {}, quotas)
        positions = np.concatenate([positions, list_positions(chosen)])
    tally = Tally.empty(positions, data.table, follows_copies=True)
    return _summarise(assignment.add_up(tally, data.run), kept)


def _check_kept_rows(data: TrainingData, kept: np.ndarray) -> None:
    """Refuse ascending positions that are not those of usable rows."""
    check_positions(kept, data.known_rows)
    if len(kept) and not data.table.keeps_every_row:
        for usable in data.usable_positions("checking the rows"):
            kept = kept[~np.isin(kept, usable)]
        if len(kept):
            raise InputError(f"keep names position {kept[0]}, which is filtered or skipped.")


def _summarise(tally: Tally, kept: np.ndarray) -> Arrays:
    """Return the result. If every row is a copy of a chosen one, the first copies are named."""
    if tally.firsts is None:
        return {"positions": tally.positions, "weights": tally.weights}
    positions = np.where(np.isin(tally.positions, kept), tally.positions, tally.firsts)
    order = np.argsort(positions)
    return {"positions": positions[order], "weights": tally.weights[order]}
