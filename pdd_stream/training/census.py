"""The first steps of `coreset` and `deduplicate`: open the input, count its classes, fit a scale.

A *class* is a value of the `by` column. Without one, all rows are of a single class.
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from pdd_stream.model.preprocessing import Encoding, Preprocessor, group_rows
from pdd_stream.runtime.cache import Arrays
from pdd_stream.runtime.errors import InputError, optional_module
from pdd_stream.runtime.files import PathLike
from pdd_stream.runtime.memory import require_memory
from pdd_stream.runtime.parallel import Threads
from pdd_stream.runtime.run import Run
from pdd_stream.search.transform import Transform, skip_zero_rows
from pdd_stream.tables import Block, TableReader, as_table, no_rows_error
from pdd_stream.tables.cache import materialize
from pdd_stream.tables.ids import factorize, pack_ids, unpack_ids
from pdd_stream.training.options import Options
from pdd_stream.training.passes import TrainingData, usable_rows
from pdd_stream.training.sampling import UNGROUPED, Sample
from pdd_stream.training.scaling import fit_scale, fit_transform
from pdd_stream.training.split import Split

if TYPE_CHECKING:
    from pdd_stream.tables.originals import RowWriter

SAMPLE_ROWS = 20_000
# A long table with nothing to count is sampled from so many short runs of rows, to save a pass.
MIN_ROWS_TO_SKIM, SKIMMED_RUNS, RUN_ROWS = 2**22, 2500, 8


def open_input(
    data: Any, by: Any, weights: Any, output: PathLike | None, options: Options, run: Run
) -> tuple[TableReader, "RowWriter | None"]:
    """Return a table that can be read at any row, and the writer of its rows to `output`."""
    table, writer = as_table(data, with_categories=True, by=by, weights=weights), None
    if options.metric == "angular" and not table.width:
        raise InputError("The angular metric needs numeric columns; choose the euclidean one.")
    if output is not None:
        optional_module("pyarrow", "parquet", "Writing the chosen rows")
        from pdd_stream.tables.originals import RowWriter

        writer = RowWriter(table, output, partial(run.workdir.folder, "output"))
        require_memory(run.memory, writer.min_memory, "writing these rows")
    return materialize(skip_zero_rows(table, options.unfitted_transform), run), writer


def weights_of(block: Block) -> np.ndarray:
    """Return the weight of each of a block's rows."""
    return np.ones(len(block.values)) if block.weights is None else block.weights


def weight_type(table: TableReader) -> type:
    """Return the type of the weights of a result. Without a column of weights they are counts."""
    return np.float64 if "weights" in table.id_names else np.int64


@dataclass(frozen=True, eq=False)
class Classes:
    """The name of each class, with the number and the total weight of its usable rows."""

    names: list[str]
    rows: np.ndarray
    weights: np.ndarray

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.names)}

    def split(self, block: Block, rows: np.ndarray) -> list[tuple[int, Any]]:
        """Return each class among some rows of a block, with the places in `rows` that have it."""
        if block.by is None:
            return [(0, slice(None))] if len(rows) else []
        names, codes = factorize(block.by[rows])
        return [(self.numbers[names[code]], places) for code, places in group_rows(codes)]


def take_census(
    data: TrainingData, options: Options, required: np.ndarray | None = None
) -> tuple[Sample, Classes]:
    """Sample the rows and count the classes. The ascending `required` positions must be usable."""
    table, sample = data.table, Sample.empty(data, options, SAMPLE_ROWS)

    def count() -> Arrays:
        census = _Census(sample.fork(), np.empty(0, np.int64) if required is None else required)
        has_only_numbers = not (table.category_names or {"by", "weights"} & set(table.id_names))
        if (
            has_only_numbers
            and table.keeps_every_row
            and (table.known_rows or 0) >= MIN_ROWS_TO_SKIM
        ):
            census.skim(table, data.run.threads)
        else:
            data.reduce(census, "sampling the rows")
        census.sample.trim()
        names = sorted(census.rows)
        sums = [[census.rows[name], census.weights[name]] for name in names]
        packed = {f"class {key}": part for key, part in pack_ids(np.array(names, object)).items()}
        return census.sample.to_arrays() | packed | {"class sums": np.array(sums)}

    saved = data.run.step("sample", count)
    sample.restore(saved)
    if not sample.total:
        raise no_rows_error(table)
    names = unpack_ids({key: saved[f"class {key}"] for key in ("type", "data")}).tolist()
    rows, weights = saved["class sums"].T
    return sample, Classes(names, rows.astype(np.int64), weights)


def fit_preprocessor(data: TrainingData, options: Options, sample: Sample) -> Preprocessor:
    """Fit the scale and the encoding of missing values and categories, as `fit` does."""
    table = data.table
    values, codes = np.hsplit(sample.rows.raw, [table.width])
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


@dataclass
class _Census:
    sample: Sample
    required: np.ndarray
    rows: Counter[str] = field(default_factory=Counter)
    weights: Counter[str] = field(default_factory=Counter)

    def add(self, block: Block, raw: np.ndarray, threads: Threads) -> None:
        # Without times, no category is left out for naming a period, such as a batch.
        self.sample.add(block._replace(index=None, group=None), raw, threads)
        rows = usable_rows(block)
        low, high = np.searchsorted(self.required, [block.start, block.start + len(raw)])
        if block.usable is not None:
            for position in np.setdiff1d(self.required[low:high], block.start + rows):
                raise InputError(f"keep names position {position}, which is filtered or skipped.")
        names, codes = [UNGROUPED], np.zeros(len(rows), np.intp)
        if block.by is not None:
            names, codes = factorize(block.by[rows])
        for sums, amounts in ((self.rows, None), (self.weights, weights_of(block)[rows])):
            sums.update(dict(zip(names, np.bincount(codes, amounts).tolist(), strict=False)))

    def fork(self) -> Self:
        return type(self)(self.sample.fork(), self.required)

    def merge(self, later: Self) -> None:
        self.sample.merge(later.sample)
        self.rows.update(later.rows)
        self.weights.update(later.weights)

    def skim(self, table: TableReader, threads: Threads) -> None:
        """Sample a table of plain numbers, all usable, without reading most of it."""
        n_rows, rng = table.known_rows or 0, np.random.default_rng(self.sample.seed)
        for start in np.unique(rng.integers(n_rows // RUN_ROWS, size=SKIMMED_RUNS)) * RUN_ROWS:
            block = table.read(int(start), int(start) + RUN_ROWS, ids=())
            self.sample.add(block, block.values, threads)
        self.sample.counts[UNGROUPED] = self.rows[UNGROUPED] = self.weights[UNGROUPED] = n_rows
