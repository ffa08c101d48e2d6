"""`verify`: checking a model against its training data, by brute force.

Nothing here uses the search code that built the model and scores with it, so a fault in that code
cannot hide itself.

One pass counts the neighbours of the prototypes, which tests their radii. A model from `condense`
also promises that every training inlier scores at most theta, whatever its threshold. For such a
model an earlier pass finds the training rows that score above theta. Their neighbours are counted
too, to see whether any of them is an inlier.

Each row has a random key in [0, 1), and the rows checked are those with keys below a cutoff. The
cutoff is 1 when the work limit allows, and otherwise falls until the rejected rows below it are
few enough to count. So the rows checked are always a uniform sample of the training rows.
"""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.special import bdtrc, betaincinv

from pdd_stream.audit.brute_force import Points
from pdd_stream.model import Model
from pdd_stream.model.fitted import Fitted, as_fitted
from pdd_stream.model.history import read_clock
from pdd_stream.model.intervals import GroupedRows
from pdd_stream.model.scoring import Scan, describe_rows
from pdd_stream.runtime.arrays import group_rows, same_rows, within
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.memory import MEGABYTE, require_memory
from pdd_stream.runtime.parallel import slices
from pdd_stream.runtime.parameters import DEFAULT_MEMORY, number_in, whole_number
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.runtime.run import Run
from pdd_stream.runtime.sampling import BottomK, row_keys
from pdd_stream.tables import Block, TableReader
from pdd_stream.tables.blocks import usable_mask
from pdd_stream.tables.cache import copy_table

CONFIDENCE = 0.99
# A sample fails a model only if a model within its tolerance would look this bad more rarely.
FALSE_FAILURE = 1e-9

# The default work limit, counted in column differences with two more for each distance. On huge
# data it rises to this many distances a row, since fewer neighbour counts would show nothing.
DEFAULT_WORK = 2e11
MIN_DISTANCES_PER_ROW = 200
# At most this share of the work goes into finding rejected rows, and the rest into counting.
SCORING_SHARE = 1 / 3

MIN_HELD_ROWS = 64
# For each prototype: its place in the shuffle, its two counts, and finding it in a block.
COUNT_BYTES = 40
# So much for counts, and as much for copies of prototypes, is within any pass's fixed allowance.
SMALL_MODEL_BYTES = 500_000
# Categories can make the points of `fit` far wider than their rows, so they are made in slices.
ENCODED_BYTES = MEGABYTE


