"""Making the raw features of one block after another, with each group's history carried along.

A group's *history* is its unbroken rows so far, in time order. It starts afresh after an outage or
at another sampling rate. `features` says what is kept of it.
"""

import base64
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import numpy as np

from pdd_stream.model.features import (
    IS_REPEAT,
    TIME_PASSED,
    History,
    hash_categories,
)
from pdd_stream.model.intervals import NO_TIME, OrderChecker, number_groups, to_microseconds
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.memory import format_size
from pdd_stream.tables import Block

# Rows count as unsorted if this share of them are late, and step back in time.
UNSORTED_SHARE, MIN_UNSORTED_ROWS = 0.25, 8
# What a waiting block takes however few its rows.
MIN_BLOCK_BYTES = 1500
# Where rows cannot be sorted together, one that comes again is known among so many of the latest.
RECENT_ROWS = 4096


def read_clock(index: np.ndarray | None) -> np.ndarray | None:
    """Return an index of times or numbers as float64, with NaN for a blank; else None."""
    times = to_microseconds(index)
    if times is not None:
        return np.where(times == NO_TIME, np.nan, times)
    if index is not None and index.dtype.kind == "O":
        # Whole numbers with blanks among them are kept as objects.
        is_number = all(value is None or isinstance(value, int | float) for value in index)
        return index.astype(np.float64) if is_number else None
    return index.astype(np.float64) if index is not None and index.dtype.kind in "iuf" else None


def is_unsorted(times: np.ndarray, groups: np.ndarray) -> bool:
    """Tell whether rows are shuffled or newest first, rather than stepping back now and then."""
    order = np.argsort(groups, kind="stable")
    steps = np.diff(times[order])[np.diff(groups[order]) == 0]
    n_backwards = np.count_nonzero(steps < 0)
    return bool(n_backwards >= max(UNSORTED_SHARE * np.count_nonzero(steps), MIN_UNSORTED_ROWS))


