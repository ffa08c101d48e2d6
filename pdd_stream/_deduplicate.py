"""`deduplicate`: drop each row that lies within a distance of an earlier row that was kept.

The rows are decided in order, as many at a time as the budget holds. When their survivors fill the
budget, one pass lets them claim all the later rows that are near them, and they can be forgotten.
A record of each row's owner, on disk if need be, gives the result and its weights.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from pdd_stream.runtime.cache import Arrays
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.files import PathLike
from pdd_stream.runtime.parallel import Threads
from pdd_stream.runtime.parameters import DEFAULT_MEMORY, number_in
from pdd_stream.runtime.plan import Plan
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.runtime.run import Run, blocks_of
from pdd_stream.search.transform import Transform
from pdd_stream.tables import Block, TableReader, no_rows_error
from pdd_stream.tables.ids import factorize
from pdd_stream.training.checks import select_categories
from pdd_stream.training.dependence import hash_rows
from pdd_stream.training.options import Options
from pdd_stream.training.passes import TrainingData, name_rows, usable_rows
from pdd_stream.training.sampling import sample_few_rows
from pdd_stream.training.subsets import (
    Assignment,
    Tally,
    fit_preprocessor,
    open_input,
    weights_of,
    write_output,
)
from pdd_stream.training.survivors import (
    KeyedRows,
    Search,
    Survivors,
    decide_in_order,
    join_by_key,
)

# The rows that are held, and a block that is being read, each get one of so many parts.
HELD_PARTS, BLOCK_PARTS = 1.8, 16
# For each row held, beside its point: its key, position and record, twice, and a search's results.
ROW_BYTES = 200
# Rounding must not part two rows of one direction, whose cosine is 1, even in float32.
COSINE_ROUNDING = 1e-14


def deduplicate(
    data: Any,
    distance: float = 0.0,
    *,
    similarity: float | None = None,
    by: str | int | None = None,
    weights: str | int | None = None,
    output: PathLike | None = None,
    metric: str = "euclidean",
    scale: str | None = None,
    memory: str | float = DEFAULT_MEMORY,
    threads: int | None = None,
    workdir: PathLike | None = None,
    client: Any = None,
    progress: ProgressOption = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Near-duplicate removal: drop each row that is close to an earlier row that was kept.

    The search is exact, so no two kept rows are that close, and every dropped row is that close to
    a kept one. Rows are close only if their categories are equal and they miss the same values.
    Columns that are neither features nor categories, such as times and the index, are not compared.

    The result depends on the order of the rows. Each time that the kept rows fill `memory`, the
    rest of the input is read again, so a budget hundreds of times smaller than they are is slow.

    Parameters
    ----------
    data : Table, or anything that `open_table` takes
        It may be larger than memory, and so may the rows that are kept.
    distance : float, default 0
        A row is dropped if an earlier kept row is at most this far away. At 0 only equal rows are
        dropped. Above 0, text that differs in nearly every row is left out with a warning, as in
        `fit`, because it would keep every row.
    similarity : float, optional
        Instead of `distance`: a row is dropped if its cosine with an earlier kept row is at least
        this.
    by : str or int, optional
        A column, such as a class label, which is not a feature. Only rows with the same value in
        it are compared.
    weights : str or int, optional
        A column that says how many rows each row stands for, which is not a feature. The rows of
        a file without it weigh 1.
    output : path, optional
        A Parquet, CSV or HDF5 file for the kept rows, with every column of the input and also
        `position` and `weight`. It may be one of the inputs, and is replaced whole or not at all.
    metric : str
        "euclidean", "manhattan", "chebyshev", or "angular", also spelt "cosine", whose distance is
        the chord between unit vectors.
    scale : str, optional
        By default `distance` is in your own units. Or "auto", "standard", "robust" or "minmax", as
        in `fit`.
    memory : str or int
        The most that the call adds to the process, beside the result, such as "512MB".
    threads : int, optional
        All available cores by default.
    workdir : path, optional
        A folder for scratch files. It keeps the result for the same call.
    client : dask.distributed.Client, optional
        A cluster whose workers see the input and the workdir. They make the repeated reads.
    progress : bool or callable, optional
        True to report on stderr, or a function that receives each event.

    Returns
    -------
    positions : ndarray of int64
        The kept rows, ascending. Positions count skipped rows too.
    weights : ndarray
        Each kept row's own weight, plus that of the dropped rows to which it is the nearest earlier
        kept row. They add up to the weight of all usable rows, and are whole numbers unless
        `weights` is given.

    Raises
    ------
    InputError
        If a column is unknown, a weight is negative or missing, or both `distance` and
        `similarity` are given.

    Examples
    --------
    >>> import pdd_stream as ps
    >>> positions, weights = ps.deduplicate([[1.0], [1.1], [5.0], [0.9]], distance=0.25)
    >>> positions.tolist(), weights.tolist()
    ([0, 2], [3, 1])
    """
    options, distance = _check_options(distance, similarity, Options(metric=metric, scale=scale))
    with Run(memory, threads, progress, workdir, client) as run:
        table, writer = open_input(data, by, weights, output, options, run)
        rows = TrainingData((table,), run)
        rows.resume("deduplicate", distance, options)
        found = run.step("deduplicate", lambda: _find_survivors(rows, distance, options))
        write_output(writer, found, rows)
    return found["positions"], found["weights"]


