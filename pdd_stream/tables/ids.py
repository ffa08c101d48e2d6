"""Ids: the values of an index, group, label or category column, which are never altered.

An array of ids is of numbers, times or text. Text is of fixed width while all of it is short, and
`STRINGS` otherwise. Whole numbers with missing values are floats with NaN, or, where float64 would
round them, Python ints with None.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.source import STRINGS, TEXT

MAX_FIXED_LENGTH = 64
_WHOLE = re.compile(r"(-?\d+)\.0+")
_RESPELT = {"true": "True", "false": "False", "-0": "0"}


def to_ids(column: np.ndarray, dtype: np.dtype | None = None) -> np.ndarray:
    """Return a column, perhaps masked, as ids of its own type or of a `shared_type`."""
    values, gaps = np.asarray(column), np.ma.getmask(column)
    kind = values.dtype.kind
    if np.any(gaps) and kind in "UTMmf":
        values = values.copy()
        values[gaps] = "" if kind in "UT" else "NaT" if kind in "Mm" else np.nan
    elif np.any(gaps):
        values = (
            values.astype(object) if kind == "b" else _floats_if_exact(np.where(gaps, 0, values))
        )
        values[gaps] = None
    if dtype is not None and dtype.kind == "U" and kind not in "UT":
        values = spell_ids(values)
    if values.dtype.kind in "UT":
        longest = max(1, int(np.strings.str_len(values).max(initial=0)))
        return values.astype(f"U{longest}" if longest <= MAX_FIXED_LENGTH else STRINGS)
    if dtype is None or shared_type([values.dtype, dtype]) in (values.dtype, TEXT):
        return np.array(values, values.dtype.newbyteorder("="))
    dtype = np.promote_types(values.dtype, dtype)
    if kind in "iu" and dtype.kind == "f":
        return _floats_if_exact(values)
    converted = values.astype(dtype)
    if kind in "Mm" and not np.array_equal(converted.astype(values.dtype), values, equal_nan=True):
        raise InputError(f"Some {values.dtype} ids do not fit {dtype}; store all in one unit.")
    return converted


def _floats_if_exact(whole: np.ndarray) -> np.ndarray:
    exact = max(int(whole.max(initial=0)), -int(whole.min(initial=0))) <= 2**53
    return whole.astype(float if exact else object)


def shared_type(dtypes: Iterable[np.dtype]) -> np.dtype:
    """Return one type for ids of these: the widest if they are of a kind, else text."""
    distinct = set(dtypes)
    kinds = {"f" if dtype.kind in "biuO" else dtype.kind for dtype in distinct}
    return np.result_type(*distinct) if len(kinds) == 1 and kinds <= set("fMm") else TEXT


def join_ids(pieces: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate arrays of ids, of any types, without rounding one."""
    pieces = [piece for piece in pieces if len(piece)] or pieces[:1]
    dtype = shared_type(piece.dtype for piece in pieces)
    if len({piece.dtype.kind for piece in pieces}) > 1 or dtype.kind in "Mm":
        pieces = [to_ids(piece, dtype) for piece in pieces]
    if any(piece.dtype.kind == "O" for piece in pieces):
        return np.array([_to_plain(cell) for piece in pieces for cell in piece.tolist()], object)
    return np.concatenate(pieces)


def _to_plain(number: float | None) -> float | None:
    if number is None or number != number:
        return None
    return int(number) if isinstance(number, float) and number.is_integer() else number


def factorize(ids: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Return the distinct spellings of some ids, and for each id the number of its own."""
    if ids.dtype.kind in "UTO":
        seen: dict[object, int] = {}
        codes = np.array([seen.setdefault(cell, len(seen)) for cell in ids.tolist()], np.intp)
        texts = list(map(spell_id, seen))
    else:
        distinct, codes = np.unique(ids, return_inverse=True)
        shown = np.datetime_as_string(distinct, "auto") if ids.dtype.kind == "M" else distinct
        texts = [
            spell_id(text) if value == value else ""  # NaN and NaT are blanks
            for text, value in zip(shown, distinct, strict=True)
        ]
    numbers: dict[str, int] = {}
    merged = np.array([numbers.setdefault(text, len(numbers)) for text in texts], np.intp)
    return list(numbers), merged[codes]


def spell_ids(ids: np.ndarray) -> np.ndarray:
    """Return ids as `STRINGS` that do not depend on the format: 1, 1.0 and "1" agree."""
    names, codes = factorize(ids)
    return np.array(names, STRINGS)[codes]


def spell_id(value: object) -> str:
    """Return the text by which a value is compared with others."""
    if isinstance(value, float | np.floating) and value.is_integer() and abs(int(value)) <= 2**63:
        value = int(value)
    text = "" if value is None else str(value).strip()
    whole = _WHOLE.fullmatch(text)
    text = whole[1] if whole else text
    return _RESPELT.get(text.lower(), text)


def pack_ids(ids: np.ndarray) -> dict[str, np.ndarray]:
    """Return ids of any type and shape as two arrays of bytes, which HDF5 and npz can hold."""
    listed = ids.dtype.kind in "TO"
    header = json.dumps([ids.dtype.kind if listed else ids.dtype.str, ids.shape]).encode()
    data = json.dumps(ids.ravel().tolist()).encode() if listed else ids.tobytes()
    return {"type": np.frombuffer(header, np.uint8), "data": np.frombuffer(data, np.uint8)}


def unpack_ids(packed: Mapping[str, np.ndarray]) -> np.ndarray:
    """Undo `pack_ids`. Damaged arrays raise ValueError or TypeError."""
    (kind, shape), data = json.loads(bytes(packed["type"])), bytes(packed["data"])
    listed = kind in ("T", "O")
    ids = np.array(json.loads(data), kind) if listed else np.frombuffer(data, kind).copy()
    return ids.reshape(shape)
