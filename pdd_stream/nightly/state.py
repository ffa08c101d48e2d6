"""What one run leaves for the next: a verdict on each input file, and how the model was made.

Replacing the state file is the one step that commits anything. docs/nightly.md gives its format.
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
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.files import atomic_path

FORMAT, VERSION = "pdd-stream nightly state", 1

GOOD = "good"  # may be learned from, less its alarms
HELD = "held"  # failed the drift gate
UNREADABLE = "unreadable"
EMPTY = "empty"  # has no usable row
UNREAD = "unread"  # was older than the window when the job began
STATUSES = (GOOD, HELD, UNREADABLE, EMPTY, UNREAD)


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

    def set_alarms(self, mask: np.ndarray) -> None:
        self.alarms = int(np.count_nonzero(mask))
        packed = zlib.compress(np.packbits(mask).data)
        self.alarm_bits = base64.b64encode(packed).decode() if self.alarms else ""

    def alarm_mask(self) -> np.ndarray:
        if not self.alarms:
            return np.zeros(self.rows, bool)
        bits = np.frombuffer(zlib.decompress(base64.b64decode(self.alarm_bits)), np.uint8)
        return np.unpackbits(bits, count=self.rows).view(bool)

    def is_consistent(self) -> bool:
        counts = (self.rows, self.usable, self.rejected, self.alarms)
        if self.status not in STATUSES or min(counts) < 0 or max(counts) > self.rows:
            return False
        if not self.alarm_bits:
            return not self.alarms
        bits = np.frombuffer(zlib.decompress(base64.b64decode(self.alarm_bits)), np.uint8)
        return len(bits) == -(-self.rows // 8) and np.bitwise_count(bits).sum() == self.alarms

    def token(self) -> str:
        """Return text that changes whenever the rows to learn from could."""
        text = json.dumps([self.stamps, self.alarm_bits], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:32]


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

    def save(self, path: Path) -> None:
        document = {"format": FORMAT, "format_version": VERSION, **asdict(self)}
        with atomic_path(path) as partial:
            partial.write_text(json.dumps(document, indent=1) + "\n")

    def _check(self) -> None:
        """Raise ValueError now for damage that would otherwise fail some later step obscurely."""
        if not _is_of_type(self, State):
            raise ValueError("a value of the wrong type")
        if not all(one.is_consistent() and name in one.stamps for name, one in self.files.items()):
            raise ValueError("a verdict that contradicts itself")
        if self.published and any(len(pair) != 2 for pair in self.published.files):
            raise ValueError("a file without its token")

    @classmethod
    def load(cls, path: Path) -> "State":
        """Read the state, which is empty before the first run."""
        if not path.exists():
            return cls()
        try:
            document = json.loads(path.read_bytes())
            if document["format"] != FORMAT:
                raise ValueError("another format")
            if document["format_version"] <= VERSION:
                published = document["published"]
                state = cls(
                    runs=document["runs"],
                    files={name: InputFile(**one) for name, one in document["files"].items()},
                    published=None if published is None else Published(**published),
                )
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
            f"{path} has state format {document['format_version']}, newer than the format "
            f"{VERSION} that pdd-stream {__version__} reads; upgrade pdd-stream."
        )


def _is_of_type(value: Any, kind: Any) -> bool:
    """Whether a value that came from JSON is, all through, what an annotation says."""
    outer, inner = get_origin(kind) or kind, get_args(kind)
    if outer is UnionType:
        return any(_is_of_type(value, one) for one in inner)
    if outer is Any:
        return True
    if not isinstance(value, (int, float) if outer is float else outer):
        return False
    if is_dataclass(value):
        return all(_is_of_type(getattr(value, one.name), one.type) for one in fields(value))
    items: Any = value.values() if isinstance(value, dict) else value
    return not inner or all(_is_of_type(item, inner[-1]) for item in items)
