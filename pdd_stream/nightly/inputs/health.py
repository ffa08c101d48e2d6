"""Faults of the data itself: a machine that went silent, a sensor that went blank."""

from collections import defaultdict

import numpy as np

from pdd_stream.nightly.inputs.deliveries import DAY, Deliveries
from pdd_stream.nightly.inputs.intake import PATIENCE
from pdd_stream.nightly.outputs.state import EMPTY, GOOD, Sighting
from pdd_stream.runtime.errors import listing

# A group is silent if it stops this long before the rest, and so many of its own steps.
SILENCE, SILENT_STEPS = DAY // 4, 10


def time_text(time: int) -> str:
    return str(np.datetime64(time, "us").astype("M8[s]")).replace("T", " ")


def step_of(seen: Sighting) -> int:
    """The usual time between a group's rows."""
    return ((seen.last or 0) - (seen.first or 0)) // max(seen.rows - 1, 1)


def faults_of_the_data(intake: Deliveries) -> list[str]:
    """Compare the newest files with the earlier ones. A late file from the past says nothing."""
    files, new = intake.state.files, set(intake.new)
    read = [
        name for name in intake.present if name in files and files[name].status in (GOOD, EMPTY)
    ]
    if not read or new.isdisjoint(_latest(intake, read)):
        return []
    runs = sorted({intake.contents(name).run for name in read})[-PATIENCE - 1 :]
    # For each group, newest first: its rows in a file, and whether that file is new.
    history: dict[str, list[tuple[Sighting, bool]]] = defaultdict(list)
    for name in read:
        if (contents := intake.contents(name)).run >= runs[0]:
            for group, seen in contents.groups.items():
                history[group].append((seen, name in new))
    return [*_silent(history, intake.job.settings.get("per_group", False)), *_blank(history)]


def _latest(intake: Deliveries, read: list[str]) -> list[str]:
    """The files that overlap the newest in time; all, if there is no telling."""
    start = intake.contents(read[0]).first
    return [name for name in read if start is None or (intake.contents(name).last or 0) >= start]


def _silent(history: dict[str, list[tuple[Sighting, bool]]], per_group: bool) -> list[str]:
    # Groups that never come back, such as batches, are not expected to.
    if not (per_group or any(len(own) > 1 for own in history.values())):
        return []
    tonight = [own[0][0] for own in history.values() if own[0][1]]
    timed = [seen for seen in tonight if seen.last is not None]
    # The upper quartile, since most of a fleet may have stopped, and a few clocks may be fast.
    usual = sorted(timed, key=lambda seen: seen.last or 0)[3 * len(timed) // 4] if timed else None
    found = []
    for group, ((seen, is_new), *_) in sorted(history.items(), key=lambda pair: pair[0]):
        if usual is None or usual.first is None or usual.last is None or seen.last is None:
            found += [f"{group!r} has no rows in the new files."] * (not is_new and bool(group))
            continue
        lag = usual.last - seen.last
        is_behind = lag > SILENCE or (not is_new and seen.last < usual.first)
        if group and is_behind and SILENT_STEPS * step_of(seen) < lag <= (PATIENCE + 1) * DAY:
            found.append(f"{group!r} has been silent since {time_text(seen.last)}.")
    return found


def _blank(history: dict[str, list[tuple[Sighting, bool]]]) -> list[str]:
    groups: dict[str, list[str]] = defaultdict(list)
    for group, ((seen, is_new), *earlier) in history.items():
        for column in seen.blank if is_new else ():
            # A sensor that is blank more often than not has not gone blank.
            if 2 * sum(column in one.blank for one, _ in earlier) < len(earlier):
                groups[column].append(group)
    return [
        f"Column {column!r} has gone blank" + (f" for {listing(own)}." if any(own) else ".")
        for column, own in groups.items()
    ]
