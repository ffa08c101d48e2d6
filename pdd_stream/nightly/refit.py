"""The policy of a job with `model = "fit"`: fit the window again each night.

It learns everything but brief severe incidents and the faults that operators have marked,
so it follows a lasting change by itself. The thresholds come from the scores of the last days.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any
from warnings import catch_warnings

import numpy as np

from pdd_stream._fit import fit_tables, fit_uncalibrated
from pdd_stream.model import Model, ScoreChunk
from pdd_stream.model.fitted import Fitted, as_fitted
from pdd_stream.model.intervals import NO_TIME, has_times, to_microseconds
from pdd_stream.model.scoring import Scan
from pdd_stream.nightly.feedback import Feedback, Periods, read_feedback
from pdd_stream.nightly.health import check_machines
from pdd_stream.nightly.incidents import NightIncidents
from pdd_stream.nightly.inputs import grew_error, modification_time
from pdd_stream.nightly.outputs import count_files
from pdd_stream.nightly.policy import Candidate, ModelPolicy, Night, Observer
from pdd_stream.nightly.reading import choose_spec, open_inputs, read_blocks
from pdd_stream.nightly.state import digest, pack_mask, unpack_mask
from pdd_stream.nightly.thresholds import MIN_DAYS, RECENT_DAYS, ScoreCounter, ScoreHistory
from pdd_stream.nightly.timeline import DAY
from pdd_stream.runtime.cluster import connected
from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.runtime.memory import require_memory
from pdd_stream.runtime.parameters import SEVERE
from pdd_stream.runtime.run import Run
from pdd_stream.tables import ReadSpec, TableReader
from pdd_stream.tables.ids import join_ids
from pdd_stream.training.options import FitOptions

EARLIEST, LATEST = -(2**62), 2**62
# Raise this in a release whose `fit` scores on another scale, so that jobs replay their last days.
SCORE_FORMULA = 2


class RefitPolicy(ModelPolicy):
    """See `ModelPolicy` for what each public method does."""

    def __init__(self, night: Night) -> None:
        super().__init__(night)
        self.options = FitOptions.of({"temporal": "auto"} | self.job.settings)
        self.history = ScoreHistory(self.state, self.options)
        keys = ("gap", "min_run", "min_rows", "once_in")
        night.report_options = {key: getattr(self.job, key) for key in keys}

    def settings(self) -> dict[str, Any]:
        return self.job.settings | {
            "model": "fit",
            "span": self.job.window_time,
            "feedback": digest([self._feedback.faults.periods, self._feedback.normal.periods]),
            "learn_alarms": self.job.learn_alarms,
        }

    def check_health(self) -> list[str]:
        for sentence in self.files.timeline.describe_wrong_clocks(self.files.new):
            warn(sentence)
        return check_machines(self.files)

    def check_feedback(self, is_idle: bool) -> list[str]:
        problems = list(self._feedback.problems)
        edited, last_run = map(modification_time, (self.job.feedback_path, self.folder.last_run))
        if not is_idle or edited > last_run:
            return problems
        # Like a bad file, a bad line fails no run that has nothing else to do.
        for problem in problems:
            warn(problem)
        return []

    def score(
        self, model: Fitted, names: list[str], table: TableReader, observer: Observer
    ) -> Counter[str]:
        files, state, record = self.files, self.state, self.record
        if files.has_folder_returned and model.groups is None and not state.pinned:
            model = self._refit_with_returned_folder(model)
        table = model.open(table)
        incidents = NightIncidents(self.night, model, table, files.entries(names))
        counter = ScoreCounter(model)

        def count_scores(chunk: ScoreChunk, alarm: np.ndarray) -> None:
            counter.add(chunk, files.timeline.find_days(names, chunk, state.runs))

        observers = [incidents.add, observer]
        # Without times, the rows of a changed file that the model has learned cannot be told apart.
        if has_times(table) or files.known.keys().isdisjoint(names):
            observers.append(count_scores)
        reserved = incidents.finder.reserved + 4 * len(state.monitor)
        require_memory(self.job.memory, reserved + Scan.min_memory(table), "finding incidents")
        self.write_alarms(incidents.monitor, names, table, observers, incidents.gap, reserved)
        incidents.write_list()

        found = incidents.classify(self._feedback.faults)
        if record.pinned is None and self._feedback.is_readable:  # or else nothing is learned
            record.changes = found.changes
        for change in record.changes:
            record.say(change)
        self._exclude_alarms(names, table, incidents.find_alarms_in(found.severe))
        # The incidents are ranked now, since saving the monitor drops those that have ended.
        self.night.report_options |= {"gap": incidents.gap, "incidents": incidents.finder.ranked()}
        self.night.save_monitor(incidents.monitor)
        # An old model's scores of today's rows say little of how the next will score tomorrow's.
        if self._is_comparable(model) and not state.pinned:
            counter.cap(SEVERE, found.changed_groups)
            self.history.add(counter)
        return found.counts

    def train(self, names: list[str], current: Fitted | None) -> Candidate | None:
        if not self._needs_training(names):
            return None
        files, state, record = self.files, self.state, self.record
        self.night.begin()
        record.training = "fit"
        record.say(f"fitting {count_files(names)}")
        spec, names = choose_spec(self.job, files.paths(names), files.spec), names[::-1]
        table = self._open_learned(names, spec, files.window_start())
        model = to_publish = self._fit_and_calibrate(table, names, current)
        if state.missing_folders and current is not None and _digest(current) == _digest(model):
            to_publish = _add_absent_groups(model, current) if model.groups else model
        return Candidate(model, table, names, to_publish)

    # What is learned

    @cached_property
    def _feedback(self) -> Feedback:
        path, good = self.job.feedback_path, self.files.good(self.files.present)
        if not path.exists() and self.job.feedback is not None:
            warn(f"The feedback file {path} does not exist.")
        if not (path.exists() and good):
            return Feedback()
        return read_feedback(
            path, self.files.open(good[:1]), self._known_groups(), self.job.reading
        )

    def _known_groups(self) -> set[str]:
        return {group for entry in self.state.files.values() for group in entry.groups}

    def _needs_training(self, names: list[str]) -> bool:
        published = self.state.published
        if published is None:
            return True
        if not self._feedback.is_readable:
            return False  # the next model would learn every marked fault
        if not self.has_same_config():
            return True
        if self.state.missing_folders and not self.files.new:
            return False
        fingerprints = sorted(entry.fingerprint() for entry in self.files.entries(names))
        return fingerprints != sorted(fingerprint for _, fingerprint in published.files)

    def _exclude_alarms(self, names: list[str], table: TableReader, mask: np.ndarray) -> None:
        """Mark some rows of the new files as not to be learned."""
        for name, excluded in zip(names, self.files.split(names, mask), strict=True):
            entry, old = self.state.files[name], self.files.known.get(name)
            # Without times, a file that grew is scored in full, by a model that knows its start.
            if old is not None and old.rows < entry.rows and not has_times(table):
                excluded[: old.rows] |= unpack_mask(old.excluded_bits, old.rows)
            entry.excluded_bits = pack_mask(excluded)

    def _open_learned(
        self, names: list[str], spec: ReadSpec | None, start: int | None, stop: int = LATEST
    ) -> TableReader:
        """Open the rows to learn from the times `start` up to `stop`, each of them once."""
        entries = self.files.entries(names)
        repeats, start = self.files.find_repeats(entries), EARLIEST if start is None else start
        mask = np.concatenate(
            [
                self._select_rows(name, spec, start, stop) & repeats.learnable(entry)
                for name, entry in zip(names, entries, strict=True)
            ]
        )
        if not mask.any():
            raise InputError(
                "Every row in the window is marked as a fault or lies in a severe incident; "
                "widen the window, or correct the feedback."
            )
        return open_inputs(self.job, self.files.paths(names), spec, mask, bad_rows="skip")

    def _select_rows(self, name: str, spec: ReadSpec | None, start: int, stop: int) -> np.ndarray:
        """Return the mask of one file's rows to learn. The file is read only if that is needed."""
        entry, timeline = self.state.files[name], self.files.timeline
        faults, normal = self._feedback.faults, self._feedback.normal
        learned = ~self.excluded_rows(entry)
        first, last = timeline.extents.get(name, (start, stop - 1))
        # Feedback speaks of the times as they are written, not as the timeline has them.
        spans = entry.spans
        written = (min(spans).first, max(s.last for s in spans)) if spans else (EARLIEST, LATEST)
        is_marked = faults.overlap(None, *written) or normal.overlap(None, *written)
        if start <= first and last < stop and not is_marked:
            return learned
        for block in read_blocks(self.job, open_inputs(self.job, self.files.paths([name]), spec)):
            own, times = learned[block.start :][: len(block.values)], to_microseconds(block.index)
            if len(own) < len(block.values):
                raise grew_error()
            if block.index is None or block.index.dtype.kind in "UT":
                break
            keys = block.index.astype(float) if times is None else times
            own |= normal.contain(block.group, keys)
            own &= ~faults.contain(block.group, keys)
            if times is not None:
                times = timeline.correct([name], block.group, times)
                own &= (times == NO_TIME) | ((start <= times) & (times < stop))
        return learned

    # Fitting and thresholds

    def _fit_and_calibrate(
        self, table: TableReader, names: list[str], current: Fitted | None
    ) -> Fitted:
        """Fit a model. Rows are held out only while some threshold has too few past days."""
        job, history = self.job, self.history
        history.forget(self._known_groups(), self.files.timeline.end)
        faults = self._feedback.faults if has_times(table) else Periods()
        entries = self.files.entries(names)
        groups = {group if self.options.per_group else "" for e in entries for group in e.groups}
        has_days = all(len(history.recent(group, faults)) >= MIN_DAYS for group in groups)
        with (
            connected(job.scheduler) as client,
            Run(job.memory, job.threads, self.record.progress, job.workdir, client) as run,
        ):
            model = None
            if has_days and current is not None and self._is_comparable(current):
                model = self._fit_without_holding_out(table, run, current, len(groups))
            if model is None:
                model = as_fitted(fit_tables([table], self.options, run))
        if not self._is_comparable(model):
            # The past scores are of another kind of model, or there are none.
            history.days.clear()
            self._replay_last_days(model)
            self.state.scores_digest = _digest(model)
        return history.calibrate(model, faults)

    def _fit_without_holding_out(
        self, table: TableReader, run: Run, current: Fitted, n_groups: int
    ) -> Fitted | None:
        """Return a model without thresholds, or None if the past days cannot give them all."""
        model = fit_uncalibrated([table], self.options, run)
        pooled, *own = model.detectors
        # If a group is too small for a detector, the pooled one has to be measured anew.
        if not self._is_comparable(model) or (self.options.per_group and len(own) < n_groups):
            return None
        return replace(model, detectors=(replace(pooled, unit=current.detectors[0].unit), *own))

    def _is_comparable(self, model: Fitted) -> bool:
        """Say whether a model scores as those did whose scores the state holds."""
        return self.state.scores_digest == _digest(model)

    def _refit_with_returned_folder(self, model: Fitted) -> Fitted:
        """Fit the model again, since it was made while a folder was away and lacks its rows."""
        files = self.files
        names = [name for name in files.good(files.window()) if name not in files.new]
        if not names or not self._is_comparable(model):
            return model
        table = self._open_learned(names[::-1], files.spec, files.window_start())
        return self._fit_and_calibrate(table, names, model)

    def _replay_last_days(self, like: Fitted) -> None:
        """Add to the history how models of one kind would have scored the last days."""
        job, spec, options = self.job, like.spec, FitOptions.of(like.settings)
        # Days without times are numbered by their runs, and these come before the first.
        for number, (before, names, start, stop) in enumerate(self._list_last_days(), -RECENT_DAYS):
            window_start = None if job.window_time is None else start - job.window_time
            try:
                with catch_warnings(action="ignore"):
                    window = self._open_learned(before, spec, window_start, start)
                    day = self._open_learned(names, spec, start, stop)
                    with Run(job.memory, job.threads, None, None, None) as run:
                        model = as_fitted(fit_uncalibrated([window], options, run))
                    counter = ScoreCounter(model)
                    for chunk in Model(model).iter_scores(day, **job.resources):
                        counter.add(chunk, self.files.timeline.find_days(names, chunk, number))
            except InputError:
                continue  # too few rows, or an old file that has other columns
            self.history.add(counter)

    def _list_last_days(self) -> Iterator[tuple[list[str], list[str], int, int]]:
        """Yield for each of the last days the files before it, its own, and its start and stop.

        Without times, each file is a day.
        """
        good = self.files.good(self.files.present)[::-1]
        count, length = self.job.window_files or len(good), self.job.window_time or LATEST
        extents = self.files.timeline.extents
        timed = [(name, *extents[name]) for name in good if name in extents]
        if not timed:
            for at in range(max(len(good) - RECENT_DAYS, 1), len(good)):
                yield good[:at][-count:], [good[at]], EARLIEST, LATEST
        days = {
            day * DAY
            for _, first, last in timed
            for day in range(first // DAY, last // DAY + 1)[-RECENT_DAYS:]
        }
        for day in sorted(days)[-RECENT_DAYS:]:
            before = [name for name, first, last in timed if first < day and last >= day - length]
            own = [name for name, first, last in timed if first < day + DAY and last >= day]
            if before:
                yield before[-count:], own, day, day + DAY


def _digest(model: Fitted) -> str:
    """Return a digest of all that makes the scores of two models comparable."""
    spec, options = model.spec, asdict(FitOptions.of(model.settings))
    columns = [list(spec.columns), list(spec.categories), spec.index, spec.group]
    # Options that are not set are left out, so that a new one changes no digest.
    return digest([SCORE_FORMULA, columns, {key: value for key, value in options.items() if value}])


def _add_absent_groups(model: Fitted, last: Fitted) -> Fitted:
    """Add the last model's detectors for the groups whose rows are away, and so have none now."""
    absent = [
        number
        for number, detector in enumerate(last.detectors)
        if number and not model.detector_for(detector.group or "")
    ]
    if not absent:
        return model
    prototypes = np.concatenate([np.arange(*last.offsets[at : at + 2]) for at in absent])
    joined: dict[str, Any] = {
        name: join_ids([getattr(model, name), getattr(last, name)[prototypes]])
        for name in ("rows", "ids", "categories")
        if getattr(model, name) is not None
    }
    detectors = (*model.detectors, *(last.detectors[number] for number in absent))
    return replace(model, detectors=detectors, **joined)
