"""Models built from the definitions alone, so that these tests do not lean on `condense`."""

from dataclasses import replace

import h5py
import numpy as np
import oracle

from pdd_stream.model import Model
from pdd_stream.model.detector import Detector
from pdd_stream.model.fitted import Fitted, as_fitted
from pdd_stream.runtime.parameters import METRICS
from pdd_stream.search.transform import Transform

__all__ = ["METRICS", "altered", "cover", "model_of", "write_table"]


def model_of(
    prototypes, radii, theta, metric="euclidean", k=1, transform=None, calibration=None, **fields
):
    """A model with exactly these prototypes. `fields` are those of its `Fitted`."""
    prototypes = np.asarray(prototypes)
    detector = Detector.of_balls(prototypes, radii, k, theta, transform or Transform(metric))
    facts = {"rows": np.arange(len(prototypes)), "n_rows": 1000, "n_training": 1000}
    facts |= {"settings": {"tolerance": 0}} | fields
    return Model(Fitted(detectors=[detector], calibration=calibration, **facts))


def altered(model, **fields):
    """A model of one detector, with other prototypes, radii, k, theta or fields of its `Fitted`."""
    (detector,) = as_fitted(model).detectors
    rule = {name: fields.pop(name) for name in ("radii", "k", "theta") if name in fields}
    raw = fields.pop("prototypes", detector.raw)
    detector = replace(detector, rule=replace(detector.rule, **rule), raw=raw)
    return Model(replace(as_fitted(model), detectors=[detector], **fields))


def cover(rows, k, theta, metric="euclidean", training=None, scaled=False, **fields):
    """A correct model in which every prototype is needed: inliers, less the redundant ones."""
    rows = np.asarray(rows)
    positions = np.arange(len(rows)) if training is None else np.flatnonzero(training)
    points = rows[positions].astype(np.float64)
    if scaled:
        centre, divisor = points.mean(axis=0), points.std(axis=0)
        points = (points - centre) / divisor
        fields["transform"] = Transform(metric, centre, divisor)
    radii = oracle.kth_distances(points, points, k, metric)
    covers = oracle.distances(points, points, metric) + radii[:, None] <= theta
    covers[:, radii > theta] = False
    chosen, times = [], covers.sum(axis=0)
    for row in np.argsort(-radii, kind="stable"):
        if (times[covers[row]] > 1).all():
            times -= covers[row]
        else:
            chosen.insert(0, row)
    first_cover = covers[chosen].cumsum(axis=0) == 1
    facts = {
        "rows": positions[chosen],
        "gains": (first_cover & covers[chosen]).sum(axis=1),
        "k": k,
        "n_rows": len(rows),
        "n_training": len(positions),
    }
    return model_of(rows[positions[chosen]], radii[chosen], theta, metric, **facts | fields)


def write_table(path, rows, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("X", data=rows, **options)
    return path