def _check_options(distance: Any, similarity: Any, options: Options) -> tuple[Options, float]:
    """Return the options and the distance. A similarity becomes a distance between unit vectors."""
    distance = number_in("distance", distance, "[0, inf)")
    if similarity is None:
        return options, distance
    if distance or options.metric not in ("euclidean", "angular"):
        raise InputError(
            "similarity is a cosine, so it takes no distance or metric; give only one."
        )
    similarity = number_in("similarity", similarity, "[-1, 1]")
    return replace(options, metric="angular"), math.sqrt(2 * (1 - similarity + COSINE_ROUNDING))


def _find_survivors(data: TrainingData, distance: float, options: Options) -> Arrays:
    table, run, reader = data.table, data.run, _make_reader(data, distance, options)
    plan, n_rows = Plan(run.memory, table.width), len(reader.span)
    search = Search(options.point_metric, plan.scratch_bytes)
    # A point is held twice while rows are sorted, and an index has float32 copies of its own.
    itemsize = 4 if reader.transform.keeps_values(table.dtype) else 8
    room = plan.share(HELD_PARTS) // ((2 * itemsize + 8) * table.width + ROW_BYTES)
    block_rows = plan.share(BLOCK_PARTS) // (plan.block_row_bytes + table.id_bytes + ROW_BYTES) + 1

    assignment = Assignment.create(n_rows, run, distance)
    held: list[KeyedRows] = []  # the survivors that later rows have not yet been compared with
    kept, done = [np.empty(0, np.int64)], 0
    with run.progress.phase("comparing rows", n_rows) as reach:
        while done < n_rows:
            span = reader.span[done : done + room - sum(part.size for part in held)]
            held.append(_decide_rows(reader, span, block_rows, held, assignment, search, run))
            kept.append(held[-1].positions)
            done = span.stop
            if done < n_rows:
                held.append(join_by_key(held))
                if held[0].size > room // 2:
                    rest = replace(reader, span=reader.span[done:])
                    shared = (Survivors(held.pop(), search, run.threads), assignment)
                    list(run.scan("comparing later rows", _claim_stripe, rest, block_rows, *shared))
                    del shared
            reach(done)
    held.clear()
    positions = np.concatenate(kept)
    del kept
    if not len(positions):
        raise no_rows_error(table)
    tally = assignment.add_up(Tally.empty(positions, table), run)
    return {"positions": tally.positions, "weights": tally.weights}


