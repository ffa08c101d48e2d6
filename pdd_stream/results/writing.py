"""Scoring a table into a file, within a memory budget."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pdd_stream.model import Model, ScoreChunk
from pdd_stream.model.alarms.gaps import GapOption
from pdd_stream.model.alarms.incidents import IncidentFinder
from pdd_stream.model.reading import Reading, table_for
from pdd_stream.model.scoring import score_chunks
from pdd_stream.results.columns import ResultBatch, RowColumns, ScoreColumns
from pdd_stream.results.hdf5 import FORMAT, open_hdf5
from pdd_stream.results.incidents import check_incident_format, write_incidents
from pdd_stream.results.runs import rows_of, with_alarms
from pdd_stream.runtime.budget import MEGABYTE, parse_memory
from pdd_stream.runtime.disk.files import PathLike, atomic_path, check_output
from pdd_stream.runtime.errors import InputError, optional_module, whole_number
from pdd_stream.runtime.options import DEFAULT_MEMORY
from pdd_stream.runtime.pools import Call, Pool
from pdd_stream.runtime.progress import Progress, ProgressOption
from pdd_stream.runtime.threads import Threads, slices

_FORMATS = {".h5": "hdf5", ".hdf5": "hdf5", ".csv": "csv", ".parquet": "parquet"}
# What each library holds while writing, and what Arrow's code takes once it is loaded.
_WRITER_BYTES = {"hdf5": 6 * MEGABYTE, "csv": 16 * MEGABYTE, "parquet": 32 * MEGABYTE}
_ARROW_BYTES = 46 * MEGABYTE
_BATCH_BYTES = 8 * MEGABYTE


@dataclass
class Tally:
    """How many input rows there were of each kind. The alarms are among the rejected.

    `incidents` is how many those make, if a file of them was asked for.
    """

    rows: int = 0
    accepted: int = 0
    rejected: int = 0
    skipped: int = 0
    alarms: int = 0
    incidents: int | None = None

    def add(self, label: np.ndarray, alarm: np.ndarray) -> None:
        self.rows += len(label)
        self.accepted += int(np.count_nonzero(label > 0))
        self.rejected += int(np.count_nonzero(label < 0))
        self.skipped = self.rows - self.accepted - self.rejected
        self.alarms += int(np.count_nonzero(alarm))


def check_format(path: PathLike) -> str:
    """Return the format that the name of a score file asks for, if it can be written."""
    kind = _FORMATS.get(Path(path).suffix.lower())
    if kind is None:
        raise InputError(
            f"The name {path} does not say which format to write; "
            "end it with .h5, .csv or .parquet."
        )
    if kind != "hdf5":
        optional_module("pyarrow", kind, f"Writing {path}")
    return kind


def write_scores(
    model: Model,
    data: Any,
    path: PathLike,
    *,
    only_rejected: bool = False,
    min_run: int = 1,
    reasons: int = 3,
    locate: bool = False,
    incidents: PathLike | None = None,
    gap: GapOption = None,
    min_rows: int = 1,
    observe: Callable[[ScoreChunk, np.ndarray], None] | None = None,
    memory: str | float = DEFAULT_MEMORY,
    threads: int | None = None,
    progress: ProgressOption = None,
) -> Tally:
    """Score `data` into a file that appears whole or not at all.

    An alarm is a rejected row in a run of at least `min_run`; `only_rejected` writes those alone.
    `locate` adds each row's file. `observe` is shown every chunk with the mask of its alarms.
    `incidents` names a second file, for the alarms joined as by `Model.incidents`.
    """
    kind, table = check_format(path), table_for(model, data)
    min_run, reasons = whole_number("min_run", min_run), whole_number("reasons", reasons, 0)
    columns = ScoreColumns(
        model,
        table,
        only_alarms=only_rejected,
        marks_alarms=min_run > 1 and not only_rejected,
        locates=locate,
        reasons=0 if kind == "hdf5" else reasons,
        positions=only_rejected or kind != "hdf5",
    )
    row_bytes, reason_bytes = _bytes_for_each_row(columns)
    reserved = _WRITER_BYTES[kind] + 2 * max(_BATCH_BYTES, reason_bytes)
    finder = None
    if incidents is not None:
        finder = IncidentFinder(model, table, gap, min_rows)
        reserved += finder.reserved + _WRITER_BYTES[check_incident_format(incidents)]
        if check_output(incidents, table.paths).resolve() == Path(path).resolve():
            raise InputError(f"The scores and the incidents cannot both go to {path}.")
    elif gap is not None or min_rows != 1:
        raise InputError("gap and min_rows shape incidents; name a file for the incidents too.")
    if (kind != "hdf5" or finder) and "pyarrow.compute" not in sys.modules:
        reserved += _ARROW_BYTES
    reading = Reading.within(table, parse_memory(memory), "scoring", reserved)
    lenient = only_rejected and observe is None
    chunks = score_chunks(model, reading, Threads(threads), Progress(progress), lenient)
    tally = Tally()
    # A second thread writes one chunk while the next is scored. Ctrl-C never lands on that
    # thread, and so never inside a library's write.
    with (
        atomic_path(path, table.paths) as partial,
        open_file(kind, partial, columns, FORMAT, threshold=model.threshold) as write,
        Pool(1) as writer,
    ):

        def write_chunk(chunk: ScoreChunk, alarm: np.ndarray) -> None:
            written = np.count_nonzero(alarm) if only_rejected else len(chunk)
            size = written * row_bytes + np.count_nonzero(chunk.label < 0) * reason_bytes
            if size > _BATCH_BYTES and len(chunk) > 1:
                for half in slices(len(chunk), -(-len(chunk) // 2)):
                    write_chunk(rows_of(chunk, half), alarm[half])
            elif written:
                write(columns.batch(chunk, alarm))

        writing: Call | None = None
        for chunk, alarm in with_alarms(chunks, min_run, partial.parent):
            if writing:
                writing.result()
            writing = writer.submit(write_chunk, chunk, alarm)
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


def write_incidents_alone(
    model: Model,
    data: Any,
    incidents: PathLike,
    *,
    min_run: int = 1,
    gap: GapOption = None,
    min_rows: int = 1,
    memory: str | float = DEFAULT_MEMORY,
    threads: int | None = None,
    progress: ProgressOption = None,
) -> Tally:
    """As `write_scores`, with no file of scores."""
    finder, tally = IncidentFinder(model, table_for(model, data), gap, min_rows), Tally()
    reserved = finder.reserved + _WRITER_BYTES[check_incident_format(incidents)]
    reserved += _ARROW_BYTES * ("pyarrow.compute" not in sys.modules)
    reading = Reading.within(finder.table, parse_memory(memory), "scoring", reserved)
    chunks = score_chunks(model, reading, Threads(threads), Progress(progress))
    for chunk, alarm in with_alarms(chunks, min_run, Path(incidents).absolute().parent):
        tally.add(chunk.label, alarm)
        finder.add(chunk, alarm)
    tally.incidents = write_incidents(finder, incidents)
    return tally


def _bytes_for_each_row(columns: ScoreColumns) -> tuple[int, int]:
    """Estimate what writing a row takes, and what explaining a rejected one adds."""
    row_bytes = sum(160 if dtype.kind == "U" else 16 for dtype in columns.types.values())
    if not columns.reasons:
        return row_bytes, 0
    name_bytes = 4 * max(map(len, columns.model.feature_names or ["column 1000000"]))
    # Accepted rows have no reasons, so their text is charged to the rejected ones.
    text_bytes = columns.reasons * (160 + 3 * name_bytes)
    return row_bytes - columns.reasons * 144, 64 * columns.model.width + text_bytes


def open_file(
    kind: str, path: Path, columns: RowColumns, form: str, **attributes: float
) -> AbstractContextManager[Callable[[ResultBatch], None]]:
    """Open a new file for batches. Only HDF5 has room for the `form` and the `attributes`."""
    if kind == "hdf5":
        return open_hdf5(path, columns, form, **attributes)
    from pdd_stream.results import arrow

    return (arrow.open_csv if kind == "csv" else arrow.open_parquet)(path, columns)
