"""What users are told: errors and warnings, and the helpers that word them or write JSON."""

import errno
import json
import math
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

_INTERNAL = ("pdd_stream.", "contextlib")
_REMEDIES = {
    errno.ENOSPC: "free some space, or put the output and the workdir on another disk",
    errno.EDQUOT: "free some space, or put the output and the workdir on another disk",
    errno.EFBIG: "raise the limit on file size, or write to another disk",
    errno.EACCES: "check its owner and permissions",
    errno.EPERM: "check its owner and permissions",
    errno.EROFS: "choose a folder that can be written",
    errno.EMFILE: "raise the limit with ulimit -n",
}
# These say nothing against the file that was being read.
_SYSTEM_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EMFILE, errno.ENFILE)
# In a URL: a user with a password, which may hold a slash; a token in place of those; and a query.
CREDENTIALS = re.compile(
    r"""(?<=://) [^/\s:@]* : (?!\d+/|:) [^\s@]* @ (?:[^\s/@]*@)*
    | (?:(?<=http://)|(?<=https://)) [^/\s]* @
    | \? [\w.-]+ = [^\s;'"]*""",
    re.VERBOSE,
)


def hide_credentials(text: str) -> str:
    """Return a text in whose URLs there is no password, token or query."""
    return re.sub(r"\w+://\S+", lambda url: CREDENTIALS.sub("", url[0]), text)


class InputError(ValueError):
    """Input error: the data or the call cannot be used. It is a `ValueError`.

    The message gives the cause and the remedy. A fault of the system, such as a full disk, keeps
    its own type of error.

    Examples
    --------
    >>> import pdd_stream as ps
    >>> try:
    ...     ps.open_table({"heat": [20.5]}, index="time")
    ... except ps.InputError as error:
    ...     print("time" in str(error))
    True
    """

    def __init__(self, message: str = "") -> None:
        super().__init__(hide_credentials(message))


class MissingFileError(InputError, FileNotFoundError):
    """A path that the user gave leads nowhere."""


class MissingExtraError(InputError, ImportError):
    """An optional package is needed but not installed."""


class DataWarning(UserWarning):
    """Data warning: the job goes on, but something about the data deserves a look.

    It is a `UserWarning`. Only some faults in the data can be seen, so a run without warnings does
    not prove it clean. A filter turns these warnings into errors, as below.

    Examples
    --------
    >>> import warnings, pdd_stream as ps
    >>> with warnings.catch_warnings(action="error", category=ps.DataWarning):
    ...     try:
    ...         ps.fit({"heat": [20.5, 21.0, 19.5, 20.0, 22.0]})
    ...     except ps.DataWarning:
    ...         print("too few rows for the rate")
    too few rows for the rate
    """


def warn(message: str) -> None:
    """Give a DataWarning that points at the user's call, however deep in the library it arose."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_INTERNAL):
        frame, level = frame.f_back, level + 1
    warnings.warn(hide_credentials(message), DataWarning, stacklevel=level)


def optional_module(name: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional package, or say which extra installs it."""
    try:
        return import_module(name)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs the package {name.partition('.')[0]}; "
            f"install pdd-stream with its [{extra}] extra."
        ) from error


def listing(names: Iterable[Any], max_names: int = 12) -> str:
    """Quote names for a message, cutting a long list short."""
    names = list(names)
    shown = ", ".join(repr(str(name)) for name in names[:max_names])
    return shown + (f" and {len(names) - max_names} more" if len(names) > max_names else "")


@contextmanager
def refusing_damage(what: str, remedy: str = "use a good copy") -> Iterator[None]:
    """Turn whatever a library raises while it reads `what` into an InputError."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each library has errors of its own
        if isinstance(error, OSError) and error.errno in _SYSTEM_FAULTS:
            raise
        reason = " ".join(str(error).split())
        raise InputError(f"{what} cannot be read ({reason}); {remedy}.") from error


def explain_failure(error: BaseException) -> str:
    """Say in one sentence what went wrong and what to do about it."""
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, MemoryError):
        return "The machine ran out of memory; give a smaller memory budget."
    if not isinstance(error, OSError):
        return hide_credentials(f"An unexpected {type(error).__name__} was raised: {error}")
    cause = os.strerror(error.errno) if error.errno else str(error).removesuffix(".")
    where = f" ({error.filename})" if error.filename else ""
    remedy = _REMEDIES.get(error.errno or 0, "put that right and run again")
    return hide_credentials(f"{cause}{where}; {remedy}.")


def one_line(text: str) -> str:
    """Spell out line breaks and terminal controls, which names from a file may hold."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def strict_json(value: Any, indent: int | None = None) -> str:
    """Write JSON that any parser reads: NaN and infinity become null."""
    return json.dumps(_to_plain(value), indent=indent, allow_nan=False, default=str)


def _to_plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
