"""Score and incident files: which columns they have, and the passes that fill them."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import gettempdir
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike

from pdd_stream.model import Incident, Model, ScoreChunk
from pdd_stream.model.alarms import mark_alarms
from pdd_stream.model.incidents import IncidentFinder
from pdd_stream.model.intervals import GapOption
from pdd_stream.model.monitor import Monitor
from pdd_stream.model.scoring import Scan, open_for_model, score_chunks
from pdd_stream.results.writers import (
    TEXT,
    Batch,
    CodedColumn,
    IdColumn,
    Schema,
    WriteBatch,
    open_csv_stream,
    open_writer,
)
from pdd_stream.runtime.defaults import DEFAULT_MEMORY
from pdd_stream.runtime.errors import InputError, strict_json, whole_number
from pdd_stream.runtime.files import PathLike, atomic_path, check_output
from pdd_stream.runtime.memory import MEGABYTE, parse_memory
from pdd_stream.runtime.parallel import Call, Pool, Threads
from pdd_stream.runtime.paths import same_file
from pdd_stream.runtime.progress import Progress, ProgressOption
from pdd_stream.tables import TableReader
from pdd_stream.tables.ids import shared_type, spell_id, spell_ids
from pdd_stream.tables.writers import check_format

# What each library holds while writing, and what Arrow's code takes once it is loaded.
WRITER_BYTES = {"hdf5": 6 * MEGABYTE, "csv": 16 * MEGABYTE, "parquet": 32 * MEGABYTE}
ARROW_BYTES = 46 * MEGABYTE
BATCH_BYTES = 8 * MEGABYTE
INCIDENT_BATCH_ROWS = 1024
_REASON_TYPES = {"reason": TEXT, "difference": np.dtype(float), "share": np.dtype(float)}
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

    def add(self, label: np.ndarray, alarm: np.ndarray) -> None:
        """Count some more rows, given their labels and the mask of their alarms."""
        self.rows += len(label)
        self.accepted += int(np.count_nonzero(label > 0))
        self.rejected += int(np.count_nonzero(label < 0))
        self.skipped = self.rows - self.accepted - self.rejected
        self.alarms += int(np.count_nonzero(alarm))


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
        A temporal model then goes on from the recent past that this monitor remembers, and the
        monitor remembers these rows in turn. Its list of incidents does not change.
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
    is_file = isinstance(path, str | os.PathLike)
    kind = check_format(path if isinstance(path, str | os.PathLike) else "scores.csv")
    table, tally = open_for_model(model, data), Tally()
    min_run, reasons = whole_number("min_run", min_run), whole_number("reasons", reasons, 0)
    score_file = _ScoreFile(model, table, kind, only_rejected, min_run, reasons, locate, is_file)
    kinds, reserved = ([], 0) if path is None else ([kind], score_file.reserved)
    finder, scratch = None, Path(gettempdir())
    if incidents is not None:
        finder = IncidentFinder(model, table, gap, min_rows, once_in)
        kinds.append(_check_incident_format(incidents))
        reserved += finder.reserved
        target = check_output(incidents, table.paths)
        scratch = target.absolute().parent if isinstance(target, Path) else scratch
        if isinstance(path, str | os.PathLike) and same_file(target, path):
            raise InputError(f"The scores and the incidents cannot both go to {path}.")
    elif gap is not None or min_rows != 1 or once_in is not None:
        raise InputError(
            "once_in, gap and min_rows shape incidents; name a file for the incidents too."
        )
    scan = Scan.within(table, parse_memory(memory), "scoring", reserved + _writer_bytes(kinds))
    labels_only = (only_rejected or path is None) and observe is None
    is_live = path is not None and not is_file
    chunks = score_chunks(
        model, scan, Threads(threads), Progress(progress), labels_only, monitor, is_live
    )

    with ExitStack() as stack:
        write: WriteBatch | None = None
        writing: Call | None = None
        if isinstance(path, str | os.PathLike):
            partial = stack.enter_context(atomic_path(path, table.paths))
            writer = open_writer(
                kind, partial, score_file.schema, "scores", threshold=model.threshold
            )
            write, scratch = stack.enter_context(writer), partial.parent
        elif path is not None:
            write = stack.enter_context(open_csv_stream(path, score_file.schema))
        # A second thread writes one chunk while the next is scored. Ctrl-C never lands on that
        # thread, and so never inside a library's write.
        second_thread = stack.enter_context(Pool(1))
        for chunk, alarm in mark_alarms(chunks, min_run, scratch):
            if writing:
                writing.result()
            if write and is_live:
                score_file.append(write, chunk, alarm)  # a pipe's next rows may be long in coming
            elif write:
                writing = second_thread.submit(score_file.append, write, chunk, alarm)
            tally.add(chunk.label, alarm)
            if finder:
                finder.add(chunk, alarm)
            if observe:
                observe(chunk, alarm)
        if writing:
            writing.result()
        if finder and incidents is not None:
            tally.incidents = write_incidents(finder, incidents)
    return tally


def _writer_bytes(kinds: list[str]) -> int:
    loads_arrow = kinds != ["hdf5"] and "pyarrow.compute" not in sys.modules
    return sum(WRITER_BYTES[kind] for kind in kinds) + (ARROW_BYTES if loads_arrow else 0)


class _ScoreFile:
    """The columns of one score file, and how chunks fill them within `reserved` bytes."""

    def __init__(
        self,
        model: Model,
        table: TableReader,
        kind: str,
        only_alarms: bool,
        min_run: int,
        reasons: int,
        locate: bool,
        is_file: bool,
    ) -> None:
        self._table, self._only_alarms = table, only_alarms
        self._reasons = 0 if kind == "hdf5" else min(reasons, len(model._column_names))
        # A difference does not show that a column is stuck or noisy.
        self._reason_types = _REASON_TYPES | ({"symptom": TEXT} if model.temporal else {})
        reason_types = {
            f"{name}_{number + 1}": dtype
            for number in range(self._reasons)
            for name, dtype in self._reason_types.items()
        }
        results: dict[str, tuple[DTypeLike, bool]] = {
            "file": (TEXT, locate),
            "row": (np.int64, locate),
            "score": (np.float64, True),
            "label": (np.int8, True),
            "alarm": (bool, min_run > 1 and not only_alarms),
            "p_value": (np.float64, model._calibration is not None),
            "prototype": (np.int32, True),
            "pooled": (bool, model.groups is not None),
            "outside_conditions": (bool, bool(model.conditions)),
        }
        ids = _name_id_columns(table, taken=["position", *results, *reason_types])
        # HDF5 is read by row number, so it needs positions only when rows are left out.
        types: dict[str, np.dtype] = {}
        if only_alarms or kind != "hdf5":
            types["position"] = np.dtype(np.int64)
        for name, column in ids.items():
            # In a pipe, a later line may have words for ids where the first had numbers.
            dtype = _id_type(table, column.role)
            may_change = table.one_shot and not is_file and dtype.kind not in "Mm"
            types[name] = TEXT if may_change else dtype
        types |= {name: np.dtype(held) for name, (held, is_used) in results.items() if is_used}
        self.schema = Schema(types | reason_types, ids)
        paths = [os.fsencode(path or "") for path in table.origins.paths]
        self._files = np.array([path.decode(errors="backslashreplace") for path in paths], TEXT)

        # These estimate what writing any row takes, and what explaining a rejected one adds.
        self._row_bytes = sum(160 if dtype == TEXT else 16 for dtype in types.values())
        self._row_bytes += 16 * len(reason_types)
        name_bytes = 4 * max(map(len, model.feature_names or ["column 1000000"]))
        reason_bytes = 64 * model._width + self._reasons * (160 + 3 * name_bytes)
        self._reason_bytes = reason_bytes if self._reasons else 0
        self.reserved = 2 * max(BATCH_BYTES, self._reason_bytes)

    def append(self, write: WriteBatch, chunk: ScoreChunk, alarm: np.ndarray) -> None:
        """Write a chunk, in halves if its batch would be too large."""
        n_written = np.count_nonzero(alarm) if self._only_alarms else len(chunk)
        size = n_written * self._row_bytes + np.count_nonzero(chunk.label < 0) * self._reason_bytes
        if size > BATCH_BYTES and len(chunk) > 1:
            middle = (len(chunk) + 1) // 2
            self.append(write, chunk._slice(0, middle), alarm[:middle])
            self.append(write, chunk._slice(middle, len(chunk)), alarm[middle:])
        elif n_written:
            write(self._make_batch(chunk, alarm))

    def _make_batch(self, chunk: ScoreChunk, alarm: np.ndarray) -> Batch:
        rows = np.flatnonzero(alarm) if self._only_alarms else slice(None)
        position = np.arange(chunk.start, chunk.start + len(chunk))[rows]
        score, label = chunk.score[rows], chunk.label[rows]
        batch: Batch = {"position": position, "score": score, "label": label, "alarm": alarm[rows]}
        batch["prototype"] = chunk.prototype[rows].astype(np.int32)
        batch |= _take_ids(chunk, rows, self.schema)
        if chunk._model._calibration is not None:
            batch["p_value"] = chunk._model._calibration.p_value(score)
        for name in self.schema.types.keys() & {"pooled", "outside_conditions"}:
            batch[name] = getattr(chunk, name)[rows]
        if "file" in self.schema.types:
            starts = np.array(self._table.origins.starts[: len(self._files)])
            file = np.searchsorted(starts, position, side="right") - 1
            batch |= {"file": CodedColumn(self._files, file), "row": position - starts[file]}
        if self._reasons:
            rejected = label < 0
            explanation = chunk.explain(position[rejected] - chunk.start)
            top = [*explanation.top(self._reasons)]
            if "symptom" in self._reason_types:
                top.append(np.where(top[0] == "", "", explanation.top_symptoms(self._reasons)))
            codes = CodedColumn.of_present(top[0], rejected).codes
            for number in range(self._reasons):
                for name, values in zip(self._reason_types, top, strict=True):
                    batch[f"{name}_{number + 1}"] = CodedColumn(values[:, number], codes)
        return {name: batch[name] for name in self.schema.types}


def write_incidents(
    finder: IncidentFinder, path: PathLike, incidents: Iterable[Incident] | None = None
) -> int:
    """Write a finder's incidents, worst first, whole or not at all, and return their number.

    `incidents` are some of `finder.ranked()`, to write instead of all.
    """
    kind, count = _check_incident_format(path), 0
    schema = _incident_schema(finder, kind)
    remaining = iter(finder.ranked() if incidents is None else incidents)
    with (
        atomic_path(path, finder.table.paths) as partial,
        open_writer(kind, partial, schema, "incidents") as write,
    ):
        while batch := list(islice(remaining, INCIDENT_BATCH_ROWS)):
            write({name: _incident_column(batch, name, schema) for name in schema.types})
            count += len(batch)
    return count


def _check_incident_format(path: PathLike) -> str:
    if Path(path).suffix.lower() not in (".csv", ".parquet"):
        raise InputError(f"Incidents are written as CSV or Parquet; end {path} with one of those.")
    return check_format(path)


def _incident_schema(finder: IncidentFinder, kind: str) -> Schema:
    table = finder.table
    end_type = np.dtype(np.int64) if table.index_name is None else _id_type(table, "index")
    # People read these, and spreadsheets show a time with decimals as minutes and seconds.
    if kind == "csv" and end_type.kind == "M" and finder.in_whole_seconds:
        end_type = np.dtype("M8[s]")
    types = {} if table.group_name is None else {"group": _id_type(table, "group")}
    types |= {"start": end_type, "end": end_type, "rows": np.dtype(np.int64)}
    types |= {"peak": np.dtype(float), "columns": TEXT}
    if finder.model.groups is not None:
        types["pooled"] = np.dtype(bool)
    types |= {"ongoing": np.dtype(bool), "reason": TEXT, "values": TEXT, "expected": TEXT}
    roles = {"group": "group", "start": "index", "end": "index"}
    ids = {name: IdColumn(role, name, role in table.in_utc) for name, role in roles.items()}
    return Schema(types, ids)


def _incident_column(
    incidents: list[Incident], name: str, schema: Schema
) -> np.ndarray | CodedColumn:
    values, dtype = [getattr(incident, name) for incident in incidents], schema.types[name]
    if dtype == TEXT:
        spell = _SPELLERS.get(name, spell_id)
        return np.array(
            [value if isinstance(value, str) else spell(value) for value in values], "T"
        )
    present = np.array([value is not None for value in values])
    known = np.array([value for value in values if value is not None], dtype)
    return CodedColumn.of_present(known, present)


def _name_id_columns(table: TableReader, taken: Sequence[str]) -> dict[str, IdColumn]:
    """Return the table's index and group, under names that differ from each other and `taken`."""
    ids: dict[str, IdColumn] = {}
    for role in ("index", "group"):
        if role in table.id_names:
            name = source_name = table.id_names[role]
            while name.lower() in (*taken, *map(str.lower, ids)):
                name = f"{role}_{name}"
            ids[name] = IdColumn(role, source_name, role in table.in_utc)
    return ids


