"""Looking at a table's first rows to choose what `fit` keeps of each row's past.

That must be settled before the pass which samples the rows, because it shapes their raw features.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from pdd_stream.model.features import History, Smoothing
from pdd_stream.model.history import is_unsorted, read_clock
from pdd_stream.model.intervals import has_times
from pdd_stream.model.novelty import has_spread
from pdd_stream.runtime.arrays import group_rows, same_rows
from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.tables import Block
from pdd_stream.training.conditions import find_condition_columns
from pdd_stream.training.options import FitOptions
from pdd_stream.training.passes import TrainingData, usable_rows
from pdd_stream.training.sampling import Rows, join_rows
from pdd_stream.training.scaling import find_ranges

# A short memory lifts a step out of the noise and keeps a spike. A spread needs more rows.
LEVEL_ROWS, MOVE_ROWS = 4.0, 32.0
# One move counts for at most this many times the range of its column.
MAX_MOVE_RANGES = 5
# The first rows that are looked at, unless they are unsorted or too few of each group.
FIRST_VALUES, MIN_FIRST_ROWS, ROWS_PER_GROUP = 2**18, 1000, 100
# "auto" needs so many rows that follow another, in groups of this mean length. The previous
# value must explain this share of a column's variance, on average.
MIN_PAIRS, MIN_HISTORY_ROWS, MIN_EXPLAINED = 60, 20, 0.1
MAX_TESTED_ROWS, MAX_TESTED_COLUMNS = 20_000, 64
# A step is regular if it lies within this factor of these quantiles of some group's steps.
STEP_TOLERANCE, STEP_QUANTILES, MIN_STEPS = 1.5, (0.05, 0.9), 10
# A counter takes at least so many steps forwards, and this share as many backwards. Each of those
# is a reset, which undoes at least this many usual steps.
MIN_COUNTS, RESET_SHARE, RESET_STEPS = 30, 0.05, 10
# One that counts in nearly every row may also be corrected by a little, in this share of them.
BUSY_SHARE, CORRECTION_SHARE = 0.9, 0.005
# Numbers are a clock if they count seconds, or thousandths of those, from 1970 to a recent year,
# or if their column is named like one.
EPOCH_SECONDS = (6e8, 4e9)
CLOCK_NAME = re.compile(
    r"time|epoch|cycle|clock|(^|[\W_])(t|ts|step|tick|sec|second|minute|hour|day)s?($|[\W_])"
)

# The shortest, the usual and the longest regular step from one row to the next.
Clock = tuple[float, float, float]


class _Steps(NamedTuple):
    """Pairs of a group's consecutive rows: the numbers of both rows, and the time between them."""

    earlier: np.ndarray
    later: np.ndarray
    passed: np.ndarray

    def select(self, which: np.ndarray | slice) -> "_Steps":
        return _Steps(*(array[which] for array in self))


def choose_history(data: TrainingData, options: FitOptions) -> TrainingData:
    """Return the data with the history that the options and the first rows call for."""
    table, is_forced = data.table, options.temporal is True
    may_be_temporal = is_forced or (options.temporal and _suits_auto(data, options))
    has_index = "index" in table.id_types and table.id_types["index"].kind in "MmiufO"
    if is_forced and not table.width:
        raise InputError("temporal=True needs numeric columns; set temporal to False.")
    if not is_forced and not (has_index and (may_be_temporal or options.rolling)):
        return replace(data, history=History(options.rolling))

    widest = History(smoothing=Smoothing(LEVEL_ROWS, MOVE_ROWS, *np.zeros((2, table.width))))
    is_needed = bool(is_forced or options.rolling)
    rows, is_all, replay = _read_first_rows(replace(data, history=widest), is_needed)
    is_clock = _is_clock(data, rows.times)
    clock, steps = _find_regular_steps(rows, is_clock)
    counters = _find_counters(rows.raw, steps) * (options.scaling == "auto")
    # A condition acts by its value, even one that only rises, such as the hours in service.
    causes = find_condition_columns(table, options.conditions)
    counters[causes[causes < table.width]] = 0

    is_temporal = is_forced
    if may_be_temporal and is_clock and clock and not is_forced:
        is_temporal = _is_predictable(rows, steps, counters)
        if is_temporal and not is_all and is_unsorted(rows.times, rows.groups):
            is_temporal = False
            warn(
                "The rows are not in time order and do not all fit in memory, so each is judged "
                "by itself; sort them by time, oldest first, or set temporal to False."
            )
    history = History(options.rolling, clock if options.rolling else None)
    if is_temporal:
        history = History(None, clock, _choose_smoothing(rows.raw, counters, options.rolling))
    return replace(data, history=history, begun=replay if is_temporal or table.one_shot else None)


