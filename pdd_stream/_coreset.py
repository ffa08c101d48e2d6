"""`coreset`: rows that stand for all the others, chosen by k-means on samples.

A first read counts the classes and fits the scale. A second draws candidates, among which k-means
chooses. A third gives each row to its nearest chosen row, which yields the weights, and a last one
copies the chosen rows to the output. If the budget cannot hold the candidates for all the rows to
choose, the third read also draws new ones among the rows left far away, and is repeated.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pdd_stream import __version__
from pdd_stream.model.history import RawFeatureReader
from pdd_stream.model.preprocessing import Preprocessor
from pdd_stream.runtime.cache import Arrays
from pdd_stream.runtime.defaults import DEFAULT_MEMORY
from pdd_stream.runtime.files import PathLike
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.runtime.run import Run
from pdd_stream.search.index import Index
from pdd_stream.tables.blocks import check_positions
from pdd_stream.tables.cache import fingerprint
from pdd_stream.training import kmeans
from pdd_stream.training.assignment import Assignment, Tally
from pdd_stream.training.blend import name_rows
from pdd_stream.training.candidates import Candidates, Chosen, CoresetPass, Draw
from pdd_stream.training.census import (
    Classes,
    fit_preprocessor,
    open_input,
    take_census,
    weight_type,
)
from pdd_stream.training.checks import select_categories
from pdd_stream.training.options import Options
from pdd_stream.training.passes import SEARCH_BYTES, TrainingData
from pdd_stream.training.quotas import Quotas, Size, check_sizes
from pdd_stream.training.sampling import Rows

MIN_CANDIDATES, CANDIDATES_PER_PICK = 20_000, 20
# A uniform sample misses small, remote groups of rows. So this share of the first candidates is
# drawn from the rows that lie far from a few rough centres: one for each so many picks.
REMOTE_SHARE, PICKS_PER_CENTRE, MAX_CENTRES = 0.125, 16, 1000
# Each round is a pass. A round's rows are better chosen from more candidates each, but to keep to
# about this many rounds, they make do with fewer.
ROUNDS, ENOUGH_PER_PICK, MIN_PER_PICK = 16, 3, 2
# A classifier learns little from the fringes of a class. So within one, a row is favoured for its
# distance only beyond this many times the usual. That is worth a point of accuracy on real tables.
FOR_CLASSES = kmeans.MedoidMethod(iterations=10, near=15)
# Weighted rows are mostly summaries, and the faults of each merge add up, so they get more care.
MERGE_SEEDS_PER_PICK = 2
# Tasks hold candidates of their own, so there is room for fewer than for the rows of a sample.
CANDIDATES_SHARE = 2 / 3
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
        check_positions(kept, table.known_rows)
        if run.workdir.kept:
            run.resume(__version__, "coreset", fingerprint(table), sizes, kept, options)
        found = run.step("coreset", lambda: _choose_in_rounds(rows, sizes, kept, options))
        if writer is not None:
            with run.progress.phase("writing the rows"):
                writer.write(
                    [(found["positions"], found["weights"])], run.memory - table.resident_bytes
                )
    return found["positions"], found["weights"]


def _choose_in_rounds(data: TrainingData, size: Size, kept: np.ndarray, options: Options) -> Arrays:
    # First read: the classes, and a sample on which the map from rows to points is fitted.
    sample, classes = take_census(data, options, kept)
    data = select_categories(data, sample)
    preprocessor = fit_preprocessor(data, options, sample)
    data.require_room(len(kept) + ROWS_PER_CLASS * len(classes.names), preprocessor.dimensions)
    # Under the angular metric, points have unit length already.
    metric = "euclidean" if options.metric == "angular" else options.metric
    chooser = _Chooser(data, classes, preprocessor, metric, np.random.default_rng(options.seed))
    chosen = chooser.read_kept_rows(kept)
    n_chosen = _count_by_class(chosen, classes)
    quotas = Quotas.of(size, classes, n_chosen)
    n_left = quotas.share_out() - n_chosen

    # Second read: typical and remote candidates of each class.
    draws = chooser.draw_first_candidates(sample.rows, n_left)
    del sample
    per_round = max(chooser.room // ENOUGH_PER_PICK, -(-n_left.sum() // ROUNDS))
    per_round = min(per_round, chooser.room // MIN_PER_PICK)

    positions, assignment = np.empty(0, np.int64), None
    while True:
        # Rounds are of one size, so that none is left with a few rows to choose.
        n_rounds = -(-n_left.sum() // per_round)
        with data.run.progress.phase("choosing rows"):
            for number in list(draws):
                candidates = draws.pop(number).finish()
                wanted = n_left[number] if candidates.is_whole else -(-n_left[number] // n_rounds)
                n_picked = chooser.pick(candidates, int(wanted), chosen, number)
                n_chosen[number] += n_picked
                if candidates.is_whole and n_picked < wanted:
                    quotas.ceilings[number] = n_chosen[number]  # it has no other distinct rows
                del candidates
        positions = np.sort(
            np.concatenate([positions, *(new.positions for new in chosen.values())])
        )
        quotas.floors = np.maximum(n_chosen, 1)
        n_left = quotas.share_out() - n_chosen

        # Third read: each row's nearest chosen row, and if more are wanted, the rows left far away.
        draws = {number: Draw.empty(0, room) for number, room in chooser.share_room(n_left).items()}
        if assignment is None and not draws:
            tally = _start_tally(data, positions)
            chooser.read("weighing the rows", draws, chosen=chosen, tally=tally)
            return _summarise(tally, kept)
        assignment = assignment or Assignment.create(data.known_rows or 0, data.run)
        if chosen or draws:
            chooser.read("weighing the rows", draws, chosen=chosen, assignment=assignment)
        if not draws:
            tally = _start_tally(data, positions)
            for start, records in assignment:
                tally.add(start, records)
            assignment.discard(data.run)
            return _summarise(tally, kept)
        chosen = {}


@dataclass(frozen=True, eq=False)
class _Chooser:
    """The steps of the rounds, and what they share."""

    data: TrainingData
    classes: Classes
    preprocessor: Preprocessor
    metric: str
    rng: np.random.Generator

    @property
    def room(self) -> int:
        """The number of candidates that the budget holds."""
        return int(CANDIDATES_SHARE * self.data.sample_room(self.preprocessor.dimensions))

    @property
    def method(self) -> kmeans.MedoidMethod:
        method = FOR_CLASSES if len(self.classes.names) > 1 else kmeans.MedoidMethod()
        if "weights" in self.data.table.id_names:
            return method._replace(seeds_per_pick=MERGE_SEEDS_PER_PICK)
        return method

    def to_points(self, raw: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return self.preprocessor.to_points(raw, name_rows(self.data.describe_row, positions))

    def read(self, phase: str, draws: dict[int, Draw], **targets: Any) -> None:
        """Make a `CoresetPass`."""
        shared = (self.classes, self.preprocessor, self.data.table.describe_row)
        collector = CoresetPass(*shared, int(self.rng.integers(2**62)), draws, **targets)
        self.data.reduce(collector, phase, self.preprocessor.dimensions)

    def read_kept_rows(self, kept: np.ndarray) -> dict[int, Chosen]:
        if not len(kept):
            return {}
        block = self.data.gather(kept)
        points = self.to_points(RawFeatureReader(None).read(block), kept)
        return {
            number: Chosen(kept[places], Index(points[places], self.metric))
            for number, places in self.classes.split(block, np.arange(len(kept)))
        }

    def share_room(self, n_left: np.ndarray) -> dict[int, int]:
        """Return the number of candidates for each class that has rows left to choose."""
        shares = n_left / max(n_left.sum(), 1)
        wanted = np.maximum(CANDIDATES_PER_PICK * n_left, np.ceil(MIN_CANDIDATES * shares))
        if np.minimum(wanted, self.classes.rows).sum() > self.room:
            wanted = np.maximum(self.room * shares, MIN_PER_PICK)
        return {number: int(wanted[number]) for number in np.flatnonzero(n_left).tolist()}

    def draw_first_candidates(self, sample: Rows, n_left: np.ndarray) -> dict[int, Draw]:
        draws, centres = {}, None
        for number, room in self.share_room(n_left).items():
            n_remote = int(REMOTE_SHARE * room) if room < self.classes.rows[number] else 0
            draws[number] = Draw.empty(room - n_remote, n_remote)
        n_remote = sum(draw.remote.size for draw in draws.values() if draw.remote)
        if n_remote:
            count = min(n_left.sum() // PICKS_PER_CENTRE + 1, MAX_CENTRES, n_remote)
            few = np.argsort(sample.keys)[: CANDIDATES_PER_PICK * count]
            points = self.to_points(sample.raw[few], sample.positions[few])
            points = kmeans.sketch(points, self.metric)
            seeds = kmeans.draw_seeds(points, count, self.rng, self.data.run.threads, self.metric)
            centres = Index(points[seeds], self.metric)
        if draws:
            self.read("drawing candidates", draws, centres=centres)
        return draws

    def pick(
        self, candidates: Candidates, size: int, chosen: dict[int, Chosen], number: int
    ) -> int:
        """Add up to `size` candidates to the rows `chosen` of a class, and return how many."""
        positions, raw, distances, weights, _ = candidates
        if not len(positions):
            return 0
        points, threads, kept = self.to_points(raw, positions), self.data.run.threads, None
        if number in chosen:
            kept = chosen[number]
            distances = kept.held.kth_distance(points, 1, threads)
        arguments = (self.rng, threads, self.metric, distances, weights, self.method)
        picks = kmeans.choose_medoids(points, size, *arguments)
        positions, points = positions[picks], points[picks]
        if kept is not None:
            positions = np.concatenate([positions, kept.positions])
            points = np.concatenate([points, kept.held.points])
        order = np.argsort(positions)
        chosen[number] = Chosen(positions[order], Index(points[order], self.metric))
        return len(picks)


def _count_by_class(chosen: dict[int, Chosen], classes: Classes) -> np.ndarray:
    counts = np.zeros(len(classes.names), np.int64)
    counts[list(chosen)] = [len(rows.positions) for rows in chosen.values()]
    return counts


def _start_tally(data: TrainingData, positions: np.ndarray) -> Tally:
    return Tally(positions, np.zeros(len(positions), weight_type(data.table)), positions.copy())


def _summarise(tally: Tally, kept: np.ndarray) -> Arrays:
    """Return the result. If every row is a copy of a chosen one, the first copies are named."""
    if tally.firsts is None:
        return {"positions": tally.positions, "weights": tally.weights}
    positions = np.where(np.isin(tally.positions, kept), tally.positions, tally.firsts)
    order = np.argsort(positions)
    return {"positions": positions[order], "weights": tally.weights[order]}
