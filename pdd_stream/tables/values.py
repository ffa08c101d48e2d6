"""What a value is, decided alike for every format: missing, number or word, finite, and exact."""

import math
import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

# Checks go through a block in slices of this many values, whose temporaries stay in the cache.
SLICE = 1 << 17
FLOAT64 = np.dtype(np.float64)
TRUTHS = {"true": 1, "false": 0}
MISSING = ("", "na", "n/a", "nan", "-nan", "null", "none", "#n/a", "<na>", "?")
# These Unicode non-characters stand for damage, which is a fault only in a cell that is used:
# bytes that could not be decoded, and a quote that never closes.
UNREADABLE, STRAY_QUOTE = "\uffff", "\ufffe"

# Wide on purpose: what a person would call a number, whether or not it can be read as it stands.
NUMBER = (
    "(?i)^(?:[-+−(='\"$€£¥ \u00a0]*"
    "(?:(?:\\d{1,3}(?:[.,'\u2019_ \u00a0\u202f]\\d{3})+|\\d+)(?:[.,]\\d*)?|[.,]\\d+)"
    '(?:[ed][-+]?\\d+)?[-%)"$€£¥ \u00a0\u202f]*|[-+]?inf(?:inity)?|true|false)$'
)
# An IP address, which would pass for billions with points between the thousands.
ADDRESS = r"^\d{1,3}(?:\.(?:1\d\d|2[0-5]\d)){3}$"
_NUMBER = re.compile(f"(?!{ADDRESS}){NUMBER.removeprefix('(?i)')}", re.IGNORECASE)
# The apostrophes that keep text in our CSV files from running as a formula in a spreadsheet.
_ESCAPE = re.compile(r"""^'(?=[\t\r])|(?<![^;\t\r\n])'(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")


def unescape_formulas(text: str) -> str:
    """Return the text of a cell of our CSV files as it was before it was made safe to open."""
    return _ESCAPE.sub("", text)


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def is_word(cell: str) -> bool:
    return not (is_missing(cell) or is_number(cell))


def find_parse_error(cells: list[str], name: str | int, label: str) -> str | None:
    """Return an error message if a text column looks like numbers spoilt by a word."""
    words = list(filter(is_word, cells))
    if not words or len(words) > sum(map(is_number, cells)):
        return None
    return (
        f"Column {name!r} of {label} is text because it holds {words[0]!r} among its numbers; "
        "repair it, or name it in exclude or index."
    )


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
    """Whether the type has values that float64 cannot hold."""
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


def parse_number(value: Any) -> Decimal | None:
    """Return the number that a value is or spells, exactly; None for a word or NaN."""
    text = str(value).strip()
    try:
        number = Decimal(TRUTHS.get(text.lower(), text.replace(",", ".")))
    except ArithmeticError:
        return None
    return None if number.is_nan() else number


def coerce_number(value: Any, dtype: np.dtype) -> float | None:
    """Return a number as a numeric column holds it, or None if no value there can equal it."""
    value = value.item() if isinstance(value, np.generic) else value
    value = TRUTHS.get(value.lower(), value) if isinstance(value, str) else value
    if dtype.kind == "f":
        number = float(value)
        return None if float(np.finfo(dtype).max) < abs(number) < math.inf else number
    exact = Fraction(value)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return int(exact) if exact.denominator == 1 and low <= exact <= high else None


def find_fillers(values: np.ndarray, fillers: tuple[float | str, ...]) -> np.ndarray:
    """Return where numbers equal a filler, which is first rounded to their type."""
    found = np.zeros(values.shape, bool)
    for number in map(parse_number, fillers):
        if number is not None and (number.is_finite() or values.dtype.kind == "f"):
            filler = coerce_number(number, values.dtype)
            if filler is not None:
                found |= np.asarray(values) == np.array(filler, values.dtype)
    return found
