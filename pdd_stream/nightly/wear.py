"""Following each machine over the nights: its line in the history, and whether it creeps.

A machine *creeps* when it moves away from how it first was, too slowly to raise an alarm. Fitting
again each night learns such a change. So each machine also has a *reference*, which no run
replaces: a kept model, and the daily means of its columns over its first week. The means are taken
of that model's points, from which the effect of any conditions has been removed.

A column creeps if on most of the last seven days its mean lay well above that of the same weekday
in the reference, or on most well below. So daily and weekly cycles both cancel.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple
from warnings import catch_warnings

import numpy as np

from pdd_stream.model import Model, ScoreChunk
from pdd_stream.model.detector import Detector
from pdd_stream.model.fitted import Fitted
from pdd_stream.model.incidents import relative_scores
from pdd_stream.model.intervals import NO_TIME, has_times
from pdd_stream.model.scoring import block_of
from pdd_stream.model.storage import read_model
from pdd_stream.nightly.outputs import replace_with_copy
from pdd_stream.nightly.policy import Night
from pdd_stream.nightly.record import name_machine
from pdd_stream.nightly.state import Reference, State, pack_array, unpack_array
from pdd_stream.nightly.thresholds import Histogram, scores_at, to_bins
from pdd_stream.nightly.timeline import DAY, split_by_group
from pdd_stream.runtime.arrays import group_rows
from pdd_stream.runtime.errors import InputError, explain_failure, warn

WEEK, MIN_DAYS_AWAY, FIRST_DAYS = 7, 5, 3
# To be creep, a shift must exceed so many deviations of each of three kinds: of what neither the
# row before nor the other columns foretell, of all the values of a day, and of the daily means.
NOISE_DEVIATIONS, DAY_DEVIATIONS, MEAN_DEVIATIONS = 1.5, 0.5, 4
# Values are clipped this many ranges beyond the prototypes' range, without their tails.
CLIP_RANGES, CLIP_TAIL = 2, 0.01
# Wider rows are images or embeddings, and not the sensors of a machine.
MAX_COLUMNS, MAX_PROTOTYPES = 1024, 4096
# A group that never completed its reference, such as a batch, is forgotten after this many days.
MAX_ABSENCE = 35
# What is summed for each day and column.
COUNT, VALUES, SQUARES, STEPS = range(4)


class GroupTally:
    """Counts the scores and the alarms of some groups over one pass.

    If "" is among the `groups`, it stands for all that are not named. Given the pass's `n_rows`,
    this holds two bytes for each, to tell afterwards which rows belong to a group.
    """

    def __init__(self, model: Fitted, groups: Collection[str], n_rows: int = 0) -> None:
        self.model, self._numbers = model, {group: number for number, group in enumerate(groups)}
        self._row_groups = np.full(n_rows, -1, np.min_scalar_type(-len(groups) - 1))
        # Of the groups that had a row.
        self.histograms: dict[str, Histogram] = defaultdict(Counter)
        self.alarms: Counter[str] = Counter()

    def name_of(self, group: str) -> str:
        return group if group in self._numbers else ""

    def split(self, chunk: ScoreChunk) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the groups with their scored rows in a chunk."""
        names = chunk.group if any(self._numbers) else None
        for group, rows in split_by_group(names, np.flatnonzero(chunk.label)):
            if self.name_of(group) in self._numbers:
                yield self.name_of(group), rows

    def add(self, chunk: ScoreChunk, alarm: np.ndarray) -> None:
        scores = relative_scores(chunk.score, self.model.threshold)
        for group, rows in self.split(chunk):
            bins, counts = np.unique(to_bins(scores[rows]), return_counts=True)
            self.histograms[group].update(dict(zip(bins.tolist(), counts.tolist(), strict=True)))
            self.alarms[group] += int(alarm[rows].sum())
            if len(self._row_groups):
                self._row_groups[chunk.start + rows] = self._numbers[group]

    def rows_of(self, groups: Collection[str]) -> np.ndarray:
        """Return the mask of the scored rows of some groups."""
        return np.isin(self._row_groups, [self._numbers[group] for group in groups])

    def medians(self) -> dict[str, float]:
        """Return each group's median score in thresholds, to about three digits."""
        return {
            group: float(f"{scores_at(histogram, np.array([histogram.total() // 2]))[0]:.3g}")
            for group, histogram in self.histograms.items()
        }


