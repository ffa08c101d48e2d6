"""What a score file says about each row, whatever its format."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike

from pdd_stream.model import Model, ScoreChunk
from pdd_stream.runtime.errors import InputError
from pdd_stream.tables import Table
from pdd_stream.tables.ids import shared_type, spelled

TEXT = np.dtype(str)
REASON_COLUMNS = {"reason": TEXT, "difference": np.dtype(float), "share": np.dtype(float)}
_OWN_NAMES = (
    "position",
    "file",
    "row",
    "score",
    "label",
    "alarm",
    "p_value",
    "prototype",
    "pooled",
)


class Repeating(NamedTuple):
    """A column that repeats a few values: row i holds `values[codes[i]]`, or nothing for -1."""

    values: np.ndarray
    codes: np.ndarray


ResultBatch = dict[str, np.ndarray | Repeating]


class FileColumns(Protocol):
    """A file's columns and their types, which are ids, and which of those are times in UTC."""

    types: dict[str, np.dtype]
    sides: dict[str, str]
    in_utc: set[str]


class RowColumns:
    """A file with a line for each of some rows of a table, which carries their ids."""

    table: Table
    types: dict[str, np.dtype]

    def name_sides(self, taken: Sequence[str]) -> None:
        """Find the names that the index and the group are written under, clear of all others."""
        self.sides: dict[str, str] = {}
        for side in ("index", "group"):
            if (name := self.table.side_names.get(side)) is not None:
                while name.lower() in (*taken, *map(str.lower, self.sides)):
                    name = f"{side}_{name}"
                self.sides[name] = side
        self.in_utc = {name for name, side in self.sides.items() if side in self.table.in_utc}

    def ids(self, ids: np.ndarray, name: str) -> np.ndarray | Repeating:
        dtype = self.types[name]
        if dtype.kind == "U":
            return ids if ids.dtype.kind in "UT" else spelled(ids)
        if ids.dtype == dtype:
            return ids
        # Whole numbers arrive as floats or objects in a block where some are missing.
        present = np.not_equal(ids, None) if ids.dtype == object else ids == ids  # type: ignore
        with suppress(ValueError, TypeError, OverflowError), np.errstate(invalid="ignore"):
            converted = ids[present].astype(dtype)
            if np.array_equal(converted.astype(ids.dtype), ids[present]):
                return Repeating(converted, np.where(present, np.cumsum(present) - 1, -1))
        raise InputError(
            f"The {self.sides[name]} column {self.table.side_names[self.sides[name]]!r} holds "
            f"values that do not fit the {dtype} of its other rows; store it in one type."
        )


@dataclass
class ScoreColumns(RowColumns):
    """The columns of one score file. `types` lists them in order; `batch` fills them."""

    model: Model
    table: Table
    only_alarms: bool
    marks_alarms: bool
    locates: bool
    reasons: int
    # HDF5 is read by row number, so it needs positions only when rows are left out.
    positions: bool

    def __post_init__(self) -> None:
        self.reasons = min(self.reasons, self.model.width + len(self.table.category_names))
        why = {
            f"{name}_{number + 1}": dtype
            for number in range(self.reasons)
            for name, dtype in REASON_COLUMNS.items()
        }
        self.name_sides((*_OWN_NAMES, *why))
        wanted: list[tuple[str, DTypeLike, bool]] = [
            ("position", np.int64, self.positions),
            *((name, id_type(self.table, side), True) for name, side in self.sides.items()),
            ("file", TEXT, self.locates),
            ("row", np.int64, self.locates),
            ("score", np.float64, True),
            ("label", np.int8, True),
            ("alarm", bool, self.marks_alarms),
            ("p_value", np.float64, self.model.calibration is not None),
            ("prototype", np.int32, True),
            ("pooled", bool, self.model.groups is not None),
        ]
        self.types = {name: np.dtype(dtype) for name, dtype, used in wanted if used} | why
        paths = [os.fsencode(path or "") for path in self.table.origins.paths]
        self._files = np.array([path.decode(errors="backslashreplace") for path in paths], TEXT)

    def batch(self, chunk: ScoreChunk, alarm: np.ndarray) -> ResultBatch:
        """Return the columns for the rows that are written. NaN and NaT stand for no value."""
        rows = np.flatnonzero(alarm) if self.only_alarms else slice(None)
        position = np.arange(chunk.start, chunk.start + len(chunk))[rows]
        score, label = chunk.score[rows], chunk.label[rows]
        found: ResultBatch = {
            "position": position,
            "score": score,
            "label": label,
            "alarm": alarm[rows],
        }
        found["prototype"] = chunk.prototype[rows].astype(np.int32)
        if self.model.calibration is not None:
            found["p_value"] = self.model.calibration.p_value(score)
        for name, side in self.sides.items():
            found[name] = self.ids(getattr(chunk, side)[rows], name)
        if chunk.pooled is not None:
            found["pooled"] = chunk.pooled[rows]
        if self.locates:
            starts = np.array(self.table.origins.starts[: len(self._files)])
            file = np.searchsorted(starts, position, side="right") - 1
            found |= {"file": Repeating(self._files, file), "row": position - starts[file]}
        if self.reasons:
            rejected = label < 0
            codes = np.where(rejected, np.cumsum(rejected) - 1, -1)
            top = chunk.explain(position[rejected] - chunk.start).top(self.reasons)
            for number in range(self.reasons):
                for name, values in zip(REASON_COLUMNS, top, strict=True):
                    found[f"{name}_{number + 1}"] = Repeating(values[:, number], codes)
        return {name: found[name] for name in self.types}


def id_type(table: Table, side: str) -> np.dtype:
    """Return a type that every format can hold, since the output's is fixed up front."""
    dtype = shared_type([table.id_types[side]])
    if dtype.kind in "Mm":
        return np.promote_types(dtype, f"{dtype.kind}8[s]")
    return np.dtype(np.float32) if dtype == np.float16 else dtype
