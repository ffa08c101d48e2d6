"""Wide rows as int16 codes, laid out for the staged scan."""

from typing import NamedTuple

import numpy as np

from pdd_stream.kernels import coding
from pdd_stream.kernels.coding import BOX_AXES, Coded, Codes
from pdd_stream.kernels.lanes import LANES
from pdd_stream.kernels.margins import LARGEST_NORM, coding_error
from pdd_stream.kernels.tree import LEAF, PANELS, Tree
from pdd_stream.runtime.threads import Threads, slices
from pdd_stream.store.arrays import aligned_empty, frozen
from pdd_stream.store.ordering import arrange_panels
from pdd_stream.store.wide.frames import Frame

# For each value of a block: centred, rotated, and as a code.
CODING_BYTES = 10
# Rows are rotated this many values at a time, which the second-level cache holds.
BLOCK_VALUES = 2**17
# If no row has a greater squared length in the frame, underflow would blunt the filter.
LEAST_NORM = 2.0**-20


class CodedRows(NamedTuple):
    tree: Tree
    codes: Codes
    frame: Frame


def exact_rows(tree: Tree) -> np.ndarray:
    return tree.rows64 if len(tree.rows64) else tree.rows32


def code_rows(plain: Tree, frame: Frame, threads: Threads, memory: int) -> CodedRows:
    """Code the rows that `plain` holds. On principal axes they are also ordered and boxed."""
    rows, divisors, width = exact_rows(plain), plain.divisors, len(plain.origin)
    affordable = memory // (CODING_BYTES * width * _block_rows(width))
    threads = Threads(min(threads.count, max(affordable, 1)))
    coded = _code(plain, frame, threads)
    if LEAST_NORM <= coded.tree.norms.max() < LARGEST_NORM:
        return coded
    # The sample behind the frame missed the rows that are farthest out.
    peak = 0.0
    for part in slices(len(rows), _block_rows(width)):
        points = rows[part] / divisors[part, None] if len(divisors) else rows[part]
        peak = max(peak, float(np.abs(points - frame.origin).max()))
    del coded
    return _code(plain, frame.scaled_for(peak), threads)


def coded_tree(
    plain: Tree, frame: Frame, order: np.ndarray, norms: np.ndarray, boxes: np.ndarray
) -> Tree:
    return plain._replace(
        scale=frame.scale,
        coding_error=coding_error(frame.ends, frame.axes is not None),
        origin=frozen(frame.origin),
        norms=frozen(norms),
        boxes=frozen(boxes),
        levels=frozen(np.array([0, len(boxes)] if len(boxes) else [0], np.int64)),
        row_of=frozen(order),
    )


def code_points(frame: Frame, rows: np.ndarray, divisors: np.ndarray, picks: np.ndarray) -> Coded:
    ends, count = frame.ends, len(picks)
    coded = Coded(
        frame.apply(rows, divisors, picks),
        np.empty(count * ends[-1] // 2, np.int32),
        np.empty((len(ends) - 1, count, 2), np.float32),
        np.empty(count, np.float32),
    )
    coding.encode(coded, ends, coded.words.view(np.int16))
    return coded


def nearby_order(
    frame: Frame, rows: np.ndarray, divisors: np.ndarray, threads: Threads
) -> np.ndarray:
    """The rows' numbers in an order that keeps near ones together, judging by the leading axes."""
    leading = np.empty((len(rows), LANES), np.float32)

    def project(part: slice) -> None:
        leading[part] = frame.apply(rows, divisors, np.arange(part.start, part.stop), panels=1)

    threads.map(project, slices(len(rows), _block_rows(rows.shape[1])))
    return arrange_panels(frozen(leading), threads)


def _block_rows(width: int) -> int:
    return max(BLOCK_VALUES // (LEAF * width), 1) * LEAF


def _code(plain: Tree, frame: Frame, threads: Threads) -> CodedRows:
    rows, ends, rotated = exact_rows(plain), frame.ends, frame.axes is not None
    order = nearby_order(frame, rows, plain.divisors, threads) if rotated else plain.row_of
    leaves = -(-plain.size // LEAF)
    nodes = -(-leaves // LANES) if rotated else 0
    codes = Codes(
        ends,
        aligned_empty((leaves * PANELS, int(ends[-1]) // 2, LANES)).view(np.int32),
        aligned_empty((leaves * PANELS, len(ends) - 1, 2, LANES)),
        aligned_empty((nodes, BOX_AXES, LANES)),
    )
    norms, boxes = aligned_empty((leaves * LEAF,)), aligned_empty((nodes, 2, BOX_AXES, LANES))
    boxes[-1:] = codes.centres[-1:] = np.inf  # for the children that the last node lacks

    def fill(part: slice) -> None:
        picks = order.take(np.arange(part.start, part.stop), mode="clip")
        coded = code_points(frame, rows, plain.divisors, picks)
        norms[part] = coded.norms
        coding.place(coded, codes, boxes, part.start // LEAF)

    threads.map(fill, slices(leaves * LEAF, _block_rows(rows.shape[1])))
    tree = coded_tree(plain, frame, order, norms, boxes)
    return CodedRows(tree, Codes(*map(frozen, codes)), frame)