@dataclass(frozen=True, kw_only=True)
class Verification:
    """Verification result: what `verify` checked, and what was wrong. It is true if `ok` is.

    Unless it is `exhaustive`, it speaks of a sample, and a rare fault may have been missed.
    `missed_share_at_most` and `bad_radii_share_at_most` say how rare.

    Attributes
    ----------
    rows_checked, rejected_rows, missed_inliers : int
        The training rows that were checked, those among them that score above theta, and the
        inliers among those.
    radii_checked, bad_radii : int
        The prototypes whose radius was checked, and those whose radius is wrong.
    n_prototypes, bad_prototypes : int
        All prototypes, and those that are not the training row that they claim to be.
    n_rows, n_training : int
        The input rows and the training rows that were found in the data.
    expected_rows, expected_training : int
        The same, as the model records them.
    tolerance : float or None
        The share of the training rows that may be missed, or None if the model does not claim to
        be complete.

    Examples
    --------
    >>> import numpy as np
    >>> import pdd_stream as ps
    >>> rows = np.random.default_rng(0).normal(size=(500, 2))
    >>> result = ps.verify(ps.condense(rows, k=4, theta=0.5), rows[:400])
    >>> result.ok, result.n_rows, result.expected_rows
    (False, 400, 500)
    """

    missed_inliers: int
    rejected_rows: int
    rows_checked: int
    bad_radii: int
    radii_checked: int
    bad_prototypes: int
    n_prototypes: int
    n_rows: int
    n_training: int
    expected_rows: int
    expected_training: int
    tolerance: float | None

    @property
    def ok(self) -> bool:
        """Whether every check passed."""
        return not self.problems

    @property
    def exhaustive(self) -> bool:
        """Whether every training row and every radius was checked."""
        return self.rows_checked == self.n_training and self.radii_checked == self.n_prototypes

    @property
    def confidence(self) -> float:
        """The confidence with which each of the two bounds below holds."""
        return 1.0 if self.exhaustive else CONFIDENCE

    @property
    def missed_share_at_most(self) -> float:
        """An upper bound on the missed inliers, as a share of all training rows."""
        return _bound_share(self.missed_inliers, self.rows_checked, self.n_training)

    @property
    def bad_radii_share_at_most(self) -> float:
        """An upper bound on the wrong radii, as a share of all prototypes."""
        return _bound_share(self.bad_radii, self.radii_checked, self.n_prototypes)

    @property
    def problems(self) -> list[str]:
        """One sentence for each check that failed."""
        found = []
        if (self.n_rows, self.n_training) != (self.expected_rows, self.expected_training):
            found.append(
                f"The data has {self.n_rows:,} rows, {self.n_training:,} of them for training, but "
                f"the model was made from {self.expected_rows:,} and {self.expected_training:,}; "
                "give the same inputs, in the same order and with the same filters."
            )
        if self.bad_prototypes:
            found.append(
                f"{self.bad_prototypes:,} of {self.n_prototypes:,} prototypes are not the "
                "training rows that they claim to be."
            )
        if self.bad_radii:
            found.append(f"{self.bad_radii:,} of {self.radii_checked:,} radii checked are wrong.")
        if self._misses_too_many():
            found.append(
                f"{self.missed_inliers:,} of {self.rows_checked:,} rows checked are inliers that "
                f"the model rejects, more than its tolerance of {self.tolerance:g} allows."
            )
        return found

    def _misses_too_many(self) -> bool:
        if self.tolerance is None or not self.missed_inliers:
            return False
        if self.missed_inliers / self.n_training > self.tolerance:
            return True
        if self.rows_checked == self.n_training:
            return False
        # The chance that a model just within its tolerance shows at least this many misses.
        chance = bdtrc(self.missed_inliers - 1, self.rows_checked, self.tolerance)
        return bool(chance < FALSE_FAILURE)

    def summary(self) -> dict[str, Any]:
        """Verification summary: return the findings as a dict that `json.dumps` accepts.

        Examples
        --------
        >>> import pdd_stream as ps
        >>> model = ps.condense([[0.0], [0.1], [0.2]], k=3, theta=0.5)
        >>> ps.verify(model, [[0.0], [0.1], [0.2]]).summary()["ok"]
        True
        """
        verdict = ("ok", "problems", "exhaustive", "confidence")
        bounds = ("missed_share_at_most", "bad_radii_share_at_most")
        return {name: getattr(self, name) for name in verdict + bounds} | asdict(self)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = [
            "The model passed." if self.ok else "The model failed.",
            *self.problems,
            f"Rows checked: {self.rows_checked:,} of {self.n_training:,}; "
            f"missed inliers: {self.missed_inliers:,}.",
            f"Radii checked: {self.radii_checked:,} of {self.n_prototypes:,}; "
            f"wrong: {self.bad_radii:,}.",
        ]
        if not self.exhaustive:
            lines.append(
                f"With {self.confidence:.0%} confidence, missed inliers are at most "
                f"{_format_bound(self.missed_share_at_most)} of the rows, and wrong radii at most "
                f"{_format_bound(self.bad_radii_share_at_most)} of the radii."
            )
        if self.tolerance is None:
            lines.append("The model does not claim to accept every inlier, so misses are allowed.")
        return "\n".join(lines)


