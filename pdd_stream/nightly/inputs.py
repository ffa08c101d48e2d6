"""A job's input files: which there are, which are new, and how they are opened."""

import errno
import glob
import os
import re
import time
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path
from warnings import catch_warnings

import numpy as np
from msgspec.structs import replace

from pdd_stream.model.fitted import Fitted
from pdd_stream.nightly.config import Job
from pdd_stream.nightly.reading import choose_spec, open_inputs, survey_file
from pdd_stream.nightly.repeats import HASH_BYTES, Repeats
from pdd_stream.nightly.state import (
    DUPLICATE,
    EMPTY,
    GOOD,
    HELD,
    UNREAD,
    UNREADABLE,
    InputFile,
    State,
    as_stored,
    digest,
)
from pdd_stream.nightly.timeline import DAY, PATIENCE, Timeline
from pdd_stream.runtime.errors import InputError, MissingFileError, explain_failure, warn
from pdd_stream.runtime.files import FileStat, changed_error, file_checksum
from pdd_stream.runtime.paths import (
    PathLike,
    RemoteError,
    as_path,
    find_matches,
    is_url,
    list_files,
)
from pdd_stream.tables import ReadSpec, TableReader

# How far back the rhythm of deliveries is judged. This takes in weekends and monthly files.
DELIVERY_DAYS = 35
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_YEAR = re.compile(r"(19|20)\d\d")


def find_inputs(job: Job) -> list[str]:
    """Return the paths that the job's patterns match, the last modified first."""
    if job.arrived is not None:
        return list(reversed(job.arrived))
    folder, found = job.folder, set()
    for pattern in job.patterns:
        if is_url(pattern):
            found |= set(find_matches(pattern))
            continue
        pattern = os.path.expanduser(pattern)
        is_literal = os.path.lexists(job.base / pattern)
        matches = [pattern] if is_literal else glob.glob(pattern, root_dir=job.base, recursive=True)
        found |= {os.path.normpath(job.base / match) for match in matches}
    feedback = os.path.realpath(job.feedback_path)
    paths = [
        path
        for path in found
        if not (folder.owns(Path(path)) or job.workdir in Path(path).parents)
        and os.path.realpath(path) != feedback
    ]
    return sorted(paths, key=lambda path: (modification_time(path), path), reverse=True)


def modification_time(path: PathLike) -> float:
    """Return when a file, or any file inside a folder, was last written, or 0 if there is none."""
    return max((status.modified for status in list_files(as_path(path)).values()), default=0.0)


def grew_error() -> InputError:
    return InputError("An input grew during the run; raise settle_seconds.")


