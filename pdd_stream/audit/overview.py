"""One bounded pass over data that gathers everything the report shows about it."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from pdd_stream.model import Model, ScoreChunk
from pdd_stream.model.explanation import explain_rows
from pdd_stream.runtime.memory import MEGABYTE
from pdd_stream.runtime.parallel import Threads, slices
from pdd_stream.runtime.sampling import BottomK, row_keys
from pdd_stream.search.index import Index
from pdd_stream.tables.ids import spelling

WORST_ROWS = 20
ROWS_DRAWN = 4000
# The coverage curve is measured on whole rows, so wide ones make for a smaller sample.
CURVE_VALUES = 400_000
CURVE_POINTS = 60
DRAWING_BYTES = 24 * MEGABYTE
# A column is given as a reason if it has this much of the first reason's share.
MIN_REASON_SHARE = 0.02


class Histogram:
    """Exact counts of scores up to three times the threshold, and one more for all beyond.

    Bins include their right edge and the threshold is an edge, so no bin mixes the two labels.
    """

    BINS_ACCEPTED = 30

    def __init__(self, model: Model) -> None:
        unit = model.threshold or _measure_spread(model) / 3
        self.edges = unit * (np.arange(3 * self.BINS_ACCEPTED + 1) / self.BINS_ACCEPTED)
        if not model.threshold:  # only an exact match is accepted, so 0 gets a bin of its own
            self.edges = np.concatenate([-self.edges[1:2], self.edges])
        self.counts = np.zeros(len(self.edges), np.int64)

    def add(self, scores: np.ndarray) -> None:
        bins = np.searchsorted(self.edges[1:], scores)
        self.counts += np.bincount(bins, minlength=len(self.counts))


def _measure_spread(model: Model) -> float:
    points = model._preprocessor.to_points(model._detectors[0].raw)
    return (float(np.ptp(points.astype(np.float64), axis=0).max()) if len(points) else 0.0) or 1.0


class Projection:
    """A plane to draw rows on.

    Its axes are the rows' own columns if there are at most two. Otherwise it is `projected` on the
    first two principal components of the prototypes.
    """

    def __init__(self, model: Model) -> None:
        self._model, dimensions = model, model._preprocessor.dimensions
        self.projected = dimensions > min(model._width, 2) or model.groups is not None
        if self.projected:
            max_rows = max(250_000 // dimensions, 16)
            spaced = model._raw[:: len(model) // max_rows + 1]
            points = model._preprocessor.to_points(spaced).astype(np.float64)
            self._centre = points.mean(axis=0) if len(points) else np.zeros(dimensions)
            self._axes = np.eye(2, dimensions)
            if min(len(points) - 1, dimensions) >= 2:
                self._axes = np.linalg.svd(points - self._centre, full_matrices=False).Vh[:2]

    def place(self, rows: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return (rows, 2) coordinates. A single column is drawn against the scores."""
        if not self.projected:
            return np.column_stack([rows, scores])[:, :2]
        places = np.full((len(rows), 2), np.nan)
        drawable = np.flatnonzero(_has_point(self._model, scores))
        for part in slices(len(drawable), 100_000 // self._model._preprocessor.dimensions):
            points = self._model._preprocessor.to_points(rows[drawable[part]])
            places[drawable[part]] = (points - self._centre) @ self._axes.T
        return places


def _has_point(model: Model, scores: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that were measured, not rejected for a value such as infinity."""
    return np.isfinite(scores) if len(model) else ~np.isnan(scores)


class WorstRows:
    """Keeps the highest-scoring of the rows that it is offered."""

    def __init__(self, model: Model) -> None:
        self._model, self._kept = model, BottomK(WORST_ROWS)

    def offer(self, chunk: ScoreChunk, chosen: np.ndarray) -> None:
        """Consider the rows of a chunk that a mask picks."""
        positions = np.arange(chunk.start, chunk.start + len(chunk))
        ids = positions if chunk.index is None else chunk.index
        texts = np.empty((len(chunk), 0)) if chunk._categories is None else chunk._categories
        groups = positions if chunk.group is None else chunk.group
        keys = np.where(chosen, -chunk.score, np.inf)
        self._kept.offer(keys, positions, ids, groups, chunk._raw, chunk.prototype, texts)

    def describe(self, projection: Projection) -> list[dict[str, Any]]:
        """Return the rows kept, the highest first, with their reasons and places on the plane.

        A row's `id` and `group` are its position again if the table has no such column.
        """
        if not self._kept.result():
            return []
        model = self._model
        keys, positions, ids, groups, raw, prototype, texts = self._kept.result()
        explanation = explain_rows(model, raw, -keys, prototype, texts)
        reasons, symptoms = explanation.top(), explanation.top_symptoms()
        places = projection.place(raw, -keys)
        p_values = model._calibration.p_value(-keys) if model._calibration else None
        return [
            {
                "position": positions[at],
                "id": ids[at],
                "group": spelling(groups[at]),
                "place": places[at],
                "score": -keys[at],
                "p_value": None if p_values is None else p_values[at],
                "rejected": explanation.label[at] < 0,
                "prototype": None if prototype[at] < 0 else explanation.position[at],
                "prototype_id": None if explanation.id is None else explanation.id[at],
                "reasons": [
                    (name, symptom, None if np.isnan(difference) else difference, share)
                    for name, difference, share, symptom in zip(
                        *(part[at] for part in (*reasons, symptoms)), strict=True
                    )
                    if share >= MIN_REASON_SHARE * reasons.share[at, 0]
                ],
            }
            for at in range(len(keys))
        ]


class Overview:
    """What the report shows of the rows that `add` is given, within `reserved` bytes.

    Without any rows, it still has the histogram and the plane that the model alone is drawn on.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.projection, self.histogram = model, Projection(model), Histogram(model)
        self.scored = self.rejected = self.skipped = self.outside_conditions = 0
        self.worst = WorstRows(model)
        self.reserved = DRAWING_BYTES + 5 * WORST_ROWS * 8 * model._width
        self._drawn = BottomK(ROWS_DRAWN)
        self._sampled = BottomK(min(ROWS_DRAWN, CURVE_VALUES // model._preprocessor.dimensions + 1))

    def add(self, chunk: ScoreChunk) -> None:
        """Take the next chunk of the pass."""
        usable = chunk.label != 0
        self.scored += int(np.count_nonzero(usable))
        self.skipped += int(np.count_nonzero(~usable))
        self.rejected += int(np.count_nonzero(chunk.label < 0))
        if chunk.outside_conditions is not None:
            self.outside_conditions += int(np.count_nonzero(chunk.outside_conditions & usable))
        self.histogram.add(chunk.score[usable])
        keys = row_keys(chunk.start, len(chunk))
        chosen = usable & (keys < self._drawn.cutoff)
        places = self.projection.place(chunk._raw[chosen], chunk.score[chosen])
        self._drawn.offer(keys[chosen], places, chunk.label[chosen])
        measured = _has_point(self.model, chunk.score)
        self._sampled.offer(np.where(measured, keys, np.inf), chunk.values)
        self.worst.offer(chunk, usable)

    @property
    def drawn(self) -> tuple[np.ndarray, ...]:
        """The places on the plane, and the labels, of a uniform sample of the rows."""
        return self._drawn.result()[1:] or (np.empty((0, 2)), np.empty(0))

    @property
    def sample(self) -> np.ndarray:
        """The values of a uniform sample of the rows, on which the coverage curve is measured."""
        return self._sampled.result()[1] if self.scored else self.model.prototypes[:0]


class Coverage(NamedTuple):
    """The share of the rows that the first `counts` prototypes account for, and in what sense."""

    counts: np.ndarray
    shares: np.ndarray
    label: str


def measure_coverage(overview: Overview, threads: Threads) -> Coverage | None:
    """Measure a cover's curve on the data if there is any, or else take the one it recorded."""
    model, rows = overview.model, overview.sample
    if not len(model) or model.rule != "ball":
        return None
    counts = np.unique(np.geomspace(1, len(model), CURVE_POINTS).round().astype(int))
    if len(rows):
        points, shares = model._preprocessor.to_points(rows), []
        for start, stop in pairwise([0, *counts]):
            prototypes = model._preprocessor.to_points(model._raw[start:stop])
            index = Index(prototypes, model.metric, radii=model.radii[start:stop])
            points = points[index.min_score(points, threads)[0] > model.threshold]
            shares.append((len(rows) - len(points)) / len(rows))
        return Coverage(counts, np.array(shares), "rows accepted")
    if model.gains is None or len(model.gains) != len(model):
        return None
    covered = np.cumsum(model.gains)[counts - 1] / model.n_training
    return Coverage(counts, np.minimum(covered, 1), "training rows covered")
