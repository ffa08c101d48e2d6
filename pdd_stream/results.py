"""Score and incident files: which columns they have, and the passes that fill them."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import gettempdir
from typing import IO, Any

import numpy as np

from pdd_stream.model import Incident, Model, ScoreChunk
from pdd_stream.model.alarms import mark_alarms
from pdd_stream.model.fitted import Fitted, as_fitted
from pdd_stream.model.incidents import IncidentFinder
from pdd_stream.model.intervals import GapOption
from pdd_stream.model.monitor import Monitor
from pdd_stream.model.scoring import Scan, score_chunks, slice_chunk
from pdd_stream.runtime.errors import InputError, strict_json
from pdd_stream.runtime.files import PathLike, atomic_path, check_output
from pdd_stream.runtime.memory import MEGABYTE, parse_memory
from pdd_stream.runtime.parallel import Call, Pool, Threads
from pdd_stream.runtime.parameters import DEFAULT_MEMORY, whole_number
from pdd_stream.runtime.paths import same_file
from pdd_stream.runtime.progress import Progress, ProgressOption
from pdd_stream.tables import TableReader
from pdd_stream.tables.ids import shared_type, spell_id, spell_ids
from pdd_stream.tables.writers import (
    CodedValues,
    OutputColumn,
    Values,
    Write,
    check_format,
    open_writer,
)

# What each library holds while writing, and what Arrow's code takes once it is loaded.
WRITER_BYTES = {"hdf5": 6 * MEGABYTE, "csv": 16 * MEGABYTE, "parquet": 32 * MEGABYTE}
ARROW_BYTES = 46 * MEGABYTE
BATCH_BYTES = 8 * MEGABYTE
INCIDENT_BATCH_ROWS = 1024
_TEXT, _FLOAT, _FLAG, _COUNT = (OutputColumn(np.dtype(kind)) for kind in (str, float, bool, "i8"))
_REASON_PARTS = {"reason": _TEXT, "difference": _FLOAT, "share": _FLOAT}
# How the attributes of an incident that are no single values become text.
_SPELLERS: dict[str, Callable[[Any], str]] = {
    "columns": ", ".join,
    "values": strict_json,
    "expected": strict_json,
}


@dataclass
class Tally:
    """Row counts: how many rows of each kind `write_scores` met.

    Attributes
    ----------
    rows, accepted, rejected, skipped : int
        All the input rows, and those with each label.
    alarms : int
        The rejected rows that lie in a run of at least `min_run`.
    incidents
        How many incidents those make. They are counted only if a file of them was asked for.

    Examples
    --------
    >>> import pdd_stream as ps
    >>> model = ps.condense([[0.0], [0.1], [0.2]], k=3, theta=0.5)
    >>> tally = ps.write_scores(model, [[0.3], [5.0]], "scores.h5")
    >>> tally.rows, tally.rejected
    (2, 1)
    """

    rows: int = 0
    accepted: int = 0
    rejected: int = 0
    skipped: int = 0
    alarms: int = 0
    incidents: int | None = None


def write_scores(
    model: Model,
    data: Any,
    path: PathLike | IO[bytes] | None,
    *,
    only_rejected: bool = False,
    min_run: int = 1,
    reasons: int = 3,
    locate: bool = False,
    incidents: PathLike | None = None,
    gap: GapOption = None,
    min_rows: int = 1,
    once_in: GapOption = None,
    monitor: Monitor | None = None,
    observe: Callable[[ScoreChunk, np.ndarray], None] | None = None,
    memory: str | float = DEFAULT_MEMORY,
    threads: int | None = None,
    progress: ProgressOption = None,
) -> Tally:
    """Batch scoring: score `data` into a file that appears whole or not at all.

    Parameters
    ----------
    model : Model
        The model that scores.
    data : Table or source
        The rows to score. They may be larger than memory.
    path : str, path, binary stream or None
        A name that ends in .csv, .parquet or .h5, which sets the format. A stream gets CSV as soon
        as each chunk is scored. With None, only the incidents are written.
    only_rejected : bool
        Write only the alarms.
    min_run : int
        A rejected row is an alarm if it lies in a run of this many in its group.
    reasons : int
        How many columns to blame for each rejected row. HDF5 files have none.
    locate : bool
        Add each row's file, and its number in that file.
    incidents : str or path, optional
        A second file, CSV or Parquet, for the alarms joined into incidents.
    gap, min_rows, once_in
        These shape the incidents, as in `Model.incidents`.
    monitor : Monitor, optional
        A temporal model and `min_run` then go on from the recent past that this monitor remembers,
        and the monitor remembers these rows in turn. Its list of incidents does not change.
    observe : callable, optional
        It is shown every chunk with the mask of its alarms.
    memory, threads, progress
        As for `Model.anomaly_score`.

    Returns
    -------
    Tally
        How many rows were accepted, rejected and skipped.

    Raises
    ------
    InputError
        If a name says no format or is that of an input, or `data` lacks the model's columns.

    Examples
    --------
    >>> import io, pdd_stream as ps
    >>> model = ps.condense([[0.0], [0.5]], k=1, theta=1.0)
    >>> ps.write_scores(model, [[0.2], [9.0]], io.BytesIO()).rejected
    1
    """
    name = path if isinstance(path, str | os.PathLike) else None
    kind = check_format("scores.csv" if name is None else name)
    is_stream = name is None and path is not None
    fitted, tally = as_fitted(model), Tally()
    table = fitted.open(data)
    min_run, reasons = whole_number("min_run", min_run), whole_number("reasons", reasons, 0)
    n_reasons = 0 if kind == "hdf5" else min(reasons, len(fitted.column_names))
    scores = _ScoreFile(fitted, table, kind, is_stream, only_rejected, min_run, n_reasons, locate)
    kinds, reserved = ([], 0) if path is None else ([kind], scores.reserved)
    finder, scratch = None, Path(gettempdir())
    if incidents is not None:
        finder = IncidentFinder(fitted, table, gap, min_rows, once_in)
        kinds.append(_check_incident_format(incidents))
        reserved += finder.reserved
        target = check_output(incidents, table.paths)
        scratch = target.absolute().parent if isinstance(target, Path) else scratch
        if name and same_file(target, name):
            raise InputError(f"The scores and the incidents cannot both go to {name}.")
    elif gap is not None or min_rows != 1 or once_in is not None:
        raise InputError(
            "once_in, gap and min_rows shape incidents; name a file for the incidents too."
        )
    scan = Scan.within(table, parse_memory(memory), "scoring", reserved + _writer_bytes(kinds))
    labels_only = (only_rejected or path is None) and observe is None
    chunks = score_chunks(
        fitted, scan, Threads(threads), Progress(progress), labels_only, monitor, is_stream
    )

    with atomic_path(name, table.paths) if name else nullcontext(path) as output:
        scratch = output.parent if isinstance(output, Path) else scratch
        with scores.open(output) if output is not None else nullcontext() as append:
            for chunk, alarm in mark_alarms(chunks, min_run, scratch, monitor):
                if append:
                    append(chunk, alarm)
                _count_rows(tally, chunk.label, alarm)
                if finder:
                    finder.add(chunk, alarm)
                if observe:
                    observe(chunk, alarm)
        if finder and incidents:
            tally.incidents = write_incidents(finder, incidents)
    return tally


def _count_rows(tally: Tally, label: np.ndarray, alarm: np.ndarray) -> None:
    tally.rows += len(label)
    tally.accepted += int(np.count_nonzero(label > 0))
    tally.rejected += int(np.count_nonzero(label < 0))
    tally.skipped = tally.rows - tally.accepted - tally.rejected
    tally.alarms += int(np.count_nonzero(alarm))


def _writer_bytes(kinds: list[str]) -> int:
    """Return the memory that writing files in these formats takes."""
    loads_arrow = kinds != ["hdf5"] and "pyarrow.compute" not in sys.modules
    return sum(WRITER_BYTES[kind] for kind in kinds) + (ARROW_BYTES if loads_arrow else 0)


@dataclass
class _ScoreFile:
    """The columns of a score file, and how chunks fill them within `reserved` bytes."""

    fitted: Fitted
    table: TableReader
    kind: str
    is_stream: bool
    only_alarms: bool
    min_run: int
    n_reasons: int
    locate: bool

    def __post_init__(self) -> None:
        self.columns = self._list_columns()
        paths = [os.fsencode(path or "") for path in self.table.origins.paths]
        self._files = np.array([path.decode(errors="backslashreplace") for path in paths], str)
        # These estimate what writing any row takes, and what explaining a rejected one adds.
        n_texts = sum(column.dtype.kind == "U" for column in self.columns.values() if column.role)
        self._row_bytes = 16 * len(self.columns) + 144 * (n_texts + bool(self.locate))
        name_bytes = 4 * max(map(len, self.fitted.feature_names or ["column 1000000"]))
        reason_bytes = 64 * self.fitted.width + self.n_reasons * (160 + 3 * name_bytes)
        self._reason_bytes = reason_bytes if self.n_reasons else 0
        self.reserved = 2 * max(BATCH_BYTES, self._reason_bytes)

    def _list_columns(self) -> dict[str, OutputColumn]:
        # Each column of results, and whether this file has it. No id may take any of their names.
        results = {
            "file": (_TEXT, self.locate),
            "row": (_COUNT, self.locate),
            "score": (_FLOAT, True),
            "label": (OutputColumn(np.dtype(np.int8)), True),
            "alarm": (_FLAG, self.min_run > 1 and not self.only_alarms),
            "p_value": (_FLOAT, self.fitted.calibration is not None),
            "prototype": (OutputColumn(np.dtype(np.int32)), True),
            "pooled": (_FLAG, self.fitted.per_group),
            "outside_conditions": (_FLAG, bool(self.fitted.conditions)),
        }
        # A difference does not show that a column is stuck or noisy.
        parts = _REASON_PARTS | ({"symptom": _TEXT} if self.fitted.temporal else {})
        for number in range(1, self.n_reasons + 1):
            results |= {f"{part}_{number}": (column, True) for part, column in parts.items()}
        # HDF5 is read by row number, so it needs positions only when rows are left out.
        ids = {"position": (_COUNT, self.only_alarms or self.kind != "hdf5")}
        for role in [role for role in ("index", "group") if role in self.table.id_names]:
            name, column = self.table.id_names[role], _describe_ids(self.table, role)
            while name.lower() in (*results, *map(str.lower, ids)):
                name = f"{role}_{name}"
            # In a pipe, a later line may have words for ids where the first had numbers.
            may_change = self.table.one_shot and self.is_stream and column.dtype.kind not in "Mm"
            ids[name] = column._replace(dtype=_TEXT.dtype) if may_change else column, True
        return {name: column for name, (column, is_used) in (ids | results).items() if is_used}

    @contextmanager
    def open(self, target: Any) -> Iterator[Callable[[ScoreChunk, np.ndarray], None]]:
        """Give a function that appends a chunk, given the mask of its alarms.

        A second thread writes one chunk while the next is scored. Ctrl-C never lands on that
        thread, and so never inside a library's write.
        """
        threshold, pending = self.fitted.threshold, list[Call]()
        writer = open_writer(self.kind, target, self.columns, "scores", threshold=threshold)
        with writer as write, Pool(1) as second_thread:

            def append(chunk: ScoreChunk, alarm: np.ndarray) -> None:
                if pending:
                    pending.pop().result()
                pending.append(second_thread.submit(self._write, write, chunk, alarm))

            # A pipe's next rows may be long in coming, so a stream is written at once.
            yield partial(self._write, write) if self.is_stream else append
            if pending:
                pending.pop().result()

    def _write(self, write: Write, chunk: ScoreChunk, alarm: np.ndarray) -> None:
        """Write a chunk, in halves if its batch would be too large."""
        n_written = np.count_nonzero(alarm) if self.only_alarms else len(chunk)
        size = n_written * self._row_bytes + np.count_nonzero(chunk.label < 0) * self._reason_bytes
        if size > BATCH_BYTES and len(chunk) > 1:
            middle = (len(chunk) + 1) // 2
            self._write(write, slice_chunk(chunk, 0, middle), alarm[:middle])
            self._write(write, slice_chunk(chunk, middle, len(chunk)), alarm[middle:])
        elif n_written:
            write(self._make_batch(chunk, alarm))

    def _make_batch(self, chunk: ScoreChunk, alarm: np.ndarray) -> dict[str, Values]:
        rows = np.flatnonzero(alarm) if self.only_alarms else slice(None)
        position = np.arange(chunk.start, chunk.start + len(chunk))[rows]
        batch: dict[str, Values] = {"position": position, "alarm": alarm[rows]}
        for name, column in self.columns.items():
            if column.role:
                batch[name] = _convert_ids(getattr(chunk, column.role)[rows], column)
            elif name in ("score", "label", "prototype", "pooled", "outside_conditions"):
                batch[name] = getattr(chunk, name)[rows].astype(column.dtype, copy=False)
        if self.fitted.calibration is not None:
            batch["p_value"] = self.fitted.calibration.p_value(chunk.score[rows])
        if self.locate:
            starts = np.array(self.table.origins.starts[: len(self._files)])
            file = np.searchsorted(starts, position, side="right") - 1
            batch |= {"file": CodedValues(self._files, file), "row": position - starts[file]}
        if self.n_reasons:
            batch |= self._explain(chunk, position - chunk.start)
        return batch

    def _explain(self, chunk: ScoreChunk, rows: np.ndarray) -> dict[str, Values]:
        """Return the reasons for some rows of a chunk, which only the rejected ones have."""
        rejected = chunk.label[rows] < 0
        explanation = chunk.explain(rows[rejected])
        parts = dict(zip(_REASON_PARTS, explanation.top(self.n_reasons), strict=True))
        if self.fitted.temporal:
            symptoms = explanation.top_symptoms(self.n_reasons)
            parts["symptom"] = np.where(parts["reason"] == "", "", symptoms)
        codes = CodedValues.of_present(parts["reason"], rejected).codes
        return {
            f"{part}_{number + 1}": CodedValues(values[:, number], codes)
            for part, values in parts.items()
            for number in range(self.n_reasons)
        }


def _describe_ids(table: TableReader, role: str) -> OutputColumn:
    """Return the index or the group, in a type that every format can hold."""
    dtype = shared_type([table.id_types[role]])
    if dtype.kind in "Mm":
        dtype = np.promote_types(dtype, f"{dtype.kind}8[s]")
    dtype = np.dtype(np.float32) if dtype == np.float16 else dtype
    return OutputColumn(dtype, role, table.id_names[role], role in table.in_utc)


def _convert_ids(ids: np.ndarray, column: OutputColumn) -> Values:
    """Convert ids to the type that the file was opened with, or refuse if that would alter one."""
    if column.dtype.kind == "U":
        return ids if ids.dtype.kind in "UT" else spell_ids(ids)
    if ids.dtype == column.dtype:
        return ids
    # Whole numbers arrive as floats or objects in a block where some are missing.
    present = np.not_equal(ids, np.array(None)) if ids.dtype == object else ids == ids
    with suppress(ValueError, TypeError, OverflowError), np.errstate(invalid="ignore"):
        converted = ids[present].astype(column.dtype)
        if np.array_equal(converted.astype(ids.dtype), ids[present]):
            return CodedValues.of_present(converted, present)
    raise InputError(
        f"The {column.role} column {column.source_name!r} holds values that do not fit the "
        f"{column.dtype} of its other rows; store it in one type."
    )


def write_incidents(finder: IncidentFinder, path: PathLike) -> int:
    """Write a finder's incidents, worst first, whole or not at all, and return their number."""
    kind, count = _check_incident_format(path), 0
    columns = _list_incident_columns(finder, kind)
    remaining = finder.ranked()
    with (
        atomic_path(path, finder.table.paths) as unfinished,
        open_writer(kind, unfinished, columns, "incidents") as write,
    ):
        while batch := list(islice(remaining, INCIDENT_BATCH_ROWS)):
            write({name: _collect(batch, name, column) for name, column in columns.items()})
            count += len(batch)
    return count


