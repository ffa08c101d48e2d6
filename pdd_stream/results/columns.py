"""What a score file says about each row, whatever its format."""

import os
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from pdd_stream.model import Model, ScoreChunk
from pdd_stream.runtime.errors import InputError
from pdd_stream.tables import Table

TEXT = np.dtype(str)
REASON_COLUMNS = {"reason": TEXT, "difference": np.dtype(float), "share": np.dtype(float)}
_OWN_NAMES = ("position", "file", "row", "score", "label", "alarm", "p_value", "prototype")


class Coded(NamedTuple):
    """A column that repeats a few values: row i holds `values[codes[i]]`, or nothing for -1."""

    values: np.ndarray
    codes: np.ndarray


Batch = dict[str, np.ndarray | Coded]


@dataclass
class Columns:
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
        self.reasons = min(self.reasons, self.model.width)
        why = {
            f"{name}_{number + 1}": dtype
            for number in range(self.reasons)
            for name, dtype in REASON_COLUMNS.items()
        }
        self.index_name = self.table.index_name
        if self.index_name is not None and self.index_name.lower() in (*_OWN_NAMES, *why):
            self.index_name = f"index_{self.index_name}"
        wanted: list[tuple[str | None, DTypeLike, bool]] = [
            ("position", np.int64, self.positions),
            (self.index_name, _index_type(self.table), self.index_name is not None),
            ("file", TEXT, self.locates),
            ("row", np.int64, self.locates),
            ("score", np.float64, True),
            ("label", np.int8, True),
            ("alarm", bool, self.marks_alarms),
            ("p_value", np.float64, self.model.calibration is not None),
            ("prototype", np.int32, True),
        ]
        self.types = {str(name): np.dtype(dtype) for name, dtype, used in wanted if used} | why
        paths = [os.fsencode(path or "") for path in self.table.origins.paths]
        self._files = np.array([path.decode(errors="replace") for path in paths], TEXT)

    def batch(self, chunk: ScoreChunk, alarm: np.ndarray) -> Batch:
        """Return the columns for the rows that are written. NaN and NaT stand for no value."""
        rows = np.flatnonzero(alarm) if self.only_alarms else slice(None)
        position = np.arange(chunk.start, chunk.start + len(chunk))[rows]
        score, label = chunk.score[rows], chunk.label[rows]
        found: Batch = {"position": position, "score": score, "label": label, "alarm": alarm[rows]}
        found["prototype"] = chunk.prototype[rows].astype(np.int32)
        if self.model.calibration is not None:
            found["p_value"] = self.model.calibration.p_value(score)
        if self.index_name is not None and chunk.index is not None:
            found[self.index_name] = self._index(chunk.index[rows], self.types[self.index_name])
        if self.locates:
            starts = np.array(self.table.origins.starts[: len(self._files)])
            file = np.searchsorted(starts, position, side="right") - 1
            found |= {"file": Coded(self._files, file), "row": position - starts[file]}
        if self.reasons:
            rejected = label < 0
            codes = np.where(rejected, np.cumsum(rejected) - 1, -1)
            top = chunk.explain(position[rejected] - chunk.start).top(self.reasons)
            for number in range(self.reasons):
                for name, values in zip(REASON_COLUMNS, top, strict=True):
                    found[f"{name}_{number + 1}"] = Coded(values[:, number], codes)
        return {name: found[name] for name in self.types}

    def _index(self, index: np.ndarray, dtype: np.dtype) -> np.ndarray | Coded:
        if index.dtype == dtype or (index.dtype.kind, dtype.kind) == ("U", "U"):
            return index
        if dtype.kind == "U":
            return index.astype(TEXT)
        # Whole numbers arrive as floats in a block where some are missing.
        present = index == index
        converted = index[present].astype(dtype)
        if not np.array_equal(converted.astype(index.dtype), index[present]):
            raise InputError(
                f"The index column {self.table.index_name!r} holds {index.dtype} values that do "
                f"not fit the {dtype} of its other rows; store it in one type throughout."
            )
        return Coded(converted, np.where(present, np.cumsum(present) - 1, -1))


def _index_type(table: Table) -> np.dtype:
    """Return a type that holds the index of every file, since the output's is fixed up front."""
    types = [part.index[0].dtype for part in table.parts if part.index]
    families = {"n" if dtype.kind in "biuf" else dtype.kind for dtype in types}
    if families not in ({"n"}, {"M"}, {"m"}):
        return TEXT
    common = np.result_type(*types)
    if common.kind in "Mm":
        return np.promote_types(common, f"{common.kind}8[s]")
    return np.dtype(np.float32) if common == np.float16 else common
