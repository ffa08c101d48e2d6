"""The policy of a job that condenses: hold back files that drift, and learn the normal rows.

It never learns a change unasked. The model is updated while files are only added, and is otherwise
condensed afresh.
"""

from dataclasses import replace
from typing import Any

import numpy as np

import pdd_stream as ps
from pdd_stream.model import Model
from pdd_stream.model.fitted import Fitted, as_fitted
from pdd_stream.nightly.outputs import count_files
from pdd_stream.nightly.policy import Candidate, ModelPolicy, Observer
from pdd_stream.nightly.state import HELD, InputFile
from pdd_stream.runtime.cluster import connected
from pdd_stream.tables import TableReader
from pdd_stream.training.options import count_for

# A file drifts when it has this many times the calibrated rate of rejected rows ...
DRIFT_FACTOR = 5
# ... and more than this many, since in a short file a few are no evidence.
MIN_DRIFTING_ROWS = 10


class GatePolicy(ModelPolicy):
    """See `ModelPolicy` for what each public method does."""

    stops_at_bad_input = True

    def settings(self) -> dict[str, Any]:
        return self.job.settings | {"learn_alarms": self.job.learn_alarms}

    def score(
        self, model: Fitted, names: list[str], table: TableReader, observer: Observer
    ) -> None:
        monitor = self.night.resume_monitor(model)
        scored_rows = self.write_alarms(monitor, names, table, [observer])
        self.night.save_monitor(monitor)
        limit = self.job.drift_limit
        if limit is None and model.calibration is not None:
            rate = model.calibration.false_alarm_rate
            limit = min(DRIFT_FACTOR * rate, (1 + rate) / 2)
        for entry, rows in zip(self.files.entries(names), scored_rows, strict=True):
            entry.excluded_bits = entry.alarm_bits
            if limit and entry.rejected > max(limit * rows, MIN_DRIFTING_ROWS):
                entry.status = HELD
                entry.problem = (
                    f"{entry.rejected:,} of its {rows:,} rows ({entry.rejected / rows:.1%}) were "
                    f"rejected, above the drift limit of {100 * limit:g}%; if they are normal, "
                    "run with --accept and its path."
                )

    def train(self, names: list[str], current: Fitted | None) -> Candidate | None:
        published, old = self.state.published, self._learned_files(names)
        new = sorted(set(names) - set(old))
        masks = self._learned_rows(old + new) if new else {}
        if all(self.state.files[name].usable <= np.sum(~masks[name]) for name in new):
            return None
        updates = published.updates if published and old else None
        if current is not None and updates is not None and updates < self.job.max_updates:
            model = self._make_model(new, masks, current, old)
            # An update keeps theta, so it can stay under a ceiling only by luck.
            ceiling = model.max_prototypes
            if not ceiling or len(model) <= count_for(ceiling, model.n_training):
                table = self._open(old + new, masks)
                return Candidate(model, table, old + new, model, updates + 1, len(old))
        names = sorted(names)
        masks = self._learned_rows(names)
        model = self._make_model(names, masks, None, [])
        return Candidate(model, self._open(names, masks), names, model)

    def _learned_files(self, names: list[str]) -> list[str]:
        """Return the files of the current model, if all are still in the window as they were.

        An update cannot forget, so it will not do once a file or a key has changed.
        """
        state, published = self.state, self.state.published
        if published is None or not self.has_same_config():
            return []
        window = {(name, state.files[name].fingerprint()) for name in names}
        return [name for name, _ in published.files] if window >= set(published.files) else []

    def _learned_rows(self, names: list[str]) -> dict[str, np.ndarray]:
        """Return each file's mask of the rows that are not alarms, bad, or in an earlier file."""
        entries = self.files.entries(names)
        repeats = self.files.find_repeats(entries)
        return {
            name: repeats.learnable(entry) & ~self.excluded_rows(entry)
            for name, entry in zip(names, entries, strict=True)
        }

    def _open(self, names: list[str], masks: dict[str, np.ndarray]) -> TableReader:
        mask = np.concatenate([masks[name] for name in names])
        return self.files.open(names, mask, bad_rows="skip")

    def _make_model(
        self, new: list[str], masks: dict[str, np.ndarray], previous: Fitted | None, old: list[str]
    ) -> Fitted:
        """Condense the files `new`, or add them to a `previous` model of the files `old`."""
        job, record = self.job, self.record
        self.night.begin()
        record.training = "condense" if previous is None else "update"
        record.say(f"{'condensing' if previous is None else 'adding'} {count_files(new)}")
        with connected(job.scheduler) as client:
            options = {"workdir": job.workdir, "client": client, "progress": record.progress}
            options |= job.resources
            table = self._open(new, masks)
            if previous is None:
                model = as_fitted(ps.condense(table, **job.settings, **options))
            else:
                old_rows = self._open(old, masks)
                model = as_fitted(ps.update(Model(previous), table, old_rows, **options))
        if job.learn_alarms or model.calibration is None or model.calibration.lapsed:
            return model
        model = self._count_false_alarms_back_in(model, self.files.entries(new))
        # The last model's alarms are left out, so the new rows hardly score above its threshold.
        # A threshold that is set on them could only fall, and would sink with every quiet day.
        if previous is not None and model.threshold < previous.threshold:
            assert previous.calibration is not None
            return replace(model, calibration=replace(previous.calibration, lapsed=False))
        return model

    def _count_false_alarms_back_in(self, model: Fitted, entries: list[InputFile]) -> Fitted:
        """Correct a calibration whose rows came from files that had their alarms taken out.

        Those alarms include the false ones, the very tail that sets the threshold. Without them,
        each night would cut off another 1%, and the false-alarm rate would climb for ever. So they
        are counted back in, up to the number that is expected in each file.
        """
        assert model.calibration is not None
        rate = model.calibration.false_alarm_rate
        false_alarms = sum(min(self.excluded_rows(e).sum(), rate * e.usable) for e in entries)
        # After an update the scores stand for the old rows too, whose alarms they already count.
        kept = model.n_training + int(np.diff(model.held_out).sum())
        return replace(model, calibration=model.calibration.add_alarms(float(false_alarms / kept)))
