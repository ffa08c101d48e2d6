"""The rows that a job with `model = "fit"` learns from."""

from collections.abc import Iterator

import numpy as np

from pdd_stream.model.alarms.gaps import NO_TIME, microseconds
from pdd_stream.nightly.inputs.deliveries import DAY, Deliveries
from pdd_stream.nightly.inputs.opener import Opener
from pdd_stream.nightly.outputs.state import GOOD, mask_of
from pdd_stream.nightly.refitting.feedback import Feedback
from pdd_stream.nightly.refitting.periods import Periods
from pdd_stream.nightly.refitting.thresholds import REMEMBERED
from pdd_stream.runtime.errors import InputError
from pdd_stream.tables import Table

EVER, NEVER = -(2**62), 2**62


class Window:
    """Opens files less their severe incidents and marked faults, at a byte for each row."""

    def __init__(self, intake: Deliveries, opener: Opener, feedback: Feedback) -> None:
        self.intake, self.opener, self.job = intake, opener, intake.job
        self.faults, self.normal = Periods(feedback.faults), Periods(feedback.normal)
        self.start = EVER if (start := intake.start()) is None else start

    def table(self, names: list[str], start: int = EVER, stop: int = NEVER) -> Table:
        """The rows to learn from the times `start` up to `stop`."""
        edges = np.cumsum([0, *(self.intake.state.files[name].rows for name in names)])
        mask = np.empty(edges[-1], bool)
        for name, own in zip(names, np.split(mask, edges[1:-1]), strict=True):
            own[:] = self._learned(name, start, stop)
        if not mask.any():
            raise InputError(
                "Every row in the window is marked as a fault or lies in a severe incident; "
                "widen the window, or correct the feedback."
            )
        return self.opener.open(names, None if mask.all() else mask)

    def last_nights(self) -> Iterator[tuple[Table, Table]]:
        """For each of the last days, or files without times: the window before it, and itself."""
        intake, count, span = self.intake, self.job.window, self.job.span
        good = intake.with_status(GOOD, intake.present)[::-1]
        ends = {name: (intake.contents(name).first, intake.contents(name).last) for name in good}
        timed = {name: (a, b) for name, (a, b) in ends.items() if a is not None and b is not None}
        nights = [
            (good[:at][-(count or at) :], EVER, NEVER, [good[at]], NEVER)
            for at in range(max(len(good) - REMEMBERED, 1), len(good) * (not timed))
        ]
        days = {
            day * DAY
            for first, last in timed.values()
            for day in range(first // DAY, last // DAY + 1)[-REMEMBERED:]
        }
        for day in sorted(days)[-REMEMBERED:]:
            start = EVER if span is None else day - span
            before = [
                name for name, (first, last) in timed.items() if first < day and last >= start
            ]
            own = [
                name for name, (first, last) in timed.items() if first < day + DAY and last >= day
            ]
            nights.append((before[-(count or len(before)) :], start, day, own, day + DAY))
        for before, start, stop, own, end in (night for night in nights if night[0]):
            try:
                tables = (
                    self.table(before, start, stop),
                    self.table(own, stop if timed else EVER, end),
                )
            except InputError:
                continue  # no rows, or a file outside the window that has other columns
            yield tables

    def _learned(self, name: str, start: int, stop: int) -> np.ndarray:
        contents, rows = self.intake.contents(name), self.intake.state.files[name].rows
        learned = ~mask_of("" if self.job.learn_alarms else contents.severe_bits, rows)
        first, last = contents.first, contents.last
        if first is None or last is None:
            first, last, start, stop = EVER, NEVER - 1, EVER, NEVER
        is_marked = any(marks.touch(None, first, last) for marks in (self.faults, self.normal))
        if start <= first and last < stop and not is_marked:
            return learned
        for block in self.intake.blocks(self.opener.open([name])):
            own, times = learned[block.start :][: len(block.values)], microseconds(block.index)
            if len(own) < len(block.values):
                raise InputError("An input grew during the run; raise settle_seconds.")
            if block.index is None or block.index.dtype.kind in "UT":
                break
            keys = block.index.astype(float) if times is None else times
            own |= self.normal.holding(block.group, keys)
            own &= ~self.faults.holding(block.group, keys)
            if times is not None:
                own &= (times == NO_TIME) | ((start <= times) & (times < stop))
        return learned