def _id_type(table: TableReader, role: str) -> np.dtype:
    """Return a type for the index or the group that every format can hold."""
    dtype = shared_type([table.id_types[role]])
    if dtype.kind in "Mm":
        return np.promote_types(dtype, f"{dtype.kind}8[s]")
    return np.dtype(np.float32) if dtype == np.float16 else dtype


def _take_ids(source: Any, rows: np.ndarray | slice, schema: Schema) -> Batch:
    """Return the id columns of some rows of a block or a chunk."""
    return {
        name: _convert_ids(getattr(source, column.role)[rows], schema.types[name], column)
        for name, column in schema.ids.items()
    }


def _convert_ids(ids: np.ndarray, dtype: np.dtype, column: IdColumn) -> np.ndarray | CodedColumn:
    """Convert ids to the type that the file was opened with, or refuse if that would alter one."""
    if dtype == TEXT:
        return ids if ids.dtype.kind in "UT" else spell_ids(ids)
    if ids.dtype == dtype:
        return ids
    # Whole numbers arrive as floats or objects in a block where some are missing.
    present = np.not_equal(ids, np.array(None)) if ids.dtype == object else ids == ids
    with suppress(ValueError, TypeError, OverflowError), np.errstate(invalid="ignore"):
        converted = ids[present].astype(dtype)
        if np.array_equal(converted.astype(ids.dtype), ids[present]):
            return CodedColumn.of_present(converted, present)
    raise InputError(
        f"The {column.role} column {column.source_name!r} holds values that do not fit the "
        f"{dtype} of its other rows; store it in one type."
    )
