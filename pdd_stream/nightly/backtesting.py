"""Replaying a job over its history, night by night in a scratch folder, against labels."""

import os
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from warnings import catch_warnings

import numpy as np

from pdd_stream.audit.evaluation import LEAST_BYTES, Evaluation, Evaluator
from pdd_stream.audit.labels import faults_in
from pdd_stream.features.codes import rows_by_number
from pdd_stream.model import Model, ScoreChunk
from pdd_stream.model.alarms.gaps import NO_TIME, Gap, GapOption, microseconds
from pdd_stream.model.alarms.incidents import excess
from pdd_stream.model.reading import Reading
from pdd_stream.nightly.config import Job
from pdd_stream.nightly.inputs.deliveries import DAY, Deliveries
from pdd_stream.nightly.inputs.intake import Observer, find_inputs
from pdd_stream.nightly.outputs.folder import Folder
from pdd_stream.nightly.outputs.record import Log
from pdd_stream.nightly.outputs.state import EMPTY, GOOD, UNREADABLE, State
from pdd_stream.nightly.running import run_job
from pdd_stream.runtime.budget import require_memory
from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.runtime.progress import Progress
from pdd_stream.tables import Block, Table
from pdd_stream.tables.options import parse_options

# Without a window, the first run gets a week; and it never gets more than this share of the nights.
HISTORY, MOST_HISTORY = 7, 2 / 3


@dataclass
class _Evaluating:
    """A `Judge` that gathers one evaluation over all nights."""

    label: str
    memory: int
    evaluators: list[Evaluator] = field(default_factory=list)

    def night(self, model: Model, table: Table, gap: GapOption) -> Observer:
        if not self.evaluators:
            images = table.recipe.channel_axis is not None
            self.evaluators.append(Evaluator(Gap.for_table(gap, table), self.memory, images))

        def observe(chunk: ScoreChunk, alarm: np.ndarray) -> None:
            assert chunk._truth is not None
            fault = faults_in(
                chunk._truth, chunk.label != 0, lambda row: table.describe_row(chunk.start + row)
            )
            score = excess(chunk.score, model.threshold)
            self.evaluators[0].add(score, alarm, fault, chunk.group, chunk.index)

        return observe


def backtest(job: Job, label: str, log: Log, history: int | None = None) -> tuple[Evaluation, int]:
    """Return the figures, and the nights scored. The first run gets `history` nights' files."""
    judge = _Evaluating(label, max(job.memory // 8, LEAST_BYTES))
    require_memory(job.memory, 2 * judge.memory, "a backtest")
    with tempfile.TemporaryDirectory(prefix="pdd-backtest-") as folder:
        scratch = Path(folder).resolve()
        job = replace(
            _without(job, label),
            arrived=tuple(reversed(find_inputs(job))),
            feedback=job.feedback_path if job.feedback_path.exists() else None,
            output=scratch / "out",
            workdir=scratch / "work",
            memory=job.memory - judge.memory,
            settle_seconds=0,
            report=False,
            keep=1,
        )
        job, nights = _nights(job, label, scratch)
        if history is None:
            history = max(min(_nights_in_window(job, nights), int(MOST_HISTORY * len(nights))), 1)
        if history >= len(nights):
            raise InputError(
                f"The inputs make {len(nights):,} nights, which leaves none to score after the "
                f"first {history:,}; give a longer history."
            )
        for last in range(history, len(nights) + 1):
            arrived = tuple(path for night in nights[:last] for path in night)
            record = run_job(replace(job, arrived=arrived), log, [], judge)
            if record.status == "error":
                raise InputError(f"Night {last:,} of the backtest failed: {record.message}")
    if not judge.evaluators:
        raise InputError("No night was scored; run without --quiet to see why.")
    return judge.evaluators[0].result(), len(nights) - history


def _without(job: Job, label: str) -> Job:
    """The label must not be learned from."""
    reading = dict(job.reading)
    options, _ = parse_options(**reading)
    if label in (*(options.columns or ()), *options.categories, options.index, options.group):
        raise InputError(f"The job reads the column {label!r}, so that cannot judge it.")
    if options.columns is None and label not in options.exclude:
        reading["exclude"] = [*options.exclude, label]
    return replace(job, reading=reading)


def _nights_in_window(job: Job, nights: list[list[str]]) -> int:
    if job.span is not None:
        return -(-job.span // DAY)
    counts = np.cumsum(list(map(len, nights)))
    return HISTORY if job.window is None else int(np.searchsorted(counts, job.window)) + 1


def _nights(job: Job, label: str, scratch: Path) -> tuple[Job, list[list[str]]]:
    """The paths that arrive on each night: those of a day, or one file if there are no times."""
    intake = Deliveries(job, folder := Folder(job.output), State())
    with catch_warnings(action="ignore"):
        intake.take_stock(None, warn)
    files, good = intake.state.files, intake.with_status(GOOD, intake.new)
    for name in intake.with_status(UNREADABLE, intake.new):
        if not good:
            raise InputError(files[name].problem)
        warn(f"{folder.path_of(name)} is left out: {files[name].problem}")
    days = defaultdict(list)
    for at, name in enumerate(one for one in intake.new if files[one].status in (GOOD, EMPTY)):
        first, last = intake.contents(name).first, intake.contents(name).last
        is_timed = first is not None and last is not None
        days[is_timed, ((first or 0) + (last or 0)) // (2 * DAY) if is_timed else at].append(name)
    spans = [(one.last or 0) - (one.first or 0) for one in map(intake.contents, good)]
    if spans and min(spans) > 2 * DAY and len(days) < HISTORY:
        return _cut_into_days(job, intake.opener.open(good, label=label), scratch / "days")
    return job, [list(map(folder.path_of, days[day])) for day in sorted(days)]


def _cut_into_days(job: Job, table: Table, folder: Path) -> tuple[Job, list[list[str]]]:
    """Copy the usable rows of a few long files into a Parquet folder for each day."""
    import pyarrow as pa
    from pyarrow import parquet

    sides = [table.side_names.get(side) for side in ("index", "group", "label")]
    names = [*map(str, table.column_labels), *table.category_names, *filter(None, sides)]
    for block in Reading.within(table, job.memory // 2, "a backtest").blocks(Progress(), ""):
        times = microseconds(block.index)
        assert times is not None
        usable = np.flatnonzero(
            (times != NO_TIME) & (True if block.usable is None else block.usable)
        )
        days, numbers = np.unique(times[usable] // DAY, return_inverse=True)
        for number, rows in rows_by_number(numbers) if len(usable) else ():
            day = folder / str(np.datetime64(days[number].item(), "D"))
            day.mkdir(parents=True, exist_ok=True)
            columns = pa.table(_columns(block.picked(usable[rows])), names)
            parquet.write_table(columns, day / f"{block.start:016}.parquet")
    reading = {"index": sides[0], "group": sides[1], "categories": table.category_names or None}
    reading |= {"exclude": sides[2], "missing": job.reading.get("missing")}
    job = replace(job, reading={key: one for key, one in reading.items() if one is not None})
    return job, [[os.fspath(day)] for day in sorted(folder.iterdir())]


def _columns(block: Block) -> list[object]:
    texts = () if block.categories is None else block.categories.T
    sides = [one for one in (block.index, block.group, block.label) if one is not None]
    columns = (*block.values.T, *texts, *sides)
    return [one.tolist() if one.dtype.kind in "TO" else one for one in columns]
