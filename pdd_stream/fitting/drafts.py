"""One detector from sampled rows: first a draft with its typical rows, then the finished one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pdd_stream.features import Features
from pdd_stream.features.encoding import Encoding
from pdd_stream.features.novelty import Novelty
from pdd_stream.fitting import selection
from pdd_stream.fitting.sample import Rows, Sample
from pdd_stream.fitting.source import Passes
from pdd_stream.fitting.tuning import K, blend_for
from pdd_stream.model.detector import Detector
from pdd_stream.preparing.requests import FitRequest
from pdd_stream.preparing.scaling import scale_of
from pdd_stream.runtime.threads import Threads, slices
from pdd_stream.store.transform import Transform

SCALE_ROWS, REFERENCE_ROWS = 50_000, 2000
# What training never showed lies this many times as far away as rows do from their mean.
NOVEL_SPREADS = 10
VALUES_AT_ONCE = 2**16


@dataclass(frozen=True, eq=False)
class Maker:
    """What all the detectors of a model share. `reference` rows tune the rule and judge inliers."""

    request: FitRequest
    width: int
    reference: int
    describe: Callable[[int], str]
    threads: Threads

    @classmethod
    def of(cls, request: FitRequest, source: Passes, sample: Sample) -> Self:
        reference = min(REFERENCE_ROWS, sample.room // 5)
        return cls(request, source.tables[0].width, reference, source.describe, source.run.threads)


@dataclass(frozen=True, eq=False)
class Draft:
    """`training` numbers some of `rows` in random order, and `typical` some of those."""

    maker: Maker
    rows: Rows
    features: Features
    training: np.ndarray
    typical: np.ndarray
    size: int

    @property
    def room(self) -> int:
        return self.size - len(self.typical)

    def typical_points(self) -> np.ndarray:
        return _points(self.maker, self.features, self.rows, self.training[self.typical])

    def finished(self, others: Rows | None = None) -> tuple[Detector, np.ndarray]:
        """The detector, with its tail from these rows and `others`, and its rows' positions.

        Radii are measured among the same rows, so they are exact if those are all.
        """
        maker, threads, own = self.maker, self.maker.threads, len(self.training)
        extra = self.rows.picked(self.training[:0]) if others is None else others
        points = np.empty((own + len(extra.keys), self.features.dimensions))
        _points(maker, self.features, self.rows, self.training, points[:own])
        _points(maker, self.features, extra, np.arange(len(extra.keys)), points[own:])
        index = selection.indexed(points, self.size + selection.POOL_PER_PICK * self.room, threads)
        tail = selection.tail(points, index, self.typical, self.room, threads)
        chosen, k = np.concatenate([self.typical, np.sort(tail)]), min(K, len(points))
        prototypes, reference = points[chosen], points[: min(maker.reference, own)].copy()
        radii = index.kth_distance(prototypes, k, threads)
        del points, index
        rule = blend_for(prototypes, radii, k, reference, maker.request.contamination > 0, threads)
        kept = self.rows.picked(self.training[chosen[chosen < own]])
        added = extra.picked(chosen[chosen >= own] - own)
        cells, positions = (np.concatenate(pair) for pair in zip(kept[:2], added[:2], strict=True))
        return Detector(self.features, rule, cells), positions


def draft(
    maker: Maker,
    rows: Rows,
    training: np.ndarray,
    size: int,
    watches: np.ndarray,
    is_whole: bool = True,
) -> Draft:
    """Fit the features on the rows numbered `training`, and choose the typical among them."""
    request, threads = maker.request, maker.threads
    shown = rows.cells[training]
    training = training[np.argsort(rows.keys[training])]
    # A window that is not yet full has too little spread, which would make a stuck sensor normal.
    full = (
        Features(maker.width, request.outline, request.rolling).fullness(rows.cells)[training] == 1
    )
    training = training[full] if 2 * full.sum() > len(full) else training
    features = _features(maker, shown, rows.cells[training[:SCALE_ROWS]])
    novelty = Novelty.of(*features.as_read(shown)).only(watches)
    del shown
    if request.contamination:
        points = _points(maker, features, rows, training)
        training = training[
            selection.inliers(points, maker.reference, request.contamination, threads)
        ]
    points = _points(maker, features, rows, training)
    spread = float(np.sqrt(points[: maker.reference].var(axis=0).sum()))
    features = replace(features, novelty=replace(novelty, distance=NOVEL_SPREADS * (spread or 1.0)))
    typical = selection.typical(points, size, request.seed, threads)
    if not is_whole and not request.contamination:
        typical = selection.supported(points, typical, maker.reference, K, threads)
    return Draft(maker, rows, features, training, typical, size)


def _features(maker: Maker, cells: np.ndarray, sample: np.ndarray) -> Features:
    request = maker.request
    outline = Features(maker.width, Transform(request.metric), request.rolling)
    # Rolling columns are scaled apart, so that they never make a table look like an embedding.
    parts = np.split(sample[:, : outline.numbers], 3 if request.rolling else 1, axis=1)
    scales = [scale_of(part, request.scaling or "standard") for part in parts]
    centre, divisor = map(np.concatenate, zip(*scales, strict=True))
    transform = Transform(request.metric, centre, divisor) if request.scaling else outline.transform
    return replace(
        outline, transform=transform, encoding=Encoding.of(*outline.as_read(cells), centre)
    )


def _points(
    maker: Maker, features: Features, rows: Rows, which: np.ndarray, into: np.ndarray | None = None
) -> np.ndarray:
    points = np.empty((len(which), features.dimensions)) if into is None else into
    for part in slices(len(which), VALUES_AT_ONCE // features.dimensions):
        own = which[part]

        def describe(row: int, own: np.ndarray = own) -> str:
            return maker.describe(int(rows.positions[own[row]]))

        points[part] = features.points(rows.cells[own], describe)
    return points
