"""Text for terminals, logs and other programs: failures in one sentence, and strict JSON."""

import errno
import json
import math
import os
from typing import Any

from pdd_stream.runtime.errors import InputError

_REMEDIES = {
    errno.ENOSPC: "free some space, or put the output and the workdir on another disk",
    errno.EDQUOT: "free some space, or put the output and the workdir on another disk",
    errno.EFBIG: "raise the limit on file size, or write to another disk",
    errno.EACCES: "check its owner and permissions",
    errno.EPERM: "check its owner and permissions",
    errno.EROFS: "choose a folder that can be written",
    errno.EMFILE: "raise the limit with ulimit -n",
}


def explain_failure(error: BaseException) -> str:
    """Say in one sentence what went wrong and what to do about it."""
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, MemoryError):
        return "The machine ran out of memory; give a smaller memory budget."
    if not isinstance(error, OSError):
        return f"An unexpected {type(error).__name__} was raised: {error}"
    cause = os.strerror(error.errno) if error.errno else str(error).removesuffix(".")
    where = f" ({error.filename})" if error.filename else ""
    remedy = _REMEDIES.get(error.errno or 0, "put that right and run again")
    return f"{cause}{where}; {remedy}."


def one_line(text: str) -> str:
    """Spell out line breaks and terminal controls, which names from a file may hold."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def strict_json(value: Any, indent: int | None = None) -> str:
    """Write JSON that any parser reads: NaN and infinity become null."""
    return json.dumps(_plain(value), indent=indent, allow_nan=False, default=str)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
