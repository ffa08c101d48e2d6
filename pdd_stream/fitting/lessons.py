"""Which of a detector's rows it learns from, and which set its threshold."""

from dataclasses import dataclass, replace

import numpy as np

from pdd_stream.features import Features
from pdd_stream.features.novelty import Novelty, rare_watches
from pdd_stream.fitting.drafts import Draft, Maker, draft
from pdd_stream.fitting.sample import Rows
from pdd_stream.fitting.selection import default_size
from pdd_stream.model.calibration import FEWEST_ALARMS, most_rows, rows_needed
from pdd_stream.model.detector import Detector
from pdd_stream.preparing import holdout
from pdd_stream.preparing.census import edges_between, spans_of
from pdd_stream.preparing.ordering import looks_ordered
from pdd_stream.preparing.requests import count_for
from pdd_stream.runtime.arrays import within

# A table with fewer rows cannot spare any, and is cross-fitted.
LEAST_TO_HOLD_OUT = 10_000
# Unordered rows that are held out beyond the sample lie in this many runs.
RANDOM_RUNS = 4096
FEW_SURPRISES = 2
ORDER_VALUES = 2**17


@dataclass(frozen=True, eq=False)
class Lesson:
    """A draft, and the rows kept from it: the numbers `held`, within the position `ranges`.

    `scores` are known already if they come from folds. If `needs_pass`, the sample has too few of
    the held-out rows. `total` counts the usable rows, sampled or not.
    """

    draft: Draft
    total: int
    order: str
    held: np.ndarray
    ranges: np.ndarray
    scores: np.ndarray | None = None
    needs_pass: bool = False

    @property
    def is_whole(self) -> bool:
        return self.total == len(self.draft.rows.keys)

    @property
    def n_held(self) -> int:
        """How many of the sampled rows lie within the ranges."""
        return int(np.count_nonzero(within(self.ranges, self.draft.rows.positions)))

    @property
    def kind(self) -> str:
        return self.order if self.scores is None else "folds"

    def scores_of(self, detector: Detector) -> np.ndarray:
        if self.scores is not None:
            return self.scores
        return _scores(self.draft.maker, detector, self.draft.rows, self.held)


def lesson(maker: Maker, rows: Rows, total: int, images: bool, n_rows: int | None) -> Lesson:
    """`rows` are a uniform sample of `total`. With the input's `n_rows` it may plan a pass."""
    request, count = maker.request, len(rows.keys)
    spans = spans_of(rows.groups) if rows.groups.any() else []
    segments = holdout.Segments.of(edges_between(spans, count), images)
    order = request.calibration
    if order not in ("random", "blocks"):
        order = "blocks" if images or _looks_ordered(maker, rows) else "random"
    everything, none = np.arange(count), holdout.NOTHING

    small = total < max(LEAST_TO_HOLD_OUT, holdout.FOLDS * rows_needed(request.rate))
    if request.calibration == "separate" or (small and count == total):
        folds = holdout.folds_of(segments, order, request.seed)
        splits = [
            (everything[folds != fold], everything[folds == fold]) for fold in np.unique(folds)
        ]
        (watches, lenient), size = _watches(maker, rows, splits), _size(maker, total, count)
        scores = None
        if request.calibration != "separate":
            fitted = (draft(maker, rows, own, size, watches).finished()[0] for own, _ in splits)
            pairs = zip(fitted, splits, strict=True)
            scores = np.concatenate([_scores(maker, one, rows, held) for one, (_, held) in pairs])
        whole = draft(maker, rows, everything, size, lenient, count == total)
        return Lesson(whole, total, order, none.for_threshold, none.ranges, scores)

    rate = max(request.rate, holdout.FOLDS / total)
    wanted = holdout.set_sizes(total, rate, "random")[1]
    needs_pass = n_rows is not None and count < total and 3 * FEWEST_ALARMS / rate > count
    if order == "blocks":
        wanted = max(wanted, int(holdout.BLOCK_SHARES[1] * (total if needs_pass else count)))
    if needs_pass and n_rows is not None:
        runs = holdout.BLOCKS if order == "blocks" else RANDOM_RUNS
        rng = np.random.default_rng(request.seed)
        ranges = holdout.blocks_in(n_rows, 0, wanted * n_rows // total, runs, rng)[0]
        ranges = holdout.merged(*ranges.T)
        held = everything[within(ranges, rows.positions)]
    else:
        sizes = (0, min(wanted, count // 3))
        spans_held, _, held = holdout.held_ranks(
            segments, sizes, most_rows(rate), order, request.seed
        )
        starts, stops = spans_held.T
        ranges = holdout.merged(rows.positions[starts], rows.positions[stops - 1] + 1)
    training = everything[~within(ranges, rows.positions)]
    _, watches = _watches(maker, rows, [(training, held)])
    size = _size(maker, total * len(training) // count, len(training))
    made = draft(maker, rows, training, size, watches, count == total)
    return Lesson(made, total, order, held, ranges, needs_pass=needs_pass)


def with_novelty(made: Lesson, novelty: Novelty) -> Lesson:
    features = replace(made.draft.features, novelty=novelty)
    return replace(made, draft=replace(made.draft, features=features))


def _size(maker: Maker, rows: int, sampled: int) -> int:
    """How many prototypes `rows` get. By default a sample must have rows to choose them from."""
    if (asked := maker.request.max_prototypes) is not None:
        return min(count_for(asked, rows), rows, 2 * sampled)
    return default_size(rows) if sampled >= rows else min(default_size(rows), sampled // 2)


def _watches(
    maker: Maker, rows: Rows, splits: list[tuple[np.ndarray, np.ndarray]]
) -> list[np.ndarray]:
    """What may count as novel, judging by how often it surprises on held-out rows.

    The first answer is for calibrating. The second also forgives a surprise or two, which in a
    small table would be the whole rate, but do not make a thing common.
    """
    request, seen = maker.request, []
    outline = Features(maker.width, request.outline, request.rolling)
    for training, held in splits:
        novelty = Novelty.of(*outline.as_read(rows.cells[training]))
        seen.append(novelty.marks(*outline.as_read(rows.cells[held])).watches)
    # Novel rows are alarms whatever the threshold, so they may use only part of the rate.
    most = (request.rate / 2 + request.contamination) * sum(len(held) for _, held in splits)
    categories = outline.as_read(rows.cells)[1].shape[1]
    limits = (most, max(most, FEW_SURPRISES))
    return [rare_watches(np.concatenate(seen), maker.width, categories, one) for one in limits]


def _looks_ordered(maker: Maker, rows: Rows) -> bool:
    # Rolling columns are smooth by their making, and so rows that have them are ordered.
    if maker.request.rolling or not maker.width:
        return bool(maker.request.rolling)
    values = rows.cells[:, : maker.width]
    fill = np.nan_to_num(np.fmax.reduce(values[:1000], axis=0))

    def windows(starts: np.ndarray, length: int) -> np.ndarray:
        found = values[starts[:, None] + np.arange(length)]
        return np.where(found == found, found, fill)

    most, scaled = max(ORDER_VALUES // maker.width, 64), bool(maker.request.scaling)
    return looks_ordered(windows, len(values), most, scaled, maker.request.seed)


def _scores(maker: Maker, detector: Detector, rows: Rows, held: np.ndarray) -> np.ndarray:
    def describe(row: int) -> str:
        return maker.describe(int(rows.positions[held[row]]))

    # A copy is indexed, so that a model of many detectors does not keep all their indexes.
    return replace(detector).score(rows.cells[held], maker.threads, describe)[0]
