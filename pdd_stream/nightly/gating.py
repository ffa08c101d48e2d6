"""The policy of a job that condenses: a drift gate, and updates from the rows without alarms."""

from dataclasses import replace
from typing import Any

import numpy as np

import pdd_stream as ps
from pdd_stream.model import Model
from pdd_stream.nightly.config import Job
from pdd_stream.nightly.inputs.intake import Intake
from pdd_stream.nightly.outputs.folder import Folder
from pdd_stream.nightly.outputs.record import RunRecord, count_of_files
from pdd_stream.nightly.outputs.state import HELD, InputFile, Published, State, as_stored
from pdd_stream.nightly.policy import Judge
from pdd_stream.preparing.requests import count_for
from pdd_stream.runtime.remote.connecting import connected
from pdd_stream.tables import Table

# A file drifts when it has this many times the calibrated rate of rejected rows ...
DRIFT_FACTOR = 5
# ... and more than this many, since in a short file a few are no evidence.
LEAST_DRIFTING_ROWS = 10


class Gating:
    """A `Policy`. Its plan is to learn from the files `old`, then `new`."""

    is_cautious = True

    def __init__(self, job: Job, folder: Folder, state: State, record: RunRecord) -> None:
        self.job, self.folder, self.state, self.record = job, folder, state, record
        self.intake = Intake(job, folder, state)
        # What the current model was made from, if it is to be updated; else empty.
        self.old: list[str] = []
        self.new: list[str] = []

    def prepare(self) -> list[str]:
        return []

    def health(self) -> list[str]:
        return []

    def report_options(self) -> dict[str, Any]:
        return {}

    def score(self, model: Model, names: list[str], run: str, judge: Judge | None) -> None:
        table = self.intake.opener.open(names, label=judge.label if judge else None)
        observers = [judge.night(model, table, None)] if judge else []
        options = {"path": self.folder.of_run("alarms", run), "progress": self.record.progress}
        self.intake.score(model, names, table, *observers, **options, **self.job.resources)
        limit = self.job.drift_limit
        if limit is None and model.calibration is not None:
            rate = model.calibration.false_alarm_rate
            limit = min(DRIFT_FACTOR * rate, (1 + rate) / 2)
        for entry in (self.state.files[name] for name in names):
            if limit and entry.rejected > max(limit * entry.usable, LEAST_DRIFTING_ROWS):
                entry.status = HELD
                entry.problem = (
                    f"{entry.rejected:,} of its {entry.usable:,} rows "
                    f"({entry.rejected / entry.usable:.1%}) were rejected, above the drift limit "
                    f"of {100 * limit:g}%; if they are normal, run with --accept and its path."
                )

    def has_to_learn(self, names: list[str]) -> bool:
        files, current = self.state.files, self.state.published
        self.old, self.new = [], sorted(names)
        if not self._has_rows(names):
            return False
        if current is None or (current.reading, current.settings) != self._options():
            return True
        tokens = {name: files[name].token() for name in names}
        # An update cannot forget, so it will not do once a file has changed or left the window.
        if any(tokens.get(name) != token for name, token in current.files):
            return True
        old = [name for name, _ in current.files]
        if not self._has_rows(new := sorted(set(names) - set(old))):
            return False
        if current.updates is not None and current.updates < self.job.max_updates:
            self.old, self.new = old, new
        return True

    def train(self, names: list[str], current: Model | None) -> tuple[Model, list[str], Table]:
        self.record.training = "update" if self.old else "condense"
        self.record.say(f"{'adding' if self.old else 'condensing'} {count_of_files(self.new)}")
        model, names = self._made(current), self.old + self.new
        # An update keeps theta, so it can only stay under a ceiling by luck.
        most = model.record.max_prototypes
        if self.old and most and len(model) > count_for(most, model.n_training):
            self.old, self.new = [], sorted(names)
            return self.train(names, current)
        return model, names, self._table(names)

    def published(self, model: Model, current: Model | None, run: str) -> tuple[Model, Published]:
        reading, settings = self._options()
        before = self.state.published
        return model, Published(
            run=run,
            files=[[name, self.state.files[name].token()] for name in self.old + self.new],
            reading=reading,
            settings=settings,
            updates=(before.updates or 0) + 1 if before and self.old else 0,
        )

    def _has_rows(self, names: list[str]) -> bool:
        entries = (self.state.files[name] for name in names)
        return any(one.usable > one.alarms * (not self.job.learn_alarms) for one in entries)

    def _made(self, current: Model | None) -> Model:
        job, new = self.job, self._table(self.new)
        with connected(job.scheduler) as client:
            options = {"workdir": job.workdir, "client": client, "progress": self.record.progress}
            options |= job.resources
            if current is not None and self.old:
                model = ps.update(current, new, self._table(self.old), **options)
            else:
                model = ps.condense(new, **job.settings, **options)
        if job.learn_alarms or model.calibration is None or model.calibration.lapsed:
            return model
        model = allow_for_alarms(model, [self.state.files[name] for name in self.new])
        # An updated model is so like the last that the rows which it may learn from all but stop
        # at the old threshold. One that could only fall would sink with every quiet day.
        if current is not None and self.old and model.threshold < current.threshold:
            assert current.calibration is not None
            return replace(model, calibration=replace(current.calibration, lapsed=False))
        return model

    def _table(self, names: list[str]) -> Table:
        """Open files as one table without their alarms. The mask costs a byte for each row."""
        entries = [self.state.files[name] for name in names]
        mask = None
        if not self.job.learn_alarms and any(entry.alarms for entry in entries):
            mask, start = np.empty(sum(entry.rows for entry in entries), bool), 0
            for entry in entries:
                np.logical_not(entry.alarm_mask(), out=mask[start : start + entry.rows])
                start += entry.rows
        return self.intake.opener.open(names, mask)

    def _options(self) -> tuple[dict[str, Any], dict[str, Any]]:
        settings = self.job.settings | {"learn_alarms": self.job.learn_alarms}
        return as_stored(self.job.reading), as_stored(settings)


def allow_for_alarms(model: Model, sources: list[InputFile]) -> Model:
    """Correct a calibration whose rows came from files that had their alarms taken out.

    Those alarms include the false ones, the very tail that sets the threshold. Without them, each
    night would cut off another 1% and the false-alarm rate would climb for ever. So they are
    counted back in, up to the expected number for each file.
    """
    assert model.calibration is not None
    rate = model.calibration.false_alarm_rate
    false_alarms = sum(min(entry.alarms, rate * entry.usable) for entry in sources)
    # After an update the scores stand for the old rows too, whose alarms are already among them.
    kept = model.n_training + int(np.diff(model.held_out).sum())
    return replace(model, calibration=model.calibration.with_alarms(false_alarms / kept))
