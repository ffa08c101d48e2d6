"""`coreset`: rows that stand for all the others, chosen by k-means on samples.

The rows are chosen in rounds, as many at a time as the budget holds. After each round, a pass
assigns every row to its nearest chosen row, and draws the next candidates among those left far
away. The last assignment gives the weights.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from pdd_stream import __version__
from pdd_stream.runtime.cache import Arrays
from pdd_stream.runtime.defaults import DEFAULT_MEMORY
from pdd_stream.runtime.files import PathLike
from pdd_stream.runtime.parallel import Threads
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.runtime.run import Run
from pdd_stream.search.index import Index
from pdd_stream.search.transform import Transform, skip_zero_rows
from pdd_stream.tables import as_table
from pdd_stream.tables.cache import fingerprint, materialize
from pdd_stream.training import kmeans, sampling
from pdd_stream.training.assignment import Assignment, RemoteRows, assign_rows
from pdd_stream.training.blend import name_rows
from pdd_stream.training.options import Options, check_size, count_for
from pdd_stream.training.passes import SEARCH_BYTES, TrainingData
from pdd_stream.training.scaling import fit_transform
from pdd_stream.training.split import Split

MIN_CANDIDATES, CANDIDATES_PER_PICK, LLOYD_ITERATIONS = 20_000, 20, 3
# A uniform sample misses small, remote groups of rows. So this share of the first candidates is
# drawn from the rows that lie far from a few rough centres: one for each so many picks.
REMOTE_SHARE, PICKS_PER_CENTRE, MAX_CENTRES = 0.125, 16, 1000
# Each round is a pass. A round's rows are better chosen from more candidates each, but to keep to
# about this many rounds, they make do with fewer.
ROUNDS, ENOUGH_PER_PICK, MIN_PER_PICK = 16, 8, 2


def coreset(
    data: Any,
    size: float,
    *,
    metric: str = "euclidean",
    scale: str | None = "auto",
    seed: int = 0,
    memory: str | float = DEFAULT_MEMORY,
    threads: int | None = None,
    workdir: PathLike | None = None,
    client: Any = None,
    progress: ProgressOption = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Coreset selection: choose rows that stand for all, and return their positions and weights.

    The choice aims at a low mean squared distance from a row to the nearest chosen one. Positions
    ascend, and count skipped rows too. A weight is the number of usable rows to which that row is
    the nearest, itself included, so the weights add up to the usable rows.

    Args:
        data: A Table, or anything that `open_table` takes. It may be larger than memory.
        size: How many rows to choose, or a share below 1 of the usable rows. Equal rows are never
            both chosen, so a table with fewer distinct rows gives the first copy of each.
        metric: "euclidean", "manhattan", "chebyshev", or "angular", also spelt "cosine".
        scale: "auto", "standard", "robust" or "minmax" as in `fit`, or None for your own units.
        seed: The same rows, options, seed and `memory` always give the same coreset.
        memory: The most that the call adds to the process, beside the result, such as "512MB".
        threads: All available cores by default.
        workdir: A folder for scratch files. It keeps the sample and the result for the same call.
        client: A dask.distributed Client whose workers see the input and the workdir.
        progress: True to report on stderr, or a function that receives each event.
    """
    size, options = check_size("size", size), Options(metric=metric, scale=scale, seed=seed)
    with Run(memory, threads, progress, workdir, client) as run:
        table = skip_zero_rows(as_table(data), options.unfitted_transform)
        TrainingData((table,), run, reserved_bytes=SEARCH_BYTES).check_budget()
        table = materialize(table, run)
        if run.workdir.kept:
            run.resume(__version__, "coreset", fingerprint(table), size, options)
        rows = TrainingData((table,), run, reserved_bytes=SEARCH_BYTES)
        found = run.step("coreset", lambda: _choose_in_rounds(rows, size, options))
    return found["positions"], found["weights"]


class _Candidates(NamedTuple):
    """Rows to choose from, in a random order. Each stands for `weights` rows of the table."""

    positions: np.ndarray
    points: np.ndarray
    distances: np.ndarray  # to the rows chosen in earlier rounds
    weights: np.ndarray
    is_whole: bool


