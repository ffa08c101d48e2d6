"""Building a tree: ordering rows into leaves, packing panels, and measuring boxes.

Boxes are measured after the rows are placed, so a split need only be good, not exact. That
allows a counting sort on coarse keys in place of finding medians.
"""

from typing import NamedTuple

import numpy as np

from pdd_stream.kernels.jit import inline, kernel, routine
from pdd_stream.kernels.lanes import (
    LANES,
    absolute,
    highest,
    load,
    lowest,
    maximum,
    minimum,
    multiply_add,
    prefetch,
    splat,
    store,
)
from pdd_stream.kernels.structs import struct
from pdd_stream.kernels.tree import PANELS

BINS = 256
MAX_CUTS = 8
MAX_RESORTS = 6


@struct
class TypedRows(NamedTuple):
    """Rows in one of two types, the other being empty, so that sorting is compiled only once."""

    rows32: np.ndarray
    rows64: np.ndarray


@inline
def _value(rows: TypedRows, row: int, column: int) -> np.float64:
    return rows.rows64[row, column] if len(rows.rows64) else np.float64(rows.rows32[row, column])


@struct
class Sorter(NamedTuple):
    """Scratch space for one thread. Threads share the first three, each in its own range."""

    order: np.ndarray  # (size,) int32: the rows in leaf order, once all splits are made
    moved: np.ndarray  # (size,) int32
    keys: np.ndarray  # (size,) uint8
    ends: np.ndarray  # (BINS,) int64
    crowds: np.ndarray  # (MAX_CUTS, 2) int64
    columns: np.ndarray  # (4, width) float64
    stack: np.ndarray  # (32 * MAX_CUTS, 2) int64
    leaf: int  # so many rows, a power of two, are not split any further


