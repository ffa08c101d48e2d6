"""The frame in which wide rows are coded: a centre, a scale, and perhaps principal axes.

Any frame gives the same results. A good one only lets searches stop sooner.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pdd_stream.kernels import coding
from pdd_stream.kernels.lanes import FULL_TILE, LANES, STRIP
from pdd_stream.kernels.margins import ROUNDOFF
from pdd_stream.runtime.budget import MEGABYTE
from pdd_stream.runtime.host.blas import one_blas_thread
from pdd_stream.runtime.threads import slices
from pdd_stream.store.arrays import aligned_empty, frozen

SAMPLE_ROWS, TRIAL_ROWS, PROBES = 4096, 512, 32
# Rotating pays if half of the axes leave at most this share of the rows in question.
MOST_LEFT = 0.3
# Columns are put in order if, on a glance, the first stage then holds this many times the variance.
GLANCE_ROWS, UNEVEN = 128, 1.5
# Rows this many times as far out as most are left out of the mean and the axes.
REMOTE = 5
# Stages on principal axes start short, since most rows drop out early. The longest fits the cache.
FIRST_ENDS, STAGE = (0, 32, 64, 96, 128, 192, 256), 128
NO_DIVISORS = frozen(np.empty(0))
_MEMBERS = frozen(np.arange(FULL_TILE, dtype=np.int32))


@dataclass(frozen=True, eq=False)
class Frame:
    """A point is `(row - origin) * scale`, times the `axes` if there are any."""

    origin: np.ndarray
    scale: float
    axes: np.ndarray | None = None  # (panels, width, LANES) float32, the greatest variance first
    columns: np.ndarray | None = None  # without axes: an order of the padded columns, if any

    @cached_property
    def ends(self) -> np.ndarray:
        """0, and the column at which each stage ends. Columns are padded to whole lanes."""
        width = -(-len(self.origin) // LANES) * LANES
        starts = [*range(0, width, STAGE)]
        if self.axes is not None:
            starts = [*FIRST_ENDS[:-1], *range(FIRST_ENDS[-1], width, STAGE)]
        return frozen(np.array([start for start in starts if start + LANES < width] + [width]))

    def apply(
        self, rows: np.ndarray, divisors: np.ndarray, picks: np.ndarray, panels: int | None = None
    ) -> np.ndarray:
        """The picked rows in float32, on all the axes or on the first `panels` of them."""
        count, width = len(picks), int(self.ends[-1])
        centred = aligned_empty((count + FULL_TILE, width))
        centred[count:], centred[:, len(self.origin) :] = 0, 0
        picks = frozen(picks.astype(np.int32, copy=False))
        coding.centre(frozen(rows), divisors, picks, frozen(self.origin), self.scale, centred)
        if self.axes is None:
            ordered = centred if self.columns is None else centred.take(self.columns, axis=1)
            return ordered[:count]
        axes = frozen(self.axes[:panels])
        rotated, sums = (
            aligned_empty((count, len(axes) * LANES)),
            aligned_empty((FULL_TILE, STRIP)),
        )
        coding.rotate(centred, count, axes, _MEMBERS, sums, rotated)
        return rotated

    def scaled_for(self, peak: float) -> "Frame":
        """This frame, with a scale that brings `peak` to where float32 has room on both sides."""
        return replace(self, scale=math.ldexp(1.0, min(20 - math.frexp(peak)[1], 500)))


def plain_frame(rows: np.ndarray, divisors: np.ndarray = NO_DIVISORS) -> Frame:
    """A frame without axes, from a glance at the rows."""
    every = len(rows) // 15 + 1
    few = rows[::every] / (divisors[::every, None] if len(divisors) else np.ones(1))
    origin = np.sort(few, axis=0)[len(few) // 2].copy()
    return Frame(origin, 1.0).scaled_for(float(np.abs(few - origin).max()))


def ordered_frame(rows: np.ndarray, divisors: np.ndarray = NO_DIVISORS) -> Frame:
    """A plain frame with the widest columns first, where that lets the early stages say more."""
    plain = plain_frame(rows, divisors)
    if len(plain.ends) <= 2:
        return plain
    picks = np.arange(0, len(rows), len(rows) // GLANCE_ROWS + 1)
    spreads = plain.apply(rows, divisors, picks).var(axis=0, dtype=np.float64)
    columns = np.argsort(-spreads, kind="stable")
    uneven = spreads[columns[:STAGE]].sum() > UNEVEN * spreads[:STAGE].sum()
    return replace(plain, columns=columns) if uneven else plain


def sample_size(rows: int) -> int:
    """The rows that the axes are found on. One thread does that, so few rows get few."""
    return min(max(rows // 4, 2 * TRIAL_ROWS), SAMPLE_ROWS, rows)


def principal_bytes(width: int) -> int:
    """What `principal_frame` takes: LAPACK's copies and work space, and a block of the sample."""
    return 40 * width**2 + 16 * TRIAL_ROWS * width + 2 * MEGABYTE


def principal_frame(rows: np.ndarray, divisors: np.ndarray = NO_DIVISORS) -> Frame:
    """A frame on the principal axes of a sample; a plain one if those would prune too little."""
    plain, width = plain_frame(rows, divisors), rows.shape[1]
    picks = np.random.default_rng(0).choice(len(rows), sample_size(len(rows)), replace=False)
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
        if not (orthonormal and _prunes(trial - mean, axes[:, width // 2 :])):
            return plain
    padded = np.zeros((width, plain.ends[-1]), np.float32)
    padded[:, :width] = axes[:, ::-1]
    panels = aligned_empty((padded.shape[1] // LANES, width, LANES))
    panels[:] = padded.reshape(width, -1, LANES).swapaxes(0, 1)
    return Frame(plain.origin + mean / plain.scale, plain.scale, panels)


def _prunes(points: np.ndarray, leading: np.ndarray) -> bool:
    """Whether the `leading` axes alone put most rows beyond a probe's nearest other row."""

    def squared_gaps(some: np.ndarray) -> np.ndarray:
        norms = np.square(some).sum(axis=1)
        return norms[:PROBES, None] + norms - 2 * some[:PROBES] @ some.T

    nearest = np.sort(squared_gaps(points), axis=1)[:, 1:2]
    return bool(np.mean(squared_gaps(points @ leading) <= nearest) <= MOST_LEFT)