def _check_incident_format(path: PathLike) -> str:
    if Path(path).suffix.lower() not in (".csv", ".parquet"):
        raise InputError(f"Incidents are written as CSV or Parquet; end {path} with one of those.")
    return check_format(path)


def _list_incident_columns(finder: IncidentFinder, kind: str) -> dict[str, OutputColumn]:
    table = finder.table
    ends = _COUNT if table.index_name is None else _describe_ids(table, "index")
    # People read these, and spreadsheets show a time with decimals as minutes and seconds.
    if kind == "csv" and ends.dtype.kind == "M" and finder.in_whole_seconds:
        ends = ends._replace(dtype=np.dtype("M8[s]"))
    columns = {} if table.group_name is None else {"group": _describe_ids(table, "group")}
    columns |= {"start": ends, "end": ends, "rows": _COUNT, "peak": _FLOAT, "columns": _TEXT}
    if finder.fitted.per_group:
        columns["pooled"] = _FLAG
    return columns | {"ongoing": _FLAG, "reason": _TEXT, "values": _TEXT, "expected": _TEXT}


def _collect(incidents: list[Incident], name: str, column: OutputColumn) -> Values:
    """Return one attribute of some incidents as the rows of a column."""
    values = [getattr(incident, name) for incident in incidents]
    if column.dtype.kind == "U":
        spell = _SPELLERS.get(name, spell_id)
        texts = [value if isinstance(value, str) else spell(value) for value in values]
        return np.array(texts, "T")
    known = np.array([value for value in values if value is not None], column.dtype)
    return CodedValues.of_present(known, np.array([value is not None for value in values]))