def _choose_in_rounds(data: TrainingData, size: float, options: Options) -> Arrays:
    run, n_rows, rng = data.run, data.known_rows or 0, np.random.default_rng(options.seed)
    # Under the angular metric, points have unit length already.
    metric = "euclidean" if options.metric == "angular" else options.metric
    room = max(CANDIDATES_PER_PICK * count_for(size, n_rows), MIN_CANDIDATES)
    room = min(room, data.sample_room(data.n_raw_features), sampling.MAX_SAMPLE_ROWS)
    sample = sampling.sample_rows(data, options, room, join_copies=False)
    transform = fit_transform(data, options, sample, Split(), None)
    size = min(count_for(size, sample.total), sample.total)
    per_round = min(max(room // ENOUGH_PER_PICK, -(-size // ROUNDS)), room // MIN_PER_PICK)

    candidates = _list_sampled(data, transform, sample)
    total = sample.total
    del sample
    if not candidates.is_whole:
        candidates = _add_remote_rows(data, transform, metric, candidates, size, total, rng)

    chosen, assignment, n_left = list[np.ndarray](), None, size
    while True:
        # Rounds are of one size, so that none is left with a few rows to choose.
        wanted = (
            n_left if candidates.is_whole else math.ceil(n_left / math.ceil(n_left / per_round))
        )
        with run.progress.phase("choosing rows"):
            picks = _pick(candidates, wanted, metric, rng, run.threads)
        positions, index = candidates.positions[picks], Index(candidates.points[picks], metric)
        del candidates
        before, assignment = assignment, Assignment.empty(n_rows, run, len(chosen))
        chosen.append(positions)
        n_left -= len(picks)
        n_remote = room if n_left else 0
        remote = assign_rows(data, transform, index, positions, n_remote, rng, before, assignment)
        del index, before
        if not len(remote.positions):
            break
        candidates = _list_remote(data, transform, remote)

    found = _weigh(np.sort(np.concatenate(chosen)), assignment, n_rows)
    if assignment.cache is not None:
        run.workdir.keep_only("assignment-", [])
    return found


def _list_sampled(data: TrainingData, transform: Transform, sample: sampling.Sample) -> _Candidates:
    is_whole = sample.size == sample.total
    count = sample.size if is_whole else sample.size - int(REMOTE_SHARE * sample.size)
    order = np.argsort(sample.rows.keys)[:count]
    positions = sample.rows.positions[order]
    points = transform.apply(sample.rows.raw[order], name_rows(data.describe_row, positions))
    return _Candidates(positions, points, np.full(count, np.inf), np.ones(count), is_whole)


def _add_remote_rows(
    data: TrainingData,
    transform: Transform,
    metric: str,
    sampled: _Candidates,
    size: int,
    total: int,
    rng: np.random.Generator,
) -> _Candidates:
    """Make a pass for rows that lie far from a uniform sample of the `total`, and add them."""
    threads, n_sampled = data.run.threads, len(sampled.positions)
    n_remote = round(n_sampled * REMOTE_SHARE / (1 - REMOTE_SHARE))
    n_centres = min(size // PICKS_PER_CENTRE + 1, MAX_CENTRES, n_remote)
    few = kmeans.sketch(sampled.points[: CANDIDATES_PER_PICK * n_centres], metric)
    centres = Index(few[kmeans.draw_seeds(few, n_centres, rng, threads, metric)], metric)
    remote = assign_rows(data, transform, centres, np.arange(len(centres)), n_remote, rng)

    new = remote.positions[~np.isin(remote.positions, sampled.positions)]
    positions = np.concatenate([sampled.positions, new])
    points = np.concatenate([sampled.points, _read_points(data, transform, new)])
    distances = centres.kth_distance(kmeans.sketch(points, metric), 1, threads)
    share = n_sampled / total
    weights = 1 / (share + (1 - share) * remote.chances(distances))
    return _Candidates(positions, points, np.full(len(points), np.inf), weights, False)


def _list_remote(data: TrainingData, transform: Transform, remote: RemoteRows) -> _Candidates:
    points = _read_points(data, transform, remote.positions)
    weights = 1 / remote.chances(remote.distances)
    return _Candidates(remote.positions, points, remote.distances, weights, remote.cutoff == np.inf)


def _read_points(data: TrainingData, transform: Transform, positions: np.ndarray) -> np.ndarray:
    values = data.table.gather(positions).values
    return transform.apply(values, name_rows(data.describe_row, positions))


def _pick(
    candidates: _Candidates, size: int, metric: str, rng: np.random.Generator, threads: Threads
) -> np.ndarray:
    """Return the numbers of `size` distinct candidates, or of all there are, by position."""
    _, points, distances, weights, _ = candidates
    # Seeds are drawn at random, so rough distances serve.
    sketches = kmeans.sketch(points, metric)
    seeds = kmeans.draw_seeds(sketches, size, rng, threads, metric, distances, weights)
    del sketches
    new = picks = kmeans.find_central_points(
        points, seeds, LLOYD_ITERATIONS, threads, metric, distances, weights
    )
    # Centres can share their nearest point, and seeds of one batch can be copies of each other.
    while len(picks) < size:
        distances = kmeans.measure_kth_distances(points, points[new], 1, threads, distances, metric)
        free = np.flatnonzero(distances)
        if not len(free):
            break
        arguments = (rng, threads, metric, distances[free], weights[free])
        new = free[kmeans.draw_seeds(points[free], size - len(picks), *arguments)]
        picks = np.concatenate([picks, new])
    return picks[np.argsort(candidates.positions[picks])]


def _weigh(positions: np.ndarray, assignment: Assignment, n_rows: int) -> Arrays:
    """Count each chosen row's nearest rows. If all are its copies, the first of them is named."""
    weights, firsts, are_copies = np.zeros(len(positions), np.int64), positions.copy(), True
    for start, nearest in assignment.iterate(n_rows):
        rows = np.flatnonzero(nearest["position"] >= 0)
        owners = np.searchsorted(positions, nearest["position"][rows])
        np.add.at(weights, owners, 1)
        are_copies = are_copies and not nearest["distance"][rows].any()
        if are_copies:
            np.minimum.at(firsts, owners, start + rows)
    if are_copies:
        order = np.argsort(firsts)
        positions, weights = firsts[order], weights[order]
    # Rows that differ by so little that their distance is 0 count as copies.
    return {"positions": positions[weights > 0], "weights": weights[weights > 0]}
