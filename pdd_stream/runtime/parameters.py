"""The choices, defaults and checks of the parameters that functions, commands and estimators share.

This imports no other library, so that the command's help can show the defaults without loading any.
"""

import math
from collections.abc import Collection
from numbers import Integral, Real

from pdd_stream.runtime.errors import InputError

METRICS = ("euclidean", "manhattan", "chebyshev", "angular")
# Those under which a blend of rows makes sense.
FIT_METRICS = ("euclidean", "angular")
METRIC_ALIASES = {"cosine": "angular"}
SCALES = ("auto", "standard", "robust", "minmax")
HOLD_OUTS = ("auto", "random", "blocks")
METHODS = ("fcpdd", "cpdd")

DEFAULT_RATE = 0.01
DEFAULT_SAMPLE_SIZE = 100
DEFAULT_TOLERANCE = 1e-4
DEFAULT_MEMORY = "1GB"

# An incident is severe if its peak is above this many thresholds. Milder ones are mostly the tail
# of the normal rows. The report marks severe incidents, and the nightly job does not learn them.
SEVERE = 1.5


def whole_number(name: str, value: object, minimum: int = 1) -> int:
    """Return `value` as an int, refusing other types and anything below `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def number_in(name: str, value: object, interval: str) -> float:
    """Return `value` as a float, refusing it outside an interval written like "(0, 1]"."""
    low, high = (float(end) for end in interval[1:-1].split(","))
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    above = number >= low if interval[0] == "[" else number > low
    below = number <= high if interval[-1] == "]" else number < high
    if not (above and below):
        raise InputError(f"{name} must be a number in {interval}, not {value!r}.")
    return number


def flag(name: str, value: object) -> bool:
    """Return `value` if it is a bool, Python's or NumPy's."""
    if not isinstance(value, bool) and getattr(value, "dtype", None) != "bool":
        raise InputError(f"{name} must be true or false, not {value!r}.")
    return bool(value)


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    """Return `value` if it is among `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    return value
