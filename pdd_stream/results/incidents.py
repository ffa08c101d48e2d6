"""Incident files, in CSV or Parquet: one row for each incident, the worst first."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from pdd_stream.model.alarms.incidents import Incident, IncidentFinder
from pdd_stream.results.columns import TEXT, Repeating, id_type
from pdd_stream.runtime.disk.files import PathLike, atomic_path
from pdd_stream.runtime.errors import InputError, optional_module
from pdd_stream.tables.ids import spelling

_BATCH_ROWS = 1024


def check_incident_format(path: PathLike) -> str:
    """Return the format that the name of an incident file asks for, if it can be written."""
    kind = Path(path).suffix.lower()[1:]
    if kind not in ("csv", "parquet"):
        raise InputError(f"Incidents are written as CSV or Parquet; end {path} with one of those.")
    optional_module("pyarrow", kind, f"Writing {path}")
    return kind


def write_incidents(
    finder: IncidentFinder, path: PathLike, incidents: Iterable[Incident] | None = None
) -> int:
    """Write a finder's incidents, or these of its `ranked`, whole or not at all; count them."""
    kind, count = check_incident_format(path), 0
    layout = _IncidentColumns(finder, kind)
    from pdd_stream.results import arrow

    opener = arrow.open_csv if kind == "csv" else arrow.open_parquet
    remaining = iter(finder.ranked() if incidents is None else incidents)
    with atomic_path(path, finder.table.paths) as partial, opener(partial, layout) as write:
        while some := list(islice(remaining, _BATCH_ROWS)):
            write({name: _column(some, name, dtype) for name, dtype in layout.types.items()})
            count += len(some)
    return count


class _IncidentColumns:
    def __init__(self, finder: IncidentFinder, kind: str) -> None:
        table = finder.table
        ends = np.int64 if table.index_name is None else id_type(table, "index")
        # People read these, and spreadsheets show a time with decimals as minutes and seconds.
        if kind == "csv" and np.dtype(ends).kind == "M" and finder.in_whole_seconds:
            ends = np.dtype("M8[s]")
        types: dict[str, Any] = (
            {} if table.group_name is None else {"group": id_type(table, "group")}
        )
        types |= {"start": ends, "end": ends, "rows": np.int64, "peak": float, "columns": TEXT}
        if finder.model.groups is not None:
            types["pooled"] = bool
        self.types = {name: np.dtype(dtype) for name, dtype in types.items()}
        self.sides = {"group": "group", "start": "index", "end": "index"}
        self.in_utc = {name for name, side in self.sides.items() if side in table.in_utc}


def _column(incidents: list[Incident], name: str, dtype: np.dtype) -> Any:
    values = [getattr(incident, name) for incident in incidents]
    if dtype == TEXT:
        spell = ", ".join if name == "columns" else spelling
        return np.array([one if isinstance(one, str) else spell(one) for one in values], "T")
    present = np.array([one is not None for one in values])
    known = np.array([one for one in values if one is not None], dtype)
    return Repeating(known, np.where(present, np.cumsum(present) - 1, -1))
