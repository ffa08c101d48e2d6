"""Creep: a machine that has moved away from how it first was, too slowly to raise an alarm.

Fitting again each night learns such a change. So each machine also has a *reference*, which no run
replaces: a kept model, and the daily means of its columns over its first week. The means are taken
of that model's points, from which the effect of any conditions has been removed.

A column creeps if on most of the last seven days its mean lay well above that of the same weekday
in the reference, or on most well below. So daily and weekly cycles both cancel.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple
from warnings import catch_warnings

import numpy as np

from pdd_stream.model import Model, ScoreChunk, load
from pdd_stream.model.detector import Detector
from pdd_stream.model.intervals import NO_TIME, to_microseconds
from pdd_stream.model.preprocessing import group_rows
from pdd_stream.nightly.history import GroupTally
from pdd_stream.nightly.outputs import replace_with_copy
from pdd_stream.nightly.policy import Night
from pdd_stream.nightly.state import GOOD, Reference, pack_array, unpack_array
from pdd_stream.nightly.timeline import DAY
from pdd_stream.runtime.errors import InputError, explain_failure, listing, warn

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


class _Scale(NamedTuple):
    """For each column of one detector's points: where they are clipped, and how much is noise."""

    low: np.ndarray
    high: np.ndarray
    noise: np.ndarray


class CreepTracker:
    """Revises the references in one run's state."""

    def __init__(self, night: Night) -> None:
        self.night, self.files, self.references = night, night.files, night.state.references

    def accept(self, groups: Collection[str]) -> None:
        """Make the coming week the reference of some groups, or of all if "" is among them."""
        published = self.night.state.published
        for group in self.references.keys() if "" in groups else self.references.keys() & groups:
            assert published is not None
            self.references[group] = Reference(run=self._keep_model(published.run))
            self.night.record.say(f"{_name(group)} has its present state as its new reference.")

    def follow(self, current: Model, names: list[str], tonight: GroupTally) -> dict[str, float]:
        """Add the rows that were scored, and return each group's median under its reference."""
        self._start_references(current, tonight.groups)
        groups_of, medians = defaultdict(list), dict[str, float]()
        for group in self.references.keys() & tonight.groups:
            groups_of[self.references[group].run].append(group)
        for run, groups in sorted(groups_of.items()):
            try:
                model = load(self.night.folder.run_file("references", run))
                if _describe_columns(model) != _describe_columns(current):
                    raise InputError("The job now has other columns or conditions.")
            except InputError as error:
                warn(f"Creep is judged afresh from the next run on. {explain_failure(error)}")
                for group in groups:
                    del self.references[group]
                continue
            medians |= self._add_rows(model, names, tonight.rows_of(groups), groups)
        self._forget_absent_groups()
        return medians

    def list_creep(self) -> list[dict[str, Any]]:
        """Return the entries of the record's `creep`."""
        return [
            {"group": group or None, "columns": reference.columns, "since": reference.since}
            for group, reference in sorted(self.references.items())
            if reference.columns
        ]

    def delete_old_models(self) -> None:
        needed = {reference.run for reference in self.references.values()}
        for path in self.night.folder.list_runs("references"):
            if path.stem not in needed:
                path.unlink()

    def _start_references(self, current: Model, groups: Collection[str]) -> None:
        """Give the groups that the current model has learned a reference, if they lack one.

        It starts with the last week of the model's files, as far as those are still there.
        """
        files, published = self.files, self.night.state.published
        assert published is not None
        learned = {name: files.known[name] for name, _ in published.files if name in files.known}
        known = {group for entry in learned.values() for group in entry.groups}
        # A state of format 1 does not say which groups its files have.
        new = set(groups) - self.references.keys()
        new = new & known if known else new
        if not new:
            return
        run = self._keep_model(published.run)
        self.references |= {group: Reference(run=run) for group in new}
        names = [n for n in files.with_status(files.present, GOOD) if n in learned]
        names = [n for n in names if n not in files.new and n not in files.unsettled]
        ends = {
            name: max((s.last for g in learned[name].groups.values() for s in g.spans), default=0)
            for name in names
        }
        if any(ends.values()):
            start = ends[next(name for name in names if ends[name])] - WEEK * DAY
            names = [name for name in names if ends[name] > start]
        else:
            names = names[:WEEK]
        if names:
            self._add_rows(current, names[::-1], None, new, is_history=True)

    def _keep_model(self, run: str) -> str:
        folder = self.night.folder
        replace_with_copy(folder.run_file("references", run), folder.run_file("models", run))
        return run

    def _add_rows(
        self,
        model: Model,
        names: list[str],
        mask: np.ndarray | None,
        groups: Collection[str],
        is_history: bool = False,
    ) -> dict[str, float]:
        """Add some groups' rows to their days, judge them, and return their median scores."""
        # Rows without times are of a day that is numbered by their run.
        sums = _DailySums(model, self.night.state.runs - is_history)
        tally = GroupTally(model, groups)
        with catch_warnings(action="ignore"):
            for chunk in model.iter_scores(
                self.files.open(names, mask), **self.night.job.resources
            ):
                tally.add(chunk, chunk.label < 0)
                times = to_microseconds(chunk.index)
                if times is not None:
                    times = self.files.timeline.correct(names, chunk.group, times)
                for group, rows in tally.split(chunk) if model._width <= MAX_COLUMNS else ():
                    sums.add(chunk, group, rows, times)
        for group, new_days in sums.days.items():
            reference = self.references[group]
            days = _merge_days(
                reference, dict(sorted(new_days.items())[-WEEK:]) if is_history else new_days
            )
            with catch_warnings(action="ignore"):  # of columns that are blank throughout
                columns, first_day = _find_creep(days, sums.scale(group).noise)
            reference.columns = [model._column_names[column] for column in columns]
            reference.since = (reference.since or sums.spell_day(first_day)) if columns else ""
        return tally.medians()

    def _forget_absent_groups(self) -> None:
        lasts = {group: own.days[-1][0] for group, own in self.references.items() if own.days}
        for group, last in lasts.items():
            is_brief = len(self.references[group].days) < WEEK
            if is_brief and last < max(lasts.values()) - MAX_ABSENCE:
                del self.references[group]


