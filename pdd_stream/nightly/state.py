"""The state file: what one run leaves for the next. Replacing it is the step that commits a run.

The fields of these structs are the keys of the file. To rename a field, keep its stored key with
`field(name=...)`. To add one, raise VERSION, give it a default, and freeze a sample in the tests.
"""

import base64
import hashlib
import json
import zlib
from pathlib import Path
from typing import Annotated, Any, Final, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct, field

from pdd_stream import __version__
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.files import atomic_path

FORMAT, VERSION = "pdd-stream nightly state", 3

GOOD: Final = "good"  # may be learned from, without its excluded rows
HELD: Final = "held"  # failed the drift gate
UNREADABLE: Final = "unreadable"
EMPTY: Final = "empty"  # has no usable row
UNREAD: Final = "unread"  # was older than the window when the job began
DUPLICATE: Final = "duplicate"  # has the same bytes as another input

Status = Literal["good", "held", "unreadable", "empty", "unread", "duplicate"]
Count = Annotated[int, Meta(ge=0)]


class Span(Struct, frozen=True, order=True, forbid_unknown_fields=True):
    """Rows whose times run from `first` to `last`, in microseconds since 1970."""

    first: int
    last: int
    rows: Count


class GroupStats(Struct, kw_only=True, forbid_unknown_fields=True):
    """One group's rows in one file."""

    rows: Count = 0
    # Their times, in order and split where they jump. This is empty if the rows have no times.
    spans: list[Span] = []
    # The usual time from one row to the next, or 0 if that is not known.
    step: Count = 0
    # The columns that were blank in the last rows.
    blank: list[str] = []


class InputFile(Struct, kw_only=True, forbid_unknown_fields=True):
    """What the job knows of one input. Each `_bits` field is a row mask, as from `pack_mask`."""

    status: Status
    # The size and time of the file, and of any others that it links to, by name.
    file_stats: dict[str, str] = field(name="stamps")
    # Of its bytes. This is empty for a file that only format 1 has seen, or that was not read.
    checksum: str = ""
    # The number of runs before these bytes arrived, and the file's modification time then.
    run: Count = 0
    modified: float = 0.0
    rows: Count = 0
    usable: Count = 0
    rejected: Count = 0
    alarms: Count = 0
    # Why it is held or unreadable, or what is wrong with some of the cells of a good file.
    problem: str = ""
    groups: dict[str, GroupStats] = {}
    alarm_bits: str = ""
    # The rows that cannot be learned, because a cell is infinite, a word or the like.
    bad_bits: str = ""
    # The alarms that are not learned.
    excluded_bits: str = ""

    @property
    def is_known_by_checksum(self) -> bool:
        """Whether equal bytes mean equal rows, which is not so if it links to other files."""
        return bool(self.checksum) and len(self.file_stats) == 1

    @property
    def spans(self) -> list[Span]:
        """The times of all its groups, as they are written."""
        return [span for stats in self.groups.values() for span in stats.spans]

    def fingerprint(self) -> str:
        """Return text that changes whenever the rows to learn from could."""
        contents = self.checksum if self.is_known_by_checksum else self.file_stats
        return digest([contents, self.excluded_bits])

    def check(self) -> None:
        """Raise ValueError if the counts and the masks contradict each other."""
        for bits in (self.bad_bits, self.excluded_bits):
            unpack_mask(bits, self.rows)
        alarms = np.count_nonzero(unpack_mask(self.alarm_bits, self.rows)) if self.alarm_bits else 0
        if alarms != self.alarms or max(self.usable, self.rejected) > self.rows:
            raise ValueError("the counts of a file contradict each other")


class Published(Struct, kw_only=True, forbid_unknown_fields=True):
    """How the current model was made."""

    run: str
    # Each file's name and fingerprint, in the order in which the model numbers their rows.
    files: list[tuple[str, str]]
    reading: dict[str, Any]
    settings: dict[str, Any]
    # The updates since it was last made afresh, or None if the next model must be made afresh.
    updates: int | None


class DayScores(Struct, kw_only=True, forbid_unknown_fields=True):
    """A histogram of one group's scores on the days `first` to `last`, counted since 1970."""

    first: int
    last: int
    first_bin: int = field(name="low")
    # The count in each bin from that one on, as from `pack_array`.
    counts: str


class Reference(Struct, kw_only=True, forbid_unknown_fields=True):
    """What one group is compared with to find creep, and what was last found."""

    # The run that made its reference model.
    run: str
    # Its first and its last days, each with sums of its columns as from `pack_array`.
    days: list[tuple[int, str]] = []
    # The columns that creep, and since when some have.
    columns: list[str] = []
    since: str = ""


class Summary(Struct, kw_only=True, forbid_unknown_fields=True):
    """The coreset that a run made: its rows, how many they stand for, and the files of those."""

    run: str
    rows: Count
    total: Count
    files: list[InputFile]
    # What lay beside those files' features, such as labels, and is an ordinary column in it.
    side_columns: list[str] = []