def follow_machines(
    night: Night,
    current: Fitted,
    names: list[str],
    tally: GroupTally,
    incident_counts: Counter[str] | None,
) -> None:
    """Add what `current` scored in the files `names` to the references, record and history."""
    record, medians = night.record, tally.medians()
    reference_medians = (
        {} if night.backtest else _compare_with_references(night, current, names, tally)
    )
    record.creep = list_creep(night.state)
    incidents: Counter[str] = Counter()
    for group, count in (incident_counts or {}).items():
        incidents[tally.name_of(group)] += count
    record.machines = [
        {
            "group": group,
            "rows": histogram.total(),
            "alarms": tally.alarms[group],
            "incidents": None if incident_counts is None else incidents[group],
            "median_score": medians[group],
            "median_reference_score": reference_medians.get(group),
        }
        for group, histogram in sorted(tally.histograms.items())
    ]
    run = {"run": record.run, "time": record.started}
    night.folder.append_history([run | machine for machine in record.machines])


def list_creep(state: State) -> list[dict[str, Any]]:
    """Return the entries of the record's `creep`."""
    return [
        {"group": group or None, "columns": reference.columns, "since": reference.since}
        for group, reference in sorted(state.references.items())
        if reference.columns
    ]


def accept_creep(night: Night, groups: Collection[str]) -> None:
    """Make the coming week the reference of some groups."""
    _start_references(night, groups)
    for group in groups:
        night.record.say(f"{name_machine(group)} has its present state as its new reference.")


def delete_old_references(night: Night) -> None:
    needed = {reference.run for reference in night.state.references.values()}
    for path in night.folder.list_runs("references"):
        if path.stem not in needed:
            path.unlink()


# The references


def _compare_with_references(
    night: Night, current: Fitted, names: list[str], tonight: GroupTally
) -> dict[str, float]:
    """Judge tonight's rows by the references, and return each group's median score."""
    references = night.state.references
    _add_new_machines(night, current, tonight.histograms.keys() - references.keys())
    groups_of, medians = defaultdict(list), dict[str, float]()
    for group in references.keys() & tonight.histograms.keys():
        groups_of[references[group].run].append(group)
    for run, groups in sorted(groups_of.items()):
        try:
            model = read_model(night.folder.run_file("references", run))
            if _describe_columns(model) != _describe_columns(current):
                raise InputError("The job now has other columns or conditions.")
        except InputError as error:
            warn(f"Creep is judged afresh from the next run on. {explain_failure(error)}")
            for group in groups:
                del references[group]
        else:
            medians |= _add_rows(night, model, names, tonight.rows_of(groups), groups)

    last_days = {group: own.days[-1][0] for group, own in references.items() if own.days}
    newest = max(last_days.values(), default=0)
    for group, day in last_days.items():
        if len(references[group].days) < WEEK and day < newest - MAX_ABSENCE:
            del references[group]
    return medians


def _describe_columns(model: Fitted) -> tuple[Any, ...]:
    """Return what must be as in its reference. Without an index, days are counted by runs."""
    spec = model.spec
    columns = set(model.column_names), set(spec.categories), set(model.conditions)
    return *columns, model.group_name, spec.index is None


def _start_references(night: Night, groups: Collection[str]) -> None:
    """Make the published model the reference of some groups."""
    assert night.state.published is not None
    folder, run = night.folder, night.state.published.run
    replace_with_copy(folder.run_file("references", run), folder.run_file("models", run))
    night.state.references |= {group: Reference(run=run) for group in sorted(groups)}


def _add_new_machines(night: Night, current: Fitted, groups: set[str]) -> None:
    """Give a reference to those of the groups that the current model has learned.

    It starts with the last week of the model's files, as far as those are still there.
    """
    files, published = night.files, night.state.published
    assert published is not None
    learned = {name: files.known[name] for name, _ in published.files if name in files.known}
    known = {group for entry in learned.values() for group in entry.groups}
    if known:  # a state of format 1 does not say which groups its files have
        groups = groups & known
    if not groups:
        return
    _start_references(night, groups)
    unchanged = learned.keys() - {*files.new, *files.unsettled}
    ends = {
        name: max((span.last for span in learned[name].spans), default=0)
        for name in files.good(files.present)
        if name in unchanged
    }
    names = list(ends)[:WEEK]
    if any(ends.values()):
        start = next(filter(None, ends.values())) - WEEK * DAY
        names = [name for name, end in ends.items() if end > start]
    if names:
        _add_rows(night, current, names[::-1], None, groups, is_history=True)


