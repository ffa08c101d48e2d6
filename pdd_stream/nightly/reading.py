"""Opening a job's files with the same columns, and the first pass over a new one."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from warnings import catch_warnings

import numpy as np

from pdd_stream.model.intervals import NO_TIME, has_times, to_microseconds
from pdd_stream.model.scoring import Scan
from pdd_stream.nightly.config import Job
from pdd_stream.nightly.repeats import hash_rows
from pdd_stream.nightly.state import EMPTY, GOOD, GroupStats, InputFile, Span, pack_mask
from pdd_stream.nightly.timeline import JUMP, join_spans, split_by_group
from pdd_stream.runtime.errors import InputError, listing, warn
from pdd_stream.runtime.files import atomic_path
from pdd_stream.runtime.progress import Progress
from pdd_stream.search.transform import MAX_VALUE, Transform, skip_zero_rows
from pdd_stream.tables import Block, ReadSpec, TableReader, as_table, no_rows_error
from pdd_stream.tables.blocks import usable_mask

# Groups beyond this many in a file are not machines, and are followed as one.
MAX_GROUPS = 5000
# This leaves room for a pause and for stray times on either side, and keeps the state small.
MAX_SPANS = 4
# A column has gone blank if it is so for this many of a group's last rows, and this share of them.
MIN_BLANK_ROWS, MIN_BLANK_SHARE = 10, 0.1


def open_inputs(
    job: Job,
    paths: list[str],
    spec: ReadSpec | None,
    mask: np.ndarray | None = None,
    label: str | None = None,
    bad_rows: str | None = "keep",
    weights: str | None = None,
) -> TableReader:
    """Open the rows in `mask` of some files, with the columns of `spec` or else all that they have.

    A row with a bad cell is kept, to be scored as an alarm, unless `bad_rows` is "skip".
    """
    options = job.reading | {"label": label, "by": job.settings.get("by"), "weights": weights}
    options |= {"with_categories": job.model != "condense", "bad_rows": bad_rows}
    if spec is not None and spec.names is not None:
        # The spec names its columns, so a file need not have those that are excluded.
        excluded = ReadSpec.from_options(exclude=options.pop("exclude", None)).exclude
        left_out = [*spec.left_out, *(column for column in excluded if isinstance(column, str))]
        spec = replace(spec, left_out=tuple(dict.fromkeys(left_out)))
    mask = None if mask is None or mask.all() else mask
    return as_table(paths, like=spec, mask=mask, fills_absent=True, announce=False, **options)


def read_blocks(job: Job, table: TableReader) -> Iterator[Block]:
    return Scan.within(table, job.memory, "reading").blocks(Progress(), "")


def choose_spec(job: Job, paths: list[str], fallback: ReadSpec | None = None) -> ReadSpec | None:
    """Choose the columns from some files, newest first. If they disagree, prefer the `fallback`."""

    def try_open(*some: str) -> TableReader | None:
        # A damaged file can make its format's library raise anything. Reading it will say why.
        with suppress(Exception), catch_warnings(action="ignore"):
            table = open_inputs(job, list(some), None)
            return table if table.known_rows != 0 else None
        return None

    table = try_open(*sorted(paths))
    if table is None and fallback is None:
        newest = next(filter(None, map(try_open, paths)), None)
        oldest = next(filter(None, map(try_open, reversed(paths))), None)
        # A column that only the later files have cannot be learned yet.
        has_gained = newest and oldest and {*oldest.spec.columns} < {*newest.spec.columns}
        table = oldest if has_gained else newest
    if table is None:
        return fallback
    for note in table.notes:
        warn(note)
    return table.spec


def survey_file(job: Job, table: TableReader, hash_path: Path) -> InputFile:
    """Read a file through, and return its counts and flaws. Raise if it cannot be scored.

    If its rows have times or go into a summary, their hashes are written to `hash_path`.
    """
    if job.window_time is not None and table.known_rows != 0 and not has_times(table):
        raise InputError(
            f"The window is a time, but the index {table.index_name!r} does not hold times; "
            "set time_format, or give the window as a count of files."
        )
    # A row of zeros has no direction, unless scaling moves the origin.
    needs_direction = job.options.metric == "angular" and not job.options.scaling
    if needs_direction:
        table = skip_zero_rows(table, Transform("angular"))
    fate = "are left out" if job.model == "coreset" else "are alarms and are not learned"
    survey, hash_file = _Survey(table, needs_direction, fate), None
    with ExitStack() as stack:
        if job.model == "coreset" or (has_times(table) and table.id_types["index"].kind == "M"):
            hash_file = stack.enter_context(stack.enter_context(atomic_path(hash_path)).open("wb"))
        for block in read_blocks(job, table):
            survey.add(block)
            if hash_file is not None:
                hash_file.write(hash_rows(block).astype("<u8").tobytes())
    if survey.rows and not survey.usable and job.model == "condense":
        # A day that `where` leaves empty is fine, but not one that is lost to missing values.
        with_gaps = table.reopened(replace(table.options, missing=None))
        if any(usable_mask(block).any() for block in read_blocks(job, with_gaps)):
            raise no_rows_error(table)
    return survey.result()


class _Survey:
    """Counts the rows of one file, block by block. `fate` says what becomes of bad rows."""

    def __init__(self, table: TableReader, needs_direction: bool, fate: str) -> None:
        self.table, self.needs_direction, self.fate = table, needs_direction, fate
        self.rows = self.usable = 0
        # A mask for each block of the rows that have no distance, and what is wrong with the first.
        self._bad_rows, self._first_flaw = [np.empty(0, bool)], ""
        self._groups: dict[str, GroupStats] = defaultdict(GroupStats)
        # For each group and column, how many of the last rows were blank.
        self._blank_rows: dict[str, np.ndarray] = {}

    def add(self, block: Block) -> None:
        count = len(block.values)
        self.rows += count
        self.usable += int(usable_mask(block).sum())
        self._find_bad_rows(block)
        times = to_microseconds(block.index)
        are_images = self.table.spec.channel_axis is not None
        for name, rows in split_by_group(None if are_images else block.group, np.arange(count)):
            group = name if name in self._groups or len(self._groups) < MAX_GROUPS else ""
            self._groups[group].rows += len(rows)
            if times is not None:
                _add_times(self._groups[group], times[rows])
            blank_before = self._blank_rows.pop(group, 0)
            if np.isnan(block.values[rows[-1]]).any():
                filled = ~np.isnan(block.values[rows[::-1]])
                self._blank_rows[group] = np.where(
                    filled.any(axis=0), filled.argmax(axis=0), blank_before + len(rows)
                )

    def result(self) -> InputFile:
        for group, blank_rows in self._blank_rows.items():
            stats = self._groups[group]
            columns = np.flatnonzero(
                blank_rows >= max(MIN_BLANK_ROWS, MIN_BLANK_SHARE * stats.rows)
            )
            stats.blank = [str(self.table.column_labels[column]) for column in columns.tolist()]
        bad_rows = np.concatenate(self._bad_rows)
        entry = InputFile(status=GOOD if self.usable else EMPTY, file_stats={})
        entry.rows, entry.usable, entry.groups = self.rows, self.usable, dict(self._groups)
        entry.bad_bits = pack_mask(bad_rows)
        if self.table.absent_columns:
            entry.problem = (
                f"It lacks {listing(self.table.absent_columns)}, which is scored as blank; "
                "restore the column, or exclude it."
            )
        elif bad_rows.any():
            if bad_rows.sum() == self.usable:
                raise InputError(f"{self._first_flaw}, and no row is whole; repair the file.")
            entry.problem = (
                f"{self._first_flaw}. Such rows, {bad_rows.sum():,} in all, {self.fate}; "
                'repair them, or set missing = "skip" to pass over them.'
            )
        return entry

    def _find_bad_rows(self, block: Block) -> None:
        # A word has been read as infinity.
        bad_cells = np.abs(block.values) > np.float64(MAX_VALUE)
        if not self.table.options.takes_gaps:
            bad_cells |= np.isnan(block.values)
        is_bad = bad_cells.any(axis=1)
        if self.needs_direction:
            is_bad |= ~block.values.any(axis=1)
        is_bad &= usable_mask(block)
        self._bad_rows.append(is_bad)
        if is_bad.any() and not self._first_flaw:
            row = int(is_bad.argmax())
            column = self.table.column_labels[int(bad_cells[row].argmax())]
            self._first_flaw = (
                f"The cell in column {column!r}, row {block.start + row} is missing, a word, or so "
                "large that distances overflow"
                if bad_cells[row].any()
                else f"Row {block.start + row} is all zeros, and so has no direction"
            )


def _add_times(stats: GroupStats, times: np.ndarray) -> None:
    times = np.sort(times[times != NO_TIME])
    if not len(times):
        return
    steps = np.diff(times)
    # The median, since one stray time would stretch the mean. A large first block is enough.
    if not stats.step and steps.any():
        stats.step = int(np.median(steps[steps > 0]))
    pieces = np.split(times, np.flatnonzero(steps > JUMP) + 1)
    spans = join_spans([*stats.spans, *(Span(int(p[0]), int(p[-1]), len(p)) for p in pieces)])
    if len(spans) > MAX_SPANS:
        gaps = sorted(later.first - span.last for span, later in pairwise(spans))
        spans = join_spans(spans, max_gap=gaps[-MAX_SPANS])
    stats.spans = spans
