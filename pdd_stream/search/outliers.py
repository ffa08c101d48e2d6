"""Distance-based outliers in the sense of Knorr and Ng, exactly and beyond memory."""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import number_in
from pdd_stream.runtime.options import DEFAULT_MEMORY
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.runtime.run import Run
from pdd_stream.search.live import all_rows, live_slots, strike
from pdd_stream.search.radii import RadiusFinder
from pdd_stream.search.searcher import Searcher
from pdd_stream.store.rows import TrainingRows, settle
from pdd_stream.store.store import open_store
from pdd_stream.store.transform import Transform, with_directions
from pdd_stream.tables import as_table, no_rows_error

# Far more than the rounding of three distances, so the triangle inequality surely holds.
SAFETY, UNDERFLOW = 1 - 1e-9, 1e-150


def distance_outliers(
    data: Any,
    fraction: float,
    distance: float,
    *,
    metric: str = "euclidean",
    memory: str | float = DEFAULT_MEMORY,
    threads: int | None = None,
    progress: ProgressOption = None,
) -> np.ndarray:
    """Return the positions with at least ⌈fraction·n⌉ rows strictly beyond `distance`, ascending.

    n counts the usable rows. A row is at distance 0 from itself, so a fraction of 1 finds nothing.
    """
    number_in("fraction", fraction, "(0, 1]")
    distance = number_in("distance", distance, "[0, inf)")
    with Run(memory, threads, progress) as run:
        transform = Transform(metric)
        table = settle(with_directions(as_table(data), transform), run)
        store = open_store(TrainingRows(table, transform), run)
        if not store.size:
            raise no_rows_error(table)
        radii_of = RadiusFinder(store, store.size - _rows_in(fraction, store.size) + 1)
        outliers, done = [], 0
        with run.progress.phase("finding outliers", store.size) as reach:
            for part in store.parts:
                searcher = Searcher(part.load(run.threads), run.threads, store.plan.scratch_bytes)
                outliers.extend(_outliers_of(searcher, radii_of, distance, store.plan.batch_rows))
                reach(done := done + part.size)
        run.check_inputs()
    return np.sort(np.concatenate(outliers))


def _rows_in(fraction: float, rows: int) -> int:
    """⌈fraction·rows⌉ as it was meant: 0.07 of 100 is 7, though 0.07 * 100 > 7 in floats."""
    # Through text, so that a float32 is read to its own precision.
    return max(math.ceil(Fraction(str(fraction)).limit_denominator(10**12) * rows), 1)


def _outliers_of(
    searcher: Searcher, radii_of: RadiusFinder, distance: float, most: int
) -> list[np.ndarray]:
    """A row in an inlier's ball is an inlier too, so most rows never need a search of their own."""
    partition, found, batch = searcher.partition, [], 256
    undecided = all_rows(len(partition))
    while len(slots := live_slots(undecided, min(batch, most))):
        points = partition.points_at(slots)
        radii = radii_of(points, distance)
        found.append(partition.positions_at(slots[radii > distance]))
        strike(undecided, slots)
        searcher.mark(points, radii, distance * SAFETY - UNDERFLOW, undecided)
        batch *= 4
    return found
