"""Telling someone: the job's `notify` command is given the record of each run that has news.

Such a record waits in the folder `unsent` until the command has succeeded for it. So no news is
lost, and a run that is killed at that very moment has its news told twice.
"""

import os
import signal
import subprocess
import tempfile
from contextlib import suppress

from pdd_stream.nightly.config import Job
from pdd_stream.nightly.outputs import OutputFolder, RunRecord, format_record

MAX_QUOTED_BYTES = 300


def send_news(job: Job, folder: OutputFolder, record: RunRecord, holds_lock: bool) -> None:
    """Run the command on each waiting record, oldest first, and note any failure in `record`."""
    waiting = folder.list_runs("unsent") if holds_lock else []
    problems = []
    try:
        for path in waiting:
            problems.append(_run_command(job, path.read_bytes()))
            if not problems[-1]:
                path.unlink()
        # A run that found the folder locked or the disk full could not leave a record.
        if record.has_news and record.run not in [path.stem for path in waiting]:
            problems.append(_run_command(job, format_record(record.summary()).encode()))
    except subprocess.TimeoutExpired:
        problems.append(f"did not end within {job.notify_timeout:g} seconds")
    except OSError as error:
        problems.append(f"could not be run ({error})")
    problem = next(filter(None, problems), None)
    if problem is not None:
        remedy = "; the next run tries again" if waiting else ""
        record.notify_error = f"The notify command {problem}{remedy}."
        record.log(f"{job.name}: {record.notify_error}", True)


def _run_command(job: Job, text: bytes) -> str:
    """Return what went wrong, or "" if the command succeeded."""
    assert job.notify is not None
    # With pipes, we would also wait for any child of the command that keeps them open.
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as printed:
        given.write(text)
        given.seek(0)
        streams = {"stdin": given, "stdout": printed, "stderr": printed}
        process = subprocess.Popen(job.notify, cwd=job.base, start_new_session=True, **streams)  # type: ignore[call-overload]
        try:
            status = process.wait(job.notify_timeout)
        finally:
            if process.poll() is None:
                with suppress(AttributeError, OSError):  # Windows has no groups of processes
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
                process.wait()
        printed.seek(max(printed.seek(0, os.SEEK_END) - MAX_QUOTED_BYTES, 0))
        last_words = " ".join(printed.read().decode(errors="replace").split())
    if status == 0:
        return ""
    return f"ended with status {status}" + (f" ({last_words})" if last_words else "")
