"""What the report shows of all the rows: counts, a histogram, samples and the highest scores."""

from itertools import pairwise
from typing import Any

import numpy as np

from pdd_stream.model import ScoreChunk
from pdd_stream.model.explanation import explain_rows
from pdd_stream.model.fitted import Fitted
from pdd_stream.model.scoring import block_of
from pdd_stream.runtime.memory import MEGABYTE
from pdd_stream.runtime.parallel import Threads, slices
from pdd_stream.runtime.sampling import BottomK, row_keys
from pdd_stream.search.index import Index
from pdd_stream.tables.blocks import Block, join_blocks
from pdd_stream.tables.ids import spell_id

WORST_ROWS = 20
ROWS_DRAWN = 4000
# The histogram has this many bins up to the threshold, and twice as many above it.
BINS_ACCEPTED = 30
# The coverage curve is measured on whole rows, so wide ones make for a smaller sample.
CURVE_VALUES = 400_000
CURVE_POINTS = 60
DRAWING_BYTES = 24 * MEGABYTE
# A column is given as a reason if it has this much of the first reason's share.
MIN_REASON_SHARE = 0.02


class Overview:
    """Gathers its figures in one pass, within `reserved` bytes. Without rows it shows the model.

    Attributes:
        edges, counts: the histogram of the scores. The last count is of all beyond the last edge.
        axes: the two directions on which points are drawn, or None if the rows have at most two
            columns, and are drawn as they are.
        worst: the score, position, prototype and cells of the highest-scoring rows, in order.
    """

    def __init__(self, fitted: Fitted) -> None:
        self.fitted, dimensions = fitted, fitted.preprocessor.dimensions
        self.reserved = DRAWING_BYTES + 5 * WORST_ROWS * 8 * fitted.width
        self.scored = self.rejected = self.skipped = self.outside_conditions = 0
        self.edges = _choose_edges(fitted)
        self.counts = np.zeros(len(self.edges), np.int64)
        self.axes: np.ndarray | None = None
        if dimensions > min(fitted.width, 2) or fitted.groups is not None:
            self._centre, self.axes = _find_principal_axes(fitted)
        self.worst: list[tuple[float, int, int, Block]] = []
        self._drawn = BottomK(ROWS_DRAWN)
        self._sampled = BottomK(min(ROWS_DRAWN, CURVE_VALUES // dimensions + 1))

    def add(self, chunk: ScoreChunk) -> None:
        """Take the next chunk of the pass."""
        usable = chunk.label != 0
        self.scored += int(np.count_nonzero(usable))
        self.skipped += int(np.count_nonzero(~usable))
        self.rejected += int(np.count_nonzero(chunk.label < 0))
        if chunk.outside_conditions is not None:
            self.outside_conditions += int(np.count_nonzero(chunk.outside_conditions & usable))
        self.count_scores(chunk.score[usable])
        keys = row_keys(chunk.start, len(chunk))
        chosen = usable & (keys < self._drawn.cutoff)
        places = self.place(block_of(chunk).values[chosen], chunk.score[chosen])
        self._drawn.offer(keys[chosen], places, chunk.label[chosen])
        self._sampled.offer(np.where(self._has_point(chunk.score), keys, np.inf), chunk.values)
        self.keep_worst(chunk, usable)

    def count_scores(self, scores: np.ndarray) -> None:
        """Add scores to the histogram."""
        bins = np.searchsorted(self.edges[1:], scores)
        self.counts += np.bincount(bins, minlength=len(self.counts))

    def keep_worst(self, chunk: ScoreChunk, chosen: np.ndarray) -> None:
        """Add to `worst` those of the rows in a mask that belong there. Ties go to the earlier."""
        min_score = self.worst[-1][0] if len(self.worst) == WORST_ROWS else -np.inf
        rows = np.flatnonzero(chosen & (chunk.score > min_score))
        for row in rows[np.argsort(-chunk.score[rows], kind="stable")[:WORST_ROWS]]:
            cells = block_of(chunk).picked([row])
            self.worst.append((chunk.score[row], chunk.start + row, chunk.prototype[row], cells))
        self.worst = sorted(self.worst, key=lambda row: -row[0])[:WORST_ROWS]

    def describe_worst(self) -> list[dict[str, Any]]:
        """Return the `worst` rows with their reasons, as the page's table has them."""
        if not self.worst:
            return []
        scores, positions, prototypes, cells = zip(*self.worst, strict=True)
        fitted, block = self.fitted, join_blocks(cells)
        found = explain_rows(
            fitted, block.values, np.array(scores), np.array(prototypes), block.categories
        )
        reasons, symptoms = found.top(), found.top_symptoms()
        places = self.place(block.values, found.score)
        return [
            {
                "position": position,
                "id": None if block.index is None else block.index[at],
                "group": "" if block.group is None else spell_id(block.group[at]),
                "place": places[at],
                "score": found.score[at],
                "p_value": fitted.calibration and fitted.calibration.p_value(found.score)[at],
                "rejected": found.label[at] < 0,
                "prototype": None if found.prototype[at] < 0 else found.position[at],
                "prototype_id": None if found.id is None else found.id[at],
                "reasons": [
                    (name, symptom, None if np.isnan(difference) else difference, share)
                    for name, difference, share, symptom in zip(
                        *(part[at] for part in (*reasons, symptoms)), strict=True
                    )
                    if share >= MIN_REASON_SHARE * reasons.share[at, 0]
                ],
            }
            for at, position in enumerate(positions)
        ]

    def place(self, raw: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return (rows, 2) coordinates to draw rows at. A single column goes against the scores."""
        if self.axes is None:
            return np.column_stack([raw, scores])[:, :2]
        places = np.full((len(raw), 2), np.nan)
        drawable = np.flatnonzero(self._has_point(scores))
        for part in slices(len(drawable), 100_000 // self.fitted.preprocessor.dimensions):
            points = self.fitted.preprocessor.to_points(raw[drawable[part]])
            places[drawable[part]] = (points - self._centre) @ self.axes.T
        return places

    @property
    def drawn(self) -> tuple[np.ndarray, ...]:
        """The coordinates and the labels of a uniform sample of the rows."""
        return self._drawn.result()[1:] or (np.empty((0, 2)), np.empty(0))

    @property
    def sample(self) -> np.ndarray:
        """The values of a uniform sample of the rows, on which the coverage curve is measured."""
        return self._sampled.result()[1] if self.scored else self.fitted.prototypes[:0]

    def measure_coverage(self, threads: Threads) -> tuple[np.ndarray, np.ndarray] | None:
        """Return some counts of a cover's first prototypes, and the share of rows that they accept.

        The curve is measured on the data if there is any, or else is the one that was recorded.
        """
        fitted, rows, to_points = self.fitted, self.sample, self.fitted.preprocessor.to_points
        if not len(fitted) or fitted.rule != "ball":
            return None
        counts = np.unique(np.geomspace(1, len(fitted), CURVE_POINTS).round().astype(int))
        if len(rows):
            rejected, shares = to_points(rows), []
            for start, stop in pairwise([0, *counts]):
                prototypes = to_points(fitted.raw[start:stop])
                index = Index(prototypes, fitted.metric, radii=fitted.radii[start:stop])
                rejected = rejected[index.min_score(rejected, threads)[0] > fitted.threshold]
                shares.append((len(rows) - len(rejected)) / len(rows))
            return counts, np.array(shares)
        if fitted.gains is None or len(fitted.gains) != len(fitted):
            return None
        return counts, np.minimum(np.cumsum(fitted.gains)[counts - 1] / fitted.n_training, 1)

    def _has_point(self, scores: np.ndarray) -> np.ndarray:
        """Return a mask of the rows that were measured, not rejected for a value like infinity."""
        return np.isfinite(scores) if len(self.fitted) else ~np.isnan(scores)


def _choose_edges(fitted: Fitted) -> np.ndarray:
    """Bins include their right edge and the threshold is an edge, so none mixes the two labels."""
    steps = np.arange(3 * BINS_ACCEPTED + 1) / BINS_ACCEPTED
    if fitted.threshold:
        return fitted.threshold * steps
    # Only an exact match is accepted, so 0 gets a bin of its own, and the prototypes set the scale.
    points = fitted.preprocessor.to_points(fitted.detectors[0].raw).astype(np.float64)
    spread = np.ptp(points, axis=0).max() if len(points) else 0.0
    return (spread or 1.0) / 3 * np.append(-steps[1], steps)


def _find_principal_axes(fitted: Fitted) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of the prototypes, and their first two principal components."""
    dimensions = fitted.preprocessor.dimensions
    spaced = fitted.raw[:: len(fitted) // max(250_000 // dimensions, 16) + 1]
    points = fitted.preprocessor.to_points(spaced).astype(np.float64)
    centre = points.mean(axis=0) if len(points) else np.zeros(dimensions)
    if min(len(points) - 1, dimensions) < 2:
        return centre, np.eye(2, dimensions)
    return centre, np.linalg.svd(points - centre, full_matrices=False).Vh[:2]
