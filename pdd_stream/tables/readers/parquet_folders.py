"""Folders of Parquet files: which files count, and the columns that `key=value` folders give."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cache, partial
from itertools import groupby
from operator import attrgetter
from urllib.parse import unquote

import numpy as np

from pdd_stream.runtime.errors import InputError, refusing_damage
from pdd_stream.runtime.paths import (
    AccessError,
    is_folder,
    join,
    list_files,
    list_parents,
    open_binary,
)
from pdd_stream.tables.source import TEXT, Field, Role, as_text
from pdd_stream.tables.times import parse_time

# Arrow, Spark and DuckDB spell a missing key in these ways.
MISSING_KEYS = ("__HIVE_DEFAULT_PARTITION__", "NULL")
# Files with these endings may lie among the data.
IGNORED_SUFFIXES = (".md", ".json", ".crc")
_CALENDAR_KEY = re.compile(
    r"(?i)(.*_)?(year|yr|quarter|month|week|day|date|dt|ds|hour|hr|minute|time|timestamp)"
)


def list_parquet_files(folder: str) -> list[str]:
    """Return the data files in and below a folder, sorted, if they are all Parquet; else none."""
    paths = []
    for path, status in list_files(folder).items():
        *folders, name = os.path.relpath(path, folder).split(os.sep)
        # Writers keep marks, checksums and unfinished parts under such names.
        is_hidden = name[0] in "._" or any(part[0] in "._" and "=" not in part for part in folders)
        if is_hidden or name.lower().endswith(IGNORED_SUFFIXES):
            continue
        # A part that is empty or damaged is named when it is opened.
        if not (name.lower().endswith(".parquet") or (status.size and _is_parquet(path))):
            return []
        paths.append(path)
    return paths


def _is_parquet(path: str) -> bool:
    with refusing_damage(path, "check its permissions"), open_binary(path) as file:
        return file.read(4) == b"PAR1"


def refuse_deleted_rows(paths: Sequence[str]) -> None:
    """Refuse a file of a Delta, Hudi or Iceberg table unless all its rows are known to be current.

    Such tables keep the files of earlier versions, which a glob or a folder would take in.
    """
    has_folder, list_current_files = cache(_has_folder), cache(_list_current_files)
    for path in paths:
        for folder, name in list_parents(path).items():
            if has_folder(folder, "_delta_log"):
                if name in list_current_files(join(folder, "_delta_log")):
                    break
                raise InputError(
                    f"{path} holds rows that are not in the current version of the Delta table "
                    f"{folder}; export the table, or give the list of its current files."
                )
            is_iceberg = name.startswith("data/") and has_folder(
                folder, "metadata", ".metadata.json"
            )
            if is_iceberg or has_folder(folder, ".hoodie"):
                raise InputError(
                    f"{path} belongs to the Hudi or Iceberg table {folder}, whose files include "
                    "rows that were deleted; export the table, or give the batches that its "
                    "library reads."
                )


def _has_folder(parent: str, name: str, suffix: str = "") -> bool:
    """Tell whether there is such a folder, with a file that ends in `suffix` if that is given."""
    folder = join(parent, name)
    with suppress(AccessError):  # credentials may reach only the data's own folder
        if is_folder(folder):
            return not suffix or any(path.endswith(suffix) for path in list_files(folder))
    return False


def _list_current_files(log: str) -> set[str]:
    """Replay a Delta log from its last checkpoint."""
    import pyarrow.parquet as pq

    paths = {os.path.relpath(path, log): path for path in list_files(log)}
    names = [name for name in paths if re.fullmatch(r"\d{20}\.(json|check.*\.parquet)", name)]
    checkpoint = max((name[:20] for name in names if name.endswith(".parquet")), default="")
    current: set[str] = set()
    for name in names:
        is_commit = name.endswith(".json")
        if not (name[:20] > checkpoint if is_commit else name[:20] == checkpoint):
            continue
        with refusing_damage(paths[name]), open_binary(paths[name]) as file:
            if is_commit:
                actions = [json.loads(line) for line in file if line.strip()]
            else:
                columns = ["add.path", "add.deletionVector"]
                actions = pq.ParquetFile(file).read(columns, use_threads=False).to_pylist()
            removed = [action["remove"] for action in actions if action.get("remove")]
            added = [action["add"] for action in actions if action.get("add")]
            current -= {unquote(entry["path"]) for entry in removed + added}
            # A deletion vector strikes out some of a file's rows.
            current |= {
                unquote(entry["path"]) for entry in added if not entry.get("deletionVector")
            }
    return current


def find_keys(path: str) -> dict[str, str]:
    """Return the keys in the names of a file's folders, with "" for a missing value."""
    folders = os.path.dirname(path).replace(os.sep, "/").split("/")
    pairs = (name.split("=", 1) for name in folders if "=" in name)
    return {unquote(key): "" if text in MISSING_KEYS else unquote(text) for key, text in pairs}


@dataclass(eq=False)
class Key(Field):
    """The column that a folder `name=text` gives to the rows of a file below it."""

    name: str = ""
    text: str = ""


def open_key(name: str, text: str, side: bool) -> Key:
    """Return a key as a category of text. Its `decode` takes row numbers."""
    decode = partial(_repeat, as_text([text]))
    return Key([name], 1, TEXT, None, decode, side=side, hint=Role.CATEGORY, name=name, text=text)


def _repeat(value: np.ndarray, row_numbers: np.ndarray) -> np.ndarray:
    return value.repeat(len(row_numbers))


def type_keys(all_keys: Iterable[Key]) -> None:
    """Make each key booleans, numbers or times in all files, if its texts spell those."""
    get_name = attrgetter("name")
    for name, same_name in groupby(sorted(all_keys, key=get_name), get_name):
        keys = list(same_name)
        texts = list({key.text for key in keys} - {""})
        parsed = _parse_keys(texts) if texts else None
        if parsed is None:
            continue
        values, zoned = parsed
        by_text = dict(zip(texts, values[:, None], strict=True))
        kind, has_gaps = values.dtype.kind, not all(key.text for key in keys)
        gap = np.full(1, "NaT", values.dtype) if kind == "M" else np.ma.array(values[:1], mask=True)
        # As an id or a category, a key keeps its spelling: `01` and `true` stay as they are.
        keeps_text = kind in "bf" or (kind == "i" and values.astype(str).tolist() != texts)
        for key in keys:
            key.exact = Field([name], 1, TEXT, decode=key.decode) if keeps_text else None
            key.decode = partial(_repeat, by_text.get(key.text, gap))
            key.dtype, key.nullable, key.utc = values.dtype, has_gaps, zoned
            key.hint = find_key_role(name) if key.numeric else None


def find_key_role(name: str) -> Role:
    """Say what a key of numbers is. As a category, each new `month` or `day` would be novel."""
    return Role.TIME if _CALENDAR_KEY.fullmatch(name) else Role.CATEGORY


def _parse_keys(texts: Sequence[str]) -> tuple[np.ndarray, bool] | None:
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