def _add_rows(
    night: Night,
    model: Fitted,
    names: list[str],
    mask: np.ndarray | None,
    groups: Collection[str],
    is_history: bool = False,
) -> dict[str, float]:
    """Add some groups' rows to their days, judge them, and return their median scores."""
    # Rows without times are of a day that is numbered by their run.
    run = night.state.runs - is_history
    sums, tally = _DailySums(model), GroupTally(model, groups)
    # The warnings were given when these rows were scored, or are of columns that are always blank.
    with catch_warnings(action="ignore"):
        table = night.files.open(names, mask)
        for chunk in Model(model).iter_scores(table, **night.job.resources):
            tally.add(chunk, chunk.label < 0)
            row_days = night.files.timeline.find_days(names, chunk, run)
            for group, rows in tally.split(chunk) if model.width <= MAX_COLUMNS else ():
                sums.add(chunk, group, rows, row_days)
        for group, new_days in sums.days.items():
            reference = night.state.references[group]
            if is_history:
                new_days = dict(sorted(new_days.items())[-WEEK:])
            columns, day = _find_creep(_merge_days(reference, new_days), sums.scale(group).noise)
            since = str(np.datetime64(day, "D")) if has_times(table) else f"run {day}"
            reference.columns = [model.column_names[column] for column in columns]
            reference.since = (reference.since or since) if columns else ""
    return tally.medians()


# The daily means, and the test for creep


class _Scale(NamedTuple):
    """For each column of one detector's points: where they are clipped, and how much is noise."""

    low: np.ndarray
    high: np.ndarray
    noise: np.ndarray


class _DailySums:
    """Sums the points of one pass by group and day."""

    def __init__(self, model: Fitted) -> None:
        self.model = model
        self.days: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
        self._scales: dict[int, _Scale] = {}
        self._last_points: dict[str, np.ndarray] = {}

    def scale(self, group: str) -> _Scale:
        number = self.model.detector_for(group)
        if number not in self._scales:
            # Among several machines' prototypes, a tail may be all that there is of one.
            tail = CLIP_TAIL if number > 0 or not group else 0
            self._scales[number] = _measure_scale(self.model.detectors[number], tail)
        return self._scales[number]

    def add(self, chunk: ScoreChunk, group: str, rows: np.ndarray, days: np.ndarray) -> None:
        """Add one group's `rows` of a chunk. `days` has the day of every row in the chunk."""
        rows = rows[np.isfinite(chunk.score[rows]) & (days[rows] != NO_TIME)]
        if not len(rows):
            return
        detector = self.model.detectors[self.model.detector_for(group)]
        low, high, _ = self.scale(group)
        points = (
            np.clip(_to_points(detector, block_of(chunk).values[rows]), low, high)
            - (low + high) / 2
        )
        steps = np.diff(points, axis=0, prepend=self._last_points.get(group, points[:1]))
        self._last_points[group] = points[-1:].copy()
        for day, own in group_rows(days[rows]):
            terms = (np.isfinite(points[own]), points[own], points[own] ** 2, steps[own] ** 2)
            sums = np.array([np.nansum(term, axis=0) for term in terms])
            self.days[group][day] = self.days[group].get(day, 0) + sums


def _to_points(detector: Detector, raw: np.ndarray) -> np.ndarray:
    """Return the coordinates of the numeric columns, with NaN for a missing value or a counter."""
    preprocessor, width = detector.preprocessor, detector.preprocessor.width
    points = preprocessor.to_points(raw)[:, :width].astype(np.float64)
    is_counter = preprocessor.smoothing is not None and preprocessor.smoothing.counters != 0
    return np.where(np.isnan(raw[:, :width]) | is_counter, np.nan, points)


