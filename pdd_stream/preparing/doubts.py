"""Signs that a model will not do what its user hopes, whichever verb makes it."""

from collections.abc import Sequence

import numpy as np

from pdd_stream.model import Model
from pdd_stream.runtime.errors import warn
from pdd_stream.runtime.progress import Progress

MOST_NAMED, GLANCE_ROWS = 3, 128
# A label by which the rows are sorted takes a few steps too, but a counter takes many.
LEAST_STEPS = 8
# A filler is repeated, and lies this many times the others' range away from them; or less far, if
# it is one of the values that loggers are known to write.
LEAST_REPEATS, LEAST_OTHERS, FAR, FAR_IF_KNOWN = 3, 10, 10.0, 0.5
KNOWN_FILLERS = [
    *(nines + tail for nines in (99, 999, 9999, 99_999, 999_999) for tail in (0, 0.9, 0.99)),
    *(2**15 - 1, 2**15, 2**16 - 1, 2**31 - 1, 2**31),
]


def warn_of_counters(values: np.ndarray, labels: Sequence[object]) -> bool:
    """Warn of columns that never turn back in `values`, which are in the order of the input."""
    rises = np.count_nonzero(values[1:] > values[:-1], axis=0)
    falls = np.count_nonzero(values[1:] < values[:-1], axis=0)
    one_way = (np.minimum(rises, falls) == 0) & (rises + falls >= LEAST_STEPS)
    columns = np.flatnonzero(one_way).tolist() if values.shape[1] > 1 else []
    for column in columns[:MOST_NAMED]:
        warn(
            f"Column {labels[column]!r} only {'rises' if rises[column] else 'falls'} from row to "
            "row, like a time or a counter, so later rows will all look novel; make it the index "
            "or exclude it, unless the rows are merely sorted by it."
        )
    return bool(columns)


def warn_of_fillers(values: np.ndarray, labels: Sequence[object]) -> bool:
    """Warn of columns in which one repeated value lies far from all the others."""
    found = []
    for fold in (np.fmin, np.fmax):
        ends = fold.reduce(values, axis=0)
        repeats = np.count_nonzero(values == ends, axis=0)
        spiked = (repeats >= LEAST_REPEATS) & (repeats <= len(values) - LEAST_OTHERS)
        # More rows only bring others nearer and spread them wider, so a few clear most columns.
        few = np.abs(values[:: len(values) // GLANCE_ROWS + 1].astype(np.float64) - ends)
        few[few == 0] = np.nan
        nearest, farthest = np.fmin.reduce(few), np.fmax.reduce(few)
        spiked &= ~(nearest <= FAR_IF_KNOWN * (farthest - nearest))
        for column in np.flatnonzero(spiked).tolist():
            own, end = values[:, column].astype(np.float64), float(ends[column])
            reach = np.abs(own[(own != end) & ~np.isnan(own)] - end)
            if len(reach) < LEAST_OTHERS or not (others := np.ptp(reach)):
                continue
            known = np.isclose(abs(end), KNOWN_FILLERS, rtol=1e-7).any()
            if reach.min() > (FAR_IF_KNOWN if known else FAR) * others:
                found.append((column, end, repeats[column] / len(values)))
    if found:
        (column, end, share), more = found[0], [labels[one[0]] for one in found[1:]]
        also = f" (likewise in {', '.join(map(repr, more[:MOST_NAMED]))})" if more else ""
        warn(
            f"Column {labels[column]!r} is {end:.10g} in about {share:.1%} of the rows, far from "
            f"its other values{also}, which can hide real faults in it; if that stands for a "
            "missing value, declare it in na_values."
        )
    return bool(found)


def tell_of_zero_threshold(model: Model, progress: Progress) -> None:
    """For counts and categories that is a remark. Measurements that never vary are suspect."""
    if model.threshold == 0 and model.calibration is not None:
        whole = not np.any(model.prototypes.astype(np.float64) % 1 > 0)
        (progress.say if whole else warn)(
            "Nearly every calibration row is a copy of a prototype, so the threshold is 0 and any "
            "change at all is an alarm; give rows with their normal variation if they have any."
        )
