"""What a job writes for people: its output folder, and the record of each run."""

import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pdd_stream.model import Model, load
from pdd_stream.runtime.errors import InputError, strict_json, warn
from pdd_stream.runtime.files import LOCK, atomic_path, file_checksum, lock_folder
from pdd_stream.runtime.paths import is_url
from pdd_stream.runtime.progress import Event

RECORD_FORMAT, RECORD_VERSION = "pdd-stream nightly record", 1
EXIT_STATUS = {
    **dict.fromkeys(("published", "scored", "unchanged"), 0),
    **dict.fromkeys(("drift", "unhealthy", "failed_verification"), 1),
    **dict.fromkeys(("bad_file", "busy", "error", "running", "interrupted", "killed"), 2),
}
SECONDS_BETWEEN_LINES = 30.0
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
_SCORING_KEYS = ("alarms", "alarm_list", "incidents", "incident_list")
_RUN_NAME = re.compile(r"\d{6,}_\d{4}-\d\d-\d\d")

# Takes a line of the log, and whether it reports a failure.
Log = Callable[[str, bool], None]


def count_files(names: list[str]) -> str:
    return "1 file" if len(names) == 1 else f"{len(names):,} files"


def _format_now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


@dataclass(kw_only=True)
class RunRecord:
    """The account of one run, which is logged as it grows and then kept as JSON.

    The fields from `job` on are the keys of that JSON, which docs/reference/nightly.md explains.
    """

    log: Log = field(repr=False)
    fails_on_incident: bool = False
    job: str
    run: str | None = None  # stays None if there was nothing to do
    status: str = "running"
    message: str = ""
    started: str = field(default_factory=_format_now)
    finished: str | None = None
    warnings: list[str] = field(default_factory=list)
    new_files: list[dict[str, Any]] = field(default_factory=list)
    left_out: list[dict[str, Any]] = field(default_factory=list)
    health: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)
    creep: list[dict[str, Any]] = field(default_factory=list)
    machines: list[dict[str, Any]] = field(default_factory=list)
    pinned: str | None = None
    alarms: int | None = None
    alarm_list: str | None = None
    incidents: int | None = None
    incident_list: str | None = None
    training: str | None = None
    training_files: list[str] = field(default_factory=list)
    model: dict[str, Any] | None = None
    verification: dict[str, Any] | None = None
    report: str | None = None
    notify_error: str | None = None

    def __post_init__(self) -> None:
        self._last_line = time.monotonic()

    @property
    def has_incidents(self) -> bool:
        """A job that condenses does not join its alarms into incidents, so there any counts."""
        return bool(self.alarms if self.incidents is None else self.incidents)

    @property
    def has_news(self) -> bool:
        has_creep = bool(self.creep and self.machines)
        return self.has_incidents or has_creep or EXIT_STATUS[self.status] > 0

    @property
    def exit_status(self) -> int:
        if self.notify_error:
            return EXIT_STATUS["error"]
        return max(EXIT_STATUS[self.status], int(self.fails_on_incident and self.has_incidents))

    def say(self, line: str) -> None:
        self.log(f"{self.job}: {line}", False)
        self._last_line = time.monotonic()

    def progress(self, event: Event) -> None:
        """Log the library's remarks, and its progress if the log has been quiet for a while."""
        if event.message:
            self.say(event.message)
        elif time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES:
            share = f", {event.done / event.total:.0%}" if event.total else ""
            self.say(event.phase + share)

    def warn(self, line: str) -> None:
        if line not in self.warnings:
            self.warnings.append(line)
            self.say(f"warning: {line}")

    def finish(self, status: str, message: str) -> None:
        self.status, self.message, self.finished = status, message, _format_now()
        self.log(f"{self.job}: {status}: {message}", bool(self.exit_status))

    def summary(self) -> dict[str, Any]:
        values = {key.name: getattr(self, key.name) for key in fields(self)[2:]}
        return {"format": RECORD_FORMAT, "format_version": RECORD_VERSION, **values}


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

    def name_of(self, path: str) -> str:
        """Return the name by which the state knows an input."""
        return str(path) if is_url(path) else os.path.relpath(path, self.root)

    def path_of(self, name: str) -> str:
        return name if is_url(name) else os.path.normpath(self.root / name)

    def owns(self, path: str) -> bool:
        """Say whether a wide input pattern has matched something that the job wrote."""
        own: tuple[Path, ...] = (
            self.model,
            self.report,
            self.state,
            self.last_run,
            self.root / LOCK,
        )
        own += (self.history, self.metrics, self.coreset)
        return Path(path) in own or any(map(Path(path).is_relative_to, self._subfolders))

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

    def name_run(self, record: RunRecord, earlier_runs: int) -> int:
        """Name a run so that it sorts last, even if the state was deleted; return its number."""
        paths = self.list_runs("runs") + self.list_runs("models")
        number = max([earlier_runs, *(run_number(path.name) for path in paths)]) + 1
        record.run = f"{number:06}_{record.started[:10]}"
        return number

    def recover(self, last_commit: int) -> None:
        """Clean up after the last run if it was killed, and say so in its record."""
        for folder in (self.root, *self._subfolders):
            for leftover in folder.glob(".*.partial"):
                leftover.unlink()
        for path in self.list_runs("runs")[-1:]:
            with suppress(ValueError, TypeError, KeyError):  # a damaged record stops nothing
                record = json.loads(path.read_bytes())
                if (record["status"], record["run"]) == ("running", path.stem):
                    record |= {"status": "killed", "message": "It did not finish."}
                    if run_number(path.stem) > last_commit:
                        # Its files are scored again, and their news must be told only once.
                        record |= dict.fromkeys(_SCORING_KEYS) | {"machines": [], "changes": []}
                    self.write_record(record, self.run_file("unsent", path.stem).exists())
                    warn(f"Run {path.stem} was killed before it finished.")

    def restore_model(self, run: str) -> Model:
        """Load the model of a run, and make sure that `model.h5` is a copy of it."""
        path = self.run_file("models", run)
        try:
            model = load(path)
        except InputError as error:
            if "upgrade pdd-stream" in str(error):
                raise
            raise InputError(
                f"The current model {path} is {'damaged' if path.exists() else 'gone'}; "
                f"restore it, for instance from {self.model}."
            ) from error
        self.publish(path, self.model)
        return model

    def publish(self, kept: Path, target: Path, quietly: bool = False) -> None:
        """Make sure that `model.h5` or `coreset.parquet` is a copy of a run's file."""
        if target.resolve().parent == kept.parent.resolve():
            target.unlink()  # publishing through this link would overwrite a kept file
        if not target.exists() or file_checksum(target) != file_checksum(kept):
            replace_with_copy(target, kept)
            if not quietly:
                hint = " To go back to an earlier one, use --rollback." * (target == self.model)
                warn(f"{target} was not the job's current one, and is now a copy of {kept}.{hint}")

    def write_record(self, record: dict[str, Any], is_to_send: bool) -> None:
        """Write the record of a run, and keep a copy for `notify` as long as it `is_to_send`."""
        unsent, text = self.run_file("unsent", record["run"]), format_record(record)
        # `recover` goes by the last of these files, so it also notices a kill between them.
        for path in [unsent] * is_to_send + [self.last_run, self.run_file("runs", record["run"])]:
            with atomic_path(path) as partial:
                partial.write_text(text)
        if not is_to_send:
            unsent.unlink(missing_ok=True)

    def keep_last(self, kind: str, count: int) -> None:
        for path in self.list_runs(kind)[:-count]:
            path.unlink()

    def list_runs(self, kind: str) -> list[Path]:
        """Return the files of earlier runs, oldest first, but none that others have put here."""
        paths = (self.root / kind).glob(f"*{SUFFIXES[kind]}")
        own = (path for path in paths if _RUN_NAME.fullmatch(path.stem))
        return sorted(own, key=lambda path: run_number(path.name))


def format_record(record: dict[str, Any]) -> str:
    return strict_json(record, indent=1) + "\n"


def replace_with_copy(target: Path, source: Path) -> None:
    with atomic_path(target) as partial:
        shutil.copyfile(source, partial)


def run_number(run: str) -> int:
    """Return the count with which a run's name starts, or 0 for any other text."""
    count = run.partition("_")[0]
    return int(count) if count.isdecimal() else 0
