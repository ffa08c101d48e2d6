"""Checks and conversions on the values themselves: finite, exact, and equal to a filter's."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime
from fractions import Fraction
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import InputError

# Checks go through a block in slices of this many values, whose temporaries stay in the cache.
SLICE = 1 << 17
FLOAT64 = np.dtype(np.float64)
TRUTHS = {"true": 1, "false": 0}


def finite_rows(values: np.ndarray) -> np.ndarray | None:
    """Return which rows are finite throughout, or None if all are."""
    if values.dtype.kind != "f":
        return None
    finite = None
    step = max(1, SLICE // max(1, values.shape[1]))
    for start in range(0, len(values), step):
        flags = np.isfinite(values[start : start + step])
        if not flags.all():
            if finite is None:
                finite = np.ones(len(values), bool)
            finite[start : start + step] = flags.all(axis=1)
    return finite


def may_round(dtype: np.dtype) -> bool:
    return dtype.itemsize > (8 if dtype.kind == "f" else 4)


def first_inexact(values: np.ndarray) -> tuple[int, int] | None:
    """Return the row and column of the first value that float64 would round."""
    step = max(1, SLICE // 8 // max(1, values.shape[1]))
    for start in range(0, len(values), step):
        part = values[start : start + step]
        if part.dtype.kind == "f":
            with np.errstate(over="ignore"):
                wrong = (part.astype(FLOAT64) != part) & np.isfinite(part)
        elif int(part.min()) >= -(2**53) and int(part.max()) <= 2**53:
            continue
        else:
            # The largest integers round up to a float that no longer fits their type.
            top = np.nextafter(float(np.iinfo(part.dtype).max), 0)
            wrong = np.minimum(part.astype(FLOAT64), top).astype(part.dtype) != part
        if wrong.any():
            row, column = np.argwhere(wrong)[0]
            return start + int(row), int(column)
    return None


def feature_dtype(dtype: np.dtype, nullable: bool) -> np.dtype:
    """Return the type that holds these values, and NaN too if they may be missing."""
    if dtype.itemsize > 8:
        return FLOAT64
    return np.promote_types(dtype, np.float32) if nullable and dtype.kind != "f" else dtype


def coerce(wanted: Sequence[Any], dtype: np.dtype, column: str) -> np.ndarray:
    """Return a filter's values in the type of its column; a command line gives them as text."""
    found = []
    for value in wanted:
        value = value.decode() if isinstance(value, bytes) else value
        try:
            found += _coerced(value, dtype)
        except (ValueError, TypeError, ArithmeticError):
            kind = "dates, written as 2024-01-31" if dtype.kind == "M" else "numbers"
            raise InputError(
                f"where asks for {value!r} in column {column!r}, which holds {kind}; "
                "give a value of that kind."
            ) from None
    return np.array(found) if found and dtype.kind in "Mm" else np.array(found, dtype)


def _coerced(value: Any, dtype: np.dtype) -> list[Any]:
    """Return the value in a list, which is empty if no value of this type can equal it."""
    if dtype.kind == "U":
        return [str(value)]
    if dtype.kind == "M":
        value = datetime.fromisoformat(value) if isinstance(value, str) else value
        if isinstance(value, datetime) and value.tzinfo:
            value = value.astimezone(UTC).replace(tzinfo=None)
        return [np.datetime64(value)]
    if dtype.kind == "m":
        return [np.timedelta64(value)]
    value = value.item() if isinstance(value, np.generic) else value
    value = TRUTHS.get(value.lower(), value) if isinstance(value, str) else value
    if dtype.kind == "f":
        number = float(value)
        return [] if float(np.finfo(dtype).max) < abs(number) < math.inf else [number]
    exact = Fraction(value)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return [int(exact)] if exact.denominator == 1 and low <= exact <= high else []