def _choose_smoothing(values: np.ndarray, counters: np.ndarray, rolling: int | None) -> Smoothing:
    # A running mean with this memory is as steady as the mean of a window.
    level_rows = (rolling + 1) / 2 if rolling else LEVEL_ROWS
    low, high = find_ranges(values) if len(values) else np.full((2, len(counters)), np.nan)
    max_moves = np.where(has_spread(low, high), MAX_MOVE_RANGES * (high - low), np.inf)
    return Smoothing(level_rows, max(level_rows, MOVE_ROWS), counters, max_moves)


def _suits_auto(data: TrainingData, options: FitOptions) -> bool:
    """Tell whether nothing in the options says that each row stands by itself."""
    is_plain = options.metric == "euclidean" and options.scaling and options.calibration != "random"
    return bool(is_plain and data.table.width and data.table.spec.channel_axis is None)


def _read_first_rows(data: TrainingData, is_needed: bool) -> tuple[Rows, bool, Iterator[Block]]:
    """Return the first usable rows, with their clock, and whether they are all that there are.

    Also return all the blocks from the start, since an iterator cannot give them again.
    """
    blocks, held = data.read_blocks(data.max_dimensions), list[Block]()

    def read_up_to(n_rows: int) -> tuple[Rows, bool]:
        n_held = sum(len(block.values) for block in held)
        while n_held <= n_rows and (block := next(blocks, None)) is not None:
            # The copy outlasts a buffer that is filled again, and a mapped file.
            held.append(block.picked(np.arange(len(block.values))))
            n_held += len(block.values)
        parts = [_to_rows(block, n_rows) for block in held or [data.table.gather([])]]
        return join_rows(parts), n_held <= n_rows

    max_rows, usual = data.max_sorted_rows, FIRST_VALUES // max(data.table.width, 1)
    rows, is_all = read_up_to(min(max(usual, MIN_FIRST_ROWS), max_rows))
    is_thin = rows.size < max(ROWS_PER_GROUP * len(np.unique(rows.groups)), MIN_FIRST_ROWS)
    is_wanted = is_needed or _is_clock(data, rows.times) or not rows.size
    if is_wanted and not is_all and (is_thin or is_unsorted(rows.times, rows.groups)):
        rows, is_all = read_up_to(max_rows)
    return rows, is_all, chain((held.pop(0) for _ in range(len(held))), blocks)


def _to_rows(block: Block, stop: int) -> Rows:
    """Return a block's usable rows before a position, with times in the units of the clock."""
    usable, times = usable_rows(block), read_clock(block.index)
    usable = usable[block.start + usable < stop]
    rows = Rows.from_block(block, block.values, usable, np.zeros(len(usable)))
    return rows if times is None else rows._replace(times=times[usable])


def _is_clock(data: TrainingData, times: np.ndarray) -> bool:
    times = times[~np.isnan(times)]
    if not len(times):
        return False
    if has_times(data.table) or CLOCK_NAME.search((data.table.index_name or "").lower()):
        return True
    seconds = np.median(times) / 1000.0 ** np.arange(4)
    return bool(np.any((EPOCH_SECONDS[0] < seconds) & (seconds < EPOCH_SECONDS[1])))


def _find_regular_steps(rows: Rows, is_clock: bool) -> tuple[Clock | None, _Steps]:
    """Return the clock, if the index can serve as one, and the steps that keep to it."""
    # Other numbers, such as ids, may count the rows too, but only if they are in order already.
    if not is_clock and (np.isnan(rows.times).all() or is_unsorted(rows.times, rows.groups)):
        return None, _pair_rows(rows._replace(times=rows.positions))
    steps = _pair_rows(rows)
    if not steps.passed.any():
        return None, steps
    shortest, _, longest = clock = _fit_clock(steps, rows.groups)
    return clock, steps.select((shortest <= steps.passed) & (steps.passed <= longest))


