"""What a run tells people: its log, its record, its metrics, and its news through `notify`.

A record that has news waits in the folder `unsent` until the `notify` command has succeeded for it.
So no news is lost, and a run that is killed at that very moment has its news told twice.
"""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from pdd_stream.nightly.config import Job
from pdd_stream.nightly.outputs import format_record, run_number
from pdd_stream.runtime.errors import listing
from pdd_stream.runtime.files import atomic_path
from pdd_stream.runtime.progress import Event

RECORD_FORMAT, RECORD_VERSION = "pdd-stream nightly record", 1
EXIT_STATUS = {
    **dict.fromkeys(("published", "scored", "unchanged"), 0),
    **dict.fromkeys(("drift", "unhealthy", "failed_verification"), 1),
    **dict.fromkeys(("bad_file", "busy", "error", "running", "interrupted", "killed"), 2),
}
MACHINE_METRICS = {
    "rows": "Rows that were scored.",
    "alarms": "Rows that were alarms.",
    "incidents": "Incidents that were listed.",
    "median_score": "Median score, in thresholds of the model that scored the rows.",
    "median_reference_score": "Median score, in thresholds of the reference model.",
}
SECONDS_BETWEEN_LINES = 30.0
MAX_SENTENCES_IN_MESSAGE = 10
MAX_QUOTED_BYTES = 300

# Takes a line of the log, and whether it reports a failure.
Log = Callable[[str, bool], None]


class RunRecord:
    """The account of one run, which is logged as it grows and then kept as JSON.

    The public attributes are the keys of that JSON, which docs/reference/nightly.md explains.
    """

    def __init__(self, job: Job, log: Log) -> None:
        self._job, self._log, self._last_line = job, log, time.monotonic()
        self.job = job.name
        self.run: str | None = None  # stays None if there was nothing to do
        self.status, self.message = "running", ""
        self.started = _format_now()
        self.finished: str | None = None
        self.warnings: list[str] = []
        self.new_files: list[dict[str, Any]] = []
        self.left_out: list[dict[str, Any]] = []
        self.health: list[str] = []
        self.changes: list[str] = []
        self.creep: list[dict[str, Any]] = []
        self.machines: list[dict[str, Any]] = []
        self.pinned: str | None = None
        self.alarms: int | None = None
        self.alarm_list: str | None = None
        self.incidents: int | None = None
        self.incident_list: str | None = None
        self.worst_incidents: list[str] = []
        self.training: str | None = None
        self.training_files: list[str] = []
        self.model: dict[str, Any] | None = None
        self.verification: dict[str, Any] | None = None
        self.report: str | None = None
        self.notify_error: str | None = None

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
        return max(EXIT_STATUS[self.status], int(self._job.fail_on_incident and self.has_incidents))

    def say(self, line: str, is_failure: bool = False) -> None:
        self._log(f"{self.job}: {line}", is_failure)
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

    def name_run(self, earlier_runs: int) -> int:
        """Name the run so that it sorts last, even if the state was deleted; return its number."""
        paths = self._job.folder.list_runs("runs") + self._job.folder.list_runs("models")
        number = max([earlier_runs, *(run_number(path.name) for path in paths)]) + 1
        self.run = f"{number:06}_{self.started[:10]}"
        return number

    def finish(self, status: str, message: str) -> None:
        """Log the outcome. Whatever it is, its message also tells of creep and a pinned model."""
        news = shorten([_describe_creep(**entry) for entry in self.creep])
        if self._job.fail_on_incident and self.has_incidents:
            kind = "alarms" if self.incidents is None else "incidents"
            news.insert(0, f"There are {kind} in {self.incident_list or self.alarm_list}.")
        if self.pinned:
            news.append(f"The model of run {self.pinned} is pinned.")
        self.status, self.finished = status, _format_now()
        self.message = " ".join([message, *news] if status == "error" else [*news, message])
        self.say(f"{status}: {self.message}", is_failure=bool(self.exit_status))

    def summary(self) -> dict[str, Any]:
        keys = {key: value for key, value in vars(self).items() if not key.startswith("_")}
        return {"format": RECORD_FORMAT, "format_version": RECORD_VERSION, **keys}

    def save(self) -> None:
        """Write the record as it stands, and the metrics too once the run has finished."""
        # After `notify` has failed for some record, this one may nevertheless have been sent.
        is_to_send = None if self.notify_error else bool(self._job.notify) and self.has_news
        self._job.folder.write_record(self.summary(), is_to_send)
        if self.finished is not None:
            with atomic_path(self._job.folder.metrics) as partial:
                partial.write_bytes(_format_metrics(self).encode())