class RawFeatureReader:
    """Makes the raw features of one block after another, and carries each group's history along.

    The histories may take half of `memory`, and rows that wait to be sorted the other half.
    `with_group` adds the group's code.
    """

    def __init__(
        self, history: History | None = None, memory: float = math.inf, with_group: bool = False
    ) -> None:
        self.history, self.memory, self.with_group = history or History(), memory, with_group
        self._order = OrderChecker("rolling" if self.history.rolling else "a temporal model")
        self._limits = np.array(self.history.clock or [np.nan] * 3, np.float64)
        # Each group has a number n, and with it the slots 2n and 2n + 1 of both arrays.
        self.groups: dict[str, int] = {}
        self._clocks, self._states = np.empty((0, 0)), np.empty((0, 0, 0))
        self._recent, self._n_recent = np.empty((RECENT_ROWS if self.history.clock else 0, 3)), 0

    def read_all(
        self, blocks: Iterable[Block], may_wait: bool = True
    ) -> Iterator[tuple[Block, np.ndarray]]:
        """Yield each block with its raw features, as if the rows had come in time order.

        For that, blocks wait until the last has come. Once they outgrow the memory, or unless they
        `may_wait`, rows are sorted only within their block.
        """
        blocks, waiting, size = iter(blocks), list[Block](), 0
        for block in blocks if may_wait and self.history.clock else ():
            n_rows, width = block.values.shape
            n_categories = 0 if block.categories is None else block.categories.shape[1]
            size += max(n_rows * self.history.bytes_to_sort(width, n_categories), MIN_BLOCK_BYTES)
            if size > self.memory / 2 or read_clock(block.index) is None:
                while waiting:
                    yield waiting[0], self.read(waiting.pop(0))
                yield block, self.read(block)
                break
            # The copy outlasts a buffer that is filled again, and a mapped file.
            waiting.append(block.picked(np.arange(n_rows)))
        if waiting:
            yield from zip(waiting, self._read_together(waiting), strict=True)
        for block in blocks:
            yield block, self.read(block)

    def read(self, block: Block) -> np.ndarray:
        """Return the raw features of every row. Those of unusable rows mean nothing."""
        if not self.history.is_kept and not self.with_group and block.categories is None:
            return block.values
        raw = self._copy_cells([block])
        if self.history.is_kept:
            slots, times = self._place_rows(block)
            is_repeat = self._advance(raw, slots, times)[:, IS_REPEAT]
            if times is not None and len(raw) >= MIN_UNSORTED_ROWS:
                _refuse_unsorted(slots[is_repeat == 0], times[is_repeat == 0])
        return raw

    @contextmanager
    def undo_on_error(self) -> Iterator[None]:
        """Forget the rows that are read within, if an error ends it."""
        before = {name: copy(value) for name, value in vars(self).items()}
        try:
            yield
        except BaseException:
            vars(self).update(before)
            raise

    def ignore_old_repeats(self) -> None:
        """From now on, take a row for a repeat only if it directly follows its original."""
        self._recent, self._n_recent = self._recent[:0], 0

    def to_dict(self) -> dict[str, Any]:
        """Return the histories in the types of JSON."""
        data = [_to_text(array[: 2 * len(self.groups)]) for array in (self._clocks, self._states)]
        saved: dict[str, Any] = {"kind": self._kind, "groups": list(self.groups), "data": data}
        if self._n_recent:
            oldest_first = np.roll(self._recent[: self._n_recent], -self._n_recent, axis=0)
            saved["recent"] = _to_text(oldest_first)
        return saved

    def restore(self, saved: dict[str, Any], width: int) -> None:
        """Go on from the result of `to_dict`, unless that kept something else of the past."""
        if saved["kind"] != self._kind or not saved["groups"]:
            return
        self.groups = {name: number for number, name in enumerate(saved["groups"])}
        self._clocks = self._clocks[:0]
        self._grow(width)
        for array, text in zip((self._clocks, self._states), saved["data"], strict=True):
            used = array[: 2 * len(self.groups)]
            used[...] = _from_text(text).reshape(used.shape)
        recent = _from_text(saved.get("recent", "")).reshape(-1, 3)
        self._recent[: len(recent)], self._n_recent = recent, len(recent)

    @property
    def _kind(self) -> list[Any]:
        rolling, clock, smoothing = self.history
        return [rolling, clock is not None, smoothing and smoothing.counters.tolist()]

    def _read_together(self, blocks: list[Block]) -> list[np.ndarray]:
        raw = self._copy_cells(blocks)
        slots, times = zip(*map(self._place_rows, blocks), strict=True)
        self._advance(raw, np.concatenate(slots), np.concatenate(times))
        return np.split(raw, np.cumsum([len(block.values) for block in blocks])[:-1])

    def _copy_cells(self, blocks: list[Block]) -> np.ndarray:
        """Return the raw features of some blocks, with zeros for what comes from the history."""
        width, categories = blocks[0].values.shape[1], blocks[0].categories
        n_codes = self.with_group + (0 if categories is None else categories.shape[1])
        n_rows = sum(len(block.values) for block in blocks)
        raw, start = np.zeros((n_rows, self.history.count_numbers(width) + n_codes)), 0
        for block in blocks:
            part = raw[start : start + len(block.values)]
            part[:, :width] = block.values
            texts = [block.group] * self.with_group
            texts += [] if block.categories is None else list(block.categories.T)
            for column, cells in enumerate(texts, -n_codes):
                names, numbers = number_groups(cells, len(part))
                part[:, column] = hash_categories(names)[numbers]
            start += len(part)
        return raw

    def _place_rows(self, block: Block) -> tuple[np.ndarray, Any]:
        """Return the slot of each row's group, or -1 if it is unusable; and the times, or None."""
        names, numbers = number_groups(block.group, len(block.values))
        own_slots = [2 * self.groups.setdefault(name, len(self.groups)) for name in names]
        if 2 * len(self.groups) > len(self._clocks):
            self._grow(block.values.shape[1])
        slots = np.array(own_slots, np.int64)[numbers]
        if block.usable is not None:
            slots[~block.usable] = -1
        if self.history.clock:
            return slots, read_clock(block.index)
        self._order.check(block.index, block.group)
        return slots, None

    def _advance(self, raw: np.ndarray, slots: np.ndarray, times: np.ndarray | None) -> np.ndarray:
        """Take some rows into their histories, and write what is kept of those into `raw`.

        Return each row's AGE, NUMBER, IS_REPEAT and TIME_PASSED.
        """
        from pdd_stream.model import history_loops

        limits, steps = self._limits, np.zeros((len(raw), TIME_PASSED + 1))
        if not len(raw):
            return steps
        if times is None:
            limits, times = np.full(3, np.nan), np.zeros(len(raw))
        order = _sort_by_time(slots, times)
        self._n_recent = history_loops.follow_clock(
            limits, self._clocks, self._recent, self._n_recent, raw, times, order, slots, steps
        )
        smoothing = self.history.smoothing
        if smoothing is None:
            history_loops.roll(self._states, order, slots, steps, raw)
        else:
            memories = float(smoothing.level_rows), float(smoothing.move_rows)
            # Read-only arrays would have the loop compiled again.
            columns = smoothing.counters.copy(), smoothing.max_moves.copy()
            history_loops.smooth(self._states, *memories, *columns, order, slots, steps, raw)
        return steps

    def _grow(self, width: int) -> None:
        from pdd_stream.model.history_loops import ABSENCES, LATEST_TIME, LATEST_VALUES

        rolling, n_groups, n_old = self.history.rolling, len(self.groups), len(self._clocks)
        shape = (rolling, width) if rolling else (width, ABSENCES + 1)
        # A quarter more room is taken, and the old arrays are held while they are copied.
        n_slots = 2 * (n_groups + n_groups // 4)
        needed = (n_slots + n_old) * (8 * (math.prod(shape) + LATEST_VALUES + width) + 50)
        if needed > self.memory / 2:
            advice = "lower rolling" if rolling else "fit with temporal=False"
            raise InputError(
                f"The recent rows of {n_groups:,} groups take {format_size(needed)}, more than "
                f"the memory budget leaves; raise memory or {advice}."
            )
        clocks, states = np.zeros((n_slots, LATEST_VALUES + width)), np.zeros((n_slots, *shape))
        clocks[:, LATEST_TIME] = -np.inf
        if n_old:
            clocks[:n_old], states[:n_old] = self._clocks, self._states
        self._clocks, self._states = clocks, states


def _to_text(array: np.ndarray) -> str:
    return base64.b64encode(array.astype("<f8").tobytes()).decode()


def _from_text(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<f8")


def _sort_by_time(slots: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return the rows' order in time. One without a time stays behind its group's previous row."""
    order = times.argsort(kind="stable")
    if not math.isnan(times[order[-1]]):
        return order
    by_group = slots.argsort(kind="stable")
    known = np.nan_to_num(times[by_group], nan=-np.inf)
    has_own_key = ~np.isnan(times[by_group]) | (np.diff(slots[by_group], prepend=-2) != 0)
    keys = np.empty(len(times))
    keys[by_group] = known[np.flatnonzero(has_own_key)[has_own_key.cumsum() - 1]]
    return keys.argsort(kind="stable")


def _refuse_unsorted(slots: np.ndarray, times: np.ndarray) -> None:
    """Refuse rows that belong among earlier ones, unless they are in order among themselves."""
    is_placed = (slots >= 0) & ~np.isnan(times)
    slots, times = slots[is_placed], times[is_placed]
    n_late = np.count_nonzero(slots % 2)
    if n_late > UNSORTED_SHARE * len(slots) and is_unsorted(times, slots // 2):
        raise InputError(
            "The rows are not in time order, and do not all fit in memory at once; sort them by "
            "time, oldest first, or raise memory."
        )
