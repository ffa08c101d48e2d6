"""What one run leaves for the next: a verdict on each input file, and how the model was made.

Replacing the state file is the one step that commits anything.
"""

import base64
import hashlib
import json
import zlib
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

import numpy as np

from pdd_stream import __version__
from pdd_stream.runtime.disk.files import atomic_path
from pdd_stream.runtime.errors import InputError

FORMAT, VERSION = "pdd-stream nightly state", 2

GOOD = "good"  # may be learned from, less its alarms
HELD = "held"  # failed the drift gate
UNREADABLE = "unreadable"
EMPTY = "empty"  # has no usable row
UNREAD = "unread"  # was older than the window when the job began
DUPLICATE = "duplicate"  # has the bytes of another input
STATUSES = (GOOD, HELD, UNREADABLE, EMPTY, UNREAD, DUPLICATE)


@dataclass(kw_only=True)
class Sighting:
    """One group's rows in one file. Times are microseconds since 1970, if there are any."""

    rows: int = 0
    first: int | None = None
    last: int | None = None
    # The columns that were blank at the end.
    blank: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class Contents:
    """What a job with `model = "fit"` knows of a file, beside the verdict."""

    checksum: str
    # The run that first read these bytes, and the file's modification time then.
    run: int
    modified: float
    groups: dict[str, Sighting] = field(default_factory=dict)
    # Its rows that are not learned, in the form of `InputFile.alarm_bits`.
    severe_bits: str = ""
    # What takes their place once later rows have come: those, and the incidents that had not ended.
    later_bits: str = ""

    @property
    def first(self) -> int | None:
        return min(
            (one.first for one in self.groups.values() if one.first is not None), default=None
        )

    @property
    def last(self) -> int | None:
        return max((one.last for one in self.groups.values() if one.last is not None), default=None)


@dataclass(kw_only=True)
class Night:
    """How a model scored a group's rows of the days `first` to `last`: counts from bin `low` on."""

    first: int
    last: int
    low: int
    counts: str


def packed(array: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(array.data)).decode()


def unpacked(text: str, dtype: Any = np.uint8) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype)


def bits_of(mask: np.ndarray) -> str:
    return packed(np.packbits(mask)) if mask.any() else ""


def mask_of(bits: str, rows: int) -> np.ndarray:
    return np.unpackbits(unpacked(bits), count=rows).view(bool) if bits else np.zeros(rows, bool)


