"""Single events: a dict, a named tuple or a vector as one row."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from numbers import Real
from typing import Any

import numpy as np

from pdd_stream.tables.arrays.lazy import is_a
from pdd_stream.tables.arrays.rows import MemoryArray
from pdd_stream.tables.columns.fields import Role, Source, fields_of, spread
from pdd_stream.tables.columns.values import instant
from pdd_stream.tables.formats.frames import FrameSource
from pdd_stream.tables.formats.objects import open_object
from pdd_stream.tables.options import Options
from pdd_stream.tables.recipe import Recipe


def as_rows(data: Any, recipe: Recipe) -> Any:
    """Return a vector as wide as the recipe as one row, and anything else unchanged."""
    width = recipe.width + len(recipe.categories)
    if isinstance(data, list | tuple) and data and not is_event(data, recipe):
        if recipe.categories and len(data) == width > 1 and all(map(_is_cell, data)):
            return data if all(isinstance(one, str) for one in data) else [data]
        data = np.asarray(data) if isinstance(data[0], Real | np.bool_) else data
    if width > 1 and isinstance(data, np.ndarray):
        return data[None] if data.shape == (width,) and data.dtype.names is None else data
    if width > 1 and is_a(data, "pandas", "Series"):
        if recipe.names and recipe.names[0] in data.index and data.index.is_unique:
            return data.to_dict()
        return data.to_frame().T.infer_objects() if data.shape == (width,) else data
    return data


def is_event(data: Any, recipe: Recipe | None) -> bool:
    """Tell one row with named cells from a dict of columns, or a tuple whose names mean nothing."""
    if isinstance(data, Mapping) and not hasattr(type(data), "attrs"):
        vector = recipe and any(f"{name}[0]" in recipe.roles for name in data)
        flat = vector and all(np.ndim(one) < 2 for one in data.values())
        return bool(flat) or any(map(_is_cell, data.values()))
    if not (isinstance(data, tuple) and hasattr(data, "_fields") and recipe):
        return False
    known = {str(name).partition("[")[0].casefold() for name in recipe.roles}
    return any(name.casefold() in known for name in data._fields)


def _is_cell(value: Any) -> bool:
    return isinstance(value, str | bytes | np.generic) or not hasattr(value, "__len__")


def open_events(events: Sequence[Any], options: Options) -> Source:
    rows = [one if isinstance(one, Mapping) else one._asdict() for one in events]
    keys = dict.fromkeys(name for row in rows for name in row)
    columns: dict[Any, list[Any]] = {name: [row.get(name) for row in rows] for name in keys}
    # A model's plain numbers share one field, since each field has its cost.
    wanted = options.like.roles if options.like else {}
    plain = [
        name
        for name, cells in columns.items()
        if wanted.get(name) is Role.NUMBER
        and isinstance(name, str)
        and all(type(cell) in (float, int) and abs(cell) <= 2**53 for cell in cells)
    ]
    numbers = np.array([columns.pop(name) for name in plain], float).T
    fields = fields_of(MemoryArray(numbers), plain) if plain else []
    for name, cells in columns.items():
        times = all(isinstance(cell, date) for cell in cells)
        column: Any = np.array(list(map(instant, cells))) if times else cells
        if not all(map(_is_cell, cells)):
            column = np.fromiter(cells, object, len(cells))
        elif not times and not all(isinstance(cell, float | np.number) for cell in cells):
            whole = all(isinstance(cell, int) for cell in cells)
            column = np.array(cells, None if whole else object)
        field = open_object(column, options).fields[0]
        names = spread(str(name), (field.width,))
        utc = times and getattr(cells[0], "tzinfo", None) is not None
        fields.append(replace(field, names=names, utc=field.utc or utc))
    return FrameSource("event" if len(rows) == 1 else "list of events", fields, len(rows))