def verify(
    model: Model,
    data: Any,
    *,
    max_distances: float | None = None,
    seed: int = 0,
    memory: str | float = DEFAULT_MEMORY,
    threads: int | None = None,
    progress: ProgressOption = None,
) -> Verification:
    """Model verification: check a model against its training data, by brute force.

    The check shares no code with the search that made the model.

    Every prototype must be the training row that it claims to be, and no radius may be smaller than
    the true one. After `condense` the radii must be exact, and every training inlier must score at
    most theta, within the model's tolerance.

    The prototypes of a temporal model hold running means of the rows before them. These are
    computed again and compared too, if each group's rows all have times and come oldest first.
    With `conditions`, distances are those between the residuals.

    The threshold plays no part, so a model can pass and still detect badly or raise too many
    alarms. `evaluate` measures that.

    Parameters
    ----------
    model : Model
        The model to check.
    data : table
        What the model was made from, in the same order and with the same filters.
    max_distances : float, optional
        The most distances to compute. Checking everything takes quadratic time, so beyond this a
        sample is checked, and the result says how much that proves. `math.inf` always checks
        everything. The default is enough for tens of thousands of rows.
    seed : int, default 0
        Chooses that sample.
    memory, threads, progress
        As in `Model.anomaly_score`. They do not change the result.

    Returns
    -------
    Verification
        True if the model passed. Its `problems` say in words why it did not.

    Raises
    ------
    InputError
        If the data cannot be read as the model's was, or if `memory` is too small.

    Examples
    --------
    >>> import numpy as np
    >>> import pdd_stream as ps
    >>> rows = np.random.default_rng(0).normal(size=(500, 2))
    >>> result = ps.verify(ps.condense(rows, k=4, theta=0.5, tolerance=0), rows)
    >>> result.ok, result.exhaustive, result.missed_inliers
    (True, True, 0)
    """
    if not isinstance(model, Model):
        raise InputError(f"verify needs a Model, not a {type(model).__name__}; use load on a file.")
    if max_distances is not None:
        max_distances = number_in("max_distances", max_distances, "[1, inf]")
    seed = whole_number("seed", seed, 0)
    fitted = as_fitted(model)
    table = fitted.open(data)
    with Run(memory, threads, progress) as run:
        if table.one_shot:
            # Half may hold the rows. Refuse a small budget before using up the iterator.
            require_memory(run.memory, 2 * _min_memory(table), "verifying an iterator")
            table = copy_table(table, lambda: run.workdir.folder("spool"), run.memory // 2)
        return _check(_Passes(fitted, table, seed, run), max_distances)


def _check(passes: "_Passes", max_distances: float | None) -> Verification:
    """Share the work between scoring rows, testing those rejected, and testing radii."""
    fitted, size = passes.fitted, len(passes.fitted)
    is_cover = fitted.rule == "ball"
    # Data that is longer than the model's own must not make the check run away.
    rows = max(fitted.n_training, (passes.scan.table.known_rows or 0) if is_cover else 0, 1)
    if max_distances is None:
        affordable = DEFAULT_WORK / (fitted.preprocessor.dimensions + 2)
        max_distances = max(affordable, MIN_DISTANCES_PER_ROW * rows)
    shuffled = np.random.default_rng(passes.seed).permutation(size)
    if not is_cover:
        # A group's prototype is compared with the rows of that group only.
        costs = rows / np.where(fitted.detector_of(shuffled) > 0, len(fitted.detectors) - 1, 1)
        count = max(int(np.searchsorted(np.cumsum(costs), max_distances, side="right")), 1)
        return passes.count_neighbours(shuffled[:count], np.empty((0, 0)), 1.0)

    scoring = min(SCORING_SHARE * max_distances, rows * size)
    last_key = scoring / (rows * size) if size else 1.0
    # Each neighbour count costs a distance for every row. Radii get half, and what is left.
    counts = max(math.floor(min((max_distances - scoring) / rows, rows + size)), 2)
    max_rejected = counts - min(size, counts // 2)

    # This loop repeats only if the rejected rows do not fit in memory together.
    n_rejected, n_missed, cutoff, is_last = 0, 0, 0.0, False
    while not is_last:
        rejected, cutoff = passes.find_rejected(max_rejected - n_rejected, cutoff, last_key)
        n_rejected += len(rejected)
        is_last = cutoff == last_key or n_rejected == max_rejected
        prototypes = shuffled[: counts - n_rejected if is_last else 0]
        found = passes.count_neighbours(prototypes, rejected, cutoff)
        n_missed += found.missed_inliers
    return replace(found, rejected_rows=n_rejected, missed_inliers=n_missed)


class _Passes:
    """The two kinds of pass over the training rows, within the memory budget.

    Attributes:
        max_rows, max_prototypes, max_rejected: how many of each are held as points at a time.
    """

    def __init__(self, fitted: Fitted, table: TableReader, seed: int, run: Run) -> None:
        self.fitted, self.seed, self.run = fitted, seed, run
        if fitted.rule != "ball":
            self.scan = Scan.within(table, run.memory, "verifying", 8 * ENCODED_BYTES)
            point_bytes = 8 * fitted.preprocessor.dimensions
            self.max_rows = self.max_prototypes = ENCODED_BYTES // point_bytes
            return
        row_bytes = _held_row_bytes(table)
        count_bytes = max(COUNT_BYTES * len(fitted) - SMALL_MODEL_BYTES, 0)
        spare_rows = max(run.memory - _min_memory(table) - count_bytes, 0) // 3 // row_bytes
        more_prototypes = min(spare_rows, len(fitted))
        self.max_rejected = MIN_HELD_ROWS + spare_rows
        self.max_prototypes = max(SMALL_MODEL_BYTES // row_bytes, 1) + more_prototypes
        reserved = count_bytes + (self.max_rejected + more_prototypes) * row_bytes
        self.scan = Scan.within(table, run.memory, "verifying", reserved)
        self.max_rows = self.scan.rows

    def find_rejected(self, count: int, low: float, high: float) -> tuple[np.ndarray, float]:
        """Find up to `count` rows above theta, with the lowest keys from `low` to `high`.

        Return their points, and the key below which no such row is missing.
        """
        fitted, to_points = self.fitted, self.fitted.preprocessor.to_points

        # A large model is taken a piece at a time. A small one is one piece, which is made once.
        @lru_cache(maxsize=1)
        def make_piece(start: int, stop: int) -> Points:
            return Points(to_points(fitted.raw[start:stop]), fitted.metric)

        sample = BottomK(min(count, self.max_rejected), high)
        for block, raw, training, keys in self._read_blocks("finding rejected rows"):
            rows = np.flatnonzero(training & (keys >= low) & (keys < sample.cutoff))
            keys = keys[rows]
            points = to_points(raw[rows], describe_rows(self.scan.table, block, rows))
            for part in slices(len(fitted), self.max_prototypes):
                if len(points):
                    piece, radii = make_piece(part.start, part.stop), fitted.radii[part]
                    accepted = piece.accept(points, radii, fitted.theta, self.run.threads)
                    keys, points = keys[~accepted], points[~accepted]
            sample.offer(keys, points)
        _, rejected = sample.result() or (None, np.empty((0, fitted.width)))
        return rejected, sample.cutoff

    def count_neighbours(
        self, prototypes: np.ndarray, rejected: np.ndarray, cutoff: float
    ) -> Verification:
        """Test the radii of some prototypes, and whether any `rejected` point is an inlier.

        The rows with keys below `cutoff` count as checked.
        """
        fitted, threads = self.fitted, self.run.threads
        owners = fitted.detector_of(prototypes)
        by_detector = dict(group_rows(owners))
        # For each prototype, the rows nearer than its radius and those at most that far.
        around = np.zeros((len(prototypes), 2), np.int64)
        within_theta = np.zeros((len(rejected), 1), np.int64)
        theta = np.full(within_theta.shape, fitted.theta)
        matcher = _PrototypeMatcher(fitted)
        n_rows = n_training = n_checked = 0
        for block, raw, training, keys in self._read_blocks("counting neighbours"):
            n_rows += len(raw)
            n_training += int(np.count_nonzero(training))
            n_checked += int(np.count_nonzero(training & (keys < cutoff)))
            matcher.add(block, raw, training)
            for number, rows in self._assign_rows(block, training):
                own = by_detector.get(number, prototypes[:0])
                if not len(own) and not len(rejected):
                    continue
                to_points = fitted.detectors[number].preprocessor.to_points
                describe = describe_rows(self.scan.table, block, rows)
                points = Points(to_points(raw[rows], describe), fitted.metric)
                if len(rejected):
                    within_theta += points.count_within(rejected, theta, threads)
                for part in slices(len(own), self.max_prototypes):
                    chosen = prototypes[own[part]]
                    centres, radii = to_points(fitted.raw[chosen]), fitted.radii[chosen]
                    reach = np.column_stack([np.nextafter(radii, -np.inf), radii])
                    around[own[part]] += points.count_within(centres, reach, threads)

        k = np.array([detector.rule.k for detector in fitted.detectors])[owners]
        too_small, too_large = around[:, 1] < k, around[:, 0] >= k
        return Verification(
            missed_inliers=int(np.count_nonzero(within_theta >= fitted.k)),
            rejected_rows=len(rejected),
            rows_checked=n_checked,
            bad_radii=int(np.count_nonzero(too_small | (too_large & fitted.exact_radii))),
            radii_checked=len(prototypes),
            bad_prototypes=matcher.count_wrong(),
            n_prototypes=len(fitted),
            n_rows=n_rows,
            n_training=n_training,
            expected_rows=fitted.n_rows,
            expected_training=fitted.n_training,
            tolerance=fitted.tolerance if fitted.rule == "ball" else None,
        )

    def _assign_rows(self, block: Block, training: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each detector's number with its training rows, at most `max_rows` at a time.

        The first detector learned from every row, and each of the others from one group's.
        """
        rows = np.flatnonzero(training)
        assigned = dict(self.fitted.assign_detectors(block.group, rows)) | {0: rows}
        for number, own in assigned.items():
            for part in slices(len(own), self.max_rows):
                yield number, own[part]

    def _read_blocks(
        self, phase: str
    ) -> Iterator[tuple[Block, np.ndarray, np.ndarray, np.ndarray]]:
        """Yield each block with its raw features, a mask of its training rows, and their keys."""
        reader = self.fitted.new_reader(self.scan.spare)
        for block, raw in reader.read_all(self.scan.blocks(self.run.progress, phase)):
            is_held_out = within(self.fitted.held_out, block.start + np.arange(len(raw)))
            keys = row_keys(block.start, len(raw), self.seed)
            yield block, raw, usable_mask(block) & ~is_held_out, keys


class _PrototypeMatcher:
    """Compares each prototype with the training row at the position that it claims."""

    def __init__(self, fitted: Fitted) -> None:
        self._fitted = fitted
        # Whether each prototype has its row's own cells, and whether it has that row's past too.
        self._same_cells, self._same_past = np.zeros((2, len(fitted)), bool)
        self._is_in_order = True
        self._latest_times: dict[str, float] = {}

    def add(self, block: Block, raw: np.ndarray, training: np.ndarray) -> None:
        """Take the next block, its raw features and the mask of its training rows."""
        preprocessor, offsets = self._fitted.preprocessor, self._fitted.rows - block.start
        here = np.flatnonzero((offsets >= 0) & (offsets < len(raw)))
        found, stored = raw[offsets[here]], self._fitted.raw[here]
        cells = (np.hstack(preprocessor.split(rows)) for rows in (found, stored))
        self._same_cells[here] = same_rows(*cells) & training[offsets[here]]
        self._same_past[here] = same_rows(found, stored)
        if preprocessor.history.clock and self._is_in_order:
            self._check_order(block)

    def count_wrong(self) -> int:
        # How far late rows are put back in order depends on the memory that the fit had.
        is_right = self._same_cells & (self._same_past | (not self._is_in_order))
        return int(np.count_nonzero(~is_right))

    def _check_order(self, block: Block) -> None:
        """Note if a row has no time, or an earlier one than its group's last."""
        times = read_clock(block.index)
        if times is None:
            return
        rows, names, codes, _ = GroupedRows.of(usable_mask(block), block.group, None)
        for code, own in group_rows(codes):
            own_times = np.append(self._latest_times.get(names[code], -np.inf), times[rows[own]])
            self._is_in_order &= bool((np.diff(own_times) >= 0).all())
            self._latest_times[names[code]] = own_times[-1]


def _held_row_bytes(table: TableReader) -> int:
    # While rejected rows are gathered, up to twice as many are held, and trimming copies them.
    return 5 * 8 * (table.width + 4)


def _min_memory(table: TableReader) -> int:
    return Scan.min_memory(table) + MIN_HELD_ROWS * _held_row_bytes(table)


def _bound_share(found: int, checked: int, total: int) -> float:
    """Return the Clopper-Pearson upper bound on a share, or the share itself if it is known."""
    if checked == total:
        return found / max(total, 1)
    bound = float(betaincinv(found + 1, checked - found, CONFIDENCE)) if found < checked else 1.0
    return min(bound, (found + total - checked) / total)


def _format_bound(share: float) -> str:
    """Write an upper bound to two digits, rounded up so that it stays a bound."""
    if not share:
        return "0%"
    places = max(1 - math.floor(math.log10(100 * share)), 0)
    return f"{math.ceil(round(100 * share * 10**places, 9)) / 10**places:.{places}f}%"
