"""Quantizing wide Euclidean rows to int16 codes, which a search reads in stages of columns.

After each stage, rows that are already too far away drop out, and only the rest get an exact
distance. On principal axes the first stages say the most, but rotating the rows has a cost, so it
waits until enough queries have come. None of these choices can change a result.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pdd_stream.kernels import coding
from pdd_stream.kernels.coding import BOX_AXES, Coded, Codes
from pdd_stream.kernels.lanes import FULL_TILE, LANES, STRIP
from pdd_stream.kernels.margins import LARGEST_NORM, ROUNDOFF, coding_error
from pdd_stream.kernels.tree import LEAF, PANELS, Tree
from pdd_stream.runtime.memory import MEGABYTE
from pdd_stream.runtime.parallel import Threads, one_blas_thread, slices
from pdd_stream.search.trees import (
    aligned_empty,
    exact_rows,
    find_min_scale,
    frozen,
    scale_to,
    sort_into_leaves,
)

# With fewer columns, rows or values, a float32 scan is about as fast and has less to set up.
MIN_WIDTH, MIN_ROWS, MIN_VALUES = 48, 1024, 400_000
# Beyond this the margins for rounding would be too wide to filter anything.
MAX_WIDTH = 2**16
# Costs in float32 products: ordering a row, and finding the axes (for each cubed column).
ORDERING_COST, AXES_COST = 30_000, 12
# Rotating saves about this many float32 products for each that a plain scan would take.
ROTATION_SAVING = 0.4

AXES_SAMPLE_ROWS, TRIAL_ROWS, TRIAL_QUERIES = 4096, 512, 32
# Rotating pays if half of the axes leave at most this share of the rows in question.
MAX_SHARE_LEFT = 0.3
# Columns are sorted if, on a few rows, the first stage then holds this many times the variance.
VARIANCE_SAMPLE_ROWS, MIN_VARIANCE_GAIN = 128, 1.5
# Rows this many times as far out as most are left out of the mean and the axes.
REMOTE = 5
# Stages on principal axes start short, since most rows drop out early. The longest fits the cache.
FIRST_ENDS, STAGE = (0, 32, 64, 96, 128, 192, 256), 128

# For each value of a block: centred, rotated, and as a code.
CODING_BYTES = 10
# Rows are rotated this many values at a time, which the second-level cache holds.
BLOCK_VALUES = 2**17
# If no row has a greater squared length in the frame, underflow would blunt the filter.
MIN_NORM = 2.0**-20
NO_DIVISORS = frozen(np.empty(0))
_MEMBERS = frozen(np.arange(FULL_TILE, dtype=np.int32))


@dataclass(frozen=True, eq=False)
class Frame:
    """The coordinates of the codes: `(row - origin) * scale`, times the `axes` if there are any."""

    origin: np.ndarray
    scale: float
    axes: np.ndarray | None = None  # (panels, width, LANES) float32, the greatest variance first
    columns: np.ndarray | None = None  # without axes: an order of the padded columns, if any
    min_scale: float = 0.0  # see `find_min_scale`

    @cached_property
    def ends(self) -> np.ndarray:
        """The column at which each stage ends, after a 0. Columns are padded to whole lanes."""
        width = -(-len(self.origin) // LANES) * LANES
        starts = [*range(0, width, STAGE)]
        if self.axes is not None:
            starts = [*FIRST_ENDS[:-1], *range(FIRST_ENDS[-1], width, STAGE)]
        return frozen(np.array([start for start in starts if start + LANES < width] + [width]))

    def apply(
        self, rows: np.ndarray, divisors: np.ndarray, picks: np.ndarray, panels: int | None = None
    ) -> np.ndarray:
        """Return the picked rows in float32, on all the axes or on the first `panels` of them."""
        count, width = len(picks), int(self.ends[-1])
        centred = aligned_empty((count + FULL_TILE, width))
        centred[count:], centred[:, len(self.origin) :] = 0, 0
        picks = frozen(picks.astype(np.int32, copy=False))
        coding.centre(frozen(rows), divisors, picks, frozen(self.origin), self.scale, centred)
        if self.axes is None:
            ordered = centred if self.columns is None else centred.take(self.columns, axis=1)
            return ordered[:count]
        axes = frozen(self.axes[:panels])
        rotated = aligned_empty((count, len(axes) * LANES))
        sums = aligned_empty((FULL_TILE, STRIP))
        coding.rotate(centred, count, axes, _MEMBERS, sums, rotated)
        return rotated

    def encode(
        self, rows: np.ndarray, picks: np.ndarray, divisors: np.ndarray = NO_DIVISORS
    ) -> Coded:
        """Return the codes of the picked rows."""
        ends, count = self.ends, len(picks)
        coded = Coded(
            self.apply(rows, divisors, picks),
            np.empty(count * ends[-1] // 2, np.int32),
            np.empty((len(ends) - 1, count, 2), np.float32),
            np.empty(count, np.float32),
        )
        coding.encode(coded, ends, coded.words.view(np.int16))
        return coded

    def sort(
        self, rows: np.ndarray, threads: Threads, divisors: np.ndarray = NO_DIVISORS
    ) -> np.ndarray:
        """Return the rows' numbers in an order that keeps them together on the leading axes."""
        leading = np.empty((len(rows), LANES), np.float32)

        def project(part: slice) -> None:
            leading[part] = self.apply(rows, divisors, np.arange(part.start, part.stop), panels=1)

        threads.map(project, slices(len(rows), _block_rows(rows.shape[1])))
        order = sort_into_leaves(frozen(leading), threads)
        # Each whole leaf is halved twice more on its widest axis, which sorts it into panels.
        for part in slices(len(order) // LEAF * LEAF, 16 * LEAF):
            for size in (LEAF, 2 * LANES):
                groups = order[part].reshape(-1, size)
                members = leading[groups.T]
                widest = members.var(axis=0).argmax(axis=1)
                ranks = members[:, np.arange(len(groups)), widest].T.argsort(axis=1)
                groups[:] = np.take_along_axis(groups, ranks, axis=1)
        return order

    def scaled_for(self, peak: float) -> "Frame":
        """Return this frame with a scale that brings `peak` well within range, if one may."""
        return replace(self, scale=max(scale_to(peak, 20), self.min_scale))


class CodedRows(NamedTuple):
    """The codes of some rows, and a tree that holds the exact rows in the order of the codes."""

    tree: Tree
    codes: Codes
    frame: Frame


class Quantizer:
    """Encodes a tree's rows for its first search, and again on principal axes once that pays.

    Threads and forked processes can share it: at worst, two of them build the same codes. Codes
    that were made earlier can be given, and are then never replaced.
    """

    def __init__(self, tree: Tree, coded: CodedRows | None = None) -> None:
        self._tree, self._coded, self._is_final = tree, coded, coded is not None
        self._n_queries = self._n_expected = 0

    def expect(self, queries: int) -> None:
        """Announce so many more queries, so that the first of them already gets the best codes."""
        self._n_expected = self._n_queries + queries

    def prepare(self, queries: int, threads: Threads, memory: int) -> CodedRows:
        """Return the codes for so many more queries. Making them may take `memory` for a while."""
        self._n_queries += queries
        tree, coded = self._tree, self._coded
        rows, width = exact_rows(tree), len(tree.origin)
        # The plan allows four bytes for each value, of which codes take a little over two.
        rotating = (
            not self._is_final
            and rotation_pays(tree.size, width, max(self._n_queries, self._n_expected))
            and principal_bytes(width) <= 4 * rows.size + memory
        )
        if coded is None or rotating:
            coded = self._coded = None  # to make room
            frame = (fit_principal_frame if rotating else _fit_sorted_frame)(rows, tree.divisors)
            coded = encode_rows(tree, frame, threads, memory + rows.size)
            self._coded, self._is_final = coded, rotating
        return coded


def is_wide(size: int, width: int) -> bool:
    return MIN_WIDTH <= width <= MAX_WIDTH and size >= max(MIN_ROWS, MIN_VALUES / width)


def rotated_queries_pay(size: int, width: int) -> bool:
    """Return whether a query saves more on so many rotated rows than its own rotation costs."""
    return ROTATION_SAVING * size > width


def rotation_pays(size: int, width: int, queries: float) -> bool:
    """Return whether so many queries save more than rotating and ordering the rows costs."""
    cost = (size + _axes_sample_size(size) + AXES_COST * width) * width**2
    return queries * width * (ROTATION_SAVING * size - width) > cost + size * ORDERING_COST


def _fit_plain_frame(rows: np.ndarray, divisors: np.ndarray) -> Frame:
    """Fit a frame without axes to a handful of the rows."""
    every = len(rows) // 15 + 1
    few = rows[::every] / (divisors[::every, None] if len(divisors) else np.ones(1))
    origin = np.sort(few, axis=0)[len(few) // 2].copy()
    frame = Frame(origin, 1.0, min_scale=find_min_scale(few - origin))
    return frame.scaled_for(float(np.abs(few - origin).max()))


def _fit_sorted_frame(rows: np.ndarray, divisors: np.ndarray) -> Frame:
    """Fit a plain frame with the widest columns first, if that lets the early stages say more."""
    plain = _fit_plain_frame(rows, divisors)
    if len(plain.ends) <= 2:
        return plain
    picks = np.arange(0, len(rows), len(rows) // VARIANCE_SAMPLE_ROWS + 1)
    spreads = plain.apply(rows, divisors, picks).var(axis=0, dtype=np.float64)
    columns = np.argsort(-spreads, kind="stable")
    uneven = spreads[columns[:STAGE]].sum() > MIN_VARIANCE_GAIN * spreads[:STAGE].sum()
    return replace(plain, columns=columns) if uneven else plain


def _axes_sample_size(rows: int) -> int:
    # A single thread finds the axes, so small tables get a small sample.
    return min(max(rows // 4, 2 * TRIAL_ROWS), AXES_SAMPLE_ROWS, rows)


def principal_bytes(width: int) -> int:
    """Return the memory for finding axes: LAPACK's work space, and a block of the sample."""
    return 40 * width**2 + 16 * TRIAL_ROWS * width + 2 * MEGABYTE


def fit_principal_frame(rows: np.ndarray, divisors: np.ndarray = NO_DIVISORS) -> Frame:
    """Fit a frame on the principal axes of a sample, or a plain one if those prune too little."""
    plain, width = _fit_plain_frame(rows, divisors), rows.shape[1]
    picks = np.random.default_rng(0).choice(len(rows), _axes_sample_size(len(rows)), replace=False)
    trial = plain.apply(rows, divisors, picks[:TRIAL_ROWS])[:, :width]
    remote = REMOTE * float(np.quantile(np.linalg.norm(trial, axis=1), 0.9))
    count, sums, products = 0, np.zeros(width), np.zeros((width, width))
    with one_blas_thread():
        for part in slices(len(picks), TRIAL_ROWS):
            block = plain.apply(rows, divisors, picks[part])[:, :width]
            block = block[np.linalg.norm(block, axis=1) <= remote]
            count, sums = count + len(block), sums + block.sum(axis=0)
            products += block.T @ block
        mean = sums / count
        products -= np.outer(sums, mean)
        try:
            axes = np.linalg.eigh(products)[1]
        except np.linalg.LinAlgError:
            return plain
        # The margins rest on this, so it is not taken on trust.
        orthonormal = np.linalg.norm(axes.T @ axes - np.eye(width)) <= ROUNDOFF
        if not (orthonormal and _axes_prune(trial - mean, axes[:, width // 2 :])):
            return plain
    padded = np.zeros((width, plain.ends[-1]), np.float32)
    padded[:, :width] = axes[:, ::-1]
    panels = aligned_empty((padded.shape[1] // LANES, width, LANES))
    panels[:] = padded.reshape(width, -1, LANES).swapaxes(0, 1)
    return replace(plain, origin=plain.origin + mean / plain.scale, axes=panels)


def _axes_prune(points: np.ndarray, leading: np.ndarray) -> bool:
    """Return whether the `leading` axes alone put most rows beyond a query's nearest other row."""

    def squared_distances(some: np.ndarray) -> np.ndarray:
        norms = np.square(some).sum(axis=1)
        return norms[:TRIAL_QUERIES, None] + norms - 2 * some[:TRIAL_QUERIES] @ some.T

    nearest = np.sort(squared_distances(points), axis=1)[:, 1:2]
    return bool(np.mean(squared_distances(points @ leading) <= nearest) <= MAX_SHARE_LEFT)


def encode_rows(plain: Tree, frame: Frame, threads: Threads, memory: int) -> CodedRows:
    """Encode the rows that `plain` holds. On principal axes they are also sorted and boxed."""
    rows, divisors, width = exact_rows(plain), plain.divisors, len(plain.origin)
    affordable = memory // (CODING_BYTES * width * _block_rows(width))
    threads = Threads(min(threads.count, max(affordable, 1)))
    coded = _encode(plain, frame, threads)
    if MIN_NORM <= coded.tree.norms.max() < LARGEST_NORM:
        return coded
    # The sample behind the frame missed the rows that are farthest out.
    peak = 0.0
    for part in slices(len(rows), _block_rows(width)):
        points = rows[part] / divisors[part, None] if len(divisors) else rows[part]
        peak = max(peak, float(np.abs(points - frame.origin).max()))
    del coded
    return _encode(plain, frame.scaled_for(peak), threads)


def build_coded_tree(
    plain: Tree, frame: Frame, order: np.ndarray, norms: np.ndarray, boxes: np.ndarray
) -> Tree:
    """Return the tree that goes with some codes: the exact rows of `plain`, in their `order`."""
    return plain._replace(
        scale=frame.scale,
        coding_error=coding_error(frame.ends, frame.axes is not None),
        origin=frozen(frame.origin),
        norms=frozen(norms),
        boxes=frozen(boxes),
        levels=frozen(np.array([0, len(boxes)] if len(boxes) else [0], np.int64)),
        row_of=frozen(order),
    )


def _block_rows(width: int) -> int:
    return max(BLOCK_VALUES // (LEAF * width), 1) * LEAF


def _encode(plain: Tree, frame: Frame, threads: Threads) -> CodedRows:
    rows, ends, rotated = exact_rows(plain), frame.ends, frame.axes is not None
    order = frame.sort(rows, threads, plain.divisors) if rotated else plain.row_of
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
        coded = frame.encode(rows, picks, plain.divisors)
        norms[part] = coded.norms
        coding.place(coded, codes, boxes, part.start // LEAF)

    threads.map(fill, slices(leaves * LEAF, _block_rows(rows.shape[1])))
    tree = build_coded_tree(plain, frame, order, norms, boxes)
    return CodedRows(tree, Codes(*map(frozen, codes)), frame)
