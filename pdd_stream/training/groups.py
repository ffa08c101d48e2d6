"""The rows of each detector of `fit`: all of them, or under `per_group` those of one group."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from pdd_stream.model.calibration import Calibration
from pdd_stream.model.detector import Detector
from pdd_stream.model.features import NUMBER, row_feature
from pdd_stream.model.novelty import Novelty
from pdd_stream.model.preprocessing import MAX_LEVELS, Preprocessor
from pdd_stream.runtime.errors import warn
from pdd_stream.runtime.parallel import Threads, slices
from pdd_stream.training.conditions import find_condition_columns
from pdd_stream.training.options import FitOptions
from pdd_stream.training.passes import MIN_SAMPLE_ROWS, TrainingData, name_rows
from pdd_stream.training.sampling import Rows, Sample
from pdd_stream.training.split import Split, merge_ranges, split_rows

# A table with fewer rows cannot spare any, and is cross-fitted.
MIN_ROWS_TO_HOLD_OUT = 10_000
# A smaller group is served better by the pooled detector than by one of its own.
MIN_GROUP_ROWS = 100
POOLED_ROWS = 20_000
MAX_REFERENCE_ROWS = 2000
VALUES_AT_ONCE = 2**16

Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class Group:
    """All that one detector is made from.

    Attributes:
        counters: A mask of the numeric columns to leave out of the distance.
        room: How many rows the budget holds.
        rows: A sample of the group's `total` rows, without copies.
        name: None for the only detector of a model, or for its pooled one.
        is_centred: Whether the pooled detector takes each row relative to its own group's centre.
        far_rows: Rows that the sample missed, and that lie far from the typical ones.
        novelty: If the sample missed any rows, the checks for what even those did not show.
    """

    data: TrainingData
    options: FitOptions
    counters: np.ndarray
    room: int
    threads: Threads
    rows: Rows
    total: int
    split: Split = field(default_factory=Split)
    name: str | None = None
    is_centred: bool = False
    far_rows: Rows | None = None
    novelty: Novelty | None = None

    @property
    def is_fully_sampled(self) -> bool:
        return self.total == self.rows.size

    @property
    def width(self) -> int:
        return self.data.table.width

    @property
    def n_reference(self) -> int:
        """The size of the small sample that tunes the rule and judges inliers."""
        return min(MAX_REFERENCE_ROWS, self.room // 5)

    @property
    def causes(self) -> np.ndarray:
        """The columns that are named in `conditions`, with the categories after the numbers."""
        return find_condition_columns(self.data.table, self.options.conditions)

    @cached_property
    def in_time_order(self) -> np.ndarray:
        """For a temporal model, the numbers of the rows, by their group and then by time."""
        return np.lexsort((row_feature(self.rows.raw, self.width, NUMBER), self.rows.groups))

    @cached_property
    def held_out_novelties(self) -> tuple[np.ndarray, int]:
        """The check behind each novel cell of the held-out rows, and the number of those rows."""
        raw, checks, n_tried = self.rows.raw, [], 0
        for split in self.split.folds or [self.split]:
            is_training = split.is_training(self.rows.positions)
            novelty = self.fit_novelty(raw.compress(is_training, axis=0))
            checks.append(novelty.find(*self.data.split_raw(raw[~is_training])).checks)
            n_tried += int(np.count_nonzero(~is_training))
        return np.concatenate(checks), n_tried

    def fit_novelty(self, raw: np.ndarray) -> Novelty:
        """Return checks for all that some rows do not show. A condition is never novel."""
        return Novelty.fit(*self.data.split_raw(raw)).ignore(self.causes)

    def learn_all_values(self, detector: Detector) -> Detector:
        """Return a detector to which nothing is novel that any of the group's rows has shown."""
        values, codes = self.data.split_raw(self.rows.raw)
        assert detector.preprocessor.novelty is not None
        novelty = detector.preprocessor.novelty.learn(values, codes)
        if self.novelty is not None:
            # The other rows may have shown a constant in a column that is blank in the sample.
            novelty = novelty.learn(self.novelty.constants[None], codes[:1]).merge(self.novelty)
        return detector.with_novelty(novelty)

    def to_points(
        self,
        preprocessor: Preprocessor,
        rows: Rows,
        which: np.ndarray,
        out: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return the points of the rows numbered `which`, made in small parts."""
        points = np.empty((len(which), preprocessor.dimensions)) if out is None else out
        for part in slices(len(which), VALUES_AT_ONCE // preprocessor.dimensions):
            describe = name_rows(self.data.describe_row, rows.positions[which[part]])
            points[part] = preprocessor.to_points(rows.raw.take(which[part], axis=0), describe)
        return points

    def calibrate(self, scores: np.ndarray) -> Calibration:
        """Return the calibration that the scores of the split's held-out rows give."""
        rate, contamination = self.options.rate, self.options.contamination
        return Calibration.nearest_to_rate(scores, rate, self.split.kind, contamination)


def split_by_group(
    data: TrainingData, options: FitOptions, sample: Sample, counters: np.ndarray
) -> list[Group]:
    """Return the only group, or the pooled one and then each that is large enough."""
    # Points may be wider than the rows, and the sample must leave room for them.
    dimensions = _count_dimensions(data, sample.rows.raw)
    data.require_room(min(sample.size, MIN_SAMPLE_ROWS), dimensions)
    sample.room = min(sample.room, data.sample_room(dimensions))
    sample.trim()

    def make_group(name: str | None, rows: Rows, total: int) -> Group:
        split = split_rows(data, options, rows, total, min_rows=MIN_ROWS_TO_HOLD_OUT)
        if split.originals is not None:
            rows, total = rows.select(split.originals), total * len(split.originals) // rows.size
        return Group(
            data, options, counters, sample.room, data.run.threads, rows, total, split, name
        )

    if not options.per_group:
        return [make_group(None, sample.rows, sample.total)]

    members, counts = sample.by_group(), sample.counts
    large = [name for name in members if counts[name] >= MIN_GROUP_ROWS]
    small = [name for name in members if counts[name] < MIN_GROUP_ROWS]
    needed = sum(min(count, 2 * MIN_GROUP_ROWS) for count in counts.values())
    data.require_room(needed, dimensions, f"a detector for each of {len(large):,} groups")
    if small:
        warn(
            f"{len(small):,} of {len(members):,} groups, such as {small[0]!r}, have fewer than "
            f"{MIN_GROUP_ROWS} rows, so they use the pooled detector, each about its own centre."
        )
    groups = [make_group(name, sample.rows.select(members[name]), counts[name]) for name in large]

    priorities = sample.rows.keys.copy()
    for name, group in zip(large, groups, strict=True):
        is_training = group.split.is_training(sample.rows.positions[members[name]])
        priorities[members[name][~is_training]] = np.inf
    for name in small:
        priorities[members[name]] /= POOLED_ROWS  # they have no other detector, so they come first
    count = min(POOLED_ROWS, int(np.isfinite(priorities).sum()))
    pooled = sample.rows.select(np.sort(np.argsort(priorities)[:count]))
    return [replace(make_group(None, pooled, count), is_centred=bool(small)), *groups]


def _count_dimensions(data: TrainingData, raw: np.ndarray) -> int:
    """Return how many coordinates a point may have, with its flags."""
    values, codes = data.split_raw(raw)
    n_flags = sum(min(len(np.unique(column)) + 1, MAX_LEVELS) for column in codes.T)
    n_flags += int(np.isnan(values).any(axis=0).sum())
    return raw.shape[1] - codes.shape[1] + n_flags


def map_groups(
    step: Callable[..., Result], groups: list[Group], *others: Sequence[Any]
) -> list[Result]:
    """Return `step(group, ...)` for each group, with its item of each of `others`.

    Small groups keep the threads busier side by side, as far as the budget holds their points.
    """
    first, *rest = zip(groups, *others, strict=True)
    largest = max((group.rows.size for group in groups[1:]), default=1)
    n_threads = groups[0].threads.count
    at_once = max(min(n_threads, len(rest), groups[0].room // (2 * largest)), 1)
    threads = Threads(n_threads // at_once)

    def run_step(arguments: tuple[Any, ...]) -> Result:
        return step(replace(arguments[0], threads=threads), *arguments[1:])

    return [step(*first), *Threads(at_once).map(run_step, rest)]


def list_held_out(groups: list[Group]) -> tuple[np.ndarray, int]:
    """Return ranges of positions that no detector was trained on, and their usable rows' number."""
    split, per_group = groups[0].split, groups[0].options.per_group
    if not per_group and split.n_held_out is not None:
        return split.held_out, split.n_held_out
    # Only the scored rows are known to be usable, and a group's ranges span other groups' rows.
    # What the pooled detector holds out, the others train on.
    scored = [group.split.for_threshold for group in (groups[1:] if per_group else groups)]
    positions = np.concatenate([np.empty(0, np.int64), *scored])
    return merge_ranges(positions, positions + 1), len(positions)
