"""What is wrong with the data: a bad file, no deliveries, a silent machine, a blank sensor."""

import time
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from pdd_stream.model.fitted import Fitted
from pdd_stream.nightly.inputs import DELIVERY_DAYS, FileTracker
from pdd_stream.nightly.outputs import count_files
from pdd_stream.nightly.record import RunRecord
from pdd_stream.nightly.state import EMPTY, GOOD, HELD, UNREADABLE, GroupStats
from pdd_stream.nightly.timeline import DAY, PATIENCE, format_time
from pdd_stream.runtime.errors import listing, warn

# A group is silent if it stops this long before the others, and this many of its own steps.
MIN_SILENCE, MIN_SILENT_STEPS = DAY // 4, 10
# A delivery may be this much later than any of the last ones was.
GRACE = DAY // 24
MAX_THRESHOLD_GROWTH = 3


class _Appearance(NamedTuple):
    """A group's rows in one file, and whether that file is new."""

    stats: GroupStats
    is_new: bool


def check_deliveries(files: FileTracker) -> list[str]:
    """Say so if no new rows have come for longer than usual, as when every machine is silent."""
    entries = [entry for entry in files.state.files.values() if entry.rows]
    # Only machines are expected to deliver regularly, and their rows have times or groups.
    has_machines = any(entry.spans or any(entry.groups) for entry in entries)
    if files.unsettled or files.job.arrived is not None or not has_machines:
        return []
    written = np.unique([int(entry.modified * 1e6) for entry in entries])
    noticed = (np.array(files.state.deliveries) * 1e6).astype(np.int64)
    recent = written[written >= written[-1] - DELIVERY_DAYS * DAY]
    pauses = np.append(np.diff(recent), np.diff(noticed))
    if not (pauses > DAY // 2).any():
        # The history came all at once, so expect the next file after the time that one covers.
        newest = max(entries, key=lambda entry: entry.modified)
        pauses = np.array([span.last - span.first for span in newest.spans])
    usual = max(DAY, int(pauses.max(initial=0)))
    # A file that was copied with an old modification time says nothing of when it arrived.
    last = int(written[-1])
    if len(noticed) and not noticed[-1] - PATIENCE * usual < last <= noticed[-1]:
        last = int(noticed[-1])
    if usual + GRACE < time.time() * 1e6 - last <= (PATIENCE + 1) * usual:
        return [f"Every machine is silent: no rows have arrived since {format_time(last)} UTC."]
    return []


def check_machines(files: FileTracker) -> list[str]:
    """Compare the newest files with the earlier ones. A late file from the past says nothing."""
    entries, new, timeline = files.state.files, set(files.new), files.timeline
    names = files.with_status(files.present, GOOD, EMPTY)
    if new.isdisjoint(names):
        return []
    if names[0] in timeline.extents:
        newest_start = timeline.extents[names[0]][0]
        if not any(timeline.extents[name][1] >= newest_start for name in new & {*timeline.extents}):
            return []
    first_run = sorted({entries[name].run for name in names})[-PATIENCE - 1 :][0]
    history = defaultdict(list)  # for each group, newest first
    for name in names:
        if entries[name].run >= first_run:
            for group, stats in timeline.group_stats(name).items():
                history[group].append(_Appearance(stats, name in new))
    # Groups that never come back, such as batches, are not expected to.
    are_machines = files.job.settings.get("per_group") or any(own[1:] for own in history.values())
    silent = _find_silent({group: own[0] for group, own in history.items()}) if are_machines else []
    return silent + _find_blank(history)


def _find_silent(latest: dict[str, _Appearance]) -> list[str]:
    tonight = [stats.spans[-1] for stats, is_new in latest.values() if is_new and stats.spans]
    tonight.sort(key=lambda span: span.last)
    found = []
    for group in sorted(filter(None, latest)):
        stats, is_new = latest[group]
        if not (tonight and stats.spans):
            if not is_new:
                found.append(f"{group!r} has no rows in the new files.")
            continue
        # The upper quartile, since most of a fleet may have stopped, and a few clocks may be fast.
        usual, last = tonight[3 * len(tonight) // 4], stats.spans[-1].last
        lag = usual.last - last
        is_behind = lag > MIN_SILENCE or (not is_new and last < usual.first)
        if is_behind and MIN_SILENT_STEPS * stats.step < lag <= (PATIENCE + 1) * DAY:
            found.append(f"{group!r} has been silent since {format_time(last)}.")
    return found


def _find_blank(history: dict[str, list[_Appearance]]) -> list[str]:
    groups_of = defaultdict(list)
    for group, (latest, *earlier) in history.items():
        for column in latest.stats.blank if latest.is_new else ():
            # A sensor that is blank more often than not has not gone blank.
            if 2 * sum(column in stats.blank for stats, _ in earlier) < len(earlier):
                groups_of[column].append(group)
    return [
        f"Column {column!r} has gone blank" + (f" for {listing(groups)}." if any(groups) else ".")
        for column, groups in groups_of.items()
    ]


def check_folders(files: FileTracker) -> list[str]:
    return [
        f"The folder {files.folder.path_of(name)} has vanished; restore it, or change input."
        for name in files.state.missing_folders
    ]


def check_files(
    files: FileTracker, record: RunRecord, is_strict: bool
) -> tuple[list[str], list[str]]:
    """Return the new files that are bad and those that are held, and mention all lesser trouble.

    A file fails only the run in which it turns up. Later runs warn, and go on without it. If the
    job `is_strict`, a bad cell is enough to make a file bad.
    """
    for name in files.unsettled:
        record.say(f"{files.folder.path_of(name)} is too fresh, and waits for a later run.")
    for status in (HELD, UNREADABLE):
        for name in files.with_status(files.window(), status):
            record.left_out.append(describe_file(files, name))
            if name not in files.new:
                warn(explain_file(files, name, "is still"))
    new = [name for name in files.new if name not in files.rescored]
    bad = files.with_status(new, UNREADABLE)
    for name in files.good(new):
        if files.state.files[name].problem:
            if is_strict or name in files.incomplete:
                bad.append(name)
            else:
                warn(explain_file(files, name))
    return bad, files.with_status(new, HELD)


def explain_file(files: FileTracker, name: str, verb: str = "is") -> str:
    entry = files.state.files[name]
    status = "flawed" if entry.status == GOOD else entry.status
    return f"{files.folder.path_of(name)} {verb} {status}: {entry.problem}"


def describe_file(files: FileTracker, name: str) -> dict[str, object]:
    entry = files.state.files[name]
    keys = ("status", "rows", "usable", "rejected", "alarms", "problem")
    return {"path": files.folder.path_of(name)} | {key: getattr(entry, key) for key in keys}


def warn_of_forgotten_files(files: FileTracker, names: list[str]) -> None:
    """Name the files that the last model learned, that are gone, and that nothing has replaced."""
    published, entries = files.state.published, files.state.files
    if published is None or (files.job.window is not None and len(names) >= len(published.files)):
        return
    kept = {entry.fingerprint() for entry in entries.values()}
    gone = [name for name, mark in published.files if name not in entries and mark not in kept]
    if gone:
        warn(
            f"The new model has forgotten {count_files(gone)} that the last one learned and that "
            f"the job no longer finds: {listing(map(files.folder.path_of, gone))}. To keep what "
            "they taught, restore them or add their new place to input."
        )


def warn_of_higher_thresholds(current: Fitted, model: Fitted) -> None:
    if model.rule != current.rule:
        return
    before = _measure_thresholds(current)
    for group, new in _measure_thresholds(model).items():
        if group in before and new > MAX_THRESHOLD_GROWTH * before[group]:
            whose = "" if group is None else f" of {group!r}"
            warn(
                f"The threshold{whose} more than tripled, from {before[group]:.3g} to {new:.3g} in "
                "the data's units, so faults may now pass; check the new files for one that was "
                "learned."
            )


def _measure_thresholds(model: Fitted) -> dict[str | None, float]:
    """Return each group's threshold in the units of the data, as scaling hides a wider spread."""
    thresholds = {}
    for detector in model.detectors[1:] if model.groups else model.detectors:
        divisor = detector.preprocessor.transform.divisor
        scale = 1.0 if divisor is None else float(np.sqrt(np.mean(np.square(divisor))))
        thresholds[detector.group] = model.threshold * detector.unit * scale
    return thresholds
