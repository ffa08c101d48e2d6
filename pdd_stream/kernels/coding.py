"""Turning points into int16 codes for the staged scan: centring, rotating and rounding.

The columns are cut into *stages*. In each, a point has a step, and codes that count such steps.
Two codes make one 32-bit *word*. `margins` bounds what all of this loses.
"""

import math
from typing import NamedTuple

import numpy as np

from pdd_stream.kernels.jit import kernel
from pdd_stream.kernels.lanes import (
    FULL_TILE,
    LANES,
    STRIP,
    STRIP_PANELS,
    add,
    float_row,
    float_tile,
    load,
    multiply,
    multiply_add,
    prefetch,
    splat,
    store,
    store_rounded,
    total,
)
from pdd_stream.kernels.margins import CHUNK, LARGEST_QUERY, LONGEST_CODE, MIN_STEP
from pdd_stream.kernels.structs import struct
from pdd_stream.kernels.tree import LEAF

BOX_AXES = 32


@struct
class Coded(NamedTuple):
    """A batch of points. Codes lie stage after stage, so that a stage of all is contiguous."""

    rotated: np.ndarray  # (points or more, padded width) float32: what the codes stand for
    words: np.ndarray  # (points * padded width / 2,) int32
    factors: np.ndarray  # (stages, points, 2) float32: the step, and the length still to come
    norms: np.ndarray  # (points,) float32 squared lengths, as decoded


@struct
class Codes(NamedTuple):
    """The rows of a tree, by panel."""

    ends: np.ndarray  # (stages + 1,) int64: 0, and the column at which each stage ends
    words: np.ndarray  # (panels, padded width / 2, LANES) int32
    factors: np.ndarray  # (panels, stages, 2, LANES) float32: as in `Coded`, times -2
    centres: np.ndarray  # (nodes, BOX_AXES, LANES) float32: the mean of each leaf


@kernel
def centre(
    rows: np.ndarray,
    divisors: np.ndarray,
    picks: np.ndarray,
    origin: np.ndarray,
    scale: float,
    centred: np.ndarray,
) -> None:
    """Write the picked rows in the tree's frame to the first rows and columns of `centred`."""
    width = len(origin)
    for number in range(len(picks)):
        ahead = np.int64(picks[min(number + 2, len(picks) - 1)]) * width
        for column in range(0, min(width, 8 * LANES), LANES):
            prefetch(rows, ahead + column)
        row, target = rows[picks[number]], centred[number]
        divisor = divisors[picks[number]] if len(divisors) else 1.0
        for column in range(width):
            value = row[column] / divisor if len(divisors) else np.float64(row[column])
            moved = np.float32((value - origin[column]) * scale)
            target[column] = min(max(moved, np.float32(-LARGEST_QUERY)), np.float32(LARGEST_QUERY))


@kernel
def rotate(
    centred: np.ndarray,
    count: int,
    axes: np.ndarray,
    members: np.ndarray,
    sums: np.ndarray,
    rotated: np.ndarray,
) -> None:
    """Write to `rotated` the products of `count` rows with `axes` (panels, width, LANES).

    `centred` has room for whole tiles. `members` counts from 0 to a tile's size.
    """
    width, stride = axes.shape[1], centred.shape[1]
    for panel in range(0, len(axes), STRIP_PANELS):
        parts = min(len(axes) - panel, STRIP_PANELS)
        apart = (parts - 1) * width * LANES  # a strip that lacks a panel takes its first twice
        for start in range(0, width, CHUNK):
            at, columns = (panel * width + start) * LANES, min(CHUNK, width - start)
            for first in range(0, count, FULL_TILE):
                size, source = min(count - first, FULL_TILE), first * stride + start
                if size > 1:
                    float_tile(axes, at, apart, columns, centred, source, stride, members, 0, sums)
                else:
                    float_row(axes, at, apart, columns, centred, source, stride, members, 0, sums)
                for part in range(parts):
                    for member in range(size):
                        to = (first + member) * rotated.shape[1] + (panel + part) * LANES
                        before = load(rotated, to) if start else splat(0.0)
                        store(rotated, to, add(before, load(sums, member * STRIP + part * LANES)))


@kernel
def encode(coded: Coded, ends: np.ndarray, codes: np.ndarray) -> None:
    """Fill `coded` from its `rotated`. `codes` are its words, seen as int16."""
    count = len(coded.norms)
    for point in range(count):
        norm = 0.0
        for stage in range(len(ends) - 2, -1, -1):
            columns = ends[stage + 1] - ends[stage]
            at = point * coded.rotated.shape[1] + ends[stage]
            squares = splat(0.0)
            for column in range(0, columns, LANES):
                values = load(coded.rotated, at + column)
                squares = multiply_add(values, values, squares)
            step = np.float32(max(math.sqrt(total(squares)) * (1 / LONGEST_CODE), MIN_STEP))
            per_unit, squares = splat(np.float32(1) / step), splat(0.0)
            for column in range(0, columns, LANES):
                steps = multiply(load(coded.rotated, at + column), per_unit)
                steps = store_rounded(codes, count * ends[stage] + point * columns + column, steps)
                squares = multiply_add(steps, steps, squares)
            coded.factors[stage, point, 0], coded.factors[stage, point, 1] = step, math.sqrt(norm)
            norm += np.float64(total(squares)) * step * step
        coded.norms[point] = norm


@kernel
def place(coded: Coded, codes: Codes, boxes: np.ndarray, first: int) -> None:
    """Copy whole leaves, from leaf `first` on, to their panels, and measure any boxes."""
    count = len(coded.norms)
    for stage in range(len(codes.ends) - 1):
        start, words = codes.ends[stage] >> 1, (codes.ends[stage + 1] - codes.ends[stage]) >> 1
        for point in range(count):
            panel, lane = (first * LEAF + point) >> 4, point & (LANES - 1)
            source = coded.words[count * start + point * words :]
            target = codes.words[panel, start:]
            for word in range(words):
                target[word, lane] = source[word]
            for factor in range(2):
                codes.factors[panel, stage, factor, lane] = -2 * coded.factors[stage, point, factor]
    for leaf in range(count // LEAF if len(boxes) else 0):
        node, child = (first + leaf) >> 4, (first + leaf) & (LANES - 1)
        for axis in range(BOX_AXES):
            low, high, summed = np.float32(np.inf), np.float32(-np.inf), np.float32(0)
            for point in range(LEAF):
                value = coded.rotated[np.uint64(leaf * LEAF + point), axis]
                low, high, summed = min(low, value), max(high, value), summed + value
            boxes[node, 0, axis, child], boxes[node, 1, axis, child] = low, high
            codes.centres[node, axis, child] = summed / LEAF
