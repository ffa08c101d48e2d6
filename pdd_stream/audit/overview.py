"""One bounded pass over data that gathers everything the report shows about it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pdd_stream.model import Explanation, Model, ScoreChunk
from pdd_stream.model.explaining import explain_rows
from pdd_stream.runtime.budget import MEGABYTE
from pdd_stream.runtime.sampling import BottomK, row_keys
from pdd_stream.runtime.threads import Threads

WORST_ROWS = 20
ROWS_DRAWN = 4000
# The coverage curve is measured on whole rows, so wide ones make for a smaller sample.
CURVE_VALUES = 400_000
DRAWING_BYTES = 24 * MEGABYTE


class Histogram:
    """Exact counts of scores up to three times the threshold, and one more for all beyond.

    Bins include their right edge and the threshold is an edge, so no bin mixes the two labels.
    """

    BINS_ACCEPTED = 30

    def __init__(self, model: Model) -> None:
        unit = model.threshold or _spread(model) / 3
        self.edges = unit * (np.arange(3 * self.BINS_ACCEPTED + 1) / self.BINS_ACCEPTED)
        if not model.threshold:  # only an exact match is accepted, so 0 gets a bin of its own
            self.edges = np.concatenate([-self.edges[1:2], self.edges])
        self.counts = np.zeros(len(self.edges), np.int64)

    def add(self, scores: np.ndarray) -> None:
        bins = np.searchsorted(self.edges[1:], scores)
        self.counts += np.bincount(bins, minlength=len(self.counts))


def _spread(model: Model) -> float:
    points = model.features.points(model.detectors[0].cells)
    return (float(np.ptp(points.astype(np.float64), axis=0).max()) if len(points) else 0.0) or 1.0


class View:
    """A plane to draw rows on: their own columns if there are at most two, else the two
    directions in which the prototypes spread most."""

    def __init__(self, model: Model) -> None:
        self._features, dimensions = model.features, model.features.dimensions
        self.projected = dimensions > min(model.width, 2) or model.groups is not None
        if self.projected:
            most = max(250_000 // dimensions, 16)
            spaced = model.cells[:: len(model) // most + 1]
            points = model.features.points(spaced).astype(np.float64)
            self._centre = points.mean(axis=0) if len(points) else np.zeros(dimensions)
            self._axes = np.eye(2, dimensions)
            if min(len(points) - 1, dimensions) >= 2:
                self._axes = np.linalg.svd(points - self._centre, full_matrices=False).Vh[:2]

    def place(self, rows: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return (rows, 2) coordinates. A single column is drawn against the scores."""
        if not self.projected:
            return np.column_stack([rows, scores])[:, :2]
        places = np.empty((len(rows), 2))
        step = max(100_000 // self._features.dimensions, 1)
        for start in range(0, len(rows), step):
            points = self._features.points(rows[start : start + step])
            places[start : start + step] = (points - self._centre) @ self._axes.T
        return places


class Worst(NamedTuple):
    """Rows in the order of their scores. `ids` are positions again if there is no index."""

    explanation: Explanation
    positions: np.ndarray
    ids: np.ndarray
    places: np.ndarray


class Highest:
    """Keeps the highest-scoring of the rows that it is offered."""

    def __init__(self, model: Model) -> None:
        self._model, self._kept = model, BottomK(WORST_ROWS)

    def offer(self, chunk: ScoreChunk, chosen: np.ndarray) -> None:
        positions = np.arange(chunk.start, chunk.start + len(chunk))
        ids = positions if chunk.index is None else chunk.index
        texts = np.empty((len(chunk), 0)) if chunk._categories is None else chunk._categories
        keys = np.where(chosen, -chunk.score, np.inf)
        self._kept.offer(keys, positions, ids, chunk.cells, chunk.prototype, texts)

    def result(self, view: View) -> Worst:
        model, nothing = self._model, np.empty(0, np.int64)
        none = (np.empty(0), nothing, nothing, model.cells[:0], nothing, None)
        keys, positions, ids, cells, prototype, texts = self._kept.result() or none
        explanation = explain_rows(model, cells, -keys, prototype, texts)
        return Worst(explanation, positions, ids, view.place(cells, -keys))


@dataclass(frozen=True)
class Overview:
    """Counts over all rows, a uniform sample to draw, and the rows that score highest."""

    accepted: int
    rejected: int
    skipped: int
    histogram: Histogram
    places: np.ndarray
    labels: np.ndarray
    worst: Worst
    sample: np.ndarray


def overview_bytes(model: Model) -> int:
    """What an overview and its figures hold beside the rows being read."""
    return DRAWING_BYTES + 5 * WORST_ROWS * 8 * model.width


def overview(model: Model, chunks: Iterable[ScoreChunk], view: View) -> Overview:
    """Look at every scored row once."""
    histogram, tally = Histogram(model), np.zeros(3, np.int64)
    drawn, highest = BottomK(ROWS_DRAWN), Highest(model)
    kept = BottomK(min(ROWS_DRAWN, CURVE_VALUES // model.features.dimensions + 1))
    for chunk in chunks:
        usable = chunk.label != 0
        tally += np.bincount(chunk.label + 1, minlength=3)
        histogram.add(chunk.score[usable])
        keys = row_keys(chunk.start, len(chunk))
        chosen = usable & (keys < drawn.cutoff)
        places = view.place(chunk.cells[chosen], chunk.score[chosen])
        drawn.offer(keys[chosen], places, chunk.label[chosen])
        kept.offer(np.where(usable, keys, np.inf), chunk.values)
        highest.offer(chunk, usable)

    nothing = np.empty(0, np.int64)
    _, places, labels = drawn.result() or (nothing, np.empty((0, 2)), nothing)
    _, sample = kept.result() or (nothing, model.prototypes[:0])
    rejected, skipped, accepted = tally.tolist()
    return Overview(
        accepted=accepted,
        rejected=rejected,
        skipped=skipped,
        histogram=histogram,
        places=places,
        labels=labels,
        worst=highest.result(view),
        sample=sample,
    )


def curve_steps(prototypes: int) -> np.ndarray:
    """Return the numbers of prototypes at which the coverage curve has a point."""
    return np.unique(np.geomspace(1, prototypes, 60).round().astype(int))


def accepted_by_first(model: Model, rows: np.ndarray, threads: Threads) -> np.ndarray:
    """Return the share of `rows` that the first prototypes accept, for each of `curve_steps`."""
    accepted, shares, start = np.zeros(len(rows), bool), [], 0
    for stop in curve_steps(len(model)):
        arrays = {
            name: getattr(model, name)[start:stop] for name in ("prototypes", "radii", "rows")
        }
        part = model.changed(ids=None, **arrays)
        accepted[~accepted] = part.predict(rows[~accepted], threads=threads.count) > 0
        shares.append(accepted.mean())
        start = stop
    return np.array(shares)