class _DailySums:
    """Sums the points of one pass by group and day. Rows without times are of `default_day`."""

    def __init__(self, model: Model, default_day: int) -> None:
        self.model, self.default_day, self._has_times = model, default_day, False
        self.days: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
        self._scales: dict[int, _Scale] = {}
        self._last_points: dict[str, np.ndarray] = {}

    def scale(self, group: str) -> _Scale:
        number = self.model._detector_for(group)
        if number not in self._scales:
            # Among several machines' prototypes, a tail may be all that there is of one.
            is_own = number > 0 or not group
            self._scales[number] = _measure(self.model._detectors[number], CLIP_TAIL * is_own)
        return self._scales[number]

    def add(
        self, chunk: ScoreChunk, group: str, rows: np.ndarray, times: np.ndarray | None
    ) -> None:
        self._has_times = times is not None
        rows = rows[np.isfinite(chunk.score[rows]) & (times is None or times[rows] != NO_TIME)]
        if not len(rows):
            return
        detector, (low, high, _) = (
            self.model._detectors[self.model._detector_for(group)],
            self.scale(group),
        )
        points = np.clip(_to_points(detector, chunk._raw[rows]), low, high) - (low + high) / 2
        steps = np.diff(points, axis=0, prepend=self._last_points.get(group, points[:1]))
        self._last_points[group] = points[-1:].copy()
        days = np.full(len(rows), self.default_day) if times is None else times[rows] // DAY
        for day, own in group_rows(days):
            terms = (np.isfinite(points[own]), points[own], points[own] ** 2, steps[own] ** 2)
            sums = np.array([np.nansum(term, axis=0) for term in terms])
            self.days[group][day] = self.days[group].get(day, 0) + sums

    def spell_day(self, day: int) -> str:
        return str(np.datetime64(day, "D")) if self._has_times else f"run {day}"


def _to_points(detector: Detector, raw: np.ndarray) -> np.ndarray:
    """Return the coordinates of the numeric columns, with NaN for a missing value or a counter."""
    preprocessor, width = detector.preprocessor, detector.preprocessor.width
    points = preprocessor.to_points(raw)[:, :width].astype(np.float64)
    is_counter = preprocessor.smoothing is not None and preprocessor.smoothing.counters != 0
    return np.where(np.isnan(raw[:, :width]) | is_counter, np.nan, points)


def _measure(detector: Detector, tail: float) -> _Scale:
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


def _describe_columns(model: Model) -> tuple[Any, ...]:
    """Return what must be as in its reference. Without an index, days are counted by runs."""
    spec = model._spec
    columns = set(model._column_names), set(spec.categories), set(model.conditions)
    return *columns, model.group_name, spec.index is None


def _name(group: str | None) -> str:
    return repr(group) if group else "The machine"


def describe_creep(creep: list[dict[str, Any]]) -> Iterator[str]:
    """Yield a sentence on each entry of a record's `creep`."""
    for entry in creep:
        yield (
            f"{_name(entry['group'])} has crept away from its reference in "
            f"{listing(entry['columns'])} since {entry['since']}; if that is harmless, run with "
            f"--accept-creep {entry['group'] or 'all'}."
        )