def _measure_scale(detector: Detector, tail: float) -> _Scale:
    raw, width = detector.raw[:: 1 + len(detector) // MAX_PROTOTYPES], detector.preprocessor.width
    points = detector.preprocessor.to_points(raw)[:, :width].astype(np.float64)
    low, high = np.quantile(points, [tail, 1 - tail], axis=0)
    low, high = low - CLIP_RANGES * (high - low), high + CLIP_RANGES * (high - low)
    # The deviation of each column's residuals in a regression on all the others.
    points = np.clip(points, low, high)
    spread = points.std(axis=0)
    scaled = (points - points.mean(axis=0)) / np.where(spread > 0, spread, 1)
    inverse = np.linalg.inv(scaled.T @ scaled + 1e-6 * np.eye(width))
    return _Scale(low, high, spread / np.sqrt(np.diag(inverse) * max(len(points) - width, 1)))


def _merge_days(reference: Reference, new_days: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
    """Add to a reference's days, and return those of its first week and of the last two."""
    days = {day: unpack_array(text, "<f8").reshape(4, -1) for day, text in reference.days}
    first = min(days or new_days)
    for day, sums in new_days.items():
        if day >= first:  # a late file does not displace the first week
            days[day] = days.get(day, 0) + sums
    numbers = sorted(days)
    days = {day: days[day] for day in numbers[:WEEK] + numbers[WEEK:][-2 * WEEK :]}
    reference.days = [(day, pack_array(sums.astype("<f8"))) for day, sums in days.items()]
    return days


def _find_creep(days: dict[int, np.ndarray], noise: np.ndarray) -> tuple[list[int], int]:
    """Return the columns that creep, the furthest first, and the first day that one was away."""
    if len(days) < WEEK + MIN_DAYS_AWAY:
        return [], 0
    numbers = np.array(list(days))
    sums = np.array(list(days.values()))
    counts = sums[:, COUNT]
    # The mean of a part of a day says more about the time of day than about the machine.
    counts = np.where(2 * counts >= np.median(counts, axis=0), counts, np.nan)
    means, squares, steps = (sums[:, term] / counts for term in (VALUES, SQUARES, STEPS))
    first, weekdays = means[:WEEK], numbers % WEEK
    usual = np.array(
        [np.nanmedian(first[weekdays[:WEEK] == day], axis=0) for day in weekdays[-WEEK:]]
    )
    shifts = means[-WEEK:] - np.where(np.isnan(usual), np.nanmedian(first, axis=0), usual)

    variances = np.nanmedian([steps / 2, np.maximum(squares - means**2, 0)], axis=1, keepdims=True)
    step_noise, day_spread = np.sqrt(variances[:, 0])
    limits = [
        NOISE_DEVIATIONS * np.where(step_noise > 0, np.minimum(noise, step_noise), noise),
        DAY_DEVIATIONS * day_spread,
        MEAN_DEVIATIONS * _measure_scatter(dict(zip(days, means, strict=True))),
    ]
    limit = np.fmax.reduce(limits)
    lasting, is_away = _measure_excess(shifts / limit, MIN_DAYS_AWAY)
    # A young job's first week may hold the change itself. No cycle lies wholly above its start.
    since_start = means[-WEEK:] - np.nanmedian(first[:FIRST_DAYS], axis=0)
    lasting = np.maximum(lasting, _measure_excess(since_start / limit, WEEK)[0])
    columns = np.argsort(-lasting, kind="stable")[: np.count_nonzero(lasting > 1)]
    return columns.tolist(), int(numbers[-WEEK:][is_away[:, columns].any(axis=1).argmax()])


def _measure_excess(shifts: np.ndarray, min_days: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's shift that so many days reach on one side, and the days beyond 1."""
    shifts = np.nan_to_num(shifts)
    shifts *= np.sign(np.median(shifts, axis=0))
    return np.sort(shifts, axis=0)[-min_days], shifts > 1


def _measure_scatter(means: dict[int, np.ndarray]) -> np.ndarray:
    """Return the deviation of daily means about any weekly cycle and any steady trend."""
    weekly = {day: mean - means[day - WEEK] for day, mean in means.items() if day - WEEK in means}
    changes = [change - weekly[day - 1] for day, change in weekly.items() if day - 1 in weekly]
    sizes = np.abs(changes or [np.zeros_like(next(iter(means.values())))])
    # The mean is steadier than the median, unless a few days had faults. Each change is made of
    # four daily means, and so is 1.6 of their deviations on average.
    return np.minimum(np.nanmean(sizes, axis=0), 2 * np.nanmedian(sizes, axis=0)) / 1.6
