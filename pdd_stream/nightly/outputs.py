"""A job's output folder: its paths, its lock, its history, and cleaning up after a killed run."""

import csv
import io
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from pdd_stream.runtime.errors import strict_json, warn
from pdd_stream.runtime.files import LOCK, atomic_path, file_checksum, lock_folder
from pdd_stream.runtime.paths import is_url
from pdd_stream.tables.values import unescape_formulas
from pdd_stream.tables.writers import open_csv

# The subfolders that get a file from a run, and the suffixes of those files.
SUFFIXES = {
    "models": ".h5",
    "reports": ".html",
    "alarms": ".csv",
    "incidents": ".csv",
    "runs": ".json",
    "unsent": ".json",
    "references": ".h5",
    "coresets": ".parquet",
}
# The columns of `history.csv`, and their types in Arrow.
HISTORY_COLUMNS = {
    **dict.fromkeys(("run", "time", "group"), "string"),
    **dict.fromkeys(("rows", "alarms", "incidents"), "int64"),
    **dict.fromkeys(("median_score", "median_reference_score"), "float64"),
}
# What a record says when nothing was scored.
_UNSCORED = {
    **dict.fromkeys(("alarms", "alarm_list", "incidents", "incident_list")),
    **dict.fromkeys(("worst_incidents", "machines", "changes"), ()),
}
_RUN_NAME = re.compile(r"\d{6,}_\d{4}-\d\d-\d\d")