class FileTracker:
    """One run's view of the input files. It revises the state, but does not save it.

    Files are known by their names in the state, and recognised by their bytes.
    """

    def __init__(self, job: Job, state: State) -> None:
        self.job, self.state, self.folder = job, state, job.folder
        # The entries as the last run left them.
        self.known = state.files
        # A name lacks the credentials of its URL.
        self._paths = {self.folder.name_of(path): path for path in find_inputs(job)}
        # The files that exist, newest first.
        self.present = list(self._paths)
        # The files that are to be scored, oldest first. Some are held files that get another try.
        self.new: list[str] = []
        self.rescored: set[str] = set()
        # New files that lack one of the model's columns.
        self.incomplete: set[str] = set()
        # The files that were modified too recently to be read.
        self.unsettled: list[str] = []
        self.has_folder_returned = False
        # How to read the files, so that all give the same columns. None lets them choose.
        self.spec: ReadSpec | None = None
        # The name of a summary's column of weights.
        self.weights: str | None = None
        self.timeline = Timeline({})
        # Which rows of the new files were delivered before.
        self.repeats = self.find_repeats([])
        self._checksums: dict[str, str] = {}
        # For each checksum, the name and the entry of the file that stands for those bytes.
        self._owners: dict[str, tuple[str, InputFile]] = {}
        for name, entry in self.known.items():
            self._claim_bytes(name, entry)
        # A job that condenses goes by modification times, and need not look beyond its window. The
        # others order their files by their contents, so they read them all, and with categories.
        self._condenses = job.model == "condense"
        self._max_files = (self._condenses and job.window_files) or len(self.present)

    def scan(self, current: Fitted | None) -> Fitted | None:
        """Read the new and changed files, and try again those that could not be read.

        Return the current model, or None if the job has since been told to read other columns.
        """
        state, reading = self.state, as_stored(self.job.survey_keys)
        have_keys_changed, state.reading = state.reading != reading, reading
        if have_keys_changed:
            state.to_rescore = [name for name, entry in self.known.items() if entry.status == HELD]
        model = self._choose_columns(current)
        if model is not current:
            warn("The job now reads other columns, so new files cannot be scored.")
        to_rescore = set(self.with_status(state.to_rescore if model is not None else (), HELD))

        self._revise_entries(to_rescore, have_keys_changed)
        state.to_rescore = [name for name in state.to_rescore if name not in self.new]
        self._remember_absent_folders()
        self._sort()
        if self.new:
            self._note_delivery()
        return model

    def no_inputs_error(self) -> MissingFileError:
        return MissingFileError(
            f"No file matches {', '.join(self.job.patterns)} from {self.job.base}; check the "
            "pattern, and that the disk is mounted."
        )

    def with_status(self, names: Iterable[str], *statuses: str) -> list[str]:
        files = self.state.files
        return [name for name in names if name in files and files[name].status in statuses]

    def good(self, names: Iterable[str]) -> list[str]:
        return self.with_status(names, GOOD)

    def path(self, name: str) -> str:
        return self._paths.get(name) or self.folder.path_of(name)

    def paths(self, names: Iterable[str]) -> list[str]:
        return list(map(self.path, names))

    def entries(self, names: Iterable[str]) -> list[InputFile]:
        return [self.state.files[name] for name in names]

    def split(self, names: Iterable[str], rows: np.ndarray) -> list[np.ndarray]:
        """Divide an array that has an item for each row of some files into a view for each."""
        return np.split(rows, np.cumsum([entry.rows for entry in self.entries(names)])[:-1])

    def window_start(self) -> int | None:
        """Return the earliest time in the window, if that is a time."""
        length = self.job.window_time
        return None if length is None else self.timeline.window_start(length)

    def window(self) -> list[str]:
        """Return the newest files, of any status, as far back as the oldest good one to learn."""
        good, start = self.good(self.present), self.window_start()
        if start is not None:
            extents = self.timeline.extents
            good = [name for name in good if name not in extents or extents[name][1] >= start]
        elif self.job.window_files is not None and len(good) >= self.job.window_files:
            good = good[: self.job.window_files]
        else:
            return self.present
        return self.present[: self.present.index(good[-1]) + 1]

    def is_unchanged(self, entry: InputFile) -> bool:
        return all(self._stat(name) == stat for name, stat in entry.file_stats.items())

    def check_unchanged(self, names: list[str]) -> None:
        for name in names:
            if not self.is_unchanged(self.state.files[name]):
                raise changed_error(self.folder.path_of(name))

    def accept(self, path: str) -> None:
        """Take every row of a file as normal, because the operator says so."""
        name = self.folder.name_of(path)
        if name in self.unsettled:
            raise InputError(f"{path} is still being written; accept it once it has settled.")
        entry = self.state.files[name]
        if entry.status in (GOOD, HELD):
            entry.status, entry.problem, entry.alarms = GOOD, "", 0
            entry.alarm_bits = entry.excluded_bits = ""

    def open(
        self, names: list[str], mask: np.ndarray | None = None, **options: str | None
    ) -> TableReader:
        """Open files as one table with the job's columns. See `open_inputs` for the rest."""
        return open_inputs(
            self.job, self.paths(names), self.spec, mask, weights=self.weights, **options
        )

    def _choose_columns(self, model: Fitted | None) -> Fitted | None:
        """Keep the model's columns while the keys stand. Return the model if it can score."""
        published = self.state.published
        if self.spec is not None:
            return model  # a summary has set them
        if model is not None and published and published.reading == self.state.reading:
            self.spec = model.spec
            if self.spec.with_categories != self._condenses:
                return model
        self.spec = spec = choose_spec(self.job, self.paths(self.present[: self._max_files]))
        if model is None or spec is None:
            return model
        own = model.spec
        if own.names is None or spec.names is None:
            return model if own.width == spec.width else None
        has_all = {*own.columns, *own.categories} <= {*spec.columns, *spec.categories}
        return model if has_all else None

    # Rows that are delivered twice

    def find_repeats(self, entries: list[InputFile], only_overlapping: bool = True) -> Repeats:
        return Repeats(entries, self.find_hashes, self.job.memory // 2, only_overlapping)

    def _note_delivery(self) -> None:
        """Find which rows of the new files came before. If some did not, note the time."""
        new = self.entries(self.new)
        tonight = {entry.checksum for entry in new}
        # This takes in the files that have been replaced or removed since the last run.
        entries = (*self.known.values(), *self.state.files.values())
        earlier = {e.checksum: e for e in entries if e.status in (GOOD, HELD)}
        old = [entry for checksum, entry in earlier.items() if checksum not in tonight]
        self.repeats = self.find_repeats(old + new)
        if not all(self.repeats.repeated(entry).all() for entry in new):
            deliveries, now = self.state.deliveries, time.time()
            if len(deliveries) > 1 and now - deliveries[-2] < DAY / 1e6:
                deliveries.pop()
            self.state.deliveries = [*deliveries[-DELIVERY_DAYS:], now]

    def delete_old_hashes(self) -> None:
        entries = (*self.state.files.values(), *self.state.merged_files)
        needed = {self._hash_path(entry.checksum) for entry in entries}
        for path in set(self.folder.row_hashes.iterdir()) - needed:
            path.unlink()

    def _hash_path(self, checksum: str) -> Path:
        if self.job.model == "coreset":
            # They cannot be made again, so they must outlast a change of keys.
            return self.folder.row_hashes / digest([checksum])
        columns = [*self.spec.columns, *self.spec.categories] if self.spec else None
        return self.folder.row_hashes / digest([checksum, columns, self.state.reading])

    def find_hashes(self, entry: InputFile) -> Path | None:
        """Return the path of a file's row hashes, or None if they are lost and so is the file."""
        path = self._hash_path(entry.checksum)

        def is_whole() -> bool:
            return path.exists() and path.stat().st_size == HASH_BYTES * entry.rows

        if not is_whole() and self.is_unchanged(entry):
            with catch_warnings(action="ignore"):
                self._read(next(iter(entry.file_stats)))
        return path if is_whole() else None

    # Telling which files are new

    def _revise_entries(self, to_rescore: set[str], have_keys_changed: bool) -> None:
        """Give the state an entry for each file that is present."""
        self.state.files, room = {}, self._max_files
        for name in self.present:
            if self._is_too_fresh(name):
                self.unsettled.append(name)
                entry = self.known.get(name)
            elif room <= 0 and not self.known:
                entry = InputFile(status=UNREAD, file_stats={name: self._stat(name)})
            elif name in to_rescore and self.is_unchanged(self.known[name]):
                self.rescored.add(name)
                entry = self._revise(name, None)
            else:
                entry = self._revise(name, self._recognise(name), room > 0, have_keys_changed)
            if entry is not None:
                self.state.files[name] = entry
                room -= entry.status == GOOD

    def _is_too_fresh(self, name: str) -> bool:
        if name in self.known and self.is_unchanged(self.known[name]):
            return False
        age = time.time() - modification_time(self.path(name))
        return 0 <= age < self.job.settle_seconds

    def _recognise(self, name: str) -> InputFile | None:
        """Return the entry that stands for a file's bytes, or None if they are new."""
        entry = self.known.get(name)
        if entry is not None and entry.status != DUPLICATE and self.is_unchanged(entry):
            return entry
        checksum, stats = self._checksum(name), {name: self._stat(name)}
        if checksum not in self._owners:
            return None
        owner, entry = self._owners[checksum]
        if owner != name and owner in self.present and self._checksum(owner) == checksum:
            return InputFile(status=DUPLICATE, file_stats=stats, checksum=checksum)
        entry = replace(entry, file_stats=stats)  # it was only touched, or renamed
        self._claim_bytes(name, entry)
        return entry

    def _claim_bytes(self, name: str, entry: InputFile) -> None:
        if entry.status in (GOOD, HELD, EMPTY) and entry.is_known_by_checksum:
            self._owners[entry.checksum] = name, entry

    def _revise(
        self, name: str, old: InputFile | None, is_wanted: bool = True, is_outdated: bool = False
    ) -> InputFile:
        """Return a file's entry, after reading it if the `old` one will not do.

        Files that are not wanted lie beyond the window. Outdated ones were read with other keys.
        """
        if old is not None and old.status in (UNREADABLE, UNREAD):
            if not is_wanted:
                return old
        elif old is not None:
            lacks_times = not (self._condenses or old.checksum)  # format 1 had neither
            if old.status == DUPLICATE or not (is_outdated or lacks_times):
                return old
        entry = self._read(name)
        statuses = (GOOD, HELD) if entry.status == GOOD else (entry.status,)
        if old is None or old.rows != entry.rows or old.status not in statuses:
            self.new.append(name)
        elif entry.status != UNREADABLE:
            # Scoring it again would repeat its alarms, with a model that has learned it.
            entry = replace(
                old,
                checksum=entry.checksum,
                modified=old.modified or entry.modified,
                usable=entry.usable,
                groups=entry.groups,
                bad_bits=entry.bad_bits,
            )
        self._claim_bytes(name, entry)
        return entry

    def _read(self, name: str) -> InputFile:
        """Read one file through on its own, so that a fault in it cannot spoil the others."""
        path, checksum = self.path(name), self._checksum(name)
        stats = {name: self._stat(name)}
        try:
            table = self.open([name])
            for note in table.notes:
                warn(note)
            for other, stat in table.file_stats:
                if not Path(other).is_relative_to(path):
                    stats[self.folder.name_of(other)] = stat
            entry = survey_file(self.job, table, self._hash_path(checksum))
        except Exception as error:  # a damaged file can make its format's library raise anything
            if isinstance(error, RemoteError) or getattr(error, "errno", None) in _DISK_FULL:
                raise  # that says nothing of the file
            return InputFile(status=UNREADABLE, file_stats=stats, problem=explain_failure(error))
        if table.absent_columns:
            self.incomplete.add(name)
        entry.file_stats, entry.checksum = stats, checksum
        entry.run, entry.modified = self.state.runs, modification_time(path)
        return entry

    def _remember_absent_folders(self) -> None:
        """Keep the entries of a folder that has vanished with files that the model learned."""
        state, names = self.state, list(self.known)
        learned = {name for name, _ in state.published.files} if state.published else set()
        folders = {os.path.dirname(name) for name in self.present}
        arrived = {_identity(name, e) for name, e in state.files.items() if name not in self.known}
        # The entries are stored with the last modified first.
        oldest_kept = max((at for at, name in enumerate(names) if name in state.files), default=-1)
        away = {}
        for at, name in enumerate(names):
            folder, path = os.path.dirname(name), self.folder.path_of(name)
            if folder in folders or os.path.lexists(path) or not _could_match(self.job, path):
                continue
            was_moved = _identity(name, self.known[name]) in arrived
            # Clearing away the oldest of some dated folders is housekeeping.
            has_expired = at > oldest_kept and _YEAR.search(folder)
            if folder in state.missing_folders or (
                name in learned and not (was_moved or has_expired)
            ):
                away[folder] = state.missing_folders.get(folder, 0) + bool(self.new)
        self.has_folder_returned = not folders.isdisjoint(state.missing_folders)
        state.missing_folders = {folder: runs for folder, runs in away.items() if runs <= PATIENCE}
        state.files |= {
            name: entry
            for name, entry in self.known.items()
            if os.path.dirname(name) in state.missing_folders
        }

    def _sort(self) -> None:
        if self._condenses:
            self.new.sort()
            return
        files = self.state.files
        read = self.with_status(self.present, GOOD, HELD, EMPTY)
        self.timeline = Timeline({name: files[name] for name in read})
        modified = {name: files[name].modified for name in read}
        modified |= {n: modification_time(self.path(n)) for n in self.present if n not in modified}
        self.present, new = self.timeline.sort_newest_first(modified), set(self.new)
        self.new = [name for name in reversed(self.present) if name in new]

    def _stat(self, name: str) -> str:
        if is_url(name) and name not in self._paths:
            return ""
        try:
            return FileStat.of(self.path(name)).state
        except RemoteError:
            raise  # a store that cannot be reached says nothing of its files
        except OSError:
            return ""

    def _checksum(self, name: str) -> str:
        if name not in self._checksums:
            entry = self.known.get(name)
            stored = entry.checksum if entry is not None and self.is_unchanged(entry) else ""
            self._checksums[name] = stored or _checksum_input(self.path(name), name)
        return self._checksums[name]


def _checksum_input(path: str, name: str) -> str:
    """Return the checksum of a file, or of a folder's files, or "" if they cannot be read."""
    try:
        files = sorted(list_files(path), key=Path) or [path]
        # Folders such as machine=7 are part of what a file says.
        partitions = [part for part in Path(name).parts[:-1] if "=" in part]
        places = [os.fspath(Path(inner).relative_to(path)) for inner in files]
        return digest([partitions, places, list(map(file_checksum, files))])
    except RemoteError:
        raise
    except OSError:
        return ""


def _could_match(job: Job, path: str) -> bool:
    """Say whether the job still asks for a file that is not there. In doubt, it does."""
    patterns = (
        text if is_url(text) else os.path.normpath(job.base / os.path.expanduser(text))
        for text in job.patterns
    )
    # Brackets may be a set of letters or part of a name, and ** may stand for no folder at all.
    return any(fnmatch(path, re.sub(r"\[.*?]|\*\*[/\\]", "*", pattern)) for pattern in patterns)


def _identity(name: str, entry: InputFile) -> object:
    """Return what a file keeps when it is moved to another folder."""
    return entry.checksum or (Path(name).name, entry.file_stats[name])
