"""Replaying a job over its history, night by night in a scratch folder, against labels."""

import os
import tempfile
from collections import defaultdict
from pathlib import Path
from warnings import catch_warnings

import numpy as np
from msgspec.structs import replace

from pdd_stream.audit.evaluate import MIN_EVALUATOR_BYTES, Evaluation, Evaluator, mark_faults
from pdd_stream.model import ScoreChunk
from pdd_stream.model.fitted import Fitted
from pdd_stream.model.incidents import relative_scores
from pdd_stream.model.intervals import NO_TIME, Gap, GapOption, to_microseconds
from pdd_stream.nightly.config import Job
from pdd_stream.nightly.inputs import FileTracker, find_inputs
from pdd_stream.nightly.policy import Observer
from pdd_stream.nightly.reading import read_blocks
from pdd_stream.nightly.record import Log
from pdd_stream.nightly.run import Flags, run_job
from pdd_stream.nightly.state import EMPTY, GOOD, UNREADABLE, new_state
from pdd_stream.nightly.timeline import DAY
from pdd_stream.runtime.arrays import group_rows
from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.runtime.memory import require_memory
from pdd_stream.tables import Block, ReadSpec, TableReader
from pdd_stream.tables.blocks import usable_mask

# Without a window, the first run gets a week. It never gets more than this share of the nights.
DEFAULT_HISTORY, MAX_HISTORY_SHARE = 7, 2 / 3


class _NightlyEvaluator:
    """A `Backtest` that gathers one evaluation over all nights."""

    def __init__(self, label: str, memory: int) -> None:
        self.label, self.memory = label, memory
        self.evaluator: Evaluator | None = None

    def observe(self, model: Fitted, table: TableReader, gap: GapOption) -> Observer:
        if self.evaluator is None:
            are_images = table.spec.channel_axis is not None
            self.evaluator = Evaluator(Gap.for_table(gap, table), self.memory, are_images)
        evaluator = self.evaluator

        def add(chunk: ScoreChunk, alarm: np.ndarray) -> None:
            scores = relative_scores(chunk.score, model.threshold)
            evaluator.add(scores, alarm, mark_faults(table, chunk), chunk.group, chunk.index)

        return add