def shorten(sentences: list[str]) -> list[str]:
    """Return as many sentences as a message has room for."""
    more = len(sentences) - MAX_SENTENCES_IN_MESSAGE
    return sentences if more <= 0 else [*sentences[:-more], f"The record lists {more:,} more."]


def name_machine(group: str | None) -> str:
    return repr(group) if group else "The machine"


def _describe_creep(group: str | None, columns: list[str], since: str) -> str:
    return (
        f"{name_machine(group)} has crept away from its reference in {listing(columns)} since "
        f"{since}; if that is harmless, run with --accept-creep {group or 'all'}."
    )


def _format_now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _format_metrics(record: RunRecord) -> str:
    """Return a finished run's figures in Prometheus' text format."""
    lines = []
    # Prometheus itself sets the label `job`.
    job_label = f'nightly_job="{_escape_label(record.job)}"'

    def add_gauge(name: str, meaning: str, values: dict[str, Any], label: str = "") -> None:
        lines.extend([f"# HELP pdd_stream_{name} {meaning}", f"# TYPE pdd_stream_{name} gauge"])
        for key, value in values.items():
            labels = f'{job_label},{label}="{_escape_label(key)}"' if label else job_label
            if value is not None:
                lines.append(f"pdd_stream_{name}{{{labels}}} {value}")

    finished = int(datetime.fromisoformat(str(record.finished)).timestamp())
    add_gauge("last_run_timestamp_seconds", "When the last run finished.", {"": finished})
    add_gauge("exit_status", "The exit status of the last run.", {"": record.exit_status})
    add_gauge("status", "The status of the last run.", {record.status: 1}, "status")
    add_gauge("pinned", "1 while a model is pinned.", {"": int(record.pinned is not None)})
    add_gauge("health_problems", "Findings of ill health.", {"": len(record.health)})
    for name, meaning in MACHINE_METRICS.items():
        values = {machine["group"]: machine[name] for machine in record.machines}
        add_gauge(name, meaning, values, "group")
    creeps = {machine["group"]: 0 for machine in record.machines}
    creeps |= {entry["group"] or "": 1 for entry in record.creep}
    add_gauge("creep", "1 if the machine has crept away from its reference.", creeps, "group")
    return "\n".join(lines) + "\n"


def _escape_label(text: str) -> str:
    # The format has no escape for a carriage return, or for a byte that is not UTF-8.
    text = text.encode(errors="backslashreplace").decode().replace("\r", r"\r")
    return text.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")


def send_news(job: Job, record: RunRecord, holds_lock: bool) -> None:
    """Run `notify` on each waiting record, oldest first, and note any failure in `record`."""
    waiting = job.folder.list_runs("unsent") if holds_lock else []
    problems = []
    try:
        for path in waiting:
            problems.append(_run_notify(job, path.read_bytes()))
            if not problems[-1]:
                path.unlink()
        # A run that found the folder locked or the disk full could not leave a record.
        if record.has_news and record.run not in [path.stem for path in waiting]:
            problems.append(_run_notify(job, format_record(record.summary()).encode()))
    except subprocess.TimeoutExpired:
        problems.append(f"did not end within {job.notify_timeout:g} seconds")
    except OSError as error:
        problems.append(f"could not be run ({error})")
    if any(problems):
        remedy = "; the next run tries again" if waiting else ""
        record.notify_error = f"The notify command {next(filter(None, problems))}{remedy}."
        record.say(record.notify_error, is_failure=True)
        if record.run is not None:
            with suppress(OSError):  # the log and the exit status have said it
                record.save()


def _run_notify(job: Job, text: bytes) -> str:
    """Return what went wrong, or "" if the command succeeded."""
    assert job.notify is not None
    # With pipes, we would also wait for any child of the command that keeps them open.
    with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as out:
        stdin.write(text)
        stdin.seek(0)
        process = subprocess.Popen(
            job.notify, cwd=job.base, start_new_session=True, stdin=stdin, stdout=out, stderr=out
        )
        try:
            status = process.wait(job.notify_timeout)
        finally:
            if process.poll() is None:
                with suppress(AttributeError, OSError):  # Windows has no groups of processes
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
                process.wait()
        out.seek(max(out.seek(0, os.SEEK_END) - MAX_QUOTED_BYTES, 0))
        last_words = " ".join(out.read().decode(errors="replace").split())
    if status == 0:
        return ""
    return f"ended with status {status}" + (f" ({last_words})" if last_words else "")
