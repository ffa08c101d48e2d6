"""Making the next model from the good files, less their alarms: by an update, or afresh."""

import json
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import pdd_stream as ps
from pdd_stream.model import Model
from pdd_stream.nightly.config import Job
from pdd_stream.nightly.folder import Folder
from pdd_stream.nightly.state import InputFile, Published, State
from pdd_stream.runtime.connecting import connected
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.tables import Table
from pdd_stream.tables.opening import build_table
from pdd_stream.tables.options import parse_options


def as_stored(options: dict[str, Any]) -> dict[str, Any]:
    """Return options as they come back from the state file, with TOML's dates as text."""
    return json.loads(json.dumps(options, default=str))


@dataclass
class Training:
    """The plan for one model. It learns from the files `old`, then `new`."""

    job: Job
    folder: Folder
    state: State
    # What the current model was made from, if it is to be updated; else empty.
    old: list[str]
    new: list[str]

    @classmethod
    def plan(cls, job: Job, folder: Folder, state: State, names: list[str]) -> "Training | None":
        """Decide how to learn from `names`; None if the current model already has."""
        afresh, current = cls(job, folder, state, [], sorted(names)), state.published
        if current is None or (current.reading, current.settings) != afresh._options():
            return afresh
        tokens = {name: state.files[name].token() for name in names}
        # An update cannot forget, so it will not do once a file has changed or left the window.
        if any(tokens.get(name) != token for name, token in current.files):
            return afresh
        old = [name for name, _ in current.files]
        if not (new := sorted(set(names) - set(old))):
            return None
        if current.updates is None or current.updates >= job.max_updates:
            return afresh
        return cls(job, folder, state, old, new)

    def make(self, current: Model | None, progress: ProgressOption) -> Model:
        job = self.job
        with connected(job.scheduler) as client:
            options = {"workdir": job.workdir, "client": client, "progress": progress}
            options |= job.resources
            if current is not None and self.old:
                model = ps.update(current, self.table(self.new), self.table(self.old), **options)
            else:
                model = ps.condense(self.table(self.new), **job.settings, **options)
        if job.learn_alarms or model.calibration is None or model.calibration.lapsed:
            return model
        model = allow_for_alarms(model, [self.state.files[name] for name in self.new])
        # An updated model is so like the last that the rows which it may learn from all but stop
        # at the old threshold. One that could only fall would sink with every quiet day.
        if current is not None and self.old and model.threshold < current.threshold:
            assert current.calibration is not None
            return replace(model, calibration=replace(current.calibration, lapsed=False))
        return model

    def table(self, names: list[str]) -> Table:
        """Open files as one table without their alarms. The mask costs a byte for each row."""
        entries = [self.state.files[name] for name in names]
        mask = None
        if not self.job.learn_alarms and any(entry.alarms for entry in entries):
            mask, start = np.empty(sum(entry.rows for entry in entries), bool), 0
            for entry in entries:
                np.logical_not(entry.alarm_mask(), out=mask[start : start + entry.rows])
                start += entry.rows
        options, _ = parse_options(**self.job.reading)
        return build_table([self.folder.path_of(name) for name in names], options, mask)

    def published_as(self, run: str) -> Published:
        reading, settings = self._options()
        before = self.state.published
        return Published(
            run=run,
            files=[[name, self.state.files[name].token()] for name in self.old + self.new],
            reading=reading,
            settings=settings,
            updates=(before.updates or 0) + 1 if before and self.old else 0,
        )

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
