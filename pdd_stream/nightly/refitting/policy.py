"""The policy of `model = "fit"`: fit again each night, and set thresholds from earlier nights."""

from collections import Counter
from dataclasses import asdict, replace
from typing import Any
from warnings import catch_warnings

import numpy as np

from pdd_stream.fitting.api import fit_tables
from pdd_stream.fitting.building import build
from pdd_stream.model import Model, ScoreChunk
from pdd_stream.model.alarms.gaps import GapOption, has_times, microseconds
from pdd_stream.model.reading import Reading, table_for
from pdd_stream.nightly.config import Job
from pdd_stream.nightly.inputs.deliveries import Deliveries
from pdd_stream.nightly.inputs.health import faults_of_the_data
from pdd_stream.nightly.outputs.folder import Folder
from pdd_stream.nightly.outputs.record import RunRecord, count_of_files
from pdd_stream.nightly.outputs.state import (
    GOOD,
    Published,
    State,
    as_stored,
    bits_of,
    digest,
    mask_of,
)
from pdd_stream.nightly.policy import Judge
from pdd_stream.nightly.refitting.feedback import Feedback, read_feedback
from pdd_stream.nightly.refitting.periods import Periods
from pdd_stream.nightly.refitting.thresholds import (
    ENOUGH,
    REMEMBERED,
    Nights,
    ScoreCounts,
    plain_scores,
)
from pdd_stream.nightly.refitting.triage import SEVERE, Triage, gap_for
from pdd_stream.nightly.refitting.window import Window
from pdd_stream.preparing.requests import FitRequest
from pdd_stream.results import write_incidents
from pdd_stream.runtime.budget import require_memory
from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.runtime.remote.connecting import connected
from pdd_stream.runtime.run import Run
from pdd_stream.tables import Recipe, Table
from pdd_stream.tables.ids import joined_ids