class OutputFolder:
    """The paths under one job's output folder. Only the holder of its lock may change them."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.model, self.report = root / "model.h5", root / "report.html"
        self.state, self.last_run = root / "state.json", root / "last-run.json"
        self.history, self.metrics = root / "history.csv", root / "metrics.prom"
        self.coreset, self.row_hashes = root / "coreset.parquet", root / "row-hashes"
        self._subfolders = [self.row_hashes, *(root / kind for kind in SUFFIXES)]

    def run_file(self, kind: str, run: str) -> Path:
        """Return the path of a run's file in one of the subfolders in SUFFIXES."""
        return self.root / kind / f"{run}{SUFFIXES[kind]}"

    def list_runs(self, kind: str) -> list[Path]:
        """Return the files of earlier runs, oldest first, but none that others have put here."""
        paths = (self.root / kind).glob(f"*{SUFFIXES[kind]}")
        own = (path for path in paths if _RUN_NAME.fullmatch(path.stem))
        return sorted(own, key=lambda path: run_number(path.name))

    def name_of(self, path: str) -> str:
        """Return the name by which the state knows an input."""
        return str(path) if is_url(path) else os.path.relpath(path, self.root)

    def path_of(self, name: str) -> str:
        """Return the path of an input as it is shown to people, without a URL's credentials."""
        return name if is_url(name) else os.path.normpath(self.root / name)

    def owns(self, path: Path) -> bool:
        """Say whether a wide input pattern has matched something that the job wrote."""
        published = (self.model, self.coreset, self.report, self.history, self.metrics)
        own = (*published, self.state, self.last_run, self.root / LOCK)
        return path in own or any(map(path.is_relative_to, self._subfolders))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the lock, which the system frees if we are killed, or raise filelock.Timeout."""
        self.root.mkdir(parents=True, exist_ok=True)
        lock = lock_folder(self.root)
        try:
            for folder in self._subfolders:
                folder.mkdir(exist_ok=True)
            yield
        finally:
            lock.release()

    def keep_last(self, kind: str, count: int) -> None:
        for path in self.list_runs(kind)[:-count]:
            path.unlink()

    def write_record(self, record: dict[str, Any], is_to_send: bool | None = None) -> None:
        """Write the record of a run, and keep a copy for `notify` as long as it `is_to_send`.

        By default it is, if an earlier version of the record still waits to be sent.
        """
        unsent, text = self.run_file("unsent", record["run"]), format_record(record)
        is_to_send = unsent.exists() if is_to_send is None else is_to_send
        # `recover` goes by the last of these files, so it also notices a kill between them.
        for path in [unsent] * is_to_send + [self.last_run, self.run_file("runs", record["run"])]:
            with atomic_path(path) as partial:
                partial.write_text(text)
        if not is_to_send:
            unsent.unlink(missing_ok=True)

    # After a run that did not finish

    def recover(self, last_commit: int) -> None:
        """Clean up after runs that were killed. `last_commit` is the number that the state has.

        What later runs scored will be scored again, so it is withdrawn, lest it be told twice.
        """
        for folder in (self.root, *self._subfolders):
            for leftover in folder.glob(".*.partial"):
                leftover.unlink()
        for path in self.list_runs("runs")[-1:]:
            with suppress(ValueError, TypeError, KeyError):  # a damaged record stops nothing
                record = json.loads(path.read_bytes())
                if (record["status"], record["run"]) == ("running", path.stem):
                    record |= {"status": "killed", "message": "It did not finish."}
                    record |= _UNSCORED if run_number(path.stem) > last_commit else {}
                    self.write_record(record)
                    warn(f"Run {path.stem} was killed before it finished.")

        lists = self.list_runs("alarms") + self.list_runs("incidents") if last_commit else []
        uncommitted = [path for path in lists if run_number(path.name) > last_commit]
        if uncommitted and self.history.exists():
            self._truncate_history(last_commit)
        for path in uncommitted:
            path.replace(path.with_suffix(".unfinished"))

    def restore(self, target: Path, kept: Path) -> None:
        """Make sure that `model.h5` or `coreset.parquet` is a copy of a run's file."""
        if target.resolve().parent == kept.parent.resolve():
            target.unlink()  # publishing through this link would overwrite a kept file
        if not target.exists() or file_checksum(target) != file_checksum(kept):
            replace_with_copy(target, kept)
            hint = " To go back to an earlier one, use --rollback." if target == self.model else ""
            warn(f"{target} was not the job's current one, and is now a copy of {kept}.{hint}")

    # The history, which people may have opened and saved in a spreadsheet

    def append_history(self, lines: list[dict[str, Any]]) -> None:
        """Add all of the lines or none."""
        import pyarrow as pa

        schema, text = pa.schema(HISTORY_COLUMNS.items()), io.BytesIO()
        with open_csv(text, schema) as write:
            write(pa.RecordBatch.from_pylist(lines, schema))
        header, _, body = text.getvalue().partition(b"\n")
        with atomic_path(self.history) as partial:
            if self.history.exists():
                shutil.copyfile(self.history, partial)
            with partial.open("a+b") as file:
                file.seek(max(file.tell() - 1, 0))
                last_byte = file.read(1)
                if last_byte != b"\n":  # the file is new, or has lost its last line end
                    file.write(b"\n" if last_byte else header + b"\n")
                file.write(body)

    def read_history(self) -> Iterator[dict[str, Any]]:
        if self.history.exists():
            with self._open_history() as file:
                for line in csv.DictReader(file, restval=""):
                    yield line | {"group": unescape_formulas(line["group"])}

    def _truncate_history(self, last_run: int) -> None:
        with (
            atomic_path(self.history) as partial,
            self._open_history() as old,
            partial.open("w", encoding="utf-8", newline="") as new,
        ):
            lines = (line for line in csv.reader(old) if line and run_number(line[0]) <= last_run)
            csv.writer(new, lineterminator="\n", quoting=csv.QUOTE_ALL).writerows(lines)

    def _open_history(self) -> IO[str]:
        return self.history.open(encoding="utf-8-sig", errors="replace", newline="")


def format_record(record: dict[str, Any]) -> str:
    return strict_json(record, indent=1) + "\n"


def replace_with_copy(target: Path, source: Path) -> None:
    with atomic_path(target) as partial:
        shutil.copyfile(source, partial)


def run_number(run: str) -> int:
    """Return the count with which a run's name starts, or 0 for any other text."""
    count = run.partition("_")[0]
    return int(count) if count.isdecimal() else 0


def count_files(names: list[str]) -> str:
    return "1 file" if len(names) == 1 else f"{len(names):,} files"
