"""Checking a model that claims no cover: its prototypes are training rows with sound radii."""

import numpy as np

from pdd_stream.audit.brute_force import Points
from pdd_stream.audit.verdict import Verification
from pdd_stream.features.cells import CellReader
from pdd_stream.features.codes import rows_by_number
from pdd_stream.model import Model
from pdd_stream.model.detector import Detector
from pdd_stream.model.reading import Reading, same_rows
from pdd_stream.runtime.arrays import within
from pdd_stream.runtime.budget import MEGABYTE
from pdd_stream.runtime.progress import Progress
from pdd_stream.runtime.threads import Threads, slices
from pdd_stream.tables import Table
from pdd_stream.tables.ids import coded

# Rows, and prototypes, are made into points this much at a time.
POINT_BYTES = MEGABYTE


def check_radii(
    model: Model,
    table: Table,
    max_distances: float,
    seed: int,
    memory: int,
    threads: Threads,
    progress: Progress,
) -> Verification:
    """Count, in one pass, the rows nearer than and within the radii of a sample of prototypes."""
    owners = model.detector_of(np.arange(len(model)))
    # A group's prototype is compared with that group's rows only.
    costs = model.n_training / np.where(owners > 0, len(model.detectors) - 1, 1)
    shuffled = np.random.default_rng(seed).permutation(len(model))
    affordable = np.searchsorted(np.cumsum(costs[shuffled]), max_distances, side="right")
    checked = np.sort(shuffled[: max(affordable, 1)])
    shares = {number: checked[own] for number, own in rows_by_number(owners[checked])}
    around, genuine = np.zeros((len(model), 2), np.int64), np.zeros(len(model), bool)
    reading = Reading.within(table, memory, "verifying", 8 * POINT_BYTES)
    reader, n_rows, n_training = CellReader(model.features.rolling, reading.spare), 0, 0

    for block in reading.blocks(progress, "counting neighbours"):
        cells = reader.cells(block)
        training = ~within(model.held_out, block.start + np.arange(len(cells)))
        training &= True if block.usable is None else block.usable
        n_rows, n_training = n_rows + len(cells), n_training + int(np.count_nonzero(training))
        offsets = model.rows - block.start
        here = np.flatnonzero((offsets >= 0) & (offsets < len(cells)))
        genuine[here] = training[offsets[here]] & same_rows(cells[offsets[here]], model.cells[here])
        rows = np.flatnonzero(training)
        served = {0: rows}
        if model.groups and block.group is not None:
            names, numbers = coded(block.group[rows])
            for number, own in rows_by_number(numbers):
                served.setdefault(model.detector_for(names[number]), rows[own])
        for number in served.keys() & shares.keys():
            own = shares[number] - model.firsts[number]
            counts = _counted(model.detectors[number], own, cells[served[number]], threads)
            around[shares[number]] += counts

    ks = np.array([one.rule.k for one in model.detectors])[owners[checked]]
    too_small, too_large = around[checked, 1] < ks, around[checked, 0] >= ks
    return Verification(
        missed_inliers=0,
        rejected_rows=0,
        rows_checked=n_training,
        bad_radii=int(np.count_nonzero(too_small | (too_large & model.exact_radii))),
        radii_checked=len(checked),
        bad_prototypes=int(np.count_nonzero(~genuine)),
        n_prototypes=len(model),
        n_rows=n_rows,
        n_training=n_training,
        expected_rows=model.n_rows,
        expected_training=model.n_training,
        tolerance=None,
    )


def _counted(
    detector: Detector, own: np.ndarray, cells: np.ndarray, threads: Threads
) -> np.ndarray:
    """The rows at d < r and at d <= r of each of the prototypes `own`."""
    features, counts = detector.features, np.zeros((len(own), 2), np.int64)
    step, radii = POINT_BYTES // (8 * features.dimensions), detector.rule.radii[own]
    reach = np.column_stack([np.nextafter(radii, -np.inf), radii])
    for rows in slices(len(cells), step):
        points = Points(features.points(cells[rows]), features.transform.metric)
        for part in slices(len(own), step):
            centres = features.points(detector.cells[own[part]])
            counts[part] += points.count_within(centres, reach[part], threads)
    return counts