def run_backtest(
    job: Job, label: str, log: Log, history: int | None = None
) -> tuple[Evaluation, int]:
    """Return the figures and the number of nights scored. The first run gets `history` nights."""
    if job.model == "coreset":
        raise InputError('A job with model = "coreset" raises no alarms, so it has no backtest.')
    observer = _NightlyEvaluator(label, max(job.memory // 8, MIN_EVALUATOR_BYTES))
    require_memory(job.memory, 2 * observer.memory, "a backtest")
    with tempfile.TemporaryDirectory(prefix="pdd-backtest-") as folder:
        scratch = Path(folder).resolve()
        job = replace(
            job,
            reading=_exclude_label(job, label),
            arrived=tuple(reversed(find_inputs(job))),
            feedback=job.feedback_path if job.feedback_path.exists() else None,
            output=scratch / "out",
            workdir=scratch / "work",
            memory=job.memory - observer.memory,
            settle_seconds=0,
            report=False,
            notify=None,
            fail_on_incident=False,
            keep=1,
        )
        job, nights = _split_into_nights(job, label, scratch)
        if history is None:
            max_history = int(MAX_HISTORY_SHARE * len(nights))
            history = max(min(_count_nights_in_window(job, nights), max_history), 1)
        if history >= len(nights):
            raise InputError(
                f"The inputs make {len(nights):,} nights, which leaves none to score after the "
                f"first {history:,}; give a longer history."
            )
        for last in range(history, len(nights) + 1):
            arrived = tuple(path for night in nights[:last] for path in night)
            record = run_job(replace(job, arrived=arrived), log, Flags(), observer)
            if record.status == "error":
                raise InputError(f"Night {last:,} of the backtest failed: {record.message}")
    if observer.evaluator is None:
        raise InputError("No night was scored; run without --quiet to see why.")
    return observer.evaluator.result(), len(nights) - history


def _exclude_label(job: Job, label: str) -> dict[str, object]:
    """Return the job's reading keys, with the label kept out of the features."""
    options = ReadSpec.from_options(**job.reading)
    if label in (*(options.columns or ()), *options.categories, options.index, options.group):
        raise InputError(f"The job reads the column {label!r}, so that cannot judge it.")
    if options.columns is None and label not in options.exclude:
        return job.reading | {"exclude": [*options.exclude, label]}
    return job.reading


def _count_nights_in_window(job: Job, nights: list[list[str]]) -> int:
    if job.window_time is not None:
        return -(-job.window_time // DAY)
    if job.window_files is not None:
        return int(np.searchsorted(np.cumsum(list(map(len, nights))), job.window_files)) + 1
    return DEFAULT_HISTORY


def _split_into_nights(job: Job, label: str, scratch: Path) -> tuple[Job, list[list[str]]]:
    """Return the paths that arrive on each night: those of a day or, without times, one file."""
    if not job.arrived:
        raise InputError(f"No file matches {', '.join(job.patterns)} from {job.base}.")
    # As under "fit", so that every file is read and they are ordered by their contents.
    files = FileTracker(replace(job, model="fit"), new_state())
    with job.folder.locked(), catch_warnings(action="ignore"):
        files.scan(None)
    good, extents = files.good(files.new), files.timeline.extents
    for name in files.with_status(files.new, UNREADABLE):
        problem = files.state.files[name].problem
        if not good:
            raise InputError(problem)
        warn(f"{files.folder.path_of(name)} is left out: {problem}")
    days = defaultdict(list)
    for number, name in enumerate(files.with_status(files.new, GOOD, EMPTY)):
        day = (True, sum(extents[name]) // (2 * DAY)) if name in extents else (False, number)
        days[day].append(files.folder.path_of(name))
    are_long = all(
        name in extents and extents[name][1] - extents[name][0] > 2 * DAY for name in good
    )
    if good and are_long and len(days) < DEFAULT_HISTORY:
        return _cut_into_days(job, files.open(good, label=label), scratch / "days")
    return job, [days[day] for day in sorted(days)]


def _cut_into_days(job: Job, table: TableReader, folder: Path) -> tuple[Job, list[list[str]]]:
    """Copy the usable rows of a few long files into a Parquet folder for each day."""
    import pyarrow as pa
    from pyarrow import parquet

    index, group, label = (table.id_names.get(role) for role in ("index", "group", "label"))
    names = [*map(str, table.column_labels), *table.category_names]
    names += filter(None, (index, group, label))
    for block in read_blocks(replace(job, memory=job.memory // 2), table):
        times = to_microseconds(block.index)
        assert times is not None
        usable = np.flatnonzero(usable_mask(block) & (times != NO_TIME))
        days, numbers = np.unique(times[usable] // DAY, return_inverse=True)
        for number, rows in group_rows(numbers) if len(usable) else ():
            day = folder / str(np.datetime64(days[number].item(), "D"))
            day.mkdir(parents=True, exist_ok=True)
            columns = pa.table(_list_columns(block.picked(usable[rows])), names)
            parquet.write_table(columns, day / f"{block.start:016}.parquet")
    reading = {"index": index, "group": group, "categories": table.category_names, "exclude": label}
    reading["missing"] = job.reading.get("missing")
    job = replace(job, reading={key: value for key, value in reading.items() if value})
    return job, [[os.fspath(day)] for day in sorted(folder.iterdir())]


def _list_columns(block: Block) -> list[object]:
    texts = () if block.categories is None else block.categories.T
    ids = [column for column in (block.index, block.group, block.label) if column is not None]
    columns = (*block.values.T, *texts, *ids)
    return [column.tolist() if column.dtype.kind in "TO" else column for column in columns]