def _pair_rows(rows: Rows) -> _Steps:
    order = np.lexsort((rows.times, rows.groups))
    steps = _Steps(order[:-1], order[1:], np.diff(rows.times[order]))
    steps = steps.select((np.diff(rows.groups[order]) == 0) & (steps.passed >= 0))
    ties = np.flatnonzero(steps.passed == 0)
    repeats = ties[same_rows(rows.raw[steps.earlier[ties]], rows.raw[steps.later[ties]])]
    return steps.select(np.delete(np.arange(len(steps.passed)), repeats))


def _fit_clock(steps: _Steps, groups: np.ndarray) -> Clock:
    by_group = [steps.passed[rows] for _, rows in group_rows(groups[steps.later])]
    enough = [times for times in by_group if np.count_nonzero(times) >= MIN_STEPS] or [steps.passed]
    low, high = STEP_QUANTILES
    shortest = min(np.quantile(times, low, method="lower") for times in enough)
    longest = max(np.quantile(times[times > 0], high, method="lower") for times in enough)
    usual = np.median(steps.passed[steps.passed > 0])
    return float(shortest / STEP_TOLERANCE), float(usual), float(longest * STEP_TOLERANCE)


def _find_counters(values: np.ndarray, steps: _Steps) -> np.ndarray:
    """Return 1 for each column that counts up but for resets, -1 if it counts down, and else 0."""
    counters = np.zeros(values.shape[1], np.int64)
    for column in range(len(counters)):
        changes = _measure_changes(values[:, column], steps)
        direction = 1 if np.count_nonzero(changes > 0) > np.count_nonzero(changes < 0) else -1
        counts, resets = (np.abs(changes[changes * sign > 0]) for sign in (direction, -direction))
        if len(counts) >= MIN_COUNTS and len(resets) <= RESET_SHARE * len(counts):
            n_corrections = np.count_nonzero(resets < RESET_STEPS * np.median(counts))
            is_busy = len(counts) >= BUSY_SHARE * len(changes)
            if n_corrections <= (CORRECTION_SHARE * len(counts) if is_busy else 0):
                counters[column] = direction
    return counters


def _measure_changes(column: np.ndarray, steps: _Steps) -> np.ndarray:
    changes = np.subtract(column[steps.later], column[steps.earlier], dtype=np.float64)
    return changes[np.isfinite(changes)]


def _is_predictable(rows: Rows, steps: _Steps, counters: np.ndarray) -> bool:
    """Tell whether a row says much about its group's next one, or holds a meter's reading."""
    n_pairs = len(steps.later)
    if n_pairs < MIN_PAIRS or n_pairs < MIN_HISTORY_ROWS * len(np.unique(rows.groups)):
        return False
    for column in np.flatnonzero(counters):
        # One that always counts alike, such as a row number, only repeats the clock.
        low, high = np.quantile(_measure_changes(rows.raw[:, column], steps), [0.1, 0.9])
        if high - low > 1e-3 * max(abs(low), abs(high)):
            return True
    steps = steps.select(slice(None, None, n_pairs // MAX_TESTED_ROWS + 1))
    groups = np.unique(rows.groups[steps.later], return_inverse=True)[1]
    columns = np.flatnonzero(counters == 0)
    explained = []
    for column in columns[:: len(columns) // MAX_TESTED_COLUMNS + 1]:
        pairs = rows.raw[[steps.earlier, steps.later], column].astype(np.float64)
        is_whole = np.isfinite(pairs).all(axis=0)
        pairs = pairs[:, is_whole]
        if pairs.shape[1] >= MIN_PAIRS and has_spread(pairs.min(), pairs.max()):
            explained.append(max(_correlate_ranks(pairs, groups[is_whole]), 0) ** 2)
    return bool(explained and np.mean(explained) >= MIN_EXPLAINED)


def _correlate_ranks(pairs: np.ndarray, groups: np.ndarray) -> float:
    """Return the rank correlation of `pairs` (2, n) within groups, whose levels may differ."""
    ascending = np.sort(pairs[1])
    ranks = np.searchsorted(ascending, pairs) + np.searchsorted(ascending, pairs, "right")
    sizes = np.bincount(groups)[groups]
    earlier, later = (side - np.bincount(groups, side)[groups] / sizes for side in ranks)
    spread = np.sqrt(np.sum(earlier**2) * np.sum(later**2))
    return float(np.sum(earlier * later) / spread) if spread else 0.0
