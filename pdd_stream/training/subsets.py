"""The steps that `coreset` and `deduplicate` share. Both return a weighted subset of the rows.

First the input is opened and a scale is fitted. In the end each row is assigned to its nearest
chosen row, the weights that those receive are added up, and the rows are written.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from pdd_stream.model.preprocessing import Encoding, Preprocessor
from pdd_stream.runtime.cache import ArrayCache, ArrayFile, Arrays
from pdd_stream.runtime.errors import optional_module
from pdd_stream.runtime.files import PathLike
from pdd_stream.runtime.memory import require_memory
from pdd_stream.runtime.run import Run, blocks_of
from pdd_stream.search.transform import Transform
from pdd_stream.tables import Block, TableReader, as_table
from pdd_stream.tables.cache import materialize
from pdd_stream.training.options import Options
from pdd_stream.training.passes import TrainingData
from pdd_stream.training.sampling import Sample
from pdd_stream.training.scaling import fit_scale, fit_transform
from pdd_stream.training.split import Split

if TYPE_CHECKING:
    from pdd_stream.tables.originals import RowWriter

# A row's distance to the nearest chosen row, that one's position or else -1, and its own weight.
NEAREST = np.dtype([("distance", np.float64), ("position", np.int64), ("weight", np.float64)])
# The share of the budget that these may take before they go to disk.
RESIDENT_SHARE = 0.05
FOLDER, ROWS_AT_ONCE = "assignment", 2**14


def open_input(
    data: Any, by: Any, weights: Any, output: PathLike | None, options: Options, run: Run
) -> tuple[TableReader, "RowWriter | None"]:
    """Return a table that can be read at any row, and the writer of its rows to `output`."""
    table, writer = as_table(data, with_categories=True, by=by, weights=weights), None
    if output is not None:
        optional_module("pyarrow", "parquet", "Writing the chosen rows")
        from pdd_stream.tables.originals import RowWriter

        writer = RowWriter(table, output, partial(run.workdir.folder, "output"))
        require_memory(run.memory, writer.min_memory, "writing these rows")
    return materialize(options.select_rows(table), run), writer


def write_output(writer: "RowWriter | None", found: Arrays, data: TrainingData) -> None:
    """Copy the rows at the `positions` that were found to the output, with their `weights`."""
    if writer is not None:
        with data.run.progress.phase("writing the rows"):
            memory = data.run.memory - data.table.resident_bytes
            writer.write([(found["positions"], found["weights"])], memory)


def weights_of(block: Block) -> np.ndarray:
    """Return the weight of each of a block's rows."""
    return np.ones(len(block.values)) if block.weights is None else block.weights


def fit_preprocessor(data: TrainingData, options: Options, sample: Sample) -> Preprocessor:
    """Fit the scale and the encoding of missing values and categories, as `fit` does."""
    table = data.table
    values, codes = data.split_raw(sample.rows.raw)
    scale_rows = values
    if "weights" in table.id_names:
        # A row counts as often as it stands for, so that a summary has its original's scale.
        totals = np.cumsum(weights_of(data.gather(sample.rows.positions)))
        marks = (np.arange(len(values)) + 0.5) / len(values) * totals[-1]
        scale_rows = values[np.searchsorted(totals, marks)] if totals[-1] else values
    centre, divisor = fit_scale(scale_rows, options.scaling or "standard")
    transform = Transform(options.metric, *((centre, divisor) if options.scaling else ()))
    is_plain = scale_rows is values and not codes.size and not np.isnan(values).any()
    if is_plain and options.scaling in ("standard", "minmax"):
        # These come from a pass over all the rows, unless it meets a column with no values.
        exact = fit_transform(data, options, sample, Split(), None)
        transform = exact if np.isfinite(np.asarray(exact.centre)).all() else transform
    return Preprocessor(table.width, transform, encoding=Encoding.fit(values, codes, centre))


def unassigned(n_rows: int, max_distance: float = np.inf) -> np.ndarray:
    """Return the records of rows that have no chosen row yet."""
    return np.full(n_rows, np.array((max_distance, -1, 0), NEAREST))


@dataclass(frozen=True, eq=False)
class Assignment:
    """A record for every row of a table, in memory or in a scratch file that tasks can share.

    Records only ever improve, so a task that is run twice does no harm.
    """

    records: np.ndarray | ArrayFile
    n_rows: int

    @classmethod
    def create(cls, n_rows: int, run: Run, max_distance: float = np.inf) -> Self:
        size = n_rows * NEAREST.itemsize
        if size <= RESIDENT_SHARE * run.memory and not run.cluster:
            return cls(unassigned(n_rows, max_distance), n_rows)
        cache = ArrayCache(run.workdir.folder(FOLDER, empty=True))
        run.workdir.require_space(size)
        file = cache.reserve("nearest", NEAREST, n_rows)
        for span in blocks_of(range(n_rows), ROWS_AT_ONCE):
            file.write(span.start, unassigned(len(span), max_distance))
        return cls(file, n_rows)

    def read(self, start: int, stop: int) -> np.ndarray:
        if isinstance(self.records, ArrayFile):
            return self.records.read(start, stop)
        return self.records[start:stop].copy()

    def write(self, start: int, records: np.ndarray) -> None:
        if isinstance(self.records, ArrayFile):
            self.records.write(start, records)
        else:
            self.records[start : start + len(records)] = records

    def add_up(self, tally: "Tally", run: Run) -> "Tally":
        """Add all the records to a tally, and delete their file."""
        for span in blocks_of(range(self.n_rows), ROWS_AT_ONCE):
            tally.add(span.start, self.read(span.start, span.stop))
        if isinstance(self.records, ArrayFile):
            run.workdir.keep_only(FOLDER, [])
        return tally


@dataclass
class Tally:
    """The weights that the chosen rows at ascending `positions` have received so far.

    If `firsts` is given, it follows the first row that each has received, for as long as all rows
    are copies of their chosen ones. After that it is None.
    """

    positions: np.ndarray
    weights: np.ndarray
    firsts: np.ndarray | None = None

    @classmethod
    def empty(cls, positions: np.ndarray, table: TableReader, follows_copies: bool = False) -> Self:
        """Start a tally, and sort `positions` in place. Without a column of weights it counts."""
        positions.sort()
        weights = np.zeros(len(positions), np.float64 if "weights" in table.id_names else np.int64)
        return cls(positions, weights, positions.copy() if follows_copies else None)

    def add(self, start: int, records: np.ndarray) -> None:
        rows = np.flatnonzero(records["position"] >= 0)
        owners = np.searchsorted(self.positions, records["position"][rows])
        np.add.at(self.weights, owners, records["weight"][rows].astype(self.weights.dtype))
        if self.firsts is not None and not records["distance"][rows].any():
            np.minimum.at(self.firsts, owners, start + rows)
        else:
            self.firsts = None

    def fork(self) -> Self:
        firsts = None if self.firsts is None else self.positions.copy()
        return replace(self, weights=np.zeros_like(self.weights), firsts=firsts)

    def merge(self, later: Self) -> None:
        self.weights += later.weights
        if self.firsts is not None and later.firsts is not None:
            np.minimum(self.firsts, later.firsts, out=self.firsts)
        else:
            self.firsts = None