class State(Struct, kw_only=True, forbid_unknown_fields=True):
    """All that a job remembers."""

    runs: Count
    # Files are named by their paths from the output folder, so that both can be moved together.
    files: dict[str, InputFile]
    published: Published | None
    # The reading options with which the files were read.
    reading: dict[str, Any] | None = None
    # Held files that are to be scored again, because those options have changed.
    to_rescore: list[str] = field(name="to_judge", default=[])
    # For each input folder that has vanished, the runs that have had to do without it.
    missing_folders: dict[str, int] = field(name="away", default={})
    # When recent runs found new rows, in seconds since 1970. About one a day is kept.
    deliveries: list[float] = []
    # Each group's recent scores, oldest first, and a digest of the options that they depend on.
    scores: dict[str, list[DayScores]] = field(name="nights", default={})
    scores_digest: str = field(name="nights_of", default="")
    # Each group's recent past and its ongoing incidents, as from `Monitor.to_json`.
    monitor: str = ""
    references: dict[str, Reference] = {}
    # Whether the published model was rolled back to, and stays until the operator resumes.
    pinned: bool = False
    summary: Summary | None = None

    @property
    def merged_files(self) -> list[InputFile]:
        return self.summary.files if self.summary else []

    def save(self, path: Path) -> None:
        document = {"format": FORMAT, "format_version": VERSION, **msgspec.to_builtins(self)}
        # The standard library's JSON also takes file names that are not valid Unicode.
        with atomic_path(path) as partial:
            partial.write_text(json.dumps(document, indent=1) + "\n")

    def check(self) -> None:
        """Raise ValueError now for damage that would otherwise fail some later step obscurely."""
        for name, entry in self.files.items():
            entry.check()
            if name not in entry.file_stats:
                raise ValueError("a file lacks its size and time")
        for days in self.scores.values():
            if not all(unpack_array(day.counts, "<u8").any() for day in days):
                raise ValueError("a day has no scores")
        for reference in self.references.values():
            if len({unpack_array(sums, "<f8").size for _, sums in reference.days}) > 1:
                raise ValueError("the days of a reference have different columns")


def new_state() -> State:
    """Return the state of a job that has never run."""
    return State(runs=0, files={}, published=None)


def load_state(path: Path) -> State:
    """Read a state file of any format so far."""
    if not path.exists():
        return new_state()
    try:
        document = json.loads(path.read_bytes())
        if document.pop("format") != FORMAT:
            raise ValueError("another format")
        version = document.pop("format_version")
        if version <= VERSION:
            state = msgspec.convert(_migrate(document, version), State)
            state.check()
            return state
    except (
        msgspec.ValidationError,
        zlib.error,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as error:
        raise InputError(
            f"The state {path} is damaged; restore it from a copy, or delete it to start "
            "again with every input taken as normal."
        ) from error
    raise InputError(
        f"{path} has state format {version}, newer than the format "
        f"{VERSION} that pdd-stream {__version__} reads; upgrade pdd-stream."
    )


def _migrate(document: dict[str, Any], version: int) -> dict[str, Any]:
    """Bring the parsed JSON of an older format up to date."""
    if version < 3:
        if document.get("reading") is None and document["published"]:
            document["reading"] = document["published"]["reading"]
        for entry in document["files"].values():
            # Only jobs with model = "fit" had "contents". The others excluded all of their alarms.
            entry |= entry.pop("contents", None) or {}
            entry["excluded_bits"] = entry.pop("severe_bits", entry.get("alarm_bits", ""))
            # These were the alarms of incidents that had not ended, to be excluded a night later.
            if entry.get("later_bits"):
                masks = [
                    unpack_mask(entry[f"{k}_bits"], entry["rows"]) for k in ("excluded", "later")
                ]
                entry["excluded_bits"] = pack_mask(np.logical_or(*masks))
            entry.pop("later_bits", None)
            for stats in entry.get("groups", {}).values():
                first, last, rows = stats.pop("first"), stats.pop("last"), stats["rows"]
                if first is not None:
                    stats["spans"] = [{"first": first, "last": last, "rows": rows}]
                    stats["step"] = (last - first) // max(rows - 1, 1)
    return document


def pack_array(array: np.ndarray) -> str:
    """Return the bytes of an array as text, through zlib and base64."""
    return base64.b64encode(zlib.compress(array.data)).decode()


def unpack_array(text: str, dtype: Any) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype)


def pack_mask(mask: np.ndarray) -> str:
    """Return a row mask as text, which is empty if no row is set."""
    return pack_array(np.packbits(mask)) if mask.any() else ""


def unpack_mask(text: str, rows: int) -> np.ndarray:
    if not text:
        return np.zeros(rows, bool)
    bits = unpack_array(text, np.uint8)
    if len(bits) != -(-rows // 8):
        raise ValueError("a mask has the wrong length")
    return np.unpackbits(bits, count=rows).view(bool)


def digest(value: Any) -> str:
    """Hash plain values. The results are stored, so this must never change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def as_stored(options: dict[str, Any]) -> dict[str, Any]:
    """Return options as they come back from the state file, with TOML's dates as text."""
    return json.loads(json.dumps(options, default=str))
