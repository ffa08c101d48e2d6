"""Folders of Parquet files: which files count, and the columns that `key=value` folders give."""

import glob
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from pdd_stream.runtime.errors import InputError, refusing_damage
from pdd_stream.tables.source import Role
from pdd_stream.tables.times import parse_time

# Arrow, Spark and DuckDB spell a missing key in these ways.
MISSING_KEYS = ("__HIVE_DEFAULT_PARTITION__", "NULL", "")
# Files with these endings may lie among the data.
IGNORED_SUFFIXES = (".md", ".json", ".crc")
_CALENDAR_KEY = re.compile(
    r"(?i)(.*_)?(year|yr|quarter|month|week|day|date|dt|ds|hour|hr|minute|time|timestamp)"
)


def list_parquet_files(folder: str) -> list[str]:
    """Return the data files in and below a folder, sorted, if they are all Parquet; else none."""
    paths = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        # Writers keep marks, checksums and unfinished parts under such names.
        folders[:] = [name for name in folders if name[0] not in "._" or "=" in name]
        for name in names:
            if name[0] not in "._" and not name.lower().endswith(IGNORED_SUFFIXES):
                paths.append(os.path.join(parent, name))
                if not _is_parquet(paths[-1]):
                    return []
    return sorted(paths)


def _is_parquet(path: str) -> bool:
    # A part that is empty or damaged is named when it is opened.
    if path.lower().endswith(".parquet") or not os.path.isfile(path):
        return os.path.isfile(path)
    with suppress(OSError), open(path, "rb") as file:
        return file.read(4) == b"PAR1"
    return False


def refuse_deleted_rows(path: str) -> None:
    """Refuse a file of a Delta, Hudi or Iceberg table unless all its rows are known to be current.

    Such tables keep the files of earlier versions, which a glob or a folder would take in.
    """
    file = Path(path).resolve()
    for folder in file.parents:
        log = folder / "_delta_log"
        if log.is_dir():
            entries = tuple((entry, entry.stat().st_mtime_ns) for entry in sorted(log.iterdir()))
            if file.relative_to(folder).as_posix() in _list_current_files(entries):
                return
            raise InputError(
                f"{path} holds rows that are not in the current version of the Delta table "
                f"{folder}; export the table, or give the list of its current files."
            )
        is_in_data = file.is_relative_to(folder / "data")
        is_iceberg = is_in_data and glob.glob("metadata/*.metadata.json", root_dir=folder)
        if is_iceberg or (folder / ".hoodie").is_dir():
            raise InputError(
                f"{path} belongs to the Hudi or Iceberg table {folder}, whose files include rows "
                "that were deleted; export the table, or give the batches that its library reads."
            )


@lru_cache(maxsize=1)
def _list_current_files(log: tuple[tuple[Path, int], ...]) -> set[str]:
    """Replay a Delta log from its last checkpoint. The files' times serve to renew the cache."""
    import pyarrow.parquet as pq

    paths = [path for path, _ in log if re.fullmatch(r"\d{20}\.(json|check.*\.parquet)", path.name)]
    checkpoint = max((path.name[:20] for path in paths if path.suffix == ".parquet"), default="")
    current: set[str] = set()
    for path in paths:
        version = path.name[:20]
        with refusing_damage(str(path)):
            if path.suffix == ".parquet" and version == checkpoint:
                columns = ["add.path", "add.deletionVector"]
                actions = pq.ParquetFile(path).read(columns).to_pylist()
            elif path.suffix == ".json" and version > checkpoint:
                actions = [json.loads(line) for line in path.read_bytes().splitlines() if line]
            else:
                continue
            removed = [action["remove"] for action in actions if action.get("remove")]
            added = [action["add"] for action in actions if action.get("add")]
            current -= {unquote(file["path"]) for file in removed + added}
            # A deletion vector strikes out some of a file's rows.
            current |= {unquote(file["path"]) for file in added if not file.get("deletionVector")}
    return current


def find_keys(path: str) -> dict[str, str | None]:
    """Return the keys in the names of a file's folders, with None for a missing value."""
    pairs = (name.split("=", 1) for name in os.path.dirname(path).split(os.sep) if "=" in name)
    return {unquote(key): None if text in MISSING_KEYS else unquote(text) for key, text in pairs}


def find_key_role(name: str) -> Role:
    """Say what a key of numbers is. As a category, each new `month` or `day` would be novel."""
    return Role.TIME if _CALENDAR_KEY.fullmatch(name) else Role.CATEGORY


def parse_keys(texts: Sequence[str]) -> tuple[np.ndarray, bool] | None:
    """Return the booleans, numbers or times that a key's distinct texts spell, and if in a zone.

    Return None for words, and if two texts would become one value, as 7 and 007 would.
    """

    def all_match(pattern: str) -> bool:
        return all(re.fullmatch(pattern, text, re.IGNORECASE | re.ASCII) for text in texts)

    zoned = {False}
    try:
        if all_match("true|false"):
            return np.array([text.lower() == "true" for text in texts]), False
        if all_match(r"-?\d+"):
            values = np.array(list(map(int, texts)), np.int64)
        elif all_match(r"-?\d+(\.\d+)?(e[-+]?\d{1,3})?"):
            values = np.array(list(map(float, texts)))
            if list(map(Decimal, texts)) != [Decimal(repr(value)) for value in values.tolist()]:
                return None
        elif all_match(r"\d{4}-\d\d-\d\d([t ].+)?"):
            parsed = list(map(parse_time, texts))
            values, zoned = np.array([time for time, _ in parsed]), {zone for _, zone in parsed}
            values = values.astype("M8[D]") if all_match(".{10}") else values
        else:
            return None
    except (ValueError, OverflowError):
        return None
    is_exact = len(np.unique(values)) == len(texts) and len(zoned) == 1
    return (values, zoned.pop()) if is_exact else None
