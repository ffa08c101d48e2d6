"""Reading the plain values out of a pickle, in which pandas keeps column names and text.

Nothing that the pickle names is imported or called: every other object becomes an `Opaque`.
"""

import io
import pickle
from datetime import date
from typing import Any

import numpy as np


class Opaque:
    """Stands where the pickle would have made an object, and keeps what that would be given."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _scalar(dtype: Opaque, stored: bytes) -> Any:
    plain = np.dtype(dtype.state[1] + dtype.arguments[0])
    return np.frombuffer(stored, plain).item() if plain.kind in "biufU" else Opaque()


_PLAIN = {"scalar": _scalar, "encode": lambda text, _: text.encode("latin-1"), "date": date}


# The unpickler in C allocates a table as large as any number that the pickle states.
class _Literals(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return None if name == "NA" else _PLAIN.get(name, Opaque)


def literals(pickled: bytes) -> Any:
    """Return the value in a pickle, raising ValueError if it is malformed."""
    try:
        return _Literals(io.BytesIO(pickled), encoding="latin-1").load()
    except Exception as error:  # bad bytes can raise nearly anything
        raise ValueError("malformed pickle") from error
