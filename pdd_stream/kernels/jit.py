"""How functions are compiled: cached entry points, inlined parts, and hooks chosen by type."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from numba import njit
from numba.core import event
from numba.extending import overload

# Without Numba's reference counting, passing a tuple of arrays costs no atomic operations.
# fastmath is spelled out because a callee otherwise inherits it from its first caller.
_OPTIONS: Any = {"_nrt": False, "fastmath": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_INNER = _OPTIONS | {"no_cpython_wrapper": True}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile an entry point, cached on disk wherever a cache folder can be written."""
    try:
        return njit(cache=True, nogil=True, **_OPTIONS)(function)
    except RuntimeError:
        return njit(nogil=True, **_OPTIONS)(function)


def routine(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call."""
    return njit(**_INNER)(function)


def inline(function: Callable[..., Any]) -> Any:
    """Compile a function into each of its callers."""
    return njit(forceinline=True, **_INNER)(function)


def hook(default: Callable[..., Any]) -> Any:
    """Like `functools.singledispatch` on a named tuple, but resolved while compiling.

    Passing jitted functions as arguments would do the same, but defeats Numba's disk cache.
    """
    versions: dict[type, Callable[..., Any]] = {}

    @overload(default, jit_options=_OPTIONS | {"forceinline": True}, strict=False)
    @functools.wraps(default)
    def choose(*argument_types: Any) -> Callable[..., Any]:
        return versions.get(argument_types[0].instance_class, default)

    default.register = lambda job: functools.partial(versions.setdefault, job)  # type: ignore[attr-defined]
    return default


class _CompileNotice(event.Listener):
    """Says once why the first run is slow."""

    said = False

    def on_start(self, compilation: event.Event) -> None:
        module = compilation.data["dispatcher"].py_func.__module__ or ""
        if not self.said and module.startswith("pdd_stream."):
            self.said = True
            logging.getLogger("pdd_stream").warning(
                "pdd_stream is compiling its kernels for this machine; later runs load them."
            )

    def on_end(self, compilation: event.Event) -> None:
        pass


event.register("numba:compile", _CompileNotice())
