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
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.special import bdtrc, betaincinv

from pdd_stream.audit.brute_force import Points
from pdd_stream.model import Model
from pdd_stream.model.history import read_clock
from pdd_stream.model.intervals import number_groups
from pdd_stream.model.preprocessing import group_rows
from pdd_stream.model.scoring import Scan, describe_rows, new_reader, open_for_model, same_rows
from pdd_stream.runtime.arrays import within
from pdd_stream.runtime.defaults import DEFAULT_MEMORY
from pdd_stream.runtime.errors import InputError, number_in, whole_number
from pdd_stream.runtime.memory import MEGABYTE, require_memory
from pdd_stream.runtime.parallel import slices
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.runtime.run import Run
from pdd_stream.runtime.sampling import BottomK, row_keys
from pdd_stream.tables import Block, TableReader
from pdd_stream.tables.cache import copy_table
from pdd_stream.tables.ids import coded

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
    seed, table = whole_number("seed", seed, 0), open_for_model(model, data)
    with Run(memory, threads, progress) as run:
        if table.one_shot:
            # Half may hold the rows. Refuse a small budget before using up the iterator.
            require_memory(run.memory, 2 * _min_memory(table), "verifying an iterator")
            table = copy_table(table, lambda: run.workdir.folder("spool"), run.memory // 2)
        return _Verifier(model, table, seed, run).check(max_distances)


class _Verifier:
    """The passes of one check, and what they have found so far."""

    def __init__(self, model: Model, table: TableReader, seed: int, run: Run) -> None:
        self.model, self.seed, self.threads, self.progress = model, seed, run.threads, run.progress
        self.n_rows = self.n_training = 0
        self.rows_checked = self.rejected_rows = self.missed_inliers = 0
        self.radii_checked = self.bad_radii = 0
        # Whether each prototype has its row's own cells, and whether it has that row's past too.
        self.same_cells, self.same_past = np.zeros((2, len(model)), bool)
        self.is_in_order, self._latest_times = True, dict[str, float]()
        self._plan_memory(table, run.memory)

    def _plan_memory(self, table: TableReader, memory: int) -> None:
        """Decide how many rows, rejected rows and prototypes are held as points at a time."""
        model = self.model
        if model.rule != "ball":
            self.scan = Scan.within(table, memory, "verifying", 8 * ENCODED_BYTES)
            self.max_rows = self.max_prototypes = ENCODED_BYTES // (
                8 * model._preprocessor.dimensions
            )
            return
        row_bytes = _held_row_bytes(table)
        count_bytes = max(COUNT_BYTES * len(model) - SMALL_MODEL_BYTES, 0)
        spare_rows = max(memory - _min_memory(table) - count_bytes, 0) // 3 // row_bytes
        more_prototypes = min(spare_rows, len(model))
        self.max_rejected = MIN_HELD_ROWS + spare_rows
        self.max_prototypes = max(SMALL_MODEL_BYTES // row_bytes, 1) + more_prototypes
        reserved = count_bytes + (self.max_rejected + more_prototypes) * row_bytes
        self.scan = Scan.within(table, memory, "verifying", reserved)
        self.max_rows = self.scan.rows

    def check(self, max_distances: float | None) -> Verification:
        model = self.model
        is_cover = model.rule == "ball"
        # Data that is longer than the model's own must not make the check run away.
        rows = max(model.n_training, (self.scan.table.known_rows or 0) if is_cover else 0, 1)
        if max_distances is None:
            affordable = DEFAULT_WORK / (model._preprocessor.dimensions + 2)
            max_distances = max(affordable, MIN_DISTANCES_PER_ROW * rows)
        shuffled = np.random.default_rng(self.seed).permutation(len(model))
        if is_cover:
            self._check_cover(shuffled, rows, max_distances)
        else:
            # A group's prototype is compared with the rows of that group only.
            costs = rows / np.where(model._detector_of(shuffled) > 0, len(model._detectors) - 1, 1)
            count = max(int(np.searchsorted(np.cumsum(costs), max_distances, side="right")), 1)
            self._count_neighbours(shuffled[:count], np.empty((0, 0)), 0.0, 1.0)
        # How far late rows are put back in order depends on the memory that the fit had.
        genuine = self.same_cells & (self.same_past | (not self.is_in_order))
        return Verification(
            missed_inliers=self.missed_inliers,
            rejected_rows=self.rejected_rows,
            rows_checked=self.rows_checked,
            bad_radii=self.bad_radii,
            radii_checked=self.radii_checked,
            bad_prototypes=int(np.count_nonzero(~genuine)),
            n_prototypes=len(model),
            n_rows=self.n_rows,
            n_training=self.n_training,
            expected_rows=model.n_rows,
            expected_training=model.n_training,
            tolerance=model._metadata.tolerance if is_cover else None,
        )

    def _check_cover(self, shuffled: np.ndarray, rows: int, max_distances: float) -> None:
        """Share the work between scoring rows, testing those rejected, and testing radii."""
        size = len(self.model)
        scoring = min(SCORING_SHARE * max_distances, rows * size)
        last_key = scoring / (rows * size) if size else 1.0
        # Each neighbour count costs a distance for every row. Radii get half, and what is left.
        counts = max(math.floor(min((max_distances - scoring) / rows, rows + size)), 2)
        row_counts = counts - min(size, counts // 2)

        # This loop repeats only if the rejected rows do not fit in memory together.
        first_key, finished = 0.0, False
        while not finished:
            wanted = min(row_counts - self.rejected_rows, self.max_rejected)
            rejected, cutoff = self._find_rejected(wanted, first_key, last_key)
            self.rejected_rows += len(rejected)
            finished = cutoff == last_key or self.rejected_rows == row_counts
            prototypes = shuffled[: counts - self.rejected_rows if finished else 0]
            self._count_neighbours(prototypes, rejected, first_key, cutoff)
            first_key = cutoff

    def _find_rejected(
        self, count: int, first_key: float, last_key: float
    ) -> tuple[np.ndarray, float]:
        """Find the `count` rows above theta that have the lowest keys in a range.

        Returns their points, and the key below which no such row is missing.
        """
        model = self.model

        # A large model is taken a piece at a time. A small one is one piece, which is made once.
        @lru_cache(maxsize=1)
        def make_piece(start: int, stop: int) -> Points:
            return Points(model._preprocessor.to_points(model._raw[start:stop]), model.metric)

        sample = BottomK(count, last_key)
        for block, raw, training, keys in self._read_blocks("finding rejected rows"):
            rows = np.flatnonzero(training & (keys >= first_key) & (keys < sample.cutoff))
            describe = describe_rows(self.scan.table, block, rows)
            keys, points = keys[rows], model._preprocessor.to_points(raw[rows], describe)
            for part in slices(len(model), self.max_prototypes):
                if len(points):
                    piece = make_piece(part.start, part.stop)
                    accepted = piece.accept(points, model.radii[part], model.theta, self.threads)
                    keys, points = keys[~accepted], points[~accepted]
            sample.offer(keys, points)
        _, rejected = sample.result() or (None, np.empty((0, model._width)))
        return rejected, sample.cutoff

    def _count_neighbours(
        self, prototypes: np.ndarray, rejected: np.ndarray, first_key: float, cutoff: float
    ) -> None:
        """Test the radii of some prototypes, and whether any of the `rejected` is an inlier.

        `rejected` holds the points of all the rows above theta with keys in the given range.
        """
        model = self.model
        owners = model._detector_of(prototypes)
        by_detector = dict(group_rows(owners))
        # For each prototype, the rows nearer than its radius and those at most that far.
        around = np.zeros((len(prototypes), 2), np.int64)
        within_theta = np.zeros((len(rejected), 1), np.int64)
        theta = np.full(within_theta.shape, model.theta)
        self.n_rows = self.n_training = 0
        for block, raw, training, keys in self._read_blocks("counting neighbours"):
            self.n_rows += len(raw)
            self.n_training += int(np.count_nonzero(training))
            self.rows_checked += int(np.sum(training & (keys >= first_key) & (keys < cutoff)))
            self._match_prototypes(block.start, raw, training)
            if model._preprocessor.history.clock and self.is_in_order:
                self._check_order(block)
            for number, rows in self._assign_rows(block, training):
                if number not in by_detector and not len(rejected):
                    continue
                preprocessor = model._detectors[number].preprocessor
                describe = describe_rows(self.scan.table, block, rows)
                points = Points(preprocessor.to_points(raw[rows], describe), model.metric)
                if len(rejected):
                    within_theta += points.count_within(rejected, theta, self.threads)
                own = by_detector.get(number, prototypes[:0])
                for part in slices(len(own), self.max_prototypes):
                    chosen = prototypes[own[part]]
                    centres, radii = preprocessor.to_points(model._raw[chosen]), model.radii[chosen]
                    reach = np.column_stack([np.nextafter(radii, -np.inf), radii])
                    around[own[part]] += points.count_within(centres, reach, self.threads)

        k = np.array([detector.rule.k for detector in model._detectors])[owners]
        too_small, too_large = around[:, 1] < k, around[:, 0] >= k
        self.bad_radii += int(np.count_nonzero(too_small | (too_large & model.exact_radii)))
        self.radii_checked += len(prototypes)
        self.missed_inliers += int(np.count_nonzero(within_theta >= model.k))

    def _match_prototypes(self, start: int, raw: np.ndarray, training: np.ndarray) -> None:
        """Mark the prototypes that equal the training row at the position that they claim."""
        offsets = self.model.rows - start
        here = np.flatnonzero((offsets >= 0) & (offsets < len(raw)))
        found, stored = raw[offsets[here]], self.model._raw[here]
        split = self.model._preprocessor.split
        same = same_rows(np.hstack(split(found)), np.hstack(split(stored)))
        self.same_cells[here] = same & training[offsets[here]]
        self.same_past[here] = same_rows(found, stored)

    def _check_order(self, block: Block) -> None:
        """Note if a row of the next block has no time, or an earlier one than its group's last."""
        times = read_clock(block.index)
        if times is None:
            return
        rows = np.arange(len(times)) if block.usable is None else np.flatnonzero(block.usable)
        names, codes = number_groups(block.group, len(times))
        for code, own in group_rows(codes[rows]):
            own_times = np.append(self._latest_times.get(names[code], -np.inf), times[rows[own]])
            self.is_in_order &= bool((np.diff(own_times) >= 0).all())
            self._latest_times[names[code]] = own_times[-1]

    def _assign_rows(self, block: Block, training: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each detector's number with its training rows, at most `max_rows` at a time.

        The first detector learned from every row, and each of the others from one group's.
        """
        rows = np.flatnonzero(training)
        assigned = {0: rows}
        if self.model.groups and block.group is not None:
            names, codes = coded(block.group[rows])
            for code, own in group_rows(codes):
                assigned.setdefault(self.model._detector_for(names[code]), rows[own])
        for number, own in assigned.items():
            for part in slices(len(own), self.max_rows):
                yield number, own[part]

    def _read_blocks(
        self, phase: str
    ) -> Iterator[tuple[Block, np.ndarray, np.ndarray, np.ndarray]]:
        """Yield each block with its raw features, a mask of its training rows, and their keys."""
        reader = new_reader(self.model, self.scan.spare)
        for block, raw in reader.read_all(self.scan.blocks(self.progress, phase)):
            count = len(block.values)
            training = ~within(self.model.held_out, block.start + np.arange(count))
            if block.usable is not None:
                training &= block.usable
            yield block, raw, training, row_keys(block.start, count, self.seed)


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