@routine
def _sort(
    rows: TypedRows, sorter: Sorter, start: int, stop: int, column: int, low: float, high: float
) -> int:
    """Sort a range into bins of one column, and return how many; `sorter.ends` gets their ends."""
    order, moved, keys = sorter.order[start:stop], sorter.moved[start:stop], sorter.keys[start:stop]
    ends, bins = sorter.ends, min(BINS, (stop - start) // 4 + 2)
    per_unit = min(bins / (high - low), 1e300)
    for key in range(bins):
        ends[key] = 0
    for at in range(len(order)):
        moved[at] = order[at]
        ahead = order[min(at + 24, len(order) - 1)] * sorter.columns.shape[1] + column
        if len(rows.rows64):
            prefetch(rows.rows64, ahead)
        else:
            prefetch(rows.rows32, ahead)
        place = (_value(rows, np.uint32(order[at]), np.uint64(column)) - low) * per_unit
        keys[at] = coarse = np.uint8(min(max(place, 0.0), bins - 1.0))
        ends[coarse] += 1
    total = 0
    for key in range(bins):
        ends[key], total = total, total + ends[key]
    for at in range(len(order)):
        key = keys[at]
        order[np.uint64(ends[key])] = moved[at]
        ends[key] += 1
    return bins


@routine
def _find_crowd(sorter: Sorter, bins: int, start: int, cut: int, number: int) -> None:
    """Note the range of the bin in which `cut` falls."""
    key = 0
    while key < bins - 1 and start + sorter.ends[key] <= cut:
        key += 1
    sorter.crowds[number, 0] = start + (sorter.ends[key - 1] if key else 0)
    sorter.crowds[number, 1] = start + sorter.ends[key]


@routine
def _widest(rows: TypedRows, sorter: Sorter, start: int, stop: int, stride: int) -> int:
    """Measure every `stride`-th row, and return the column of the greatest spread."""
    mean, spread = sorter.columns[0], sorter.columns[1]
    low, high = sorter.columns[2], sorter.columns[3]
    for column in range(len(mean)):
        mean[column], spread[column], low[column], high[column] = 0.0, 0.0, np.inf, -np.inf
    share = 1 / len(range(start, stop, stride))
    for at in range(start, stop, stride):
        row = np.uint32(sorter.order[at])
        for column in range(len(mean)):
            value = _value(rows, row, np.uint64(column))
            mean[column] += value * share
            low[column], high[column] = min(low[column], value), max(high[column], value)
    for at in range(start, stop, stride):
        row = np.uint32(sorter.order[at])
        for column in range(len(mean)):
            spread[column] += abs(_value(rows, row, np.uint64(column)) - mean[column])
    widest = 0
    for column in range(len(mean)):
        if low[column] == high[column]:
            spread[column] = 0.0
        if spread[column] > spread[widest]:
            widest = column
    return widest


@routine
def _split(rows: TypedRows, sorter: Sorter, start: int, stop: int) -> int:
    """Sort a range along its widest column. Return the length of its parts, or 0 if it is final."""
    if stop - start <= sorter.leaf:
        return 0
    spread = sorter.columns[1]
    column = _widest(rows, sorter, start, stop, max((stop - start) // 48, 11))
    if spread[column] == 0:
        column = _widest(rows, sorter, start, stop, np.int64(1))
        if spread[column] == 0:
            return 0
    # Parts are a power of two of leaves, so that every sixteen of them are one subtree.
    halvings = rivals = 0
    while sorter.leaf << halvings < stop - start:
        halvings += 1
    for other in range(len(spread)):
        rivals += 2 * spread[other] > spread[column]
    fair_share = halvings // rivals
    step = sorter.leaf << (halvings - (3 if fair_share > 3 else 2 if fair_share > 1 else 1))
    low, high = sorter.columns[2, column], sorter.columns[3, column]
    bins = _sort(rows, sorter, start, stop, column, low, high)
    cuts = (stop - start - 1) // step
    for number in range(cuts):
        _find_crowd(sorter, bins, start, start + (number + 1) * step, number)
    # Heavy tails and ties crowd many rows into the bin of a cut. Sort those on their own range,
    # and then by other columns, so that copies of a row stay together.
    sorted_up_to = start
    for number in range(cuts):
        if sorter.crowds[number, 1] <= sorted_up_to:
            continue
        sorted_up_to = sorter.crowds[number, 1]
        along = column
        for _ in range(MAX_RESORTS):
            first, last = sorter.crowds[number, 0], sorter.crowds[number, 1]
            if last - first <= step // 4:
                break
            widest = _widest(rows, sorter, first, last, (last - first) // 24 + 1)
            along = along if spread[along] else widest
            if not spread[along]:
                break
            low, high = sorter.columns[2, along], sorter.columns[3, along]
            bins = _sort(rows, sorter, first, last, along, low, high)
            _find_crowd(sorter, bins, first, start + (number + 1) * step, number)
    return step


@kernel
def arrange(rows: TypedRows, sorter: Sorter, start: int, stop: int, once: bool) -> int:
    """Split a range down to leaves; or split it `once` and return the length of its parts."""
    stack, size = sorter.stack, 1
    stack[0, 0], stack[0, 1] = start, stop
    while size:
        size -= 1
        start, stop = stack[size, 0], stack[size, 1]
        step = _split(rows, sorter, start, stop)
        if once:
            return step
        if step > sorter.leaf:
            for first in range(start, stop, step):
                stack[size, 0], stack[size, 1] = first, min(first + step, stop)
                size += 1
    return 0


@kernel
def pack(
    rows: np.ndarray,
    order: np.ndarray,
    origin: np.ndarray,
    scale: float,
    panels: np.ndarray,
    first: int,
    last: int,
) -> None:
    """Fill the panels from `first` to `last` with rows in the tree's frame."""
    for panel in range(first, last):
        target = panels[panel]
        for lane in range(LANES):
            slot = panel * LANES + lane
            prefetch(rows, order[min(slot + 2 * LANES, len(order) - 1)] * len(origin))
            row = rows[order[min(slot, len(order) - 1)]]
            for column in range(len(origin)):
                target[column, lane] = (row[column] - origin[column]) * scale


@kernel
def measure(
    panels: np.ndarray, norms: np.ndarray, boxes: np.ndarray, first: int, last: int
) -> float:
    """Fill `norms` and `boxes`, unless empty, for a range of leaves. Return their peak value."""
    width, peak = panels.shape[1], splat(0.0)
    for leaf in range(first, last):
        for panel in range(leaf * PANELS, (leaf + 1) * PANELS):
            squares = splat(0.0)
            for column in range(width):
                values = load(panels, (panel * width + column) * LANES)
                squares = multiply_add(values, values, squares)
                peak = maximum(peak, absolute(values))
            if len(norms):
                store(norms, panel * LANES, squares)
        for column in range(width if len(boxes) else 0):
            low = high = load(panels, (leaf * PANELS * width + column) * LANES)
            for panel in range(leaf * PANELS + 1, (leaf + 1) * PANELS):
                values = load(panels, (panel * width + column) * LANES)
                low, high = minimum(low, values), maximum(high, values)
            boxes[leaf >> 4, 0, column, leaf & (LANES - 1)] = lowest(low)
            boxes[leaf >> 4, 1, column, leaf & (LANES - 1)] = highest(high)
    return highest(peak)


@kernel
def fits_float32(values: np.ndarray) -> bool:
    """Whether float32 holds each of the flat float64 `values` exactly."""
    for start in range(0, len(values), 4096):
        lost = False
        for value in values[start : start + 4096]:
            lost |= np.float64(np.float32(value)) != value
        if lost:
            return False
    return True


@kernel
def group_by_cell(cells: np.ndarray, starts: np.ndarray, order: np.ndarray) -> None:
    """Fill `order` with the row numbers, cell after cell. `starts` advance to the cells' ends."""
    for number in range(len(cells)):
        order[starts[cells[number]]] = number
        starts[cells[number]] += 1
