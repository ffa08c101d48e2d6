"""The account of one run of one job, kept as JSON and logged as it grows."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from typing import Any

from pdd_stream.runtime.progress import Event

FORMAT, VERSION = "pdd-stream nightly record", 1
SECONDS_BETWEEN_LINES = 30.0

# Takes a line, and whether it reports a failure.
Log = Callable[[str, bool], None]

EXIT_STATUS = {
    **dict.fromkeys(("published", "scored", "unchanged"), 0),
    **dict.fromkeys(("drift", "unhealthy", "failed_verification"), 1),
    **dict.fromkeys(("bad_file", "busy", "error", "running", "interrupted", "killed"), 2),
}


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def count_of_files(names: list[str]) -> str:
    return "1 file" if len(names) == 1 else f"{len(names):,} files"


@dataclass(kw_only=True)
class RunRecord:
    """docs/tasks/nightly.md explains the fields. `run` stays None if there was nothing to do."""

    log: Log = field(repr=False)
    job: str
    run: str | None = None
    status: str = "running"
    message: str = ""
    started: str = field(default_factory=now)
    finished: str | None = None
    warnings: list[str] = field(default_factory=list)
    new_files: list[dict[str, Any]] = field(default_factory=list)
    left_out: list[dict[str, Any]] = field(default_factory=list)
    health: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)
    alarms: int | None = None
    alarm_list: str | None = None
    incidents: int | None = None
    incident_list: str | None = None
    training: str | None = None
    training_files: list[str] = field(default_factory=list)
    model: dict[str, Any] | None = None
    verification: dict[str, Any] | None = None
    report: str | None = None

    def __post_init__(self) -> None:
        self._last_line = time.monotonic()

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.status]

    def say(self, line: str) -> None:
        self.log(f"{self.job}: {line}", False)
        self._last_line = time.monotonic()

    def progress(self, event: Event) -> None:
        """Log the library's remarks, and where it has got to if the log has been still a while."""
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
        self.status, self.message, self.finished = status, message, now()
        self.log(f"{self.job}: {status}: {message}", bool(self.exit_status))

    def summary(self) -> dict[str, Any]:
        facts = {one.name: getattr(self, one.name) for one in fields(self) if one.name != "log"}
        return {"format": FORMAT, "format_version": VERSION, **facts}
