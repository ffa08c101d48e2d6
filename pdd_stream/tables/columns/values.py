"""Checks and conversions on the values themselves: finite, exact, and equal to a given one."""

import math
import re
from datetime import UTC, datetime
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

# Checks go through a block in slices of this many values, whose temporaries stay in the cache.
SLICE = 1 << 17
FLOAT64 = np.dtype(np.float64)
TRUTHS = {"true": 1, "false": 0}


def finite_rows(values: np.ndarray, gaps: bool = False) -> np.ndarray | None:
    """Return which rows are finite throughout, or None if all are. With `gaps`, NaN passes."""
    if values.dtype.kind != "f":
        return None
    finite = None
    step = max(1, SLICE // max(1, values.shape[1]))
    for start in range(0, len(values), step):
        part = values[start : start + step]
        flags = ~np.isinf(part) if gaps else np.isfinite(part)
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
    if dtype.itemsize > 8 or dtype.kind == "U":
        return FLOAT64
    return np.promote_types(dtype, np.float32) if nullable and dtype.kind != "f" else dtype


def number_of(value: Any) -> Decimal | None:
    """Return the number that a value is or spells, exactly; None for a word or NaN."""
    text = str(value).strip()
    try:
        number = Decimal(TRUTHS.get(text.lower(), text.replace(",", ".")))
    except ArithmeticError:
        return None
    return None if number.is_nan() else number


def instant(value: Any) -> np.datetime64:
    """Return a date or time, or its ISO spelling, to the nanosecond; one with a zone in UTC."""
    if hasattr(value, "to_datetime64"):
        return value.to_datetime64()
    digits = re.search(r"\.\d{6}(\d{1,3})", value) if isinstance(value, str) else None
    value = datetime.fromisoformat(value) if isinstance(value, str) else value
    if isinstance(value, datetime) and value.tzinfo:
        value = value.astimezone(UTC).replace(tzinfo=None)
    found = np.datetime64(value)
    return found + np.timedelta64(int(digits[1].ljust(3, "0")), "ns") if digits else found


def coerced(value: Any, dtype: np.dtype) -> list[Any]:
    """Return the value in a list, which is empty if no value of this type can equal it."""
    if dtype.kind == "U":
        return [str(value)]
    if dtype.kind in "Mm":
        time = (
            instant(value) if dtype.kind == "M" else np.timedelta64(getattr(value, "asm8", value))
        )
        return [time.astype(dtype)] if time.astype(dtype).astype(time.dtype) == time else []
    value = value.item() if isinstance(value, np.generic) else value
    value = TRUTHS.get(value.lower(), value) if isinstance(value, str) else value
    if dtype.kind == "f":
        number = float(value)
        return [] if float(np.finfo(dtype).max) < abs(number) < math.inf else [number]
    exact = Fraction(value)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return [int(exact)] if exact.denominator == 1 and low <= exact <= high else []


def among(values: np.ndarray, fillers: tuple[float | str, ...]) -> np.ndarray:
    """Return where numbers equal a filler, which is first rounded to their type."""
    found = np.zeros(values.shape, bool)
    for number in map(number_of, fillers):
        if number is not None and (number.is_finite() or values.dtype.kind == "f"):
            for one in np.array(coerced(number, values.dtype), values.dtype):
                found |= np.asarray(values) == one
    return found