@dataclass(kw_only=True)
class InputFile:
    """The verdict on one file, which stands for as long as its stamps do."""

    status: str
    # The size and time of the file and of any that it draws on, by path from the output folder.
    stamps: dict[str, str]
    rows: int = 0
    usable: int = 0
    rejected: int = 0
    alarms: int = 0
    # One bit for each row, through zlib and base64; empty if there is no alarm.
    alarm_bits: str = ""
    problem: str = ""
    contents: Contents | None = None

    def set_alarms(self, mask: np.ndarray) -> None:
        self.alarms, self.alarm_bits = int(np.count_nonzero(mask)), bits_of(mask)

    def alarm_mask(self) -> np.ndarray:
        return mask_of(self.alarm_bits, self.rows)

    def is_consistent(self) -> bool:
        counts = (self.rows, self.usable, self.rejected, self.alarms)
        if self.status not in STATUSES or min(counts) < 0 or max(counts) > self.rows:
            return False
        masks = (self.contents.severe_bits, self.contents.later_bits) if self.contents else ()
        if any(bits and len(unpacked(bits)) != -(-self.rows // 8) for bits in masks):
            return False
        if not self.alarm_bits:
            return not self.alarms
        bits = unpacked(self.alarm_bits)
        return len(bits) == -(-self.rows // 8) and np.bitwise_count(bits).sum() == self.alarms

    def token(self) -> str:
        """Return text that changes whenever the rows to learn from could."""
        if self.contents is not None:
            return digest([self.contents.checksum, self.contents.severe_bits])
        return digest([self.stamps, self.alarm_bits])


@dataclass(kw_only=True)
class Published:
    """How the current model was made."""

    run: str
    # Pairs of a file and its token, in the order in which the model numbers their rows.
    files: list[list[str]]
    reading: dict[str, Any]
    settings: dict[str, Any]
    # Updates since it was last condensed afresh; None if the next model must be made afresh.
    updates: int | None


@dataclass(kw_only=True)
class State:
    runs: int = 0
    # By path from the output folder, so that a tree of data and models can be moved whole.
    files: dict[str, InputFile] = field(default_factory=dict)
    published: Published | None = None
    # The reading keys that the verdicts were reached with, and held files that predate those.
    reading: dict[str, Any] | None = None
    to_judge: list[str] = field(default_factory=list)
    # For each input folder that has vanished, the runs that have had to do without it.
    away: dict[str, int] = field(default_factory=dict)
    # Each group's recent scores, oldest first, and a digest of what makes them comparable.
    nights: dict[str, list[Night]] = field(default_factory=dict)
    nights_of: str = ""

    def save(self, path: Path) -> None:
        document = {"format": FORMAT, "format_version": VERSION, **asdict(self)}
        # Readers of format 1 pass over other keys at the top, but not in a file's entry.
        if not (self.nights_of or any(one.contents for one in self.files.values())):
            document["format_version"] = 1
            del document["nights"], document["nights_of"]
            for entry in document["files"].values():
                del entry["contents"]
        with atomic_path(path) as partial:
            partial.write_text(json.dumps(document, indent=1) + "\n")

    def _check(self) -> None:
        """Raise ValueError now for damage that would otherwise fail some later step obscurely."""
        if not all(one.is_consistent() and name in one.stamps for name, one in self.files.items()):
            raise ValueError("a verdict that contradicts itself")
        if self.published and any(len(pair) != 2 for pair in self.published.files):
            raise ValueError("a file without its token")
        for night in (one for own in self.nights.values() for one in own):
            if not unpacked(night.counts, "<u8").any():
                raise ValueError("a night without scores")

    @classmethod
    def load(cls, path: Path) -> "State":
        """Read the state, which is empty before the first run."""
        if not path.exists():
            return cls()
        try:
            document = json.loads(path.read_bytes())
            if document.pop("format") != FORMAT:
                raise ValueError("another format")
            if (version := document.pop("format_version")) <= VERSION:
                if not {"runs", "files", "published"} <= set(document):
                    raise ValueError("a part is missing")
                state = _typed(document, cls)
                state._check()
                return state
        except (
            ValueError,
            KeyError,
            TypeError,
            AttributeError,
            RecursionError,
            zlib.error,
        ) as error:
            raise InputError(
                f"The state {path} is damaged; restore it from a copy, or delete it to start "
                "again with every input taken as normal."
            ) from error
        raise InputError(
            f"{path} has state format {version}, newer than the format "
            f"{VERSION} that pdd-stream {__version__} reads; upgrade pdd-stream."
        )


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def as_stored(options: dict[str, Any]) -> dict[str, Any]:
    """Return options as they come back from the state file, with TOML's dates as text."""
    return json.loads(json.dumps(options, default=str))


def _typed(value: Any, kind: Any) -> Any:
    """Return a value that came from JSON as what an annotation says, or raise TypeError."""
    outer, inner = get_origin(kind) or kind, get_args(kind)
    if outer is UnionType:
        return None if value is None else _typed(value, inner[0])
    if outer is Any:
        return value
    if is_dataclass(outer):
        kinds = {one.name: one.type for one in fields(outer)}
        return kind(**{name: _typed(one, kinds[name]) for name, one in value.items()})
    allowed: Any = (int, float) if outer is float else outer
    if not isinstance(value, allowed):
        raise TypeError("a value of the wrong type")
    if outer is dict:
        return {name: _typed(one, inner[-1]) for name, one in value.items()}
    return [_typed(one, inner[0]) for one in value] if outer is list else value