@dataclass(frozen=True, eq=False)
class _Reader:
    """Reads a `span` of the table as keys and points.

    A key is a 64-bit hash of what must be equal: the class, the categories, and which values are
    missing. If only equal rows are duplicates it covers the point too, which spares all searches.
    """

    table: TableReader
    transform: Transform
    only_equal: bool
    span: range

    @property
    def row_bytes(self) -> int:
        return self.table.width * self.table.dtype.itemsize

    def read(self, span: range, records: np.ndarray) -> KeyedRows:
        """Return the usable rows of a span. `records` give the owners and take the weights."""
        block = self.table.read(span.start, span.stop, ids=("by", "weights", "categories"))
        records["weight"], rows = weights_of(block), usable_rows(block)
        if block.usable is not None:
            block = block.picked(rows)
        keys, values, missing = _hash_texts(block), block.values, np.isnan(block.values)
        if missing.any():
            factors = np.random.default_rng(0).integers(
                2**64, size=values.shape[1], dtype=np.uint64
            )
            keys += missing @ factors
            # Rows that are compared miss the same values, so those must add no distance or angle.
            centre = self.transform.centre
            values = np.where(missing, 0 if centre is None else centre, values)
        positions = span.start + rows
        points = self.transform.apply(values, name_rows(self.table.describe_row, positions))
        if self.only_equal and points.size:
            keys += hash_rows(points)
        return KeyedRows(
            keys, points, positions, records["distance"][rows], records["position"][rows]
        )


def _make_reader(data: TrainingData, distance: float, options: Options) -> _Reader:
    """Fit the scale and leave out nearly unique text, which takes a pass, where they matter."""
    transform = Transform(options.metric)
    needs_scale = options.scaling and (distance or options.metric == "angular")
    if needs_scale or (distance and data.table.category_names):
        sample = sample_few_rows(data, options)
        data = select_categories(data, sample, keep_periods=True) if distance else data
        transform = fit_preprocessor(data, options, sample).transform
    return _Reader(data.table, transform, not distance, range(data.known_rows or 0))


def _hash_texts(block: Block) -> np.ndarray:
    """Return a hash of each row's class and categories."""
    columns = [] if block.categories is None else list(block.categories.T)
    keys = np.zeros(len(block.values), np.uint64)
    for seed, column in enumerate(columns if block.by is None else [*columns, block.by]):
        names, codes = factorize(column)
        hashes = [xxh3_64_intdigest(name.encode(errors="surrogatepass"), seed) for name in names]
        keys += np.array(hashes, np.uint64)[codes]
    return keys


def _decide_rows(
    reader: _Reader,
    span: range,
    block_rows: int,
    held: list[KeyedRows],
    assignment: Assignment,
    search: Search,
    run: Run,
) -> KeyedRows:
    """Give each row of a span its owner, which for a survivor is itself. Return the survivors."""
    records = assignment.read(span.start, span.stop)
    rows = join_by_key(
        [
            reader.read(part, records[part.start - span.start : part.stop - span.start])
            for part in blocks_of(span, block_rows)
        ]
    )
    run.bytes_read += len(span) * reader.row_bytes
    for earlier in held:
        Survivors(earlier, search, run.threads).claim(rows, run.threads)
    decide_in_order(rows, search, run.threads)
    survives = rows.owners < 0
    records["position"][rows.positions - span.start] = np.where(
        survives, rows.positions, rows.owners
    )
    assignment.write(span.start, records)
    return rows.select(survives)


def _claim_stripe(
    threads: Threads,
    reader: _Reader,
    stripe: range,
    block_rows: int,
    survivors: Survivors,
    assignment: Assignment,
) -> None:
    for span in blocks_of(stripe, block_rows):
        threads.check()
        records = assignment.read(span.start, span.stop)
        rows = reader.read(span, records)
        survivors.claim(rows, threads)
        places = rows.positions - span.start
        if (records["position"][places] != rows.owners).any():
            records["distance"][places], records["position"][places] = rows.distances, rows.owners
            assignment.write(span.start, records)
