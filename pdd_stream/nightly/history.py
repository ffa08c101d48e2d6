"""Each machine's figures over the runs, in `history.csv`, and the last run's in `metrics.prom`."""

import csv
import io
import shutil
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from pdd_stream.model import Model, ScoreChunk
from pdd_stream.model.incidents import relative_scores
from pdd_stream.nightly.outputs import RunRecord, run_number
from pdd_stream.nightly.thresholds import Histogram, scores_at, to_bins
from pdd_stream.nightly.timeline import split_by_group
from pdd_stream.runtime.files import atomic_path
from pdd_stream.tables.values import unescape_formulas
from pdd_stream.tables.writers import open_csv

# The figures of one machine in one run.
FIGURES = {
    "rows": "Rows that were scored.",
    "alarms": "Rows that were alarms.",
    "incidents": "Incidents that were listed.",
    "median_score": "Median score, in thresholds of the model that scored the rows.",
    "median_reference_score": "Median score, in thresholds of the reference model.",
}
COLUMNS = ("run", "time", "group", *FIGURES)


class GroupTally:
    """Counts the scores and the alarms of some groups over one pass.

    If "" is among the `groups`, it stands for all that are not named. Given the pass's `n_rows`,
    this holds two bytes for each, to tell afterwards which rows belong to a group.
    """

    def __init__(self, model: Model, groups: Collection[str], n_rows: int = 0) -> None:
        self.model, self._numbers = model, {group: number for number, group in enumerate(groups)}
        self._row_groups = np.full(n_rows, -1, np.min_scalar_type(-len(groups) - 1))
        self._histograms: dict[str, Histogram] = defaultdict(Counter)
        self.alarms: Counter[str] = Counter()

    @property
    def groups(self) -> list[str]:
        """The groups that had a row."""
        return sorted(self._histograms)

    def name_of(self, group: str) -> str:
        return group if group in self._numbers else ""

    def split(self, chunk: ScoreChunk) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the groups with their scored rows in a chunk."""
        has_names = any(self._numbers)
        for group, rows in split_by_group(
            chunk.group if has_names else None, np.flatnonzero(chunk.label)
        ):
            if self.name_of(group) in self._numbers:
                yield self.name_of(group), rows

    def add(self, chunk: ScoreChunk, alarm: np.ndarray) -> None:
        scores = relative_scores(chunk.score, self.model.threshold)
        for group, rows in self.split(chunk):
            bins, counts = np.unique(to_bins(scores[rows]), return_counts=True)
            self._histograms[group].update(dict(zip(bins.tolist(), counts.tolist(), strict=True)))
            self.alarms[group] += int(alarm[rows].sum())
            if len(self._row_groups):
                self._row_groups[chunk.start + rows] = self._numbers[group]

    def count_rows(self, group: str) -> int:
        return self._histograms[group].total()

    def rows_of(self, groups: Collection[str]) -> np.ndarray:
        """Return the mask of the scored rows of some groups."""
        return np.isin(self._row_groups, [self._numbers[group] for group in groups])

    def medians(self) -> dict[str, float]:
        """Return each group's median score in thresholds, to about three digits."""
        return {
            group: float(f"{scores_at(histogram, np.array([histogram.total() // 2]))[0]:.3g}")
            for group, histogram in self._histograms.items()
        }


def append_history(path: Path, record: RunRecord) -> None:
    """Add a line for each machine of a run, all of them or none."""
    import pyarrow as pa

    types = [pa.string()] * 3 + [pa.int64()] * 3 + [pa.float64()] * 2
    schema = pa.schema(zip(COLUMNS, types, strict=True))
    lines = [{"run": record.run, "time": record.started} | line for line in record.machines]
    text = io.BytesIO()
    with open_csv(text, schema) as write:
        write(pa.RecordBatch.from_pylist(lines, schema))
    header, _, body = text.getvalue().partition(b"\n")
    with atomic_path(path) as partial:
        if path.exists():
            shutil.copyfile(path, partial)
        with partial.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            last_byte = file.read(1)
            if last_byte != b"\n":  # the file is new, or an editor has dropped its last line end
                file.write(b"\n" if last_byte else header + b"\n")
            file.write(body)


def truncate_history(path: Path, last_run: int) -> None:
    """Remove the lines of the runs after the one with the number `last_run`."""
    if not path.exists():
        return
    with atomic_path(path) as partial, _open_text(path) as old, _open_text(partial, "w") as new:
        lines = (line for line in csv.reader(old) if line and run_number(line[0]) <= last_run)
        csv.writer(new, lineterminator="\n", quoting=csv.QUOTE_ALL).writerows(lines)


def read_history(path: Path) -> Iterator[dict[str, Any]]:
    if path.exists():
        with _open_text(path) as file:
            for line in csv.DictReader(file, restval=""):
                yield line | {"group": unescape_formulas(line["group"])}


def _open_text(path: Path, mode: str = "r") -> Any:
    encoding = "utf-8-sig" if mode == "r" else "utf-8"  # a spreadsheet saves a byte order mark
    return path.open(mode, encoding=encoding, errors="replace", newline="")


def write_metrics(path: Path, record: RunRecord) -> None:
    """Write a finished run's figures in Prometheus' text format."""
    lines = []

    def add_gauge(name: str, meaning: str, values: dict[str, Any], label: str = "") -> None:
        lines.extend([f"# HELP pdd_stream_{name} {meaning}", f"# TYPE pdd_stream_{name} gauge"])
        for key, value in values.items():
            # Prometheus itself sets the label `job`.
            labels = {"nightly_job": record.job} | ({label: key} if label else {})
            text = ",".join(f'{key}="{_escape_label(value)}"' for key, value in labels.items())
            lines.extend([f"pdd_stream_{name}{{{text}}} {value}"] if value is not None else [])

    finished = int(datetime.fromisoformat(str(record.finished)).timestamp())
    add_gauge("last_run_timestamp_seconds", "When the last run finished.", {"": finished})
    add_gauge("exit_status", "The exit status of the last run.", {"": record.exit_status})
    add_gauge("status", "The status of the last run.", {record.status: 1}, "status")
    add_gauge("pinned", "1 while a model is pinned.", {"": int(record.pinned is not None)})
    add_gauge("health_problems", "Findings of ill health.", {"": len(record.health)})
    for name, meaning in FIGURES.items():
        values = {machine["group"]: machine[name] for machine in record.machines}
        add_gauge(name, meaning, values, "group")
    creeps = {machine["group"]: 0 for machine in record.machines}
    creeps |= {entry["group"] or "": 1 for entry in record.creep}
    add_gauge("creep", "1 if the machine has crept away from its reference.", creeps, "group")
    with atomic_path(path) as partial:
        partial.write_bytes("".join(f"{line}\n" for line in lines).encode())


def _escape_label(text: str) -> str:
    # The format has no escape for a carriage return, or for a byte that is not UTF-8.
    text = text.encode(errors="backslashreplace").decode().replace("\r", r"\r")
    return text.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