class Refitting:
    """A `Policy`."""

    is_cautious = False

    def __init__(self, job: Job, folder: Folder, state: State, record: RunRecord) -> None:
        self.job, self.folder, self.state, self.record = job, folder, state, record
        self.intake, self.request = Deliveries(job, folder, state), FitRequest(**job.settings)
        self.feedback, self.nights = Feedback(), Nights(state.nights, self.request)
        self.gap: GapOption = job.gap
        self.names: list[str] = []
        # The current model, if its scores are of the same kind as the next one's.
        self.comparable: Model | None = None

    def prepare(self) -> list[str]:
        intake, path = self.intake, self.job.feedback_path
        if not path.exists():
            if self.job.feedback is not None:
                warn(f"The feedback file {path} does not exist.")
        elif good := intake.with_status(GOOD, intake.present):
            table = intake.opener.open(good[:1])
            numbered = "index" in table.id_types and table.id_types["index"].kind in "iuf"
            index = "time" if has_times(table) else "number" if numbered else "other"
            files = self.state.files.values()
            groups = {group for one in files if one.contents for group in one.contents.groups}
            encoding = self.job.reading.get("encoding")
            self.feedback = read_feedback(path, index, table.group_name, groups, encoding)
        return self.feedback.problems

    def health(self) -> list[str]:
        return faults_of_the_data(self.intake)

    def report_options(self) -> dict[str, Any]:
        return {"gap": self.gap, "min_run": self.job.min_run, "min_rows": self.job.min_rows}

    def score(self, model: Model, names: list[str], run: str, judge: Judge | None) -> None:
        intake, job, record = self.intake, self.job, self.record
        if intake.has_returned and model.groups is None:
            model = self._with_what_returned(model)
        table = table_for(model, intake.opener.open(names, label=judge.label if judge else None))
        edges = np.cumsum([0, *(self.state.files[name].rows for name in names)])
        self.gap = gap_for(job, table, list(map(intake.contents, names)))
        triage = Triage(model, table, self.gap, job, edges[-1])
        scores, learned = ScoreCounts(model, self.state.runs), self._learned_until(names)

        def observe(chunk: ScoreChunk, alarm: np.ndarray) -> None:
            plain, times = plain_scores(model, chunk), microseconds(chunk.index)
            triage.add(chunk, alarm, plain)
            files = np.searchsorted(edges, chunk.start + np.arange(len(chunk)), "right") - 1
            scores.add(chunk, plain, learned[files] < (0 if times is None else times))

        observers = [observe, *([judge.night(model, table, self.gap)] if judge else [])]
        reserved = triage.finder.reserved
        require_memory(job.memory, reserved + Reading.least_memory(table), "finding incidents")
        options = job.resources | {"memory": job.memory - reserved, "progress": record.progress}
        path = self.folder.of_run("alarms", run)
        intake.score(model, names, table, *observers, path=path, **options)
        (path := self.folder.of_run("incidents", run)).parent.mkdir(exist_ok=True)
        record.incidents, record.incident_list = write_incidents(triage.finder, path), str(path)
        record.say(f"{record.incidents:,} incident{'s' * (record.incidents != 1)}: {path}")

        ended, unended, record.changes, changed = triage.verdicts()
        if self.state.nights_of == self._kind_of_scores(model.recipe):
            scores.cap(SEVERE, spared=changed)
            self.nights.add(scores)
        for change in record.changes:
            record.say(change)
        self._leave_out(names, table, edges, triage, ended, unended)

    def _leave_out(
        self,
        names: list[str],
        table: Table,
        edges: np.ndarray,
        triage: Triage,
        ended: Periods,
        unended: Periods,
    ) -> None:
        """An incident that had not ended is learned for a night. If it lasts, new rows show it."""
        groups = {group for name in names for group in self.intake.contents(name).groups}
        for contents in filter(None, (entry.contents for entry in self.state.files.values())):
            if contents.later_bits and not groups.isdisjoint(contents.groups):
                contents.severe_bits, contents.later_bits = contents.later_bits, ""
        severe, later = np.zeros((2, edges[-1]), bool)
        for block in self.intake.blocks(table) if ended or unended else ():
            rows = slice(block.start, block.start + len(block.values))
            keys = triage.keys(block.start, len(block.values), block.index)
            severe[rows] = triage.remote[rows] & ended.holding(block.group, keys)
            later[rows] = triage.remote[rows] & unended.holding(block.group, keys)
        for name, start, stop in zip(names, edges, edges[1:], strict=False):
            contents, own = self.intake.contents(name), slice(start, stop)
            # A file that grew is scored again, by a model that has learned how it used to end.
            old = self.intake.known.get(name)
            before = old.contents if old and old.rows < stop - start else None
            if old and before and before.first == contents.first:
                for bits in (before.severe_bits, before.later_bits):
                    severe[start : start + old.rows] |= mask_of(bits, old.rows)
            contents.severe_bits = bits_of(severe[own]) if severe[own].any() else ""
            contents.later_bits = bits_of(severe[own] | later[own]) if later[own].any() else ""

    def has_to_learn(self, names: list[str]) -> bool:
        current = self.state.published
        if current is not None and not self.feedback.is_readable:
            return False  # the next model would learn every marked fault
        if current is None or (current.reading, current.settings) != self._options():
            return True
        tokens = sorted(self.state.files[name].token() for name in names)
        is_news = bool(self.intake.new) or not self.state.away
        return is_news and tokens != sorted(token for _, token in current.files)

    def train(self, names: list[str], current: Model | None) -> tuple[Model, list[str], Table]:
        intake, state, self.names = self.intake, self.state, names[::-1]
        self.record.training = "fit"
        self.record.say(f"fitting {count_of_files(names)}")
        window = Window(intake, intake.opener.chosen_from(names), self.feedback)
        table = window.table(self.names, window.start)
        if state.nights_of != (kind := self._kind_of_scores(table.recipe)):
            state.nights.clear()
            self._replay(window)
            state.nights_of, current = kind, None
        entries = state.files.values()
        known = {"", *(group for one in entries if one.contents for group in one.contents.groups)}
        self.nights.forget(known.__contains__, intake.newest())
        self.comparable = current
        return self._fitted(table, self.names, current), self.names, table

    def published(self, model: Model, current: Model | None, run: str) -> tuple[Model, Published]:
        reading, settings = self._options()
        files = [[name, self.state.files[name].token()] for name in self.names]
        if self.state.away and self.comparable is not None and model.groups is not None:
            model = _with_absent_groups(model, self.comparable)
        return model, Published(run=run, files=files, reading=reading, settings=settings, updates=0)

    def _fitted(self, table: Table, names: list[str], current: Model | None) -> Model:
        """Rows are held out, or folds fitted, only while some threshold has no other source."""
        faults, rows = Periods(self.feedback.faults if has_times(table) else ()), Counter[str]()
        for name in names:
            for group, seen in self.intake.contents(name).groups.items():
                rows[group if self.request.per_group else ""] += seen.rows

        def has_nights(group: str | None) -> bool:
            return len(self.nights.of(group or "", faults)) >= ENOUGH

        if current is not None and all(map(has_nights, rows)):
            model = self._built(table, calibrated=False)
            pooled, *own = model.detectors
            # Groups that shrank below a detector of their own need the pooled one measured anew.
            if not self.request.per_group or len(own) == len(rows):
                if self.request.per_group:
                    pooled = replace(pooled, unit=current.detectors[0].unit)
                model = model.changed(detectors=(pooled, *own), settings=asdict(self.request))
                return self.nights.calibrated(model, faults)
        return self.nights.calibrated(self._built(table, calibrated=True), faults)

    def _built(self, table: Table, calibrated: bool, workdir: bool = True) -> Model:
        job, progress = self.job, self.record.progress if workdir else None
        with (
            connected(job.scheduler if workdir else None) as client,
            Run(job.memory, job.threads, progress, job.workdir if workdir else None, client) as run,
        ):
            if calibrated:
                return fit_tables([table], self.request, None, run)
            model = build([table], replace(self.request, calibration="separate"), run)
            return model.changed(stats=model.stats | run.stats())

    def _replay(self, window: Window) -> None:
        """Start the thresholds with how the last days of the history would have been scored."""
        # Nights without times are numbered by their runs, and these come before the first.
        for number, (before, day) in enumerate(window.last_nights(), -REMEMBERED):
            try:
                with catch_warnings(action="ignore"):
                    model = self._built(before, calibrated=False, workdir=False)
                    scores = ScoreCounts(model, number)
                    for chunk in model.iter_scores(day, **self.job.resources):
                        scores.add(chunk, plain_scores(model, chunk))
            except InputError:
                continue  # too few rows; any other cause will stop the night's own fit too
            self.nights.add(scores)

    def _with_what_returned(self, model: Model) -> Model:
        """The model was made while a folder was away, so it would not know that folder's rows."""
        intake = self.intake
        names = [one for one in intake.with_status(GOOD, intake.window()) if one not in intake.new]
        if not names or self.state.nights_of != self._kind_of_scores(model.recipe):
            return model
        window = Window(intake, intake.opener, self.feedback)
        return self._fitted(window.table(names[::-1], window.start), names, model)

    def _learned_until(self, names: list[str]) -> np.ndarray:
        """For each file, the time up to which the model knows it from an earlier delivery."""
        limits, known = np.iinfo(np.int64), self.intake.known
        before = [known[name].contents if name in known else None for name in names]
        return np.array([limits.min if one is None else one.last or limits.max for one in before])

    def _kind_of_scores(self, recipe: Recipe) -> str:
        columns = [list(recipe.columns), list(recipe.categories), recipe.index, recipe.group]
        return digest([columns, asdict(self.request)])

    def _options(self) -> tuple[dict[str, Any], dict[str, Any]]:
        job, marks = self.job, digest([self.feedback.faults, self.feedback.normal])
        own = {
            "model": "fit",
            "span": job.span,
            "feedback": marks,
            "learn_alarms": job.learn_alarms,
        }
        return as_stored(job.reading), as_stored(job.settings | own)


def _with_absent_groups(model: Model, last: Model) -> Model:
    """Add the last model's detectors of groups that have none now. Their rows are not at hand."""
    absent = [
        at
        for at, one in enumerate(last.detectors)
        if at and not model.detector_for(one.group or "")
    ]
    if not absent:
        return model
    places = np.concatenate([np.arange(*last.firsts[at : at + 2]) for at in absent])
    recorded = {
        name: joined_ids([getattr(model.record, name), getattr(last.record, name)[places]])
        for name in ("rows", "ids", "categories")
        if getattr(model.record, name) is not None
    }
    detectors = (*model.detectors, *(last.detectors[at] for at in absent))
    return model.changed(detectors=detectors, **recorded)
